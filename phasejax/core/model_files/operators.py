"""Builds terms whose truth values and integers are exact, although Storm works them out in float64."""

import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction

from phasejax.core.model_files import exact
from phasejax.core.model_files.arithmetic import calculated, combined
from phasejax.core.model_files.syntax import Tree
from phasejax.core.model_files.tables import tabulated
from phasejax.core.model_files.terms import (
    EXACT_BELOW,
    Term,
    absolute,
    chosen,
    constant,
    joined,
    negated,
    undefined,
)

ZERO, ONE, _HALF = constant(0), constant(1), constant(Fraction(1, 2))


def resolved(tree: Tree, meaning: Callable[[Tree], Term]) -> Term:
    """The term of a parsed expression. `meaning` gives those of its names and labels."""
    if not isinstance(tree, tuple):
        return meaning(tree) if isinstance(tree, str) else constant(tree)
    if tree[0] == "label":
        return meaning(tree)
    if tree[0] == "either":
        one, other = resolved(tree[1], meaning), resolved(tree[2], meaning)
        return required(
            one, make("=", one, other), f"{tree[3]} depends on how it is grouped; add parentheses"
        )
    return make(tree[0], *[resolved(operand, meaning) for operand in tree[1:]])


def make(operator: str, *operands: Term) -> Term:
    term = _finite(operator, *operands)
    if operator == "ite" and operands[0].value is not None:
        return term
    for side, operand in enumerate(operands):
        if operand.pole:
            term = _at_pole(term, operator, operands, side, *operand.pole)
    return term


def _at_pole(
    term: Term, operator: str, operands: tuple[Term, ...], side: int, where: Term, sign: Term
) -> Term:
    """`term`, also where one operand is infinite or NaN. PRISM follows IEEE 754, so min(1, 2/0) is 1."""
    if operator == "ite":
        taken = operands[0] if side == 1 else make("!", operands[0])
        return _with_pole(term, make("&", taken, where), sign)
    if operator not in ("+", "-", "*", "/", "min", "max", *exact.RELATIONS):
        return term
    other = dataclasses.replace(operands[1 - side], pole=None)
    if other.fault is not False:
        where = make("&", where, make("=", other, other))
    if operator in ("=", "!="):
        return _finite("ite", where, constant(operator == "!="), term)
    if operator in exact.RELATIONS:
        return _finite("ite", where, make(operator[0], *((ZERO, sign) if side else (sign, ZERO))), term)
    if operator in ("min", "max"):
        # Tools differ on NaN here, so it stays a fault.
        lost, kept = (
            make("&", where, make(way, sign, ZERO)) for way in ("><" if operator == "min" else "<>")
        )
        return _with_pole(dataclasses.replace(_finite("ite", lost, other, term), pole=term.pole), kept, sign)
    if operator == "/" and side:
        vanishes = make("&", where, make("!=", sign, ZERO))
        return dataclasses.replace(_finite("ite", vanishes, ZERO, term), pole=None)
    if operator == "/":
        where = make("&", where, make("!=", other, ZERO))
    if operator in ("*", "/"):
        sign = make("*", sign, other)
    return _with_pole(term, where, make("-", ZERO, sign) if operator == "-" and side else sign)


def _with_pole(term: Term, where: Term, sign: Term) -> Term:
    if where.value is False or term.fault is False:
        return term
    if term.pole:
        where, sign = make("|", term.pole[0], where), make("ite", term.pole[0], term.pole[1], sign)
    return dataclasses.replace(term, pole=(where, sign))


def _finite(operator: str, *operands: Term) -> Term:
    first, last = operands[0], operands[-1]
    if operator == "ite":
        return _opaque(_choice(truth(first), operands[1], last))
    logical = operator in ("&", "|", "!", "=>") or (operator in ("=", "!=") and first.kind is bool)
    for operand in operands:
        if (operand.kind is bool) != logical:
            raise ValueError(
                f"{operator} needs {'conditions, not numbers' if logical else 'numbers, not conditions'}"
            )
    if operator in ("&", "|"):
        return _opaque(_junction(operator, operands))
    if operator == "=>":
        return make("|", make("!", first), last)
    if logical:
        return combined(operator, bool, *operands)
    if operator in exact.RELATIONS:
        return _opaque(_comparison(operator, first, last))
    if operator == "floor":
        return _opaque(_floor(first))
    if operator == "ceil":
        return make("-", ZERO, make("floor", make("-", ZERO, first)))
    if operator == "round":
        return first if first.kind is int else make("floor", make("+", first, _HALF))
    if operator == "mod":
        return _opaque(_modulo(first, last))
    if operator not in ("/", "pow", "log"):
        return calculated(operator, *operands)
    condition, reason = _domain(operator, first, last)
    if condition.code is False:
        term = undefined(float, condition.reasons | {reason})
    else:
        term = required(calculated(operator, first, last), condition, reason)
    if term.fault is False or first.pole or last.pole:
        return term
    # A zero that comes of a negative factor has a sign in some tools.
    if operator == "/" and (last.low >= 0 or (last.kind is int and last.operator in ("variable", "+", "-"))):
        return _with_pole(term, make("=", last, ZERO), first)
    if operator == "log":
        return _with_pole(term, make("&", make("=", first, ZERO), make(">", last, ONE)), constant(-1))
    return term


