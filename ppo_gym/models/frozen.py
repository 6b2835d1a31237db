"""Frozen weights in less than fp32: in bf16, or quantised by bitsandbytes.

Activations and whatever is trained stay in fp32, so it needs no bf16 instructions.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_WIDENED_AT_ONCE = 2**20  # weights: 4 MB, which stay in the CPU's cache
_WIDENED_AT_ONCE_ON_A_GPU = 2**26


def is_quantized(model: nn.Module) -> bool:
    return any(not weight.is_floating_point() for weight in model.parameters())


def store(model: nn.Module, dtype: str) -> None:
    """In place: frozen linear layers and embeddings in `dtype`, and other floats in fp32."""
    frozen = [x for x in model.modules() if dtype == "bf16" and _can_be_narrow(x)]
    narrow = {id(layer.weight) for layer in frozen}
    for module in model.modules():
        if type(module).__module__.startswith("bitsandbytes."):
            # Or a pass without gradients repacks its weights in a form that has no backward pass.
            vars(module)["support_avx512bf16_for_cpu"] = False
            continue
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(DTYPES[dtype if id(tensor) in narrow else "fp32"])
    for layer in frozen:
        if isinstance(layer, nn.Embedding):
            layer.register_forward_hook(_widen_output)
        else:
            layer.__class__ = _WideningConv1D if isinstance(layer, Conv1D) else _WideningLinear


def _can_be_narrow(layer: nn.Module) -> bool:
    """A subclass of a linear layer may compute anything, so it keeps fp32."""
    is_known = type(layer) in (nn.Linear, Conv1D, _WideningLinear, _WideningConv1D)
    is_table = isinstance(layer, nn.Embedding)
    return (is_known or is_table) and not any(x.requires_grad for x in layer.parameters())


def _widen_output(table: nn.Module, args: object, output: Tensor) -> Tensor:
    return output.float()


class _WideningLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _product(input, self.weight, self.bias)


class _WideningConv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return _product(x, self.weight.T, self.bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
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
