"""Which rows of a table are episodes: not its comments, its totals, or the steps within an episode."""

import itertools
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from phasejax.analysis.shifts import columns
from phasejax.analysis.shifts.sheets import COMMENT, FIGURES, HEAD_ROWS, Mask, Sheet

LAST_ROWS = 12
SUMMARY = re.compile(
    r"((grand|sub|overall)\W?)?(totals?|totale|sum|summe|summa|suma|somme|gesamt|mean|average|avg|median|"
    r"mittelwert|durchschnitt|moyenne|std|stdev|sd|min|max|minimum|maximum|count|overall|25%|50%|75%)(?![^\W_]):?",
    re.IGNORECASE,
)
FOOTER = "as in a footer or a summary, which is no episode; remove the row"
PLAYERS = re.compile(
    r"(.*_)?(phase|seed|run|trial|env|worker|agent|player|rank|task|level)(_(id|idx|index))?"
)
"""Columns that tell apart episodes with the same number."""
OF_STEP = ("reward", "rewards", "r")
ENDINGS = ("done", "dones", "terminated", "truncated", "terminal")


def drop_notes(sheet: Sheet, returns: Sequence[int]) -> None:
    """Leave only rows of data: no blank ones, comments, repeated headers or footers."""
    width = len(sheet.names)
    if sheet.frame[returns[0]].dtype.kind not in "iuf" or not sheet.filled(returns[0]).all():
        blank = ~np.any([sheet.filled(at) for at in sheet.frame], axis=0)
        sheet.keep(~(blank & (width > 1)) & ~_blank_lines(sheet, blank) & ~_repeats_header(sheet, returns[0]))
    sheet.keep(~_comments(sheet))
    if not len(sheet.frame):
        return
    for spare in list(sheet.frame)[width:]:
        if (over := sheet.filled(spare)).any():
            sheet.refuse_width(int(over.argmax()))
        del sheet.frame[spare]
    _drop_footers(sheet, returns)
    _refuse_short_row(sheet)


def drop_gaps(sheet: Sheet, at: int) -> None:
    """Drop the rows that log other things than a return. One that merely lacks it stays, to be named."""
    filled = sheet.filled(at)
    if filled.all():
        return
    episode, step = (columns.first_of(sheet.names, names) for names in (columns.EPISODES, columns.STEPS))
    others = [
        sheet.filled(other)
        for other, name in enumerate(sheet.names)
        if name and other not in (at, episode, step) and not sheet.is_text(other)
    ]
    instead = any(other[~filled].any() and not other[filled].all() for other in others)
    by_step = step is not None and episode is None and any(other[~filled].any() for other in others)
    mostly = len(sheet.names) > 1 and (~filled).sum() >= max(2, filled.sum())
    if instead or by_step or mostly:
        sheet.keep(filled)


def refuse_steps(sheet: Sheet, at: int, players: Sequence[int]) -> None:
    if (found := _episode_of_step(sheet, at, players)) is not None:
        number, cause = found
        _, first = np.unique(number, return_index=True)
        sheet.refuse(
            np.arange(len(number)) == np.setdiff1d(np.arange(len(number)), first)[0],
            at,
            f"continues an episode of an earlier row, by {cause}. Set the `rows` option to 'steps' to sum "
            "each episode's rewards, or to 'episodes' if every row is a whole episode",
        )


def sum_steps(sheet: Sheet, at: int, players: Sequence[int]) -> Float[np.ndarray, " episodes"]:
    """Each episode's sum. Only its last row is kept."""
    rewards, found = sheet.finite(at), _episode_of_step(sheet, None, players)
    if found is None:
        if columns.first_of(sheet.names, (*columns.EPISODES, *ENDINGS)) is None:
            raise ValueError(f"{sheet.source.path} has no column named episode or done, to sum its rows by")
        return rewards
    number = found[0]
    last = np.zeros(len(number), bool)
    last[len(number) - 1 - np.unique(number[::-1], return_index=True)[1]] = True
    if (ended := _ended(sheet)) is not None and ended.any():
        # An episode that is still running when the log stops has no return yet.
        last &= ended | (np.arange(len(number)) < np.flatnonzero(ended)[-1])
    sheet.keep(last)
    return np.bincount(number, rewards)[number[last]]


