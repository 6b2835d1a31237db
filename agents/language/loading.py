"""From a language agent's arguments to a model that is ready to train."""

import hashlib
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ppo_gym.agents.language.settings import LanguageSettings
from ppo_gym.agents.language.value_head import check_critic_model
from ppo_gym.errors import InputError
from ppo_gym.models import causal_lm, frozen, lora
from ppo_gym.models.pretrained import load_tokenizer, portable_name
from ppo_gym.models.revisions import pinned, repository

if TYPE_CHECKING:
    from peft import PeftModel

_FINGERPRINT_SAMPLES = 61  # of each weight. Run folders record the result, so this cannot change.


@dataclass(frozen=True)
class LoadedPolicy:
    model: "PreTrainedModel | PeftModel"  # with only the weights to train unfrozen, and in fp32
    tokenizer: PreTrainedTokenizerBase
    settings: LanguageSettings  # with the rank of an adapter that the model came with
    source: str  # the name that loads this model again, or "" if none does


def load_policy(
    model: "str | os.PathLike | PreTrainedModel | PeftModel",
    tokenizer: str | os.PathLike | PreTrainedTokenizerBase | None,
    settings: LanguageSettings,
    seed: int,
) -> LoadedPolicy:
    """Whatever small files can show to be wrong is refused before the weights load."""
    if isinstance(model, str | os.PathLike):
        source = model = pinned(portable_name(model), settings.revision)
        causal_lm.check_causal(model, settings.train_blocks)
        if isinstance(tokenizer, str) and repository(tokenizer) == repository(source):
            tokenizer = source
        tokenizer = _tokenizer_for(source, tokenizer)
        causal_lm.check_vocabulary(source, tokenizer)
    elif settings.revision is not None:
        raise InputError("revision is for a model's name, and this model is loaded already.")
    else:
        name = portable_name(model.name_or_path or "")
        # An adapted or a quantised model has the name of the one that it was made from.
        source = "" if lora.rank_of(model) or frozen.is_quantized(model) else name
        tokenizer = _tokenizer_for(name, tokenizer)
    has_adapter = lora.adapter_base(model) if isinstance(model, str) else lora.rank_of(model)
    trains_all = settings.train_blocks == "all" and not (settings.lora_rank or has_adapter)
    if trains_all and settings.frozen_dtype != "fp32":
        raise InputError(
            "frozen_dtype (--frozen-dtype) is for frozen weights, and here all are trained. Add "
            "lora_rank (--lora-rank) or train_blocks (--train-blocks), or leave it out."
        )
    if settings.lora_rank:
        lora.peft()  # raises if it is not installed
    if settings.critic_model is not None:
        critic_model = portable_name(settings.critic_model)
        check_critic_model(critic_model, tokenizer)
        settings = replace(settings, critic_model=critic_model)

    if isinstance(model, str | os.PathLike):
        model = causal_lm.load_causal(model, settings.frozen_dtype)
    elif source and settings.frozen_dtype == "bf16":
        frozen.round_weights(model)
    settings = replace(settings, lora_rank=settings.lora_rank or lora.rank_of(model))
    if frozen.is_quantized(model) and not settings.lora_rank:
        raise InputError("Quantised weights cannot be trained. Set lora_rank (--lora-rank).")
    if settings.frozen_dtype == "fp32":
        frozen.store(model, "fp32")  # first, or a new adapter would be rounded as the model is
    causal_lm.check_embeddings(len(cast(Tensor, model.get_input_embeddings().weight)), tokenizer)
    if settings.lora_rank:
        model = lora.train_adapter(model, settings.lora_rank, settings.lora_alpha, seed)
    if settings.train_blocks != "all":
        causal_lm.freeze_below_top(transformers_model(model, settings), settings.train_blocks)
    frozen.store(model, settings.frozen_dtype)
    frozen.warn_of_surprises(model, settings.frozen_dtype)
    return LoadedPolicy(model, tokenizer, settings, source)


def transformers_model(model: nn.Module, settings: LanguageSettings) -> PreTrainedModel:
    """`model` without peft's wrapper, if it has one."""
    if settings.lora_rank:
        return lora.unwrap(model)
    return cast(PreTrainedModel, model)


def frozen_fingerprint(agent: nn.Module) -> str:
    """A checkpoint leaves frozen weights out. A hash of a sample shows if they have changed."""
    digest = hashlib.sha256()
    for weight in agent.parameters():
        if not weight.requires_grad and weight.ndim:
            stride = weight.numel() // _FINGERPRINT_SAMPLES + 1
            indices = np.arange(0, weight.numel(), stride)
            sample = weight.data[np.unravel_index(indices, weight.shape)]
            digest.update(sample.cpu().float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _tokenizer_for(
    model_name: str, tokenizer: str | os.PathLike | PreTrainedTokenizerBase | None
) -> PreTrainedTokenizerBase:
    if tokenizer is None:
        if not model_name:
            raise InputError("This model was built in memory, so pass its tokenizer too.")
        tokenizer = causal_lm.tokenizer_beside(model_name)
    if isinstance(tokenizer, str | os.PathLike):
        return load_tokenizer(tokenizer, "tokenizer")
    return tokenizer
