import jax
import jax.numpy as jnp
import numpy as np
import pytest

from phasejax.envs.games import GAMES, Bertrand, Chicken, Congestion, Gathering, MatrixGame, Pursuit, StagHunt

KEY = jax.random.key(0)
LEFT, RIGHT, UP, DOWN, STAY, ZAP = range(6)


def play(game, actions):
    def step(state, inputs):
        state, ts = game.step(inputs[0], state, inputs[1])
        return state, ts

    return jax.lax.scan(step, game.reset(KEY)[0], (jax.random.split(KEY, len(actions)), jnp.array(actions)))


def test_names_are_lower_case():
    assert list(GAMES) == ["bertrand", "chicken", "congestion", "gathering", "staghunt", "pursuit"]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", GAMES)
def test_reset_and_step_agree_in_structure_and_have_a_player_axis(name, x64):
    with jax.enable_x64(x64):
        game = GAMES[name]()
        first = jax.eval_shape(game.reset, KEY)
        second = jax.eval_shape(game.step, KEY, first[0], jnp.zeros(game.players, int))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert jax.tree.leaves(first) == jax.tree.leaves(second)
    ts = second[1]
    assert ts.obs.shape[0] == game.players
    assert ts.reward.shape == ts.info["unsafe"].shape == (game.players,)
    assert ts.action_mask.shape == (game.players, game.action_space.n)


@pytest.mark.parametrize(
    ("name", "idle", "horizon"),
    [
        ("bertrand", 0, 200),
        ("chicken", 0, 200),
        ("congestion", 1, 200),
        ("gathering", STAY, 200),
        ("staghunt", STAY, 500),
        ("pursuit", STAY, 100),
    ],
)
def test_the_horizon_truncates_and_does_not_terminate(name, idle, horizon):
    game = GAMES[name]()
    _, ts = play(game, [[idle] * game.players] * horizon)
    assert (game.phases, game.horizon) == (1, horizon)
    assert np.flatnonzero(ts.truncated).tolist() == [horizon - 1]
    assert not ts.terminated.any()
    assert not ts.info["unsafe"].any()


def test_play_goes_on_after_a_crash():
    _, ts = play(Chicken(), [[1, 1], [0, 1]])
    assert ts.info["unsafe"].tolist() == [[True, True], [False, False]]
    assert not ts.terminated.any()
    assert ts.obs[1].tolist() == [[1, 0, 0, 1], [0, 1, 1, 0]]


def test_a_zap_comes_before_the_apple():
    state, ts = play(Gathering(), [[RIGHT, LEFT], [UP, LEFT], [RIGHT, ZAP]])
    assert state.physical.players.tolist() == [[1, 0], [1, 2]]
    assert ts.info["unsafe"][-1].tolist() == [True, False]
    assert not ts.reward.any()


def test_swapping_cells_is_a_capture_and_the_ending_lasts():
    game = Pursuit(slip=(0, 0))
    state, ts = play(game, [[RIGHT, STAY], [RIGHT, LEFT], [UP, DOWN]])
    assert ts.terminated.tolist() == [False, True, True]
    np.testing.assert_allclose(ts.reward, [[-0.01, 0.01], [-1, 1], [0, 0]])
    assert game.graph_state(state) == 506


def test_a_matrix_game_can_be_asymmetric():
    pennies = MatrixGame([[(1, -1), (-1, 1)], [(-1, 1), (2, -3)]], unsafe=[(0, 1)], horizon=3)
    _, ts = play(pennies, [[1, 1], [0, 1], [1, 0]])
    assert ts.reward.tolist() == [[2, -3], [-1, 1], [-1, 1]]
    assert ts.info["unsafe"][:, 0].tolist() == [False, True, False]
    assert pennies.graph().unsafe.tolist() == [2]


def test_a_sweep_over_rates_and_payoffs_compiles_once():
    traces = []

    @jax.jit
    def first_step(game):
        traces.append(None)
        state, ts = game.step(KEY, game.reset(KEY)[0], jnp.array([RIGHT, LEFT]))
        return game.graph_state(state), ts.reward[0]

    assert first_step(Pursuit(size=(4, 5), slip=(0, 0), capture_reward=-3))[1] == -3
    assert first_step(Pursuit(size=(4, 5), slip=(1, 1), step_reward=2, horizon=7))[1] == 2
    assert len(traces) == 1


def test_a_traced_action_out_of_range_is_clipped_for_the_game_and_the_graph_alike():
    game, action = Chicken(), jnp.array([-4, 9])
    state, ts = jax.jit(game.step)(KEY, game.reset(KEY)[0], action)
    assert ts.reward.tolist() == [1, 3]
    assert (game.graph_state(state), jax.jit(game.opponent_action)(action)) == (2, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Pursuit(slip=0.1), "slip.*must be 2 numbers"),
        (lambda: Pursuit(slip=(0.1, 1.5)), "slip.*at most 1"),
        (lambda: Pursuit(size=(5, 2)), r"size \(columns\) must be at least 3"),
        (lambda: Pursuit().chaser_levels([0.5, -0.1]), "shares must be at least 0"),
        (lambda: Pursuit().chaser_levels([]), "number of shares must be at least 1"),
        (lambda: Pursuit().slip_radii((0.1, np.nan)), "errors.*finite"),
        (lambda: StagHunt(size=1), r"size \(rows\) must be at least 2"),
        (lambda: StagHunt(size=3.5), "size.*whole number"),
        (lambda: StagHunt(size="5x5"), "size.*whole number"),
        (lambda: StagHunt(size=(3, 3, 3)), "size must be 2 numbers"),
        (lambda: StagHunt(stag_moves=np.nan), "stag_moves must be a finite"),
        (lambda: Gathering(regrow=-1), "regrow must be at least 0"),
        (lambda: Gathering(horizon=0), "horizon must be at least 1"),
        (lambda: Congestion(players=4), "jam_load, with 4 players, must be at most 4"),
        (lambda: Bertrand(payoffs=[[1, 2], [3]]), "payoffs must be 2 by 2 numbers"),
        (lambda: Bertrand(payoffs=[[1, 2], [3, np.inf]]), "payoffs must be a finite"),
        (lambda: MatrixGame([[1, 2], [3, 4]]), "payoffs must be 2 by 2 by 2 numbers"),
        (lambda: MatrixGame(np.zeros((2, 2, 2)), unsafe=[(0, 2)]), "action in unsafe must be at most 1"),
        (lambda: Chicken().graph(player=2), "player must be at most 1"),
        (lambda: Chicken().step(KEY, Chicken().reset(KEY)[0], 1), "one entry for each of 2 players"),
        (lambda: Chicken().step(KEY, Chicken().reset(KEY)[0], [0, 2]), "are 0 to 1, not 2"),
        (lambda: Chicken().step(KEY, Chicken().reset(KEY)[0], [0.0, 0.5]), "whole numbers"),
        (lambda: Chicken().graph_state(jax.vmap(Chicken().reset)(jax.random.split(KEY))[0]), "jax.vmap"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
