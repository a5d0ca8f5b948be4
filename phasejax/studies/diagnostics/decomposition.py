"""The specialists' advantage as a settled gain less a transient cost: equations 3 to 9 and 15 to 20."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from phasejax.core import checks
from phasejax.core.markup import Result, text_table
from phasejax.core.statistics import t_margin
from phasejax.studies.diagnostics.ages import RewardByAge
from phasejax.studies.diagnostics.recovery import RecoveryTime
from phasejax.studies.diagnostics.results import by_phase, ratio, seed_mean
from phasejax.studies.paired import UNMEASURED, Difference, Interval, Scores, over_seeds

FARTHEST = 100
"""A crossing is sought up to this many times the dwell that was measured."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Terms(Result):
    """ω, λ, G and K of each phase, or of each occurrence. An empty window's term is 0, and not shown."""

    weight: Float[np.ndarray, " parts"]
    """ω: the share of the evaluation."""
    transient_share: Float[np.ndarray, " parts"]
    """λ."""
    gain: Float[np.ndarray, "seeds parts"]
    """G: specialists minus shared, after the transient."""
    cost: Float[np.ndarray, "seeds parts"]
    """K: shared minus specialists, during it."""
    names: tuple[str, ...] | None = None
    """Of each part's phase, if the schedule has names."""

    @property
    def advantage(self) -> Float[np.ndarray, "seeds parts"]:
        """(1 − λ) G − λ K."""
        return (1 - self.transient_share) * self.gain - self.transient_share * self.cost

    def grouped(self, groups: Int[np.ndarray, " parts"], names: tuple[str, ...] | None = None) -> "Terms":
        """Equation 19."""
        early, late = self.weight * self.transient_share, self.weight * (1 - self.transient_share)
        weight = by_phase(self.weight, groups)
        return Terms(
            weight=weight,
            transient_share=ratio(by_phase(early, groups), weight),
            gain=ratio(by_phase(late * self.gain, groups), by_phase(late, groups)),
            cost=ratio(by_phase(early * self.cost, groups), by_phase(early, groups)),
            names=names,
        )

    def __str__(self) -> str:
        return self._table("")

    def _table(self, heading: str) -> str:
        shown = self._json_fields()
        means = map(seed_mean, (shown["gain"], shown["cost"], self.advantage))
        parts = self.names or range(len(self.weight))
        rows = zip(parts, self.weight, self.transient_share, *means, strict=True)
        return text_table((heading, "weight", "transient share", "gain G", "cost K", "advantage"), rows)

    def _json_fields(self) -> dict[str, Any]:
        return vars(self) | {
            "gain": np.where(self.transient_share < 1, self.gain, np.nan),
            "cost": np.where(self.transient_share > 0, self.cost, np.nan),
        }


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Decomposition(Result):
    """difference = (1 − transient_share) · gain − transient_share · cost, overall and in each part.

    These are the paper's equations 3 to 5. A block's terms are averaged over the cycles. What cannot be
    measured is the gain where no block settles, and the cost where there is no transient. It prints as "not
    measured" or a dash, and is null in JSON. Here it is a 0 with no seeds, so that the sum still holds.

    The bounds are statistical, not certain. The crossing dwell is L (G + K) / G, if that is past the
    transient. It is None unless one side clearly leads in the transient and the other clearly after it.
    Training at that dwell gives other policies, so confirm it with another `compare`.
    """

    difference: Difference
    transient_share: float
    gain: Difference
    """Like `cost`, it has no seeds where its window is empty."""
    cost: Difference
    phases: Terms
    occurrences: Terms
    """One for each block of the schedule."""
    transient: Int[np.ndarray, " blocks"]
    """L."""
    bounds: Interval | None
    """Equation 8, from each phase's paired intervals. None with one seed."""
    thresholds: Float[np.ndarray, " phases"] | None
    """Equation 9: a phase surely gains from a specialist while its λ is under this.

    It is 0 where G is not surely positive, and 1 where K is surely negative. None with one seed.
    """
    crossing_dwell: float | None
    """The mean dwell at which these same policies would tie, if the seeds show one. Undiscounted."""
    crossing_interval: Interval | None
    """The dwells around it at which the seeds could not tell the two apart. It may end in infinity."""
    longer_favours: str | None
    """Who leads beyond the crossing: "specialists" or "shared"."""
    alpha: float
    timetable: bool = True
    """False on a random schedule, where no crossing is sought."""

    @property
    def verdict(self) -> str:
        """From `bounds`, which are wider than the interval of `difference`. One phase never specialises."""
        low, high = self.bounds or (0, 0)
        if low > 0 and len(self.phases.weight) > 1:
            return "specialise"
        return "share" if high < 0 else "undecided"

    def summary(self) -> str:
        cost, gain = f"sharing gains K = {self.cost}", f"specialists gain G = {self.gain}"
        if self.transient_share == 0:
            return f"There is no transient, so its cost K was not measured. Throughout, {gain}."
        if self.transient_share == 1:
            return f"No block settles, so the settled gain G was not measured. In the transient {cost}."
        return f"The transient is {self.transient_share:.0%} of the time. In it {cost}; after it {gain}."

    def _json_fields(self) -> dict[str, Any]:
        if self.thresholds is None:
            return vars(self)
        share = self.phases.transient_share
        return vars(self) | {"thresholds": np.where((share > 0) & (share < 1), self.thresholds, np.nan)}

    def crossing(self) -> str:
        if not self.timetable:
            return "A crossing dwell needs a fixed timetable; on a random schedule, sweep the mean dwell."
        if self.transient_share in (0, 1):
            return "So no dwell (a phase's length) can be found at which these policies would swap places."
        if self.crossing_dwell is None:
            return "The seeds show no dwell (a phase's length) at which these policies would swap places."
        leader = "specialists" if self.longer_favours == "specialists" else "the shared policy"
        span = ""
        if self.crossing_interval:
            low, high = self.crossing_interval
            span = (
                f" ({low:,.0f} to {high:,.0f})" if math.isfinite(high) else f" ({low:,.0f} or more, or never)"
            )
        dwell = f"{self.crossing_dwell:,.0f}{span}"
        return f"These policies would tie if a phase lasted about {dwell} steps; longer favours {leader}."

    def __str__(self) -> str:
        bounds = "none with one seed" if self.bounds is None else "[{:+.4g}, {:+.4g}]".format(*self.bounds)
        if self.bounds is not None and not math.isfinite(self.bounds[0]):
            bounds = "none while the seeds tie"
        alone = "; there is only one phase" * (len(self.phases.weight) == 1)
        total = f"Specialists minus shared: {self.difference}. Bounds: {bounds}{alone}, so {self.verdict}."
        return "\n".join([self.phases._table("phase"), total, self.summary(), self.crossing()])


