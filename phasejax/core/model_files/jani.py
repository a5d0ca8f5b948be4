"""Reads a model in the JANI format, and writes it out again for Storm with every variable global."""

import collections
import dataclasses
import json
import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from phasejax.core.model_files import commands, syntax, terms
from phasejax.core.model_files.commands import Alarms, Assignment, Constants, placed
from phasejax.core.model_files.operators import ONE, ZERO, make, required, whole
from phasejax.core.model_files.syntax import Tree
from phasejax.core.model_files.terms import Term, constant

_SIGNS = {"&": "∧", "|": "∨", "!": "¬", "!=": "≠", "<=": "≤", ">=": "≥"}
_BINARY = {"∧": "&", "∨": "|", "⇒": "=>", "≠": "!=", "≤": "<=", "≥": ">=", "%": "mod"} | {
    name: name for name in ("=", "<", ">", "+", "-", "*", "/", "pow", "log", "min", "max")
}
_UNARY = {"¬": "!", "floor": "floor", "ceil": "ceil", "sin": "sin", "cos": "cos"}
_KINDS = {"int": int, "real": float, "bool": bool}

Json = dict[str, Any]
Value = Any
"""A term, or a list of values for an array."""
Scope = collections.ChainMap[Any, Any]
"""Values by name, and functions with their scopes by ("call", name)."""


