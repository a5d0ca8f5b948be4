import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import phasejax as pj
from phasejax.envs.games.pursuit import Chase
from tests.probes import probe

envs = pj.envs


def start(env):
    return jax.jit(env.reset)(jax.random.key(0))[0]


def marks(figure, label):
    (line,) = (line for line in figure.axes[0].lines if line.get_label() == label)
    return line.get_xydata().tolist()


@pytest.fixture(scope="module")
def pursuit():
    game = envs.Pursuit()
    return game, pj.certify.solve(game.graph(0), max_risk=0.1, levels=game.chaser_levels())


@pytest.mark.parametrize(
    ("make", "label", "place"),
    [
        (lambda: envs.PhasePendulum(targets=[np.pi / 2]), "target", lambda _: [(-1.12, 0)]),
        (envs.PhaseGridWorld.two_goal, "goal", lambda _: [(1, 4), (7, 4)]),
        (envs.Gathering, "apple", lambda _: [(2, 0), (2, 2)]),
        (envs.StagHunt, "stag", lambda meadow: [meadow.stag[::-1]]),
        (envs.Chicken, "unsafe", lambda _: [(0.7, 0.7)]),
        (lambda: envs.ScriptedOpponent(envs.Pursuit(), [[0.2] * 5]), "evader", lambda _: [(0, 2)]),
    ],
)
def test_things_are_drawn_where_they_are(make, label, place):
    env = make()
    state = start(env)
    np.testing.assert_allclose(marks(pj.draw(env, state), label), place(state.physical), atol=1e-6)


def test_the_users_drawn_as_covered_are_those_that_haps_counts():
    env = envs.HAPS(phases=2)
    state, rng = jax.device_get(start(env)), np.random.default_rng(0)
    x, y = np.float32(rng.uniform(60, 180, (2, env.slots)))
    over = np.float32([[100, 100, 18], [130, 110, 20]])
    sky = state.physical.replace(user_x=x, user_y=y, user_steps_left=np.arange(env.slots) % 2, positions=over)
    sky = jax.jit(env._score)(sky)
    figure = pj.draw(env, state.replace(physical=sky))
    assert len(marks(figure, "covered twice")) == sky.interfered > 0
    assert len(marks(figure, "covered")) == sky.covered.sum() - 2 * sky.interfered


def test_the_heat_map_is_the_certificates_bound_rounded_up(pursuit):
    game, certificate = pursuit
    state = start(game)
    axes = pj.draw(game, state, certificate=certificate).axes[0]
    heat = axes.images[0].get_array()
    assert (heat[2, 0], heat[2, 2], heat[0, 4], heat[4, 4]) == (certificate.demand, 1, 0, 0)
    moved = state.replace(physical=Chase(np.int32([[1, 3], [2, 2]]), np.int32(0)))
    assert heat[1, 3] == certificate.upper[jax.jit(game.graph_state)(moved)]
    written = np.array([float(text.get_text()) for text in axes.texts])
    assert np.all((heat.ravel() <= written) & (written <= 1.1 * heat.ravel()))


def test_an_animation_shows_evenly_spaced_steps_and_stops_with_the_episode(tmp_path):
    animation = pj.animate(probe(ends_after=7), lambda key, state, ts: jnp.int32(0), frames=3)
    assert (animation.steps.tolist(), animation.returns.tolist()) == ([0, 4, 7], [0, 4, 5])
    animation.save(tmp_path / "probe.gif")
    assert Image.open(tmp_path / "probe.gif").n_frames == 3
    with pytest.raises(ValueError, match=r"end in \.gif"):
        animation.save(tmp_path / "probe.mp4")


def test_random_play_is_legal():
    env = probe(rewards=[[0, 0, 1]], dwell=30, legal=(False, False, True))
    assert pj.animate(env, frames=2).returns[-1] == 30


def test_congestion_shows_the_last_round():
    game = envs.Congestion()
    state = start(game).replace(physical=(np.int32(1), np.int32([0, 0, 0, 0, 0, 1])))
    labels = [label.get_text() for label in pj.draw(game, state).axes[0].get_yticklabels()]
    assert labels == ["road A: load 5, jam", "road B: load 1"]


def test_an_environment_can_draw_itself():
    class Own(envs.Chicken):
        def draw(self, axes, physical, phase):
            axes.set_title(f"{type(physical[1]).__name__} {phase}")

    assert pj.draw(Own(), start(Own())).axes[0].get_title() == "ndarray 0"


def test_figures_show_without_pyplot():
    """IPython asks for this method until pyplot has loaded its inline backend."""
    for figure in (pj.draw(probe(), start(probe())), pj.shift([1, 2, 4], [2, 5, 6]).plot()):
        assert Image.open(io.BytesIO(figure._repr_png_())).convert("L").getextrema() == (0, 255)


def test_mistakes_are_named(pursuit):
    game, certificate = pursuit
    state = start(game)
    for call, words in [
        (lambda: pj.draw(game, (state, None)), "first value"),
        (lambda: pj.draw(game, jax.tree.map(lambda leaf: np.array([leaf]), state)), "holds a batch"),
        (lambda: pj.draw(envs.Chicken(), state), "not one of this Chicken"),
        (lambda: pj.draw(envs.Pursuit(slip=(0, 0)), state, certificate=certificate), "it is for slip"),
        (lambda: pj.animate(game, "random"), "policy must be"),
        (lambda: pj.animate(game, frames=10**6), "at most 1,000"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call()
