"""A series of returns: its checks, and the noise in its mean with and without dependence."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

from phasejax.core import checks

Series = Float[np.ndarray, " episodes"]

LARGEST = 1e100
"""Squares of anything larger come too near the end of float64."""
FEWEST_COSINES = 3
FITTED_COSINES = 1024
FLAT_ENOUGH = 0.8
DEPENDENT = (
    "episodes depend on earlier ones (autocorrelation, a trend or a change), so the noise floor is too low "
    "and false alarms exceed alpha; turn `autocorrelated` on"
)


@dataclass(frozen=True)
class Noise:
    """The variance of a series' mean is `variance / count`, known with `freedom` degrees of freedom."""

    variance: float
    count: int
    freedom: int
    outlasts_series: bool = False
    """The dependence is about as long as the series, so that no correction can be trusted."""

    def resized(self, count: int) -> "Noise":
        """The noise of a series like this one with `count` episodes."""
        if self.freedom == self.count - 1:
            return Noise(self.variance, count, count - 1)
        cosines = min(self.freedom * count // self.count, _most_cosines(count))
        return Noise(self.variance, count, min(count - 1, max(FEWEST_COSINES, cosines)))


def as_series(name: str, values: Any, *, each: str = "an episode") -> Series:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold numbers, one {each}, not values of type {array.dtype}")
    if array.ndim > 1:
        raise ValueError(f"{name} must hold one number {each}, not an array of shape {array.shape}")
    if array.size == 0:
        raise ValueError(f"{name} is empty")
    series = np.atleast_1d(array).astype(np.float64)
    if (bad := np.flatnonzero(~(np.abs(series) <= LARGEST))).size:
        raise ValueError(
            f"{name}[{bad[0]}] is {series[bad[0]]}; every value must be finite, and within ±{LARGEST:g}"
        )
    return series


def as_level(alpha: Any) -> float:
    return checks.number("alpha", alpha, above=0, most=0.5)


def independent_noise(series: Series) -> Noise:
    count = len(series)
    return Noise(float(np.var(series, ddof=1)) if np.ptp(series) else 0.0, count, count - 1)


def dependent_noise(series: Series) -> Noise:
    """The long-run variance, from the slowest cosines of the series.

    The weights of a stationary series on cosines are nearly independent and normal, and the slow ones
    vary as its mean does. So averaging B squared weights gives a Student-t test with B degrees of
    freedom. A fitted spectrum says how many cosines are slow enough, and corrects their remaining slope.
    """
    count = len(series)
    if count <= FEWEST_COSINES or not np.ptp(series):
        return replace(independent_noise(series), outlasts_series=bool(np.ptp(series)))
    power = _cosine_power(series)[:FITTED_COSINES]
    shape = _fitted_spectrum(power, count)
    flat = int(np.sum(shape > FLAT_ENOUGH))
    used = max(FEWEST_COSINES, min(flat, _most_cosines(count)))
    return Noise(float(np.mean(power[:used] / shape[:used])), count, used, outlasts_series=flat == 0)


def _most_cosines(count: int) -> int:
    return min(FITTED_COSINES, int(0.4 * count ** (2 / 3)))


def _cosine_power(series: Series) -> Float[np.ndarray, " cosines"]:
    from scipy import fft

    return fft.dct(series - series.mean(), norm="ortho")[1:] ** 2


def _fitted_spectrum(power: Float[np.ndarray, " cosines"], count: int) -> Float[np.ndarray, " cosines"]:
    """The likeliest spectrum of AR(1) plus white noise, relative to its value at frequency 0.

    The white part matters: a learner's slow wandering hides under the luck of single episodes, where
    the correlation of neighbours barely shows it.
    """
    inverses, log_sums = _candidate_spectra(count)
    with np.errstate(divide="ignore"):
        misfit = len(power) * np.log(np.einsum("sc,c->s", inverses, power)) + log_sums
    return 1 / inverses[np.argmin(misfit)]


@functools.lru_cache(maxsize=4)
def _candidate_spectra(
    count: int,
) -> tuple[Float[np.ndarray, "spectra cosines"], Float[np.ndarray, " spectra"]]:
    """The reciprocal of each, and the sum of its logarithms."""
    frequency = np.pi * np.arange(min(count, FITTED_COSINES + 1)) / count
    memory = np.geomspace(max(1, count / (8 * FITTED_COSINES)), count / 4, 24)[:, None, None]
    rho = (memory - 1) / (memory + 1)
    share = np.array([1, 0.8, 0.6, 0.4, 0.25, 0.15, 0.08, 0.04, 0.01])[:, None]
    wandering = (1 - rho**2) / ((1 - rho) ** 2 + 4 * rho * np.sin(frequency / 2) ** 2)
    spectra = (share * wandering + 1 - share).reshape(-1, len(frequency))
    shapes = spectra[:, 1:] / spectra[:, :1]
    return 1 / shapes, np.log(shapes).sum(axis=1)


def looks_dependent(series: Series) -> bool:
    """Whether neighbours agree, or the series wanders, more than independent episodes do once in 1,000."""
    from scipy import special

    count, centred = len(series), series - series.mean()
    if count < 10 or not np.ptp(series) or not (total := centred @ centred):
        return False
    neighbours = (centred[1:] @ centred[:-1] / total + 1 / count) * math.sqrt(count)
    slow = round(count ** (1 / 3))
    slow_share = min(1.0, _cosine_power(series)[:slow].sum() / total)
    wandering = special.betaincc(slow / 2, (count - 1 - slow) / 2, slow_share)
    return bool(min(special.ndtr(-neighbours), wandering) < 0.0005)


def evident_skew(*groups: Series) -> float:
    """The skewness of the groups, each on its own scale; 0 where it is slight or could be chance."""
    scaled = [(group - group.mean()) / group.std() for group in groups if independent_noise(group).variance]
    if not scaled:
        return 0.0
    pooled = np.concatenate(scaled)
    skew = float(np.mean(pooled * pooled * pooled))
    return skew if abs(skew) > max(0.5, 3 * math.sqrt(6 / len(pooled))) else 0.0
