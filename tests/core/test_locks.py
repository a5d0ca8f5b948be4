import errno
import os
import re

import pytest

from phasejax.core import locks

fcntl = pytest.importorskip("fcntl")


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def without_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.2)


def test_without_flock_a_second_run_is_refused_until_the_first_ends(tmp_path, without_flock, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 3.0)
    for _ in range(2):
        with locks.locked(tmp_path, 0), pytest.raises(BlockingIOError, match="another run is using"):
            locks.locked(tmp_path, 0).__enter__()


@pytest.mark.parametrize("named", [True, False])
def test_the_lock_of_a_run_killed_on_another_machine_is_taken_over(tmp_path, without_flock, named):
    lease = tmp_path / ".lease0"
    with locks.locked(tmp_path, 0):
        record = lease.read_text()
    left, hosts = re.subn("host=.*", "host=elsewhere", record)
    assert hosts == 1
    lease.write_text(left if named else "")
    with locks.locked(tmp_path, 0):
        assert f"={os.getpid()}\n" in lease.read_text()
        assert "elsewhere" not in lease.read_text()
