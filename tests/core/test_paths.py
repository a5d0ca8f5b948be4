import socket
from pathlib import Path

import pytest

import phasejax as pj
from phasejax.core import paths
from phasejax.core.figure import Figure
from tests.probes import ROLLOUT, ppo, probe, train

USES = {
    "save": lambda path: pj.save(path, pj.envs.Chicken().graph(0)),
    "load": pj.load,
    "train": lambda path: train(checkpoint=path),
    "sweep": lambda path: pj.sweep(
        probe(), [{}], steps=ROLLOUT, ppo=ppo(), architectures=["shared"], checkpoint=path
    ),
    "plot": lambda path: Figure().savefig(path),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_url_is_refused_by_name_and_nothing_is_made(tmp_path, monkeypatch, use):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "socket", lambda *_, **__: pytest.fail("opened a socket"))
    for url in ("gs://bucket/run", Path("s3://bucket/run"), f"file://{tmp_path}/run", "other+fs://run"):
        with pytest.raises(ValueError, match=f"is a URL, and {str(url)[:2]}"):
            use(url)
    assert not list(tmp_path.iterdir())


def test_a_home_is_expanded_and_a_colon_makes_no_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert paths.local("~/run") == tmp_path / "home" / "run"
    for name in ("12:30/run", "trial:/run", "~draft"):
        assert paths.local(name) == tmp_path / name
