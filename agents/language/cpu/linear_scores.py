"""Replaces a linear LM head and its softmax, a slice of the vocabulary at a time.

Whole logits are far larger than the processor's cache, and the OS must map and zero their pages.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ppo_gym.agents.language import scoring
from ppo_gym.models.onednn import linear

LOGITS_PER_SLICE = 2**20  # 4 MB
_NARROWEST_SLICE = 256
_LOWEST = -60.0  # below this, exp gives subnormal products, which are slow and add nothing


def linear_scores(
    hidden: Tensor,  # [steps, hidden]
    weight: Tensor,  # [tokens, hidden], of which the first `size` are actions
    bias: Tensor | None,
    actions: Tensor,  # [steps]
    size: int,
    gradient_dtype: torch.dtype,
) -> list[Tensor]:
    """The actions' log-probs and the entropies. PPO's ratio needs fp32 logits, but the products of
    the backward pass may be in a narrower `gradient_dtype`."""
    if not torch.is_grad_enabled():  # or the forward pass would prepare for a backward one
        weight, bias = weight.detach(), None if bias is None else bias.detach()
    return list(_LinearScores.apply(hidden, weight, bias, actions, size, gradient_dtype))


class _LinearScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        actions: Tensor,
        size: int,
        gradient_dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        needs_hidden, is_frozen = ctx.needs_input_grad[0], not any(ctx.needs_input_grad[1:])
        keeps = not is_frozen and len(hidden) * size <= scoring.MAX_LOGITS
        ctx.kept, ctx.size, ctx.gradient_dtype = [], size, gradient_dtype
        # A frozen head's gradient needs only the other tokens' rows, weighed by probability.
        others = torch.zeros_like(hidden) if needs_hidden and is_frozen else None
        # An online softmax: the sums are of exp(logit - top), and follow `top` as it grows.
        taken, total, moment = hidden.new_zeros(3, len(hidden), 1)
        top = None
        for tokens, logits in _slices(hidden, weight, bias, size):
            column, is_here = _columns(actions, tokens)
            taken = logits.gather(1, column).where(is_here, taken)
            highest = logits.amax(1, keepdim=True)
            earlier, top = (highest, highest) if top is None else (top, top.maximum(highest))
            if keeps:
                ctx.kept.append((tokens, logits))
            shifted = (logits - top if keeps else logits.sub_(top)).clamp_(min=_LOWEST)
            odds, decay = shifted.exp(), (earlier - top).exp()
            own_moment = shifted.mul_(odds).sum(1, keepdim=True)
            moment = decay * (moment + (earlier - top) * total) + own_moment
            total = decay * total + odds.sum(1, keepdim=True)
            if others is not None:  # without the taken one, whose rounding would not cancel
                odds.scatter_(1, column, odds.gather(1, column) * ~is_here)
                others.mul_(decay).add_(odds.to(gradient_dtype) @ weight[tokens].to(gradient_dtype))

        log_total, entropy = top + total.log(), total.log() - moment / total
        log_prob = taken - log_total
        d_hidden = None if others is None else -log_prob.expm1() * weight[actions] - others / total
        ctx.save_for_backward(hidden, weight, bias, actions, log_total, entropy, d_hidden)
        ctx.set_materialize_grads(False)  # the entropy is usually only logged
        return log_prob.flatten(), entropy.flatten().clone()

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, d_log_prob: Tensor | None, d_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, actions, log_total, entropy, of_frozen = ctx.saved_tensors
        d_taken = torch.zeros_like(entropy) if d_log_prob is None else d_log_prob[:, None]
        if of_frozen is not None and d_entropy is None:
            return d_taken * of_frozen, None, None, None, None, None
        d_hidden, narrow_hidden = torch.zeros_like(hidden), hidden.to(ctx.gradient_dtype)
        d_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        d_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        kept, ctx.kept = ctx.kept, []
        for tokens, logits in kept or _slices(hidden, weight, bias, ctx.size):
            log_probs = (logits - log_total).clamp_(min=_LOWEST)
            slope = -d_taken
            if d_entropy is not None:
                slope = slope - d_entropy[:, None] * (log_probs + entropy)
            column, is_here = _columns(actions, tokens)
            d_logits = log_probs.exp_().mul_(slope).scatter_add_(1, column, d_taken * is_here)
            narrow = d_logits.to(ctx.gradient_dtype)
            d_hidden += narrow @ weight[tokens].to(ctx.gradient_dtype)
            if d_weight is not None:
                d_weight[tokens] = narrow.T @ narrow_hidden
            if d_bias is not None:
                d_bias[tokens] = d_logits.sum(0)
        return d_hidden, d_weight, d_bias, None, None, None


def _slices(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, size: int
) -> Iterator[tuple[slice, Tensor]]:
    width = _NARROWEST_SLICE * max(1, LOGITS_PER_SLICE // (len(hidden) * _NARROWEST_SLICE))
    for start in range(0, size, width):
        tokens = slice(start, min(start + width, size))
        yield tokens, linear(hidden, weight[tokens], None if bias is None else bias[tokens])


def _columns(actions: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
    """Each action's column among these tokens, and whether it is one of them. `[steps, 1]`."""
    column = actions[:, None] - tokens.start
    within = column.clamp(0, tokens.stop - tokens.start - 1)
    return within, within == column
