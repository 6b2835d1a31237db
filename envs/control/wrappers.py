"""Wrappers for control envs."""

import zlib
from itertools import pairwise
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ppo_gym.errors import InputError, excerpt
from ppo_gym.rollout.actions import MASK, TO_IGNORE_MASK, checked_mask_size

_MINIGRID_CODES = (11, 6, 3)  # objects, colours and states
_MINIGRID_PICTURES = {"RGBImgObsWrapper", "RGBImgPartialObsWrapper"}
_LARGEST_MINIGRID = 32  # cells on a side
_MISSION_BITS = 128


class ActionMask(gym.Wrapper):
    """Puts the mask of legal actions into the observation, under `"action_mask"`.

    It comes from there, from that key of `info`, or from the env's `action_masks()`. An observation
    that is no dict goes under `"observation"`.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        size, space = checked_mask_size(env.action_space), env.observation_space
        self._size = size
        parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"observation": space}
        self.observation_space = spaces.Dict(parts | {MASK: spaces.MultiBinary(size)})

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return self._masked(obs, info, is_over=False), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._masked(obs, info, terminated or truncated), reward, terminated, truncated, info

    def _masked(self, obs: Any, info: dict[str, Any], is_over: bool) -> dict[str, Any]:
        if is_over:  # no action follows
            return with_mask(obs, np.ones(self._size))
        return with_mask(obs, checked_mask(self.env, obs, info))


def checked_mask(env: gym.Env, obs: Any, info: dict[str, Any]) -> np.ndarray:
    """Flat, with an entry for each choice."""
    mask, size = mask_of(env, obs, info), checked_mask_size(env.action_space)
    if mask is None:
        raise InputError(
            f'The env gave no mask. Put it in info["{MASK}"] at each reset and step, or in that '
            f"key of the observation, or give the env a method action_masks(). {TO_IGNORE_MASK}"
        )
    is_in_parts = isinstance(mask, list | tuple) and np.ndim(mask[0] if mask else 0)
    flat = np.concatenate(mask, None) if is_in_parts else np.ravel(mask)
    if flat.size != size:
        raise InputError(
            f"The env's mask is {excerpt(mask)}. Give it {size} entries: one for each choice of "
            f"{env.action_space}. {TO_IGNORE_MASK}"
        )
    return flat


def mask_of(env: gym.Env, obs: Any, info: dict[str, Any]) -> Any:
    for source in (obs, info):
        if isinstance(source, dict) and MASK in source:
            return source[MASK]
    if f"{MASK}s" in info:
        return info[f"{MASK}s"]
    own = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
    return own() if callable(own) else own


def with_mask(obs: Any, mask: Any) -> dict[str, Any]:
    """Gymnasium gives a `MultiDiscrete` a tuple of masks, and sb3-contrib one long one."""
    is_in_parts = isinstance(mask, tuple) and np.ndim(mask[0]) > 0
    flat = np.concatenate(mask, -1) if is_in_parts else np.asarray(mask)
    if not ((flat == 0) | (flat == 1)).all():
        raise InputError(
            f"The mask is {excerpt(mask)}. Give it an entry for each choice, each true or false."
        )
    return (obs if isinstance(obs, dict) else {"observation": obs}) | {MASK: flat.astype(np.int8)}


class KeepEntries(gym.wrappers.TransformObservation):
    """Hides all of a flat observation but these entries. CartPole's 0 and 2 are its positions."""

    def __init__(self, env: gym.Env, *entries: int) -> None:
        space, index = env.observation_space, list(entries)
        if not (isinstance(space, spaces.Box) and len(space.shape) == 1 and entries):
            raise InputError(f"KeepEntries takes a flat Box and some of its indices, not {space}.")
        kept = spaces.Box(space.low[index], space.high[index], dtype=space.dtype.type)
        super().__init__(env, lambda obs: obs[index], kept)


class MiniGridFeatures(gym.ObservationWrapper):
    """Each code of a cell becomes a channel, and the mission a bag of its words and word pairs.

    A picture, and a mission that a wrapper has turned into numbers, stay as they are.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        assert isinstance(env.observation_space, spaces.Dict)
        parts = dict(env.observation_space.spaces)
        self._channels = _minigrid_channels(env, parts["image"]) if "image" in parts else None
        if self._channels is not None:
            side = max((parts["image"].shape or ())[:2])  # a square tells a CNN which axis is which
            parts["image"] = spaces.Box(0, 1, (side, side, len(self._channels[0])), np.uint8)
        self._reads_mission = np.dtype(parts["mission"].dtype).kind == "U"
        if self._reads_mission:
            parts["mission"] = spaces.MultiBinary(_MISSION_BITS)
        self.observation_space = spaces.Dict(parts)
        self._parts = parts

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        features = dict(observation)
        if self._channels is not None:
            cells, (entries, codes) = observation["image"], self._channels
            features["image"] = grid = np.zeros(self._parts["image"].shape or (), np.uint8)
            grid[: len(cells), : cells.shape[1]] = cells[:, :, entries] == codes
        if self._reads_mission:
            words = observation["mission"].split()
            features["mission"] = bag = np.zeros(_MISSION_BITS, np.int8)
            for phrase in (*words, *map(" ".join, pairwise(words))):
                bag[zlib.crc32(phrase.encode()) % _MISSION_BITS] = 1
        return features


def _minigrid_channels(env: gym.Env, image: spaces.Space) -> tuple[np.ndarray, np.ndarray] | None:
    """For each channel, the entry of a cell that it looks at and the code that turns it on."""
    wrappers, shape = set(), image.shape or ()
    while isinstance(env, gym.Wrapper):
        wrappers.add(type(env).__name__)
        env = env.env
    if wrappers & _MINIGRID_PICTURES or len(shape) != 3 or max(shape) > _LARGEST_MINIGRID:
        return None
    if "SymbolicObsWrapper" in wrappers:  # a cell is its x, its y and its object
        return np.full(_MINIGRID_CODES[0], 2), np.arange(_MINIGRID_CODES[0])
    if "OneHotPartialObsWrapper" in wrappers:
        return np.arange(shape[2]), np.ones(shape[2])
    if shape[2] != len(_MINIGRID_CODES):
        return None
    # In a full view the agent's state is its direction, and the fourth turns no channel on.
    return np.repeat(range(3), _MINIGRID_CODES), np.concatenate([*map(np.arange, _MINIGRID_CODES)])
