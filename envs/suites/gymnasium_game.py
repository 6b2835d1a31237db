"""Any Gymnasium env with Discrete or Text actions as a dialogue, with observations in words."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ppo_gym import limits
from ppo_gym.envs import user_code
from ppo_gym.envs.control.wrappers import checked_mask, mask_of
from ppo_gym.envs.randomness import OwnRandomness
from ppo_gym.errors import InputError, excerpt

_MAX_NUMBERS = 256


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
        module, _, env_id = task.rpartition(":")
        if module:
            user_code.import_location(module)
        with OwnRandomness(0).in_use():
            self._env = env = gym.make(env_id, disable_env_checker=True, **env_kwargs)
        self._wording = user_code.import_named(wording) if isinstance(wording, str) else wording
        self._default_wording, names = _default_wording(env, is_needed=wording is None)
        self._actions: dict[str, int] | None = None
        self._choices, self._is_masked = choices, action_mask
        turns = env.spec and env.spec.max_episode_steps
        self.env_defaults: dict[str, object] = {"max_turns": turns}
        if isinstance(env.action_space, spaces.Discrete):
            self._actions = actions_by_name(task, env.action_space, choices or names)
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
        self._randomness = OwnRandomness(seed)
        self.is_success = None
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
            text = self._default_wording(observation, self._env.unwrapped)
            if self._actions is None:
                return text
            *others, last = self._actions
            return f"Say {', '.join(others)} or {last}. {text}" if others else text
        return worded(self._wording, observation, env=self._env.unwrapped, info=info)


def worded(wording: Callable[..., object], observation: object, **extras: object) -> str:
    """A user's wording gets those of `extras` that it names."""
    parameters = inspect.signature(wording).parameters
    described = wording(observation, **{k: x for k, x in extras.items() if k in parameters})
    if not isinstance(described, str):
        raise InputError(f"The wording gave {excerpt(described)}. Make it return text.")
    return described


def check_is_readable(space: gym.Space) -> None:
    if sum(_sizes(space)) > _MAX_NUMBERS:
        raise InputError(
            f"The observations, {excerpt(space)}, are too many numbers to read as text. Describe "
            "them with wording (--wording file.py:function)."
        )


def actions_by_name(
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


Wording = Callable[[Any, Any], str]  # (observation, unwrapped env) -> text


def _default_wording(env: gym.Env, is_needed: bool) -> tuple[Wording, list[str] | None]:
    """The wording, and the names of the actions if they have any."""
    kind = type(env.unwrapped)
    is_unchanged = env.observation_space == env.unwrapped.observation_space
    if (
        kind.__module__.startswith("gymnasium.")
        and kind.__name__ in _BUILT_IN_WORDINGS
        and is_unchanged
    ):
        wording, names = _BUILT_IN_WORDINGS[kind.__name__]
        return wording, names.split()
    if is_needed:
        check_is_readable(env.observation_space)
    meanings = getattr(env.unwrapped, "get_action_meanings", None)  # as Atari has
    return generic_wording, meanings() if meanings else None


def generic_wording(observation: object, env: object) -> str:
    return observation if isinstance(observation, str) else f"Observation: {_format(observation)}."


def _format(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return ", ".join(f"{key} {_format(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format, value))}]"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _sizes(space: gym.Space) -> Iterator[int]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _sizes(part)
    else:
        yield int(np.prod(space.shape or ()))


def _blackjack(observation: tuple[int, int, int], env: object) -> str:
    """The total comes last, where a model with few trained blocks finds it most easily."""
    total, dealer, is_soft = observation
    shown = "ace" if dealer == 1 else dealer
    return f"Dealer shows {shown}, you have {'soft' if is_soft else 'hard'} {total}"


def _frozen_lake(position: int, env: Any) -> str:
    rows = [" ".join(cell.decode() for cell in row) for row in env.desc]
    row, column = divmod(int(position), env.ncol)
    lake = "\n".join(rows)
    return (
        f"Cross the frozen lake to G, and avoid each hole H.\n{lake}\n"
        f"You are in row {row + 1}, column {column + 1}."
    )


def _cliff_walking(position: int, env: Any) -> str:
    row, column = divmod(int(position), 12)
    return (
        "Walk to row 4, column 12. Columns 2 to 11 of row 4 are a cliff. "
        f"You are in row {row + 1}, column {column + 1}."
    )


def _taxi(state: int, env: Any) -> str:
    row, column, passenger, destination = env.decode(state)
    stands = [f"row {y + 1}, column {x + 1}" for y, x in env.locs]
    where = "in the taxi" if passenger == len(stands) else f"at {stands[passenger]}"
    return (
        f"Drive the taxi. The passenger is {where}, and wants to go to {stands[destination]}. "
        f"The taxi is at row {row + 1}, column {column + 1}."
    )


def _cart_pole(observation: np.ndarray, env: object) -> str:
    position, speed, angle, spin = observation
    return (
        f"Balance the pole. The cart is at {position:.2f} with speed {speed:.2f}. The pole leans "
        f"{angle:.2f} and turns at {spin:.2f}."
    )


_BUILT_IN_WORDINGS: dict[str, tuple[Wording, str]] = {
    "BlackjackEnv": (_blackjack, "stick hit"),
    "FrozenLakeEnv": (_frozen_lake, "left down right up"),
    "CliffWalkingEnv": (_cliff_walking, "up right down left"),
    "TaxiEnv": (_taxi, "south north east west pickup dropoff"),
    "CartPoleEnv": (_cart_pole, "left right"),
}
