"""JANI's expressions and assignments, whose values are terms or arrays."""

import collections
import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from phasejax.core.model_files import commands
from phasejax.core.model_files.commands import Assignment
from phasejax.core.model_files.operators import ONE, ZERO, make, required, whole
from phasejax.core.model_files.syntax import Tree
from phasejax.core.model_files.terms import Term, constant

_BINARY = {"∧": "&", "∨": "|", "⇒": "=>", "≠": "!=", "≤": "<=", "≥": ">=", "%": "mod"} | {
    name: name for name in ("=", "<", ">", "+", "-", "*", "/", "pow", "log", "min", "max")
}
_UNARY = {"¬": "!", "floor": "floor", "ceil": "ceil", "sin": "sin", "cos": "cos"}
_TRUE = constant(True)

Json = dict[str, Any]
Value = Any
"""A term or an array."""
Scope = collections.ChainMap[Any, Any]
"""Values by name, and functions with their scopes by ("call", name)."""
IN_STEP = ("in step",)
"""A scope's key, which is true for the assignments of an edge."""


@dataclasses.dataclass
class Array:
    elements: list[Value]
    """As many as it may ever have."""
    length: Term
    lengths: list[set[int]] = dataclasses.field(default_factory=list)
    """Of a variable: those that it is given, and that its elements are, and so on."""


@dataclasses.dataclass
class Transient:
    """In a state it has the value that the locations give it, and in a step the one that the edges do."""

    in_step: Value
    in_state: Value = None
    automata: set[int] = dataclasses.field(default_factory=set)
    """Those whose locations set it."""
    on_edges: bool = False
    read: bool = False
    """Whether an expression depends on those locations."""


def term(expression: Any, scope: Scope) -> Term:
    return scalar(value(expression, scope))


def scalar(found: Value) -> Term:
    if not isinstance(found, Term):
        raise ValueError("expected a number or a condition, but found an array")
    return found


def value(expression: Any, scope: Scope) -> Value:
    if isinstance(expression, int | Fraction):
        return constant(expression)
    if isinstance(expression, str):
        return _named(expression, scope)
    if not isinstance(expression, dict):
        raise ValueError(f"{json.dumps(expression, default=float)} is not an expression")
    if "constant" in expression:
        return constant({"e": math.e, "π": math.pi}[expression["constant"]])
    operator = expression.get("op", "sampling from a distribution")
    if operator == "-" and "exp" in expression:
        return make("-", ZERO, term(expression["exp"], scope))
    if operator in _BINARY:
        return make(_BINARY[operator], term(expression["left"], scope), term(expression["right"], scope))
    if operator in _UNARY:
        return make(_UNARY[operator], term(expression["exp"], scope))
    if operator in ("abs", "sgn", "trc"):
        operand = term(expression["exp"], scope)
        negative = make("<", operand, ZERO)
        if operator == "sgn":
            return make("ite", negative, constant(-1), make("ite", make(">", operand, ZERO), ONE, ZERO))
        if operator == "trc":
            return make("ite", negative, make("ceil", operand), make("floor", operand))
        return make("max", operand, make("-", ZERO, operand))
    if operator == "ite":
        return _chosen(
            term(expression["if"], scope), *[value(expression[k], scope) for k in ("then", "else")]
        )
    if operator == "call":
        function, home = scope["call", expression["function"]]
        names, arguments = [each["name"] for each in function["parameters"]], expression["args"]
        bound = {name: value(each, scope) for name, each in zip(names, arguments, strict=True)}
        return value(function["body"], home.new_child(bound | {IN_STEP: scope.get(IN_STEP)}))
    if operator == "av":
        elements = [value(each, scope) for each in expression["elements"]]
        return Array(elements, constant(len(elements)))
    if operator == "ac":
        length = whole(term(expression["length"], scope), "a length")
        indices = range(commands.fixed(length, "an array's length"))
        scopes = [scope.new_child({expression["var"]: constant(index)}) for index in indices]
        return Array([value(expression["exp"], each) for each in scopes], length)
    if operator == "aa":
        array, index = value(expression["exp"], scope), whole(term(expression["index"], scope), "an index")
        inside = _inside(index, array)
        found = element(array.elements, index)
        return mapped(found, lambda each: required(each, inside, "an array's index is out of range"))
    raise ValueError(f"the operator {operator} is not supported")


