import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import phasejax as pj
from phasejax.envs import HAPS, PhaseGridWorld, PhasePendulum, haps_demand
from phasejax.envs.haps import assign_users

KEY = jax.random.key(0)
UP, DOWN, LEFT, RIGHT = range(4)


@jax.jit
def play(env, state, actions):
    def step(state, inputs):
        state, seen = env.step(inputs[0], state, inputs[1])
        return state, (state, seen)

    return jax.lax.scan(step, state, (jax.random.split(KEY, len(actions)), actions))[1]


def start(env, **physical):
    state, _ = jax.jit(type(env).reset)(env, KEY)
    return state.replace(physical=state.physical.replace(**physical))


def walk(env, x, y, moves):
    return play(env, start(env, x=jnp.int32(x), y=jnp.int32(y)), np.int32(moves))


def test_the_pendulum_is_gymnasiums_step_for_step():
    env, peer = PhasePendulum(phases=2, heterogeneity=0), gymnasium.make("Pendulum-v1").unwrapped
    actions = np.repeat(np.random.default_rng(0).uniform(-3, 3, (100, 1)), 10, 0).astype(np.float32)
    states, seen = jax.device_get(play(env, start(env), actions))
    assert np.abs(states.physical.velocity).max() == 8
    for t in range(1, len(actions)):
        peer.state = np.array([states.physical.angle[t - 1], states.physical.velocity[t - 1]], float)
        obs, reward, *_ = peer.step(actions[t])
        np.testing.assert_allclose(seen.obs[t] * [1, 1, 8], obs, atol=2e-6)
        np.testing.assert_allclose(seen.reward[t], reward, rtol=1e-5, atol=1e-6)


def test_pendulum_targets_and_weights():
    order = np.array([17, 7, 16, 6, 15, 5, 14, 4, 13, 3, 12, 2, 11, 1, 10, 0, 9, 19, 8, 18])
    np.testing.assert_allclose(
        PhasePendulum(phases=20, heterogeneity=0.5).targets, (order - 10) * np.pi / 20, atol=1e-6
    )
    assert len(np.unique(PhasePendulum(phases=30).targets)) == 30
    np.testing.assert_allclose(PhasePendulum(phases=3, weights="dominant").weights, [1.5, 0.75, 0.75])
    env = PhasePendulum(targets=[3.0, 0.0], weights=[2, 1])
    _, seen = env.step(KEY, start(env, angle=jnp.float32(-3), velocity=jnp.float32(0)), [0.0])
    assert seen.reward == pytest.approx(-2 * (2 * np.pi - 6) ** 2, rel=1e-4)


def test_the_clock_follows_unequal_and_repeated_blocks():
    env = PhasePendulum(schedule=pj.Schedule([0, 1, 0], [3, 1, 2]), cycles=2)
    _, seen = play(env, start(env), np.zeros((12, 1), np.float32))
    np.testing.assert_array_equal(seen.phase, [0, 0, 1, 0, 0, 0] * 2)
    np.testing.assert_array_equal(seen.clock, [1, 2, 0, 0, 1, 0] * 2)
    np.testing.assert_array_equal(seen.occurrence, [0, 0, 0, 1, 1, 0] * 2)
    np.testing.assert_array_equal(np.flatnonzero(seen.truncated), [11])
    np.testing.assert_array_equal(env.schedule.at(np.arange(1, 13) + 6 * 2**31), [seen.phase, seen.clock])


def test_a_sequence_that_is_not_periodic_plays_once_and_a_specialist_sees_one_block():
    env = PhasePendulum(schedule=pj.Schedule([1, 0, 1], [4, 5, 3], periodic=False))
    _, seen = play(env, start(env), np.zeros((12, 1), np.float32))
    np.testing.assert_array_equal(seen.phase, [1] * 3 + [0] * 5 + [1] * 4)
    np.testing.assert_array_equal(np.flatnonzero(seen.truncated), [11])
    _, seen = play(env.fix_phase(0), start(env.fix_phase(0)), np.zeros((5, 1), np.float32))
    np.testing.assert_array_equal([seen.phase, seen.truncated], [[0] * 5, [0, 0, 0, 0, 1]])


