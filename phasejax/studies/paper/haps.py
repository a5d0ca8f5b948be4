"""The paper's experiments on HAPS."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from phasejax.envs.haps import HAPS
from phasejax.studies.paper import figures, measures
from phasejax.studies.paper.experiment import MILLION, THREE, Experiment, Row, printed

_CLOCKED = ("shared", "multihead", "multipolicy+clock")
_HANDOFFS = ("multipolicy", "multipolicy+clock", "handoffaware", "handoffwarm")
_WARM = ("multipolicy", "warmstart", "handoffaware", "handoffwarm")
_CAPACITY = {
    "shared": 27.06,
    "shared-wide": 24.27,
    "shared-deep": 29.51,
    "shared-6-layers": 29.04,
    "shared-8-layers": 23.30,
    "unclocked": 26.04,
    "unclocked-wide": 22.48,
    "unclocked-deep": 24.73,
    "multihead": 32.76,
    "multihead-deep": 27.47,
    "multipolicy": 42.34,
}
_GEOMETRY = {
    2: ((0.950, 0.050, 0.000, 0.675, -0.053, 0.600), (1.003, -0.003, 0.000, 0.706, 0.003, 0.600)),
    5: ((0.970, 0.030, 0.000, 0.399, -0.012, 0.520), (1.017, -0.017, 0.000, 0.416, 0.006, 0.440)),
    10: ((0.968, 0.032, 0.000, 0.264, 0.000, 0.462), (1.041, -0.041, 0.020, 0.279, 0.007, 0.462)),
    20: ((1.046, -0.046, 0.020, 0.195, 0.002, 0.485), (1.074, -0.074, 0.000, 0.204, 0.002, 0.468)),
}


def _row(
    name: str,
    methods: Sequence[str],
    values: Sequence[float | None] | None = None,
    *,
    millions: int = 5,
    seeds: int = 3,
    **changes: Any,
) -> Row:
    arguments = {"phases": 20, "dwell": 500} | changes
    paper = printed(methods, values) if values else {}
    return Row(name, HAPS, arguments, millions * MILLION, seeds, methods, paper)


def _geometry(phases: int, methods: Sequence[str]) -> Row:
    paper = {
        (method, quantity): value
        for method, values in zip(THREE[:2], _GEOMETRY[phases], strict=True)
        for quantity, value in zip(measures.GEOMETRY, values, strict=True)
    }
    return replace(_row(f"M={phases}", methods, seeds=5, phases=phases), paper=paper)


EXPERIMENTS = {
    "table5": Experiment(
        "HAPS: training steps, gradient surgery and distillation",
        [
            _row("5M", _CLOCKED, (26.16, 33.52, 43.33)),
            _row("10M", _CLOCKED, (31.16, 35.41, 46.39), millions=10),
            _row(
                "20M",
                (*_CLOCKED, "multipolicy", "teacherkl"),
                (30.10, 37.37, 46.72, 46.57, 46.58),
                millions=20,
            ),
            _row("surgery", ("shared", "pcgrad", "cagrad"), (25.54, 28.87, 28.05)),
            _row("distillation", ("student", "student-wide"), (12.95, 27.73), millions=25),
        ],
    ),
    "table6": Experiment(
        "HAPS: wider and deeper networks", [_row("5M", [*_CAPACITY], [*_CAPACITY.values()])]
    ),
    "table7": Experiment(
        "HAPS: the order of phases, and handoff-aware specialists",
        [
            _row("neighbour", THREE, (34.58, 46.80, 48.41), layout="neighbour"),
            _row("random", THREE, (27.47, 38.17, 40.59), layout="random"),
            _row("maxjump", THREE, (31.17, 34.88, 41.06)),
            _row("T=200", _HANDOFFS, (37.47, 38.50, 31.75, 27.14), millions=20, dwell=200),
            _row("T=500", _HANDOFFS, (46.35, 46.75, 36.69, 27.29), millions=20),
        ],
    ),
    "table8": Experiment(
        "HAPS: warm starts",
        [
            _row(f"M={phases},T={dwell}", _WARM, values, millions=phases, phases=phases, dwell=dwell)
            for phases, dwell, values in (
                (10, 500, (44.84, 16.82, 32.91, 17.67)),
                (10, 1000, (48.21, 14.50, 39.55, 14.13)),
                (20, 500, (46.37, 13.44, 37.14, 11.27)),
                (20, 1000, (48.60, 11.14, 41.69, 9.92)),
            )
        ],
    ),
    "table9": Experiment(
        "HAPS: the geometry of the phases' gradients",
        [_geometry(phases, THREE[:2]) for phases in _GEOMETRY],
        measures.geometry,
    ),
    "figure2": Experiment(
        "HAPS: dwell and the number of phases",
        [
            _row("T=100", THREE, (31.75, None, 20.88), seeds=5, dwell=100),
            _row("T=200", THREE, (None, 32.26, 31.90), seeds=5, dwell=200),
            _row("T=500", THREE, (None, 34.15, 42.36), seeds=5),
            _row("T=2000", THREE, (None, 33.16, 45.76), seeds=5, dwell=2000),
            *(_row(f"M={phases}", THREE, seeds=5, phases=phases) for phases in (2, 5, 10)),
        ],
        draw=figures.dwell_and_phases,
    ),
    "figure8": Experiment(
        "HAPS: where the platforms are, late in a phase", [_row("5M", THREE, seeds=1)], draw=figures.snapshots
    ),
    "figure9": Experiment(
        "HAPS: cosines between the phases' gradients",
        [replace(_geometry(phases, THREE[:1]), seeds=1) for phases in (2, 20)],
        measures.geometry,
        figures.cosine_matrices,
    ),
}
