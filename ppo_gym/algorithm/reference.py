"""The policy that training started from, and the penalty for leaving it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ppo_gym.algorithm import passes
from ppo_gym.algorithm.agent import Agent, critic_weights, module_of
from ppo_gym.config.fields import Values
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.distributed import ranks
from ppo_gym.distributed.sharding import is_dtensor, local_shard
from ppo_gym.rollout.buffer import EpisodeTotals, RolloutBuffer
from ppo_gym.tensors import trained_tensors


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

    def log_probs(self, buffer: RolloutBuffer, config: PPOConfig) -> Tensor:
        """log pi_ref of every action taken, `[steps, envs]`."""
        with self.swapped_in():
            return passes.log_probs(self._agent, buffer, config)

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


class KLController:
    def __init__(self, config: PPOConfig, num_envs: int) -> None:
        self.coef = self._set_to = config.at(0).kl_coef
        self.totals = EpisodeTotals(num_envs)
        self._target = config.adaptive_kl

    def follow(self, kl_coef: float) -> None:
        """The setting as it is now, which counts unless the coefficient adapts."""
        if self._target is None:
            self.coef = kl_coef

    def state_dict(self) -> Values:
        return {
            "coef": self.coef,
            "set_to": self._set_to,
            "episode_kls": self.totals.running.tolist(),
        }

    def load_state_dict(self, state: Values) -> None:
        """A `kl_coef` that has been set anew replaces the adapted one."""
        if self._target is not None and state["set_to"] == self._set_to:
            self.coef = state["coef"]
        self.totals.running = np.array(state["episode_kls"])

    def drop_episodes(self) -> None:
        self.totals.running[:] = 0

    def track(self, buffer: RolloutBuffer, reference: Tensor, adapt: bool) -> dict[str, float]:
        """Metrics of the episodes that ended, given the reference's log-probs."""
        metrics = {"objective/kl_coef": self.coef}
        ends = buffer.ends.numpy()
        kls = self.totals.add((buffer.log_probs - reference).numpy(), ends)
        if scores := ranks.all_gather_list([episode.score for episode in buffer.episodes]):
            kl = float(np.mean(ranks.all_gather_list(kls[buffer.valid.numpy()[ends]].tolist())))
            score = float(np.mean(scores))
            metrics["objective/kl"] = kl
            metrics["objective/scores"] = score
            metrics["objective/non_score_reward"] = -self.coef * kl
            metrics["objective/rlhf_reward"] = score - self.coef * kl
            if adapt and self._target is not None:
                self.coef = adapt_kl_coef(self.coef, kl, self._target)
        return metrics


def adapt_kl_coef(kl_coef: float, kl: float, target: float) -> float:
    """beta (1 + clip(KL / target - 1, -0.2, 0.2) / 2): at most 10% an iteration.

    The controller of Ziegler et al. (2019), with a gain that suits runs of tens of iterations.
    """
    return kl_coef * (1 + min(max(kl / target - 1, -0.2), 0.2) / 2)
