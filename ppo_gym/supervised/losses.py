"""The losses on pairs. Each takes tensors of shape `[pairs]`, and gives one number per pair."""

from torch import Tensor
from torch.nn.functional import logsigmoid


def bradley_terry_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """-log sigmoid(r_chosen - r_rejected)."""
    return -logsigmoid(chosen - rejected)


def dpo_loss(chosen_log_ratio: Tensor, rejected_log_ratio: Tensor, beta: float = 0.1) -> Tensor:
    """The Bradley-Terry loss of the reward beta log (pi(y|x) / pi_ref(y|x)), as in Rafailov et al.
    (2023). Each log-ratio is summed over its completion."""
    return bradley_terry_loss(beta * chosen_log_ratio, beta * rejected_log_ratio)
