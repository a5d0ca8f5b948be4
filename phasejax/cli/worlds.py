"""The flags that pick a phase environment: a built-in one, or the user's own."""

import functools
import inspect
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from phasejax.cli.output import given
from phasejax.cli.user_code import UserCode
from phasejax.core import checks

if TYPE_CHECKING:
    from phasejax.core.environment import Environment

_GRIDS = ("aligned", "bottleneck", "closed_trap", "two_goal")


@dataclass(frozen=True, kw_only=True)
class World:
    environment: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="ENVIRONMENT")]
    """pendulum, gridworld, haps, one of the grids aligned, bottleneck, closed_trap and two_goal, or your own
    as my_file.py:make_env, which names an environment or a function that makes one. Flags such as --dwell go
    to that function. The file is imported, and what it prints goes to standard error."""
    phases: int | None = None
    """How many phases. Like the flags below, it defaults to the environment's own value."""
    dwell: int | None = None
    """The steps that each phase lasts."""
    heterogeneity: float | None = None
    """pendulum: how far apart the targets are, from 0 to 1."""
    density: float | None = None
    """gridworld: the share of cells that are walls."""
    distractors: int | None = None
    """Grids: entries of noise in the observation."""
    boundary: str | None = None
    """Grids: carried or reset."""
    rho: float | None = None
    """two_goal: what the safe goal pays."""
    layout: str | None = None
    """haps: maxjump, neighbour or random."""
    platforms: int | None = None
    """haps: how many platforms."""

    @functools.cached_property
    def code(self) -> UserCode:
        return UserCode()

    def build(self, name: str | None = None) -> "Environment":
        """The environment, or another that is named in the same way, with the flags."""
        from phasejax.core.environment import check_environment

        name, makers = name or self.environment, built_in()
        own = ":" in name or name.endswith(".py")
        make = self.code.find(name) if own else makers[checks.choice("environment", name, makers)]
        flags = [field.name for field in fields(World)[1:]]
        taken = [flag for flag in flags if callable(make) and flag in inspect.signature(make).parameters]
        if stray := given(self, *flags).keys() - set(taken):
            others = f"; it takes --{', --'.join(taken)}" * bool(taken)
            raise ValueError(f"{name} takes no --{min(stray)}{others}")
        env = make(**given(self, *flags)) if callable(make) else make
        try:
            check_environment(env)
        except TypeError as error:
            raise ValueError(f"{name} does not give an environment: {error}") from None
        return env


def built_in() -> dict[str, Any]:
    """What makes each phase environment, by its name on the command line."""
    from phasejax import envs

    makers = {"pendulum": envs.PhasePendulum, "gridworld": envs.PhaseGridWorld, "haps": envs.HAPS}
    return makers | {name: getattr(envs.PhaseGridWorld, name) for name in _GRIDS}
