"""`phasejax certify`: solve a game, a phase environment or a model file, or recheck a saved certificate."""

import dataclasses
import inspect
import json
import traceback
from pathlib import Path
from typing import Any

import numpy as np
from tyro.conf import Positional, UseAppendAction

from phasejax.cli.output import given, refuse
from phasejax.cli.worlds import built_in
from phasejax.core import checks, storage

EXIT = {"certified": 0, "certified_on_declared_reset_support": 0, "infeasible": 1, "invalid": 3}
FOR_GAMES = ("player", "size", "chasers", "opponents", "drift")
FOR_GRIDS = ("phases", "density", "seed", "boundary", "hazards", "slip")
FOR_PHASES = ("dwell", "cycles", "episode")
FOR_MODELS = ("unsafe", "goal", "constants", "chooser")
SHARED = ("max_risk", "floor", "mixed", "horizon", "precision")
FOR_SOLVING = (*SHARED, "levels", "radius", "max_sweeps", "margin", "save")
PRINTED = (
    *("status", "reason", "demand", "demand_lower", "max_risk", "solver_converged", "certificate_inductive"),
    *("reset_feasible", "floor", "mixed", "horizon", "precision", "graph_hash", "hash"),
)


@dataclasses.dataclass(frozen=True)
class Command:
    """Bound the probability of ever reaching an unsafe state, or of not reaching a goal first.

    The exit status is 0 if certified, 1 if infeasible, 2 for bad input and 3 if invalid, undecided or failed.

    A saved certificate is rechecked as it was solved, so it takes none of the solver's options. An infeasible
    one is also solved again, to confirm its lower bound.
    """

    target: Positional[str]
    """A game (bertrand, chicken, congestion, gathering, staghunt, pursuit); a grid (gridworld, aligned,
    bottleneck, closed_trap, two_goal); a PRISM, JANI, DRN or UMB file; a saved graph; or a saved
    certificate, which is rechecked."""
    max_risk: float | None = None
    """The risk limit; 0.1 by default."""
    player: int | None = None
    """Whose risk, in a game; player 0 by default."""
    size: int | None = None
    """The side of the grid, in staghunt, pursuit or gridworld."""
    unsafe: str | None = None
    """For a model file: the label of the unsafe states, or a condition on its variables. For a grid:
    hazard, cut_off or hazard,cut_off; by default the hazards, if it has any."""
    constants: UseAppendAction[tuple[str, ...]] = ()
    """For a model file: NAME=VALUE,NAME=VALUE."""
    chooser: str | None = None
    """Who resolves a model file's choices: agent (the default) or opponent."""
    levels: Path | None = None
    """A .npy file of opponent levels, [levels, states, opponent actions]. By default any opponent."""
    chasers: tuple[float, ...] = ()
    """For pursuit: levels that chase with these probabilities, such as 0.6 0.3 0."""
    opponents: tuple[str, ...] = ()
    """For a game: a scripted opponent, with the actions' probabilities in each phase, as in 1,0 0.9,0.1."""
    drift: bool = False
    """With --opponents: slide from each script to the next."""
    phases: int | None = None
    """For gridworld: how many phases. Like the flags below, it defaults to the environment's own value."""
    density: float | None = None
    """For gridworld: the share of cells that are walls."""
    seed: int | None = None
    """For gridworld: the seed of its maps."""
    boundary: str | None = None
    """For a grid: carried or reset."""
    hazards: int | None = None
    """For a grid: how many hazards each phase has."""
    slip: float | None = None
    """For a grid: the probability that a step goes in a random direction."""
    dwell: int | None = None
    """For a grid or a scripted opponent: the steps that each phase lasts."""
    cycles: int | None = None
    """For a grid or a scripted opponent: the cycles in an episode."""
    episode: bool = False
    """For a grid or a scripted opponent: count only the steps of one episode."""
    floor: int | None = None
    """The lowest level that is retained; 0 by default."""
    radius: float | None = None
    """The model error to allow for in each step, in total variation; 0 by default."""
    mixed: bool = False
    """Let the player randomise."""
    horizon: int | None = None
    """Count only this many steps."""
    max_sweeps: int | None = None
    """The most sweeps of any one phase of the solver; 100,000 by default."""
    precision: str | None = None
    """float64 or float32; by default the better that the device has."""
    margin: bool = False
    """Also bracket the largest radius that meets the risk limit."""
    save: Path | None = None
    """A folder for the certificate and its graph."""
    json: bool = False
    """Print one JSON object."""
    goal: str | None = None
    """For a model file: the label of the states to reach, or a condition. The risk is then that of not
    reaching one before an unsafe state."""

    def run(self) -> int:
        try:
            return self._run()
        except (ValueError, OSError, ModuleNotFoundError):
            raise
        except Exception:  # Python would exit with 1, which a script reads as infeasible.
            traceback.print_exc()
            return EXIT["invalid"]

    def _run(self) -> int:
        from phasejax import certify
        from phasejax.core.environment import Environment
        from phasejax.studies.storage import save

        if self.save is not None:
            storage.check_writable(self.save, "certificate")
        if self.episode and self.horizon is not None:
            raise ValueError("give --episode or --horizon, not both")
        subject, levels = self._subject()
        shared = given(self, *SHARED)
        if isinstance(subject, Environment):
            shared |= {"horizon": subject.episode_steps} if self.episode else {}
            subject = subject.graph(**({} if self.unsafe is None else {"unsafe": self.unsafe.split(",")}))
        extras: dict[str, Any] = {}
        if isinstance(subject, certify.Certificate):
            refuse(self, "to a saved certificate, which is rechecked as it is", *FOR_SOLVING)
            certificate = _rechecked(subject)
        else:
            certificate = certify.solve(
                subject, levels=levels, **shared, **given(self, "radius", "max_sweeps")
            )
            if self.margin:
                found = certify.margin(subject, levels, **shared)
                extras["margin"] = {
                    name: getattr(found, name) for name in ("lower", "upper", "feasible", "demand")
                }
        print(_json(certificate, extras) if self.json else _text(certificate, extras))
        if self.save is not None:
            save(self.save, certificate)
        return EXIT[certificate.status]

    def _subject(self) -> tuple[Any, Any]:
        """A graph, a phase environment or a certificate, and the levels."""
        from phasejax import certify, envs
        from phasejax.envs.games import GAMES
        from phasejax.studies.storage import load

        if self.levels is not None and self.chasers:
            raise ValueError("give --levels or --chasers, not both")
        levels = None if self.levels is None else _read_levels(self.levels)
        path, name = Path(self.target), self.target.lower().replace("-", "").replace("_", "")
        grids = built_in()
        continuous = {each: grids.pop(each) for each in ("pendulum", "haps")}
        known = {each.replace("_", ""): each for each in (*GAMES, *grids)}
        if name in continuous and not path.exists():
            try:
                continuous[name]().graph()
            except TypeError as error:
                raise ValueError(error) from None
        if name in known or not (path.exists() or path.suffix or len(path.parts) > 1):
            name = checks.choice("game or grid", known.get(name, name), known.values())
            if name in grids:
                return self._grid(name, grids[name]), levels
            refuse(self, "to a game", *FOR_MODELS, *FOR_GRIDS)
            refuse(
                self, f"to {name}", *{"pursuit": (), "staghunt": ("chasers",)}.get(name, ("size", "chasers"))
            )
            game: Any = GAMES[name](**given(self, "size"))
            if self.opponents:
                refuse(self, "to a scripted opponent", "levels", "chasers")
                settings = given(self, "player", "dwell", "cycles", "drift")
                return envs.ScriptedOpponent(game, self._scripts(), **settings), None
            refuse(self, "to a game without --opponents", *FOR_PHASES, "drift")
            return game.graph(self.player or 0), game.chaser_levels(self.chasers) if self.chasers else levels
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        if path.is_dir():
            refuse(self, "to a saved folder", *FOR_GAMES, *FOR_MODELS, *FOR_GRIDS, *FOR_PHASES)
            saved = load(path)
            if not isinstance(saved, certify.Graph | certify.PhaseGraph | certify.Certificate):
                raise ValueError(f"{path} holds a {type(saved).__name__}, not a graph or a certificate")
            return saved, levels
        refuse(self, "to a model file", *FOR_GAMES, *FOR_GRIDS, *FOR_PHASES)
        if self.unsafe is None and self.goal is None:
            raise ValueError("a model file needs --unsafe, --goal or both: each a label, or a condition")
        return certify.Graph.from_storm(
            path, constants=self._constants(), **given(self, "unsafe", "goal", "chooser")
        ), levels

    def _grid(self, name: str, make: Any) -> Any:
        flags = (*FOR_GAMES, *FOR_GRIDS, "dwell", "cycles", "goal", "constants", "chooser")
        refuse(
            self, f"to {name}", *(flag for flag in flags if flag not in inspect.signature(make).parameters)
        )
        return make(**given(self, *flags))

    def _scripts(self) -> list[list[float]]:
        try:
            return [[float(chance) for chance in script.split(",")] for script in self.opponents]
        except ValueError:
            typed = " ".join(self.opponents)
            raise ValueError(f"--opponents takes probabilities, as in 1,0 0.9,0.1, not {typed!r}") from None

    def _constants(self) -> dict[str, str]:
        values: dict[str, str] = {}
        for pair in (pair for listed in self.constants for pair in listed.split(",")):
            name, _, value = map(str.strip, pair.partition("="))
            if not name or not value or name in values:
                raise ValueError(f"--constants takes NAME=VALUE,NAME=VALUE with each name once, not {pair!r}")
            values[name] = value
        return values


