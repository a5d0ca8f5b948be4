import numpy as np
import pytest

import phasejax as pj
from phasejax.studies import sweeping
from tests.probes import ROLLOUT, assert_same, ppo, probe, train

OPTIONS = {"steps": 2 * ROLLOUT, "seeds": 2, "ppo": ppo(), "architectures": ["shared"], "progress": False}


def test_every_point_is_what_train_gives_and_traced_values_compile_nothing(tmp_path, compilations):
    alone = train(probe(dwell=9), updates=2, settings=ppo(learning_rate=0.02), evaluations=1)
    with compilations() as seen:
        table = pj.sweep(
            probe,
            {"dwell": [3, 9], "learning_rate": [0.001, 0.02]},
            measure=lambda env, run: {"entropy": run.metrics["entropy"][:, -1]},
            checkpoint=tmp_path,
            **OPTIONS,
        )
    assert seen == []
    assert len(table) == 8
    rows = table.query("dwell == 9 and learning_rate == 0.02")
    np.testing.assert_array_equal(rows.reward_per_step, alone.curve[:, 0])
    np.testing.assert_array_equal(rows.entropy, alone.metrics["entropy"][:, -1])
    assert_same(pj.load(rows.run.iloc[0]), alone)


def test_a_rerun_trains_only_what_is_missing_in_bounded_groups(tmp_path, monkeypatch):
    trained, train_all = [], sweeping.train_all
    monkeypatch.setattr(
        sweeping, "train_all", lambda group, *a, **k: trained.append(len(group)) or train_all(group, *a, **k)
    )
    monkeypatch.setattr(sweeping, "LEARNERS_A_CORE", 4 / sweeping.devices.cores())
    first = pj.sweep(probe(), [{"gamma": 0.5}, {"steps": 3 * ROLLOUT}, {}], checkpoint=tmp_path, **OPTIONS)
    again = pj.sweep(
        probe(), [{"gamma": 0.5}, {"steps": 3 * ROLLOUT}, {}, {"gamma": 0.1}], checkpoint=tmp_path, **OPTIONS
    )
    assert trained == [2, 1, 1]
    assert again[:6].equals(first)
    assert first.steps.tolist() == [256, 256, 384, 384, 256, 256]
    assert not list(tmp_path.glob("training-*"))


@pytest.mark.parametrize(
    ("env", "over", "message"),
    [
        (probe(), {"learning_rat": [1]}, "Did you mean 'learning_rate'"),
        (probe, {"dwell": 5}, r"such as \[5\]"),
        (probe, {"dwell": [5, 0]}, "dwell.*at least 1"),
        (probe, {"dwell": range(1, 10**6)}, "at most 10,000"),
        (probe, [5], "over must be"),
    ],
)
def test_bad_points_are_refused_before_any_trains(env, over, message, monkeypatch):
    monkeypatch.setattr(sweeping, "train_all", lambda *_, **__: pytest.fail("trained"))
    with pytest.raises((ValueError, TypeError), match=message):
        pj.sweep(env, over, **OPTIONS)
