"""A game against a scripted opponent, as a phase environment for one agent."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from phasejax.core import checks
from phasejax.core.environment import Environment, Outcome, State, TimeStep
from phasejax.core.phase_graph import PhaseGraph, check_rules
from phasejax.core.pytree import Frozen, select, static
from phasejax.core.schedule import Schedule
from phasejax.core.spaces import Discrete
from phasejax.envs import scripted_graph
from phasejax.envs.games import Game, MatrixGame, numbering
from phasejax.envs.timing import resolve_timing


class Matching(MatrixGame):
    """Matching pennies. Player 0 wins 1 from player 1 when their actions match, and loses 1 otherwise."""

    def __init__(self, *, horizon: int = 50) -> None:
        super().__init__([[(1, -1), (-1, 1)], [(-1, 1), (1, -1)]], horizon=horizon)


class Match(Frozen):
    position: Any
    played: Int[Array, ""]
    """Steps since this game began."""
    heading: Int[Array, ""]
    progress: Float[Array, ""]
    """Under drift, the share of the way from this phase's script to that of phase `heading`."""
    after_violation: Bool[Array, ""]
    """The last step was unsafe and ended a game, which the fresh position no longer shows."""


class ScriptedOpponent(Environment):
    """One player's side of a game, whose other players follow a script that changes with the phase.

    A game that ends, or reaches its horizon, starts again within the episode, so that every phase is
    reached. `info` has "game_over", "unsafe", and the "joint_action" just played.

    Args:
        game: Any of the games.
        opponents: One script a phase: the probability of each action, or a row of these for each state of
            the game's graph. Several opponents draw from it independently.
        player: The agent's seat.
        dwell: The steps that each phase lasts (the game's horizon); or give a `schedule`.
        drift: Slide from each block's script to the next one's, step by step, in place of a switch.
        cycles: Passes through the schedule in an episode (1).
    """

    game: Game
    opponents: Float[Array, "phases states_or_1 actions"]
    player: int = static()
    drift: bool = static()

    version: ClassVar[int] = 2
    ppo_defaults: ClassVar[Mapping[str, Any]] = Game.ppo_defaults

    def __init__(
        self,
        game: Game,
        opponents: Sequence[Any],
        *,
        player: int = 0,
        dwell: int | Sequence[int] | None = None,
        schedule: Schedule | None = None,
        drift: bool = False,
        cycles: int | None = None,
    ) -> None:
        if not isinstance(game, Game):
            raise TypeError(f"game must be a game such as Chicken(), not {game!r}")
        tables = [policy_table(f"opponents[{at}]", script, game) for at, script in enumerate(opponents)]
        checks.whole("the number of opponents", len(tables))
        schedule, cycles = resolve_timing(
            phases=None,
            dwell=dwell,
            schedule=schedule,
            cycles=cycles,
            listed={"opponents": tables},
            defaults=(len(tables), game.horizon, 1),
        )
        self._assign(
            schedule=schedule,
            cycles=cycles,
            fixed_phase=None,
            game=game,
            opponents=jnp.asarray(np.stack(np.broadcast_arrays(*tables))),
            player=checks.whole("player", player, least=0, most=game.players - 1),
            drift=checks.flag("drift", drift),
        )
        self.__post_init__()

    @property
    def action_space(self) -> Discrete:
        return self.game.action_space

    def initial(self, key: PRNGKeyArray, phase: Int[Array, ""]) -> Match:
        position = self.game.initial(key, jnp.int32(0))
        return Match(
            position=position,
            played=jnp.int32(0),
            heading=phase,
            progress=jnp.float32(0),
            after_violation=jnp.bool(False),
        )

    def reset(
        self, key: PRNGKeyArray, *, offset: Float[ArrayLike, ""] | None = None
    ) -> tuple[State, TimeStep]:
        """Where games and blocks end together, they still do after a start with an `offset`."""
        state, seen = super().reset(key, offset=offset)
        played = jnp.where(scripted_graph.in_step(self), state.clock % self.game.schedule.durations[0], 0)
        return state.replace(physical=state.physical.replace(played=played)), seen

    def step(self, key: PRNGKeyArray, state: State, action: ArrayLike) -> tuple[State, TimeStep]:
        if self.drift:
            schedule = self.schedule
            heading = schedule.order[schedule.following(state.block)]
            progress = (state.clock / schedule.durations[state.block]).astype(jnp.float32)
            state = state.replace(physical=state.physical.replace(heading=heading, progress=progress))
        return super().step(key, state, action)

    def transition(self, key: PRNGKeyArray, physical: Match, action: Array, phase: Int[Array, ""]) -> Outcome:
        if action.shape or not jnp.issubdtype(action.dtype, jnp.integer):
            raise ValueError(f"action must be one whole number, not {action.dtype} of shape {action.shape}")
        script_key, game_key, restart_key = jax.random.split(key, 3)
        game, zero = self.game, jnp.int32(0)
        row = row_of(self.opponents, game, physical.position)
        script = self.opponents[phase, row]
        if self.drift:
            script += physical.progress * (self.opponents[physical.heading, row] - script)
        others = draw(script, jax.random.uniform(script_key, (game.players,), jnp.float32))
        joint = jnp.where(jnp.arange(game.players) == self.player, action.astype(jnp.int32), others)
        outcome = game.transition(game_key, physical.position, joint, zero)
        played = physical.played + 1
        over = jnp.asarray(outcome.terminated) | (played >= game.schedule.durations[0])
        position, played = select(over, (game.initial(restart_key, zero), zero), (outcome.physical, played))
        unsafe = jnp.asarray((outcome.info or {})["unsafe"])[self.player]
        return Outcome(
            physical=physical.replace(position=position, played=played, after_violation=over & unsafe),
            reward=jnp.asarray(outcome.reward)[self.player],
            info={"game_over": over, "unsafe": unsafe, "joint_action": joint},
        )

    def observe(self, key: PRNGKeyArray, physical: Match, phase: Int[Array, ""]) -> Float[Array, " obs"]:
        return self.game.observe(key, physical.position, jnp.int32(0))[self.player]

    def legal_actions(self, physical: Match, phase: Int[Array, ""]) -> Bool[Array, " options"]:
        return jnp.asarray(self.game.legal_actions(physical.position, jnp.int32(0)))[self.player]

    def graph(self) -> PhaseGraph:
        """The exact graph over the game's state, its age and the time in the cycle, under the scripts."""
        check_rules(self, ScriptedOpponent)
        # Restarts are drawn by the game's `initial`, whose law the graph knows only for the built-in games.
        built_in = (kind for kind in type(self.game).__mro__ if kind.__module__.startswith("phasejax."))
        check_rules(self.game, next(built_in))
        return scripted_graph.build(self)

    def graph_state(self, state: State) -> Int[Array, ""]:
        """The graph's number for a state of the simulator. It can be jitted and mapped."""
        return scripted_graph.number(self, state)


