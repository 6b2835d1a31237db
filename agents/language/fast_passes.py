"""Replaces `PlainPasses` with the quickest passes that are right for the model.

Every shortcut of a language agent starts in this file, so without it none is taken.
"""

import warnings
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ppo_gym.agents.language import self_check
from ppo_gym.agents.language.activation_cache import ActivationCache
from ppo_gym.agents.language.decoding import CachedDecoder
from ppo_gym.agents.language.passes import Decoder, PlainPasses
from ppo_gym.agents.language.prefix_sharing import shared_prefix_pass
from ppo_gym.agents.language.settings import LanguageSettings
from ppo_gym.agents.language.tokens import TokenBatch
from ppo_gym.compute.devices import keep_freed_memory
from ppo_gym.errors import InputWarning
from ppo_gym.models import fast_layers, lora
from ppo_gym.models.bf16 import with_bf16_backward
from ppo_gym.models.pretrained import quiet_transformers

_MIN_TOKENS_SAVED = 64  # by prefix sharing, to pay for its second pass


class FastPasses:
    """Patches `model` in place, and finds out which shortcuts give its own numbers.

    `trunks` are the policy's, and the critic's if it has one. Under gradient checkpointing or
    sharding memory is short, so activations and rounded weights are not kept.
    """

    def __init__(
        self, model: nn.Module, trunks: list[PreTrainedModel], settings: LanguageSettings
    ) -> None:
        self._gradient_checkpointing = settings.gradient_checkpointing
        self._plain = PlainPasses(settings.gradient_checkpointing)
        self._activations: ActivationCache | None = None  # of the latest rollout
        policy_trunk, *critic_trunks = trunks
        _patch_policy(model, settings)
        for trunk in critic_trunks:
            if settings.critic_model is None:
                _patch_policy(trunk, settings)  # it is a copy of the policy's trunk
            else:
                fast_layers.speed_up(trunk)
        keep_freed_memory()

        self._can_share_prefix = self._can_replay = False
        with quiet_transformers():
            self._has_kv_cache = self_check.kv_cache_works(policy_trunk)
            if self._has_kv_cache:
                self._can_share_prefix = all(map(self_check.prefix_sharing_works, trunks))
                self._can_replay = self_check.replay_works(policy_trunk)
        if not self._has_kv_cache:
            message = f"{type(policy_trunk).__name__} is sampled without a cache, which is slower."
            warnings.warn(message, InputWarning, stacklevel=3)

    def new_decoder(self, trunk: PreTrainedModel, is_sharded: bool) -> Decoder:
        self._activations = None
        if not self._has_kv_cache:
            return self._plain.new_decoder(trunk, is_sharded)
        if is_sharded:
            # All ranks must run the trunk equally often, however long their prompts are.
            return CachedDecoder(trunk, chunked_prefill=False)
        if self._gradient_checkpointing:
            return CachedDecoder(trunk)
        if self._can_replay:
            activations = ActivationCache(trunk)
            if activations.blocks:  # a script may have unfrozen them since the check
                self._activations = activations
        return CachedDecoder(trunk, activations=self._activations, round_weights=True)

    def hidden(self, trunk: PreTrainedModel, batch: TokenBatch, is_sharded: bool) -> Tensor:
        if is_sharded:
            return self._plain.hidden(trunk, batch, is_sharded)
        with fast_layers.sparse_embedding_gradient(trunk):
            if self._gradient_checkpointing and torch.is_grad_enabled():
                return self._plain.hidden(trunk, batch, is_sharded)
            if activations := self._activations_for(trunk, batch):
                with activations.replaying(batch):
                    return self._plain.hidden(trunk, batch, is_sharded)
            tokens_saved = batch.shared * (len(batch.input_ids) - 1)
            if self._can_share_prefix and tokens_saved >= _MIN_TOKENS_SAVED:
                outputs = shared_prefix_pass(trunk, batch.input_ids, batch.shared)
                return outputs[batch.sequence, batch.position - batch.shared].float()
            return self._plain.hidden(trunk, batch, is_sharded)

    def around_policy(
        self, model: PreTrainedModel, is_sharded: bool
    ) -> AbstractContextManager[None]:
        if is_sharded:
            return nullcontext()
        return fast_layers.tied_head_gradient_last(model)

    def around_head(
        self, model: PreTrainedModel, hidden: Tensor, precision: str
    ) -> AbstractContextManager[None]:
        if precision == "bf16" and hidden.requires_grad and hidden.is_cpu:
            return with_bf16_backward(model.get_output_embeddings())
        return nullcontext()

    def _activations_for(self, trunk: PreTrainedModel, batch: TokenBatch) -> ActivationCache | None:
        """The cached activations, if they cover this batch and save more than prefix sharing."""
        activations = self._activations
        if activations is None or activations.trunk is not trunk:
            return None
        shared_fraction = batch.shared / batch.input_ids.shape[1]
        if activations.frozen_fraction >= shared_fraction and activations.covers(batch):
            return activations
        return None


def _patch_policy(model: nn.Module, settings: LanguageSettings) -> None:
    fast_layers.speed_up(model)
    fast_layers.transpose_frozen_weights(model)
    if settings.lora_rank:
        lora.fuse_layers(model)
