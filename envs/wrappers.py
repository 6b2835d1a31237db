"""Wrappers for control envs."""

import zlib
from itertools import pairwise
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ppo_gym.compute.actions import MASK, mask_size
from ppo_gym.errors import InputError, excerpt

_MINIGRID_CODES = (11, 6, 3)  # objects, colours and states
_MISSION_BITS = 128


class ActionMask(gym.Wrapper):
    """Puts the mask of legal actions into the observation, under `"action_mask"`.

    It comes from there, from that key of `info`, or from the env's `action_masks()`. An observation
    that is no dict goes under `"observation"`.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        size, space = mask_size(env.action_space), env.observation_space
        if size is None:
            raise InputError(
                f"Masks are for Discrete and MultiDiscrete actions, and these are "
                f"{env.action_space}. Leave out action_mask (--action-mask)."
            )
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
        mask = np.ones(self._size) if is_over else mask_of(self.env, obs, info)  # no action follows
        if mask is None:
            raise InputError(
                f'The env gave no mask. Put it in info["{MASK}"] at each reset and step, or in '
                "that key of the observation, or give the env a method action_masks()."
            )
        is_in_parts = isinstance(mask, list | tuple) and np.ndim(mask[0] if mask else 0)
        flat = np.concatenate(mask, None) if is_in_parts else np.ravel(mask)
        if flat.size != self._size:
            raise InputError(
                f"The env's mask is {excerpt(mask)}. Give it {self._size} entries: one for each "
                f"choice of {self.action_space}."
            )
        return with_mask(obs, flat)


def mask_of(env: gym.Env, obs: Any, info: dict[str, Any]) -> Any:
    for source in (obs, info):
        if isinstance(source, dict) and MASK in source:
            return source[MASK]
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
    """Each code of a cell becomes a channel, and the mission a bag of its words and word pairs."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        assert isinstance(env.observation_space, spaces.Dict)
        parts = env.observation_space.spaces
        *sides, _ = parts["image"].shape or ()
        grid = spaces.Box(0, 1, (*sides, sum(_MINIGRID_CODES)), np.uint8)
        mission = spaces.MultiBinary(_MISSION_BITS)
        self.observation_space = spaces.Dict(parts | {"image": grid, "mission": mission})
        self._offsets = np.cumsum(_MINIGRID_CODES) - _MINIGRID_CODES

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        codes, words = observation["image"], observation["mission"].split()
        grid = np.zeros((*codes.shape[:2], sum(_MINIGRID_CODES)), np.uint8)
        np.put_along_axis(grid, codes + self._offsets, 1, axis=2)
        mission = np.zeros(_MISSION_BITS, np.int8)
        for phrase in (*words, *map(" ".join, pairwise(words))):
            mission[zlib.crc32(phrase.encode()) % _MISSION_BITS] = 1
        return observation | {"image": grid, "mission": mission}
