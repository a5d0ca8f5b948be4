"""A folder from which training goes on. It keeps the two newest checkpoints, for one run at a time."""

import os
import re
import shutil
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from phasejax.agents.course import Course, begin_seed
from phasejax.core import devices, storage
from phasejax.core.binding import plain

SECONDS = 30.0
COST_SHARE = 0.02
KIND, VERSION = "checkpoint", 1
_NUMBERED = re.compile(r"checkpoint-(\d+)")


@contextmanager
def claim(path: str | os.PathLike[str], ours: re.Pattern[str] = _NUMBERED) -> Iterator[Path]:
    """Hold a folder that is new or has only entries named as `ours`. The system frees it if we are killed."""
    import fcntl  # Windows has none, and can still train without checkpoints.

    folder = Path(path).expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"checkpoint={str(folder)!r} is a file; name a folder")
    folder.mkdir(parents=True, exist_ok=True)
    if others := [e.name for e in folder.iterdir() if not (ours.fullmatch(e.name) or e.name[0] == ".")]:
        raise FileExistsError(f"{folder} holds something else ({min(others)}); choose a new or empty folder")
    with (folder / f".lock{jax.process_index()}").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(
                f"another run is using {folder}; stop it, or choose another folder"
            ) from None
        yield folder


def settings_of(course: Course) -> dict[str, Any]:
    """All that decides a run's result, flat and as JSON."""
    stage = course.plan[0]
    parts = {"env": stage.env, "architecture": course.architecture, "ppo": stage.ppo}
    settings = {"steps": course.steps, "seeds": list(course.seeds), "evaluations": course.evaluations}
    flat = (
        settings
        | {name: type(part).__name__ for name, part in parts.items()}
        | {"env.version": stage.env.version}
    )
    pending = [(name, plain(part)) for name, part in parts.items()]
    for name, value in pending:
        if isinstance(value, dict):
            pending += [(f"{name}.{field}", item) for field, item in value.items()]
        else:
            flat[name] = value
    return flat


class Checkpoints:
    def __init__(self, folder: Path, courses: Mapping[str, Course], evaluation: Mapping[str, Any]) -> None:
        self.folder, self.courses = folder, courses
        self.settings = {"runs": list(courses), **evaluation} | {
            f"{name}: {field}": value
            for name, course in courses.items()
            for field, value in settings_of(course).items()
        }
        self.interval, self._written, self._whole = SECONDS, time.monotonic(), 0

    def resume(self) -> None:
        """Put the courses where the newest whole checkpoint left them."""
        damage = []
        for number in reversed(self._numbers()):
            if not storage.exists(self._path(number)):
                continue  # A write that never finished.
            try:
                stored = storage.read(self._path(number), {KIND: VERSION})
            except storage.DamagedError as error:
                damage.append(str(error))
                continue
            self._check_settings(stored.metadata["settings"])
            for index, (course, position) in enumerate(
                zip(self.courses.values(), stored.metadata["positions"], strict=True)
            ):
                _restore(course, position, stored.arrays, f"run{index}")
            self._whole = number
            break
        if damage and not self._whole:
            raise ValueError(
                f"{damage[0]}, and no earlier checkpoint is whole; move the folder away to start afresh"
            )
        if damage:
            warnings.warn(
                f"{damage[0]}. Going on from {self._path(self._whole).name}.", RuntimeWarning, stacklevel=5
            )
        if jax.process_count() > 1:
            multihost_utils.assert_equal(
                np.int32(self._whole), f"{self.folder} must be a folder that all hosts share."
            )

    def save_if_due(self) -> None:
        began = time.monotonic()
        due = began - self._written >= self.interval or all(
            course.finished for course in self.courses.values()
        )
        if not due or jax.process_index():
            return
        arrays: dict[str, np.ndarray] = {}
        for index, course in enumerate(self.courses.values()):
            arrays |= _named(f"run{index}", _state(course))
        positions = [
            {
                "passed": course.passed,
                "started": course.started,
                "metrics": [sorted(stage[0]) for stage in course.history],
            }
            for course in self.courses.values()
        ]
        number = max(self._numbers(), default=0) + 1
        storage.write(
            self._path(number),
            KIND,
            arrays,
            {"settings": self.settings, "positions": positions},
            version=VERSION,
        )
        for old in set(self._numbers()) - {number, self._whole}:
            # Without its manifest, a half-removed checkpoint reads as unfinished and not as damaged.
            (self._path(old) / storage.MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(self._path(old))
        # The first write also imports orbax, which says nothing of the next one's cost.
        cost = time.monotonic() - began if self._whole else 0
        self.interval, self._written, self._whole = max(SECONDS, cost / COST_SHARE), time.monotonic(), number

    @property
    def seconds_left(self) -> float:
        return self.interval - (time.monotonic() - self._written) if jax.process_count() == 1 else SECONDS

    def _check_settings(self, stored: Mapping[str, Any]) -> None:
        # A setting that only one side knows belongs to another class or release, which the rest reveals.
        differing = [name for name in self.settings if name in stored and stored[name] != self.settings[name]]
        if differing:
            lines = "".join(
                f"\n  {name} was {stored[name]}, and is now {self.settings[name]}" for name in differing[:20]
            )
            raise ValueError(
                f"{self.folder} has other settings; restore them, or choose another folder:{lines}"
            )

    def _numbers(self) -> list[int]:
        return sorted(
            int(found[1]) for entry in self.folder.iterdir() if (found := _NUMBERED.fullmatch(entry.name))
        )

    def _path(self, number: int) -> Path:
        return self.folder / f"checkpoint-{number}"


def _state(course: Course) -> dict[str, Any]:
    if not course.started:
        return {}
    return {
        "training": devices.stack(course.members),
        "streams": np.stack(course.streams),
        "history": [devices.stack(stage) for stage in course.history],
        "curve": course.curve,
    }


def _name(prefix: str, path: Any) -> str:
    return f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='/')}"


def _named(prefix: str, tree: Any) -> dict[str, np.ndarray]:
    return {_name(prefix, path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _restore(
    course: Course, position: Mapping[str, Any], arrays: Mapping[str, np.ndarray], prefix: str
) -> None:
    course.passed, course.started = position["passed"], position["started"]
    training = None
    for index, stage in enumerate(course.plan[: course.started]):
        previous = training and training.learner
        _, training = jax.eval_shape(
            begin_seed, devices.to_host(stage), np.uint32(0), np.int32(index), previous
        )
    if training is None:
        return

    def fetch(path: Any, wanted: Any) -> np.ndarray:
        name = _name(prefix, path)
        if name not in arrays or (wanted is not ... and arrays[name].shape[1:] != wanted.shape):
            raise ValueError(
                f"the checkpoint's {name} does not fit; it is from another network or environment"
            )
        return arrays[name]

    layout = {
        "training": training,
        "streams": ...,
        "history": [dict.fromkeys(names, ...) for names in position["metrics"]],
        "curve": [...] * sum(stop.evaluates for stop in course.stops[: course.passed]),
    }
    state = jax.tree.map_with_path(fetch, layout)
    course.members, course.streams = devices.unstack(state["training"]), list(state["streams"])
    course.history, course.curve = list(map(devices.unstack, state["history"])), state["curve"]
