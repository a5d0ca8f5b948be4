"""Many settings, architectures and seeds as one table."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from phasejax.agents.course import Course
from phasejax.agents.evaluation import scorer
from phasejax.agents.run import Run
from phasejax.agents.session import progress_of, train_all
from phasejax.agents.settings import PPO
from phasejax.agents.training import Seeds
from phasejax.core import checks, devices
from phasejax.core.environment import Environment
from phasejax.studies.comparison import Architectures, matched_courses, named_architectures
from phasejax.studies.run_folder import Entry, claim
from phasejax.studies.storage import load
from phasejax.studies.sweep_points import Points, points_of, resolve

if TYPE_CHECKING:
    from pandas import DataFrame

LEARNERS_A_CORE, LEARNERS_AN_ACCELERATOR = 8, 1024
_COLUMNS = ("architecture", "seed", "reward_per_step", "diverged")

Measure = Callable[[Environment, Run], Mapping[str, Any]]


def sweep(
    env: Environment | Callable[..., Environment],
    over: Points,
    *,
    steps: int | None = None,
    seeds: Seeds = 5,
    architectures: Architectures = None,
    ppo: PPO | None = None,
    evaluations: int = 1,
    episodes: int | None = None,
    stochastic: bool = False,
    measure: Measure | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> "DataFrame":
    """Train and evaluate every architecture and seed at every point, with a row for each.

    Points that differ only in traced values share one compilation, and on an accelerator one batch.

    Args:
        env: an environment, or a function that makes one from a point's parameters, such as its class.
        over: {name: values} for every combination, or a list of {name: value}. A name is "steps", a field
            of `PPO`, or an argument of `env`. One that is both needs "ppo." or "env." in front.
        evaluations: points on each run's learning curve, of which the table has the last.
        measure: given a point's environment and run, returns new columns with one value a seed.
        checkpoint: a folder that keeps every finished run, which column "run" then names. A rerun trains
            only what is missing, also after points are added.

    The other arguments are those of `compare`.
    """
    import pandas

    if not isinstance(ppo, PPO | None):
        raise TypeError(f"ppo must be a PPO, such as PPO(hidden=(64, 64)), not {ppo!r}")
    if measure is not None and not callable(measure):
        raise TypeError(f"measure must be a function of an environment and a run, not {measure!r}")
    checks.whole("evaluations", evaluations)
    chosen, points, jobs = named_architectures(architectures), points_of(over), []
    taken = {*_COLUMNS, *["run"] * (checkpoint is not None)}
    for point in points:
        world, budget, settings = resolve(point, env, steps, ppo)
        scorer(world, episodes, stochastic)
        # An environment may have a seed of its own.
        shown = {f"env.{name}" if name in taken else name: value for name, value in point.items()}
        for name, course in matched_courses(world, chosen, budget, seeds, settings, evaluations).items():
            jobs.append(_Job(shown, name, course, Entry.of("run", course, episodes, stochastic)))
    taken |= {"steps", *(name for job in jobs for name in job.point)}

    with contextlib.ExitStack() as stack:
        folder = None
        if checkpoint is not None:
            folder = stack.enter_context(claim(checkpoint, "run", episodes=episodes, stochastic=stochastic))

        def record(entry: Entry, run: Run) -> None:
            for job in jobs:
                if job.entry.name == entry.name:
                    job.tabulate(run, measure, taken, folder.path(entry) if folder else None)

        pending = {job.entry.name: job for job in jobs}
        kept = folder.find(job.entry for job in pending.values()) if folder else {}
        if jax.process_count() > 1:
            multihost_utils.assert_equal(
                np.int32(len(kept)), f"{checkpoint} must be a folder that all hosts share."
            )
        bar = stack.enter_context(
            progress_of("sweep", {name: job.course for name, job in pending.items()}, progress)
        )
        for name, path in kept.items():
            job = pending.pop(name)
            record(job.entry, load(path, body=job.entry.body))
            bar.skip(job.steps)
        for group in _groups(list(pending.values())):
            # Copies, so that a finished group's weights are freed.
            courses = {job.label: dataclasses.replace(job.course, history=[], curve=[]) for job in group}
            entries = {job.label: job.entry for job in group}
            with folder.training(courses, entries) if folder else contextlib.nullcontext() as scratch:
                runs = train_all(courses, bar, episodes=episodes, stochastic=stochastic, checkpoint=scratch)
            for job, run in zip(group, runs.values(), strict=True):
                record(job.entry, run)
            del courses, runs, run
    return pandas.DataFrame([row for job in jobs for row in job.rows])


@dataclasses.dataclass
class _Job:
    point: Mapping[str, Any]
    name: str
    course: Course
    entry: Entry
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @property
    def steps(self) -> int:
        return self.course.steps * len(self.course.seeds)

    @property
    def label(self) -> str:
        return f"{self.name} in {self.entry.name}"

    def tabulate(self, run: Run, measure: Measure | None, taken: Collection[str], path: Path | None) -> None:
        seeds, env = self.course.seeds, self.course.plan[0].env
        columns = {
            "seed": seeds,
            "reward_per_step": np.asarray(run.curve[:, -1], float),
            "diverged": run.diverged,
        }
        for name, values in (measure(env, run) if measure else {}).items():
            if name in taken:
                raise ValueError(f"measure's {name!r} would overwrite the table's own column; rename it")
            if np.shape(values)[:1] != (len(seeds),):
                raise ValueError(
                    f"measure's {name!r} needs {len(seeds)} values, one a seed, not shape {np.shape(values)}"
                )
            columns[name] = np.array(values)
        fixed = {**self.point, "architecture": self.name, "steps": run.steps}
        place = {"run": str(path)} if path else {}
        self.rows = [
            fixed | dict(zip(columns, row, strict=True)) | place
            for row in zip(*columns.values(), strict=True)
        ]


def _groups(jobs: list[_Job]) -> Iterator[list[_Job]]:
    """Enough learners to fill the machine and no more, with those of one shape together."""
    shapes: dict[Any, list[_Job]] = {}
    for job in jobs:
        # On an accelerator the architectures share a program, so a point's jobs stay together.
        plan = job.course.plan
        shaping = plan if devices.on_cpu() else (plan[0].env, plan[0].ppo)
        shapes.setdefault(devices.signature(devices.to_host(shaping)), []).append(job)
    room = (
        LEARNERS_A_CORE * devices.cores()
        if devices.on_cpu()
        else LEARNERS_AN_ACCELERATOR * len(devices.local_devices())
    )
    if jax.process_count() > 1:
        room = int(multihost_utils.process_allgather(np.int32(room)).sum())
    group, learners = [], 0
    for job in itertools.chain(*shapes.values()):
        group.append(job)
        learners += len(job.course.seeds) * job.course.plan[-1].network.learners
        if learners >= room:
            yield group
            group, learners = [], 0
    if group:
        yield group
