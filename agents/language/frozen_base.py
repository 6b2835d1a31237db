"""Keeps what a trunk's frozen blocks gave while acting, so that later passes can skip them."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ppo_gym.agents.language.tokens import TokenBatch
from ppo_gym.models.causal_lm import blocks_of, replacing_forward


class FrozenBase:
    """The output of a trunk's frozen blocks in each env's last episode of one rollout."""

    def __init__(self, trunk: nn.Module) -> None:
        self.trunk, self.blocks = trunk, _frozen_blocks(trunk)
        self.share_of_trunk = len(self.blocks) / len(blocks_of(trunk))
        self._frozen = [weight for weight in trunk.parameters() if not weight.requires_grad]
        self._recorded_with = self._versions()
        self._tokens: dict[int, np.ndarray] = {}  # by env
        self._outputs: dict[int, list[Tensor]] = {}  # by env, in pieces of [tokens, hidden]
        self._env_of: dict[bytes, int] = {}  # by sequence, once one is asked for

    @contextmanager
    def listening(self) -> Iterator[list[Tensor]]:
        """Collects the output of each pass. It is copied, as the next block may work in place."""
        heard: list[Tensor] = []
        with self.blocks[-1].register_forward_hook(lambda *call: heard.append(call[-1].clone())):
            yield heard

    def record(self, env: int, tokens: np.ndarray, output: Tensor) -> None:
        """`output` is of all `tokens`, padded on the left, or of those new since the last call."""
        if len(output) < len(tokens):
            self._outputs[env].append(output)
        else:
            self._outputs[env] = [output[-len(tokens) :].clone()]
        self._tokens[env], self._env_of = tokens, {}

    def has(self, batch: TokenBatch) -> bool:
        """Whether all of it is recorded, and no script has changed or thawed a weight since."""
        is_recorded = bool(batch.keys) and None not in self._envs_of(batch)
        return is_recorded and self._versions() == self._recorded_with

    @contextmanager
    def replaying(self, batch: TokenBatch) -> Iterator[None]:
        """Around a plain pass over a batch that it `has`."""
        rows = [torch.cat(self._outputs[env]) for env in self._envs_of(batch)]
        length = batch.input_ids.shape[1]
        output = torch.stack([pad(row, (0, 0, 0, length - len(row))) for row in rows])
        with replacing_forward(self.blocks, lambda _: lambda *args, **kwargs: output):
            yield

    def _envs_of(self, batch: TokenBatch) -> list[Any]:
        self._env_of = self._env_of or {x.tobytes(): env for env, x in self._tokens.items()}
        return [self._env_of.get(key) for key in batch.keys]

    def _versions(self) -> list[tuple[int, int, bool]]:
        return [(x.data_ptr(), x._version, x.requires_grad) for x in self._frozen]


def _frozen_blocks(trunk: nn.Module) -> list[nn.Module]:
    """Those below the first with a trained weight. None if, say, the embeddings are trained."""
    blocks = blocks_of(trunk)
    if _trained(trunk) != _trained(blocks):
        return []
    return list(takewhile(lambda block: not _trained(block), blocks))


def _trained(module: nn.Module) -> set[int]:
    return {id(weight) for weight in module.parameters() if weight.requires_grad}
