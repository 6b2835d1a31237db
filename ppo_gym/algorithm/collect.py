"""Runs the agent in a vector env for a number of steps, or for one whole episode each."""

import warnings
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from ppo_gym.algorithm.agent import Agent
from ppo_gym.algorithm.batching import renumber
from ppo_gym.algorithm.buffer import Tape
from ppo_gym.algorithm.config import PPOConfig
from ppo_gym.algorithm.experience import Episode, EpisodeTotals, Experience
from ppo_gym.algorithm.observations import to_tensors
from ppo_gym.algorithm.replay import ActionLog
from ppo_gym.algorithm.stepping import Stepper
from ppo_gym.compute import ranks
from ppo_gym.compute.seeding import derive_seed
from ppo_gym.compute.sharding import lockstep
from ppo_gym.compute.tensors import take
from ppo_gym.errors import InputError, InputWarning

_NO_ACTIONS, _FIRST_ENV = np.empty(0), np.zeros(1, int)
_MOST_EMPTY_ROLLOUTS = 10


class Collector:
    def __init__(self, envs: VectorEnv, agent: Agent, config: PPOConfig) -> None:
        self._stepper = Stepper(envs, whole_episodes=config.num_steps is None)
        self._agent = agent
        self._config = config
        self._scores = EpisodeTotals(envs.num_envs)
        self._lengths = EpisodeTotals(envs.num_envs)
        self._starts = 0  # of episodes or groups so far, on all ranks
        self.action_log = ActionLog(self._stepper, config.num_steps or 0)
        if envs.num_envs % config.group_size:
            raise InputError(
                f"{envs.num_envs} envs do not divide into groups of {config.group_size}. Make "
                "num_envs a multiple of group_size."
            )
        if len(counts := set(ranks.all_gather(envs.num_envs))) > 1:
            raise InputError(f"The ranks have {sorted(counts)} envs. Give each the same number.")
        if hasattr(agent, "check_spaces"):
            agent.check_spaces(envs.single_observation_space, envs.single_action_space)

    def next_rollout(self, iteration: int, progress: float) -> Experience:
        """The next one with a valid step. Seeds count episodes, so none is played twice."""
        config, envs = self._config, self._stepper.envs
        if hasattr(envs.unwrapped, "set_progress"):
            expected = round(iteration / progress) if iteration else 1
            envs.unwrapped.set_progress(iteration, config.num_iterations or expected)
        for _ in range(_MOST_EMPTY_ROLLOUTS):
            own = envs.num_envs // config.group_size
            experience = self.collect(derive_seed(config.seed) + self._starts + ranks.rank() * own)
            self._starts += ranks.world_size() * own
            if all(ranks.all_gather(bool(experience.valid.any()))):
                return experience
        where = ", on at least one rank" if ranks.world_size() > 1 else ""
        raise InputError(
            f"{_MOST_EMPTY_ROLLOUTS} rollouts in a row had no scored episode to learn from{where}. "
            "Check that the reward gives numbers."
        )

    def state(self) -> dict[str, Any]:
        return {
            "starts": self._starts,
            "scores": self._scores.running.tolist(),
            "lengths": self._lengths.running.tolist(),
            "action_log": self.action_log.state,
        }

    def restore(self, state: dict[str, Any], actions: bytes | None) -> bool:
        """Whether the episodes that were under way go on. If not, fresh ones start.

        `actions` is None if the state is from another number of ranks.
        """
        self._starts = state["starts"]
        same = self._config.num_steps is None or (
            actions is not None and self.action_log.replay(state["action_log"], actions)
        )
        self._scores.running = same * np.array(state["scores"])
        self._lengths.running = same * np.array(state["lengths"])
        if same and actions is None:
            message = "The number of ranks has changed, and with it the episodes in an iteration."
            warnings.warn(message, InputWarning, stacklevel=1)
        if not same:
            self._stepper.obs = None
            cause = (
                "The number of ranks has changed."
                if actions is None
                else "Playing the run's actions again did not bring the envs back to where they "
                "were: they are not deterministic, or have changed."
            )
            warnings.warn(
                f"{cause} Training carries on from fresh episodes, so it will differ from an "
                "unbroken run.",
                InputWarning,
                stacklevel=1,
            )
        return same

    @torch.no_grad()
    def collect(self, seed: int, deterministic: bool = False) -> Experience:
        """One rollout. Whole episodes start from `seed`; a run by steps uses it only at first."""
        stepper, agent, config = self._stepper, self._agent, self._config
        whole_episodes = config.num_steps is None
        if whole_episodes or stepper.obs is None:
            stepper.reset(seed, config.group_size)
            self.action_log.start(seed)
        stepper.seconds = 0.0
        tape = Tape(agent, stepper.envs.num_envs)
        cache: dict[str, Any] = {}
        first = to_tensors(stepper.obs, _FIRST_ENV, tape.device)
        with lockstep(agent, lambda: agent.act(first, _FIRST_ENV, {}, True)) as announce_pass:
            for _ in range(config.num_steps or config.episode_step_limit):
                live, actions = stepper.live, _NO_ACTIONS
                if len(env_ids := live.nonzero()[0]):
                    obs = to_tensors(stepper.obs, env_ids, tape.device)
                    announce_pass()
                    choice = agent.act(obs, env_ids, cache, deterministic)
                    tape.add_choice(obs, env_ids, choice)
                    actions = choice[0].cpu().numpy()  # the step's one wait for the device
                tape.add_outcome(live, stepper.step(actions))
                if whole_episodes and not (stepper.live.any() or stepper.waiting.any()):
                    break
        tape.stop(stepper.obs, truncate=whole_episodes)
        if not whole_episodes:
            self.action_log.add_rollout(tape.actions.cpu().numpy())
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

        def laid_out(by_row: Tensor) -> Tensor:
            zeros = torch.zeros(valid.shape)
            return zeros.masked_scatter(torch.from_numpy(valid), by_row.float().cpu()[rows])

        log_probs = laid_out(tape.log_probs)
        if not log_probs.isfinite().all():
            t, env = np.argwhere(~log_probs.isfinite().numpy())[0]
            raise InputError(
                f"The action of env {env} at step {t} of a rollout has no finite log-prob. Check "
                "that the env's observations are finite, and lower the learning rate."
            )
        return Experience(
            agent=self._agent,
            valid=torch.from_numpy(valid),
            rewards=torch.from_numpy(rewards).float(),
            log_probs=log_probs,
            known_values=None if tape.values is None else laid_out(tape.values),
            ends=torch.from_numpy(ends),
            episode=torch.from_numpy(episode),
            actions=take(tape.actions, rows),
            any_action=tape.actions[:1],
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
            env_seconds=self._stepper.seconds,
        )
