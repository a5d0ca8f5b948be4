"""Colours, pieces and the heat map that the pictures share."""

from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm

from phasejax.certify.report import rounded

BLUE, ORANGE, GREEN, GOLD, INK, GREY = "#0072b2", "#d55e00", "#009e73", "#f0b400", "#333333", "#d0d0d0"
PLAYER_COLORS = (BLUE, "#7b3294")
MOST_LABELLED = 12
"""A board with a longer side has no room for text in its cells."""

Risks = Float[np.ndarray, "rows columns"] | None
"""NaN where a cell is not a state of the graph."""


def risk_scale() -> dict[str, Any]:
    """The same in every picture, and stretched near 0, where risk limits lie."""
    return {"cmap": "OrRd", "norm": PowerNorm(0.4, vmin=0, vmax=1)}


def board(axes: Axes, rows: int, columns: int, risks: Risks = None) -> None:
    """Unit cells centred on whole numbers, with row 0 at the top."""
    if risks is not None:
        axes.imshow(risks, **risk_scale())
    if risks is not None and max(rows, columns) <= MOST_LABELLED:
        for row, column in np.argwhere(np.isfinite(risks)):
            risk = risks[row, column]
            text, color = rounded(risk, up=True, digits=2), "white" if risk > 0.4 else INK
            size = min(8, 48 / max(rows, columns))
            axes.text(column, row + 0.46, text, color=color, fontsize=size, ha="center", va="bottom")
    axes.hlines(np.arange(rows + 1) - 0.5, -0.5, columns - 0.5, color=GREY, linewidth=0.6)
    axes.vlines(np.arange(columns + 1) - 0.5, -0.5, rows - 0.5, color=GREY, linewidth=0.6)
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), xticks=[], yticks=[], aspect="equal")


def pieces(axes: Axes, cells: Any, marker: str, color: str, label: str, *, size: float = 0.5) -> None:
    """A marker on each (row, column) of a board, `size` cells wide."""
    rows, columns = np.reshape(cells, (-1, 2)).T
    points = max(4, size * 260 / max(*axes.get_xlim(), *axes.get_ylim(), 3))
    axes.plot(columns, rows, marker, color=color, markersize=points, mec="white", mew=0.4, label=label)


def legend(axes: Axes) -> None:
    below = -0.12 if axes.get_xlabel() else 0
    style: dict[str, Any] = {"frameon": False, "fontsize": 8, "columnspacing": 1, "handletextpad": 0.5}
    box = axes.legend(loc="upper center", bbox_to_anchor=(0.5, below), ncols=4, **style)
    for line in box.get_lines():
        line.set_linewidth(min(line.get_linewidth(), 3))  # A thick one would touch its label.
    for handle in box.legend_handles:
        if hasattr(handle, "set_markersize"):
            handle.set_markersize(9)  # type: ignore[union-attr]
