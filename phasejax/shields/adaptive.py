"""A learned shield that answers to real violations: steered by them in training, and tested when frozen."""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from phasejax.agents.architectures import Shared
from phasejax.agents.policy import Policy
from phasejax.agents.ppo import metrics
from phasejax.agents.ppo.stage import Learner, Stage
from phasejax.agents.run import Run
from phasejax.core.environment import TimeStep
from phasejax.core.pytree import Frozen, static, take
from phasejax.shields import risk_test
from phasejax.shields.learned import Knowledge, LearnedShield, Shielding, learning
from phasejax.shields.models.world import WorldModel

FULL_CREDIT = 10.0
"""The violations to spare at which the setting is loosest. No more are saved up, so a change is met soon."""


@dataclass(frozen=True, kw_only=True)
class AdaptiveShield(Shared):
    """IPPO under a learned shield that is held to `max_risk` in the real game. Train it on a bare game.

    It has one *setting*. At 0 it allows only the safest actions. At 1, an episode may take `max_risk` on top
    of the least risk that the model can promise. In training, the setting falls after violations and rises
    after safe episodes. The metrics have it as "setting", beside those of `LearnedShield`.

    As the setting rises, the shielded players are freed in the order of their numbers, since freed together
    they would all rush to the same risky action. The model's transition probabilities are the observed
    frequencies. It is fitted again at once whenever a player's debt of violations has grown by 10.

    The bound in training assumes that setting 0 is safe, as it is if the player can stay safe for ever,
    whatever the others do. The shield finds such a way from the possible successors alone, and ignores the
    horizon. There is one if `certify.solve(game.graph(player), radius=1)` has a demand of 0.

    After training, fresh episodes test the settings from the tightest up, and the policy keeps the last that
    passed. If none did, training warns, and the shield allows only its safest actions. The test plays up to
    about 8 × max(1,000, 100 / `max_risk`) episodes on top of `steps`. Any `evaluations` come before it.
    `run.policy.shield.test` has, for each seed:

    - `max_risk`, `passed`, and the `setting` that was kept.
    - `episodes` and `steps`: what the test played.
    - `passed_without_sampling`: the test samples the actions. This is whether the kept setting also passed
      with the most likely ones, which `evaluate` and a controller play by default.
    - `training_episodes`, and each player's `training_violations`, after the warm-up.

    Args:
        max_risk: The risk limit of each shielded player, for one episode. At least 0.001.
        players: Whom to shield; by default every player for whom some state is unsafe.
        warmup: The share of the training steps that gathers the first model, with nothing masked.
        phase, clock, occurrence, hidden, body: As in `Shared`.

    Raises:
        ValueError: If an argument is out of range.
    """

    phase: bool = False
    clock: bool = False
    max_risk: float = 0.1
    players: Sequence[int] | None = None
    warmup: float = 0.02

    def __post_init__(self) -> None:
        super().__post_init__()
        checked = self._learned
        if checked.max_risk < risk_test.LEAST_RISK:
            raise ValueError(
                f"max_risk={checked.max_risk:g} is under {risk_test.LEAST_RISK:g}, and would take too many "
                "episodes to test. For such a limit, solve the game's graph and use pj.shield"
            )
        vars(self).update(max_risk=checked.max_risk, players=checked.players, warmup=checked.warmup)

    @property
    def _learned(self) -> LearnedShield:
        """A dropped level cannot be taken back when the opponent changes, so all are kept."""
        own = {field.name: getattr(self, field.name) for field in dataclasses.fields(AdaptiveShield)}
        return LearnedShield(**own, mode="all_levels")

    def stages(self, plain: Stage) -> Sequence[Stage]:
        *earlier, last = super().stages(plain)
        episodes, tolerated = risk_test.design(self.max_risk)
        stage = learning(last, self._learned, self, on_demand=True)
        return [*earlier, stage.extend(Steering, floors=1, test_episodes=episodes, tolerated=tolerated)]


