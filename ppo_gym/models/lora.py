"""LoRA adapters, through peft. peft is optional, so it is imported only when one is used."""

import copy
import json
import os
import re
import warnings
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file

from ppo_gym.distributed.devices import seeded
from ppo_gym.errors import InputError, brief
from ppo_gym.models.frozen import is_quantized
from ppo_gym.models.hub import commit_of, pinned, repository, revision_of
from ppo_gym.models.onednn import is_linear

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel
    from peft.tuners.lora import Linear as LoraLinear


def peft() -> ModuleType:
    try:
        import peft
    except ImportError as error:
        raise InputError("LoRA needs peft: pip install peft") from error
    return peft


def adapter_base(name: str | os.PathLike) -> str | None:
    """If `name` is a saved adapter, the name of the model that it adapts."""
    try:
        file = find_adapter_config_file(repository(name), revision=revision_of(name))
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
    return base if os.path.exists(base) else pinned(base, config.get("revision"))


def embedding_rows(name: str | os.PathLike, model: PreTrainedModel) -> int | None:
    """The size of the vocabulary that an adapter was saved with, if it is not the model's."""
    table = model.get_input_embeddings()
    own_name = next(key for key, module in model.named_modules() if module is table)
    try:
        weights = peft().load_peft_weights(repository(name), "cpu", revision=revision_of(name))
    except Exception:  # loading it as an adapter will say what is wrong
        return None
    ends = (f"{own_name}.weight", f"{own_name}.base_layer.weight")
    rows = {len(weight) for key, weight in weights.items() if key.endswith(ends)}
    return max(rows - {len(cast(Tensor, table.weight))}, default=None)


def load_adapter(model: PreTrainedModel, name: str | os.PathLike) -> "PeftModel":
    library = peft()
    try:
        return library.PeftModel.from_pretrained(
            model, repository(name), is_trainable=True, revision=revision_of(name)
        )
    except Exception as error:
        raise InputError(f'Cannot load the adapter "{name}" ({brief(error)}).') from error


def rank_of(model: nn.Module) -> int | None:
    """The rank of the adapter that `model` has, if it has one."""
    if not getattr(model, "peft_config", None):
        return None
    if not hasattr(model, "get_base_model"):
        raise InputError("Pass an adapted model as a peft.PeftModel, or by its adapter's folder.")
    return cast("LoraConfig", model.active_peft_config).r


def unwrap(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside peft's wrapper. The adapter's layers stay in it."""
    return cast(PreTrainedModel, cast("PeftModel", model).get_base_model())


def train_adapter(
    model: nn.Module, rank: int, alpha: float | None, targets: str, seed: int
) -> "PeftModel":
    """`model` with only an adapter to train: the one that it has, or else a new one."""
    if rank_of(model) is None:
        return with_new_adapter(model, rank, alpha, targets, seed, task_type="CAUSAL_LM")
    adapted = cast("PeftModel", model)
    config = cast("LoraConfig", adapted.active_peft_config)
    if rank != config.r or alpha not in (None, config.lora_alpha):
        raise InputError(
            f"The model has an adapter of rank {config.r}, and training continues that one. "
            "Leave out lora_rank and lora_alpha, or merge the adapter first."
        )
    if config.alora_invocation_tokens:
        raise InputError(
            "The model's adapter is an activated LoRA, which is on for only a part of a text, and "
            "cannot be trained here. Name its base model."
        )
    if getattr(config, "target_modules_to_tie", None):
        _untie_adapters(adapted, config)
    adapted.set_adapter(adapted.active_adapter)  # one that was loaded for inference is frozen
    return adapted


def _untie_adapters(model: "PeftModel", config: "LoraConfig") -> None:
    """peft ties the head's adapter to the embeddings' as two parameters over the same memory,
    which neither an optimiser nor a move to a device keeps in step."""
    head = cast("LoraLinear", model.get_output_embeddings())
    for weight in (*head.lora_A.parameters(), *head.lora_B.parameters()):
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    head.kwargs.pop("tied_adapter", None)
    layers = model.get_base_model().named_modules()
    config.target_modules = [name for name, x in layers if hasattr(x, "lora_A")]
    config.ensure_weight_tying = False
    config.target_modules_to_tie = None


def name_base(model: nn.Module, source: str) -> None:
    """Records the base model's commit in the adapter's config. `source` is what was loaded."""
    config = cast("PeftModel", model).active_peft_config
    config.revision = commit_of(adapter_base(source) or source) or config.revision


def with_new_adapter(
    model: nn.Module,
    rank: int,
    alpha: float | None,
    targets: str,
    seed: int,
    task_type: str | None = None,
) -> "PeftModel":
    """Adapts every linear layer but the head and, if `targets` is "all", every expert, in place."""
    config = peft().LoraConfig(
        r=rank, lora_alpha=alpha or 2 * rank, target_modules="all-linear", task_type=task_type
    )
    # Their kernels read these weights directly, and would skip an adapter.
    mixers = _state_space_mixers(model, config)
    excluded = [f"{name}.{x}" for name in mixers for x in ("out_proj", "dt_proj")]
    config.exclude_modules = [*excluded, *_unadaptable_linears(model)] or None
    if targets == "all":
        config.target_parameters = _fused_experts(model) or None
    with seeded(seed, torch.device("cpu")), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fan_in_fan_out")  # peft sets it right for GPT-2
        try:
            return peft().get_peft_model(model, config)
        except ValueError as error:
            raise InputError(
                f"peft cannot adapt a {type(model).__name__} ({brief(error)}). Leave out "
                "lora_rank (--lora-rank)."
            ) from error


def _fused_experts(model: nn.Module) -> list[str]:
    """The names of MoE weights that are stacked in one 3D tensor, outside any linear layer."""
    return sorted(
        {
            f"{path.rpartition('.')[2]}.{name}"
            for path, module in model.named_modules()
            if type(module).__name__.endswith("Experts")
            for name, weight in module.named_parameters(recurse=False)
            if weight.ndim == 3
        }
    )


def _unadaptable_linears(model: nn.Module) -> list[str]:
    """Subclasses of `nn.Linear` whose output is not a plain projection, such as MoE routers."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and re.search("Router|Grouped", type(module).__name__)
    ]


