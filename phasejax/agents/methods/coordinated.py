"""Specialists that hand each other their values and their exit states."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from phasejax.agents.architectures import Multipolicy
from phasejax.agents.methods import budgets
from phasejax.agents.methods.coordinated_episodes import BLOCK, DEPTH, Crossing, ShortEpisodes, add_exits
from phasejax.agents.methods.entries import Entering, EntryStates, check_enterable
from phasejax.agents.methods.handover import at_last_end, settled, successors_values
from phasejax.agents.ppo import metrics
from phasejax.agents.ppo.advantages import Batch
from phasejax.agents.ppo.distributions import neglect
from phasejax.agents.ppo.network import Params
from phasejax.agents.ppo.rollout import Experience
from phasejax.agents.ppo.stage import Learner, Stage
from phasejax.agents.ppo.update import Prediction
from phasejax.core import checks, hosting
from phasejax.core.devices import across
from phasejax.core.environment import Environment, TimeStep
from phasejax.core.pytree import take
from phasejax.core.schedule import check_timetable

COUNTDOWN = ((100, 1), (20, 2), (4, 6))
"""The clock's hands, each (steps, height). The tall, short one sets the last steps of a block so far apart
that the habits of the rest do not spread to them, and a specialist still explores there."""
HORIZONS = 2
"""How many discount horizons of a block the shared start plays from a reset; more repeat settled states."""


def countdown(clock: Int[Array, "*batch"], dwell: Int[Array, "*batch"]) -> list[Array]:
    """Sine and cosine would make a block's start, where a successor is asked its value, look like its end."""
    left = (dwell - clock).astype(jnp.float32)
    return [height * jnp.exp(-left / steps) for steps, height in COUNTDOWN]


@dataclass(frozen=True, kw_only=True)
class Coordinated(Multipolicy):
    """Specialists that start as one network, then value the state they leave by their successor's critic.

    1. **A shared start.** One network, which sees the phase, trains on the whole schedule. With 20 phases,
       the same steps give it 20 times the updates of a specialist. Its episodes begin with a reset in any
       block and cross only some boundaries, since in whole episodes it would see only where its habits lead.
       The reset comes at most 2 / (1 − `gamma`) steps before the boundary, so that a long block does not fill
       the rollout with one settled state. An episode's last block always follows the one before. Each
       specialist goes on from an exact copy, with a fresh optimiser and a frozen input normaliser.
    2. **Values cross the boundary.** A specialist's episode is one block. Its last step applies the
       environment's `boundary` rule, and bootstraps from the next specialist's critic. That critic uses its
       own normaliser, and its value is converted to the asker's reward scale. A termination is worth 0.
    3. **States cross the boundary.** Some episodes start where the predecessor's recent ones ended, so that a
       critic knows the states that it is asked about, traps included. The other episodes are fresh resets,
       which keep it exploring. Each environment's last four exits from each block are kept, at no cost in
       steps.
    4. **The clock counts down.** With n steps left, actors and critics see exp(−n/100), 2 exp(−n/20) and 6
       exp(−n/4). A sine and cosine would make a block's first step, where a critic is asked, look like its
       last. The third feature lets an actor change course in the last few steps.
    5. **Discarded actions stay in play.** A phase's best local choice is learned long before the critics know
       what it costs the next phase, and by then an entropy bonus no longer pulls. So the loss penalises the
       log-probability of any discrete action that falls under a tenth of its uniform share.

    A phase that recurs has one specialist, and each of its blocks has its own successor and entry states. If
    the schedule is not periodic, the first block always starts from a reset, and the last bootstraps from its
    own critic. It needs a single agent, and refuses a shielded environment, whose bound holds only from its
    own resets.

    Two of the shared start's rules decide results. With resets at the start of a block, HAPS with dwells of
    500 scores 4.3% under Multipolicy. With the last block treated like any other, only about half of the
    two-goal task's episodes take the safe goal.

    A known failure is that the shared start parks a HAPS platform away from both hotspots, and its copies
    leave it there. A seed's specialists update together, so on a CPU a seed uses one core.

    On an accelerator with many phases and few seeds, expect the shared start to take most of the time, since
    its updates follow one another. This has not been measured.

    Args:
        clock: observe the countdown. Without it, no network can see a boundary coming.
        pretrain_share: the shared start's share of the steps. With 0 the specialists start apart.
        handover_share: the share of blocks in training that start from a predecessor's exit, before and after
            the split.
        exploration: the weight of the penalty on discarded actions. With 0 the loss is plain PPO's.
        terminal: expect nothing after the schedule's last block, and hand no state on from it.
        occurrence, hidden, body: as in `Architecture`.
    """

    clock: bool = True
    pretrain_share: float = 0.25
    handover_share: float = 0.25
    exploration: float = 0.1

    phase = True
    """A specialist still reads its phase, so it is an exact copy of the shared start, with any body."""
    clock_features = staticmethod(countdown)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("pretrain_share", "handover_share"):
            vars(self)[name] = checks.number(name, getattr(self, name), least=0, most=1)
        vars(self)["exploration"] = checks.number("exploration", self.exploration, least=0)
        if self.pretrain_share:
            budgets.check_share(self, "pretrain_share")

    def stages(self, plain: Stage) -> Sequence[Stage]:
        check_timetable(plain.env.schedule, type(self).__name__, "use Adaptive, HandoffAware or WarmStart")
        *earlier, last = super().stages(plain)
        passes = budgets.passes(last, least=1, parts="an update of each specialist")
        check_enterable(plain)
        first = budgets.portion(passes, self.pretrain_share, least=0)
        settings = {"handover_share": self.handover_share, "exploration": self.exploration}
        shared = last.replace(updates=first).unsplit().extend(SharedStart, **settings)
        team = last.extend(Team, updates=passes - first, terminal=self.terminal, **settings)
        return [*earlier, shared, team] if first else [*earlier, team]


