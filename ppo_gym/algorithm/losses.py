"""The losses of PPO (Schulman et al., 2017). Each gives one number per step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ppo_gym.config.needs import SURROGATE_NEEDS
from ppo_gym.errors import InputError


@dataclass(frozen=True, kw_only=True)
class PolicyBatch:
    """What a policy loss sees. Tensors are `[steps]`, and every step is valid."""

    log_prob: Tensor
    """log pi(a|s) under the weights being trained: the only one with a gradient."""
    old_log_prob: Tensor
    """log pi_old(a|s), recorded when the action was sampled, or else before the update."""
    reference_log_prob: Tensor | None
    """log pi_ref(a|s), if the run has a reference."""
    advantage: Tensor
    episode: Tensor
    """The number, within the rollout, of the step's episode. A whole episode is never split."""
    clip_coef: float
    clip_coef_high: float | None = None
    """The upper bound's epsilon, if it differs from the lower's."""
    old_value: Tensor | None = None
    """V(s) when the action was sampled."""
    returns: Tensor | None = None
    """The critic's targets, if the advantage estimator gave any."""
    dual_clip: float | None = None
    is_masked: Tensor | None = None
    """PPO gives these steps no weight, under `mask_truncated`."""
    importance: Tensor | None = None
    """PPO multiplies each step's policy loss by this, where another policy sampled the actions."""
    are_densities: bool = False
    """The actions are continuous, so `exp(log_prob)` is no probability."""


PolicyLoss = Callable[[PolicyBatch], Tensor | tuple[Tensor, Mapping[str, Tensor | float]]]
"""Gives a loss per step, or that and metrics to log by name."""


def clipped_objective(
    log_prob: Tensor,
    old_log_prob: Tensor,
    advantage: Tensor,
    epsilon: float = 0.2,
    valid: Tensor | None = None,
) -> Tensor:
    """min(r A, clip(r, 1 - epsilon, 1 + epsilon) A), where r = pi(a|s) / pi_old(a|s).

    Steps that are not `valid` give 0 and no gradient, whatever they hold.
    """
    _check_arguments(log_prob, old_log_prob, advantage, epsilon, valid)
    log_ratio, advantage = log_prob - old_log_prob.detach(), advantage.detach()
    if valid is not None:
        log_ratio, advantage = log_ratio.where(valid, 0.0), advantage.where(valid, 0.0)
    if not (log_ratio.exp() * advantage).isfinite().all():
        culprit = "ratio" if advantage.isfinite().all() else "advantage"
        raise InputError(
            f"The {culprit} is not finite at a valid step. If training has diverged, lower the "
            "learning rate."
        )
    return _clipped(log_ratio.exp(), advantage, epsilon, epsilon)


@SURROGATE_NEEDS["clip"]
def clipped_loss(batch: PolicyBatch) -> Tensor:
    """The default `policy_loss`: minus the clipped objective.

    It checks no number, which would wait for the device: PPO skips a step that is not finite.
    """
    return _clipped_loss(batch.log_prob - batch.old_log_prob, batch)


@SURROGATE_NEEDS["gspo"]
def gspo_loss(batch: PolicyBatch) -> Tensor:
    """The clipped loss with one ratio an episode: exp(mean log-ratio) (Zheng et al., 2025)."""
    sums, lengths = _episode_log_ratios(batch)
    return _clipped_loss(sums / lengths, batch)


@SURROGATE_NEEDS["sequence"]
def sequence_loss(batch: PolicyBatch) -> Tensor:
    """The clipped loss with a whole episode as one action, as in RLOO."""
    return _clipped_loss(_episode_log_ratios(batch)[0], batch)


@SURROGATE_NEEDS["cispo"]
def cispo_loss(batch: PolicyBatch) -> Tensor:
    """-stopgrad(min(r, 1 + epsilon_high)) A log pi (MiniMax, 2025): no step loses its gradient."""
    ratio = (batch.log_prob.detach() - batch.old_log_prob).exp()
    weight = ratio.clamp(max=1 + (batch.clip_coef_high or batch.clip_coef))
    return -weight * batch.advantage * batch.log_prob


