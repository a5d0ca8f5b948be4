import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from phasejax.certify import ambiguity_study
from phasejax.certify.ambiguity import (
    BOUNDS,
    ambiguity_set,
    confidence_radius,
    count_transitions,
    slip_ambiguity_set,
)
from phasejax.core.graph import Graph
from phasejax.core.pytree import select
from phasejax.envs import Chicken, Pursuit

GAME = Pursuit(size=(3, 3))
pursuit = functools.cache(GAME.graph)


def small():
    """Row 0 has three successors, one of them impossible. Row 1 has one. Row 2 has two."""
    return Graph.from_edges(
        [0, 0, 0, 0, 1, 1],
        [0, 0, 0, 1, 0, 0],
        0,
        [1, 2, 3, 2, 2, 3],
        [0.7, 0.3, 0, 1, 0.5, 0.5],
        unsafe=[3],
        initial=[0],
    )


def test_radii_match_their_reference_values():
    radius = confidence_radius([100, 10_000, 1_000_000], 4, delta=1e-6)
    np.testing.assert_allclose(radius, [0.358, 0.0418, 0.0047], rtol=2e-3)
    assert confidence_radius([0, 0, 5, 1], [1, 2, 1, 2], delta=0.01).tolist() == [0, 1, 0, 1]
    assert 0 < confidence_radius(10**9, 5000, delta=0.01) < 0.01


def test_the_mixture_bound_is_tighter_from_a_few_dozen_visits_on():
    visits = np.geomspace(30, 1e9, 50).round()
    union, mixture = (confidence_radius(visits, 4, delta=1e-3, bound=bound) for bound in BOUNDS)
    assert (mixture < union).all()


@pytest.mark.parametrize("law", [(0.5, 0.5), (0.25, 0.25, 0.25, 0.25), (0.72, 0.18, 0.08, 0.02)])
def test_the_true_law_is_inside_at_every_time_in_all_but_delta_of_the_streams(law):
    streams, visits, delta = 2000, np.arange(1, 2001), 0.2
    draws = np.searchsorted(np.cumsum(law), np.random.default_rng(0).random((streams, len(visits))))
    distance = sum(np.abs(np.cumsum(draws == k, axis=1) / visits - p) for k, p in enumerate(law)) / 2

    def escapes(radius):
        return int(np.any(distance > radius, axis=1).sum())

    for bound in BOUNDS:
        assert escapes(confidence_radius(visits, len(law), delta=delta, bound=bound)) <= delta * streams
    if len(law) == 2:
        # The test has teeth: a radius that is right for any one n fails it.
        assert escapes(np.sqrt(np.log(2 / delta) / (2 * visits))) > 1.5 * delta * streams


@pytest.mark.parametrize("bound", BOUNDS)
def test_a_set_covers_the_whole_kernel_as_counts_arrive_from_adaptive_play(bound):
    graph, rng, streams, misses = small(), np.random.default_rng(1), 100, 0
    for _ in range(streams):
        counts, covered = np.zeros(graph.num_edges, int), True
        for batch in range(1, 25):
            found = ambiguity_set(graph, counts, delta=0.3, bound=bound)
            covered &= found.covers(graph)
            # Visit the row that looks worst so far, as an adversary would.
            row = 2 * np.argmax((found.distance(graph) - found.radius)[::2])
            edges = slice(*graph.row_start[row : row + 2])
            counts[edges] += rng.multinomial(batch, graph.probability[edges])
        misses += not covered
    assert misses <= 0.3 * streams
    assert not ambiguity_set(graph, [5000, 5000, 0, 1, 10, 10], bound=bound).covers(graph)


def test_a_set_is_centred_on_counts_and_keeps_unseen_successors():
    graph = small()
    counts = count_transitions(graph, 0, [0] * 400 + [1], 0, [1] * 300 + [2] * 101)
    found = ambiguity_set(graph, counts, delta=0.02)
    assert counts.tolist() == [300, 100, 0, 1, 0, 0]
    assert found.centre.probability.tolist() == [0.75, 0.25, 0, 1, 0.5, 0.5]
    assert found.centre.successor.tolist() == graph.successor.tolist()
    np.testing.assert_allclose(found.radius, [np.sqrt(np.log(6 * 400 * 401 / 0.01) / 800), 0, 1])
    assert 0.08 - 1e-15 < found.budget(0.1) <= 0.08
    favoured = ambiguity_set(graph, counts, delta=0.02, shares=[1, 5, 0])
    assert favoured.radius[0] == pytest.approx(np.sqrt(np.log(6 * 400 * 401 / 0.02) / 800))


