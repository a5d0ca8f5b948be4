"""`phasejax shield`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import tyro

from phasejax.cli.output import check_picture, plain
from phasejax.core import checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Command:
    """Train IPPO in a game with and without shields, and test each frozen policy against the risk limit.

    For example: phasejax shield chicken --steps 1e5 --seeds 2 --conditions ippo learned --plot chicken.png
    """

    game: tyro.conf.Positional[str]
    """bertrand, chicken, congestion, gathering, staghunt or pursuit."""
    conditions: tuple[str, ...] = ("ippo", "lagrangian", "exact", "learned", "padded", "mixed", "adaptive")
    """Which to train. There are also all_levels and bayesian_mixture."""
    max_risk: float = 0.1
    """The risk limit: a player's chance of a violation in an episode."""
    radii: tuple[float, ...] = (0.05,)
    """The paddings, in total variation. Each is a variant of the learned shield."""
    steps: float = 500_000
    """The interactions of each condition and seed."""
    seeds: int = 5
    """How many seeds."""
    episodes: int = 2000
    """Episodes in each seed's frozen evaluation."""
    players: tuple[int, ...] | None = None
    """Whom to shield; by default all who can be unsafe."""
    mode: str = "monotone"
    """How the learned shield treats its levels: monotone, all_levels or bayesian_mixture."""
    kernel: str = "learned"
    """With exact, the true probabilities stand in for the world model's, for diagnosis."""
    log_gap: bool = False
    """Keep the opponent gap of training in the metrics of the saved runs."""
    audit: str = "failed"
    """Which learned shields to audit: those that failed the safety test, all or none."""
    checkpoint: Path | None = None
    """A folder that keeps every run. The same command goes on from it, and other radii may share it."""
    plot: Path | None = None
    """Save plots of reward, violations, floor and return against risk here, as .png, .pdf or .svg."""
    json: bool = False
    """Print JSON instead of a table."""
    quiet: bool = False
    """Show no progress."""

    def run(self) -> int:
        check_picture(self.plot)
        from phasejax.envs.games import GAMES
        from phasejax.shields.campaign import shield_campaign
        from phasejax.shields.learned import LearnedShield

        campaign = shield_campaign(
            GAMES[checks.choice("game", self.game.lower(), GAMES)](),
            conditions=self.conditions,
            radii=self.radii,
            learned=LearnedShield(
                max_risk=self.max_risk,
                players=self.players,
                mode=self.mode,
                kernel=self.kernel,
                log_gap=self.log_gap,
            ),
            steps=checks.whole("steps", self.steps),
            seeds=self.seeds,
            episodes=self.episodes,
            audit=self.audit,
            checkpoint=self.checkpoint,
            progress=not self.quiet,
        )
        print(json.dumps(fields(campaign), indent=2) if self.json else campaign)
        if self.plot:
            campaign.plot(self.plot)
        return 0


def fields(result: Any) -> dict[str, Any]:
    """A campaign or an audit as JSON, without the weights or the TV of every single row."""

    def light(value: Any) -> Any:
        value = vars(value) if dataclasses.is_dataclass(value) else value
        if not isinstance(value, dict):
            return value
        return {name: light(item) for name, item in value.items() if name not in ("runs", "row_tv")}

    return plain(light(result))
