"""Playing whole episodes with a frozen policy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from phasejax.agents.detection import Detection, Tally
from phasejax.agents.padded_policies import padded_policies
from phasejax.agents.policy import Policy
from phasejax.agents.ppo.loop import to_key
from phasejax.agents.ppo.normalizer import Total
from phasejax.agents.run import streams
from phasejax.core import checks, devices, hosting, markup, randomness
from phasejax.core.environment import Environment, TimeStep, check_environment, user_wrote
from phasejax.core.episodes import Cohorts, Fault, Move, play, start
from phasejax.core.policy import AbstractPolicy, as_policy, first_time_step
from phasejax.core.pytree import Frozen, is_traced, select, static
from phasejax.core.schedule import label

MAX_EPISODES = 2**20


class Evaluation(Frozen):
    """Raw rewards; NaN for a seed that diverged. A single seed's policy gives no seed axis."""

    reward_per_step: Float[Array, "seeds *players"]
    reward_by_phase: Float[Array, "seeds phases *players"]
    """The reward a step within each phase; NaN for a phase that no episode reached."""
    episode_returns: Float[Array, "seeds episodes *players"]
    episode_lengths: Int[Array, "seeds episodes"]
    info: dict[str, Float[Array, "seeds episodes ..."]]
    """Each entry of the environment's `info`, summed over an episode."""
    phase_names: tuple[str, ...] | None = static(default=None)
    """The schedule's `names`."""
    detection: Detection | None = None
    """With `Detected`: the detector's `accuracy`, `calibration_error`, `delay` and `missed` changes."""

    def _repr_html_(self) -> str:
        *batch, episodes = np.shape(self.episode_lengths)

        def rows(values: Any) -> np.ndarray:
            return np.reshape(np.asarray(values), (-1, *np.shape(values)[len(batch) :]))

        totals = {"return": self.episode_returns, "length": self.episode_lengths}
        totals |= {f"info/{name}": values for name, values in self.info.items()}
        columns = {"reward/step": rows(self.reward_per_step)}
        if 1 < (by_phase := rows(self.reward_by_phase)).shape[1] <= 10:
            labels = (label(self.phase_names, phase) for phase in range(by_phase.shape[1]))
            columns |= {f"in {name}": x for name, x in zip(labels, by_phase.swapaxes(0, 1), strict=True)}
        # The shield's own entries are states and budgets, whose sums mean nothing.
        columns |= {name: rows(x).mean(1) for name, x in totals.items() if "/shield_" not in name}
        if self.detection is not None:
            columns |= {f"detector's {name}": rows(x) for name, x in vars(self.detection).items()}
        title = f"Means of {episodes:,} episodes. The seeds are numbered by their place in the policy."
        return markup.by_seed(title, range(len(by_phase)), columns)


class Baseline(Frozen):
    """A policy that was not trained here, with the random draws of seeds that were. Each has a copy."""

    policy: AbstractPolicy
    stream: UInt32[Array, "*seeds 2"]
    name: str = static()

    shield: ClassVar[None] = None

    def __len__(self) -> int:
        return len(self.stream)


Seeded = Policy | Baseline


