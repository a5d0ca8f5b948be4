"""The one PPO update, step for step Stable-Baselines3's."""

from collections.abc import Callable
from typing import Any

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
_ADAM = optax.scale_by_adam(eps=1e-5)

Scalars = dict[str, Float[Array, ""]]


class Weights(Frozen):
    """Parameters and Adam's state. A head counts its own steps, as it rests when its phase is absent."""

    params: Params
    body_adam: Any
    heads_adam: Any

    @classmethod
    def start(cls, params: Params) -> "Weights":
        body, heads = _split(params)
        return cls(params=params, body_adam=_ADAM.init(body), heads_adam=jax.vmap(_ADAM.init)(heads))


def normalised(advantage: Float[Array, " samples"]) -> Float[Array, " samples"]:
    return (advantage - advantage.mean()) / (advantage.std(ddof=1) + 1e-8)


def loss(
    params: Params, network: Network, ppo: PPO, batch: Batch, shares: Float[Array, " samples"] | None = None
) -> tuple[Float[Array, ""], Scalars]:
    """−min(ρA, clip(ρ)A) + value_coef · (V − target)² − entropy_coef · H, averaged over the minibatch.

    With `shares`, it is their weighted sum over part of a minibatch whose advantages are already normalised.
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
        weights = select(stop, weights, _descend(ppo, weights, gradient, present))
        return weights, tried + 1, stop, jax.tree.map(jnp.add, sums, terms)

    def goes_on(carry: Carry) -> Bool[Array, ""]:
        _, tried, stopped, _ = carry
        return (tried < len(minibatches)) & ~stopped

    start = weights, jnp.int32(0), jnp.array(False), dict.fromkeys(DIAGNOSTICS, jnp.float32(0))
    weights, tried, stopped, sums = jax.lax.while_loop(goes_on, step, start)
    means = {name: total / tried for name, total in sums.items()}
    return weights, means | {"update_share": (tried - stopped).astype(jnp.float32) / len(minibatches)}


def _descend(ppo: PPO, weights: Weights, gradient: Params, present: Bool[Array, " heads"]) -> Weights:
    shrink = jnp.minimum(1, ppo.max_grad_norm / (optax.tree.norm(gradient) + 1e-6))
    body, heads = _split(optax.tree.scale(shrink, gradient))
    body, body_adam = _ADAM.update(body, weights.body_adam)
    heads, heads_adam = jax.vmap(_ADAM.update)(heads, weights.heads_adam)
    heads, heads_adam = select(
        present, (heads, heads_adam), (optax.tree.zeros_like(heads), weights.heads_adam)
    )
    params = optax.tree.add_scale(weights.params, -ppo.learning_rate, body | {"heads": heads})
    return Weights(params=params, body_adam=body_adam, heads_adam=heads_adam)


def _split(params: Params) -> tuple[Params, Params]:
    return {name: part for name, part in params.items() if name != "heads"}, params["heads"]
