"""The paper's figures. Bars are 95% Student-t intervals over seeds, and hollow marks the paper's values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from phasejax.studies.diagnostics.ages import reward_by_age
from phasejax.studies.diagnostics.gradients import gradient_geometry
from phasejax.studies.paired import over_seeds
from phasejax.studies.paper.experiment import GAP, REWARD, Key, Measured, TrainedRow
from phasejax.studies.paper.measures import EFFECT, LAWS, SAFE_GOAL
from phasejax.studies.pictures.animation import states_at
from phasejax.studies.pictures.scene import Scene

Results = Sequence[tuple[TrainedRow, Measured]]
SNAPSHOTS, SNAPSHOT_AGE = 5, 0.6


def dwell_and_phases(figure: Figure, results: Results) -> None:
    left, right = figure.subplots(1, 2, sharey=True)
    settings = sorted((trained.row.arguments for trained, _ in results), key=lambda row: row["phases"])
    # The dwell varies at the most phases, and the fewest have the dwell that is held.
    for axes, varied, held, source in ((left, "dwell", "phases", -1), (right, "phases", "dwell", 0)):
        value = settings[source][held]
        shown = [result for result in results if result[0].row.arguments[held] == value]
        shown.sort(key=lambda result: result[0].row.arguments[varied])
        _by_row(axes, shown, _of_methods(shown, REWARD), [t.row.arguments[varied] for t, _ in shown])
        axes.set(title=f"{held} = {value}", xlabel=varied, ylabel="reward per step")


def snapshots(figure: Figure, results: Results) -> None:
    ((trained, _),) = results
    env, dwell = trained.env, trained.row.arguments["dwell"]
    phases = range(0, env.phases, math.ceil(env.phases / SNAPSHOTS))
    times = [phase * dwell + round(SNAPSHOT_AGE * dwell) for phase in phases]
    figure.set_size_inches(3.2 * len(times), 3.7 * len(trained.runs) + 0.7)
    grid = figure.subplots(len(trained.runs), len(times), squeeze=False)
    for line, (method, run) in zip(grid, trained.runs.items(), strict=True):
        for axes, state in zip(line, states_at(env, run.policy[0], times), strict=True):
            Scene(env, None, axes).paint(state, method)
            key = axes.get_legend()
            key.remove()
    labels = [text.get_text() for text in key.get_texts()]
    figure.legend(key.legend_handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)


def cosine_matrices(figure: Figure, results: Results) -> None:
    pairs = [(trained, method) for trained, _ in results for method in trained.runs]
    for axes, (trained, method) in zip(figure.subplots(1, len(pairs), squeeze=False)[0], pairs, strict=True):
        cosines = gradient_geometry(trained.env, trained.runs[method]).pair_cosines[0]
        image = axes.imshow(cosines, vmin=-1, vmax=1, cmap="RdBu_r")
        axes.set(title=f"{trained.row.name}, {method}, first seed", xlabel="phase", ylabel="phase")
        axes.locator_params(integer=True)
    figure.colorbar(image, label="cosine of two phases' actor gradients")


def budgets_and_entropy(figure: Figure, results: Results) -> None:
    curves, spreads = figure.subplots(1, 2)
    for trained, _ in results:
        for method, run in trained.runs.items():
            label = f"{trained.row.name}, {method}"
            _means(curves, run.curve_steps, np.asarray(run.curve).T, label)
            # A Gaussian's entropy is log σ + ½ log 2πe.
            deviation = np.exp(np.asarray(run.metrics["entropy"]) - math.log(2 * math.pi * math.e) / 2)
            spreads.plot(run.metric_steps, deviation.mean(0), label=label)
    for axes, name in ((curves, "reward per step"), (spreads, "deviation of the action")):
        axes.set(xlabel="steps of one seed", ylabel=name)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    low, high = spreads.dataLim.intervaly
    spreads.set_yscale("log" if high > 10 * low else "linear")
    curves.legend(frameon=False)


def starvation(figure: Figure, results: Results) -> None:
    axes = figure.subplots()
    for trained, measured in results:
        for method, run in trained.runs.items():
            label = f"{trained.row.name}, {method}"
            if run.policy.network.specialised:
                by_age = reward_by_age(trained.env, run)
                _means(axes, by_age.order, (by_age.sum(1) / by_age.durations).T, label)
            else:
                axes.axhline(over_seeds(measured[method, REWARD]).mean, color="0.3", ls="--", label=label)
    axes.set(xlabel="phase", ylabel="reward per step")
    axes.legend(frameon=False)


def safe_choices(figure: Figure, results: Results) -> None:
    axes = figure.subplots()
    _by_row(axes, results, _of_methods(results, SAFE_GOAL), [t.row.arguments["rho"] for t, _ in results])
    axes.set(xlabel="what the safe goal pays, ρ", ylabel="share of episodes that take it")


def entry_laws(figure: Figure, results: Results) -> None:
    gaps, effects = figure.subplots(1, 2)
    names = [trained.row.name for trained, _ in results]
    _by_row(gaps, results, {law: (GAP, f"{law} {REWARD}") for law in LAWS}, names, line="none")
    _by_row(effects, results, {EFFECT: (GAP, EFFECT)}, names, line="none")
    for axes, name in ((gaps, f"{GAP}, reward per step"), (effects, "difference in differences")):
        axes.axhline(0, color="0.7", linewidth=0.8)
        axes.set(ylabel=name)


def _of_methods(results: Results, quantity: str) -> dict[str, Key]:
    return {method: (method, quantity) for trained, _ in results for method in trained.runs}


def _by_row(
    axes: Axes, results: Results, series: dict[str, Key], ticks: Sequence[Any], line: str = "-"
) -> None:
    for index, (label, key) in enumerate(series.items()):
        places = np.arange(len(results)) + 0.05 * (index - (len(series) - 1) / 2)
        _means(axes, places, [measured[key] for _, measured in results], label, color=f"C{index}", ls=line)
        papers = [trained.row.paper.get(key, np.nan) for trained, _ in results]
        axes.plot(places, papers, "s", color=f"C{index}", markerfacecolor="none", markersize=9)
    axes.plot([], [], "s", color="0.3", markerfacecolor="none", label="the paper")
    axes.set_xticks(range(len(ticks)), map(str, ticks))
    axes.legend(frameon=False)


def _means(axes: Axes, places: Any, values: Float[Any, "places seeds"], label: str, **style: Any) -> None:
    means = [over_seeds(seeds) for seeds in values]
    errors = [0 if mean.interval is None else mean.interval[1] - mean.mean for mean in means]
    axes.errorbar(places, [mean.mean for mean in means], errors, marker="o", capsize=3, label=label, **style)
