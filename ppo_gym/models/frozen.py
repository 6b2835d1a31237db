"""Stores frozen weights in bf16, or quantised by bitsandbytes.

Activations and trained weights stay in fp32, so no bf16 instructions are needed.
"""

import warnings
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ppo_gym.errors import InputError, InputWarning

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_UPCAST_CHUNK = 2**20  # weights: 4 MB, which stay in the CPU's cache
_UPCAST_CHUNK_ON_GPU = 2**26


def is_quantized(model: nn.Module) -> bool:
    return any(not weight.is_floating_point() for weight in model.parameters())


def store(model: nn.Module, dtype: str) -> None:
    """Casts frozen linear layers and embeddings to `dtype`, and other floats to fp32, in place."""
    frozen = _bf16_layers(model) if dtype == "bf16" else []
    in_bf16 = {id(layer.weight) for layer in frozen}
    for module in model.modules():
        if _is_bitsandbytes_layer(module):
            _prepare_bitsandbytes_layer(module)
            continue
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(DTYPES[dtype if id(tensor) in in_bf16 else "fp32"])
    for layer in frozen:
        if isinstance(layer, nn.Embedding):
            layer.register_forward_hook(_upcast_output)
        else:
            layer.__class__ = _UpcastConv1D if isinstance(layer, Conv1D) else _UpcastLinear


def round_weights(model: nn.Module) -> None:
    """Casts all weights to bf16, to match what a later load of the model in bf16 gives."""
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()


def warn_of_small_savings(model: nn.Module, dtype: str) -> None:
    frozen = [x for x in model.parameters() if not x.requires_grad]
    in_fp32 = sum(x.numel() for x in frozen if x.dtype == torch.float32)
    if dtype == "bf16" and 2 * in_fp32 > sum(x.numel() for x in frozen):
        message = (
            "frozen_dtype (--frozen-dtype) saves little here: most frozen weights are not in "
            "plain linear layers or embeddings, and stay in fp32."
        )
        warnings.warn(message, InputWarning, stacklevel=1)


def _is_bitsandbytes_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("bitsandbytes.")


def _prepare_bitsandbytes_layer(layer: Any) -> None:
    # Otherwise a no-grad pass repacks the weights in a format that has no backward pass.
    layer.support_avx512bf16_for_cpu = False
    if hasattr(layer, "state"):
        # 8-bit layers find outliers over a whole batch, so rows would affect each other.
        layer.state.threshold = 0.0


def _bf16_layers(model: nn.Module) -> list[nn.Linear | Conv1D | nn.Embedding]:
    """The layers that support bf16 storage, except those tied to a layer that does not."""
    others = (x for x in model.modules() if not _supports_bf16(x))
    in_fp32 = {id(weight) for x in others for weight in x.parameters(recurse=False)}
    return [x for x in model.modules() if _supports_bf16(x) and id(x.weight) not in in_fp32]


def _supports_bf16(layer: nn.Module) -> TypeGuard[nn.Linear | Conv1D | nn.Embedding]:
    """Only frozen stock layers. A subclass, like Gemma's scaled embedding, stays in fp32."""
    is_known = type(layer) in (nn.Linear, Conv1D, nn.Embedding, _UpcastLinear, _UpcastConv1D)
    return is_known and not any(x.requires_grad for x in layer.parameters())


def _check_frozen(weight: Tensor) -> None:
    if weight.requires_grad and weight.dtype == torch.bfloat16:
        raise InputError(
            "A weight that frozen_dtype keeps in bf16 was unfrozen, and could not learn. Widen it "
            "too, with layer.float(), or leave frozen_dtype out."
        )


def _upcast_output(table: Any, args: object, output: Tensor) -> Tensor:
    _check_frozen(table.weight)
    return output.float()


class _UpcastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _upcast_linear(input, self.weight, self.bias)


class _UpcastConv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return _upcast_linear(x, self.weight.T, self.bias)


def _upcast_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _check_frozen(weight)
    if weight.dtype == torch.float32 or torch.is_autocast_enabled(x.device.type):
        return nn.functional.linear(x, weight, bias)
    output = _UpcastMatmul.apply(x.reshape(-1, x.shape[-1]).float(), weight)
    return (output if bias is None else output + bias).view(*x.shape[:-1], len(weight))


class _UpcastMatmul(torch.autograd.Function):
    """Upcasts a chunk of rows at a time. Autograd would keep a whole fp32 copy for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        output = x.new_empty(len(x), len(weight))
        for rows in _slices(weight):
            output[:, rows] = x @ weight[rows].float().T
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        [weight] = cast(tuple[Tensor], ctx.saved_tensors)
        grad_x = gradient.new_zeros(len(gradient), weight.shape[1])
        for rows in _slices(weight):
            grad_x.addmm_(gradient[:, rows], weight[rows].float())
        return grad_x, None


def _slices(weight: Tensor) -> list[slice]:
    size = _UPCAST_CHUNK if weight.is_cpu else _UPCAST_CHUNK_ON_GPU
    count = max(1, size // weight.shape[1])
    return [slice(start, start + count) for start in range(0, len(weight), count)]
