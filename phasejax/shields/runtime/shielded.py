"""An environment under a shield, and that shield apart from it, as a policy carries it."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from phasejax.core import checks
from phasejax.core.environment import Environment, State, TimeStep, action_shape
from phasejax.core.pytree import Frozen, is_traced, select, static, take
from phasejax.core.schedule import MAX_STEPS, is_hidden
from phasejax.core.spaces import Discrete, MultiDiscrete, Space
from phasejax.core.wrapper import Wrapper
from phasejax.shields.runtime import fills, guard
from phasejax.shields.runtime.guard import Decision, Guard, Position
from phasejax.shields.runtime.identity import Identity
from phasejax.shields.runtime.monitor import Monitor, rebuilt_game
from phasejax.shields.runtime.tables import ShieldTables, for_players, solve_floors
from phasejax.shields.runtime.tasks import TaskTables

MODES = ("egalitarian", "egalitarian_mixed")
# Folding a small number into a key can give one of the keys that the environment splits from it.
_COIN_STREAM = 0x5EED0000

Choice = tuple[Array, dict[int, Decision], dict[int, Guard], dict[int, Int[Array, ""]]]
"""The action that is played, and each shielded player's decision, guard and floor."""


class ShieldedState(State):
    """The environment's own state, and what the shield carries through the episode."""

    guards: dict[int, Guard]
    time: Int[Array, ""]
    """Steps since the reset. Under a PhaseGraph's certificate, since the schedule began."""
    generation: Int[Array, ""]
    """How many refreshes came before this episode's reset."""


