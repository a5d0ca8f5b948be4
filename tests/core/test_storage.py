import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from phasejax.core import array_store, storage

NOTE = {"note": 1}


@pytest.fixture
def saved(tmp_path):
    storage.write(tmp_path / "a", "note", {"x": np.arange(500.0)}, {"n": 1})
    return tmp_path / "a"


def unchanged(folder):
    stored = storage.read(folder, NOTE)
    return stored.metadata == {"n": 1} and np.array_equal(stored.arrays["x"], np.arange(500.0))


def test_every_array_returns_with_its_type_and_shape(tmp_path):
    arrays = {
        "a/b.c": np.arange(6).reshape(2, 3).T,
        "scalar": np.float64(0.1),
        "empty": np.zeros((0, 3), np.int32),
        "mask": np.array([True, False]),
        "device": jnp.ones(3, jnp.bfloat16),
        "π": np.array([np.nan, np.inf, 5e-324]),
        "large": np.array([2**64 - 1], np.uint64),
    }
    storage.write(tmp_path / "deep" / "é x", "note", arrays, {"list": (1, None), "tiny": 1e-320})
    stored = storage.read(tmp_path / "deep" / "é x", NOTE)
    assert stored.metadata == {"list": [1, None], "tiny": 1e-320}
    assert stored.packages["jax"] == jax.__version__
    assert list(stored.arrays) == list(arrays)
    for name, array in arrays.items():
        assert type(stored.arrays[name]) is np.ndarray
        np.testing.assert_array_equal(stored.arrays[name], np.asarray(array), strict=True)


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_a_typed_key_returns_as_one_and_draws_the_same(tmp_path, generator):
    keys = jax.random.split(jax.random.key(7, impl=generator), 3)
    storage.write(tmp_path, "note", {"keys": keys}, {})
    loaded = storage.read(tmp_path, NOTE).arrays["keys"]
    assert (loaded.dtype, loaded.shape) == (keys.dtype, (3,))
    assert jax.random.bits(loaded[2]) == jax.random.bits(keys[2])


@pytest.mark.skipif(os.name != "posix", reason="Windows forbids these names")
@pytest.mark.parametrize("name", ["run[1]", "runs\\first", "logs:/a", "a.__lock", "*?\n", "link/../b"])
def test_any_path_opens_again_and_nothing_is_written_elsewhere(tmp_path, name):
    (tmp_path / "far" / "away").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far" / "away")
    storage.write(tmp_path / name, "note", {"x": np.arange(500.0)}, {"n": 1})
    assert unchanged(tmp_path / name)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert all(path.is_relative_to((tmp_path / name).resolve()) for path in files)


@pytest.mark.skipif(os.name != "posix", reason="Windows forbids these names")
@pytest.mark.parametrize("name", ["run[1]", "runs\\first"])
def test_what_the_first_release_wrote_under_such_a_name_opens(tmp_path, name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(array_store, "_is_safe", lambda _: True)
        storage.write(tmp_path / name, "note", {"x": np.arange(500.0)}, {"n": 1})
    assert unchanged(tmp_path / name)


def test_writers_that_overtake_each_other_leave_one_whole_item(saved, monkeypatch):
    write_arrays, rivals = storage._write_arrays, [3, 2]

    def overtaken(*arguments):
        write_arrays(*arguments)
        if rivals:
            n = rivals.pop()
            storage.write(saved, "note", {"x": np.full(9, n)}, {"n": n})

    monkeypatch.setattr(storage, "_write_arrays", overtaken)
    storage.write(saved, "note", {"x": np.arange(500.0)}, {"n": 1})
    assert unchanged(saved)
    assert len(list(saved.iterdir())) == 2


def test_threads_that_save_and_load_at_once_always_find_a_whole_item(tmp_path):
    def save_and_load(n):
        storage.write(tmp_path / "a", "note", {"x": np.full(9, n)}, {"n": n})
        stored = storage.read(tmp_path / "a", NOTE)
        return stored.arrays["x"].tolist() == [stored.metadata["n"]] * 9

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(save_and_load, range(8)))


