"""Progress with a rate and the time left: a bar in a terminal or notebook, or lines in a log."""

import html
import sys
import time
from datetime import timedelta
from typing import Any, Self

import jax
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

REDRAW_SECONDS, LOG_SECONDS = 0.5, 30.0


class Progress:
    def __init__(self, label: str, total: int, *, shown: bool = True) -> None:
        self.label, self.total, self.done = label, total, 0
        self._console = Console(stderr=True) if shown and jax.process_index() == 0 else None
        self._display: Any = None
        self._drawn = time.monotonic()
        # The rate counts from the first step, so that compilation does not skew the time left.
        self._first: tuple[float, int] | None = None

    def __enter__(self) -> Self:
        if self._console and self._console.is_jupyter:
            from IPython.display import display

            self._display = display(self._html(), raw=True, display_id=True)
        elif self._console and self._console.is_terminal:
            self._display = Live(self._bar(), console=self._console, auto_refresh=False)
            self._display.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._display:
            self._draw()
        if isinstance(self._display, Live):
            self._display.stop()

    def skip(self, steps: int) -> None:
        """Count work that an earlier run did, and keep it out of the rate."""
        self.done += steps
        self._first = self._first and (self._first[0], self._first[1] + steps)

    def add(self, steps: int) -> None:
        now = time.monotonic()
        self.done += steps
        self._first = self._first or (now, self.done)
        if self._console and now - self._drawn >= (REDRAW_SECONDS if self._display else LOG_SECONDS):
            self._drawn = now
            self._draw()

    def _draw(self) -> None:
        if isinstance(self._display, Live):
            self._display.update(self._bar(), refresh=True)
        elif self._display:
            self._display.update(self._html(), raw=True)
        else:
            print(f"{self.label}: {self._figures()}", file=sys.stderr, flush=True)

    def _figures(self) -> str:
        share = f"{self.done / self.total:.0%} of {self.total:,} steps"
        if self._first is None or self.done == self._first[1]:
            return share if self._first or self.done == self.total else f"{share}, compiling"
        rate = (self.done - self._first[1]) / max(time.monotonic() - self._first[0], 1e-6)
        return (
            f"{share}, {rate:,.0f} steps/s, {timedelta(seconds=round((self.total - self.done) / rate))} left"
        )

    def _bar(self) -> Table:
        row = Table.grid(padding=(0, 1))
        row.add_row(Text(self.label), ProgressBar(self.total, self.done, width=16), Text(self._figures()))
        return row

    def _html(self) -> dict[str, str]:
        bar = f'<progress value="{self.done}" max="{self.total}"></progress>'
        figures = self._figures()
        return {
            "text/html": f"{html.escape(self.label)} {bar} {figures}",
            "text/plain": f"{self.label}: {figures}",
        }
