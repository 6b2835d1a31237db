"""LoRA adapters, through peft. peft is optional, so it is imported only when one is used."""

import copy
import json
import os
import warnings
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.utils import find_adapter_config_file

from ppo_gym.compute.seeding import seeded
from ppo_gym.errors import InputError, brief
from ppo_gym.models.fast_layers import is_linear


def peft() -> ModuleType:
    try:
        import peft
    except ImportError as error:
        raise InputError("LoRA needs peft: pip install peft") from error
    return peft


def adapter_base(name: str | os.PathLike) -> str | None:
    """If `name` is a saved adapter, the name of the model that it adapts."""
    try:
        file = find_adapter_config_file(str(name))
    except (OSError, ValueError):
        return None  # loading it as a model will say what is wrong
    if file is None:
        return None
    try:
        config = json.loads(Path(file).read_bytes())
        kind, base = config["peft_type"], config["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged ({brief(error)}). Save the adapter again.") from error
    if kind != "LORA" or not base:
        raise InputError(f'"{name}" is no LoRA adapter with a named base. Merge it into its model.')
    return base


def load_adapter(model: Any, name: str | os.PathLike) -> Any:
    library = peft()
    try:
        return library.PeftModel.from_pretrained(model, str(name), is_trainable=True)
    except Exception as error:
        raise InputError(f'Cannot load the adapter "{name}" ({brief(error)}).') from error


def rank_of(model: Any) -> int | None:
    """The rank of the adapter that `model` has, if it has one."""
    configs = getattr(model, "peft_config", None)
    if configs and not hasattr(model, "get_base_model"):
        raise InputError("Pass an adapted model as a peft.PeftModel, or by its adapter's folder.")
    return model.active_peft_config.r if configs else None


def train_adapter(model: Any, rank: int, alpha: float | None, seed: int) -> Any:
    """`model` with only an adapter to train: the one that it has, or else a new one."""
    if rank_of(model) is None:
        return with_new_adapter(model, rank, alpha, seed, task_type="CAUSAL_LM")
    if rank != rank_of(model) or alpha not in (None, model.active_peft_config.lora_alpha):
        raise InputError(
            f"The model has an adapter of rank {rank_of(model)}, and training continues that one. "
            "Leave out lora_rank and lora_alpha, or merge the adapter first."
        )
    model.set_adapter(model.active_adapter)  # one that was loaded for inference is frozen
    return model


def with_new_adapter(model: Any, rank: int, alpha: float | None, seed: int, **config: Any) -> Any:
    config |= {"r": rank, "lora_alpha": alpha or 2 * rank, "target_modules": "all-linear"}
    with seeded(seed, torch.device("cpu")), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fan_in_fan_out")  # peft sets it right for GPT-2
        try:
            return peft().get_peft_model(model, peft().LoraConfig(**config))
        except ValueError as error:
            raise InputError(
                f"peft cannot adapt a {type(model).__name__} ({brief(error)}). Leave out "
                "lora_rank (--lora-rank)."
            ) from error


def merged(model: Any) -> Any:
    """A plain model with the adapter added in. Merging works in place, hence the copy."""
    return copy.deepcopy(model).merge_and_unload()


def fuse_layers(model: nn.Module) -> None:
    """Has each plain LoRA layer add its term in place, where peft makes three tensors of the
    output's size. On a small model that is most of an adapter's cost."""
    layer: Any
    for layer in model.modules():
        is_lora = type(layer) is peft().tuners.lora.Linear and len(layer.lora_A) == 1
        is_lora = is_lora and is_linear(layer.base_layer)
        if is_lora and not layer.lora_variant and not any(layer.lora_bias.values()):
            layer.forward = MethodType(_fused_forward, layer)


def _fused_forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    is_applied = list(self.lora_A) == self.active_adapters and not self.disable_adapters
    if self.training or self.merged or args or kwargs or not is_applied:
        return type(self).forward(self, x, *args, **kwargs)
    [(name, down)], rows = self.lora_A.items(), x.reshape(-1, x.shape[-1])
    output, up = self.base_layer(rows), self.lora_B[name].weight
    output.addmm_(linear(rows, down.weight), up.T.to(output.dtype), alpha=self.scaling[name])
    return output.view(*x.shape[:-1], output.shape[1])
