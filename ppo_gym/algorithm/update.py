"""The update: epochs of minibatch gradient steps on one rollout."""

import math
import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_gym.algorithm.advantages import normalize
from ppo_gym.algorithm.agent import Agent, critic_weights, device_of
from ppo_gym.algorithm.batching import micro_batches, minibatches
from ppo_gym.algorithm.config import PPOConfig
from ppo_gym.algorithm.experience import Experience
from ppo_gym.algorithm.losses import PolicyBatch, PolicyLoss, kl_loss, step_weights, value_loss
from ppo_gym.algorithm.update_log import UpdateLog
from ppo_gym.compute import ranks
from ppo_gym.compute.optimizer import Optimizer
from ppo_gym.compute.sharding import lockstep
from ppo_gym.compute.tensors import take, to_device
from ppo_gym.errors import InputError, InputWarning

_WAY_OUT = "Lower the learning rate, and check the scale of the rewards and observations."


@dataclass(kw_only=True)
class Targets:
    """What stays fixed through the epochs. Tensors are `[valid steps]`."""

    old_log_prob: Tensor
    reference_log_prob: Tensor | None
    advantage: Tensor
    old_value: Tensor
    returns: Tensor | None
    episode: Tensor

    def select(self, steps: np.ndarray) -> "Targets":
        index = to_device(self.advantage.device, steps)
        chosen: dict[str, Any] = {
            name: None if tensor is None else tensor.index_select(0, index)
            for name, tensor in vars(self).items()
        }
        return Targets(**chosen)


