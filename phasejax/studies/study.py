"""The result of `compare`: scores, paired differences, a recommendation and a verdict."""

import csv
import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from phasejax.agents.architectures import Multipolicy, Shared
from phasejax.agents.evaluation import Evaluation
from phasejax.agents.run import Run
from phasejax.core import checks, markup
from phasejax.core.markup import text_table
from phasejax.core.paths import local
from phasejax.core.schedule import label
from phasejax.core.statistics import p_text
from phasejax.studies.diagnostics.ages import RewardByAge
from phasejax.studies.diagnostics.explanation import ONE_PHASE, Explanation
from phasejax.studies.diagnostics.results import seed_mean
from phasejax.studies.diagnostics.yardsticks import Yardstick
from phasejax.studies.paired import Difference, Scores, between, is_tied
from phasejax.studies.ranking import Ranking
from phasejax.studies.told import Told
from phasejax.studies.tuning import Tuning, in_words

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from phasejax.studies.study_plot import Chart

UNEXPLAINED = "no explanation"
"""The entry of `settings` that says why a simulator or a random schedule allows none."""
_VERDICTS = {1: "specialise", -1: "share", 0: "undecided"}
_POOR = 0.5
_MOST_NAMED = 32
"""Phases in a printed table or a panel."""
_NOT_TEXT = re.compile(r"[\t\r\n]|\s*[-=+@＝＋－＠]|\s*[.\d][-+\d\s.,:/%eE]*$")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Study(markup.Result):
    """Architectures trained with the same seeds and steps, and evaluated on the same episodes.

    A seed that diverged is left out of its pairs, and an architecture with fewer than two scores is not
    `tied` while another has two. Where all n seeds give exactly the same difference, `tied` takes its
    one-sided chance to be 4⁻ⁿ, so three seeds decide at `alpha=0.05`. Between two baselines, two seeds do.

    The text warns if no trained policy leads a random policy and a constant action, either significantly or
    with every seed. The constant action is the best, with the first seed, of up to 16 that have every entry
    at the same place in its range; for a `Box` these are five levels and 0. Where the mask forbids it, a
    random legal action stands in. Neither is a contender unless you add it as a baseline.

    The verdict sets the `Multipolicy` labelled "multipolicy" against the `Shared` labelled "shared", or else
    the first of each. A method such as `WarmStart` counts as neither, and without both the verdict is
    "undecided".
    """

    runs: dict[str, Run]
    """Each trained architecture's, by its label. A baseline has none."""
    evaluations: dict[str, Evaluation]
    """Of the runs, and then of the baselines."""
    environment: str
    """A short description."""
    alpha: float
    by_age: dict[str, RewardByAge] = field(default_factory=dict)
    """Each architecture's reward by phase age. Like the next two, it is left out by `explain=False`."""
    explanation: Explanation | None = None
    """Why the verdict is what it is. It needs both a Shared and a Multipolicy."""
    yardstick: Yardstick | None = None
    """What can be had at best, where the environment has such a figure."""
    settings: dict[str, str] | None = None
    """The environment's fields and the manner of evaluation, in short, as `report` lists them."""
    held_out: str | None = None
    """A short description of `eval_env`, if the scores were taken there."""
    tuning: Tuning | None = None
    """With `tune`: the `trials`, their `scores`, the winners' `settings`, and its cost in `steps`."""
    trivial: dict[str, Scores] | None = None
    """The scores of a random policy and of the best constant action that was tried."""
    phase_names: tuple[str, ...] | None = None
    told: Told | None = None
    """On a hidden schedule: the `run`, `evaluation` and `scores` of a policy that is told the phase.

    It is no contender, and so is not in `runs`, `scores` or `tied`.
    """

    @property
    def seeds(self) -> tuple[int, ...]:
        return next(iter(self.runs.values())).seeds or ()

    @property
    def steps(self) -> dict[str, int]:
        return {name: run.steps for name, run in self.runs.items()}

    @property
    def scores(self) -> dict[str, Float[np.ndarray, " seeds"]]:
        """The final reward a step of each architecture and baseline; NaN for a seed that diverged."""
        return {name: np.asarray(result.reward_per_step, float) for name, result in self.evaluations.items()}

    @property
    def diverged(self) -> dict[str, list[int]]:
        """The seeds that have no score, for each architecture that has any such."""
        lost = {
            name: np.compress(~np.isfinite(scores), self.seeds).tolist()
            for name, scores in self.scores.items()
        }
        return {name: seeds for name, seeds in lost.items() if seeds}

    @property
    def tied(self) -> tuple[str, ...]:
        """The architectures and baselines that are not significantly worse than another, simplest first.

        With normal scores, it leaves out the true best at most `alpha` of the time.
        """
        return self._ranking.tied

    @property
    def recommendation(self) -> str | None:
        """The simplest of `tied`: a baseline, Shared, Multihead, Multipolicy, or else the highest mean.

        Of two that differ in it, the one without a memory is the simpler.

        None only if every run diverged and there is no baseline.
        """
        return next(iter(self.tied), None)

    @property
    def best(self) -> str | None:
        """The architecture with the highest mean, and never a baseline; None only if every run diverged."""
        means = {name: own[np.isfinite(own)] for name, own in self.scores.items() if name in self.runs}
        return max(
            (name for name in means if len(means[name])), key=lambda name: means[name].mean(), default=None
        )

    @property
    def baseline(self) -> str:
        """What `differences` are taken against: the shared policy, or else the first architecture.

        It is not one of the `baselines` that `compare` was given.
        """
        return _named(self.runs, "shared", Shared) or next(iter(self.runs))

    @property
    def differences(self) -> dict[str, Difference]:
        others = (name for name in self.evaluations if name != self.baseline)
        return {name: self.difference(name, self.baseline) for name in others}

    @property
    def verdict(self) -> str:
        """One of "share", "specialise" and "undecided", from the interval of Multipolicy minus Shared.

        A single phase is never told to specialise.
        """
        sign = self._contrast.sign if self._contrast else 0
        return _VERDICTS[min(sign, 0) if self._one_phase else sign]

    @property
    def seeds_needed(self) -> int | None:
        """For an undecided verdict, an estimate of the seeds that would decide it, if one can be made."""
        return self._contrast.seeds_needed if self._contrast and not self._one_phase else None

    @property
    def sensor_worth(self) -> Difference | None:
        """On a hidden schedule: `told` minus the architecture or baseline with the highest mean."""
        if self.told is None or self._leader is None:
            return None
        return between(self.told.scores, self.scores[self._leader], self.alpha)

    def difference(self, first: str, second: str) -> Difference:
        """`first` minus `second`, paired by seed."""
        first, second = (checks.choice("architecture", name, self.evaluations) for name in (first, second))
        return between(self.scores[first], self.scores[second], self.alpha)

    def to_frame(self, *, curves: bool = False) -> "DataFrame":
        """A row for each label and seed; with `curves`, for each evaluation during training too.

        A baseline has 0 steps. With an `eval_env`, the column "held_out" marks the rows that come from it.
        """
        import pandas

        rows: list[tuple[Any, ...]] = []
        for name, scores in self.scores.items():
            run = self.runs.get(name)
            # Without an eval_env, the curve ends in the final score.
            points = run.curve_steps[: None if self.held_out else -1] if run and curves else ()
            for at, seed in enumerate(self.seeds):
                lost, curve = (bool(run.diverged[at]), run.curve[at]) if run else (False, ())
                for steps, score in zip(points, curve, strict=False):
                    rows.append((name, seed, steps, float(score), lost, False))
                rows.append((name, seed, run.steps if run else 0, scores[at], lost, True))
        columns = ["architecture", "seed", "steps", "reward_per_step", "diverged", "held_out"]
        return pandas.DataFrame(rows, columns=columns)[columns if self.held_out else columns[:-1]]

    def to_csv(self, path: str | os.PathLike[str], *, curves: bool = False) -> None:
        """Write `to_frame`. A label that a spreadsheet would run, or read as a number, gets a ' in front.

        The file is in UTF-8, with a byte-order mark.
        """
        frame = self.to_frame(curves=curves)
        frame["architecture"] = ["'" * bool(_NOT_TEXT.match(name)) + name for name in frame["architecture"]]
        # Without the byte-order mark, Excel does not take the file for UTF-8.
        target = local(path) if isinstance(path, str | os.PathLike) else path
        frame.to_csv(target, index=False, encoding="utf-8-sig", quoting=csv.QUOTE_NONNUMERIC)

    def plot(self, path: Any = None) -> "Figure":
        """Learning curves, final scores, and reward by phase age and by named phase. `path` saves it too.

        Labels of over 28 characters are shortened. Named phases are shown if there are at most 32.
        """
        figure = self._chart().draw(
            "curves", "finals", *["phases"] * self._shows_phases, *["ages"] * bool(self.by_age)
        )
        figure.suptitle(f"{self.environment}. Recommendation: {self.recommendation}", parse_math=False)
        return figure.saved(path, dpi=150)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page: the recommendation, the scores, curves and the settings."""
        from phasejax.studies.study_page import image, page, training

        scores, chart = self.scores, self._chart()
        by_seed = ([score if np.isfinite(score) else "diverged" for score in own] for own in scores.values())
        common = [
            ("environment", self.environment),
            *(self.settings or {}).items(),
            ("seeds", ", ".join(map(str, self.seeds))),
            ("evaluation episodes", np.shape(next(iter(self.evaluations.values())).episode_lengths)[-1]),
            ("alpha", self.alpha),
        ]
        unmeasured = "It was not measured. Call compare on the whole schedule, with explain=True."
        sections = {
            "Scores": markup.table(*self._table())
            + markup.paragraphs(*self._divergences(), *self._against_yardstick()),
            "The hidden phase" if self.told else "One policy, or one for each phase": markup.paragraphs(
                *self._findings()
            ),
            "Learning curves": image(chart.draw("curves", "finals"), "Learning curves and final scores"),
            "Reward by phase age": image(chart.draw("ages"), "Reward by phase age")
            if self.by_age
            else markup.paragraphs(unmeasured),
            "Reward a step, by phase": markup.table(*self._phase_table()),
            "Reward a step, by seed": markup.table(["seed", *scores], zip(self.seeds, *by_seed, strict=True)),
            "Tuning": markup.paragraphs(*self._tuned()) + markup.table(*self.tuning._table())
            if self.tuning
            else "",
            "Settings": markup.table((), common) + training(self.runs),
        }
        html = page(f"{self.environment}: {self.recommendation}", self._heading(), self._advice(), sections)
        local(path).write_text(html, encoding="utf-8")

    def _chart(self) -> "Chart":
        from phasejax.studies.study_plot import Chart

        return Chart(
            runs=self.runs,
            scores=self.scores,
            by_phase=self._by_phase(),
            by_age=self.by_age,
            phase_names=self.phase_names,
            explanation=self.explanation,
            yardstick=self.yardstick,
            held_out=self.held_out is not None,
            told=None if self.told is None else self.told.scores,
        )

    def __str__(self) -> str:
        tables = "\n\n".join(text_table(*table) for table in self._tables())
        return "\n".join([*self._advice(), "", self._heading(), tables, "", *self._notes()])

    def _repr_html_(self) -> str:
        tables = "".join(markup.table(*table) for table in self._tables())
        return (
            markup.paragraphs(*self._advice(), self._heading()) + tables + markup.paragraphs(*self._notes())
        )

    def _advice(self) -> list[str]:
        ranking = self._ranking
        lost = self.diverged.get(self.recommendation or "")
        caveat = f" It diverged with {len(lost)} of {len(self.seeds)} seeds." if lost else ""
        return [ranking.advice() + caveat, *ranking.warnings(self.trivial or {})]

    def _notes(self) -> list[str]:
        about_scores = [*self._divergences(), *self._tuned()]
        return [*about_scores, *self._findings(), *self._against_yardstick()]

    def _findings(self) -> list[str]:
        detectors = [f"{name}: {each.detection}" for name, each in self.evaluations.items() if each.detection]
        if self.told is not None:
            return [*detectors, self.told.in_words(self._leader, self.sensor_worth)]
        return [*detectors, self._conclusion(), *self._explanation()]

    def _heading(self) -> str:
        budgets = " to ".join(
            f"{steps:,}" for steps in sorted({min(self.steps.values()), max(self.steps.values())})
        )
        seeds = f"{len(self.seeds)} seed{'s' * (len(self.seeds) > 1)} of {budgets} steps"
        other = "" if self.held_out == self.environment else f" ({self.held_out})"
        return f"{self.environment}; {seeds}" + f"; scored on held-out episodes{other}" * bool(self.held_out)

    def _tables(self) -> list[tuple[list[str], list[list[Any]]]]:
        return [self._table(), *([self._phase_table()] if self._shows_phases else [])]

    def _table(self) -> tuple[list[str], list[list[str]]]:
        against = f"minus {self.baseline} [{100 * (1 - self.alpha):g}% interval]"
        rows, differences, ranking = [], self.differences, self._ranking
        for name, scores in self.scores.items():
            whole = scores[np.isfinite(scores)]
            figures = [f"{take(whole):.4g}" if len(whole) else "-" for take in (np.mean, np.min, np.max)]
            standing = ranking.standing(name) + " (baseline)" * (name not in self.runs)
            rows.append([name, *figures, str(differences.get(name, "")), standing])
        return ["architecture", "reward/step", "worst seed", "best seed", against, "standing"], rows

    def _phase_table(self) -> tuple[list[str], list[list[Any]]]:
        means = {name: seed_mean(own) for name, own in self._by_phase().items()}
        rows = enumerate(zip(*means.values(), strict=True))
        return ["reward/step in", *means], [[label(self.phase_names, phase), *row] for phase, row in rows]

    def _by_phase(self) -> dict[str, Float[np.ndarray, "seeds phases"]]:
        return {name: np.asarray(each.reward_by_phase, float) for name, each in self.evaluations.items()}

    def _tuned(self) -> list[str]:
        if self.tuning is None:
            return []
        count, final = len(self.tuning.trials), sum(self.steps.values()) * len(self.seeds)
        return [
            f"Tuning gave each architecture the same {count} trial{'s' * (count > 1)}, and cost "
            f"{self.tuning.steps:,} steps on top of the final {final:,}. "
            "The winners, retrained on fresh seeds:",
            *(f"  {name}: {in_words(trial)}" for name, trial in self.tuning.settings.items()),
        ]

    def _divergences(self) -> list[str]:
        return [
            f"{name} diverged with seed {', '.join(map(str, seeds))}, left out above."
            for name, seeds in self.diverged.items()
        ]

    def _conclusion(self) -> str:
        pair = contenders(self.runs) if len(self.evaluations) > 2 else None
        scope = f" This is only about {pair[1]} and {pair[0]}." if pair else ""
        return f"Verdict: {self.verdict}. {self._reason()}{scope}"

    def _explanation(self) -> list[str]:
        if reason := (self.settings or {}).get(UNEXPLAINED):
            return [f"The cause was not measured: {reason}."]
        return str(self.explanation).splitlines() if self.explanation else []

    def _against_yardstick(self) -> list[str]:
        if self.yardstick is None:
            return []
        shares = {
            name: float(self.yardstick.share(seed_mean(scores))) for name, scores in self.scores.items()
        }
        shares = {name: share for name, share in shares.items() if np.isfinite(share)}
        if not shares:
            return [str(self.yardstick)]
        listed = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
        trained = max((share for name, share in shares.items() if name in self.runs), default=1)
        poor = " Every architecture is far from it." * (trained < _POOR)
        return [f"{self.yardstick} Shares of the {self.yardstick.name}: {listed}.{poor}"]

    def _reason(self) -> str:
        contrast = self._contrast
        if contrast is None:
            return "A verdict needs both a Shared and a Multipolicy."
        if self._one_phase:
            return f"{ONE_PHASE} Any difference comes from the networks and their inputs."
        if contrast.interval is None or contrast.p_value is None:
            return "An interval needs at least two whole pairs of seeds."
        if contrast.sign:
            leader = "Specialists lead" if contrast.sign > 0 else "The shared policy leads"
            return f"{leader} by {abs(contrast.mean):.3g} a step ({p_text(contrast.p_value)})."
        if is_tied(contrast) and contrast.mean:
            return (
                f"All {contrast.seeds} seeds give the same difference, as so few can by luck "
                f"({p_text(contrast.p_value)}). "
                f"If they keep agreeing, {contrast.seeds_needed} seeds would decide it."
            )
        if contrast.seeds_needed is None:
            return "The two are so alike that no practical number of seeds would part them."
        return f"If the difference is as measured, about {contrast.seeds_needed:,} seeds would decide it."

    @property
    def _ranking(self) -> Ranking:
        return Ranking(self.scores, {name: run.architecture for name, run in self.runs.items()}, self.alpha)

    @property
    def _leader(self) -> str | None:
        means = self._ranking.means
        return max(means, key=means.__getitem__, default=None)

    @property
    def _shows_phases(self) -> bool:
        return 0 < len(self.phase_names or ()) <= _MOST_NAMED

    @property
    def _one_phase(self) -> bool:
        """The schedule has one, or no episode met a second, as on the view that `fix_phase` gives."""
        met = np.isfinite(np.concatenate([each.reward_by_phase for each in self.evaluations.values()])).any(0)
        return len(met) == 1 or int(met.sum()) == 1

    @property
    def _contrast(self) -> Difference | None:
        pair = contenders(self.runs)
        return self.difference(*pair) if pair else None


def contenders(runs: dict[str, Run]) -> tuple[str, str] | None:
    """The names of the specialists and the shared policy that a verdict is about."""
    specialists, shared = _named(runs, "multipolicy", Multipolicy), _named(runs, "shared", Shared)
    return None if specialists is None or shared is None else (specialists, shared)


def _named(runs: dict[str, Run], usual: str, kind: type) -> str | None:
    names = [name for name, run in runs.items() if type(run.architecture) is kind]
    return usual if usual in names else next(iter(names), None)
