"""What the held-out splits of prompts and of supervised rows have in common."""

import numpy as np

from ppo_gym.errors import InputError
from ppo_gym.settings import name_and_flag


def fixed_shuffle(total: int) -> np.ndarray:
    """Row numbers, the first of which are held out. It ignores the run's seed, so that all runs
    hold out the same rows."""
    return np.random.default_rng(0).permutation(total)


def held_out_count(asked: float, total: int, *, at_least: int, noun: str, setting: str) -> int:
    """How many of `total` to hold out, given a share (below 1) or a count."""
    count = asked
    if 0 < asked < 1:
        count = max(at_least, round(asked * total))
    if not (at_least <= count < total and count == int(count)):
        raise InputError(
            f"Cannot hold out {asked:g} of {total} {noun}. Set {name_and_flag(setting)} to a "
            "share below 1, a smaller count or a file, or to 0 for none."
        )
    return int(count)
