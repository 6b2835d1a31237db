"""How this process starts and ends. Free of torch, so that a command can ask first."""

import os
import sys
import threading

from ppo_gym.errors import InputError


def is_distributed() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def has_other_hosts() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def check_single_process(what: str) -> None:
    if is_distributed():
        raise InputError(f"{what} runs in one process. Start it without torchrun.")


def leave_hung_threads(code: int) -> None:
    """Python waits for threads before it exits, and one of a user's pool may never end."""

    def leave() -> None:
        if _is_waiting_for_a_thread():
            os._exit(code)

    if _is_waiting_for_a_thread():
        sys.stdout.flush()
        timer = threading.Timer(3, leave)
        timer.daemon = True
        timer.start()


def _is_waiting_for_a_thread() -> bool:
    """It waits for those of a pool even if they are daemons."""
    others = [x for x in threading.enumerate() if x is not threading.main_thread()]
    return any(
        not x.daemon or x.name.startswith(("ThreadPoolExecutor", "asyncio_")) for x in others
    )