def test_the_clock_is_right_near_the_limit_of_int32():
    env = PhasePendulum(dwell=[2**31 - 4, 3], cycles=1)
    _, seen = play(env, start(env).replace(clock=jnp.int32(2**31 - 6)), np.zeros((5, 1), np.float32))
    np.testing.assert_array_equal([seen.phase, seen.clock], [[0, 1, 1, 1, 0], [2**31 - 5, 0, 1, 2, 0]])
    assert seen.truncated[-1]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("make", [PhasePendulum, PhaseGridWorld, PhaseGridWorld.two_goal, HAPS])
def test_reset_and_step_agree_in_structure_and_type(make, x64):
    with jax.enable_x64(x64):
        env = make()
        first = jax.eval_shape(env.reset, KEY)
        assert jax.tree.leaves(first) == jax.tree.leaves(
            jax.eval_shape(env.step, KEY, first[0], env.action_space.sample(KEY))
        )


def test_grid_rewards():
    states, seen = walk(PhaseGridWorld.aligned(), 8, 3, [RIGHT, UP, DOWN, DOWN, LEFT])
    np.testing.assert_allclose(seen.reward, [-0.06, -0.03, 0.01, 0.01, 1.01], atol=1e-6)
    assert (int(states.physical.x[-1]), int(states.physical.y[-1])) != (7, 4)


def test_walking_straight_to_the_goal_of_an_open_grid_earns_the_optimum():
    env = PhaseGridWorld.aligned()

    def step(state, key):
        x, y = state.physical.x, state.physical.y
        state, seen = env.step(key, state, jnp.select([x < 7, x > 7, y < 4], [RIGHT, LEFT, DOWN], UP))
        return state, seen.reward

    _, rewards = jax.lax.scan(step, start(env), jax.random.split(KEY, 50_000))
    assert rewards.mean() == pytest.approx(0.191, abs=0.003)


def test_the_boundary_laws():
    trap = PhaseGridWorld.closed_trap(dwell=1)
    arrivals = jax.jit(jax.vmap(lambda env, key, walker: env.boundary(key, walker, 1).x, (None, 0, None)))

    def columns(env, x):
        return set(arrivals(env, jax.random.split(KEY, 500), start(env, x=jnp.int32(x)).physical).tolist())

    assert columns(trap, 2) == {2}
    assert columns(trap, 4) == columns(trap.with_boundary("reset"), 2) == {5, 6, 7, 8}
    assert walk(trap, 2, 2, [UP] * 5)[1].info["cut_off"][1]
    assert not walk(PhaseGridWorld.bottleneck(dwell=1), 2, 2, [UP] * 5)[1].info["cut_off"].any()


def test_in_the_two_goal_task_a_goal_pays_once_in_each_phase():
    env = PhaseGridWorld.two_goal(rho=0.9, dwell=3)
    assert env.spawn_counts[0] == 79
    _, safe = walk(env, 6, 4, [RIGHT, LEFT, LEFT, DOWN, DOWN, UP])
    np.testing.assert_allclose(safe.reward + 0.01, [0.9, 0, 0, 0, 1, 0], atol=1e-6)
    _, greedy = walk(env, 2, 4, [LEFT, LEFT, LEFT, RIGHT, RIGHT, RIGHT])
    np.testing.assert_allclose(greedy.reward + 0.01, [1, 0, 0, 0, 0, -0.05], atol=1e-6)
    assert (safe.info["safe_goal"].sum(), greedy.info["safe_goal"].sum()) == (1, 0)


