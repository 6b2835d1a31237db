"""Token observations: their batch, and a rollout store that keeps each token once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from ppo_gym.errors import InputError
from ppo_gym.tensors import to_device

KEPT_IDS = "kept_ids"  # the agent adds this key to an observation: the ids that top-k/top-p kept


@dataclass(frozen=True)
class TokenBatch:
    """Step i observed `input_ids[sequence[i], : position[i] + 1]`."""

    input_ids: Tensor  # [sequences, length], padded on the right
    sequence: Tensor  # [steps]
    position: Tensor  # [steps]
    tokens: tuple[np.ndarray, ...] = ()  # each sequence up to its last step here, on the CPU
    keys: tuple[bytes, ...] = ()  # each whole sequence, as a key of the activation cache
    allowed: Tensor | None = None  # [steps, ids]: the legal ones, if any step has a mask


class TokenStore:
    """A rollout's observations. Those of one env that extend each other share a sequence."""

    def __init__(self, device: torch.device) -> None:
        self._sequences: list[np.ndarray] = []
        self._newest: dict[int, int] = {}  # by env: the index of its newest sequence
        self._sequence: list[int] = []  # by row
        self._position: list[int] = []  # by row
        self._allowed: list[np.ndarray] = []  # by row, if the observations have a mask
        self._device = device

    def add(self, obs: Mapping[str, Tensor], env_ids: np.ndarray) -> None:
        for env, tokens in zip(env_ids.tolist(), unpadded(obs), strict=True):
            index = self._newest.get(env)
            if index is not None and extends(tokens, self._sequences[index]):
                self._sequences[index] = tokens
            else:
                index = self._newest[env] = len(self._sequences)
                self._sequences.append(tokens)
            self._sequence.append(index)
            self._position.append(len(tokens) - 1)
        if (allowed := obs.get(KEPT_IDS, obs.get("allowed_ids"))) is not None:
            self._allowed += [ids[ids >= 0].astype(np.int32) for ids in allowed.cpu().numpy()]

    def batch(self, rows: np.ndarray) -> TokenBatch:
        used, sequence = np.unique([self._sequence[row] for row in rows], return_inverse=True)
        position = np.array([self._position[row] for row in rows])
        last = np.zeros(len(used), int)
        np.maximum.at(last, sequence, position)
        tokens = tuple(self._sequences[i][: end + 1] for i, end in zip(used, last, strict=True))
        return TokenBatch(
            input_ids=to_device(self._device, padded(tokens)),
            sequence=to_device(self._device, sequence),
            position=to_device(self._device, position),
            tokens=tokens,
            keys=tuple(self._sequences[index].tobytes() for index in used),
            allowed=_padded_allowed(
                [self._allowed[row] for row in rows if self._allowed], self._device
            ),
        )

    def sequence_ids(self) -> np.ndarray:
        return np.array(self._sequence, int)


def unpadded(obs: Mapping[str, Tensor]) -> list[np.ndarray]:
    """Each row's tokens, chosen by the attention mask, since the pad id may be a real token."""
    ids = obs["input_ids"].cpu().numpy()
    mask = obs["attention_mask"].cpu().numpy() != 0
    if not mask.any(1).all():
        raise InputError("An observation has no tokens. Start each episode with at least one.")
    return [row[real] for row, real in zip(ids, mask, strict=True)]


def allowed_ids(obs: Mapping[str, Tensor], device: torch.device) -> Tensor | None:
    if "allowed_ids" not in obs:
        return None
    return _padded_allowed([ids[ids >= 0] for ids in obs["allowed_ids"].cpu().numpy()], device)


def _padded_allowed(allowed: list[np.ndarray], device: torch.device) -> Tensor | None:
    """Legal ids `[rows, ids]`, padded with -1. None if no row is restricted."""
    if not any(map(len, allowed)):
        return None
    return to_device(device, padded([ids + 1 for ids in allowed]) - 1)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """The length of the common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    """`[rows, longest]`, padded with 0 on the right."""
    table = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table


def extends(tokens: np.ndarray, earlier: np.ndarray) -> bool:
    return len(tokens) > len(earlier) and np.array_equal(tokens[: len(earlier)], earlier)


def is_token_space(space: Space) -> bool:
    return isinstance(space, spaces.Dict) and {"input_ids", "attention_mask"} <= set(space.spaces)
