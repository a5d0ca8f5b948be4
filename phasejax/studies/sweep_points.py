"""From what a sweep is asked to vary to each point's environment, steps and settings."""

import dataclasses
import inspect
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from phasejax.agents.ppo.settings import PPO, named
from phasejax.core import checks
from phasejax.core.environment import Environment, check_single_agent

MAX_POINTS = 10_000
_TRAINING = {"steps", *(field.name for field in dataclasses.fields(PPO))}

Points = Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]]


def points_of(over: Points, argument: str = "over") -> list[Mapping[str, Any]]:
    if not isinstance(over, Mapping):
        if not isinstance(over, list | tuple) or not all(isinstance(point, Mapping) for point in over):
            raise TypeError(f"{argument} must be {{name: values}} or a list of {{name: value}}, not {over!r}")
        checks.whole("the number of points", len(over), most=MAX_POINTS)
        return list(over)
    for name, values in over.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise ValueError(f"{argument}[{name!r}] must list one value or more, such as [{values!r}]")
    checks.whole(
        "the number of points", np.prod([float(len(values)) for values in over.values()]), most=MAX_POINTS
    )
    return [dict(zip(over, values, strict=True)) for values in itertools.product(*over.values())]


def resolve(
    point: Mapping[str, Any],
    env: Environment | Callable[..., Environment],
    steps: int | None,
    ppo: PPO | None,
) -> tuple[Environment, int, PPO]:
    arguments, changes = dict[str, Any](), dict[str, Any]()
    for given, value in point.items():
        owner = changes if given in _TRAINING or given.startswith("ppo.") else arguments
        name = given.removeprefix("ppo." if owner is changes else "env.")
        if name in owner:
            raise ValueError(f"a point gives {name} twice, once as {given!r}; keep one")
        owner[name] = value
    if isinstance(env, Environment) and arguments:
        checks.choice("setting (to vary the environment, pass its class)", min(arguments), sorted(_TRAINING))
        raise ValueError(f"to vary the environment's {min(arguments)}, pass its class and not an instance")
    unmarked = _TRAINING & point.keys() - arguments.keys()
    accepted = inspect.signature(env).parameters if unmarked and callable(env) else {}
    _refuse_clash(unmarked & accepted.keys())
    world = env(**arguments) if callable(env) else env
    check_single_agent(world, "sweep")
    fields = unmarked & {field.name for field in dataclasses.fields(world)}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        _refuse_clash(fields)
    elif fields and world is env:
        name = min(fields)
        warnings.warn(
            f"the sweep varies the {name} of training, and not the environment's own {name}; "
            f"write 'ppo.{name}' to say so, or pass the environment's class and write 'env.{name}'",
            stacklevel=3,
        )
    if (budget := changes.pop("steps", steps)) is None:
        raise TypeError("sweep needs steps=, or a steps in every point")
    return world, budget, PPO(**(named(ppo) if ppo else {}) | changes)


def _refuse_clash(names: set[str]) -> None:
    if names:
        name = min(names)
        raise ValueError(
            f"{name} is both an argument of the environment and a setting of training; "
            f"write 'env.{name}' or 'ppo.{name}'"
        )
