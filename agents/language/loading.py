"""From a language agent's arguments to a model that is ready to train."""

import hashlib
import os
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ppo_gym.agents.language.value_head import check_critic_model
from ppo_gym.config.agents import LanguageSettings
from ppo_gym.errors import InputError
from ppo_gym.models import causal_lm, frozen, lora, narrow, quantization
from ppo_gym.models.hub import commit_of, pinned, portable_name, repository
from ppo_gym.models.pretrained import checksum, load_tokenizer

if TYPE_CHECKING:
    from peft import PeftModel

_FINGERPRINT_SAMPLES = 61  # of each weight. Run folders record the result, so this cannot change.


@dataclass(frozen=True)
class LoadedPolicy:
    model: "PreTrainedModel | PeftModel"  # with only the weights to train unfrozen, and in fp32
    tokenizer: PreTrainedTokenizerBase
    settings: LanguageSettings  # which load this model again, if a name can
    came_with_adapter: bool
    is_narrow: bool  # its weights are still as they are stored, and not in fp32


def load_policy(
    model: "str | os.PathLike | PreTrainedModel | PeftModel",
    tokenizer: str | os.PathLike | PreTrainedTokenizerBase | None,
    settings: LanguageSettings,
    will_be_sharded: bool = False,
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
        _check_on_one_device(model)
        quantization.check_loaded(cast(PreTrainedModel, model))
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

    is_named = isinstance(model, str)
    is_narrow = is_named and will_be_sharded and settings.frozen_dtype == "fp32"
    if isinstance(model, str | os.PathLike):
        stored = narrow.load(model) if is_narrow else None
        is_narrow = stored is not None
        model = causal_lm.load_causal(model, settings.frozen_dtype) if stored is None else stored
    elif source and settings.frozen_dtype == "bf16":
        frozen.round_weights(model)
    settings = replace(settings, lora_rank=settings.lora_rank or lora.rank_of(model))
    if frozen.is_quantized(model) and not settings.lora_rank:
        raise InputError("Quantised weights cannot be trained. Set lora_rank (--lora-rank).")
    if settings.frozen_dtype == "fp32" and not is_narrow:
        frozen.store(model, "fp32")  # first, or a new adapter would be rounded as the model is
    causal_lm.check_embeddings(len(cast(Tensor, model.get_input_embeddings().weight)), tokenizer)
    if settings.lora_rank:
        model = lora.train_adapter(
            model, settings.lora_rank, settings.lora_alpha, settings.lora_targets, settings.seed
        )
        if is_named:
            lora.name_base(model, source)
    if settings.train_blocks != "all":
        causal_lm.freeze_below_top(transformers_model(model, settings), settings.train_blocks)
    if not is_narrow:
        frozen.store(model, settings.frozen_dtype)
    frozen.warn_of_small_savings(model, settings.frozen_dtype)
    settings = replace(
        settings,
        model=repository(source) or None,
        revision=(commit_of(source) if is_named else None) or settings.revision,
        tokenizer=portable_name(repository(tokenizer.name_or_path)) or None,
    )
    return LoadedPolicy(model, tokenizer, settings, bool(has_adapter), is_narrow)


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


def weight_checksums(agent: nn.Module, policy: LoadedPolicy) -> dict[str, int]:
    """Of the frozen weights and of the trained ones, as they were loaded."""
    # What we draw at random may round otherwise on another machine, and changes no output.
    unused = re.compile(
        r"\.original_module\.|^critic\..*\.lora_" if policy.came_with_adapter else r"\.lora_"
    )
    weights = {name: x for name, x in agent.named_parameters() if not unused.search(name)}
    return {
        "base_fingerprint": checksum(
            {k: x for k, x in weights.items() if not x.requires_grad}, policy.is_narrow
        ),
        "start_fingerprint": checksum(
            {k: x for k, x in weights.items() if x.requires_grad}, policy.is_narrow
        ),
    }


def _check_on_one_device(model: nn.Module) -> None:
    devices = {str(weight.device) for weight in model.parameters()}  # "meta" if it is offloaded
    if len(devices) > 1 or "meta" in devices:
        raise InputError(
            f"This model's weights are on {' and '.join(sorted(devices))}, as a device_map spreads "
            "or offloads them, and training needs them on one device. Load it without device_map. "
            "To split a model over GPUs, use shard (--shard) under torchrun."
        )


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
