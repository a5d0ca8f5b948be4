"""Works a term out exactly for every value of its variables, and gives Storm the answers to look up."""

import dataclasses
import math
from typing import Any

from phasejax.core.model_files.exact import UndefinedError
from phasejax.core.model_files.syntax import Tree
from phasejax.core.model_files.terms import EXACT_BELOW, Term, chosen, evaluate, joined

MAX_ENTRIES = 20_000


def tabulated(term: Term) -> Term | None:
    """A truth value or an integer as a decision tree. None if its variables have too many values."""
    variables = list(_variables(term, {}))
    sizes = [each.high - each.low + 1 if each.kind is not float else math.inf for each in variables]
    if math.prod(sizes) > MAX_ENTRIES:
        return None
    values: dict[Term, Any] = {}
    answers: set[Any] = set()
    reasons: set[str] = set()

    def table(rest: list[Term]) -> tuple[Tree, Tree]:
        if not rest:
            try:
                answers.add(answer := evaluate(term, values))
            except UndefinedError as error:
                reasons.add(str(error))
                return term.kind(), True
            return answer, False
        first, entries = rest[0], []
        for value in range(int(first.low), int(first.high) + 1):
            values[first] = first.kind(value)
            entries.append(table(rest[1:]))
        codes, faults = zip(*entries, strict=True)
        return _lookup(first, codes), _lookup(first, faults)

    code, fault = table(variables)
    low, high = min(answers, default=0), max(answers, default=0)
    if max(-low, high) >= EXACT_BELOW:
        return None
    return dataclasses.replace(
        term,
        code=code,
        fault=joined("|", fault, *(each.fault for each in variables)),
        reasons=frozenset(reasons).union(*(each.reasons for each in variables)),
        overflow=False,
        low=low,
        high=high,
        scale=max(-low, high),
    )


def _variables(term: Term, found: dict[Term, None]) -> dict[Term, None]:
    if term.operator == "variable":
        found[term] = None
    elif term.value is None:
        for operand in term.operands:
            if isinstance(operand, Term):
                _variables(operand, found)
    return found


def _lookup(variable: Term, entries: tuple[Tree, ...]) -> Tree:
    starts = [0, *(index for index in range(1, len(entries)) if entries[index] != entries[index - 1])]

    def search(runs: list[int]) -> Tree:
        if len(runs) == 1:
            return entries[runs[0]]
        half = len(runs) // 2
        above = (
            variable.code if variable.kind is bool else (">=", variable.code, int(variable.low) + runs[half])
        )
        return chosen(above, search(runs[half:]), search(runs[:half]))

    return search(starts)
