"""Advantage estimators: how much better than expected each action turned out."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """What an advantage estimator sees. Tensors are `[steps, envs]` and on the CPU."""

    rewards: Tensor
    """r_t, after the KL penalty."""
    values: Tensor
    """V(s_t)."""
    next_values: Tensor
    """V(s_t+1): 0 after a terminated step, and of the true last observation after a truncated."""
    ends: Tensor
    """True where an episode terminated or was truncated."""
    valid: Tensor
    """False where no real transition took place. Any number may stand there."""
    group: Tensor
    """`[envs]`: envs with the same number began from the same start."""
    gamma: float
    gae_lambda: float


AdvantageEstimator = Callable[[Rollout], Tensor | tuple[Tensor, Tensor]]
"""Gives advantages, or advantages and the critic's targets, each `[steps, envs]`."""


def gae(rollout: Rollout) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al., 2016): advantages and returns.

    delta_t = r_t + gamma V(s_t+1) - V(s_t)
    A_t     = delta_t + gamma lambda A_t+1      within an episode
    R_t     = A_t + V(s_t)
    """
    valid = rollout.valid
    deltas = rollout.rewards + rollout.gamma * rollout.next_values - rollout.values
    decay = (rollout.gamma * rollout.gae_lambda * (valid & ~rollout.ends)).numpy()
    advantages = deltas.detach().where(valid, 0.0)
    a = advantages.numpy()  # the same memory, and far quicker row by row
    for t in reversed(range(len(a) - 1)):
        a[t] += decay[t] * a[t + 1]
    return advantages, (advantages + rollout.values.detach()).where(valid, 0.0)


def normalize(advantages: Tensor) -> Tensor:
    """(A - mean) / (std + 1e-8), with the unbiased std. Equal inputs give exactly 0."""
    if advantages.numel() < 2:
        return torch.zeros_like(advantages)
    # Without the shift, the rounding error in the mean of equal numbers is scaled up to order 1.
    shifted = advantages - advantages.flatten()[0]
    std, mean = torch.std_mean(shifted)
    return (shifted - mean) / (std + 1e-8)
