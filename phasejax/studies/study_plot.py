"""The picture of a study."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from phasejax.studies.study import Study


def draw(study: Study) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    curves, finals = figure.subplots(1, 2, width_ratios=(3, 2))
    scores = np.stack(list(study.scores.values()))
    labels = [name.replace("$", r"\$") for name in study.runs]
    lines = []
    for index, run in enumerate(study.runs.values()):
        color, whole = f"C{index}", np.isfinite(scores[index])
        steps, values = (
            (run.curve_steps, run.curve) if run.curve_steps else ((run.steps,), scores[index, :, None])
        )
        values = np.ma.masked_invalid(np.asarray(values)[whole])
        curves.plot(steps, values.T, color=color, alpha=0.25, linewidth=0.8)
        lines += curves.plot(steps, values.mean(0), color=color, marker="o", markersize=4, linewidth=2)
        finals.scatter(np.full(len(whole), index), scores[index], color=color, zorder=2)
        if whole.any():
            finals.hlines(scores[index, whole].mean(), index - 0.25, index + 0.25, color=color, linewidth=2)
    finals.plot(scores, color="0.8", linewidth=0.8, zorder=1)
    finals.set_xticks(range(len(labels)), labels, rotation=30 if len(labels) > 4 else 0)
    finals.set(title="Final scores; a line joins each seed's", ylabel="reward per step")
    curves.set(title="Learning curves: mean and seeds", xlabel="steps of one seed", ylabel="reward per step")
    curves.xaxis.set_major_formatter(EngFormatter(sep=""))
    curves.legend(lines, labels, frameon=False)
    figure.suptitle(f"{study.environment}. Verdict: {study.verdict}", parse_math=False)
    return figure
