"""The one PPO update, step for step Stable-Baselines3's."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from phasejax.agents import distributions
from phasejax.agents.advantages import Batch
from phasejax.agents.network import Network, Params
from phasejax.agents.settings import PPO
from phasejax.core.pytree import Frozen, select, take

KL_STOP_FACTOR = 1.5
DIAGNOSTICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-5

Scalars = dict[str, Float[Array, ""]]


class Weights(Frozen):
    """Parameters and Adam's state. A head counts its own steps, as it rests when its phase is absent."""

    params: Params
    mean: Params
    square: Params
    steps: Int[Array, ""]
    head_steps: Int[Array, " heads"]

    @classmethod
    def start(cls, params: Params) -> "Weights":
        zeros, head_steps = optax.tree.zeros_like(params), jnp.zeros(len(params["heads"]["bias"]), jnp.int32)
        return cls(params=params, mean=zeros, square=zeros, steps=jnp.int32(0), head_steps=head_steps)


def normalised(advantage: Float[Array, " samples"]) -> Float[Array, " samples"]:
    return (advantage - advantage.mean()) / (advantage.std(ddof=1) + 1e-8)


def loss(
    params: Params,
    network: Network,
    ppo: PPO,
    batch: Batch,
    shares: Float[Array, " samples"] | None = None,
    *,
    neglect_coef: float | None = None,
) -> tuple[Float[Array, ""], Scalars]:
    """−min(ρA, clip(ρ)A) + value_coef · (V − target)² − entropy_coef · H, averaged over the minibatch.

    With `shares`, it is their weighted sum over part of a minibatch whose advantages are already normalised.
    With `neglect_coef`, it gains that multiple of `distributions.neglect`.
    """

    def mean(values: Array) -> Float[Array, ""]:
        return values.mean(dtype=jnp.float32) if shares is None else (shares * values).sum()

    outputs = network.actor(params, batch.features, batch.phase)
    log_prob, entropy = distributions.log_prob_and_entropy(
        network.space, outputs, params.get("log_std"), batch.mask, batch.action
    )
    advantage = normalised(batch.advantage) if shares is None else batch.advantage
    log_ratio = log_prob - batch.log_prob
    ratio = jnp.exp(log_ratio)
    clipped = jnp.clip(ratio, 1 - ppo.clip_range, 1 + ppo.clip_range)
    terms = {
        "policy_loss": -mean(jnp.minimum(advantage * ratio, advantage * clipped)),
        "value_loss": mean(jnp.square(network.critic(params, batch.features) - batch.value_target)),
        "entropy": mean(entropy),
        "approx_kl": mean(ratio - 1 - log_ratio),
        "clip_fraction": mean(ratio != clipped),
    }
    total = terms["policy_loss"] + ppo.value_coef * terms["value_loss"] - ppo.entropy_coef * terms["entropy"]
    if neglect_coef is not None:
        total += neglect_coef * mean(distributions.neglect(network.space, outputs, batch.mask))
    return total, terms


def update(
    gradient_of: Callable[[Params, Batch], tuple[Params, Scalars]],
    ppo: PPO,
    weights: Weights,
    batch: Batch,
    minibatches: Int[Array, "steps size"],
) -> tuple[Weights, Scalars]:
    """One gradient step for each row of `minibatches`, until the KL stop fires. Also the mean diagnostics."""
    Carry = tuple[Weights, Int[Array, ""], Bool[Array, ""], Scalars]
    heads = len(weights.params["heads"]["bias"])
    kl_limit = jnp.inf if ppo.target_kl is None else KL_STOP_FACTOR * ppo.target_kl

    def step(carry: Carry) -> Carry:
        weights, tried, _, sums = carry
        minibatch = take(batch, minibatches[tried])
        gradient, terms = gradient_of(weights.params, minibatch)
        stop = terms["approx_kl"] > kl_limit
        present = (minibatch.phase[:, None] == jnp.arange(heads)).any(0) | (heads == 1)
        weights = _adam(ppo, weights, gradient, ~stop, present & ~stop)
        return weights, tried + 1, stop, jax.tree.map(jnp.add, sums, terms)

    def goes_on(carry: Carry) -> Bool[Array, ""]:
        _, tried, stopped, _ = carry
        return (tried < len(minibatches)) & ~stopped

    start = weights, jnp.int32(0), jnp.array(False), dict.fromkeys(DIAGNOSTICS, jnp.float32(0))
    weights, tried, stopped, sums = jax.lax.while_loop(goes_on, step, start)
    means = {name: total / tried for name, total in sums.items()}
    return weights, means | {"update_share": (tried - stopped).astype(jnp.float32) / len(minibatches)}


def _adam(
    ppo: PPO, weights: Weights, gradient: Params, moves: Bool[Array, ""], heads_move: Bool[Array, " heads"]
) -> Weights:
    """A clipped Adam step for the parts that move.

    The step reads the new moments alone, so XLA updates every array in place; `optax.adam` costs two copies.
    """
    shrink = jnp.minimum(1, ppo.max_grad_norm / (optax.tree.norm(gradient) + 1e-6))
    gradient = optax.tree.scale(shrink, gradient)
    steps = jnp.where(moves, optax.safe_increment(weights.steps), weights.steps)
    head_steps = jnp.where(heads_move, optax.safe_increment(weights.head_steps), weights.head_steps)

    def part(name: str, moving: Array, count: Array) -> tuple[Params, Params, Params]:
        old = weights.mean[name], weights.square[name]
        new = (
            optax.tree.update_moment(gradient[name], old[0], BETA1, 1),
            optax.tree.update_moment(gradient[name], old[1], BETA2, 2),
        )
        mean, square = select(moving, new, old)
        age = jnp.maximum(count, 1).astype(jnp.float32)
        rate = jnp.where(moving, ppo.learning_rate / -jnp.expm1(age * math.log(BETA1)), 0)
        unbias = jax.lax.rsqrt(-jnp.expm1(age * math.log(BETA2)))

        def step(value: Array, mean: Array, square: Array) -> Array:
            shape = (*count.shape, *(1,) * (value.ndim - count.ndim))
            return value - rate.reshape(shape) * mean / (jnp.sqrt(square) * unbias.reshape(shape) + EPSILON)

        return jax.tree.map(step, weights.params[name], mean, square), mean, square

    parts = [
        part(name, *((heads_move, head_steps) if name == "heads" else (moves, steps))) for name in gradient
    ]
    params, mean, square = (dict(zip(gradient, column, strict=True)) for column in zip(*parts, strict=True))
    return Weights(params=params, mean=mean, square=square, steps=steps, head_steps=head_steps)
