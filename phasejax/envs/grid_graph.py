"""PhaseGridWorld's rules as a graph. Physical states are the cells in reading order, then those at rest."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import csr_array

from phasejax.core import checks
from phasejax.core.edges import check_size, offsets, spans
from phasejax.core.graph import Graph
from phasejax.core.phase_graph import PhaseGraph, product
from phasejax.envs.grid_maps import MOVES, moved

if TYPE_CHECKING:
    from phasejax.envs.gridworld import PhaseGridWorld

LABELS = {"hazard": "on a hazard", "cut_off": "cut off from the goal"}


def build(env: "PhaseGridWorld", unsafe: str | Sequence[str] | None) -> PhaseGraph:
    labels = _labels(env, unsafe)
    copies = 1 + env.rests_at_goal
    check_size(states=copies * env.walls[0].size * env.schedule.period)
    walls = np.asarray(env.walls)
    marked = np.zeros_like(walls)
    if "hazard" in labels:
        marked |= np.asarray(env.hazards)
    if "cut_off" in labels:
        marked |= ~walls & ~np.asarray(env.connected)
    payoffs, counts = np.asarray(env.payoffs), np.asarray(env.spawn_counts)
    spawns = [cells[:count] for cells, count in zip(np.asarray(env.spawns), counts, strict=True)]
    redrawn = np.tile(walls.reshape(env.phases, -1) | bool(env.redraws_at_boundary), copies)
    check_size(edges=int(redrawn.sum(axis=1) @ counts))
    cell = np.tile(np.arange(walls[0].size), copies)
    return PhaseGraph.from_phases(
        env,
        [_phase(env, *parts) for parts in zip(walls, payoffs > 0, marked, spawns, strict=True)],
        boundaries=[_landing(cell, *parts) for parts in zip(redrawn, spawns, strict=True)],
        label=" or ".join(LABELS[label] for label in LABELS if label in labels),
    )


def _labels(env: "PhaseGridWorld", unsafe: Any) -> list[str]:
    if unsafe is None:
        return ["cut_off" if env.hazards is None else "hazard"]
    listed = unsafe if isinstance(unsafe, list | tuple) and unsafe else [unsafe]
    labels = [checks.choice("unsafe label", label, LABELS) for label in listed]
    if "hazard" in labels and env.hazards is None:
        raise ValueError("this world has no hazards; give it hazards=, or use unsafe='cut_off'")
    return labels


def _phase(
    env: "PhaseGridWorld",
    walls: Bool[np.ndarray, "height width"],
    goals: Bool[np.ndarray, "height width"],
    marked: Bool[np.ndarray, "height width"],
    spawns: Int[np.ndarray, " spawns"],
) -> Graph:
    """Nobody stands in a wall, so those cells get no rows."""
    cells, moves, copies = walls.size, len(MOVES), 1 + env.rests_at_goal
    reached, every = moved(walls)[0], np.arange(copies * cells)
    arrived = np.tile(goals.ravel(), copies)
    if env.rests_at_goal:
        reached = np.hstack([reached + cells * arrived[reached], np.tile(every[cells:], (moves, 1))])
    landing = _landing(every, arrived & (not env.rests_at_goal), spawns)
    free = np.flatnonzero(np.tile(~walls.ravel(), copies))
    state, action, move = (
        part.ravel() for part in np.meshgrid(free, np.arange(moves), np.arange(moves), indexing="ij")
    )
    slip = 0.0 if env.slip is None else float(env.slip)
    chance = (1 - slip) * (move == action) + product(np.asarray(slip), np.asarray(1 / moves))
    target = reached[move, state]
    widths = np.diff(landing.indptr)[target]
    onward = spans(landing.indptr[target], widths)
    return Graph.from_edges(
        state.repeat(widths),
        action.repeat(widths),
        0,
        landing.indices[onward],
        product(chance.repeat(widths), landing.data[onward]),
        unsafe=np.flatnonzero(np.tile(marked.ravel(), copies)),
        initial=spawns,
        num_states=len(every),
    )


def _landing(
    kept: Int[np.ndarray, " states"], redrawn: Bool[np.ndarray, " states"], spawns: Int[np.ndarray, " spawns"]
) -> csr_array:
    """Each state goes to `kept`, unless it is redrawn evenly among the spawns."""
    widths = np.where(redrawn, len(spawns), 1)
    target = kept.repeat(widths)
    target[redrawn.repeat(widths)] = np.tile(spawns, int(redrawn.sum()))
    return csr_array(((1 / widths).repeat(widths), target, offsets(widths)), shape=(len(kept),) * 2)
