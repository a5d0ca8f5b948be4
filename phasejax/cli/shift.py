"""`phasejax shift`: test users' logs, or run the experiments."""

import dataclasses
import json
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from tyro.conf import Positional

from phasejax import analysis
from phasejax.analysis.shifts.means import shift
from phasejax.analysis.shifts.series import Series
from phasejax.core import checks

READING = ("column", "phase_column", "separator", "decimal")
TESTING = ("split", "phases", "paired", "power", "size")
SIMULATING = ("experiment", "game", "learner", "episodes")


@dataclasses.dataclass(frozen=True)
class Command:
    """Did the mean return really move? Without files, run the experiments on a scripted opponent."""

    files: Positional[tuple[Path, ...]] = ()
    """One log to divide, or a log before and one after. A folder is the monitor files of one run."""
    column: str | None = None
    """The column of returns; by default the one named return, reward, r or the like."""
    phase_column: str | None = None
    """The column of labels; by default the one named phase."""
    phases: tuple[str, str] | None = None
    """The labels of before and after, where a log has more than two."""
    split: tuple[int, ...] = ()
    """How many episodes came before the change. A second number says where it was undone."""
    separator: str = ","
    """Between cells: , or ; or | or tab."""
    decimal: str | None = None
    """The decimal mark; by default a comma where the separator is ; and a point elsewhere."""
    scan: bool = False
    """Search one log for changes."""
    window: int | None = None
    """Episodes on each side of a position in the scan; by default a tenth of the log."""
    margin: float | None = None
    """Test three phases, A, B, A, for a recovery to within this."""
    paired: bool = False
    """Episode i of each phase shares a seed or a start."""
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
            print(json.dumps(_plain(next(iter(results.values())) if single else results), allow_nan=False))
        else:
            print("\n\n".join(f"{name}\n" * (not single) + str(result) for name, result in results.items()))
        if self.plot is not None:
            (self.plot.parent if single else self.plot).mkdir(parents=True, exist_ok=True)
            for name, result in results.items():
                result.plot(self.plot if single else self.plot / f"{name}.png")
        return 0

    def _refuse(self, where: str, *options: str) -> None:
        """An option that would be ignored is an error, since its user expects it to act."""
        for option in options:
            if getattr(self, option) != getattr(Command, option):
                raise ValueError(f"--{option.replace('_', '-')} does not apply {where}")

    def _run_experiments(self) -> dict[str, Any]:
        self._refuse("without a log to read", *READING, *TESTING, "scan", "window", "autocorrelated")
        from phasejax.envs.games import GAMES, MatrixGame
        from phasejax.envs.scripted import Matching
        from phasejax.studies.shifts.experiments import NAMES, shift_experiment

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
        self._refuse("to a log; it is for the experiments", *SIMULATING)
        reading = {option: getattr(self, option) for option in READING}
        logs = [analysis.read_log(file, **reading) for file in self.files]
        options: dict[str, Any] = {"alpha": self.alpha, "autocorrelated": self.autocorrelated}
        if self.scan:
            self._refuse("to a scan", *TESTING, "margin")
            checks.whole(
                "the number of logs to scan (name the folder of a run's monitor files)", len(logs), most=1
            )
            return analysis.scan(logs[0].returns, window=self.window, seed=self.seed, **options)
        self._refuse("without --scan", "window", "seed")
        if len(logs) == 1:
            names, parts = self._divide(logs[0])
        else:
            self._refuse("to several logs, each of which is a phase", "split", "phases", "phase_column")
            names, parts = list(map(str, self.files)), [log.returns for log in logs]
        if len(parts) != (2 if self.margin is None else 3):
            raise ValueError(
                f"found {len(parts):,} phase{'s' * (len(parts) > 1)} ({_listed(names)}). A shift needs two, "
                "which --phases can pick from a phase column; a recovery needs three and --margin"
            )
        if not self.json:
            print(f"Phases, in order: {_listed(names)}")
        if self.margin is None:
            return shift(*parts, paired=self.paired, power=self.power, size=self.size, **options)
        self._refuse("to a recovery", "power", "size")
        return analysis.recovery(*parts, margin=self.margin, paired=self.paired, **options)

    def _divide(self, log: analysis.Log) -> tuple[list[str], list[Series]]:
        """The name and the returns of each phase of one log."""
        count = len(log.returns)
        if self.split:
            self._refuse("with --split", "phases", "phase_column")
            bounds = [0, *self.split, count]
            if (np.diff(bounds) < 1).any():
                raise ValueError(
                    f"--split must rise and leave episodes on each side, and {self.files[0]} has {count:,}"
                )
            names = [f"episodes {bounds[at] + 1} to {bounds[at + 1]}" for at in range(len(bounds) - 1)]
            return names, np.split(log.returns, self.split)
        if log.phases is None:
            raise ValueError(
                f"{self.files[0]} has no phase column; its columns are {_listed(log.columns)}. "
                "Give --phase-column, --split or a second file, or search it with --scan"
            )
        labels = list(dict.fromkeys(log.phases))
        starts = np.flatnonzero(log.phases[1:] != log.phases[:-1]) + 1
        if self.margin is not None:
            self._refuse("to a recovery", "phases")
            if len(starts) == 2:
                return list(log.phases[[0, *starts]]), np.split(log.returns, starts)
        if self.phases is not None:
            labels = [checks.choice("phase", label, labels) for label in dict.fromkeys(self.phases)]
        elif len(labels) > 3:
            raise ValueError(f"found {len(labels):,} phases ({_listed(labels)}); pick two with --phases")
        return labels, [log.returns[log.phases == label] for label in labels]


def _listed(names: Any) -> str:
    return ", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {name: item for name, item in vars(value).items() if not name.startswith("_")}
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
