"""The solver beside Storm's sound mode, and how it scales.

    python benchmarks/certify.py [FOLDER] [--parts nine others radii reuse scale sweeps]

FOLDER holds PRISM models and an expected.json of queries; by default it is ../shared/reference/qvbs. Both
sides start from a built model. Our time has the analysis, the layout, validation and the hashes.

Each query has a `file`, `constants`, `unsafe`, `chooser` and published `value`. Run `reuse` alone, or it
reuses what the other parts compiled. In `radii`, Storm's sets are boxes where ours are balls.
"""

import dataclasses
import json
import tempfile
import time
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from scipy.sparse import csr_array

import phasejax as pj
from phasejax.certify import layout, operators, structure
from phasejax.certify.rows import Rows

QVBS = Path(__file__).parents[2] / "shared/reference/qvbs"
REPEATS = 3
SWEEPS = 500
ARRIVAL = {"unsafe": "l=4 & ip=2", "goal": "t>=deadline"}
OTHERS = [
    {"file": file, "chooser": chooser, "constants": constants} | aims
    for file, chooser, constants, aims in [
        ("consensus.2.prism", "agent", {"K": 2}, {"unsafe": '"finished" & "all_coins_equal_1"'}),
        ("consensus.2.prism", "opponent", {"K": 8}, {"unsafe": '"finished" & !"agree"'}),
        ("consensus.4.prism", "opponent", {"K": 4}, {"unsafe": '"finished" & !"agree"'}),
        ("firewire.prism", "agent", {"delay": 36, "deadline": 800}, {"unsafe": '"done"'}),
        ("firewire_dl.prism", "agent", {"delay": 36, "deadline": 400}, {"unsafe": "s=9"}),
        ("wlan_dl.0.prism", "opponent", {"deadline": 80}, {"unsafe": "s1=12 & s2=12"}),
        ("zeroconf.prism", "opponent", {"N": 20, "K": 2, "reset": True}, {"unsafe": "l=4 & ip=1"}),
        ("zeroconf.prism", "agent", {"N": 1000, "K": 2, "reset": False}, {"unsafe": "l=4 & ip=1"}),
        ("zeroconf_dl.prism", "agent", {"N": 1000, "K": 1, "reset": True, "deadline": 10}, ARRIVAL),
        ("zeroconf_dl.prism", "opponent", {"N": 1000, "K": 1, "reset": False, "deadline": 30}, ARRIVAL),
    ]
]


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def best(function):
    return min(timed(function)[0] for _ in range(REPEATS))


def in_turns(*functions):
    """The best time of each. Taking turns keeps a drift of the machine out of the ratio."""
    return np.min([[timed(function)[0] for function in functions] for _ in range(REPEATS)], axis=0)


def graph_of(folder, query):
    options = {key: query[key] for key in ("unsafe", "goal", "constants", "chooser") if key in query}
    return pj.certify.Graph.from_storm(folder / query["file"], **options)


def solve(graph):
    return pj.certify.solve(dataclasses.replace(graph), 1.0)  # a copy remembers no hash


def storm_risk(path, query):
    """A function that has Storm work out the risk, on a model that is built already."""
    import stormpy

    program = stormpy.instantiate_constants(stormpy.parse_prism_program(path), query["constants"])[0]
    arrives, unsafe = "goal" in query, query["unsafe"]
    wish = "min" if (query["chooser"] == "agent") != arrives else "max"
    event = f"!({unsafe}) U ({query['goal']}) & !({unsafe})" if arrives else f"F {unsafe}"
    formula = stormpy.parse_property(f"P{wish}=? [{event}]", program)
    model = stormpy.build_model(program, [formula])

    def risk():
        result = stormpy.model_checking(model, formula, environment=stormpy.environments.sound())
        return abs(arrives - result.get_value(model.initial_states[0]))

    return risk


