"""One learner's training: rollout, advantages and update, over and over."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from phasejax.agents.minibatches import shuffled_minibatches
from phasejax.agents.network import Network
from phasejax.agents.rollout import Actors, collect, start_actors
from phasejax.agents.settings import PPO
from phasejax.agents.update import DIAGNOSTICS, Weights, update
from phasejax.core.environment import Environment
from phasejax.core.pytree import Frozen, static

# Metrics are summed into this many bins, so neither memory nor the compiled program depends on the budget.
BINS = 100
METRICS = ("reward_per_step", "episode_return", "episodes", "update_share", *DIAGNOSTICS)


class Learner(Frozen):
    weights: Weights
    actors: Actors
    specialty: Int[Array, ""]
    """The phase that a specialist trains on."""
    key: PRNGKeyArray
    sums: Float[Array, "bins metrics"]


class Stage(Frozen):
    """What all learners of a run have in common."""

    env: Environment
    ppo: PPO
    updates_per_bin: int
    network: Network = static()

    def view(self, specialty: Int[Array, ""]) -> Environment:
        return self.env.fix_phase(specialty) if self.network.specialised else self.env


def start(stage: Stage, seed_key: PRNGKeyArray, specialty: Int[Array, ""]) -> Learner:
    init_key, reset_key, key = jax.random.split(jax.random.fold_in(seed_key, specialty), 3)
    actors = start_actors(stage.network, stage.ppo, stage.view(specialty), reset_key)
    return Learner(
        weights=Weights.start(stage.network.init(init_key, actors.features)),
        actors=actors,
        specialty=specialty,
        key=key,
        sums=jnp.zeros((BINS, len(METRICS)), jnp.float32),
    )


def advance(stage: Stage, first: Int[Array, ""], last: Int[Array, ""], learner: Learner) -> Learner:
    """Run updates `first` to `last`, the last excluded. How a run is cut into such calls changes nothing."""
    network, ppo, env = stage.network, stage.ppo, stage.view(learner.specialty)
    count = ppo.num_envs * ppo.rollout_steps // ppo.minibatch_size

    def iterate(index: Int[Array, ""], learner: Learner) -> Learner:
        key, rollout_key, shuffle_key = jax.random.split(learner.key, 3)
        actors, batch, played = collect(
            network, ppo, env, learner.weights.params, learner.actors, rollout_key
        )
        minibatches = shuffled_minibatches(shuffle_key, ppo.epochs, count, ppo.minibatch_size)
        weights, learned = update(network, ppo, learner.weights, batch, minibatches)
        metrics = jnp.stack([(played | learned)[name] for name in METRICS])
        sums = learner.sums.at[index // stage.updates_per_bin].add(metrics)
        return learner.replace(weights=weights, actors=actors, key=key, sums=sums)

    return jax.lax.fori_loop(first, last, iterate, learner)
