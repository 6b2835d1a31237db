"""Runs the agent in a vector env for a number of steps, or for one whole episode each."""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from ppo_gym.algorithm.agent import Agent
from ppo_gym.algorithm.batching import renumber
from ppo_gym.algorithm.config import PPOConfig
from ppo_gym.algorithm.experience import Episode, EpisodeTotals, Experience
from ppo_gym.algorithm.observations import to_tensors
from ppo_gym.algorithm.stepping import Stepper
from ppo_gym.algorithm.tape import Tape
from ppo_gym.errors import InputError

_NO_ACTIONS = np.empty(0)


class Collector:
    def __init__(self, envs: VectorEnv, agent: Agent, config: PPOConfig) -> None:
        self._stepper = Stepper(envs, whole_episodes=config.num_steps is None)
        self._agent = agent
        self._config = config
        self._scores = EpisodeTotals(envs.num_envs)
        self._lengths = EpisodeTotals(envs.num_envs)
        if envs.num_envs % config.group_size:
            raise InputError(
                f"{envs.num_envs} envs do not divide into groups of {config.group_size}. Make "
                "num_envs a multiple of group_size."
            )
        if hasattr(agent, "check_spaces"):
            agent.check_spaces(envs.single_observation_space, envs.single_action_space)

    @torch.no_grad()
    def collect(self, seed: int, deterministic: bool = False) -> Experience:
        """One rollout. Whole episodes start from `seed`; a run by steps uses it only at first."""
        stepper, agent, config = self._stepper, self._agent, self._config
        whole_episodes = config.num_steps is None
        if whole_episodes or stepper.obs is None:
            stepper.reset(seed, config.group_size)
        tape = Tape(agent, stepper.envs.num_envs)
        cache: dict[str, Any] = {}
        for _ in range(config.num_steps or config.episode_step_limit):
            live, actions = stepper.live, _NO_ACTIONS
            if len(env_ids := live.nonzero()[0]):
                obs = to_tensors(stepper.obs, env_ids, tape.device)
                chosen, log_probs = agent.act(obs, env_ids, cache, deterministic)
                tape.add_choice(obs, env_ids, chosen, log_probs)
                actions = chosen.cpu().numpy()
            tape.add_outcome(live, stepper.step(actions))
            if whole_episodes and not (stepper.live.any() or stepper.waiting.any()):
                break
        tape.stop(stepper.obs, truncate=whole_episodes)
        return self._experience(tape)

    def _experience(self, tape: Tape) -> Experience:
        rewards, ends, live = tape.rewards, tape.ends, tape.row >= 0
        if not np.isfinite(rewards).all():
            t, env = np.argwhere(~np.isfinite(rewards))[0]
            raise InputError(
                f"Env {env} gave the reward {rewards[t, env]} at step {t} of a rollout. Make the "
                "environment return finite rewards."
            )
        episode = (ends.cumsum(0) - ends) * live.shape[1] + np.arange(live.shape[1])
        scores, lengths = self._scores.add(rewards, ends), self._lengths.add(live, ends)
        excluded = np.array([info.get("exclude_episode", False) for info in tape.infos], bool)
        valid = live & ~np.isin(episode, episode[ends][excluded])
        rows = tape.row[valid]
        if self._config.num_steps is None:
            units = episode[valid]
        else:
            labels = tape.store.units()
            units = rows if labels is None else labels[rows]
        log_probs = torch.zeros(live.shape)
        log_probs[torch.from_numpy(valid)] = tape.log_probs()[rows]
        if not log_probs.isfinite().all():
            t, env = np.argwhere(~log_probs.isfinite().numpy())[0]
            raise InputError(
                f"The action of env {env} at step {t} of a rollout has no finite log-prob. Check "
                "that the env's observations are finite, and lower the learning rate."
            )
        return Experience(
            valid=torch.from_numpy(valid),
            rewards=torch.from_numpy(rewards).float(),
            log_probs=log_probs,
            ends=torch.from_numpy(ends),
            episode=torch.from_numpy(episode),
            actions=tape.actions()[rows],
            store=tape.store,
            rows=rows,
            units=renumber(units),
            cut=torch.from_numpy(tape.cut),
            cut_store=tape.cut_store,
            episodes=[
                Episode(float(scores[i]), int(lengths[i]), tape.infos[i])
                for i in np.flatnonzero(~excluded)
            ],
            micro_batch_size=self._config.micro_batch_size,
        )
