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
from ppo_gym.envs.text.observations import Observation, Observer
from ppo_gym.envs.text.rewards import Rewards
from ppo_gym.envs.text.self_play import SelfPlayBatch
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
        self._play(TextTask(TextSettings.of(settings), self.num_envs))

    def held_out(self) -> "TextVectorEnv":
        """The same envs on the held-out prompts, sharing the tokenizer and the reward."""
        envs = copy.copy(self)
        envs.spec = None  # it would make the training envs
        envs.held_out_of = self
        envs._play(self.text_tasks[0].held_out())
        return envs

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Observation, dict[str, Any]]:
        with self._holding_observations():
            self._batch.start(self._seeds(seed), cast(ResetOptions, options or {}))
            episodes = self._batch.episodes
            return self._observe(episodes), _flags(waiting=[x.waiting for x in episodes])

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
        episodes = batch.episodes
        infos |= _flags(waiting=[x.waiting for x in episodes], mid_turn=mid_turn)
        return self._observe(episodes), rewards, terminated, truncated, infos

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
        for task in getattr(self, "text_tasks", ()):
            task.close()

    def close_extras(self, **kwargs: Any) -> None:
        self.release()

    def render(self) -> tuple[str, ...] | None:
        if not self.render_mode:
            return None
        return tuple(map(self.text_tasks[0].render, self._batch.episodes))

    def set_device(self, device: str) -> None:
        """PPO tells the agent's, and reward models that were given none follow it."""
        for rewards in self._rewards():
            for model in rewards.models:
                model.follow(device)

    def set_progress(self, iteration: int, iterations: int) -> None:
        """PPO tells how far it is, and rewards read that from `trainer_state`."""
        for rewards in self._rewards():
            rewards.state.global_step, rewards.state.max_steps = iteration, iterations

    def set_first_seed(self, seed: int) -> None:
        """PPO tells it, so that each later pass over the prompts has an order of its own."""
        for task in self.text_tasks:
            task.first_seed = seed

    def describe(self) -> dict[str, Any]:
        """Its rewards, its tools and the fingerprints of its prompts, for a run's `config.json`."""
        return self.text_tasks[0].describe()

    def preview(self) -> str:
        """The first episodes, as the model will read them."""
        return self.text_tasks[0].preview()

    @property
    def max_episode_steps(self) -> int:
        return max(task.lengths.most_steps for task in self.text_tasks)

    @property
    def compares_groups(self) -> bool:
        return any(rewards.compare_groups for rewards in self._rewards())

    def _rewards(self) -> list[Rewards]:
        return [task.rewards for task in self.text_tasks if task.rewards is not None]

    def _play(self, task: TextTask) -> None:
        self._use([task], batch_for(task, self.num_envs), task.observe)

    def _use(self, tasks: list[TextTask], batch: Any, observe: Observer) -> None:
        """There are several tasks in a mix."""
        self.text_tasks, self._batch, self._observe = tasks, batch, observe
        self.tokenizer, self.settings = tasks[0].tokenizer, tasks[0].settings
        self.metadata = type(self).metadata | ({"must_idle": True} if batch.seats > 1 else {})
        self.single_observation_space = observe.space
        self.single_action_space = tasks[0].action_space
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def _holding_observations(self) -> AbstractContextManager[None]:
        way_out = f"{SHORTER_EPISODES} Or lower num_envs (--num-envs)."
        tokens = self.num_envs * self._observe.length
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


def batch_for(task: TextTask, num_envs: int) -> EpisodeBatch:
    if task.self_play is None:
        return EpisodeBatch(task, num_envs)
    return SelfPlayBatch(task, num_envs, task.self_play)


def _flags(**by_name: Any) -> dict[str, np.ndarray]:
    """As a vector env's info, where any is set."""
    named = {name: flags for name, flags in by_name.items() if any(flags)}
    return {key: np.array(x) for name, x in named.items() for key in (name, f"_{name}")}
