"""The sizes above which input is refused at once. docs/settings.md lists them for users.

Each is far above what training needs, and catches a slip that would hang or exhaust a machine.
"""

from dataclasses import dataclass

from ppo_gym.errors import InputError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str

    def check(self, amount: int, subject: str, way_out: str) -> None:
        if amount > self.most:
            raise InputError(
                f"{subject} {amount:,} {self.unit}, and the limit is {self.most:,}. {way_out}"
            )


NATIVE_ENVS = Limit(2**20, "envs")
COPIED_ENVS = Limit(2**16, "envs")  # each is a Python object: sync envs, and text envs
ASYNC_ENVS = Limit(2**10, "envs")
ROLLOUT = Limit(2**27, "steps")
EVAL_EPISODES = Limit(10**7, "episodes")
SEEDS = Limit(10_000, "seeds")
THREADS = Limit(2**10, "threads")

MLP_WEIGHTS = Limit(2**28, "weights")
LORA_RANK = Limit(2**12, "dimensions")
EPISODE_TOKENS = Limit(2**22, "tokens")
OBSERVED_TOKENS = Limit(2**27, "tokens")  # of all envs together
CHOICES = Limit(256, "legal replies")

DATA_FILE = Limit(2**30, "bytes")
SETTINGS_FILE = Limit(2**20, "bytes")
REQUEST = Limit(2**23, "bytes")  # of a program
COLUMNS = Limit(10_000, "columns")
SHEET = Limit(2**25, "cells")
LINE = Limit(1_000_000, "characters")
NESTING = Limit(50, "levels")