def _state_space_mixers(model: nn.Module, config: "LoraConfig") -> list[str]:
    """Mamba's layers, by name, in a model for which peft refuses to adapt all of them."""
    mixers = [
        name
        for name, x in model.named_modules()
        if "A_log" in dict(x.named_parameters(recurse=False))
    ]
    if not mixers:
        return []
    with torch.device("meta"):
        empty = type(model)(model.config)
        try:
            peft().get_peft_model(empty, copy.deepcopy(config))
        except ValueError:
            return mixers
    return []


def merged(model: nn.Module) -> PreTrainedModel:
    """A plain model with the adapter added in. Merging works in place, hence the copy."""
    if is_quantized(model):
        raise InputError(
            "Merging into quantised weights would round the adapter away. Export it alone, with "
            "adapter=True (--adapter)."
        )
    adapted = cast("PeftModel", copy.deepcopy(model).float())
    # An adapter may be on one of two tied layers, so each gets a weight of its own to merge into.
    tied = _untie(unwrap(adapted))
    try:
        with warnings.catch_warnings(action="ignore"):  # of tied layers
            plain = adapted.merge_and_unload()
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"Cannot merge the adapter ({brief(error)}). Export it alone, with adapter=True "
            "(--adapter)."
        ) from error
    if tied:
        head, table = plain.get_output_embeddings(), plain.get_input_embeddings()
        if is_tied := torch.equal(head.weight, table.weight):
            head.weight = table.weight
        for config in (plain.config, plain.config.get_text_config()):
            config.tie_word_embeddings = is_tied
    return plain


def _untie(model: PreTrainedModel) -> bool:
    """Gives the head a copy of the embeddings, if it shares them."""
    shared = {id(weight) for weight in model.get_input_embeddings().parameters()}
    was_tied = False
    for layer in model.get_output_embeddings().modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if id(weight) in shared:
                setattr(layer, name, nn.Parameter(weight.detach().clone()))
                was_tied = True
    return was_tied


def adapter_weights(module: nn.Module) -> tuple[Tensor, Tensor] | None:
    """LoRA's A and scaled B, if the module is a linear layer with one plain, active adapter."""
    layer = cast("LoraLinear", module)
    is_stock = hasattr(module, "lora_A") and type(module) is peft().tuners.lora.Linear
    if not (is_stock and "forward" not in vars(module) and _is_plain(layer) and _is_in_use(layer)):
        return None
    [name] = layer.lora_A
    down, up = (cast(Tensor, x[name].weight) for x in (layer.lora_A, layer.lora_B))
    return down, up * layer.scaling[name]


def _is_in_use(layer: "LoraLinear") -> bool:
    is_active = list(layer.lora_A) == layer.active_adapters and not layer.disable_adapters
    return is_active and not (layer.training or layer.merged)


def _is_plain(layer: "LoraLinear") -> bool:
    """Whether it is one adapter on a linear layer, with no bias and no variant such as DoRA."""
    return (
        len(layer.lora_A) == 1
        and is_linear(layer.base_layer)
        and not layer.lora_variant
        and not any(layer.lora_bias.values())
    )
