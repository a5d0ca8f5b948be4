"""`phasejax compare`."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from phasejax.cli.output import check_picture, given, plain, refuse
from phasejax.cli.worlds import World

if TYPE_CHECKING:
    from phasejax.studies.study import Study


@dataclasses.dataclass(frozen=True, kw_only=True)
class Command(World):
    """Train a shared policy, a multihead policy and specialists for equal steps, and say which to use.

    For example: phasejax compare pendulum --phases 2 --steps 5e5 --hidden 64 64 --plot study.png
    """

    steps: float = 5_000_000
    """The interactions of each architecture and seed."""
    seeds: int = 5
    """How many seeds. A verdict needs at least 2."""
    architectures: tuple[str, ...] | None = None
    """Which to train; by default shared multihead multipolicy, or on a hidden schedule blind memory detected.
    docs/concepts/architectures.md names more, such as adaptive and coordinated."""
    baselines: tuple[str, ...] = ()
    """Rules to score beside them, each as my_file.py:rule. A rule's name is its label."""
    optimum: float | None = None
    """The best reward a step that can be had, if you know it."""
    eval_env: str | None = None
    """Take the final scores in this environment, such as my_file.py:make_test_env."""
    tune: int | None = None
    """First give each architecture this many trials of the learning rate, entropy bonus and discount."""
    hidden: tuple[int, ...] | None = None
    """Layer widths; by default 256 256."""
    learning_rate: float | None = None
    """Adam's step size; by default 3e-4."""
    stagger: bool = False
    """Spread the parallel environments over the cycle."""
    episodes: int | None = None
    """Episodes in each evaluation."""
    stochastic: bool = False
    """Evaluate sampled actions, and not the most likely ones."""
    no_explain: bool = False
    """Skip the explanation of the verdict, and the yardstick."""
    pilot: float | None = None
    """Train Shared and Multipolicy on only this share of --steps, such as 0.1, and advise for the whole."""
    checkpoint: Path | None = None
    """A folder that is written about every 30 s. The same command goes on from it."""
    plot: Path | None = None
    """Save the learning curves here, as .png, .pdf or .svg."""
    json: bool = False
    """Print JSON instead of a table."""
    quiet: bool = False
    """Show no progress."""

    def run(self) -> int:
        check_picture(self.plot)
        if self.pilot is not None and (
            self.no_explain or self.architectures not in (None, ("shared", "multihead", "multipolicy"))
        ):
            raise ValueError("--pilot makes its own study; leave out --architectures and --no-explain")
        if self.pilot is not None:
            refuse(self, "to a --pilot", "baselines", "optimum", "eval_env", "tune")
        with self.code.running():
            study, text, fields = self._study()
        print(json.dumps(plain(fields), indent=2) if self.json else text)
        if self.plot:
            study.plot(self.plot)
        return 0

    def _study(self) -> tuple["Study", str, dict[str, Any]]:
        """With what is printed, as text and as JSON."""
        from phasejax.agents.ppo.settings import PPO
        from phasejax.studies.comparison import compare
        from phasejax.studies.piloting import pilot

        options: dict[str, Any] = {
            "steps": self.steps,
            "seeds": self.seeds,
            "ppo": PPO(**given(self, "stagger", "hidden", "learning_rate")),
            "episodes": self.episodes,
            "stochastic": self.stochastic,
            "checkpoint": self.checkpoint,
            "progress": not self.quiet,
        }
        if self.pilot is not None:
            advice = pilot(self.build(), share=self.pilot, **options)
            return advice.study, str(advice), vars(advice) | {"study": _fields(advice.study)}
        study = compare(
            self.build(),
            architectures=self.architectures,
            explain=not self.no_explain,
            baselines=self._baselines(),
            eval_env=None if self.eval_env is None else self.build(self.eval_env),
            **given(self, "optimum", "tune"),
            **options,
        )
        return study, str(study), _fields(study)

    def _baselines(self) -> dict[str, Any]:
        rules = {address.rpartition(":")[2]: self.code.find(address) for address in self.baselines}
        if len(rules) < len(self.baselines):
            raise ValueError("two of --baselines have the same name, which is their label; rename one")
        return rules


def _fields(study: "Study") -> dict[str, Any]:
    names = (
        "environment held_out phase_names recommendation tied verdict best seeds_needed seeds steps alpha "
        "baseline diverged scores differences trivial tuning explanation yardstick"
    )
    fields = {name: getattr(study, name) for name in names.split()}
    if study.told is not None:
        fields |= {"told": study.told.scores, "sensor_worth": study.sensor_worth}
    if detection := {
        name: vars(each.detection) for name, each in study.evaluations.items() if each.detection
    }:
        fields["detection"] = detection
    return fields
