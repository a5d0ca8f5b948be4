"""Which phase is active when."""

import collections
import itertools
import unicodedata
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from phasejax.core import chains, checks, randomness
from phasejax.core.chains import StayLaw
from phasejax.core.pytree import Frozen, static

MAX_BLOCKS = 2**17
MAX_STEPS = 2**31 - 1
MAX_SCANNED = 4096
"""Up to so many blocks, a reset goes through them all. A longer schedule carries an index."""


class Schedule(Frozen):
    """A sequence of blocks, each a phase and the number of steps that it lasts.

    `Schedule([0, 1, 0, 2], [100, 50, 20, 50])` repeats phase 0 within a cycle. With `periodic=False` the
    sequence plays once. Durations are traced, so a sweep over them compiles once. `names`, one a phase,
    label the phases in tables and plots, and change nothing else.

    There may be up to 131,072 blocks, which is 14 years of hours, and an episode has under 2³¹ steps.
    For phases that keep to no timetable, see `random`.
    """

    order: Int[Array, " blocks"]
    durations: Int[Array, " blocks"]
    occurrences: Int[Array, " blocks"]
    """How many earlier blocks of the cycle have the same phase."""
    phases: int = static()
    max_occurrences: int = static()
    periodic: bool = static()

    def __init__(
        self,
        order: Sequence[int],
        durations: int | Sequence[int],
        *,
        periodic: bool = True,
        names: Sequence[str] | None = None,
    ) -> None:
        checks.whole("the number of blocks in order", len(order), most=MAX_BLOCKS)
        listed = np.asarray(order).tolist() if isinstance(order, jax.Array) else order
        order = [checks.whole("each phase in order", phase, least=0, most=MAX_BLOCKS) for phase in listed]
        if missing := set(range(max(order))) - set(order):
            raise ValueError(
                f"order never visits phase {min(missing)}; number the phases from 0 without gaps"
            )
        given = [durations] * len(order) if np.ndim(durations) == 0 else np.asarray(durations).tolist()
        if len(given) != len(order):
            raise ValueError(
                f"{len(given)} durations for {len(order)} blocks; give one number, or one a block"
            )
        steps = [checks.whole("dwell (a block's duration)", duration) for duration in given]
        checks.whole("the sum of the durations", sum(steps), most=MAX_STEPS)
        counters: dict[int, Any] = collections.defaultdict(itertools.count)
        occurrences = [next(counters[phase]) for phase in order]
        self._assign(
            order=jnp.asarray(np.array(order, np.int32)),
            durations=jnp.asarray(np.array(steps, np.int32)),
            occurrences=jnp.asarray(np.array(occurrences, np.int32)),
            phases=max(order) + 1,
            max_occurrences=max(occurrences) + 1,
            periodic=checks.flag("periodic", periodic),
        )
        if names is not None:
            self._assign(_note=_checked_names(names, self.phases))
        if len(order) > MAX_SCANNED and type(self) is Schedule:
            # A class of its own, as the fields of a shorter one are part of the identity of what is stored.
            object.__setattr__(self, "__class__", IndexedSchedule)
            self._assign(**_index(self))

    @classmethod
    def cycle(
        cls, phases: int, dwell: int | Sequence[int], *, names: Sequence[str] | None = None
    ) -> "Schedule":
        """Phases 0, 1, ... in turn for ever, with one `dwell` for all or one for each."""
        order = range(checks.whole("phases", phases, most=MAX_BLOCKS))
        return cls(order, dwell) if names is None else cls(order, dwell, names=names)

    @staticmethod
    def random(
        transitions: Any,
        dwell: float | Sequence[float] | StayLaw,
        *,
        steps: int,
        hidden: bool = False,
        names: Sequence[str] | None = None,
    ) -> "Schedule":
        """Phases that come at random. An episode starts in phase 0, and draws its own blocks as it goes.

        The draws come from the keys of `reset` and `step`, and never depend on the actions. So all policies
        of one seed are scored on the same phases.

        Clock features use a phase's mean stay, to the nearest step, which is what `durations` holds. A clock
        that counts down to a boundary stops at that mean. There is one block for each phase, `period` is
        `steps`, and `at`, `elapsed` and `following` are refused, as is all else that needs a timetable.

        That includes `Coordinated`, `cycles`, `drift=True`, `calibrate`, yardsticks, and the diagnostics that
        replay single blocks, such as `explain`. `reward_by_age` and `decompose` work.

        Args:
            transitions: a square matrix. When a stay in phase i ends, row i has the probability of each phase
                to come next. A phase may follow itself: that is a boundary too, and the clock starts anew.
            dwell: the mean stay, as one number or one a phase. Stays are then geometric: each step is the
                last with probability 1 / dwell. For another law, give a JAX function `dwell(key, phase)` that
                draws one stay, which is rounded to whole steps. Its mean is estimated from 16,384 draws.
            steps: the length of an episode.
            hidden: keep the phase and the clock from every policy that is scored or deployed. Training still
                knows them, and so do the time steps that `reset` and `step` return.
            names: one a phase.

        Raises:
            ValueError: if a row does not sum to 1, a phase cannot be reached, or a dwell is under 1.
        """
        return RandomSchedule(transitions, dwell, steps, hidden, names)

    def replace(self, **changes: Any) -> Self:
        copy = super().replace(**changes)
        if self.names is not None and len(self.names) == copy.phases:
            copy._assign(_note=self.names)
        return copy

    @property
    def names(self) -> tuple[str, ...] | None:
        """One a phase, or None. They are for the host, and compiled code sees None."""
        return self._note

    def label(self, phase: int) -> str:
        """The phase's name, or else "phase 3"."""
        return label(self.names, checks.whole("phase", phase, least=0, most=self.phases - 1))

    @property
    def blocks(self) -> int:
        return self.order.shape[-1]

    @property
    def period(self) -> int:
        """Steps in one pass through the blocks."""
        return int(np.asarray(self.durations).sum())

    def at(self, time: Any) -> tuple[Int[np.ndarray, "*shape"], Int[np.ndarray, "*shape"]]:
        """The phase and the clock (steps since its block began) at each `time`, on the host.

        A schedule that is not periodic repeats its last block once the sequence is over.
        """
        time, durations = np.asarray(time, np.int64), np.asarray(self.durations, np.int64)
        if np.any(time < 0):
            raise ValueError("time must be at least 0")
        starts = np.cumsum(durations) - durations
        time = time % self.period if self.periodic else time
        block = np.searchsorted(starts, time, side="right") - 1
        return np.asarray(self.order)[block], (time - starts[block]) % durations[block]

    def elapsed(self, block: Int[Array, ""], clock: Int[Array, ""]) -> Int[Array, ""]:
        """The steps since the cycle began, at this `clock` of this `block`. It can be traced."""
        return jnp.where(jnp.arange(self.blocks) < block, self.durations, 0).sum(dtype=jnp.int32) + clock

    def following(self, block: Int[Array, ""]) -> Int[Array, ""]:
        return jnp.where(block + 1 < self.blocks, block + 1, 0 if self.periodic else block)

    @property
    def _steps(self) -> Int[Array, ""]:
        """`period`, traced."""
        return self.durations.sum(dtype=jnp.int32)

    def _locate(self, share: Float[ArrayLike, ""]) -> tuple[Int[Array, ""], Int[Array, ""]]:
        """The block and the clock once this share of the cycle has passed."""
        ends = jnp.cumsum(self.durations, dtype=jnp.int32)
        time = jnp.minimum((share * ends[-1]).astype(jnp.int32), ends[-1] - 1)
        block = jnp.sum(ends <= time, dtype=jnp.int32)
        return block, time - ends[block] + self.durations[block]

    def _draw_block(self, key: PRNGKeyArray, phase: Int[Array, ""]) -> Int[Array, ""]:
        """One of the blocks of `phase`, evenly."""
        candidates = self.order == phase
        if self.max_occurrences > 1:
            candidates = jnp.where(candidates, jax.random.uniform(key, candidates.shape), -1)
        return jnp.argmax(candidates).astype(jnp.int32)


