"""A model that is to be sharded stays in its checkpoint's dtype until then.

Its weights are then pages of the checkpoint's files, which the ranks of a host share, and no rank
has a whole copy in fp32. Each block is widened just before it is split.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ppo_gym.models import lora
from ppo_gym.models.causal_lm import load_causal
from ppo_gym.models.pretrained import stored_dtype

if TYPE_CHECKING:
    from peft import PeftModel


def load(name: str | os.PathLike) -> "PreTrainedModel | PeftModel | None":
    """None where widening it later would not give what loading it in fp32 gives."""
    model = load_causal(name, stored_dtype(lora.adapter_base(name) or name))
    # Those that a model computes, as Gemma does its embeddings' scale, have been rounded.
    return None if any(map(_is_narrow, model.buffers())) else model


@contextmanager
def widened_while_running(model: nn.Module, blocks: Iterable[nn.Module]) -> Iterator[None]:
    """In this context, each part of `model` is in fp32 for as long as it runs."""
    parts = {block: list(block.parameters()) for block in blocks}
    inside = {module for block in parts for module in block.modules()}
    parts |= {x: list(x.parameters(recurse=False)) for x in model.modules() if x not in inside}
    with ExitStack() as hooks:
        for part, weights in parts.items():
            if stored := {weight: weight.data for weight in weights if _is_narrow(weight)}:
                hooks.enter_context(part.register_forward_pre_hook(partial(_set, stored, True)))
                after = partial(_set, stored, False)
                hooks.enter_context(part.register_forward_hook(after, always_call=True))
        yield


def widened(blocks: Iterable[nn.Module], whole: nn.Module) -> Iterator[nn.Module]:
    """Each block in fp32, when its turn comes. After the last, the rest of `whole` is too."""
    for block in blocks:
        _widen(block)
        yield block
    _widen(whole)


def _widen(module: nn.Module) -> None:
    for weight in filter(_is_narrow, module.parameters()):
        weight.data = weight.data.float()


def _set(stored: dict[nn.Parameter, Tensor], wide: bool, *_: object) -> None:
    for weight, data in stored.items():
        weight.data = data.float() if wide else data


def _is_narrow(weight: Tensor) -> bool:
    return weight.dtype in (torch.bfloat16, torch.float16)
