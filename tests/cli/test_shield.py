import json

import pytest

from phasejax.cli import main


def test_the_exact_shield_passes_the_gate_and_json_has_the_campaigns_fields(capsys, tmp_path):
    options = "--conditions exact --players 0 --steps 2048 --seeds 1 --episodes 50 --json --quiet --plot"
    assert main(["shield", "chicken", *options.split(), str(tmp_path / "plot.png")]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["game"], result["max_risk"], result["players"]) == ("Chicken", 0.1, [0])
    exact = result["conditions"]["exact"]
    assert exact["safety"]["violation_rate"] == exact["training_violation_rate"] == [[0, 0]]
    assert exact["safety"]["passed"] == [[True, True]]
    assert "whatever the other players do" in exact["claim"]
    assert (tmp_path / "plot.png").stat().st_size > 10_000


def test_an_infeasible_exact_shield_is_reported_with_the_smallest_budget(capsys):
    assert main(["shield", "pursuit", "--conditions", "exact"]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "the smallest risk limit that a shield can meet is 0.2897" in out


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("chiken", "Did you mean 'chicken'"),
        ("chicken --mode bayesian_mixture", "bayesian_mixture retains none"),
        ("chicken --max-risk 2", "max_risk must be at most 1"),
        ("chicken --plot plot.txt", "must end in"),
    ],
)
def test_bad_input_gives_the_reason_and_status_2(capsys, arguments, reason):
    assert main(["shield", *arguments.split()]) == 2
    assert reason in capsys.readouterr().err
