"""Samples replies: prompts as ids in, and the ids of replies out, with their log-probs."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ppo_gym.rollout.chunks import Chunk, Request


class Sampler(Protocol):
    """Of one rollout."""

    def sample(self, requests: list[Request]) -> list[Chunk]:
        """Takes these on, works on all that it has, and gives the replies that have ended."""


class NextTokens(NamedTuple):
    """One for each row."""

    tokens: Tensor
    log_probs: Tensor
    values: Tensor | None
    kept: Tensor | None  # the ids that top-k and top-p kept, padded with -1


Step = Callable[[list[np.ndarray], list[int], list[np.ndarray]], NextTokens]
"""From sequences, their envs, and the legal ids of each. Where there are none, any is legal."""

_ANY = np.zeros(0, np.int32)


class TokenSampler:
    """Adds one token to every reply at each call, so that others can join between two tokens."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._replies: dict[int, _Reply] = {}  # by env

    def sample(self, requests: list[Request]) -> list[Chunk]:
        if requests:
            new = {request.env: _Reply(request) for request in requests}
            self._replies = dict(sorted((self._replies | new).items()))
        replies = list(self._replies.values())
        masks = [reply.legal() for reply in replies]
        drawn = self._step([reply.sequence() for reply in replies], list(self._replies), masks)
        if drawn.kept is not None:
            masks = [ids[ids >= 0].astype(np.int32) for ids in drawn.kept.cpu().numpy()]
        # Together, for one wait for the device. Any token id is exact in fp32.
        columns = [
            x.float() for x in (drawn.tokens, drawn.log_probs, drawn.values) if x is not None
        ]
        rows = zip(replies, masks, torch.stack(columns, 1).tolist(), strict=True)
        ended = [reply for reply, mask, numbers in rows if reply.add(mask, *numbers)]
        return [self._replies.pop(reply.request.env).chunk() for reply in ended]


class _Reply:
    def __init__(self, request: Request) -> None:
        self.request, self._length = request, len(request.sequence)
        self._sequence = request.sequence
        self._tokens: list[int] = []
        self._log_probs: list[float] = []
        self._values: list[float] = []
        self._masks: list[np.ndarray] = []

    def sequence(self) -> np.ndarray:
        return self._sequence[: self._length]

    def legal(self) -> np.ndarray:
        legal = self.request.legal
        return _ANY if legal is None else np.array(legal(self._tokens), np.int32)

    def add(
        self, mask: np.ndarray, token: float, log_prob: float, value: float | None = None
    ) -> bool:
        """Whether it has ended."""
        if self._length == len(self._sequence):
            self._sequence = np.resize(self._sequence, 2 * self._length)
        self._sequence[self._length] = token
        self._length += 1
        self._tokens.append(int(token))
        self._log_probs.append(log_prob)
        if value is not None:
            self._values.append(value)
        if len(mask):
            self._masks.append(mask)
        return self.request.is_met_by(self._tokens)

    def chunk(self) -> Chunk:
        values = np.array(self._values, np.float32) if self._values else None
        log_probs = np.array(self._log_probs, np.float32)
        return Chunk(self.request, np.array(self._tokens, np.int64), log_probs, values, self._masks)


class Streams:
    """A random stream for each env of a rollout, so that no reply depends on its neighbours."""

    def __init__(self, seed: int | None = None) -> None:
        self._seed = int(torch.randint(2**62, ())) if seed is None else seed
        self._streams: dict[int, np.random.Generator] = {}

    def uniform(self, env_ids: list[int]) -> np.ndarray:
        return np.array([[self._of(env).random()] for env in env_ids], np.float32)

    def seed(self, env: int) -> int:
        return int(self._of(env).integers(2**63))

    def _of(self, env: int) -> np.random.Generator:
        if env not in self._streams:
            self._streams[env] = np.random.default_rng([self._seed, env])
        return self._streams[env]
