import jax
import numpy as np
import pytest
from scipy.optimize import minimize

from phasejax.agents.methods.combinations import cagrad, pcgrad

ROWS = 20
pcgrad, cagrad = jax.jit(pcgrad), jax.jit(cagrad)


def gradients(seed):
    """Some in conflict and some aligned, with lengths up to a hundredfold apart."""
    rng = np.random.default_rng(seed)
    count = rng.integers(2, ROWS + 1)
    rows = rng.normal(size=(count, 40)) + rng.choice([0, 1, 3]) * rng.normal(size=(count, 1)) * rng.normal(
        size=40
    )
    return rows * 10 ** rng.uniform(-1, 1, (count, 1)) * 10.0 ** rng.integers(-4, 4)


def direction(rule, rows, option):
    padded = np.pad(rows, ((0, ROWS - len(rows)), (0, 0)))
    weights = rule(np.float32(padded @ padded.T), np.arange(ROWS) < len(rows), option)
    return np.float64(weights) @ padded


@pytest.mark.parametrize("seed", range(20))
def test_pcgrad_equals_projecting_the_vectors(seed):
    rows = gradients(seed)
    orders = np.random.default_rng(seed).permuted(np.tile(np.arange(ROWS), (ROWS, 1)), axis=1)
    projected = rows.copy()
    for i, own in enumerate(projected):
        for j in orders[i]:
            if j != i and j < len(rows) and own @ rows[j] < 0:
                own -= own @ rows[j] / (rows[j] @ rows[j]) * rows[j]
    expected = projected.mean(0)
    assert np.linalg.norm(direction(pcgrad, rows, orders) - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("seed", range(40))
def test_cagrad_solves_the_primal_problem(seed):
    """max over d of the least gᵢ·d, with ‖d − g₀‖ ≤ c‖g₀‖. The library solves the dual."""
    rows, c = gradients(seed), (0.1, 0.4, 0.9)[seed % 3]
    found = direction(cagrad, rows, c) / np.linalg.norm(rows.mean(0))
    rows = rows / np.linalg.norm(rows.mean(0))
    mean = rows.mean(0)
    best = minimize(
        lambda x: -x[-1],
        np.append(mean, (rows @ mean).min()),
        constraints=[
            {"type": "ineq", "fun": lambda x: rows @ x[:-1] - x[-1]},
            {"type": "ineq", "fun": lambda x: c**2 - np.sum((x[:-1] - mean) ** 2)},
        ],
        method="SLSQP",
        options={"ftol": 1e-12, "maxiter": 500},
    )
    assert np.linalg.norm(found - best.x[:-1]) < 2e-3


def test_cagrad_with_no_room_is_the_mean():
    rows = gradients(0)
    np.testing.assert_allclose(direction(cagrad, rows, 0.0), rows.mean(0), rtol=1e-4)


@pytest.mark.parametrize(
    "rows", [[[0, 0], [0, 0]], [[1, 0], [-1, 0]], [[2, 0], [-1, 0]], [[1, 1], [0, 0]], [[1, 2]] * 3]
)
def test_gradients_that_vanish_cancel_or_coincide(rows):
    rows = np.float64(rows)
    assert np.isfinite(direction(pcgrad, rows, np.tile(np.arange(ROWS), (ROWS, 1)))).all()
    mean = rows.mean(0)
    assert np.linalg.norm(direction(cagrad, rows, 0.4) - mean) <= 0.4001 * np.linalg.norm(mean)
