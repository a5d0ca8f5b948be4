"""Episode returns from CSV logs, Stable-Baselines3's monitor files among them."""

import csv
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from phasejax.core import checks

RETURN_NAMES = ("return", "returns", "episode_return", "reward", "rewards", "episode_reward", "r")
SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
HEADER_ROWS = 100
MOST_BYTES = 2**28
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.IGNORECASE)

Row = tuple[int, list[str]]
"""A line number and its cells."""


@dataclass(frozen=True, eq=False)
class Log:
    """One entry an episode, in the order played."""

    returns: Float[np.ndarray, " episodes"]
    phases: Shaped[np.ndarray, " episodes"] | None
    """Each episode's label, as text; None when the log has no phase column."""
    columns: tuple[str, ...]
    """Every column of the file."""


def read_log(
    *paths: str | PathLike[str],
    column: str | None = None,
    phase_column: str | None = None,
    separator: str = ",",
    decimal: str | None = None,
) -> Log:
    """Read a UTF-8 CSV file with one row an episode, or a bare list of numbers.

    Several paths, or a folder, must be the monitor files of one Stable-Baselines3 run. Their episodes are
    merged in the order in which they ended.

    Args:
        paths: The files.
        column: The column of returns; by default the one named return, reward, r or the like.
        phase_column: The column of labels; by default the one named phase, if there is one.
        separator: Between cells: ",", ";", "|" or "tab".
        decimal: "." or ","; by default a comma where the separator is ";", and a point elsewhere.
    """
    checks.whole("the number of paths", len(paths))
    separator = checks.choice("separator", "\t" if separator == "tab" else separator, SEPARATORS)
    decimal = checks.choice("decimal mark", decimal or ("," if separator == ";" else "."), ".,")
    sheets = [_sheet(file, column, separator) for path in map(Path, paths) for file in _files(path)]
    returns = np.concatenate([sheet.numbers(column, decimal) for sheet in sheets])
    order = np.arange(len(returns))
    if len(sheets) > 1:
        order = np.argsort(np.concatenate([sheet.end_times(decimal) for sheet in sheets]), kind="stable")
    phases = None
    if phase_column is not None or "phase" in map(_key, sheets[0].columns):
        labels = [label for sheet in sheets for label in sheet.cells(phase_column or "phase")]
        phases = np.array(labels, object)[order]
    return Log(returns[order], phases, tuple(sheets[0].columns))


class Sheet(NamedTuple):
    """A file's table. A column is asked for by name, and None asks for the returns."""

    path: Path
    preamble: str
    columns: list[str]
    rows: list[Row]

    def place(self, column: str | None) -> int:
        found = [at for at, name in enumerate(self.columns) if _is_named(name, column)]
        if len(found) == 1:
            return found[0]
        wanted = "column of returns" if column is None else f"column {column!r}"
        mend = " Name one with the `column` option." * (column is None)
        present = ", ".join(repr(name[:60]) for name in self.columns[:40])
        how_many = "more than one" if found else "no"
        raise ValueError(f"{self.path} has {how_many} {wanted}. Its columns are {present}.{mend}")

    def cells(self, column: str | None) -> list[str]:
        at = self.place(column)
        cells = [row[at].strip() for _, row in self.rows]
        self._refuse(column, [index for index, cell in enumerate(cells) if not cell], "is empty")
        return cells

    def numbers(self, column: str | None, decimal: str) -> Float[np.ndarray, " episodes"]:
        cells = self.cells(column)
        spelling = str.maketrans("\N{MINUS SIGN}.,", "-.," if decimal == "." else "-,.")
        plain = (cell.translate(spelling) for cell in cells)
        values = np.array([float(cell) if NUMBER.fullmatch(cell) else math.nan for cell in plain])
        if bad := np.flatnonzero(~np.isfinite(values)).tolist():
            cell = cells[bad[0]]
            fault = f"holds {cell[:40]!r}, which is not a plain finite number"
            if set(cell) & set(".,") - {decimal}:
                fault += (
                    f" with the decimal mark {decimal!r}; set the `decimal` option, or remove digit grouping"
                )
            self._refuse(column, bad, fault)
        return values

    def end_times(self, decimal: str) -> Float[np.ndarray, " episodes"]:
        if not (start := re.search(rf't_start"?:\s*({NUMBER.pattern})', self.preamble)):
            raise ValueError(
                f"{self.path} does not start as a monitor file does, with its t_start, "
                "so its episodes cannot be merged in time with those of other files"
            )
        return float(start[1]) + self.numbers("t", decimal)

    def _refuse(self, column: str | None, indices: Sequence[int], fault: str) -> None:
        if indices:
            first, *others = (f"row {self.rows[index][0]}" for index in indices[:6])
            more = f" (also {', '.join(others)}{', ...' * (len(indices) > 6)})" * bool(others)
            raise ValueError(f"{self.path}, {first}: {self.columns[self.place(column)]!r} {fault}{more}")


