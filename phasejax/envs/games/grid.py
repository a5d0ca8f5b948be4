"""Moves on a grid. A cell is (row, column)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from phasejax.core import checks
from phasejax.envs.games.game import numbers

MOVES = 5
LEFT, RIGHT, UP, DOWN, STAY = range(MOVES)
MAX_SIDE = 256


def shape(size: int | tuple[int, int], *, rows: int, columns: int) -> tuple[int, int]:
    """`size` as (rows, columns), each at least the number given here."""
    sides = (size, size) if np.ndim(np.array(size, object)) == 0 else numbers("size", size, (2,))
    return (
        checks.whole("size (rows)", sides[0], least=rows, most=MAX_SIDE),
        checks.whole("size (columns)", sides[1], least=columns, most=MAX_SIDE),
    )


def move(
    cell: Int[Array, "*batch 2"], action: Int[Array, "*batch"], size: tuple[int, int]
) -> Int[Array, "*batch 2"]:
    """Walls clip, and any action past the moves stays put."""
    down = jnp.int32(action == DOWN) - (action == UP)
    right = jnp.int32(action == RIGHT) - (action == LEFT)
    return jnp.clip(cell + jnp.stack([down, right], axis=-1), 0, np.array(size, np.int32) - 1)


def same(one: Int[ArrayLike, "*batch 2"], other: Int[ArrayLike, "*batch 2"]) -> Bool[Array, "*batch"]:
    equal = jnp.equal(one, other)
    return equal[..., 0] & equal[..., 1]


def distance(one: Int[Array, "*batch 2"], other: Int[Array, "*batch 2"]) -> Int[Array, "*batch"]:
    apart = jnp.abs(one - other)
    return apart[..., 0] + apart[..., 1]


def features(cell: Int[Array, "*batch 2"], size: tuple[int, int]) -> Float[Array, "*batch rows+columns"]:
    """The row and the column, each one-hot."""
    parts = [jax.nn.one_hot(cell[..., axis], side, dtype=jnp.float32) for axis, side in enumerate(size)]
    return jnp.concatenate(parts, axis=-1)
