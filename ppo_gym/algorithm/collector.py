"""Runs the agent in a vector env for a number of steps, or for one whole episode each."""

import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from ppo_gym.algorithm.agent import Agent, device_of
from ppo_gym.algorithm.batching import renumber
from ppo_gym.algorithm.config import PPOConfig
from ppo_gym.algorithm.experience import Episode, EpisodeTotals, Experience
from ppo_gym.algorithm.observations import as_batch, new_store, to_tensors
from ppo_gym.algorithm.stepping import Stepper, Transition
from ppo_gym.errors import InputError, InputWarning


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
        tape = _Tape(agent)
        cache: dict[str, Any] = {}
        for _ in range(config.num_steps or config.episode_step_limit):
            live, actions = stepper.live, np.empty(0)
            if live.any():
                env_ids = np.flatnonzero(live)
                obs = to_tensors(stepper.obs, env_ids, tape.device)
                chosen, log_probs = agent.act(obs, env_ids, cache, deterministic)
                tape.add_choice(obs, env_ids, chosen, log_probs)
                actions = chosen.cpu().numpy()
            tape.add_outcome(live, stepper.step(actions))
            if whole_episodes and not stepper.live.any():
                break
        tape.stop(stepper.obs, truncate=whole_episodes)
        return self._experience(tape)

    def _experience(self, tape: "_Tape") -> Experience:
        live, rewards, ends, cut = map(tape.stacked, ("live", "rewards", "ends", "cut"))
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
        rows = np.flatnonzero(valid[live])
        units = episode[live] if self._config.num_steps is None else tape.store.units()
        log_probs = torch.zeros(live.shape)
        if tape.log_probs:
            log_probs[live] = torch.cat(tape.log_probs).float().cpu()
        return Experience(
            valid=torch.from_numpy(valid),
            rewards=torch.from_numpy(rewards).float(),
            log_probs=log_probs,
            ends=torch.from_numpy(ends),
            episode=torch.from_numpy(episode),
            actions=torch.cat(tape.actions)[rows] if tape.actions else torch.empty(0),
            store=tape.store,
            rows=rows,
            units=np.arange(len(rows)) if units is None else renumber(units[rows]),
            cut=torch.from_numpy(cut),
            cut_store=tape.cut_store,
            episodes=[
                Episode(float(scores[i]), int(lengths[i]), tape.infos[i])
                for i in np.flatnonzero(~excluded)
            ],
            micro_batch_size=self._config.micro_batch_size,
        )


class _Tape:
    """A rollout while it is being recorded."""

    def __init__(self, agent: Agent) -> None:
        self.device = device_of(agent)
        self.store, self.cut_store = new_store(agent), new_store(agent)
        self.actions: list[torch.Tensor] = []
        self.log_probs: list[torch.Tensor] = []
        self.infos: list[dict[str, Any]] = []
        self._columns: dict[str, list[np.ndarray]] = defaultdict(list)
        self._finals: dict[tuple[int, int], tuple[Any, dict[str, Any]]] = {}  # by (step, env)

    def add_choice(
        self, obs: Any, env_ids: np.ndarray, actions: torch.Tensor, log_probs: torch.Tensor
    ) -> None:
        self.store.add(obs, env_ids)
        self.actions.append(actions)
        self.log_probs.append(log_probs)

    def add_outcome(self, live: np.ndarray, transition: Transition) -> None:
        columns = self._columns
        for env, final in transition.finals.items():
            self._finals[len(columns["live"]), env] = final
        columns["live"].append(live)
        columns["rewards"].append(transition.rewards)
        columns["ends"].append(transition.terminated | transition.truncated)
        columns["cut"].append(transition.truncated & ~transition.terminated)

    def stop(self, obs: Any, truncate: bool) -> None:
        """Cut the episodes that are still going, and keep what followed every cut."""
        live, ends, cut = (self._columns[name] for name in ("live", "ends", "cut"))
        going = live[-1] & ~ends[-1]
        cut[-1] |= going
        if truncate and going.any():
            ends[-1] |= going
            warnings.warn(
                f"An episode was truncated at the episode_step_limit of {len(live):,} steps. "
                "Raise it, or give the env a time limit.",
                InputWarning,
                stacklevel=1,
            )
        for t, env in np.argwhere(cut):
            env_ids, final = np.array([env]), self._finals.get((t, env))
            last = (
                as_batch(final[0], self.device) if final else to_tensors(obs, env_ids, self.device)
            )
            self.cut_store.add(last, env_ids)
        self.infos = [self._finals.get((t, env), (None, {}))[1] for t, env in np.argwhere(ends)]

    def stacked(self, name: str) -> np.ndarray:
        return np.stack(self._columns[name])
