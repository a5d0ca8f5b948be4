"""Model files and saved certificates that once gave a wrong answer or a wrong exit status."""

import dataclasses
from fractions import Fraction

import numpy as np
import pytest

import phasejax as pj
from phasejax.certify import Graph, solve
from phasejax.certify.certificate import sealed
from phasejax.cli import main
from tests.certify.exact import graph_of
from tests.core.random_models import as_drn

COIN = graph_of({(0, 0, 0): {1: 0.75, 2: 0.25}}, unsafe=[2])
MODEL = """mdp
module m
  s : [0..4];
  [] s=0 -> 0.7 : (s'=2) + 0.2 : (s'=3) + 0.1 : (s'=4);
  [] s=1 -> 0.5 : (s'=2) + 0.5 : (s'=3);
endmodule
init s<2 endinit
"""


@pytest.fixture
def read(tmp_path):
    stormpy = pytest.importorskip("stormpy", reason="reading model files needs the storm extra")

    def graph(text, unsafe="s=3", suffix=".prism"):
        path = tmp_path / ("m.drn" if suffix == ".drn" else "m.prism")
        path.write_text(text, encoding="utf-8")
        if suffix == ".jani":
            model = stormpy.parse_prism_program(path).to_jani([])[0]
            stormpy.io.export_jani_to_file(path := path.with_suffix(suffix), model)
        return Graph.from_storm(path, unsafe=unsafe)

    return graph


@pytest.mark.parametrize("suffix", [".prism", ".jani"])
def test_a_sum_that_is_off_by_a_rounding_is_read_and_other_faults_are_still_found(read, suffix):
    certificate = solve(read(MODEL, suffix=suffix))
    assert sorted(certificate.upper[certificate.graph.initial]) == pytest.approx([0.2, 0.5])
    assert "the agent makes the choices; unsafe is s=3" in str(certificate)
    for wrong, words in {"0.5 : (s'=s+9)": "range|bounds", "0.4999 : (s'=3)": "sum"}.items():
        with pytest.raises(ValueError, match=words):
            read(MODEL.replace("0.5 : (s'=3)", wrong), suffix=suffix)


@pytest.mark.parametrize("suffix", [".prism", ".jani", ".drn"])
@pytest.mark.parametrize("written", [["0.333333"] * 3, ["0.166667"] * 6, ["0.000001", "0.999998"]])
def test_rows_rounded_to_six_places_are_rescaled_and_the_certificate_says_so(read, tmp_path, suffix, written):
    branches = " + ".join(f"{chance} : (s'={to})" for to, chance in enumerate(written, 1))
    text = f'dtmc module m s : [0..6]; [] s=0 -> {branches}; endmodule label "bad" = s=1;'
    if suffix == ".drn":
        laws = {0: [dict(enumerate(written, 1))]} | {s: [{s: 1}] for s in range(1, len(written) + 1)}
        text = as_drn("dtmc", laws, [0], {"bad": [1]})
    certificate = solve(read(text, "bad", suffix), 0.5)
    exact = Fraction(written[0]) / sum(map(Fraction, written))
    assert exact <= certificate.demand <= exact * (1 + 1e-9)
    pj.save(tmp_path / "saved", certificate)
    again = pj.load(tmp_path / "saved")
    assert pj.certify.validate(again.graph, again)
    assert "1 row was rescaled" in str(again)


def test_a_sum_of_printed_floats_is_not_called_rescaled(read):
    slip = (1 - 0.8) / 2
    certificate = solve(
        read(MODEL.replace("0.7", "0.8").replace("0.2", repr(slip)).replace("0.1", repr(slip)), "s=4")
    )
    assert certificate.demand == pytest.approx(0.1)
    assert "rescaled" not in str(certificate)


def test_a_deadlock_is_safe_unless_it_is_named(read):
    assert solve(read(MODEL, "false")).demand == 0
    assert solve(read(MODEL, "deadlock")).demand == 1


def test_what_cannot_be_read_soundly_is_named(read):
    for unsafe in ("Pmin=? [F s=3]", "P>0.5 [F s=3]", "filter(forall, s=3, true)"):
        with pytest.raises(ValueError, match="is a property"):
            read(MODEL, unsafe)
    header = "@type: DTMC\n@parameters\n\n@reward_models\n\n@nr_states\n1\n@nr_choices\n1\n@model\n"
    with pytest.raises(ValueError, match="no initial state"):
        read(header + "state 0 bad\n\taction 0\n\t\t0 : 1\n", "bad", ".drn")


def test_a_recheck_ignores_no_option(tmp_path, capsys):
    pj.save(tmp_path, solve(COIN, 0.5))
    for option in (["--max-risk", "0.1"], ["--floor", "0"], ["--player", "0"]):
        assert main(["certify", str(tmp_path), *option]) == 2
        assert f"{option[0]} does not apply" in capsys.readouterr().err


def test_a_recheck_confirms_infeasible(tmp_path, capsys):
    honest, high = solve(COIN, 0.1), np.array([0.9, 0, 1])
    pj.save(tmp_path, honest)
    assert main(["certify", str(tmp_path)]) == 1
    claim = {"lower": high, "upper": high, "demand": 0.9, "demand_lower": 0.9, "max_risk": 0.5}
    pj.save(tmp_path, sealed(dataclasses.replace(honest, **claim)))
    assert main(["certify", str(tmp_path), "--json"]) == 3
    assert "again gives certified" in capsys.readouterr().out


def test_a_crash_does_not_exit_as_infeasible(tmp_path, monkeypatch, capsys):
    def fail(*_, **__):
        raise MemoryError

    pj.save(tmp_path, COIN)
    monkeypatch.setattr(pj.certify, "solve", fail)
    assert main(["certify", str(tmp_path)]) == 3
    assert "MemoryError" in capsys.readouterr().err
