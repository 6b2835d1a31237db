"""How this process starts and ends. Free of torch, so that a command can ask first."""

import os
import sys
import threading

from ppo_gym.errors import InputError


def is_distributed() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def check_single_process(what: str) -> None:
    if is_distributed():
        raise InputError(f"{what} runs in one process. Start it without torchrun.")


def leave_hung_threads(code: int) -> None:
    """Python waits for threads before it exits, and one of a user's pool may never end."""
    if any(not x.daemon and x is not threading.current_thread() for x in threading.enumerate()):
        sys.stdout.flush()
        timer = threading.Timer(3, os._exit, [code])
        timer.daemon = True
        timer.start()
