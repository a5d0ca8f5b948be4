"""The stored runs of the paper's tables, and the scripts that make and show them."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pandas
import pytest
from scipy import stats

import phasejax as pj

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
paper, tables = (
    SimpleNamespace(**runpy.run_path(str(BENCHMARKS / name))) for name in ("paper.py", "paper_tables.py")
)
LINES = pandas.read_csv(paper.RESULTS)


def test_every_stored_run_has_a_command_and_the_papers_steps():
    for name, lines in LINES.groupby("run"):
        call = paper.RUNS[name]
        assert set(zip(lines.exhibit, lines.preset, strict=True)) == {
            (call["name"], call.get("preset", "paper"))
        }
        wanted = [tables.ROWS[call["name"], row].steps for row in lines.row]
        assert (lines.steps / wanted).between(1, 1.1).all()


@pytest.mark.parametrize("name", paper.REPEATS)
def test_a_row_that_is_not_run_repeats_one_that_is(name):
    planned = [run.split(":") for run in paper.RUNS if run.startswith(("table10:", "table11:"))]
    (twin,) = (key for key in planned if tables.setting(*key) == tables.setting("table11", name))
    assert tables.ROWS[tuple(twin)].seeds >= tables.ROWS["table11", name].seeds


def test_a_lead_pairs_the_seeds_that_both_methods_have_across_tables():
    own, shared = (
        LINES[(LINES.run == run) & (LINES.method == method)].set_index("seed").value
        for run, method in (("table5", "multipolicy+clock"), ("long", "shared"))
    )
    assert len(own) < len(shared)
    lead = tables.differences("table5", "5M", "laptop")["multipolicy+clock", "reward"]
    expected = stats.ttest_rel(own, shared[own.index]).confidence_interval()
    assert lead.ours.interval == pytest.approx(tuple(expected))
    assert lead.paper == pytest.approx(43.33 - 26.16)


def test_only_missing_runs_are_trained_and_the_others_are_kept(tmp_path, monkeypatch):
    results, asked = tmp_path / "paper.csv", []
    kept = LINES[LINES.run != "aligned"]
    kept.to_csv(results, index=False)

    def reproduce(name, preset="paper", rows=None, **_):
        asked.append((name, rows))
        lines = LINES[LINES.run == "aligned"].drop(columns=["run", "exhibit", "preset", "staggered"])
        return SimpleNamespace(name=name, preset=preset, to_frame=lambda: lines)

    monkeypatch.setattr(pj, "reproduce", reproduce)
    paper.main(results=results)
    assert ("table16", ("aligned",)) in asked
    assert len(asked) == len(set(paper.RUNS) - set(kept.run))
    after = pandas.read_csv(results)
    assert after[after.run.isin(LINES.run)].reset_index(drop=True).equals(LINES)


def test_the_intervals_in_the_pages_prose_follow_from_the_stored_seeds():
    def interval(first, second):
        low, high = stats.ttest_rel(first, second[first.index]).confidence_interval()
        return (low + high) / 2, (high - low) / 2

    def lead(run, method):
        scores = LINES[LINES.run == run].pivot(index="seed", columns="method", values="value")
        return scores[method] - scores.shared

    page = " ".join((BENCHMARKS.parent / "docs/results/paper.md").read_text().split())
    mean, margin = interval(lead("distinct", "multipolicy"), lead("table10:h=1", "multipolicy"))
    assert f"raise Multipolicy's lead by {mean:.2f}±{margin:.2f}" in page

    warm = pandas.read_csv(paper.RESULTS.with_name("warm_start.csv")).query("maps == 0")
    scores = warm.pivot(index=["sampled", "seed"], columns="method", values="value")
    leads = scores.warmstart - scores.shared
    mean, margin = interval(leads[True], leads[False])
    assert f"changes the warm start's lead by {mean:+.3f}±{margin:.3f}" in page

    spread = pandas.concat([lead(run, "warmstart") for run in ("methods", "more:methods")]).std()
    assert f"a margin of ±{stats.t.ppf(0.975, 2) * spread / 3**0.5:.2f}" in page