def policy_table(name: str, policy: Any, game: Game) -> Float[np.ndarray, "states_or_1 actions"]:
    """A user's probabilities, checked against the game."""
    actions, title = game.action_space.n, type(game).__name__
    try:
        table = np.asarray(policy, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be probabilities in rows of equal length, not {policy!r}") from None
    if table.ndim not in (1, 2) or table.shape[-1] != actions:
        raise ValueError(
            f"{name} needs a probability for each of {title}'s {actions} actions, not shape {table.shape}"
        )
    table = np.atleast_2d(table)
    if len(table) != 1 and len(table) != (states := numbering.of(game).states):
        raise ValueError(f"{name} has {len(table):,} rows for the {states:,} states of {title}'s graph")
    if not (proper := (table >= 0).all(axis=1) & (np.abs(table.sum(axis=1) - 1) < 1e-5)).all():
        raise ValueError(f"{name} must be at least 0 and sum to 1, not {table[~proper][0].tolist()}")
    return table.astype(np.float32)


def row_of(tables: Float[Array, "... states_or_1 actions"], game: Game, position: Any) -> Int[Array, ""]:
    """The row that applies. A policy of one row needs no graph, so it suits a game of any size."""
    return jnp.int32(0) if tables.shape[-2] == 1 else numbering.of(game).number(game, position)


def draw(chances: Float[Array, "*batch actions"], uniform: Float[Array, "*batch"]) -> Int[Array, "*batch"]:
    """Invert the distribution. Unrolled, since XLA fuses a few sums and does not fuse `cumsum`."""
    bounds = [chances[..., 0]]
    for action in range(1, chances.shape[-1]):
        bounds.append(bounds[-1] + chances[..., action])
    passed = (uniform * bounds[-1] >= bound for bound in bounds[:-1])
    return sum(passed, jnp.zeros(uniform.shape, jnp.int32))