def ratio_to_storm(folder, query):
    graph, theirs = graph_of(folder, query), storm_risk(folder / query["file"], query)
    jax.clear_caches()
    first, certificate = timed(lambda: solve(graph))
    ours, storm = in_turns(lambda: solve(graph), theirs)
    assert certificate.certified
    assert certificate.solver_converged
    assert abs(certificate.demand - theirs()) <= 2e-6
    assert certificate.demand_lower <= query.get("value", certificate.demand) <= certificate.demand
    print(
        f"{Path(query['file']).stem:<16}{query['chooser']:<9}{graph.num_states:>8,}{storm:>9.4f}{ours:>9.4f}"
        f"{ours / storm:>7.2f}{first - ours:>9.2f}",
        flush=True,
    )
    return ours / storm


def against_storm(folder, queries):
    print("model           chooser    states  Storm s   ours s  ratio  compile")
    ratios = [ratio_to_storm(folder, query) for query in queries]
    print(f"geometric mean {np.exp(np.mean(np.log(ratios))):.2f}, median {np.median(ratios):.2f}")


def interval_mdp(graph, level, radius):
    """Pursuit against one level, as a DRN file in which each probability may be off by `radius`."""
    choice = (graph.row_state * graph.num_actions + graph.row_action)[graph.edge_row]
    share = level[graph.row_state, graph.row_opponent][graph.edge_row]
    shape = graph.num_states * graph.num_actions, graph.num_states
    laws, unsafe = csr_array((graph.probability * share, (choice, graph.successor)), shape), graph.is_unsafe
    lines, choices = [], 0
    for state in range(graph.num_states):
        lines.append(f"state {state}{' init' * (state in graph.initial)}{' unsafe' * bool(unsafe[state])}")
        rows = range(state * graph.num_actions, (state + 1) * graph.num_actions)
        spans = [slice(*laws.indptr[row : row + 2]) for row in rows]
        offered = [list(zip(laws.indices[span], laws.data[span], strict=True)) for span in spans]
        for action, law in enumerate([law for law in offered if law] or [[(state, 1.0)]]):
            choices += 1
            lines.append(f"\taction {action}")
            # Storm needs a support that no radius can change.
            lines += [
                f"\t\t{to} : [{max(p - radius, 1e-12):.17g}, {min(p + radius, 1):.17g}]" for to, p in law
            ]
    head = "@type: MDP\n@value_type: double-interval\n@parameters\n\n@reward_models\n\n"
    return f"{head}@nr_states\n{graph.num_states}\n@nr_choices\n{choices}\n@model\n" + "\n".join([*lines, ""])


def radii():
    """Storm's sets are boxes and ours are balls, so the answers differ. Its method here is not sound."""
    import stormpy

    stormpy.developer.set_log_level(stormpy.developer.LogLevel.OFF)
    game, sizes, models = pj.envs.Pursuit(), np.linspace(0.001, 0.016, 16), []
    graph, levels = game.graph(), game.chaser_levels([0.6])
    with tempfile.TemporaryDirectory() as folder:
        for radius in sizes:
            (path := Path(folder) / "pursuit.drn").write_text(
                interval_mdp(graph, np.asarray(levels)[0], radius)
            )
            models.append(stormpy.build_model_from_drn[stormpy.Interval](path))
    formula = stormpy.parse_property('Pmin=? [F "unsafe"]')
    against = {"uncertainty_resolution_mode": stormpy.UncertaintyResolutionMode.ROBUST}
    ours, singly, storm = in_turns(
        lambda: pj.certify.solve_batch(graph, 1.0, levels=levels, radii=sizes),
        lambda: [pj.certify.solve(graph, 1.0, levels=levels, radius=radius) for radius in sizes],
        lambda: [stormpy.model_checking(model, formula, **against) for model in models],
    )
    print(
        f"16 radii: a batch {ours:.3f} s, one by one {singly:.3f} s, Storm {storm:.3f} s: {storm / ours:.2f}x"
    )


def random_mdp(states):
    """Two actions, each with three successors anywhere and a small chance of either ending."""
    rng = np.random.default_rng(states)
    state, action, place = np.indices((states, 2, 5)).reshape(3, -1)
    successor = np.where(place < 3, rng.integers(0, states, len(state)), states + place - 3)
    probability = rng.dirichlet([4, 4, 4, 0.5, 2], 2 * states).ravel()
    return pj.certify.Graph.from_edges(state, action, 0, successor, probability, unsafe=[states], initial=[0])


