"""The shield of one player through one episode: its mask, the action that it plays, and the risk left."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from phasejax.core.pytree import Frozen
from phasejax.shields.runtime import fills
from phasejax.shields.runtime.kernel import Successors
from phasejax.shields.runtime.tables import ShieldTables


class Guard(Frozen):
    """What an episode carries for one player."""

    budget: Float[Array, ""]
    floor: Int[Array, ""]
    certified: Bool[Array, ""]
    """The bound has covered every step so far. Once it is false, it stays so."""
    violated: Bool[Array, ""]
    replacements: Int[Array, ""]
    arrived: Bool[Array, ""] | None = None
    """With a goal: it was reached in time, and nothing is masked from then on."""
    memory: Int[Array, ""] | None = None
    """With a rule: its automaton's state."""

    @property
    def decided(self) -> Bool[Array, ""]:
        """The episode has failed or succeeded, whatever follows."""
        return self.violated if self.arrived is None else self.violated | self.arrived

    @property
    def spends(self) -> Bool[Array, ""]:
        """Otherwise `budget` stands still and, short of a goal, only the safest actions are allowed."""
        return self.certified & ~self.decided


class Decision(Frozen):
    """What a shield did in one step."""

    action: Int[Array, ""]
    replaced: Bool[Array, ""]
    mixing: Float[Array, ""]
    slack: Float[Array, ""]


class Position(Frozen):
    """A graph state at a time, in one slot of a player's stacked tables."""

    tables: ShieldTables
    slot: Int[Array, ""]
    time: Int[Array, ""]
    state: Int[Array, ""]
    legal: Bool[Array, " actions"]
    memory: Int[Array, ""] | None = None

    def bound(self, floor: Array, state: Array, *, ahead: int = 0) -> Array:
        """0 at the number that marks the end of a row."""
        bound = self.tables.bound
        _, floors, times, states = bound.shape
        # One flat index gathers much faster than four.
        first = ((self.slot * floors + floor) * times + jnp.minimum(self.time + ahead, times - 1)) * states
        return jnp.where(state < states, bound.ravel().at[first + state].get(mode="clip"), 0)

    def costs(self, floor: Array) -> Float[Array, " actions"]:
        cost = self.tables.cost
        return cost[self.slot, floor, jnp.minimum(self.time, cost.shape[-3] - 1), self.state]

    def rows(self, action: Array) -> Successors:
        return self.tables.kernel.rows(self._kernel_state, action, (self.slot,))

    @property
    def arrives(self) -> Bool[Array, ""] | None:
        at_goal = self.tables.arrives(self.slot, self.state)
        return None if at_goal is None else at_goal & self.known

    @property
    def fails(self) -> Bool[Array, ""]:
        """The state is unsafe or, short of a goal, play or the time is over."""
        unsafe = self.tables.kernel.unsafe[self.slot, self._kernel_state]
        if self.tables.deadline is None or (arrives := self.arrives) is None:
            return unsafe
        return unsafe | (
            ~arrives & ((self.time >= self.tables.deadline) | (self.costs(jnp.int32(0)).min() > 1))
        )

    @property
    def known(self) -> Bool[Array, ""]:
        return (self.state >= 0) & (self.state < self.tables.bound.shape[-1])

    @property
    def _kernel_state(self) -> Int[Array, ""]:
        return self.tables.kernel_state(self.slot, self.time, self.state)


def start(at: Position, max_risk: Float[Array, ""], floor: Int[Array, ""], steps: Int[Array, ""]) -> Guard:
    """For an episode that lasts up to `steps`."""
    feasible = jnp.maximum(at.tables.demand[at.slot, floor], at.bound(floor, at.state)) <= max_risk
    if at.tables.deadline is not None:
        feasible &= steps >= at.tables.deadline
    return Guard(
        budget=max_risk,
        floor=floor,
        certified=feasible & at.known,
        violated=at.fails,
        replacements=jnp.int32(0),
        arrived=at.arrives,
        memory=at.memory,
    )


