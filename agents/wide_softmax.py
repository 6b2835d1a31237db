"""Log-prob and entropy over a whole vocabulary, where the cost is in moving memory."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ppo_gym.agents.distributions import categorical_entropy, pick

_IN_CACHE = 2**18  # logits


def score_logits(logits: Tensor, actions: Tensor, with_entropy: bool) -> list[Tensor]:
    """The log-prob of each row's action and, if asked, each row's entropy."""
    return list(_Score.apply(logits, actions, with_entropy))


class _Score(torch.autograd.Function):
    """Makes one tensor the size of the logits in each direction. Autograd would make five."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, actions: Tensor, with_entropy: bool) -> Any:
        log_probs, entropy = logits.log_softmax(-1), []
        if with_entropy:
            rows = max(1, _IN_CACHE // logits.shape[1]) if logits.is_cpu else len(logits)
            entropy = [torch.cat([categorical_entropy(part) for part in log_probs.split(rows)])]
        ctx.save_for_backward(log_probs, actions, *entropy)
        ctx.set_materialize_grads(False)
        return pick(log_probs, actions), *entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_log_prob: Tensor | None, by_entropy: Tensor | None = None) -> Any:
        """d log p_a / dz = onehot(a) - p, and dH / dz = -p (log p + H)."""
        log_probs, actions, *entropy = ctx.saved_tensors
        direct = log_probs.new_zeros(len(actions)) if by_log_prob is None else by_log_prob
        factor = direct[:, None]
        if by_entropy is not None:
            factor = factor + by_entropy[:, None] * (log_probs + entropy[0][:, None])
        gradient = log_probs.exp().mul_(-factor)
        return gradient.scatter_add_(1, actions[:, None], direct[:, None]), None, None
