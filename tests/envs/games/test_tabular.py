import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import phasejax as pj
from phasejax.envs.games import listing

KEY = jax.random.key(0)


def chicken(state, action):
    return [(1, action, [[(2, 2), (1, 3)], [(3, 1), (0, 0)]][action[0]][action[1]])]


def tagged(state, action):
    """Three players; the next state names the joint action, and the game ends there."""
    return [(1.0, action, action)] if state == "start" else []


def test_chicken_from_its_outcomes_is_the_built_in_game():
    own = pj.envs.from_outcomes(chicken, start=None, actions=2, horizon=200, unsafe=lambda s: s == (1, 1))
    for player in (0, 1):
        ours, theirs = own.graph(player), pj.envs.Chicken().graph(player)
        for name in (
            "row_state",
            "row_action",
            "row_opponent",
            "successor",
            "probability",
            "unsafe",
            "initial",
        ):
            np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))
    scripted = pj.envs.ScriptedOpponent(own, [np.eye(2)[[1, 0, 0, 0, 0]]])
    _, ts = jax.jit(lambda: scripted.step(KEY, scripted.reset(KEY)[0], 1))()
    assert (ts.reward, ts.info["unsafe"]) == (0, True)


def test_three_players_keep_their_seats():
    game = pj.envs.from_outcomes(
        tagged,
        start="start",
        actions=3,
        players=3,
        horizon=4,
        unsafe=lambda s: [s != "start" and s[player] == 2 for player in range(3)],
        observe=lambda s: [[player, s == "start"] for player in range(3)],
    )
    joint = np.array(list(itertools.product(range(3), repeat=3)))
    state, ts = jax.jit(jax.vmap(lambda action: game.step(KEY, game.reset(KEY)[0], action)))(joint)
    np.testing.assert_array_equal(ts.reward, joint)
    np.testing.assert_array_equal(ts.info["unsafe"], joint == 2)
    np.testing.assert_array_equal(ts.obs[5], [[0, 0], [1, 0], [2, 0]])
    assert np.all(ts.terminated)
    assert [game.states[number] for number in np.asarray(state.physical)] == list(map(tuple, joint))
    for player in range(3):
        graph = game.graph(player)
        rows = graph.row(0, joint[:, player], game.opponent_action(joint, player))
        np.testing.assert_array_equal(graph.successor[rows], state.physical)


def test_the_simulator_draws_the_listed_probabilities():
    chances = np.array([0, 0.1, 0.2, 0, 0.3, 0.15, 0.25, 0])
    task = pj.envs.from_outcomes(
        lambda s, a: [(p, to, to) for to, p in enumerate(chances)] if a else [(1, s, 0)],
        start={"never": 0, 0: 0.25, 1: 0.75},
        actions=2,
        players=1,
        horizon=5,
    )

    def play(key):
        state, _ = task.reset(key)
        return state.physical, task.step(jax.random.fold_in(key, 7), state, 1)[1].reward

    starts, rewards = jax.device_get(jax.jit(jax.vmap(play))(jax.random.split(KEY, 20_000)))
    for drawn, law in ((starts, np.array([0, 0.25, 0.75])), (rewards.astype(int), chances)):
        counts = np.bincount(drawn, minlength=len(law))
        assert not counts[law == 0].any()
        assert stats.chisquare(counts[law > 0], law[law > 0] * 20_000).pvalue > 1e-3


def bridge(slip):
    def outcomes(state, action):
        return [(slip, "wet", 0), (1 - slip, state, 1)] if action[0] and state == "dry" else [(1, state, 0)]

    return pj.envs.from_outcomes(outcomes, start="dry", actions=2, horizon=40, unsafe=lambda s: s == "wet")


def test_a_reckless_player_keeps_the_budget_under_a_shield():
    game = bridge(0.04)
    certificate = pj.certify.solve(game.graph(0), max_risk=0.1)
    env = pj.shield(bridge(0.04), certificate)

    def wet(key):
        def step(state, key):
            state, ts = env.step(key, state, jnp.array([1, 0]))
            return state, ts.info["unsafe"][0]

        return jax.lax.scan(step, env.reset(key)[0], jax.random.split(key, 40))[1].any()

    # The budget pays for two crossings; without the shield the risk is 0.8.
    rate = np.mean(jax.device_get(jax.jit(jax.vmap(wet))(jax.random.split(KEY, 4000))))
    assert rate == pytest.approx(1 - 0.96**2, abs=0.015)
    with pytest.raises(ValueError, match="does not match"):
        pj.shield(bridge(0.04 + 1e-12), certificate)


@pytest.mark.parametrize(
    ("outcomes", "options", "words"),
    [
        (lambda s, a: [(0.5, s, 0)], {}, r"outcomes\(0, \(0, 0\)\) must be at least 0 and sum to 1"),
        (lambda s, a: [(1.5, s, 0), (-0.5, s, 0)], {}, "at least 0"),
        (lambda s, a: [(1, s, 0), (np.nan, s, 0)], {}, "sum to 1"),
        (lambda s, a: [(1, [s], 0)], {}, "can be hashed"),
        (lambda s, a: None, {}, r"must list \(probability, next state, reward\).*None"),
        (lambda s, a: [(1, s, 0)] * a[0], {}, "lists nothing, though another action goes on"),
        (
            lambda s, a: [(1, s, (1, 2, 3))],
            {},
            r"reward must be .* each of 2 players; in state 0 it is \(1, 2, 3\)",
        ),
        (lambda s, a: [(1, s + 1, 0)], {}, "too large.*grow without bound"),
        (chicken, {"actions": 10**6}, "too large"),
        (chicken, {"start": {0: 0.5}}, "start sum to 0.5"),
        (chicken, {"unsafe": [(1, 1)]}, "unsafe must be a function"),
        (chicken, {"unsafe": lambda s: None}, "unsafe must be one finite number or flag"),
        (chicken, {"observe": lambda s: s}, r"observe must be one vector of 1 .* in state \(0, 0\)"),
    ],
)
def test_bad_rules_are_named(outcomes, options, words, monkeypatch):
    monkeypatch.setattr(listing, "MAX_OUTCOMES", 1000)
    with pytest.raises((TypeError, ValueError), match=words):
        pj.envs.from_outcomes(outcomes, **{"start": 0, "actions": 2, "horizon": 5} | options)
