import pytest

import phasejax as pj


@pytest.mark.parametrize(
    ("asker", "call"),
    [
        ("compare", lambda game: pj.compare(game, steps=100_000)),
        ("sweep", lambda game: pj.sweep(game, [{}], steps=100_000)),
        ("a diagnostic", lambda game: pj.analysis.reward_by_age(game, None)),
    ],
)
def test_a_game_is_refused_with_the_way_round(asker, call):
    with pytest.raises(ValueError, match=f"{asker} needs a single agent.*Chicken.*ScriptedOpponent"):
        call(pj.envs.Chicken())
