"""Solves a small zero-sum matrix game by the simplex method, under jit and vmap."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def solve(cost: Float[Array, "actions replies"]) -> tuple[Float[Array, " actions"], Float[Array, " replies"]]:
    """The minimiser's mixture of rows, and the maximiser's of columns. Both are always distributions.

    With the costs C moved into [1, 2], x is proportional to the u ≥ 0 that maximises Σ u under Cᵀ u ≤ 1,
    and y to the dual solution. Bland's rule keeps degenerate games from cycling.
    """
    actions, replies = cost.shape
    low, span = cost.min(), cost.max() - cost.min()
    scaled = 1 + (cost - low) / jnp.where(span > 0, span, 1)
    ones = jnp.ones((replies + 1, actions + 1), cost.dtype)
    table = ones.at[:-1, :-1].set(scaled.T).at[-1].set(-1)
    eps, none = jnp.finfo(cost.dtype).eps, actions + replies

    def improvable(state: tuple[Array, ...]) -> Array:
        return (state[0][-1, :-1] < -4 * eps).any() & (state[-1] < 8 * none)

    def pivot(state: tuple[Array, ...]) -> tuple[Array, ...]:
        table, basic, free, count = state
        entering = jnp.argmin(jnp.where(table[-1, :-1] < -4 * eps, free, none))
        column = table[:, entering]
        ratio = jnp.where(column[:-1] > 64 * eps, jnp.maximum(table[:-1, -1], 0) / column[:-1], jnp.inf)
        leaving = jnp.argmin(jnp.where(ratio <= ratio.min(), basic, none))
        in_row, in_column = jnp.arange(replies + 1) == leaving, jnp.arange(actions + 1) == entering
        row = jnp.where(in_column, 1, table[leaving]) / column[leaving]
        table = jnp.where(in_row[:, None], row, jnp.where(in_column, 0, table) - column[:, None] * row)
        swapped = (
            jnp.where(in_row[:-1], free[entering], basic),
            jnp.where(in_column[:-1], basic[leaving], free),
        )
        return table, *swapped, count + 1

    start: tuple[Array, ...] = (table, actions + jnp.arange(replies), jnp.arange(actions), jnp.int32(0))
    table, basic, free, _ = jax.lax.while_loop(improvable, pivot, start)
    x = jnp.where(basic == jnp.arange(actions)[:, None], table[:-1, -1], 0).sum(axis=1)
    y = jnp.where(free == actions + jnp.arange(replies)[:, None], table[-1, :-1], 0).sum(axis=1)
    return _distribution(x), _distribution(y)


def _distribution(weights: Array) -> Array:
    weights = jnp.where(jnp.isfinite(weights) & (weights > 0), weights, 0)
    weights = jnp.where(weights.sum() > 0, weights, 1)
    return weights / weights.sum()
