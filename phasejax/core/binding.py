"""What ties a graph, and every certificate about it, to the environment that it describes."""

import dataclasses
import json
from typing import Any

from phasejax.core import identity
from phasejax.core.identity import Details, digest

__all__ = ["Binding", "digest"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Binding:
    """The environment, or the model file, that a graph describes.

    Equal bindings mean equal dynamics, provided that an edit to the environment's class comes with a new
    `version`.
    """

    name: str
    version: int
    player: int
    parameters: str
    """JSON, with sorted keys."""
    details: dataclasses.InitVar[Details | None] = None
    """What is not a number or text. It is no field, since the fields make up a graph's stored hash."""

    def __post_init__(self, details: Details | None) -> None:
        vars(self).update(details=details)

    @classmethod
    def of(cls, environment: Any, player: int = 0) -> "Binding":
        """The binding of an environment: its class, its `version` and the value of every field."""
        if not dataclasses.is_dataclass(environment) or not hasattr(environment, "version"):
            raise TypeError(f"environment must be an Environment, not {environment!r}")
        return cls(
            name=type(environment).__name__,
            version=environment.version,
            player=player,
            parameters=json.dumps(identity.plain(environment), sort_keys=True),
            details=identity.details(environment),
        )

    def difference(self, other: "Binding") -> str | None:
        """The first way in which this differs from `other`, in words."""
        for field in ("name", "version", "player"):
            mine, theirs = getattr(self, field), getattr(other, field)
            if mine != theirs:
                return f"{'environment' if field == 'name' else field} {mine!r}, not {theirs!r}"
        mine, theirs = json.loads(self.parameters), json.loads(other.parameters)
        found = [
            (name, mine.get(name), theirs.get(name))
            for name in sorted(mine | theirs)
            if not identity.same(mine.get(name), theirs.get(name))
        ]
        found += identity.differences(vars(self)["details"], vars(other)["details"])
        return "{0}={1}, not {0}={2}".format(*found[0]) if found else None

    def require(self, other: "Binding", item: str) -> None:
        """Refuse to use `item`, which has this binding, where the binding is `other`."""
        if difference := self.difference(other):
            raise ValueError(f"{item} does not match: it is for {difference}")
        identity.warn_of_doubts(item, vars(self)["details"], vars(other)["details"])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Binding) and self.difference(other) is None

    def __hash__(self) -> int:
        return hash((self.name, self.version, self.player))
