"""Runs the agent in a vector env for a number of steps, or for one whole episode each."""

import warnings
from collections.abc import Callable
from functools import partial
from time import perf_counter

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from ppo_gym import limits
from ppo_gym.algorithm.agent import Agent, AgentHooks, device_of, observation_device
from ppo_gym.config.fields import Values
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.distributed import ranks
from ppo_gym.distributed.devices import derive_seed
from ppo_gym.distributed.sharding import lockstep
from ppo_gym.errors import InputError, InputWarning, name_and_flag
from ppo_gym.rollout.buffer import Episode, EpisodeTotals, RolloutBuffer
from ppo_gym.rollout.cuts import Cuts
from ppo_gym.rollout.device_driver import DeviceDriver, stays_on_device
from ppo_gym.rollout.drivers import ChunkDriver, Driver, StepDriver
from ppo_gym.rollout.dynamic_sampling import refilled
from ppo_gym.rollout.env import EnvHooks, ResetOptions
from ppo_gym.rollout.recorder import Recorder
from ppo_gym.rollout.recurrent import States
from ppo_gym.rollout.stepper import Stepper
from ppo_gym.rollout.stores import Store

LONGEST_EPISODE = 100_000  # steps, where neither the env nor the user names a limit
_MOST_EMPTY_ROLLOUTS = 10


