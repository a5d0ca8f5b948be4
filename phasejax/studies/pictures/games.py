"""The games. A heat map shows the bound for each place that the certified player could be in."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from phasejax.envs.games import Bertrand, Chicken, Congestion, Game, Gathering, MatrixGame, Pursuit, StagHunt
from phasejax.envs.games import numbering as numberings
from phasejax.envs.games.gathering import Orchard
from phasejax.envs.games.pursuit import Chase
from phasejax.envs.games.repeated import Round
from phasejax.envs.games.stag_hunt import Meadow
from phasejax.studies.pictures.board import (
    BLUE,
    GOLD,
    GREEN,
    INK,
    MOST_LABELLED,
    PLAYER_COLORS,
    Risks,
    board,
    legend,
    pieces,
)

_MOVES = ("left", "right", "up", "down", "stay")
_ACTION_NAMES = {
    Bertrand: ("High", "Low"),
    Chicken: ("Swerve", "Straight"),
    Congestion: ("road A", "road B"),
    Gathering: (*_MOVES, "zap"),
    Pursuit: _MOVES,
    StagHunt: _MOVES,
}


def action_names(env: Any) -> list[str]:
    names = next((names for kind, names in _ACTION_NAMES.items() if isinstance(env, kind)), None)
    return list(names or map(str, range(env.action_space.n)))


def pursuit(game: Pursuit, axes: Axes, chase: Chase, risks: Risks) -> None:
    rows, columns = game.size
    board(axes, rows, columns, risks)
    pieces(axes, [(0, columns - 1), (rows - 1, columns - 1)], "*", GREEN, "exit", size=0.6)
    _players(axes, chase.players, ("evader", "pursuer"))
    if chase.captured:
        pieces(axes, chase.players[0], "X", INK, "captured", size=0.35)
    legend(axes)


def gathering(game: Gathering, axes: Axes, orchard: Orchard, risks: Risks) -> None:
    rows, columns = game.size
    board(axes, rows, columns, risks)
    for (row, column), color in zip(game._homes, PLAYER_COLORS, strict=True):
        axes.add_patch(Rectangle((column - 0.47, row - 0.47), 0.94, 0.94, fill=False, color=color, ls="--"))
    trees = np.array([(0, columns // 2), (rows - 1, columns // 2)])
    pieces(axes, trees[orchard.apples == 1], "h", GREEN, "apple", size=0.4)
    _players(axes, orchard.players)
    pieces(axes, orchard.players[orchard.hit == 1], "X", INK, "hit", size=0.35)
    legend(axes)


def stag_hunt(game: StagHunt, axes: Axes, meadow: Meadow, risks: Risks) -> None:
    board(axes, *game.size, risks)
    pieces(axes, meadow.plant, "h", GREEN, "plant", size=0.35)
    pieces(axes, meadow.stag, "D", GOLD, "stag", size=0.42)
    _players(axes, meadow.players)
    legend(axes)


def matrix(game: MatrixGame, axes: Axes, last: Round, risks: Risks) -> None:
    count, (played, action) = game.actions, last
    board(axes, count, count, risks)
    if count <= MOST_LABELLED // 2:
        for row, column in np.ndindex(count, count):
            text = "{:.3g}, {:.3g}".format(*game.payoffs[row, column])
            color = "white" if risks is not None and risks[row, column] > 0.4 else INK
            axes.text(column, row, text, ha="center", va="center", color=color, fontsize=4 + 24 / count)
        axes.set_xticks(range(count), action_names(game))
        axes.set_yticks(range(count), action_names(game), rotation=90, va="center")
    pieces(axes, np.argwhere(game.unsafe) - 0.3, "X", INK, "unsafe", size=0.15)
    if played:
        corner = (float(action[1]) - 0.48, float(action[0]) - 0.48)
        axes.add_patch(Rectangle(corner, 0.96, 0.96, fill=False, color=BLUE, lw=3, label="last round"))
    axes.set(ylabel="player 0", xlabel="player 1")
    legend(axes)


def congestion(game: Congestion, axes: Axes, last: Round, risks: Risks) -> None:
    played, road = last
    board(axes, 2, 1, risks)
    axes.set_aspect(0.4)
    labels = action_names(game)
    if played:
        loads = np.bincount(road, minlength=2)
        labels = [f"{name}: load {load}" for name, load in zip(labels, loads, strict=True)]
        labels[0] += ", jam" * int(loads[0] >= game.jam_load)
        places, size = np.linspace(-0.5, 0.5, game.players + 2)[1:-1], min(26, 220 / game.players)
        axes.plot(places, road, "o", color=BLUE, markersize=size, markeredgecolor="white", label="drivers")
        for player, place in enumerate(places):
            style: dict[str, Any] = {"color": "white", "fontsize": size / 2, "ha": "center", "va": "center"}
            axes.text(place, float(road[player]), str(player), **style)
        legend(axes)
    axes.set_yticks((0, 1), labels, rotation=90, va="center", multialignment="center")


def heat(game: Game, position: Any, player: int, bound: Float[np.ndarray, " states"]) -> Risks:
    """The bound with `player` moved to each cell and all else as it is; in a matrix, after each round."""
    places: list[Any]
    if isinstance(game, MatrixGame):
        shape = (game.actions, game.actions)
        places = [(1, np.array(joint)) for joint in np.ndindex(shape)]
    elif isinstance(game, Congestion):
        shape = (2, 1)
        places = [(1, np.where(np.arange(game.players) == player, road, position[1])) for road in (0, 1)]
        if not position[0]:
            return None
    elif isinstance(game, Pursuit | Gathering | StagHunt):
        shape = game.size
        places = [_moved(position, player, cell) for cell in np.ndindex(shape)]
    else:
        return None
    states = np.asarray(_numbers(game, jax.tree.map(lambda *leaves: np.array(leaves, np.int32), *places)))
    return np.where(states >= 0, bound[states], np.nan).reshape(shape)


def _moved(position: Any, player: int, cell: tuple[int, ...]) -> Any:
    players: Any = np.array(position.players)
    if tuple(players[player]) == cell:
        return position
    players[player] = cell
    if isinstance(position, Chase):
        return position._replace(players=players, captured=(players[0] == players[1]).all())
    if isinstance(position, Orchard):
        return position._replace(players=players, hit=position.hit * (np.arange(2) != player))
    return position._replace(players=players)


@jax.jit
def _numbers(game: Game, positions: Any) -> Int[Array, " places"]:
    return jax.vmap(lambda position: numberings.of(game).number(game, position))(positions)


def _players(axes: Axes, cells: Any, names: tuple[str, str] = ("player 0", "player 1")) -> None:
    cells = np.asarray(cells, float)
    if (cells[0] == cells[1]).all():
        cells[:, 1] += (-0.18, 0.18)
    for cell, marker, color, name in zip(cells, "os", PLAYER_COLORS, names, strict=True):
        pieces(axes, cell, marker, color, name, size=0.38)
