"""Many settings, architectures and seeds as one table."""

import contextlib
import dataclasses
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from phasejax.agents.checkpoints import claim, settings_of
from phasejax.agents.course import Course
from phasejax.agents.evaluation import scorer
from phasejax.agents.run import Run
from phasejax.agents.session import progress_of, train_all
from phasejax.agents.settings import PPO, named
from phasejax.agents.training import Seeds
from phasejax.core import checks, devices, storage
from phasejax.core.binding import digest
from phasejax.core.compilation import persistent_cache
from phasejax.core.environment import Environment, check_single_agent
from phasejax.studies.comparison import Architectures, matched_courses, named_architectures
from phasejax.studies.storage import load, save

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_POINTS = 10_000
LEARNERS_A_CORE, LEARNERS_AN_ACCELERATOR = 8, 1024
_ENTRIES = re.compile(r"(run|training)-[0-9a-f]{16}")
_PPO_FIELDS = {field.name for field in dataclasses.fields(PPO)}

Measure = Callable[[Environment, Run], Mapping[str, Any]]
Points = Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]]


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
            of `PPO`, or an argument of `env`.
        evaluations: points on each run's learning curve, of which the table has the last.
        measure: given a point's environment and run, returns further columns with one value a seed.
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
    chosen, jobs = named_architectures(architectures), []
    for point in _points(over):
        world, budget, settings = _resolve(point, env, steps, ppo)
        scorer(world, episodes, stochastic)
        for name, course in matched_courses(world, chosen, budget, seeds, settings, evaluations).items():
            identity = digest([settings_of(course), episodes, stochastic])[:16]
            jobs.append(_Job(point, name, course, identity))

    with contextlib.ExitStack() as stack:
        stack.enter_context(persistent_cache())
        folder = None if checkpoint is None else stack.enter_context(claim(checkpoint, _ENTRIES))

        def record(identity: str, run: Run) -> None:
            for job in jobs:
                if job.identity == identity:
                    job.tabulate(run, measure, folder and folder / f"run-{identity}")

        pending = {job.identity: job for job in jobs}
        kept = [identity for identity in pending if folder and storage.exists(folder / f"run-{identity}")]
        if jax.process_count() > 1:
            multihost_utils.assert_equal(
                np.int32(len(kept)), f"{folder} must be a folder that all hosts share."
            )
        bar = stack.enter_context(
            progress_of("sweep", {name: job.course for name, job in pending.items()}, progress)
        )
        for identity in kept:
            bodies = [architecture.body for architecture in chosen.values() if architecture.body]
            record(identity, load(folder / f"run-{identity}", body=bodies))  # type: ignore[operator]
            bar.skip(pending.pop(identity).steps)
        for group in _groups(list(pending.values())):
            scratch = folder and folder / f"training-{digest(job.identity for job in group)[:16]}"
            # Copies, so that a finished group's weights are freed.
            courses = {job.label: dataclasses.replace(job.course, history=[], curve=[]) for job in group}
            runs = train_all(courses, bar, episodes=episodes, stochastic=stochastic, checkpoint=scratch)
            for job, run in zip(group, runs.values(), strict=True):
                if folder and jax.process_index() == 0:
                    save(folder / f"run-{job.identity}", run)
                record(job.identity, run)
            del courses, runs, run
            if scratch and jax.process_index() == 0:
                shutil.rmtree(scratch)
    return pandas.DataFrame([row for job in jobs for row in job.rows])


@dataclasses.dataclass
class _Job:
    point: Mapping[str, Any]
    name: str
    course: Course
    identity: str
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @property
    def steps(self) -> int:
        return self.course.steps * len(self.course.seeds)

    @property
    def label(self) -> str:
        return f"{self.name} in run-{self.identity}"

    def tabulate(self, run: Run, measure: Measure | None, path: Path | None) -> None:
        seeds, env = self.course.seeds, self.course.plan[0].env
        columns = {
            "seed": seeds,
            "reward_per_step": np.asarray(run.curve[:, -1], float),
            "diverged": run.diverged,
        }
        for name, values in (measure(env, run) if measure else {}).items():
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


def _points(over: Points) -> list[Mapping[str, Any]]:
    if not isinstance(over, Mapping):
        if not isinstance(over, list | tuple) or not all(isinstance(point, Mapping) for point in over):
            raise TypeError(f"over must be {{name: values}} or a list of {{name: value}}, not {over!r}")
        checks.whole("the number of points", len(over), most=MAX_POINTS)
        return list(over)
    for name, values in over.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise ValueError(f"over[{name!r}] must list one value or more, such as [{values!r}]")
    checks.whole(
        "the number of points", np.prod([float(len(values)) for values in over.values()]), most=MAX_POINTS
    )
    return [dict(zip(over, values, strict=True)) for values in itertools.product(*over.values())]


def _resolve(
    point: Mapping[str, Any],
    env: Environment | Callable[..., Environment],
    steps: int | None,
    ppo: PPO | None,
) -> tuple[Environment, int, PPO]:
    arguments = {name: value for name, value in point.items() if name not in {*_PPO_FIELDS, "steps"}}
    if isinstance(env, Environment) and arguments:
        checks.choice(
            "setting (to vary the environment, pass its class)",
            min(arguments),
            sorted({*_PPO_FIELDS, "steps"}),
        )
    world = env(**arguments) if callable(env) else env
    check_single_agent(world, "sweep")
    if (budget := point.get("steps", steps)) is None:
        raise TypeError("sweep needs steps=, or a steps in every point")
    changes = {name: value for name, value in point.items() if name in _PPO_FIELDS}
    return world, budget, PPO(**(named(ppo) if ppo else {}) | changes)


def _groups(jobs: list[_Job]) -> Iterator[list[_Job]]:
    """Enough learners to fill the machine and no more, with those of one shape together."""
    shapes: dict[Any, list[_Job]] = {}
    for job in jobs:
        shapes.setdefault(devices.signature(devices.to_host(job.course.plan)), []).append(job)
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
