"""What ties a graph, and every certificate about it, to the environment that it describes."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_LONGEST_LISTED = 64


def digest(parts: Iterable[Any]) -> str:
    """The SHA-256 of a sequence of arrays and JSON values, with each array's type and shape."""
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            sha.update(f"{part.dtype.str}{part.shape}".encode())
            sha.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            sha.update(json.dumps(part, sort_keys=True).encode())
        sha.update(b";")
    return sha.hexdigest()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Binding:
    """The environment, or the model file, that a graph describes.

    Equal bindings mean equal dynamics, provided that a change to the environment's code, or to a function
    in one of its fields, comes with a new `version`.
    """

    name: str
    version: int
    player: int
    parameters: str
    """JSON, with sorted keys."""

    @classmethod
    def of(cls, environment: Any, player: int = 0) -> "Binding":
        """The binding of an environment: its class name, its `version` and the value of every field."""
        if not dataclasses.is_dataclass(environment) or not hasattr(environment, "version"):
            raise TypeError(f"environment must be an Environment, not {environment!r}")
        return cls(
            name=type(environment).__name__,
            version=environment.version,
            player=player,
            parameters=json.dumps(plain(environment), sort_keys=True),
        )

    def difference(self, other: "Binding") -> str | None:
        """The first way in which this differs from `other`, in words."""
        for field in ("name", "version", "player"):
            mine, theirs = getattr(self, field), getattr(other, field)
            if mine != theirs:
                return f"{'environment' if field == 'name' else field} {mine!r}, not {theirs!r}"
        mine, theirs = json.loads(self.parameters), json.loads(other.parameters)
        for name in sorted(mine | theirs):
            if mine.get(name) != theirs.get(name):
                return f"{name}={mine.get(name)}, not {name}={theirs.get(name)}"
        return None


def plain(value: Any) -> Any:
    """A description of `value` as JSON, with long arrays hashed."""
    if value is None or isinstance(value, str):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: _inner(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_inner(item) for item in value]
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    array = np.asarray(value)
    if array.dtype.kind == "O":
        return type(value).__qualname__
    if array.dtype.kind == "f":
        # Passing through jit makes a Python float a float32, and it is still the same environment.
        array = array.astype(np.float32).astype(str).astype(float)
    elif array.dtype.kind in "iu":
        array = array.astype(np.int64)
    return array.tolist() if array.size <= _LONGEST_LISTED else digest([array])


def _inner(value: Any) -> Any:
    """A wrapped environment is more than its fields: Bertrand and Chicken have the same ones."""
    if dataclasses.is_dataclass(value) and hasattr(value, "version"):
        return plain(value) | {"class": type(value).__name__, "version": value.version}
    return plain(value)
