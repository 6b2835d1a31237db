"""Quantised checkpoints: which are widened as they load, which stay, and which are refused."""

import os
from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from ppo_gym.errors import InputError

# Their kernels have no backward pass, and transformers can multiply their scales in.
_DEQUANTIZED = ("fp8", "mxfp4", "compressed-tensors")
_BITSANDBYTES = "bitsandbytes"
_WAY_OUT = "Name the model's unquantised version."


def method_of(config: PreTrainedConfig) -> str | None:
    entry = _entry(config)
    if not entry:
        return None
    if entry.get("load_in_4bit") or entry.get("load_in_8bit"):
        return _BITSANDBYTES
    method = entry.get("quant_method")
    return str(getattr(method, "value", method))


def prepare_loading(config: PreTrainedConfig, name: str | os.PathLike) -> None:
    """Changes `config` so that its checkpoint loads alike with and without a GPU."""
    method, entry = method_of(config), _entry(config)
    if method in _DEQUANTIZED:
        config.quantization_config = entry | {"dequantize": True}
    elif method not in (None, _BITSANDBYTES, *AUTO_QUANTIZER_MAPPING):  # it would be ignored
        raise InputError(f'transformers cannot read "{name}", quantised by {method}. {_WAY_OUT}')


def check_scales_used(unused_keys: Iterable[str], name: str | os.PathLike) -> None:
    """Where the config does not say that weights are quantised, their scales are dropped."""
    if scales := sorted(key for key in unused_keys if "weight_scale" in key):
        raise InputError(
            f'"{name}" has quantised weights, and transformers does not apply their scales '
            f"({scales[0]}). {_WAY_OUT}"
        )


def check_trainable(config: PreTrainedConfig, name: str | os.PathLike, is_policy: bool) -> None:
    """Of a checkpoint, before its weights load. Only a policy takes an adapter."""
    method = method_of(config)
    if method not in (None, *_DEQUANTIZED) and not (method == _BITSANDBYTES and is_policy):
        raise InputError(f'"{name}" is quantised by {method}, and cannot be trained. {_WAY_OUT}')


def check_loaded(model: PreTrainedModel) -> None:
    """Of a model that the user has loaded."""
    method = method_of(model.config)
    if any(x.is_floating_point() and x.element_size() == 1 for x in model.parameters()):
        method = "FP8"
    elif method in (None, _BITSANDBYTES) or _entry(model.config).get("dequantize"):
        return
    raise InputError(
        f"This model is quantised ({method}), and no gradient passes through such layers. Pass "
        "its name or its folder, which widens FP8 and MXFP4 weights, or its unquantised version."
    )


def _entry(config: PreTrainedConfig) -> dict[str, Any]:
    entry = getattr(config, "quantization_config", None)
    entry = entry or getattr(config.get_text_config(), "quantization_config", None)
    return entry if isinstance(entry, dict) else dict(vars(entry)) if entry else {}
