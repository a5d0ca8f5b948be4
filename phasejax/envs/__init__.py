"""Phase environments and games."""

from phasejax.envs.games import Bertrand, Chicken, Congestion, Gathering, MatrixGame, Pursuit, StagHunt
from phasejax.envs.gridworld import PhaseGridWorld
from phasejax.envs.haps import HAPS
from phasejax.envs.pendulum import PhasePendulum
from phasejax.envs.scripted import Matching, ScriptedOpponent

__all__ = [
    "HAPS",
    "Bertrand",
    "Chicken",
    "Congestion",
    "Gathering",
    "Matching",
    "MatrixGame",
    "PhaseGridWorld",
    "PhasePendulum",
    "Pursuit",
    "ScriptedOpponent",
    "StagHunt",
]
