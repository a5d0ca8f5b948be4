"""The tables and the picture of docs/results/paper.md, from the stored results. `tables.py` writes them."""

import functools
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas

from phasejax.agents.run import fingerprint
from phasejax.core.figure import Figure
from phasejax.studies.paired import Difference, between, over_seeds
from phasejax.studies.paper.experiment import GAP, REWARD, THREE
from phasejax.studies.paper.measures import GEOMETRY, SAFE_GOAL
from phasejax.studies.paper.reproduction import EXPERIMENTS
from phasejax.studies.paper.results import ranking

RESULTS = Path(__file__).parent / "results"
NETWORKS = {"laptop": "[64, 64]", "paper": "[256, 256]"}
COLOURS = {"agrees": "#0072b2", "disagrees": "#d55e00", "undecided": "#888888"}
SIGNS = {"agrees": "✓", "disagrees": "**✗**", "undecided": "?", None: ""}
REDRAWN = ("figure10", "figure11", "figure13")
"""These print values of Tables 10 and 16 again, so their rankings are not counted twice."""
PARTS = ("gain", "cost")
"""Table 16 splits each difference into these, which are no further rankings."""
DIGITS = {"HAPS": 1, "PhasePendulum": 2, "PhaseGridWorld": 3}
ROWS = {(name, row.name): row for name, experiment in EXPERIMENTS.items() for row in experiment.rows}
WARM_ROW = "table14", "D=0.25,M=5,T=100"


def markdown(head, lines):
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in [head, ["---"] * len(head), *lines])


@functools.cache
def setting(table, name):
    """Rows with one setting share their runs, whichever tables they are in."""
    row = ROWS[table, name]
    return fingerprint(row.make(**row.arguments)), row.steps, *row.ppo.items()


@functools.cache
def stored():
    lines = pandas.read_csv(RESULTS / "paper.csv")
    lines["setting"] = list(map(setting, lines.exhibit, lines.row))
    # A picture's one seed is also in a table's run, which comes first.
    lines["seeds"] = lines.groupby("run").seed.transform("nunique")
    lines, found = lines.sort_values("seeds", ascending=False, kind="stable"), defaultdict(dict)
    for key, seeds in lines.groupby(["setting", "preset", "staggered", "method", "quantity"], sort=False):
        found[key[:3]][key[3:]] = seeds.groupby("seed").value.first()
    return dict(found)


def values(table, name, preset="laptop", staggered=False):
    """{(method, quantity): the values, indexed by seed}"""
    return stored().get((setting(table, name), preset, staggered), {})


def paired(first, second):
    return between(*(each.to_numpy() for each in first.align(second, join="inner")))


def claims(row):
    """The differences that the paper prints for a row: from its first method, or as a `GAP`."""
    found = {
        cell: value for cell, value in row.paper.items() if cell[0] == GAP and not cell[1].endswith(PARTS)
    }
    for (method, quantity), value in row.paper.items():
        if quantity in (REWARD, SAFE_GOAL) and (row.methods[0], quantity) in row.paper:
            found[method, quantity] = value - row.paper[row.methods[0], quantity]
    return {cell: value for cell, value in found.items() if value}


class Ranked(NamedTuple):
    ours: Difference
    paper: float | None

    @property
    def verdict(self):
        return ranking(self.ours, self.paper)

    def text(self, digits):
        paper = "" if self.paper is None else f" ({self.paper:+.{digits}f})"
        return f"{with_margin(self.ours, digits, '+')}{paper} {SIGNS[self.verdict]}".strip()


@functools.cache
def differences(table, name, preset):
    """{(method, quantity): Ranked}, for each method that has run beside the row's first."""
    row, run, found = ROWS[table, name], values(table, name, preset), {}
    for (method, quantity), own in run.items():
        paper, first = claims(row).get((method, quantity)), row.methods[0]
        if method == GAP and paper:
            found[method, quantity] = Ranked(over_seeds(own.to_numpy()), paper)
        elif method != first and quantity in (REWARD, SAFE_GOAL) and (first, quantity) in run:
            found[method, quantity] = Ranked(paired(own, run[first, quantity]), paper)
    return found


@functools.cache
def distinct_claims():
    """(table, row, cell) of each. One that several tables make with the same sign is listed once."""
    found = {}
    for (table, name), row in ROWS.items():
        for cell, lead in claims(row).items() if table not in REDRAWN else ():
            found.setdefault((setting(table, name), row.methods[0], cell, lead > 0), (table, name, cell))
    return list(found.values())


