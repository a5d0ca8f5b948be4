"""IPPO under a shield whose model of the game and of the opponent is learned along the way."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from phasejax.agents.architectures import Shared
from phasejax.agents.methods import budgets
from phasejax.agents.ppo import metrics
from phasejax.agents.ppo.advantages import samples
from phasejax.agents.ppo.network import Network
from phasejax.agents.ppo.options import overrides
from phasejax.agents.ppo.stage import Learner, Stage
from phasejax.agents.run import policy_of
from phasejax.core import checks, devices
from phasejax.core.environment import Environment, TimeStep
from phasejax.core.pytree import Frozen, static, take
from phasejax.shields import laws
from phasejax.shields.graphs import at_risk, check_game, graph_of, structure_of
from phasejax.shields.models.levels import Levels, Model, Opponent
from phasejax.shields.models.structure import Structure
from phasejax.shields.models.world import WorldModel
from phasejax.shields.runtime import fills
from phasejax.shields.runtime.kernel import KernelBuilder
from phasejax.shields.runtime.shielded import MODES, CarriedShield, Shielded
from phasejax.shields.runtime.tables import ShieldTables, for_players, solve_floors

OPPONENT_MODES = ("monotone", "all_levels", "bayesian_mixture")
MAX_LEVELS, MAX_SLOTS = 8, 16
MIXTURE_DRIFT = 0.01
"""How far in total variation the posterior moves before its mixture is solved again."""
GAP_STRIDE = 8


@dataclass(frozen=True, kw_only=True)
class LearnedShield(Shared):
    """IPPO under a shield that is learned in training. Its bound is about that model, not the game.

    Train it on a bare game, for at least two rollouts. The metrics have "violation_rate", "uncertified_rate",
    "floor" and "demand". The other arguments are those of `Shared`.

    Level 0 is the opponent's action frequencies in each state, with half a count added to each. Old counts
    fade to a quarter at each refresh. Each further level moves 0.3 of the way to the opponent's soft best
    response, given the player's response to the level before. Responses look 10 steps ahead in the world
    model, without masks.

    The world model is a [64, 64] network that scores each possible successor and predicts the rewards. It is
    fitted to all play so far, and the players share it. Several opponents count as one team. A posterior over
    the levels starts uniform at each refresh, and is scored on later play only. Once it puts 95% on the
    levels from k up, the floor rises to k. A running episode keeps the bounds that it started with.

    The bounds come from value iteration down from 1, with the surely safe states at 0. Every sweep gives a
    valid bound for the model, so it stops after at most 100 for each floor, and is loose where the safest
    plan is to wait longer. If no policy meets the risk limit in the model, only the safest actions are
    allowed, and the episodes are uncertified.

    Args:
        max_risk: The risk limit of each shielded player, for one episode.
        mode: "monotone" drops the opponent levels that the posterior rules out, for good. "all_levels" keeps
            them all. "bayesian_mixture" guards against the posterior's mixture alone, and solves again
            whenever the posterior has moved by 0.01.
        radius: Allow for this much error in each step's probabilities, in total variation. The saved bounds
            are without it, and are solved again for use.
        fill: "egalitarian" or "egalitarian_mixed", as `mode` in `shield`.
        players: Whom to shield; by default every player for whom some state is unsafe.
        levels: How many models of the opponent to keep, at most 8.
        warmup: The share of the training steps that gathers the first model, unmasked and uncertified.
        refreshes: How many models are fitted, evenly over the rest, the first included.
        kernel: "learned", or "exact" to put the true probabilities in the world model's place.
        log_gap: Add "opponent_gap" and "overshoot" to the metrics, from every eighth step.

    Raises:
        ValueError: If an argument is out of range, or `radius` is given with "bayesian_mixture".
    """

    phase: bool = False
    clock: bool = False
    max_risk: float = 0.1
    mode: str = "monotone"
    radius: float = 0.0
    fill: str = "egalitarian"
    players: Sequence[int] | None = None
    levels: int = 3
    warmup: float = 0.02
    refreshes: int = 10
    kernel: str = "learned"
    log_gap: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        budgets.check_share(self, "warmup")
        if self.memory:
            raise ValueError(
                f"{type(self).__name__} models a player by the present state alone, so it takes no memory=; "
                "train Shared(memory=...) under pj.shield"
            )
        vars(self).update(
            max_risk=checks.number("max_risk", self.max_risk, least=0, most=1),
            mode=checks.choice("mode", self.mode, OPPONENT_MODES),
            radius=checks.number("radius", self.radius, least=0, most=1),
            fill=checks.choice("fill", self.fill, MODES),
            players=None if self.players is None else tuple(np.atleast_1d(self.players).tolist()),
            levels=checks.whole("levels", self.levels, most=MAX_LEVELS),
            refreshes=checks.whole("refreshes", self.refreshes),
            kernel=checks.choice("kernel", self.kernel, ("learned", "exact")),
        )
        if self.radius and self.mode == "bayesian_mixture":
            raise ValueError(
                f"radius={self.radius:g} pads each retained level, and bayesian_mixture retains none but "
                "averages them; use mode='monotone' or 'all_levels', or radius=0"
            )

    def stages(self, plain: Stage) -> Sequence[Stage]:
        *earlier, last = super().stages(plain)
        return [*earlier, learning(last, self, self)]


def learning(last: Stage, method: LearnedShield, own: Shared, *, on_demand: bool = False) -> Stage:
    """`last` under the shield that `method` describes, with the networks of `own`.

    `on_demand` makes room for a refresh before any rollout.
    """
    game, rollouts = check_game(last.env), last.updates
    if rollouts < 2:
        raise ValueError(
            f"{type(own).__name__} needs a rollout for its first model and another under it; use steps "
            f"of at least {2 * last.steps_per_update:,}, or lower num_envs or rollout_steps"
        )
    structure, averages = structure_of(game), method.mode == "bayesian_mixture"
    first = budgets.portion(rollouts, method.warmup)
    every = -(-(rollouts - first) // method.refreshes)
    # An episode keeps the bundle of its reset, so there is a slot for each that it can outlast.
    outlasted = -(-game.horizon // (last.ppo.rollout_steps * (1 if averages or on_demand else every)))
    stage: Any = last.extend(
        Shielding,
        structure=structure,
        layouts={
            player: (KernelBuilder(graph_of(game, player)), jnp.asarray(structure.edges_of(player)))
            for player in at_risk(game, method.players)
        },
        exact=jnp.float32(graph_of(game, 0).probability) if method.kernel == "exact" else None,
        max_risk=jnp.asarray(fills.round_down(method.max_risk)),
        radius=jnp.asarray(fills.round_up(method.radius)) if method.radius else None,
        floor_rises=method.mode == "monotone",
        first_refresh=first,
        refresh_every=every,
        levels=method.levels,
        floors=1 if averages else method.levels,
        averages=averages,
        fill=method.fill,
        slots=min(1 + outlasted, MAX_SLOTS),
        log_gap=method.log_gap,
    )
    # A plain architecture in its place, so that modes share their programs.
    options = Shared(**{field.name: getattr(own, field.name) for field in dataclasses.fields(Shared)})
    reader = own if overrides(own, "features", "clock_features") else options
    network = Network.for_environment(stage.open_shield(), reader, last.network.hidden)
    return stage.replace(network=network)


class Knowledge(Frozen):
    """What a learner carries beside its weights. `opponents` has a leading axis of shielded players."""

    shield: Shielded
    world: WorldModel
    probability: Float[Array, " edges"]
    opponents: Opponent
    mixture: Float[Array, "shielded levels"]
    """The posterior when the bundles were last solved."""
    updates: Int[Array, ""]
    episodes: Int[Array, ""]
    first_model_episodes: Int[Array, ""]
    uncertified_episodes: Int[Array, " players"]


class Shielding(Stage):
    """`env` is the bare game. Modes that differ only in traced fields share one compiled program."""

    structure: Structure
    layouts: dict[int, tuple[KernelBuilder, Int[Array, " edges"]]]
    """For each shielded player, with the number in `structure` of each edge of its graph."""
    exact: Float[Array, " edges"] | None
    max_risk: Float[Array, ""]
    radius: Float[Array, ""] | None
    floor_rises: bool
    first_refresh: int
    refresh_every: int
    levels: int = static()
    floors: int = static()
    averages: bool = static()
    fill: str = static()
    slots: int = static()
    log_gap: bool = static()

    _takes_over = ("resets",)
    _indivisible = True

    def resets(self) -> Environment:
        known = self.learner.extras.get("knowledge")
        return known.shield if known else self.env

    def start(self, key: PRNGKeyArray, previous: Learner | None) -> Learner:
        opponents = jax.vmap(lambda _: Opponent.start(self.structure, self.levels))(jnp.array(self._shielded))
        known = Knowledge(
            shield=jax.tree.map(jnp.asarray, self.open_shield()),  # A game's fields may be Python numbers.
            world=WorldModel.start(jax.random.fold_in(key, 2**31), self.structure),
            probability=jnp.ones(len(self.structure.successor), jnp.float32),
            opponents=opponents,
            mixture=jax.nn.softmax(opponents.scores),
            updates=jnp.int32(0),
            episodes=jnp.int32(0),
            first_model_episodes=jnp.int32(0),
            uncertified_episodes=jnp.zeros(self.structure.players, jnp.int32),
        )
        learners = super(Shielding, self.replace(env=known.shield)).start(key, previous)
        return learners.with_extras(knowledge=take(known, None))

    def iterate(self, key: PRNGKeyArray, learner: Learner) -> tuple[Learner, metrics.Shares, TimeStep]:
        # A refresh comes before a rollout, so the last shield is one that the policy has trained under.
        known = self._refreshed(jax.random.fold_in(key, 2**31), learner.extras["knowledge"])
        before = learner.with_extras(knowledge=known)
        learner, shares, results = super().iterate(key, before)
        known, counted = self._recorded(known, samples(results))
        gaps = self._gaps(before, results) if self.log_gap else {}
        return learner.with_extras(knowledge=known), shares | counted | gaps, results

    def trained(self, learners: Learner) -> tuple[Learner, CarriedShield]:
        known = take(learners.extras["knowledge"], 0)
        carried = known.shield.detached()
        model = Model(
            probability=known.probability,
            counts=known.world.counts,
            levels=dict(zip(self._shielded, self._certified_levels(known), strict=True)),
            episodes=known.episodes,
            first_model_episodes=known.first_model_episodes,
            uncertified_episodes=known.uncertified_episodes,
        )
        if self.radius is not None:
            unpadded = {
                player: solve_floors(bundle.kernel, None) for player, bundle in carried.bundles.items()
            }
            carried = carried.replace(bundles=unpadded, radius=self.radius)
        return learners, carried.replace(model=model)

    def open_shield(self) -> Shielded:
        """The shield before any model. No limit can be met, and all actions cost alike: none is masked."""

        def no_model(layout: KernelBuilder) -> ShieldTables:
            blank, floors, levels = layout.blank, self.floors, 1 if self.averages else self.levels
            shape = (blank.states, blank.actions)
            kernel = blank.replace(
                probability=jnp.zeros((levels, len(blank.successor)), jnp.float32),
                radius=None if self.radius is None else jnp.zeros((*shape, levels), jnp.float32),
            )
            return ShieldTables(
                kernel=kernel,
                bound=jnp.ones((floors, 1, blank.states), jnp.float32),
                cost=jnp.ones((floors, 1, *shape), jnp.float32),
                demand=jnp.full(floors, jnp.inf, jnp.float32),
                converged=jnp.zeros(floors, bool),
            )

        bundles = {player: no_model(layout) for player, (layout, _) in self.layouts.items()}
        shield = Shielded(self.env, bundles, max_risk=0, mode=self.fill, slots=self.slots)
        return shield.replace(max_risk=dict.fromkeys(bundles, jnp.asarray(self.max_risk)))

    @property
    def _shielded(self) -> list[int]:
        return sorted(self.layouts)

    def _due(self, known: Knowledge) -> Bool[Array, ""]:
        since = known.updates - self.first_refresh
        return (since >= 0) & (since % self.refresh_every == 0)

    def _refreshed(self, key: PRNGKeyArray, known: Knowledge) -> Knowledge:
        due = self._due(known)
        known = _when(due, lambda known: self._refitted(key, known), known)
        if self.averages:
            drift = jnp.abs(jax.nn.softmax(known.opponents.scores) - known.mixture).sum(-1) / 2
            due |= drift.max() > MIXTURE_DRIFT
        return _when(due, self._solved, known)

    def _estimated(
        self, key: PRNGKeyArray, world: WorldModel
    ) -> tuple[WorldModel, Float[Array, " edges"], Float[Array, "edges players"]]:
        """The world model, with each edge's probability and rewards."""
        world = world.fit(key, self.structure)
        return world, *world.predict(self.structure)

    def _refitted(self, key: PRNGKeyArray, known: Knowledge) -> Knowledge:
        game = self.structure
        world, probability, reward = self._estimated(key, known.world)
        probability = probability if self.exact is None else jnp.asarray(self.exact)
        reward = game.row_sums(probability[:, None] * reward)

        def imagine(opponent: Opponent, player: Array, joint: Array) -> Opponent:
            # Several others are imagined as one team.
            rewards = jnp.stack([reward[:, player], reward.sum(1) - reward[:, player]])
            return opponent.imagine(game, probability, rewards, joint, self.ppo.gamma)

        joints = jnp.asarray(np.stack([game.joint(player) for player in self._shielded]))
        opponents = devices.across(imagine, known.opponents, jnp.array(self._shielded), joints)
        return known.replace(world=world, probability=probability, opponents=opponents)

    def _solved(self, known: Knowledge) -> Knowledge:
        def solve(item: tuple[KernelBuilder, Array, Levels]) -> ShieldTables:
            layout, edges, levels = item
            return solve_floors(layout.kernel(known.probability[edges], levels), self.radius, self.floors)

        known = known.replace(mixture=jax.nn.softmax(known.opponents.scores))
        levels = self._certified_levels(known)
        items = {player: (*self.layouts[player], levels[at]) for at, player in enumerate(self._shielded)}
        return known.replace(shield=known.shield.refresh(for_players(solve, items)))

    def _certified_levels(self, known: Knowledge) -> Float[Array, "shielded levels states opponent_actions"]:
        levels = known.opponents.levels
        return (known.mixture[..., None, None] * levels).sum(1, keepdims=True) if self.averages else levels

    def _recorded(self, known: Knowledge, steps: TimeStep) -> tuple[Knowledge, metrics.Shares]:
        game: Any = self.env
        state, action = steps.info["shield_state"], steps.info["shield_action"]
        joint = action[:, 0] * self.structure.joint(0).shape[1] + game.opponent_action(action, 0)
        row = state * self.structure.joint_actions + joint
        theirs = jnp.stack([game.opponent_action(action, player) for player in self._shielded])
        opponents = jax.vmap(Opponent.record, (0, None, 0))(known.opponents, state, theirs)
        floors = jnp.where(self.floor_rises, jax.vmap(lambda opponent: opponent.floor)(opponents), 0)
        shield = known.shield.raise_floor(dict(zip(self._shielded, floors, strict=True)))

        ended = steps.terminated | steps.truncated
        episodes = ended.sum(dtype=jnp.int32)
        first_model = (ended & (steps.info["shield_generation"] == 0)).sum(dtype=jnp.int32)
        uncertified = (ended[:, None] & ~steps.info["shield_certified"]).sum(0, dtype=jnp.int32)
        known = known.replace(
            shield=shield,
            world=known.world.record(self.structure, row, steps.info["shield_successor"], steps.reward),
            opponents=opponents,
            updates=known.updates + 1,
            episodes=known.episodes + episodes,
            first_model_episodes=known.first_model_episodes + first_model,
            uncertified_episodes=known.uncertified_episodes + uncertified,
        )
        slot, modelled = shield.generation % self.slots, shield.generation > 0
        demands = {
            p: jnp.where(modelled, shield.bundles[p].demand[slot, shield.floor[p]], 0) for p in self.layouts
        }
        return known, {
            "uncertified_rate": metrics.share(uncertified, episodes),
            "floor": self._per_player(shield.floor, 1),
            "demand": self._per_player(demands, modelled),
        }

    def _gaps(self, learner: Learner, results: TimeStep) -> metrics.Shares:
        """On a sample of the rollout's states, for the policy that acted in it."""
        known, seen = learner.extras["knowledge"], samples(take(results, slice(None, None, GAP_STRIDE)))
        plain = Stage(env=self.env, ppo=self.ppo, updates=0, network=self.network)
        policy = policy_of(plain, take(learner, None), jnp.zeros(2, jnp.uint32))
        played = laws.action_laws(known.shield, policy, seen, seen.info["shield_time"] + 1)
        counted = (seen.info["shield_generation"] == known.shield.generation) & (known.shield.generation > 0)
        counted &= ~seen.terminated & ~seen.truncated
        gaps, overshoots = {}, {}
        for player, levels in zip(self._shielded, self._certified_levels(known), strict=True):
            floor, state = seen.info["shield_floor"][:, player], seen.info["shield_successor"]
            gap, overshoot = laws.level_gap(levels, floor, state, laws.opponent_law(played, player))
            gaps[player], overshoots[player] = gap.sum(where=counted), (overshoot & counted).sum()
        return {
            "opponent_gap": self._per_player(gaps, counted.sum()),
            "overshoot": self._per_player(overshoots, counted.sum()),
        }

    def _per_player(self, totals: dict[int, Array], count: Any) -> metrics.Share:
        """A player with no shield has nothing counted, and so NaN."""
        players = range(self.structure.players)
        shares = [metrics.share(totals[p], count) if p in totals else metrics.share(0, 0) for p in players]
        return jax.tree.map(lambda *parts: jnp.stack(parts), *shares)


def _when(due: Bool[Array, ""], change: Callable[[Knowledge], Knowledge], known: Knowledge) -> Knowledge:
    """A loop of one turn or none. Mapped over seeds, `lax.cond` would do the work at every update."""

    def turn(carry: tuple[Array, Knowledge]) -> tuple[Array, Knowledge]:
        # Without the barrier XLA moves the solver, whose inputs the loop keeps, ahead of the loop.
        due, known = jax.lax.optimization_barrier(carry)
        return ~due, change(known)

    return jax.lax.while_loop(lambda carry: carry[0], turn, (due, known))[1]
