"""HTML for notebooks and reports. Whatever is passed in is escaped, so it stays text."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import numpy as np

MOST_SEEDS = 20
_CELL = 'style="text-align:left;vertical-align:top;overflow-wrap:break-word"'


def paragraphs(*lines: str) -> str:
    return "".join(f"<p>{escape(line)}</p>" for line in lines)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """The first cell of a row names it. `header` may be empty."""
    head = "".join(_cell("th", name) for name in header)
    body = "".join(
        f"<tr>{_cell('th', name)}{''.join(_cell('td', value) for value in values)}</tr>"
        for name, *values in rows
    )
    return f"<table>{f'<thead><tr>{head}</tr></thead>' if header else ''}<tbody>{body}</tbody></table>"


def by_seed(title: str, seeds: Sequence[Any], columns: dict[str, Any]) -> str:
    """A row for each of the first seeds, from columns that have a leading axis of seeds."""
    rows = zip(seeds[:MOST_SEEDS], *(np.asarray(column) for column in columns.values()), strict=False)
    rest = [f"The first {MOST_SEEDS} of {len(seeds):,} seeds."] * (len(seeds) > MOST_SEEDS)
    return paragraphs(title) + table(["seed", *columns], rows) + paragraphs(*rest)


def _cell(tag: str, value: Any) -> str:
    return f"<{tag} {_CELL}>{escape(_text(value))}</{tag}>"


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return (" | " if value.ndim > 1 else ", ").join(map(_text, value)) if value.ndim else _text(value[()])
    return f"{value:.4g}" if isinstance(value, float | np.floating) else str(value)
