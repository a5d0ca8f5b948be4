"""Training metrics, summed into a fixed number of bins, so that memory does not grow with the steps."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from phasejax.agents.ppo.network import Network
from phasejax.agents.ppo.rollout import Experience
from phasejax.core.environment import Environment, TimeStep
from phasejax.core.pytree import select
from phasejax.core.spaces import leaves_a_choice

BINS = 100
LARGEST_INFO = 256
"""An array of more numbers, such as a picture, would slow every rollout down."""
NO_LEGAL_ACTION = "no_legal_action"


class Share(NamedTuple):
    """A metric that is a sum over a count, such as of the episodes that ended."""

    total: Float[Array, "*players"]
    number: Float[Array, "*players"]


Shares = dict[str, Any]
"""Each metric of one update, as a `Share` or as a plain mean."""
Totals = dict[str, Float[Array, "bins *players 2"]]


def share(total: Any, number: Any = 1) -> Share:
    return Share(*(part.astype(jnp.float32) for part in jnp.broadcast_arrays(total, number)))


def stacked(shares: Shares) -> dict[str, Float[Array, "*players 2"]]:
    return {name: jnp.stack(x if isinstance(x, Share) else share(x), -1) for name, x in shares.items()}


def of_update(network: Network, experience: Experience, diagnostics: dict[str, Array]) -> Shares:
    ended = experience.ended
    shares = {name: share(mean) for name, mean in diagnostics.items()}
    shares["reward_per_step"] = share(experience.raw_reward.mean())
    shares["episode_return"] = share(jnp.where(ended, experience.episode_return, 0).sum(), ended.sum())
    if "unsafe" in experience.results.info:
        shares["violation_rate"] = share((experience.violated & ended).sum(), ended.sum())
    if network.masked:
        stuck = ~leaves_a_choice(network.space, experience.mask)
        shares[NO_LEGAL_ACTION] = share(stuck.mean(dtype=jnp.float32))
    return shares


def of_info(env: Environment, results: TimeStep) -> Shares:
    """The mean a step of each number in `info`, which for a flag is the share of steps in which it is set."""
    skipped = tuple(start for layer in env._layers() for start in layer._bookkeeping)

    def counts(name: str, values: Array) -> bool:
        real = any(jnp.issubdtype(values.dtype, kind) for kind in (jnp.integer, jnp.floating))
        small = math.prod(values.shape[2:]) <= LARGEST_INFO
        return values.dtype == bool or (real and small and not str(name).startswith(skipped))

    kept = {name: values for name, values in results.info.items() if counts(name, values)}
    return {f"info/{name}": share(values.mean((0, 1), dtype=jnp.float32)) for name, values in kept.items()}


def zeros(shares: Shares) -> Totals:
    return jax.tree.map(lambda leaf: jnp.zeros((BINS, *leaf.shape), jnp.float32), shares)


def updates_per_bin(updates: Any) -> Any:
    return (updates - 1) // BINS + 1


def add(totals: Totals, shares: Shares, done: Int[Array, ""], updates: int) -> Totals:
    # Unsigned division is one kernel, where signed is five.
    current = jnp.arange(BINS) == (jnp.uint32(done) // updates_per_bin(jnp.uint32(updates))).astype(jnp.int32)
    return jax.tree.map(lambda total, new: select(current, total + new, total), totals, shares)


def means(totals: Totals, updates: int) -> dict[str, Float[Array, "points *players"]]:
    """The bins that `updates` fill, over the members on the leading axis. NaN where nothing was counted."""
    points = (updates - 1) // updates_per_bin(updates) + 1
    summed = {name: total[:, :points].sum(0) for name, total in totals.items()}
    return {name: total[..., 0] / total[..., 1] for name, total in summed.items()}