@SURROGATE_NEEDS["dppo"]
def dppo_loss(batch: PolicyBatch) -> Tensor:
    """-r A, without a gradient where the action's probability has moved by over epsilon in the
    direction of A (DPPO, arXiv 2602.04879). So a rare action may grow by any ratio.

    A difference of densities depends on their units, so for those it is relative, as in PPO.
    """
    ratio, advantage = (batch.log_prob - batch.old_log_prob).exp(), batch.advantage
    moved = (ratio.detach() - 1) * (1 if batch.are_densities else batch.old_log_prob.exp())
    high = batch.clip_coef_high or batch.clip_coef
    is_far = torch.where(advantage > 0, moved > high, moved < -batch.clip_coef)
    return _dual_clipped(-ratio.where(~is_far, ratio.detach()) * advantage, batch)


SURROGATES: dict[str, PolicyLoss] = {
    "clip": clipped_loss,
    "gspo": gspo_loss,
    "sequence": sequence_loss,
    "cispo": cispo_loss,
    "dppo": dppo_loss,
}


def _episode_log_ratios(batch: PolicyBatch) -> tuple[Tensor, Tensor]:
    """At each step: its episode's summed log-ratio, and its length."""
    _, episode, lengths = batch.episode.unique(return_inverse=True, return_counts=True)
    log_ratio = batch.log_prob - batch.old_log_prob
    sums = log_ratio.new_zeros(len(lengths)).index_add(0, episode, log_ratio)
    return sums[episode], lengths[episode]


def _clipped_loss(log_ratio: Tensor, batch: PolicyBatch) -> Tensor:
    high = batch.clip_coef_high or batch.clip_coef
    return _dual_clipped(-_clipped(log_ratio.exp(), batch.advantage, batch.clip_coef, high), batch)


def _dual_clipped(loss: Tensor, batch: PolicyBatch) -> Tensor:
    if batch.dual_clip is None:
        return loss
    return loss.where(batch.advantage >= 0, loss.minimum(-batch.dual_clip * batch.advantage))


def _clipped(ratio: Tensor, advantage: Tensor, below: float, above: float) -> Tensor:
    return torch.minimum(ratio * advantage, ratio.clamp(1 - below, 1 + above) * advantage)


def value_loss(
    value: Tensor, returns: Tensor, old_value: Tensor | None = None, epsilon: float = 0.2
) -> Tensor:
    """(V - R)^2 / 2. Given `old_value`, the larger of that and the same for a clipped V,
    V_old + clip(V - V_old, -epsilon, epsilon).
    """
    error = (value - returns.detach()).square()
    if old_value is not None:
        clipped = old_value.detach() + (value - old_value.detach()).clamp(-epsilon, epsilon)
        error = torch.maximum(error, (clipped - returns.detach()).square())
    return 0.5 * error


def kl_loss(log_prob: Tensor, reference_log_prob: Tensor) -> Tensor:
    """q - log q - 1, where q = pi_ref(a|s) / pi(a|s): an estimate of the KL that is never < 0.

    Above log q = 20 it goes on along its tangent, so that it and its gradient stay finite.
    """
    log_q = reference_log_prob.detach() - log_prob
    capped = log_q.clamp(max=20)
    return capped.expm1() - capped + capped.detach().expm1() * (log_q - capped)


def step_weights(
    episode: Tensor, reduction: Literal["step", "episode", "constant"] = "step", length: int = 1
) -> Tensor:
    """Weights such that `(weights * losses).sum()` is the mean loss.

    By step, each is 1 / steps. By episode, it is 1 / (episodes x steps of its own episode), and
    with a constant `length`, 1 / (episodes x length).
    """
    if reduction == "step":
        return torch.full(episode.shape, 1 / episode.numel(), device=episode.device)
    _, index, lengths = episode.unique(return_inverse=True, return_counts=True)
    if reduction == "constant":
        lengths = torch.full_like(lengths, length)
    return 1 / (len(lengths) * lengths[index])


def _check_arguments(
    log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, epsilon: float, valid: Tensor | None
) -> None:
    if not 0 < epsilon < 1:
        raise InputError(f"epsilon must be above 0 and below 1, not {epsilon}.")
    others = {"old_log_prob": old_log_prob, "advantage": advantage, "the mask": valid}
    for name, other in others.items():
        if other is not None and other.shape != log_prob.shape:
            raise InputError(
                f"Shapes must be equal: log_prob is {list(log_prob.shape)} and {name} is "
                f"{list(other.shape)}."
            )
    if valid is not None and valid.dtype != torch.bool:
        raise InputError(f"The mask must be boolean, not {valid.dtype}.")
    if valid is not None and not valid.any():
        raise InputError("The mask is empty: at least one step must be valid.")
