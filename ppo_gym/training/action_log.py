"""Brings envs back to where a run by steps stopped, by playing its actions again.

A Gymnasium env cannot be saved, but most are deterministic given their seed and their actions.
"""

import zlib

import numpy as np

from ppo_gym.rollout.actions import Composite, for_env, row_format
from ppo_gym.rollout.stepper import Stepper
from ppo_gym.rollout.trees import leaves


class ActionLog:
    """Takes each rollout's actions for the run folder, and keeps a checksum of where they led."""

    def __init__(self, stepper: Stepper, num_steps: int) -> None:
        self.state = {"seed": 0, "rollouts": 0, "bytes": 0, "checksum": 0}
        self._stepper, self._num_steps = stepper, num_steps
        self._unwritten: list[bytes] = []

    def add_rollout(self, actions: np.ndarray, reset_with: int | None) -> None:
        """`reset_with` is the seed, if the rollout began with a reset."""
        if reset_with is not None:
            self.state = {"seed": reset_with, "rollouts": 0, "bytes": 0, "checksum": 0}
        space = self._stepper.envs.single_action_space
        rows = (
            actions.astype(np.float32) if isinstance(space, Composite) else for_env(actions, space)
        )
        data = rows.tobytes()
        self._unwritten.append(data)
        self.state = self.state | {
            "rollouts": self.state["rollouts"] + 1,
            "bytes": self.state["bytes"] + len(data),
            "checksum": self._checksum(self.state["checksum"]),
        }

    def take_unwritten(self) -> bytes:
        data, self._unwritten = b"".join(self._unwritten), []
        return data

    def replay(self, state: dict[str, int], written: bytes) -> bool:
        """Whether the envs went through the same observations as when `state` was taken."""
        stepper, space = self._stepper, self._stepper.envs.single_action_space
        if len(written) < state["bytes"]:
            return False
        dtype, shape = row_format(space)
        actions = np.frombuffer(written, dtype, offset=len(written) - state["bytes"])
        actions = actions.reshape(-1, *shape)
        stepper.reset(state["seed"])
        checksum = 0
        for _ in range(state["rollouts"]):
            for _ in range(self._num_steps):
                live = int(stepper.live.sum())
                if live > len(actions):
                    return False
                stepper.step(actions[:live].copy())
                actions = actions[live:]
            checksum = self._checksum(checksum)
        self.state = state
        return checksum == state["checksum"]

    def _checksum(self, so_far: int) -> int:
        return zlib.crc32(b"".join(leaf.tobytes() for leaf in leaves(self._stepper.obs)), so_far)
