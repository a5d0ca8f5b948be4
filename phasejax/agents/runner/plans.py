"""How an architecture spends its steps: as a list of stages, chosen before anything is traced."""

import itertools
from collections.abc import Sequence

import numpy as np

from phasejax.agents.architectures import Architecture
from phasejax.agents.methods.drawn_episodes import for_schedule
from phasejax.agents.ppo import recurrent
from phasejax.agents.ppo.network import Network
from phasejax.agents.ppo.settings import PPO, complete
from phasejax.agents.ppo.stage import Plan, Stage, steps_of
from phasejax.core import checks
from phasejax.core.environment import Environment, check_environment
from phasejax.core.schedule import is_hidden

MAX_UPDATES = 2**31 - 1
SHORTEST_SEQUENCE = 4


def plan(env: Environment, architecture: Architecture, ppo: PPO | None, steps: int) -> Plan:
    """Stages that take `steps` interactions of one seed, rounded up to whole rollouts of every learner."""
    check_environment(env)
    ppo = complete(ppo, env, hidden=architecture.hidden)
    if architecture.body is not None and ppo.precision != "float32":
        raise ValueError(
            f"precision={ppo.precision!r} is for the default layers; set the dtype in your own body"
        )
    network = Network.for_environment(env, architecture, tuple(ppo.hidden))
    rollout = ppo.num_envs * ppo.rollout_steps
    steps = checks.whole("steps", steps, most=MAX_UPDATES * rollout)
    if steps < network.learners * rollout:
        each = f" for each of {network.learners} specialists" if network.learners > 1 else ""
        raise ValueError(
            f"steps={steps:,} is under one rollout of {rollout:,} steps{each}; use at least "
            f"{network.learners * rollout:,}, or lower num_envs or rollout_steps"
        )
    updates = -(-steps // (network.learners * rollout))
    stages = architecture.stages(Stage(env=env, ppo=ppo, network=network, updates=updates))
    name = f"{type(architecture).__name__}.stages"
    if not (isinstance(stages, Sequence) and stages and all(isinstance(stage, Stage) for stage in stages)):
        raise TypeError(
            f"{name} must return a list of stages, such as [plain], not a {type(stages).__name__}"
        )
    for stage in stages:
        checks.whole(f"the updates of each of {name}", stage.updates)
        if stage.env is not env:  # Scores and checkpoints are those of a stage's environment.
            raise ValueError(f"{name} replaces env; to train in another environment, override Stage.resets")
        if stage.network.memory_size:
            _check_remembers(stage)
    architecture._check_plan(stages)
    check_playable(env, architecture, stages[-1])
    ends = np.cumsum([0, *map(steps_of, stages)]).tolist()
    if ends[-1] >= steps + len(stages) * network.phases * rollout:
        raise ValueError(f"{name} take {ends[-1]:,} steps of {steps:,}; divide them with plain.split")
    spans = itertools.pairwise(end / ends[-1] for end in ends)
    return tuple(for_schedule(stage).replace(span=span) for stage, span in zip(stages, spans, strict=True))


def is_playable(env: Environment, stage: Stage) -> bool:
    """Whether the policy of this stage can be scored in `env`. A teacher may need a phase that is hidden."""
    return not (is_hidden(env.schedule) and stage.network.needs_phase) or stage._detects


def check_playable(env: Environment, architecture: Architecture, last: Stage) -> None:
    if not is_playable(env, last):
        name = type(architecture).__name__
        raise ValueError(
            f"{name} needs the phase or the clock, and this schedule is hidden. Use Shared(phase=False, "
            f"clock=False), the same with memory=32, or Detected({name}()), which estimates them"
        )


def _check_remembers(stage: Stage) -> None:
    name, ppo = type(stage.network.architecture).__name__, stage.ppo
    for hook in ("bootstrap", "batch", "learn", "gradient"):
        if getattr(type(stage), hook) is not getattr(Stage, hook):
            raise ValueError(
                f"{name} takes no memory=, which learns from whole sequences, as it has its own {hook}. "
                f"Give the memory to Shared, Multihead, Multipolicy or WarmStart, or use Detected({name}())"
            )
    if (length := recurrent.sequence_length(ppo.rollout_steps, ppo.minibatch_size)) < SHORTEST_SEQUENCE:
        raise ValueError(
            f"a memory learns from sequences whose length divides both rollout_steps={ppo.rollout_steps} and "
            f"minibatch_size={ppo.minibatch_size}, which leaves {length}; make both multiples of 32"
        )
