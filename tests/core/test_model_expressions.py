"""What the expressions of a model file mean, against plain Python."""

import json
import math
import random
import re
from fractions import Fraction

import numpy as np
import pytest

from phasejax.core.graph import Graph
from phasejax.core.model_files import operators
from tests.core.random_models import Model, as_drn, laws_of, summary

pytest.importorskip("stormpy", reason="reading model files needs the storm extra")


@pytest.fixture
def read(tmp_path):
    def graph(text, unsafe, suffix=".prism", **constants):
        (tmp_path / f"m{suffix}").write_text(text, encoding="utf-8")
        return Graph.from_storm(tmp_path / f"m{suffix}", unsafe=unsafe, constants=constants)

    return graph


def risk(graph, steps=5):
    """Of a chain."""
    values = graph.is_unsafe.astype(float)
    for _ in range(steps):
        after = np.add.reduceat(graph.probability * values[graph.successor], graph.row_start[:-1])
        values = np.where(graph.is_unsafe, 1, after)
    return values[graph.initial].max()


def jump(to, *, rest="", after="", span=300):
    """With probability 1/4, x goes from 1 to `to`."""
    return f"""dtmc
module m
  x : [-{span}..{span}] init 1;
  hit : bool;
  [] x=1 -> 0.25 : (x'={to}) + 0.75 : (x'=2);
  {rest}
endmodule
{after}
"""


@pytest.mark.parametrize("seed", range(40))
def test_a_random_model_is_the_one_that_python_explores(read, seed):
    model = Model(random.Random(seed))
    files = {".prism": model.prism(), ".jani": model.jani()}
    try:
        laws, initial, unsafe = model.explored()
    except ArithmeticError:
        for suffix, text in files.items():
            with pytest.raises(ValueError, match=r"in a reachable state|initial states"):
                read(text, model.unsafe.prism, suffix)
        return
    graphs = [read(text, model.unsafe.prism, suffix) for suffix, text in files.items()]
    if unsafe:
        graphs.append(read(as_drn(model.type, laws, initial, {"bad": unsafe}), "bad", ".drn"))
    for graph in graphs:
        assert summary(*laws_of(graph)) == pytest.approx(summary(laws, initial, unsafe), rel=1e-9)


TRUE_AT = [
    (-4, "mod(x, 4) = 0"),
    (-7, "x % 4 = 1 & x < 0"),
    (-6, "x < 0 & mod(x, -3) = 0"),
    (3, "x / 30 <= 0.1 & x > 2"),
    (10, "floor(x * 0.1) = 1"),
    (49, "floor(x * (1/49)) = 1"),
    (7, "x / 2 = 3.5"),
    (-5, "round(x / 2) = -2 & ceil(x / 2) = -2 & floor(x / 2) = -3"),
    (4, "pow(-3, x) = 81"),
    (-3, "-x^2 = 9"),
    (-2, "pow(2, x) = 0.25"),
    (128, "x > 0 & floor(log(x, 2)) = 7"),
    (0, "!x > 0"),
    (0, "!(x = 0 | false => false | x > 0)"),
    (5, "x = 5 <=> x > 0 | true"),
    (0, "x = 0 | 6 / x > 7"),
    (0, "min(1, 2 / x) = 1 & x < 1"),
    (0, "max(0, 1 - 3 * (2 / x)) = 0 & 1 / (1 + 2 / x) = 0"),
    (0, "-1 / x < -99 & !(x / x > 0) & !(x / x <= 0) & x / x != 1"),
    (0, "max(-7, log(x, 2)) = -7"),
    (3, "x * 0.1 <= 0.3 & x / 3 = +1 & x > 2.5"),
    (5, "exactlyOneOf(x > 4, x > 9) & func(max, x, 1, 2) = 5"),
]
ONLY_A_TABLE_DECIDES = [
    (243, "x > 0 & floor(log(x, 3)) = 5"),
    (3, "x / 10 < 0.30000000000000004 & x > 2"),
    (40, "x > 2 & pow(3, x) + 1 > pow(3, x)"),
    (43, f"x > 2 & mod(pow(3, x), 1000) = {3**43 % 1000}"),
]


@pytest.mark.parametrize(("value", "condition"), TRUE_AT + ONLY_A_TABLE_DECIDES)
def test_a_condition_means_the_same_in_every_place(read, value, condition):
    of_a_constant = re.sub(r"\bx\b", "k", condition)
    places = [
        (jump(value), condition),
        (jump(value, after=f'label "l" = {condition};'), "l"),
        (jump(value, rest="[] x!=1 & f -> (hit'=true);", after=f"formula f = {condition};"), "hit"),
        (jump(value, rest=f"[] x!=1 -> (hit'={condition});"), "hit"),
        (
            jump(
                value, rest=f"[] x!=1 -> ({condition} ? 1 : 0) : (hit'=true) + ({condition} ? 0 : 1) : true;"
            ),
            "hit",
        ),
        (jump(value, after=f"const bool c = {of_a_constant}; const k = {value};"), f"c & x={value}"),
    ]
    assert [risk(read(*place)) for place in places] == [0.25] * len(places)


