"""Simulation against per-step NumPy loops, and how a scan grows with its log: python benchmarks/shift.py"""

import statistics
import time
import tracemalloc
import warnings

import numpy as np

import phasejax as pj

SCRIPTS, LEARNER, STEPS, EPISODES = np.array([(0.9, 0.1), (0.1, 0.9)]), np.array([0.5, 0.5]), 50, 400
PAYOFF = np.array([[1.0, -1.0], [-1.0, 1.0]])


def seconds(work, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def numpy_loop(draw):
    returns = np.zeros((2, EPISODES))
    for phase, script in enumerate(SCRIPTS):
        rng = np.random.default_rng(phase)
        for episode in range(EPISODES):
            returns[phase, episode] = sum(PAYOFF[draw(rng, LEARNER), draw(rng, script)] for _ in range(STEPS))
    return returns


def simulation():
    env = pj.envs.ScriptedOpponent(pj.envs.Matching(horizon=STEPS), SCRIPTS)
    play = pj.play

    def ours():
        return [play(env, LEARNER, phase=phase, episodes=EPISODES).returns for phase in (0, 1)]

    first, warm = seconds(ours, 1), seconds(ours, 201)
    print(f"The matching experiment, 2 phases of {EPISODES} episodes of {STEPS} steps")
    print(f"  pj.play {1e3 * warm:.2f} ms ({first:.2f} s with compilation), deviation {np.std(ours()):.2f}")
    for name, draw in {
        "rng.choice(2, p=policy)": lambda rng, policy: rng.choice(2, p=policy),
        "rng.random() >= policy[0]": lambda rng, policy: int(rng.random() >= policy[0]),
    }.items():
        took, deviation = seconds(lambda draw=draw: numpy_loop(draw), 3), numpy_loop(draw).std()
        print(f"  loop on {name}: {1e3 * took:.0f} ms, deviation {deviation:.2f}, ratio {took / warm:.0f}")


def scanning():
    print("A scan at 1e5 and 1e6 episodes: median seconds, and peak MB beyond the log")
    for options in ({}, {"window": 1000}, {"window": 50}, {"window": 1000, "autocorrelated": True}):
        costs = []
        for episodes in (10**5, 10**6):
            log = np.random.default_rng(0).normal(size=episodes) + (np.arange(episodes) > 0.6 * episodes)

            def work(log=log, options=options):
                return pj.analysis.scan(log, **options)

            took = seconds(work, 1 if options.get("window") == 50 else 3)
            tracemalloc.start()
            work()
            costs.append((took, tracemalloc.get_traced_memory()[1] / 1e6))
            tracemalloc.stop()
        (short, small), (long, large) = costs
        print(
            f"  {options or 'defaults'!s:<41} {short:.3f} s, {long:.3f} s ({long / short:.1f}x); "
            f"{small:.1f} MB, {large:.1f} MB ({large / small:.1f}x)"
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    simulation()
    scanning()
