"""How the observations and actions of Gymnasium's envs read as text."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ppo_gym.errors import InputError, excerpt

Wording = Callable[[Any, Any], str]  # of an observation and the unwrapped env

_MOST_NUMBERS = 256


def wording_for(env: gym.Env, is_needed: bool) -> tuple[Wording, list[str] | None]:
    """The wording, and the names of the actions if they have any."""
    kind = type(env.unwrapped)
    is_unchanged = env.observation_space == env.unwrapped.observation_space
    if kind.__module__.startswith("gymnasium.") and kind.__name__ in _KNOWN and is_unchanged:
        wording, names = _KNOWN[kind.__name__]
        return wording, names.split()
    if is_needed and sum(_sizes(env.observation_space)) > _MOST_NUMBERS:
        raise InputError(
            f"The observations, {excerpt(env.observation_space)}, are too many numbers to read as "
            "text. Describe them with wording (--wording file.py:function)."
        )
    meanings = getattr(env.unwrapped, "get_action_meanings", None)  # as Atari has
    return _plain, meanings() if meanings else None


def _plain(observation: object, env: object) -> str:
    return observation if isinstance(observation, str) else f"Observation: {_value(observation)}."


def _value(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return ", ".join(f"{key} {_value(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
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


_KNOWN: dict[str, tuple[Wording, str]] = {
    "BlackjackEnv": (_blackjack, "stick hit"),
    "FrozenLakeEnv": (_frozen_lake, "left down right up"),
    "CliffWalkingEnv": (_cliff_walking, "up right down left"),
    "TaxiEnv": (_taxi, "south north east west pickup dropoff"),
    "CartPoleEnv": (_cart_pole, "left right"),
}
