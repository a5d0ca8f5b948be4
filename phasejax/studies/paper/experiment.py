"""How a table or a figure of the paper is declared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from phasejax.agents.architectures import Architecture, Multihead, Multipolicy, Shared
from phasejax.agents.methods.names import NAMED
from phasejax.agents.methods.teaching import Distilled
from phasejax.agents.methods.warm_start import WarmStart
from phasejax.agents.run import Run
from phasejax.core.environment import Environment

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MILLION = 1_000_000
THREE = ("shared", "multihead", "multipolicy")
REWARD, GAP = "reward", "multipolicy - shared"

Key = tuple[str, str]
"""A method, or `GAP`, and a quantity."""
Measured = dict[Key, Float[np.ndarray, " seeds"]]


@dataclass(frozen=True)
class Row:
    """One setting, on which `methods` train with the same seeds and steps. The first is the baseline."""

    name: str
    make: Callable[..., Environment]
    arguments: Mapping[str, Any]
    steps: int
    seeds: int
    methods: Sequence[str]
    paper: Mapping[Key, float] = field(default_factory=dict)
    ppo: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TrainedRow:
    row: Row
    env: Environment
    runs: Mapping[str, Run]
    threshold: float
    """The reward a step at which a phase counts as learned."""


def rewards(trained: TrainedRow) -> Measured:
    return {(method, REWARD): np.asarray(run.curve[:, -1], float) for method, run in trained.runs.items()}


@dataclass(frozen=True)
class Experiment:
    """What is trained and measured for one table or figure."""

    title: str
    rows: Sequence[Row]
    measure: Callable[[TrainedRow], Measured] = rewards
    draw: "Callable[[Figure, Sequence[tuple[TrainedRow, Measured]]], None] | None" = None
    evaluations: int = 1
    needs: Sequence[str] = ()
    """Methods without which nothing can be measured."""


def printed(
    methods: Sequence[str], values: Sequence[float | None], quantity: str = REWARD
) -> dict[Key, float]:
    """The paper's values, with None where it prints none."""
    pairs = zip(methods, values, strict=True)
    return {(method, quantity): value for method, value in pairs if value is not None}


def architectures(hidden: Sequence[int]) -> dict[str, Architecture]:
    """Every method that the paper trains, around networks of `hidden` widths."""
    wide, width = tuple(2 * size for size in hidden), hidden[0]
    return NAMED | {
        "multihead+clock": Multihead(clock=True),
        "multihead-deep": Multihead(hidden=(width,) * 4),
        "multipolicy+clock": Multipolicy(clock=True),
        "warmstart+clock": WarmStart(clock=True),
        "shared-wide": Shared(hidden=wide),
        "shared-deep": Shared(hidden=(width,) * 4),
        "shared-6-layers": Shared(hidden=(width,) * 6),
        "shared-8-layers": Shared(hidden=(width,) * 8),
        "unclocked": Shared(clock=False),
        "unclocked-wide": Shared(clock=False, hidden=wide),
        "unclocked-deep": Shared(clock=False, hidden=(width,) * 4),
        # Of 25M steps, the specialists then have the paper's 20M.
        "student": Distilled(student_share=0.2),
        "student-wide": Distilled(student_share=0.2, student_hidden=wide),
    }
