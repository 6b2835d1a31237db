"""The policy that training started from, and the penalty for leaving it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ppo_gym.algorithm.agent import Agent, critic_weights, trained_tensors
from ppo_gym.algorithm.experience import Experience
from ppo_gym.algorithm.sharding import is_split, local


class Reference:
    """A snapshot of what training can change in the policy. Nothing frozen is copied."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        critic = {id(weight) for weight in critic_weights(agent)}
        self.tensors = {
            name: tensor.detach().clone()
            for name, tensor in trained_tensors(agent).items()
            if id(tensor) not in critic
        }

    def log_probs(self, experience: Experience) -> Tensor:
        """log pi_ref of every action taken, `[steps, envs]`."""
        agent = self._agent
        log_prob = getattr(agent, "log_prob", lambda *args: agent.evaluate(*args)[0])
        with self.swapped_in():
            return experience.per_step(log_prob)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self._swap()
        try:
            with torch.no_grad():
                yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        live = trained_tensors(self._agent)
        for name, kept in self.tensors.items():
            if is_split(kept):  # FSDP2 reads from memory that it noted at the start
                ours, theirs = local(kept), local(live[name])
                spare = ours.clone()
                ours.copy_(theirs), theirs.copy_(spare)
            else:
                live[name].data, kept.data = kept.data, live[name].data


def shape_rewards(
    rewards: Tensor, log_probs: Tensor, reference_log_probs: Tensor, kl_coef: float
) -> Tensor:
    """r_t - beta (log pi_old(a_t|s_t) - log pi_ref(a_t|s_t))."""
    return rewards - kl_coef * (log_probs - reference_log_probs)
