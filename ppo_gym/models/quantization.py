"""Quantised checkpoints: which are dequantised on loading, which stay, and which are refused."""

import os
from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from ppo_gym.errors import InputError

# Their kernels have no backward pass, but transformers can dequantise them.
_DEQUANTIZED = ("fp8", "mxfp4", "compressed-tensors")
_BITSANDBYTES = "bitsandbytes"
_ADVICE = "Name the model's unquantised version."


def _method_of(config: PreTrainedConfig) -> str | None:
    options = _quantization_config(config)
    if not options:
        return None
    if options.get("load_in_4bit") or options.get("load_in_8bit"):
        return _BITSANDBYTES
    method = options.get("quant_method")
    return str(getattr(method, "value", method))


def prepare_loading(config: PreTrainedConfig, name: str | os.PathLike) -> None:
    """Changes `config` so that its checkpoint loads alike with and without a GPU."""
    method = _method_of(config)
    if method in _DEQUANTIZED:
        config.quantization_config = _quantization_config(config) | {"dequantize": True}
    elif method not in (None, _BITSANDBYTES, *AUTO_QUANTIZER_MAPPING):  # it would be ignored
        raise InputError(f'transformers cannot read "{name}", quantised by {method}. {_ADVICE}')


def check_scales_used(unused_keys: Iterable[str], name: str | os.PathLike) -> None:
    """Refuses quantised weights that the config does not declare: their scales were dropped."""
    if scales := sorted(key for key in unused_keys if "weight_scale" in key):
        raise InputError(
            f'"{name}" has quantised weights, and transformers does not apply their scales '
            f"({scales[0]}). {_ADVICE}"
        )


def check_trainable(config: PreTrainedConfig, name: str | os.PathLike, is_policy: bool) -> None:
    """Checks a checkpoint before loading. bitsandbytes needs LoRA, which only a policy gets."""
    method = _method_of(config)
    if method not in (None, *_DEQUANTIZED) and not (method == _BITSANDBYTES and is_policy):
        raise InputError(f'"{name}" is quantised by {method}, and cannot be trained. {_ADVICE}')


def check_loaded(model: PreTrainedModel) -> None:
    """Refuses an already loaded model whose quantised layers pass no gradient."""
    method = _method_of(model.config)
    if any(x.is_floating_point() and x.element_size() == 1 for x in model.parameters()):
        method = "FP8"
    elif method in (None, _BITSANDBYTES) or _quantization_config(model.config).get("dequantize"):
        return
    raise InputError(
        f"This model is quantised ({method}), and no gradient passes through such layers. Pass "
        "its name or its folder, which widens FP8 and MXFP4 weights, or its unquantised version."
    )


def _quantization_config(config: PreTrainedConfig) -> dict[str, Any]:
    options = getattr(config, "quantization_config", None)
    options = options or getattr(config.get_text_config(), "quantization_config", None)
    if isinstance(options, dict):
        return options
    return dict(vars(options)) if options else {}
