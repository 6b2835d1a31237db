"""Many text episodes at once, so that replies that end together are scored together."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ppo_gym.envs.episode import TextEpisode
from ppo_gym.envs.task import TextTask
from ppo_gym.envs.text_env import Observation
from ppo_gym.errors import InputError
from ppo_gym.settings import checked


class TextVectorEnv(VectorEnv):
    """`num_envs` copies of `TextEnv`, with its arguments. Autoreset is next-step.

    After `reset(options={"may_idle": True})`, as in a whole-episode rollout, an env whose reply
    is complete is `info["waiting"]` until all are. Their answers and scores are then fetched
    together, however unequal the replies. A finished env idles until the next reset, so the
    reward never sees a reply that nobody asked for.
    """

    metadata = {  # noqa: RUF012
        "autoreset_mode": AutoresetMode.NEXT_STEP,
        "can_idle": True,
        "render_modes": ["ansi"],
    }
    held_out_of: "TextVectorEnv | None" = None
    _episodes: list[TextEpisode]
    _rngs: list[np.random.Generator]

    def __init__(self, num_envs: int, *, render_mode: str | None = None, **task: Any) -> None:
        self.num_envs = checked("num_envs", num_envs, int, at_least=1)
        self.render_mode = render_mode
        self._use(TextTask(**task))

    def held_out(self) -> "TextVectorEnv":
        """The same envs on the held-out prompts, sharing the tokenizer and the reward."""
        envs = copy.copy(self)
        envs.spec, envs.held_out_of = None, self
        envs._use(self._task.held_out())
        return envs

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Observation, dict[str, Any]]:
        seeds = self._seeds(seed)
        for i, env_seed in enumerate(seeds):
            if env_seed is not None:
                self._rngs[i] = seeding.np_random(env_seed)[0]
        self._idles = bool(options and options.get("may_idle"))
        self._episodes = [self._task.start(*pair) for pair in zip(seeds, self._rngs, strict=True)]
        return self._task.observe(self._episodes), {}

    def step(
        self, actions: Any
    ) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        episodes = self._episodes
        if not episodes:
            raise gym.error.ResetNeeded("No episode is under way. Call reset() first.")
        for i, episode in enumerate(episodes):
            if not episode.done and not episode.waiting:
                self._task.add_token(episode, int(actions[i]))
            elif episode.done and not self._idles:
                episodes[i] = self._task.start(None, self._rngs[i])
        rewards = np.zeros(self.num_envs)
        terminated, truncated = np.zeros((2, self.num_envs), bool)
        infos: dict[str, Any] = {}
        waiting = [i for i, episode in enumerate(episodes) if episode.waiting]
        if self._idles and not all(episode.waiting or episode.done for episode in episodes):
            for i in waiting:
                infos = self._add_info(infos, {"waiting": True}, i)
        elif waiting:
            outcomes = self._task.settle([episodes[i] for i in waiting])
            for i, (reward, info) in zip(waiting, outcomes, strict=True):
                rewards[i], terminated[i] = reward, episodes[i].done
                infos = self._add_info(infos, info, i)
        return self._task.observe(episodes), rewards, terminated, truncated, infos

    def render(self) -> Any:
        return tuple(map(self._task.render, self._episodes)) if self.render_mode else None

    def set_progress(self, iteration: int, iterations: int) -> None:
        """PPO tells how far it is, and rewards read that from `trainer_state`."""
        if self._task.rewards is not None:
            state = self._task.rewards.state
            state.global_step, state.max_steps = iteration, iterations

    def describe(self) -> dict[str, Any]:
        """The resolved settings, for a run's `config.json`."""
        return self._task.describe()

    def _use(self, task: TextTask) -> None:
        self._task = task
        self._episodes = []
        self._rngs = [np.random.default_rng() for _ in range(self.num_envs)]
        self._idles = False
        self.tokenizer = task.tokenizer
        self.single_observation_space = task.observation_space
        self.single_action_space = task.action_space
        self.observation_space = batch_space(task.observation_space, self.num_envs)
        self.action_space = batch_space(task.action_space, self.num_envs)

    def _seeds(self, seed: int | Sequence[int | None] | None) -> list[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if isinstance(seed, int | np.integer):
            return [int(seed) + i for i in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise InputError(f"Give one seed, or one for each of {self.num_envs} envs.")
        return list(seed)