def evaluate(
    env: Environment, policy: Any, *, episodes: int | None = None, stochastic: bool = False, seed: int = 0
) -> Evaluation:
    """Play `policy` on the whole schedule, with its normalisers frozen.

    `policy` is a trained `Policy`, any other `AbstractPolicy`, a JAX function of one `TimeStep`, or a table
    of action probabilities. An action that cannot be played is an error, or under `jit` gives NaN scores.
    In a game, a function plays for every player.

    Policies trained with the same seed meet the same random draws, whatever their architecture, and any
    other policy meets those of seed 0. Another `seed` here gives other episodes. `episodes` defaults to the
    environment's `evaluation_episodes`. With `stochastic=True` a trained policy samples its actions instead
    of taking the most likely. A policy that carries a shield is put under it, unless `env` has one already.

    The default is 10 episodes, with 20 on the pendulum and 3 on HAPS. A rule that cannot be traced, or whose
    action has the wrong shape or dtype, is refused before anything compiles. An action that is NaN, outside a
    discrete space or masked is reported after the play, with its phase and clock, unless a shield replaces
    it.
    """
    policy = seeded(env, policy)
    seed = checks.whole("seed", seed, least=0, most=2**31 - 1)
    if is_traced(env, policy):
        env, closing = hosting.enclosed(env, to_key(policy.stream.reshape(-1, 2)[0]), policy)
        score = functools.partial(scorer(env, episodes, stochastic), env, seed=seed)
        result, _ = score(policy) if policy.stream.ndim == 1 else devices.across(score, policy)
        return result.replace(reward_per_step=closing(result.reward_per_step), phase_names=env.schedule.names)
    return evaluate_all([(env, policy)], episodes=episodes, stochastic=stochastic, seed=seed)[0]


def seeded(
    env: Environment, policy: Any, *, stream: UInt32[Array, "*seeds 2"] | None = None, name: str = "policy"
) -> Seeded:
    """Any policy, checked against `env` without compiling. With `stream`, it meets those seeds' draws."""
    if brings_shield(env, policy):
        policy.shield.check(env)
    elif not isinstance(policy, Baseline):
        policy = as_policy(policy, env, name)
    if not isinstance(policy, Seeded):
        policy = Baseline(policy=policy, stream=streams_of(0), name=name)
    if stream is None:
        return policy
    if policy.stream.ndim > 1:
        raise ValueError(f"{name} holds {len(policy)} seeds; pick one first, as in run.policy[0]")
    copies = policy if stream.ndim == 1 else devices.stack([devices.to_host(policy)] * len(stream))
    return copies.replace(stream=stream)


def single(env: Environment, policy: Any, name: str = "policy") -> tuple[Environment, AbstractPolicy]:
    """Any policy of one seed, checked, and `env` under the shield that it brings."""
    policy = seeded(env, policy, stream=streams_of(0), name=name)
    return policy.shielded(env) if brings_shield(env, policy) else env, acting(policy)


@jax.jit
def streams_of(seeds: Any) -> UInt32[Array, "*seeds 2"]:
    """The `stream` of a policy that is trained with this seed, or with these."""
    return jnp.vectorize(lambda seed: streams(jax.random.key(seed), 0)[0], signature="()->(2)")(
        jnp.asarray(seeds)
    )


def evaluate_all(
    pairs: Sequence[tuple[Environment, Seeded]],
    *,
    episodes: int | None,
    stochastic: bool,
    seed: int = 0,
    names: Sequence[str] = (),
) -> list[Evaluation]:
    """Several evaluations as one piece of work, which keeps every core and device busy."""
    singles = [
        (env, single)
        for env, policy in pairs
        for single in ([policy] if policy.stream.ndim == 1 else devices.unstack(policy))
    ]
    items = [
        (jax.tree_util.Partial(scorer(env, episodes, stochastic)), env, one, seed) for env, one in singles
    ]
    counts = [1 if policy.stream.ndim == 1 else len(policy) for _, policy in pairs]
    results = iter(run_checked(items, np.repeat(names, counts).tolist() if names else ()))

    def gathered(policy: Seeded) -> Evaluation:
        single = policy.stream.ndim == 1
        return next(results) if single else devices.stack([next(results) for _ in range(len(policy))])

    return [gathered(policy).replace(phase_names=env.schedule.names) for env, policy in pairs]


def run_checked(items: Sequence[tuple], names: Sequence[str] = (), **options: Any) -> list[Any]:
    """Each item is a program, an environment, a policy and more. The program gives a result and a fault."""
    policies = padded_policies([item[1:3] for item in items])
    padded = [(*item[:2], policy, *item[3:]) for item, policy in zip(items, policies, strict=True)]
    names = names or [_name(item[2]) for item in items]
    results = devices.run_each(_call, padded, [f"{name}, in evaluation" for name in names], **options)
    for policy, (_, fault) in zip(policies, results, strict=True):
        if fault is not None:
            fault.report(policy.name)
    return [result for result, _ in results]