def test_slips_counted_in_play_give_a_small_set_that_holds_the_true_kernel():
    def step(state, key):
        action_key, step_key = jax.random.split(key)
        action = jax.random.randint(action_key, (2,), 0, 5)
        after, ts = GAME.step(step_key, state, action)
        return select(ts.terminated, first, after), GAME.slips(state, action, after)

    first, _ = GAME.reset(jax.random.key(0))
    counts = jax.lax.scan(step, first, jax.random.split(jax.random.key(1), 200_000))[1]
    slipped, tried = (np.asarray(jnp.sum(count, axis=0)) for count in counts)
    for player, rate in enumerate(GAME.slip):
        assert stats.binomtest(slipped[player], tried[player], rate).pvalue > 1e-3
    found = slip_ambiguity_set(GAME, slipped, tried)
    assert found.centre.binding == pursuit().binding
    assert found.covers(pursuit())
    assert found.distance(pursuit()).max() > 0
    assert found.radius.max() < 0.03
    assert slip_ambiguity_set(GAME, [0, 0], [0, 0]).covers(pursuit())


def test_slip_radii_bound_the_move_of_every_row_and_some_row_attains_them():
    moved = GAME.replace(slip=(0.13, 0.18)).graph()
    distance = np.add.reduceat(np.abs(moved.probability - pursuit().probability), moved.row_start[:-1]) / 2
    radius = GAME.slip_radii((0.03, 0.02))
    assert (distance <= radius + 1e-15).all()
    assert set(radius.round(9)) == {0, 0.02, 0.03, 0.05}
    assert np.isclose(distance[radius.round(9) == 0.03].max(), 0.03)


def test_the_study_matches_the_closed_form_of_one_risky_step():
    coin = Graph.from_edges(0, 0, 0, [1, 2], [0.04, 0.96], unsafe=[1], initial=[0])
    samples, deltas = np.array([0, 100, 10**4, 10**8]), np.array([0.001, 0.05])
    study = ambiguity_study(coin, samples=samples, deltas=deltas, streams=50, solved=2)
    radius = confidence_radius(samples[:, None], 2, delta=deltas)
    np.testing.assert_allclose(study.radius, radius)
    np.testing.assert_allclose(study.width[1:], radius[1:], atol=1e-6)
    assert study.exact_demand == pytest.approx(0.04)
    assert (study.demand >= 0.04).all()
    # At 1e4 draws the larger δ gives the smaller demand, and still leaves too little of the budget.
    assert study.feasible.tolist() == [[0, 0], [0, 0], [1, 0], [1, 1]]
    assert (study.coverage >= 1 - deltas).all()
    assert len(study.to_frame()) == 8
    assert "share of 50 streams" in str(study)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: count_transitions(small(), 0, 1, 0, 1), "state 0, action 1.*successor 1 was observed"),
        (lambda: count_transitions(small(), 0, 0, 0, 6), "successor 6 was observed"),
        (lambda: count_transitions(small(), 1, 1, 0, 2), "no row for state 1, action 1"),
        (lambda: count_transitions(small(), [0, 0], [0, 0, 0], 0, 1), "one shape"),
        (lambda: ambiguity_set(small(), [1, 2]), "one entry for each of the graph's 6 edges"),
        (lambda: ambiguity_set(small(), [1, -2, 0, 0, 0, 0]), "entry 1 is -2"),
        (lambda: ambiguity_set(small(), small().probability), "whole numbers"),
        (lambda: ambiguity_set(small(), [0] * 6, delta=0), "delta must be above 0"),
        (lambda: ambiguity_set(small(), [0] * 6, shares=[1, np.nan, 1]), "state 0, action 1.*share"),
        (lambda: ambiguity_set(small(), [0] * 6, bound="mix"), "Did you mean 'mixture'"),
        (lambda: ambiguity_set(small(), [0] * 6, delta=0.2).budget(0.1), "paid out of max_risk"),
        (lambda: ambiguity_set(small(), [0] * 6).covers(pursuit()), "does not list the rows"),
        (lambda: ambiguity_study(small(), deltas=[0.2]), "each of deltas must be at most 0.1"),
        (lambda: ambiguity_study(small(), samples=[]), "one value or more"),
        (lambda: slip_ambiguity_set(Chicken(), [0, 0], [1, 1]), "must be a Pursuit"),
        (lambda: slip_ambiguity_set(GAME, [2, 0], [1, 1]), "slipped ≤ tried"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