class JaniModel:
    def __init__(self, contents: bytes, given: Mapping[str, str]) -> None:
        try:
            self._model = model = json.loads(contents, parse_float=syntax.number)
        except ValueError as error:
            raise ValueError(f"the file is not valid JSON: {error}") from None
        commands.check_type(model["type"])
        declared = model.get("constants", [])
        self.constants = Constants(given, [each["name"] for each in declared if "value" not in each])
        self._variables: list[Json] = []
        self._transient: dict[Term, str] = {}
        self._named: dict[str, list[Value]] = collections.defaultdict(list)
        self._scope = self._with_functions(collections.ChainMap(), model)
        for each in declared:
            with placed(f"the constant {each['name']}"):
                value = _value(each["value"], self._scope) if "value" in each else None
            if not isinstance(value, list):
                value = self.constants.term(each["name"], _kind(each["type"]), value)
            self._scope[each["name"]] = value
        self._declare(model, self._scope)
        by_name = {each["name"]: each for each in model["automata"]}
        self._automata = []
        for element in model["system"]["elements"]:
            automaton = by_name[element["automaton"]]
            scope = self._with_functions(self._scope.new_child(), automaton)
            for name, value in self._declare(automaton, scope).items():
                self._named[name].append(value)
                self._named[f"{automaton['name']}.{name}"].append(value)
            self._automata.append((automaton, scope))
        self._locations = [
            [self._location(each, scope) for each in automaton["locations"]]
            for automaton, scope in self._automata
        ]
        ends = [end for each in model["automata"] for edge in each["edges"] for end in edge["destinations"]]
        self._last_level = max(
            [a.get("index", 0) for end in ends for a in end.get("assignments", [])], default=0
        )
        self.labels = {name for term, name in self._transient.items() if term.kind is bool}

    def meaning(self, word: Tree) -> Term:
        name = word[1] if isinstance(word, tuple) else word
        found = [self._scope[name]] if name in self._scope else self._named.get(name, [])
        if len(found) > 1:
            raise ValueError(
                f"{name} is local to several automata; write AUTOMATON.{name.rpartition('.')[2]}"
            )
        if not found:
            raise ValueError(f"{name!r} is not a variable or a constant")
        return _scalar(found[0])

    def restated(self, conditions: list[Tree], alarms: Alarms) -> str:
        """The model, with a property for each condition; of two, also "the second until the first"."""
        model, variables, automata = self._model, [], []
        for index, (automaton, scope) in enumerate(self._automata):
            alarm, name = f"alarm{index}", automaton["name"]
            edges = [
                self._edge(f"edge {number} of {name}", edge, scope, alarms, alarm)
                for number, edge in enumerate(automaton["edges"])
            ]
            if any(a["ref"] == alarm for e in edges for d in e["destinations"] for a in d["assignments"]):
                variables.append({"name": alarm, "type": "int", "initial-value": 0})
            automata.append(
                {"name": f"automaton{index}", "locations": self._locations[index], "edges": edges}
                | {"initial-locations": automaton["initial-locations"]}
            )
        with placed("restrict-initial"):
            restrictions = [
                _term(owner["restrict-initial"]["exp"], scope)
                for owner, scope in ((model, self._scope), *self._automata)
                if "restrict-initial" in owner
            ]
            initial = commands.initial_states(make("&", constant(True), *restrictions))
        elements = [
            each | {"automaton": a["name"]}
            for each, a in zip(model["system"]["elements"], automata, strict=True)
        ]
        query = {"op": "filter", "fun": "values", "states": {"op": "initial"}}
        # Storm stops exploring at an expression that holds, but not at a bare true.
        asked = [_json(("=", 0, 0) if code is True else code) for code in conditions]
        if len(asked) == 2:
            asked.append({"op": "Pmax", "exp": {"op": "U", "left": asked[1], "right": asked[0]}})
        return json.dumps(
            {key: model[key] for key in ("name", "type", "actions") if key in model}
            | {
                "jani-version": int(model["jani-version"]),
                "features": ["derived-operators", "arrays", "trigonometric-functions"],
                "constants": [
                    {"name": name, "type": "real"} | ({} if code is None else {"value": _json(code)})
                    for name, code in self.constants.definitions.items()
                ],
                "variables": variables + self._variables,
                "restrict-initial": {"exp": _json(initial)},
                "automata": automata,
                "system": model["system"] | {"elements": elements},
                "properties": [
                    {"name": f"c{index}", "expression": query | {"values": each}}
                    for index, each in enumerate(asked)
                ],
            },
            ensure_ascii=False,
        )

    def _with_functions(self, scope: Scope, owner: Json) -> Scope:
        scope.update({("call", each["name"]): (each, scope) for each in owner.get("functions", [])})
        return scope

    def _declare(self, owner: Json, scope: Scope) -> dict[str, Value]:
        found: dict[str, Value] = {}
        for variable in owner.get("variables", []):
            name, transient = variable["name"], variable.get("transient", False)
            if name in scope.maps[0]:
                raise ValueError(f"{name} is declared twice")
            alias = f"v{len(self._variables)}_{re.sub('[^0-9A-Za-z]', '_', name)}"
            with placed(f"the variable {name}"):
                start = _value(variable["initial-value"], scope) if "initial-value" in variable else None
                value, kind, initial = _declared(alias, name, variable["type"], start, scope)
            if transient and kind == "bool":
                value.code = self._flag(initial)
            else:
                written = {"name": alias, "type": kind, "transient": transient}
                self._variables.append(written | ({} if initial is None else {"initial-value": initial}))
            if transient and isinstance(value, Term):
                self._transient[value] = name
            scope[name] = found[name] = value
        return found

    def _flag(self, initial: bool) -> Tree:
        """A transient truth value, kept as 0 or 1. Storm takes a Boolean one for a label, and no operand."""
        name = f"flag{len(self._variables)}"
        self._variables.append(
            {"name": name, "type": "int", "transient": True, "initial-value": int(initial)}
        )
        return ("=", name, 1)

    def _location(self, location: Json, scope: Scope) -> Json:
        values = []
        with placed(f"the location {location['name']}"):
            for each in location.get("transient-values", []):
                for name, target, value, _ in _assignments(each, scope):
                    value = commands.in_range(commands.typed(value, target.kind, name), target, name)
                    values.append(_stored(target.code, value.code))
                    if value.fault is not False:  # It matters only where the variable is read.
                        values.append(_stored(flag := self._flag(False), value.fault))
                        target.fault = terms.joined("|", target.fault, flag)
                        target.reasons |= value.reasons
        return {"name": location["name"], "transient-values": values}

    def _edge(self, place: str, edge: Json, scope: Scope, alarms: Alarms, alarm: str) -> Json:
        if "rate" in edge:
            raise ValueError(f"{place} has a rate, which a DTMC or an MDP cannot have")
        with placed(place):
            branches = []
            for destination in edge["destinations"]:
                made = [a for given in destination.get("assignments", []) for a in _assignments(given, scope)]
                # A transient value that no later level can read is a reward.
                made = [a for a in made if a.target not in self._transient or a.level < self._last_level]
                branches.append((_term(destination.get("probability", {"exp": 1})["exp"], scope), made))
            enabled = _term(edge.get("guard", {"exp": True})["exp"], scope)
            guard, done = alarms.command(place, enabled, branches)
        destinations = []
        for destination, (_, made), branch in zip(edge["destinations"], branches, done, strict=True):
            triples = [(a.target.code, code, a.level) for a, code in zip(made, branch.values, strict=True)]
            triples += [(alarm, code, level) for level, code in branch.alarms.items()]
            destinations.append(
                {
                    "location": destination["location"],
                    "probability": {"exp": _json(branch.probability)},
                    "assignments": [_stored(ref, code) | {"index": level} for ref, code, level in triples],
                }
            )
        kept = {key: edge[key] for key in ("location", "action") if key in edge}
        return kept | {"guard": {"exp": _json(guard)}, "destinations": destinations}