@pytest.mark.parametrize(("value", "condition"), TRUE_AT)
def test_a_wide_range_needs_no_table(read, value, condition):
    assert risk(read(jump(value, span=10**6), condition)) == 0.25


@pytest.mark.parametrize(("value", "condition"), ONLY_A_TABLE_DECIDES)
def test_what_floats_cannot_decide_in_a_wide_range_is_refused(read, value, condition):
    with pytest.raises(ValueError, match=r"too close|overflows"):
        read(jump(value, span=10**6), condition)


def test_random_models_are_right_or_refused_without_tables(read, monkeypatch):
    monkeypatch.setattr(operators, "tabulated", lambda term: None)
    compared = 0
    for seed in range(100, 120):
        model = Model(random.Random(seed))
        try:
            graph = read(model.prism(), model.unsafe.prism)
        except ValueError:
            continue
        assert summary(*laws_of(graph)) == pytest.approx(summary(*model.explored()), rel=1e-9)
        compared += 1
    assert compared >= 10


@pytest.mark.parametrize(
    ("unsafe", "expected"),
    [
        ('x=3 | x=2 & "low"', 0.25),
        ('"low" & x=2 | x=3', 0.25),
        ('!"low" & x=3 | false', 0.25),
        ('!(x>1 => "low" | x=2)', 0.25),
        ('("low" ? 0 : x) = 3', 0.25),
        ('"deadlock" & x>2', 0.25),
        ('"deadlock" & x=1', 0),
        ('!"init" & x>0 & x!=2', 0.25),
        ("low | x=3", 0.25),
    ],
)
def test_labels_and_comparisons_bind_as_in_prism(read, unsafe, expected):
    assert risk(read(jump(3, after='label "low" = x<0;'), unsafe)) == expected


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("[] x=3 -> (x'=x/2);", "line 6: .* x is given a value that is not a whole number"),
        ("[] x=3 -> (x'=x*200);", "line 6: .* x leaves its range, -300 to 300"),
        ("[] floor(1/(x-3)) > 0 -> true;", "line 6: .* division by zero"),
        ("[] min(1, (x-3)/(x-3)) = 1 -> true;", "division by zero"),
        ("[] x=3 -> 1/(x-3) : true;", "division by zero"),
        ("[] 2*x^2^3 = 1 -> true;", "add parentheses"),
        ("[] mod(7, x-3) = 0 & x>2 -> true;", "mod.* b = 0"),
        ("[] x=3 & mod(7, -x) = 1 -> true;", "mod.* negative b"),
        ("[] log(x-4, 2) > 0 & x>2 -> true;", "log has an argument that is not positive"),
        ("[] x=3 & pow(-x, 0.5) > 0 -> true;", "root of a negative number"),
        ("[] x=9 => x=8 => x=7 -> true;", "add parentheses"),
        ("[] x*3%2 = 1 -> true;", "add parentheses"),
        ("[] 2^x^2 = 1 -> true;", "add parentheses"),
        ("[] x=3 -> x/2 : true + 1-x/2 : (x'=0);", "negative"),
        ("[] x=3 -> x/10 : true + 0.5 : (x'=0);", "do not sum to 1"),
        ("[] x + 1 -> true;", "line 6: expected a condition"),
        ("[] y=1 -> true;", "line 6: 'y' is not a variable"),
        ("[] x=3 -> (x'=1)", "line 7: expected ';'"),
    ],
)
def test_what_has_no_certain_value_is_refused_by_name(read, rest, words):
    with pytest.raises(ValueError, match=words):
        read(jump(3, rest=rest), "hit")


def test_a_fault_that_play_never_meets_does_no_harm(read):
    rest = """[] x=9 -> 0.5 : (x'=1/0);
      [] x=3 -> (x'=(x+5)/2);
      [] x=4 -> 1-0.1*(x+6) : (x'=1000) + 0.1*(x+6) : (hit'=true);
      [blocked] true -> (x'=1000);"""
    graph = read(jump(3, rest=rest, after="module other [blocked] false -> true; endmodule"), "hit")
    assert (graph.num_states, risk(graph)) == (5, 0.25)


