"""The one rollout: step the environments under the policy, then value what happened."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from phasejax.agents import distributions
from phasejax.agents.architectures import Multipolicy
from phasejax.agents.network import Network, Params, dwell_table
from phasejax.agents.normalizer import Moments
from phasejax.agents.settings import PPO
from phasejax.core.environment import Environment, State, TimeStep
from phasejax.core.pytree import Frozen, select


class Actors(Frozen):
    """A learner's environments between two steps, with its normalisers (None when they are off)."""

    states: State
    features: Float[Array, "envs features"]
    phase: Int[Array, " envs"]
    mask: Bool[Array, "envs outputs"] | None
    episode_return: Float[Array, " envs"]
    discounted_return: Float[Array, " envs"]
    obs_moments: Moments | None
    return_moments: Moments | None


class Batch(Frozen):
    """What an update learns from."""

    features: Float[Array, "samples features"]
    phase: Int[Array, " samples"]
    mask: Bool[Array, "samples outputs"] | None
    action: Array
    log_prob: Float[Array, " samples"]
    advantage: Float[Array, " samples"]
    value_target: Float[Array, " samples"]


class _Step(Frozen):
    features: Float[Array, "envs features"]
    phase: Int[Array, " envs"]
    mask: Bool[Array, "envs outputs"] | None
    outputs: Float[Array, "envs outputs"]
    action: Array
    reward: Float[Array, " envs"]
    raw_reward: Float[Array, " envs"]
    episode_return: Float[Array, " envs"]
    ended: Bool[Array, " envs"]
    bootstraps: Bool[Array, " envs"]
    """The episode ended at a time limit, so the value of `final_features` is still to come."""
    final_features: Float[Array, "envs features"]


def start_actors(network: Network, ppo: PPO, env: Environment, key: PRNGKeyArray) -> Actors:
    offsets = jnp.arange(ppo.num_envs, dtype=jnp.float32) / ppo.num_envs if ppo.stagger else None
    states, seen = jax.vmap(env.reset)(jax.random.split(key, ppo.num_envs), offset=offsets)
    features = network.features(seen, dwell_table(env.schedule))
    moments = Moments.start(features.shape[1:]).update(features) if ppo.normalize_obs else None
    zeros = jnp.zeros(ppo.num_envs, jnp.float32)
    return Actors(
        states=states,
        features=moments.standardize(features) if moments else features,
        phase=seen.phase,
        mask=seen.action_mask,
        episode_return=zeros,
        discounted_return=zeros,
        obs_moments=moments,
        return_moments=Moments.start(()) if ppo.normalize_reward else None,
    )


def collect(
    network: Network, ppo: PPO, env: Environment, params: Params, actors: Actors, key: PRNGKeyArray
) -> tuple[Actors, Batch, dict[str, Float[Array, ""]]]:
    """One rollout, as a batch in time-major order, with the sums that the training metrics need."""
    actors, steps = _act(network, ppo, env, params, actors, key)
    flat = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), steps)
    values = network.critic(params, jnp.concatenate([flat.features, actors.features])).reshape(
        -1, ppo.num_envs
    )
    final_values = network.critic(params, flat.final_features).reshape(steps.reward.shape)
    following = jnp.where(steps.ended, jnp.where(steps.bootstraps, final_values, 0), values[1:])
    advantage = advantages(
        steps.reward + ppo.gamma * following - values[:-1], steps.ended, ppo.gamma * ppo.gae_lambda
    )
    log_prob, _ = distributions.log_prob_and_entropy(
        network.space, flat.outputs, params.get("log_std"), flat.mask, flat.action
    )
    batch = Batch(
        features=flat.features,
        phase=flat.phase,
        mask=flat.mask,
        action=flat.action,
        log_prob=log_prob,
        advantage=advantage.ravel(),
        value_target=(advantage + values[:-1]).ravel(),
    )
    sums = {
        "reward_per_step": steps.raw_reward.mean(),
        "episode_return": jnp.where(steps.ended, steps.episode_return, 0).sum(),
        "episodes": steps.ended.sum(dtype=jnp.float32),
    }
    return actors, batch, sums


def advantages(
    errors: Float[Array, "time envs"], ended: Bool[Array, "time envs"], decay: float
) -> Float[Array, "time envs"]:
    """Generalised advantages: A_t = δ_t + decay · A_{t+1}, cut where an episode ends."""

    def earlier(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        error, cut = step
        advantage = error + jnp.where(cut, 0, decay * later)
        return advantage, advantage

    return jax.lax.scan(earlier, jnp.zeros_like(errors[0]), (errors, ended), reverse=True)[1]


def _act(
    network: Network, ppo: PPO, env: Environment, params: Params, actors: Actors, key: PRNGKeyArray
) -> tuple[Actors, _Step]:
    """The sequential part, kept thin: noise is drawn before it and the critic runs after it."""
    dwells = dwell_table(env.schedule)
    time_limits_end = isinstance(network.architecture, Multipolicy) and network.architecture.terminal

    def step(actors: Actors, randomness: tuple[Array, PRNGKeyArray]) -> tuple[Actors, _Step]:
        noise, (step_keys, reset_keys) = randomness
        outputs = network.actor(params, actors.features, actors.phase)
        action = distributions.choose(network.space, outputs, params.get("log_std"), actors.mask, noise)
        states, result = jax.vmap(env.step)(
            step_keys, actors.states, distributions.playable(network.space, action)
        )
        ended = result.terminated | result.truncated
        final_features = network.features(result, dwells)

        def view(states: State, seen: TimeStep) -> tuple[State, Array, Array, Array | None]:
            return states, network.features(seen, dwells), seen.phase, seen.action_mask

        running = states, final_features, result.phase, result.action_mask
        states, features, phase, mask = jax.lax.cond(
            ended.any(),
            lambda: select(ended, view(*jax.vmap(env.reset)(reset_keys)), running),
            lambda: running,
        )

        obs_moments, return_moments, reward = actors.obs_moments, actors.return_moments, result.reward
        discounted_return = ppo.gamma * actors.discounted_return + reward
        if obs_moments:
            obs_moments = obs_moments.update(features)
            features, final_features = (
                obs_moments.standardize(features),
                obs_moments.standardize(final_features),
            )
        if return_moments:
            return_moments = return_moments.update(discounted_return)
            reward = return_moments.scale(reward)

        record = _Step(
            features=actors.features,
            phase=actors.phase,
            mask=actors.mask,
            outputs=outputs,
            action=action,
            reward=reward,
            raw_reward=result.reward,
            episode_return=actors.episode_return + result.reward,
            ended=ended,
            bootstraps=result.truncated & ~result.terminated & (not time_limits_end),
            final_features=final_features,
        )
        actors = Actors(
            states=states,
            features=features,
            phase=phase,
            mask=mask,
            episode_return=jnp.where(ended, 0, record.episode_return),
            discounted_return=jnp.where(ended, 0, discounted_return),
            obs_moments=obs_moments,
            return_moments=return_moments,
        )
        return actors, record

    noise_key, env_key = jax.random.split(key)
    noise = distributions.draw_noise(network.space, noise_key, (ppo.rollout_steps, ppo.num_envs))
    return jax.lax.scan(
        step, actors, (noise, jax.random.split(env_key, (ppo.rollout_steps, 2, ppo.num_envs)))
    )