def _stored(target: Tree, value: Tree) -> Json:
    if isinstance(target, tuple) and target[0] == "=":
        target, value = target[1], terms.chosen(value, 1, 0)
    return {"ref": _json(target), "value": _json(value)}


def _kind(declared: Any) -> type:
    name = declared if isinstance(declared, str) else declared["base"]
    if not isinstance(name, str) or name not in _KINDS:
        raise ValueError(f"the type {name} is not supported")
    return _KINDS[name]


def _declared(code: Tree, name: str, declared: Any, start: Value, scope: Scope) -> tuple[Value, Any, Any]:
    """A variable's value in expressions, and its type and initial value for Storm."""
    if isinstance(declared, dict) and declared["kind"] == "array":
        if not isinstance(start, list) or not start:
            raise ValueError("an array needs an initial value, which gives its length")
        parts = [
            _declared(("aa", code, i), name, declared["base"], each, scope) for i, each in enumerate(start)
        ]
        values, kinds, initials = map(list, zip(*parts, strict=True))
        return values, {"kind": "array", "base": kinds[0]}, {"op": "av", "elements": initials}
    kind = _kind(declared)
    term, written = terms.variable(code, kind), "real" if kind is float else declared
    if kind is int and isinstance(declared, dict):
        ends = {key: _term(declared[key], scope) for key in ("lower-bound", "upper-bound") if key in declared}
        term = commands.bounded(code, name, ends.get("lower-bound"), ends.get("upper-bound"))
        bounds = {"lower-bound": term.low, "upper-bound": term.high}
        written = {"kind": "bounded", "base": "int"} | {key: bounds[key] for key in ends}
    return term, written, None if start is None else _json(commands.initial_value(_scalar(start), term, name))


def _assignments(given: Json, scope: Scope) -> list[Assignment]:
    def reference(ref: Any) -> tuple[str, Value, Term]:
        """The variable's name, the part of it that is meant, and a condition on the indices."""
        if isinstance(ref, str):
            return ref, _value(ref, scope), constant(True)
        name, array, valid = reference(ref["exp"])
        index = whole(_term(ref["index"], scope), "an index")
        return name, _pointed(array[0], index.code, _depth(ref)), make("&", valid, _inside(index, array))

    def paired(target: Value, value: Value) -> list[Assignment]:
        if not isinstance(target, list):
            if target.operator != "variable":
                raise ValueError(f"{name} is not a variable")
            value = required(_scalar(value), valid, f"an index of {name} is out of range")
            return [Assignment(name, target, value, int(given.get("index", 0)))]
        if not isinstance(value, list) or len(value) != len(target):
            raise ValueError(f"the array {name} changes its length, which is not supported")
        return [each for pair in zip(target, value, strict=True) for each in paired(*pair)]

    name, target, valid = reference(given["ref"])
    return paired(target, _value(given["value"], scope))


def _depth(ref: Any) -> int:
    return 0 if isinstance(ref, str) else 1 + _depth(ref["exp"])


def _pointed(value: Value, index: Tree, depth: int) -> Value:
    """The elements in `value`, with `index` in the place of their index number `depth`, counted from 1."""

    def moved(code: Tree) -> tuple[Tree, int]:
        if isinstance(code, str):
            return code, 0
        array, outer = moved(code[1])
        return ("aa", array, index if outer + 1 == depth else code[2]), outer + 1

    if isinstance(value, list):
        return [_pointed(each, index, depth) for each in value]
    return dataclasses.replace(value, code=moved(value.code)[0])


