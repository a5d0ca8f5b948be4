"""A sparse transition graph of a finite game, seen by one player."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from phasejax.core import checks, edges, storm
from phasejax.core.binding import Binding, digest
from phasejax.core.edges import MAX_EDGES, MAX_STATES, check_size

__all__ = ["MAX_EDGES", "MAX_STATES", "Binding", "Graph", "check_size"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Graph:
    """States, the choices of a player and of its opponent, and the successors of each pair of choices.

    A **row** is a triple (state, action, opponent action) with a distribution over successors. Rows are
    numbered in the order of that triple: row `i` is `(row_state[i], row_action[i], row_opponent[i])`, and
    its edges are `row_start[i]:row_start[i + 1]` of `successor` and `probability`, in the order of the
    successor. Whatever is given for each row (radii, counts) uses this numbering; `row` looks it up.

    A listed successor of probability 0 is kept: it is legal, so padding may move mass to it. A state with
    no row ends play. The arrays are read-only NumPy arrays. Build one with `from_edges` or `from_storm`.
    """

    row_state: Int[np.ndarray, " rows"]
    row_action: Int[np.ndarray, " rows"]
    row_opponent: Int[np.ndarray, " rows"]
    row_start: Int[np.ndarray, " rows+1"]
    successor: Int[np.ndarray, " edges"]
    probability: Float[np.ndarray, " edges"]
    unsafe: Int[np.ndarray, " unsafe"]
    """The unsafe states, in order."""
    initial: Int[np.ndarray, " resets"]
    """The states in which an episode can start, in order."""
    num_states: int
    exhaustive: bool
    """False if `initial` is only a sample of the resets."""
    binding: Binding | None

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    @classmethod
    def from_edges(
        cls,
        state: ArrayLike,
        action: ArrayLike,
        opponent: ArrayLike,
        successor: ArrayLike,
        probability: ArrayLike,
        *,
        unsafe: ArrayLike,
        initial: ArrayLike,
        exhaustive: bool = True,
        num_states: int | None = None,
        environment: Any = None,
        player: int = 0,
    ) -> "Graph":
        """A graph from five arrays with an entry for each edge, in any order. Duplicate edges add up.

        A single number stands for every edge, so `opponent=0` gives an MDP. States may offer different
        actions and successors, but every action of a state meets the same opponent actions. `unsafe` and
        `initial` list states. `num_states` defaults to one more than the largest state of any edge.
        `environment` and `player` bind the graph to that environment's class, version and parameters.
        """
        exhaustive = checks.flag("exhaustive", exhaustive)
        player = checks.whole("player", player, least=0)
        binding = None if environment is None else Binding.of(environment, player)
        rows, num_states = edges.to_rows(state, action, opponent, successor, probability, num_states)
        resets = edges.state_list("initial", initial, num_states)
        if not resets.size:
            raise ValueError("initial lists no state; a certificate is a claim about the states of reset")
        return cls(
            **rows,
            unsafe=edges.state_list("unsafe", unsafe, num_states),
            initial=resets,
            num_states=num_states,
            exhaustive=exhaustive,
            binding=binding,
        )

    @classmethod
    def from_storm(
        cls,
        path: str | os.PathLike[str],
        *,
        unsafe: str,
        constants: Mapping[str, bool | int | float | str] | None = None,
        chooser: str = "agent",
    ) -> "Graph":
        """The graph of a DTMC or MDP in a PRISM, JANI, DRN or UMB file, read by stormpy (an extra).

        `unsafe` is a label, or a condition such as `'"finished" & x > 2'`. `chooser` says who resolves the
        model's choices: the `"agent"`, who avoids the unsafe states, or the `"opponent"`, who seeks them.
        """
        arrays, binding = storm.read(path, unsafe, constants or {}, chooser)
        return dataclasses.replace(cls.from_edges(**arrays), binding=binding)

    @property
    def num_rows(self) -> int:
        return len(self.row_state)

    @property
    def num_edges(self) -> int:
        return len(self.successor)

    @functools.cached_property
    def num_actions(self) -> int:
        return int(self.row_action.max(initial=0)) + 1

    @functools.cached_property
    def num_opponent_actions(self) -> int:
        return int(self.row_opponent.max(initial=0)) + 1

    @functools.cached_property
    def hash(self) -> str:
        """The SHA-256 of everything in the graph. It does not depend on the order of the given edges."""
        values = (getattr(self, field.name) for field in dataclasses.fields(self))
        return digest(dataclasses.asdict(v) if isinstance(v, Binding) else v for v in values)

    def row(self, state: ArrayLike, action: ArrayLike, opponent: ArrayLike) -> Int[np.ndarray, "*shape"]:
        """The number of each given row. It is an error if the graph has no such row."""
        wanted = np.broadcast_arrays(state, action, opponent)
        keys = edges.row_key(self.row_state, self.row_action, self.row_opponent)
        found = np.searchsorted(keys, edges.row_key(*wanted)).clip(max=self.num_rows - 1)
        listed = (self.row_state[found], self.row_action[found], self.row_opponent[found])
        missing = np.any(np.not_equal(listed, wanted), axis=0)
        if missing.any():
            first = (int(column[missing].flat[0]) for column in wanted)
            raise ValueError(f"the graph has no row for {edges.name_row(*first)}")
        return found

    @property
    def edge_row(self) -> Int[np.ndarray, " edges"]:
        """The row of each edge."""
        return np.repeat(np.arange(self.num_rows, dtype=np.int32), np.diff(self.row_start))

    @property
    def is_unsafe(self) -> Bool[np.ndarray, " states"]:
        mask = np.zeros(self.num_states, bool)
        mask[self.unsafe] = True
        return mask

    def __repr__(self) -> str:
        name = "" if self.binding is None else f"{self.binding.name}, "
        return f"Graph({name}{self.num_states:,} states, {self.num_rows:,} rows, {self.num_edges:,} edges)"