class Shielded(Wrapper):
    """`env` with its actions masked, and an account of the risk that remains for the rest of the episode.

    Build one with `shield`. `info["shield_…"]` says what the shield did; `shield` lists the keys.
    """

    env: Any
    bundles: dict[int, ShieldTables]
    """Each shielded player's tables, with a leading axis of slots. Generation g is in slot g mod slots.

    The field's name is part of the stored format.
    """
    max_risk: dict[int, Float[Array, ""]]
    floor: dict[int, Int[Array, ""]]
    generation: Int[Array, ""]
    mode: str = static()

    _bookkeeping = ("shield_",)

    def __init__(
        self,
        env: Environment,
        bundles: Mapping[int, ShieldTables],
        *,
        max_risk: float | Mapping[int, float],
        mode: str = "egalitarian",
        slots: int = 1,
    ) -> None:
        """The tables may be traced, so nothing about their values is checked. `refresh` needs two slots."""
        actions, slots = check_environment(env), checks.whole("slots", slots)
        if not bundles:
            raise ValueError("bundles is empty; give the tables of each player to shield")
        for player, tables in bundles.items():
            checks.whole("each player in bundles", player, least=0, most=(env.players or 1) - 1)
            if tables.kernel.actions != actions:
                raise ValueError(
                    f"the tables of player {player} have {tables.kernel.actions} actions, "
                    f"and {type(env).__name__} has {actions}"
                )
        budgets = {p: max_risk[p] if isinstance(max_risk, Mapping) else max_risk for p in bundles}
        self._assign(
            schedule=env.schedule,
            cycles=env.cycles,
            fixed_phase=env.fixed_phase,
            env=env,
            bundles=jax.tree.map(lambda leaf: jnp.stack([leaf] * slots), dict(bundles)),
            max_risk={
                player: jnp.asarray(fills.round_down(checks.number("max_risk", budget, least=0, most=1)))
                for player, budget in budgets.items()
            },
            floor={player: jnp.int32(0) for player in bundles},
            generation=jnp.int32(0),
            mode=checks.choice("mode", mode, MODES),
        )

    def replace(self, **changes: Any) -> Self:
        if "schedule" in changes:
            raise ValueError("this shield holds for one schedule; solve the graph of the new environment")
        # `env` keeps the timing that it was certified with, by which a carried shield knows it.
        return Environment.replace(self, **changes)

    def fix_phase(self, phase: Int[ArrayLike, ""]) -> Self:
        if any(isinstance(tables, TaskTables) and tables.outlasts_block for tables in self.bundles.values()):
            raise ValueError(
                "a specialist's episode is one block, which ends before this shield's deadline for its goal; "
                "use Shared or Multihead, or solve with a horizon no longer than the shortest block"
            )
        return super().fix_phase(phase)

    # Changes during training. All can be jitted.

    def refresh(self, bundles: Mapping[int, ShieldTables]) -> Self:
        """New tables of the same shapes, for the episodes that start from now on.

        A running episode keeps the tables of its reset. It becomes uncertified if it outlasts that slot.
        """
        if self.slots < 2:
            raise ValueError("refresh needs slots=2 or more, so that running episodes keep their tables")
        given, held = (
            jax.tree.map(lambda leaf, skip=skip: leaf.shape[skip:], dict(tree))
            for skip, tree in enumerate((bundles, self.bundles))
        )
        if str(given) != str(held):
            raise ValueError("refresh needs tables for each shielded player, shaped as those they replace")
        generation = self.generation + 1
        stacked = jax.tree.map(
            lambda slots, new: slots.at[generation % self.slots].set(new), self.bundles, dict(bundles)
        )
        return self.replace(bundles=stacked, generation=generation)

    def raise_floor(self, floor: Mapping[int, Int[ArrayLike, ""]]) -> Self:
        """Drop the levels below each named player's floor, at once. A floor never falls."""
        raised = dict(self.floor)
        for player, level in floor.items():
            top = self._tables_of(player).demand.shape[-1] - 1
            if not is_traced(level):
                checks.whole("floor", level, least=0, most=top)
            raised[player] = jnp.clip(jnp.int32(level), raised[player], top)
        return self.replace(floor=raised)

    def commitment(self, info: Mapping[str, Array], player: int = 0) -> Float[Array, " states"]:
        """W: the remaining risk that each state would inherit, had it followed the step that gave `info`.

        Under a PhaseGraph's certificate, it lists the physical states, and under a rule those of the product.
        """
        tables = self._tables_of(player)
        bound, (time, _) = tables.bound, tables.locate(info["shield_state"], info["shield_time"])
        floor, slack = (self._of(player, info[f"shield_{name}"]) for name in ("floor", "slack"))
        time = jnp.minimum(time + 1, bound.shape[-2] - 1)
        return fills.commit(bound[info["shield_generation"] % self.slots, floor, time], slack)

    def detached(self) -> "CarriedShield":
        """The present shield without its environment, for a policy to carry."""
        return CarriedShield(
            bundles=take(self.bundles, self.generation % self.slots),
            max_risk=self.max_risk,
            floor=self.floor,
            mode=self.mode,
            **Identity.of(self.env)._asdict(),
        )

    _carried = detached

    # The environment contract.

    @property
    def action_space(self) -> Space:
        space = self.env.action_space
        return MultiDiscrete([space.n] * 2) if self._mixes else space

    def legal_actions(self, physical: Any, phase: Int[Array, ""]) -> Bool[Array, "*players options"]:  # type: ignore[override]
        """What the rules allow. The shield's own mask needs the remaining risk, so comes with each step."""
        return jnp.tile(jnp.asarray(self.env.legal_actions(physical, phase)), 1 + self._mixes)

    def graph(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a shielded environment has no graph of its own; ask the environment inside it")

    def graph_state(self, state: State) -> Int[Array, ""]:
        return jnp.asarray(self.env.graph_state(state), jnp.int32)

    def reset(
        self, key: PRNGKeyArray, *, offset: Float[ArrayLike, ""] | None = None
    ) -> tuple[ShieldedState, TimeStep]:
        """An `offset` is dropped where it alone puts the start beyond the limit, as just before a trap."""
        begun = self._guarded(*self._inner.reset(key, offset=None))
        if offset is None:
            return begun
        late = self._guarded(*self._inner.reset(key, offset=offset))
        lost = begun[1].info["shield_certified"] & ~late[1].info["shield_certified"]
        return select(lost.any(), begun, late)

    def _guarded(self, inner: State, seen: TimeStep) -> tuple[ShieldedState, TimeStep]:
        number = self.graph_state(inner)
        time = jnp.stack([tables.first_time(number) for tables in self.bundles.values()]).max()
        state = ShieldedState(**vars(inner), guards={}, time=time, generation=self.generation)
        at, steps = self._positions(state, entered=True), self._steps_left(inner)
        state = state.replace(
            guards={p: guard.start(at[p], self.max_risk[p], self.floor[p], steps) for p in at}
        )
        nothing = jnp.zeros(seen.reward.shape, jnp.int32)
        return state, self._report(state, nothing, {}, state, seen)

    def _steps_left(self, state: State) -> Int[Array, ""]:
        schedule = self.schedule
        if state.steps_left is not None:  # The drawn stay is left out, or the shield would give it away.
            return state.steps_left
        if self.fixed_phase is not None:
            return schedule.durations[state.block] - state.clock
        cycles = (state.blocks_left + state.block) // schedule.blocks
        return cycles * schedule._steps - schedule.elapsed(state.block, state.clock)

    def step(self, key: PRNGKeyArray, state: State, action: ArrayLike) -> tuple[ShieldedState, TimeStep]:
        """The environment gets `key` itself, so the same played actions give the same trajectory."""
        if not isinstance(state, ShieldedState):
            raise TypeError("state must come from the shielded environment's own reset or step")
        choice = self._choose(key, state, action)
        # A specialist's episode ends in the block that really follows, which is the one that the graph knows.
        return self._arrive(state, choice, *self._inner.replace(fixed_phase=None).step(key, state, choice[0]))

    def _choose(self, key: PRNGKeyArray, state: ShieldedState, action: ArrayLike) -> Choice:
        action, at = self._checked(action), self._positions(state)
        current = self.generation - state.generation < self.slots
        guards = {p: held.replace(certified=held.certified & current) for p, held in state.guards.items()}
        floors = {p: jnp.maximum(guards[p].floor, self.floor[p]) for p in at}
        coins = {p: jax.random.fold_in(key, _COIN_STREAM + p) for p in at}
        decisions = {p: guard.choose(coins[p], at[p], guards[p], floors[p], self._of(p, action)) for p in at}
        played = self._merged({p: decisions[p].action for p in at}, action[..., 0] if self._mixes else action)
        return played, decisions, guards, floors

    def _arrive(
        self, state: ShieldedState, choice: Choice, inner: State, seen: TimeStep
    ) -> tuple[ShieldedState, TimeStep]:
        (played, decisions, guards, floors), at = choice, self._positions(state)
        after = state.replace(**vars(inner), time=jnp.minimum(state.time, MAX_STEPS - 1) + 1)
        reached, last = self._positions(after, entered=True), seen.terminated | seen.truncated
        after = after.replace(
            guards={p: guard.advance(at[p], guards[p], floors[p], decisions[p], reached[p], last) for p in at}
        )
        return after, self._report(state, played, decisions, after, seen)

    def _report(
        self,
        before: ShieldedState,
        played: Array,
        decisions: dict[int, Decision],
        after: ShieldedState,
        seen: TimeStep,
    ) -> TimeStep:
        def each(name: str, records: Mapping[int, Any], unshielded: Array) -> Array:
            shielded = {player: getattr(record, name) for player, record in records.items()}
            return self._merged(shielded, jnp.full(played.shape, unshielded))

        legal, at = self._legal(after), self._positions(after)
        mask = self._merged({p: guard.admissible(at[p], after.guards[p])[0] for p in at}, legal)
        info = {
            "state": self.graph_state(before),
            "successor": self.graph_state(after),
            "time": before.time,
            "generation": before.generation,
            "action": played,
            "budget": each("budget", before.guards, jnp.float32(1)),
            "slack": each("slack", decisions, jnp.float32(0)),
            "mixing": each("mixing", decisions, jnp.float32(1)),
            "replaced": each("replaced", decisions, jnp.bool(False)),
            "replacements": each("replacements", after.guards, jnp.int32(0)),
            "floor": each("floor", after.guards, jnp.int32(0)),
            "certified": each("certified", after.guards, jnp.bool(False)),
            "violated": each("violated", after.guards, jnp.bool(False)),
        }
        for name, unshielded in (("arrived", jnp.bool(False)), ("memory", jnp.int32(0))):
            if held := {p: kept for p, kept in after.guards.items() if getattr(kept, name) is not None}:
                info[name] = each(name, held, unshielded)
        return seen.replace(
            action_mask=jnp.concatenate([legal, mask], axis=-1) if self._mixes else mask,
            budget=each("budget", after.guards, jnp.float32(1)),
            info=seen.info | {f"shield_{name}": value for name, value in info.items()},
        )

    @property
    def _inner(self) -> Environment:
        return self.env.replace(schedule=self.schedule, cycles=self.cycles, fixed_phase=self.fixed_phase)

    @property
    def _mixes(self) -> bool:
        return self.mode == "egalitarian_mixed"

    @property
    def slots(self) -> int:
        return next(iter(self.bundles.values())).demand.shape[-2]

    def _tables_of(self, player: int) -> ShieldTables:
        if player not in self.bundles:
            raise ValueError(f"player {player!r} has no shield; these have one: {sorted(self.bundles)}")
        return self.bundles[player]

    def _legal(self, state: State) -> Bool[Array, "*players actions"]:
        return jnp.asarray(self.env._call("legal_actions", state))

    def _positions(self, state: ShieldedState, *, entered: bool = False) -> dict[int, Position]:
        """If the state was just `entered`, its guards are still those of the step before, or none."""
        slot, number, legal = state.generation % self.slots, self.graph_state(state), self._legal(state)

        def position(player: int, tables: ShieldTables) -> Position:
            memory = state.guards[player].memory if state.guards else None
            memory = tables.remember(slot, memory, number) if entered else memory
            time, place = tables.locate(number, state.time, memory)
            own = self._of(player, legal)
            return Position(tables=tables, slot=slot, time=time, state=place, legal=own, memory=memory)

        return {p: position(p, jax.tree.map(jnp.asarray, tables)) for p, tables in self.bundles.items()}

    def _of(self, player: int, values: Array) -> Array:
        return values if self.players is None else values[player]

    def _merged(self, shielded: Mapping[int, Array], others: Array) -> Array:
        if self.players is None:
            return shielded.get(0, others)
        return jnp.stack([shielded[p] if p in shielded else others[p] for p in range(self.players)])

    def _checked(self, action: ArrayLike) -> Array:
        action = jnp.asarray(action)
        if action.shape != (shape := action_shape(self).shape):
            pairs = ", with a wanted action and a fallback for each player" if self._mixes else ""
            raise ValueError(f"action must have shape {shape}{pairs}, not {action.shape}")
        if not np.issubdtype(action.dtype, np.integer):
            raise TypeError(f"action must hold whole numbers, not {action.dtype} values")
        return action.astype(jnp.int32)


def check_environment(env: Any) -> int:
    """The number of actions of an environment that can be shielded."""
    name = type(env).__name__
    if isinstance(env, Shielded):
        raise ValueError("env has a shield already; pass every player's certificate in one list")
    if not isinstance(env, Environment):
        raise TypeError(f"env must be an Environment, not {name}")
    if not isinstance(env.action_space, Discrete):
        raise TypeError(f"a shield masks Discrete actions, and those of {name} are {env.action_space}")
    if not callable(getattr(env, "graph_state", None)):
        raise TypeError(
            f"{name} needs a graph_state(state) method, which gives a state's number in its graph"
        )
    if is_hidden(env.schedule):
        raise ValueError(
            "a shield must know the phase, and its mask would give a hidden one away; use hidden=False"
        )
    return env.action_space.n


class CarriedShield(Frozen):
    """In a run's policy every leaf has a leading axis of seeds."""

    bundles: dict[int, ShieldTables]
    max_risk: dict[int, Float[Array, ""]]
    floor: dict[int, Int[Array, ""]]
    parameters: dict[str, Array]
    """The environment's traced fields."""
    environment: tuple[str, int, str] = static()
    """Its class, its version, and its static fields as JSON."""
    mode: str = static()
    radius: Float[Array, ""] | None = None
    """The padding of a learned shield, whose tables are kept unpadded."""
    model: Any = None
    """What a learned shield had learned."""
    details: str = static(default="null")
    """The rest of the environment's identity, as JSON."""
    test: Any = None
    """What an adaptive shield's test found, with the risk limit. `max_risk` is then what it allowed."""

    def check(self, env: Environment) -> None:
        """Refuse any environment but the one it was made for. Traced values cannot be compared."""
        mine, theirs = Identity(self.environment, self.parameters, self.details), Identity.of(env)
        if is_traced(mine.parameters, theirs.parameters):
            mine, theirs = mine._replace(parameters={}), theirs._replace(parameters={})
        elif np.ndim(next(iter(self.floor.values()))):
            mine = mine._replace(parameters=take(self.parameters, 0))
        mine.binding().require(theirs.binding(), "the policy's shield")

    def limit(self, player: int | None = None) -> float:
        """A player's risk limit, or the largest, as the user wrote it before its rounding to float32."""
        limits = self.max_risk.values() if player is None else [self.max_risk[player]]
        return float(f"{max(map(np.max, [self.test.max_risk] if self.test else limits)):.6g}")

    def monitor(self, env: Environment | None, player: int | None) -> Monitor:
        """One seed's shield beside a real plant, for one player or for all."""
        limits = {at: self.limit(at) for at in self.bundles if player in (None, at)}
        shielded = self.around(rebuilt_game(self) if env is None else env)
        return Monitor(shielded, limits, player, tested=self.test is not None)

    def around(self, env: Environment) -> Shielded:
        """One seed's shield on `env`. It can be jitted."""
        self.check(env)
        bundles = self.bundles
        if self.radius is not None:
            bundles = for_players(lambda tables: solve_floors(tables.kernel, self.radius), bundles)
        shielded = Shielded(env, bundles, max_risk=0, mode=self.mode)
        return shielded.replace(
            max_risk={player: jnp.float32(budget) for player, budget in self.max_risk.items()},
            floor={player: jnp.int32(floor) for player, floor in self.floor.items()},
        )
