"""Plays held-out episodes: the same ones every time, whatever the run's seed."""

from dataclasses import dataclass, replace

import numpy as np
from gymnasium.vector import VectorEnv

from ppo_gym.algorithm.agent import Agent, device_of
from ppo_gym.algorithm.collect import Collector
from ppo_gym.algorithm.config import PPOConfig
from ppo_gym.algorithm.experience import Episode
from ppo_gym.algorithm.reference import Reference
from ppo_gym.compute import ranks
from ppo_gym.compute.seeding import derive_seed, seeded
from ppo_gym.errors import InputError

_FIRST_SEED = 2**31  # above the seeds of training episodes


@dataclass(frozen=True)
class Evaluation:
    episodes: list[Episode]
    kl: float | None
    """The mean over episodes of the summed log pi - log pi_ref, if there is a reference."""

    @property
    def mean_return(self) -> float:
        return float(np.mean([episode.score for episode in self.episodes]))

    @property
    def standard_error(self) -> float:
        scores = [episode.score for episode in self.episodes]
        return float(np.std(scores, ddof=1) / len(scores) ** 0.5) if len(scores) > 1 else 0.0


def evaluate(
    envs: VectorEnv, agent: Agent, config: PPOConfig, reference: Reference | None, seed: int = 0
) -> Evaluation:
    """Play `config.eval_episodes` episodes. Each env plays whole ones, so none is favoured."""
    collector = Collector(envs, agent, replace(config, num_steps=None, group_size=1))
    first_seed = _FIRST_SEED + derive_seed(seed)
    episodes: list[Episode] = []
    kls: list[float] = []
    own = ranks.rank() * envs.num_envs  # each rank plays its share of a round
    with seeded(first_seed + own, device_of(agent), config.num_threads):
        for played in range(own, config.eval_episodes + own, ranks.world_size() * envs.num_envs):
            experience = collector.collect(first_seed + played, config.eval_deterministic)
            # Episodes are listed as they ended. Going by env instead keeps the long ones too.
            env_of = (experience.ends & experience.valid).nonzero()[:, 1].tolist()
            wanted = sorted(env for env in env_of if played + env < config.eval_episodes)
            episodes += ranks.all_gather_list(
                [experience.episodes[env_of.index(env)] for env in wanted]
            )
            if reference is not None:
                kl = experience.log_probs - reference.log_probs(experience)
                kls += ranks.all_gather_list(kl.sum(0)[wanted].tolist())
    if not episodes:
        raise InputError("No held-out episode was scored. Check the reward and eval_episodes.")
    return Evaluation(episodes, float(np.mean(kls)) if kls else None)
