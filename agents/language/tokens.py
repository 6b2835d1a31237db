"""Token observations: their batch, and a rollout store that keeps each token once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from ppo_gym.errors import InputError
from ppo_gym.rollout.chunks import Chunk
from ppo_gym.tensors import to_device

KEPT_IDS = "kept_ids"  # the agent adds this key to an observation: the ids that top-k/top-p kept
_ANY = np.zeros(0, np.int32)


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
        # By row: its sequence, its last position in that, and the tokens that it adds to it.
        self._table, self._parts = np.zeros((0, 3), int), list[np.ndarray]()
        self._count = 0
        self._allowed: dict[int, np.ndarray] = {}  # by row that has a mask
        self._device = device

    def add(self, obs: Mapping[str, Tensor], env_ids: np.ndarray) -> None:
        rows = []
        for env, tokens in zip(env_ids.tolist(), unpadded(obs), strict=True):
            index, known = self._keep(env, tokens, len(tokens))
            rows.append((index, len(tokens) - 1, len(tokens) - known))
        self._add_rows(np.array(rows), legal_ids(obs.get(KEPT_IDS, obs.get("allowed_ids"))))

    def add_chunk(self, chunk: Chunk) -> None:
        prompt = chunk.request.sequence
        tokens = np.concatenate([prompt, chunk.actions[:-1]])
        index, known = self._keep(chunk.request.env, tokens, len(prompt))
        rows = np.ones((len(chunk.actions), 3), int)
        rows[:, 0], rows[:, 1] = index, np.arange(len(prompt) - 1, len(tokens))
        rows[0, 2] = len(prompt) - known
        self._add_rows(rows, chunk.masks)

    def batch(self, rows: np.ndarray) -> TokenBatch:
        indices, position, _ = self._rows()[rows].T.copy()
        used, sequence = np.unique(indices, return_inverse=True)
        last = np.zeros(len(used), int)
        np.maximum.at(last, sequence, position)
        tokens = tuple(self._sequences[i][: end + 1] for i, end in zip(used, last, strict=True))
        masks = [self._allowed.get(row, _ANY) for row in rows.tolist()] if self._allowed else []
        return TokenBatch(
            input_ids=to_device(self._device, padded(tokens)),
            sequence=to_device(self._device, sequence),
            position=to_device(self._device, position),
            tokens=tokens,
            keys=tuple(self._sequences[index].tobytes() for index in used),
            allowed=padded_ids(masks, self._device),
        )

    def observations(self, rows: np.ndarray) -> dict[str, Tensor]:
        return _as_observations(self._tokens_at(rows))

    def extended(self, rows: np.ndarray, actions: Tensor) -> dict[str, Tensor]:
        return _as_observations(list(map(np.append, self._tokens_at(rows), actions.tolist())))

    def sequence_ids(self) -> np.ndarray:
        return self._rows()[:, 0]

    def tokens(self, rows: np.ndarray) -> np.ndarray:
        return self._rows()[rows, 2]

    def _tokens_at(self, rows: np.ndarray) -> list[np.ndarray]:
        return [self._sequences[index][: last + 1] for index, last, _ in self._rows()[rows]]

    def _keep(self, env: int, tokens: np.ndarray, observed: int) -> tuple[int, int]:
        """Their sequence, and how long that was. The first `observed` are the next observation."""
        index = self._newest.get(env)
        if index is None or not extends(tokens[:observed], self._sequences[index]):
            index = self._newest[env] = len(self._sequences)
            self._sequences.append(tokens[:0])
        known, self._sequences[index] = len(self._sequences[index]), tokens
        return index, known

    def _add_rows(self, rows: np.ndarray, masks: Sequence[np.ndarray]) -> None:
        self._allowed |= {row: ids for row, ids in enumerate(masks, self._count) if len(ids)}
        self._parts.append(rows)
        self._count += len(rows)

    def _rows(self) -> np.ndarray:
        if self._parts:
            self._table, self._parts = np.concatenate([self._table, *self._parts]), []
        return self._table


def unpadded(obs: Mapping[str, Tensor]) -> list[np.ndarray]:
    """Each row's tokens, chosen by the attention mask, since the pad id may be a real token."""
    ids = obs["input_ids"].cpu().numpy()
    mask = obs["attention_mask"].cpu().numpy() != 0
    if not mask.any(1).all():
        raise InputError("An observation has no tokens. Start each episode with at least one.")
    return [row[real] for row, real in zip(ids, mask, strict=True)]


def _as_observations(sequences: list[np.ndarray]) -> dict[str, Tensor]:
    ids = torch.from_numpy(padded(sequences))
    is_real = torch.arange(ids.shape[1]) < torch.tensor(list(map(len, sequences)))[:, None]
    return {"input_ids": ids, "attention_mask": is_real.long()}


def legal_ids(table: Tensor | None) -> list[np.ndarray]:
    """Each row's, without the padding."""
    return [] if table is None else [x[x >= 0].astype(np.int32) for x in table.cpu().numpy()]


def padded_ids(allowed: list[np.ndarray], device: torch.device) -> Tensor | None:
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
