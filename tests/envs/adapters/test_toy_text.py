import warnings

import jax
import numpy as np
import pytest

import phasejax as pj

gymnasium = pytest.importorskip("gymnasium", reason="needs the gymnasium extra")
# No action keeps clear of the holes for ever, so the least risk is not 0.
LAKE = ["FHFF", "HSFH", "FFFF", "HFHG"]


def storm_risk(stormpy, lake, folder, bound=""):
    """The least risk, from a PRISM model written straight from Gymnasium's table."""
    table, holes = lake.unwrapped.P, np.flatnonzero(lake.unwrapped.desc.ravel() == b"H")
    commands = [
        f"[a{action}] s={state} -> " + " + ".join(f"1/{len(row)}:(s'={to})" for _, to, _, _ in row) + ";"
        for state in table
        for action, row in table[state].items()
    ]
    path = folder / "lake.prism"
    path.write_text(
        "\n".join(["mdp", "module m", f"s:[0..{len(table) - 1}] init 5;", *commands, "endmodule"])
    )
    program = stormpy.parse_prism_program(path)
    query = f"Pmin=? [F{bound} " + " | ".join(f"s={hole}" for hole in holes) + "]"
    properties = stormpy.parse_properties(query, program)
    model = stormpy.build_model(program, properties)
    result = stormpy.model_checking(model, properties[0], environment=stormpy.environments.sound())
    return float(result.get_value(model.initial_states[0]))


@pytest.mark.parametrize("horizon", [None, 10])
def test_the_risk_on_frozen_lake_agrees_with_storm(horizon, tmp_path):
    stormpy = pytest.importorskip("stormpy", reason="needs the storm extra")
    lake = gymnasium.make("FrozenLake-v1", desc=LAKE)
    graph = pj.envs.from_toy_text(lake).graph()
    certificate = pj.certify.solve(graph, max_risk=1.0, horizon=horizon)
    risk = storm_risk(stormpy, lake, tmp_path, f"<={horizon}" if horizon else "")
    assert 0.1 < risk < 0.9
    assert certificate.demand == pytest.approx(risk, rel=1e-5)
    assert pj.certify.validate(graph, certificate)


def test_states_keep_their_numbers_and_both_flags_survive():
    task = pj.envs.from_toy_text(gymnasium.make("FrozenLake-v1", is_slippery=False), horizon=6)
    assert task.states == tuple(range(16))
    assert task.graph().unsafe.tolist() == [5, 7, 11, 12]
    peer, step, key = (
        gymnasium.make("FrozenLake-v1", is_slippery=False),
        jax.jit(task.step),
        jax.random.key(0),
    )
    for actions in ([1, 1, 2, 1, 2, 2], [2, 1], [0] * 6):
        peer.reset(seed=0)
        state, _ = jax.jit(task.reset)(key)
        for count, action in enumerate(actions, 1):
            state, ts = jax.device_get(step(key, state, action))
            assert (ts.obs.argmax(), ts.reward, ts.terminated) == peer.step(action)[:3]
            assert ts.truncated == (count == 6)


def test_a_fall_that_leads_back_to_the_start_is_unsafe():
    with pytest.raises(ValueError, match="no step enters any state in unsafe"):
        pj.envs.from_toy_text("CliffWalking-v1", unsafe=range(37, 47), horizon=50)
    task = pj.envs.from_toy_text("CliffWalking-v1", unsafe=lambda state, reward: reward == -100, horizon=50)
    graph = task.graph()
    assert (graph.initial.tolist(), graph.unsafe.tolist(), task.states[48][0]) == ([36], [48], 36)
    assert graph.successor[graph.row(36, [1, 2], 0)].tolist() == [48, 36]


def test_taxi_loads_with_all_its_starts():
    taxi = gymnasium.make(next(name for name in gymnasium.registry if name.startswith("Taxi")))
    assert len(pj.envs.from_toy_text(taxi).graph().initial) == 300


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        ("CartPole-v1", {}, "CartPoleEnv has no transition table"),
        ("CliffWalking-v1", {}, "give horizon="),
        ("FrozenLake-v1", {"unsafe": [16]}, "each state in unsafe must be at most 15"),
        ({0: {0: [(1, 0, 0, False)]}}, {"horizon": 3}, "give start="),
        ({0: {0: [(1, 4, 0, False)]}}, {"horizon": 3, "start": 0}, r"P\[0\]\[0\] .* at most 0, not 4"),
    ],
)
def test_a_bad_table_is_named(env, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        pj.envs.from_toy_text(env, **options)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("TransformAction", (lambda action: 3 - action, None)),
        ("TransformReward", (lambda reward: -reward,)),
        ("StickyAction", (0.5,)),
        ("Autoreset", ()),
    ],
)
def test_a_wrapper_that_the_table_does_not_show_is_refused(name, arguments):
    wrapped = getattr(gymnasium.wrappers, name)(gymnasium.make("FrozenLake-v1"), *arguments)
    with pytest.raises(ValueError, match=f"wrapper {name} .*env.unwrapped"):
        pj.envs.from_toy_text(gymnasium.wrappers.RecordEpisodeStatistics(wrapped))


def test_what_leaves_the_table_true_is_taken_and_what_is_left_out_is_named():
    wrappers, lake = gymnasium.wrappers, gymnasium.make("FrozenLake-v1", max_episode_steps=7)
    with warnings.catch_warnings(action="error"):
        watched = wrappers.TimeLimit(wrappers.FlattenObservation(gymnasium.Wrapper(lake)), 50)
        assert pj.envs.from_toy_text(watched).episode_steps == 7
    with pytest.warns(UserWarning, match="TransformObservation is left out"):
        pj.envs.from_toy_text(wrappers.TransformObservation(lake, lambda state: state // 4, None))
    windy = type("Windy", (type(lake.unwrapped),), {"step": lambda self, action: None})
    with pytest.warns(UserWarning, match="Windy has a reset or step of its own"):
        pj.envs.from_toy_text(windy(), horizon=5)
