"""The categorical distribution, as functions of log-probs `[..., choices]`. Both agents use it."""

import torch
from torch import Tensor

_MASKED_LOGIT = -1e9  # minus infinity would make the entropy and its gradient NaN


def masked(logits: Tensor, is_legal: Tensor) -> Tensor:
    """Logits under which only the legal choices have any probability."""
    return logits.masked_fill(~is_legal, _MASKED_LOGIT)


def sample_categorical(
    log_probs: Tensor, deterministic: bool, uniform: Tensor | None = None
) -> Tensor:
    """An index for each row, by inverting the cumulative distribution at `uniform`, `[..., 1]`."""
    if deterministic:
        return log_probs.argmax(-1)
    cumulative = log_probs.exp().cumsum(-1)
    total = cumulative[..., -1:]  # 1, up to rounding
    uniform = torch.rand_like(total) if uniform is None else uniform
    # Rounded up to the total, a draw would fall on the last choice, which may be masked.
    draw = (uniform * total).minimum(total * (1 - 2**-23))
    index = torch.searchsorted(cumulative, draw, right=True)
    return index.squeeze(-1).clamp(max=log_probs.shape[-1] - 1)


def log_prob_of(log_probs: Tensor, index: Tensor) -> Tensor:
    """The log-prob of each row's choice."""
    return log_probs.gather(-1, index.unsqueeze(-1)).squeeze(-1)


def categorical_entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs).sum(-1)
