"""Reinforcement learning in a world that changes.

The public names are those below, and those that `envs`, `certify` and `analysis` export. They load on
first use, so that importing the package is quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

_SUBPACKAGES = ("analysis", "certify", "envs")
_EXPORTS = {
    "agents.architectures": ("Multihead", "Multipolicy", "Shared"),
    "agents.evaluation": ("Evaluation", "evaluate"),
    "agents.methods.coordinated": ("Coordinated",),
    "agents.methods.handoff": ("HandoffAware",),
    "agents.methods.lagrangian": ("Lagrangian",),
    "agents.methods.surgery": ("CAGrad", "PCGrad"),
    "agents.methods.teaching": ("Distilled", "TeacherKL"),
    "agents.methods.warm_start": ("WarmStart",),
    "agents.policy": ("Policy",),
    "agents.run": ("Run",),
    "agents.session": ("Metrics",),
    "agents.settings": ("PPO",),
    "agents.training": ("make_train", "train"),
    "studies.comparison": ("Study", "compare"),
    "studies.sweeping": ("sweep",),
    "studies.piloting": ("Pilot", "pilot"),
    "studies.calibration": ("calibrate",),
    "analysis.paired": ("Difference",),
    "certify.runtime.admission": ("shield",),
    "core.conformance": ("check_env",),
    "core.environment": ("Environment", "Outcome", "State", "TimeStep"),
    "core.pytree": ("static",),
    "core.schedule": ("Schedule",),
    "core.spaces": ("Box", "Discrete", "MultiDiscrete"),
    "analysis.shifts.means": ("Shift", "shift"),
    "studies.shifts.experiments": ("shift_experiment",),
    "studies.shifts.playing": ("play",),
    "studies.shields.campaign": ("shield_campaign",),
    "studies.shields.learned": ("LearnedShield",),
    "studies.pictures.scene": ("draw",),
    "studies.pictures.animation": ("Animation", "animate"),
    "studies.storage": ("load", "save"),
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted([*_SUBPACKAGES, *_MODULE_OF])

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"{__name__}.{name}")
        if name in _MODULE_OF:
            return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
