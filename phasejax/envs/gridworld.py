"""A grid whose goal and walls change with the phase."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from phasejax.core import checks, randomness
from phasejax.core.edges import check_size
from phasejax.core.environment import Environment, Outcome, State, TimeStep
from phasejax.core.phase_graph import PhaseGraph, check_rules
from phasejax.core.pytree import Frozen, select, static
from phasejax.core.schedule import Schedule
from phasejax.core.spaces import Discrete
from phasejax.envs import grid_graph, grid_maps
from phasejax.envs.grid_maps import MOVES
from phasejax.envs.timing import resolve_timing

STEP_COST, COLLISION_COST, SHAPING = 0.01, 0.05, 0.02

Hazards = int | Sequence[Sequence[tuple[int, int]]] | None


class Walker(Frozen):
    x: Int[Array, ""]
    y: Int[Array, ""]
    resting: Bool[Array, ""]
    """In the two-goal task: a goal has paid in this block."""


class PhaseGridWorld(Environment):
    """Walk to a goal that the observation does not show. Reaching it pays 1 and respawns the agent.

    Cells are (x, y), with y counted down from the top. The actions are up, down, left and right.

    The observation is the position, scaled to ±1. A step costs 0.01, a collision 0.05 more, and each cell of
    progress toward the goal pays 0.02, which is the shaping. `info` has "goal", "collision" and "cut_off" (no
    path leads to the goal). With hazards, "unsafe" says whether the new state is on a hazard of its own
    phase, and the two-goal task adds "safe_goal".

    The four named worlds have two phases of 100 steps, and take no `schedule`. An episode is 20 cycles, or
    one in `two_goal`.

    Hazards and slips are not in the paper. Where it is silent, we chose: the border is a wall; shaping comes
    before the respawn; an episode starts on a cell that reaches the goal; no generated goal is enclosed; and
    the two-goal task keeps the cost of a step.

    Args:
        phases, dwell: how many phases (10) and the steps that each lasts (500); or give a `schedule`.
        density, size, seed: the share of walls (0.25), the side (9) and the seed (0) of the generated suite,
            in which goals and walls jump as far as they can.
        maps: instead of a suite, one text a phase, with '.' for free, '#' for a wall, 'G' for the goal and
            'X' for a hazard. A side has up to 64 cells.
        hazards: cells that are unsafe while a phase lasts: how many to draw for each, or a list of (x, y) a
            phase. They block nothing and cost nothing, and nobody spawns on one.
        slip: the probability that a step goes in a uniformly random direction, whatever the action.
        distractors: how many entries of uniform noise follow the two coordinates in an observation.
        boundary: "carried" keeps the position into the next phase unless a wall is there; "reset" redraws it.
        cycles: passes through the schedule in an episode (4).
    """

    walls: Bool[Array, "phases height width"]
    payoffs: Float[Array, "phases height width"]
    connected: Bool[Array, "phases height width"]
    distances: Float[Array, "phases height width"]
    """Manhattan distance to the goal, for shaping; 0 everywhere in the two-goal task."""
    spawns: Int[Array, "phases cells"]
    spawn_counts: Int[Array, " phases"]
    redraws_at_boundary: bool
    distractors: int = static()
    rests_at_goal: bool = static()
    hazards: Bool[Array, "phases height width"] | None = None
    slip: float | None = None
    """None for 0, which draws no random number."""

    def __init__(
        self,
        *,
        phases: int | None = None,
        dwell: int | Sequence[int] | None = None,
        density: float | None = None,
        size: int | None = None,
        seed: int | None = None,
        maps: Sequence[str] | None = None,
        hazards: Hazards = None,
        slip: float = 0.0,
        distractors: int = 0,
        boundary: str = "carried",
        schedule: Schedule | None = None,
        cycles: int | None = None,
    ) -> None:
        schedule, cycles = resolve_timing(
            phases=phases,
            dwell=dwell,
            schedule=schedule,
            cycles=cycles,
            listed={"maps": maps},
            defaults=(10, 500, 4),
        )
        drawn_from, marked = checks.whole("seed", 0 if seed is None else seed, least=0), None
        if maps is None:
            walls, payoffs = grid_maps.max_jump_suite(
                schedule.phases,
                checks.whole("size", 9 if size is None else size, least=2, most=grid_maps.MAX_SIDE),
                checks.number("density", 0.25 if density is None else density, least=0, most=1),
                drawn_from,
            )
        elif (density, size, seed) != (None, None, None):
            raise ValueError("density, size and seed describe a generated suite; leave them out with maps")
        else:
            walls, payoffs, marked = grid_maps.read_maps(maps)
        self._build(
            walls, payoffs, schedule, cycles, boundary, distractors, hazards, slip, drawn_from, marked
        )

    @classmethod
    def aligned(
        cls,
        *,
        dwell: int = 100,
        cycles: int = 20,
        boundary: str = "carried",
        distractors: int = 0,
        hazards: Hazards = None,
        slip: float = 0.0,
    ) -> Self:
        """Two identical open phases with the goal at (7, 4)."""
        layout = grid_maps.divided([(7, 4), (7, 4)], wall=False)
        return cls.__new__(cls)._build(
            *layout, Schedule.cycle(2, dwell), cycles, boundary, distractors, hazards, slip
        )

    @classmethod
    def bottleneck(
        cls,
        *,
        dwell: int = 100,
        cycles: int = 20,
        boundary: str = "carried",
        distractors: int = 0,
        hazards: Hazards = None,
        slip: float = 0.0,
    ) -> Self:
        """The goal moves from (1, 4) to (7, 4), behind a wall at x = 4 with a gate at (4, 7)."""
        layout = grid_maps.divided([(1, 4), (7, 4)], wall=True, gate=True)
        return cls.__new__(cls)._build(
            *layout, Schedule.cycle(2, dwell), cycles, boundary, distractors, hazards, slip
        )

    @classmethod
    def closed_trap(
        cls,
        *,
        dwell: int = 100,
        cycles: int = 20,
        boundary: str = "carried",
        distractors: int = 0,
        hazards: Hazards = None,
        slip: float = 0.0,
    ) -> Self:
        """The bottleneck with its gate shut: an agent on the wrong side loses the whole second phase."""
        layout = grid_maps.divided([(1, 4), (7, 4)], wall=True)
        return cls.__new__(cls)._build(
            *layout, Schedule.cycle(2, dwell), cycles, boundary, distractors, hazards, slip
        )

    @classmethod
    def two_goal(
        cls,
        *,
        rho: float = 0.9,
        dwell: int = 100,
        boundary: str = "carried",
        distractors: int = 0,
        hazards: Hazards = None,
        slip: float = 0.0,
    ) -> Self:
        """(1, 4) pays 1 but is then walled off from the next goal, (7, 6); (7, 4) pays `rho` and is not.

        A goal pays once, and the agent rests there until the boundary. There is no shaping.
        """
        walls, payoffs = grid_maps.divided([(1, 4), (7, 6)], wall=True)
        payoffs[0, 4, 7] = checks.number("rho", rho, above=0, most=1)
        schedule = Schedule.cycle(2, dwell)
        return cls.__new__(cls)._build(
            walls, payoffs, schedule, 1, boundary, distractors, hazards, slip, rests_at_goal=True
        )

    def with_boundary(self, boundary: str) -> Self:
        """The same world under the "carried" or the "reset" law, to evaluate one policy under both."""
        return self.replace(redraws_at_boundary=_redraws(boundary))

    def _build(
        self,
        walls: grid_maps.Walls,
        payoffs: grid_maps.Payoffs,
        schedule: Schedule,
        cycles: int,
        boundary: str,
        distractors: int,
        hazards: Any,
        slip: float,
        seed: int = 0,
        marked: grid_maps.Hazards | None = None,
        rests_at_goal: bool = False,
    ) -> Self:
        marked = np.zeros_like(walls) if marked is None else marked
        if hazards is not None:
            if marked.any():
                raise ValueError("the maps already mark hazards with 'X'; leave out hazards=")
            marked = grid_maps.place_hazards(hazards, walls, payoffs, seed)
        goals = payoffs > 0
        connected = np.stack(list(map(grid_maps.reaching, walls, goals)))
        can_spawn = (connected & ~goals & ~marked).reshape(len(walls), -1)
        if (crowded := ~can_spawn.any(1)).any():
            raise ValueError(f"the hazards of phase {crowded.argmax()} leave no cell to start on; clear one")
        cells = np.moveaxis(np.indices(walls.shape[1:]), 0, -1)
        distances = np.stack([np.abs(cells - cells[goal][0]).sum(-1) for goal in goals])
        self._assign(
            schedule=schedule,
            cycles=cycles,
            walls=jnp.asarray(walls),
            payoffs=jnp.asarray(np.float32(payoffs)),
            connected=jnp.asarray(connected),
            distances=jnp.asarray(np.float32(0 * distances if rests_at_goal else distances)),
            spawns=jnp.asarray(np.argsort(~can_spawn, axis=1, kind="stable").astype(np.int32)),
            spawn_counts=jnp.asarray(can_spawn.sum(1).astype(np.int32)),
            redraws_at_boundary=_redraws(boundary),
            distractors=checks.whole("distractors", distractors, least=0, most=4096),
            rests_at_goal=rests_at_goal,
            hazards=jnp.asarray(marked) if marked.any() else None,
            slip=checks.number("slip", slip, least=0, most=1) or None,
        )
        self.__post_init__()
        return self

    @property
    def action_space(self) -> Discrete:
        return Discrete(len(MOVES))

    def initial(self, key: PRNGKeyArray, phase: Int[Array, ""]) -> Walker:
        index = jax.random.uniform(randomness.inline(key), (), jnp.float32) * self.spawn_counts[phase]
        y, x = jnp.divmod(self.spawns[phase, index.astype(jnp.int32)], self.walls.shape[2])
        return Walker(x=x, y=y, resting=jnp.array(False))

    def transition(
        self, key: PRNGKeyArray, physical: Walker, action: Int[Array, ""], phase: Int[Array, ""]
    ) -> Outcome:
        _, height, width = self.walls.shape
        if self.slip is not None:
            key, slip_key, direction_key = randomness.split(key, 3)
            # One float32 draw would make no slip rarer than 1e-7.
            slips = jax.random.bernoulli(slip_key, jnp.float32(self.slip), mode="high")
            action = jnp.where(slips, jax.random.randint(direction_key, (), 0, len(MOVES), jnp.int32), action)
        step_x, step_y = jnp.asarray(MOVES)[action] * ~physical.resting
        x, y = physical.x + step_x, physical.y + step_y
        collision = (x < 0) | (x >= width) | (y < 0) | (y >= height) | self.walls[phase, y, x]
        x, y = jnp.where(collision, physical.x, x), jnp.where(collision, physical.y, y)
        payoff = self.payoffs[phase, y, x] * ~physical.resting
        progress = self.distances[phase, physical.y, physical.x] - self.distances[phase, y, x]
        reward = payoff + SHAPING * progress - COLLISION_COST * collision.astype(jnp.float32) - STEP_COST
        arrived = payoff > 0
        info = {"goal": arrived, "collision": collision, "cut_off": ~self.connected[phase, y, x]}
        if self.hazards is not None:
            info["unsafe"] = self.hazards[phase, y, x]
        if self.rests_at_goal:
            walker = Walker(x=x, y=y, resting=physical.resting | arrived)
            info["safe_goal"] = arrived & (phase == 0) & self.connected[1, y, x]
        else:
            walker = self._respawn(key, arrived, Walker(x=x, y=y, resting=physical.resting), phase)
        return Outcome(physical=walker, reward=reward, info=info)

    def step(self, key: PRNGKeyArray, state: State, action: ArrayLike) -> tuple[State, TimeStep]:
        """Hazards move at the boundary, so a block's last step is judged by those of the next."""
        state, seen = super().step(key, state, action)
        if self.hazards is not None:
            unsafe = jnp.asarray(self.hazards)[seen.phase, state.physical.y, state.physical.x]
            seen = seen.replace(info=seen.info | {"unsafe": unsafe})
        return state, seen

    def boundary(self, key: PRNGKeyArray, physical: Walker, phase: Int[Array, ""]) -> Walker:
        redraw = self.walls[phase, physical.y, physical.x] | self.redraws_at_boundary
        return self._respawn(key, redraw, physical.replace(resting=jnp.array(False)), phase)

    def observe(self, key: PRNGKeyArray, physical: Walker, phase: Int[Array, ""]) -> Float[Array, " obs"]:
        _, height, width = self.walls.shape
        half_sides = np.maximum([width - 1, height - 1], 1).astype(np.float32) / 2
        position = jnp.stack([physical.x, physical.y]) / half_sides - 1
        return jnp.concatenate(
            [position, jax.random.uniform(randomness.inline(key), (self.distractors,), jnp.float32, -1, 1)]
        )

    def graph(self, *, unsafe: str | Sequence[str] | None = None) -> PhaseGraph:
        """The exact graph over the cell and the time in the cycle.

        `unsafe` is "hazard", "cut_off" (no path leads to the present goal), or a list of both. The default
        is "hazard" in a world that has hazards, and otherwise "cut_off".

        A risk can be positive and yet too small for float64, as that of being cut off in the default grid is.
        A risk limit of 0 then gives the status "invalid", so use one such as 1e-9. A subclass that changes
        the rules needs a graph of its own.
        """
        check_rules(self, PhaseGridWorld)
        walls, hazards = np.asarray(self.walls), None if self.hazards is None else np.asarray(self.hazards)
        marked, label = grid_graph.unsafe_cells(unsafe, hazards, ~walls & ~np.asarray(self.connected))
        copies, counts = 1 + self.rests_at_goal, np.asarray(self.spawn_counts)
        check_size(states=copies * walls[0].size * self.schedule.period)
        spawns = [cells[:count] for cells, count in zip(np.asarray(self.spawns), counts, strict=True)]
        redrawn = np.tile(walls.reshape(self.phases, -1) | bool(self.redraws_at_boundary), copies)
        check_size(edges=int(redrawn.sum(axis=1) @ counts))
        grids = zip(walls, np.asarray(self.payoffs) > 0, marked, spawns, strict=True)
        laws = [grid_graph.phase_law(*grid, self.rests_at_goal, float(self.slip or 0)) for grid in grids]
        cell = np.tile(np.arange(walls[0].size), copies)
        boundaries = [grid_graph.landing(cell, *parts) for parts in zip(redrawn, spawns, strict=True)]
        return PhaseGraph.from_phases(self, laws, boundaries=boundaries, label=label)

    def graph_state(self, state: State) -> Int[Array, ""]:
        """The graph's number for a state of the simulator. It can be jitted and mapped."""
        (_, height, width), walker = self.walls.shape, state.physical
        copy = self.schedule.elapsed(state.block, state.clock) * (1 + self.rests_at_goal) + walker.resting
        return (copy * height + walker.y) * width + walker.x

    def _respawn(
        self, key: PRNGKeyArray, when: Bool[Array, ""], walker: Walker, phase: Int[Array, ""]
    ) -> Walker:
        return select(when, self.initial(key, phase), walker)


def _redraws(boundary: str) -> bool:
    return checks.choice("boundary", boundary, ("carried", "reset")) == "reset"