def truth(term: Term) -> Term:
    if term.kind is not bool:
        raise ValueError("expected a condition, but found a number")
    return term


def number(term: Term) -> Term:
    if term.kind is bool:
        raise ValueError("expected a number, but found a condition")
    return term


def whole(term: Term, name: str) -> Term:
    """Storm would cut 7/2 to 3 in one place, and keep 3.5 in another."""
    if number(term).kind is int:
        return _opaque(_settled(term))
    nearest = make("round", term)
    reason = f"{name} is given a value that is not a whole number (/ does not round; use floor)"
    return _opaque(_settled(required(nearest, make("=", term, nearest), reason)))


def required(term: Term, condition: Term, reason: str) -> Term:
    """`term`, undefined where `condition` fails."""
    if condition.value is True:
        return term
    fault = joined("|", term.fault, condition.fault, negated(condition.code))
    reasons = term.reasons | condition.reasons | ({reason} if condition.fault is not True else set())
    if fault is True:
        return undefined(term.kind, reasons)
    term = dataclasses.replace(term, operator="require", operands=(term, condition, reason), value=None)
    term.fault, term.reasons, term.pole = fault, reasons, None
    return _opaque(term)


def _opaque(term: Term) -> Term:
    """Storm works out literals as it parses, and dies of a division by zero, so only constants may be any."""
    if term.value is not None or isinstance(term.code, tuple | str):
        return term
    if term.fault is True:
        return undefined(term.kind, term.reasons)
    if term.fault is False:
        return constant(term.code)
    return dataclasses.replace(term, code=("ite", term.fault, term.code, term.code))


def _domain(operator: str, first: Term, last: Term) -> tuple[Term, str]:
    if operator == "/":
        return make("!=", last, ZERO), "there is a division by zero"
    if operator == "log":
        positive = make("&", make(">", first, ZERO), make(">", last, ZERO), make("!=", last, ONE))
        return positive, "log has an argument that is not positive, or the base 1"
    real = make(
        "|",
        make(">=", first, ZERO),
        constant(True) if last.kind is int else make("=", last, make("round", last)),
    )
    finite = make("|", make(">=", last, ZERO), make("!=", first, ZERO))
    return make("&", real, finite), "pow takes a root of a negative number, or a negative power of zero"


def _junction(operator: str, operands: tuple[Term, ...]) -> Term:
    decisive = operator == "|"
    if any(each.value is decisive for each in operands):
        return constant(decisive)
    code = joined(operator, *[each.code for each in operands if each.fault is not True])
    term = Term(kind=bool, code=code, operator=operator, operands=operands)
    if faulty := [each for each in operands if each.fault is not False]:
        open_ = [joined("|", each.fault, negated(each.code) if decisive else each.code) for each in operands]
        term.fault = joined("&", joined("|", *[each.fault for each in faulty]), *open_)
        term.reasons = frozenset().union(*[each.reasons for each in faulty])
    return term


def _choice(condition: Term, then: Term, otherwise: Term) -> Term:
    if (then.kind is bool) != (otherwise.kind is bool):
        raise ValueError("one branch of ?: is a number and the other a condition")
    if condition.value is not None:
        return then if condition.value else otherwise
    kind = then.kind if then.kind is otherwise.kind else float
    if condition.fault is True:
        return undefined(kind, condition.reasons)
    return Term(
        kind=kind,
        code=("ite", condition.code, then.code, otherwise.code),
        operator="ite",
        operands=(condition, then, otherwise),
        fault=joined("|", condition.fault, chosen(condition.code, then.fault, otherwise.fault)),
        reasons=condition.reasons | then.reasons | otherwise.reasons,
        overflow=chosen(condition.code, then.overflow, otherwise.overflow),
        low=min(then.low, otherwise.low),
        high=max(then.high, otherwise.high),
        scale=max(then.scale, otherwise.scale),
        grid=math.lcm(then.grid, otherwise.grid),
        spread=max(then.spread, otherwise.spread),
    )


