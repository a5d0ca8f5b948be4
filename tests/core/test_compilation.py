import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from phasejax.core import compilation, devices

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The cache of a user who has set none."""
    shared = jax.config.jax_compilation_cache_dir
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(compilation, "LEAST_SECONDS", 0.0)
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "home" / "phasejax" / "programs"
    left = jax.config.jax_compilation_cache_dir, jax.config.jax_compilation_cache_max_size
    jax.config.update("jax_compilation_cache_dir", shared)
    compilation_cache.reset_cache()
    assert left == (None, -1)


def hits(size=3):
    """Compile and run a program that only a cache on disk can know, and count how often it does."""
    events = []

    def listen(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        (result,) = devices.run_each(lambda values: 2 * values, [(np.ones(size, np.float32),)])
    finally:
        jax.monitoring.unregister_event_listener(listen)
    assert result.tolist() == [2] * size
    return events.count("/jax/compilation_cache/cache_hits")


@pytest.mark.parametrize("pattern", ["*-cache", "*-atime"])
def test_programs_are_kept_and_a_damaged_cache_mends_itself(folder, pattern):
    assert [hits(), hits()] == [0, 1]
    (entry,) = folder.glob(pattern)
    entry.write_bytes(entry.read_bytes()[:-20]) if pattern == "*-cache" else entry.unlink()
    (folder / "notes.txt").write_text("mine")
    for size in (4, 4, 3):
        hits(size)
    assert (hits(), (folder / "notes.txt").read_text()) == (1, "mine")


def test_a_cache_that_cannot_be_written_costs_only_time(folder):
    folder.parents[1].write_text("a file")
    assert [hits(), hits()] == [0, 0]


def test_the_cache_keeps_within_its_size(folder, monkeypatch):
    hits()
    (entry,) = folder.glob("*-cache")
    monkeypatch.setattr(compilation, "CACHE_BYTES", int(2.5 * entry.stat().st_size))
    for size in (4, 5, 6):
        hits(size)
    assert len(list(folder.glob("*-cache"))) == 2
    assert [hits(6), hits()] == [1, 0]


def test_jaxs_own_switch_turns_it_off(folder):
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        assert [hits(), hits(), folder.exists()] == [0, 0, False]
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
