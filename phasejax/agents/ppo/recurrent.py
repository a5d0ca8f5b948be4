"""A gated recurrent unit (Cho et al., 2014), and minibatches of whole sequences to train it on.

The memory is appended to a policy's features, so the rollout, the advantages and the checkpoints carry it
like any other input. Only the minibatches differ.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from phasejax.agents.ppo.layers import orthogonal, tanh
from phasejax.agents.ppo.minibatches import shuffled_minibatches
from phasejax.core.spaces import Box, Space

LONGEST_SEQUENCE = 32
"""How many steps a gradient reaches back, at most. The state itself is carried through the whole episode."""

Cell = dict[str, Array]
Units = Float[Array, "*batch units"]


def new_cell(key: PRNGKeyArray, inputs: int, units: int) -> Cell:
    """The units start out keeping their values for 1 to 32 steps, so that a slow signal has a gradient."""
    input_key, state_key = jax.random.split(key)
    keeps = np.linspace(-1, math.log(LONGEST_SEQUENCE), units, dtype=np.float32)
    return {
        "input": jax.random.normal(input_key, (inputs, 3 * units), jnp.float32) / math.sqrt(inputs),
        "state": orthogonal(1.0)(state_key, (units, 3 * units)),
        "bias": jnp.asarray(np.pad(keeps, (0, 2 * units))),
    }


def drive(cell: Cell, inputs: Float[Array, "*batch inputs"]) -> Float[Array, "*batch 3*units"]:
    """The part of a step that does not wait for the step before."""
    return inputs @ cell["input"] + cell["bias"]


def advance(cell: Cell, state: Units, driven: Float[Array, "*batch 3*units"]) -> Units:
    (keep, read, new), own = jnp.split(driven, 3, -1), jnp.split(state @ cell["state"], 3, -1)
    candidate = tanh(new + jax.nn.sigmoid(read + own[1]) * own[2])
    return candidate + jax.nn.sigmoid(keep + own[0]) * (state - candidate)


def unroll(step: Callable[[Any, Any], Any], stored: Any, inputs: Any, length: int) -> Any:
    """Each sample's state after `step`. The samples are [length, sequences] as one axis.

    Only the first of a sequence starts from its `stored` state, so the others depend on the weights.
    """
    if length == 1:
        return step(stored, inputs)
    stored, inputs = jax.tree.map(lambda leaf: leaf.reshape(length, -1, *leaf.shape[1:]), (stored, inputs))
    first = jax.tree.map(lambda leaf: leaf[0], stored)
    _, states = jax.lax.scan(lambda state, given: (step(state, given),) * 2, first, inputs)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), states)


def encoded(space: Space, action: Array) -> Float[Array, "*batch outputs"]:
    """A played action as an input: a Box's as it is, and each choice one-hot."""
    if isinstance(space, Box):
        return action
    choices = action if space.shape else action[..., None]
    parts = [jax.nn.one_hot(choices[..., at], size, dtype=jnp.float32) for at, size in enumerate(space.sizes)]
    return jnp.concatenate(parts, -1)


def largest_divisor(count: int, most: int) -> int:
    return next(size for size in range(min(count, most), 0, -1) if count % size == 0)


def sequence_length(rollout_steps: int, minibatch_size: int) -> int:
    return largest_divisor(math.gcd(rollout_steps, minibatch_size), LONGEST_SEQUENCE)


def shuffled_sequences(
    key: PRNGKeyArray, epochs: int, rollout: tuple[int, int], length: int, size: int
) -> Int[Array, "steps size"]:
    """Minibatches of a rollout of shape [time, envs], in the order that `unroll` takes."""
    time, envs = rollout
    sequences = shuffled_minibatches(key, epochs, time * envs // size, size // length)[:, None]
    steps = sequences // envs * length + jnp.arange(length, dtype=jnp.int32)[:, None]
    return (steps * envs + sequences % envs).reshape(-1, size)
