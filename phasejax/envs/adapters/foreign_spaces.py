"""Reads the spaces of gymnax and JaxMARL, whose classes have the same names and fields."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from phasejax.core.pytree import is_key
from phasejax.core.spaces import Box, Discrete, MultiDiscrete, Space


def action_space(space: Any) -> Space:
    if _is(space, "Discrete"):
        return Discrete(space.n)
    if _is(space, "MultiDiscrete"):
        return MultiDiscrete(np.asarray(space.num_categories).tolist())
    if _is(space, "Box") and jnp.issubdtype(space.dtype, jnp.floating):
        low, high = (
            np.broadcast_to(bound, space.shape).ravel().tolist() for bound in (space.low, space.high)
        )
        return Box(low, high)
    raise TypeError(
        f"actions must be Discrete, MultiDiscrete or a Box of reals, and these are a {type(space).__name__}; "
        "wrap the environment so that it takes one of those, and unpack the action in its step"
    )


def as_vector(space: Any, obs: Any) -> Float[Array, " obs"]:
    """An observation as a network reads it: flat, with each Discrete part one-hot."""
    if _is(space, "Discrete") and jnp.ndim(obs) == 0:
        return jax.nn.one_hot(obs, space.n, dtype=jnp.float32)
    if _is(space, "Dict") and isinstance(obs, Mapping):
        parts = [as_vector(space.spaces.get(name), obs[name]) for name in sorted(obs)]
    elif _is(space, "Tuple"):
        parts = [as_vector(*pair) for pair in zip(space.spaces, obs, strict=True)]
    else:
        parts = [jnp.ravel(jnp.asarray(leaf, jnp.float32)) for leaf in jax.tree.leaves(obs)]
    return jnp.concatenate(parts)


def arrays_of(info: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `info` that an evaluation can add up."""
    numbers = {name: value for name, value in info.items() if isinstance(value, jax.Array | int | float)}
    return {name: value for name, value in numbers.items() if not is_key(value)}


def _is(space: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(space).__mro__)
