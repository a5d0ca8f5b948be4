"""`shield` from a certificate to played episodes: sound, tight, and refusing what does not hold."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import phasejax as pj
from phasejax.certify import Graph, solve
from phasejax.core.wrapper import Wrapper
from phasejax.envs import Bertrand, Chicken, Pursuit
from tests.shields.runtime.exact import exact, laws, padded
from tests.shields.runtime.play import violations

KEY = jax.random.key(0)
CHICKEN, PURSUIT = Chicken(), Pursuit(horizon=30)
EPISODES = 100_000
graph_of = functools.cache(lambda game, player=0: game.graph(player))


def straight(probability):
    return np.tile([1 - probability, probability], (5, 1))


def chicken(probability=0.003, player=0, **options):
    return solve(graph_of(CHICKEN, player), levels=straight(probability)[None], **options)


@functools.cache
def pursuit(max_risk=0.1, radius=0.0):
    return solve(graph_of(PURSUIT), max_risk, levels=PURSUIT.chaser_levels(), radius=radius)


def rate(env, opponent, budget=0.1):
    """The share of episodes with a violation, which must not exceed the budget beyond sampling error."""
    count = int(violations(env, opponent, episodes=EPISODES, steps=env.episode_steps))
    assert count >= 0, "an episode was uncertified, or an admissible action was replaced"
    assert stats.binomtest(count, EPISODES, budget, alternative="greater").pvalue > 1e-3
    return count / EPISODES


@pytest.mark.parametrize(
    ("radius", "mode", "modelled", "true"),
    [
        (0.0, "egalitarian", 0.003, 0.003),
        (0.002, "egalitarian", 0.003, 0.005),
        (0.0, "egalitarian_mixed", 0.06, 0.06),
    ],
)
def test_a_reckless_driver_crashes_in_nearly_the_budget_and_no_more(radius, mode, modelled, true):
    assert rate(pj.shield(CHICKEN, chicken(modelled, radius=radius), mode=mode), straight(true)) > 0.09


def test_without_padding_an_opponent_outside_the_levels_breaks_the_bound():
    env = pj.shield(CHICKEN, chicken())
    assert violations(env, straight(0.005), episodes=EPISODES, steps=200) > 0.15 * EPISODES


def test_a_reckless_evader_keeps_the_bound_at_a_level_and_at_the_edge_of_the_ball():
    levels = PURSUIT.chaser_levels()
    assert rate(pj.shield(PURSUIT, pursuit()), levels[0]) > 0.05
    # A slip rate that is off by r moves no row by more than r.
    moved = pj.shield(PURSUIT, pursuit(radius=0.01)).replace(env=PURSUIT.replace(slip=(0.11, 0.2)))
    assert rate(moved, levels[0]) > 0.04


def test_a_reckless_driver_at_budget_zero_never_crashes_in_1e8_steps():
    # A tolerance of one float32 rounding would admit this cost, and then every step would be a crash.
    env = pj.shield(CHICKEN, chicken(1e-9, max_risk=0))
    assert violations(env, straight(1.0), episodes=500_000, steps=200) == 0


def test_the_runtime_repairs_a_certificate_that_rounding_broke():
    certificate, levels = pursuit(), PURSUIT.chaser_levels()
    repaired = np.asarray(pj.shield(PURSUIT, certificate).bundles[0].bound[0, 0, 0])
    naive = np.nextafter(np.float32(certificate.upper), np.float32(1)) * (certificate.upper > 0)
    assert (certificate.upper <= repaired).all()
    assert (repaired <= certificate.upper * 1.0002).all()
    rows = {s: [laws(graph_of(PURSUIT), s, a, levels) for a in range(5)] for s in range(0, 506, 17)}

    def broken(bound):
        needed = {s: min(max(padded(*law, bound) for law in each) for each in rows[s]) for s in rows}
        return sum(needed[s] > exact(bound[s]) for s in rows)

    assert broken(naive) > 0
    assert broken(repaired) == 0


def test_a_shield_that_masks_nothing_gives_the_same_trajectory():
    def play(env, key):
        actions = jax.random.randint(key, (30, 2), 0, 5)
        inputs = jax.random.split(key, 30), actions
        ts = jax.lax.scan(lambda state, each: env.step(each[0], state, each[1]), env.reset(key)[0], inputs)[1]
        return ts.obs, ts.reward, ts.terminated, ts.truncated, ts.action_mask, ts.info["unsafe"]

    keys = jax.random.split(KEY, 200)
    plain, safe = (
        jax.jit(jax.vmap(play, (None, 0)))(e, keys) for e in (PURSUIT, pj.shield(PURSUIT, pursuit(1)))
    )
    jax.tree.map(np.testing.assert_array_equal, plain, safe)


class Ledge(pj.Environment):
    """One agent on cell 0 or 1. Action 0 falls with probability 0.01, and action 1 with 0.05; 2 is a fall."""

    resets: tuple = pj.static(default=(0,))
    action_space = pj.Discrete(2)

    def initial(self, key, phase):
        return jnp.array(self.resets, jnp.int32)[jax.random.randint(key, (), 0, len(self.resets))]

    def transition(self, key, physical, action, phase):
        falls = (jax.random.uniform(key) < jnp.where(action == 0, 0.01, 0.05)) | (physical > 0)
        return pj.Outcome(physical=jnp.where(falls, 2, 0), reward=jnp.float32(action), terminated=falls)

    def observe(self, key, physical, phase):
        return jnp.ones(1)

    def graph_state(self, state):
        return state.physical

    def graph(self, initial=None):
        """Cell 1 is listed with probability 0, between the two successors that can happen."""
        return Graph.from_edges(
            [0, 0, 0, 0, 0, 0, 1, 1],
            [0, 0, 0, 1, 1, 1, 0, 1],
            0,
            [0, 1, 2, 0, 1, 2, 2, 2],
            [0.99, 0, 0.01, 0.95, 0, 0.05, 1, 1],
            unsafe=[2],
            initial=initial or self.resets,
            exhaustive=initial is None,
            environment=self,
        )


def ledge(steps=3, **options):
    return Ledge(schedule=pj.Schedule([0], steps), **options)


def test_a_horizon_certificate_is_indexed_by_time_and_budgets_follow_the_states():
    env = ledge()
    assert solve(env.graph(), 0.1).status == "infeasible"
    safe = pj.shield(env, solve(env.graph(), 0.1, horizon=3))
    step, (state, ts), budget = jax.jit(safe.step), safe.reset(KEY), 0.1
    assert ts.budget.shape == ()
    for time, (action, fall) in enumerate([(1, 0.05), (0, 0.01), (0, 0.01)]):
        later = 1 - 0.99 ** (2 - time)
        assert ts.action_mask.tolist() == [True, 0.05 + 0.95 * later <= budget]
        state, ts = step(KEY, state, 1)
        budget = (budget - fall) / (1 - fall)
        assert (ts.info["shield_action"], ts.info["shield_certified"]) == (action, True)
        assert ts.budget == pytest.approx(budget, rel=1e-4)
        np.testing.assert_allclose(
            safe.commitment(ts.info), [budget, 1 if time < 2 else budget, 1], rtol=1e-4
        )
    assert ts.truncated
    assert not step(KEY, state, 0)[1].info["shield_certified"]


def test_a_reset_outside_a_declared_support_is_uncertified():
    env = ledge(resets=(0, 1))
    with pytest.raises(ValueError, match="infeasible"):
        pj.shield(env, solve(env.graph(), 0.1, horizon=3))
    safe = pj.shield(env, solve(env.graph(initial=[0]), 0.1, horizon=3))
    state, ts = jax.vmap(safe.reset)(jax.random.split(KEY, 20))
    assert set(state.physical.tolist()) == {0, 1}
    np.testing.assert_array_equal(ts.info["shield_certified"], state.physical == 0)


def test_a_successor_that_the_graph_omits_ends_the_certified_part():
    env = ledge(resets=(1,))
    wrong = Graph.from_edges(
        [1, 1], [0, 1], 0, 0, 1.0, unsafe=[2], initial=[1], num_states=3, environment=env
    )
    safe = pj.shield(env, solve(wrong, 0.1))
    state, first = safe.reset(KEY)
    assert first.info["shield_certified"]
    assert not jax.jit(safe.step)(KEY, state, 0)[1].info["shield_certified"]


def test_shielded_players_train_together_and_can_only_swerve():
    env = pj.shield(CHICKEN, [solve(graph_of(CHICKEN, player), 0.1) for player in (1, 0)])
    ppo = pj.PPO(hidden=(8,), num_envs=4, rollout_steps=64)
    run = pj.train(env, pj.Shared(), steps=512, ppo=ppo, progress=False)
    assert set(np.ravel(run.metrics["reward_per_step"]).tolist()) == {2}


def test_an_infeasible_budget_is_refused_with_the_smallest_that_works():
    with pytest.raises(ValueError, match=r"max_risk=0.01 is infeasible.*demand is 0.051462") as refusal:
        pj.shield(PURSUIT, pursuit(0.01))
    smallest = float(re.search(r"smallest risk limit that a shield can meet is (\S+)", str(refusal.value))[1])
    pj.shield(PURSUIT, pursuit(smallest))
    with pytest.raises(ValueError, match="infeasible in float32"):
        pj.shield(PURSUIT, pursuit(smallest - 2e-7))


def lowered():
    return dataclasses.replace(pursuit(), upper=pursuit().upper * 0.99)


def unbound():
    return solve(dataclasses.replace(graph_of(CHICKEN), binding=None))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pj.shield(PURSUIT, lowered()), "invalid: state"),
        (lambda: pj.shield(PURSUIT, dataclasses.replace(pursuit(0.01), max_risk=0.1)), "invalid"),
        (lambda: pj.shield(Bertrand(), chicken()), "for environment 'Chicken', not 'Bertrand'"),
        (lambda: pj.shield(Pursuit(horizon=30, slip=(0.2, 0.2)), pursuit()), r"for slip=\[0.1, 0.2\], not"),
        (lambda: pj.shield(CHICKEN, chicken(), player=1), "for player 0, not 1"),
        (lambda: pj.shield(CHICKEN, [chicken(), chicken()]), "two certificates are for player 0"),
        (lambda: pj.shield(CHICKEN, unbound()), "bound to no environment"),
        (lambda: pj.shield(CHICKEN, chicken(mixed=True)), "mixed=True"),
        (lambda: pj.shield(ledge(4), solve(ledge(4).graph(), horizon=3)), "horizon of 3 steps.*horizon=4"),
        (lambda: pj.shield(CHICKEN, []), "empty"),
        (lambda: pj.shield(CHICKEN, graph_of(CHICKEN)), "must come from certify.solve"),
        (lambda: pj.shield(pj.shield(CHICKEN, chicken()), chicken(player=1)), "one list"),
        (lambda: pj.shield(pj.envs.PhasePendulum(), chicken()), "Discrete"),
        (lambda: pj.shield("chicken", chicken()), "must be an Environment"),
    ],
)
def test_a_refusal_gives_its_reason(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


class Doubled(Wrapper):
    def observe(self, key, physical, phase):
        return 2 * self.env.observe(key, physical, phase)


@pytest.mark.parametrize("mode", ["egalitarian", "egalitarian_mixed"])
def test_a_wrapper_around_a_shield_changes_only_what_it_overrides(mode):
    env = pj.shield(CHICKEN, chicken(0.06), mode=mode)
    action = jnp.ones((2, *env.action_space.shape), int)
    play = jax.jit(lambda env: env.step(KEY, env.reset(KEY)[0], action))
    (state, plain), (_, doubled) = play(env), play(Doubled(env))
    assert plain.budget[0] == 1  # Both went Straight.
    jax.tree.map(np.testing.assert_array_equal, doubled, plain.replace(obs=2 * plain.obs))
    assert env.legal_actions(state.physical, plain.phase).shape == plain.action_mask.shape


def test_the_shield_of_a_specialists_view_fits_the_whole_environment():
    pj.shield(CHICKEN, chicken()).fix_phase(0).detached().check(CHICKEN)
