"""Share or specialise: train the architectures side by side."""

import dataclasses
import math
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from phasejax.agents import architectures as known
from phasejax.agents.architectures import Architecture
from phasejax.agents.evaluation import evaluate_all, scorer
from phasejax.agents.methods.names import FOR_HIDDEN, check_architecture
from phasejax.agents.ppo.settings import PPO
from phasejax.agents.runner.job import Job
from phasejax.agents.runner.plans import check_playable, plan
from phasejax.agents.runner.session import MetricsHook, progress_of, train_all
from phasejax.agents.runner.training import Seeds, new_job
from phasejax.core import checks
from phasejax.core.environment import Environment, check_single_agent, revealed
from phasejax.core.schedule import RandomSchedule, is_hidden
from phasejax.studies.baselines import score_baselines, score_trivial
from phasejax.studies.diagnostics.explanation import diagnose
from phasejax.studies.diagnostics.probes import Probe
from phasejax.studies.diagnostics.yardsticks import has_yardstick, known_optimum, yardstick
from phasejax.studies.held_out import check_eval_env, check_scorable
from phasejax.studies.study import UNEXPLAINED, Study, contenders
from phasejax.studies.sweep_points import Points
from phasejax.studies.told import TOLD, Told
from phasejax.studies.tuning import changed, folders, run_trials, trials_of

MOST_EVALUATIONS, MOST_NAMES = 10, 6

Architectures = Mapping[str, Architecture] | Sequence[str] | None