def _comparison(operator: str, left: Term, right: Term) -> Term:
    if left.kind is int and isinstance(right.value, Fraction) and operator not in ("=", "!="):
        right = constant((math.ceil if operator in ("<", ">=") else math.floor)(right.value))
    term = combined(operator, bool, left, right)
    if not term.operands:
        return term
    slack = 0 if left.kind is right.kind is int else 1e-9 * (min(left.scale, 1e3) + min(right.scale, 1e3))
    low, high = left.low - right.high - slack, left.high - right.low + slack
    if term.overflow is False and (low > 0 or high < 0 or operator not in ("=", "!=")):
        ends = {exact.RELATIONS[operator](end, 0) for end in (low, high)}
        if len(ends) == 1 and low <= high and (not slack or max(left.scale, right.scale) < 1e6):
            return dataclasses.replace(term, code=ends.pop())
    if left.kind is right.kind is int:
        return _settled(term)
    difference = calculated("-", left, right)
    if (margin := difference.margin) is None:
        return _settled(term, _tie(left.code, right.code, difference))
    above, below = (">", difference.code, margin), ("<", difference.code, -margin)
    equal = ("<", absolute(difference.code), margin)
    forms = {">": above, "<": below, "=": equal, "<=": ("!", above), ">=": ("!", below), "!=": ("!", equal)}
    return _settled(dataclasses.replace(term, code=forms[operator]))


def _floor(real: Term) -> Term:
    if real.kind is int:
        return real
    term = combined("floor", int, real)
    if not term.operands:
        return term
    term.low, term.high = real.low - 2, real.high + 1
    if margin := real.margin:
        term.code = ("floor", ("+", real.code, margin))
        term.low, term.high = (
            math.floor(end + margin) for end in (max(real.low, -real.scale), min(real.high, real.scale))
        )
    term.scale = term.size
    if margin:
        return _settled(term)
    if not real.size < EXACT_BELOW:
        term.overflow = joined("|", term.overflow, (">=", absolute(real.code), EXACT_BELOW))
    return _settled(term, _tie(real.code, ("floor", ("+", real.code, _HALF.code)), real))


def _modulo(left: Term, right: Term) -> Term:
    nonzero = make("!=", right, ZERO)
    if nonzero.code is False or nonzero.fault is True:
        return undefined(int, nonzero.reasons or ["mod(a, b) has b = 0"])
    if left.kind is right.kind is int and min(left.low, right.low) >= 0:
        term = calculated("%", left, right)
    else:
        term = make("-", left, make("*", right, make("floor", calculated("/", left, right))))
        if term.operands and term.kind is int and right.low > 0:
            term = dataclasses.replace(term, low=0, high=right.high - 1, scale=right.high)
    term = required(term, nonzero, "mod(a, b) has b = 0")
    if right.low < 0:
        agreed = make("|", make(">=", right, ZERO), make("=", term, ZERO))
        term = required(
            term, agreed, "mod(a, b) has a negative b, and tools disagree on what that modulo means"
        )
    return _settled(term) if term.kind is int else term


def _tie(left: Tree, right: Tree, parts: Term) -> Tree:
    """Where the rounding of the sum `parts` could explain why two floats differ, or why they do not."""
    size = _magnitude(parts)
    close = ("<=", absolute(("-", left, right)), ("*", exact.TIE, size))
    return ("&", close, ("|", ("!=", left, right), (">", size, Fraction(2**50, min(parts.grid, 2**900)))))


def _magnitude(term: Term) -> Tree:
    if term.operator in ("+", "-"):
        return ("+", *[_magnitude(operand) for operand in term.operands])
    return absolute(term.code)


def _settled(term: Term, tie: Tree = False) -> Term:
    """If float64 may not decide `term`, a table does. Failing that, it is undefined where there is doubt."""
    if term.overflow is False and tie is False:
        return term
    if table := tabulated(term):
        return table
    doubts = {"a number overflows the 53 bits of float64": term.overflow, exact.TOO_CLOSE: tie}
    return dataclasses.replace(
        term,
        fault=joined("|", term.fault, *doubts.values()),
        reasons=term.reasons | {reason for reason, where in doubts.items() if where is not False},
        overflow=False,
    )
