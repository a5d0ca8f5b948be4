"""Time and peak memory of building, solving and validating large graphs, each in a process of its own.

    python benchmarks/large_graph.py

StagHunt on 5×5 must stay under 8 GB. The two chains have the same states, and one more row each: with two
successors, or with every state as a successor. Padding every row to that width would take 720 GB.
"""

import concurrent.futures
import multiprocessing
import resource
import time

import numpy as np

import phasejax as pj

LIMIT_GB, STATES = 8, 300_000


def stag_hunt():
    return pj.envs.StagHunt(size=5).graph()


def chain(width):
    """State 0 fans out. Every other goes on, falls or exits; each hundredth cannot go on."""
    state, unsafe, out = np.arange(1, STATES), STATES, STATES + 1
    onward = np.where((state % 100 == 0) | (state == STATES - 1), out, state + 1)
    fall = np.random.default_rng(0).uniform(0, 0.01, len(state))
    return pj.certify.Graph.from_edges(
        np.concatenate([np.zeros(width, int), state, state, state]),
        0,
        0,
        np.concatenate([state[:width], onward, np.full_like(state, unsafe), np.full_like(state, out)]),
        np.concatenate([np.full(width, 1 / width), 0.8 - fall, fall, np.full(len(state), 0.2)]),
        unsafe=[unsafe],
        initial=[0],
    )


def measure(name, build, arguments, radius):
    times = [time.perf_counter()]
    graph = build(*arguments)
    times.append(time.perf_counter())
    certificate = pj.certify.solve(graph, max_risk=0.1, radius=radius)
    times.append(time.perf_counter())
    status = pj.certify.validate(graph, certificate).status
    times.append(time.perf_counter())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    built, solved, validated = np.diff(times)
    print(
        f"{name}: {graph.num_states:,} states, {graph.num_edges:,} edges, {status}, demand "
        f"{certificate.demand:.6g}\n  build {built:.1f} s, solve {solved:.1f} s, validate {validated:.1f} s "
        f"(compilation included), peak {peak:.2f} GB",
        flush=True,
    )
    return status == "certified" and peak < LIMIT_GB


if __name__ == "__main__":
    cases = [
        ("StagHunt 5×5", stag_hunt, (), 0.0),
        ("Narrow rows", chain, (2,), 0.0),
        ("One wide row", chain, (STATES - 1,), 0.0),
        ("One wide row, padded", chain, (STATES - 1,), 0.001),
    ]
    with concurrent.futures.ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        raise SystemExit(not all([pool.submit(measure, *case).result() for case in cases]))  # noqa: C419
