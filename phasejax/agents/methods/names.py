"""The lower-case name of every architecture and method, as `compare` and the command line take them."""

from phasejax.agents.architectures import Architecture, defaults
from phasejax.agents.methods.coordinated import Coordinated
from phasejax.agents.methods.handoff import HandoffAware
from phasejax.agents.methods.surgery import CAGrad, PCGrad
from phasejax.agents.methods.teaching import Distilled, TeacherKL
from phasejax.agents.methods.warm_start import WarmStart

NAMED: dict[str, Architecture] = {
    **defaults(),
    "coordinated": Coordinated(),
    "warmstart": WarmStart(),
    "handoffaware": HandoffAware(),
    "handoffwarm": HandoffAware(warm_start=True),
    "pcgrad": PCGrad(),
    "cagrad": CAGrad(),
    "distilled": Distilled(),
    "teacherkl": TeacherKL(),
}
