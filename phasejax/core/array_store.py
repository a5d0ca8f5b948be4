"""Flat arrays in an orbax checkpoint, at any local path."""

import contextlib
import re
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

UNFINISHED = ".orbax-checkpoint-tmp"
# Orbax reads brackets as a pattern, a backslash as a slash and "gs:" as a bucket, and its store reserves
# "__lock". Any path that is not plainly safe is reached by way of a temporary folder.
_SAFE = re.compile(r"(?!.*__lock)([A-Za-z]:)?[\w/ .,+=@~()'-]*")
_INDEX = "manifest.ocdbt"
_ONE_AT_A_TIME = threading.Lock()  # Orbax numbers its operations for the whole process.


def write(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    path = path.resolve()
    with _checkpointer() as checkpointer:
        if _is_safe(path):
            checkpointer.save(path, arrays)
            return
        with _stand_in() as copy:
            checkpointer.save(copy, arrays)
            shutil.copytree(copy, path)


def read(path: Path, names: Iterable[str]) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp

    path = path.resolve()
    wanted = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
    with _checkpointer() as checkpointer:
        if _is_safe(path) and (path / _INDEX).exists():
            return checkpointer.restore(path, restore_args=wanted)
        with _stand_in() as copy:
            shutil.copytree(path, copy, copy_function=shutil.copyfile)
            if not (copy / _INDEX).exists():
                _gather(path, copy)
            return checkpointer.restore(copy, restore_args=wanted)


def _gather(path: Path, copy: Path) -> None:
    """Version 0.1.0 gave orbax unsafe paths, and it left the arrays whole in the writer's own store."""
    for place in (copy, Path(str(path).replace("\\", "/") + UNFINISHED)):
        for store in list(place.glob("ocdbt.process_*")):
            shutil.copytree(store, copy, dirs_exist_ok=True)


def _is_safe(path: Path) -> bool:
    return bool(_SAFE.fullmatch(path.as_posix()))


@contextlib.contextmanager
def _stand_in() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        if not _is_safe(path := Path(folder).resolve() / "arrays"):
            raise OSError(f"orbax cannot use a character in {folder}; set TMPDIR to a plainer path")
        yield path


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    """One that waits for no other host."""
    import jax
    import orbax.checkpoint as ocp

    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    with _ONE_AT_A_TIME, ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        yield checkpointer
