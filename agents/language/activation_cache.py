"""Caches the output of a trunk's frozen blocks while acting, so that later passes can skip them."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor, nn

from ppo_gym.agents.language.packing import Packing
from ppo_gym.agents.language.tokens import TokenBatch
from ppo_gym.models.causal_lm import blocks_of, replacing_forward


class ActivationCache:
    """The output of a trunk's frozen blocks for each sequence of one rollout."""

    def __init__(self, trunk: nn.Module) -> None:
        self.trunk = trunk
        self.blocks = _frozen_blocks(trunk)
        self._frozen_weights = [weight for weight in trunk.parameters() if not weight.requires_grad]
        self._recorded_versions = self._weight_versions()
        self._newest: dict[int, np.ndarray] = {}  # each env's current sequence
        self._outputs: dict[int, list[Tensor]] = {}  # by env, in pieces of [tokens, hidden]
        self._earlier: dict[bytes, list[Tensor]] = {}  # of finished sequences, by `TokenBatch` key
        self._all: dict[bytes, list[Tensor]] = {}  # current and finished, built lazily

    def record(self, env: int, tokens: np.ndarray, output: Tensor) -> None:
        """Stores `output` for the last `len(output)` of `tokens`.

        The tokens before those are a prefix of the sequence that this env recorded last.
        """
        known = len(tokens) - len(output)
        pieces = self._outputs.get(env, [])
        if pieces and known < len(self._newest[env]):
            self._earlier[self._newest[env].tobytes()] = pieces
            pieces = [torch.cat(pieces)[:known]]
        pieces.append(output)
        self._newest[env] = tokens
        self._outputs[env] = pieces
        self._all = {}

    def covers(self, batch: TokenBatch) -> bool:
        """Whether the whole batch is cached, and no frozen weight has changed or been unfrozen."""
        if not batch.keys or not all(key in self._by_key() for key in batch.keys):
            return False
        return self._weight_versions() == self._recorded_versions

    @contextmanager
    def replaying(self, batch: TokenBatch, packing: Packing) -> Iterator[None]:
        """In this context the frozen blocks return the cached output. Check `covers` first."""
        rows = [torch.cat(self._by_key()[key]) for key in batch.keys]
        output = torch.cat([rows[x.sequence][x.start :][: x.length] for x in packing.spans])[None]

        def replay(*args: object, **kwargs: object) -> Tensor:
            return output

        with replacing_forward(self.blocks, lambda block: replay):
            yield

    def _by_key(self) -> dict[bytes, list[Tensor]]:
        if not self._all:
            newest = {tokens.tobytes(): self._outputs[env] for env, tokens in self._newest.items()}
            self._all = self._earlier | newest
        return self._all

    def _weight_versions(self) -> list[tuple[int, int, bool]]:
        return [(x.data_ptr(), x._version, x.requires_grad) for x in self._frozen_weights]


def _frozen_blocks(trunk: nn.Module) -> list[nn.Module]:
    """The blocks below the first trainable one. Empty if a weight outside the blocks trains."""
    blocks = blocks_of(trunk)
    if _trained_weights(trunk) != _trained_weights(blocks):
        return []
    return list(takewhile(lambda block: not _trained_weights(block), blocks))


def _trained_weights(module: nn.Module) -> set[int]:
    return {id(weight) for weight in module.parameters() if weight.requires_grad}
