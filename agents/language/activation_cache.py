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
        self._newest: dict[int, np.ndarray] = {}  # by env
        self._outputs: dict[int, list[Tensor]] = {}  # of those, in pieces of [tokens, hidden]
        self._earlier: dict[bytes, list[Tensor]] = {}  # by their key in a `TokenBatch`
        self._all: dict[bytes, list[Tensor]] = {}  # built when it is first needed

    def record(self, env: int, tokens: np.ndarray, output: Tensor) -> None:
        """`output` is of the last of `tokens`. Those before them began the env's last sequence."""
        known, pieces = len(tokens) - len(output), self._outputs.get(env, [])
        if pieces and known < len(self._newest[env]):
            self._earlier[self._newest[env].tobytes()] = pieces
            pieces = [torch.cat(pieces)[:known]]
        pieces.append(output)
        self._newest[env], self._outputs[env], self._all = tokens, pieces, {}

    def covers(self, batch: TokenBatch) -> bool:
        """Whether all of it is recorded, and no frozen weight was changed or unfrozen since."""
        if not batch.keys or not all(key in self._by_key() for key in batch.keys):
            return False
        return self._weight_versions() == self._recorded_versions

    @contextmanager
    def replaying(self, batch: TokenBatch, packing: Packing) -> Iterator[None]:
        """Around a packed pass over a batch that it `covers`. The frozen blocks compute nothing."""
        rows = [torch.cat(self._by_key()[key]) for key in batch.keys]
        output = torch.cat([rows[x.sequence][x.start :][: x.length] for x in packing.runs])[None]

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
    """Those below the first with a trained weight. Empty if, say, the embeddings are trained."""
    blocks = blocks_of(trunk)
    if _trained_weights(trunk) != _trained_weights(blocks):
        return []
    return list(takewhile(lambda block: not _trained_weights(block), blocks))


def _trained_weights(module: nn.Module) -> set[int]:
    return {id(weight) for weight in module.parameters() if weight.requires_grad}
