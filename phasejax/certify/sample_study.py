"""What a statistically valid set of kernels costs, over sample sizes and chances of missing the truth."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from phasejax.certify.ambiguity import BOUNDS, ambiguity_set
from phasejax.certify.solver import problem_of
from phasejax.core import checks
from phasejax.core.graph import Graph

_COLUMNS = ("radius", "demand", "width", "feasible", "coverage")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class AmbiguityStudy:
    """What `ambiguity_study` found. Each table has a line for each sample size, and a column for each δ."""

    samples: Int[np.ndarray, " samples"]
    """The draws from each row, in rising order."""
    deltas: Float[np.ndarray, " deltas"]
    radius: Float[np.ndarray, "samples deltas"]
    """The mean over the rows that have several successors."""
    demand: Float[np.ndarray, "samples deltas"]
    """The padded demand, averaged over the solved streams."""
    width: Float[np.ndarray, "samples deltas"]
    """What padding adds to the demand of the counts' own frequencies, averaged likewise."""
    feasible: Float[np.ndarray, "samples deltas"]
    """The share of the solved streams that are certified at `max_risk` − δ."""
    coverage: Float[np.ndarray, "samples deltas"]
    """The share of all streams whose set held the truth at this sample size and every smaller one."""
    exact_demand: float
    """The demand under the true probabilities."""
    max_risk: float
    streams: int
    solved: int

    def to_frame(self) -> Any:
        """A pandas table with a line for each sample size and δ."""
        import pandas as pd

        index = pd.MultiIndex.from_product([self.samples, self.deltas], names=["samples", "delta"])
        return pd.DataFrame({name: getattr(self, name).ravel() for name in _COLUMNS}, index).reset_index()

    def __str__(self) -> str:
        return (
            f"{self.to_frame().to_string(index=False, float_format='{:.4g}'.format)}\n"
            f"samples: draws from each row. The true kernel's demand is {self.exact_demand:.4g}.\n"
            f"feasible: share of {self.solved} solved streams certified at {self.max_risk:g} − delta.\n"
            f"coverage: share of {self.streams} streams whose sets have all held the true kernel."
        )


def ambiguity_study(
    graph: Graph,
    *,
    max_risk: float = 0.1,
    levels: ArrayLike | None = None,
    floor: int = 0,
    samples: Sequence[int] = (100, 10_000, 1_000_000),
    deltas: Sequence[float] = (0.001, 0.01, 0.05),
    bound: str = "union",
    streams: int = 100,
    solved: int = 3,
    seed: int = 0,
) -> AmbiguityStudy:
    """Estimate how much data a certificate needs, by sampling from a graph that is taken as true.

    The sets and their certificates see only the counts. `graph` is consulted afterwards, for the coverage.

    Args:
        graph: The true model.
        max_risk, levels, floor: As in `solve`.
        samples: The sample sizes to try, in draws from every row.
        deltas: The values of `delta` to try, each above 0 and at most `max_risk`.
        bound: As in `ambiguity_set`.
        streams: How many independent, growing streams of samples to draw.
        solved: How many of them to solve too, which takes longer than counting.
        seed: For the draws.

    Returns:
        The study, which prints as a table.

    Raises:
        ValueError: If `samples` or `deltas` is empty, or has an entry out of range.
    """
    max_risk, bound = (
        checks.number("max_risk", max_risk, least=0, most=1),
        checks.choice("bound", bound, BOUNDS),
    )
    budgets = sorted({checks.whole("each of samples", n, least=0, most=2**50) for n in np.ravel(samples)})
    chances = sorted({checks.number("each of deltas", d, above=0, most=max_risk) for d in np.ravel(deltas)})
    if not budgets or not chances:
        raise ValueError("samples and deltas must each list one value or more")
    streams = checks.whole("streams", streams, most=100_000)
    solved = min(checks.whole("solved", solved), streams)
    rng = np.random.default_rng(checks.whole("seed", seed, least=0))
    exact = problem_of(graph, max_risk, levels).certificates([0.0], [floor])[0][0]
    uncertain = np.diff(graph.row_start) > 1
    sums = {name: np.zeros((len(budgets), len(chances))) for name in _COLUMNS}
    for stream in range(streams):
        counts, covered = np.zeros(graph.num_edges, np.int64), np.ones(len(chances), bool)
        for line, more in enumerate(np.diff(budgets, prepend=0).tolist()):
            counts += _draw(rng, graph, more)
            sets = [ambiguity_set(graph, counts, delta=delta, bound=bound) for delta in chances]
            covered &= [each.covers(graph) for each in sets]
            sums["coverage"][line] += covered
            if stream < solved:
                radii: list[ArrayLike] = [0.0, *(each.radius for each in sets)]
                found = problem_of(sets[0].centre, max_risk, levels).certificates(radii, [floor])
                nominal, *demands = (c.demand if c.certificate_inductive else 1.0 for (c,) in found)
                sums["radius"][line] += [each.radius.sum() / max(uncertain.sum(), 1) for each in sets]
                sums["demand"][line] += demands
                sums["width"][line] += np.maximum(np.subtract(demands, nominal), 0)
                sums["feasible"][line] += np.less_equal(demands, [each.budget(max_risk) for each in sets])
    return AmbiguityStudy(
        samples=np.array(budgets),
        deltas=np.array(chances),
        **{name: total / (streams if name == "coverage" else solved) for name, total in sums.items()},
        exact_demand=exact.demand,
        max_risk=max_risk,
        streams=streams,
        solved=solved,
    )


def _draw(rng: np.random.Generator, graph: Graph, draws: int) -> Int[np.ndarray, " edges"]:
    """Edge counts of that many draws from each row. Rows of one width are drawn together."""
    counts, widths = np.zeros(graph.num_edges, np.int64), np.diff(graph.row_start)
    for width in np.unique(widths):
        edges = graph.row_start[:-1][widths == width, None] + np.arange(width)
        weights = graph.probability[edges]
        counts[edges] = rng.multinomial(draws, weights / weights.sum(axis=1, keepdims=True))
    return counts
