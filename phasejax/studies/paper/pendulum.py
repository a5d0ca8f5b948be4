"""The paper's experiments on PhasePendulum."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from phasejax.envs.pendulum import PhasePendulum
from phasejax.studies.paper import figures
from phasejax.studies.paper.experiment import MILLION, THREE, Experiment, Row, printed


def _row(name: str, values: Sequence[float | None], millions: int, seeds: int, **changes: Any) -> Row:
    arguments = {"phases": 10, "dwell": 1000} | changes
    return Row(name, PhasePendulum, arguments, millions * MILLION, seeds, THREE, printed(THREE, values))


def _identical(millions: int, *methods: str) -> Row:
    values = (-1.370, None, -6.007) if millions == 5 else (None,) * 3
    return replace(_row(f"{millions}M", values, millions, 5, heterogeneity=0), methods=methods)


EXPERIMENTS = {
    "table10": Experiment(
        "PhasePendulum: how far apart the targets are",
        [
            _row(f"h={h:g}", values, 5, 5, heterogeneity=h)
            for h, values in (
                (0, (-1.370, -2.785, -6.007)),
                (0.25, (-2.185, -2.592, -5.107)),
                (0.5, (-3.977, -3.844, -3.977)),
                (0.75, (-2.666, -2.693, -2.614)),
                (1, (-1.685, -1.638, -1.596)),
            )
        ],
    ),
    "table11": Experiment(
        "PhasePendulum: phases, dwells, targets and weights",
        [
            *(
                _row(f"M={phases}", values, phases, 5, phases=phases)
                for phases, values in (
                    (2, (-1.888, -1.917, -1.752)),
                    (5, (-1.633, -1.646, -1.514)),
                    (10, (-1.688, -1.640, -1.553)),
                    (20, (-2.502, -2.236, -2.260)),
                )
            ),
            *(
                _row(f"M={phases},T={dwell},{millions}M", values, millions, 3, phases=phases, dwell=dwell)
                for phases, dwell, millions, values in (
                    (5, 100, 5, (-1.580, -2.021, -1.672)),
                    (5, 200, 5, (-1.545, -1.922, -1.636)),
                    (5, 500, 5, (-1.567, -1.706, -1.530)),
                    (10, 100, 5, (-1.586, -1.885, -1.779)),
                    (10, 200, 5, (-1.584, -1.816, -1.613)),
                    (10, 500, 5, (-1.645, -1.624, -1.586)),
                    (10, 500, 10, (-1.567, -1.660, -1.572)),
                    (10, 1000, 10, (-1.637, -1.639, -1.564)),
                    (10, 2000, 10, (-1.766, -1.697, -1.548)),
                    (20, 500, 20, (-2.421, -1.844, -2.377)),
                    (20, 1000, 20, (-2.461, -2.136, -2.310)),
                    (20, 2000, 20, (-2.570, -2.585, -2.370)),
                )
            ),
            _row("identical", (-1.631, -2.419, -6.174), 5, 3, heterogeneity=0),
            _row("smalljump", (-0.360, -2.625, -5.185), 5, 3, targets="smalljump"),
            _row("maxjump", (-1.601, -1.648, -1.584), 5, 3),
            _row("dominant", (-2.030, -2.019, -2.330), 5, 3, weights="dominant"),
        ],
    ),
    "figure10": Experiment(
        "PhasePendulum: training steps and entropy for specialists of identical phases",
        [
            *(_identical(millions, "multipolicy") for millions in (5, 10, 20)),
            replace(_identical(20, "multipolicy"), name="20M,entropy=0.05", ppo={"entropy_coef": 0.05}),
        ],
        draw=figures.budgets_and_entropy,
        evaluations=10,
    ),
    "figure11": Experiment(
        "PhasePendulum: starved specialists, phase by phase",
        [_identical(5, "shared", "multipolicy"), _identical(10, "multipolicy")],
        draw=figures.starvation,
    ),
}