class Exploring(Stage):
    """A phase's best local choice is learned before its cost to the next is known, so it must stay open."""

    exploration: float
    handover_share: float

    def loss(self, minibatch: Batch, prediction: Prediction) -> Float[Array, " samples"]:
        penalty = neglect(self.network.space, prediction.outputs, minibatch.mask)
        return super().loss(minibatch, prediction) + self.exploration * penalty


class SharedStart(Exploring):
    def start(self, key: PRNGKeyArray, previous: Learner | None) -> Learner:
        # Spread over the cycle, so that no phase has just been forgotten when the network splits.
        return super(SharedStart, self.replace(ppo=self.ppo.replace(stagger=True))).start(key, previous)

    def resets(self) -> Environment:
        # In whole episodes it sees only where its habits lead, and its copies would inherit that blind spot.
        lead = HORIZONS / (1 - jnp.float32(self.ppo.gamma))
        return ShortEpisodes(super().resets(), share=self.handover_share, lead=lead)


class Team(Exploring):
    """All specialists as one learner, with a leading axis of phases, since each asks the others' critics."""

    terminal: bool
    team: Any = None
    """Set for the length of one update."""

    _takes_over = ("start", "bootstrap", "iterate")
    _indivisible = True

    @property
    def members(self) -> int:
        return 1

    @property
    def steps_per_update(self) -> int:
        return self.network.phases * super().steps_per_update

    def start(self, key: PRNGKeyArray, previous: Learner | None) -> Learner:
        team = super().start(key, previous and settled(previous))
        entries = EntryStates.empty(self.env, self.env.schedule.blocks, self.ppo.num_envs, DEPTH)
        runner = team.runner.replace(exits=team.runner.states._entry)
        return take(team.replace(runner=runner).with_extras(entries=entries), None)

    def resets(self) -> Environment:
        if self.team is None:
            return super().resets()
        env, entries = hosting.copying(super().resets()), self.team.extras["entries"]
        return Crossing(Entering(env, entries=entries, share=self.handover_share, by_block=True))

    def bootstrap(self, params: Params, experience: Experience) -> Float[Array, "time envs"]:
        """What each exit is worth to the specialist of the phase that it enters."""
        results = experience.results
        values = successors_values(self, self.team, results, self._goes_on(results), results.phase)
        return values / experience.reward_unit

    def iterate(self, key: PRNGKeyArray, learner: Learner) -> tuple[Learner, metrics.Shares, None]:
        schedule, together = self.env.schedule, self.replace(team=learner)

        def take_turn(key: PRNGKeyArray, own: Learner) -> tuple[Learner, Int[Array, " envs"], metrics.Shares]:
            """Also the block that each of the specialist's `exits` has just entered."""
            own, shares, results = super(Team, together).iterate(key, own)
            block = results.info[BLOCK]
            successor = (block + 1) % schedule.blocks if schedule.periodic else block + 1
            entered = jnp.where(self._goes_on(results), successor, schedule.blocks)
            return own, at_last_end(entered, results), shares

        keys = jax.random.split(key, self.network.phases)
        team, entered, shares = across(take_turn, keys, learner.replace(extras={}))
        if team.runner.states.episode_step is not None:
            # No time follows the episode's end, even where a block does.
            over = team.runner.exits.episode_step >= self.env.cycles * schedule._steps
            entered = jnp.where(over, schedule.blocks, entered)
        entries = add_exits(learner.extras["entries"], team.runner.exits, entered)
        return team.with_extras(entries=entries), jax.tree.map(lambda leaf: leaf.sum(0), shares), None

    def trained(self, learners: Learner) -> tuple[Learner, Any]:
        return super().trained(take(learners, 0))

    def _goes_on(self, results: TimeStep) -> Bool[Array, "time envs"]:
        last = self.terminal & (results.info[BLOCK] == self.env.schedule.blocks - 1)
        return results.truncated & ~results.terminated & ~last

    def _player_keys(self, key: PRNGKeyArray) -> PRNGKeyArray:
        return super()._player_keys(key) if self.team is None else key  # It keeps each seed's results.
