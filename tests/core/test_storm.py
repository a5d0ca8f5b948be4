import json
from pathlib import Path

import numpy as np
import pytest

from phasejax.certify import Graph, solve, validate
from phasejax.core import edges

stormpy = pytest.importorskip("stormpy", reason="reading model files needs the storm extra")
QVBS = Path(__file__).parents[3] / "shared" / "reference" / "qvbs"
MODEL = """mdp
const double p;
module bridge
  s : [0..2] init 0;
  [wade] s=0 -> p : (s'=1) + 1-p : (s'=2);
  [swim] s=0 -> 0.25 : (s'=1) + 0.75 : (s'=2);
  [] s>0 -> true;
endmodule
label "wet" = s=1;
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "bridge.prism").write_text(MODEL)
    return tmp_path / "bridge.prism"


@pytest.mark.skipif(not QVBS.is_dir(), reason="the benchmark models are not in ../shared/reference/qvbs")
@pytest.mark.parametrize("index", range(9))
def test_published_values_lie_between_the_bounds(index):
    query = json.loads((QVBS / "expected.json").read_text())[index]
    graph = Graph.from_storm(
        QVBS / query["file"], **{key: query[key] for key in ("unsafe", "constants", "chooser")}
    )
    certificate = solve(graph, 1.0)
    assert certificate.demand_lower <= query["value"] <= certificate.demand
    assert certificate.demand - certificate.demand_lower <= 1e-6 * query["value"]
    assert certificate.solver_converged
    assert validate(graph, certificate)


def test_every_format_and_spelling_gives_one_graph(model):
    program = stormpy.instantiate_constants(stormpy.parse_prism_program(model), {"p": 0.125})[0]
    stormpy.io.export_to_drn(stormpy.build_model(program), model.with_suffix(".drn"))
    stormpy.io.export_to_umb(stormpy.build_model(program), model.with_suffix(".umb"))
    stormpy.io.export_jani_to_file(model.with_suffix(".jani"), program.to_jani([])[0])
    graphs = [
        Graph.from_storm(model, unsafe=text, constants={"p": 0.125}) for text in ("wet", '"wet"', "s=1")
    ]
    graphs += [
        Graph.from_storm(model.with_suffix(suffix), unsafe="wet") for suffix in (".drn", ".umb", ".jani")
    ]
    for graph in graphs:
        assert solve(graph).demand == pytest.approx(0.125)
        np.testing.assert_array_equal(np.sort(graph.probability), np.sort(graphs[0].probability))
    against = Graph.from_storm(model, unsafe="wet", constants={"p": 0.125}, chooser="opponent")
    assert solve(against).demand == pytest.approx(0.25)
    assert "chooser" in validate(against, solve(graphs[0])).reason


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (MODEL, {"unsafe": '"wte"'}, "unknown label 'wte'. Did you mean 'wet'"),
        (MODEL, {"unsafe": "dry"}, "unknown label.*wet"),
        (MODEL, {"constants": {}}, "needs a value .*: p"),
        (MODEL, {"constants": {"p": 0.1, "q": 1}}, "'q' is not an open constant"),
        (MODEL, {"chooser": "nature"}, "unknown chooser"),
        (MODEL.replace("0.75", "0.5"), {}, "sum"),
        (MODEL.replace("(s'=2)", "(s'=3)"), {}, "bounds|range"),
        (MODEL.replace("endmodule", ""), {}, "bridge.prism"),
        (MODEL.replace("mdp", "ctmc"), {}, "CTMC|Markovian"),
    ],
)
def test_a_bad_model_or_question_is_named(model, text, options, words, capfd):
    model.write_text(text)
    with pytest.raises(ValueError, match=words):
        Graph.from_storm(model, **{"unsafe": "wet", "constants": {"p": 0.1}} | options)
    assert not capfd.readouterr().out


def test_exploration_stops_at_the_size_limit(model, monkeypatch):
    monkeypatch.setattr(edges, "MAX_STATES", 100)
    model.write_text("dtmc\nmodule m\n x : [0..1000000000];\n [] x<1000000000 -> (x'=x+1);\nendmodule\n")
    with pytest.raises(ValueError, match="too large"):
        Graph.from_storm(model, unsafe="x<0")
