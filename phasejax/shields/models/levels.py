"""Imagined opponents, after Model-Based Opponent Modeling (Yu et al.), and the posterior over them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from phasejax.core.pytree import Frozen
from phasejax.shields.models.structure import Structure

MEMORY = 0.25
"""The weight that the opponent's earlier actions keep at each refresh."""
STEP, TEMPERATURE, LOOKAHEAD = 0.3, 0.1, 10
CONFIDENCE = 0.95

Levels = Float[Array, "levels states opponent_actions"]


class Opponent(Frozen):
    """One player's model of all the others."""

    counts: Float[Array, "states opponent_actions"]
    levels: Levels
    """Frozen between two refreshes."""
    scores: Float[Array, " levels"]
    """The log-likelihood of play since the last refresh, less that of the best level."""

    @classmethod
    def start(cls, game: Structure, levels: int) -> "Opponent":
        shape = (game.states, game.joint_actions // game.actions)
        return cls(
            counts=jnp.zeros(shape, jnp.float32),
            levels=jnp.full((levels, *shape), 1 / shape[1], jnp.float32),
            scores=jnp.zeros(levels, jnp.float32),
        )

    @property
    def posterior(self) -> Float[Array, " levels"]:
        return jax.nn.softmax(self.scores)

    @property
    def floor(self) -> Int[Array, ""]:
        """The largest k with a posterior mass of at least CONFIDENCE on the levels from k up."""
        return (jax.lax.cumsum(self.posterior, reverse=True)[1:] >= CONFIDENCE).sum(dtype=jnp.int32)

    def record(self, state: Int[Array, " steps"], action: Int[Array, " steps"]) -> "Opponent":
        chances = self.levels[:, state, action]
        scores = self.scores + jnp.log(chances / chances[0]).sum(-1)
        return self.replace(counts=self.counts.at[state, action].add(1), scores=scores - scores.max())

    def imagine(
        self,
        game: Structure,
        probability: Float[Array, " edges"],
        rewards: Float[Array, "2 rows"],
        joint: Int[Array, "actions opponent_actions"],
        gamma: float,
    ) -> "Opponent":
        """New levels, with a uniform prior. `rewards` are the player's and then the opponent's.

        Level 0 is the frequency of the opponent's actions so far, with half a count added to each. Level l
        moves level l − 1 by STEP toward the soft best response to the player's answer to level l − 1.
        """

        def deepen(level: Array, _: None) -> tuple[Array, Array]:
            own = soft_response(game, probability, rewards[0], joint, level, gamma)
            level += STEP * (soft_response(game, probability, rewards[1], joint.T, own, gamma) - level)
            return level, level

        first = (self.counts + 0.5) / (self.counts + 0.5).sum(-1, keepdims=True)
        deeper = jax.lax.scan(deepen, first, length=len(self.levels) - 1)[1]
        return Opponent(
            counts=MEMORY * self.counts,
            levels=jnp.concatenate([first[None], deeper]),
            scores=jnp.zeros_like(self.scores),
        )


class Model(Frozen):
    """What a learned shield's tables were solved from, and how far its training was covered."""

    probability: Float[Array, " edges"]
    """The world model's kernel, on the edges of player 0's graph."""
    counts: Int[Array, " edges"]
    levels: dict[int, Levels]
    """For each shielded player. Under `bayesian_mixture`, the mixture alone."""
    episodes: Int[Array, ""]
    """Finished in training."""
    first_model_episodes: Int[Array, ""]
    """Of those, begun before there was a model. They are uncertified."""
    uncertified_episodes: Int[Array, " players"]
    """Those, and the episodes under a model in which the risk limit was infeasible."""


def soft_response(
    game: Structure,
    probability: Float[Array, " edges"],
    reward: Float[Array, " rows"],
    joint: Int[Array, "own other"],
    other: Float[Array, "states other"],
    gamma: float,
) -> Float[Array, "states own"]:
    """softmax(Q / τ) after LOOKAHEAD steps of its own values, with τ a share of the rewards' deviation."""
    temperature = TEMPERATURE * reward.std() + 1e-8

    def earlier(_: int, values: Array) -> Array:
        later = (jax.nn.softmax(values / temperature) * values).sum(-1)
        rows = reward + gamma * game.row_sums(probability * later[game.successor])
        rows = jnp.pad(rows, (0, game.states * game.joint_actions - game.rows)).reshape(game.states, -1)
        return (rows[:, joint] * other[:, None]).sum(-1)

    values = jax.lax.fori_loop(0, LOOKAHEAD, earlier, jnp.zeros((game.states, len(joint)), jnp.float32))
    return jax.nn.softmax(values / temperature)
