"""Games with simultaneous moves, each a simulator and an exact graph."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from phasejax.envs.games.game import Game
from phasejax.envs.games.gathering import Gathering
from phasejax.envs.games.pursuit import Pursuit
from phasejax.envs.games.repeated import Bertrand, Chicken, Congestion, MatrixGame
from phasejax.envs.games.stag_hunt import StagHunt

GAMES: Mapping[str, Callable[..., Game]] = MappingProxyType(
    {game.__name__.lower(): game for game in (Bertrand, Chicken, Congestion, Gathering, StagHunt, Pursuit)}
)

__all__ = [
    "GAMES",
    "Bertrand",
    "Chicken",
    "Congestion",
    "Game",
    "Gathering",
    "MatrixGame",
    "Pursuit",
    "StagHunt",
]
