"""Loads a causal LM of transformers, and finds its trunk (base model), blocks and LM head."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from ppo_gym.distributed.devices import seeded
from ppo_gym.errors import InputError
from ppo_gym.models import lora, quantization
from ppo_gym.models.hub import portable_name, repository, revision_of
from ppo_gym.models.pretrained import (
    load_config,
    load_generation_config,
    load_model,
    quiet_transformers,
    text_config_value,
)

if TYPE_CHECKING:
    from peft import PeftModel

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def check_causal(name: str | os.PathLike, train_blocks: int | str = "all") -> None:
    """Refuse, from its config alone, a model that cannot be trained as asked."""
    config = load_config(lora.adapter_base(name) or name, "model")
    architectures = config.architectures or []
    is_encoder = any(kind.endswith(("ForMaskedLM", "Classification")) for kind in architectures)
    is_known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or _is_vision_language_only(config)
    if not is_known or config.is_encoder_decoder or is_encoder:
        kind = architectures[0] if architectures else config.model_type
        raise InputError(
            f'The model "{name}" is a {kind}, not a causal language model. Name one that '
            "continues text, such as distilbert/distilgpt2."
        )
    quantization.check_trainable(config, name, is_policy=True)
    _check_block_count(train_blocks, text_config_value(config, "num_hidden_layers"))


def load_causal(name: str | os.PathLike, dtype: str = "fp32") -> "PreTrainedModel | PeftModel":
    """The model, or if `name` is an adapter, its base model with that adapter."""
    base = lora.adapter_base(name)
    source = portable_name(base or name)
    if _is_vision_language_only(load_config(source, "model")):
        model = load_model(AutoModelForImageTextToText, source, "model", dtype=dtype)
        model.requires_grad_(False)
        for part in (model.get_decoder(), model.get_output_embeddings()):
            part.requires_grad_()
    else:
        model = load_model(AutoModelForCausalLM, source, "model", dtype=dtype)
    if base is None:
        return model
    model.generation_config = load_generation_config(name) or model.generation_config
    rows = lora.embedding_rows(name, model)
    if rows is not None:  # it was trained with added tokens, and brings their weights
        with quiet_transformers(), seeded(0, torch.device("cpu")):
            model.resize_token_embeddings(rows, mean_resizing=False)
    return lora.load_adapter(model, name)


def check_vocabulary(name: str | os.PathLike, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuse, before its weights load, a model that lacks tokens which the chat template writes."""
    if lora.adapter_base(name) is None:
        check_embeddings(text_config_value(load_config(name, "model"), "vocab_size"), tokenizer)


def check_embeddings(rows: int | None, tokenizer: PreTrainedTokenizerBase) -> None:
    template = str(tokenizer.chat_template)
    needed = [i for i, x in tokenizer.added_tokens_decoder.items() if x.content in template]
    largest = max([*needed, tokenizer.eos_token_id or 0, tokenizer.vocab_size - 1])
    if rows is not None and largest >= rows:
        raise InputError(
            f"The tokenizer has {len(tokenizer):,} tokens, and the model knows {rows:,}. Call "
            "model.resize_token_embeddings(len(tokenizer)) and save it, or use its own tokenizer."
        )


def tokenizer_beside(name: str | os.PathLike) -> str:
    """Where to load the tokenizer from: `name`, or the base of an adapter saved without one."""
    base = lora.adapter_base(name)
    with quiet_transformers():
        if base is None or get_tokenizer_config(repository(name), revision=revision_of(name)):
            return str(name)
    return base


def trunk_of(model: PreTrainedModel) -> PreTrainedModel:
    """The base model: everything below the LM head."""
    if model.base_model is not model:
        return cast(PreTrainedModel, model.base_model)
    return next((x for x in model.children() if isinstance(x, PreTrainedModel)), model)


def blocks_of(trunk: nn.Module) -> nn.ModuleList:
    """The stack of transformer blocks: the list of modules that holds the most weights."""
    if isinstance(trunk, PreTrainedModel) and trunk.config.get_text_config() is not trunk.config:
        trunk = trunk.get_decoder()  # not the vision tower
    lists = [module for module in trunk.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise InputError(f'Found no blocks in {type(trunk).__name__}. Set train_blocks to "all".')
    return max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()))


