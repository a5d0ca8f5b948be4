"""How much model error a risk limit absorbs, and how much a shield gives away by never randomising."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from phasejax.certify.certificate import Certificate
from phasejax.certify.solver import problem_of
from phasejax.core import checks
from phasejax.core.graph import Graph
from phasejax.core.phase_graph import AnyGraph


@dataclasses.dataclass(frozen=True, kw_only=True)
class Margin:
    """The largest uniform radius that meets the risk limit lies between `lower` and `upper`."""

    lower: float
    """A radius that is certified, if `feasible`."""
    upper: float
    """A radius that is infeasible, or 1 if none is known to be."""
    feasible: bool
    """Whether radius 0 is certified. If it is not, there is no margin."""
    demand: float
    """The demand at radius 0."""
    certificate: Certificate
    """The certificate at radius `lower`."""


def margin(
    graph: AnyGraph,
    levels: ArrayLike | None = None,
    max_risk: float = 0.1,
    *,
    floor: int = 0,
    mixed: bool = False,
    horizon: int | None = None,
    tolerance: float = 1e-6,
    precision: str | None = None,
) -> Margin:
    """Bracket the largest total-variation radius at which `max_risk` can be met.

    Each end is proved by a solve. Radii at which the solver cannot decide stay inside the bracket, which can
    then be wider than `tolerance`.

    Args:
        graph, levels, max_risk, floor, mixed, horizon, precision: As in `solve`.
        tolerance: The width at which the bisection stops, from 1e-12 to 1.

    Returns:
        The bracket. Check `feasible`, since `lower` is also 0 when no radius is certified.

    Raises:
        ValueError: As in `solve`.
    """
    tolerance = checks.number("tolerance", tolerance, least=1e-12, most=1)
    problem = problem_of(graph, max_risk, levels, mixed, horizon, precision)
    nominal = best = problem.certificates([0.0], [floor])[0][0]

    @functools.cache
    def status(radius: float) -> str:
        nonlocal best
        found = problem.certificates([radius], [floor])[0][0] if radius else nominal
        if found.certified and radius > best.radius:
            best = found
        return found.status

    if nominal.certified:
        _bisect(lambda radius: status(radius).startswith("certified"), tolerance)
    upper = (
        0.0
        if nominal.status == "infeasible"
        else _bisect(lambda radius: status(radius) != "infeasible", tolerance)
    )
    return Margin(
        lower=float(best.radius),
        upper=upper,
        feasible=nominal.certified,
        demand=nominal.demand,
        certificate=best,
    )


def _bisect(holds: Callable[[float], bool], tolerance: float) -> float:
    """A radius at which `holds` fails, just past one at which it holds; or 1."""
    low, high = (1.0 if holds(1.0) else 0.0), 1.0
    while high - low > tolerance:
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return high


@dataclasses.dataclass(frozen=True, kw_only=True)
class PureAgainstMixed:
    """The certificates without and with randomised actions, and what randomising gains."""

    pure: Certificate
    mixed: Certificate
    difference: float
    """d: the largest gap, over the states, from the pure upper bound down to the mixed lower bound."""
    mixed_only: tuple[float, float] | None
    """The risk limits, from the first up to but not including the second, that need randomising."""


def pure_against_mixed(
    graph: Graph,
    levels: ArrayLike | None = None,
    max_risk: float = 0.1,
    *,
    floor: int = 0,
    radius: ArrayLike = 0.0,
    horizon: int | None = None,
    precision: str | None = None,
) -> PureAgainstMixed:
    """Solve with pure and with randomised actions, and bound what randomising gains.

    Args:
        graph: A `Graph`. For a `PhaseGraph`, pass `graph.expanded()`.
        levels, max_risk, floor, radius, horizon, precision: As in `solve`.

    Returns:
        Both certificates, and the gap between them.

    Raises:
        ValueError: As in `solve`.
    """
    problems = [problem_of(graph, max_risk, levels, mixed, horizon, precision) for mixed in (False, True)]
    pure, mixed = (problem.certificates([radius], [floor])[0][0] for problem in problems)
    difference = float(np.max(pure.upper - mixed.lower))
    gains = mixed.certificate_inductive and mixed.demand < pure.demand_lower
    return PureAgainstMixed(
        pure=pure,
        mixed=mixed,
        difference=min(float(np.nextafter(difference, 1)), 1.0) if difference else 0.0,
        mixed_only=(mixed.demand, pure.demand_lower) if gains else None,
    )
