"""`reproduce`: from a declaration to its sweeps and its result."""

import contextlib
import math
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from phasejax.agents.architectures import Architecture
from phasejax.agents.ppo.settings import PPO, complete, named
from phasejax.agents.runner.training import Seeds, check_seeds
from phasejax.core import checks
from phasejax.studies.paper import grids, haps, pendulum
from phasejax.studies.paper.experiment import Experiment, Row, TrainedRow, architectures
from phasejax.studies.paper.results import Reproduction, cells_of, drawn, heading
from phasejax.studies.storage import load
from phasejax.studies.sweeping import sweep

PRESETS = {"paper": (256, 256), "laptop": (64, 64)}
_ALL = haps.EXPERIMENTS | pendulum.EXPERIMENTS | grids.EXPERIMENTS
EXPERIMENTS = {name: _ALL[name] for name in sorted(_ALL, key=lambda name: (name[0] == "f", len(name), name))}


def reproduce(
    name: str,
    *,
    preset: str = "paper",
    rows: Sequence[str] | None = None,
    methods: Sequence[str] | None = None,
    seeds: Seeds | None = None,
    budget_share: float = 1.0,
    ppo: PPO | None = None,
    threshold: float = 0.1,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Reproduction:
    """Run a table or a figure of the paper, on one host.

    Where the paper is silent, we use:

    - Tables 6 and 9, Figure 2: 5M steps, as in the main HAPS experiments.
    - Table 5, distillation: 25M steps, of which the specialists get 20M.
    - Table 12: a phase counts as learned if the best of 10 evaluations exceeds `threshold`.
    - Table 13: 10M steps, and a wall density of 0.25.
    - Table 16, Figure 13: the first half of a block is its transient.
    - Figure 8: phases 0, 4, 8, 12 and 16, at age 300.
    - Figure 12: the safe goal's share of 200 episodes a seed, where the paper plays 10.

    Args:
        name: "table5" to "table16", "figure2", or "figure8" to "figure13".
        preset: "paper", or "laptop" for [64, 64] networks, which can change who leads.
        rows, methods: run only these. A method that the paper leaves out of a row is added to it.
        seeds: in place of the paper's number of them.
        budget_share: train for this share of the paper's steps.
        ppo: changes to the settings, such as `PPO(stagger=True)`.
        threshold: for table12, the reward a step at which a phase counts as learned.
        checkpoint: as in `sweep`. Tables that share a folder share their runs. With None nothing is kept.
        progress: show the size before training, and then its progress.

    Raises:
        ValueError: for an unknown name, row or method, or if `methods` lacks one that the table needs.
    """
    experiment = EXPERIMENTS[checks.choice("table or figure", name, EXPERIMENTS)]
    if not isinstance(ppo, PPO | None):
        raise TypeError(f"ppo must be a PPO, such as PPO(stagger=True), not {ppo!r}")
    departures = {} if checks.choice("preset", preset, PRESETS) == "paper" else {"hidden": PRESETS[preset]}
    settings = departures | (named(ppo) if ppo else {})
    known = architectures(settings.get("hidden", PRESETS["paper"]))
    share = checks.number("budget_share", budget_share, above=0)
    threshold = checks.number("threshold", threshold)
    chosen = [
        replace(row, steps=math.ceil(row.steps * share), ppo={**row.ppo, **settings})
        for row in _select(name, experiment, rows, methods, known)
    ]
    listed = None if seeds is None else check_seeds(seeds)
    changes = [f"{setting}={value}" for setting, value in settings.items()]
    changes += [f"{share:g} of the paper's steps"] * (share != 1)
    title = heading(name, experiment.title, preset, changes)
    if checks.flag("progress", progress):
        print(title, size(chosen, listed), sep="\n", file=sys.stderr, flush=True)

    cells, results = {}, {}
    with (
        tempfile.TemporaryDirectory() if checkpoint is None else contextlib.nullcontext(checkpoint) as folder
    ):
        for trained in _train(chosen, known, listed, experiment.evaluations, threshold, folder, progress):
            measured = experiment.measure(trained)
            cells[trained.row.name] = cells_of(trained, measured)
            if experiment.draw:
                results[trained.row.name] = trained, measured
    return Reproduction(
        name=name,
        title=experiment.title,
        preset=preset,
        changes=tuple(changes),
        cells=tuple(cell for row in chosen for cell in cells[row.name]),
        figure=drawn(experiment, [results[row.name] for row in chosen if row.name in results], title),
    )


def size(rows: Sequence[Row], seeds: Sequence[int] | None = None) -> str:
    runs = [len(row.methods) * (len(seeds) if seeds else row.seeds) for row in rows]
    steps = sum(count * row.steps for count, row in zip(runs, rows, strict=True))
    return f"{sum(runs):,} runs, {steps / 1e6:,.4g}M steps"


def _select(
    name: str,
    experiment: Experiment,
    rows: Sequence[str] | None,
    methods: Sequence[str] | None,
    known: Mapping[str, Architecture],
) -> list[Row]:
    every = {row.name: row for row in experiment.rows}
    wanted = every if rows is None else _names(f"row of {name}", rows, every)
    chosen = [row for row in experiment.rows if row.name in wanted]
    if methods is None:
        return chosen
    methods = _names("method", methods, known)
    if missing := [method for method in experiment.needs if method not in methods]:
        raise ValueError(
            f"{name} compares {' and '.join(experiment.needs)}, so methods must have {missing[0]}"
        )
    return [replace(row, methods=methods) for row in chosen]


def _names(kind: str, given: Sequence[str], known: Mapping[str, object]) -> list[str]:
    if isinstance(given, str) or not len(given):
        raise ValueError(f"list one {kind} or more, such as [{next(iter(known))!r}], not {given!r}")
    return [checks.choice(kind, name, known) for name in dict.fromkeys(given)]


def _train(
    rows: Sequence[Row],
    known: Mapping[str, Architecture],
    seeds: Sequence[int] | None,
    evaluations: int,
    threshold: float,
    folder: str | os.PathLike[str],
    progress: bool,
) -> Iterator[TrainedRow]:
    """Rows with the same methods and seeds are one sweep, so that an accelerator trains them at once."""
    envs, groups = {row.name: row.make(**row.arguments) for row in rows}, defaultdict(list)
    for row in rows:
        groups[tuple(row.methods), tuple(seeds or range(row.seeds))].append(row)

    def point(row: Row) -> dict[str, object]:
        # Whole rollouts for every phase, so that a run is the same whichever others train beside it.
        full = complete(PPO(**row.ppo), envs[row.name])
        unit = envs[row.name].phases * full.num_envs * full.rollout_steps
        return {"row": row.name, "steps": math.ceil(row.steps / unit) * unit, **row.ppo}

    for (methods, group_seeds), group in groups.items():
        table = sweep(
            lambda row: envs[row],
            [point(row) for row in group],
            seeds=group_seeds,
            architectures={method: known[method] for method in methods},
            evaluations=evaluations,
            checkpoint=folder,
            progress=progress,
        )
        paths = table.groupby(["row", "architecture"]).run.first()
        for row in group:
            runs = {method: load(paths[row.name, method]) for method in methods}
            yield TrainedRow(row, envs[row.name], runs, threshold)
