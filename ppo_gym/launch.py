"""What torchrun has told this process. Free of torch, so that a command can ask first."""

import os

from ppo_gym.errors import InputError


def is_one_of_several() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def check_alone(what: str) -> None:
    if is_one_of_several():
        raise InputError(f"{what} runs in one process. Start it without torchrun.")
