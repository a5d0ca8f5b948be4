"""`phasejax compare`."""

import dataclasses
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from phasejax.cli.worlds import World

if TYPE_CHECKING:
    from phasejax.studies.study import Study

_PICTURES = (".png", ".pdf", ".svg")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Command(World):
    """Train a shared policy, a multihead policy and specialists on equal budgets, and say which to use.

    For example: phasejax compare pendulum --phases 2 --steps 5e5 --hidden 64 64 --plot study.png
    """

    steps: float = 5_000_000
    """The interactions of each architecture and seed."""
    seeds: int = 5
    """How many seeds. A verdict needs at least 2."""
    architectures: tuple[str, ...] = ("shared", "multihead", "multipolicy")
    """Which to train."""
    hidden: tuple[int, ...] | None = None
    """Layer widths; by default the paper's 256 256."""
    learning_rate: float | None = None
    """Adam's step size; by default 3e-4."""
    stagger: bool = False
    """Spread the parallel environments over the cycle."""
    episodes: int | None = None
    """Episodes in each evaluation."""
    stochastic: bool = False
    """Evaluate sampled actions, and not the most likely ones."""
    checkpoint: Path | None = None
    """A folder that is written about every 30 s. The same command goes on from it."""
    plot: Path | None = None
    """Save the learning curves here, as .png, .pdf or .svg."""
    json: bool = False
    """Print JSON instead of a table."""
    quiet: bool = False
    """Show no progress."""

    def run(self) -> int:
        if self.plot and self.plot.suffix.lower() not in _PICTURES:
            raise ValueError(f"--plot {self.plot} must end in one of {', '.join(_PICTURES)}")
        if self.plot and not self.plot.parent.is_dir():
            raise ValueError(f"--plot {self.plot}: there is no folder {self.plot.parent}")
        from phasejax.agents.settings import PPO
        from phasejax.studies.comparison import compare

        changes: dict[str, Any] = {
            "hidden": self.hidden,
            "learning_rate": self.learning_rate,
            "stagger": self.stagger,
        }
        study = compare(
            self.build(),
            steps=self.steps,  # type: ignore[arg-type]
            seeds=self.seeds,
            architectures=self.architectures,
            ppo=PPO(**{name: value for name, value in changes.items() if value is not None}),
            episodes=self.episodes,
            stochastic=self.stochastic,
            checkpoint=self.checkpoint,
            progress=not self.quiet,
        )
        print(json.dumps(_fields(study), indent=2) if self.json else study)
        if self.plot:
            study.plot(self.plot)
        return 0


def _fields(study: "Study") -> dict[str, Any]:
    names = (
        "environment",
        "verdict",
        "best",
        "seeds_needed",
        "seeds",
        "steps",
        "alpha",
        "baseline",
        "diverged",
    )
    return {name: getattr(study, name) for name in names} | {
        "scores": {name: list(map(_finite, scores)) for name, scores in study.scores.items()},
        "differences": {
            name: vars(gap) | {"mean": _finite(gap.mean)} for name, gap in study.differences.items()
        },
    }


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
