"""Shielded steps a second, beside MASA-Safe-RL's probabilistic shield wrapper.

    python -m venv masa && masa/bin/pip install masa-safe-rl
    python benchmarks/shield.py --masa-python masa/bin/python

Both sides play random actions, drawn beforehand, at a budget of 0.1 in episodes of up to 100 steps, with the
simulator and the resets in the time. The peer plays its BridgeCrossing (400 states, 5 actions), one
environment at a time, which is all that it offers. We play Pursuit (508 states, 5 actions for each of two
players, three opponent levels). Each figure is the best of five runs, and compilation is shown apart.
"""

import json
import pathlib
import subprocess
import time

import jax
import jax.numpy as jnp
import tyro

import phasejax as pj
from phasejax.core.pytree import select

STEPS, REPEATS = 1 << 18, 5


def play(env, keys, noise):
    def step(carry, inputs):
        state, mask = carry
        scores = jnp.where(mask, inputs[1], -1).reshape(*mask.shape[:2], *env.action_space.shape, -1)
        state, seen = jax.vmap(env.step)(inputs[0], state, scores.argmax(axis=-1))
        ended = seen.terminated | seen.truncated
        return select(ended, reset(inputs[0]), (state, seen.action_mask)), (
            seen.obs,
            seen.reward,
            seen.budget,
        )

    def reset(keys):
        state, seen = jax.vmap(env.reset)(keys)
        return state, seen.action_mask

    return jax.lax.scan(step, reset(keys[0]), (keys, noise))[1]


def measure(env, copies):
    """Steps a second, and seconds of compilation."""
    key, shape = jax.random.key(0), (min(STEPS // copies, 1 << 15), copies)
    inputs = (
        env,
        jax.random.split(key, shape),
        jax.random.uniform(key, (*shape, 2, sum(env.action_space.sizes))),
    )
    start = time.perf_counter()
    compiled = jax.jit(play).lower(*inputs).compile()
    compiling, seconds = time.perf_counter() - start, []
    for _ in range(REPEATS):
        start = time.perf_counter()
        jax.block_until_ready(compiled(*inputs))
        seconds.append(time.perf_counter() - start)
    return shape[0] * copies / min(seconds), compiling


def main(masa_python: pathlib.Path, copies: tuple[int, ...] = (1, 8, 1024)) -> None:
    """Time both shields.

    Args:
        masa_python: a Python with masa-safe-rl installed.
        copies: numbers of environments to step together.
    """
    peer = [masa_python, pathlib.Path(__file__).with_name("shield_masa.py")]
    rates = json.loads(subprocess.check_output(peer, text=True).splitlines()[-1])
    for name, rate in rates.items():
        print(f"{name:<24} {1:>5} envs {rate:>12,.0f} steps/s")
    game = pj.envs.Pursuit()
    graph, levels = game.graph(), game.chaser_levels()
    plain, padded = (pj.certify.solve(graph, max_risk=0.1, levels=levels, radius=r) for r in (0.0, 0.01))
    cases = [("egalitarian", pj.shield(game, plain), count) for count in copies]
    cases += [
        ("padded, r = 0.01", pj.shield(game, padded), max(copies)),
        ("egalitarian_mixed", pj.shield(game, plain, mode="egalitarian_mixed"), max(copies)),
        ("no shield", game, max(copies)),
    ]
    for name, env, count in cases:
        rate, compiling = measure(env, count)
        print(
            f"{name:<24} {count:>5} envs {rate:>12,.0f} steps/s {rate / max(rates.values()):>7.0f}x "
            f"the faster peer, compiled in {compiling:.1f} s"
        )


if __name__ == "__main__":
    tyro.cli(main)
