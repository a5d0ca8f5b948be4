"""Training speed on a CPU, beside rejax and Stable-Baselines3 in the same run.

    pip install rejax==0.1.3 gymnax stable-baselines3
    python benchmarks/training.py

All train a pendulum with the same settings: 8 environments of 256 steps, minibatches of 256, all 10 epochs.
The contenders take turns, and the median round counts.
"""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import phasejax as pj
from phasejax.core.devices import cores

ENVS, STEPS, MINIBATCH, EPOCHS = 8, 256, 256, 10
ROLLOUT = ENVS * STEPS


def ours(width, seeds, updates):
    env = pj.envs.PhasePendulum(phases=1, dwell=200, heterogeneity=0, cycles=1)
    ppo = pj.PPO(hidden=(width, width), target_kl=None)
    blind = pj.Shared(phase=False, clock=False)

    def work(updates=updates):
        return (
            pj.train(env, blind, steps=updates * ROLLOUT, seeds=seeds, ppo=ppo, progress=False).steps * seeds
        )

    return work, lambda: work(1)


def rejax_ppo(width, seeds, updates):
    import rejax
    from gymnax.environments.classic_control import Pendulum

    class FiveValues(Pendulum):
        """rejax expects one flag where gymnax now returns two."""

        def step(self, key, state, action, params=None):
            obs, state, reward, terminated, truncated, _ = super().step(key, state, action, params)
            return obs, state, reward, terminated | truncated, {}

    algorithm = rejax.PPO.create(
        env=FiveValues(),
        agent_kwargs={"hidden_layer_sizes": (width, width), "activation": "tanh"},
        num_envs=ENVS,
        num_steps=STEPS,
        num_minibatches=ROLLOUT // MINIBATCH,
        num_epochs=EPOCHS,
        max_grad_norm=0.5,
        total_timesteps=updates * ROLLOUT,
        eval_freq=updates * ROLLOUT,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda *_: ())
    keys = jax.random.split(jax.random.PRNGKey(0), seeds) if seeds > 1 else jax.random.PRNGKey(0)
    train = jax.jit(jax.vmap(algorithm.train) if seeds > 1 else algorithm.train)
    compiled = []

    def work():
        jax.block_until_ready(compiled[0](keys))
        return updates * ROLLOUT * seeds

    return work, lambda: compiled.append(train.lower(keys).compile())


def stable_baselines(width, threads, updates):
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    model = PPO(
        "MlpPolicy",
        make_vec_env("Pendulum-v1", ENVS),
        n_steps=STEPS,
        batch_size=MINIBATCH,
        n_epochs=EPOCHS,
        ent_coef=0.01,
        policy_kwargs={"net_arch": [width, width]},
        device="cpu",
    )

    def work(updates=updates):
        torch.set_num_threads(threads)
        model.learn(updates * ROLLOUT)
        return updates * ROLLOUT

    return work, lambda: work(1)


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def matrix_limit(width):
    """Steps a second if nothing but the networks' products took time, at the best float32 rate found."""
    size = 2048
    matrix, product = jnp.ones((size, size)), jax.jit(jnp.matmul)
    host = np.asarray(matrix)
    rounds = [lambda: product(matrix, matrix).block_until_ready(), lambda: host @ host] * 5
    rate = 2 * size**3 / min(timed(work)[1] for work in rounds)
    first, rest = 3 * width, width * width + width
    # Each of two networks: once forward to act or to value, then forward and twice backward in each epoch.
    return rate / (2 * 2 * (first + rest + EPOCHS * (2 * first + 3 * rest)))


def main(widths: tuple[int, ...] = (256, 64), seeds: int = 4, rounds: int = 3, scale: float = 1.0):
    print(f"{cores()} cores, jax {jax.__version__}, {seeds} seeds, median of {rounds} rounds")
    for width in widths:
        updates = max(1, round(scale * (8 if width > 128 else 60)))
        contenders = {
            "phasejax": ours(width, seeds, updates),
            "rejax, one seed": rejax_ppo(width, 1, updates),
            "rejax, mapped seeds": rejax_ppo(width, seeds, max(1, updates // 2)),
            "SB3, one thread": stable_baselines(width, 1, 2),
            "SB3, all threads": stable_baselines(width, cores(), 2),
        }
        warm_up = {name: timed(prepare)[1] for name, (_, prepare) in contenders.items()}
        samples = {name: [] for name in contenders}
        for _ in range(rounds):
            for name, (work, _) in contenders.items():
                steps, seconds = timed(work)
                samples[name].append(steps / seconds)
        rates = {name: statistics.median(values) for name, values in samples.items()}
        print(f"[{width}, {width}]")
        for name, rate in rates.items():
            spread = f"({min(samples[name]):,.0f} to {max(samples[name]):,.0f})"
            print(
                f"  {name:20}{rate:9,.0f} steps/s {spread:22} compilation or warm-up {warm_up[name]:4.1f} s"
            )
        for peer in ("rejax", "SB3"):
            best = max(rate for name, rate in rates.items() if name.startswith(peer))
            print(f"  {rates['phasejax'] / best:.2f} times {peer}'s best")
        print(f"  {rates['phasejax'] / matrix_limit(width):.0%} of the matrix-rate limit", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
