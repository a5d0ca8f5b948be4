"""Differences between two methods that were trained with the same seeds."""

import bisect
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy import stats

POWER = 0.8
RESAMPLES = 10_000
MOST_SEEDS = 10_000

Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A mean over seeds. With under two seeds there is no interval, and with none the mean is NaN."""

    mean: float
    interval: Interval | None
    """Student's t. Verdicts rest on this one."""
    bootstrap: Interval | None
    """The percentile bootstrap, which is too narrow with few seeds."""
    p_value: float | None
    seeds: int
    """How many counted. A seed that is NaN on either side does not."""
    seeds_needed: int | None
    """While the interval holds 0: the seeds that would exclude it four times in five, were the mean and the
    spread as measured. None if it is decided, or if 10,000 would not do."""

    @property
    def sign(self) -> int:
        """1 or -1 if the interval lies wholly on that side of 0, and else 0."""
        return 0 if self.interval is None else (self.interval[0] > 0) - (self.interval[1] < 0)

    def __str__(self) -> str:
        interval = "" if self.interval is None else " [{:+.4g}, {:+.4g}]".format(*self.interval)
        return f"{self.mean:+.4g}{interval}"


def over_seeds(values: Float[np.ndarray, " seeds"], alpha: float = 0.05) -> Difference:
    """The mean of one value a seed, such as a paired difference, with its intervals at level 1 − `alpha`."""
    values = np.asarray(values, float)
    values = values[np.isfinite(values)]
    count, mean = len(values), float(values.mean()) if len(values) else np.nan
    if count < 2:
        return Difference(
            mean=mean, interval=None, bootstrap=None, p_value=None, seeds=count, seeds_needed=None
        )
    deviation = float(values.std(ddof=1))
    error = deviation / np.sqrt(count)
    margin = float(stats.t.isf(alpha / 2, count - 1) * error)
    resampled = np.random.default_rng(0).choice(values, (RESAMPLES, count)).mean(1)
    low, high = np.quantile(resampled, [alpha / 2, 1 - alpha / 2])
    undecided = 0 < abs(mean) <= margin
    return Difference(
        mean=mean,
        interval=(mean - margin, mean + margin),
        bootstrap=(float(low), float(high)),
        p_value=float(2 * stats.t.sf(abs(mean) / error, count - 1)) if error else float(mean == 0),
        seeds=count,
        seeds_needed=_seeds_needed(abs(mean) / deviation, count, alpha) if undecided else None,
    )


def _seeds_needed(effect: float, have: int, alpha: float) -> int | None:
    def suffices(count: int) -> bool:
        return stats.nct.sf(stats.t.isf(alpha / 2, count - 1), count - 1, effect * np.sqrt(count)) >= POWER

    count = bisect.bisect_left(range(MOST_SEEDS + 1), True, lo=have + 1, key=suffices)
    return count if count <= MOST_SEEDS else None
