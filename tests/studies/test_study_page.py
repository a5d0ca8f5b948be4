import base64
import csv
import dataclasses
from html.parser import HTMLParser
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

import phasejax as pj
from tests.probes import ROLLOUT, ppo, probe

LABELS = ["<script>alert(1)</script>", "=1+1", "_$\\a$ & α", "007", " @sum", 'a,"b"']


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def study():
    options = {"seeds": 3, "ppo": ppo(), "evaluations": 2, "explain": False, "progress": False}
    one = pj.compare(probe(), steps=4 * ROLLOUT, architectures=["shared"], **options)
    ages = pj.analysis.reward_by_age(probe(), one.runs["shared"])
    parts = {"runs": one.runs["shared"], "evaluations": one.evaluations["shared"], "by_age": ages}
    return dataclasses.replace(one, **{name: dict.fromkeys(LABELS, part) for name, part in parts.items()})


def test_the_report_stands_alone_and_labels_stay_text(study, tmp_path):
    study.report(tmp_path / "study.html")
    page = Page((tmp_path / "study.html").read_text(encoding="utf-8"))
    assert not {"script", "link"} & page.tags
    assert {*LABELS, "learning_rate", "0.01", "schedule.durations", "[5 5]"} <= set(page.texts)
    assert any(text.startswith("Verdict: undecided") for text in page.texts)
    assert len(page.sources) == 2
    for source in page.sources:
        image = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert set(LABELS[:4]) <= set(image.itertext())


def test_a_spreadsheet_gets_labels_as_text_and_scores_as_numbers(study, tmp_path):
    study.to_csv(tmp_path / "study.csv")
    with open(tmp_path / "study.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    written = [row["architecture"] for row in rows[::3]]
    assert written == [LABELS[0], "'=1+1", LABELS[2], "'007", "' @sum", LABELS[5]]
    assert [float(row["reward_per_step"]) for row in rows[:3]] == study.scores["007"].tolist()


def test_results_show_as_tables(study):
    run, evaluation = study.runs["007"], study.evaluations["007"]
    for result, text in [
        (study, LABELS[0]),
        (run, f"{run.metrics['entropy'][2, -1]:.4g}"),
        (jax.tree.map(lambda leaf: leaf[1], run.replace(seeds=None)), "False"),
        (evaluation, f"{np.mean(evaluation.episode_returns[2]):.4g}"),
        (jax.tree.map(lambda leaf: leaf[1], evaluation), "in phase 1"),
        (pj.shift([1, 2, 3], [2, 4, 6]), "mean 4, deviation 2, n = 3"),
    ]:
        page = Page(result._repr_html_())
        assert text in page.texts
        assert page.tags <= {"p", "table", "thead", "tbody", "tr", "th", "td"}


@pytest.mark.parametrize("transient", [0, 10])
def test_noise_alone_is_no_crossing(study, transient):
    rng = np.random.default_rng(0)

    def noise():
        fields = {"reward": rng.normal(size=(5, 1, 40)), "order": np.array([0]), "durations": np.array([40])}
        return dataclasses.replace(study.by_age["007"], **fields)

    splits = [pj.analysis.decompose(noise(), noise(), transient=transient) for _ in range(20)]
    assert all(split.crossing_dwell is None and "no dwell" in split.crossing() for split in splits)


def test_a_crossing_never_contradicts_the_settled_gain(study):
    """Specialists trail once settled, and lead only at the end of a block that never settles."""
    gap = np.array([[-1, -1, -1, -1], [-1, -1, -1, 3]]) * np.reshape([0.9, 1, 1.1], (3, 1, 1))
    blocks = {"order": np.array([0, 1]), "durations": np.array([4, 4])}
    pair = [dataclasses.replace(study.by_age["007"], reward=reward, **blocks) for reward in (gap, 0 * gap)]
    split = pj.analysis.decompose(*pair, transient=[0, 4])
    assert (split.gain.sign, split.crossing_dwell) == (-1, None)
