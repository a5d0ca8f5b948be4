"""A tiny environment whose every quirk is a traced value, so that most tests share its compiled programs."""

import jax
import jax.numpy as jnp
import numpy as np

import phasejax as pj

SETTINGS = {"hidden": (16,), "num_envs": 4, "rollout_steps": 32, "minibatch_size": 64, "epochs": 4}
ROLLOUT = 128
MATCHING = np.float32([[1, 0, 0], [0, 1, 0]])


def ppo(**changes):
    return pj.PPO(**SETTINGS | {"learning_rate": 0.01, "normalize_obs": True} | changes)


class Probe(pj.Environment):
    """Pays `rewards[phase, action]`, and shows its step count times `shows_count`, and its random start."""

    rewards: jax.Array
    legal: jax.Array
    shows_count: float = 0.0
    ends_after: int = 10**9
    nan_below: float = 0.0
    """An episode whose start is under this pays NaN."""

    evaluation_episodes = 4

    @property
    def action_space(self):
        return pj.Discrete(3)

    def initial(self, key, phase):
        return {"count": jnp.int32(0), "start": jax.random.uniform(key, dtype=jnp.float32)}

    def transition(self, key, physical, action, phase):
        reward = jnp.where(
            physical["start"] < self.nan_below, jnp.nan, jnp.asarray(self.rewards)[phase, action]
        )
        count = physical["count"] + 1
        info = {"illegal": ~jnp.asarray(self.legal)[action]}
        return pj.Outcome(
            physical=physical | {"count": count},
            reward=reward,
            terminated=count >= self.ends_after,
            info=info,
        )

    def observe(self, key, physical, phase):
        return jnp.stack([self.shows_count * physical["count"], physical["start"]])

    def legal_actions(self, physical, phase):
        return jnp.asarray(self.legal)


def probe(*, rewards=MATCHING, dwell=5, legal=(True, True, True), **quirks):
    schedule = pj.Schedule.cycle(len(rewards), dwell)
    return Probe(schedule=schedule, rewards=np.float32(rewards), legal=np.array(legal), **quirks)


def train(env=None, architecture=None, *, updates=8, seeds=2, settings=None, **options):
    options = {
        "steps": updates * ROLLOUT,
        "seeds": seeds,
        "ppo": settings or ppo(),
        "progress": False,
    } | options
    return pj.train(env or probe(), architecture or pj.Shared(), **options)


def assert_same(first, second, **tolerance):
    """Bit for bit, unless a tolerance is given."""
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for one, other in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_allclose(
            np.asarray(one, float), np.asarray(other, float), **{"rtol": 0} | tolerance
        )
