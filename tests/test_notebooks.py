import importlib.metadata
import importlib.util
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import IPython
import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def code(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_its_results(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.outputs for cell in code(notebook))
    monkeypatch.setenv("PHASEJAX_TINY", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=900, startup_timeout=300)
    outputs = [output for cell in code(notebook) for output in cell.outputs]
    results = [output.data for output in outputs if output.output_type == "execute_result"]
    assert all({"image/png", "text/html"} & result.keys() for result in results)
    assert any("<table>" in result.get("text/html", "") for result in results)
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize(
    ("source", "installed"),
    [("/a/checkout", "/a/checkout"), ("file:///a/repository", "git+file:///a/repository"), ("", None)],
)
def test_the_install_cell_installs_only_what_is_missing(source, installed, tmp_path, monkeypatch):
    (cell,) = {code(nbformat.read(path, as_version=4))[0].source for path in NOTEBOOKS}
    cell, calls = cell.replace('SOURCE = ""', f"SOURCE = {source!r}"), []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "run", lambda command, check: calls.append(command))
    monkeypatch.setattr(shutil, "which", lambda name: None)
    exec(cell, {})
    assert not calls
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    if installed is None:
        with pytest.raises(RuntimeError, match="Set SOURCE"):
            exec(cell, {})
    else:
        exec(cell, {})
        assert [command[-1] for command in calls] == [installed]


@pytest.mark.parametrize(
    ("plugin", "gpu", "build"),
    [
        ("jax_cuda12_plugin", True, "jax[cuda12]"),
        ("jax-cuda13-plugin", True, "jax[cuda13]"),
        ("jax-cuda12-plugin", False, "jax[cuda12-local]"),
        ("libtpu", False, "jax[tpu]"),
    ],
)
def test_the_install_cell_keeps_the_accelerator_and_restarts(plugin, gpu, build, monkeypatch):
    cell = code(nbformat.read(NOTEBOOKS[0], as_version=4))[0].source.replace('SOURCE = ""', 'SOURCE = "/a"')
    calls = []

    def installed():
        versions = {plugin: "1", "numpy": "2.5" if calls else "2.1"}
        return [SimpleNamespace(name=name, version=version) for name, version in versions.items()]

    shell = SimpleNamespace(kernel=SimpleNamespace(do_shutdown=lambda restart: calls.append(restart)))
    monkeypatch.setattr(importlib.metadata, "distributions", installed)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(subprocess, "run", lambda command, check: calls.append(command[-2:]))
    monkeypatch.setattr(shutil, "which", lambda name: gpu)
    monkeypatch.setattr(IPython, "get_ipython", lambda: shell)
    with pytest.raises(SystemExit, match="run all cells again"):
        exec(cell, {})
    assert calls == [[build, "/a"], True]
