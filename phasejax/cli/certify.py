"""`phasejax certify`: solve a game or a model file, or recheck a saved certificate."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
from tyro.conf import Positional, UseAppendAction

from phasejax.core import checks, storage

EXIT = {"certified": 0, "certified_on_declared_reset_support": 0, "infeasible": 1, "invalid": 3}
FOR_GAMES = ("player", "size", "chasers")
FOR_MODELS = ("unsafe", "constants", "chooser")
FOR_SOLVING = (
    "max_risk",
    "levels",
    "floor",
    "radius",
    "mixed",
    "horizon",
    "max_sweeps",
    "precision",
    "margin",
    "save",
)
PRINTED = (
    *("status", "reason", "demand", "demand_lower", "max_risk", "solver_converged", "certificate_inductive"),
    *("reset_feasible", "floor", "mixed", "horizon", "precision", "graph_hash", "hash"),
)


@dataclasses.dataclass(frozen=True)
class Command:
    """Bound the probability of ever reaching an unsafe state.

    The exit status is 0 if certified, 1 if infeasible, 2 for bad input and 3 if invalid or undecided.
    """

    target: Positional[str]
    """A game (bertrand, chicken, congestion, gathering, staghunt, pursuit); a PRISM, JANI, DRN or UMB file;
    a saved graph; or a saved certificate, which is rechecked."""
    max_risk: float = 0.1
    """The budget."""
    player: int = 0
    """Whose risk, in a game."""
    size: int | None = None
    """The side of the grid, in staghunt or pursuit."""
    unsafe: str | None = None
    """For a model file: the label of the unsafe states, or a condition on its variables."""
    constants: UseAppendAction[tuple[str, ...]] = ()
    """For a model file: NAME=VALUE,NAME=VALUE."""
    chooser: str = "agent"
    """Who resolves a model file's choices: agent or opponent."""
    levels: Path | None = None
    """A .npy file of opponent levels, [levels, states, opponent actions]. By default any opponent."""
    chasers: tuple[float, ...] = ()
    """For pursuit: levels that chase with these probabilities, such as 0.6 0.3 0."""
    floor: int = 0
    """The lowest level that is retained."""
    radius: float = 0.0
    """The model error to allow for in each step, in total variation."""
    mixed: bool = False
    """Let the player randomise."""
    horizon: int | None = None
    """Count only this many steps."""
    max_sweeps: int = 100_000
    """The most sweeps of any one phase of the solver."""
    precision: str | None = None
    """float64 or float32; by default the better that the device has."""
    margin: bool = False
    """Also bracket the largest radius that fits the budget."""
    save: Path | None = None
    """A folder for the certificate and its graph."""
    json: bool = False
    """Print one JSON object."""

    def run(self) -> int:
        from phasejax import certify
        from phasejax.studies.storage import save

        if self.save is not None:
            storage.check_writable(self.save, "certificate")
        subject, levels = self._subject()
        extras: dict[str, Any] = {}
        if isinstance(subject, certify.Certificate):
            self._refuse(FOR_SOLVING, "a saved certificate, which is rechecked as it is")
            certificate = subject
            check = certify.validate(certificate.graph, certificate)
            if check.status != certificate.status:
                certificate = dataclasses.replace(
                    certificate, status=check.status, reason=check.reason, certificate_inductive=False
                )
        else:
            shared: dict[str, Any] = {
                name: getattr(self, name) for name in ("floor", "mixed", "horizon", "precision")
            }
            certificate = certify.solve(
                subject,
                self.max_risk,
                levels=levels,
                radius=self.radius,
                max_sweeps=self.max_sweeps,
                **shared,
            )
            if self.margin:
                found = certify.margin(subject, levels, self.max_risk, **shared)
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
            game: Any = GAMES[name](**({} if self.size is None else {"size": self.size}))
            return game.graph(self.player), game.chaser_levels(self.chasers) if self.chasers else levels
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
            path, unsafe=self.unsafe, constants=self._constants(), chooser=self.chooser
        ), levels

    def _constants(self) -> dict[str, str]:
        given: dict[str, str] = {}
        for pair in (pair for listed in self.constants for pair in listed.split(",")):
            name, _, value = map(str.strip, pair.partition("="))
            if not name or not value or name in given:
                raise ValueError(f"--constants takes NAME=VALUE,NAME=VALUE with each name once, not {pair!r}")
            given[name] = value
        return given

    def _refuse(self, names: tuple[str, ...], subject: str) -> None:
        for field in dataclasses.fields(self):
            if field.name in names and getattr(self, field.name) != field.default:
                raise ValueError(f"--{field.name.replace('_', '-')} does not apply to {subject}")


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
