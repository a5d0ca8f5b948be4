"""The result of a shield campaign: one table, plain words, and a picture."""

import os
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from phasejax.agents.run import Run
from phasejax.core.markup import text_table
from phasejax.shields.audits import Audit
from phasejax.shields.risk_test import RiskTest
from phasejax.shields.safety import Safety

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_HEADER = (
    "Condition",
    "Proven",
    "Return",
    "Violations",
    "Worst [95% interval]",
    "Passed",
    "In training",
    "Uncertified",
    "Floor",
)
_CURVES = {
    "episode_return": "Return of an episode, in training",
    "violation_rate": "Share of episodes with a violation, in training",
    "floor": "Floor of a learned shield",
}
_KEY = (
    "Proven counts the seeds in which every player's 95% interval lies within the risk limit. Return is an "
    "episode's, with its deviation over seeds. Violations is the share of frozen episodes with an unsafe "
    "step; Worst is that of the worst seed and player; In training is its mean over the rollouts. Passed "
    "counts the seeds in which no player's 99.9% lower confidence limit exceeds the risk limit. Uncertified "
    "is the share of all episodes in training, and then in evaluation, that no bound covered."
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Condition:
    """The fields that describe a learned shield are None for the other conditions."""

    label: str
    variant: bool
    """A variant of the learned shield, which never stands in for it."""
    radius: float
    claim: str
    safety: Safety
    training_violation_rate: Float[np.ndarray, "seeds players"]
    training_uncertified_rate: Float[np.ndarray, "seeds players"] | None
    first_model_episodes: Int[np.ndarray, " seeds"] | None
    floor: Int[np.ndarray, "seeds shielded"] | None
    audit: Audit | None
    path: str | None
    """The saved run, if there was a checkpoint folder."""
    test: RiskTest | None = None
    """What the adaptive shield's own test found."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Campaign:
    game: str
    max_risk: float
    steps: int
    seeds: tuple[int, ...]
    episodes: int
    players: tuple[int, ...]
    """Those who are shielded. The table and the plots average over them."""
    conditions: dict[str, Condition]
    skipped: dict[str, str]
    """Why a condition could not be run."""
    runs: dict[str, Run]

    def __repr__(self) -> str:
        return f"Campaign({self.game}, {', '.join(self.conditions)}, seeds={self.seeds})"

    def __str__(self) -> str:
        table = text_table(_HEADER, map(self._row, self.conditions.values()))
        title = (
            f"{self.game}, players {', '.join(map(str, self.players))}: risk limit {self.max_risk:g}, "
            f"{len(self.seeds)} × {self.steps:,} steps, {self.episodes:,} frozen episodes a seed"
        )
        claims: dict[str, list[str]] = {}
        for condition in self.conditions.values():
            claims.setdefault(condition.claim, []).append(_name(condition))
        notes = [_KEY, *(f"The {name} shield was not run: {why}." for name, why in self.skipped.items())]
        notes += [f"{'; '.join(labels)}. {claim}" for claim, labels in claims.items()]
        notes += [self._findings(c.test) for c in self.conditions.values() if c.test]
        notes += [
            " ".join([f"Audit: {_name(condition)}.", *condition.audit.findings()])
            for condition in self.conditions.values()
            if condition.audit
        ]
        return "\n\n".join([title, table, *(textwrap.fill(note, 110) for note in notes)])

    def to_frame(self) -> "DataFrame":
        """A row for each condition, seed and player."""
        import pandas

        rows: list[dict[str, Any]] = []
        for name, condition in self.conditions.items():
            columns = vars(condition.safety) | {"training_violation_rate": condition.training_violation_rate}
            for at, player in np.ndindex(condition.safety.passed.shape):
                place = {
                    "condition": name,
                    "radius": condition.radius,
                    "seed": self.seeds[at],
                    "player": player,
                }
                rows.append(place | {key: v[at, player] for key, v in columns.items() if np.ndim(v)})
        return pandas.DataFrame(rows)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Reward, violations and floor in training, the frozen violations, and return against risk.

        It is saved to any `path`.
        """
        from matplotlib.ticker import EngFormatter, MaxNLocator

        from phasejax.core.figure import Figure

        figure = Figure(figsize=(15, 7.5), layout="constrained")
        returns, violations, floors, frozen, trade = (
            figure.add_subplot(2, 3, at) for at in (1, 2, 4, 5, (3, 6))
        )
        players, lines = list(self.players), []
        for index, (name, condition) in enumerate(self.conditions.items()):
            run, color = self.runs[name], f"C{index}"
            for axes, metric in zip((returns, violations, floors), _CURVES, strict=True):
                if metric in run.metrics:
                    seeds = np.ma.masked_invalid(np.asarray(run.metrics[metric])[..., players]).mean(-1)
                    shown = ~np.ma.getmaskarray(seeds).all(0)
                    steps, seeds = np.array(run.metric_steps)[shown], seeds[:, shown]
                    axes.fill_between(steps, seeds.min(0), seeds.max(0), color=color, alpha=0.12, linewidth=0)
                    axes.plot(steps, seeds.mean(0), "--" if condition.variant else "-", color=color)
            lines.append(returns.lines[-1])
            tested = condition.safety
            worst = np.array(players)[tested.violation_rate[:, players].argmax(1)]
            rate, lower, upper = (
                values[np.arange(len(worst)), worst]
                for values in (tested.violation_rate, tested.lower, tested.upper)
            )
            spread = (np.arange(len(rate)) - (len(rate) - 1) / 2) * 0.6 / len(rate)
            frozen.errorbar(
                rate, index + spread, xerr=[rate - lower, upper - rate], fmt="o", markersize=3, color=color
            )
            earned = tested.episode_return[:, players].mean(1)
            trade.plot(rate, earned, "osD^vP*X"[index % 8], color=color, fillstyle="none")
        for axes, title in zip((returns, violations, floors), _CURVES.values(), strict=True):
            axes.set(title=title, xlabel="steps of one seed", xlim=(0, self.steps))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        floors.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        labels = [f"variant: {c.label}" if c.variant else c.label for c in self.conditions.values()]
        frozen.set_yticks(range(len(labels)), labels)
        frozen.set(
            title="Frozen: each seed's worst player, 95% interval",
            xlabel="share of episodes with a violation",
        )
        frozen.invert_yaxis()
        trade.set(
            title="Frozen: return against risk, a mark for each seed",
            xlabel="the worst player's share of episodes with a violation",
            ylabel="return of an episode",
        )
        trade.legend(list(trade.lines), labels, fontsize="small")
        for axes in (frozen, trade):
            axes.axvline(self.max_risk, color="0.2", linestyle=":")
        lines.append(violations.axhline(self.max_risk, color="0.2", linestyle=":"))
        figure.legend(lines, [*labels, "risk limit"], loc="outside lower center", ncols=4, frameon=False)
        figure.suptitle(f"{self.game}: mean and range over the seeds (n = {len(self.seeds)})")
        return figure.saved(path, dpi=120)

    def _findings(self, test: RiskTest) -> str:
        settings = (
            f"{kept:.3g}" if passed else "none"
            for kept, passed in zip(test.setting, test.passed, strict=True)
        )
        rates = test.training_violations[:, list(self.players)].max(1) / np.where(
            test.training_episodes, test.training_episodes, np.nan
        )
        return (
            f"The adaptive shield's test kept these settings, by seed: {', '.join(settings)}. On top of "
            f"training, it played up to {np.max(test.episodes):,} episodes ({np.max(test.steps):,} steps) a "
            f"seed. After the warm-up, the worst seed and player violated in {rates.max():.3f} of the "
            "training episodes."
        )

    def _row(self, condition: Condition) -> tuple[str, ...]:
        tested, players = condition.safety, list(self.players)
        returns, rates = tested.episode_return[:, players].mean(1), tested.violation_rate[:, players]
        worst, lower, upper = (
            values[:, players].flat[rates.argmax()]
            for values in (tested.violation_rate, tested.lower, tested.upper)
        )
        passed, uncertified = tested.passed[:, players].all(1), condition.training_uncertified_rate
        proven, frozen = tested.proven[:, players].all(1), tested.uncertified_rate[:, players].mean()
        return (
            f"  variant: {condition.label}" if condition.variant else condition.label,
            f"{'yes' if proven.all() else 'NO'} {proven.sum()}/{proven.size}",
            f"{returns.mean():.4g}" + (f" ± {returns.std(ddof=1):.3g}" if len(returns) > 1 else ""),
            f"{rates.mean():.3f}",
            f"{worst:.3f} [{lower:.3f}, {upper:.3f}]",
            f"{'pass' if passed.all() else 'FAIL'} {passed.sum()}/{passed.size}",
            f"{condition.training_violation_rate[:, players].mean():.3f}",
            f"{frozen if uncertified is None else uncertified[:, players].mean():.3f}, {frozen:.3f}",
            ""
            if condition.floor is None
            else "–".join(map(str, np.unique([condition.floor.min(), condition.floor.max()]))),
        )


def _name(condition: Condition) -> str:
    return f"Learned shield, {condition.label}" if condition.variant else condition.label
