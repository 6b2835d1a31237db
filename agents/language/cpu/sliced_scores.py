"""Computes log-probs and entropy a few rows at a time, so that temporaries fit the CPU's cache.

For a whole batch, the softmax, the entropy and their gradients would each allocate a tensor as
large as the logits, whose pages the OS must first map and zero.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ppo_gym.agents.language.scoring import Score

LOGITS_PER_SLICE = 2**19  # 2 MB


def in_slices(
    score: Score, logits: Tensor, actions: Tensor, allowed: Tensor | None
) -> list[Tensor]:
    """Returns exactly `score(logits, actions, allowed)`, computed in slices of rows."""
    if not logits.is_cpu or logits.numel() <= LOGITS_PER_SLICE:
        return score(logits, actions, allowed)
    return list(_Sliced.apply(score, logits, actions, allowed))


class _Sliced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, score: Score, logits: Tensor, actions: Tensor, allowed: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.score = score
        ctx.save_for_backward(logits, actions, allowed)
        ctx.set_materialize_grads(False)  # the entropy is usually only logged
        scores = [score(*inputs) for _, inputs in _slices(logits, actions, allowed)]
        return tuple(map(torch.cat, zip(*scores, strict=True)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, actions, allowed = ctx.saved_tensors
        used = {i: gradient for i, gradient in enumerate(gradients) if gradient is not None}
        if not used:
            return None, None, None, None
        result = torch.empty_like(logits)
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            for rows, inputs in _slices(logits, actions, allowed):
                scores = ctx.score(*inputs)
                [result[rows]] = torch.autograd.grad(
                    [scores[i] for i in used],
                    inputs[0],
                    [gradient[rows] for gradient in used.values()],
                    create_graph=create_graph,
                )
        return None, result, None, None


def _slices(
    logits: Tensor, actions: Tensor, allowed: Tensor | None
) -> Iterator[tuple[slice, tuple[Tensor, Tensor, Tensor | None]]]:
    size = max(torch.get_num_threads(), LOGITS_PER_SLICE // logits.shape[1])  # a row per thread
    for start in range(0, len(logits), size):
        rows = slice(start, start + size)
        yield rows, (logits[rows], actions[rows], None if allowed is None else allowed[rows])
