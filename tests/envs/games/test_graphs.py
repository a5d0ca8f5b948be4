"""Each graph against independent rules, and against its simulator."""

import collections
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from phasejax.certify.ambiguity import count_transitions
from phasejax.core.binding import Binding
from phasejax.core.pytree import select, take
from phasejax.envs.games import GAMES, Bertrand, Chicken, Congestion, Gathering, Pursuit, StagHunt, numbering
from tests.envs.games import rules

KEY = jax.random.key(0)


def both_second(position, player):
    return position == (1, (1, 1))


def jammed(position, player, load=5):
    return position[0] == 1 and position[1][player] == 0 and position[1].count(0) >= load


def was_hit(position, player):
    return position[2][player] == 1


def alone(position, player):
    return position[0][player] == position[2] != position[0][1 - player]


def caught(position, player):
    return player == 0 and position[1] == 1


CASES = {
    "bertrand": (Bertrand(), rules.bertrand, both_second),
    "chicken": (Chicken(), rules.chicken, both_second),
    "congestion": (Congestion(), rules.congestion, jammed),
    "gathering": (Gathering(), rules.gathering, was_hit),
    "staghunt": (StagHunt(), rules.stag_hunt, alone),
    "pursuit": (Pursuit(), rules.pursuit, caught),
    "other congestion": (
        Congestion(players=3, base_costs=(0.5, 2), jam_load=2, jam_cost=7),
        functools.partial(rules.congestion, base=(0.5, 2), jam_load=2, jam_cost=7),
        functools.partial(jammed, load=2),
    ),
    "other gathering": (
        Gathering(size=(2, 4), regrow=0.35, apple_reward=3, zap_range=2),
        functools.partial(
            rules.gathering,
            size=(2, 4),
            homes=((1, 0), (1, 3)),
            trees=((0, 2), (1, 2)),
            regrow=0.35,
            pay=3,
            reach=2,
        ),
        was_hit,
    ),
    "other staghunt": (
        StagHunt(size=(2, 3), stag_moves=0.7, plant_reward=1, stag_reward=4, alone_reward=-9),
        functools.partial(rules.stag_hunt, size=(2, 3), moves=0.7, pay=(1, 4, -9)),
        alone,
    ),
    "other pursuit": (
        Pursuit(size=(3, 4), slip=(0.3, 0), exit_reward=2, capture_reward=-5, step_reward=0.5),
        functools.partial(
            rules.pursuit, size=(3, 4), exits=((0, 3), (2, 3)), slip=(0.3, 0), pay=(2, -5, 0.5)
        ),
        caught,
    ),
}


@functools.cache
def graph_of(name, player):
    return CASES[name][0].graph(player=player)


def nested(value):
    return tuple(map(nested, value)) if isinstance(value, list) else value


def plain(positions):
    return list(zip(*(nested(np.asarray(leaf).tolist()) for leaf in positions), strict=True))


def states_at(game, positions):
    state, _ = game.reset(KEY)
    return jax.vmap(lambda position: state.replace(physical=position))(positions)


def last_player(name):
    return CASES[name][0].players - 1


@pytest.mark.parametrize("name", CASES)
def test_graph_and_rewards_follow_independent_rules(name):
    game, outcomes, unsafe = CASES[name]
    states = numbering.of(game)
    positions = plain(states.positions)
    number = {position: state for state, position in enumerate(positions[: states.live])}

    def state_of(position):
        # The endings are: unsafe for player 0, then the other one.
        return number.get(position, states.live + (not unsafe(position, 0)))

    joint = list(itertools.product(range(game.action_space.n), repeat=game.players))
    chosen = np.random.default_rng(0).permutation(states.live)[:400]
    steps = list(itertools.product(chosen, joint))
    expected = [list(outcomes(positions[state], action)) for state, action in steps]
    state, action = (np.array(column, np.int32) for column in zip(*steps, strict=True))

    for player in (0, last_player(name)):
        graph = graph_of(name, player)
        assert graph.unsafe.tolist() == [
            s for s, position in enumerate(positions) if unsafe(position, player)
        ]
        rows = graph.row(state, action[:, player], game.opponent_action(action, player))
        for row, listed in zip(rows, expected, strict=True):
            law = collections.Counter()
            for probability, position, _ in listed:
                law[state_of(position)] += probability
            edges = slice(*graph.row_start[row : row + 2])
            assert graph.successor[edges].tolist() == sorted(law)
            assert (
                max(abs(p - law[s]) for s, p in zip(sorted(law), graph.probability[edges], strict=True))
                < 1e-15
            )

    keys = jax.random.split(KEY, len(steps))
    after, ts = jax.jit(jax.vmap(game.step))(keys, states_at(game, take(states.positions, state)), action)
    seen = zip(
        plain(after.physical), *map(np.asarray, (ts.reward, ts.terminated, ts.info["unsafe"])), strict=True
    )
    for (position, reward, terminated, flags), listed in zip(seen, expected, strict=True):
        paid = next(
            rewards for probability, reached, rewards in listed if reached == position and probability
        )
        assert np.abs(reward - paid).max() < 1e-6
        assert terminated == (position not in number)
        assert flags.tolist() == [unsafe(position, player) for player in range(game.players)]


