"""The picture of a study."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from phasejax.analysis.regimes.results import seed_mean
from phasejax.studies.study import Study


def draw(study: Study) -> Figure:
    widths = (3, 2, 3) if study.by_age else (3, 2)
    figure = Figure(figsize=(2 * sum(widths), 4), layout="constrained")
    curves, finals, *rest = figure.subplots(1, len(widths), width_ratios=widths)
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
    if study.yardstick:
        lines.append(curves.axhline(study.yardstick.value, color="0.3", linestyle="--", linewidth=1))
        labels.append(study.yardstick.name)
    if rest:
        _draw_ages(rest[0], study)
    curves.legend(lines, labels, frameon=False)
    figure.suptitle(f"{study.environment}. Verdict: {study.verdict}", parse_math=False)
    return figure


def _draw_ages(axes: Axes, study: Study) -> None:
    for index, by_age in enumerate(study.by_age.values()):
        axes.plot(seed_mean(by_age.curve), color=f"C{index}", linewidth=1.2)
    if study.explanation:
        transient = study.explanation.decomposition.transient.mean()
        axes.legend([axes.axvspan(0, transient, color="0.92", zorder=0)], ["mean transient"], frameon=False)
    axes.set(title="Reward by phase age", xlabel="steps since the phase began", ylabel="reward per step")