def _rechecked(saved: Any) -> Any:
    from phasejax import certify
    from phasejax.certify.solver import problem_of

    check = certify.validate(saved.graph, saved)
    if not check:
        inductive = saved.certificate_inductive and saved.status == "invalid" and check.reason == saved.reason
        return dataclasses.replace(
            saved, status="invalid", reason=check.reason, certificate_inductive=inductive
        )
    if saved.status == "infeasible":  # That rests on the lower bound, which only a solve can confirm.
        problem = problem_of(saved.graph, saved.max_risk, saved.levels, saved.mixed, saved.horizon)
        if (status := problem.certificates([saved.radius], [saved.floor])[0][0].status) != "infeasible":
            reason = f"the certificate says infeasible, but solving its graph again gives {status}"
            return dataclasses.replace(saved, status="invalid", reason=reason)
    return saved


def _read_levels(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file)
        return array if array.dtype.kind == "f" else array.astype(float, casting="safe")
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not an array of numbers written by numpy.save ({error})") from None


def _json(certificate: Any, extras: dict[str, Any]) -> str:
    graph = certificate.graph
    sizes = {name: getattr(graph, name) for name in ("num_states", "num_rows", "num_edges", "exhaustive")}
    fields = {name: getattr(certificate, name) for name in PRINTED} | {
        "radius": np.asarray(certificate.radius).tolist(),
        "goal_states": None if graph.goal is None else int(graph.is_goal.sum()),
        "graph": sizes | {"binding": graph.binding and dataclasses.asdict(graph.binding)},
    }
    return json.dumps(fields | extras)


def _text(certificate: Any, extras: dict[str, Any]) -> str:
    from phasejax.certify.report import rounded

    if not (found := extras.get("margin")):
        return str(certificate)
    low, high = rounded(found["lower"], up=False), rounded(found["upper"], up=True)
    words = f"a radius between {low} and {high}" if found["feasible"] else "none: radius 0 is not certified"
    return f"{certificate}\nMargin   {words}"
