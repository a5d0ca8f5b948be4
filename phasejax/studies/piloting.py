"""Advice from a small share of the training steps."""

import math
import os
from dataclasses import dataclass

import numpy as np

from phasejax.agents.ppo.settings import PPO
from phasejax.agents.runner.training import Seeds
from phasejax.core import checks
from phasejax.core.environment import Environment
from phasejax.core.markup import Result
from phasejax.studies.comparison import compare
from phasejax.studies.diagnostics.explanation import ONE_PHASE
from phasejax.studies.paired import Difference, over_seeds
from phasejax.studies.study import Study

EVALUATIONS = 8


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Pilot(Result):
    """What a short comparison suggests for a full one."""

    advice: str
    """One of "share", "specialise" and "undecided"."""
    leaning: str | None
    """The side that the projection is on, however weakly. None with one seed, one phase or no trend."""
    confidence: float | None
    """The chance that `leaning` is right, given the seeds' spread: the lower of those now and projected.

    It cannot foresee a turn that the learning curves have not begun. None where `leaning` is.
    """
    reason: str
    """Why, in words."""
    now: Difference
    """Specialists minus shared at the end of the pilot."""
    projected: Difference
    """The same after all the steps, if each doubling of them changes it as the last ones did."""
    steps: int
    """The training steps of the full run."""
    study: Study
    """The short comparison itself."""

    def __str__(self) -> str:
        sure = (
            ""
            if self.confidence is None
            else f" Leaning to {self.leaning}, {min(self.confidence, 0.99):.0%} sure."
        )
        later = f"{self.projected} projected" if self.projected.seeds else "no projection"
        return (
            f"{self.study}\n\nSpecialists minus shared: {self.now} now, and {later} to "
            f"{self.steps:,} steps.\nAdvice: {self.advice}.{sure} {self.reason}"
        )


def pilot(
    env: Environment,
    *,
    steps: int,
    share: float = 0.1,
    seeds: Seeds = 5,
    ppo: PPO | None = None,
    episodes: int | None = None,
    stochastic: bool = False,
    alpha: float = 0.05,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Pilot:
    """Train Shared and Multipolicy on a share of the steps, and advise which to give all of them.

    Each seed's difference is projected along its trend over the last two doublings of the steps. There is
    advice only if the present and the projected interval lie on the same side of 0. There is none if the
    specialists are short of data and the phases differ, since a short run is unfair to them. The method is
    our own, and has not been calibrated against full runs.

    Args:
        env, seeds, ppo, episodes, stochastic, alpha, checkpoint, progress: as in `compare`.
        steps: the training steps of the full run.
        share: the share of them that the pilot takes.
    """
    steps, share = checks.whole("steps", steps), checks.number("share", share, above=0, most=1)
    try:
        study = compare(
            env,
            steps=math.ceil(share * steps),
            seeds=seeds,
            architectures=("shared", "multipolicy"),
            ppo=ppo,
            evaluations=EVALUATIONS,
            episodes=episodes,
            stochastic=stochastic,
            alpha=alpha,
            checkpoint=checkpoint,
            progress=progress,
        )
    except ValueError as error:
        if str(error).startswith("steps="):
            raise ValueError(f"share={share:g} of {steps:,} steps is too little: {error}") from None
        raise
    return advise(study, steps)


def advise(study: Study, steps: int) -> Pilot:
    now = study.difference("multipolicy", "shared")
    doublings = max(0.0, math.log2(steps / study.steps["shared"]))
    trend = _trend(study, "multipolicy") - _trend(study, "shared")
    gaps = study.scores["multipolicy"] - study.scores["shared"]
    if doublings:
        gaps = gaps + doublings * trend
    projected = over_seeds(gaps, study.alpha, base=study.scores["shared"])
    side = 1 if projected.mean > 0 else -1
    leaning, why = "specialise" if side > 0 else "share", study.explanation
    chances = [
        1 - gap.p_value / 2 if gap.mean * side > 0 else gap.p_value / 2
        for gap in (now, projected)
        if gap.p_value is not None
    ]
    advice = "undecided"
    leans = len(chances) == 2 and projected.mean != 0 and not (study._one_phase and side > 0)
    if study._one_phase and study.verdict != "share":
        reason = ONE_PHASE
    elif now.interval is not None and doublings and len(study.runs["multipolicy"].curve_steps) < 3:
        reason = "The pilot is too short to show a trend; raise share."
    elif len(chances) < 2:
        reason = "An interval needs at least two whole pairs of seeds."
    elif not now.sign:
        reason = "The seeds do not part the two yet; raise share or seeds."
    elif projected.sign != now.sign:
        reason = "The lead may not last through all the training steps; raise share."
    elif doublings and why and why.regime == "starved" and why.heterogeneous:
        reason = (
            "Short pilots starve specialists, and these phases differ, so they may yet overtake; raise share."
        )
    else:
        advice, reason = leaning, "The lead is clear now, and its trend does not undo it."
    return Pilot(
        advice=advice,
        leaning=leaning if leans else None,
        confidence=min(chances) if leans else None,
        reason=reason,
        now=now,
        projected=projected,
        steps=steps,
        study=study,
    )


def _trend(study: Study, name: str) -> np.ndarray:
    """Each seed's least-squares gain for a doubling of the steps, over the last two doublings.

    It is NaN where they hold only one point.
    """
    run = study.runs[name]
    doublings = np.log2(run.curve_steps)
    recent = doublings >= doublings[-1] - 2
    centred = doublings[recent] - doublings[recent].mean()
    return np.asarray(run.curve, float)[:, recent] @ centred / (centred @ centred or np.nan)
