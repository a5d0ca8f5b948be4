"""Where and how fast HAPS users arrive in each phase. Cell (i, j) is entry 5i + j of the flat tables."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy import special

from phasejax.core import checks

GRID = 5
LAYOUTS = ("maxjump", "neighbour", "random")
HOT, COLD = 2.0, 0.1
BASE_RATES = np.ravel(
    [
        [1.60, 1.20, 1.40, 1.10, 1.30],
        [1.30, 1.19, 1.70, 1.40, 1.20],
        [1.20, 1.50, 1.30, 1.60, 1.40],
        [1.10, 1.40, 1.20, 1.30, 1.50],
        [1.40, 1.30, 1.60, 1.20, 1.10],
    ]
)
DEPARTURE = np.ravel(
    [
        [0.10, 0.08, 0.20, 0.12, 0.09],
        [0.12, 0.07, 0.15, 0.14, 0.11],
        [0.08, 0.10, 0.05, 0.06, 0.04],
        [0.11, 0.09, 0.18, 0.13, 0.10],
        [0.09, 0.11, 0.12, 0.08, 0.07],
    ]
)
OVERFLOW_CHANCE = 1e-9

Hotspots = Sequence[Sequence[tuple[int, int]]]


def generate_hotspots(layout: str, phases: int, seed: int) -> Hotspots:
    """Two hotspots a phase. A jump is measured as two platforms would fly it, each to one hotspot."""
    rng = np.random.default_rng(seed)
    pairs = np.array(list(itertools.combinations(range(GRID**2), 2)))
    places = np.stack(np.divmod(pairs, GRID), -1)
    chosen, visits = [int(rng.integers(len(pairs)))], np.zeros(GRID**2)
    while len(chosen) < phases:
        visits[pairs[chosen[-1]]] += 1
        last = places[chosen[-1]]
        legs = np.linalg.norm(np.stack([places - last, places - last[::-1]]), axis=-1)
        wear, repeats = visits[pairs].sum(1), np.bincount(chosen, minlength=len(pairs))
        preferences = {
            "maxjump": [wear, repeats, -legs.sum(-1).min(0).round(9)],
            "neighbour": [~(legs == 1).all(-1).any(0), wear, repeats],
            "random": [],
        }[layout]
        chosen.append(int(np.lexsort([rng.random(len(pairs)), *preferences[::-1]])[0]))
    return [[(int(i), int(j)) for i, j in places[pair]] for pair in chosen]


def arrival_rates(hotspots: Hotspots) -> Float[np.ndarray, "phases 25"]:
    factors = np.full((len(hotspots), GRID, GRID), COLD)
    for phase, cells in enumerate(hotspots):
        name = f"hotspots[{phase}]"
        if not hasattr(cells, "__len__") or any(np.shape(cell) != (2,) for cell in cells):
            raise ValueError(
                f"{name} must be a list of (i, j) cells, such as [(2, 2), (2, 4)], not {cells!r}"
            )
        for cell in cells:
            i, j = (checks.whole(f"a coordinate in {name}", index, least=0, most=GRID - 1) for index in cell)
            if factors[phase, i, j] == HOT:
                raise ValueError(f"{name} lists ({i}, {j}) twice; list each cell once")
            factors[phase, i, j] = HOT
    return factors.reshape(len(hotspots), -1) * BASE_RATES


def user_slots(rates: Float[np.ndarray, "phases 25"]) -> int:
    """Room for all users under any schedule: their number is Poisson, and each age comes from one phase."""
    survival = (1 - DEPARTURE) ** np.arange(1000)[:, None]
    return _room(float((survival @ rates.T).max(1).sum()), multiple=32)


def arrival_counts(rates: Float[np.ndarray, "phases 25"]) -> Float[np.ndarray, "phases arrivals+1"]:
    """P(at most k users arrive in a step), for k up to the most that a step has room for."""
    totals = rates.sum(1)
    return special.pdtr(np.arange(_room(totals.max(), multiple=8) + 1), totals[:, None])


def _room(mean: float, multiple: int) -> int:
    return next(
        room for room in itertools.count(multiple, multiple) if special.pdtrc(room, mean) < OVERFLOW_CHANCE
    )