class Learner:
    def __init__(self, agent: Any, config: PPOConfig, policy_loss: PolicyLoss) -> None:
        self._agent: Agent = agent
        self._config = config
        self._policy_loss = policy_loss
        self._kl_coef = 0.0
        self.optimizer = Optimizer(agent, config.max_grad_norm)

    def update(
        self,
        experience: Experience,
        targets: Targets,
        rng: np.random.Generator,
        learning_rate: float,
        kl_coef: float,
        critic_only: bool,
    ) -> dict[str, float]:
        """Train on one rollout, and give the mean of each loss and diagnostic."""
        config, units = self._config, experience.units
        self._kl_coef = kl_coef if config.kl_in == "loss" else 0.0
        trained = critic_weights(self._agent) if critic_only else None
        if critic_only and targets.returns is None:
            raise InputError(
                "critic_warmup trains the critic, and this advantage estimator gives no returns. "
                "Give them too, or set critic_warmup to 0."
            )
        all_steps, all_units = np.array(ranks.all_gather((len(units), units.max() + 1))).T
        count = min(config.num_minibatches, all_units.min())

        # A minibatch of whole episodes may hold just one, and normalising within an episode
        # would erase how good it was. So those are normalised over the rollout.
        single_steps = config.num_steps is not None and all_units.sum() == all_steps.sum()
        if config.norm_adv and not single_steps and all_units.sum() > 1:
            targets = replace(targets, advantage=ranks.apply_globally(normalize, targets.advantage))

        log = UpdateLog(config.clip_coef, config.clip_coef_high or config.clip_coef)
        self.optimizer.forget_gradients()  # a script may have left some
        for _ in range(config.update_epochs):
            for steps in minibatches(units, count, rng):
                minibatch = targets.select(steps)
                if config.norm_adv and single_steps:
                    minibatch.advantage = ranks.apply_globally(normalize, minibatch.advantage)
                self._backward(experience, steps, minibatch, log)
                norm = self.optimizer.step(learning_rate, only=trained)
                log.keep_minibatch(norm) if math.isfinite(norm) else log.skip_minibatch()
            if config.target_kl is not None and log.last_approx_kl() > config.target_kl:
                break
        _report_skipped(log)
        return log.means()

    def _backward(
        self, experience: Experience, steps: np.ndarray, minibatch: Targets, log: UpdateLog
    ) -> None:
        """This rank's share of the gradient of the minibatch's mean loss, over micro-batches."""
        reduction = partial(step_weights, reduction=self._config.loss_reduction)
        weights = ranks.apply_globally(reduction, minibatch.episode)
        parts = micro_batches(steps, experience.units, self._config.micro_batch_size)

        def dummy_pass() -> None:
            first, unlogged = np.zeros(1, int), UpdateLog(0, 0)
            (
                0 * self._losses(experience, steps[first], minibatch.select(first), unlogged)
            ).backward()

        with lockstep(self._agent, dummy_pass) as announce_pass:
            for part in parts:
                announce_pass()
                whole = len(parts) == 1
                targets = minibatch if whole else minibatch.select(part)
                losses = self._losses(experience, steps[part], targets, log)
                (losses * (weights if whole else take(weights, part))).sum().backward()

    def _losses(
        self, experience: Experience, steps: np.ndarray, targets: Targets, log: UpdateLog
    ) -> Tensor:
        """policy loss + vf_coef x value loss - ent_coef x entropy, at each of `steps`."""
        config = self._config
        batch, actions = experience.batch(steps), take(experience.actions, steps)
        log_prob, entropy, value = self._agent.evaluate(batch, actions)
        _check_per_step("agent.evaluate", len(steps), log_prob, entropy, value)
        result = self._policy_loss(
            PolicyBatch(
                log_prob=log_prob,
                old_log_prob=targets.old_log_prob,
                reference_log_prob=targets.reference_log_prob,
                advantage=targets.advantage,
                episode=targets.episode,
                clip_coef=config.clip_coef,
                clip_coef_high=config.clip_coef_high,
            )
        )
        losses, metrics = result if isinstance(result, tuple) else (result, {})
        _check_per_step("policy_loss", len(steps), losses)
        log.add(**{name: torch.as_tensor(value).flatten() for name, value in metrics.items()})
        log_ratio = log_prob.detach() - targets.old_log_prob
        log.add(log_ratio=log_ratio, policy_loss=losses, entropy=entropy)
        if self._kl_coef and targets.reference_log_prob is not None:
            losses = losses + self._kl_coef * kl_loss(log_prob, targets.reference_log_prob)
        if targets.returns is not None:
            old_value = targets.old_value if config.clip_vloss else None
            errors = value_loss(value, targets.returns, old_value, config.clip_coef)
            log.add(value_loss=errors)
            losses = losses + config.vf_coef * errors
        return losses - config.ent_coef * entropy if config.ent_coef else losses

    def targets(
        self,
        experience: Experience,
        estimate: Tensor | tuple[Tensor, Tensor],
        values: Tensor,
        reference_log_probs: Tensor | None,
    ) -> Targets:
        """The valid steps of a rollout and of what an advantage estimator made of it."""
        advantages, returns = estimate if isinstance(estimate, tuple) else (estimate, None)
        for tensor in (advantages, advantages if returns is None else returns):
            if getattr(tensor, "shape", None) != experience.valid.shape:
                raise InputError(
                    f"The advantage estimator must give tensors of shape [steps, envs], here "
                    f"{list(experience.valid.shape)}, not {_shape_of(tensor)}."
                )
        device = device_of(self._agent)

        def flat(tensor: Any) -> Any:
            return None if tensor is None else tensor.detach()[experience.valid].to(device)

        return Targets(
            old_log_prob=flat(experience.log_probs),
            reference_log_prob=flat(reference_log_probs),
            advantage=flat(advantages.float()),
            old_value=flat(values),
            returns=None if returns is None else flat(returns.float()),
            episode=flat(
                experience.episode * ranks.world_size() + ranks.rank()
            ),  # distinct on all ranks
        )


def _report_skipped(log: UpdateLog) -> None:
    if not log.norms:
        raise InputError(
            "The gradient is not finite in any minibatch, so training stopped before it reached "
            f"the weights. {_WAY_OUT}"
        )
    if log.skipped:
        message = f"A minibatch was skipped because its gradient is not finite. {_WAY_OUT}"
        warnings.warn(message, InputWarning, stacklevel=1)


def _check_per_step(source: str, steps: int, *tensors: Tensor) -> None:
    """A `[steps, 1]` result would broadcast against `[steps]` and train on nonsense in silence."""
    for tensor in tensors:
        if getattr(tensor, "shape", None) != (steps,):
            raise InputError(
                f"{source} must give one number per step, of shape [{steps}], not "
                f"{_shape_of(tensor)}."
            )


def _shape_of(value: object) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"
