"""One run at a time in a folder, on any file system. A killed run's lock is taken over."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

LEASE_SECONDS = 30.0
_RENEWALS = 15


@contextlib.contextmanager
def locked(folder: Path, host: int) -> Iterator[None]:
    try:
        lock = _system_lock(folder / f".lock{host}") or _lease(folder / f".lease{host}")
    except filelock.Timeout:
        raise BlockingIOError(f"another run is using {folder}; stop it, or choose another folder") from None
    try:
        yield
    finally:
        lock.release()


def _system_lock(path: Path) -> filelock.BaseFileLock | None:
    """The system frees it when its holder dies. Lustre, NFS and mounted buckets may have none."""
    if filelock.FileLock is filelock.SoftFileLock:
        return None
    # The library's own fallback never frees the lock of a run that was killed on another machine.
    lock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise
    except OSError:
        return None
    return lock


def _lease(path: Path) -> filelock.BaseFileLock:
    """A file that its holder keeps touching. It is free once the holder is dead, or long silent."""

    def touched() -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return path.stat().st_mtime_ns
        return None

    lease = filelock.SoftFileLease(
        path, lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / _RENEWALS
    )
    first = touched()
    try:
        lease.acquire(timeout=1.1 * LEASE_SECONDS, cancel_check=lambda: touched() not in (first, None))
    except filelock.Timeout:
        if touched() != first:
            raise
        lease.break_lock()  # Its holder was killed before it had written its name there.
        lease.acquire(blocking=False)
    return lease
