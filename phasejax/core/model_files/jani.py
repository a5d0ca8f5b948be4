"""Reads a model in the JANI format, and writes it out again for Storm with every variable global."""

import collections
import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from phasejax.core.model_files import commands, jani_values, syntax, terms
from phasejax.core.model_files.commands import Alarms, Constants, placed
from phasejax.core.model_files.jani_values import IN_STEP, Array, Json, Scope, Transient, Value, term
from phasejax.core.model_files.operators import make, required
from phasejax.core.model_files.syntax import Tree
from phasejax.core.model_files.terms import Term, constant

_SIGNS = {"&": "∧", "|": "∨", "!": "¬", "!=": "≠", "<=": "≤", ">=": "≥"}
_KINDS = {"int": int, "real": float, "bool": bool}


class JaniModel:
    def __init__(self, text: str, given: Mapping[str, str]) -> None:
        try:
            self._model = model = json.loads(text, parse_float=syntax.number)
        except ValueError as error:
            raise ValueError(f"the file is not valid JSON: {error}") from None
        commands.check_type(model["type"])
        if "automaton" in model["system"]:
            syncs = [{"synchronise": [a["name"]], "result": a["name"]} for a in model.get("actions", [])]
            model["system"] = {"elements": [model["system"]], "syncs": syncs}
        declared = model.get("constants", [])
        self.constants = Constants(given, [each["name"] for each in declared if "value" not in each])
        constants = _with_functions(collections.ChainMap(), model)
        for each in declared:
            with placed(f"the constant {each['name']}"):
                value = jani_values.value(each["value"], constants) if "value" in each else None
            if not isinstance(value, Array):
                value = self.constants.term(each["name"], _kind(each["type"]), value)
            constants[each["name"]] = value
        self._lengths: dict[int, list[set[int]]] = {}
        self._declare_all(constants.copy())
        while self._lengths and self._arrays_grow():
            self._declare_all(constants.copy())
        self._read_locations()
        self._last_level = max([each.get("index", 0) for each, _ in self._assignments("edges")], default=0)
        self.labels = {
            name
            for name, each in self._transient
            if isinstance(each.in_step, Term) and each.in_step.kind is bool
        }

    def meaning(self, word: Tree) -> Term:
        name = word[1] if isinstance(word, tuple) else word
        found = [self._scope[name]] if name in self._scope else self._named.get(name, [])
        if len(found) > 1:
            raise ValueError(
                f"{name} is local to several automata; write AUTOMATON.{name.rpartition('.')[2]}"
            )
        if not found:
            raise ValueError(f"{name!r} is not a variable or a constant")
        if isinstance(only := found[0], Transient) and only.on_edges and not only.automata:
            raise ValueError(f"{name} is transient and set only on edges, so no state shows it")
        return term(name, collections.ChainMap({name: only}))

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
            locations = [{"name": each["name"]} for each in automaton["locations"]]
            automata.append(
                {"name": f"automaton{index}", "locations": locations, "edges": edges}
                | {"initial-locations": automaton["initial-locations"]}
            )
        with placed("restrict-initial"):
            restrictions = [
                term(owner["restrict-initial"]["exp"], scope)
                for owner, scope in ((model, self._scope), *self._automata)
                if "restrict-initial" in owner
            ]
            initial = commands.initial_states(make("&", constant(True), *restrictions))
        for index in sorted({index for _, each in self._transient if each.read for index in each.automata}):
            if len(automata[index]["locations"]) > 1:
                variable, start = _track_location(automata[index], f"at{index}")
                variables.append(variable)
                initial = terms.joined("&", initial, start)
        elements = [
            each | {"automaton": a["name"]}
            for each, a in zip(model["system"]["elements"], automata, strict=True)
        ]
        # Storm rounds 2.0 / 5.0 another way once arrays are declared, which would change saved hashes.
        arrays = bool(self._lengths) or "arrays" in model.get("features", [])
        query = {"op": "filter", "fun": "values", "states": {"op": "initial"}}
        # Storm stops exploring at an expression that holds, but not at a bare true.
        asked = [_json(("=", 0, 0) if code is True else code) for code in conditions]
        if len(asked) == 2:
            asked.append({"op": "Pmax", "exp": {"op": "U", "left": asked[1], "right": asked[0]}})
        return json.dumps(
            {key: model[key] for key in ("name", "type", "actions") if key in model}
            | {
                "jani-version": int(model["jani-version"]),
                "features": ["derived-operators", "trigonometric-functions"] + ["arrays"] * arrays,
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

    def _declare_all(self, constants: Scope) -> None:
        self._variables: list[Json] = []
        self._transient: list[tuple[str, Transient]] = []
        self._transient_starts: dict[Tree, Term] = {}
        self._named: dict[str, list[Value]] = collections.defaultdict(list)
        self._scope = _with_functions(constants, self._model)
        self._declare(self._model, self._scope)
        by_name = {each["name"]: each for each in self._model["automata"]}
        self._automata: list[tuple[Json, Scope]] = []
        for element in self._model["system"]["elements"]:
            automaton = by_name[element["automaton"]]
            scope = _with_functions(self._scope.new_child(), automaton)
            for name in self._declare(automaton, scope):
                self._named[name].append(scope[name])
                self._named[f"{automaton['name']}.{name}"].append(scope[name])
            self._automata.append((automaton, scope))

    def _declare(self, owner: Json, scope: Scope) -> list[str]:
        for variable in owner.get("variables", []):
            if (name := variable["name"]) in scope.maps[0]:
                raise ValueError(f"{name} is declared twice")
            with placed(f"the variable {name}"):
                scope[name] = self._variable(variable, scope)
            if variable.get("transient"):
                scope[name] = Transient(scope[name])
                self._transient.append((name, scope[name]))
        return [variable["name"] for variable in owner.get("variables", [])]

    def _variable(self, variable: Json, scope: Scope) -> Value:
        """An array has room for its greatest length, and a length that varies is a variable of its own."""
        name, base, depth = variable["name"], variable["type"], 0
        alias = f"v{len(self._variables)}_{re.sub('[^0-9A-Za-z]', '_', name)}"
        while isinstance(base, dict) and base["kind"] == "array":
            base, depth = base["base"], depth + 1
        start = jani_values.value(variable["initial-value"], scope) if "initial-value" in variable else None
        lengths = self._lengths.setdefault(id(variable), [set() for _ in range(depth)]) if depth else []
        jani_values.note_lengths(lengths, start or Array([], constant(0)))
        sizes = [max(each | {1}) for each in lengths]
        kind, ends = _kind(base), {}
        if kind is int and isinstance(base, dict):
            ends = {key: term(base[key], scope) for key in ("lower-bound", "upper-bound") if key in base}
        stores: dict[str, tuple[Any, list[int]]] = {}

        def part(path: tuple[int, ...]) -> Value:
            if (level := len(path)) == depth:
                if not ends:
                    stores[alias] = "real" if kind is float else kind.__name__, sizes
                    return terms.variable(_cell(alias, path), kind)
                cell = commands.bounded(
                    _cell(alias, path), name, *map(ends.get, ("lower-bound", "upper-bound"))
                )
                stores[alias] = _bounded(cell.low, cell.high, *ends), sizes
                return cell
            length = constant(sizes[level])
            if lengths[level] != {sizes[level]}:
                length = terms.variable(_cell(f"length{level}_{alias}", path), int, 0, sizes[level])
                stores[f"length{level}_{alias}"] = _bounded(0, sizes[level]), sizes[:level]
            return Array([part((*path, index)) for index in range(sizes[level])], length, lengths[level:])

        value, transient = part(()), variable.get("transient", False)
        starts = {t.code: commands.initial_value(v, t, name) for t, v in jani_values.paired(value, start)}
        if transient:
            self._transient_starts |= {code: constant(each) for code, each in starts.items()}
        for store, (written, shape) in stores.items():
            for _ in shape:
                written = {"kind": "array", "base": written}
            self._variables.append({"name": store, "type": written, "transient": transient})
            if start is not None or depth or transient:
                self._variables[-1]["initial-value"] = _filled(store, shape, starts)
        return value

    def _assignments(self, part: str) -> Iterator[tuple[Json, Scope]]:
        """Of all "edges" or of all "locations"."""
        for automaton, scope in self._automata:
            for item in automaton[part]:
                for owner in (item, *item.get("destinations", [])):
                    for each in owner.get("assignments" if part == "edges" else "transient-values", []):
                        yield each, scope

    def _arrays_grow(self) -> bool:
        before = sum(map(len, itertools.chain(*self._lengths.values())))
        for each, scope in itertools.chain(self._assignments("edges"), self._assignments("locations")):
            stepping = scope.new_child({IN_STEP: True})
            with contextlib.suppress(ValueError):  # It is raised again, with its place.
                if isinstance(target := jani_values.reference(each["ref"], stepping)[1], Array):
                    jani_values.note_lengths(target.lengths, jani_values.value(each["value"], stepping))
        return sum(map(len, itertools.chain(*self._lengths.values()))) > before

    def _read_locations(self) -> None:
        """Storm's guards do not see the values of a location, so each becomes a term of the location."""
        values = dict(self._transient_starts)
        settled: dict[Tree, Term] = {}
        for index, (automaton, scope) in enumerate(self._automata):
            count = len(automaton["locations"])
            given: dict[tuple[str, Tree], list[Value]] = collections.defaultdict(([None] * count).copy)
            for number, location in enumerate(automaton["locations"]):
                with placed(f"the location {location['name']}"):
                    for each in location.get("transient-values", []):
                        for name, target, new, _ in jani_values.assignments(each, scope):
                            if target.code not in values:
                                raise ValueError(f"{name} is not transient, or its index is not a constant")
                            value = commands.typed(new, target.kind, name)
                            given[name, target.code][number] = commands.in_range(value, target, name)
                            scope[name].automata.add(index)
            at = terms.variable(f"at{index}", int, 0, count - 1)
            for (name, code), row in given.items():
                here = jani_values.element([constant(each is not None) for each in row], at)
                value = jani_values.element([each or values[code] for each in row], at)
                if code in settled:
                    agreed = make("=>", make("&", settled[code], here), make("=", value, values[code]))
                    value = required(value, agreed, f"two locations give {name} different values")
                values[code], settled[code] = value, make("|", here, settled.get(code, constant(False)))
        for assignment, scope in self._assignments("edges"):
            ref = assignment["ref"]
            while not isinstance(ref, str):
                ref = ref["exp"]
            if isinstance(found := scope.get(ref), Transient):
                found.on_edges = True

        def unchanged(part: Term) -> Term:
            start = self._transient_starts[part.code]
            reason = "an assignment reads a location's transient value, which JANI resets before a step"
            return required(start, make("=", start, values[part.code]), reason)

        for _, each in self._transient:
            each.in_state, each.read = jani_values.mapped(each.in_step, lambda part: values[part.code]), False
            if not each.on_edges:
                each.in_step = jani_values.mapped(each.in_step, unchanged)

    def _edge(self, place: str, edge: Json, scope: Scope, alarms: Alarms, alarm: str) -> Json:
        if "rate" in edge:
            raise ValueError(f"{place} has a rate, which a DTMC or an MDP cannot have")
        with placed(place):
            branches, stepping = [], scope.new_child({IN_STEP: True})
            for destination in edge["destinations"]:
                given = edge.get("assignments", []) + destination.get("assignments", [])
                made = [a for each in given for a in jani_values.assignments(each, stepping)]
                # A transient value that no later level can read is a reward.
                made = [
                    a for a in made if not isinstance(scope[a.name], Transient) or a.level < self._last_level
                ]
                branches.append((term(destination.get("probability", {"exp": 1})["exp"], scope), made))
            enabled = term(edge.get("guard", {"exp": True})["exp"], scope)
            guard, done = alarms.command(place, enabled, branches)
        destinations = []
        for destination, (_, made), branch in zip(edge["destinations"], branches, done, strict=True):
            triples = [(a.target.code, code, a.level) for a, code in zip(made, branch.values, strict=True)]
            triples += [(alarm, code, level) for level, code in branch.alarms.items()]
            triples.sort(key=lambda each: each[2])  # Storm wants the levels in order.
            destinations.append(
                {
                    "location": destination["location"],
                    "probability": {"exp": _json(branch.probability)},
                    "assignments": [
                        {"ref": _json(ref), "value": _json(code), "index": level}
                        for ref, code, level in triples
                    ],
                }
            )
        kept = {key: edge[key] for key in ("location", "action") if key in edge}
        return kept | {"guard": {"exp": _json(guard)}, "destinations": destinations}


def _track_location(automaton: Json, name: str) -> tuple[Json, Tree]:
    """Keeps its location's number in a variable. Gives the declaration, and a condition on the start."""
    numbers = {each["name"]: number for number, each in enumerate(automaton["locations"])}
    first, *others = starts = automaton["initial-locations"]
    for edge in automaton["edges"]:
        for destination in edge["destinations"]:
            destination["assignments"].append({"ref": name, "value": numbers[destination["location"]]})
        if others:  # Storm would pair each initial location with each initial number, so only numbers remain.
            here = _json(("=", name, numbers[edge["location"]]))
            edge["guard"]["exp"] = {"op": "∧", "left": here, "right": edge["guard"]["exp"]}
            for each in (edge, *edge["destinations"]):
                each["location"] = first
    automaton["initial-locations"] = [first]
    variable = {"name": name, "type": _bounded(0, len(numbers) - 1)}
    if others:
        return variable, ("|", *[("=", name, numbers[each]) for each in starts])
    return variable | {"initial-value": numbers[first]}, True


def _with_functions(scope: Scope, owner: Json) -> Scope:
    scope.update({("call", each["name"]): (each, scope) for each in owner.get("functions", [])})
    return scope


def _kind(declared: Any) -> type:
    name = declared if isinstance(declared, str) else declared["base"]
    if not isinstance(name, str) or name not in _KINDS:
        raise ValueError(f"the type {name} is not supported")
    return _KINDS[name]


def _bounded(low: float, high: float, *kept: str) -> Json:
    bounds = {"lower-bound": low, "upper-bound": high}
    return {"kind": "bounded", "base": "int"} | {key: bounds[key] for key in kept or bounds}


def _cell(code: Tree, path: tuple[int, ...]) -> Tree:
    return ("aa", _cell(code, path[:-1]), path[-1]) if path else code


def _filled(code: Tree, shape: list[int], values: dict[Tree, Any]) -> Any:
    if not shape:
        return _json(values[code])
    return {"op": "av", "elements": [_filled(("aa", code, i), shape[1:], values) for i in range(shape[0])]}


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
