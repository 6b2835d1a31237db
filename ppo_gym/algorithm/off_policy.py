"""Corrects for a sampler that is not the trained agent: a server, or a copy that is behind.

This is decoupled PPO (Hilton et al., 2022). The update clips against the agent's own log-probs from
before it, and weighs each step by their ratio to the sampler's, within a bound.
"""

from torch import Tensor

from ppo_gym.algorithm import passes
from ppo_gym.algorithm.agent import Agent
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.distributed import ranks
from ppo_gym.rollout.buffer import RolloutBuffer

LARGEST_WEIGHT = 2.0


def rescore(
    agent: Agent, buffer: RolloutBuffer, config: PPOConfig, with_values: bool
) -> tuple[Tensor, dict[str, float]]:
    """Puts the agent's log-probs and values in the buffer. Gives min(pi_old / pi_sampler, 2) at
    each valid step, and metrics of the gap."""
    sampled = buffer.log_probs
    if with_values:
        buffer.log_probs, buffer.values = passes.log_probs_and_values(agent, buffer, config)
    else:
        buffer.log_probs, buffer.values = passes.log_probs(agent, buffer, config), None
    log_ratio = (buffer.log_probs - sampled)[buffer.valid]
    of_all = ranks.all_gather_cat(log_ratio)
    metrics = {
        "sampler/gap": float(of_all.abs().mean()),
        "sampler/capped": float((of_all.exp() > LARGEST_WEIGHT).float().mean()),
    }
    return log_ratio.exp().clamp(max=LARGEST_WEIGHT), metrics
