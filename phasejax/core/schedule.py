"""Which phase is active when."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from phasejax.core import checks
from phasejax.core.pytree import Frozen, static

MAX_BLOCKS = 4096
MAX_STEPS = 2**31 - 1


class Schedule(Frozen):
    """A sequence of blocks, each a phase and the number of steps that it lasts.

    `Schedule([0, 1, 0, 2], [100, 50, 20, 50])` repeats phase 0 within a cycle. With `periodic=False` the
    sequence plays once. Durations are traced, so a sweep over them compiles once.
    """

    order: Int[Array, " blocks"]
    durations: Int[Array, " blocks"]
    occurrences: Int[Array, " blocks"]
    """How many earlier blocks of the cycle have the same phase."""
    phases: int = static()
    max_occurrences: int = static()
    periodic: bool = static()

    def __init__(
        self, order: Sequence[int], durations: int | Sequence[int], *, periodic: bool = True
    ) -> None:
        checks.whole("the number of blocks in order", len(order), most=MAX_BLOCKS)
        order = [checks.whole("each phase in order", phase, least=0, most=MAX_BLOCKS) for phase in order]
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
        occurrences = [order[:block].count(phase) for block, phase in enumerate(order)]
        self._assign(
            order=jnp.asarray(np.array(order, np.int32)),
            durations=jnp.asarray(np.array(steps, np.int32)),
            occurrences=jnp.asarray(np.array(occurrences, np.int32)),
            phases=max(order) + 1,
            max_occurrences=max(occurrences) + 1,
            periodic=checks.flag("periodic", periodic),
        )

    @classmethod
    def cycle(cls, phases: int, dwell: int | Sequence[int]) -> "Schedule":
        """Phases 0, 1, ... in turn for ever, with one `dwell` for all or one for each."""
        return cls(range(checks.whole("phases", phases, most=MAX_BLOCKS)), dwell)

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
