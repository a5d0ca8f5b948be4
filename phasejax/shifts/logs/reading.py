"""Episode returns from other programs' logs: tables, Stable-Baselines3, TensorBoard and Weights & Biases."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Shaped

from phasejax.core import checks
from phasejax.core.paths import as_given
from phasejax.shifts.logs import events, runs
from phasejax.shifts.logs.sheets import SEPARATORS, EmptyLogError
from phasejax.shifts.means import warn
from phasejax.shifts.series import Series


@dataclass(frozen=True, eq=False)
class Log:
    """One entry an episode, in the order played."""

    returns: Float[np.ndarray, " episodes"]
    """What `shift` takes. To compare two files, read each by itself."""
    phases: Shaped[np.ndarray, " episodes"] | None
    """Each episode's label, as text; None when the log has no phase column."""
    columns: tuple[str, ...]
    """Every column of the file, or every tag."""
    steps: Float[np.ndarray, " episodes"] | None = field(default=None, kw_only=True)
    """The training step at which each episode ended; None when the log has none."""
    seeds: Shaped[np.ndarray, " episodes"] | None = field(default=None, kw_only=True)
    """Each episode's seed or run, as text; None unless the log was read `by_seed`."""

    def split(self, *steps: float) -> list[Series]:
        """The returns up to and at each training step, and those after the last.

        A log that was read `by_seed` gives one mean a seed in each part, for `shift(..., paired=True)`.

        Raises:
            ValueError: If the log has no training steps, they fall, or a part would be empty.
        """
        bounds = [checks.number("each step", step) for step in steps]
        if not bounds or (np.diff(bounds) <= 0).any():
            raise ValueError(f"give one step to split at, or several that rise, not {list(steps)}")
        own = self._rising_steps()
        part = np.searchsorted(bounds, own)
        if np.bincount(part, minlength=len(bounds) + 1).min() == 0:
            raise ValueError(
                f"a split at {' and '.join(f'{bound:,.0f}' for bound in bounds)} leaves a part with no "
                f"episodes; the log's steps run from {own.min():,.0f} to {own.max():,.0f}"
            )
        masks = (part == at for at in range(len(bounds) + 1))
        return [self.returns[mask] if self.seeds is None else self.seed_means(mask) for mask in masks]

    def seed_means(self, where: Bool[np.ndarray, " episodes"] | None = None) -> Float[np.ndarray, " seeds"]:
        """Each seed's mean return, over the episodes that `where` picks. Seeds go in the log's order.

        Raises:
            ValueError: If the log was not read `by_seed`, or `where` leaves a seed with no episodes.
        """
        import pandas

        if self.seeds is None:
            raise ValueError("this log has no seeds; read it with `by_seed` on")
        where = np.ones(len(self.returns), bool) if where is None else np.asarray(where)
        if where.shape != self.returns.shape or where.dtype != bool:
            raise ValueError(f"where must be True or False for each of {len(self.returns):,} episodes")
        seed, names = pandas.factorize(self.seeds)
        counts = np.bincount(seed[where], minlength=len(names))
        if not counts.all():
            raise ValueError(
                f"seed {names[counts.argmin()]!r} has no episodes in one of the parts; leave that run out"
            )
        return np.bincount(seed[where], self.returns[where]) / counts

    def _rising_steps(self) -> Float[np.ndarray, " episodes"]:
        if self.steps is None:
            raise ValueError(
                f"the log has no training steps; its columns are {', '.join(map(repr, self.columns[:40]))}. "
                "Name one with the `step_column` option"
            )
        if (missing := np.flatnonzero(~np.isfinite(self.steps))).size:
            raise ValueError(f"episode {missing[0] + 1:,} of the log has no training step")
        order = _by_seed(self.seeds, np.zeros(len(self.steps)))
        falls = np.diff(self.steps[order]) < 0
        if self.seeds is not None:
            falls &= self.seeds[order][1:] == self.seeds[order][:-1]
        if falls.any():
            before, after = order[falls.argmax() :][:2]
            raise ValueError(
                f"the steps fall from {self.steps[before]:,.0f} to {self.steps[after]:,.0f} at episode "
                f"{after + 1:,}. If the log holds several runs, turn `by_seed` on; or name the column of "
                "training steps with the `step_column` option, which sorts the episodes by it"
            )
        return self.steps


