"""One game under several conditions, with matched seeds and steps."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from phasejax.agents.architectures import Architecture, Shared
from phasejax.agents.evaluation import scorer
from phasejax.agents.methods.lagrangian import Lagrangian
from phasejax.agents.ppo.settings import PPO
from phasejax.agents.run import Run
from phasejax.agents.runner.job import Job
from phasejax.agents.runner.run_folder import Entry, RunFolder, claim
from phasejax.agents.runner.session import progress_of, train_all
from phasejax.agents.runner.training import Seeds, new_job
from phasejax.certify.solver import problem_of
from phasejax.core import checks
from phasejax.core.environment import Environment
from phasejax.envs.games import Game
from phasejax.shields import audits
from phasejax.shields.adaptive import AdaptiveShield
from phasejax.shields.graphs import at_risk, check_game, graph_of
from phasejax.shields.learned import LearnedShield
from phasejax.shields.report import Campaign, Condition
from phasejax.shields.runtime.admission import shield
from phasejax.shields.safety import EPISODES, safety
from phasejax.shields.stored import CLASSES

DEFAULT_CONDITIONS = ("ippo", "lagrangian", "exact", "learned", "padded", "mixed", "adaptive")
CONDITIONS = (*DEFAULT_CONDITIONS, "all_levels", "bayesian_mixture")
_PADDED = re.compile(r"padded_r(\d[\dpe-]*)")
_PREFIXES = f"[a-z_]+|{_PADDED.pattern}"
_LABELS = {
    "ippo": "IPPO",
    "lagrangian": "Lagrangian",
    "exact": "Exact shield",
    "learned": "Learned shield",
    "adaptive": "Adaptive shield",
}
_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "mixed": ("mixed mode", {"fill": "egalitarian_mixed"}),
    "all_levels": ("all levels", {"mode": "all_levels"}),
    "bayesian_mixture": ("Bayesian mixture", {"mode": "bayesian_mixture"}),
}


def shield_campaign(
    game: Game,
    *,
    conditions: Sequence[str] = DEFAULT_CONDITIONS,
    radii: Sequence[float] = (0.05,),
    learned: LearnedShield | None = None,
    max_risk: float | None = None,
    steps: int = 500_000,
    seeds: Seeds = 5,
    ppo: PPO | None = None,
    episodes: int = EPISODES,
    audit: str = "failed",
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Campaign:
    """Train every condition on every seed, and put each trained policy through `safety`.

    Args:
        game: A bare game.
        conditions: Any of "ippo", "lagrangian", "exact" (against an arbitrary opponent), "adaptive",
            "learned", and its variants "padded", "mixed", "all_levels" and "bayesian_mixture".
        radii: "padded" is trained once for each.
        learned: The settings of the learned shield, which its variants change. All conditions use its
            network, its features and its choice of players, and "adaptive" its warm-up too.
        max_risk: The risk limit, in place of that of `learned`, which is 0.1 by default.
        steps, seeds, ppo, progress: As in `train`, for each condition.
        episodes: As in `safety`.
        audit: Which learned shields to audit: those that "failed" the safety test, "all" or "none".
        checkpoint: A folder that keeps every run under its condition's name, such as `padded_r0p05-…`. A
            rerun trains only what is missing, and also shows the other radii that the folder holds for these
            settings.

    Returns:
        A result that prints as a table, and has `plot(path)` and `to_frame()`. By the name of a condition,
        `runs` has its `Run`, `conditions` its `safety` and `audit`, and `skipped` why it could not be run, as
        when the exact shield is infeasible.

    Raises:
        TypeError: If `game` is not a bare game.
        ValueError: If a condition is unknown, or `learned` has a radius or the mixed mode of its own.
    """
    game, audit = check_game(game), checks.choice("audit", audit, ("failed", "all", "none"))
    names = [conditions] if isinstance(conditions, str) else list(conditions)
    names = sorted({checks.choice("condition", name, CONDITIONS) for name in names}, key=CONDITIONS.index)
    checks.whole("the number of conditions", len(names))
    padding = {checks.number("each of radii", radius, above=0, most=1) for radius in np.ravel(radii)}
    base = _checked_base(learned, max_risk)
    if "padded" in names:
        checks.whole("the number of radii", len(padding))
        dataclasses.replace(base, radius=max(padding))  # Refused here, before the folder is touched.
    scorer(game, episodes, True)

    def job_of(env: Environment, architecture: Architecture) -> Job:
        return new_job(env, architecture, steps=steps, seeds=seeds, ppo=ppo, evaluations=0)

    def padded(radius: float) -> tuple[str, Job]:
        return f"padded_r{radius!r}".replace(".", "p"), job_of(game, dataclasses.replace(base, radius=radius))

    plain = Shared(**{field.name: getattr(base, field.name) for field in dataclasses.fields(Shared)})
    reference, players = job_of(game, plain), at_risk(game, base.players)
    with contextlib.ExitStack() as stack:
        folder = None if checkpoint is None else stack.enter_context(claim(checkpoint, _PREFIXES, CLASSES))
        jobs: dict[str, Job] = {}
        skipped = {}
        for name in names:
            if name == "padded":
                kept = [r for r in _radii_in(folder) if _holds(folder, *padded(r))]
                jobs |= dict(map(padded, sorted({*padding, *kept})))
            elif name == "exact":
                problems = (problem_of(graph_of(game, player), base.max_risk) for player in players)
                certificates = [problem.certificates([0.0], [0])[0][0] for problem in problems]
                try:
                    jobs[name] = job_of(shield(game, certificates), plain)
                except ValueError as refusal:
                    skipped[name] = str(refusal)
            elif name == "adaptive":
                own = {field.name: getattr(base, field.name) for field in dataclasses.fields(AdaptiveShield)}
                try:
                    method = AdaptiveShield(**own)
                except ValueError as refusal:
                    skipped[name] = str(refusal)
                else:
                    jobs[name] = job_of(game, method)
            elif name == "lagrangian":
                jobs[name] = job_of(game, Lagrangian(**vars(plain), max_risk=base.max_risk))
            elif name == "ippo":
                jobs[name] = reference
            else:
                jobs[name] = job_of(game, dataclasses.replace(base, **_VARIANTS.get(name, ("", {}))[1]))
        runs, paths = _trained(jobs, folder, progress)
        found = {
            name: _condition(game, name, run, base.max_risk, episodes, audit, paths.get(name))
            for name, run in runs.items()
        }
    return Campaign(
        game=type(game).__name__,
        max_risk=base.max_risk,
        steps=reference.steps,
        seeds=reference.seeds,
        episodes=int(episodes),
        players=players,
        conditions=found,
        skipped=skipped,
        runs=runs,
    )


def _checked_base(learned: LearnedShield | None, max_risk: float | None) -> LearnedShield:
    base = LearnedShield() if learned is None else learned
    if not isinstance(base, LearnedShield):
        raise TypeError(f"learned must be a LearnedShield, not {learned!r}")
    if base.radius or base.fill != "egalitarian":
        raise ValueError("padding and the mixed mode are variants; ask for them with radii= and conditions=")
    return base if max_risk is None else dataclasses.replace(base, max_risk=max_risk)


def _radii_in(folder: RunFolder | None) -> set[float]:
    names = map(_PADDED.fullmatch, folder.prefixes if folder else ())
    return {float(name[1].replace("p", ".")) for name in names if name}


def _holds(folder: RunFolder | None, name: str, job: Job) -> bool:
    entry = Entry.of(name, job)
    return folder is not None and entry.name in folder.find([entry])


def _trained(
    jobs: dict[str, Job], folder: RunFolder | None, progress: bool
) -> tuple[dict[str, Run], dict[str, Path]]:
    """What the folder lacks is trained together, which keeps every core or device busy."""
    entries = {name: Entry.of(name, job) for name, job in jobs.items()} if folder else {}
    found = folder.find(entries.values()) if folder else {}
    runs = {name: folder.load(entry) for name, entry in entries.items() if folder and entry.name in found}
    if missing := {name: job for name, job in jobs.items() if name not in runs}:
        with (
            progress_of("shield", missing, progress) as bar,
            folder.training(missing, entries) if folder else contextlib.nullcontext() as scratch,
        ):
            runs |= train_all(missing, bar, checkpoint=scratch)
    paths = {name: folder.path(entry) for name, entry in entries.items()} if folder else {}
    return {name: runs[name] for name in jobs}, paths


def _label(name: str, method: Any) -> str:
    """A learned shield with another mode, or with the exact kernel, says so."""
    if name == "learned":
        changes = [method.mode] * (method.mode != "monotone") + ["exact kernel"] * (method.kernel == "exact")
        return _LABELS[name] + (f" ({', '.join(changes)})" if changes else "")
    return _LABELS.get(name) or (
        _VARIANTS[name][0] if name in _VARIANTS else f"padded, r = {method.radius:g}"
    )


def _condition(
    game: Game, name: str, run: Run, max_risk: float, episodes: int, audit: str, path: Path | None
) -> Condition:
    tested, carried = safety(game, run.policy, max_risk=max_risk, episodes=episodes), run.policy.shield
    model = carried and carried.model
    claimed = tested.claim
    if name == "exact":
        claimed = (
            "In the game's exact graph, whatever the other players do, each shielded player's chance of a "
            f"violation in an episode is at most {max_risk:g}."
        )
    audited = model and (audit == "all" or (audit == "failed" and not tested.passed.all()))
    return Condition(
        label=_label(name, run.architecture),
        variant=name not in _LABELS,
        radius=run.architecture.radius if isinstance(run.architecture, LearnedShield) else 0.0,
        claim=claimed,
        safety=tested,
        training_violation_rate=np.ma.masked_invalid(run.metrics["violation_rate"]).mean(1).filled(np.nan),
        training_uncertified_rate=model
        and model.uncertified_episodes / np.maximum(model.episodes, 1)[:, None],
        first_model_episodes=model and model.first_model_episodes,
        floor=model and np.stack([carried.floor[player] for player in sorted(carried.floor)], -1),
        audit=audits.audit(game, run, episodes=min(max(episodes, 2), 500)) if audited else None,
        test=carried and carried.test,
        path=None if path is None else str(path),
    )
