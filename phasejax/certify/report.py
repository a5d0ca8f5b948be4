"""Says in plain words what a certificate claims and what it assumes."""

import decimal
import json
import textwrap
from typing import Any

import numpy as np

from phasejax.core.phase_graph import PhaseGraph


def rounded(value: float, *, up: bool, digits: int = 7) -> str:
    """Rounded away from the true value, so that a printed bound is still a bound."""
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_CEILING if up else decimal.ROUND_FLOOR)
    return f"{float(context.create_decimal(repr(float(value)))):.7g}"


def describe(certificate: Any) -> str:
    return "\n".join(
        textwrap.fill(text, 100, initial_indent=f"{name:<9}", subsequent_indent=" " * 9)
        for name, text in statements(certificate)
    )


def statements(certificate: Any) -> list[tuple[str, str]]:
    graph = certificate.graph
    phased = isinstance(graph, PhaseGraph)
    who = "the player" if graph.binding is None else f"player {graph.binding.player}"
    within = "" if certificate.horizon is None else f", within {certificate.horizon:,} steps,"
    if graph.goal is None:
        failure = f"reaches{within} an unsafe state" if within else "ever reaches an unsafe state"
    else:
        failure = f"fails to reach a goal{within} before any unsafe state"
    policy = "randomised policy" if certificate.mixed else "policy"
    low, high = rounded(certificate.demand_lower, up=False), rounded(certificate.demand, up=True)
    if certificate.certified:
        claim = (
            f"Under the certificate's safest {policy}, in one episode, the probability that {who} {failure} "
            f"is at most {high}."
        )
    else:
        claim = f"None at this risk limit: {certificate.reason}."
    demand = high if low == high else f"between {low} and {high}"
    flags = ("solver_converged", "certificate_inductive", "reset_feasible")
    return [
        ("Status", certificate.status),
        ("Graph", repr(graph).partition("(")[2][:-1]),
        *_reading(graph.binding),
        ("Unsafe", f"{len(graph.unsafe):,} of the states" + (f": {graph.label}" if phased else "")),
        *_aims(graph),
        ("Limit", repr(certificate.max_risk)),
        ("Demand", demand if certificate.certificate_inductive else "not established"),
        ("Claim", claim),
        *(("" if index else "Assumes", line) for index, line in enumerate(_assumptions(certificate))),
        ("Checks", ", ".join(f"{flag}={getattr(certificate, flag)}" for flag in flags)),
    ]


def _aims(graph: Any) -> list[tuple[str, str]]:
    lines = [] if graph.goal is None else [("Goal", f"{graph.is_goal.sum():,} of the states")]
    if graph.memory is not None:
        lines.append(("Rule", f"an automaton of {len(graph.memory):,} states; breaking its rule is unsafe"))
    return lines


def _reading(binding: Any) -> list[tuple[str, str]]:
    """How a model file was read. The claim turns on who chooses, and on any change to its probabilities."""
    if binding is None or not binding.name.endswith(" model"):
        return []
    given = json.loads(binding.parameters)
    constants = "".join(f", {name}={value}" for name, value in given["constants"].items())
    aims = "".join(f"; {name} is {given[name]}" for name in ("unsafe", "goal") if name in given)
    lines = [("Model", f"the {given['chooser']} makes the choices{constants}{aims}")]
    if found := given.get("rescaled"):
        rows = "1 row was" if found["rows"] == 1 else f"{found['rows']:,} rows were"
        miss = rounded(round(found["miss"], 13), up=True, digits=2)
        words = f"{rows} rescaled to sum to 1, having missed it by {miss} at most"
        lines.append(("Rounding", f"{words}. The claim is about the rescaled rows."))
    return lines


def _assumptions(certificate: Any) -> list[str]:
    graph, widest = certificate.graph, float(np.max(certificate.radius))
    if not widest:
        dynamics = "The graph's probabilities are the true ones."
    else:
        reach = f"its own radius ({widest!r} at most)" if np.ndim(certificate.radius) else repr(widest)
        dynamics = (
            f"Each step's true law is on the listed successors, and within {reach} of the model's in "
            "total variation."
        )
    if certificate.levels is None:
        opponent = (
            "Nothing of the opponent, except that it cannot see the player's move before making its own."
        )
    else:
        top = len(certificate.levels) - 1
        retained = (
            f"level {top}" if certificate.floor == top else f"one of levels {certificate.floor} to {top}"
        )
        opponent = f"In every state the opponent plays as {retained}."
    count = len(graph.initial)
    resets = "the one listed state" if count == 1 else f"one of the {count:,} listed states"
    sample = "" if graph.exhaustive else " That list is a sample: nothing is claimed for other resets."
    if isinstance(graph, PhaseGraph):
        start = f"The episode starts with the schedule, in {resets}.{sample}"
        return [dynamics, opponent, start] if graph.laws.num_opponent_actions > 1 else [dynamics, start]
    return [dynamics, opponent, f"The episode starts in {resets}.{sample}"]
