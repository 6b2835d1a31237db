"""The policy that training started from, and the penalty for leaving it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ppo_gym.algorithm import passes
from ppo_gym.algorithm.agent import Agent, critic_weights, module_of
from ppo_gym.algorithm.buffer import RolloutBuffer
from ppo_gym.compute.sharding import is_dtensor, local_shard
from ppo_gym.compute.tensors import trained_tensors


class Reference:
    """A snapshot of what training can change in the policy. Nothing frozen is copied."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        critic = {id(weight) for weight in critic_weights(agent)}
        self.tensors = {
            name: tensor.detach().clone()
            for name, tensor in trained_tensors(module_of(agent)).items()
            if id(tensor) not in critic
        }

    def log_probs(self, buffer: RolloutBuffer, micro_batch_size: int | None) -> Tensor:
        """log pi_ref of every action taken, `[steps, envs]`."""
        with self.swapped_in():
            return passes.log_probs(self._agent, buffer, micro_batch_size)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        live = trained_tensors(module_of(self._agent))
        own = {name: _set_aside(live[name]) for name in self.tensors}
        try:
            _put(self.tensors, live)
            with torch.no_grad():
                yield
            _put(own, live)
        except BaseException:  # even in mid-swap, because an interrupted run saves its weights
            _put(own, live)
            raise


def _set_aside(tensor: Tensor) -> Tensor:
    return local_shard(tensor).clone() if is_dtensor(tensor) else tensor.data


def _put(tensors: dict[str, Tensor], live: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if is_dtensor(live[name]):  # FSDP2 reads from memory that it noted at the start
            local_shard(live[name]).copy_(local_shard(tensor))
        else:
            live[name].data = tensor


def shape_rewards(
    rewards: Tensor, log_probs: Tensor, reference_log_probs: Tensor, kl_coef: float
) -> Tensor:
    """r_t - beta (log pi_old(a_t|s_t) - log pi_ref(a_t|s_t))."""
    return rewards - kl_coef * (log_probs - reference_log_probs)