class Ledger(Frozen):
    """The episodes that ended after the warm-up."""

    episodes: Int[Array, ""]
    violations: Int[Array, " players"]
    credits: Float[Array, " shielded"]
    """At most max_risk · episodes − violations. Below 0 it is a debt, which is never forgiven."""
    peak: Float[Array, ""]
    """The highest `credit` since the last refresh."""

    @property
    def credit(self) -> Float[Array, ""]:
        return self.credits.min()

    @property
    def setting(self) -> Float[Array, ""]:
        return jnp.maximum(self.credit, 0) / FULL_CREDIT


class Steering(Shielding):
    """A conformal controller (Lekeufack and others, 2023) on the risk that an episode starts with."""

    test_episodes: int = static()
    tolerated: int

    def start(self, key: PRNGKeyArray, previous: Learner | None) -> Learner:
        ledger = Ledger(
            episodes=jnp.int32(0),
            violations=jnp.zeros(self.structure.players, jnp.int32),
            credits=jnp.zeros(len(self.layouts), jnp.float32),
            peak=jnp.float32(0),
        )
        return super().start(key, previous).with_extras(ledger=take(ledger, None))

    def iterate(self, key: PRNGKeyArray, learner: Learner) -> tuple[Learner, metrics.Shares, TimeStep]:
        before, refreshes = learner.extras["ledger"], self._due(learner.extras["knowledge"])
        learner, shares, results = super().iterate(key, learner)
        counts = learner.extras["knowledge"].shield.generation > 0
        violations, episodes = (counts * part.astype(jnp.int32) for part in shares["violation_rate"])
        earned = (self.max_risk * episodes - violations)[np.array(self._shielded)]
        credits = jnp.minimum(before.credits + earned, FULL_CREDIT)
        ledger = Ledger(
            episodes=before.episodes + episodes[0],
            violations=before.violations + violations,
            credits=credits,
            peak=jnp.maximum(jnp.where(refreshes, before.credit, before.peak), credits.min()),
        )
        setting = self._per_player(dict.fromkeys(self.layouts, before.setting), 1)
        return learner.with_extras(ledger=ledger), shares | {"setting": setting}, results

    def _due(self, known: Knowledge) -> Bool[Array, ""]:
        """Also when a debt grows. The setting is then at its tightest, so it is the model that is wrong."""
        ledger = self.learner.extras["ledger"]
        return super()._due(known) | (ledger.credit < jnp.minimum(ledger.peak, 0) - FULL_CREDIT)

    def _estimated(
        self, key: PRNGKeyArray, world: WorldModel
    ) -> tuple[WorldModel, Float[Array, " edges"], Float[Array, "edges players"]]:
        """Frequencies, with half a count added to each. The network would cost more than all the rest."""
        counts, game = world.counts + jnp.float32(0.5), self.structure
        return world, counts / game.row_sums(counts)[game.edge_row], world.mean_reward

    def _refreshed(self, key: PRNGKeyArray, known: Knowledge) -> Knowledge:
        known, setting = super()._refreshed(key, known), self.learner.extras["ledger"].setting
        shield = known.shield
        demands = {
            p: tables.demand[shield.generation % self.slots, 0] for p, tables in shield.bundles.items()
        }
        risks = risk_test.reset_risks(demands, setting, self.max_risk)
        return known.replace(shield=shield.replace(max_risk=risks))

    def _frozen(self, policy: Any, learners: Learner) -> Policy:
        ledger = take(learners.extras["ledger"], 0)
        return risk_test.learn_then_test(
            self.env,
            policy,
            self.max_risk,
            self.test_episodes,
            self.tolerated,
            training_episodes=ledger.episodes,
            training_violations=ledger.violations,
        )

    def _warn(self, name: str, run: Run) -> None:
        shield = run.policy.shield
        if failed := np.compress(~shield.test.passed & ~run.diverged, run.seeds or ()).tolist():
            advice = "Train for longer, or raise max_risk."
            if any(np.min(tables.demand) > 0.99 for tables in shield.bundles.values()):
                advice = "That model ignores the horizon, and in endless play it finds no way to stay safe."
            warnings.warn(
                f"{name}: no setting of the shield passed its test with seed {', '.join(map(str, failed))}, "
                "so the risk limit is not shown to hold. It now allows only the actions that its model "
                f"finds safest. {advice}",
                RuntimeWarning,
                stacklevel=4,
            )