def test_only_what_a_writer_abandoned_long_ago_is_cleared_away(saved):
    (ours,) = saved.glob("arrays-*")
    spared = [f"{ours.name}.bak", "arrays-000000000000", "arrays-111111111111"]
    for name in [*spared, "arrays-222222222222"]:
        shutil.copytree(ours, saved / name)
    for name in ("arrays-111111111111", "arrays-222222222222"):
        (saved / f"{name}.json").write_text(json.dumps({"checkpoint": name}))
    os.utime(saved / "arrays-222222222222.json", (0, 0))
    storage.write(saved, "note", {}, {})
    assert {entry.name for entry in saved.iterdir()} == {
        *spared,
        "arrays-111111111111.json",
        storage.MANIFEST,
    }


def test_a_second_write_replaces_the_first_and_spares_other_files(saved):
    (saved / "notes.txt").write_text("mine")
    storage.write(saved, "note", {}, {"n": 2})
    assert storage.read(saved, NOTE).metadata == {"n": 2}
    assert sorted(entry.name for entry in saved.iterdir()) == ["notes.txt", storage.MANIFEST]


@pytest.mark.parametrize("value", [np.array(["text"]), np.array([{}])])
def test_only_numbers_are_saved(saved, value):
    with pytest.raises(TypeError, match="bad"):
        storage.write(saved, "note", {"bad": value}, {})
    assert unchanged(saved)


def test_a_place_that_holds_something_else_is_refused(saved, tmp_path):
    (tmp_path / "thesis.tex").write_text("years")
    for place, words in [
        (saved, "saved note"),
        (tmp_path, "something else"),
        (tmp_path / "thesis.tex", "a file"),
    ]:
        with pytest.raises(FileExistsError, match=words):
            storage.write(place, "other", {}, {})
    with pytest.raises(ValueError, match="holds a saved note, not a other"):
        storage.read(saved, {"other": 1})
    with pytest.raises(ValueError, match="not a folder saved by phasejax"):
        storage.read(tmp_path, NOTE)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        storage.read(tmp_path / "absent", NOTE)
    assert unchanged(saved)


def test_a_newer_format_asks_for_an_upgrade(saved, tmp_path):
    storage.write(tmp_path / "b", "note", {}, {}, version=2)
    with pytest.raises(ValueError, match=r"note format 2, which is newer.*upgrade"):
        storage.read(tmp_path / "b", NOTE)
    (saved / storage.MANIFEST).write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match=r"format 2, which is newer.*upgrade"):
        storage.read(saved, NOTE)


def test_damage_to_any_file_is_found_or_harmless(saved):
    found = 0
    for file in [path for path in saved.rglob("*") if path.is_file()]:
        whole = file.read_bytes()
        middle = len(whole) // 2
        for damaged in (whole[:middle], whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]):
            file.write_bytes(damaged)
            try:
                assert unchanged(saved)
            except ValueError as error:
                found += 1
                assert "is damaged" in str(error)  # noqa: PT017
        file.write_bytes(whole)
    assert found >= 4


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), KeyboardInterrupt()])
def test_a_full_disk_or_an_interrupt_loses_nothing(saved, tmp_path, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(os, "fsync", fail)
    for place in (saved, tmp_path / "new"):
        with pytest.raises(type(failure), match="the disk is full" if isinstance(failure, OSError) else None):
            storage.write(place, "note", {"x": np.zeros(3)}, {})
    assert sorted(tmp_path.rglob("*")) == before
    assert unchanged(saved)


@pytest.mark.skipif(os.name != "posix", reason="it limits the size of files")
def test_written_on_four_devices_it_loads_on_one_and_outlives_a_failed_write(tmp_path):
    script = """
import resource, sys, jax, numpy as np
from phasejax.core import array_store, storage
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
x = jax.device_put(np.arange(500.0), jax.NamedSharding(mesh, jax.P("x")))
assert len(x.devices()) == 4
storage.write(sys.argv[1], "note", {"x": x}, {"n": 1})
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    storage.write(sys.argv[1], "note", {"x": np.random.default_rng(0).random(100_000)}, {"n": 2})
except OSError as error:
    print(error)
"""
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-c", script, tmp_path]
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=120, check=True)
    assert "could not save the note" in done.stdout
    assert unchanged(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
