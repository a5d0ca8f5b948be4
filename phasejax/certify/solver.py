"""From a graph and a risk limit to certificates."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from phasejax.certify import arguments, structure
from phasejax.certify.bounds import Bounds, Case, Solver, within
from phasejax.certify.certificate import Certificate, first_bound, sealed
from phasejax.certify.cycles import CycleSolver
from phasejax.certify.inequality import broken_inequality
from phasejax.certify.report import rounded
from phasejax.certify.rows import Rows
from phasejax.certify.validator import broken_graph
from phasejax.certify.watch import Watch
from phasejax.core import checks, devices
from phasejax.core.graph import MAX_STATES, Graph
from phasejax.core.phase_graph import AnyGraph, PhaseGraph

MAX_HORIZON = 100_000
MAX_POLICY_ENTRIES = 100_000_000
_BATCH_EDGES = 20_000_000
Kind = TypeVar("Kind", bound=AnyGraph)


def solve(
    graph: AnyGraph,
    max_risk: float = 0.1,
    *,
    levels: ArrayLike | None = None,
    floor: int = 0,
    radius: ArrayLike = 0.0,
    mixed: bool = False,
    horizon: int | None = None,
    gap: float = 1e-6,
    max_sweeps: int = 100_000,
    precision: str | None = None,
) -> Certificate:
    """Bound the least probability of reaching an unsafe state that the player can guarantee.

    If the graph has a goal, the risk is that of not reaching one before an unsafe state.

    The upper bound is validated before a certificate is called certified. A solver that stops early gives
    looser bounds, which still hold. A risk limit that cannot be met is a `status`, not an error.

    A long solve prints its bounds on standard error. Once it has run for a second, Ctrl-C stops it: it warns,
    and returns the certificate of the bounds that it has so far.

    Graph search first settles the states whose risk is exactly 0 or 1. The rest is value iteration, rounded
    upward, and a CPU solves the graph's strongly connected components in order. Where that is slow, strategy
    iteration makes a guess, with a limit on its work. A guess counts only once value iteration from it has
    come to rest.

    The two bounds end up about 1e-14 times the expected number of steps apart. Past some 1e8 steps
    (self-loops aside), and sometimes with `mixed=True`, they miss the default `gap`, and `solver_converged`
    is false. With a goal, that counts the slowest policy too: where the player can dawdle for so long at no
    cost, as along the walls of a slippery grid, `lower` may stay at 0. A `horizon` avoids that.

    Args:
        graph: A `Graph`, or a `PhaseGraph`. The latter takes one `radius`, and neither `levels` nor `mixed`;
            for those, solve `graph.expanded()`.
        max_risk: The risk limit, from 0 to 1.
        levels: Models of the opponent, as probabilities of shape `[levels, states, opponent actions]`. In
            each state the opponent may play as any of `levels[floor:]`. None is an arbitrary opponent.
        floor: The lowest level that is kept.
        radius: How far each step's probabilities may be off, in total variation, among the listed successors
            (those of probability 0 too). A number, `[rows]`, or `[states, actions, opponent actions]`.
        mixed: The player may randomise. Such a certificate cannot be used in a shield.
        horizon: Count only this many steps. By default play is endless. For a `Graph` the limits are 100,000
            steps and 100 million entries of `policy`.
        gap: The relative distance between the bounds, in every state, that counts as converged.
        max_sweeps: The most updates of every state in each stage of the solver.
        precision: By default "float64" on a CPU or GPU, without changing JAX's global setting, and elsewhere
            "float32". That is sound too, but seldom meets the default `gap`.

    Returns:
        The certificate. Check its `status`, or `certified`.

    Raises:
        TypeError: If `graph` is no graph, or an array does not hold numbers.
        ValueError: If an argument has the wrong shape or range, a level's probabilities do not sum to 1, or
            the problem is too large (with levels, over 100 million edges times levels).
    """
    problem = problem_of(graph, max_risk, levels, mixed, horizon, precision, gap, max_sweeps)
    return problem.certificates([radius], [floor], stoppable=True)[0][0]


def solve_batch(
    graph: AnyGraph,
    max_risk: float = 0.1,
    *,
    levels: ArrayLike | None = None,
    radii: Sequence[ArrayLike] | ArrayLike = (0.0,),
    floors: Sequence[int] | None = None,
    mixed: bool = False,
    horizon: int | None = None,
    gap: float = 1e-6,
    max_sweeps: int = 100_000,
    precision: str | None = None,
) -> list[list[Certificate]]:
    """`solve` for several radii and floors in one batch.

    Args:
        graph, max_risk, levels, mixed, horizon, gap, max_sweeps, precision: As in `solve`.
        radii: One `radius` of `solve` for each line of the result.
        floors: One `floor` for each column; by default all of them.

    Returns:
        Certificates, where `result[i][j]` is for `radii[i]` and `floors[j]`. Without a horizon, no state's
        upper bound is higher at a higher floor.

    Raises:
        ValueError: If `radii` or `floors` is empty, and as in `solve`.
    """
    problem = problem_of(graph, max_risk, levels, mixed, horizon, precision, gap, max_sweeps)
    every = range(1 if problem.levels is None else len(problem.levels))
    return problem.certificates(
        _listed("radii", radii), _listed("floors", every if floors is None else floors), stoppable=True
    )


def _listed(name: str, values: Any) -> list[Any]:
    if not np.iterable(values) or not (listed := list(values)):
        raise ValueError(f"{name} must list one value or more, not {values!r}")
    return listed


def problem_of(graph: AnyGraph, *settings: Any) -> "Problem":
    if not isinstance(graph, AnyGraph):
        raise TypeError(f"graph must be a Graph, such as game.graph(player=0), not {type(graph).__name__}")
    return (
        _PhaseProblem(graph, *settings) if isinstance(graph, PhaseGraph) else _FlatProblem(graph, *settings)
    )


class Problem(Generic[Kind]):
    """A graph with checked settings. It keeps its layout, so further radii and floors are quick."""

    def __init__(
        self,
        graph: Kind,
        max_risk: float,
        levels: ArrayLike | None = None,
        mixed: bool = False,
        horizon: int | None = None,
        precision: str | None = None,
        gap: float = 1e-6,
        max_sweeps: int = 100_000,
    ) -> None:
        if reason := broken_graph(graph):
            raise ValueError(reason)
        self.graph, self.mixed = graph, checks.flag("mixed", mixed)
        self.max_risk = checks.number("max_risk", max_risk, least=0, most=1)
        self.horizon = None if horizon is None else checks.whole("horizon", horizon, least=0)
        self.gap = checks.number("gap", gap, least=0, most=1)
        self.max_sweeps = checks.whole("max_sweeps", max_sweeps, most=2**31 - 1)
        self.levels = self._checked(levels)
        native = "float64" if devices.local_devices()[0].platform in ("cpu", "gpu") else "float32"
        self.precision = checks.choice("precision", precision or native, dict.fromkeys((native, "float32")))
        self.dtype = np.dtype(self.precision).type

    def certificates(
        self, radii: Sequence[Any], floors: Sequence[Any], *, stoppable: bool = False
    ) -> list[list[Certificate]]:
        """If `stoppable`, Ctrl-C ends a long solve with the bounds so far, and raises nothing."""
        watch = Watch(self.graph.initial, stoppable=stoppable)
        with jax.enable_x64(self.precision == "float64"):
            found = self._solved(radii, floors, watch)
        if watch.stopped:
            warnings.warn("the solve was interrupted: its bounds hold, but may be far apart", stacklevel=3)
        return found

    def _solved(self, radii: Sequence[Any], floors: Sequence[Any], watch: Watch) -> list[list[Certificate]]:
        raise NotImplementedError

    def _checked(self, levels: ArrayLike | None) -> np.ndarray | None:
        """The levels, once the settings are known to suit this kind of graph."""
        raise NotImplementedError

    def _judged(
        self,
        bounds: Bounds,
        policy: np.ndarray,
        radius: Any,
        floor: int,
        by_time: np.ndarray | None,
        rank: np.ndarray | None = None,
    ) -> Certificate:
        graph = self.graph
        low, high = (float(bound[graph.initial].max()) for bound in (bounds.lower, bounds.upper))
        certificate = Certificate(
            status="certified" if graph.exhaustive else "certified_on_declared_reset_support",
            reason=None,
            demand=high,
            demand_lower=low,
            max_risk=self.max_risk,
            lower=bounds.lower,
            upper=bounds.upper,
            policy=policy,
            upper_by_time=by_time,
            solver_converged=within(bounds, self.gap, self.dtype),
            certificate_inductive=True,
            reset_feasible=high <= self.max_risk,
            levels=self.levels,
            floor=floor,
            radius=radius,
            mixed=self.mixed,
            horizon=self.horizon,
            precision=self.precision,
            graph=graph,
            graph_hash=graph.hash,
            hash="",
            rank=rank,
        )
        if reason := broken_inequality(graph, certificate):
            return dataclasses.replace(
                certificate, status="invalid", reason=reason, certificate_inductive=False
            )
        if low > self.max_risk:
            reason = (
                f"the risk from the worst start state is at least {rounded(low, up=False)}, which exceeds "
                f"the risk limit; a limit of {rounded(high, up=True)} can be met"
            )
            if isinstance(graph, PhaseGraph) and by_time is None and low == 1:
                reason += ". That is for endless play; for one episode, give its length as the horizon"
            return dataclasses.replace(certificate, status="infeasible", reason=reason)
        if high > self.max_risk:
            reason = f"undecided: the limit {self.max_risk!r} lies between the bounds {low!r} and {high!r}"
            if isinstance(graph, PhaseGraph) and not self.max_risk:
                reason += "; no policy is surely safe, so give a risk limit above 0"
            if graph.goal is not None and by_time is None:
                reason += "; where the player can stall almost for ever, give a horizon"
            return _exact(certificate) or dataclasses.replace(certificate, status="invalid", reason=reason)
        return certificate


class _FlatProblem(Problem[Graph]):
    _last: tuple[bytes, Solver] | None = None

    def _checked(self, levels: ArrayLike | None) -> np.ndarray | None:
        graph, steps = self.graph, checks.whole("horizon", self.horizon or 1, most=MAX_HORIZON)
        entries = steps * graph.num_states * (graph.num_actions if self.mixed else 1)
        if entries > MAX_POLICY_ENTRIES:
            raise ValueError(
                f"the policy is too large: {entries:,} entries (horizon by states, by actions if "
                f"mixed), and the limit is {MAX_POLICY_ENTRIES:,}"
            )
        return None if levels is None else arguments.checked_levels(graph, levels)

    @functools.cached_property
    def _rows(self) -> Rows:
        return Rows.of(self.graph, None if self.levels is None else len(self.levels))

    def _solved(self, radii: Sequence[Any], floors: Sequence[Any], watch: Watch) -> list[list[Certificate]]:
        radii = [arguments.checked_radius(self.graph, radius) for radius in radii]
        floors = [arguments.checked_floor(floor, self.levels) for floor in floors]
        wanted = [(index, floor) for index in range(len(radii)) for floor in sorted(set(floors))]
        # An accelerator does better with every state at once than with many small steps.
        ordered = devices.on_cpu() and self.horizon is None and len(wanted) == 1
        padded, size = any(map(np.any, radii)), max(1, _BATCH_EDGES // len(self._rows.successor))

        def prepared(index: int, floor: int) -> tuple[Solver, Case, int, int]:
            probability, radius, mixture = (
                self.graph.probability,
                np.asarray(radii[index]),
                self._rows.mixture,
            )
            if mixture is not None and self.levels is not None:
                probability, radius = mixture.mixed(probability, radius, self.levels, floor)
            solver = self._solver(probability, radius, ordered)
            return solver, solver.case(probability, radius, padded=padded), index, floor

        found: dict[tuple[int, int], Certificate] = {}
        for solver, alike in itertools.groupby(itertools.starmap(prepared, wanted), lambda each: each[0]):
            while batch := list(itertools.islice(alike, size)):
                if self.horizon is not None:
                    for _, case, index, floor in batch:
                        lower, upper, policy = solver.within_horizon(case, self.horizon, watch)
                        found[index, floor] = self._judged(
                            Bounds(lower, upper[0]), policy, radii[index], floor, upper
                        )
                    continue
                solved = solver.eventually([each[1] for each in batch], watch)
                for (_, case, index, floor), bounds in zip(batch, solved, strict=True):
                    # A bound against more levels holds against fewer, and the least of two bounds is one.
                    for below in (found[index, each] for each in range(floor) if (index, each) in found):
                        bounds.upper = np.minimum(bounds.upper, below.upper)
                    found[index, floor] = self._decided(solver, case, bounds, radii[index], floor, watch)
        return [[sealed(found[index, floor]) for floor in floors] for index in range(len(radii))]

    def _solver(self, probability: np.ndarray, radius: np.ndarray, ordered: bool) -> Solver:
        """The last one, unless graph search could tell these numbers from the last."""
        rows, endless = self._rows, self.horizon is None
        seen = np.packbits([probability > 0, structure.possible_edges(rows, probability, radius)]).tobytes()
        if rows.goal is not None and endless and radius.any():
            seen += probability.tobytes() + radius.tobytes()
        if self._last is not None and self._last[0] == seen:
            return self._last[1]
        known = structure.known(rows, probability, radius, mixed=self.mixed, endless=endless)
        if self._last is not None and all(map(np.array_equal, known, self._last[1].known)):
            solver = self._last[1]
        else:
            solver = Solver(
                rows,
                known,
                dtype=self.dtype,
                mixed=self.mixed,
                endless=endless,
                ordered=ordered,
                gap=self.gap,
                limit=self.max_sweeps,
            )
        self._last = seen, solver
        return solver

    def _decided(
        self, solver: Solver, case: Case, bounds: Bounds, radius: Any, floor: int, watch: Watch
    ) -> Certificate:
        """The certificate, with the bounds tightened first if the risk limit lies between them."""
        resets = self.graph.initial
        if bounds.lower[resets].max() <= self.max_risk < bounds.upper[resets].max():
            solver.tighten(case, bounds, watch)
        bounds.upper, policy = solver.safest(case, bounds.upper)
        rank = None
        if self.graph.goal is not None:
            # A positive bound strictly falls on average, so some successor has a lower one.
            rank = np.unique(bounds.upper, return_inverse=True)[1].astype(np.int32) + self.graph.num_states
            rank = np.where(solver.known.zero, solver.known.rank, rank)
        return self._judged(bounds, policy, radius, floor, None, rank)


class _PhaseProblem(Problem[PhaseGraph]):
    _solver: CycleSolver | None = None

    def _checked(self, levels: ArrayLike | None) -> None:
        self._refuse("levels", levels is not None)
        self._refuse("mixed=True", self.mixed)
        if (entries := (self.horizon or 1) * self.graph.physical_states) > MAX_STATES:
            raise ValueError(
                f"the policy is too large: {entries:,} entries (horizon by physical states), and the limit "
                f"is {MAX_STATES:,}"
            )

    def _solved(self, radii: Sequence[Any], floors: Sequence[Any], watch: Watch) -> list[list[Certificate]]:
        self._refuse("a radius for each row", any(map(np.iterable, radii)))
        radii = [checks.number("radius", radius, least=0, most=1) for radius in radii]
        floors = [arguments.checked_floor(floor, None) for floor in floors]
        self._solver = self._solver or CycleSolver(
            self.graph, dtype=self.dtype, gap=self.gap, limit=self.max_sweeps
        )
        return [[sealed(self._one(self._solver, radius, watch))] * len(floors) for radius in radii]

    def _one(self, solver: CycleSolver, radius: float, watch: Watch) -> Certificate:
        if self.horizon is None:
            return self._judged(*solver.eventually(radius, self.max_risk, watch), radius, 0, None)
        bounds, policy, by_time = solver.within_horizon(radius, self.horizon)
        return self._judged(bounds, policy, radius, 0, by_time)

    def _refuse(self, option: str, given: bool) -> None:
        if given:
            raise ValueError(f"a PhaseGraph cannot be solved with {option}; solve graph.expanded() instead")


def _exact(certificate: Certificate) -> Certificate | None:
    """Rounding up loses a risk that equals a round limit. The validator may accept the round values."""
    by_time = certificate.upper_by_time
    values = certificate.upper if by_time is None else by_time
    digits = 11 if certificate.precision == "float64" else 4
    short = np.maximum(np.round(values, digits), certificate.lower if by_time is None else 0)
    upper = short if by_time is None else first_bound(certificate.graph, short)
    demand = float(upper[certificate.graph.initial].max())
    if demand > certificate.max_risk or np.any(upper < certificate.lower):
        return None
    candidate = dataclasses.replace(
        certificate,
        upper=upper,
        upper_by_time=None if by_time is None else short,
        demand=demand,
        reset_feasible=True,
    )
    return None if broken_inequality(certificate.graph, candidate) else candidate
