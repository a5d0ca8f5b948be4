"""The PettingZoo view of a game."""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from phasejax.envs.adapters.stepper import Stepper

ByAgent = dict[str, Any]


class PettingZooEnv(ParallelEnv):
    """Build one with `to_pettingzoo`. The agents are "player_0", "player_1" and so on."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._generator = stepper, np.random.default_rng()
        self.metadata, self.render_mode = {"name": type(stepper.env).__name__, "render_modes": []}, None
        self.possible_agents = [f"player_{player}" for player in range(stepper.env.players or 0)]
        self.agents: list[str] = []
        self.observation_spaces = {agent: stepper.observation_space() for agent in self.possible_agents}
        self.action_spaces = {agent: stepper.action_space() for agent in self.possible_agents}

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[ByAgent, ByAgent]:
        if seed is not None:
            self._generator = np.random.default_rng(seed)
        self._stepper.reset(self._generator)
        self.agents = list(self.possible_agents)
        obs, *_, infos = self._views()
        return obs, infos

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        self._stepper.check_running()
        if actions.keys() != set(self.agents):
            raise ValueError(f"actions needs one entry for each of {self.agents}, not for {list(actions)}")
        joint = np.stack([self._stepper.checked(actions[agent]) for agent in self.agents])
        self._stepper.step(self._generator, joint)
        obs, rewards, terminated, truncated, infos = self._views()
        self.agents = [agent for agent in self.agents if not (terminated[agent] or truncated[agent])]
        return obs, rewards, terminated, truncated, infos

    def _views(self) -> list[ByAgent]:
        views = map(self._stepper.view, range(len(self.possible_agents)))
        return [dict(zip(self.possible_agents, column, strict=True)) for column in zip(*views, strict=True)]
