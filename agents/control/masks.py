"""Checks masks of legal actions, which travel in the observation."""

import math

from gymnasium import Space
from torch import Tensor

from ppo_gym.errors import InputError
from ppo_gym.rollout.actions import MASK, TO_IGNORE_MASK, checked_mask_size
from ppo_gym.spaces import parts_of


def check_can_mask(observation_space: Space, action_space: Space) -> None:
    size, mask = checked_mask_size(action_space), parts_of(observation_space)[MASK]
    if math.prod(getattr(mask, "shape", None) or ()) != size:
        raise InputError(
            f"The mask is {mask}. Give it one entry for each of the {size} choices of "
            f"{action_space}, as ppo_gym.envs.ActionMask does. {TO_IGNORE_MASK}"
        )


def check_mask_values(mask: Tensor, counts: list[int]) -> None:
    """`counts` are the choices of each entry of an action."""
    if (mask < 0).any():  # as in a mask to add to logits, where 0 is legal
        raise InputError(f"An action mask is negative. Make it true or false. {TO_IGNORE_MASK}")
    for entry, part in enumerate(mask.reshape(len(mask), -1).split(counts, 1)):
        if not part.any(1).all():
            where = f" in entry {entry}" if len(counts) > 1 else ""
            raise InputError(
                f"An action mask allows no action{where}. End the episode there, or make one "
                "action legal, such as passing."
            )
