"""One Atari game, with the preprocessing of ale-py's vector env, which its single env lacks."""

from typing import Any

import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv

_SCREEN: dict[str, Any] = {"img_height": 210, "img_width": 160, "grayscale": False, "stack_num": 1}


class AtariGame(gym.Env):
    """To be drawn in colour, a second copy of the game plays along."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **kwargs: Any) -> None:
        self.render_mode = render_mode
        settings = [kwargs, kwargs | _SCREEN] if render_mode else [kwargs]
        self._games = [AtariVectorEnv(num_envs=1, **x) for x in settings]
        self.observation_space = self._games[0].single_observation_space
        self.action_space = self._games[0].single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        own = int(self.np_random.integers(2**31 - 1))
        observations = [game.reset(seed=own)[0][0] for game in self._games]
        self._screen = observations[-1][-1]
        return observations[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        results = [game.step(np.asarray(action)[None]) for game in self._games]
        obs, reward, terminated, truncated, info = results[0]
        self._screen = results[-1][0][0][-1]
        return (
            obs[0],
            float(reward[0]),
            bool(terminated[0]),
            bool(truncated[0]),
            {"lives": info["lives"][0]},
        )

    def render(self) -> Any:
        return self._screen
