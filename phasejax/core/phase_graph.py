"""The graph of a finite phase environment, over (time in the cycle, physical state), kept folded."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool, Float, Int

from phasejax.core import checks
from phasejax.core.binding import Binding, digest
from phasejax.core.edges import MASS_TOLERANCE, check_size, offsets, spans
from phasejax.core.graph import Graph


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PhaseGraph:
    """A graph whose state `t * physical_states + s` is physical state s, t steps into the schedule's cycle.

    Most steps of a cycle follow the same *law*: the rows and the unsafe states of one step. Each law is
    stored once, so the edges do not grow with the dwell. Build one with `env.graph()` or `from_phases`.

    The limits are 20 million states (physical states times the period, and times any horizon) and 100 million
    stored edges.

    In a certificate with a horizon, `upper` is the first cycle of `upper_by_time`. The horizon counts from
    the start of the schedule, so a later state's bound covers fewer steps. The state after the last step
    counts, in the phase that would follow.

    For endless play, the solver repeats its backward pass until the values at the end of the cycle settle.
    The validator checks every step, including the one that closes the cycle.
    """

    laws: Graph
    """State `law * physical_states + s` has that law's rows and label for s. Successors and resets are
    physical states."""
    law_at: Int[np.ndarray, " period"]
    """The law of each step of the cycle."""
    physical_states: int
    loop: int
    """The time that follows the last: 0, or the start of the last block if the schedule is not periodic."""
    label: str
    """What is unsafe, in words."""
    binding: Binding | None
    goal: ClassVar[None] = None
    """For a goal or a rule, use `expanded().with_goal(...)` or `expanded().with_rule(...)`."""
    memory: ClassVar[None] = None

    def __post_init__(self) -> None:
        self.law_at.flags.writeable = False

    @classmethod
    def from_phases(
        cls,
        environment: Any,
        phases: Sequence[Graph],
        *,
        boundaries: Sequence[Any] | None = None,
        label: str = "as listed for each phase",
        player: int = 0,
    ) -> "PhaseGraph":
        """From one `Graph` a phase, all over the same physical states, and the environment's schedule.

        A block's last step is judged after the boundary rule, by the unsafe states of the phase entered.
        Nothing checks the graphs against the environment's `transition`.

        Args:
            environment: The whole environment, not a view from `fix_phase`.
            phases: `phases[m]` has the law of `transition` in phase m, the states that are unsafe while m is
                active, and those that `initial` can give.
            boundaries: `boundaries[m]` is the law of `boundary` on entering phase m: a dense or sparse matrix
                `[before, after]`, or None where the state is carried unchanged.
            label: What is unsafe, in words, for reports.
            player: Whose graph this is.

        Raises:
            ValueError: If a list has not one entry a phase, the graphs differ in their number of states, or
                the result is too large. Also if a boundary turns an unsafe ending into a safe state, or leads
                from play into a safe ending, since only `transition` can end an episode.
        """
        check_whole(environment, "from_phases")
        _check_steady(environment)
        schedule = environment.schedule
        boundaries = [None] * schedule.phases if boundaries is None else boundaries
        for name, given in (("phases", phases), ("boundaries", boundaries)):
            if not isinstance(given, Sequence | np.ndarray) or len(given) != schedule.phases:
                raise ValueError(f"{name} must be a list with one entry for each of {schedule.phases} phases")
        for phase, graph in enumerate(phases):
            if not isinstance(graph, Graph):
                raise TypeError(f"phases[{phase}] must be a Graph, not {type(graph).__name__}")
            if graph.goal is not None or graph.memory is not None:
                raise ValueError(
                    f"phases[{phase}] has a goal or a rule, which a PhaseGraph cannot hold; add it to the "
                    "result's expanded()"
                )
            if graph.num_states != phases[0].num_states:
                raise ValueError(
                    f"phases[{phase}] has {graph.num_states:,} states, and phases[0] has "
                    f"{phases[0].num_states:,}; give every phase the same num_states"
                )
        states = phases[0].num_states
        check_size(states=states * schedule.period)
        entries = [_checked_boundary(phase, matrix, states) for phase, matrix in enumerate(boundaries)]
        order = np.asarray(schedule.order).tolist()
        following = [*order[1:], order[0 if schedule.periodic else -1]]
        for phase, entered in dict.fromkeys(zip(order, following, strict=True)):
            _check_endings(phases, phase, entered, entries[entered])
        laws, crossings = list(phases), {}
        law_at = np.repeat(order, np.asarray(schedule.durations))
        for end, phase, entered in zip(np.cumsum(schedule.durations), order, following, strict=True):
            if entries[entered] is None:
                continue
            if (phase, entered) not in crossings:
                crossings[phase, entered] = len(laws)
                laws.append(_crossing(phases[phase], entries[entered], sum(law.num_edges for law in laws)))
            law_at[end - 1] = crossings[phase, entered]
        return folded(environment, laws, law_at, label=label, player=player)

    @property
    def period(self) -> int:
        return len(self.law_at)

    @property
    def num_states(self) -> int:
        return self.period * self.physical_states

    @property
    def num_rows(self) -> int:
        """As if every step had its own."""
        return int(np.diff(self.first_row)[self.law_at].sum(dtype=np.int64))

    @property
    def num_edges(self) -> int:
        """As if every step had its own."""
        return int(np.diff(self.laws.row_start[self.first_row])[self.law_at].sum(dtype=np.int64))

    @property
    def num_actions(self) -> int:
        return self.laws.num_actions

    @property
    def initial(self) -> Int[np.ndarray, " resets"]:
        return self.laws.initial

    @property
    def exhaustive(self) -> bool:
        return self.laws.exhaustive

    @property
    def is_unsafe(self) -> Bool[np.ndarray, " states"]:
        return self.laws.is_unsafe.reshape(-1, self.physical_states)[self.law_at].ravel()

    @property
    def unsafe(self) -> Int[np.ndarray, " unsafe"]:
        return np.flatnonzero(self.is_unsafe)

    @property
    def first_row(self) -> Int[np.ndarray, " laws+1"]:
        """Where each law's rows begin in `laws`."""
        firsts = np.arange(0, self.laws.num_states + 1, self.physical_states, dtype=np.int32)
        return np.searchsorted(self.laws.row_state, firsts)

    @functools.cached_property
    def hash(self) -> str:
        """The SHA-256 of everything in the graph."""
        binding = self.binding and dataclasses.asdict(self.binding)
        laws = dataclasses.replace(self.laws).hash  # A copy has no remembered hash.
        return digest([laws, self.law_at, self.physical_states, self.loop, self.label, binding])

    def time_in_cycle(self, steps: Any) -> Int[np.ndarray, "*shape"]:
        """Where the schedule stands, this many steps after it began."""
        steps = np.asarray(steps)
        return np.where(
            steps < self.period, steps, self.loop + (steps - self.loop) % (self.period - self.loop)
        )

    def first_met(self, by_time: Float[np.ndarray, "times physical"]) -> Float[np.ndarray, " states"]:
        """Each state's risk in the first cycle, from a table up to a horizon. Past that it is the label."""
        values = self.is_unsafe.astype(float)
        values[: by_time.size] = by_time[: self.period].ravel()
        return values

    def expanded(self) -> Graph:
        """The same graph with every step's edges written out, for other tools and every option of `solve`.

        States keep their numbers, so list a goal or a label once for each time at which it holds.
        """
        check_size(edges=self.num_edges)
        graph = unrolled(self, self.law_at, self.time_in_cycle(np.arange(self.period) + 1))
        return dataclasses.replace(graph, binding=self.binding)

    def __repr__(self) -> str:
        name = "" if self.binding is None else f"{self.binding.name}, "
        return (
            f"PhaseGraph({name}{self.physical_states:,} physical states by {self.period:,} steps, "
            f"{self.laws.num_edges:,} stored edges)"
        )