def doubts(sheet: Sheet, returns: Float[np.ndarray, " episodes"]) -> list[str]:
    """Rows that no label gives away, and that may still be no episodes."""
    if not sheet.layout.start and sheet.layout.rows[0] == ["0"] and len(returns) > 1 and returns[1:].all():
        fault = (
            f"{sheet.where(0)}: this 0 may be the header that pandas writes over a series with no name. "
            "If so, set the `column` option to '0'; if it is a return, add the header 'return'"
        )
        if all("." in row[0] for row in sheet.layout.rows[1:] if any(row)):
            raise ValueError(fault)
        return [fault]
    if columns.first_of(sheet.names, (*columns.EPISODES, *columns.STEPS, "t")) is not None:
        return []
    start = max(3, len(returns) - LAST_ROWS)
    total = returns[:start].sum()
    for row in range(start, len(returns)):
        value = returns[row]
        is_sum = np.isclose(value, total, 1e-6, 0) and abs(value) > np.abs(returns[:row]).max()
        is_mean = np.isclose(value, total / row, 1e-9, 0) and value % 0.5 and value not in returns[:row]
        if is_mean or (is_sum and (value % 1 or abs(value) > 20)):
            kind = "sum" if is_sum else "mean"
            return [
                f"{sheet.where(row)}: {value:g} is the {kind} of the rows above; remove it if it is a footer"
            ]
        total += value
    return []


def _blank_lines(sheet: Sheet, blank: Mask) -> Mask:
    """In a lone column, a pair of quotes is how pandas writes a missing value, and is no blank line."""
    if len(sheet.names) > 1 or not blank.any():
        return blank
    with sheet.source.open() as file:
        missing = [number for number, line in enumerate(file, 1) if line.startswith('""')]
    return blank & ~sheet.frame.index.isin(missing)


def _repeats_header(sheet: Sheet, at: int) -> Mask:
    repeats = np.isnan(sheet.numbers(at)) & sheet.filled(at)
    repeats[repeats] = sheet.frame[at][repeats].astype(str).str.strip() == sheet.names[at]
    return repeats


def _comments(sheet: Sheet) -> Mask:
    cells = sheet.frame[0]
    if cells.dtype.kind in "iufb":
        return np.zeros(len(cells), bool)
    marked = [
        cell for cell in cells.unique() if isinstance(cell, str) and "#" in cell and COMMENT.match(cell)
    ]
    comments = cells.isin(marked).to_numpy()
    # Where every row starts with #, it is part of a name or a number.
    return comments & (not comments.all() or not sheet.frame.iloc[:, 1:].notna().to_numpy().any())


def _drop_footers(sheet: Sheet, returns: Sequence[int]) -> None:
    """Where rows are numbered, one with a summary's word instead is a footer. Any less is named."""
    has_return = np.any([sheet.filled(at) for at in returns], axis=0)
    places = [at for at in range(len(sheet.names)) if at not in returns]
    footer, suspect = np.zeros((2, len(has_return)), bool)
    if (at := _counter(sheet, places)) is None:
        for row, at in itertools.product(range(len(footer))[1:][-LAST_ROWS:], places):
            if at == 0 and not has_return[row] and " " in sheet.cell(row, at):
                footer[row] = True
            elif (SUMMARY.fullmatch if at else SUMMARY.match)(sheet.cell(row, at)) and _is_alone(
                sheet, row, at
            ):
                sheet.refuse(np.arange(len(footer)) == row, at, f"holds {sheet.cell(row, at)!r}, {FOOTER}")
    elif (unnumbered := np.isnan(sheet.numbers(at))).any():
        words = unnumbered & sheet.filled(at)
        words[words] = [not FIGURES.fullmatch(str(cell).strip()) for cell in sheet.frame[at][words]]
        trailing = np.logical_and.accumulate(unnumbered[::-1])[::-1] & ~sheet.filled(at)
        suspect = has_return & (words | trailing & (sheet.filled(at) | ~has_return)[~trailing].all())
        rows = sheet.frame.loc[suspect, places].astype(str).itertuples(index=False)
        footer[suspect] = [any(SUMMARY.match(str(cell).strip()) for cell in row) for row in rows]
        footer |= words & ~has_return
        if (suspect := suspect & ~footer).any():
            row = int(suspect.argmax())
            held = f"holds {sheet.cell(row, at)[:40]!r}" if words[row] else "is empty"
            sheet.refuse(suspect, at, f"{held}, {FOOTER}")
    sheet.keep(~footer)


def _is_alone(sheet: Sheet, row: int, at: int) -> bool:
    """Whether no other row has this label, and the first row has none like it."""
    cells = sheet.frame[at]
    return int((cells == cells.iloc[row]).sum()) == 1 and not SUMMARY.match(sheet.cell(0, at))