def _inside(index: Term, array: list[Value]) -> Term:
    return make("&", make(">=", index, ZERO), make("<", index, constant(len(array))))


def _scalar(value: Value) -> Term:
    if not isinstance(value, Term):
        raise ValueError("expected a number or a condition, but found an array")
    return value


def _term(expression: Any, scope: Scope) -> Term:
    return _scalar(_value(expression, scope))


def _value(expression: Any, scope: Scope) -> Value:
    if isinstance(expression, int | Fraction):
        return constant(expression)
    if isinstance(expression, str):
        if expression not in scope:
            raise ValueError(f"{expression!r} is not a variable or a constant")
        return scope[expression]
    if not isinstance(expression, dict):
        raise ValueError(f"{json.dumps(expression, default=float)} is not an expression")
    if "constant" in expression:
        return constant({"e": math.e, "π": math.pi}[expression["constant"]])
    operator = expression.get("op", "sampling from a distribution")
    if operator in _BINARY:
        return make(_BINARY[operator], _term(expression["left"], scope), _term(expression["right"], scope))
    if operator in _UNARY:
        return make(_UNARY[operator], _term(expression["exp"], scope))
    if operator in ("abs", "sgn", "trc"):
        term = _term(expression["exp"], scope)
        negative = make("<", term, ZERO)
        if operator == "sgn":
            return make("ite", negative, constant(-1), make("ite", make(">", term, ZERO), ONE, ZERO))
        if operator == "trc":
            return make("ite", negative, make("ceil", term), make("floor", term))
        return make("max", term, make("-", ZERO, term))
    if operator == "ite":
        return _chosen(
            _term(expression["if"], scope), *[_value(expression[k], scope) for k in ("then", "else")]
        )
    if operator == "call":
        function, home = scope["call", expression["function"]]
        names, values = [each["name"] for each in function["parameters"]], expression["args"]
        bound = {name: _value(value, scope) for name, value in zip(names, values, strict=True)}
        return _value(function["body"], home.new_child(bound))
    if operator == "av":
        return [_value(each, scope) for each in expression["elements"]]
    if operator == "ac":
        length = commands.fixed(whole(_term(expression["length"], scope), "a length"), "an array's length")
        return [
            _value(expression["exp"], scope.new_child({expression["var"]: constant(i)}))
            for i in range(length)
        ]
    if operator == "aa":
        array, index = _value(expression["exp"], scope), whole(_term(expression["index"], scope), "an index")
        return _checked(_element(array, index, 0), _inside(index, array))
    raise ValueError(f"the operator {operator} is not supported")


def _chosen(condition: Term, then: Value, otherwise: Value) -> Value:
    if isinstance(then, list):
        return [_chosen(condition, *pair) for pair in zip(then, otherwise, strict=True)]
    return make("ite", condition, then, _scalar(otherwise))


def _element(array: list[Value], index: Term, first: int) -> Value:
    if len(array) == 1:
        return array[0]
    half = len(array) // 2
    below = make("<", index, constant(first + half))
    return _chosen(below, _element(array[:half], index, first), _element(array[half:], index, first + half))


def _checked(value: Value, inside: Term) -> Value:
    if isinstance(value, list):
        return [_checked(each, inside) for each in value]
    return required(value, inside, "an array's index is out of range")


def _json(code: Tree) -> Any:
    if not isinstance(code, tuple):
        return float(code) if isinstance(code, Fraction) else code
    operator, parts = _SIGNS.get(code[0], code[0]), [_json(part) for part in code[1:]]
    if operator == "ite":
        return dict(zip(("op", "if", "then", "else"), (operator, *parts), strict=True))
    if operator == "aa":
        return {"op": operator, "exp": parts[0], "index": parts[1]}
    if len(parts) == 1:
        return {"op": operator, "exp": parts[0]}
    while len(parts) > 1:
        pairs = [
            {"op": operator, "left": a, "right": b} for a, b in zip(parts[::2], parts[1::2], strict=False)
        ]
        parts = pairs + parts[2 * len(pairs) :]
    return parts[0]