def element(elements: list[Value], index: Term, first: int = 0) -> Value:
    if all(each is elements[0] for each in elements):
        return elements[0]
    half = len(elements) // 2
    below = make("<", index, constant(first + half))
    return _chosen(
        below, element(elements[:half], index, first), element(elements[half:], index, first + half)
    )


def mapped(found: Value, change: Callable[[Term], Term]) -> Value:
    """`found` with a change to each element, and to each length that varies."""
    if isinstance(found, Term):
        return change(found)
    length = change(found.length) if found.length.value is None else found.length
    return Array([mapped(each, change) for each in found.elements], length, found.lengths)


def assignments(given: Json, scope: Scope) -> list[Assignment]:
    name, target, valid = reference(given["ref"], scope)
    made = []
    for part, new in paired(target, value(given["value"], scope)):
        if part.operator != "variable":
            raise ValueError(f"{name} is not a variable")
        checked = required(new, valid, f"an index of {name} is out of range")
        made.append(Assignment(name, part, checked, int(given.get("index", 0))))
    return made


def reference(ref: Any, scope: Scope) -> tuple[str, Value, Term]:
    """The variable's name, the part of it that is meant, and a condition on the indices."""
    stepping = scope.new_child({IN_STEP: True})
    if isinstance(ref, str):
        return ref, _named(ref, stepping), _TRUE
    name, array, valid = reference(ref["exp"], scope)
    if not isinstance(array, Array) or not array.lengths:
        raise ValueError(f"{name} is not a variable with so many indices")
    index = whole(term(ref["index"], scope), "an index")

    def moved(code: Tree) -> Tree:
        if _depth(code) == depth:
            return ("aa", code[1], index.code)
        return ("aa", moved(code[1]), code[2])

    depth = len(reference(name, scope)[1].lengths) - len(array.lengths) + 1
    first = mapped(array.elements[0], lambda each: dataclasses.replace(each, code=moved(each.code)))
    return name, first, make("&", valid, _inside(index, value(ref["exp"], stepping)))


def paired(target: Value, new: Value, present: Term = _TRUE) -> Iterator[tuple[Term, Term]]:
    """What to store in each part of a variable. What lies past an array's end is blank."""
    if isinstance(target, Term):
        blank = constant(False if target.kind is bool else int(min(max(0, target.low), target.high)))
        yield target, blank if new is None else make("ite", present, scalar(new), blank)
        return
    if isinstance(new := new or Array([], ZERO), Term):
        raise ValueError("expected an array, but found a number or a condition")
    if target.length.value is None:
        yield from paired(target.length, new.length, present)
    for index, part in enumerate(target.elements):
        within = make("&", present, make("<", constant(index), new.length))
        yield from paired(part, new.elements[index] if index < len(new.elements) else None, within)


def note_lengths(lengths: list[set[int]], new: Value) -> None:
    if lengths and isinstance(new, Array):
        lengths[0] |= {len(new.elements), new.length.value or 0}
        for each in new.elements:
            note_lengths(lengths[1:], each)


def _named(name: str, scope: Scope) -> Value:
    if name not in scope:
        raise ValueError(f"{name!r} is not a variable or a constant")
    if not isinstance(found := scope[name], Transient):
        return found
    if scope.get(IN_STEP):
        found.read |= not found.on_edges
        return found.in_step
    if found.in_state is None:
        raise ValueError(f"{name} is transient, so it has no value here")
    found.read = True
    return found.in_state


def _depth(code: Tree) -> int:
    return 0 if isinstance(code, str) else 1 + _depth(code[1])


def _inside(index: Term, array: Array) -> Term:
    return make("&", make(">=", index, ZERO), make("<", index, array.length))


def _chosen(condition: Term, then: Value, otherwise: Value) -> Value:
    if isinstance(then, Term):
        return make("ite", condition, then, scalar(otherwise))
    elements = [_chosen(condition, *pair) for pair in zip(then.elements, otherwise.elements, strict=False)]
    elements += then.elements[len(elements) :] + otherwise.elements[len(elements) :]
    same = then.length.value is not None and then.length.value == otherwise.length.value
    return Array(elements, then.length if same else make("ite", condition, then.length, otherwise.length))