AnyGraph = Graph | PhaseGraph


def check_whole(environment: Any, method: str) -> None:
    if not hasattr(environment, "schedule") or isinstance(environment, type):
        raise TypeError(f"environment must be an Environment, not {environment!r}")
    if environment.fixed_phase is not None:
        raise ValueError(
            f"{method} needs the whole schedule, not a view from fix_phase; shield the whole environment, "
            "and fix the phase of the result"
        )
    if hasattr(environment.schedule, "transitions"):  # Its class would import JAX.
        raise ValueError(
            f"{method} needs a fixed timetable, and this schedule is random; list the phase in the states of "
            "a certify.Graph.from_edges, and its age too unless the stays are geometric"
        )


def _check_steady(environment: Any) -> None:
    from phasejax.core import obstacles  # It imports JAX, which stored certificates do without.

    if method := obstacles.timed_dynamics(environment):
        raise ValueError(
            f"in {type(environment).__name__}, what {method} does changes with time, so one graph a phase "
            "cannot describe it; make each stretch with other dynamics a phase, or list the time in the "
            "states of a Graph.from_edges. Rewards and observations may change with time"
        )


def check_rules(environment: Any, owner: type) -> None:
    """`owner` writes its graph beside its rules, so it says nothing of a subclass that changes them."""
    check_whole(environment, "graph")
    for name in ("initial", "transition", "boundary", "legal_actions", "action_space", "reset", "step"):
        if getattr(type(environment), name) is not getattr(owner, name):
            raise TypeError(
                f"{type(environment).__name__} overrides {name}, so the graph of {owner.__name__} may not "
                "describe it; write its own with certify.PhaseGraph.from_phases"
            )