def read_log(
    *paths: str | PathLike[str],
    column: str | None = None,
    phase_column: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    step_column: str | None = None,
    seed_column: str | None = None,
    by_seed: bool = False,
    rows: str | None = None,
    encoding: str | None = None,
) -> Log:
    """Read episode returns from a table, a bare list of numbers, or TensorBoard's event files.

    Several paths, or a folder, are one run. Stable-Baselines3's monitor files are merged in the order in
    which their episodes ended, and an idle worker is passed over. A resumed run keeps its order, unless only
    some files were resumed, which is an error. Of event files every point is read, and a damaged one gets a
    warning. In a Weights & Biases export, the columns headed `run - metric` are the runs, and `__MIN` and
    `__MAX` are ignored.

    A table may have up to 2 GiB. Its rows are treated like this:

    - Titles, blank rows, `#` comments, repeated headers and the header of `numpy.savetxt` are understood.
    - Rows without a return are left out, if they log other things or are the majority.
    - A row with "Total", "Mean" or the like in place of an episode's number is left out. If rows have no
      numbers, or the word is unknown, that is an error.
    - An unlabelled last row that equals the sum or the mean of the others gets a `UserWarning`.
    - A lone `0` above a list, as pandas heads a series with no name, is an error unless `column="0"`.
    - Repeated episode numbers or a `done` column suggest a row a step, and are an error without `rows`.

    Args:
        *paths: The files or folders.
        column: The column or tag of returns. By default it is the one named return, reward, r,
            charts/episodic_return or the like, in any case. A running mean is the last choice, with a
            warning.
        phase_column: The column of labels; by default the one named phase, if there is one.
        separator: Between cells: ",", ";", "|", " " or "tab"; by default, that of the header.
        decimal: "." or ","; by default, that of the numbers.
        step_column: The column of training steps, by which the episodes are then sorted. By default the order
            stays, and the steps are TensorBoard's own, the running total of a monitor's episode lengths, or
            the column named global_step, step or the like, with _step as the last choice.
        seed_column: The column of seeds; by default the one named seed or run. It turns `by_seed` on.
        by_seed: Read several runs. Each path is one, as is each subfolder or CSV file in a folder, each value
            of the seed column, and each run's column in a Weights & Biases export.
        rows: "steps" sums each episode's rows, and "episodes" takes every row for a whole one.
        encoding: Needed only if it is not UTF-8, cp1252, or UTF-16 with a byte-order mark.

    Returns:
        The episodes, in the order played.

    Raises:
        ValueError: If a return is missing or no number, a row is ragged, or a number such as `1,234` is
            ambiguous; the message names the row. Also if the column is not found, TensorBoard's steps fall,
            or the paths hold several runs without `by_seed`. A column of seeds is ignored without it.
        ModuleNotFoundError: For event files, if the `tensorboard` extra is not installed.
    """
    checks.whole("the number of paths", len(paths))
    separator = "\t" if separator == "tab" else separator
    reader = runs.Reader(
        column=column,
        phase_column=phase_column,
        step_column=step_column,
        seed_column=seed_column,
        by_seed=checks.flag("by_seed", by_seed) or seed_column is not None,
        rows=rows and checks.choice("kind of rows", rows, ("episodes", "steps")),
        separator=separator and checks.choice("separator", separator, SEPARATORS),
        decimal=decimal and checks.choice("decimal mark", decimal, ".,"),
        encoding=encoding and _known(encoding),
    )
    found = _read(reader, [as_given(path) for path in paths])
    if step_column is not None:
        found = found[_by_seed(found.seeds, found.steps)]
    warn(list(dict.fromkeys(reader.doubts)))
    return Log(found.returns, found.phases, found.names, steps=found.steps, seeds=found.seeds)


def _known(encoding: str) -> str:
    try:
        return codecs.lookup(encoding).name
    except LookupError as error:
        raise ValueError(str(error)) from None


def _read(reader: runs.Reader, paths: Sequence[Path]) -> runs.Episodes:
    given = [run for path in paths for run in _runs(path, reader.by_seed)]
    every = [file.resolve() for _, files in given for file in files]
    if len(set(every)) < len(every):
        raise ValueError(f"{max(every, key=every.count)} is named twice, so its episodes would count twice")
    if not reader.by_seed and len(given) == len(paths):
        files = [file for _, files in given for file in files]
        if len({file.parent for file in files if file.match(events.PATTERN)}) < 2:
            return reader.run(files)
    if reader.by_seed:
        # The files of a run's workers, or of its restarts, are one run however they are named.
        grouped: dict[Path, list[Path]] = {}
        for name, files in given:
            shared = name.is_file() and name.match(events.PATTERN) and name.suffix != ".csv"
            grouped.setdefault(name.parent if shared else name, []).extend(files)
        given = list(grouped.items())
    read, idle = {}, {}
    for name, files in given:
        try:
            read[name] = reader.run(files)
        except EmptyLogError as error:
            idle[name] = error
    if not read:
        raise next(iter(idle.values()))
    if not reader.by_seed:
        if len(read) > 1:
            where = paths[0] if len(paths) == 1 else "the list of paths"
            raise ValueError(runs.several_runs(where, list(map(str, read)), "name one"))
        return next(iter(read.values()))
    reader.doubts.extend(
        f"{name} has no episodes, and was left out" for name in idle if not set(name.parents) & set(read)
    )
    parts = [runs.labelled(run, str(name)) for name, run in read.items()]
    seeds = [part.seeds for part in parts if part.seeds is not None]
    if len(seeds) > 1 and len(set().union(*seeds)) < sum(len(set(own)) for own in seeds):
        # The same seed in two files is two runs.
        named = (np.array(f"{name}: ", object) + own for name, own in zip(read, seeds, strict=True))
        parts = [replace(part, seeds=own) for part, own in zip(parts, named, strict=True)]
    return runs.joined(parts)


def _runs(path: Path, by_seed: bool) -> list[tuple[Path, list[Path]]]:
    """The name and the files of each run at or under `path`."""
    if not path.is_dir():
        return [(path, [path])]
    if monitors := sorted(path.glob(runs.MONITORS)):
        return [(path, monitors)]
    for pattern in (runs.MONITORS, events.PATTERN):
        folders: dict[Path, list[Path]] = {}
        for file in filter(Path.is_file, sorted(path.rglob(pattern))):
            folders.setdefault(file.parent, []).append(file)
        if folders:
            return list(folders.items())
    if by_seed and (tables := sorted(path.glob("*.csv"))):
        return [(table, [table]) for table in tables]
    raise ValueError(
        f"{path} is a folder with no monitor files ({runs.MONITORS}) or event files; "
        "name the file to read, or turn `by_seed` on if each CSV file in it is a run"
    )


def _by_seed(seeds: np.ndarray | None, steps: np.ndarray | None) -> np.ndarray:
    """The order by seed, as they first appear, and then by step."""
    import pandas

    assert steps is not None
    return np.lexsort((steps,) if seeds is None else (steps, pandas.factorize(seeds)[0]))
