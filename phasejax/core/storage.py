"""Named arrays and JSON metadata in a folder: written whole or not at all, and checked when read.

The folder holds a manifest, and the orbax checkpoint that it names. A write puts a new checkpoint beside the
old one and then renames the manifest into place, so the old contents survive a crash at any moment. It
then deletes only the checkpoint that it replaced, so any number of writers may race, and the last one wins.
"""

import contextlib
import dataclasses
import errno
import importlib.metadata
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from phasejax.core import array_store, paths
from phasejax.core.description import is_key, key_parts
from phasejax.core.identity import digest

FORMAT = 1
MANIFEST = "phasejax.json"
_OURS = re.compile(rf"arrays-[0-9a-f]{{12}}(\.json|{re.escape(array_store.UNFINISHED)}(-\d+)?)?")
_ABANDONED_SECONDS = 24 * 3600
_PACKAGES = ("phasejax", "jax", "numpy", "orbax-checkpoint")


class DamagedError(ValueError):
    """What was saved is no longer as it was written."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Stored:
    kind: str
    version: int
    """The version of this kind's contents."""
    arrays: dict[str, Any]
    """On the host, so that they suit any device. Typed PRNG keys are JAX's."""
    metadata: dict[str, Any]
    packages: dict[str, str]
    """The versions that wrote it."""


def exists(path: str | os.PathLike[str]) -> bool:
    """Whether a write to `path` has been completed."""
    return (paths.local(path) / MANIFEST).is_file()


def check_writable(path: str | os.PathLike[str], kind: str) -> None:
    """Refuse a place that holds anything but an earlier `kind`. Call it before long work, too."""
    folder = paths.local(path)
    if exists(folder):
        if (held := _manifest(folder)["kind"]) != kind:
            raise FileExistsError(f"{folder} holds a saved {held}, which a {kind} may not replace")
    elif folder.is_dir():
        if others := _others(folder):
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
    """Save to the folder `path`, replacing an earlier `kind` there."""
    folder = paths.local(path)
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
            | ({"generator": key_parts(arrays[name])[0]} if is_key(arrays[name]) else {})
            for name, array in plain.items()
        ],
    }
    check_writable(folder, kind)
    new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        draft = folder / f"{checkpoint}.json"
        with draft.open("w", encoding="utf-8") as file:
            json.dump(manifest | {"sha256": digest([manifest])}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        _write_arrays(folder / checkpoint, list(plain.values()))
    except BaseException as error:
        _discard(folder, checkpoint, empty=new)
        if not isinstance(error, OSError | ValueError):
            raise
        # The array store reports a failure of the system as a ValueError.
        full = "No space left" in str(error) or "quota" in str(error)
        cause = "the disk is full" if full else str(error)
        code = errno.ENOSPC if full else getattr(error, "errno", None) or errno.EIO
        raise OSError(code, f"could not save the {kind} to {folder}: {cause}. Nothing was changed") from error
    replaced = _current(folder)
    draft.replace(folder / MANIFEST)
    if replaced:
        _discard(folder, replaced)
    if _current(folder) not in (checkpoint, replaced, None):
        _discard(folder, checkpoint)  # Another writer came after.
    _discard_abandoned(folder)


def read(path: str | os.PathLike[str], versions: Mapping[str, int]) -> Stored:
    """What `write` saved. `versions` gives the kinds to accept, each with its newest version."""
    folder = paths.local(path)
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist")
    if not exists(folder):
        raise ValueError(f"{folder} is not a folder saved by phasejax: it has no {MANIFEST}")
    manifest = _manifest(folder)
    kind = manifest["kind"]
    if kind not in versions:
        raise ValueError(f"{folder} holds a saved {kind}, not a {' or '.join(versions)}")
    _check_version(folder, manifest, f"{kind} format", manifest["version"], versions[kind])
    try:
        arrays = _read_arrays(folder, manifest)
    except DamagedError:
        if _current(folder) == manifest["checkpoint"]:
            raise
        return read(folder, versions)  # A writer replaced it meanwhile.
    return Stored(
        kind=kind,
        version=manifest["version"],
        arrays=arrays,
        metadata=manifest["metadata"],
        packages=manifest["packages"],
    )


def metadata(folder: Path) -> dict[str, Any]:
    """That of `read`, without reading the arrays."""
    return _manifest(folder)["metadata"]


def is_ours(folder: Path, kind: str) -> bool:
    """Whether a write of `kind` made this folder, be it whole, damaged or unfinished."""
    if not folder.is_dir():
        return False
    with contextlib.suppress(DamagedError, FileNotFoundError):
        return _manifest(folder)["kind"] == kind
    return not _others(folder)


def remove(folder: Path, kind: str) -> None:
    """Delete a saved `kind` that nobody is writing to. One that holds anything of the user's stays whole."""
    if folder.is_symlink() or not is_ours(folder, kind) or _others(folder):
        return
    # Without its manifest, a half-removed item reads as unfinished and not as damaged.
    (folder / MANIFEST).unlink(missing_ok=True)
    _discard(folder, "arrays-", empty=True)


def _plain(name: str, value: Any) -> np.ndarray:
    try:
        array = key_parts(value)[1] if is_key(value) else np.asarray(value)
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


def _others(folder: Path) -> list[str]:
    """The entries that are neither ours nor hidden."""
    names = (entry.name for entry in folder.iterdir())
    return [name for name in names if not (_OURS.fullmatch(name) or name == MANIFEST or name[0] == ".")]


def _current(folder: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return _manifest(folder)["checkpoint"]
    return None


def _discard(folder: Path, checkpoint: str, *, empty: bool = False) -> None:
    with contextlib.suppress(OSError):
        for entry in sorted(folder.iterdir()):
            if entry.name.startswith(checkpoint) and _OURS.fullmatch(entry.name):
                (shutil.rmtree if entry.is_dir() else os.remove)(entry)
        if empty:
            folder.rmdir()


def _discard_abandoned(folder: Path) -> None:
    """What killed writers left. The draft of a manifest is written first, and shows whose the arrays are."""
    for draft in folder.glob("arrays-*.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            is_old = time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS
            if is_old and json.loads(draft.read_bytes())["checkpoint"] == draft.stem != _current(folder):
                _discard(folder, draft.stem)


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


def _write_arrays(path: Path, arrays: list[np.ndarray]) -> None:
    # Orbax takes no empty array, and gives dots and slashes in a name a meaning.
    if tree := {f"array{index}": array.reshape(-1) for index, array in enumerate(arrays) if array.size}:
        array_store.write(path, tree)


def _read_arrays(folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    listed = {f"array{index}": entry for index, entry in enumerate(manifest["arrays"])}
    wanted = {key for key, entry in listed.items() if all(entry["shape"])}
    try:
        tree = array_store.read(folder / manifest["checkpoint"], wanted) if wanted else {}
        arrays: dict[str, Any] = {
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
        if "generator" in entry:
            import jax

            arrays[entry["name"]] = jax.random.wrap_key_data(arrays[entry["name"]], impl=entry["generator"])
    return arrays
