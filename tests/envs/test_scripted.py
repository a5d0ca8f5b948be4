import jax
import jax.numpy as jnp
import numpy as np
import pytest

import phasejax as pj
from phasejax.envs import Chicken, Congestion, Matching, Pursuit, ScriptedOpponent
from phasejax.envs.games import GAMES

A, B = (0.9, 0.1), (0.1, 0.9)


def episodes(env, actions, count=2000):
    def episode(key):
        def step(state, inputs):
            return env.step(inputs[0], state, inputs[1])

        keys = jax.random.split(key, len(actions) + 1)
        return jax.lax.scan(step, env.reset(keys[0])[0], (keys[1:], jnp.array(actions)))[1]

    return jax.tree.map(np.asarray, jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(0), count)))


def test_the_script_switches_on_the_schedule():
    env = ScriptedOpponent(Matching(), [A, B], schedule=pj.Schedule([0, 1, 0], [2, 3, 1]))
    steps = episodes(env, [0] * 6)
    assert steps.reward.mean(axis=0) == pytest.approx([0.8, 0.8, -0.8, -0.8, -0.8, 0.8], abs=0.05)
    assert steps.truncated[0].tolist() == [False] * 5 + [True]


@pytest.mark.parametrize(("periodic", "later"), [(True, [0, 0.25, 0.5, 0.75]), (False, [0] * 4)])
def test_drift_is_linear_in_time(periodic, later):
    schedule = pj.Schedule([0, 1], 4, periodic=periodic)
    steps = episodes(ScriptedOpponent(Matching(), [(1, 0), (0, 1)], schedule=schedule, drift=True), [0] * 8)
    assert (steps.reward > 0).mean(axis=0) == pytest.approx([1, 0.75, 0.5, 0.25, *later], abs=0.04)


def test_a_script_by_state_from_the_other_seat_and_a_restart_at_the_horizon():
    # States: the start, then (0, 0), (0, 1), (1, 0), (1, 1). Player 0 copies player 1's last move.
    tit_for_tat = np.eye(2)[[0, 0, 1, 0, 1]]
    env = ScriptedOpponent(Chicken(horizon=4), [tit_for_tat], player=1, dwell=5)
    steps = episodes(env, [1, 1, 0, 1, 0], count=1)
    assert steps.info["joint_action"][0, :, 0].tolist() == [0, 1, 1, 0, 0]
    assert steps.reward[0].tolist() == [3, 0, 1, 3, 2]
    assert steps.info["unsafe"][0].tolist() == [False, True, False, False, False]
    assert steps.info["game_over"][0].tolist() == [False, False, False, True, False]
    assert steps.obs[0, 0].tolist() == [0, 1, 1, 0]


def test_several_opponents_draw_independently():
    joint = episodes(ScriptedOpponent(Congestion(), [(0.7, 0.3)]), [0] * 5).info["joint_action"]
    assert (joint.sum(axis=-1).mean(), joint.sum(axis=-1).var()) == pytest.approx((1.5, 1.05), abs=0.05)


def test_a_game_that_ends_still_reaches_every_phase():
    game = Pursuit()
    steps = episodes(ScriptedOpponent(game, game.chaser_levels((1, 0)), dwell=60), [4] * 120, count=50)
    assert not steps.terminated.any()
    chased, left_alone = steps.info["unsafe"].reshape(50, 2, 60).sum(axis=2).mean(axis=0)
    assert chased > 5 * left_alone > 0


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", GAMES)
def test_every_game_keeps_the_contract_when_traced(name, x64):
    with jax.enable_x64(x64):
        game, key = GAMES[name](), jax.random.key(0)
        env = ScriptedOpponent(game, np.eye(game.action_space.n)[:2], drift=True)
        first = jax.eval_shape(lambda env: env.reset(key), env)
        second = jax.eval_shape(lambda env, state: env.step(key, state, 0), env, first[0])
    assert jax.tree.flatten(first) == jax.tree.flatten(second)
    assert (first[1].reward.shape, first[1].obs.ndim, first[1].action_mask.ndim) == ((), 1, 1)


@pytest.mark.parametrize(
    ("opponents", "options", "words"),
    [
        ([A, (0.5, 0.6)], {}, r"opponents\[1\].*sum to 1"),
        ([(1.5, -0.5)], {}, "at least 0"),
        ([(np.nan, 1)], {}, "sum to 1"),
        (A, {}, "each of Matching's 2 actions"),
        ([[A, B]], {}, "2 rows for the 5 states"),
        ([], {}, "number of opponents"),
        ([A], {"player": 2}, "player"),
        ([A], {"schedule": pj.Schedule([0, 1], 5)}, "1 entries for 2 phases"),
    ],
)
def test_bad_scripts(opponents, options, words):
    with pytest.raises(ValueError, match=words):
        ScriptedOpponent(Matching(), opponents, **options)
