"""The paper's experiments on PhaseGridWorld."""

from collections.abc import Sequence
from typing import Any

from phasejax.envs.gridworld import PhaseGridWorld
from phasejax.studies.paper import figures, measures
from phasejax.studies.paper.experiment import GAP, MILLION, REWARD, THREE, Experiment, Row, printed

_PAIR = ("shared", "multipolicy")
_CONTROLS = (*THREE, "multipolicy+clock", "warmstart+clock", "handoffwarm")
_CLOCKED = ("shared", "multihead+clock", "multipolicy+clock")


def _row(name: str, methods: Sequence[str], values: Sequence[float], steps: float, **arguments: Any) -> Row:
    methods = methods[: len(values)]
    return Row(name, PhaseGridWorld, arguments, int(steps), 3, methods, printed(methods, values))


def _calibration(thousands: int, reached: Sequence[int], best: Sequence[float], last: Sequence[float]) -> Row:
    shares = [seeds / 3 for seeds in reached]
    paper = printed(_PAIR, shares, "reached") | printed(_PAIR, best, "best") | printed(_PAIR, last)
    return Row(
        f"{thousands}k", PhaseGridWorld, {"phases": 1, "dwell": 100}, 1000 * thousands, 3, _PAIR, paper
    )


def _topology(name: str, carried: Sequence[float], reset: Sequence[float]) -> Row:
    paper = {
        (GAP, f"{law} {term}"): value
        for law, values in zip(measures.LAWS, (carried, reset), strict=True)
        for term, value in zip(measures.TERMS, values, strict=True)
    }
    paper[GAP, measures.EFFECT] = paper[GAP, f"reset {REWARD}"] - paper[GAP, f"carried {REWARD}"]
    return Row(name, getattr(PhaseGridWorld, name), {"dwell": 100}, 3 * MILLION, 5, _PAIR, paper)


def _two_goal(rho: float, shares: Sequence[float | None] = (None,) * 3) -> Row:
    paper = printed(_CLOCKED, shares, measures.SAFE_GOAL)
    return Row(f"rho={rho}", PhaseGridWorld.two_goal, {"rho": rho}, 3 * MILLION, 5, _CLOCKED, paper)


_TOPOLOGIES = [
    _topology("aligned", (-0.0375, 0.0450, -0.0413), (0.0065, -0.0007, 0.0036)),
    _topology("bottleneck", (0.0746, -0.0616, 0.0681), (0.0771, -0.0684, 0.0728)),
    _topology("closed_trap", (-0.0754, 0.0842, -0.0798), (0.0101, -0.0018, 0.0060)),
]

EXPERIMENTS = {
    "table12": Experiment(
        "PhaseGridWorld: the training steps that one phase needs",
        [
            _calibration(50, (0, 0), (-0.0410, -0.0400), (-0.0567, -0.0585)),
            _calibration(100, (0, 0), (-0.0420, -0.0417), (-0.0557, -0.0557)),
            _calibration(200, (0, 0), (-0.0461, -0.0375), (-0.0502, -0.0525)),
            _calibration(300, (1, 0), (-0.0003, -0.0310), (-0.0048, -0.0438)),
            _calibration(500, (3, 1), (0.1223, -0.0040), (0.1095, -0.0386)),
            _calibration(750, (3, 3), (0.1745, 0.1452), (0.1547, 0.0791)),
            _calibration(1000, (3, 3), (0.1807, 0.1350), (0.1683, 0.0208)),
        ],
        measures.calibration,
        evaluations=10,
    ),
    "table13": Experiment(
        "PhaseGridWorld: noise in the observation",
        [
            _row(f"Z={count}", _CONTROLS, values, 10 * MILLION, phases=10, dwell=100, distractors=count)
            for count, values in (
                (0, (0.1422, 0.0980, 0.1210, 0.1258, 0.1356)),
                (8, (0.1427, 0.1197, 0.1048, 0.1201, 0.1319)),
                (32, (0.1359, 0.1197, 0.0836, 0.1082, 0.1312)),
                (128, (0.0629, 0.0968, 0.0544, 0.0732, 0.1178)),
            )
        ],
    ),
    "table14": Experiment(
        "PhaseGridWorld: the density of walls, with the training steps fixed",
        [
            _row(f"D={d},M={m},T={t}", (*THREE, "warmstart"), values, 3e6, density=d, phases=m, dwell=t)
            for d, m, t, values in (
                (0.1, 5, 50, (0.1169, 0.1252, 0.0917, 0.1253)),
                (0.1, 5, 100, (0.1273, 0.1192, 0.0633, 0.1331)),
                (0.1, 10, 50, (0.0861, 0.0991, 0.0798, 0.0969)),
                (0.1, 10, 100, (0.0985, 0.1031, 0.0445, 0.1272)),
                (0.25, 5, 50, (0.1008, 0.0704, 0.0653, 0.0992)),
                (0.25, 5, 100, (0.0901, 0.0443, 0.0261, 0.1009)),
                (0.25, 10, 50, (0.1275, 0.0571, 0.0375, 0.0960)),
                (0.25, 10, 100, (0.0750, 0.0686, 0.0326, 0.0813)),
                (0.4, 5, 50, (0.1162, 0.0730, 0.0502, 0.0629)),
                (0.4, 5, 100, (0.1069, 0.0440, 0.0490, 0.0533)),
                (0.4, 10, 50, (0.1254, 0.0788, 0.0065, -0.0140)),
                (0.4, 10, 100, (0.0887, 0.0552, -0.0121, 0.0113)),
            )
        ],
    ),
    "table15": Experiment(
        "PhaseGridWorld: specialists with a clock, a warm start or more data",
        [
            _row(f"B0={b}M,D={d},M={m}", _CONTROLS, values, b * m * MILLION, density=d, phases=m, dwell=500)
            for b, d, m, values in (
                (1, 0.25, 5, (0.0836, 0.0514, 0.0200, 0.0940, 0.1124)),
                (1, 0.25, 10, (0.0878, 0.1228, 0.0916, 0.0926, 0.1179)),
                (1, 0.4, 5, (0.1508, 0.2099, 0.1924, 0.2372, 0.2323)),
                (1, 0.4, 10, (0.1480, 0.1344, 0.1772, 0.1651, 0.1681)),
                (1.5, 0.25, 10, (0.0991, 0.0826, 0.0791, 0.0992, 0.1155, -0.0164)),
                (1.5, 0.4, 10, (0.1486, 0.1404, 0.1606, 0.1797, 0.1695, 0.0539)),
            )
        ],
    ),
    "table16": Experiment(
        "PhaseGridWorld: settled gain and transient cost", _TOPOLOGIES, measures.intervention, needs=_PAIR
    ),
    "figure12": Experiment(
        "PhaseGridWorld: who gives up reward for a safe handoff",
        [_two_goal(0.3), _two_goal(0.6), _two_goal(0.9, (0.96, 0.98, 0.10))],
        measures.safe_goal,
        figures.safe_choices,
    ),
    "figure13": Experiment(
        "PhaseGridWorld: carried against reset entry states",
        _TOPOLOGIES,
        measures.intervention,
        figures.entry_laws,
        needs=_PAIR,
    ),
}
