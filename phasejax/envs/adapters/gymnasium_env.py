"""The Gymnasium view of an environment."""

from typing import Any

import gymnasium
import numpy as np

from phasejax.envs.adapters.stepper import Stepper


class GymnasiumEnv(gymnasium.Env):
    """Build one with `to_gymnasium`."""

    def __init__(self, stepper: Stepper, player: int | None) -> None:
        self._stepper, self._player = stepper, player
        self.observation_space, self.action_space = stepper.observation_space(), stepper.action_space()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._stepper.reset(self.np_random)
        obs, *_, info = self._stepper.view(self._player)
        return obs, info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._stepper.step(self.np_random, self._stepper.checked(action))
        return self._stepper.view(self._player)

    def action_masks(self) -> np.ndarray:
        """The legal options now, as sb3-contrib's MaskablePPO asks for them."""
        self._stepper.check_running()
        if isinstance(self.action_space, gymnasium.spaces.Box):
            raise TypeError("a Box has no action mask")
        return np.hstack(self._stepper.view(self._player)[-1]["action_mask"]).astype(bool)
