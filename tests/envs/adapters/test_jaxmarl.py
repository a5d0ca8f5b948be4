import jax
import numpy as np
import pytest

import phasejax as pj

jaxmarl = pytest.importorskip("jaxmarl", reason="needs pip install --no-deps jaxmarl")
KEY = jax.random.key(0)


def test_unlike_players_are_padded_and_masked_and_the_time_limit_truncates():
    bare = jaxmarl.make("MPE_simple_speaker_listener_v4")
    env = pj.envs.from_jaxmarl(bare)

    @jax.jit
    def last_step():
        state, _ = env.reset(KEY)
        inner = state.physical.state.replace(step=25)
        state = state.replace(clock=24, physical=state.physical.replace(state=inner, played=24))
        peer = bare.step_env(KEY, inner, dict(zip(bare.agents, jax.numpy.array([2, 4]), strict=True)))
        return env.step(KEY, state, np.array([2, 4]))[1], peer

    ts, (obs, _, rewards, dones, _) = jax.device_get(last_step())
    assert (dones["__all__"], ts.truncated, ts.terminated) == (True, True, False)
    assert ts.action_mask.sum(axis=1).tolist() == [3, 5]
    for player, agent in enumerate(bare.agents):
        np.testing.assert_allclose(ts.obs[player], np.pad(obs[agent], (0, 11 - len(obs[agent]))), atol=1e-6)
        assert ts.reward[player] == pytest.approx(rewards[agent])


def test_ippo_learns_a_jaxmarl_game():
    env = pj.envs.from_jaxmarl(jaxmarl.make("MPE_simple_spread_v3", num_agents=2, num_landmarks=2))
    ppo = pj.PPO(hidden=(32,), learning_rate=3e-3, epochs=4, gamma=0.9, normalize_reward=True)
    run = pj.train(env, pj.Shared(), steps=40_000, ppo=ppo, progress=False)
    rewards = np.asarray(run.metrics["reward_per_step"])[0]
    assert rewards.shape[-1] == 2
    assert np.all(rewards[-3:].mean(0) > rewards[:2].mean(0) + 0.1)


def test_what_cannot_be_adapted_is_refused():
    with pytest.raises(TypeError, match=r"pass envs.from_jaxmarl\(env\)"):
        pj.train(jaxmarl.make("MPE_simple_v3"), pj.Shared(), steps=4096)
    with pytest.raises(TypeError, match="make the environment with its discrete actions"):
        pj.envs.from_jaxmarl(jaxmarl.make("MPE_simple_speaker_listener_v4", action_type="Continuous"))
    with pytest.raises(ValueError, match="horizon="):
        pj.envs.from_jaxmarl("coin_game")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_each_player_of_storm_sees_its_own_view_and_inventory():
    bare = jaxmarl.make("storm")
    obs = {"observations": np.arange(800.0).reshape(2, 5, 5, 16), "inventory": np.arange(10).reshape(5, 2)}
    bare.reset = lambda key: (obs, None)
    seen = pj.envs.from_jaxmarl(bare, horizon=10).initial(KEY, 0).obs
    assert seen[1].tolist() == [*range(400, 800), 1, 3, 5, 7, 9]
    bare.reset = lambda key: ({"board": 0}, None)
    with pytest.raises(TypeError, match=r"observations for \['board'\]"):
        pj.envs.from_jaxmarl(bare, horizon=10).initial(KEY, 0)
