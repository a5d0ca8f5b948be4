"""The graphs of the phase environments, against their own steps."""

import jax
import numpy as np
import pytest
from scipy import stats

import phasejax as pj
from phasejax.envs import HAPS, Chicken, PhaseGridWorld, PhasePendulum, Pursuit, ScriptedOpponent, StagHunt

MAPS = ["G..X\n.#..\n....", "..X.\n..#.\nX..G", "G.#.\n..#.\n.X#."]
EPISODES, STEPS = 2000, 20
A, B = (0.9, 0.1), (0.3, 0.7)


@jax.jit
def wander(env):
    def step(state, keys):
        action = env.action_space.sample(keys[0])
        after, seen = env.step(keys[1], state, action)
        return after, (env.graph_state(state), action, env.graph_state(after), seen.info)

    def episode(keys):
        return jax.lax.scan(step, env.reset(keys[0, 0])[0], keys[1:])[1]

    return jax.vmap(episode)(jax.random.split(jax.random.key(0), (EPISODES, STEPS + 1, 2)))


def audit(env, graph):
    """Checks the starts and the law of every step. Gives the states before and after, and `info`."""
    graph = graph.expanded()
    state, action, successor, info = jax.tree.map(np.asarray, wander(env))
    assert np.isin(state[:, 0], graph.initial).all()
    row = graph.row(state, action, 0).ravel()
    listed = graph.edge_row.astype(np.int64) * graph.num_states + graph.successor
    taken = row * graph.num_states + successor.ravel()
    edge = np.searchsorted(listed, taken)
    assert np.all((listed[edge] == taken) & (graph.probability[edge] > 0))
    counts, visits = np.bincount(edge, minlength=len(listed)), np.bincount(row, minlength=graph.num_rows)
    law = stats.binom(visits[graph.edge_row], graph.probability.clip(max=1))
    assert np.minimum(law.cdf(counts), law.sf(counts - 1)).min() > 1e-3 / len(listed)
    return graph.is_unsafe[state], graph.is_unsafe[successor], info


@pytest.mark.parametrize("boundary", ["carried", "reset"])
def test_a_grid_with_slips_and_moving_hazards(boundary):
    schedule = pj.Schedule([0, 1, 0, 2], [2, 3, 1, 2])
    env = PhaseGridWorld(maps=MAPS, schedule=schedule, slip=0.3, boundary=boundary)
    _, unsafe, info = audit(env, env.graph())
    assert unsafe.any()
    assert np.array_equal(unsafe, info["unsafe"])
    cut_off, _, info = audit(env, env.graph(unsafe="cut_off"))
    assert cut_off.any() == (boundary == "carried")
    assert np.array_equal(cut_off, info["cut_off"])
    both = env.graph(unsafe=["hazard", "cut_off"]).is_unsafe
    assert np.array_equal(both, env.graph().is_unsafe | env.graph(unsafe="cut_off").is_unsafe)


def test_the_two_goal_task():
    env = PhaseGridWorld.two_goal(dwell=6)
    cut_off, _, info = audit(env, env.graph())
    assert cut_off.any()
    assert np.array_equal(cut_off, info["cut_off"])


SCRIPTED = {
    "games in step with blocks": lambda: ScriptedOpponent(Chicken(horizon=3), [A, B], dwell=6, drift=True),
    "games across blocks": lambda: ScriptedOpponent(Chicken(horizon=3), [A, B], dwell=[4, 3], drift=True),
    "games that end": lambda: ScriptedOpponent(
        game := Pursuit(size=3, horizon=4), game.chaser_levels((0.9, 0.1)), dwell=3
    ),
}


@pytest.mark.parametrize("name", SCRIPTED)
def test_a_scripted_opponent(name):
    env = SCRIPTED[name]()
    _, unsafe, info = audit(env, env.graph())
    assert (unsafe & info["game_over"]).any()
    assert np.array_equal(unsafe, info["unsafe"])


def test_a_shield_lets_a_driver_go_straight_only_in_the_phase_that_swerves():
    env = ScriptedOpponent(Chicken(horizon=3), [(1, 0), B], cycles=2)
    shielded = pj.shield(env, pj.certify.solve(env.graph(), max_risk=0))
    keys = jax.random.split(jax.random.key(0), env.episode_steps)
    first = jax.jit(shielded.reset)(keys[0])[0]
    seen = jax.lax.scan(lambda state, key: shielded.step(key, state, 1), first, keys)[1]
    assert seen.info["shield_action"].tolist() == [1, 1, 1, 0, 0, 0] * 2
    assert seen.info["shield_certified"].all()


def test_drawn_hazards_move_and_nobody_starts_on_one():
    env, plain = PhaseGridWorld(phases=3, hazards=5), PhaseGridWorld(phases=3)
    hazards = np.asarray(env.hazards).reshape(3, -1)
    assert hazards.sum(axis=1).tolist() == [5] * 3
    assert len(np.unique(hazards, axis=0)) == 3
    assert np.array_equal(env.walls, plain.walls)
    assert not hazards[0, env.graph().initial].any()


class Teleporting(PhaseGridWorld):
    def boundary(self, key, physical, phase):
        return self.initial(key, phase)


class OneWay(PhaseGridWorld):
    def legal_actions(self, physical, phase):
        return np.arange(4) == 2


class FixedStart(StagHunt):
    def initial(self, key, phase):
        return super().initial(jax.random.key(0), phase)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: PhasePendulum().graph(), TypeError, "its states and actions are continuous"),
        (lambda: HAPS(phases=2).graph(), TypeError, "HAPS has no graph, because its states are continuous"),
        (lambda: Teleporting.aligned().graph(), TypeError, "overrides boundary"),
        (lambda: OneWay.aligned().graph(), TypeError, "overrides legal_actions"),
        (lambda: ScriptedOpponent(FixedStart(), [np.ones(5) / 5]).graph(), TypeError, "overrides initial"),
        (lambda: PhaseGridWorld.aligned().graph(unsafe="hazard"), ValueError, "has no hazards"),
        (lambda: PhaseGridWorld.aligned().graph(unsafe="cutoff"), ValueError, "Did you mean 'cut_off'"),
        (lambda: PhaseGridWorld.aligned().fix_phase(0).graph(), ValueError, "whole schedule"),
        (lambda: PhaseGridWorld.aligned(dwell=10**6).graph(), ValueError, "too large"),
        (lambda: PhaseGridWorld.aligned(hazards=[[(7, 4)], []]), ValueError, "which is a goal"),
        (lambda: PhaseGridWorld.aligned(hazards=80), ValueError, "room for 79"),
        (lambda: PhaseGridWorld.aligned(slip=1.5), ValueError, "slip must be at most 1"),
        (lambda: ScriptedOpponent(Pursuit(), [np.ones(5) / 5], dwell=999).graph(), ValueError, "shorten"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()
