"""The fixed-point loop, and a single step of every state."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from phasejax.certify.layout import Kernel, Layout
from phasejax.certify.operators import UP, bellman


class Settled(NamedTuple):
    values: Float[Array, " slots"]
    still: Bool[Array, ""]
    """Whether every stage came to rest within the limit."""
    updates: Int[Array, ""]
    """The number of block updates, which bounds the length of any chain of roundings."""


@functools.partial(jax.jit, static_argnames="randomise")
def settle(
    layout: Layout,
    kernel: Kernel,
    values: Float[Array, " slots"],
    rounding: ArrayLike = UP,
    rising: ArrayLike = True,
    limit: ArrayLike = 100_000,
    *,
    randomise: bool = False,
) -> Settled:
    """Repeat V ← max(V, TV), or min if not `rising`, until nothing moves. A stage gets `limit` sweeps.

    rising, rounded up     at rest TV ≤ V, so V is an upper bound, whatever the start
    falling, rounded down  at rest V < TV wherever V > 0, so V is a lower bound, whatever the start
    rising, rounded down   a lower bound stays one at every step
    falling, rounded up    a V with TV ≤ V stays one at every step

    The second needs no care for end components. If V exceeded the value V* by δ > 0 at most, then at that
    state V < TV ≤ T(V* + δ) ≤ V* + δ = V.
    """
    blocks, size = len(layout.restart), layout.block_size

    def update(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        values, pending, start, block, sweeps, moved, still, updates = carry
        # Each write waits for the next turn. Reading a vector and then writing to it makes XLA copy it all.
        values = jax.lax.dynamic_update_slice_in_dim(values, pending, start, 0)
        start = block * size
        old = jax.lax.dynamic_slice_in_dim(values, start, size) if blocks > 1 else pending
        new, _ = bellman(layout, kernel, values, rounding, block, randomise=randomise)
        new = jnp.where(rising, jnp.maximum(old, new), jnp.minimum(old, new))
        moved |= (new != old).any()
        first = layout.restart[block]
        ends = first >= 0
        again = ends & moved & (sweeps + 1 < limit)
        block = jnp.where(again, first, block + 1)
        sweeps = jnp.where(again, sweeps + 1, jnp.where(ends, 0, sweeps))
        return (
            values,
            new,
            start,
            block,
            sweeps,
            moved & ~ends,
            still & (again | ~(ends & moved)),
            updates + 1,
        )

    zero = jnp.int32(0)
    carry: tuple[Array, ...] = (
        values,
        values[:size],
        zero,
        zero,
        zero,
        jnp.bool(False),
        jnp.bool(True),
        jnp.zeros((), int),
    )
    values, pending, *_, still, updates = jax.lax.while_loop(lambda carry: carry[3] < blocks, update, carry)
    return Settled(values.at[(blocks - 1) * size : -2].set(pending), still, updates)


@functools.partial(jax.jit, static_argnames="randomise")
def settle_batch(
    layout: Layout, kernels: Kernel, values: Array, rounding: ArrayLike, limit: ArrayLike, *, randomise: bool
) -> Settled:
    """`settle`, rising, for kernels stacked on a leading axis."""
    return jax.vmap(
        lambda kernel: settle(layout, kernel, values, rounding, True, limit, randomise=randomise)
    )(kernels)


@functools.partial(jax.jit, static_argnames="randomise")
def step(
    layout: Layout,
    kernel: Kernel,
    values: Float[Array, " slots"],
    rounding: ArrayLike = UP,
    *,
    randomise: bool = False,
) -> tuple[Float[Array, " slots"], list[Array]]:
    """TV for every state at once, and the strategies that attain it, by group and then block."""
    new, strategies = jax.lax.map(
        lambda block: bellman(layout, kernel, values, rounding, block, randomise=randomise),
        jnp.arange(len(layout.restart)),
    )
    return jnp.concatenate([new.ravel(), values[-2:]]), strategies
