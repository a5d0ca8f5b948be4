"""What the gymnax adapter costs, against stepping the same environment bare.

    python benchmarks/adapters.py

Every side plays the same random actions in a jitted scan, with keys drawn beforehand and parameters traced,
resets ended episodes, and returns observations, rewards and both flags. "step" is gymnax's own `step`, which
computes a reset every time. "step_env" is the least that a user could write by hand: gymnax's raw transition,
with resets only on steps where an episode ends, as in our rollout and in the adapter's columns. The sides
take turns, and each figure is the best of its runs.
"""

import time

import gymnax
import jax
import numpy as np
import tyro

import phasejax as pj
from phasejax.core.pytree import select

CHANGES = {
    "CartPole-v1": {"length": 0.55, "polemass_length": 0.055},
    "Pendulum-v1": {"l": 1.5},
    "Breakout-MinAtar": {},
}


def own_step(env):
    def play(params, keys, actions):
        def step(state, given):
            obs, state, *rest, _ = jax.vmap(env.step, (0, 0, 0, None))(given[0], state, given[1], params)
            return state, (obs, *rest)

        return jax.lax.scan(step, jax.vmap(env.reset, (0, None))(keys[0], params)[1], (keys, actions))[1]

    return play


def by_hand(env):
    def step(params, key, state, action):
        obs, state, reward, terminated, _ = env.step_env(key, state, action, params)
        return state, (obs, reward, terminated, env.is_truncated(state, params))

    return with_resets(lambda params, key: env.reset(key, params)[1], step)


def adapted():
    def step(env, key, state, action):
        state, ts = env.step(key, state, action)
        return state, (ts.obs, ts.reward, ts.terminated, ts.truncated)

    return with_resets(lambda env, key: env.reset(key)[0], step)


def with_resets(reset, step):
    def play(world, keys, actions):
        def fresh(keys):
            return jax.vmap(reset, (None, 0))(world, keys)

        def advance(state, given):
            state, seen = jax.vmap(step, (None, 0, 0, 0))(world, given[0], state, given[1])
            ended = seen[2] | seen[3]
            return jax.lax.cond(
                ended.any(), lambda: select(ended, fresh(given[0]), state), lambda: state
            ), seen

        return jax.lax.scan(advance, fresh(keys[0]), (keys, actions))[1]

    return play


def main(copies: tuple[int, ...] = (8, 256), steps: int = 1 << 16, repeats: int = 9) -> None:
    print("million steps a second, and the adapter's time over that of `step`")
    print(f"{'':18}{'copies':>7}{'step':>8}{'step_env':>10}{'1 phase':>16}{'2 phases':>16}")
    for name, changes in CHANGES.items():
        env, params = gymnax.make(name)
        one, two = pj.envs.from_gymnax(env), pj.envs.from_gymnax(env, [{}, changes])
        for count in copies:
            keys = jax.random.split(jax.random.key(0), (steps // count, count))
            actions = jax.vmap(jax.vmap(one.action_space.sample))(jax.random.split(keys[0, 0], keys.shape))
            sides = [(own_step(env), params), (by_hand(env), params), (adapted(), one), (adapted(), two)]
            compiled = [jax.jit(play).lower(world, keys, actions).compile() for play, world in sides]
            best = np.full(len(sides), np.inf)
            for _ in range(repeats):
                for side, (_, world) in enumerate(sides):
                    start = time.perf_counter()
                    jax.block_until_ready(compiled[side](world, keys, actions))
                    best[side] = min(best[side], time.perf_counter() - start)
            rates = keys.size / best / 1e6
            ours = "".join(f"{rates[side]:9.2f} ({best[side] / best[0]:.2f})" for side in (2, 3))
            print(f"{name:18}{count:7}{rates[0]:8.2f}{rates[1]:10.2f}{ours}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
