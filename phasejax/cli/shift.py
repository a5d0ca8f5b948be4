"""`phasejax shift`: test users' logs, or run the experiments."""

import dataclasses
import itertools
import json
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from tyro.conf import Positional

from phasejax import analysis
from phasejax.cli.output import plain, refuse
from phasejax.core import checks
from phasejax.core.markup import listed
from phasejax.core.paths import as_given, local
from phasejax.shifts.logs import columns
from phasejax.shifts.means import shift
from phasejax.shifts.series import Series

SEEDING = ("by_seed", "seed_column")
READING = ("column", "phase_column", "step_column", "rows", "separator", "decimal", "encoding", *SEEDING)
TESTING = ("split", "split_step", "phases", "paired", "power", "size")
SIMULATING = ("experiment", "game", "learner", "episodes")


@dataclasses.dataclass(frozen=True)
class Command:
    """Did the mean return really move? Without files, run the experiments on a scripted opponent."""

    files: Positional[tuple[Path, ...]] = ()
    """One log to divide, or a log before and one after. A folder is one run's monitor or event files."""
    column: str | None = None
    """The column or TensorBoard tag of returns; by default the one named return, reward, r or the like."""
    phase_column: str | None = None
    """The column of labels; by default the one named phase."""
    phases: tuple[str, str] | None = None
    """The labels of before and after, where a log has more than two."""
    split: tuple[int, ...] = ()
    """How many episodes came before the change. A second number says where it was undone."""
    split_step: tuple[float, ...] = ()
    """The training step of the change. A second number says where it was undone."""
    step_column: str | None = None
    """The column of training steps; by default the one named global_step, step or the like."""
    by_seed: bool = False
    """The logs hold several runs: test one mean a seed, and not single episodes."""
    seed_column: str | None = None
    """The column of seeds; by default the one named seed or run. It turns --by-seed on."""
    rows: str | None = None
    """steps sums each episode's rows, and episodes takes every row for a whole one."""
    separator: str | None = None
    """Between cells: , or ; or | or tab; by default, that of the header."""
    encoding: str | None = None
    """Needed only if it is not UTF-8, UTF-16 or cp1252."""
    decimal: str | None = None
    """The decimal mark; by default, that of the numbers."""
    scan: bool = False
    """Search one log for changes."""
    window: int | None = None
    """Episodes on each side of a position in the scan; by default a tenth of the log."""
    margin: float | None = None
    """Test three phases, A, B, A, for a recovery to within this."""
    paired: bool = False
    """Episode i of each phase shares a seed or a start. With --by-seed, two logs have the same seeds."""
    autocorrelated: bool = False
    """Episodes depend on earlier ones, as a learning agent's do."""
    alpha: float = 0.05
    """The rate of false alarms."""
    power: float = 0.8
    """The chance of detection at which the detectable shift and the episodes needed are stated."""
    size: float | None = None
    """The shift to state the episodes needed for; by default the observed one."""
    experiment: str | None = None
    """null, positive, dynamics, recovery, staleness, sweep, scan or noise; by default all."""
    game: str = "matching"
    """The experiments' game."""
    learner: tuple[float, ...] = ()
    """The experiments' frozen learner, as action probabilities."""
    episodes: int = 400
    """In each phase of an experiment."""
    seed: int = 0
    plot: Path | None = None
    """Save the figure to this file; for all the experiments, to this folder."""
    json: bool = False
    """Print the result's fields. Values that are not finite become null."""

    def run(self) -> int:
        with warnings.catch_warnings():
            # Each result prints its own.
            warnings.filterwarnings("ignore", category=UserWarning, module="phasejax")
            results = {"log": self._test_logs()} if self.files else self._run_experiments()
        single = len(results) == 1
        if self.json:
            print(json.dumps(plain(next(iter(results.values())) if single else results), allow_nan=False))
        else:
            print("\n\n".join(f"{name}\n" * (not single) + str(result) for name, result in results.items()))
        if self.plot is not None:
            plot = local(self.plot)
            (plot.parent if single else plot).mkdir(parents=True, exist_ok=True)
            for name, result in results.items():
                result.plot(plot if single else plot / f"{name}.png")
        return 0

    def _run_experiments(self) -> dict[str, Any]:
        refuse(self, "without a log to read", *READING, *TESTING, "scan", "window", "autocorrelated")
        from phasejax.envs.games import GAMES, MatrixGame
        from phasejax.envs.scripted import Matching
        from phasejax.shifts.experiments.switches import NAMES, shift_experiment

        games = {"matching": Matching, **GAMES}
        game = games[checks.choice("game", self.game, games)]()
        names = [name for name in NAMES if name != "noise" or isinstance(game, MatrixGame)]
        return {
            name: shift_experiment(
                name,
                game=game,
                learner=self.learner or None,
                episodes=self.episodes,
                alpha=self.alpha,
                margin=self.margin if self.experiment or name == "recovery" else None,
                seed=self.seed,
            )
            for name in (names if self.experiment is None else [self.experiment])
        }

    def _test_logs(self) -> Any:
        refuse(self, "to a log; it is for the experiments", *SIMULATING)
        by_seed = self.by_seed or self.seed_column is not None
        logs = self._read(by_seed)
        options: dict[str, Any] = {"alpha": self.alpha, "autocorrelated": self.autocorrelated}
        if self.scan:
            refuse(self, "to a scan", *TESTING, *SEEDING, "margin")
            checks.whole(
                "the number of logs to scan (name the folder of a run's monitor files)", len(logs), most=1
            )
            return analysis.scan(logs[0].returns, window=self.window, seed=self.seed, **options)
        refuse(self, "without --scan", "window", "seed")
        if by_seed:
            refuse(self, "to the means of seeds, which are independent", "autocorrelated")
        paired = self.paired
        if len(logs) == 1:
            names, parts, shared_seeds = self._divide(logs[0])
            paired = paired or shared_seeds
        else:
            refuse(
                self,
                "to several logs, each of which is a phase",
                "split",
                "split_step",
                "phases",
                "phase_column",
            )
            names, parts = list(map(str, self.files)), self._each(logs)
        if len(parts) != (2 if self.margin is None else 3):
            raise ValueError(
                f"found {len(parts):,} phase{'s' * (len(parts) > 1)} ({listed(names, 20)}). A shift needs "
                "two, which --phases can pick from a phase column; a recovery needs three and --margin"
            )
        if not self.json:
            print(f"Phases, in order: {listed(names, 20)}")
            if by_seed:
                print(f"Each seed's mean counts as one episode{', paired by seed' * paired}.")
        if self.margin is None:
            return shift(*parts, paired=paired, power=self.power, size=self.size, **options)
        refuse(self, "to a recovery", "power", "size")
        return analysis.recovery(*parts, margin=self.margin, paired=paired, **options)

    def _read(self, by_seed: bool) -> list[analysis.Log]:
        """A log for each path; or one for all, where they are runs that are each divided."""
        reading = {option: getattr(self, option) for option in READING}
        divided = self.split or self.split_step or self.phases or self.phase_column or len(self.files) > 3
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as doubts:
            if by_seed and divided:
                logs = [analysis.read_log(*self.files, **reading)]
            else:
                logs = [analysis.read_log(file, **reading) for file in self.files]
            if (
                by_seed
                and len(logs) > 1
                and all(log.phases is not None and len(set(log.phases)) > 1 for log in logs)
            ):
                logs = [analysis.read_log(*self.files, **reading)]
        notes = [str(doubt.message) for doubt in doubts]
        if not by_seed and any(columns.first_of(log.columns, columns.SEEDS) is not None for log in logs):
            notes.append("the log has a column of seeds; if it holds several runs, give --by-seed")
        for note in dict.fromkeys(notes):
            print(f"warning: {note}", file=sys.stderr)
        return logs

    def _each(self, logs: list[analysis.Log]) -> list[Series]:
        """The returns of logs that are each a phase, or their seeds' means."""
        if logs[0].seeds is None:
            return [log.returns for log in logs]
        means = [_means(log, np.ones(len(log.returns), bool)) for log in logs]
        if not self.paired:
            return [np.array(list(each.values())) for each in means]
        # A run's folder or file has the same name under each path.
        means = [
            {seed.removeprefix(str(as_given(file))): mean for seed, mean in each.items()}
            for file, each in zip(self.files, means, strict=True)
        ]
        return _paired(means)

    def _divide(self, log: analysis.Log) -> tuple[list[str], list[Series], bool]:
        """The name and the returns of each phase of one log, and whether they are means of the same seeds."""
        if self.split_step:
            refuse(self, "with --split-step", "split", "phases", "phase_column")
            ends = [f"{step:,.0f}" for step in self.split_step]
            names = [f"up to step {end}" for end in ends] + [f"after step {ends[-1]}"]
            return names, log.split(*self.split_step), log.seeds is not None
        names, masks = self._masks(log)
        if log.seeds is None:
            return names, [log.returns[mask] for mask in masks], False
        means = [_means(log, mask) for mask in masks]
        if self.paired or self.split or len(set().union(*means)) < sum(map(len, means)):
            return names, _paired(means), True
        return names, [np.array(list(each.values())) for each in means], False

    def _masks(self, log: analysis.Log) -> tuple[list[str], list[np.ndarray]]:
        """The name of each phase, and which episodes are in it."""
        if self.split:
            number = _numbers(log)
            refuse(self, "with --split", "phases", "phase_column")
            bounds = [0, *self.split, count := int(number.max()) + 1]
            if (np.diff(bounds) < 1).any():
                raise ValueError(
                    f"--split must rise and leave episodes on each side, and {self.files[0]} has {count:,}"
                )
            names = [f"episodes {bounds[at] + 1} to {bounds[at + 1]}" for at in range(len(bounds) - 1)]
            return names, [(low <= number) & (number < high) for low, high in itertools.pairwise(bounds)]
        if log.phases is None:
            raise ValueError(
                f"{self.files[0]} has no phase column; its columns are {listed(log.columns, 20)}. "
                "Give --phase-column, --split, --split-step or a second file, or search it with --scan"
            )
        labels = list(dict.fromkeys(log.phases))
        if self.margin is not None:
            refuse(self, "to a recovery", "phases")
            block = _blocks(log)
            if block.max() == 2 and all(len(set(log.phases[block == at])) == 1 for at in range(3)):
                return [log.phases[block == at][0] for at in range(3)], [block == at for at in range(3)]
        if self.phases is not None:
            labels = [checks.choice("phase", label, labels) for label in dict.fromkeys(self.phases)]
        elif len(labels) > 3:
            raise ValueError(f"found {len(labels):,} phases ({listed(labels, 20)}); pick two with --phases")
        return labels, [log.phases == label for label in labels]


def _by_seed(log: analysis.Log, values: Any) -> Any:
    import pandas

    return pandas.Series(values).groupby(
        np.zeros(len(values), np.int8) if log.seeds is None else log.seeds, sort=False
    )


def _numbers(log: analysis.Log) -> np.ndarray:
    """How many episodes of its seed came before each."""
    return (
        np.arange(len(log.returns)) if log.seeds is None else _by_seed(log, log.returns).cumcount().to_numpy()
    )


def _blocks(log: analysis.Log) -> np.ndarray:
    """How often the phase of its seed had changed before each episode."""
    changed = _by_seed(log, log.phases).shift().to_numpy() != log.phases
    return _by_seed(log, changed).cumsum().to_numpy() - 1


def _means(log: analysis.Log, mask: np.ndarray) -> dict[str, float]:
    return _by_seed(log, np.where(mask, log.returns, np.nan)).mean().dropna().to_dict()


def _paired(means: list[dict[str, float]]) -> list[Series]:
    if lone := set().union(*means) - set(means[0]).intersection(*means):
        raise ValueError(f"seed {min(lone)!r} has no episodes in one of the phases, so it cannot be paired")
    return [np.array([each[seed] for seed in means[0]]) for each in means]
