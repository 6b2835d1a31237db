"""What torchrun has told this process. Free of torch, so that a command can ask first."""

import os

from ppo_gym.errors import InputError


def is_distributed() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def check_single_process(what: str) -> None:
    if is_distributed():
        raise InputError(f"{what} runs in one process. Start it without torchrun.")
