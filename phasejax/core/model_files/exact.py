"""What each operator means. Numbers are exact, and a float stands for an irrational one."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

TIE = Fraction(1, 10**12)
"""Floats that differ by less than this share of their size may differ by rounding alone."""
TOO_CLOSE = "two numbers are too close to tell apart in floating point"
RELATIONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MOST_BITS = 100_000


class UndefinedError(ValueError):
    """An expression has no value, or none that is certain."""


def _difference(left: Any, right: Any) -> Any:
    difference = left - right
    if isinstance(difference, float) and 0 < abs(difference) <= TIE * abs(left):
        raise UndefinedError(TOO_CLOSE)
    return difference


def _compared(relation: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    return lambda left, right: relation(_difference(left, right), 0)


def _floor(value: Any) -> int:
    _difference(value, round(value))
    return math.floor(value)


def _power(base: Any, exponent: Any) -> Any:
    if base in (0, 1) or isinstance(base, float) or isinstance(exponent, float):
        return base ** float(exponent) if base not in (0, 1) else int(base or not exponent)
    base, (times, degree) = Fraction(base), exponent.as_integer_ratio()
    if degree == 1:
        root = base
    else:
        root = Fraction(*(round(math.exp(math.log(part) / degree)) for part in base.as_integer_ratio()))
    bits = max(root.numerator.bit_length(), root.denominator.bit_length())
    if bits * max(abs(times), degree) <= _MOST_BITS and root**degree == base:
        return root**times
    return float(base) ** float(exponent)


def _logarithm(value: Any, base: Any) -> Any:
    rough = math.log(value) / math.log(base)
    simple = Fraction(rough).limit_denominator(64)
    power = _power(base, simple)
    return simple if not isinstance(power, float) and power == value else rough


_MEANINGS: dict[str, Callable[..., Any]] = {
    "!": operator.not_,
    **{name: _compared(relation) for name, relation in RELATIONS.items()},
    "+": lambda left, right: _difference(left, -right),
    "-": _difference,
    "*": lambda left, right: left * right if left and right else 0,
    "/": lambda left, right: (Fraction(left) if isinstance(left, int) else left) / right if left else 0,
    "%": operator.mod,
    "min": min,
    "max": max,
    "floor": _floor,
    "pow": _power,
    "log": _logarithm,
    "sin": lambda angle: math.sin(angle) if angle else 0,
    "cos": lambda angle: math.cos(angle) if angle else 1,
}


def apply(name: str, operands: list[Any]) -> Any:
    """The value of an operator on operands that are within its domain."""
    try:
        value = _MEANINGS[name](*operands)
        if isinstance(value, float) and (not math.isfinite(value) or (name == "pow" and not value)):
            raise OverflowError
    except UndefinedError:
        raise
    except (ArithmeticError, ValueError):
        raise UndefinedError(f"{name} overflows or underflows") from None
    return value.numerator if isinstance(value, Fraction) and value.denominator == 1 else value
