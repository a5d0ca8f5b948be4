"""The one rollout: step the environments under the policy, keeping the sequential part thin."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from phasejax.agents import distributions
from phasejax.agents.network import Network, Params, dwell_table
from phasejax.agents.normalizer import Moments
from phasejax.agents.players import by_environment, by_player, each
from phasejax.agents.settings import PPO
from phasejax.core.environment import Environment, State, TimeStep
from phasejax.core.pytree import Frozen, select


class Seat(Frozen):
    """One player's side of the environments between two steps. A normaliser that is off is None."""

    features: Float[Array, "envs features"]
    phase: Int[Array, " envs"]
    mask: Bool[Array, "envs outputs"] | None
    episode_return: Float[Array, " envs"]
    discounted_return: Float[Array, " envs"]
    violated: Bool[Array, " envs"]
    unsafe_price: Float[Array, ""]
    """Taken off the reward of an unsafe step."""
    obs_moments: Moments | None
    return_moments: Moments | None
    seen: TimeStep | None = None
    """Where a stage asks for it: what `features` were made from, for another network to read."""


class Actors(Frozen):
    states: State
    seats: Seat
    exits: Any = None
    """Where a stage asks for it: the physical state in which each environment's last episode ended."""


class Experience(Frozen):
    """One player's rollout."""

    features: Float[Array, "time envs features"]
    phase: Int[Array, "time envs"]
    mask: Bool[Array, "time envs outputs"] | None
    outputs: Float[Array, "time envs outputs"]
    action: Array
    reward: Float[Array, "time envs"]
    """As it is learned from: priced and normalised."""
    raw_reward: Float[Array, "time envs"]
    episode_return: Float[Array, "time envs"]
    violated: Bool[Array, "time envs"]
    ended: Bool[Array, "time envs"]
    cut_short: Bool[Array, "time envs"]
    """The episode ended at a time limit, so the value of `final_features` is still to come."""
    final_features: Float[Array, "time envs features"]
    seen: TimeStep | None = None


def start_actors(
    network: Network, ppo: PPO, env: Environment, key: PRNGKeyArray, *, keeps_seen: bool = False
) -> Actors:
    def sit(seen: TimeStep) -> Seat:
        features = network.features(seen, dwell_table(env.schedule))
        moments = Moments.start(features.shape[1:]).update(features) if ppo.normalize_obs else None
        zeros = jnp.zeros(ppo.num_envs, jnp.float32)
        return Seat(
            features=moments.standardize(features) if moments else features,
            phase=seen.phase,
            mask=seen.action_mask,
            episode_return=zeros,
            discounted_return=zeros,
            violated=zeros > 0,
            unsafe_price=jnp.float32(0),
            obs_moments=moments,
            return_moments=Moments.start(()) if ppo.normalize_reward else None,
            seen=_in_view(seen) if keeps_seen else None,
        )

    offsets = jnp.arange(ppo.num_envs, dtype=jnp.float32) / ppo.num_envs * ppo.stagger
    states, seen = jax.vmap(env.reset)(jax.random.split(key, ppo.num_envs), offset=offsets)
    return Actors(states=states, seats=each(network.players, sit)(by_player(network.players, seen)))


def rollout(
    network: Network, ppo: PPO, env: Environment, params: Params, actors: Actors, key: PRNGKeyArray
) -> tuple[Actors, Experience, TimeStep]:
    """Each player's experience, and what the environments returned, with axes [time, envs] in front."""
    players, dwells = network.players, dwell_table(env.schedule)

    def decide(params: Params, seat: Seat, noise: Array) -> tuple[Array, Array]:
        outputs = network.actor(params, seat.features, seat.phase)
        return outputs, distributions.choose(network.space, outputs, params.get("log_std"), seat.mask, noise)

    def absorb(
        seat: Seat, outputs: Array, action: Array, result: TimeStep, following: TimeStep
    ) -> tuple[Seat, Experience]:
        ended, unsafe = result.terminated | result.truncated, result.info.get("unsafe", False)
        reward = result.reward - seat.unsafe_price * unsafe
        discounted_return = ppo.gamma * seat.discounted_return + reward
        features, final_features = network.features(following, dwells), network.features(result, dwells)
        obs_moments, return_moments = seat.obs_moments, seat.return_moments
        if obs_moments:
            obs_moments = obs_moments.update(features)
            features, final_features = map(obs_moments.standardize, (features, final_features))
        if return_moments:
            return_moments = return_moments.update(discounted_return)
            reward = return_moments.scale(reward)
        step = Experience(
            features=seat.features,
            phase=seat.phase,
            mask=seat.mask,
            outputs=outputs,
            action=action,
            reward=reward,
            raw_reward=result.reward,
            episode_return=seat.episode_return + result.reward,
            violated=seat.violated | (unsafe > 0),
            ended=ended,
            cut_short=result.truncated & ~result.terminated,
            final_features=final_features,
            seen=seat.seen,
        )
        seat = seat.replace(
            features=features,
            phase=following.phase,
            mask=following.action_mask,
            episode_return=jnp.where(ended, 0, step.episode_return),
            discounted_return=jnp.where(ended, 0, discounted_return),
            violated=step.violated & ~ended,
            obs_moments=obs_moments,
            return_moments=return_moments,
            seen=seat.seen and _in_view(following),
        )
        return seat, step

    def step(actors: Actors, randomness: tuple[Array, PRNGKeyArray]) -> tuple[Actors, Any]:
        noise, (step_keys, reset_keys) = randomness
        outputs, action = each(players, decide)(params, actors.seats, noise)
        played = by_environment(players, distributions.playable(network.space, action))
        states, result = jax.vmap(env.step)(step_keys, actors.states, played)
        ended = result.terminated | result.truncated
        running = states, _in_view(result), actors.exits

        def restart() -> tuple[State, TimeStep, Any]:
            fresh, first = jax.vmap(env.reset)(reset_keys)
            exits = None if actors.exits is None else states.physical
            return select(ended, (fresh, _in_view(first), exits), running)

        states, following, exits = jax.lax.cond(ended.any(), restart, lambda: running)
        following = following.replace(reward=result.reward, terminated=ended, truncated=ended)
        seats, experience = each(players, absorb)(
            actors.seats, outputs, action, by_player(players, result), by_player(players, following)
        )
        return Actors(states=states, seats=seats, exits=exits), (experience, result)

    noise_key, env_key = jax.random.split(key)
    noise = distributions.draw_noise(network.space, noise_key, (ppo.rollout_steps, *actors.seats.phase.shape))
    env_keys = jax.random.split(env_key, (ppo.rollout_steps, 2, ppo.num_envs))
    actors, (experience, results) = jax.lax.scan(step, actors, (noise, env_keys))
    if players is not None:
        experience = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), experience)
    return actors, experience, results


def _in_view(seen: TimeStep) -> TimeStep:
    return seen.replace(reward=None, terminated=None, truncated=None, info={})
