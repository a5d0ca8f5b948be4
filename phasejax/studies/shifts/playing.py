"""Many independent games of a frozen learner against one phase's script."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from numpy.typing import ArrayLike

from phasejax.analysis.shifts.transitions import Transitions
from phasejax.core import checks
from phasejax.envs.games import Game, numbering
from phasejax.envs.scripted import ScriptedOpponent, draw, policy_table, row_of

MOST_EPISODES = 10**7
MOST_STEPS = 10**10
MOST_RECORDED_STEPS = 2 * 10**7
STEPS_AT_ONCE = 2**17


@dataclass(frozen=True, eq=False)
class Play:
    returns: Float[np.ndarray, " episodes"]
    transitions: Transitions | None
    """With `record=True`, every step in order. States are numbered as in the game's graph."""


def play(
    env: ScriptedOpponent,
    learner: ArrayLike,
    *,
    phase: int,
    episodes: int = 400,
    seed: int = 0,
    paired: bool = False,
    record: bool = False,
) -> Play:
    """Play a frozen learner against the script of `phase`, without drift. An episode is one whole game.

    Args:
        env: The game and its scripts.
        learner: The probability of each action, or a row of these for each state of the game's graph.
        phase: Whose script the opponent follows.
        episodes: How many games.
        seed: Each phase draws its own numbers from it, so phases are independent.
        paired: Give every phase the same numbers instead, for `shift(..., paired=True)`.
        record: Keep the transitions too.
    """
    if not isinstance(env, ScriptedOpponent):
        raise TypeError(f"env must be a ScriptedOpponent, not a {type(env).__name__}")
    table, horizon = policy_table("learner", learner, env.game), env.game.horizon
    phase = checks.whole("phase", phase, least=0, most=env.phases - 1)
    most = (MOST_RECORDED_STEPS if checks.flag("record", record) else MOST_STEPS) // horizon
    episodes = checks.whole(f"episodes, of {horizon:,} steps each,", episodes, most=min(most, MOST_EPISODES))
    stream = [checks.whole("seed", seed, least=0), 0 if checks.flag("paired", paired) else phase + 1]
    chunks = -(-episodes // max(1, STEPS_AT_ONCE // horizon))
    shape = (chunks, horizon, -(-episodes // chunks))
    played = _games(
        env.game, table, np.asarray(env.opponents)[phase], seeded_key(*stream), env.player, shape, record
    )
    returns = np.asarray(played[0], np.float64).ravel()[:episodes]
    if not record:
        return Play(returns, None)
    live, *columns = (
        np.swapaxes(np.asarray(part), 1, 2).reshape(-1, horizon)[:episodes] for part in played[1]
    )
    return Play(returns, Transitions(*(column[live] for column in columns)))


def seeded_key(*seeds: int) -> PRNGKeyArray:
    """Unlike `jax.random.key`, this keeps every bit of a seed past 2³²."""
    words = jnp.asarray(np.random.SeedSequence(seeds).generate_state(2))
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@functools.partial(jax.jit, static_argnames=("player", "shape", "record"))
def _games(
    game: Game,
    learner: Float[Array, "rows actions"],
    script: Float[Array, "other_rows actions"],
    key: PRNGKeyArray,
    player: int,
    shape: tuple[int, int, int],
    record: bool,
) -> Any:
    """Chunks of games side by side, so that memory is flat in their number."""
    chunks, horizon, width = shape
    zero = jnp.int32(0)

    def step(carry: Any, noise: Any) -> Any:
        (position, live, total), (key, uniform) = carry, noise
        own = draw(learner[row_of(learner, game, position)], uniform[player])
        others = draw(script[row_of(script, game, position)], uniform)
        outcome = game.transition(
            key, position, jnp.where(np.arange(game.players) == player, own, others), zero
        )
        reward = jnp.where(live, jnp.asarray(outcome.reward, jnp.float32)[player], 0)
        kept = None
        if record:
            number = functools.partial(numbering.of(game).number, game)
            kept = live, number(position), own, reward, number(outcome.physical)
        return (outcome.physical, live & ~jnp.asarray(outcome.terminated), total + reward), kept

    def chunk(key: PRNGKeyArray) -> Any:
        start_key, game_key, action_key = jax.random.split(key, 3)
        positions = jax.vmap(game.initial, (0, None))(jax.random.split(start_key, width), zero)
        uniform = jax.random.uniform(action_key, (horizon, width, game.players), jnp.float32)
        start = positions, jnp.ones(width, bool), jnp.zeros(width, jnp.float32)
        noise = jax.random.split(game_key, (horizon, width)), uniform
        (_, _, returns), kept = jax.lax.scan(jax.vmap(step), start, noise)
        return returns, kept

    return jax.lax.map(chunk, jax.random.split(key, chunks))
