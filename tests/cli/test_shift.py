import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import phasejax as pj
from phasejax.cli import main

FIRST, SECOND, THIRD = np.random.default_rng(0).normal([[0], [3], [0]], size=(3, 100))


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(name, *phases):
        rows = [f"{label},{value}\n" for label, values in phases for value in values]
        (tmp_path / name).write_text("phase,return\n" + "".join(rows))

    save("two.csv", ("old", FIRST), ("new", SECOND))
    save("aba.csv", ("A", FIRST), ("B", SECOND), ("A", THIRD))
    save("abc.csv", ("A", THIRD), ("B", FIRST), ("C", SECOND))
    save("one.csv", ("A", [1]), ("B", [2]))
    np.savetxt("first.txt", FIRST)
    np.savetxt("second.txt", SECOND)
    np.savetxt("both.txt", np.append(FIRST, SECOND))


def report(capsys, line):
    assert main(["shift", *line.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


@pytest.mark.parametrize(
    "line", ["two.csv", "first.txt second.txt", "both.txt --split 100", "abc.csv --phases B C"]
)
def test_every_way_to_name_the_phases(capsys, line):
    result = report(capsys, line)
    peer = stats.ttest_ind(SECOND, FIRST, equal_var=False)
    assert result["difference"] / result["standard_error"] == pytest.approx(peer.statistic)
    assert set(result) == {field.name for field in dataclasses.fields(pj.Shift)} - {"_noise"}


@pytest.mark.parametrize("line", ["aba.csv", "aba.csv --split 100 200"])
def test_recovery(capsys, line):
    result = report(capsys, line + " --margin 0.6")
    assert result["recovered"]
    assert result["remainder"]["difference"] == pytest.approx(THIRD.mean() - FIRST.mean())


def test_scan_with_a_plot(capsys, tmp_path):
    assert report(capsys, "both.txt --scan --plot out/scan.svg")["location"] == pytest.approx(100, abs=2)
    assert "<svg" in (tmp_path / "out/scan.svg").read_text()


def test_one_episode(capsys):
    result = report(capsys, "one.csv")
    assert (result["moved"], result["standard_error"], result["p_value"]) == (False, None, 1)


def test_an_experiment(capsys):
    result = report(capsys, "--experiment positive --game chicken --learner 0 1 --episodes 50")
    assert result["means"] == pytest.approx([200 * 2.7, 200 * 0.3], abs=7)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("absent.csv", "absent.csv"),
        ("both.txt", "no phase column"),
        ("both.txt --split 200", "both.txt has 200"),
        ("abc.csv", "3 phases ('A', 'B', 'C')"),
        ("abc.csv --phases A D", "Choose from: A, B, C"),
        ("two.csv --margin 1", "a recovery needs three"),
        ("two.csv --column score", "'phase', 'return'"),
        ("two.csv --window 5", "--window does not apply"),
        ("two.csv --seed 5", "--seed does not apply"),
        ("first.txt second.txt --split 5", "--split does not apply"),
        ("--paired", "--paired does not apply"),
    ],
)
def test_bad_input(capsys, line, words):
    assert main(["shift", *line.split()]) == 2
    assert words in capsys.readouterr().err


def test_a_log_needs_no_jax_and_warns_once():
    script = "import sys, phasejax.cli; phasejax.cli.main(sys.argv[1:]); assert 'jax' not in sys.modules"
    done = subprocess.run(
        [sys.executable, "-c", script, "shift", "aba.csv", "--split", "150"], capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.count(b"warning: episodes depend") == 1
