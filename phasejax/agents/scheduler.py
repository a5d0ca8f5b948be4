"""Advancing many learners in short slices, so that cores stay evenly busy and Ctrl-C is prompt."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import jax
import numpy as np

from phasejax.agents.stage import Stage, Training, advance
from phasejax.core import devices

SLICE_SECONDS = 0.5

Task = tuple[Stage, Training, int]
"""A learner, and the number of updates that it is to reach."""


def advance_all(
    tasks: Sequence[Task], report: Callable[[int], None], seconds: float = math.inf
) -> list[Training]:
    """Each learner at its target, or wherever it is after `seconds`. `report` hears of the steps taken."""
    items = [devices.to_host(task) for task in tasks]
    waiting = [_Worker(batch, items) for batch in devices.batches(advance, items)]
    deadline, running, results = (
        time.monotonic() + seconds,
        dict[Future[int], _Worker](),
        dict[int, Training](),
    )
    slots = devices.workers()
    with ThreadPoolExecutor(slots) as pool:
        while waiting or running:
            # Several cores finish together if the longest goes first. A device finishes what it has loaded.
            waiting.sort(key=lambda worker: worker.left if slots > 1 else worker.loaded)
            while waiting and len(running) < slots:
                worker = waiting.pop()
                running[pool.submit(worker.slice, min(SLICE_SECONDS, deadline - time.monotonic()))] = worker
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                report(future.result() * jax.process_count())
                waiting.append(running.pop(future))
            for worker in [worker for worker in waiting if not worker.left or time.monotonic() > deadline]:
                waiting.remove(worker)
                results |= worker.unload()
    return devices.gather(results, len(items), lambda row: items[row][1])


class _Worker:
    """One batch of learners, which stays on its devices between slices."""

    def __init__(self, batch: devices.Batch, items: Sequence[tuple[Stage, Training, np.ndarray]]) -> None:
        self.batch, self.items = batch, items
        rows = np.resize(batch.rows, batch.size)
        self.done = np.array([items[row][1].done for row in rows], np.int64)
        self.target = np.array([items[row][2] for row in rows], np.int64)
        self.loaded = False
        self.updates_per_second = 0.0

    @property
    def left(self) -> int:
        return int((self.target - self.done).max())

    def slice(self, seconds: float) -> int:
        if not self.loaded:
            self.stage, self.training, _ = self.batch.put(self.items)
            self.loaded = True
        count = min(self.left, max(1, int(seconds * self.updates_per_second)))
        reached = np.minimum(self.done + count, self.target)
        began = time.perf_counter()
        target = jax.device_put(reached.astype(np.int32), self.batch.sharding)
        self.training = jax.block_until_ready(self.batch.compiled(self.stage, self.training, target))
        self.updates_per_second = count / (time.perf_counter() - began)
        updates, self.done = (reached - self.done)[: len(self.batch.rows)].sum(), reached
        return int(updates) * self.stage.steps_per_update

    def unload(self) -> dict[int, Training]:
        if not self.loaded:
            return {row: self.items[row][1] for row in self.batch.rows}
        results = self.batch.get(self.training)
        del self.stage, self.training
        return results
