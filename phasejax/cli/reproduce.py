"""`phasejax reproduce`."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

import tyro

from phasejax.cli.output import check_picture, plain


@dataclasses.dataclass(frozen=True, kw_only=True)
class Command:
    """Run a table or a figure of the paper, and show our values beside its own.

    For example: phasejax reproduce table16 --preset laptop --rows closed_trap
    """

    name: Annotated[str | None, tyro.conf.Positional, tyro.conf.arg(metavar="NAME")] = None
    """table5 to table16, figure2, or figure8 to figure13."""
    list: bool = False
    """Train nothing, and show every table and figure with its size; with a NAME, show its rows."""
    preset: str = "paper"
    """paper, or laptop for 64 64 networks, which can change who leads."""
    rows: tuple[str, ...] | None = None
    """Run only these rows."""
    methods: tuple[str, ...] | None = None
    """Train these methods, and compare them with the first."""
    seeds: int | None = None
    """How many seeds; by default the paper's number."""
    budget_share: float = 1.0
    """Train for this share of the paper's steps."""
    stagger: bool = False
    """Spread the parallel environments over the cycle, which the paper does not."""
    threshold: float = 0.1
    """table12: the reward a step at which a phase counts as learned."""
    checkpoint: Path = Path("paper-runs")
    """The folder that keeps the runs. The same command goes on from it, and other tables reuse them."""
    plot: Path | None = None
    """Where a figure is saved, as .png, .pdf or .svg; by default NAME-PRESET.png."""
    json: bool = False
    """Print JSON instead of a table."""
    quiet: bool = False
    """Show neither the size nor the progress."""

    def run(self) -> int:
        if self.list:
            return self._list()
        if self.name is None:
            raise ValueError("name a table or a figure, such as table16; --list shows them all")
        check_picture(self.plot)
        if self.plot and self.name.startswith("table"):
            raise ValueError(f"--plot is for figures, and {self.name} is a table")
        from phasejax.agents.ppo.settings import PPO
        from phasejax.studies.paper.reproduction import reproduce

        result = reproduce(
            self.name,
            preset=self.preset,
            rows=self.rows,
            methods=self.methods,
            seeds=self.seeds,
            budget_share=self.budget_share,
            ppo=PPO(stagger=True) if self.stagger else None,
            threshold=self.threshold,
            checkpoint=self.checkpoint,
            progress=not self.quiet,
        )
        print(json.dumps(plain(result), indent=2) if self.json else result)
        if result.figure is not None:
            result.plot(path := self.plot or f"{self.name}-{self.preset}.png")
            print(f"The figure is in {path}.", file=sys.stderr)
        return 0

    def _list(self) -> int:
        from phasejax.core import checks
        from phasejax.core.markup import text_table
        from phasejax.studies.paper.reproduction import EXPERIMENTS, size

        if self.name is None:
            lines = [
                {"name": name, "size": size(e.rows), "title": e.title} for name, e in EXPERIMENTS.items()
            ]
        else:
            rows = EXPERIMENTS[checks.choice("table or figure", self.name, EXPERIMENTS)].rows
            lines = [{"row": row.name, "size": size([row]), "methods": " ".join(row.methods)} for row in rows]
        text = text_table([*lines[0]], [[*line.values()] for line in lines])
        print(json.dumps(lines, indent=2) if self.json else text)
        return 0
