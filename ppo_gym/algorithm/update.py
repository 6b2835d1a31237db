"""The update: epochs of minibatch gradient steps on one rollout."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from ppo_gym.algorithm import own_parts
from ppo_gym.algorithm.advantages import normalize
from ppo_gym.algorithm.agent import (
    Agent,
    AgentHooks,
    ClosedForm,
    critic_weights,
    device_of,
    module_of,
)
from ppo_gym.algorithm.diagnostics import Diagnostics
from ppo_gym.algorithm.losses import (
    PolicyBatch,
    PolicyLoss,
    clipped_loss,
    kl_loss,
    step_weights,
    value_loss,
)
from ppo_gym.algorithm.minibatches import micro_batches, minibatches
from ppo_gym.algorithm.optimizer import Optimizer
from ppo_gym.algorithm.own_optimizer import OptimizerFactory
from ppo_gym.algorithm.reference import shape_rewards
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.distributed import ranks
from ppo_gym.distributed.sharding import lockstep
from ppo_gym.errors import InputError
from ppo_gym.rollout.actions import has_densities
from ppo_gym.rollout.buffer import RolloutBuffer
from ppo_gym.rollout.stores import tokens_of
from ppo_gym.tensors import take, to_device


class Learner:
    def __init__(
        self,
        agent: Agent,
        config: PPOConfig,
        policy_loss: PolicyLoss,
        longest_episode: int,
        action_space: Space,
        auxiliary_loss: own_parts.AuxiliaryLoss | None = None,
        optimizer: OptimizerFactory | None = None,
        self_trained: Iterable[Tensor] = (),
    ) -> None:
        self.config = config = config.at(0)  # PPO keeps it up with the progress
        self._is_sharded = AgentHooks.of(agent).is_sharded
        more = own_parts.weights_to_train(auxiliary_loss, agent)
        if self._is_sharded and (more or optimizer):
            what = "optimizer=" if optimizer else "An auxiliary_loss with weights of its own"
            raise InputError(f"{what} does not work on shards. Leave out shard (--shard).")
        self.optimizer = Optimizer(
            module_of(agent), config.max_grad_norm, config.adam_epsilon, config.weight_decay, more
        )
        self.optimizer.scale_rate(critic_weights(agent), config.critic_rate_factor)
        if optimizer is not None:  # a schedule may start from 0
            self.optimizer.replace_adam(optimizer, config.learning_rate or 1e-3)
        self._auxiliary_loss, self._has_seen_auxiliary_loss = auxiliary_loss, False
        self._trained = [*self.optimizer.weights.values(), *self_trained]
        self._longest_episode = longest_episode
        self._are_densities = has_densities(action_space)
        self._agent = agent
        self._policy_loss = policy_loss
        self._kl_coef = 0.0

    def batch_of(
        self,
        buffer: RolloutBuffer,
        estimate: Tensor | tuple[Tensor, Tensor],
        values: Tensor | None,
        reference_log_probs: Tensor | None,
        importance: Tensor | None = None,
        kl_coef: float = 0.0,
    ) -> PolicyBatch:
        """All valid steps of a rollout, with what an advantage estimator made of it."""
        advantages, returns = estimate if isinstance(estimate, tuple) else (estimate, None)
        estimated = [advantages] if returns is None else [advantages, returns]
        _check_shapes(
            estimated, buffer.valid.shape, "The advantage estimator must give [steps, envs] tensors"
        )
        if returns is not None and values is None:
            raise InputError(
                "The advantage estimator gives returns, but saw no critic's values: all were 0. "
                "Mark it with @needs(critic=True), or have it give the advantages alone."
            )
        if reference_log_probs is not None and self.config.kl_in == "advantage":
            advantages = shape_rewards(advantages, buffer.log_probs, reference_log_probs, kl_coef)
        device = device_of(self._agent)

        def flat(tensor: Tensor) -> Tensor:
            return tensor.detach()[buffer.valid].to(device)

        old_log_prob = flat(buffer.log_probs)
        return PolicyBatch(
            log_prob=old_log_prob,
            old_log_prob=old_log_prob,
            reference_log_prob=None if reference_log_probs is None else flat(reference_log_probs),
            advantage=flat(advantages.float()),
            episode=flat(buffer.episode * ranks.world_size() + ranks.rank()),  # distinct by rank
            clip_coef=self.config.clip_coef,
            clip_coef_high=self.config.clip_coef_high,
            old_value=None if values is None else flat(values),
            returns=None if returns is None else flat(returns.float()),
            dual_clip=self.config.dual_clip,
            is_masked=flat(buffer.ran_out()) if self.config.mask_truncated else None,
            importance=None if importance is None else importance.to(device),
            are_densities=self._are_densities,
        )

    def update(
        self,
        buffer: RolloutBuffer,
        batch: PolicyBatch,
        rng: np.random.Generator,
        learning_rate: float,
        kl_coef: float,
        critic_only: bool,
        estimate_again: Callable[[], PolicyBatch],
    ) -> dict[str, float]:
        """Train on one rollout, and give the mean of each loss and diagnostic."""
        config, sequence_ids = self.config, buffer.sequence_ids
        self._kl_coef = kl_coef if config.kl_in == "loss" else 0.0
        trained = critic_weights(self._agent) if critic_only else None
        if (critic_only or config.critic_epochs) and batch.returns is None:
            setting = "critic_warmup" if critic_only else "critic_epochs"
            raise InputError(
                f"{setting} trains the critic, and this advantage estimator gives no returns. "
                f"Give them too, or leave out {setting}."
            )
        steps_by_rank, sequences_by_rank = np.array(
            ranks.all_gather((len(sequence_ids), sequence_ids.max() + 1))
        ).T
        count = min(config.num_minibatches, int(sequences_by_rank.min()))

        # A minibatch of whole episodes may hold just one, and normalising within an episode
        # would erase how good it was. So those are normalised over the rollout.
        single_steps = (
            config.num_steps is not None and sequences_by_rank.sum() == steps_by_rank.sum()
        )
        by_minibatch = config.norm_adv and bool(single_steps)

        log = Diagnostics(config.clip_coef, config.clip_coef_high or config.clip_coef)
        self.optimizer.zero_grad()  # a script may have left gradients
        most_kl = None if config.lr_schedule == "adaptive" else config.target_kl
        closed_form = None if critic_only else self._closed_form(buffer, batch)
        for epoch in range(config.update_epochs):
            is_new = epoch == 0 or config.recompute_advantages
            if is_new and epoch > 0:
                batch = estimate_again()
            if is_new and config.norm_adv and not single_steps and sequences_by_rank.sum() > 1:
                batch = _normalized(batch)
            if epoch >= (config.critic_epochs or math.inf) and not critic_only:
                batch, closed_form = replace(batch, returns=None), None
            for steps in minibatches(sequence_ids, count, rng):
                if closed_form:
                    norm, terms = closed_form(steps, batch, by_minibatch, config, learning_rate)
                    log.add(**terms)
                else:
                    minibatch = _select(batch, steps)
                    if by_minibatch:
                        minibatch = _normalized(minibatch)
                    self._backward(self._losses, buffer, steps, minibatch, log)
                    norm = self.optimizer.step(learning_rate, only=trained)
                if math.isfinite(norm):
                    log.keep_minibatch(norm)
                else:
                    log.skip_minibatch()
            if most_kl is not None and log.last_approx_kl() > most_kl:
                break
        for _ in range(config.update_epochs, config.critic_epochs or 0):
            for steps in minibatches(sequence_ids, count, rng):
                self._backward(self._critic_losses, buffer, steps, _select(batch, steps), log)
                self.optimizer.step(learning_rate, only=critic_weights(self._agent))
        log.report_skipped()
        return log.means()

    def _closed_form(self, buffer: RolloutBuffer, batch: PolicyBatch) -> ClosedForm | None:
        """The agent's, if it has one and the loss is the plain one."""
        config, offer = self.config, AgentHooks.of(self._agent).closed_form
        extras = self._kl_coef, config.dual_clip, config.mask_truncated, config.micro_batch_size
        is_plain = self._policy_loss is clipped_loss and config.loss_reduction == "step"
        if (
            not (offer and is_plain)
            or any(extras)
            or self._auxiliary_loss is not None
            or self.optimizer.own is not None
            or batch.returns is None
            or ranks.world_size() > 1
        ):
            return None
        return offer(self.optimizer, buffer)

    def update_statistics(self, buffer: RolloutBuffer) -> None:
        """After the epochs, so that their ratios start at 1."""
        if update_statistics := AgentHooks.of(self._agent).update_statistics:
            update_statistics(buffer.store.batch(buffer.rows))
            ranks.broadcast(module_of(self._agent).buffers())  # a user's may differ by rank

    def _backward(
        self,
        losses_at: Callable[[RolloutBuffer, np.ndarray, PolicyBatch, Diagnostics], Tensor],
        buffer: RolloutBuffer,
        steps: np.ndarray,
        minibatch: PolicyBatch,
        log: Diagnostics,
    ) -> None:
        """This rank's share of the gradient of the minibatch's mean loss, over micro-batches."""
        episode = minibatch.episode
        if minibatch.is_masked is not None:
            episode = episode.masked_fill(minibatch.is_masked, -1)
        weights = ranks.apply_globally(self._weights, episode)
        parts = micro_batches(
            buffer.sequence_ids[steps],
            self.config.micro_batch_size,
            tokens_of(buffer.store, buffer.rows[steps]),
            self.config.micro_batch_tokens,
            in_order=self.config.group_size > 1,
        )

        def dummy_pass() -> None:
            first, unlogged = np.zeros(1, int), Diagnostics(0, 0)
            losses = losses_at(buffer, steps[first], _select(minibatch, first), unlogged)
            (0 * losses).backward()

        with lockstep(self._is_sharded, dummy_pass) as announce_pass:
            for part in parts:
                announce_pass()
                batch, own_weights = minibatch, weights
                if len(parts) > 1:
                    batch, own_weights = _select(minibatch, part), take(weights, part)
                (losses_at(buffer, steps[part], batch, log) * own_weights).sum().backward()

    def _weights(self, episode: Tensor) -> Tensor:
        """The mean is over the steps that are not masked, whose episode is not -1."""
        weigh = partial(
            step_weights, reduction=self.config.loss_reduction, length=self._longest_episode
        )
        if not self.config.mask_truncated:
            return weigh(episode)
        weights, counts = torch.zeros(episode.shape, device=episode.device), episode >= 0
        return weights.masked_scatter(counts, weigh(episode[counts])) if counts.any() else weights

    def _losses(
        self, buffer: RolloutBuffer, steps: np.ndarray, batch: PolicyBatch, log: Diagnostics
    ) -> Tensor:
        """policy loss + vf_coef x value loss - ent_coef x entropy, at each of `steps`."""
        config, shape = self.config, (len(steps),)
        observations, actions = buffer.batch(steps), take(buffer.actions, steps)
        scores = self._agent.evaluate(observations, actions)
        _check_shapes(scores, shape, "agent.evaluate must give one number per step")
        log_prob, entropy, value = scores

        losses = _logged(self._policy_loss(replace(batch, log_prob=log_prob)), log)
        _check_shapes([losses], shape, "policy_loss must give one number per step")
        if batch.importance is not None:
            losses = batch.importance * losses
        log.add(log_ratio=log_prob.detach() - batch.old_log_prob)
        log.add(policy_loss=losses, entropy=entropy)

        if self._kl_coef and batch.reference_log_prob is not None:
            losses = losses + self._kl_coef * kl_loss(log_prob, batch.reference_log_prob)
        if batch.returns is not None:
            errors = self._value_loss(value, batch)
            log.add(value_loss=errors)
            losses = losses + config.vf_coef * errors
        if config.ent_coef:
            losses = losses - config.ent_coef * entropy
        if self._auxiliary_loss is not None:
            more = _logged(self._auxiliary_loss(self._agent, observations, actions), log)
            losses = losses + self._checked_auxiliary(more, shape, log)
        return losses

    def _checked_auxiliary(self, loss: Tensor, shape: tuple[int, ...], log: Diagnostics) -> Tensor:
        """One number stands for each step, so that it is the mean over micro-batches too."""
        if isinstance(loss, Tensor) and not loss.ndim:
            loss = loss.expand(shape)
        _check_shapes([loss], shape, "auxiliary_loss must give one number, or one per step")
        if not (self._has_seen_auxiliary_loss or self._is_sharded):
            own_parts.check_all_are_trained(loss, self._trained)
        self._has_seen_auxiliary_loss = True
        log.add(auxiliary_loss=loss)
        return loss

    def _critic_losses(
        self, buffer: RolloutBuffer, steps: np.ndarray, batch: PolicyBatch, log: Diagnostics
    ) -> Tensor:
        value = self._agent.value(buffer.batch(steps))
        return self.config.vf_coef * self._value_loss(value, batch)

    def _value_loss(self, value: Tensor, batch: PolicyBatch) -> Tensor:
        assert batch.returns is not None
        old_value = batch.old_value if self.config.clip_vloss else None
        return value_loss(value, batch.returns, old_value, self.config.clip_coef)


