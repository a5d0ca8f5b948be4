"""Named arrays and JSON metadata in a folder: written whole or not at all, and checked when read.

The folder holds a manifest, and the orbax checkpoint that it names. A write puts a new checkpoint beside the
old one and then renames the manifest into place, so the old contents survive a crash at any moment.
"""

import contextlib
import dataclasses
import errno
import importlib.metadata
import json
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from phasejax.core.binding import digest

FORMAT = 1
MANIFEST = "phasejax.json"
_OURS = re.compile(r"arrays-[0-9a-f]{12}(\..*)?")
_PACKAGES = ("phasejax", "jax", "numpy", "orbax-checkpoint")


class DamagedError(ValueError):
    """What was saved is no longer as it was written."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Stored:
    kind: str
    version: int
    """The version of this kind's contents."""
    arrays: dict[str, np.ndarray]
    """On the host, so that they suit any device."""
    metadata: dict[str, Any]
    packages: dict[str, str]
    """The versions that wrote it."""


def exists(path: str | os.PathLike[str]) -> bool:
    """Whether a write to `path` has been completed."""
    return (Path(path).expanduser() / MANIFEST).is_file()


def check_writable(path: str | os.PathLike[str], kind: str) -> None:
    """Refuse a place that holds anything but an earlier `kind`. Call it before long work, too."""
    folder = Path(path).expanduser()
    if exists(folder):
        if (held := _manifest(folder)["kind"]) != kind:
            raise FileExistsError(f"{folder} holds a saved {held}, which a {kind} may not replace")
    elif folder.is_dir():
        if others := [e.name for e in folder.iterdir() if not (_OURS.fullmatch(e.name) or e.name[0] == ".")]:
            raise FileExistsError(
                f"{folder} holds something else ({min(others)}); choose a new or empty folder"
            )
    elif folder.exists():
        raise FileExistsError(f"{folder} is a file; a {kind} is saved as a folder")


def write(
    path: str | os.PathLike[str],
    kind: str,
    arrays: Mapping[str, Any],
    metadata: Mapping[str, Any],
    *,
    version: int = 1,
) -> None:
    """Save to the folder `path`, replacing an earlier `kind` there. One process may write to it at a time."""
    folder = Path(path).expanduser().absolute()
    plain = {name: _plain(name, array) for name, array in arrays.items()}
    checkpoint = f"arrays-{uuid.uuid4().hex[:12]}"
    manifest = {
        "format": FORMAT,
        "kind": kind,
        "version": version,
        "packages": {name: _version(name) for name in _PACKAGES},
        "metadata": json.loads(json.dumps(dict(metadata))),
        "checkpoint": checkpoint,
        "arrays": [
            {"name": name, "dtype": array.dtype.name, "shape": list(array.shape), "sha256": digest([array])}
            for name, array in plain.items()
        ],
    }
    check_writable(folder, kind)
    new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        _write_arrays(folder / checkpoint, list(plain.values()))
        draft = folder / f"{checkpoint}.json"
        with draft.open("w", encoding="utf-8") as file:
            json.dump(manifest | {"sha256": digest([manifest])}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
    except BaseException as error:
        _remove(folder, [entry for entry in folder.iterdir() if entry.name.startswith(checkpoint)], empty=new)
        if not isinstance(error, OSError | ValueError):
            raise
        # The array store reports a failure of the system as a ValueError.
        full = "No space left" in str(error) or "quota" in str(error)
        cause = "the disk is full" if full else str(error)
        code = errno.ENOSPC if full else getattr(error, "errno", None) or errno.EIO
        raise OSError(code, f"could not save the {kind} to {folder}: {cause}. Nothing was changed") from error
    draft.replace(folder / MANIFEST)
    _remove(folder, [e for e in folder.iterdir() if _OURS.fullmatch(e.name) and e.name != checkpoint])


def read(path: str | os.PathLike[str], versions: Mapping[str, int]) -> Stored:
    """What `write` saved. `versions` gives the kinds to accept, each with its newest version."""
    folder = Path(path).expanduser().absolute()
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist")
    if not exists(folder):
        raise ValueError(f"{folder} is not a folder saved by phasejax: it has no {MANIFEST}")
    manifest = _manifest(folder)
    kind = manifest["kind"]
    if kind not in versions:
        raise ValueError(f"{folder} holds a saved {kind}, not a {' or '.join(versions)}")
    _check_version(folder, manifest, f"{kind} format", manifest["version"], versions[kind])
    return Stored(
        kind=kind,
        version=manifest["version"],
        arrays=_read_arrays(folder, manifest),
        metadata=manifest["metadata"],
        packages=manifest["packages"],
    )


def _plain(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} cannot be saved as a plain array: {error}") from None
    if not isinstance(name, str) or not (array.dtype.kind in "biufc" or array.dtype.name == "bfloat16"):
        raise TypeError(
            f"only arrays of numbers can be saved, under names that are text, not {name!r}: {array.dtype}"
        )
    return array.astype(array.dtype.name, copy=False)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def _remove(folder: Path, entries: list[Path], *, empty: bool = False) -> None:
    with contextlib.suppress(OSError):
        for entry in entries:
            (shutil.rmtree if entry.is_dir() else os.remove)(entry)
        if empty:
            folder.rmdir()


def _check_version(folder: Path, manifest: dict[str, Any], what: str, found: int, newest: int) -> None:
    if found > newest:
        raise ValueError(
            f"{folder} is in {what} {found}, which is newer than the {newest} that this phasejax reads; "
            f"upgrade to phasejax {manifest.get('packages', {}).get('phasejax', '')} or later"
        )


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        found = int(manifest["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{folder} is damaged: {MANIFEST} cannot be read ({error})") from None
    _check_version(folder, manifest, "format", found, FORMAT)
    if manifest.pop("sha256", None) != digest([manifest]) or not _OURS.fullmatch(manifest["checkpoint"]):
        raise DamagedError(f"{folder} is damaged: {MANIFEST} does not match its hash")
    return manifest


def _checkpointer() -> Any:
    """One that waits for no other host."""
    import jax
    import orbax.checkpoint as ocp

    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    return ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone
    )


def _write_arrays(path: Path, arrays: list[np.ndarray]) -> None:
    # Orbax takes no empty array, and gives dots and slashes in a name a meaning.
    if tree := {f"array{index}": array.reshape(-1) for index, array in enumerate(arrays) if array.size}:
        with _checkpointer() as checkpointer:
            checkpointer.save(path, tree)


def _read_arrays(folder: Path, manifest: dict[str, Any]) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp

    listed = {f"array{index}": entry for index, entry in enumerate(manifest["arrays"])}
    wanted = {
        key: ocp.RestoreArgs(restore_type=np.ndarray) for key, entry in listed.items() if all(entry["shape"])
    }
    try:
        with _checkpointer() as checkpointer:
            tree = (
                checkpointer.restore(folder / manifest["checkpoint"], restore_args=wanted) if wanted else {}
            )
        arrays = {
            entry["name"]: np.asarray(tree[key] if key in wanted else (), entry["dtype"]).reshape(
                entry["shape"]
            )
            for key, entry in listed.items()
        }
    except (MemoryError, PermissionError):
        raise
    except Exception as error:
        raise DamagedError(f"{folder} is damaged: its arrays cannot be read ({str(error)[:300]})") from error
    for entry in listed.values():
        if digest([arrays[entry["name"]]]) != entry["sha256"]:
            raise DamagedError(f"{folder} is damaged: the array {entry['name']} does not match its hash")
    return arrays
