"""The engine's two ways through a trunk: the model's own code, and a lean copy of Llama's."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers import PreTrainedModel

from ppo_gym.agents.language.packing import Attend, packed_pass
from ppo_gym.agents.language.sampling.fused_linear import Product, can_copy, copied_layers
from ppo_gym.tensors import is_hooked

_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3")


class OwnForward:
    """With a `dtype`, its linear layers are copies in that. `last_frozen` is a block."""

    def __init__(
        self, trunk: PreTrainedModel, dtype: torch.dtype | None, last_frozen: nn.Module | None
    ) -> None:
        self._trunk, self._last_frozen = trunk, last_frozen
        self._copies = copied_layers(trunk, dtype)

    def __call__(
        self, ids: Tensor, positions: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor | None]:
        captured: list[Tensor] = []

        def capture(block: nn.Module, args: object, output: Tensor) -> None:
            captured.append(output[0].clone())  # the next block may work in place

        with self._copies(), ExitStack() as stack:
            if self._last_frozen is not None:
                stack.enter_context(self._last_frozen.register_forward_hook(capture))
            hidden = packed_pass(self._trunk, ids, positions, attend)
        return hidden, captured[0] if captured else None


class LeanForward:
    """For a few rows the time goes on calls, so this joins products and makes half as many."""

    def __init__(
        self, trunk: Any, dtype: torch.dtype | None, last_frozen: nn.Module | None
    ) -> None:
        self._trunk, self._last_frozen = trunk, last_frozen
        self._blocks = {block: _LeanBlock(block, dtype) for block in trunk.layers}

    @staticmethod
    def fits(trunk: Any) -> bool:
        is_like_llama = trunk.config.model_type in _LIKE_LLAMA and not is_hooked(trunk.layers)
        return is_like_llama and all(
            can_copy(layer) for block in trunk.layers for some in _joined(block) for layer in some
        )

    def __call__(
        self, ids: Tensor, positions: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor | None]:
        x, frozen = self._trunk.embed_tokens(ids), None
        cos, sin = (y[0, :, None] for y in self._trunk.rotary_emb(x, positions[None]))
        first, second = sin.chunk(2, -1)
        sin = torch.cat([-first, second], -1)  # so that rotating is rolling
        for block, lean in self._blocks.items():
            x = lean(x, cos, sin, attend)
            if block is self._last_frozen:
                frozen = x
        return self._trunk.norm(x), frozen


class _LeanBlock:
    def __init__(self, block: Any, dtype: torch.dtype | None) -> None:
        self._qkv, self._out, self._gate_up, self._down = (
            Product(layers, dtype) if dtype else partial(_side_by_side, layers)
            for layers in _joined(block)
        )
        self._attention = attention = block.self_attn
        self._activation = block.mlp.act_fn
        self._norms = block.input_layernorm, block.post_attention_layernorm
        config = attention.config
        self._heads = [config.num_attention_heads, config.num_key_value_heads]
        self._head_norms = [x for name, x in attention.named_children() if name.endswith("_norm")]
        window = config.sliding_window if config.model_type == "mistral" else None
        self._window = vars(attention).get("sliding_window", window)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        attention = self._attention
        qkv = self._qkv(_norm(self._norms[0], x)).view(len(x), -1, attention.head_dim)
        qk, v = qkv.split([sum(self._heads), self._heads[1]], 1)
        if self._head_norms:  # Qwen3's
            parts = zip(self._head_norms, qk.split(self._heads, 1), strict=True)
            qk = torch.cat([norm(part) for norm, part in parts], 1)
        qk = (qk * cos).addcmul_(qk.roll(attention.head_dim // 2, -1), sin).to(v.dtype)
        q, k = qk.split(self._heads, 1)
        x = x + self._out(attend(attention, q, k, v, attention.scaling, self._window).flatten(1))
        gate, up = self._gate_up(_norm(self._norms[1], x)).chunk(2, -1)
        return x + self._down(self._activation(gate) * up)


def _joined(block: Any) -> list[list[nn.Module]]:
    """Its linear layers. Those that read the same input are together."""
    attention, mlp = block.self_attn, block.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


def _side_by_side(layers: list[nn.Module], x: Tensor) -> Tensor:
    """What a `Product` gives, without its copy of the weights."""
    return torch.cat([layer(x) for layer in layers], -1)


def _norm(layer: Any, x: Tensor) -> Tensor:
    return rms_norm(x, x.shape[1:], layer.weight, layer.variance_epsilon)
