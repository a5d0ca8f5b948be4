"""Walks a user's function of outcomes, in plain Python, and writes down the table that it describes."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from phasejax.core import checks
from phasejax.core.binding import digest
from phasejax.core.edges import MASS_TOLERANCE

MAX_OUTCOMES = 1_000_000
MAX_PLAYERS = 16

Outcomes = Callable[[Any, Any], Iterable[tuple[float, Hashable, Any]]]


class Listing:
    """Every outcome of every step. Row r is state r // joint actions, with player 0's action the first digit.

    States are numbered as they are met, the starts first. An ended state's rows lead back to it.
    """

    states: tuple[Hashable, ...]
    start: Float[np.ndarray, " starts"]
    row_start: Int[np.ndarray, " rows+1"]
    successor: Int[np.ndarray, " edges"]
    probability: Float[np.ndarray, " edges"]
    passed: Float[np.ndarray, " edges"]
    """The probability of this edge and of those before it in its row. A row ends on exactly 1."""
    reward: Float[np.ndarray, "edges players"]
    ended: Bool[np.ndarray, " states"]
    unsafe: Bool[np.ndarray, "states players"]
    observations: Float[np.ndarray, "states players obs"] | None

    def __init__(
        self,
        outcomes: Outcomes,
        start: Any,
        actions: int,
        players: int,
        unsafe: Callable[[Any], Any] | None,
        observe: Callable[[Any], Any] | None,
    ) -> None:
        for name, function in (("outcomes", outcomes), ("unsafe", unsafe), ("observe", observe)):
            if not callable(function) and (function is not None or name == "outcomes"):
                raise TypeError(f"{name} must be a function of a state, not {function!r}")
        self.actions = checks.whole("actions", actions)
        self.players = checks.whole("players", players, most=MAX_PLAYERS)
        _check_size(self.actions**self.players)
        self._walk(outcomes, start_law(start))
        flags = [(unsafe or _never)(state) for state in self.states]
        self.unsafe = self._each_player("unsafe", flags, 0, self.states.__getitem__) != 0
        self.observations = None
        if observe is not None:
            seen = [np.atleast_1d(observe(state)) for state in self.states]
            self.observations = self._each_player("observe", seen, 1, self.states.__getitem__)
        arrays = (value for value in vars(self).values() if isinstance(value, np.ndarray))
        self.digest = digest([self.actions, *arrays])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Listing) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<{len(self.states):,} states>"

    def _walk(self, outcomes: Outcomes, starts: Mapping[Hashable, float]) -> None:
        joint: list[Any] = list(itertools.product(range(self.actions), repeat=self.players))
        joint = joint if self.players > 1 else [action for (action,) in joint]
        states, numbers = list(starts), {state: number for number, state in enumerate(starts)}
        row_start, ended, edges = [0], [], []
        for state in states:  # The list grows as states are met.
            rows = [_row(outcomes, state, action) for action in joint]
            ended.append(not any(rows))
            for action, row in zip(joint, rows, strict=True):
                if not row and not ended[-1]:
                    raise ValueError(
                        f"outcomes({state!r}, {action!r}) lists nothing, though another action goes on from "
                        "that state. A state ends play under every action or none; let an action that is not "
                        "allowed do what some other does"
                    )
                row = row or [(1.0, state, 0.0)]
                totals = list(itertools.accumulate(chance for chance, _, _ in row))
                for (chance, successor, reward), total in zip(row, totals, strict=True):
                    if (number := numbers.setdefault(successor, len(states))) == len(states):
                        states.append(successor)
                    edges.append((number, chance, total / totals[-1], reward))
                row_start.append(len(edges))
            # Every state still waiting adds an outcome for each joint action, at least.
            _check_size(len(edges) + (len(states) - len(ended)) * len(joint))
        successors, chances, passed, rewards = zip(*edges, strict=True)
        self.states, self.start = tuple(states), np.array(list(starts.values()), np.float64)
        self.row_start, self.successor = np.array(row_start, np.int32), np.array(successors, np.int32)
        self.probability, self.passed = np.array(chances, np.float64), np.array(passed, np.float32)
        self.ended = np.array(ended)

        def source(edge: int) -> Hashable:
            return states[(np.searchsorted(row_start, edge, side="right") - 1) // len(joint)]

        self.reward = self._each_player("a reward", rewards, 0, source)

    def _each_player(
        self, name: str, values: Iterable[Any], rank: int, state: Callable[[int], Hashable]
    ) -> Float[np.ndarray, "values players ..."]:
        """Each of `values` is a number (rank 0) or a vector (rank 1) for all players, or one for each."""
        values = list(values)
        size = np.shape(values[0])[-1:] if rank else ()
        table = np.empty((len(values), self.players, *size), np.float32)
        for at, value in enumerate(values):
            try:
                if not np.isscalar(value) and np.shape(value) not in (size, table.shape[1:]):
                    raise ValueError
                table[at] = value
            except (TypeError, ValueError):
                table[at] = np.nan
        if (bad := ~np.isfinite(table).reshape(len(table), -1).all(axis=1)).any():
            kind = f"vector of {math.prod(size)} finite numbers" if rank else "finite number or flag"
            each = f", or one for each of {self.players} players" * (self.players > 1)
            at = int(bad.argmax())
            raise ValueError(f"{name} must be one {kind}{each}; in state {state(at)!r} it is {values[at]!r}")
        return table


def _never(state: Hashable) -> bool:
    return False


def _check_size(outcomes: int) -> None:
    if outcomes > MAX_OUTCOMES:
        raise ValueError(
            f"the game is too large: it has over {MAX_OUTCOMES:,} outcomes to list. Does a count in the "
            "state grow without bound? For a larger game, give arrays to certify.Graph.from_edges"
        )


def start_law(start: Any) -> dict[Hashable, float]:
    if isinstance(start, list):
        start = {state: count / len(start) for state, count in Counter(start).items()}
    elif not isinstance(start, Mapping):
        if not isinstance(start, Hashable):
            raise TypeError(
                f"start must be a state, a list of states or a dict of probabilities, not {start!r}"
            )
        start = {start: 1}
    starts = {state: checks.number("each probability in start", p, least=0) for state, p in start.items()}
    if abs((total := math.fsum(starts.values())) - 1) > MASS_TOLERANCE:
        raise ValueError(f"the probabilities in start sum to {total:.12g}, not 1")
    return starts


def _row(outcomes: Outcomes, state: Hashable, action: Any) -> list[tuple[float, Hashable, Any]]:
    given = outcomes(state, action)
    listed = list(itertools.islice(given, MAX_OUTCOMES + 1)) if isinstance(given, Iterable) else given
    try:
        row = [(float(chance), successor, reward) for chance, successor, reward in listed]
        hash(tuple(successor for _, successor, _ in row))
    except (TypeError, ValueError):
        raise TypeError(
            f"outcomes({state!r}, {action!r}) must list (probability, next state, reward), with a state that "
            f"can be hashed, such as a tuple; or [] where play has ended. It gives {listed!r:.200}"
        ) from None
    chances = [chance for chance, _, _ in row]
    if row and not (min(chances) >= 0 and abs(sum(chances) - 1) <= MASS_TOLERANCE):
        _check_size(len(row))
        raise ValueError(
            f"the probabilities of outcomes({state!r}, {action!r}) must be at least 0 and sum to 1, "
            f"not {chances!r:.200}"
        )
    return row