def _logged(
    result: Tensor | tuple[Tensor, Mapping[str, Tensor | float]], log: Diagnostics
) -> Tensor:
    """A loss, without the metrics that may come with it."""
    loss, metrics = result if isinstance(result, tuple) else (result, {})
    log.add(**{name: torch.as_tensor(x).flatten() for name, x in metrics.items()})
    return loss


def _select(batch: PolicyBatch, steps: np.ndarray) -> PolicyBatch:
    index = to_device(batch.advantage.device, steps)
    chosen = vars(batch).copy()
    for name, value in chosen.items():
        if isinstance(value, Tensor) and name != "log_prob":  # the next pass replaces that one
            chosen[name] = value.index_select(0, index)
    return PolicyBatch(**chosen | {"log_prob": chosen["old_log_prob"]})


def _normalized(batch: PolicyBatch) -> PolicyBatch:
    return replace(batch, advantage=ranks.apply_globally(normalize, batch.advantage))


def _check_shapes(results: Iterable[object], shape: tuple[int, ...], rule: str) -> None:
    """A `[steps, 1]` result would broadcast against `[steps]` and train on nonsense in silence."""
    for result in results:
        if not isinstance(result, Tensor):
            raise InputError(f"{rule}, of shape {list(shape)}, not a {type(result).__name__}.")
        if result.shape != shape:
            raise InputError(f"{rule}, of shape {list(shape)}, not {list(result.shape)}.")