class IndexedSchedule(Schedule):
    """What `Schedule` gives for many blocks. Neither a step nor a reset goes through them all."""

    starts: Int[Array, " blocks+1"]
    by_phase: Int[Array, " blocks"]
    """The blocks of phase 0, then those of phase 1, and so on."""
    firsts: Int[Array, " phases+1"]
    """Where each phase begins in `by_phase`."""

    def replace(self, **changes: Any) -> Self:
        copy = super().replace(**changes)
        copy._assign(**_index(copy))
        return copy

    def elapsed(self, block: Int[Array, ""], clock: Int[Array, ""]) -> Int[Array, ""]:
        return jnp.asarray(self.starts)[block] + clock

    @property
    def _steps(self) -> Int[Array, ""]:
        return self.starts[-1]

    def _locate(self, share: Float[ArrayLike, ""]) -> tuple[Int[Array, ""], Int[Array, ""]]:
        time = jnp.minimum((share * self._steps).astype(jnp.int32), self._steps - 1)
        block = jnp.searchsorted(self.starts, time, side="right").astype(jnp.int32) - 1
        return block, time - self.starts[block]

    def _draw_block(self, key: PRNGKeyArray, phase: Int[Array, ""]) -> Int[Array, ""]:
        place = jax.random.randint(key, (), self.firsts[phase], self.firsts[phase + 1], jnp.int32)
        return self.by_phase[place]


