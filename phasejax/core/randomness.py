"""JAX's Threefry generator, bit for bit, as straight code.

On a CPU, JAX runs Threefry's rounds as a loop of a dozen kernels, which takes up to a second to compile
wherever it appears. Written out, a draw is one kernel.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl, threefry_prng_impl
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, UInt32

from phasejax.core.pytree import is_key

THREEFRY = "threefry2x32"
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)

Words = UInt32[Array, "*shape"]


def inline(key: PRNGKeyArray) -> PRNGKeyArray:
    """A key that draws what `key` draws. Keep it from users' code: `jax.random.poisson` refuses it."""
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_INLINE) if _is_threefry(key) else key


def split(key: PRNGKeyArray, count: int | Sequence[int] = 2) -> PRNGKeyArray:
    """`jax.random.split`."""
    if not _is_threefry(key):
        return jax.random.split(key, count)  # type: ignore[arg-type]
    shape = tuple(np.atleast_1d(count).tolist())
    return jax.random.wrap_key_data(_split(jax.random.key_data(key), shape), impl=THREEFRY)


def fold_in(key: PRNGKeyArray, number: Int[ArrayLike, ""]) -> PRNGKeyArray:
    """`jax.random.fold_in`."""
    if not _is_threefry(key):
        return jax.random.fold_in(key, number)
    return jax.random.wrap_key_data(_fold_in(jax.random.key_data(key), jnp.uint32(number)), impl=THREEFRY)


def _is_threefry(key: PRNGKeyArray) -> bool:
    return is_key(key) and jax.random.key_impl(key) == THREEFRY


def _encrypt(key: UInt32[Array, "2"], counters: Words) -> tuple[Words, Words]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011)."""
    first, second = (lax.broadcast(key[index], counters.shape) for index in (0, 1))
    schedule = first, second, lax.bitwise_xor(lax.bitwise_xor(first, second), _PARITY)
    x, y = first, lax.add(counters, second)
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = lax.add(x, y)
            turned = lax.shift_left(y, np.uint32(bits)), lax.shift_right_logical(y, np.uint32(32 - bits))
            y = lax.bitwise_xor(x, lax.bitwise_or(*turned))
        x = lax.add(x, schedule[group % 3])
        y = lax.add(lax.add(y, schedule[(group + 1) % 3]), np.uint32(group))
    return x, y


def _counters(shape: tuple[int, ...]) -> Words:
    return lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)


@jax.jit
def _fold_in(key: UInt32[Array, "2"], counters: Words) -> UInt32[Array, "*shape 2"]:
    return jnp.stack(_encrypt(key, counters), -1)


def _split(key: UInt32[Array, "2"], shape: tuple[int, ...]) -> UInt32[Array, "*shape 2"]:
    return _fold_in(key, _counters(shape))


@jax.jit(static_argnums=(1, 2))
def _bits(key: UInt32[Array, "2"], width: int, shape: tuple[int, ...]) -> Words:
    assert width == 32, "only float32 and int32 are drawn"
    return lax.bitwise_xor(*_encrypt(key, _counters(shape)))


_INLINE = define_prng_impl(
    key_shape=(2,),
    seed=threefry_prng_impl.seed,
    split=_split,
    random_bits=_bits,
    fold_in=_fold_in,
    name="inline_threefry2x32",
    tag="fry",
)
