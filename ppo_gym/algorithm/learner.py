"""The update: epochs of minibatch gradient steps on one rollout."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ppo_gym.algorithm.advantages import normalize
from ppo_gym.algorithm.agent import Agent, device_of
from ppo_gym.algorithm.batching import micro_batches, minibatches
from ppo_gym.algorithm.config import PPOConfig
from ppo_gym.algorithm.experience import Experience
from ppo_gym.algorithm.losses import PolicyBatch, PolicyLoss, step_weights, value_loss
from ppo_gym.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Targets:
    """What stays fixed through the epochs. Tensors are `[valid steps]`."""

    old_log_prob: Tensor
    reference_log_prob: Tensor | None
    advantage: Tensor
    old_value: Tensor
    returns: Tensor | None
    episode: Tensor

    def select(self, index: Tensor | np.ndarray, device: torch.device | None = None) -> "Targets":
        index = torch.as_tensor(index)
        chosen: dict = {
            name: None if tensor is None else tensor[index].to(device)
            for name, tensor in vars(self).items()
        }
        return Targets(**chosen)


class Learner:
    def __init__(self, agent: Agent, config: PPOConfig, policy_loss: PolicyLoss) -> None:
        self._agent = agent
        self._config = config
        self._policy_loss = policy_loss
        self._weights = [weight for weight in agent.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.Adam(self._weights, config.learning_rate, eps=1e-5, fused=True)

    def update(
        self,
        experience: Experience,
        targets: Targets,
        rng: np.random.Generator,
        learning_rate: float,
        critic_only: bool,
    ) -> dict[str, float]:
        """Train on one rollout, and give the mean of each loss and diagnostic."""
        config, units = self._config, experience.units
        self.optimizer.param_groups[0]["lr"] = learning_rate
        trained = self._weights
        if critic_only:
            trained = [weight for weight in self._agent.critic.parameters() if weight.requires_grad]

        # A minibatch of whole episodes may hold just one, and normalising within an episode
        # would erase how good it was. So those are normalised over the rollout.
        single_steps = config.num_steps is not None and units.max() + 1 == len(units)
        if config.norm_adv and not single_steps and units.max() > 0:
            targets.advantage.copy_(normalize(targets.advantage))

        log = _Log(config.clip_coef)
        for _ in range(config.update_epochs):
            for steps in minibatches(units, config.num_minibatches, rng):
                minibatch = targets.select(steps)
                if config.norm_adv and single_steps:
                    minibatch.advantage.copy_(normalize(minibatch.advantage))
                weights = step_weights(minibatch.episode, config.loss_reduction)
                log.start_minibatch()
                parts = micro_batches(steps, units, config.micro_batch_size)
                for part in parts:
                    micro_batch = minibatch if len(parts) == 1 else minibatch.select(part)
                    losses = self._losses(experience, steps[part], micro_batch, log)
                    (weights[part] * losses).sum().backward(inputs=trained)
                log.add(gradient_norm=self._step(trained))
            if config.target_kl is not None and log.last_approx_kl() > config.target_kl:
                break
        return log.means()

    def _losses(
        self, experience: Experience, steps: np.ndarray, targets: Targets, log: "_Log"
    ) -> Tensor:
        """policy loss + vf_coef x value loss - ent_coef x entropy, at each of `steps`."""
        config = self._config
        batch, actions = experience.batch(steps), experience.actions[steps]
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
            )
        )
        losses, metrics = result if isinstance(result, tuple) else (result, {})
        _check_per_step("policy_loss", len(steps), losses)
        log.add_log_ratio(log_prob.detach() - targets.old_log_prob)
        log.add(**{**metrics, "policy_loss": losses, "entropy": entropy})
        if targets.returns is not None:
            old_value = targets.old_value if config.clip_vloss else None
            errors = value_loss(value, targets.returns, old_value, config.clip_coef)
            log.add(value_loss=errors)
            losses = losses + config.vf_coef * errors
        return losses - config.ent_coef * entropy if config.ent_coef else losses

    def _step(self, trained: list[torch.nn.Parameter]) -> Tensor:
        try:
            norm = torch.nn.utils.clip_grad_norm_(trained, self._config.max_grad_norm, foreach=None)
            if not norm.isfinite():
                raise InputError(
                    "The gradient is not finite, so training stopped before it reached the "
                    "weights. Lower the learning rate, and check the scale of the rewards and "
                    "observations."
                )
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        return norm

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
        return Targets(
            old_log_prob=experience.log_probs,
            reference_log_prob=reference_log_probs,
            advantage=advantages.detach().float(),
            old_value=values,
            returns=None if returns is None else returns.detach().float(),
            episode=experience.episode,
        ).select(experience.valid, device_of(self._agent))


class _Log:
    """Keeps the update's numbers as tensors and reduces them once, at the end."""

    def __init__(self, clip_coef: float) -> None:
        self._clip_coef = clip_coef
        self._values: dict[str, list[Tensor]] = defaultdict(list)
        self._log_ratios: list[list[Tensor]] = []  # by minibatch

    def start_minibatch(self) -> None:
        self._log_ratios.append([])

    def add_log_ratio(self, log_ratio: Tensor) -> None:
        self._log_ratios[-1].append(log_ratio)

    def add(self, **values: Tensor | float) -> None:
        for name, value in values.items():
            self._values[name].append(torch.as_tensor(value).detach().flatten())

    def last_approx_kl(self) -> float:
        return float(_approx_kl(torch.cat(self._log_ratios[-1])))

    def means(self) -> dict[str, float]:
        log_ratio = torch.cat([part for parts in self._log_ratios for part in parts])
        means: Mapping[str, Tensor] = {
            **{name: torch.cat(parts).float().mean() for name, parts in self._values.items()},
            "old_approx_kl": -log_ratio.mean(),
            "approx_kl": _approx_kl(log_ratio),
            "clipfrac": (log_ratio.expm1().abs() > self._clip_coef).float().mean(),
            # Before the first step, sampling and training run the same weights and should agree.
            "sampler_gap": torch.cat(self._log_ratios[0]).abs().mean(),
        }
        return {f"losses/{name}": float(mean) for name, mean in means.items()}


def _approx_kl(log_ratio: Tensor) -> Tensor:
    return (log_ratio.expm1() - log_ratio).mean()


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
