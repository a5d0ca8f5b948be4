import functools
import sys

import jax
import numpy as np
import pytest

import phasejax as pj

gymnasium = pytest.importorskip("gymnasium", reason="needs the gymnasium extra")
STRAIGHT = 0.06


@functools.cache
def shielded(mode="egalitarian"):
    game = pj.envs.Chicken(horizon=20)
    levels = np.tile([1 - STRAIGHT, STRAIGHT], (1, 5, 1))
    return pj.shield(game, pj.certify.solve(game.graph(0), max_risk=0.1, levels=levels), mode=mode)


VIEWS = {
    "pendulum": lambda: pj.envs.to_gymnasium(pj.envs.PhasePendulum(phases=2, dwell=4, cycles=1)),
    "haps": lambda: pj.envs.to_gymnasium(pj.envs.HAPS(phases=2, dwell=10)),
    "shielded": lambda: pj.envs.to_gymnasium(shielded(), opponent=[1 - STRAIGHT, STRAIGHT]),
}


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")
@pytest.mark.parametrize("name", VIEWS)
def test_gymnasiums_checker_passes(name):
    from gymnasium.utils.env_checker import check_env

    check_env(VIEWS[name](), skip_render_check=True)


def test_an_episode_shows_its_phase_and_ends_in_a_truncation():
    env = VIEWS["pendulum"]()
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([0.0])
    env.reset(seed=0)
    assert len({env.reset()[0].tobytes() for _ in range(100)}) == 100
    for action in ([np.nan], [0.0, 0.0], "left"):
        with pytest.raises(ValueError, match="is not in Box"):
            env.step(action)
    steps = [env.step([0.5]) for _ in range(8)]
    assert [step[2:4] for step in steps] == [(False, False)] * 7 + [(False, True)]
    assert steps[4][0][3:].tolist() == [0, 1, 0.25]
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([0.0])


def test_a_shield_holds_for_a_learner_that_ignores_the_mask():
    env, crashes = VIEWS["shielded"](), 0
    obs, info = env.reset(seed=0)
    assert obs[-2] == info["budget"] == pytest.approx(0.1)
    env.step(1)
    assert env.action_masks().tolist() == [True, False]
    with pytest.raises(ValueError, match=r"2 is not in Discrete\(2\)"):
        env.step(2)
    for _ in range(300):
        env.reset()
        crashes += any([env.step(1)[4]["unsafe"] for _ in range(4)])  # noqa: C419
    assert 5 < crashes < 35  # 18 are expected, and 66 without the shield.


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("make", [pj.envs.Pursuit, pj.envs.Congestion, lambda: shielded("egalitarian_mixed")])
def test_pettingzoos_api_test_passes(make):
    tests = pytest.importorskip("pettingzoo.test", reason="needs the pettingzoo extra")
    tests.parallel_api_test(pj.envs.to_pettingzoo(make()), num_cycles=210)
    tests.parallel_seed_test(lambda: pj.envs.to_pettingzoo(make()), num_cycles=20)


def test_each_agent_gets_its_own_reward():
    pytest.importorskip("pettingzoo", reason="needs the pettingzoo extra")
    env = pj.envs.to_pettingzoo(pj.envs.Congestion())
    env.reset(seed=0)
    with pytest.raises(ValueError, match="one entry for each"):
        env.step({"player_0": 0})
    _, rewards, _, _, infos = env.step(dict.fromkeys(env.agents, 0) | {"player_2": 1})
    assert list(rewards.values()) == [-11, -11, -5, -11, -11, -11]
    assert [info["unsafe"] for info in infos.values()] == [True, True, False, True, True, True]


def test_stable_baselines3_learns_with_and_without_a_shield():
    sb3 = pytest.importorskip("stable_baselines3", reason="needs stable-baselines3, and so torch")
    from stable_baselines3.common.env_checker import check_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    # Only a policy that reads the phase wins both, and one that always swerves earns 38.8.
    pennies = pj.envs.ScriptedOpponent(pj.envs.Matching(horizon=10), [[1, 0], [0, 1]])
    for env, episodes, least in ((pj.envs.to_gymnasium(pennies), 5, 19), (VIEWS["shielded"](), 150, 39.3)):
        check_env(env)
        model = sb3.PPO("MlpPolicy", env, n_steps=256, learning_rate=3e-3, gamma=0.5, seed=0).learn(1536)
        assert evaluate_policy(model, Monitor(env), n_eval_episodes=episodes)[0] > least


def test_the_wrong_view_says_which_to_use():
    with pytest.raises(ValueError, match=r"to_pettingzoo, or give .* opponent="):
        pj.envs.to_gymnasium(pj.envs.Chicken())
    with pytest.raises(ValueError, match=r"use envs\.to_gymnasium"):
        pj.envs.to_pettingzoo(pj.envs.PhasePendulum())


@pytest.mark.parametrize(
    ("package", "call", "command"),
    [
        ("gymnax", lambda: pj.envs.from_gymnax("CartPole-v1"), "pip install 'phasejax[gymnax]'"),
        ("jaxmarl", lambda: pj.envs.from_jaxmarl("coin_game"), "pip install --no-deps jaxmarl"),
        ("gymnasium", VIEWS["pendulum"], "pip install 'phasejax[gymnasium]'"),
        (
            "pettingzoo",
            lambda: pj.envs.to_pettingzoo(pj.envs.Chicken()),
            "pip install 'phasejax[pettingzoo]'",
        ),
    ],
)
def test_a_missing_extra_names_the_install_command(package, call, command, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError) as caught:
        call()
    assert command in str(caught.value)


@pytest.mark.filterwarnings("ignore:.*(fork|Worker|ERROR)")
def test_a_forked_worker_advises_spawn_and_does_not_hang():
    view = pj.envs.to_gymnasium(pj.envs.PhasePendulum(phases=2, dwell=5))
    views = gymnasium.vector.AsyncVectorEnv([lambda: view], context="fork")
    try:
        views.reset_async(seed=0)
        with pytest.raises(RuntimeError, match="context='spawn'"):
            views.reset_wait(timeout=60)
    finally:
        for worker in views.processes:
            worker.kill()
        views.closed = True


def test_a_typed_key_in_a_field_a_state_and_info_passes_through_the_view():
    class Noise(pj.Environment):
        seed: jax.Array
        action_space = pj.Discrete(2)

        def initial(self, key, phase):
            return self.seed

        def transition(self, key, stream, action, phase):
            stream = jax.random.fold_in(stream, 1)
            return pj.Outcome(physical=stream, reward=jax.random.uniform(stream), info={"stream": stream})

        def observe(self, key, stream, phase):
            return np.ones(1)

    view = pj.envs.to_gymnasium(Noise(schedule=pj.Schedule([0], 3), seed=jax.random.key(7)))
    view.reset()
    assert view.step(0)[1] == jax.random.uniform(jax.random.fold_in(jax.random.key(7), 1))
