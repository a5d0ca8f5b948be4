"""The base of the environments through which a method changes how training episodes begin and end."""

from typing import Any

from jaxtyping import ArrayLike, PRNGKeyArray

from phasejax.core.environment import Environment, State, TimeStep
from phasejax.core.spaces import Space


class View(Environment):
    """`env` with its timing, actions and steps, for a subclass that writes `reset`."""

    env: Environment

    def _wrap(self, env: Environment, **fields: Any) -> None:
        timing = {"schedule": env.schedule, "cycles": env.cycles, "fixed_phase": env.fixed_phase}
        self._assign(env=env, **(timing | fields))

    @property
    def action_space(self) -> Space:
        return self.env.action_space

    def step(self, key: PRNGKeyArray, state: State, action: ArrayLike) -> tuple[State, TimeStep]:
        return self.env.step(key, state, action)
