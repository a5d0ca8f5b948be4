"""Sound bounds on the probability of ever reaching an unsafe state, and an independent check of them."""

from phasejax.certify.certificate import Certificate
from phasejax.certify.robustness import Margin, PureAgainstMixed, margin, pure_against_mixed
from phasejax.certify.solver import solve, solve_batch
from phasejax.certify.validator import Validation, validate
from phasejax.core.graph import Graph

__all__ = [
    "Certificate",
    "Graph",
    "Margin",
    "PureAgainstMixed",
    "Validation",
    "margin",
    "pure_against_mixed",
    "solve",
    "solve_batch",
    "validate",
]
