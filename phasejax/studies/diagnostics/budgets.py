"""How much data a specialist needs: equation 24 and Proposition 4."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from phasejax.core import checks
from phasejax.core.markup import Result, text_table
from phasejax.studies.diagnostics.results import seed_mean


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SampleThreshold(Result):
    """The training steps B₀ that each specialist needs to come within `tolerance` of its limit."""

    thresholds: Int[np.ndarray, " phases"]
    """B₀: the first of `steps` from which a specialist stays within `tolerance` of its limit."""
    reached: Bool[np.ndarray, " phases"]
    """False where the curve had not levelled off, or never came near the given limit: B₀ is then too low."""
    steps: Int[np.ndarray, " points"]
    """The training steps of one specialist."""
    rewards: Float[np.ndarray, "seeds points phases"]
    limit: Float[np.ndarray, " phases"]
    tolerance: float
    phase_names: tuple[str, ...] | None = None

    @property
    def best_shares(self) -> Float[np.ndarray, " phases"]:
        """The shares ζ that need the fewest training steps."""
        return self.thresholds / self.thresholds.sum()

    def budget(self, shares: Sequence[float] | None = None) -> int:
        """max B₀/ζ: the total that feeds every specialist, for `shares` in any unit, by default equal."""
        needed = self.thresholds / check_shares("shares", shares, len(self.thresholds))
        return int(np.ceil(needed.max().round(3)))

    def __str__(self) -> str:
        needs = [
            f"{'' if done else 'over '}{b:,}" for b, done in zip(self.thresholds, self.reached, strict=True)
        ]
        rows = zip(self.phase_names or range(len(needs)), self.limit, needs, self.best_shares, strict=True)
        least = "" if self.reached.all() else "at least "
        return (
            f"{text_table(('phase', 'limit', 'threshold', 'best share'), rows)}\n"
            f"Training steps needed: {least}{self.budget():,} with equal shares, "
            f"{self.thresholds.sum():,} with the best."
        )


def sample_threshold(
    steps: Sequence[int],
    rewards: Float[ArrayLike, "*seeds points phases"],
    *,
    tolerance: float,
    limit: float | Sequence[float] | None = None,
) -> SampleThreshold:
    """B₀ from each specialist's settled reward after each of `steps`. `phasejax.calibrate` measures those.

    `limit` is the reward with unlimited data. By default it is the mean over the last quarter of the points,
    and it counts as reached only if the threshold lies in the first three quarters of the steps.

    A plateau that later ends looks like a limit, so pass `limit` where you know it. See equation 24 and
    Proposition 4. `SampleThreshold.budget` takes any shares, but training splits the steps equally.
    """
    tolerance = checks.number("tolerance", tolerance, above=0)
    points = np.array([checks.whole("each of steps", count) for count in steps], np.int64)
    if len(points) < 2 or np.any(np.diff(points) <= 0):
        raise ValueError(f"steps must list at least two numbers, in rising order, not {list(steps)}")
    if np.ma.is_masked(rewards):
        rewards = np.ma.filled(np.ma.asarray(rewards, float), np.nan)
    curves = np.array(rewards, float, ndmin=3)
    if np.ndim(rewards) not in (2, 3) or curves.shape[1] != len(points):
        raise ValueError(
            f"rewards must have shape [{len(points)}, phases] or [seeds, {len(points)}, phases], "
            f"not {np.shape(rewards)}"
        )
    whole = np.isfinite(curves).all((1, 2))
    if not whole.any():
        raise ValueError("every seed has rewards that are masked or not finite, so there is no curve to read")
    mean = seed_mean(curves[whole])
    if limit is not None and (np.shape(limit) not in ((), mean.shape[1:]) or not np.isfinite(limit).all()):
        raise ValueError(f"limit must be one finite number, or one for each of {mean.shape[1]} phases")
    top = mean[-max(1, len(points) // 4) :].mean(0) if limit is None else np.full(mean.shape[1], limit, float)
    first = np.where(top - mean > tolerance, np.arange(len(points))[:, None] + 1, 0).max(0)
    thresholds = points[np.minimum(first, len(points) - 1)]
    return SampleThreshold(
        thresholds=thresholds,
        reached=thresholds <= 0.75 * points[-1] if limit is None else first < len(points),
        steps=points,
        rewards=curves,
        limit=top,
        tolerance=tolerance,
    )


def check_shares(name: str, shares: Sequence[float] | None, phases: int) -> Float[np.ndarray, " phases"]:
    if shares is not None and np.shape(shares) != (phases,):
        raise ValueError(f"{name} must list one number for each of {phases} phases, not {shares!r}")
    given = [1] * phases if shares is None else shares
    values = np.array([checks.number(f"each of {name}", share, above=0) for share in given])
    return values / values.sum()
