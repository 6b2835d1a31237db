"""Frozen weights in less than fp32: in bf16, or quantised by bitsandbytes.

Activations and whatever is trained stay in fp32, so it needs no bf16 instructions.
"""

import warnings
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ppo_gym.errors import InputError, InputWarning

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_WIDENED_AT_ONCE = 2**20  # weights: 4 MB, which stay in the CPU's cache
_WIDENED_AT_ONCE_ON_A_GPU = 2**26


def is_quantized(model: nn.Module) -> bool:
    return any(not weight.is_floating_point() for weight in model.parameters())


def store(model: nn.Module, dtype: str) -> None:
    """In place: frozen linear layers and embeddings in `dtype`, and other floats in fp32."""
    frozen = _narrow_layers(model) if dtype == "bf16" else []
    narrow = {id(layer.weight) for layer in frozen}
    for module in model.modules():
        if _is_of_bitsandbytes(module):
            # Or a pass without gradients repacks its weights in a form that has no backward pass.
            vars(module)["support_avx512bf16_for_cpu"] = False
            if "state" in vars(module):
                # 8-bit layers find outliers over a whole batch, so rows would change each other.
                vars(module)["state"].threshold = 0.0
            continue
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(DTYPES[dtype if id(tensor) in narrow else "fp32"])
    for layer in frozen:
        if isinstance(layer, nn.Embedding):
            layer.register_forward_hook(_widen_output)
        else:
            layer.__class__ = _WideningConv1D if isinstance(layer, Conv1D) else _WideningLinear


def round_weights(model: nn.Module) -> None:
    """As loading it in bf16 would have, so that a run finds the same model again."""
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()


def warn_of_small_savings(model: nn.Module, dtype: str) -> None:
    frozen = [x for x in model.parameters() if not x.requires_grad]
    wide = sum(x.numel() for x in frozen if x.dtype == torch.float32)
    if dtype == "bf16" and 2 * wide > sum(x.numel() for x in frozen):
        message = (
            "frozen_dtype (--frozen-dtype) saves little here: most frozen weights are not in "
            "plain linear layers or embeddings, and stay in fp32."
        )
        warnings.warn(message, InputWarning, stacklevel=1)


def _is_of_bitsandbytes(module: nn.Module) -> bool:
    return type(module).__module__.startswith("bitsandbytes.")


def _narrow_layers(model: nn.Module) -> list[nn.Linear | Conv1D | nn.Embedding]:
    """Those that can be, unless their weight is tied to a layer that cannot."""
    others = (x for x in model.modules() if not _can_be_narrow(x))
    wide = {id(weight) for x in others for weight in x.parameters(recurse=False)}
    return [x for x in model.modules() if _can_be_narrow(x) and id(x.weight) not in wide]


def _can_be_narrow(layer: nn.Module) -> TypeGuard[nn.Linear | Conv1D | nn.Embedding]:
    """A subclass may compute anything, as Gemma's embedding scales, so it keeps fp32."""
    is_known = type(layer) in (nn.Linear, Conv1D, nn.Embedding, _WideningLinear, _WideningConv1D)
    return is_known and not any(x.requires_grad for x in layer.parameters())


def _check_frozen(weight: Tensor) -> None:
    if weight.requires_grad and weight.dtype == torch.bfloat16:
        raise InputError(
            "A weight that frozen_dtype keeps in bf16 was unfrozen, and could not learn. Widen it "
            "too, with layer.float(), or leave frozen_dtype out."
        )


def _widen_output(table: Any, args: object, output: Tensor) -> Tensor:
    _check_frozen(table.weight)
    return output.float()


class _WideningLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _product(input, self.weight, self.bias)


class _WideningConv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return _product(x, self.weight.T, self.bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _check_frozen(weight)
    if weight.dtype == torch.float32 or torch.is_autocast_enabled(x.device.type):
        return nn.functional.linear(x, weight, bias)
    output = _WidenedProduct.apply(x.reshape(-1, x.shape[-1]).float(), weight)
    return (output if bias is None else output + bias).view(*x.shape[:-1], len(weight))


class _WidenedProduct(torch.autograd.Function):
    """Widens a few rows at a time. Autograd would keep a whole fp32 copy for the backward pass."""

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
    size = _WIDENED_AT_ONCE if weight.is_cpu else _WIDENED_AT_ONCE_ON_A_GPU
    count = max(1, size // weight.shape[1])
    return [slice(start, start + count) for start in range(0, len(weight), count)]