def decompose(
    specialists: RewardByAge,
    shared: RewardByAge,
    *,
    transient: int | Sequence[int] | RecoveryTime,
    gamma: float = 1.0,
    alpha: float = 0.05,
) -> Decomposition:
    """Split specialists minus shared into a settled gain G and a transient cost K, paired by seed.

    Args:
        specialists, shared: from `reward_by_age`, or from `Study.by_age`.
        transient: L, the steps at the start of a block that are transient: one number, one for each block,
            or a `recovery_time`.
        gamma: a discount, which starts anew in each block.
    """
    for name, given in (("specialists", specialists), ("shared", shared)):
        if not isinstance(given, RewardByAge):
            raise TypeError(
                f"{name} must come from reward_by_age or Study.by_age, not be a {type(given).__name__}"
            )
    specialists.origin.check_paired(shared.origin)
    gamma, alpha = checks.number("gamma", gamma, above=0, most=1), checks.alpha(alpha)
    lengths = _lengths(transient, shared.durations)
    ages = np.arange(shared.reward.shape[-1])
    mass = shared.within * gamma**ages
    early, late = mass * (ages < lengths[:, None]), mass * (ages >= lengths[:, None])
    met = 1
    if shared.visits is not None and specialists.visits is not None:
        met = (shared.visits + specialists.visits).mean(0) / 2
    early_mass, late_mass = (early * met).sum(1), (late * met).sum(1)
    total, names = early_mass + late_mass, shared.phase_names
    occurrences = Terms(
        weight=total / total.sum(),
        transient_share=ratio(early_mass, total),
        gain=ratio(specialists.sum(late) - shared.sum(late), late_mass),
        cost=ratio(shared.sum(early) - specialists.sum(early), early_mass),
        names=names and tuple(names[phase] for phase in shared.order),
    )
    phases, whole = occurrences.grouped(shared.order, names), occurrences.grouped(0 * shared.order)
    base = shared.reward_per_step
    difference = over_seeds(phases.advantage @ phases.weight, alpha, base=base)
    bounds, thresholds = _bounds(phases, difference, alpha, base)
    gain = over_seeds(whole.gain[:, 0], alpha, base=base) if late_mass.any() else UNMEASURED
    cost = over_seeds(whole.cost[:, 0], alpha, base=base) if early_mass.any() else UNMEASURED
    # Noise alone makes two curves cross. One side must clearly lead in the transient, and the other after it.
    later = gain.sign if gain.sign == cost.sign and shared.visits is None else 0
    dwell, interval, favoured = _crossing(specialists, shared, lengths, later, alpha)
    return Decomposition(
        difference=difference,
        transient_share=float(whole.transient_share[0]),
        gain=gain,
        cost=cost,
        phases=phases,
        occurrences=occurrences,
        transient=lengths,
        bounds=bounds,
        thresholds=thresholds,
        crossing_dwell=dwell,
        crossing_interval=interval,
        longer_favours=favoured,
        alpha=alpha,
        timetable=shared.visits is None,
    )


