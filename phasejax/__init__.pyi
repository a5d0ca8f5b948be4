from . import analysis, certify, envs
from .agents.architectures import Multihead, Multipolicy, Shared
from .agents.evaluation import Evaluation, evaluate
from .agents.methods.coordinated import Coordinated
from .agents.methods.handoff import HandoffAware
from .agents.methods.lagrangian import Lagrangian
from .agents.methods.surgery import CAGrad, PCGrad
from .agents.methods.teaching import Distilled, TeacherKL
from .agents.methods.warm_start import WarmStart
from .agents.policy import Policy
from .agents.run import Run
from .agents.session import Metrics
from .agents.settings import PPO
from .agents.training import make_train, train
from .analysis.paired import Difference
from .analysis.shifts.means import Shift, shift
from .certify.runtime.admission import shield
from .core.conformance import check_env
from .core.environment import Environment, Outcome, State, TimeStep
from .core.pytree import static
from .core.schedule import Schedule
from .core.spaces import Box, Discrete, MultiDiscrete
from .studies.calibration import calibrate
from .studies.comparison import Study, compare
from .studies.paper.reproduction import reproduce
from .studies.paper.results import Reproduction
from .studies.pictures.animation import Animation, animate
from .studies.pictures.scene import draw
from .studies.piloting import Pilot, pilot
from .studies.shields.campaign import shield_campaign
from .studies.shields.learned import LearnedShield
from .studies.shifts.experiments import shift_experiment
from .studies.shifts.playing import play
from .studies.storage import load, save
from .studies.sweeping import sweep

__all__ = [
    "PPO",
    "Animation",
    "Box",
    "CAGrad",
    "Coordinated",
    "Difference",
    "Discrete",
    "Distilled",
    "Environment",
    "Evaluation",
    "HandoffAware",
    "Lagrangian",
    "LearnedShield",
    "Metrics",
    "MultiDiscrete",
    "Multihead",
    "Multipolicy",
    "Outcome",
    "PCGrad",
    "Pilot",
    "Policy",
    "Reproduction",
    "Run",
    "Schedule",
    "Shared",
    "Shift",
    "State",
    "Study",
    "TeacherKL",
    "TimeStep",
    "WarmStart",
    "analysis",
    "animate",
    "calibrate",
    "certify",
    "check_env",
    "compare",
    "draw",
    "envs",
    "evaluate",
    "load",
    "make_train",
    "pilot",
    "play",
    "reproduce",
    "save",
    "shield",
    "shield_campaign",
    "shift",
    "shift_experiment",
    "static",
    "sweep",
    "train",
]