def audit(graph, counts):
    """The p-value of Pearson's statistic, summed over the rows with enough visits, and how many those are."""
    starts, widths = graph.row_start[:-1], np.diff(graph.row_start)
    expected = np.repeat(np.add.reduceat(counts, starts), widths) * graph.probability
    assert not counts[graph.probability == 0].any()
    possible = graph.probability > 0
    usable = np.minimum.reduceat(np.where(possible, expected, np.inf), starts) >= 5
    cells = np.repeat(usable, widths) & possible
    freedom = cells.sum() - usable.sum()
    statistic = np.sum((counts[cells] - expected[cells]) ** 2 / expected[cells])
    return (stats.chi2.sf(statistic, freedom) if freedom else 1.0), usable.sum()


def sampled_counts(game, graph, player, rows, repeats):
    """Edge counts from stepping the simulator `repeats` times in each of these rows."""
    joint = np.array(list(itertools.product(range(game.action_space.n), repeat=game.players)), np.int32)
    action_of = np.zeros((graph.num_actions, graph.num_opponent_actions, game.players), np.int32)
    action_of[joint[:, player], game.opponent_action(joint, player)] = joint
    state, action, opponent = graph.row_state[rows], graph.row_action[rows], graph.row_opponent[rows]
    states = states_at(game, take(numbering.of(game).positions, state))

    def successors(key):
        after, _ = jax.vmap(game.step)(jax.random.split(key, len(rows)), states, action_of[action, opponent])
        return jax.vmap(game.graph_state)(after)

    reached = np.asarray(jax.lax.map(successors, jax.random.split(KEY, repeats)))
    return count_transitions(graph, *np.broadcast_arrays(state, action, opponent, reached))


@pytest.mark.parametrize("name", CASES)
def test_simulator_draws_from_the_graphs_rows(name):
    game, player = CASES[name][0], last_player(name)
    graph = graph_of(name, player)
    # Half of the sample is the widest rows, where most can go wrong.
    shuffled = np.random.default_rng(1).permutation(graph.num_rows)
    rows = np.union1d(
        shuffled[:200], shuffled[np.argsort(-np.diff(graph.row_start)[shuffled], stable=True)[:200]]
    )
    p_value, tested = audit(graph, sampled_counts(game, graph, player, rows, 1500))
    assert tested == len(rows)
    assert p_value > 1e-3


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("pursuit", Pursuit(slip=(0.11, 0.2))),
        ("gathering", Gathering(regrow=0.11)),
        ("staghunt", StagHunt(stag_moves=0.22)),
    ],
)
def test_audit_notices_a_rate_that_is_off_by_a_tenth(name, wrong):
    graph = graph_of(name, 0)
    rows = np.random.default_rng(1).permutation(np.flatnonzero(np.diff(graph.row_start) > 1))[:400]
    assert audit(graph, sampled_counts(wrong, graph, 0, rows, 1500))[0] < 1e-6


