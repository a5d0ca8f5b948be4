"""The three phase environments. Each function takes arrays that are on the host."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Circle, Rectangle

from phasejax.envs import haps, haps_demand
from phasejax.envs.gridworld import PhaseGridWorld, Walker
from phasejax.envs.pendulum import PhasePendulum, Swing
from phasejax.studies.pictures.board import BLUE, GOLD, GREEN, GREY, INK, ORANGE, board, legend, pieces


def pendulum(env: PhasePendulum, axes: Axes, swing: Swing, phase: int) -> None:
    # As in Gymnasium, a positive angle is anticlockwise from upright.
    angles = np.append(env.targets, swing.angle)
    x, y = -np.sin(angles), np.cos(angles)
    axes.add_patch(Circle((0, 0), 1, fill=False, color=GREY))
    axes.plot([0, x[-1]], [0, y[-1]], color=BLUE, linewidth=9, solid_capstyle="round", label="pendulum")
    axes.plot([0, 1.12 * x[phase]], [0, 1.12 * y[phase]], "--", color=GOLD, zorder=1)
    axes.plot(1.12 * x[phase], 1.12 * y[phase], "*", color=GOLD, markersize=20, zorder=3, label="target")
    axes.plot(1.12 * x[:-1], 1.12 * y[:-1], "o", color=GREY, label="other phases' targets")
    axes.plot(0, 0, "o", color=INK)
    axes.set(xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect="equal")
    axes.set_axis_off()
    legend(axes)


def grid_world(env: PhaseGridWorld, axes: Axes, walker: Walker, phase: int) -> None:
    walls, payoffs = np.asarray(env.walls[phase]), np.asarray(env.payoffs[phase])
    cut_off = ~walls & ~np.asarray(env.connected[phase])
    axes.imshow(cut_off + 2 * walls, cmap=ListedColormap(["white", "#e6e6e6", INK]), vmin=0, vmax=2)
    board(axes, *walls.shape)
    if env.hazards is not None:
        pieces(axes, np.argwhere(env.hazards[phase]), "X", ORANGE, "hazard", size=0.7)
    goals = np.argwhere(payoffs > 0)
    pieces(axes, goals, "*", GOLD, "goal", size=0.9)
    for row, column in goals if len(goals) > 1 else ():
        axes.text(column, row + 0.5, f"pays {payoffs[row, column]:.3g}", ha="center", va="top", fontsize=8)
    pieces(axes, (walker.y, walker.x), "o", BLUE, "agent", size=0.6)
    for cells, color, label in ((walls, INK, "wall"), (cut_off, "#e6e6e6", "cut off")):
        if cells.any():
            pieces(axes, [], "s", color, label)
    legend(axes)


def platforms(env: haps.HAPS, axes: Axes, sky: haps.Sky, phase: int) -> None:
    side = haps.CELL * haps_demand.GRID
    for index, cell in enumerate(env.hotspots[phase]):
        corner, label = (haps.CELL * cell[0], haps.CELL * cell[1]), None if index else "hotspot"
        axes.add_patch(Rectangle(corner, haps.CELL, haps.CELL, color=GOLD, alpha=0.2, lw=0, label=label))
    users = np.stack([sky.user_x, sky.user_y], 1)[np.asarray(sky.user_steps_left) > 0]
    centres, radii = np.asarray(sky.positions[:, :2]), haps.RADIUS_PER_ALTITUDE * sky.positions[:, 2]
    over = (np.linalg.norm(users[:, None] - centres, axis=-1) <= radii).sum(1)
    for chosen, color, label in (
        (over == 0, "0.6", "uncovered"),
        (over == 1, GREEN, "covered"),
        (over > 1, ORANGE, "covered twice"),
    ):
        axes.plot(*users[chosen].T, ".", color=color, markersize=3, label=label)
    for centre, radius in zip(centres, radii, strict=True):
        axes.add_patch(Circle(tuple(centre), float(radius), facecolor=(BLUE, 0.1), edgecolor=BLUE, zorder=3))
    axes.plot(*centres.T, "^", color=BLUE, markersize=8, markeredgecolor="white", zorder=4)
    ticks = np.linspace(0, side, haps_demand.GRID + 1)
    axes.set(xlim=(0, side), ylim=(0, side), xticks=ticks, yticks=ticks, aspect="equal")
    axes.set_xlabel(f"km; {int(sky.served.sum()):,} of {len(users):,} users served", fontsize=9)
    axes.tick_params(labelsize=8)
    legend(axes)
