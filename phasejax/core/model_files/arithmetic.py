"""Arithmetic on terms. It is left to float64, with bounds that say how far off that can be."""

import dataclasses
import math
from fractions import Fraction

from phasejax.core.model_files import exact
from phasejax.core.model_files.exact import UndefinedError
from phasejax.core.model_files.terms import EXACT_BELOW, Term, absolute, constant, joined, undefined

_CANCELLED = 1e-6
"""A constant that is a smaller share of its own parts has lost too many digits in float64."""


def combined(operator: str, kind: type, *operands: Term) -> Term:
    """The plain application of an operator. Its operands are within its domain wherever it is used."""
    term = Term(
        kind=kind, code=(operator, *[each.code for each in operands]), operator=operator, operands=operands
    )
    for each in operands:
        if each.fault is not False or each.overflow is not False:
            term.fault, term.reasons = joined("|", term.fault, each.fault), term.reasons | each.reasons
            term.overflow = joined("|", term.overflow, each.overflow)
    if term.fault is True:
        return undefined(kind, term.reasons)
    if operands[0].value is not None and operands[-1].value is not None:
        try:
            term.value = exact.apply(operator, [each.value for each in operands])
        except UndefinedError as error:
            return undefined(kind, [str(error)])
        if isinstance(term.value, int):
            return constant(term.value)
    return term


def calculated(operator: str, *operands: Term) -> Term:
    left, right = operands[0], operands[-1]
    closed = operator in ("+", "-", "*", "%", "min", "max") or (operator == "pow" and right.low >= 0)
    term = combined(operator, int if closed and left.kind is right.kind is int else float, *operands)
    if not term.operands:
        return term
    _bound(term, left, right)
    if term.value is not None:
        plain = constant(term.value)
        # Other constants keep their form, so that Storm rounds a probability as it always has.
        large = max(left.size, right.size) >= 2**31 or term.overflow is not False
        if large or plain.size < _CANCELLED * term.scale or (operator == "pow" and left.low < 0):
            return plain
        return dataclasses.replace(plain, code=term.code, scale=term.scale)
    if operator == "pow" and left.value is not None and left.value < 0:
        # Storm would take the power first and the sign after, so the base must not look like a number.
        term.code = ("pow", ("max", left.code, ("min", left.code, right.code)), right.code)
    if term.kind is int:
        term.scale, term.grid, term.spread = term.size, 1, 1
        if term.size >= EXACT_BELOW:
            term.overflow = joined("|", term.overflow, (">=", absolute(term.code), EXACT_BELOW))
    return term


def _bound(term: Term, left: Term, right: Term) -> None:
    operator, ends = term.operator, [-math.inf, math.inf]
    scale, grid, spread = math.inf, 1, math.inf
    if operator in ("+", "-", "min", "max"):
        scale, grid, spread = (
            left.scale + right.scale,
            math.lcm(left.grid, right.grid),
            left.spread * right.spread,
        )
        ends = {
            "+": [left.low + right.low, left.high + right.high],
            "-": [left.low - right.high, left.high - right.low],
            "min": [min(left.low, right.low), min(left.high, right.high)],
            "max": [max(left.low, right.low), max(left.high, right.high)],
        }[operator]
    elif operator == "*":
        scale, grid, spread = left.scale * right.scale, left.grid * right.grid, left.spread * right.spread
        ends = [a * b if a and b else 0 for a in (left.low, left.high) for b in (right.low, right.high)]
    elif operator == "/":
        least = max(right.low, -right.high, 1 / (min(right.grid, 1e300) * right.spread))
        if least > 0:
            scale = left.scale / least * (1 if right.kind is int else right.scale / least)
            divisors = [
                b for b in (right.low, -least, least, right.high) if b and right.low <= b <= right.high
            ]
            ends = [a / b for a in (left.low, left.high) for b in divisors] or ends
        if isinstance(right.value, int | Fraction):
            grid, spread = left.grid * abs(right.value.numerator), left.spread
        else:
            grid, spread = left.grid, left.spread * max(1, right.size * min(right.grid, 1e300) * right.spread)
    elif operator == "%":
        ends = [0, right.high - 1]
    elif operator == "pow":
        most = math.inf
        if right.low >= 0 and right.high * math.log2(max(left.size, 1)) < 1000:
            most = float(max(left.size, 1)) ** right.high
        ends = [-most if left.low < 0 else 1 if left.low >= 1 and right.low >= 0 else 0, most]
        if isinstance(right.value, int) and 0 <= right.value <= 8 and max(left.scale, left.spread) < 1e30:
            scale, grid, spread = left.scale**right.value, left.grid**right.value, left.spread**right.value
    if term.value is not None and scale == math.inf:
        scale = constant(term.value).size * max(1, left.scale / (left.size or 1))
    if any(end != end for end in ends):
        ends = [-math.inf, math.inf]
    term.low, term.high, term.scale, term.grid, term.spread = min(ends), max(ends), scale, grid, spread
