"""`train` and `make_train`."""

import os
from collections import Counter
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from phasejax.agents.architectures import Architecture
from phasejax.agents.methods.names import check_architecture
from phasejax.agents.ppo import metrics
from phasejax.agents.ppo.loop import advance, start
from phasejax.agents.ppo.settings import PPO, complete
from phasejax.agents.ppo.stage import steps_of
from phasejax.agents.run import Run, join_metrics, metric_steps, policy_of, streams, with_schedule
from phasejax.agents.runner.advice import warn_of_obstacles
from phasejax.agents.runner.job import Job
from phasejax.agents.runner.plans import plan
from phasejax.agents.runner.session import MetricsHook, progress_of, train_all
from phasejax.core import checks, devices, hosting
from phasejax.core.environment import Environment
from phasejax.core.gaps import check_no_gap

MAX_SEEDS, MAX_EVALUATIONS = 4096, 1000

Seeds = int | Sequence[int]


def train(
    env: Environment,
    architecture: Architecture,
    *,
    steps: int,
    seeds: Seeds = 1,
    ppo: PPO | None = None,
    evaluations: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    on_metrics: MetricsHook | None = None,
    progress: bool = True,
) -> Run:
    """Train with PPO on all cores or devices. In a game every player learns, each by itself (IPPO).

    An environment that takes `time` is refused before training if random play meets a NaN from its arrays in
    a reward or an observation. A time series that is shorter than an episode gets a warning.

    A CPU trains one seed or specialist on each core. An accelerator batches them over all local devices, or
    over the one that `jax.default_device` picks.

    Args:
        env: an environment or a game, shielded or not.
        architecture: such as `Shared()`, or a method.
        steps: the training steps of one seed, over all its specialists, rounded up to whole rollouts.
        seeds: how many, from 0, or a list of up to 4,096. A seed's result does not depend on the others.
        ppo: changes to the environment's default settings.
        evaluations: how many times to evaluate for `Run.curve`. It has no effect on training.
        checkpoint: a folder that is written about every 30 s. The same call goes on from it.
        on_metrics: called during training with each new point of each seed's metrics.

    Returns:
        The run, with a seed axis. A seed whose weights stop being finite is named in a warning and in
            `Run.diverged`, and scores NaN. The others are not affected.
    """
    job = new_job(env, architecture, steps=steps, seeds=seeds, ppo=ppo, evaluations=evaluations)
    name = type(job.architecture).__name__.lower()
    with progress_of("train", {name: job}, progress) as bar:
        return train_all({name: job}, bar, checkpoint=checkpoint, on_metrics=on_metrics)[name]


def make_train(
    env: Environment, architecture: Architecture, *, steps: int, ppo: PPO | None = None
) -> Callable[[PRNGKeyArray], Run]:
    """One seed's training as a pure function of a key, for your own jit, vmap or sharding.

    `jax.random.key(n)` gives the run of seed `n` in `train`, to rounding. On a CPU, `train` is faster than
    mapping this.
    """
    architecture = check_architecture("architecture", architecture)
    stages = plan(env, architecture, ppo, steps)

    def train_one(key: PRNGKeyArray) -> Run:
        learners, history = None, []
        enclosed, closing = hosting.enclosed(stages, key)
        for index, stage in enumerate(enclosed):
            evaluation, training = streams(key, index)
            members = devices.across(
                lambda member, stage=stage: advance(stage, member, jnp.int32(stage.updates)),
                start(stage, training, learners),
            )
            learners = members.learner
            history.append(metrics.means(members.totals, stage.updates))
        policy = stage._frozen(policy_of(stage, members.learner, evaluation), members.learner)
        return Run(
            policy=with_schedule(policy, env.schedule),
            metrics=join_metrics(history, jnp.concatenate),
            curve=jnp.zeros((0, *([env.players] if env.players else [])), jnp.float32),
            diverged=closing(~policy._is_finite()),
            architecture=architecture,
            ppo=complete(ppo, env, hidden=architecture.hidden),
            steps=sum(map(steps_of, stages)),
            seeds=None,
            metric_steps=metric_steps(stages),
            curve_steps=(),
        )

    return jax.jit(train_one)


def new_job(
    env: Environment,
    architecture: Architecture,
    *,
    steps: int,
    seeds: Seeds,
    ppo: PPO | None,
    evaluations: int,
) -> Job:
    architecture = check_architecture("architecture", architecture)
    stages = warn_of_obstacles(plan(env, architecture, ppo, steps))
    if env._timed:
        check_no_gap(env, "env")
    return Job(
        architecture=architecture,
        plan=stages,
        ppo=complete(ppo, env, hidden=architecture.hidden),
        seeds=check_seeds(seeds),
        evaluations=checks.whole("evaluations", evaluations, least=0, most=MAX_EVALUATIONS),
    )


def check_seeds(seeds: Seeds) -> tuple[int, ...]:
    if not isinstance(seeds, range) and np.ndim(seeds) == 0:
        return tuple(range(checks.whole("seeds (a count, or a list such as [0])", seeds, most=MAX_SEEDS)))
    checks.whole("the number of seeds", len(seeds), most=MAX_SEEDS)  # type: ignore[arg-type]
    listed = tuple(checks.whole("each of seeds", seed, least=0, most=2**32 - 1) for seed in seeds)  # type: ignore[union-attr]
    seed, count = Counter(listed).most_common(1)[0]
    if count > 1:
        raise ValueError(f"seeds lists {seed} {count} times, and the runs would be identical; list it once")
    return listed