@pytest.mark.parametrize(
    ("chance", "value"),
    [
        ("pow(0.5, x+0.5)", 0.5**1.5),
        ("log(x+1, 10)", math.log10(2)),
        ("1/pow(10, 20)", 1e-20),
        ("1 - sure", 1e-20),
        ("mod(-4*x, 4) + 0.1", 0.1),
    ],
)
def test_a_probability_may_use_any_function(read, chance, value):
    branches = f"0.7*({chance}) : (x'=2) + 0.3*({chance}) : (x'=3) + 1-({chance}) : (x'=4)"
    text = f"dtmc const double sure; module m x : [1..4]; [] x=1 -> {branches}; endmodule"
    graph = read(text, "x=2 | x=3", sure=1 - Fraction(1, 10**20))
    assert risk(graph) == pytest.approx(value, rel=1e-12, abs=0)


def test_the_initial_states_are_those_that_meet_the_condition(read):
    text = "dtmc module m x : [-9..9]; [] true -> true; endmodule init mod(x, 4)=0 | x/2=3.5 endinit"
    graph = read(text, "x<0")
    assert (len(graph.initial), len(graph.unsafe)) == (len([-8, -4, 0, 4, 7, 8]), 2)


def test_a_renamed_module_has_its_own_variables_constants_and_formulas(read):
    text = """dtmc const A=1; const B=3; formula go = mod(x-4, 4) < A;
    module m x : [0..A]; [] go -> (x'=x+1); endmodule
    module n = m [x=y, A=B] endmodule"""
    assert read(text, '"deadlock"').num_states == 2 * 4


def test_a_formula_that_a_renaming_brings_in_must_have_one_reading(read):
    text = """dtmc formula f = {}; formula g = {};
    module m x : [0..2]; [] x=0 & f -> 0.25 : (x'=2) + 0.75 : (x'=1); endmodule
    module n = m [x=y, {}] endmodule"""
    assert risk(read(text.format("x<1", "y<1", "f=g"), "y=2")) == 0.25
    assert risk(read(text.format("y=0", "x=0", "y=x, f=g"), "y=2")) == 0.125
    with pytest.raises(ValueError, match="the formula g comes of a renaming"):
        read(text.format("y=0", "x=1", "y=x, f=g"), "y=2")
    with pytest.raises(ValueError, match="x is renamed twice"):
        read(text.format("true", "true", "x=z"), "z=2")


@pytest.mark.parametrize("ending", [' // the "wet" one', "// wet", "\xa0"])
def test_nothing_after_a_label_in_drn_hides_it(read, ending):
    text = as_drn(
        "dtmc", {0: [{1: 0.25, 2: 0.75}], 1: [{1: 1}], 2: [{2: 1}], 3: [{3: 1}]}, [0], {"bad": [1, 3]}
    )
    assert risk(read(text.replace("1 bad", "1 bad" + ending), "bad", ".drn")) == 0.25


def test_a_long_generated_expression_is_read(read):
    assert risk(read(jump("+".join(["x"] * 1200), span=2000), "x=1200")) == 0.25


def coin(name, assignments, **more):
    side = {"name": "side", "initial-value": 0}
    side["type"] = {"kind": "bounded", "base": "int", "lower-bound": 0, "upper-bound": 2}
    ends = [
        {"location": "l", "probability": {"exp": 0.25}, "assignments": assignments},
        {"location": "l", "probability": {"exp": 0.75}, "assignments": [{"ref": "side", "value": 1}]},
    ]
    edge = {"location": "l", "guard": {"exp": {"op": "=", "left": "side", "right": 0}}, "destinations": ends}
    places = {"locations": [{"name": "l"}], "initial-locations": ["l"]}
    return {"name": name, "variables": [side], "edges": [edge]} | places | more


def jani(*automata, **more):
    system = {"elements": [{"automaton": each["name"]} for each in automata]}
    return json.dumps(
        {"jani-version": 1, "name": "m", "type": "dtmc", "automata": automata, "system": system} | more
    )


def test_a_local_variable_is_named_with_its_automaton_if_need_be(read):
    one, two = (coin(name, [{"ref": "side", "value": 2}]) for name in ("one", "two"))
    assert risk(read(jani(one), "side=2", ".jani")) == 0.25
    assert risk(read(jani(one, two), "one.side=2 & two.side=1", ".jani")) == 0.25 * 0.75
    with pytest.raises(ValueError, match="local to several automata"):
        read(jani(one, two), "side=2", ".jani")


@pytest.mark.parametrize("label", ["goal reached", "a[1]", "F", "deadlock", "glätte"])
def test_any_label_of_the_file_can_be_named(read, label):
    values = [{"ref": label, "value": {"op": "=", "left": "side", "right": 2}}]
    automaton = coin(
        "one", [{"ref": "side", "value": 2}], locations=[{"name": "l", "transient-values": values}]
    )
    flag = {"name": label, "type": "bool", "transient": True, "initial-value": False}
    drn = as_drn("dtmc", {0: [{1: 0.25, 2: 0.75}], 1: [{1: 1}], 2: [{2: 1}]}, [0], {f'"{label}"': [1]})
    files = {".jani": jani(automaton, variables=[flag]), ".drn": drn}
    files[".prism"] = jump(3, after=f'label "{label}" = x=3;')
    for suffix, text in files.items():
        assert [risk(read(text, unsafe, suffix)) for unsafe in (label, f'"{label}" & true')] == [0.25] * 2


