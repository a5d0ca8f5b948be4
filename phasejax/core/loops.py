"""Control flow in the form that suits the platform. Both forms of each function give the same result.

A CPU branches for free and pays for arithmetic. An accelerator pays for every kernel that it launches, and
stalls at every branch, because the host has to read the condition back.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from phasejax.core import devices
from phasejax.core.pytree import select

UNROLL = 4
STEPS_A_CHECK = 32
LONGEST_PAIRED = 512
LARGEST_PACKED = 4096
"""A larger output of `scan` keeps its own array, which XLA drops if nothing reads it."""

Carry = TypeVar("Carry")
Tree = Any


@jax.custom_batching.custom_vmap
def anywhere(flags: Bool[Array, "*shape"]) -> Bool[Array, ""]:
    """Whether any flag is set, in any member of any `vmap` around it, so that they all take one branch."""
    return flags.any()


@anywhere.def_vmap
def _(_size: int, _batched: Any, flags: Bool[Array, "*shape"]) -> tuple[Bool[Array, ""], bool]:
    return anywhere(flags), False


def if_needed(needed: Bool[Array, "*shape"], work: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`work()`, which must give `otherwise` when nothing is `needed`. A CPU then skips it."""
    return jax.lax.cond(anywhere(needed), work, lambda: otherwise) if devices.on_cpu() else work()


def repeat(
    goes_on: Callable[[Carry], Bool[Array, ""]], step: Callable[[Carry], Carry], start: Carry
) -> Carry:
    """`lax.while_loop` for many short steps."""
    if devices.on_cpu():
        return jax.lax.while_loop(goes_on, step, start)

    def steps(carry: Carry) -> Carry:
        return jax.lax.fori_loop(0, STEPS_A_CHECK, lambda _, old: select(goes_on(old), step(old), old), carry)

    return jax.lax.while_loop(lambda carry: anywhere(goes_on(carry)), steps, start)


def scan(step: Callable[[Carry, Tree], tuple[Carry, Tree]], start: Carry, inputs: Tree) -> tuple[Carry, Tree]:
    """`lax.scan`. On an accelerator a step's outputs are written as one row, by one kernel."""
    if devices.on_cpu():
        return jax.lax.scan(step, start, inputs)
    shapes: Tree = None

    def packing(carry: Carry, item: Tree) -> tuple[Carry, Tree]:
        nonlocal shapes
        carry, outputs = step(carry, item)
        shapes, leaves = jax.tree.map(jax.typeof, outputs), jax.tree.leaves(outputs)
        words = [_to_words(leaf).ravel() for leaf in leaves if _packs(leaf)]
        return carry, (
            jnp.concatenate(words) if words else None,
            [leaf for leaf in leaves if not _packs(leaf)],
        )

    carry, (rows, apart) = jax.lax.scan(packing, start, inputs, unroll=UNROLL)
    sizes = [like.size for like in jax.tree.leaves(shapes) if _packs(like)]
    columns = list(jax.lax.split(rows, sizes, 1)) if sizes else []
    return carry, jax.tree.map(
        lambda like: _from_words(columns.pop(0), like) if _packs(like) else apart.pop(0), shapes
    )


def recurrence(
    terms: Float[Array, "time *batch"],
    decays: Float[Array, "time *batch"],
    start: Float[ArrayLike, "*#batch"] = 0.0,
    *,
    reverse: bool = False,
) -> Float[Array, "time *batch"]:
    """y_t = terms_t + decays_t · y_{t−1}, from y = `start`; with `reverse`, from the last step back."""

    def after(last: Any, term: Array, decay: Array) -> Array:
        return term + jnp.where(decay == 0, 0, decay * last)  # A decay of 0 forgets even a NaN.

    def compose(first: tuple[Array, Array], then: tuple[Array, Array]) -> tuple[Array, Array]:
        return after(first[0], *then), first[1] * then[1]

    if devices.on_cpu():
        first = jnp.zeros_like(terms[0]) + start
        return jax.lax.scan(
            lambda last, item: (after(last, *item),) * 2, first, (terms, decays), reverse=reverse
        )[1]
    return after(start, *jax.lax.associative_scan(compose, (terms, decays), reverse=reverse))


def running_count(flags: Bool[Array, "*batch items"]) -> Int[Array, "*batch items"]:
    """`jnp.cumsum`, which takes an accelerator three kernels. Comparing all pairs takes one."""
    items = jnp.arange(flags.shape[-1])
    if devices.on_cpu() or len(items) > LONGEST_PAIRED:
        return jnp.cumsum(flags, -1, jnp.int32)
    return (flags[..., None, :] & (items <= items[:, None])).sum(-1, jnp.int32)


def _packs(leaf: Array) -> bool:
    return leaf.size <= LARGEST_PACKED and leaf.dtype in (bool, jnp.int32, jnp.float32)


def _to_words(leaf: Array) -> Array:
    return leaf.astype(jnp.int32) if leaf.dtype == bool else jax.lax.bitcast_convert_type(leaf, jnp.int32)


def _from_words(words: Array, like: Any) -> Array:
    leaf = words != 0 if like.dtype == bool else jax.lax.bitcast_convert_type(words, like.dtype)
    return leaf.reshape(len(words), *like.shape)
