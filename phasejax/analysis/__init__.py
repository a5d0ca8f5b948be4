"""Statistics on returns and transitions, from any source. Nothing here needs JAX."""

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