def admissible(at: Position, guard: Guard) -> tuple[Bool[Array, " actions"], Int[Array, ""]]:
    """The mask, and the safest action, which is always in it."""
    costs = jnp.where(at.legal, at.costs(guard.floor), jnp.inf)
    limit = jnp.maximum(costs.min(), jnp.where(guard.spends, guard.budget, 0))
    if guard.arrived is not None:
        limit = jnp.where(guard.arrived, jnp.inf, limit)
    safest = at.legal & (costs <= costs.min())
    return at.legal & (costs <= limit), safest.argmax().astype(jnp.int32)


def choose(key: PRNGKeyArray, at: Position, guard: Guard, floor: Int[Array, ""], action: Array) -> Decision:
    """`action` is one action, or in the mixed mode a wanted action and a fallback. `floor` may have risen."""
    mask, safest = admissible(at, guard)
    actions = np.arange(len(mask))
    retained = jnp.arange(at.tables.kernel.levels) >= floor

    def among(options: Array, one: Array) -> Bool[Array, ""]:
        return jnp.any(options & (actions == one))

    def row_values(one: Array) -> tuple[Successors, fills.Values]:
        rows = at.rows(one)
        return rows, at.bound(floor, rows.successor, ahead=1)

    wanted, fallback = action if action.ndim else (action, action)
    allowed = among(mask, wanted)
    replaced = ~allowed & ~(among(mask, fallback) & among(at.legal, wanted))
    fallback = jnp.where(replaced, safest, fallback)
    mixing, played = jnp.float32(allowed), jnp.where(allowed, wanted, fallback)
    if action.ndim:
        near = at.bound(floor, at.state)
        risky, safe = (fills.level_costs(*row_values(one), near) for one in (wanted, fallback))
        share = fills.mixing(risky, safe, retained, guard.budget)
        possible = guard.spends & among(at.legal & (at.costs(floor) <= 1), wanted)
        mixing = jnp.where(allowed, 1, jnp.where(possible, share, 0))
        coin = jax.random.randint(key, (), 0, fills.COIN_FACES, jnp.int32)
        played = jnp.where(coin < mixing * fills.COIN_FACES, wanted, fallback)
    slack = fills.slack(*row_values(played), retained, guard.budget)
    pure = allowed | (mixing == 0)
    return Decision(
        action=played, replaced=replaced, mixing=mixing, slack=jnp.where(guard.spends & pure, slack, 0)
    )


def advance(
    at: Position,
    guard: Guard,
    floor: Int[Array, ""],
    decision: Decision,
    reached: Position,
    last: Bool[Array, ""],
) -> Guard:
    """The guard in the next state, which may be the `last`. A step that the tables lack is uncertified."""
    costs, steps = at.costs(guard.floor), at.tables.bound.shape[-2] - 1
    listed = (at.rows(decision.action).successor == reached.state).any() & reached.known
    covered = listed & (jnp.where(at.legal, costs, jnp.inf).min() <= guard.budget)
    if steps:
        covered &= at.time < steps
    # A scan may run on past the end of a game, where the state offers no action and stays as it is.
    over = (costs.min() > 1) & (reached.state == at.state)
    moves_on, fails, arrived = guard.spends & covered, reached.fails, guard.arrived
    if arrived is not None and (arrives := reached.arrives) is not None:
        arrived, fails = arrived | (arrives & ~guard.violated), (fails | (last & ~arrives)) & ~arrived
    return Guard(
        budget=jnp.where(
            moves_on, fills.commit(reached.bound(floor, reached.state), decision.slack), guard.budget
        ),
        floor=floor,
        certified=guard.certified & (covered | over | guard.decided),
        violated=guard.violated | fails,
        replacements=guard.replacements + decision.replaced,
        arrived=arrived,
        memory=reached.memory,
    )
