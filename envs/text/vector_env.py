"""Many text episodes at once, so that replies that end together are scored together."""

import copy
from collections.abc import Sequence
from typing import Any, SupportsInt

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ppo_gym import limits
from ppo_gym.config.envs import TextSettings
from ppo_gym.config.fields import checked, keywords_of
from ppo_gym.distributed.devices import explaining_memory
from ppo_gym.envs.text.episode import TextEpisode
from ppo_gym.envs.text.observations import SHORTER_EPISODES, Observation
from ppo_gym.envs.text.task import TextTask
from ppo_gym.errors import InputError


class TextVectorEnv(VectorEnv):
    """`num_envs` copies of `TextEnv`, with its arguments. Autoreset is next-step.

    After `reset(options={"may_idle": True})`, as in a whole-episode rollout, an env whose reply
    is complete is `info["waiting"]` until all are. Their answers and scores are then fetched
    together, however unequal the replies. Envs with the same seed are a group, and wait to be
    scored together. A finished env idles until the next reset, so the reward never sees a reply
    that nobody asked for.
    """

    metadata = {  # noqa: RUF012
        "autoreset_mode": AutoresetMode.NEXT_STEP,
        "can_idle": True,
        "render_modes": ["ansi"],
    }
    held_out_of: "TextVectorEnv | None" = None
    _episodes: list[TextEpisode]
    _rngs: list[np.random.Generator]

    @keywords_of(TextSettings)
    def __init__(self, num_envs: int, *, render_mode: str | None = None, **settings: Any) -> None:
        self.num_envs = checked("num_envs", num_envs, int, at_least=1)
        limits.COPIED_ENVS.check(self.num_envs, "num_envs (--num-envs) asks for", "Lower it.")
        self.render_mode = render_mode
        task = TextTask(TextSettings.of(settings))
        way_out = f"{SHORTER_EPISODES} Or lower num_envs (--num-envs)."
        limits.OBSERVED_TOKENS.check(
            self.num_envs * task.observe.length, "The envs could hold", way_out
        )
        with explaining_memory(way_out):
            self._use(task)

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
        seeds = self._seeds(seed)
        for i, env_seed in enumerate(seeds):
            if env_seed is not None:
                self._rngs[i] = seeding.np_random(env_seed)[0]
        self._may_idle = bool(options and options.get("may_idle"))
        self._episodes = list(map(self._task.start, seeds, self._rngs))
        return self._task.observe(self._episodes), {}

    def step(
        self, actions: np.ndarray | Sequence[SupportsInt]
    ) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        episodes = self._episodes
        if not episodes:
            raise gym.error.ResetNeeded("No episode is under way. Call reset() first.")
        for i, episode in enumerate(episodes):
            if not episode.done and not episode.waiting:
                self._task.add_token(episode, int(actions[i]))
            elif episode.done and not self._may_idle:
                episodes[i] = self._task.start(None, self._rngs[i])
        rewards = np.zeros(self.num_envs)
        terminated = np.zeros(self.num_envs, bool)
        truncated = np.zeros(self.num_envs, bool)
        infos: dict[str, Any] = {}
        if not self._may_idle or all(episode.waiting or episode.done for episode in episodes):
            infos = self._answer(rewards)
            ready = self._ready_to_finish()
            outcomes = self._task.finish([episodes[i] for i in ready])
            for i, outcome in zip(ready, outcomes, strict=True):
                rewards[i], terminated[i] = outcome.reward, True
                infos = self._add_info(infos, dict(outcome.info), i)
        for i, episode in enumerate(episodes):
            if episode.waiting:
                infos = self._add_info(infos, {"waiting": True}, i)
        return self._task.observe(episodes), rewards, terminated, truncated, infos

    def render(self) -> tuple[str, ...] | None:
        if not self.render_mode:
            return None
        return tuple(map(self._task.render, self._episodes))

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

    def describe(self) -> dict[str, Any]:
        """Its rewards, its tools and the fingerprints of its prompts, for a run's `config.json`."""
        return self._task.describe()

    def preview(self) -> str:
        """The first episodes, as the model will read them."""
        return self._task.preview()

    @property
    def max_episode_steps(self) -> int:
        return self._task.max_episode_steps

    @property
    def compares_groups(self) -> bool:
        return self._task.rewards is not None and self._task.rewards.compare_groups

    def _answer(self, rewards: np.ndarray) -> dict[str, Any]:
        """Answers the complete replies, and pays those after which the episode goes on."""
        replied = {i: x for i, x in enumerate(self._episodes) if x.waiting and not x.is_complete}
        if replied:
            self._task.answer(list(replied.values()))
        infos: dict[str, Any] = {}
        for i, episode in replied.items():
            if not episode.is_complete:
                rewards[i] = episode.earned
                infos = self._add_info(infos, self._task.turn_info(), i)
        return infos

    def _ready_to_finish(self) -> list[int]:
        """In a whole-episode rollout, a group is scored when its last dialogue has ended."""
        episodes = self._episodes
        holds_groups = self._may_idle and self._task.rewards is not None
        going_on = {x.seed for x in episodes if holds_groups and not x.is_complete}
        complete = [i for i, x in enumerate(episodes) if x.is_complete and not x.done]
        return [i for i in complete if episodes[i].seed not in going_on]

    def _use(self, task: TextTask) -> None:
        self._task = task
        self._episodes = []
        self._rngs = [np.random.default_rng() for _ in range(self.num_envs)]
        self._may_idle = False
        self.tokenizer, self.settings = task.tokenizer, task.settings
        self.single_observation_space = task.observe.space
        self.single_action_space = task.action_space
        self.observation_space = batch_space(task.observe.space, self.num_envs)
        self.action_space = batch_space(task.action_space, self.num_envs)

    def _seeds(self, seed: int | Sequence[int | None] | None) -> list[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if isinstance(seed, int | np.integer):
            return [int(seed) + i for i in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise InputError(f"Give one seed, or one for each of {self.num_envs} envs.")
        return list(seed)
