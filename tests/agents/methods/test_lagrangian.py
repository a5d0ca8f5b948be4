import numpy as np
import pytest

import phasejax as pj

PPO = pj.PPO(hidden=(8,), num_envs=16, rollout_steps=16, minibatch_size=64, epochs=4, learning_rate=3e-3)


def test_the_price_is_dual_ascent_and_buys_the_budget():
    # Action 1 pays more whatever the other does, so only a price can stop both from playing it.
    game = pj.envs.MatrixGame([[(0, 0), (0, 1)], [(1, 0), (1, 1)]], unsafe=[(1, 1)], horizon=1)
    method = pj.Lagrangian(max_risk=0.2, price_rate=0.5)
    metrics = pj.train(game, method, steps=100 * 256, ppo=PPO, progress=False).metrics
    price = np.zeros(2)
    for rate, logged in zip(metrics["violation_rate"][0], metrics["unsafe_price"][0], strict=True):
        price = np.maximum(price + 0.5 * (rate - 0.2), 0)
        np.testing.assert_allclose(logged, price, atol=1e-4)
    # Dual ascent circles around the budget, and meets it only on average over the whole run.
    assert metrics["violation_rate"][0].mean() < 0.25


def test_an_environment_with_no_unsafe_flag_is_refused():
    with pytest.raises(ValueError, match="PhasePendulum does not report"):
        pj.train(pj.envs.PhasePendulum(phases=2), pj.Lagrangian(), steps=10_000)
