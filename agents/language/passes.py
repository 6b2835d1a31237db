"""Chooses how a language agent's trunks are run: the quickest way that is right for the model."""

import warnings
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ppo_gym.agents.language import self_check
from ppo_gym.agents.language.decoding import Decoder, PlainDecoder, pass_sharing_start, plain_pass
from ppo_gym.agents.language.frozen_base import FrozenBase
from ppo_gym.agents.language.tokens import TokenBatch
from ppo_gym.errors import InputWarning
from ppo_gym.models import causal_lm
from ppo_gym.models.fast_layers import sparse_embedding_gradient
from ppo_gym.models.pretrained import quiet_transformers

_WORTH_SHARING = 64  # tokens saved, against the cost of a second pass


class Passes:
    """`trunks` are the policy's, and the critic's if it has one. Under `saves_memory` blocks are
    computed again in the backward pass, and nothing is kept for speed."""

    def __init__(self, trunks: list[nn.Module], saves_memory: bool) -> None:
        policy, self._saves_memory = trunks[0], saves_memory
        self._base: FrozenBase | None = None
        with quiet_transformers():
            self.has_cache = self_check.cache_works(policy)
            self.can_share = self.has_cache and all(map(self_check.sharing_works, trunks))
            self.can_replay = self.has_cache and self_check.replay_works(policy)
        if not self.has_cache:
            message = f"{type(policy).__name__} is sampled without a cache, which is slower."
            warnings.warn(message, InputWarning, stacklevel=3)

    def new_decoder(self, trunk: nn.Module, is_sharded: bool) -> Any:
        """For one rollout."""
        self._base = None
        if not self.has_cache:
            return PlainDecoder(trunk)
        if is_sharded or self._saves_memory:
            # Sharded ranks must all run the trunk equally often.
            return Decoder(trunk, in_chunks=not is_sharded)
        if self.can_replay and (base := FrozenBase(trunk)).blocks:
            self._base = base
        return Decoder(trunk, base=self._base, may_round=True)

    def hidden(self, trunk: nn.Module, batch: TokenBatch, is_sharded: bool) -> Tensor:
        """The trunk's output at each step, `[steps, hidden]`, from one pass per sequence."""
        ids, first = batch.input_ids, 0
        with nullcontext() if is_sharded else sparse_embedding_gradient(trunk):
            if self._saves_memory and torch.is_grad_enabled():
                with causal_lm.recomputing(trunk):
                    hidden = plain_pass(trunk, ids)
            elif is_sharded:
                hidden = plain_pass(trunk, ids)
            elif base := self._base_for(trunk, batch):
                with base.replaying(batch):
                    hidden = plain_pass(trunk, ids)
            elif self.can_share and batch.shared * (len(ids) - 1) >= _WORTH_SHARING:
                hidden, first = pass_sharing_start(trunk, batch), batch.shared
            else:
                hidden = plain_pass(trunk, ids)
        return hidden[batch.sequence, batch.position - first].float()

    def _base_for(self, trunk: nn.Module, batch: TokenBatch) -> FrozenBase | None:
        """The record, if it is of this batch and saves more than sharing its start would."""
        base, shared = self._base, batch.shared / batch.input_ids.shape[1]
        if base and base.trunk is trunk and base.share_of_trunk >= shared and base.has(batch):
            return base
        return None