def folded(
    environment: Any, laws: Sequence[Graph], law_at: np.ndarray, *, label: str, player: int = 0
) -> PhaseGraph:
    """From graphs over the same physical states, and which of them each step of the cycle follows."""
    states, schedule = laws[0].num_states, environment.schedule
    used, law_at = np.unique(law_at, return_inverse=True)
    laws = [laws[law] for law in used]
    check_size(edges=sum(law.num_edges for law in laws))

    def joined(name: str, step: int = 0) -> np.ndarray:
        return np.concatenate([getattr(law, name) + at * step for at, law in enumerate(laws)])

    first = laws[law_at[0]]
    return PhaseGraph(
        laws=Graph(
            **{name: joined(name) for name in ("row_action", "row_opponent", "successor", "probability")},
            row_state=joined("row_state", states),
            row_start=offsets(np.concatenate([np.diff(law.row_start) for law in laws])),
            unsafe=joined("unsafe", states),
            initial=first.initial,
            num_states=len(laws) * states,
            exhaustive=first.exhaustive,
            binding=None,
        ),
        law_at=law_at.astype(np.int32),
        physical_states=states,
        loop=0 if schedule.periodic else schedule.period - int(schedule.durations[-1]),
        label=str(label),
        binding=Binding.of(environment, checks.whole("player", player, least=0)),
    )


def unrolled(graph: PhaseGraph, law: Int[np.ndarray, " steps"], target: Int[np.ndarray, " steps"]) -> Graph:
    """A copy of the physical states for each step. Copy i follows `law[i]`, into copy `target[i]`."""
    laws, states, first_row = graph.laws, graph.physical_states, graph.first_row
    first_edge = laws.row_start[first_row]
    rows, edges = np.diff(first_row)[law], np.diff(first_edge)[law]
    row, edge = spans(first_row[law], rows), spans(first_edge[law], edges)
    shift = ((np.arange(len(law)) - law) * states).astype(np.int32)
    return Graph(
        row_state=laws.row_state[row] + shift.repeat(rows),
        row_action=laws.row_action[row],
        row_opponent=laws.row_opponent[row],
        row_start=offsets(laws.row_start[row + 1] - laws.row_start[row]),
        successor=laws.successor[edge] + (target * states).astype(np.int32).repeat(edges),
        probability=laws.probability[edge],
        unsafe=np.flatnonzero(laws.is_unsafe.reshape(-1, states)[law]).astype(np.int32),
        initial=laws.initial,
        num_states=len(law) * states,
        exhaustive=laws.exhaustive,
        binding=None,
    )


def product(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The probability of both. What is possible stays so, however small."""
    return np.where((one > 0) & (other > 0), np.maximum(one * other, np.finfo(float).tiny), 0)


def _checked_boundary(phase: int, matrix: Any, states: int) -> Any:
    from scipy.sparse import csr_array

    if matrix is None:
        return None
    name = f"boundaries[{phase}]"
    if np.shape(matrix) != (states, states):
        raise ValueError(f"{name} must have shape ({states}, {states}), not {np.shape(matrix)}")
    entry = csr_array(matrix).astype(float)
    if not np.all(entry.data >= 0):
        raise ValueError(f"{name} holds a probability that is negative or NaN")
    mass = entry.sum(axis=1)
    if (wrong := ~(np.abs(mass - 1) <= MASS_TOLERANCE)).any():
        raise ValueError(
            f"{name}, state {wrong.argmax()}: the probability mass sums to {mass[wrong][0]:.12g}, not 1"
        )
    entry.data = entry.data / mass.repeat(np.diff(entry.indptr))
    return entry


def _check_endings(phases: Sequence[Graph], phase: int, entered: int, entry: Any) -> None:
    """Play ends in `transition`, before the boundary rule, but the graph sees only the state after it."""
    before, after = phases[phase], phases[entered]
    reached = np.bincount(before.successor, minlength=before.num_states) > 0
    ends, ends_after = (np.bincount(law.row_state, minlength=law.num_states) == 0 for law in (before, after))

    def leads_to(marked: np.ndarray) -> np.ndarray:
        return reached & (marked if entry is None else entry @ marked.astype(float) > 0)

    if (hidden := ends & before.is_unsafe & leads_to(~after.is_unsafe)).any():
        raise ValueError(
            f"state {hidden.argmax()} is unsafe and ends play in phase {phase}, but can be safe on entering "
            f"phase {entered}, so a block's last step into it would not count; keep it unsafe across the "
            "boundary, or give it rows if play goes on"
        )
    if (stranded := ~ends & leads_to(ends_after & ~after.is_unsafe)).any():
        raise ValueError(
            f"from state {stranded.argmax()} of phase {phase}, play enters phase {entered} in a state with "
            "no rows, but a boundary cannot end an episode; give that state rows, or move it with boundaries="
        )


def _crossing(graph: Graph, entry: Any, edges_so_far: int) -> Graph:
    """The last step of a block: the transition, and then the boundary rule."""
    widths = np.diff(entry.indptr)[graph.successor]
    check_size(edges=edges_so_far + int(widths.sum(dtype=np.int64)))
    onward, row = spans(entry.indptr[graph.successor], widths), graph.edge_row.repeat(widths)
    return Graph.from_edges(
        graph.row_state[row],
        graph.row_action[row],
        graph.row_opponent[row],
        entry.indices[onward],
        product(graph.probability.repeat(widths), entry.data[onward]),
        unsafe=graph.unsafe,
        initial=graph.initial,
        exhaustive=graph.exhaustive,
        num_states=graph.num_states,
    )