def freeze_below_top(model: PreTrainedModel, count: int) -> None:
    """Freezes all weights outside the top `count` blocks. It unfreezes none."""
    blocks = blocks_of(trunk_of(model))
    _check_block_count(count, len(blocks))
    top = {id(weight) for block in list(blocks)[-count:] for weight in block.parameters()}
    for weight in model.parameters():
        weight.requires_grad_(weight.requires_grad and id(weight) in top)


@contextmanager
def replacing_forward(
    modules: Iterable[ModuleT], new_forward: Callable[[ModuleT], Callable[..., object]]
) -> Iterator[None]:
    """Inside this context, each module's `forward` is `new_forward(module)`."""
    originals = {module: vars(module).get("forward") for module in modules}  # None: not patched
    try:
        for module in originals:
            module.forward = new_forward(module)
        yield
    finally:
        for module, forward in originals.items():
            vars(module).pop("forward", None)
            if forward is not None:
                module.forward = forward


def gradient_checkpointing(
    trunk: nn.Module, around_block: Callable[[], AbstractContextManager[None]] = nullcontext
) -> AbstractContextManager[None]:
    """A context for a forward pass. Transformers' version needs `train()`, and so dropout.

    A block is computed again within `around_block`.
    """
    contexts: dict[str, Any] = {
        "context_fn": lambda: (nullcontext(), around_block()),
        "preserve_rng_state": False,
    }
    return replacing_forward(
        blocks_of(trunk),
        lambda block: partial(checkpoint, block.forward, use_reentrant=False, **contexts),
    )


def copy_trainable(trunk: PreTrainedModel) -> PreTrainedModel:
    """A second trunk that shares the frozen weights of the first."""
    frozen = {id(weight): weight for weight in trunk.parameters() if not weight.requires_grad}
    return copy.deepcopy(trunk, frozen)


def head_of(model: PreTrainedModel, tokens: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """The function from trunk outputs `[n, hidden]` to logits `[n, vocabulary]`.

    It is the model's own forward pass with the trunk taken out, because `lm_head` alone would
    miss what some models do around it (Gemma caps its logits; Cohere and Granite scale theirs).
    Given `tokens`, a linear head gives the logits of those alone.
    """
    headless = copy.copy(model)
    headless._modules = dict(model._modules)
    trunk = trunk_of(model)
    for name, module in model._modules.items():
        if module is trunk:
            headless._modules[name] = cast(nn.Module, _IdentityTrunk(trunk))
        elif tokens is not None and module is model.get_output_embeddings():
            weight = module.weight[tokens].float()
            bias = None if module.bias is None else module.bias[tokens].float()
            headless._modules[name] = partial(nn.functional.linear, weight=weight, bias=bias)  # type: ignore[assignment]
    return lambda hidden: headless(inputs_embeds=hidden[None], use_cache=False).logits.squeeze(0)


class _IdentityTrunk:
    """Stands in for a trunk, and returns its input as the last hidden state."""

    def __init__(self, trunk: nn.Module) -> None:
        self._trunk = trunk

    def __call__(self, *args: object, inputs_embeds: Tensor, **kwargs: object) -> "_TrunkOutput":
        return _TrunkOutput(inputs_embeds)

    def __getattr__(self, name: str) -> object:
        if name == "decoder":  # OPT calls this in place of the trunk
            return self
        return getattr(self._trunk, name)


class _TrunkOutput:
    """Has a last hidden state. Any other field that a model passes on is None."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


def _is_vision_language_only(config: PreTrainedConfig) -> bool:
    """Whether it is a vision-language model with no text-only class."""
    kind = type(config)
    return kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING


def _check_block_count(wanted: int | str, available: int | None) -> None:
    if isinstance(wanted, int) and available is not None and wanted > available:
        raise InputError(
            f"train_blocks (--train-blocks) is {wanted}, but the model has {available} blocks. "
            'Ask for fewer, or for "all".'
        )
