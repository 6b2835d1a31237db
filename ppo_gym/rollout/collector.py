"""Runs the agent in a vector env for a number of steps, or for one whole episode each."""

from collections.abc import Callable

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
from ppo_gym.errors import InputError
from ppo_gym.rollout.buffer import Episode, EpisodeTotals, RolloutBuffer
from ppo_gym.rollout.dynamic_sampling import concatenate, varied_groups
from ppo_gym.rollout.env import EnvHooks
from ppo_gym.rollout.recurrent import States
from ppo_gym.rollout.stepper import Stepper
from ppo_gym.rollout.stores import Store, to_tensors

_NO_ACTIONS, _FIRST_ENV = np.empty(0), np.zeros(1, int)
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

    def next_rollout(self, iteration: int, progress: float) -> RolloutBuffer:
        """The next one with a valid step. Seeds count episodes, so none is played twice."""
        config, envs = self._config, self.stepper.envs
        if set_progress := EnvHooks.of(envs.unwrapped).set_progress:
            expected = round(iteration / progress) if iteration else 1
            set_progress(iteration, config.num_iterations or expected)
        self.left_out = 0
        for _ in range(_MOST_EMPTY_ROLLOUTS):
            buffer = self._play()
            if all(ranks.all_gather(bool(buffer.valid.any()))):
                return self._refilled(buffer) if config.refill_groups else buffer
        where = ", on at least one rank" if ranks.world_size() > 1 else ""
        raise InputError(
            f"{_MOST_EMPTY_ROLLOUTS} rollouts in a row had no scored episode to learn from{where}. "
            "Check that the reward answers, and gives numbers."
        )

    @property
    def longest_episode(self) -> int:
        envs, limit = self.stepper.envs.unwrapped, self._config.episode_step_limit
        own = EnvHooks.of(envs).max_episode_steps or getattr(envs.spec, "max_episode_steps", None)
        return min(own or limit, limit)

    def state_dict(self) -> Values:
        return {
            "starts": self.starts,
            "scores": self.scores.running.tolist(),
            "lengths": self.lengths.running.tolist(),
            "states": self.states.state_dict(),
        }

    def load_state_dict(self, state: Values) -> None:
        self.starts = state["starts"]
        self.scores.running, self.lengths.running = (
            np.array(state["scores"]),
            np.array(state["lengths"]),
        )
        self.states.load_state_dict(state["states"])

    def drop_episodes(self) -> None:
        self.stepper.obs = None
        self.scores.running[:] = self.lengths.running[:] = 0

    def _play(self, store: Store | None = None) -> RolloutBuffer:
        starts = self.stepper.envs.num_envs // self._config.group_size
        seed = derive_seed(self._config.seed) + self.starts + ranks.rank() * starts
        buffer = self.collect(seed, store=store)
        self.starts += ranks.world_size() * starts
        self.left_out += len(buffer.final_infos) - len(buffer.episodes)
        return buffer

    def _refilled(self, first: RolloutBuffer) -> RolloutBuffer:
        buffers, size = [first], self._config.group_size
        for _ in range(self._config.refill_groups):
            found = sum(int(varied_groups(buffer, size).sum()) for buffer in buffers)
            if all(ranks.all_gather(found * size >= first.valid.shape[1])):
                break
            buffers.append(self._play(first.store))
        return concatenate(buffers, size)

    @torch.no_grad()
    def collect(
        self, seed: int, deterministic: bool = False, store: Store | None = None
    ) -> RolloutBuffer:
        """One rollout. Whole episodes start from `seed`; a run by steps uses it only at first."""
        stepper, agent, config = self.stepper, self._agent, self._config
        hooks, device = AgentHooks.of(agent), observation_device(agent)
        whole_episodes = config.num_steps is None
        resets = whole_episodes or stepper.obs is None
        if resets:
            stepper.reset(seed, config.group_size)
            self.states.restart(np.arange(stepper.envs.num_envs))
        stepper.seconds = 0.0
        buffer = RolloutBuffer(self.states, hooks.store, device, store)
        cache: dict[str, object] = {}
        dummy_obs = self.states.attached(to_tensors(stepper.obs, _FIRST_ENV, device), _FIRST_ENV)

        def dummy_pass() -> None:
            agent.act(dummy_obs, _FIRST_ENV, {}, True)

        with lockstep(hooks.is_sharded, dummy_pass) as announce_pass:
            for _ in range(config.num_steps or config.episode_step_limit):
                env_ids, actions = stepper.live.nonzero()[0], _NO_ACTIONS
                if len(env_ids):
                    obs = self.states.attached(to_tensors(stepper.obs, env_ids, device), env_ids)
                    announce_pass()
                    choice = agent.act(obs, env_ids, cache, deterministic)
                    self.states.advance(obs, env_ids)
                    buffer.add_actions(obs, env_ids, choice)
                    actions = choice[0].cpu().numpy()  # the step's one wait for the device
                buffer.add_transition(stepper.step(actions))
                if whole_episodes and not (stepper.live.any() or stepper.waiting.any()):
                    break
        buffer.finish(stepper.obs, whole_episodes)
        if self.on_rollout and not whole_episodes:
            self.on_rollout(buffer.all_actions.cpu().numpy(), seed if resets else None)
        _check_finite(buffer.rewards, buffer.log_probs)
        buffer.episodes = self._finished_episodes(buffer)
        return buffer

    def _finished_episodes(self, buffer: RolloutBuffer) -> list[Episode]:
        ends = buffer.ends.numpy()
        scores = self.scores.add(buffer.rewards.numpy(), ends)
        lengths = self.lengths.add(buffer.acted, ends)
        return [
            Episode(float(scores[i]), int(lengths[i]), buffer.final_infos[i])
            for i in np.flatnonzero(buffer.valid.numpy()[ends])
        ]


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
