"""`phasejax certify`: solve a game or a model file, or recheck a saved certificate."""

import dataclasses
import json
import traceback
from pathlib import Path
from typing import Any

import numpy as np
from tyro.conf import Positional, UseAppendAction

from phasejax.core import checks, storage

EXIT = {"certified": 0, "certified_on_declared_reset_support": 0, "infeasible": 1, "invalid": 3}
FOR_GAMES = ("player", "size", "chasers")
FOR_MODELS = ("unsafe", "constants", "chooser")
SHARED = ("max_risk", "floor", "mixed", "horizon", "precision")
FOR_SOLVING = (*SHARED, "levels", "radius", "max_sweeps", "margin", "save")
PRINTED = (
    *("status", "reason", "demand", "demand_lower", "max_risk", "solver_converged", "certificate_inductive"),
    *("reset_feasible", "floor", "mixed", "horizon", "precision", "graph_hash", "hash"),
)


@dataclasses.dataclass(frozen=True)
class Command:
    """Bound the probability of ever reaching an unsafe state.

    The exit status is 0 if certified, 1 if infeasible, 2 for bad input and 3 if invalid, undecided or failed.
    """

    target: Positional[str]
    """A game (bertrand, chicken, congestion, gathering, staghunt, pursuit); a PRISM, JANI, DRN or UMB file;
    a saved graph; or a saved certificate, which is rechecked."""
    max_risk: float | None = None
    """The budget; 0.1 by default."""
    player: int | None = None
    """Whose risk, in a game; player 0 by default."""
    size: int | None = None
    """The side of the grid, in staghunt or pursuit."""
    unsafe: str | None = None
    """For a model file: the label of the unsafe states, or a condition on its variables."""
    constants: UseAppendAction[tuple[str, ...]] = ()
    """For a model file: NAME=VALUE,NAME=VALUE."""
    chooser: str | None = None
    """Who resolves a model file's choices: agent (the default) or opponent."""
    levels: Path | None = None
    """A .npy file of opponent levels, [levels, states, opponent actions]. By default any opponent."""
    chasers: tuple[float, ...] = ()
    """For pursuit: levels that chase with these probabilities, such as 0.6 0.3 0."""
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
    """Also bracket the largest radius that fits the budget."""
    save: Path | None = None
    """A folder for the certificate and its graph."""
    json: bool = False
    """Print one JSON object."""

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
        from phasejax.studies.storage import save

        if self.save is not None:
            storage.check_writable(self.save, "certificate")
        subject, levels = self._subject()
        extras: dict[str, Any] = {}
        if isinstance(subject, certify.Certificate):
            self._refuse(FOR_SOLVING, "a saved certificate, which is rechecked as it is")
            certificate = _rechecked(subject)
        else:
            certificate = certify.solve(
                subject, levels=levels, **self._given(*SHARED, "radius", "max_sweeps")
            )
            if self.margin:
                found = certify.margin(subject, levels, **self._given(*SHARED))
                extras["margin"] = {
                    name: getattr(found, name) for name in ("lower", "upper", "feasible", "demand")
                }
        print(_json(certificate, extras) if self.json else _text(certificate, extras))
        if self.save is not None:
            save(self.save, certificate)
        return EXIT[certificate.status]

    def _subject(self) -> tuple[Any, Any]:
        """A graph or a certificate, and the levels."""
        from phasejax import certify
        from phasejax.envs.games import GAMES
        from phasejax.studies.storage import load

        if self.levels is not None and self.chasers:
            raise ValueError("give --levels or --chasers, not both")
        levels = None if self.levels is None else _read_levels(self.levels)
        path, name = Path(self.target), self.target.lower().replace("-", "").replace("_", "")
        if name in GAMES or not (path.exists() or path.suffix or len(path.parts) > 1):
            name = checks.choice("game", name, GAMES)
            self._refuse(FOR_MODELS, "a game")
            self._refuse({"pursuit": (), "staghunt": ("chasers",)}.get(name, ("size", "chasers")), name)
            game: Any = GAMES[name](**self._given("size"))
            return game.graph(self.player or 0), game.chaser_levels(self.chasers) if self.chasers else levels
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        if path.is_dir():
            self._refuse(FOR_GAMES + FOR_MODELS, "a saved folder")
            saved = load(path)
            if not isinstance(saved, certify.Graph | certify.Certificate):
                raise ValueError(f"{path} holds a {type(saved).__name__}, not a graph or a certificate")
            return saved, levels
        self._refuse(FOR_GAMES, "a model file")
        if self.unsafe is None:
            raise ValueError("a model file needs --unsafe: the label of the unsafe states, or a condition")
        return certify.Graph.from_storm(
            path, unsafe=self.unsafe, constants=self._constants(), **self._given("chooser")
        ), levels

    def _constants(self) -> dict[str, str]:
        given: dict[str, str] = {}
        for pair in (pair for listed in self.constants for pair in listed.split(",")):
            name, _, value = map(str.strip, pair.partition("="))
            if not name or not value or name in given:
                raise ValueError(f"--constants takes NAME=VALUE,NAME=VALUE with each name once, not {pair!r}")
            given[name] = value
        return given

    def _given(self, *names: str) -> dict[str, Any]:
        """No default is a value that can be typed, so a saved certificate never ignores --max-risk 0.1."""
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(Command, name)}

    def _refuse(self, names: tuple[str, ...], subject: str) -> None:
        for name in self._given(*names):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {subject}")


def _rechecked(saved: Any) -> Any:
    from phasejax import certify

    check = certify.validate(saved.graph, saved)
    if not check:
        inductive = saved.certificate_inductive and saved.status == "invalid" and check.reason == saved.reason
        return dataclasses.replace(
            saved, status="invalid", reason=check.reason, certificate_inductive=inductive
        )
    if saved.status == "infeasible":  # That rests on the lower bound, which only a solve can confirm.
        settings = {name: getattr(saved, name) for name in ("levels", "floor", "radius", "mixed", "horizon")}
        if (status := certify.solve(saved.graph, saved.max_risk, **settings).status) != "infeasible":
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