def reuse(folder):
    """The time that a first solve adds, for graphs of growing size in one process."""
    firewire = {"file": "firewire_dl.prism", "unsafe": "s=9"}
    families = {
        "random": [random_mdp(states) for states in (1000, 1020, 1100, 1200, 20_000, 21_000, 22_000, 24_000)],
        "firewire_dl": [
            graph_of(folder, firewire | {"constants": {"delay": 3, "deadline": end}})
            for end in (720, 760, 800, 840)
        ],
    }
    for name, graphs in families.items():
        extra = [timed(lambda g=graph: solve(g))[0] - timed(lambda g=graph: solve(g))[0] for graph in graphs]
        print(name, ", ".join(f"{g.num_states:,}: {s:.2f} s" for g, s in zip(graphs, extra, strict=True)))


def scale():
    """Memory is the peak of the host's arrays. The device's tables are copies of some of those."""
    found = []
    for graph in map(random_mdp, (3000, 30_000, 300_000)):
        solve(graph)
        tracemalloc.start()
        solve(graph)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        found.append((best(lambda graph=graph: solve(graph)), peak))
        times, memory = np.divide(found[-1], found[max(len(found) - 2, 0)])
        print(
            f"{graph}: {found[-1][0]:.3f} s ({times:.1f}x), {peak / 1e6:.0f} MB ({memory:.1f}x)", flush=True
        )


def sweep_seconds(sweep, values, *arrays):
    run = jax.jit(
        lambda values, *arrays: jax.lax.fori_loop(0, SWEEPS, lambda _, v: sweep(v, *arrays), values)
    )
    arguments = jax.device_put((values, *arrays))
    run(*arguments).block_until_ready()
    return best(lambda: run(*arguments).block_until_ready()) / SWEEPS


def sweep_rates(graph):
    """The bare loop holds the same edges as a dense [states, actions, replies, successors] table."""
    rows = Rows.of(graph)
    place = np.arange(graph.num_edges) - graph.row_start[graph.edge_row]
    index = (
        *(part[graph.edge_row] for part in (graph.row_state, graph.row_action, graph.row_opponent)),
        place,
    )
    shape = (graph.num_states, graph.num_actions, graph.num_opponent_actions, rows.width.max())
    successor, probability = np.zeros(shape, np.uint32), np.zeros(shape)
    successor[index], probability[index] = graph.successor, graph.probability

    def bare(values, successor, probability):
        return (probability * values.at[successor].get(mode="promise_in_bounds")).sum(3).max(2).min(1)

    def ours(values, packed, kernel):
        return jnp.concatenate([packed.backup(kernel, values, operators.UP, 0)[0], values[-2:]])

    known = structure.Known(rows.actions == 0, rows.unsafe, rows.actions, rows.actions)
    packed, values = layout.build(rows, known), np.random.default_rng(0).random(graph.num_states)
    base = sweep_seconds(bare, values, successor, probability)
    plain, padded = (
        sweep_seconds(
            ours, np.resize(values, packed.size), packed, packed.kernel(graph.probability, radius, np.float64)
        )
        for radius in (None, 0.01)
    )
    print(
        f"{graph}: bare {graph.num_edges / base:.2g} edges/s; unpadded at {base / plain:.2f} of that rate; "
        f"padded takes {padded / plain:.2f} times as long",
        flush=True,
    )


def main(
    folder: tyro.conf.Positional[Path] = QVBS,
    parts: tuple[str, ...] = ("sweeps", "scale", "radii", "reuse", "nine", "others"),
):
    def sweeps():
        with jax.enable_x64(True):
            sweep_rates(pj.envs.Pursuit().graph())

    known = {
        "nine": lambda: against_storm(folder, json.loads((folder / "expected.json").read_text())),
        "others": lambda: against_storm(folder, OTHERS),
        "reuse": lambda: reuse(folder),
    } | {part.__name__: part for part in (radii, scale, sweeps)}
    solve(random_mdp(10))  # JAX's own start-up is no part of any compilation.
    for part in parts:
        known[part]()


if __name__ == "__main__":
    tyro.cli(main)