def test_suites_are_seeded_and_maps_can_be_text():
    suite = PhaseGridWorld(phases=20, density=0.4, distractors=3)
    np.testing.assert_array_equal(suite.walls, PhaseGridWorld(phases=20, density=0.4).walls)
    assert len(np.unique(suite.payoffs.reshape(20, -1).argmax(1))) == 20
    assert suite.walls.mean() == pytest.approx(0.4, abs=0.08)
    assert suite.spawn_counts.min() > 0
    assert jax.eval_shape(suite.reset, KEY)[1].obs.shape == (5,)
    typed = PhaseGridWorld(maps=["\n  G . #\r\n  . . .\r\n", "..G\n#.."])
    np.testing.assert_array_equal(np.argwhere(typed.walls), [[0, 0, 2], [1, 1, 0]])


@pytest.mark.parametrize(("second", "reward"), [((150, 270, 20), 113.36), ((150, 150, 20), 24.18)])
def test_haps_meets_its_reference_values(second, reward):
    env = HAPS(hotspots=[[(2, 2), (2, 4)]], dwell=10**6)
    state = start(env, positions=jnp.float32([(150, 150, 20), second]))
    _, seen = play(env, state, np.ones((30_000, 6), np.int32))
    assert seen.info["users"][200:].mean() == pytest.approx(152.70, rel=0.01)
    assert seen.reward[200:].mean() == pytest.approx(reward, rel=0.015)
    assert seen.info["overflow"].sum() == 0


def test_haps_moves_within_bounds_and_counts_overflow():
    env = HAPS(phases=2, platforms=3).replace(slots=32)
    state = start(env, positions=jnp.float32([(1, 299, 19), (100, 100, 19), (9, 9, 18)]))
    states, seen = play(env, state, np.tile(np.int32([0, 2, 2, 2, 1, 0, 1, 1, 0]), (50, 1)))
    np.testing.assert_allclose(states.physical.positions[0], [(0, 300, 19.2), (103, 100, 18.8), (9, 9, 18)])
    assert seen.obs.shape == (50, 17)
    assert seen.info["users"].max() == 32
    assert seen.info["overflow"].sum() > 0


def test_users_take_the_nearest_platform_with_room_in_turn():
    rng, assign = np.random.default_rng(0), jax.jit(assign_users)
    for _ in range(200):
        distance = np.where(rng.random((4, 30)) < 0.5, rng.integers(5, size=(4, 30)), np.inf)
        capacity, load = int(rng.integers(1, 9)), np.zeros(4, int)
        for column in distance.T:
            offered = np.where(load < capacity, column, np.inf)
            load[offered.argmin()] += np.isfinite(offered.min())
        np.testing.assert_array_equal(assign(distance, capacity), load)


def test_layouts_differ_in_how_far_hotspots_jump():
    def jump(layout):
        cells = np.array(haps_demand.generate_hotspots(layout, 20, 0))
        legs = [np.linalg.norm(cells[1:, ::way] - cells[:-1], axis=-1).mean(-1) for way in (1, -1)]
        return np.min(legs, 0).mean()

    assert jump("neighbour") <= 1 < jump("random") < jump("maxjump")
    assert len({cell for cells in HAPS(phases=12).hotspots for cell in cells}) == 24


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PhasePendulum(phases=0), "phases must be at least 1"),
        (lambda: PhasePendulum(phases=10**9), "phases must be at most"),
        (lambda: PhasePendulum(heterogeneity=float("nan")), "heterogeneity must be a finite"),
        (lambda: PhasePendulum(phases=3, targets=[0, 1]), "targets has 2 entries for 3 phases"),
        (lambda: PhasePendulum(dwell=0), "dwell.*at least 1"),
        (lambda: pj.Schedule([0, 2], 5), "never visits phase 1"),
        (lambda: PhaseGridWorld(maps=["G#.\n##."]), r"goal of maps\[0\] at \(0, 0\) cannot be reached"),
        (lambda: PhaseGridWorld(density=1.0), "cannot be reached; lower density"),
        (lambda: PhaseGridWorld(maps=["G.x"]), "has 'x'"),
        (lambda: PhaseGridWorld(boundary="carry"), "Did you mean 'carried'"),
        (lambda: HAPS(layout="neighbor"), "Did you mean 'neighbour'"),
        (lambda: HAPS(hotspots=[[(5, 0)]]), "at most 4"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
