"""A bound on the risk of one player in one episode, with everything that is needed to recheck it."""

import dataclasses
from typing import Literal

import numpy as np
from jaxtyping import Float, Int

from phasejax.certify.report import describe, statements
from phasejax.core import markup
from phasejax.core.binding import digest
from phasejax.core.phase_graph import AnyGraph, PhaseGraph

Status = Literal["certified", "certified_on_declared_reset_support", "infeasible", "invalid"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Certificate:
    """Under `policy`, the probability of reaching an unsafe state from state s is at most `upper[s]`.

    If the graph has a goal, that is the probability of not reaching a goal before an unsafe state. No policy
    does better than `lower[s]`, unless it randomises and `mixed` is false. The arrays are read-only NumPy
    arrays; `print` gives a report.
    """

    status: Status
    """It is "certified" if the validated bound is within `max_risk`, and "infeasible" if the lower bound is
    over it. It is "invalid" if validation failed, or `max_risk` lies between the two bounds. Where the start
    states are only a sample, "certified" becomes "certified_on_declared_reset_support"."""
    reason: str | None
    """Why the status is `infeasible` or `invalid`."""
    demand: float
    """The largest upper bound over the start states: a risk limit that this certificate can meet."""
    demand_lower: float
    """The largest lower bound over the start states: no smaller risk limit can be met."""
    max_risk: float
    """The risk limit that it was solved for."""
    lower: Float[np.ndarray, " states"]
    """Each state's lower bound. `validate` does not recheck it."""
    upper: Float[np.ndarray, " states"]
    """Each state's upper bound. It is established only if `certificate_inductive`."""
    policy: np.ndarray
    """The safest action of each state, -1 where play has ended. If `mixed`, probabilities, [states, actions].
    With a `horizon`, it has a leading axis for the steps already taken."""
    upper_by_time: Float[np.ndarray, "horizon+1 states"] | None
    """With a `horizon`, the bound after each number of steps. Its first row is `upper`.
    For a `PhaseGraph` the steps fix the time in the cycle, so this and `policy` list only physical states."""
    solver_converged: bool
    """Whether the bounds are within `gap` of each other in every state."""
    certificate_inductive: bool
    """Whether the upper bound passed the validator."""
    reset_feasible: bool
    """Whether `demand` is within `max_risk`."""
    levels: Float[np.ndarray, "levels states opponent_actions"] | None
    """As given to `solve`, like `floor`, `radius`, `mixed`, `horizon`, `precision` and `graph`."""
    floor: int
    radius: float | Float[np.ndarray, " rows"]
    mixed: bool
    horizon: int | None
    precision: str
    graph: AnyGraph
    graph_hash: str
    """The hash that `graph` had when it was solved."""
    hash: str
    """The SHA-256 of every other field, taken when it was solved."""
    rank: Int[np.ndarray, " states"] | None = None
    """For a goal with no `horizon`: the proof that `policy` does not stall. Wherever `upper` is below 1, each
    step has some chance of a state of lower rank."""

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    @property
    def certified(self) -> bool:
        """Whether the status is one of the two that bound the risk by `max_risk`."""
        return self.status.startswith("certified")

    def __repr__(self) -> str:
        return (
            f"Certificate({self.status}, demand={self.demand!r}, max_risk={self.max_risk!r}, {self.graph!r})"
        )

    def __str__(self) -> str:
        return describe(self)

    def _repr_html_(self) -> str:
        return markup.table((), statements(self))


def first_bound(graph: AnyGraph, by_time: np.ndarray) -> Float[np.ndarray, " states"]:
    """The `upper` that goes with an `upper_by_time`."""
    return graph.first_met(by_time) if isinstance(graph, PhaseGraph) else by_time[0]


# Saved files hold this hash, so the list is part of their format.
_HASHED = (
    *("status", "reason", "demand", "demand_lower", "max_risk", "lower", "upper", "policy", "upper_by_time"),
    *("solver_converged", "certificate_inductive", "reset_feasible", "levels", "floor", "radius", "mixed"),
    *("horizon", "precision", "graph_hash"),
)


def fingerprint(certificate: Certificate) -> str:
    values = [getattr(certificate, name) for name in _HASHED]
    values += [] if certificate.rank is None else [certificate.rank]
    return digest(value.item() if isinstance(value, np.generic) else value for value in values)


def sealed(certificate: Certificate) -> Certificate:
    return dataclasses.replace(certificate, hash=fingerprint(certificate))