def test_arrays_and_levels_of_assignment(read):
    def model(index):
        cell = {"op": "aa", "exp": "cells", "index": {"op": "+", "left": "side", "right": index}}
        doubled = {"op": "abs", "exp": {"op": "*", "left": cell, "right": 2}}
        steps = [{"ref": cell, "value": -1}, {"ref": "side", "value": doubled, "index": 1}]
        cells = {"name": "cells", "type": {"kind": "array", "base": "int"}}
        return jani(
            coin("one", steps), variables=[cells | {"initial-value": {"op": "av", "elements": [0, 0]}}]
        )

    assert risk(read(model(1), "side=2", ".jani")) == 0.25
    with pytest.raises(ValueError, match=r"index .*out of range"):
        read(model(2), "side=2", ".jani")


def op(sign, left, right):
    return {"op": sign, "left": left, "right": right}


def array(*elements):
    return {"op": "av", "elements": list(elements)}


def at(exp, *indices):
    return at({"op": "aa", "exp": exp, "index": indices[0]}, *indices[1:]) if indices else exp


def two_steps(variable, *, first=(), values=(), guard=True, last=2, starts=("l",)):
    """With probability 1/4, `first` leads to a location with `values`. There, `guard` sets side to `last`."""
    automaton = coin("one", [{"ref": ref, "value": value} for ref, value in first])
    automaton["edges"][0]["destinations"][0]["location"] = "k"
    end = {"location": "l", "assignments": [{"ref": "side", "value": last}]}
    automaton["edges"].append({"location": "k", "guard": {"exp": guard}, "destinations": [end]})
    automaton["locations"].append(
        {"name": "k", "transient-values": [{"ref": r, "value": v} for r, v in values]}
    )
    return jani(automaton | {"initial-locations": starts}, variables=[variable])


def transient(kind, start):
    return {"name": "t", "type": kind, "transient": True, "initial-value": start}


@pytest.mark.parametrize(
    ("kind", "start", "value", "guard"),
    [
        ("bool", False, True, "t"),
        ("int", 0, 2, op("=", "t", 2)),
        ("real", 0, op("*", 3, op("+", "side", 0.1)), op("=", "t", 0.3)),
        ({"kind": "array", "base": "int"}, array(0), array(1, 2), op("=", at("t", 1), 2)),
    ],
)
def test_a_guard_sees_the_transient_values_of_a_location(read, kind, start, value, guard):
    for starts, expected in ((["l"], 0.25), (["l", "k"], 1)):
        text = two_steps(transient(kind, start), values=[("t", value)], guard=guard, starts=starts)
        graph = read(text, "side=2", ".jani")
        assert (risk(graph), len(graph.initial)) == (expected, len(starts))


def test_a_transient_value_that_cannot_be_seen_is_refused(read):
    with pytest.raises(ValueError, match="t is transient and set only on edges"):
        read(two_steps(transient("bool", False), first=[("t", True)]), "t", ".jani")
    with pytest.raises(ValueError, match="JANI resets before a step"):
        read(two_steps(transient("int", 0), values=[("t", 2)], last="t"), "side=2", ".jani")


@pytest.mark.parametrize(
    ("start", "ref", "value", "last", "beyond"),
    [
        (array(0), "q", array(0, 1, 2), [2], [3]),
        (array(2, 2, 2), "q", array(2), [0], [1]),
        (
            array(),
            "q",
            {"op": "ite", "if": op("=", "side", 0), "then": array(2), "else": array(0, 0)},
            [0],
            [1],
        ),
        (array(array(0), array(0, 0)), at("q", op("+", "side", 1), 1), 2, [1, 1], [0, 1]),
        (array(array(0), array(0)), at("q", "side"), array(1, 2), [0, 1], [1, 1]),
    ],
)
def test_an_array_has_the_length_that_it_was_last_given(read, start, ref, value, last, beyond):
    kind = "int"
    for _ in last:
        kind = {"kind": "array", "base": kind}
    variable = {"name": "q", "type": kind, "initial-value": start}
    within, outside = (
        two_steps(variable, first=[(ref, value)], last=at("q", *each)) for each in (last, beyond)
    )
    assert risk(read(within, "side=2", ".jani")) == 0.25
    with pytest.raises(ValueError, match="index is out of range"):
        read(outside, "side=2", ".jani")


def test_a_jani_graph_keeps_the_floats_that_saved_certificates_have(read):
    text = jani(coin("one", [])).replace("0.25", json.dumps(op("/", 2.0, 5.0))).replace("0.75", "0.6")
    assert 0.4 in read(text, "side=2", ".jani").probability
