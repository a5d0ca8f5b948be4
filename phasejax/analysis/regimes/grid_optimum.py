"""The best expected reward on a PhaseGridWorld, by backward induction over a whole episode."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from phasejax.envs.gridworld import COLLISION_COST, MOVES, SHAPING, STEP_COST, PhaseGridWorld

STEADY = 1e-11


@dataclass(frozen=True)
class _Phase:
    """States are the cells, then the same cells at rest, then one that stands for a respawn."""

    successor: Int[np.ndarray, "moves states"]
    reward: Float[np.ndarray, "moves states"]
    spawns: Int[np.ndarray, " spawns"]

    def earlier(self, value: Float[np.ndarray, " states"], steps: int) -> Float[np.ndarray, " states"]:
        for done in range(1, steps + 1):
            following = np.append(value, value[self.spawns].mean())
            value, later = (self.reward + following[self.successor]).max(0), value
            if done % 16 == 0 and np.ptp(value - later) < STEADY:
                return value + (steps - done) * (value - later).mean()
        return value


def solve(env: PhaseGridWorld) -> tuple[float, Float[np.ndarray, " phases"]]:
    """The optimal reward a step of an episode, and the long-run optimum of each phase alone."""
    walls = np.asarray(env.walls).reshape(env.phases, -1)
    phases, cells = [_phase(env, phase) for phase in range(env.phases)], walls.shape[1]
    blocks = list(
        zip(np.asarray(env.schedule.order), np.asarray(env.schedule.durations).tolist(), strict=True)
    )
    value = np.zeros(cells * (1 + env.rests_at_goal))
    for left in reversed(range(int(env.cycles))):
        later = value
        for phase, duration in reversed(blocks):
            value = phases[phase].earlier(value, duration)
            start = value[phases[phase].spawns].mean()
            entered = np.where(walls[phase] | bool(env.redraws_at_boundary), start, value[:cells])
            value = np.tile(entered, 1 + env.rests_at_goal)
        if np.ptp(value - later) < STEADY:
            start += left * (value - later).mean()
            break
    return float(start / env.episode_steps), np.array(
        [_long_run(phase, env.rests_at_goal) for phase in phases]
    )


def _long_run(phase: _Phase, rests: bool) -> float:
    """A trip's reward over its length. Shaping does not depend on the route, so the shortest is the best."""
    if rests:
        return -STEP_COST
    states = np.arange(phase.reward.shape[1])
    earned, length = np.zeros(len(states) + 1), np.append(np.full(len(states), np.inf), 0)
    while np.isinf(length[phase.spawns]).any():
        move = length[phase.successor].argmin(0)
        following = phase.successor[move, states]
        earned[:-1], length[:-1] = phase.reward[move, states] + earned[following], 1 + length[following]
    return earned[phase.spawns].sum() / length[phase.spawns].sum()


def _phase(env: PhaseGridWorld, phase: int) -> _Phase:
    walls, payoffs, distances = (np.asarray(grid)[phase] for grid in (env.walls, env.payoffs, env.distances))
    y, x = np.indices(walls.shape).reshape(2, -1)
    to_x, to_y = x + MOVES[:, :1], y + MOVES[:, 1:]
    collision = np.pad(walls, 1, constant_values=True)[to_y + 1, to_x + 1]
    to_x, to_y = np.where(collision, x, to_x), np.where(collision, y, to_y)
    payoff, progress = (
        payoffs[to_y, to_x].astype(float),
        (distances[y, x] - distances[to_y, to_x]).astype(float),
    )
    reward = payoff + SHAPING * progress - COLLISION_COST * collision - STEP_COST
    cell, cells = to_y * walls.shape[1] + to_x, walls.size
    spawns = np.asarray(env.spawns)[phase, : int(env.spawn_counts[phase])]
    if not env.rests_at_goal:
        return _Phase(np.where(payoff > 0, cells, cell), reward, spawns)
    resting = np.broadcast_to(cells + np.arange(cells), cell.shape)
    return _Phase(
        np.hstack([cell + cells * (payoff > 0), resting]), np.hstack([reward, 0 * reward - STEP_COST]), spawns
    )
