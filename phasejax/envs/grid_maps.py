"""Walls, goals and hazards for PhaseGridWorld: from text, or from a seeded suite. Arrays are [y, x]."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage

from phasejax.core import checks

MAX_SIDE = 64
POOL = 256
MOVES = np.array([(0, -1), (0, 1), (-1, 0), (1, 0)], np.int32)  # up, down, left, right, as (x, y)

Walls = Bool[np.ndarray, "phases height width"]
Payoffs = Float[np.ndarray, "phases height width"]
Hazards = Bool[np.ndarray, "phases height width"]


def reaching(walls: Bool[np.ndarray, "height width"], goals: Bool[np.ndarray, "height width"]) -> np.ndarray:
    """Which cells have a path to a goal, the goals included."""
    components, _ = ndimage.label(~walls)
    return np.isin(components, components[goals]) & ~walls


def moved(
    walls: Bool[np.ndarray, "height width"],
) -> tuple[Int[np.ndarray, "moves cells"], Bool[np.ndarray, "moves cells"]]:
    """The cell that each move leads to, in reading order, and whether the move is a collision."""
    y, x = np.indices(walls.shape).reshape(2, -1)
    to_x, to_y = x + MOVES[:, :1], y + MOVES[:, 1:]
    collision = np.pad(walls, 1, constant_values=True)[to_y + 1, to_x + 1]
    return np.where(collision, np.arange(walls.size), to_y * walls.shape[1] + to_x), collision


def read_maps(maps: Sequence[str]) -> tuple[Walls, Payoffs, Hazards]:
    if isinstance(maps, str) or not all(isinstance(text, str) for text in maps):
        raise TypeError("maps must be a list with one string a phase, such as ['G.#\\n...', '..G\\n.#.']")
    grids = [_read_map(f"maps[{phase}]", text) for phase, text in enumerate(maps)]
    if len(shapes := {grid.shape for grid in grids}) > 1:
        raise ValueError(f"maps must all be one size, but have (rows, columns) of {sorted(shapes)}")
    cells = np.stack(grids)
    return cells == "#", (cells == "G").astype(float), cells == "X"


def _read_map(name: str, text: str) -> np.ndarray:
    rows = ["".join(line.split()) for line in text.splitlines() if line.strip()]
    if unknown := set("".join(rows)) - set(".#GX"):
        raise ValueError(
            f"{name} has {min(unknown)!r}; use '.' for a free cell, '#' for a wall, 'G' for the goal, "
            "'X' for a hazard"
        )
    if text.count("G") != 1:
        raise ValueError(f"{name} has {text.count('G')} goals; mark exactly one cell with 'G'")
    for number, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"{name} has {len(row)} cells in row {number} and {len(rows[0])} in row 0; even them"
            )
    if max(len(rows), len(rows[0])) > MAX_SIDE:
        raise ValueError(f"{name} is {len(rows)} by {len(rows[0])}; the limit is {MAX_SIDE} cells a side")
    grid = np.array([list(row) for row in rows])
    if reaching(grid == "#", grid == "G").sum() < 2:
        y, x = np.argwhere(grid == "G")[0]
        raise ValueError(f"the goal of {name} at ({x}, {y}) cannot be reached; open a cell beside it")
    return grid


def max_jump_suite(phases: int, size: int, density: float, seed: int) -> tuple[Walls, Payoffs]:
    """Each goal is the unused cell farthest from the last; each map, the pool's most unlike the last."""
    rng = np.random.default_rng(seed)
    cells = np.argwhere(np.ones((size, size)))
    goal = int(rng.integers(len(cells)))
    pool = rng.random((max(POOL, 4 * phases), size, size)) < density
    visits, unused = np.zeros(len(cells)), np.ones(len(pool), bool)
    walls, payoffs = np.zeros((phases, size, size), bool), np.zeros((phases, size, size))
    for phase in range(phases):
        y, x = cells[goal]
        beside = np.abs(cells - cells[goal]).sum(1).reshape(size, size) == 1
        usable = unused & ~pool[:, beside].all(1)
        if not usable.any():
            raise ValueError(
                f"at density={density} the goal of phase {phase} cannot be reached; lower density"
            )
        unlike = (pool != walls[phase - 1]).sum((1, 2)) if phase else 0
        chosen = np.where(usable, unlike, -1).argmax()
        unused[chosen] = False
        walls[phase] = pool[chosen]
        walls[phase, y, x], payoffs[phase, y, x] = False, 1
        visits[goal] += 1
        goal = int(np.where(visits == visits.min(), ((cells - cells[goal]) ** 2).sum(1), -1).argmax())
    return walls, payoffs


def place_hazards(hazards: Any, walls: Walls, payoffs: Payoffs, seed: int) -> Hazards:
    """From a count for every phase, drawn among its free cells, or from a list of (x, y) cells a phase."""
    free, placed = ~walls & (payoffs == 0), np.zeros_like(walls)
    if isinstance(hazards, str) or not np.iterable(hazards):
        count, rng = checks.whole("hazards", hazards, least=0), np.random.default_rng([seed, 1])
        for phase, cells in enumerate(free):
            order = rng.permutation(np.flatnonzero(cells))
            # One cell that reaches the goal stays clear, to start on.
            order = np.delete(order, reaching(walls[phase], payoffs[phase] > 0).ravel()[order].argmax())
            if count > len(order):
                raise ValueError(f"phase {phase} has room for {len(order)} hazards, not {count:,}")
            placed[phase].flat[order[:count]] = True
        return placed
    hazards = list(hazards)
    if len(hazards) != len(walls):
        raise ValueError(f"hazards has {len(hazards)} entries for {len(walls)} phases; give one a phase")
    for phase, cells in enumerate(hazards):
        name = f"hazards[{phase}]"
        if not np.iterable(cells) or any(np.shape(cell) != (2,) for cell in cells):
            raise ValueError(f"{name} must list cells (x, y), such as [(2, 3), (4, 0)] or [], not {cells!r}")
        for cell in cells:
            x = checks.whole(f"each x in {name}", cell[0], least=0, most=walls.shape[2] - 1)
            y = checks.whole(f"each y in {name}", cell[1], least=0, most=walls.shape[1] - 1)
            if not free[phase, y, x]:
                raise ValueError(
                    f"{name} has ({x}, {y}), which is a {'wall' if walls[phase, y, x] else 'goal'}"
                )
            placed[phase, y, x] = True
    return placed


def divided(goals: Sequence[tuple[int, int]], *, wall: bool, gate: bool = False) -> tuple[Walls, Payoffs]:
    """Two open 9×9 phases with one (x, y) goal each. The second may have a wall at x = 4, open at (4, 7)."""
    walls, payoffs = np.zeros((2, 9, 9), bool), np.zeros((2, 9, 9))
    walls[1, :, 4] = wall
    walls[1, 7, 4] = wall and not gate
    for phase, (x, y) in enumerate(goals):
        payoffs[phase, y, x] = 1
    return walls, payoffs
