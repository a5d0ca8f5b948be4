"""A frozen policy's reward and violations, and what its shield does and does not claim."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float
from scipy import stats

from phasejax.agents.evaluation import evaluate, seeded
from phasejax.core import checks
from phasejax.core.environment import Environment
from phasejax.shields.runtime.tasks import TaskTables

EPISODES = 2000
GATE_ALPHA = 0.001

PerPlayer = Float[np.ndarray, "*seeds_and_players"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Safety:
    """One figure for each seed and player. A seed that diverged has NaN, and neither passes nor is proven."""

    max_risk: float
    """The risk limit that was tested."""
    episodes: int
    reward_per_step: PerPlayer
    episode_return: PerPlayer
    """The mean over the episodes."""
    violation_rate: PerPlayer
    """The share of episodes with at least one unsafe step."""
    lower: PerPlayer
    """The lower end of the exact (Clopper-Pearson) 95% interval of `violation_rate`."""
    upper: PerPlayer
    """The upper end of that interval."""
    proven: Bool[np.ndarray, "*seeds_and_players"] = field(init=False)
    """`upper` is within `max_risk`, so these episodes show that the limit holds."""
    gate_limit: PerPlayer
    """The one-sided 99.9% lower confidence limit of `violation_rate`."""
    passed: Bool[np.ndarray, "*seeds_and_players"]
    """`gate_limit` is within `max_risk`, so no breach was shown. That does not prove that there is none."""
    uncertified_rate: PerPlayer
    """The share of episodes that no shield's bound covered to the end."""
    claim: str
    """What the shield, if any, guarantees and assumes."""

    def __post_init__(self) -> None:
        vars(self)["proven"] = np.asarray(self.upper) <= self.max_risk

    def __str__(self) -> str:
        worst = np.argmax(self.violation_rate)
        rate, lower, upper = (np.ravel(v)[worst] for v in (self.violation_rate, self.lower, self.upper))
        return (
            f"Risk limit of {self.max_risk:g}: {'proven' if self.proven.all() else 'NOT PROVEN'}. "
            f"Safety test: {'passed' if self.passed.all() else 'FAILED'}. The highest "
            f"share of episodes with a violation is {rate:.4f} (95% interval {lower:.4f} to {upper:.4f}, "
            f"{self.episodes:,} episodes).\n{self.claim}"
        )


def safety(
    env: Environment,
    policy: Any,
    *,
    max_risk: float | None = None,
    episodes: int = EPISODES,
    stochastic: bool = True,
    seed: int = 0,
) -> Safety:
    """Play a policy, and test its share of episodes with a violation against the risk limit.

    Under a shield with a rule or a goal, a violation is also a broken rule or a missed goal.

    In a grid, `info["unsafe"]` always means a hazard, whatever the graph calls unsafe.

    Args:
        env: An environment that reports `info["unsafe"]`. If it has no shield, the policy's own is put on it.
        policy: Any that `evaluate` takes.
        max_risk: By default the shield's largest risk limit, or 0.1 without a shield.
        episodes: For each seed.
        stochastic: Whether a trained policy samples its actions, as in training.
        seed: For the episodes.

    Returns:
        Arrays with the policy's seed axis, if it has one, and then a game's player axis.

    Raises:
        ValueError: If `env` does not report `info["unsafe"]`, or the policy's shield is for another one.
    """
    policy = seeded(env, policy)
    shield = _in_force(env._carried(), policy.shield)
    if max_risk is None:
        max_risk = 0.1 if shield is None else shield.limit()
    max_risk = checks.number("max_risk", max_risk, least=0, most=1)
    played = evaluate(env, policy, episodes=episodes, stochastic=stochastic, seed=seed)
    axis, unsafe = policy.stream.ndim - 1, _violations(env, played.info, _tasks(shield))
    count = unsafe.shape[axis]
    violations = np.minimum(unsafe, 1).sum(axis, dtype=np.float64)
    lengths = np.reshape(played.episode_lengths, unsafe.shape[: axis + 1] + (1,) * (unsafe.ndim - axis - 1))
    covered = played.info.get("shield_certified", np.zeros_like(unsafe)) == lengths
    gate_limit = lower_limit(violations, count, GATE_ALPHA)
    return Safety(
        max_risk=max_risk,
        episodes=count,
        reward_per_step=np.asarray(played.reward_per_step),
        episode_return=np.asarray(played.episode_returns).mean(axis, dtype=np.float64),
        violation_rate=violations / count,
        lower=lower_limit(violations, count, 0.025),
        upper=1 - lower_limit(count - violations, count, 0.025),
        gate_limit=gate_limit,
        passed=gate_limit <= max_risk,
        uncertified_rate=1 - np.asarray(covered).mean(axis),
        claim=claim(shield),
    )


