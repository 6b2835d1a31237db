"""Checks masks of legal actions, which travel in the observation."""

import math

from gymnasium import Space, spaces
from torch import Tensor

from ppo_gym.compute.actions import MASK, mask_size
from ppo_gym.errors import InputError


def check_can_mask(observation_space: Space, action_space: Space) -> None:
    size = mask_size(action_space)
    if size is None:
        raise InputError(
            f"Masks are for Discrete and MultiDiscrete actions, and these are {action_space}. "
            "Leave out action_mask (--action-mask)."
        )
    if not isinstance(observation_space, spaces.Dict) or MASK not in observation_space.spaces:
        raise InputError(
            f'action_mask needs the mask in the observation, under "{MASK}". To put it there, wrap '
            "each env in ppo_gym.envs.ActionMask, or use ppo_gym.make."
        )
    if math.prod(observation_space[MASK].shape or ()) != size:
        raise InputError(
            f"The mask is {observation_space[MASK]}. Give it one entry for each of the {size} "
            f"choices of {action_space}."
        )


def check_not_empty(mask: Tensor, counts: list[int]) -> None:
    """`counts` are the choices of each entry of an action."""
    for entry, part in enumerate(mask.reshape(len(mask), -1).split(counts, 1)):
        if not part.any(1).all():
            where = f" in entry {entry}" if len(counts) > 1 else ""
            raise InputError(
                f"An action mask allows no action{where}. End the episode there, or make one "
                "action legal, such as passing."
            )
