"""Record Stable-Baselines3's updates, so that the tests need no torch.

pip install stable-baselines3 && python tests/agents/record_sb3.py
"""

from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

SPACES = {
    "box": gym.spaces.Box(-1, 1, (2,)),
    "discrete": gym.spaces.Discrete(4),
    "multidiscrete": gym.spaces.MultiDiscrete([3, 2, 4]),
}


class Drift(gym.Env):
    """Random observations and rewards, with terminations and time limits."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, space):
        self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.float32(self.np_random.normal(size=3)), {}

    def step(self, action):
        self.age += 1
        obs, reward = np.float32(self.np_random.normal(size=3)), self.np_random.normal() + np.sum(action)
        return obs, reward, self.np_random.random() < 0.1, self.age == 6, {}


def weights(model, prefix):
    return {f"{prefix}/{name}": value.numpy().copy() for name, value in model.policy.state_dict().items()}


def record(space, target_kl):
    """Two rollouts and updates, so that the second shows what a stop left of Adam's state."""
    env = make_vec_env(lambda: Drift(space), 4, seed=0)
    model = stable_baselines3.PPO(
        "MlpPolicy",
        env,
        n_steps=16,
        batch_size=16,
        n_epochs=4,
        learning_rate=0.01,
        ent_coef=0.01,
        target_kl=target_kl,
        policy_kwargs={"net_arch": [8, 8]},
        seed=0,
    )
    _, callback = model._setup_learn(128)
    model.set_logger(configure(format_strings=[]))
    found, step = weights(model, "start"), env.step
    for turn in range(2):
        steps = []

        def watched(action, steps=steps):
            obs, reward, done, infos = step(action)
            final = [info.get("terminal_observation", row) for info, row in zip(infos, obs, strict=True)]
            steps.append(
                (reward.copy(), done, [info["TimeLimit.truncated"] for info in infos], np.stack(final))
            )
            return obs, reward, done, infos

        with mock.patch.object(env, "step", watched):
            model.collect_rollouts(env, callback, model.rollout_buffer, 16)
        names = ("observations", "actions", "log_probs", "advantages", "returns")
        arrays = {name: getattr(model.rollout_buffer, name).copy() for name in names}
        arrays |= dict(
            zip(
                ("rewards", "ended", "cut_short", "final"),
                map(np.array, zip(*steps, strict=True)),
                strict=True,
            )
        )
        orders = [np.random.default_rng([turn, epoch]).permutation(64) for epoch in range(4)]
        with mock.patch("numpy.random.permutation", side_effect=orders):
            model.train()
        taken = next(iter(model.policy.optimizer.state.values()))["step"]
        arrays |= {"last": model._last_obs, "orders": np.array(orders, np.int16), "adam_steps": int(taken)}
        found |= {f"{turn}/{name}": value for name, value in arrays.items()} | weights(model, str(turn))
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)
    cases = {"version": stable_baselines3.__version__}
    for name, space in SPACES.items():
        for stop, target_kl in (("full", None), ("stopped", 0.004)):
            cases |= {f"{name}/{stop}/{key}": value for key, value in record(space, target_kl).items()}
    np.savez_compressed(Path(__file__).with_name("sb3_updates.npz"), **cases)
