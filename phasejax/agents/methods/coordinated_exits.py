"""Coordinated's episodes, in which a block begins either afresh or where the block before left off."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from phasejax.agents.methods.views import View
from phasejax.core.environment import Environment, State, TimeStep
from phasejax.core.pytree import Frozen, select, take

DEPTH = 4
"""How many of each environment's exits into a block are kept."""
BLOCK = "coordinated/block"
"""The entry of `info` that says in which block a step was taken."""


class Handovers(Frozen):
    """The latest physical states in which each block was entered, with the boundary rule applied."""

    physical: Any
    """Each leaf has the axes [blocks, envs, DEPTH] in front, with the newest first."""
    filled: Bool[Array, "blocks envs depth"]

    @classmethod
    def empty(cls, physical: Any, blocks: int, envs: int) -> Self:
        """`physical` is one state, for its shapes."""
        slots = blocks, envs, DEPTH
        blank = jax.tree.map(lambda leaf: jnp.zeros((*slots, *leaf.shape), leaf.dtype), physical)
        return cls(physical=blank, filled=jnp.zeros(slots, bool))

    def add(self, physical: Any, block: Int[Array, "phases envs"]) -> Self:
        """Each specialist's exits, less those past the last block. A block has only one predecessor."""
        env = jnp.arange(block.shape[1])

        def push(kept: Array, new: Array) -> Array:
            rows = jnp.concatenate([new[:, :, None], kept[block, env, :-1]], 2)
            return kept.at[block, env].set(rows, mode="drop")

        return jax.tree.map(push, self, self.replace(physical=physical, filled=jnp.ones_like(block, bool)))


class Leg(View):
    """One block of `fixed_phase`. Unlike `fix_phase`'s, its last step really crosses into the next block."""

    handovers: Handovers
    share: Float[ArrayLike, ""]

    def __init__(
        self, env: Environment, phase: Int[Array, ""], handovers: Handovers, share: Float[ArrayLike, ""]
    ) -> None:
        self._wrap(env.replace(fixed_phase=None), fixed_phase=phase, handovers=handovers, share=share)

    def reset(
        self, key: PRNGKeyArray, *, offset: Float[ArrayLike, ""] | None = None
    ) -> tuple[State, TimeStep]:
        reset_key, draw_key, observe_key = jax.random.split(key, 3)
        assert self.fixed_phase is not None
        state, seen = self.env.fix_phase(self.fixed_phase).reset(reset_key, offset=offset)
        coin, place = jax.random.uniform(draw_key, (2,), jnp.float32)
        filled = jnp.cumsum(self.handovers.filled[state.block].ravel(), dtype=jnp.int32)
        slot = jnp.divmod(jnp.argmax(filled > place * filled[-1]), DEPTH)
        stored = take(self.handovers.physical, (state.block, *slot))
        physical = select((coin < self.share) & (filled[-1] > 0), stored, state.physical)
        return state.replace(physical=physical), seen.replace(
            obs=jnp.asarray(self.env.observe(observe_key, physical, seen.phase), jnp.float32),
            action_mask=self.env.legal_actions(physical, seen.phase),
        )

    def step(self, key: PRNGKeyArray, state: State, action: ArrayLike) -> tuple[State, TimeStep]:
        following, seen = self.env.step(key, state, action)
        return following, seen.replace(info=seen.info | {BLOCK: state.block})


class Stretch(View):
    """The shared start's episodes: from a reset in any block, over each boundary with probability `share`.

    The reset comes at most `lead` steps before the block's end. An episode's last block never starts a
    stretch, and always follows the block before.
    """

    share: Float[ArrayLike, ""]
    lead: Float[ArrayLike, ""]

    def __init__(self, env: Environment, share: Float[ArrayLike, ""], lead: Float[ArrayLike, ""]) -> None:
        self._wrap(env, share=share, lead=lead)

    def reset(
        self, key: PRNGKeyArray, *, offset: Float[ArrayLike, ""] | None = None
    ) -> tuple[State, TimeStep]:
        reset_key, block_key, length_key = jax.random.split(key, 3)
        if offset is None:
            schedule = self.schedule
            starts = jnp.where(self.cycles > 1, schedule.blocks, max(schedule.blocks - 1, 1))
            block = jax.random.randint(block_key, (), 0, starts, jnp.int32)
            clock = jnp.round(jnp.maximum(schedule.durations[block] - self.lead, 0)).astype(jnp.int32)
            # Half a step on, so that rounding stays inside the block.
            offset = (schedule.elapsed(block, clock) + jnp.float32(0.5)) / schedule.durations.sum()
        state, seen = self.env.reset(reset_key, offset=offset)
        # Its floor is geometric, and infinite for a share of 1.
        crossings = jax.random.exponential(length_key, dtype=jnp.float32) / jnp.abs(jnp.log(self.share))
        stops_early = crossings < state.blocks_left - 2
        blocks_left = jnp.where(stops_early, crossings.astype(jnp.int32) + 1, state.blocks_left)
        return state.replace(blocks_left=blocks_left), seen
