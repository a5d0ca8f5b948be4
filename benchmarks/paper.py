"""The runs of docs/results/paper.md, with every seed's values kept in one CSV file.

    python benchmarks/paper.py                       # those that the file lacks
    python benchmarks/paper.py --runs aligned two-goal

Each is one `pj.reproduce` call. It resumes from `--checkpoint`, and replaces its own lines of `--results`.
Then `python benchmarks/tables.py` writes the page's tables anew.
"""

import sys
from pathlib import Path

import pandas
import tyro
from filelock import FileLock

import phasejax as pj
from phasejax.studies.paper.reproduction import EXPERIMENTS

RESULTS = Path(__file__).parent / "results" / "paper.csv"
PICTURES = Path(__file__).parents[1] / "docs" / "results"
COLUMNS = ["run", "exhibit", "preset", "staggered", "row", "method", "quantity", "steps", "seed", "value"]
PAIR = ["shared", "multipolicy"]
EXTRAS = ["warmstart", "handoffaware", "handoffwarm", "pcgrad", "cagrad", "distilled", "teacherkl"]
WARM = {"name": "table14", "rows": ["D=0.25,M=5,T=100"], "methods": ["shared", "warmstart"]}
TWO_PHASES = {"name": "table11", "rows": ["M=2"]}
AFTER_THREE, AFTER_FIVE = range(3, 12), range(5, 12)
"""More seeds, for a ranking that the paper's three or five left undecided. There is no third round."""
REPEATS = ("identical", "maxjump", "M=10,T=1000,10M", "M=20,T=1000,20M")
"""Rows of Table 11 with the settings of another row of Table 10 or 11, which has more seeds."""


def laptop(name, *rows, **changes):
    """With no rows, the whole table. The seeds are the paper's unless `changes` has some."""
    return {"name": name, "rows": rows or None, "preset": "laptop"} | changes


def row_by_row(name):
    rows = [row.name for row in EXPERIMENTS[name].rows if row.name not in REPEATS]
    return {f"{name}:{row}": laptop(name, row) for row in rows}


RUNS = {
    # A run that does not call `laptop` has the paper's [256, 256] networks.
    "pendulum": TWO_PHASES,
    "identical": {"name": "table10", "rows": ["h=0"], "seeds": 3},
    "distinct": {"name": "table10", "rows": ["h=1"], "seeds": 3},
    "warm": WARM | {"seeds": 3},
    "short": laptop("figure2", "T=100"),
    "long": laptop("figure2", "T=500"),
    "short-staggered": laptop("figure2", "T=100", methods=PAIR, ppo=pj.PPO(stagger=True)),
    "long-staggered": laptop("figure2", "T=500", methods=PAIR, ppo=pj.PPO(stagger=True)),
    "geometry-2": laptop("table9", "M=2"),
    "geometry-20": laptop("table9", "M=20"),
    "aligned": laptop("table16", "aligned"),
    "bottleneck": laptop("table16", "bottleneck"),
    "closed-trap": laptop("table16", "closed_trap"),
    "two-goal": laptop("figure12", "rho=0.9"),
    "methods": laptop("table14", "D=0.25,M=5,T=100", methods=PAIR + EXTRAS, seeds=5),
    # "long" has the other methods of these two rows.
    "table5": laptop("table5", "5M", methods=["multipolicy+clock"]),
    "table6": laptop("table6", methods=["shared-wide"]),
    "table8": laptop("table8", "M=10,T=500", methods=["multipolicy", "warmstart"]),
    "table12": laptop("table12"),
    "table13": laptop("table13", "Z=128", methods=["shared", "multihead"]),
    "table15": laptop("table15", "B0=1M,D=0.25,M=5", methods=[*PAIR, "multipolicy+clock"]),
    "figure8": laptop("figure8"),
    "figure9": laptop("figure9"),
    "figure10": laptop("figure10", "10M", seeds=3),
    "figure11": laptop("figure11", "5M"),
    "more:h=1": laptop("table10", "h=1", methods=["shared", "multihead"], seeds=AFTER_FIVE),
    "more:methods": laptop("table14", "D=0.25,M=5,T=100", methods=[*PAIR, "warmstart"], seeds=AFTER_FIVE),
    "more:two-goal": laptop("figure12", "rho=0.9", methods=["shared", "multihead+clock"], seeds=AFTER_FIVE),
    "more:closed-trap": laptop("figure13", "closed_trap", seeds=AFTER_FIVE),
    "more:table12": laptop("table12", seeds=AFTER_THREE),
    "more:M=2": laptop("table11", "M=2", seeds=AFTER_FIVE),
    "more:pendulum": TWO_PHASES | {"methods": ["shared", "multihead"], "seeds": AFTER_FIVE},
    "more:warm": WARM | {"seeds": AFTER_THREE},
    **row_by_row("table10"),
    **row_by_row("table11"),
}


def stored(path):
    return pandas.read_csv(path) if path.exists() else pandas.DataFrame(columns=COLUMNS)


def record(name, lines, path):
    # One process a core, each with its own `--runs` and `--checkpoint`, may share the file.
    with FileLock(path.with_suffix(".lock")):
        old = stored(path)
        lines = pandas.concat([old[old.run != name], lines.assign(run=name)])[COLUMNS]
        lines.sort_values("run", kind="stable").to_csv(path, index=False, float_format="%.6g")


def main(runs: tuple[str, ...] = (), results: Path = RESULTS, checkpoint: Path = Path("paper-runs")) -> None:
    if unknown := set(runs) - set(RUNS):
        sys.exit(f"there is no run {min(unknown)!r}; choose from {' '.join(RUNS)}")
    done = set(stored(results).run)
    for name in runs or [name for name in RUNS if name not in done]:
        result = pj.reproduce(**RUNS[name], checkpoint=checkpoint, progress=sys.stderr.isatty())
        print(result, flush=True)
        labels = {"exhibit": result.name, "preset": result.preset, "staggered": "ppo" in RUNS[name]}
        record(name, result.to_frame().assign(**labels), results)
        if name.startswith("figure") and results == RESULTS:
            result.plot(PICTURES / f"{name}.png")


if __name__ == "__main__":
    tyro.cli(main)