class Collector:
    def __init__(self, envs: VectorEnv, agent: Agent, config: PPOConfig) -> None:
        hooks = AgentHooks.of(agent)
        self.stepper = Stepper(envs, config.num_steps is None, hooks.misses_mask)
        # Gets the actions of each rollout by steps, and the seed if it began with a reset.
        self.on_rollout: Callable[[np.ndarray, int | None], None] | None = None
        self._agent = agent
        self._config = config
        self.states = States(hooks.initial_state, envs.num_envs, observation_device(agent))
        self.scores = EpisodeTotals(envs.num_envs)
        self.lengths = EpisodeTotals(envs.num_envs)
        self.starts = 0  # of episodes or groups so far, on all ranks
        self.left_out = 0  # episodes that were excluded on the way to the latest rollout
        self.cuts = Cuts(config.group_size)
        self.env_seconds = 0.0  # of the latest rollout
        self._policy_version = 0
        way_out = "Lower num_steps (--num-steps) or num_envs (--num-envs)."
        limits.ROLLOUT.check(envs.num_envs * (config.num_steps or 0), "A rollout has", way_out)
        if envs.num_envs % config.group_size:
            raise InputError(
                f"{envs.num_envs} envs do not divide into groups of {config.group_size}. Make "
                "num_envs a multiple of group_size."
            )
        if len(counts := set(ranks.all_gather(envs.num_envs))) > 1:
            raise InputError(f"The ranks have {sorted(counts)} envs. Give each the same number.")
        EnvHooks.warn_of_misspellings(envs.unwrapped)
        if set_device := EnvHooks.of(envs.unwrapped).set_device:
            set_device(str(device_of(agent)))
        if hooks.check_spaces:
            hooks.check_spaces(envs.single_observation_space, envs.single_action_space)

    def next_rollout(
        self, iteration: int, progress: float, policy_version: int | None = None
    ) -> RolloutBuffer:
        """The next one with a valid step. Seeds count episodes, so none is played twice."""
        config, envs = self._config, self.stepper.envs
        if set_progress := EnvHooks.of(envs.unwrapped).set_progress:
            expected = round(iteration / progress) if iteration else 1
            set_progress(iteration, config.num_iterations or expected)
        if set_first_seed := EnvHooks.of(envs.unwrapped).set_first_seed:
            set_first_seed(derive_seed(config.seed))
        self.left_out = 0
        self._policy_version = iteration if policy_version is None else policy_version
        for _ in range(_MOST_EMPTY_ROLLOUTS):
            buffer = self._play()
            if all(ranks.all_gather(bool(buffer.valid.any()))):
                if config.refill_groups:
                    return refilled(buffer, partial(self._play, buffer.store), config.refill_groups)
                return buffer
        self.cuts.check(none_was_scored=True)
        where = ", on at least one rank" if ranks.world_size() > 1 else ""
        raise InputError(
            f"{_MOST_EMPTY_ROLLOUTS} rollouts in a row had no scored episode to learn from{where}. "
            "Check that the reward answers, and gives numbers."
        )

    @property
    def plays_whole_episodes(self) -> bool:
        return self._config.num_steps is None

    @property
    def longest_episode(self) -> int:
        envs, limit = self.stepper.envs.unwrapped, self._config.episode_step_limit
        own = EnvHooks.of(envs).max_episode_steps or getattr(envs.spec, "max_episode_steps", None)
        return min((x for x in (own, limit) if x and x > 0), default=LONGEST_EPISODE)

    def state_dict(self) -> Values:
        return {
            "starts": self.starts,
            "scores": self.scores.running.tolist(),
            "lengths": self.lengths.running.tolist(),
            "states": self.states.state_dict(),
            "cuts": self.cuts.state_dict(),
        }

    def load_state_dict(self, state: Values) -> None:
        self.starts = state["starts"]
        self.scores.running, self.lengths.running = (
            np.array(state["scores"]),
            np.array(state["lengths"]),
        )
        self.states.load_state_dict(state["states"])
        self.cuts.load_state_dict(state["cuts"])

    def drop_episodes(self) -> None:
        self.stepper.obs = None
        self.scores.running[:] = self.lengths.running[:] = 0

    def _play(self, store: Store | None = None) -> RolloutBuffer:
        starts = self.stepper.envs.num_envs // self._config.group_size
        seed = derive_seed(self._config.seed) + self.starts + ranks.rank() * starts
        buffer = self.collect(seed, store=store)
        self.starts += ranks.world_size() * starts
        self.left_out += len(buffer.final_infos) - len(buffer.episodes)
        self.cuts.add(buffer.final_infos)
        self.cuts.check()
        return buffer

    @torch.no_grad()
    def collect(
        self, seed: int, deterministic: bool = False, store: Store | None = None
    ) -> RolloutBuffer:
        """One rollout. Whole episodes start from `seed`; a run by steps uses it only at first."""
        config, hooks = self._config, AgentHooks.of(self._agent)
        resets = config.num_steps is None or self.stepper.obs is None
        driver, num_envs = self._driver(seed if resets else None), self.stepper.envs.num_envs
        recorder = Recorder(
            store or hooks.store(), num_envs, config.group_size, self._policy_version
        )
        cache: dict[str, object] = {}
        self.env_seconds = 0.0
        with lockstep(hooks.is_sharded, driver.dummy_pass) as announce_pass:
            while not driver.is_done:
                if driver.wants_actions:
                    announce_pass()
                    driver.act(recorder, cache, deterministic)
                started = perf_counter()
                if outcomes := driver.exchange():
                    recorder.add_outcomes(outcomes)
                self.env_seconds += perf_counter() - started
        buffer = recorder.finish(driver.observe, hooks.store(), config.num_steps)
        if config.num_steps is None:
            self._warn_of_truncation(buffer)
        elif self.on_rollout:
            self.on_rollout(buffer.steps.actions.cpu().numpy(), seed if resets else None)
        _check_finite(buffer.rewards, buffer.log_probs)
        self._total_episodes(buffer)
        return buffer

    def _driver(self, seed: int | None) -> Driver:
        """With a seed, every env starts an episode."""
        envs, config, hooks = self.stepper.envs, self._config, AgentHooks.of(self._agent)
        whole_episodes = config.num_steps is None
        if seed is not None:
            options = ResetOptions(
                may_idle=True,
                as_they_come=config.async_rollouts,
                max_steps=config.episode_step_limit,
                max_length=hooks.longest_sequence,
            )
            in_chunks = EnvHooks.of(envs).in_chunks if envs is envs.unwrapped else None
            if whole_episodes and in_chunks and hooks.act_in_chunks and hooks.takes_chunks:
                seeds = [seed + env // config.group_size for env in range(envs.num_envs)]
                device = device_of(self._agent)
                return ChunkDriver(in_chunks, hooks.act_in_chunks, device, seeds, options)
            self.stepper.reset(seed, config.group_size, options)
            self.states.restart(np.arange(envs.num_envs))
        most_steps = config.num_steps or config.episode_step_limit or self.longest_episode
        kind = DeviceDriver if stays_on_device(self.stepper, self._agent) else StepDriver
        return kind(self.stepper, self._agent, self.states, most_steps, whole_episodes)

    def _warn_of_truncation(self, buffer: RolloutBuffer) -> None:
        if (self.stepper.live | self.stepper.waiting).any():
            warnings.warn(
                f"An episode was truncated after {len(buffer.acted):,} steps. Raise "
                f"{name_and_flag('episode_step_limit')}, or give the env a time limit.",
                InputWarning,
                stacklevel=1,
            )

    def _total_episodes(self, buffer: RolloutBuffer) -> None:
        """An episode may have begun in an earlier rollout."""
        ends = buffer.ends.numpy()
        scores = self.scores.add(buffer.rewards.numpy(), ends).tolist()
        lengths = self.lengths.add(buffer.acted, ends).tolist()
        ended = [x for x in buffer.trajectories if x.info is not None]
        for x, info, score, length in zip(ended, buffer.final_infos, scores, lengths, strict=True):
            x.episode = Episode(score, int(length), info) if x.is_valid else None


def _check_finite(rewards: Tensor, log_probs: Tensor) -> None:
    """Of a rollout, each `[steps, envs]`."""
    if not rewards.isfinite().all():
        t, env = (~rewards.isfinite()).nonzero()[0].tolist()
        raise InputError(
            f"Env {env} gave the reward {float(rewards[t, env])} at step {t} of a rollout. "
            "Make the environment return finite rewards."
        )
    if not log_probs.isfinite().all():
        t, env = (~log_probs.isfinite()).nonzero()[0].tolist()
        raise InputError(
            f"The action of env {env} at step {t} of a rollout has no finite log-prob. Check "
            "that the env's observations are finite, and lower the learning rate."
        )
