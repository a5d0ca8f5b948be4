"""Rechecks a certificate from the raw edges. It shares no arithmetic with the solver."""

import dataclasses
from typing import Any

import numpy as np

from phasejax.certify.certificate import Certificate, Status, fingerprint
from phasejax.certify.inequality import broken_inequality
from phasejax.core.edges import MASS_TOLERANCE, missing_row, name_row_of
from phasejax.core.phase_graph import AnyGraph, PhaseGraph

_KINDS: dict[str, Any] = {
    **dict.fromkeys(("lower", "upper", "policy"), np.ndarray),
    **dict.fromkeys(("levels", "upper_by_time", "rank"), np.ndarray | None),
    **dict.fromkeys(("demand", "demand_lower", "max_risk"), float | int),
    "radius": float | int | np.ndarray,
    "floor": int | np.integer,
    "horizon": int | np.integer | None,
    "mixed": bool | np.bool_,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Validation:
    """True if the certificate's upper bound holds on the graph, and its status follows from its bounds.

    That is not yet a verdict of safety: `status` may be `infeasible`.
    """

    valid: bool
    """Also the truth value of this object."""
    status: Status
    """The certificate's own status if it is valid, which may be `infeasible`; otherwise `invalid`."""
    reason: str | None
    """The first fault that was found, or why a valid certificate is infeasible."""

    def __bool__(self) -> bool:
        return self.valid


def validate(graph: AnyGraph, certificate: Certificate) -> Validation:
    """Check that `certificate` is about `graph`, that its upper bound holds, and that it is unaltered.

    The bound is checked under the certificate's policy, with no tolerance. So are the graph's probability
    sums, its unsafe, goal and start states, the environment that it is bound to, the status and the hashes.
    With a goal, the policy is also checked not to stall. The lower bound is not rechecked.

    Args:
        graph: A graph that you built yourself. The hashes detect changes, but are not signatures.
        certificate: From `solve` or `load`.

    Returns:
        A result that is true for any sound certificate, an `infeasible` one included.

    Raises:
        TypeError: If the arguments are not a graph and a certificate. Other faults are in the result.
    """
    if not isinstance(graph, AnyGraph) or not isinstance(certificate, Certificate):
        kinds = f"{type(graph).__name__} and {type(certificate).__name__}"
        raise TypeError(f"validate takes a Graph and a Certificate, not {kinds}")
    if reason := (
        _broken_timeline(graph)
        or _broken_timeline(certificate.graph)
        or _subject(graph, certificate)
        or broken_graph(graph)
        or _settings(graph, certificate)
        or broken_inequality(graph, certificate)
        or _claims(graph, certificate)
        or _hashes(graph, certificate)
    ):
        return Validation(valid=False, status="invalid", reason=reason)
    return Validation(valid=True, status=certificate.status, reason=certificate.reason)


def _subject(graph: AnyGraph, certificate: Certificate) -> str | None:
    solved = certificate.graph
    if solved.binding != graph.binding:
        if solved.binding is None or graph.binding is None:
            return "only one of the certificate and the graph is bound to an environment"
        return f"the certificate is for {solved.binding.difference(graph.binding)}"
    if type(solved) is not type(graph):
        return f"the certificate is for a {type(solved).__name__}, not a {type(graph).__name__}"
    if solved.num_states != graph.num_states:
        return f"the certificate is for {solved.num_states:,} states, not {graph.num_states:,}"
    if (solved.goal is None) != (graph.goal is None):
        return "only one of the certificate and the graph has a goal"
    for noun, name in (("unsafe labels", "unsafe"), ("resets", "initial"), ("goals", "goal")):
        listed = getattr(solved, name), getattr(graph, name)
        if not np.array_equal(*listed) and len(differing := np.setxor1d(*listed)):
            return f"the {noun} of the certificate and the graph differ at state {differing[0]}"
    if solved.exhaustive != graph.exhaustive:
        return "the certificate and the graph differ on whether the resets are exhaustive"
    return None


def _broken_timeline(graph: AnyGraph) -> str | None:
    if not isinstance(graph, PhaseGraph):
        return None
    laws, states, law_at = graph.laws, graph.physical_states, graph.law_at
    if states < 1 or laws.num_states % states:
        return "the graph's laws are not all over its physical states"
    if law_at.ndim != 1 or law_at.dtype != np.int32 or not 0 <= graph.loop < len(law_at):
        return "the graph's cycle does not close"
    if law_at.min() < 0 or law_at.max() >= laws.num_states // states:
        return "a step of the graph follows a law that it does not list"
    if np.any(laws.successor >= states) or np.any(laws.initial >= states):
        return "a successor or a reset of the graph is not a physical state"
    return broken_graph(laws)


def broken_graph(graph: AnyGraph) -> str | None:
    """The first way in which the arrays are not a graph, in words. `dataclasses.replace` checks nothing."""
    if isinstance(graph, PhaseGraph):
        return _broken_timeline(graph)
    start, edges = graph.row_start, len(graph.successor)
    sizes = {len(graph.row_state), len(graph.row_action), len(graph.row_opponent), len(start) - 1}
    if (
        len(sizes) > 1
        or start[0]
        or not start[-1] == edges == len(graph.probability)
        or not edges
        or np.diff(start).min() < 1
    ):
        return "the graph's rows do not account for its edges"
    if graph.probability.dtype != np.float64:
        return f"the graph's probabilities must be float64, not {graph.probability.dtype}"
    if not len(graph.initial):
        return "the graph lists no reset"
    for listed in (graph.row_state, graph.unsafe, graph.initial, graph.goal):
        if listed is not None and np.any((listed < 0) | (listed >= graph.num_states)):
            return "the graph lists a state that is out of range"
    if (memory := graph.memory) is not None and (
        memory.ndim != 2 or memory.size != graph.num_states or memory.min() < 0 or memory.max() >= len(memory)
    ):
        return "the graph's automaton does not account for its states"
    steps = [np.diff(column) for column in (graph.row_state, graph.row_action, graph.row_opponent)]
    if np.any(np.where(steps[0] != 0, steps[0], np.where(steps[1] != 0, steps[1], steps[2])) <= 0):
        return "the graph's rows are out of order"
    if reason := missing_row(graph.row_state, graph.row_action, graph.row_opponent):
        return reason
    wrong = ~(graph.probability >= 0) | (graph.successor < 0) | (graph.successor >= graph.num_states)
    if wrong.any():
        row = np.searchsorted(start, wrong.argmax(), side="right") - 1
        return f"{name_row_of(graph, row)}: a probability or a successor is out of range"
    mass = np.add.reduceat(graph.probability, start[:-1])
    if (wrong := ~(np.abs(mass - 1) <= MASS_TOLERANCE)).any():
        where = name_row_of(graph, wrong.argmax())
        return f"{where}: the probability mass sums to {mass[wrong][0]:.12g}, not 1"
    return None


def _settings(graph: AnyGraph, certificate: Certificate) -> str | None:
    states, horizon, levels = graph.num_states, certificate.horizon, certificate.levels
    for name, kinds in _KINDS.items():
        if not isinstance(value := getattr(certificate, name), kinds):
            return f"{name} cannot be a {type(value).__name__}"
    if horizon is None and certificate.upper_by_time is not None:
        return "upper_by_time is given, but there is no horizon"
    listed = states
    if isinstance(graph, PhaseGraph):
        if levels is not None or certificate.mixed or np.ndim(certificate.radius):
            return "a certificate for a PhaseGraph has one radius, no levels and no mixtures"
        # What follows reads only the rows, which the laws hold.
        listed, graph = states if horizon is None else graph.physical_states, graph.laws
    steps = () if horizon is None else (horizon,)
    shapes = {
        "lower": (states,),
        "upper": (states,),
        "policy": (*steps, listed, *((graph.num_actions,) if certificate.mixed else ())),
        "radius": (graph.num_rows,) if np.ndim(certificate.radius) else (),
        "max_risk": (),
    }
    if horizon is not None:
        shapes["upper_by_time"] = (horizon + 1, listed)
    if levels is not None:
        shapes["levels"] = (*levels.shape[:1], states, graph.num_opponent_actions)
    for name, shape in shapes.items():
        array = np.asarray(getattr(certificate, name))
        if array.shape != shape or not np.can_cast(array.dtype, float):
            return f"{name} must be numbers of shape {shape} for this graph, not of shape {array.shape}"
        if name == "policy" and not certificate.mixed:
            continue
        if not np.all((array >= 0) & (array <= (1 + 1e-5 if name in ("policy", "levels") else 1))):
            return f"{name} holds a number outside [0, 1]"
    if not 0 <= certificate.floor < (1 if levels is None else len(levels)):
        return f"there is no level at floor {certificate.floor}"
    for number, level in enumerate(() if levels is None else levels):
        mass = np.bincount(graph.row_state, level[graph.row_state, graph.row_opponent], states)
        if (wrong := ~(mass[graph.row_state] > 0)).any():
            return f"state {graph.row_state[wrong][0]}: level {number} plays none of the opponent's actions"
    return None


def _claims(graph: AnyGraph, certificate: Certificate) -> str | None:
    if (wrong := certificate.lower > certificate.upper).any():
        return f"state {wrong.argmax()}: the lower bound exceeds the upper bound"
    low, high = (float(bound[graph.initial].max()) for bound in (certificate.lower, certificate.upper))
    if (certificate.demand_lower, certificate.demand) != (low, high):
        return f"the demand is given as {certificate.demand!r}, but over the resets it is {low!r} to {high!r}"
    if certificate.status == "invalid":
        return certificate.reason or "the certificate says that it is invalid"
    if high <= certificate.max_risk:
        status = "certified" if graph.exhaustive else "certified_on_declared_reset_support"
    else:
        status = "infeasible" if low > certificate.max_risk else "invalid"
    if not certificate.certificate_inductive:
        return f"the certificate is {certificate.status}, but says that it is not inductive"
    if (certificate.status, certificate.reset_feasible) != (status, high <= certificate.max_risk):
        return f"a demand of {high!r} at a limit of {certificate.max_risk!r} is {status}, not as claimed"
    return None


def _hashes(graph: AnyGraph, certificate: Certificate) -> str | None:
    # A copy has no remembered hash.
    if any(dataclasses.replace(each).hash != certificate.graph_hash for each in {graph, certificate.graph}):
        return "the graph's hash is not that of the graph that was solved: an edge or a probability differs"
    if fingerprint(certificate) != certificate.hash:
        return "the certificate's hash does not match its contents: it was changed after it was solved"
    return None