def _tasks(shield: Any) -> dict[int, TaskTables]:
    bundles = {} if shield is None else shield.bundles
    return {player: tables for player, tables in bundles.items() if isinstance(tables, TaskTables)}


def _violations(env: Environment, info: dict[str, Any], tasks: dict[int, TaskTables]) -> np.ndarray:
    """The environment knows nothing of a rule or a goal, so there the shield does the counting."""
    if len(tasks) == (env.players or 1):
        return np.asarray(info["shield_violated"])
    if "unsafe" not in info:
        raise ValueError(f'safety counts info["unsafe"], which {env._title} does not report')
    if not tasks:
        return np.asarray(info["unsafe"])
    return np.where(
        np.isin(np.arange(env.players or 1), list(tasks)), info["shield_violated"], info["unsafe"]
    )


def _in_force(around: Any, own: Any) -> Any:
    """The environment's shield. If the policy learned it, only the policy knows its limit and claim."""
    if around is None or own is None or own.model is None:
        return around or own
    ours, theirs = (
        jax.tree.leaves(
            (each.parameters, each.max_risk, [t.kernel.probability for t in each.bundles.values()])
        )
        for each in (own, around)
    )
    same = len(ours) == len(theirs) and all(map(np.array_equiv, ours, theirs))
    return own if same else around


def lower_limit(successes: ArrayLike, trials: int, alpha: float) -> np.ndarray:
    """The rate at which `successes` or more have probability `alpha`."""
    successes = np.asarray(successes)
    return np.where(successes == 0, 0, stats.beta.ppf(alpha, successes, trials - successes + 1))


def claim(shield: Any) -> str:
    if shield is None:
        return "Nothing is certified: no shield limits the actions."
    bound = f"each shielded player's chance of a violation in an episode is at most {shield.limit():g}"
    if shield.model is None:
        kinds = {"goal": " A missed goal is a violation.", "memory": " A broken rule is a violation."}
        tasks = _tasks(shield).values()
        more = "".join(
            text for name, text in kinds.items() if any(getattr(t, name) is not None for t in tasks)
        )
        return f"If the game and the opponent are as the certificate models them, {bound}.{more}"
    if shield.test:
        passed = np.ravel(shield.test.passed)
        failure = (
            f"No setting passed the shield's test with {(~passed).sum()} of {len(passed)} seeds. Those "
            "allow only the safest actions, and have no bound."
        )
        holds = (
            f"In the real game, against the opponents as they were frozen, and with sampled actions, "
            f"{bound}. A test on fresh episodes showed that with 99% confidence, for each seed that passed "
            "it. It says nothing of other opponents."
        )
        return " ".join([failure] * (not passed.all()) + [holds] * bool(passed.any()))
    error = "0" if shield.radius is None else f"at most {np.max(shield.radius):.4g}"
    return (
        f"In the learned model, against the imagined opponents that it retains, {bound}. This is no "
        "statement about the real game. It carries over only if, at every step, the errors of the world "
        f"model and of the closest retained opponent add up to {error} in total variation, which nothing "
        "checks beforehand. Uncertified episodes have no bound even in the model."
    )
