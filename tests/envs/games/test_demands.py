"""The games' demands, against values from independent programs."""

import functools

import pytest

from phasejax.certify import solve, solve_batch, validate
from phasejax.envs import Pursuit
from phasejax.envs.games import GAMES
from tests.envs.games.test_graphs import graph_of, last_player

near = functools.partial(pytest.approx, abs=1e-6, rel=0)


def test_pursuit_is_infeasible_against_an_arbitrary_opponent():
    certificate = solve(graph_of("pursuit", 0), max_risk=0.1)
    assert certificate.status == "infeasible"
    assert certificate.demand == near(0.2897348)


def test_pursuit_against_a_pure_chaser():
    assert solve(graph_of("pursuit", 0), levels=Pursuit().chaser_levels([1])).demand == near(0.1545857)


def test_pursuit_at_every_floor_with_and_without_padding():
    graph = graph_of("pursuit", 0)
    plain, padded = solve_batch(graph, max_risk=0.1, levels=Pursuit().chaser_levels(), radii=[0, 0.01])
    assert [certificate.demand for certificate in plain] == near([0.0514623, 0.0154502, 0.0021513])
    assert [certificate.demand for certificate in padded] == near([0.0669561, 0.0232430, 0.0046848])
    assert {validate(graph, certificate).status for certificate in plain + padded} == {"certified"}


@pytest.mark.parametrize("name", sorted(set(GAMES) - {"pursuit"}))
def test_the_other_games_demand_exactly_nothing(name):
    for player in (0, last_player(name)):
        certificate = solve(graph_of(name, player), max_risk=0)
        assert (certificate.status, certificate.demand) == ("certified", 0)