def _counter(sheet: Sheet, places: Sequence[int]) -> int | None:
    """The column that numbers the rows: the episode, or a first column of whole numbers that rise."""
    for at in (columns.first_of(sheet.names, columns.EPISODES), 0):
        if at not in places or sheet.frame[at].dtype == "category" or sheet.is_text(at):
            continue
        first = sheet.numbers(at)[:HEAD_ROWS]
        rises = np.diff(first[np.isfinite(first)])
        named = columns.key(sheet.names[at]) in (*columns.EPISODES, *columns.STEPS, "")
        if len(rises) and (named or (np.mean(rises > 0) > 0.9 and not (rises % 1).any())):
            return at
    return None


def _refuse_short_row(sheet: Sheet) -> None:
    """A row that was cut off, or lacks a cell, may hold a wrong number. Some programs end most rows early."""
    filled = sheet.filled(len(sheet.names) - 1)
    if len(sheet.names) > 1 and len(filled) / 2 <= filled.sum() < len(filled):
        row = int(filled.argmin())
        if len(sheet.written(row)) < len(sheet.names):
            sheet.refuse_width(row)


def _ended(sheet: Sheet) -> Mask | None:
    places = [at for at, name in enumerate(sheet.names) if columns.key(name) in ENDINGS]
    flags = [sheet.frame[at].isin([1, "1", "1.0", "True", "true", "TRUE"]).to_numpy() for at in places]
    return np.any(flags, axis=0) if flags else None


def _episode_of_step(
    sheet: Sheet, at: int | None, players: Sequence[int]
) -> tuple[Int[np.ndarray, " rows"], str] | None:
    """A number for each row's episode and what shows it, if some episode has several rows.

    `at` is the column of returns, whose name counts as evidence, or None if the rows are known to be steps.
    """
    keys = list(map(columns.key, sheet.names))
    episode, clock = (
        columns.first_of(keys, columns.EPISODES),
        columns.first_of(keys, ("step", "timestep", "t")),
    )
    if episode is None and at is not None and (keys[at] not in OF_STEP or keys[:3] == ["r", "l", "t"]):
        return None
    players = [*players, *(place for place, name in enumerate(keys) if PLAYERS.fullmatch(name))]
    if episode is not None:
        cells = sheet.frame[episode].to_numpy() if sheet.is_text(episode) else sheet.numbers(episode)
        if not (repeats := cells[1:] == cells[:-1]).any():
            return None
        if at is not None and clock is None and not {"action", *ENDINGS} & set(keys):
            longest = np.diff(np.flatnonzero(np.r_[True, ~repeats, True])).max()
            texts = (place for place in range(len(keys)) if place != episode and sheet.is_text(place))
            players += [place for place in texts if sheet.frame[place].nunique() <= longest]
    if at is None or clock is not None:
        # An episode may pass through several phases, while its steps go on.
        players = [
            place for place in players if keys[place] != "phase" or not _runs_on(sheet, clock, episode)
        ]
    player = np.zeros(len(sheet.frame), int)
    if players:
        player = sheet.frame.groupby(list(set(players)), dropna=False, observed=True).ngroup().to_numpy()
    order = np.argsort(player, kind="stable")
    if episode is not None:
        starts, cause = cells[order][1:] != cells[order][:-1], f"its {sheet.names[episode]!r}"
    elif (ended := _ended(sheet)) is not None and (
        {"done", "dones"} & set(keys) or at is None or clock is not None
    ):
        starts, cause = ended[order][:-1], "its flag for the end of an episode"
    elif clock is not None and not sheet.is_text(clock):
        ticks = np.diff(sheet.numbers(clock)[order])
        starts, cause = ticks < 0, f"its {sheet.names[clock]!r}"
        restarts = (starts & (np.diff(player[order]) == 0)).sum()
        if not (((ticks == 1) | (ticks <= 0)).all() and (restarts or "action" in keys)):
            return None
    else:
        return None
    starts = np.append(True, starts | (np.diff(player[order]) != 0))
    number = np.empty(len(order), int)
    number[order] = np.cumsum(starts) - 1
    return None if starts.all() else (number, cause)


def _runs_on(sheet: Sheet, clock: int | None, episode: int | None) -> bool:
    """Whether the clock rises by one from a row to the next wherever they share an episode."""
    if clock is None or episode is None or sheet.is_text(clock):
        return False
    cells = sheet.frame[episode].to_numpy()
    return bool((np.diff(sheet.numbers(clock))[cells[1:] == cells[:-1]] == 1).all())