def _lengths(transient: object, durations: Int[np.ndarray, " blocks"]) -> Int[np.ndarray, " blocks"]:
    given = np.asarray(transient.steps if isinstance(transient, RecoveryTime) else transient)
    if given.ndim == 0:
        return np.minimum(checks.whole("transient", transient, least=0, most=durations.max()), durations)
    if given.shape != durations.shape:
        raise ValueError(
            f"transient has {given.size} entries for {len(durations)} blocks; give one, or one a block"
        )
    return np.array(
        [
            checks.whole(f"transient[{block}]", length, least=0, most=durations[block])
            for block, length in enumerate(given)
        ]
    )


def _limits(values: Float[np.ndarray, "seeds parts"], alpha: float) -> tuple[np.ndarray, np.ndarray]:
    margin = t_margin(values.std(0, ddof=1) / math.sqrt(len(values)), len(values) - 1, alpha)
    return values.mean(0) - margin, values.mean(0) + margin


def _bounds(
    phases: Terms, difference: Difference, alpha: float, base: Scores
) -> tuple[Interval | None, np.ndarray | None]:
    """A sum of margins is never under the margin of the sum, so the bounds keep at least their level."""
    whole = np.isfinite(phases.advantage).all(1)
    if difference.interval is None:
        return None, None
    (least_gain, most_gain), (least_cost, most_cost) = (
        _limits(x[whole], alpha) for x in (phases.gain, phases.cost)
    )
    share = phases.transient_share
    low = phases.weight @ ((1 - share) * least_gain - share * most_cost)
    high = phases.weight @ ((1 - share) * most_gain - share * least_cost)
    # Seeds that tie give a margin of 0, which is no evidence.
    bounds = min(float(low), difference.interval[0]), max(float(high), difference.interval[1])
    gains, costs = (
        np.array([over_seeds(part, alpha, base=base[whole]).interval for part in x[whole].T])
        for x in (phases.gain, phases.cost)
    )
    sure_gain = np.maximum(gains[:, 0], 0)
    return bounds, ratio(sure_gain, sure_gain + np.maximum(costs[:, 1], 0))


def _crossing(
    specialists: RewardByAge, shared: RewardByAge, lengths: np.ndarray, later: int, alpha: float
) -> tuple[float | None, Interval | None, str | None]:
    """Scale every block. A shorter one is the measured one cut off, and a longer one goes on as it ended.

    Past the transient this puts the crossing at L (G + K) / G, where equation 5 is an equality.
    `later` is the sign of the specialists' lead beyond it, or 0 if the seeds support no crossing.
    """
    durations, ages = shared.durations, np.arange(shared.reward.shape[-1])
    gap = np.where(shared.within, np.asarray(specialists.reward, float) - shared.reward, 0)
    gap = gap[np.isfinite(gap).all((1, 2))]
    if not later or len(gap) < 2:
        return None, None, None
    tail = shared.within & (ages >= np.where(lengths < durations, lengths, durations * 3 // 4)[:, None])
    scales = np.concatenate([np.linspace(0, 1, 1001)[1:], np.geomspace(1, FARTHEST, 1001)[1:]])
    lead = np.outer((gap * tail).sum(2) / tail.sum(1) @ durations, np.maximum(scales - 1, 0))
    for seed, block in np.ndindex(gap.shape[:2]):
        earned = np.append(0, gap[seed, block, : durations[block]].cumsum())
        lead[seed] += np.interp(scales * durations[block], np.arange(len(earned)), earned)
    mean, dwells = lead.mean(0), scales * durations.mean()
    swaps = np.flatnonzero(mean * mean[-1] < 0)
    if not len(swaps) or mean[-1] * later < 0:
        return None, None, None
    at = swaps[-1]
    dwell = dwells[at] + (dwells[at + 1] - dwells[at]) * mean[at] / (mean[at] - mean[at + 1])
    low, high = _limits(lead, alpha)
    clear = dwells[(low > 0) | (high < 0)]
    interval = float(clear[clear <= dwell].max(initial=0)), float(clear[clear >= dwell].min(initial=np.inf))
    return float(dwell), interval, "specialists" if mean[-1] > 0 else "shared"
