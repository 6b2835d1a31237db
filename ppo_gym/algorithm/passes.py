"""Passes of the agent over a finished rollout, without gradients and in micro-batches."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ppo_gym.algorithm.agent import Agent, AgentHooks
from ppo_gym.algorithm.minibatches import micro_batches
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.distributed.sharding import lockstep
from ppo_gym.rollout.buffer import RolloutBuffer
from ppo_gym.rollout.stores import Batch, Store, tokens_of
from ppo_gym.tensors import take

_MOST_STEPS_AT_ONCE = 4096  # where no micro-batch size is set
_FIRST_ROW = np.zeros(1, int)  # for a dummy pass: a rank may have no valid step at all


def log_probs(agent: Agent, buffer: RolloutBuffer, config: PPOConfig) -> Tensor:
    """log pi(a|s) of the actions taken, `[steps, envs]`."""
    cheaper = AgentHooks.of(agent).log_prob

    def log_prob(batch: Batch, actions: Tensor) -> Tensor:
        return cheaper(batch, actions) if cheaper else agent.evaluate(batch, actions)[0]

    flat = _in_micro_batches(
        agent,
        _parts(buffer.store, buffer.rows, buffer.sequence_ids, config),
        lambda steps: log_prob(buffer.batch(steps), take(buffer.actions, steps)),
        dummy_pass=lambda: log_prob(buffer.store.batch(_FIRST_ROW), buffer.steps.actions[:1]),
    )
    return _laid_out(flat, buffer.valid)


def log_probs_and_values(
    agent: Agent, buffer: RolloutBuffer, config: PPOConfig
) -> tuple[Tensor, Tensor]:
    """Both in one pass."""

    def both(batch: Batch, actions: Tensor) -> Tensor:
        log_prob, _, value = agent.evaluate(batch, actions)
        return torch.stack([log_prob.float(), value.float()], 1)

    flat = _in_micro_batches(
        agent,
        _parts(buffer.store, buffer.rows, buffer.sequence_ids, config),
        lambda steps: both(buffer.batch(steps), take(buffer.actions, steps)),
        dummy_pass=lambda: both(buffer.store.batch(_FIRST_ROW), buffer.steps.actions[:1]),
        width=(2,),
    )
    return _laid_out(flat[:, 0], buffer.valid), _laid_out(flat[:, 1], buffer.valid)


def values(
    agent: Agent, buffer: RolloutBuffer, config: PPOConfig, anew: bool = False
) -> tuple[Tensor, Tensor]:
    """V(s_t) and V(s_t+1), each `[steps, envs]`. `anew` ignores those from acting."""

    def value_of(store: Store, rows: np.ndarray, sequence_ids: np.ndarray) -> Tensor:
        return _in_micro_batches(
            agent,
            _parts(store, rows, sequence_ids, config),
            lambda steps: agent.value(store.batch(rows[steps])),
            dummy_pass=lambda: agent.value(buffer.store.batch(_FIRST_ROW)),
        )

    current = buffer.values
    if current is None or anew:
        current = _laid_out(value_of(buffer.store, buffer.rows, buffer.sequence_ids), buffer.valid)
    rows = np.arange(int(buffer.needs_bootstrap.sum()))
    bootstrap = _laid_out(value_of(buffer.bootstrap_store, rows, rows), buffer.needs_bootstrap)
    goes_on = ~(buffer.ends | buffer.needs_bootstrap)
    return current, current.roll(-1, 0).where(goes_on, bootstrap)


def _parts(
    store: Store, rows: np.ndarray, sequence_ids: np.ndarray, config: PPOConfig
) -> list[np.ndarray]:
    if not len(rows):
        return []
    size = config.micro_batch_size or _MOST_STEPS_AT_ONCE
    return micro_batches(sequence_ids, size, tokens_of(store, rows), config.micro_batch_tokens)


@torch.no_grad()
def _in_micro_batches(
    agent: Agent,
    parts: list[np.ndarray],
    one_pass: Callable[[np.ndarray], Tensor],
    dummy_pass: Callable[[], Tensor],
    width: tuple[int, ...] = (),
) -> Tensor:
    results = torch.zeros(sum(map(len, parts)), *width)
    with lockstep(AgentHooks.of(agent).is_sharded, dummy_pass) as announce_pass:
        for steps in parts:
            announce_pass()
            results[steps] = one_pass(steps).float().cpu()
    return results


def _laid_out(flat: Tensor, mask: Tensor) -> Tensor:
    return torch.zeros(mask.shape).masked_scatter(mask, flat)