def compare(
    env: Environment,
    *,
    steps: int,
    seeds: Seeds = 5,
    architectures: Architectures = None,
    ppo: PPO | None = None,
    evaluations: int | None = None,
    episodes: int | None = None,
    stochastic: bool = False,
    alpha: float = 0.05,
    explain: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    on_metrics: MetricsHook | None = None,
    progress: bool = True,
    baselines: Mapping[str, Any] | None = None,
    optimum: float | None = None,
    eval_env: Environment | None = None,
    tune: int | None = None,
    tune_over: Points | None = None,
) -> Study:
    """Train Shared, Multihead and Multipolicy with the same seeds and steps, and say which to use.

    **On a hidden schedule** the defaults are "blind", `Shared(phase=False, clock=False)`; "memory", the same
    with `memory=32`; and "detected", `Detected(Multipolicy())`. Whatever the contenders, a `Shared()` that is
    told the phase is trained too, under the label "told". See `Study.told` and `Study.sensor_worth`.

    **Baselines** are scored once for each seed, on the episodes that the policies of that seed meet. They are
    played before training, so a bad one is reported at once. They are in the study's `scores`, `evaluations`
    and `differences`, but not in `runs` or `best`.

    **`eval_env`** may differ from `env` in its class, data, dwells and episodes' length. The two need the
    same observation size, action space and number of phases, and both or neither a shield. A phase that both
    name must have the same number. This is checked before training, as is that its rewards are finite and its
    time series last an episode. Baselines and held-out scores are taken anew in each call, so with a
    checkpoint you can change them and keep the training.

    **Tuning** first tries the settings as given. Its other trials spread evenly, on a log scale, over
    `learning_rate` from 1e-4 to 1e-2, `entropy_coef` from 3e-4 to 3e-2, and `gamma` from 0.95 to 0.995. Of
    `tune_over` it tries a fixed sample of `tune` combinations, or without `tune` all. Trials that differ only
    in real-valued settings share one compiled program, and on an accelerator one batch. A trial that diverges
    loses. Trials resume from a checkpoint, and `on_metrics` hears them under names such as "shared, trial 0".

    Args:
        env: a single agent's environment. For a game, use a `ScriptedOpponent`.
        steps: the training steps of one seed, rounded up until every architecture can use exactly as many.
        architectures: others to compare, as {name: architecture}, or a list of lower-case names.
        evaluations: points on the learning curves. By default up to ten, and fewer if they would be costly.
        episodes, stochastic: as in `evaluate`.
        alpha: the intervals have level 1 − alpha.
        explain: also measure `Study.explanation`, `Study.by_age` and `Study.yardstick`.
        baselines: {label: policy}, for any that `evaluate` takes, such as a rule. They meet the same draws.
        optimum: the best reward a step that can be had where the scores are taken, if you know it.
        eval_env: where the final scores are taken. Training, its curves and tuning never see it.
        tune: first give each architecture this many trials of PPO's settings, each of `steps` and one seed.
        tune_over: your own settings to try, as {field of PPO: values} or a list of {field: value}.
        seeds, ppo, checkpoint, progress, on_metrics: as in `train`.

    Returns:
        The study, which prints its recommendation and the reason.
    """
    check_single_agent(env, "compare")
    alpha, chosen = checks.alpha(alpha), named_architectures(architectures, env, eval_env)
    scoring: dict[str, Any] = {"episodes": episodes, "stochastic": stochastic}
    scorer(env, **scoring)
    if eval_env is not None:
        check_eval_env(env, eval_env, chosen.values())
    scored_in = env if eval_env is None else eval_env
    best = None if optimum is None else known_optimum(scored_in, optimum)
    # A single phase's view has no boundaries to explain.
    explains = checks.flag("explain", explain) and scored_in.fixed_phase is None
    probe = Probe.of(scored_in, **scoring) if explains else None
    unexplained = _why_unexplained(probe, chosen)
    if evaluations is None:
        cost = env.episode_steps * (episodes or env.evaluation_episodes)
        evaluations = min(MOST_EVALUATIONS, max(1, 2 * checks.whole("steps", steps) // cost))
    trials = trials_of(tune, tune_over, env, ppo, chosen)
    tried = [changed(ppo, trial) for trial in trials]
    jobs = matched_jobs(env, chosen, steps, seeds, tried[0] if tried else ppo, evaluations, tried[1:])
    first = next(iter(jobs.values()))
    seeds = first.seeds
    if hidden := is_hidden(scored_in.schedule):
        if TOLD in jobs or (isinstance(baselines, Mapping) and TOLD in baselines):
            raise ValueError(
                f"on a hidden schedule, {TOLD!r} labels the policy that is told the phase; rename yours"
            )
        for job in jobs.values():
            check_playable(scored_in, job.architecture, job.plan[-1])
        settings = tried[0] if tried else ppo
        jobs[TOLD] = new_job(
            revealed(env),
            known.Shared(),
            steps=first.steps,
            seeds=seeds,
            ppo=settings,
            evaluations=evaluations,
        )

    # Whatever the user gave is played first, so that its faults show before training.
    trivial = None
    if eval_env is not None:
        check_scorable(trivial := score_trivial(eval_env, seeds, **scoring))
    rules = score_baselines(scored_in, baselines, jobs, seeds, **scoring)

    tuning, training = None, dict[str, Any](scoring, on_metrics=on_metrics)
    with folders(checkpoint, tuned=bool(trials)) as (for_trials, for_runs):
        if trials:
            tuning, jobs = run_trials(jobs, ppo, trials, progress=progress, checkpoint=for_trials, **training)
        with progress_of("compare", jobs, progress) as bar:
            runs = train_all(jobs, bar, checkpoint=for_runs, **training)
    pairs = [(revealed(scored_in) if name == TOLD else scored_in, run.policy) for name, run in runs.items()]
    results = dict(zip(runs, evaluate_all(pairs, **scoring, names=list(runs)), strict=True))
    told = Told(run=runs.pop(TOLD), evaluation=results.pop(TOLD)) if hidden else None
    study = Study(
        runs=runs,
        evaluations=results | rules,
        environment=describe(env),
        alpha=alpha,
        yardstick=best,
        settings=_fields(env)
        | _fields(eval_env, "eval_env.")
        | {"evaluated actions": "sampled" if stochastic else "the most likely"}
        | unexplained,
        held_out=None if eval_env is None else describe(eval_env),
        tuning=tuning,
        trivial=trivial or score_trivial(env, seeds, **scoring),
        phase_names=scored_in.schedule.names or env.schedule.names,
        told=told,
    )
    if probe is None:
        return study
    by_age, explanation = diagnose(probe, runs, None if unexplained else contenders(runs), alpha)
    best = best or (yardstick(scored_in) if has_yardstick(scored_in) else None)
    return dataclasses.replace(study, by_age=by_age, explanation=explanation, yardstick=best)


def named_architectures(architectures: Architectures, *envs: object) -> dict[str, Architecture]:
    """By default, those that can play all of `envs`."""
    if architectures is None:
        hidden = any(isinstance(env, Environment) and is_hidden(env.schedule) for env in envs)
        return dict(FOR_HIDDEN) if hidden else known.defaults()
    if not isinstance(architectures, Mapping | list | tuple) or not all(
        isinstance(name, str) for name in architectures
    ):
        raise TypeError(
            f"architectures must be a dict such as {{'blind': Shared(phase=False)}}, not {architectures!r}"
        )
    checks.whole("the number of architectures", len(architectures))
    given = architectures if isinstance(architectures, Mapping) else {name: name for name in architectures}
    return {name: check_architecture("architecture", value) for name, value in given.items()}


def matched_jobs(
    env: Environment,
    architectures: Mapping[str, Architecture],
    steps: int,
    seeds: Seeds,
    ppo: PPO | None,
    evaluations: int,
    others: Sequence[PPO] = (),
) -> dict[str, Job]:
    """Runs with `ppo`, for steps that each could also use exactly with any of the settings `others`."""
    last_stages = [
        plan(env, architecture, settings, steps)[-1]
        for architecture in architectures.values()
        for settings in (ppo, *others)
    ]
    unit = math.lcm(*(stage.members * stage.steps_per_update for stage in last_stages))
    steps = -(-int(steps) // unit) * unit
    return {
        name: new_job(env, architecture, steps=steps, seeds=seeds, ppo=ppo, evaluations=evaluations)
        for name, architecture in architectures.items()
    }


def describe(env: Environment) -> str:
    dwells = np.unique(env.schedule.durations)
    dwell = f"{dwells[0]:,}" if len(dwells) == 1 else f"{dwells[0]:,} to {dwells[-1]:,}"
    names = env.schedule.names
    listed = f" ({', '.join(names[:MOST_NAMES])}{', ...' * (len(names) > MOST_NAMES)})" if names else ""
    phases, steps = "phase" + "s" * (env.phases > 1), "step" + "s" * (dwell != "1")
    if isinstance(schedule := env.schedule, RandomSchedule):
        means = " to ".join(dict.fromkeys(f"{mean:,.4g}" for mean in np.unique(schedule.dwell)[[0, -1]]))
        kind = "hidden random" if schedule.hidden else "random"
        return f"{env._title}, {env.phases} {kind} {phases}{listed} of {means} {steps} on average"
    return f"{env._title}, {env.phases} {phases}{listed} of {dwell} {steps}"


def _why_unexplained(probe: Probe | None, architectures: Mapping[str, Architecture]) -> dict[str, str]:
    """A line for the settings, where a simulator or a random schedule does not allow the explanation."""
    try:
        if probe and {known.Shared, known.Multipolicy} <= {*map(type, architectures.values())}:
            probe.check_settles("the explanation")
    except ValueError as reason:
        return {UNEXPLAINED: str(reason)}
    return {}


def _fields(value: object, prefix: str = "") -> dict[str, str]:
    if dataclasses.is_dataclass(value):
        parts = (_fields(getattr(value, f.name), f"{prefix}{f.name}.") for f in dataclasses.fields(value))
        return {name: text for part in parts for name, text in part.items()}
    shape = getattr(value, "shape", ())
    text = f"an array of shape {shape}" if math.prod(shape) > 32 else str(value)
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", text)  # A function's address differs in every process.
    return {} if value is None else {prefix[:-1]: textwrap.shorten(text, 400)}
