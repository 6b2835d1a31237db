"""Brings envs back to where a run by steps stopped, by playing its actions again.

A Gymnasium env cannot be saved, but most are deterministic given their seed and their actions.
"""

import warnings
import zlib
from typing import TYPE_CHECKING

import numpy as np

from ppo_gym.config.fields import Values
from ppo_gym.distributed import ranks
from ppo_gym.errors import InputWarning
from ppo_gym.rollout.actions import Composite, for_env, row_format
from ppo_gym.runs.journal import Journal
from ppo_gym.runs.paths import ACTIONS
from ppo_gym.spaces import leaves
from ppo_gym.training.callbacks import RunnerCallback

if TYPE_CHECKING:
    from ppo_gym.ppo import PPO


class ActionLog(RunnerCallback):
    """Writes each rollout's actions to the run folder, with a checksum of where they led."""

    def __init__(self, ppo: "PPO", journal: Journal) -> None:
        self._ppo, self._journal, self._stepper = ppo, journal, ppo.collector.stepper
        self._state = {"seed": 0, "rollouts": 0, "bytes": 0, "checksum": 0}
        self._unwritten: list[bytes] = []

    def on_iteration(self, report: object) -> None:
        for rank, actions in enumerate(ranks.all_gather(b"".join(self._unwritten))):
            if actions:
                self._journal.append(ACTIONS.format(rank=rank), actions)
        self._unwritten = []

    def state_dict(self) -> Values:
        return {"action_log": ranks.all_gather(self._state)}

    def load_state_dict(self, state: Values) -> None:
        by_rank = state["action_log"]
        has_as_many = len(by_rank) == ranks.world_size()
        if self._ppo.config.num_steps is None:  # whole episodes start afresh
            if not has_as_many:
                _warn("The number of ranks has changed, and with it the episodes in an iteration.")
        elif not has_as_many:
            self._drop_episodes("The number of ranks has changed.")
        elif not self._replay(by_rank[ranks.rank()]):
            self._drop_episodes(
                "Playing the run's actions again did not bring the envs back to where they were: "
                "they are not deterministic, or have changed."
            )

    def add_rollout(self, actions: np.ndarray, reset_with: int | None) -> None:
        """`reset_with` is the seed, if the rollout began with a reset."""
        if reset_with is not None:
            self._state = {"seed": reset_with, "rollouts": 0, "bytes": 0, "checksum": 0}
        space = self._stepper.envs.single_action_space
        rows = (
            actions.astype(np.float32) if isinstance(space, Composite) else for_env(actions, space)
        )
        data = rows.tobytes()
        self._unwritten.append(data)
        self._state = self._state | {
            "rollouts": self._state["rollouts"] + 1,
            "bytes": self._state["bytes"] + len(data),
            "checksum": self._checksum(self._state["checksum"]),
        }

    def _drop_episodes(self, cause: str) -> None:
        self._ppo.drop_episodes()
        _warn(
            f"{cause} Training carries on from fresh episodes, so it will differ from an unbroken "
            "run."
        )

    def _replay(self, state: dict[str, int]) -> bool:
        """Whether the envs went through the same observations as when `state` was taken."""
        stepper, space = self._stepper, self._stepper.envs.single_action_space
        written = self._journal.read(ACTIONS.format(rank=ranks.rank()))
        if len(written) < state["bytes"]:
            return False
        dtype, shape = row_format(space)
        actions = np.frombuffer(written, dtype, offset=len(written) - state["bytes"])
        actions = actions.reshape(-1, *shape)
        stepper.reset(state["seed"])
        checksum = 0
        for _ in range(state["rollouts"]):
            for _ in range(self._ppo.config.num_steps or 0):
                live = int(stepper.live.sum())
                if live > len(actions):
                    return False
                stepper.step(actions[:live].copy())
                actions = actions[live:]
            checksum = self._checksum(checksum)
        self._state = state
        return checksum == state["checksum"]

    def _checksum(self, so_far: int) -> int:
        return zlib.crc32(b"".join(leaf.tobytes() for leaf in leaves(self._stepper.obs)), so_far)


def _warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=2)