class RandomSchedule(Schedule):
    """What `Schedule.random` gives. A block's number is its phase, and a `State` holds what was drawn."""

    transitions: Float[Array, "phases phases"]
    dwell: Float[Array, " phases"]
    """The mean stays."""
    steps: Int[Array, ""]
    law: StayLaw | None = static()
    """None for geometric stays."""
    hidden: bool = static()

    def __init__(self, transitions: Any, dwell: Any, steps: int, hidden: bool, names: Any) -> None:
        matrix, law = chains.checked_transitions(transitions), dwell if callable(dwell) else None
        phases = len(matrix)
        means = chains.sampled_stays(law, phases).mean(1) if law else chains.checked_means(dwell, phases)
        super().__init__(range(phases), 1, periodic=False, names=names)
        self._assign(
            durations=jnp.asarray(np.round(means).astype(np.int32)),
            transitions=jnp.asarray(matrix),
            dwell=jnp.asarray(means.astype(np.float32)),
            steps=jnp.asarray(np.int32(checks.whole("steps", steps, most=MAX_STEPS))),
            law=law,
            hidden=checks.flag("hidden", hidden),
        )

    def replace(self, **changes: Any) -> Self:
        if "durations" in changes or "law" in changes or ("dwell" in changes and self.law):
            raise ValueError("this would part the stays from their means; call Schedule.random anew")
        if "dwell" in changes:
            dwell = jnp.broadcast_to(jnp.asarray(changes["dwell"], jnp.float32), (self.phases,))
            changes |= {"dwell": dwell, "durations": chains.as_stay(dwell)}
        return super().replace(**changes)

    @property
    def period(self) -> int:
        return int(self.steps)

    def at(self, time: Any) -> NoReturn:
        raise _no_timetable("Schedule.at", "read ts.phase and ts.clock as an episode is played")

    def elapsed(self, block: Int[Array, ""], clock: Int[Array, ""]) -> NoReturn:
        raise _no_timetable("Schedule.elapsed", "give your method a parameter named time")

    def following(self, block: Int[Array, ""]) -> NoReturn:
        raise _no_timetable("Schedule.following", "its transitions have the chance of each next phase")

    @property
    def _steps(self) -> Int[Array, ""]:
        return jnp.asarray(self.steps, jnp.int32)

    def _locate(self, share: Float[ArrayLike, ""]) -> NoReturn:
        raise _no_timetable("a place in the cycle", "reset with an offset")

    def _next(
        self, key: PRNGKeyArray, block: Int[Array, ""], *, moves: Any
    ) -> tuple[Int[Array, ""], Int[Array, ""]]:
        """The block that follows, or unless it `moves` the same one, and its stay."""
        for_phase, for_stay = jax.random.uniform(randomness.inline(key), (2,), jnp.float32)
        block = jnp.where(moves, chains.next_phase(jnp.asarray(self.transitions)[block], for_phase), block)
        if self.law is None:
            return block, chains.geometric(jnp.asarray(self.dwell)[block], for_stay)
        return block, chains.as_stay(self.law(randomness.fold_in(key, 2), block))

    def _walk(self, key: PRNGKeyArray, time: Int[Array, ""]) -> tuple[Array, Array, Array]:
        """The block, its stay and the clock, this many steps into a new episode."""

        def go_on(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            block, stay, left = carry
            return *self._next(randomness.fold_in(key, 1 + left), block, moves=True), left - stay

        first = *self._next(randomness.fold_in(key, 0), jnp.int32(0), moves=False), time
        return jax.lax.while_loop(lambda carry: carry[2] >= carry[1], go_on, first)

    def _long_stays(self) -> Int[np.ndarray, " phases"]:
        """For each phase, a stay that at most 1% of them exceed, within an episode."""
        if self.law is not None:
            stays = np.quantile(chains.sampled_stays(self.law, self.phases), 0.99, axis=1, method="higher")
        else:
            with np.errstate(divide="ignore"):
                stays = np.ceil(np.log(0.01) / np.log1p(-1 / np.asarray(self.dwell, np.float64)))
        return np.clip(stays, 1, self.period).astype(np.int64)


def is_random(schedule: Schedule) -> bool:
    return isinstance(schedule, RandomSchedule)


def is_hidden(schedule: Schedule) -> bool:
    return isinstance(schedule, RandomSchedule) and schedule.hidden


def check_timetable(schedule: Schedule, asker: str, instead: str) -> None:
    if is_random(schedule):
        raise _no_timetable(asker, instead)


def _no_timetable(asker: str, instead: str) -> ValueError:
    return ValueError(f"{asker} needs a fixed timetable, and this schedule is random; {instead}")


def label(names: Sequence[str] | None, phase: int) -> str:
    """`Schedule.label`, for a result that keeps only the names."""
    return f"phase {phase}" if names is None else names[phase]


def _index(schedule: Schedule) -> dict[str, Int[Array, " entries"]]:
    counts = jnp.bincount(schedule.order, length=schedule.phases)
    return {
        "starts": jnp.cumulative_sum(jnp.asarray(schedule.durations), dtype=jnp.int32, include_initial=True),
        "by_phase": jnp.argsort(schedule.order).astype(jnp.int32),
        "firsts": jnp.cumulative_sum(counts, dtype=jnp.int32, include_initial=True),
    }


def _checked_names(names: Any, phases: int) -> tuple[str, ...]:
    if isinstance(names, str | bytes | Set | Mapping) or not isinstance(names, Collection):
        raise TypeError(f"names must be a list with a name for each phase in turn, not {names!r}")
    if len(names) != phases:
        raise ValueError(f"{len(names)} names for {phases} phases; give one a phase, not one a block")
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"each of names must be text, not {name!r}")
        if not name.strip() or any(unicodedata.category(each) in ("Cc", "Cs", "Zl", "Zp") for each in name):
            raise ValueError(f"each of names must be one line of text that is not blank, not {name!r}")
    [(commonest, count)] = collections.Counter(names).most_common(1)
    if count > 1:
        raise ValueError(f"names has {commonest!r} {count} times; give each phase a name of its own")
    return tuple(map(str, names))