def rankings(preset):
    for table, name, cell in distinct_claims():
        if ranked := differences(table, name, preset).get(cell):
            yield table, ranked


def environment(table):
    return EXPERIMENTS[table].title.split(":")[0]


def title(table):
    return table.replace("table", "Table ").replace("figure", "Figure ")


def with_margin(found, digits, sign=""):
    return f"{found.mean:{sign}.{digits}f}±{found.interval[1] - found.mean:.{digits}f}"


def score(table, name, preset, cell, digits):
    paper, own = ROWS[table, name].paper.get(cell), values(table, name, preset)[cell]
    return f"{own.mean():.{digits}f}" + ("" if paper is None else f" ({paper:.{digits}f})")


def counts():
    total, lines = len(distinct_claims()), []
    for preset, widths in NETWORKS.items():
        found = Counter(each.verdict for _, each in rankings(preset))
        lines.append([widths, *(found[verdict] for verdict in COLOURS), total - found.total()])
    return markdown(["Networks", "Agree", "Disagree", "Undecided", "Not run"], lines)


def by_row(preset, *tables):
    """A line for each row that has run: Shared's score, and the leads of Multihead and Multipolicy."""
    lines = []
    for table, name in (key for table in tables for key in ROWS if key[0] == table):
        if found := differences(table, name, preset):
            leads, digits = [found[method, REWARD] for method in THREE[1:]], DIGITS[environment(table)]
            seeds = "/".join(dict.fromkeys(str(each.ours.seeds) for each in leads))
            shared = score(table, name, preset, ("shared", REWARD), digits)
            lines.append([f"`{name}`", seeds, shared, *(each.text(digits) for each in leads)])
    return markdown(["Row", "Seeds", "Shared", "Multihead's lead", "Multipolicy's lead"], lines)


def by_method(*rows, preset="laptop", extras=False):
    """A line for each method of the paper's row that has run, and with `extras` for the others too."""
    lines = []
    for table, name in rows:
        row, run, digits = ROWS[table, name], values(table, name, preset), DIGITS[environment(table)]
        found = differences(table, name, preset)
        lines.append([f"**{title(table)}** `{name}`", "", "", ""])
        quantity = SAFE_GOAL if table == "figure12" else REWARD
        for method in dict.fromkeys([*row.methods, *(method for method, _ in run if extras)]):
            if (cell := (method, quantity)) in run:
                lead = found[cell].text(digits) if cell in found else ""
                lines.append([method, len(run[cell]), score(table, name, preset, cell, digits), lead])
    return markdown(["Method", "Seeds", "Score", "Lead"], lines)


def stagger():
    lines, shared, specialists = [], ("shared", REWARD), ("multipolicy", REWARD)
    for name in ("T=100", "T=500"):
        plain, run = values("figure2", name), values("figure2", name, staggered=True)
        gaps = paired(run[specialists], run[shared]), paired(run[shared], plain[shared])
        lines.append([f"`{name}`", *(with_margin(gap, 1, "+") for gap in gaps)])
    return markdown(["Staggered", "Multipolicy's lead", "Shared's gain from staggering"], lines)


def handoffs():
    lines = []
    for row in EXPERIMENTS["table16"].rows:
        found = differences("table16", row.name, "laptop")
        gaps = [found[cell] for cell in claims(row)]
        lines.append([f"`{row.name}`", gaps[0].ours.seeds, *(gap.text(3) for gap in gaps)])
    return markdown(["Row", "Seeds", "Carried", "Reset", "Reset − carried"], lines)


def calibration():
    lines = []
    for row in EXPERIMENTS["table12"].rows:
        lead = differences("table12", row.name, "laptop")["multipolicy", REWARD]
        lines.append([row.name, score("table12", row.name, "laptop", ("shared", REWARD), 3), lead.text(3)])
    return markdown(["Steps", "Shared", "Multipolicy's lead"], lines)


def geometry():
    shown, lines = [GEOMETRY[index] for index in (0, 2, 3, 4)], []
    for row in EXPERIMENTS["table9"].rows:
        run = values("table9", row.name)
        for method in (method for method in row.methods if (method, shown[0]) in run):
            cells = [
                f"{with_margin(over_seeds(run[method, each].to_numpy()), 2)} ({row.paper[method, each]:.2f})"
                for each in shown
            ]
            lines.append([f"`{row.name}`", method, *cells])
    return markdown(["Row", "Method", *map(str.capitalize, shown)], lines)


