"""Action spaces. In a game, a space describes one player's action."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from phasejax.core import checks


@dataclass(frozen=True, init=False)
class Box:
    """A vector of reals. `low` and `high` are numbers, or one number an entry."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    def __init__(self, low: float | Sequence[float], high: float | Sequence[float], *, size: int = 1) -> None:
        lows, highs, _ = np.broadcast_arrays(low, high, np.empty(checks.whole("size", size)))
        if lows.ndim != 1 or not np.all(lows < highs):
            raise ValueError(f"a Box is a vector with low < high in every entry, not low={low}, high={high}")
        vars(self).update(low=tuple(map(float, lows)), high=tuple(map(float, highs)))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.low),)

    def sample(self, key: PRNGKeyArray) -> Float[Array, " size"]:
        """Uniform where both bounds are finite, and a clipped standard normal elsewhere."""
        low, high = jnp.array(self.low, jnp.float32), jnp.array(self.high, jnp.float32)
        uniform = jax.random.uniform(key, self.shape, jnp.float32, low, high)
        normal = jax.random.normal(key, self.shape, jnp.float32)
        return jnp.where(jnp.isfinite(high - low), uniform, jnp.clip(normal, low, high))


@dataclass(frozen=True)
class Discrete:
    """One of `n` actions, numbered from 0. A mask has shape `[n]`."""

    n: int

    def __post_init__(self) -> None:
        vars(self).update(n=checks.whole("n", self.n))

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.n,)

    def sample(self, key: PRNGKeyArray) -> Int[Array, ""]:
        return jax.random.randint(key, (), 0, self.n, jnp.int32)


@dataclass(frozen=True)
class MultiDiscrete:
    """Independent choices. A mask lists each entry's options in turn, so it has shape `[sum(sizes)]`."""

    sizes: Sequence[int]

    def __post_init__(self) -> None:
        checks.whole("the length of sizes", len(self.sizes))
        vars(self).update(sizes=tuple(checks.whole("each of sizes", size) for size in self.sizes))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.sizes),)

    def sample(self, key: PRNGKeyArray) -> Int[Array, " entries"]:
        return jax.random.randint(key, self.shape, 0, jnp.array(self.sizes), jnp.int32)


Space = Box | Discrete | MultiDiscrete


def options(space: Any, mask: Any) -> list[Any]:
    """A mask cut into the options of each choice. It may be NumPy's or JAX's."""
    ends = np.cumsum(space.sizes).tolist()
    return [mask[..., end - size : end] for size, end in zip(space.sizes, ends, strict=True)]


def leaves_a_choice(space: Any, mask: Any) -> Bool[Array, "*batch"]:
    """Whether every choice has a legal option."""
    return functools.reduce(operator.and_, (part.any(-1) for part in options(space, mask)))


def random_action(
    space: Space, players: int | None, key: PRNGKeyArray, mask: Any
) -> Float[Array, "..."] | Int[Array, "..."]:
    """A legal action for each player."""
    shape = (*(() if players is None else (players,)), *space.shape)
    if isinstance(space, Box):
        # A policy's actions are clipped, so they often lie on a bound.
        low, high = np.array([space.low, space.high], np.float32)
        middle = np.where(np.isfinite(high - low), np.nan_to_num(low) / 2 + np.nan_to_num(high) / 2, 0)
        drawn = jax.vmap(space.sample)(jax.random.split(key, players or 1)).reshape(shape)
        return jnp.clip(middle + 1.25 * (drawn - middle), low, high).astype(jnp.float32)
    scores = jnp.where(mask, jax.random.uniform(key, mask.shape), -1)
    return (
        jnp.stack([part.argmax(-1) for part in options(space, scores)], -1).reshape(shape).astype(jnp.int32)
    )
