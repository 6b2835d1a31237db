"""Lays token sequences end to end, without padding, and with a start that they share only once."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from ppo_gym.agents.language.tokens import common_length, padded
from ppo_gym.tensors import to_device

_NAME = "ppo_gym_packed"
_LEAST_SHARE = 1 / 8  # of a sequence. Sharing less does not pay for the mask that it needs.


class Run(NamedTuple):
    """The end of one sequence, from `start` on: the part that no other has brought."""

    sequence: int
    start: int
    length: int
    offset: int  # among the packed tokens


class Packing:
    """Of each sequence's tokens after the first `known`, which a cache holds already."""

    def __init__(self, sequences: Sequence[np.ndarray], known: Sequence[int] | None = None) -> None:
        known = known or [0] * len(sequences)
        self.runs: list[Run] = []
        # For each sequence: where each of its new tokens is among the packed ones.
        self.index = [np.empty(0, int)] * len(sequences)
        total, last = 0, None
        # Sorted, a sequence shares the most with the one before it.
        for row in sorted(range(len(sequences)), key=lambda i: (known[i], sequences[i].tobytes())):
            tokens, start, borrowed = sequences[row], known[row], np.empty(0, int)
            if last is not None and known[last] == start:
                shared = common_length(tokens, sequences[last]) - start
                if shared >= _LEAST_SHARE * (len(tokens) - start):
                    start, borrowed = start + shared, self.index[last][:shared]
            length = len(tokens) - start
            self.index[row] = np.concatenate([borrowed, total + np.arange(length)])
            if length:
                self.runs.append(Run(row, start, length, total))
            total, last = total + length, row
        self.ids = np.concatenate([sequences[x.sequence][x.start :] for x in self.runs])
        self.positions = np.concatenate([x.start + np.arange(x.length) for x in self.runs])

    def runs_of_like_length(self) -> list[list[Run]]:
        groups: list[list[Run]] = []
        for run in sorted(self.runs, key=lambda run: -run.length):
            if not groups or 3 * run.length < 2 * groups[-1][0].length - 16:
                groups.append([])
            groups[-1].append(run)
        return groups


class Attend(Protocol):
    """One pass's attention. Tensors are `[tokens, heads, width]`."""

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor: ...


def packed_pass(trunk: PreTrainedModel, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """`[tokens, hidden]`."""
    own, trunk.config._attn_implementation = trunk.config._attn_implementation, _NAME
    try:
        inputs = {"input_ids": ids[None], "position_ids": positions[None]}
        return trunk(**inputs, use_cache=False, packed_attention=attend)[0][0]
    finally:
        trunk.config._attn_implementation = own


def _for_transformers(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_attention: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    if attention_mask is not None or others.get("position_bias") is not None:
        raise NotImplementedError("The model makes a mask of its own.")
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return packed_attention(layer, q, k, v, scaling or q.shape[-1] ** -0.5, sliding_window)[
        None
    ], None


AttentionInterface.register(_NAME, _for_transformers)


class CausalMasks:
    """For queries at `positions`, `[rows, queries]`. All layers of a pass use the same few."""

    def __init__(self, positions: np.ndarray, device: torch.device) -> None:
        self.length = int(positions.max()) + 1  # of the keys
        self._positions = to_device(device, positions)[:, None, :, None]
        self._made: dict[tuple[int | None, torch.dtype], Tensor] = {}

    def __call__(self, window: int | None, like: Tensor) -> Tensor:
        if (window, like.dtype) not in self._made:
            age = self._positions - torch.arange(self.length, device=like.device)
            is_hidden = (age < 0) | (age >= (window or self.length))
            self._made[window, like.dtype] = like.new_zeros(age.shape).masked_fill_(
                is_hidden, -torch.inf
            )
        return self._made[window, like.dtype]


class LikeRuns:
    """Runs of about one length, which attend in one call."""

    def __init__(self, runs: list[Run], device: torch.device) -> None:
        self.sequences, starts, lengths, offsets = np.array(runs).T
        self.steps = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)  # padded
        self.queries = offsets[:, None] + self.steps
        self.is_real = np.arange(lengths.max()) < lengths[:, None]
        self.masks = CausalMasks(starts[:, None] + self.steps, device)
        self._queries, self._is_whole = to_device(device, self.queries), not starts.any()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        """`k` and `v` are `[runs, heads, keys, width]`. Gives `[runs x queries, heads, width]`."""
        is_plain = self._is_whole and (window or self.masks.length) >= self.masks.length
        autocast: AbstractContextManager[object] = nullcontext()
        if q.is_cpu and q.requires_grad:  # there, its backward pass is far slower in bf16
            q, k, v = q.float(), k.float(), v.float()
            autocast = torch.autocast("cpu", enabled=False)
        with autocast:
            output = scaled_dot_product_attention(
                gathered(q, self._queries),
                k,
                v,
                None if is_plain else self.masks(window, q),
                is_causal=is_plain,
                scale=scale,
                enable_gqa=True,
            )
        return output.transpose(1, 2).flatten(0, 1)


class RunAttention:
    """Each token attends to its own sequence. Subclasses say where the keys are."""

    def __init__(self, packing: Packing, device: torch.device) -> None:
        self._groups = [LikeRuns(runs, device) for runs in packing.runs_of_like_length()]
        is_real = np.concatenate([group.is_real.ravel() for group in self._groups])
        queries = np.concatenate([group.queries.ravel() for group in self._groups])
        self._order = to_device(device, np.flatnonzero(is_real)[queries[is_real].argsort()])

    def _attend(
        self,
        q: Tensor,
        keys: Callable[[int], tuple[Tensor, Tensor]],
        scale: float,
        window: int | None,
    ) -> Tensor:
        outputs = [x.attend(q, *keys(i), scale, window) for i, x in enumerate(self._groups)]
        return torch.cat(outputs).index_select(0, self._order)


class WithinPass(RunAttention):
    """For whole sequences. Gradients reach a shared start through its keys and values."""

    def __init__(self, packing: Packing, device: torch.device) -> None:
        super().__init__(packing, device)
        index = padded(packing.index)
        self._keys = [to_device(device, index[x.sequences, : x.masks.length]) for x in self._groups]

    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        def keys(group: int) -> tuple[Tensor, Tensor]:
            return gathered(k, self._keys[group]), gathered(v, self._keys[group])

        return self._attend(q, keys, scale, window)


def gathered(tokens: Tensor, index: Tensor) -> Tensor:
    """From `[tokens, heads, width]` to `[rows, heads, columns, width]`."""
    return tokens.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)
