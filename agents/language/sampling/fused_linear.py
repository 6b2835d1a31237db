"""Copies of linear layers for sampling, when weights stand still and are read for every token."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from ppo_gym.models import lora
from ppo_gym.models.causal_lm import replacing_forward
from ppo_gym.models.fast_layers import MIN_ONEDNN_WIDTH, is_linear
from ppo_gym.tensors import is_hooked

_USUAL_ROWS = 32  # a hint for oneDNN's layout


def can_copy(layer: nn.Module) -> bool:
    is_known = is_linear(layer) or lora.term_of(layer) is not None
    return is_known and not any(map(is_hooked, layer.children()))


class Product:
    """Several layers on one input, with their outputs joined, in `dtype` and without gradients.

    An adapter stays a term of its own: added to the weights, bf16 would round most of it away.
    A lone weight that needs no change is shared with its layer, and not copied.
    """

    @torch.no_grad()
    def __init__(self, layers: Sequence[nn.Module], dtype: torch.dtype) -> None:
        terms = [lora.term_of(layer) for layer in layers]
        bases: list[Any] = [x.base_layer if t else x for x, t in zip(layers, terms, strict=True)]
        weights = [x.weight.T if isinstance(x, Conv1D) else x.weight for x in bases]
        rounded = [weight.detach().to(dtype) for weight in weights]
        self._weight = (torch.cat(rounded) if len(rounded) > 1 else rounded[0]).contiguous()
        self._dtype, self._bias, self._adapter = dtype, None, None
        if any(x.bias is not None for x in bases):
            pairs = zip(bases, weights, strict=True)
            biases = [w.new_zeros(len(w)) if x.bias is None else x.bias for x, w in pairs]
            self._bias = torch.cat(biases).to(dtype)
        if any(terms):
            downs, ups = zip(
                *(t or (w[:0], w[:, :0]) for t, w in zip(terms, weights, strict=True)), strict=True
            )
            self._adapter = torch.cat(downs).T.to(dtype), torch.block_diag(*ups).T.to(dtype)
        if self._weight.is_cpu and min(self._weight.shape) >= MIN_ONEDNN_WIDTH:
            with suppress(AttributeError, RuntimeError):  # a torch or a processor without it
                packed = torch.ops.mkldnn._reorder_linear_weight(self._weight, _USUAL_ROWS)
                _packed_linear(self._weight[:1], packed, self._bias)
                self._weight = packed

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self._dtype)
        product = _packed_linear if self._weight.is_mkldnn else linear
        output = product(rows, self._weight, self._bias)
        if self._adapter is not None:
            output.addmm_(rows @ self._adapter[0], self._adapter[1])
        return output.view(*x.shape[:-1], -1)


def copied_layers(
    model: nn.Module, dtype: torch.dtype | None
) -> Callable[[], AbstractContextManager[None]]:
    """Gives a context in which the model's linear layers are copies, or are not without `dtype`."""
    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}

    def visit(module: nn.Module) -> None:
        if can_copy(module):
            product = Product([module], cast(torch.dtype, dtype))
            forwards[module] = partial(_if_it_suits, product, module.forward, dtype)
        else:
            for child in module.children():
                visit(child)

    if dtype is not None:
        visit(model)
    return partial(replacing_forward, forwards, forwards.__getitem__)


def _if_it_suits(
    product: Product, own: Callable[[Tensor], Tensor], dtype: torch.dtype | None, x: Tensor
) -> Tensor:
    """A model may turn autocast off around a delicate layer, and may give an expert no token."""
    suits = x.numel() and torch.is_autocast_enabled(x.device.type) == (dtype == torch.bfloat16)
    return product(x) if suits else own(x)


def _packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