def brings_shield(env: Environment, policy: Any) -> bool:
    """Whether `policy` carries a shield and `env` has none."""
    check_environment(env)
    return isinstance(policy, Policy) and policy.shield is not None and first_time_step(env).budget is None


def acting(policy: Seeded) -> AbstractPolicy:
    return policy.policy if isinstance(policy, Baseline) else policy


def evaluation_key(policy: Seeded, seed: Int[Array, ""] | int) -> PRNGKeyArray:
    return randomness.fold_in(to_key(policy.stream), seed)


def scorer(
    env: Environment, episodes: int | None, stochastic: bool
) -> Callable[..., tuple[Evaluation, Fault | None]]:
    count = checks.whole(
        "episodes", env.evaluation_episodes if episodes is None else episodes, most=MAX_EPISODES
    )
    return _scorer(count, checks.flag("stochastic", stochastic))


@functools.cache
def _scorer(episodes: int, stochastic: bool) -> Callable[..., tuple[Evaluation, Fault | None]]:
    def score(env: Environment, policy: Any, seed: Int[Array, ""]) -> tuple[Evaluation, Fault | None]:
        env = policy.shielded(env) if brings_shield(env, policy) else env
        actor, cohorts = acting(policy), Cohorts.by_phase(env, episodes)

        def terms(seen: TimeStep, result: TimeStep, live: Bool[Array, " episodes"]) -> dict[str, Any]:
            counted = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), (result.reward, result.info))
            reward, info = select(live, counted, jax.tree.map(jnp.zeros_like, counted))
            active = jnp.arange(env.phases)[:, None] == cohorts.common(seen.phase)
            earned = cohorts.split(reward).sum(1)[None]
            by_phase = select(active, earned, jnp.zeros_like(earned)).sum(1)
            visits = (active * cohorts.split(live).sum(1, dtype=jnp.float32)).sum(1)
            return {"returns": reward, "info": info, "by_phase": by_phase, "visits": visits}

        detector = actor.detector if isinstance(actor, Policy) else None

        def note(record: tuple[Total, Array, Any], move: Move) -> tuple[Total, Array, Any]:
            (total, lengths, tally), (new, _) = record, ravel_pytree(terms(move.seen, move.result, move.live))
            if detector is not None:
                tally = tally.add(detector.trail(move.memory).belief, move.seen.phase, move.live, ~move.live)
            return total.add(new), lengths + move.live, tally

        key, begun = start(env, actor, evaluation_key(policy, seed), episodes)
        # All sums are one vector, as each array would cost kernels of its own.
        result = begun.seen
        if user_wrote(env, "step"):  # It may add to `info`.
            keys = jax.random.split(key, episodes)
            result = jax.eval_shape(lambda: begun.step(env, actor, key, keys))[1].result
        shapes = jax.eval_shape(terms, begun.seen, result, begun.live)
        blank, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, shapes))
        tally = None if detector is None else Tally.start(episodes)
        nothing = Total.of(0, blank.shape), jnp.zeros(episodes, jnp.int32), tally
        _, ended, (total, lengths, tally) = play(
            env, actor, key, begun, note, nothing, stochastic=stochastic, cohorts=cohorts
        )
        sums = unravel(total.value + jnp.where(ended.sound(actor), jnp.float32(0), jnp.nan))
        return Evaluation(
            reward_per_step=sums["returns"].sum(0) / sums["visits"].sum(),
            reward_by_phase=(sums["by_phase"].T / sums["visits"]).T,
            episode_returns=sums["returns"],
            episode_lengths=lengths,
            info=sums["info"],
            detection=None if tally is None else tally.result(ended.sound(actor)),
        ), ended.fault

    return score


def _name(policy: Seeded) -> str:
    return policy.name if isinstance(policy, Baseline) else type(policy.architecture).__name__.lower()


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
