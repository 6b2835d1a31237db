"""Advantage estimators: how much better than expected each action turned out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ppo_gym.config.needs import ESTIMATOR_NEEDS
from ppo_gym.errors import InputError
from ppo_gym.spaces import Tree

if TYPE_CHECKING:
    from ppo_gym.rollout.observed import Observed


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """What an advantage estimator or a bonus sees. Its fields are `[steps, envs]` and on the CPU.

    The observations and actions are `[steps, envs, ...]`, on the agent's device, and made only
    when they are read.
    """

    rewards: Tensor
    """r_t. An estimator gets it after any bonus, KL penalty and scaling, and a bonus before."""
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
    gae_lambda: Tensor | float
    """One for each step, under `adaptive_lambda`."""
    critic_lambda: float | None = None
    discounts: Tensor | float = 1.0
    """What each step multiplies gamma by: 1, unless the env gives `info["step_discount"]`."""
    mid_turn: Tensor | None = None
    """True where the next step belongs to the same turn, as the tokens of one reply do."""
    observed: "Observed | None" = field(default=None, repr=False, compare=False)

    @property
    def observations(self) -> Tree:
        """s_t, in the dicts and tuples of its space."""
        return self._observed().observations

    @property
    def actions(self) -> Tensor:
        """a_t, as it was sampled, and so before any clipping to the env's bounds."""
        return self._observed().actions

    @property
    def next_observations(self) -> Tree:
        """s_t+1. Where an episode ends, it is that one's last, and not the first of the next."""
        return self._observed().next_observations

    def between_turns(self, factor: Tensor | float) -> Tensor | float:
        """Gamma or lambda as it acts at each step: it is 1 within a turn."""
        return factor if self.mid_turn is None else torch.where(self.mid_turn, 1.0, factor)

    def _observed(self) -> "Observed":
        if self.observed is None:
            raise InputError("This Rollout was built by hand, and has no observations or actions.")
        return self.observed


AdvantageEstimator = Callable[[Rollout], Tensor | tuple[Tensor, Tensor]]
"""Gives advantages, or advantages and the critic's targets, each `[steps, envs]`."""


@ESTIMATOR_NEEDS["gae"]
def gae(rollout: Rollout) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al., 2016): advantages and returns.

    delta_t = r_t + gamma V(s_t+1) - V(s_t)
    A_t     = delta_t + gamma lambda A_t+1      within an episode
    R_t     = A_t + V(s_t)                      with the critic's lambda, if it has its own

    Within a turn, gamma and lambda are 1.
    """
    gamma, values = (
        rollout.between_turns(rollout.gamma) * rollout.discounts,
        rollout.values.detach(),
    )
    deltas = rollout.rewards + gamma * rollout.next_values - values
    advantages = for_critic = _discounted_sums(deltas, rollout.gae_lambda, rollout)
    if rollout.critic_lambda is not None:
        for_critic = _discounted_sums(deltas, rollout.critic_lambda, rollout)
    return advantages, (for_critic + values).where(rollout.valid, 0.0)


@ESTIMATOR_NEEDS["reinforce"]
def reinforce(rollout: Rollout) -> Tensor:
    """The discounted return from each step on. `norm_adv` whitens it, as in REINFORCE++."""
    return _discounted_sums(rollout.rewards, 1.0, rollout)


@ESTIMATOR_NEEDS["none"]
def none(rollout: Rollout) -> Tensor:
    """Ignores the rewards, so that only the reference teaches."""
    return torch.zeros_like(rollout.rewards)


def _discounted_sums(terms: Tensor, gae_lambda: Tensor | float, rollout: Rollout) -> Tensor:
    goes_on = rollout.valid & ~rollout.ends
    decay = (
        rollout.between_turns(rollout.gamma * gae_lambda) * rollout.discounts * goes_on
    ).numpy()
    sums = terms.detach().where(rollout.valid, 0.0)
    a = sums.numpy()  # the same memory, and far quicker row by row
    for t in reversed(range(len(a) - 1)):
        a[t] += decay[t] * a[t + 1]
    return sums


def length_lambda(episode: Tensor, valid: Tensor, alpha: float, floor: float) -> Tensor:
    """1 - 1 / (alpha x the episode's steps in this rollout), as in VAPO (Yue et al., 2025)."""
    lengths = episode.flatten().bincount(valid.flatten().float())[episode]
    return (1 - 1 / (alpha * lengths)).clamp(min=floor).float()


@ESTIMATOR_NEEDS["grpo"]
def grpo(rollout: Rollout) -> Tensor:
    """(R - mean R) / (std R + 1e-4) over the episode's group (Shao et al., 2024), at every step.

    R is the undiscounted sum of an episode's rewards, and the std is the unbiased one.
    """
    centred, others = _within_groups(rollout)
    std = (_group_sum(centred.square(), rollout) / others).sqrt()
    return (centred / (std + 1e-4)).float() * rollout.valid


@ESTIMATOR_NEEDS["dr_grpo"]
def dr_grpo(rollout: Rollout) -> Tensor:
    """R - mean R over the episode's group, and not divided (Liu et al., 2025), at every step."""
    return _within_groups(rollout)[0].float() * rollout.valid


@ESTIMATOR_NEEDS["rloo"]
def rloo(rollout: Rollout) -> Tensor:
    """R - the mean R of the rest of the episode's group (Ahmadian et al., 2024), at every step."""
    centred, others = _within_groups(rollout)
    return (centred * (others + 1) / others).float() * rollout.valid


ESTIMATORS: dict[str, AdvantageEstimator] = {
    x.__name__: x for x in (gae, grpo, dr_grpo, rloo, reinforce, none)
}


def _within_groups(rollout: Rollout) -> tuple[Tensor, Tensor]:
    """For each env: R - mean R, and the number of others in its group (at least 1)."""
    if rollout.group.bincount().max() == 1:
        raise InputError(
            "grpo and rloo compare the episodes of a group, and every group here has one. Mark "
            "your estimator with @ppo_gym.algorithm.needs(groups=True), or set group_size above 1."
        )
    returns = rollout.rewards.where(rollout.valid, 0.0).sum(0).double()
    sizes = _group_sum(torch.ones_like(returns), rollout)
    return returns - _group_sum(returns, rollout) / sizes.clamp(min=1), (sizes - 1).clamp(min=1)


def _group_sum(by_env: Tensor, rollout: Rollout) -> Tensor:
    """For each env, over its group. An episode with no valid step is in no group."""
    return rollout.group.bincount(by_env * rollout.valid.any(0))[rollout.group]


def normalize(advantages: Tensor) -> Tensor:
    """(A - mean) / (std + 1e-8), with the unbiased std. Equal inputs give exactly 0."""
    if advantages.numel() < 2:
        return torch.zeros_like(advantages)
    # Without the shift, the rounding error in the mean of equal numbers is scaled up to order 1.
    shifted = advantages - advantages.flatten()[0]
    std, mean = torch.std_mean(shifted)
    return (shifted - mean) / (std + 1e-8)