def warm_start():
    runs = pandas.read_csv(RESULTS / "warm_start.csv")
    scores = runs.pivot(index=["sampled", "maps", "seed"], columns="method", values="value")
    variants = (
        ("The row as it is, with a share of 0.2", 0, "warmstart"),
        ("A share of 0: plain specialists", 0, "multipolicy"),
        ("A share of 0.6", 0, "long warmstart"),
        ("Eight other sets of maps, one seed each", slice(1, None), "warmstart"),
    )
    lines = []
    for label, maps, method in variants:
        both = (scores.loc[sampled].loc[maps] for sampled in (False, True))
        lines.append([label, *(with_margin(paired(each[method], each.shared), 3, "+") for each in both)])
    return markdown(["Lead over Shared", "Deterministic actions", "Sampled actions"], lines)


def picture():
    """Each measured ranking: the paper's difference across, and ours upward."""
    figure = Figure(figsize=(7, 7), layout="constrained")
    *panels, key = figure.subplots(2, 2).flat
    for axes, (name, digits) in zip(panels, DIGITS.items(), strict=True):
        points = [
            (preset, each)
            for preset in NETWORKS
            for table, each in rankings(preset)
            if environment(table) == name
        ]
        for preset, (ours, paper) in points:
            colour = COLOURS[ranking(ours, paper)]
            axes.plot([paper] * 2, ours.interval, color=colour, linewidth=0.8, alpha=0.5)
            axes.plot(paper, ours.mean, "o" if preset == "laptop" else "D", color=colour, ms=4, zorder=3)
        reach = 2.5 * max(max(abs(each.paper), abs(each.ours.mean)) for _, each in points)
        linear = 10.0 ** (1 - digits)
        ticks = [each for each in np.outer([-1, 1], linear * 10.0 ** np.arange(3)).flat if abs(each) < reach]
        for axis, scale in (axes.xaxis, axes.set_xscale), (axes.yaxis, axes.set_yscale):
            scale("symlog", linthresh=linear, linscale=0.6)
            axis.set_ticks([0, *ticks], [f"{each:g}".replace("-", "−") for each in [0, *ticks]], fontsize=9)
        for end in (-reach, reach):
            axes.fill_between([0, end], 0, end, color=COLOURS["agrees"], alpha=0.06, linewidth=0)
        axes.plot([-reach, reach], [-reach, reach], ":", color="0.5", linewidth=0.8)
        axes.set(title=name, xlim=(-reach, reach), ylim=(-reach, reach))
        axes.set(xlabel="lead in the paper", ylabel="our lead")
    for verdict, colour in COLOURS.items():
        key.plot([], "s", color=colour, label=verdict)
    for marker, widths in zip("oD", NETWORKS.values(), strict=True):
        key.plot([], marker, color="black", ms=4, label=f"{widths} networks")
    key.plot([], color="0.5", linewidth=0.8, label="our 95% interval")
    key.plot([], ":", color="0.5", label="equal to the paper")
    key.fill([], color=COLOURS["agrees"], alpha=0.1, linewidth=0, label="the same sign")
    key.legend(title="Axes are logarithmic,\nbut linear near 0", loc="center", frameon=False, fontsize=12)
    key.set_axis_off()
    return figure


TABLES = {
    "paper-counts": counts,
    "paper-table10": functools.partial(by_row, "laptop", "table10"),
    "paper-table11": functools.partial(by_row, "laptop", "table11"),
    "paper-large": functools.partial(by_row, "paper", "table10", "table11"),
    "paper-dwell": functools.partial(by_row, "laptop", "figure2"),
    "paper-stagger": stagger,
    "paper-haps": functools.partial(
        by_method, ("table5", "5M"), ("table6", "5M"), ("table7", "maxjump"), ("table8", "M=10,T=500")
    ),
    "paper-geometry": geometry,
    "paper-calibration": calibration,
    "paper-grids": functools.partial(
        by_method, ("table13", "Z=128"), ("table15", "B0=1M,D=0.25,M=5"), ("figure12", "rho=0.9")
    ),
    "paper-handoffs": handoffs,
    "paper-methods": functools.partial(by_method, WARM_ROW, extras=True),
    "paper-warm-start": warm_start,
    "paper-warm-large": functools.partial(by_method, WARM_ROW, preset="paper"),
}
