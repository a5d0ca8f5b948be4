import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import phasejax as pj
from phasejax.core import storage
from tests.agents.workers import LONG, SHORT
from tests.probes import assert_same, train


@pytest.fixture
def launch(tmp_path):
    started = []

    def start(*arguments, **variables):
        command = [
            sys.executable,
            "-m",
            "tests.agents.workers",
            tmp_path / "run",
            "--checkpoint",
            tmp_path / "kept",
        ]
        environment = {
            name: value for name, value in os.environ.items() if "proxy" not in name.lower()
        } | variables
        options = {
            "cwd": Path(__file__).parents[2],
            "env": environment,
            "stdout": subprocess.PIPE,
            "text": True,
        }
        started.append(subprocess.Popen([*command, *map(str, arguments)], **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def two_hosts(launch, *flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [launch("--long", "--host", host, port, *flags) for host in (0, 1)]


def test_six_learners_on_four_devices_equal_one_device_which_opens_their_files(launch, tmp_path):
    process = launch(JAX_NUM_CPU_DEVICES="4")
    assert process.communicate(timeout=400)[0].split() == ["4"]
    assert process.returncode == 0
    sharded = pj.load(tmp_path / "run")
    assert_same(sharded, train(**SHORT), atol=1e-5)
    assert_same(train(checkpoint=tmp_path / "kept", **SHORT), sharded)


def test_when_one_of_two_hosts_is_killed_the_other_fails_and_a_restart_resumes(launch, tmp_path):
    expected = train(**LONG)
    first, second = two_hosts(launch, "--often")
    deadline = time.monotonic() + 400
    while not any(map(storage.exists, (tmp_path / "kept").glob("checkpoint-[3-9]"))):
        assert first.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.02)
    second.kill()
    assert first.wait(timeout=200) != 0
    assert not (tmp_path / "run").exists()
    for process in two_hosts(launch):
        assert process.communicate(timeout=400)[0].splitlines()[0] == "2"
        assert process.returncode == 0
    assert_same(pj.load(tmp_path / "run"), expected, atol=1e-5)
