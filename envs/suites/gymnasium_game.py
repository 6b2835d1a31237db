"""Any Gymnasium env whose actions are few, or are text, as a dialogue."""

import inspect
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ppo_gym import limits
from ppo_gym.envs import user_code
from ppo_gym.envs.control.wrappers import checked_mask, mask_of
from ppo_gym.envs.randomness import OwnRandomness
from ppo_gym.envs.suites.wordings import wording_for
from ppo_gym.errors import InputError, excerpt

_USUAL_TURNS = 50  # for an env without a time limit


class GymnasiumGame:
    """`wording` turns an observation into text, and `choices` name the actions of a `Discrete`.

    The model names only those that the env's mask allows, unless `action_mask` is off.
    """

    is_reusable = True

    def __init__(
        self,
        task: str,
        wording: Callable[..., str] | str | None = None,
        choices: Sequence[str] | None = None,
        action_mask: bool = True,
        **env_kwargs: Any,
    ) -> None:
        if module := task.rpartition(":")[0]:
            user_code.import_location(module)
        with OwnRandomness(0).in_use():
            self._env = env = gym.make(
                task.rpartition(":")[2], disable_env_checker=True, **env_kwargs
            )
        self._wording = user_code.import_named(wording) if isinstance(wording, str) else wording
        self._usual_wording, names = wording_for(env, is_needed=wording is None)
        self._actions: dict[str, int] | None = None
        self._choices, self._is_masked = choices, action_mask
        turns = env.spec and env.spec.max_episode_steps
        self.env_defaults: dict[str, object] = {"max_turns": turns or _USUAL_TURNS}
        if isinstance(env.action_space, spaces.Discrete):
            self._actions = _actions_by_name(task, env.action_space, choices or names)
            self._choices = list(self._actions)
            # As for an MLP, the observation is all that the policy sees.
            self.env_defaults["history"] = False
            self.env_defaults["choices"] = tuple(self._actions)  # so that the run records them
        elif not isinstance(env.action_space, spaces.Text):
            raise InputError(
                f"A language model can play an env whose actions are Discrete or Text, and {task} "
                f"has {excerpt(env.action_space)}. Wrap the env, or leave out --model."
            )

    def start(self, rng: np.random.Generator, seed: int) -> str:
        self._randomness, self.is_success = OwnRandomness(seed), None
        with self._randomness.in_use():
            return self._text(*self._env.reset(seed=seed))

    def respond(self, reply: str) -> tuple[str | None, Any]:
        action = reply if self._actions is None else self._actions[reply]
        with self._randomness.in_use():
            observation, reward, terminated, truncated, info = self._env.step(action)
            self.is_success = info.get("is_success")
            return None if terminated or truncated else self._text(observation, info), reward

    def legal_replies(self) -> Sequence[str] | None:
        return self._choices

    def _text(self, observation: object, info: dict[str, Any]) -> str:
        is_masked = self._is_masked and mask_of(self._env, observation, info) is not None
        if is_masked and self._actions is not None:
            mask = checked_mask(self._env, observation, info)
            self._choices = list(compress(self._actions, mask))
        if self._wording is None:
            text = self._usual_wording(observation, self._env.unwrapped)
            if self._actions is None:
                return text
            *others, last = self._actions
            return f"Say {', '.join(others)} or {last}. {text}" if others else text
        extras = {"env": self._env.unwrapped, "info": info}
        named = inspect.signature(self._wording).parameters
        said = self._wording(observation, **{k: x for k, x in extras.items() if k in named})
        if not isinstance(said, str):
            raise InputError(f"The wording gave {excerpt(said)}. Make it return text.")
        return said


def _actions_by_name(
    task: str, space: spaces.Discrete, names: Sequence[str] | None
) -> dict[str, int]:
    limits.CHOICES.check(int(space.n), f"{task} would have", "Leave out --model.")
    actions = range(int(space.start), int(space.start + space.n))
    names = names or list(map(str, actions))
    if len(set(names)) != len(actions) or len(names) != len(actions):
        raise InputError(
            f"{task} has {len(actions)} actions, so give choices (--choices) that many different "
            f"names, and not {excerpt(list(names))}."
        )
    return dict(zip(names, actions, strict=True))
