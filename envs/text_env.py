"""One text episode at a time, as a plain `gymnasium.Env`."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_gym.envs.episode import TextEpisode
from ppo_gym.envs.task import TextTask

Observation = dict[str, np.ndarray]


class TextEnv(gym.Env):
    """The observation is the tokens so far, an action is one token, and the score comes last.

    A reply ends on an end token, a stop string or at `max_new_tokens`. Each terminates the
    episode (the reply was scored, so no future is left to estimate) or, in a dialogue, the turn.

    Arguments, all by keyword:

    - `tokenizer`: a name, a folder or a tokenizer.
    - `prompts`: a list, a `datasets.Dataset` or a file.
    - `reward`: a function, `file.py:function`, or a classifier as `NAME` or `NAME#LABEL`; or a
      list or dict of those.
    - `eval_prompts`: for `held_out()`; a share or count of `prompts`, or prompts of their own.
    - `dialogue`: in place of `prompts`, a `Dialogue` class or `file.py:Class`.
    - any of `TextSettings`.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, *, render_mode: str | None = None, **task: Any) -> None:
        self.render_mode = render_mode
        self._task = TextTask(**task)
        self._episode: TextEpisode | None = None
        self.tokenizer = self._task.tokenizer
        self.observation_space = self._task.observation_space
        self.action_space = copy.deepcopy(self._task.action_space)

    def held_out(self) -> "TextEnv":
        """The same env on the held-out prompts."""
        env = copy.copy(self)
        env._task, env._episode, env._np_random, env.spec = self._task.held_out(), None, None, None
        return env

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._episode = self._task.start(seed, self.np_random)
        return self._observe(self._episode), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        episode = self._episode
        if episode is None or episode.done:
            raise gym.error.ResetNeeded("No episode is under way. Call reset() first.")
        self._task.add_token(episode, int(action))
        [(reward, info)] = self._task.settle([episode]) if episode.waiting else [(0.0, {})]
        return self._observe(episode), reward, episode.done, False, info

    def render(self) -> Any:
        return self._task.render(self._episode) if self.render_mode and self._episode else None

    def _observe(self, episode: TextEpisode) -> Observation:
        return {key: rows[0] for key, rows in self._task.observe([episode]).items()}
