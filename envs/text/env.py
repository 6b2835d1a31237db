"""One text episode at a time, as a plain `gymnasium.Env`."""

import copy
from typing import Any, SupportsInt, cast

import gymnasium as gym

from ppo_gym.config.envs import TextSettings
from ppo_gym.config.fields import keywords_of
from ppo_gym.envs.text.episode import TextEpisode
from ppo_gym.envs.text.observations import Observation
from ppo_gym.envs.text.task import TextTask
from ppo_gym.rollout.env import ResetOptions


class TextEnv(gym.Env):
    """The observation is the tokens so far, an action is one token, and the score comes last.

    A reply ends on an end token, a stop string or at its limit. Each terminates the
    episode (the reply was scored, so no future is left to estimate) or, in a dialogue, the turn.

    Arguments, all by keyword:

    - `tokenizer`: a name, a folder or a tokenizer.
    - `prompts`: a list, a `datasets.Dataset` or a file.
    - `reward`: a function, `file.py:function`, or a classifier as `NAME` or `NAME#LABEL`; or a
      list or dict of those.
    - `eval_prompts`: for `held_out()`; a share or count of `prompts`, or prompts of their own.
    - `dialogue`: a `Dialogue` class or `file.py:Class`. With `prompts`, each one gets a row.
    - `tools`: functions that the model may call, or their names as `file.py:function`.
    - `environment_factory`: a class whose methods are tools, as in TRL.
    - `render_mode`: with "ansi", `render()` gives the episode so far as text.
    - any of `TextSettings`.

    The `info` of an episode's last step is a `ReplyInfo`.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 4, "has_turns": True, "takes_limits": True}  # noqa: RUF012

    @keywords_of(TextSettings)
    def __init__(self, *, render_mode: str | None = None, **settings: Any) -> None:
        self.render_mode = render_mode
        self._task = TextTask(TextSettings.of(settings))
        self._episode: TextEpisode | None = None
        self.tokenizer = self._task.tokenizer
        self.observation_space = self._task.observe.space
        self.action_space = copy.deepcopy(self._task.action_space)

    def held_out(self) -> "TextEnv":
        """The same env on the held-out prompts."""
        env = copy.copy(self)
        env._task = self._task.held_out()
        env._episode = None
        env._np_random = None
        env.spec = None  # it would make the training env
        return env

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._task.release(filter(None, [self._episode]))
        self._episode = self._task.start(seed, self.np_random, options=cast(ResetOptions, options))
        return self._observe(self._episode), {}

    def step(self, action: SupportsInt) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        episode = self._episode
        if episode is None or episode.done:
            raise gym.error.ResetNeeded("No episode is under way. Call reset() first.")
        self._task.add_tokens(episode, [int(action)])
        if not episode.waiting:
            return self._observe(episode), 0.0, False, False, {"mid_turn": True}
        self._task.take_answer(episode, *self._task.caller.run([self._task.answer(episode)]))
        if not episode.is_complete:
            return self._observe(episode), episode.earned, False, False, self._task.turn_info()
        [outcome] = self._task.finish([episode])
        return self._observe(episode), outcome.reward, True, False, dict(outcome.info)

    def render(self) -> str | None:
        if not self.render_mode or self._episode is None:
            return None
        return self._task.render(self._episode)

    def close(self) -> None:
        self._task.close()

    def _observe(self, episode: TextEpisode) -> Observation:
        return {key: rows[0] for key, rows in self._task.observe([episode]).items()}