@pytest.mark.parametrize("name", GAMES)
def test_random_play_stays_on_the_graph(name):
    game, graph, copies = CASES[name][0], graph_of(name, 0), 512

    def step(state, key):
        action_key, step_key, reset_key = jax.random.split(key, 3)
        action = jax.random.randint(action_key, (game.players,), 0, game.action_space.n)
        after, ts = game.step(step_key, state, action)
        edge = game.graph_state(state), action[0], game.opponent_action(action), game.graph_state(after)
        return select(ts.terminated | ts.truncated, game.reset(reset_key)[0], after), (edge, ts)

    def play(key):
        return jax.lax.scan(step, game.reset(key)[0], jax.random.split(key, 200))[1]

    edge, ts = jax.tree.map(np.asarray, jax.jit(jax.vmap(play))(jax.random.split(KEY, copies)))
    counts = count_transitions(graph, *edge)
    assert counts.sum() == copies * 200
    assert not counts[graph.probability == 0].any()
    assert np.isin(edge[0][:, 0], graph.initial).all()
    assert ts.info["unsafe"][..., 0].any()
    np.testing.assert_array_equal(ts.info["unsafe"][..., 0], graph.is_unsafe[edge[3]])
    np.testing.assert_array_equal(ts.terminated, ~np.isin(edge[3], graph.row_state))
    going_on = ~ts.terminated
    np.testing.assert_array_equal(ts.obs[going_on], np.asarray(game.graph_observations())[edge[3][going_on]])


@pytest.mark.parametrize("name", GAMES)
def test_resets_are_uniform_on_exactly_the_listed_states(name):
    game, graph = CASES[name][0], graph_of(name, 0)
    keys = jax.random.split(KEY, 60_000)
    starts, counts = np.unique(
        jax.jit(jax.vmap(lambda key: game.graph_state(game.reset(key)[0])))(keys), return_counts=True
    )
    assert graph.exhaustive
    assert starts.tolist() == graph.initial.tolist()
    assert len(starts) == (9 * 8 * 7 * 6 if name == "staghunt" else 1)
    assert len(starts) == 1 or stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("name", GAMES)
def test_each_player_can_tell_the_live_states_apart(name):
    game = CASES[name][0]
    observations = np.asarray(game.graph_observations())
    assert observations.shape[:2] == (graph_of(name, 0).num_states, game.players)
    assert set(np.unique(observations)) == {0, 1}
    live = observations[: numbering.of(game).live]
    assert all(len(np.unique(live[:, player], axis=0)) == len(live) for player in range(game.players))


def test_pursuit_has_506_live_states_and_33730_edges():
    graph = graph_of("pursuit", 0)
    assert (len(np.unique(graph.row_state)), graph.num_states, graph.num_edges) == (506, 508, 33_730)


def test_congestion_has_32_opponent_actions_in_the_order_of_the_players():
    assert graph_of("congestion", 0).num_opponent_actions == 32
    assert Congestion().opponent_action(jnp.array([1, 0, 1, 0, 0, 1]), player=2) == 0b10001


def test_a_rate_of_zero_keeps_the_successors_listed():
    usual, sure = graph_of("pursuit", 0), Pursuit(slip=(0, 1)).graph()
    np.testing.assert_array_equal(sure.successor, usual.successor)
    assert set(sure.probability) == {0, 1}


def test_graph_is_bound_to_the_game_its_parameters_and_the_player():
    binding = graph_of("pursuit", 0).binding
    assert binding == Binding.of(jax.jit(lambda game: game)(Pursuit()), 0)
    assert "player" in binding.difference(graph_of("pursuit", 1).binding)
    assert "slip" in binding.difference(Binding.of(Pursuit(slip=(0.1, 0.25))))
    assert "Bertrand" in graph_of("chicken", 0).binding.difference(graph_of("bertrand", 0).binding)


def test_graph_is_the_same_with_float64_on():
    game = StagHunt(size=2)
    with jax.enable_x64():
        wide = game.graph()
    assert wide.hash == game.graph().hash


@pytest.mark.parametrize(
    "game",
    [
        StagHunt(size=6),
        StagHunt(size=200),
        Pursuit(size=50),
        Gathering(size=30),
        Congestion(players=14),
        Congestion(players=30),
    ],
)
def test_a_graph_past_the_limit_is_refused_before_any_step_is_played(game, monkeypatch):
    monkeypatch.setattr(type(game), "_play", None)
    with pytest.raises(ValueError, match=r"too large.*limit is"):
        game.graph()
