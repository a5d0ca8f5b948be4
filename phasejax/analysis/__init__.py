"""Statistics on returns and transitions, from any source. Only the diagnostics of trained runs need JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from phasejax.analysis.shifts.dynamics import DynamicsShift, dynamics_shift
from phasejax.analysis.shifts.equivalence import Recovery, recovery
from phasejax.analysis.shifts.logs import Log, read_log
from phasejax.analysis.shifts.replay import Staleness, staleness
from phasejax.analysis.shifts.sliding import Scan, scan
from phasejax.analysis.shifts.transitions import Transitions

__all__ = [
    "DynamicsShift",
    "Log",
    "Recovery",
    "Scan",
    "Staleness",
    "Transitions",
    "dynamics_shift",
    "read_log",
    "recovery",
    "scan",
    "staleness",
]

_DIAGNOSTICS = {
    "ages": ("RewardByAge", "reward_by_age"),
    "budgets": ("SampleThreshold", "sample_threshold"),
    "decomposition": ("Decomposition", "decompose"),
    "explanation": ("Explanation", "explain"),
    "gating": ("gate", "ungate"),
    "gradients": ("GradientGeometry", "gradient_geometry"),
    "handoffs": ("HandoffThreshold", "Intervention", "boundary_intervention", "handoff_threshold"),
    "recovery": ("RecoveryTime", "recovery_time"),
    "settled": ("Heterogeneity", "LearningGaps", "heterogeneity", "learning_gaps"),
    "yardsticks": ("Yardstick", "yardstick"),
}
_MODULE_OF = {name: f"regimes.{module}" for module, names in _DIAGNOSTICS.items() for name in names}
_MODULE_OF |= dict.fromkeys(("Audit", "audit"), "shields.audits")
_MODULE_OF |= dict.fromkeys(("Safety", "safety"), "shields.safety")
__all__ += sorted(_MODULE_OF)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _MODULE_OF:
            return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
