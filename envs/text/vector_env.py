"""Many text episodes at once, so that replies that end together are scored together."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, SupportsInt, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ppo_gym import limits
from ppo_gym.config.envs import TextSettings
from ppo_gym.config.fields import checked, keywords_of
from ppo_gym.distributed.devices import explaining_memory
from ppo_gym.envs.text.batch import EpisodeBatch
from ppo_gym.envs.text.lengths import SHORTER_EPISODES
from ppo_gym.envs.text.observations import Observation
from ppo_gym.envs.text.task import TextTask
from ppo_gym.errors import InputError
from ppo_gym.hooks import overrides
from ppo_gym.rollout.env import ResetOptions


class TextVectorEnv(VectorEnv):
    """`num_envs` copies of `TextEnv`, with its arguments. Autoreset is next-step.

    After `reset(options={"may_idle": True})`, as in a whole-episode rollout, an env whose reply
    is complete is `info["waiting"]` until its answer is taken or all episodes are scored. A
    finished env idles until the next reset, so the reward never sees a reply that nobody asked for.
    """

    metadata = {  # noqa: RUF012
        "autoreset_mode": AutoresetMode.NEXT_STEP,
        "can_idle": True,
        "has_turns": True,
        "render_modes": ["ansi"],
    }
    held_out_of: "TextVectorEnv | None" = None

    @keywords_of(TextSettings)
    def __init__(self, num_envs: int, *, render_mode: str | None = None, **settings: Any) -> None:
        self.num_envs = checked("num_envs", num_envs, int, at_least=1)
        limits.COPIED_ENVS.check(self.num_envs, "num_envs (--num-envs) asks for", "Lower it.")
        self.render_mode = render_mode
        self._use(TextTask(TextSettings.of(settings), self.num_envs))

    def held_out(self) -> "TextVectorEnv":
        """The same envs on the held-out prompts, sharing the tokenizer and the reward."""
        envs = copy.copy(self)
        envs.spec = None  # it would make the training envs
        envs.held_out_of = self
        envs._use(self._task.held_out())
        return envs

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Observation, dict[str, Any]]:
        with self._holding_observations():
            self._batch.start(self._seeds(seed), cast(ResetOptions, options or {}))
            return self._task.observe(self._batch.episodes), {}

    def step(
        self, actions: np.ndarray | Sequence[SupportsInt]
    ) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        batch, episodes = self._batch, self._batch.episodes
        if not episodes:
            raise gym.error.ResetNeeded("No episode is under way. Call reset() first.")
        may_idle = batch.options.get("may_idle", False)
        terminated, truncated, mid_turn = np.zeros((3, self.num_envs), bool)
        for env, episode in enumerate(episodes):
            if not episode.done and not episode.waiting:
                batch.send(env, [int(actions[env])])
                mid_turn[env] = not episode.waiting
            elif episode.done and not may_idle:
                batch.restart(env)
        rewards = np.zeros(self.num_envs)
        infos: dict[str, Any] = {}
        for env, reward, has_ended, info in batch.recv(not (may_idle and mid_turn.any())):
            rewards[env], terminated[env] = reward, has_ended
            infos = self._add_info(infos, info, env)
        for key, flags in (("waiting", [x.waiting for x in episodes]), ("mid_turn", mid_turn)):
            if any(flags):
                infos[key], infos[f"_{key}"] = np.array(flags), np.array(flags)
        return self._task.observe(episodes), rewards, terminated, truncated, infos

    @property
    def in_chunks(self) -> EpisodeBatch | None:
        return None if overrides(self, TextVectorEnv, "reset", "step") else self._batch

    @cached_property
    def observation_space(self) -> gym.Space:  # type: ignore[override]
        """Made on demand, because its bounds are as large as every env's longest episode."""
        with self._holding_observations():
            return batch_space(self.single_observation_space, self.num_envs)

    def release(self) -> None:
        """Closes the dialogues and the environments of tools. Later episodes get new ones."""
        self._task.close()

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "_task"):
            self._task.close()

    def render(self) -> tuple[str, ...] | None:
        if not self.render_mode:
            return None
        return tuple(map(self._task.render, self._batch.episodes))

    def set_device(self, device: str) -> None:
        """PPO tells the agent's, and reward models that were given none follow it."""
        if self._task.rewards is not None:
            for model in self._task.rewards.models:
                model.follow(device)

    def set_progress(self, iteration: int, iterations: int) -> None:
        """PPO tells how far it is, and rewards read that from `trainer_state`."""
        if self._task.rewards is not None:
            self._task.rewards.state.global_step = iteration
            self._task.rewards.state.max_steps = iterations

    def set_first_seed(self, seed: int) -> None:
        """PPO tells it, so that each later pass over the prompts has an order of its own."""
        self._task.first_seed = seed

    def describe(self) -> dict[str, Any]:
        """Its rewards, its tools and the fingerprints of its prompts, for a run's `config.json`."""
        return self._task.describe()

    def preview(self) -> str:
        """The first episodes, as the model will read them."""
        return self._task.preview()

    @property
    def max_episode_steps(self) -> int:
        return self._task.lengths.most_steps

    @property
    def compares_groups(self) -> bool:
        return self._task.rewards is not None and self._task.rewards.compare_groups

    def _use(self, task: TextTask) -> None:
        self._task, self._batch = task, EpisodeBatch(task, self.num_envs)
        self.tokenizer, self.settings = task.tokenizer, task.settings
        self.single_observation_space = task.observe.space
        self.single_action_space = task.action_space
        self.action_space = batch_space(task.action_space, self.num_envs)

    def _holding_observations(self) -> AbstractContextManager[None]:
        way_out = f"{SHORTER_EPISODES} Or lower num_envs (--num-envs)."
        tokens = self.num_envs * self._task.observe.length
        limits.OBSERVED_TOKENS.check(tokens, "Stepped one token at a time, the envs hold", way_out)
        return explaining_memory(way_out)

    def _seeds(self, seed: int | Sequence[int | None] | None) -> list[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if isinstance(seed, int | np.integer):
            return [int(seed) + i for i in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise InputError(f"Give one seed, or one for each of {self.num_envs} envs.")
        return list(seed)