def _files(path: Path) -> list[Path]:
    files = sorted(path.glob("*monitor.csv")) if path.is_dir() else [path]
    if not files:
        raise ValueError(f"{path} is a folder with no monitor files (*monitor.csv); name the file to read")
    return files


def _key(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def _is_named(name: str, column: str | None) -> bool:
    return _key(name) in RETURN_NAMES if column is None else _key(name) == _key(column)


def _rows(path: Path, separator: str) -> Iterator[Row]:
    """The rows that are not blank. A lone pair of quotes stays: it is how pandas writes a missing value."""
    checks.whole(f"the size of {path} in bytes", path.stat().st_size, least=0, most=MOST_BYTES)
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=separator, strict=True)
        try:
            yield from ((reader.line_num, row) for row in reader if "".join(row).strip() or row == [""])
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not in the UTF-8 encoding; save it as CSV UTF-8") from None
        except csv.Error as error:
            raise ValueError(
                f"{path}, row {reader.line_num}: {error}; check the quotes and the `separator` option"
            ) from None


def _sheet(path: Path, column: str | None, separator: str) -> Sheet:
    """The header is the first row that names the returns. Titles and comments may come above it."""
    rows = list(_rows(path, separator))
    early = [at for at, (_, row) in enumerate(rows[:HEADER_ROWS]) if not re.match(r"\s*#.", row[0])]
    if not early:
        raise ValueError(f"{path} starts with nothing but comments" if rows else f"{path} is empty")
    header = next((at for at in early if any(_is_named(cell, column) for cell in rows[at][1])), None)
    if header is None:
        _refuse_other_separator(path, [rows[at] for at in early], column, separator)
    words = [sum(not re.fullmatch(r"[-+.,\deE\s]*", cell) for cell in rows[at][1]) for at in early]
    if header is None and not words[0] and len(rows[early[0]][1]) <= 2:
        sheet = Sheet(path, "", ["return"], rows[early[0] :])
    else:
        # Without the column, the wordiest row is the one to show as the columns present.
        header = early[int(np.argmax(words))] if header is None else header
        columns = [cell.strip() for cell in rows[header][1]]
        while columns and not columns[-1]:
            columns.pop()
        preamble = " ".join(itertools.chain.from_iterable(row for _, row in rows[:header]))
        sheet = Sheet(path, preamble, columns, rows[header + 1 :])
    sheet.place(column)
    _check_rows(sheet)
    return sheet


def _refuse_other_separator(path: Path, rows: Sequence[Row], column: str | None, separator: str) -> None:
    for (number, row), (mark, marks) in itertools.product(rows, SEPARATORS.items()):
        if mark != separator and any(_is_named(cell.strip('"'), column) for cell in "".join(row).split(mark)):
            option = "tab" if mark == "\t" else mark
            raise ValueError(
                f"{path}, row {number}: the columns in {separator.join(row)[:80]!r} are separated "
                f"by {marks}, not {SEPARATORS[separator]}; set the `separator` option to {option!r}"
            )


def _check_rows(sheet: Sheet) -> None:
    if not sheet.rows:
        raise ValueError(f"{sheet.path} has a header and no episodes")
    width = len(sheet.columns)
    for number, row in sheet.rows:
        if len(row) < width or "".join(row[width:]).strip():
            mend = "; add a header, or for decimal commas set the `separator` option to ';'" * (width == 1)
            raise ValueError(
                f"{sheet.path}, row {number}: the number of cells is {len(row)}, not {width}, "
                f"in {str(row)[:80]}{mend}"
            )
    for number, row in sheet.rows[-5:]:
        for cell, first in zip(row, sheet.rows[0][1], strict=False):
            if SUMMARY.fullmatch(cell.strip()) and not SUMMARY.fullmatch(first.strip()):
                raise ValueError(
                    f"{sheet.path}, row {number}: {cell!r} marks a summary, not an episode; remove it"
                )
