"""Forward passes over packed tokens: transformers' own, and a fused one for Llama-like models."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers import PreTrainedModel

from ppo_gym.agents.language.fused_linear import (
    FrozenCopies,
    FusedLinear,
    can_copy,
    sampling_copies,
)
from ppo_gym.agents.language.packing import AttentionFn, packed_pass
from ppo_gym.tensors import has_hook

_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")


class TransformersForward:
    """Runs the model's own code.

    With `dtype`, linear layers are replaced by copies in that dtype. The output of the block
    `last_frozen` is returned too, for the activation cache.
    """

    def __init__(
        self, trunk: PreTrainedModel, dtype: torch.dtype | None, last_frozen: nn.Module | None
    ) -> None:
        self._trunk, self._last_frozen = trunk, last_frozen
        self._copies = sampling_copies(trunk, dtype)

    def __call__(
        self, ids: Tensor, positions: Tensor, attend: AttentionFn
    ) -> tuple[Tensor, Tensor | None]:
        captured: list[Tensor] = []

        def capture(block: nn.Module, args: object, output: Tensor) -> None:
            captured.append(output[0].clone())  # the next block may work in place

        with self._copies(), ExitStack() as stack:
            if self._last_frozen is not None:
                stack.enter_context(self._last_frozen.register_forward_hook(capture))
            hidden = packed_pass(self._trunk, ids, positions, attend)
        return hidden, captured[0] if captured else None


class FusedForward:
    """Replaces Llama's forward pass with one that fuses the QKV and the gate-up projections.

    It makes half as many calls, and rounds each input and each frozen weight once.
    """

    def __init__(
        self,
        trunk: Any,
        dtype: torch.dtype | None,
        last_frozen: nn.Module | None = None,
        frozen: FrozenCopies | None = None,
    ) -> None:
        self._trunk, self._last_frozen = trunk, last_frozen
        self._blocks = {block: _FusedBlock(block, dtype, frozen) for block in trunk.layers}

    @staticmethod
    def fits(trunk: Any) -> bool:
        if trunk.config.model_type not in _LLAMA_LIKE or has_hook(trunk):
            return False
        is_changed = any(has_hook(x) or "forward" in vars(x) for x in trunk.layers.modules())
        return not is_changed and all(
            can_copy(layer)
            for block in trunk.layers
            for group in _linear_groups(block)
            for layer in group
        )

    def __call__(
        self, ids: Tensor, positions: Tensor, attend: AttentionFn
    ) -> tuple[Tensor, Tensor | None]:
        x, frozen = self._trunk.embed_tokens(ids), None
        cos, sin = (y[0, :, None] for y in self._trunk.rotary_emb(x, positions[None]))
        first, second = sin.chunk(2, -1)
        sin = torch.cat([-first, second], -1)  # turns RoPE's rotate_half into a roll
        for block, fused in self._blocks.items():
            x = fused(x, cos, sin, attend)
            if block is self._last_frozen:
                frozen = x
        return self._trunk.norm(x), frozen


class _FusedBlock:
    def __init__(self, block: Any, dtype: torch.dtype | None, frozen: FrozenCopies | None) -> None:
        self._qkv, self._out, self._gate_up, self._down = (
            FusedLinear(layers, dtype, frozen) if dtype else partial(_concatenated, layers)
            for layers in _linear_groups(block)
        )
        self._attention = attention = block.self_attn
        self._activation = block.mlp.act_fn
        self._norms = block.input_layernorm, block.post_attention_layernorm
        config = attention.config
        self._heads = [config.num_attention_heads, config.num_key_value_heads]
        self._qk_norms = [x for name, x in attention.named_children() if name.endswith("_norm")]
        window = config.sliding_window if config.model_type == "mistral" else None
        self._window = getattr(attention, "sliding_window", window)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, attend: AttentionFn) -> Tensor:
        attention = self._attention
        qkv = self._qkv(_norm(self._norms[0], x)).view(len(x), -1, attention.head_dim)
        qk, v = qkv.split([sum(self._heads), self._heads[1]], 1)
        if self._qk_norms:  # Qwen3's
            parts = zip(self._qk_norms, qk.split(self._heads, 1), strict=True)
            qk = torch.cat([norm(part) for norm, part in parts], 1)
        qk = (qk * cos).addcmul_(qk.roll(attention.head_dim // 2, -1), sin).to(v.dtype)
        q, k = qk.split(self._heads, 1)
        attended = attend(attention, q, k, v, attention.scaling, self._window)
        x = x + self._out(attended.flatten(1))
        gate, up = self._gate_up(_norm(self._norms[1], x)).chunk(2, -1)
        return x + self._down(self._activation(gate) * up)


def _linear_groups(block: Any) -> list[list[nn.Module]]:
    """The block's linear layers, grouped by the input that they read."""
    attention, mlp = block.self_attn, block.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


def _concatenated(layers: list[nn.Module], x: Tensor) -> Tensor:
    """The output of a `FusedLinear`, without copying the weights."""
    return torch.cat([layer(x) for layer in layers], -1)


def _norm(layer: Any, x: Tensor) -> Tensor:
    return rms_norm(x, x.shape[1:], layer.weight, layer.variance_epsilon)
