"""Phase environments and games."""

from phasejax.envs.gridworld import PhaseGridWorld
from phasejax.envs.haps import HAPS
from phasejax.envs.pendulum import PhasePendulum

__all__ = ["HAPS", "PhaseGridWorld", "PhasePendulum"]
