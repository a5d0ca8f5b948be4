"""Training speed on a CPU, beside rejax and Stable-Baselines3 in the same run.

    pip install rejax==0.1.3 gymnax stable-baselines3
    python benchmarks/training.py [--parts speed heads adam start]

All train a pendulum with the same settings: 8 environments of 256 steps, minibatches of 256, all 10 epochs.
They take turns, and the median round counts. Stable-Baselines3 is left out if it is not installed.

phasejax's speed comes from running one learner on each core, a sequential rollout that holds only the actor
and the environment, shuffling without a sort, and an Adam step that updates in place. The limit set by matrix
products uses the best float32 rate that the run finds on all cores.
"""

import importlib.util
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro

import phasejax as pj
from phasejax.core.devices import cores

ENVS, STEPS, MINIBATCH, EPOCHS = 8, 256, 256, 10
ROLLOUT = ENVS * STEPS


def ours(width, seeds, updates, **settings):
    env = pj.envs.PhasePendulum(phases=1, dwell=200, heterogeneity=0, cycles=1)
    ppo = pj.PPO(hidden=(width, width), target_kl=None, **settings)
    blind, train = pj.Shared(phase=False, clock=False), pj.train

    def work(updates=updates):
        return train(env, blind, steps=updates * ROLLOUT, seeds=seeds, ppo=ppo, progress=False).steps * seeds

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

    def rate(size, threads):
        count = max(1, 2**33 // size**3)
        chain = jax.jit(lambda start, matrix: jax.lax.fori_loop(0, count, lambda _, old: old @ matrix, start))
        matrix = jnp.full((size, size), 1 / size)
        with ThreadPoolExecutor(threads) as pool:

            def work():
                return list(pool.map(lambda _: chain(matrix, matrix).block_until_ready(), range(threads)))

            return 2 * size**3 * count * threads / min(timed(work)[1] for _ in range(8))

    best = max(rate(size, threads) for size in (256, 512, 2048) for threads in (1, cores()))
    first, rest = 3 * width, width * width + width
    # Each of two networks: once forward to act or to value, then forward and twice backward in each epoch.
    return best / (2 * 2 * (first + rest + EPOCHS * (2 * first + 3 * rest)))


def in_turns(contenders, rounds):
    """Each contender's steps a second in every round, and the seconds that it first took to compile."""
    warm_up = {name: timed(prepare)[1] for name, (_, prepare) in contenders.items()}
    rates = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (work, _) in contenders.items():
            steps, seconds = timed(work)
            rates[name].append(steps / seconds)
    return rates, warm_up


def speed(width, seeds, rounds, scale):
    updates = max(1, round(scale * (8 if width > 128 else 60)))
    contenders = {
        "phasejax": ours(width, seeds, updates),
        "rejax, one seed": rejax_ppo(width, 1, updates),
        "rejax, mapped seeds": rejax_ppo(width, seeds, max(1, updates // 2)),
    }
    if importlib.util.find_spec("stable_baselines3"):
        contenders["SB3, one thread"] = stable_baselines(width, 1, 2)
        contenders["SB3, all threads"] = stable_baselines(width, cores(), 2)
    samples, _ = in_turns(contenders, rounds)
    rates = {name: statistics.median(values) for name, values in samples.items()}
    for name, rate in rates.items():
        print(f"  {name:20}{rate:9,.0f} steps/s ({min(samples[name]):,.0f} to {max(samples[name]):,.0f})")
    for peer in ("rejax", "SB3"):
        if best := max((rate for name, rate in rates.items() if name.startswith(peer)), default=0):
            print(f"  {rates['phasejax'] / best:.2f} times {peer}'s best")
    print(f"  {rates['phasejax'] / matrix_limit(width):.0%} of the matrix-rate limit", flush=True)


def heads(width, _seeds, rounds, scale):
    """HAPS has 20 heads of 18 outputs. Staggered, every minibatch needs all of them."""
    env, ppo = pj.envs.HAPS(), pj.PPO(hidden=(width, width), target_kl=None, stagger=True)
    options = {
        "steps": 16_384 * max(1, round(scale * (2 if width > 128 else 8))),
        "ppo": ppo,
        "progress": False,
    }

    def contender(architecture):
        return (lambda: pj.train(env, architecture, seeds=cores(), **options).steps,) * 2

    rates, _ = in_turns({name: contender(name) for name in ("shared", "multihead")}, rounds)
    ratio = np.median(np.divide(rates["shared"], rates["multihead"]))
    print(f"  Multihead on HAPS takes {ratio:.2f} times Shared's time", flush=True)


def adam(width, seeds, rounds, scale):
    """The default Adam is written by hand, and is worth keeping only while optax's is slower."""
    updates = max(1, round(scale * (8 if width > 128 else 60)))
    theirs = ours(width, seeds, updates, optimizer=optax.adam(3e-4, eps=1e-5))
    rates, _ = in_turns({"default": ours(width, seeds, updates), "optax": theirs}, rounds)
    ratio = np.median(np.divide(rates["default"], rates["optax"]))
    print(f"  With optax's Adam, training takes {ratio:.2f} times the default's time", flush=True)


def first_update(contender, width, cache):
    """Seconds from the call to the end of one update, with the imports done and `cache` as the only cache."""
    os.environ["XDG_CACHE_HOME"] = cache
    jax.config.update("jax_compilation_cache_dir", None)
    work, prepare = contender(width, 1, 1)
    return timed(work if contender is ours else lambda: (prepare(), work()))[1]


def start(width, _seeds, rounds, _scale):
    def afresh(contender, cache):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(first_update, contender, width, cache).result()

    def one_round():
        with tempfile.TemporaryDirectory() as cache:
            return [afresh(contender, cache) for contender in (ours, ours, rejax_ppo)]

    first, second, peer = np.median([one_round() for _ in range(rounds)], 0)
    print(f"  To the first update: {first:.1f} s, {first / peer:.2f} times rejax's {peer:.1f} s")
    print(f"  In a second process: {second:.1f} s, {second / first:.0%} of the first", flush=True)


PARTS = {"speed": speed, "heads": heads, "adam": adam, "start": start}


def main(
    widths: tuple[int, ...] = (256, 64),
    seeds: int = 4,
    rounds: int = 3,
    scale: float = 1.0,
    parts: tuple[str, ...] = tuple(PARTS),
):
    print(f"{cores()} cores, jax {jax.__version__}, {seeds} seeds, median of {rounds} rounds")
    for width in widths:
        print(f"[{width}, {width}]")
        for name in parts:
            PARTS[name](width, seeds, rounds, scale)


if __name__ == "__main__":
    tyro.cli(main)
