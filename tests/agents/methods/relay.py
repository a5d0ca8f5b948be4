"""A tiny environment whose state tells its own history, and whose best action is the phase's number."""

import jax
import jax.numpy as jnp

import phasejax as pj

SPACES = {"box": pj.Box(-3, 3, size=2), "discrete": pj.Discrete(3), "multi": pj.MultiDiscrete((3, 4))}
TINY = pj.PPO(
    hidden=(16,),
    num_envs=4,
    rollout_steps=16,
    minibatch_size=32,
    epochs=4,
    learning_rate=0.01,
    gamma=0.5,
    normalize_obs=True,
    normalize_reward=True,
)
ROLLOUT = 64


class Relay(pj.Environment):
    space: object = pj.static()
    hazard: float = 0.0

    @property
    def action_space(self):
        return self.space

    def initial(self, key, phase):
        return {"age": jnp.int32(0), "boundaries": jnp.int32(0), "mark": jax.random.uniform(key)}

    def transition(self, key, physical, action, phase):
        return pj.Outcome(
            physical=physical | {"age": physical["age"] + 1},
            reward=-jnp.abs(action - phase).mean(),
            terminated=jax.random.uniform(key) < self.hazard,
        )

    def boundary(self, key, physical, phase):
        return physical | {"boundaries": physical["boundaries"] + 1}

    def observe(self, key, physical, phase):
        return jnp.stack([50 + 10 * physical["mark"], physical["boundaries"].astype(jnp.float32)])


def relay(space="discrete", schedule=None, **fields):
    return Relay(schedule=schedule or pj.Schedule.cycle(3, 4), space=SPACES[space], **fields)
