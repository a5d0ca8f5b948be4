"""Flat arrays in an orbax checkpoint, at any local path."""

import contextlib
import logging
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
    with contextlib.nullcontext(path) if _is_safe(path) else _stand_in() as place:
        with _checkpointer() as checkpointer, _without_warning_of_empty_store():
            checkpointer.save(place, arrays)
        if not (place / _INDEX).exists():
            _fill(place, arrays)
        if place != path:
            shutil.copytree(place, path)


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


def _fill(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """On any host but the first, orbax lists NumPy arrays and leaves their values out of its store."""
    import tensorstore

    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path.as_posix()}/"}}
    for name, array in arrays.items():
        spec = {"driver": "zarr", "kvstore": store | {"path": f"{name}/"}}
        target = tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result()
        target.write(array).result()


@contextlib.contextmanager
def _without_warning_of_empty_store() -> Iterator[None]:
    def is_shown(record: logging.LogRecord) -> bool:
        return "Skipping merge of OCDBT" not in str(record.msg)

    logging.getLogger("absl").addFilter(is_shown)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_shown)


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
