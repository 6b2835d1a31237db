"""Text tasks for one model, mixed by weight. Each episode is of one of them."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.utils import seeding

from ppo_gym.envs.text.batch import EpisodeBatch
from ppo_gym.envs.text.episode import TextEpisode
from ppo_gym.envs.text.observations import Observer
from ppo_gym.envs.text.task import TextTask
from ppo_gym.envs.text.vector_env import TextVectorEnv, batch_for
from ppo_gym.errors import InputError
from ppo_gym.rollout.chunks import Outcome, Request
from ppo_gym.rollout.env import ResetOptions
from ppo_gym.rollout.tasks import HasTaskWeights, TaskWeights


class TextMix(HasTaskWeights, TextVectorEnv):
    """`tasks` has a `TextVectorEnv` for each. An episode's last `info` names its `task`."""

    def __init__(self, tasks: Mapping[str, TextVectorEnv], weights: TaskWeights) -> None:
        self.tasks, self.render_mode = dict(tasks), None
        self.num_envs = next(iter(tasks.values())).num_envs
        self._mix({name: envs.text_tasks[0] for name, envs in tasks.items()}, weights)

    def held_out(self) -> "TextMix":
        envs = copy.copy(self)
        envs.held_out_of = self
        tasks = {k: x.held_out() for k, x in self._by_name.items() if x.settings.holds_out}
        if not tasks:
            raise InputError("No task holds prompts out. Give one eval_prompts.")
        envs._mix(tasks, TaskWeights(dict.fromkeys(tasks, 1.0), is_held_out=True))
        return envs

    def step(self, actions: Any) -> Any:
        self.task_weights.on_step()
        return super().step(actions)

    @property
    def in_chunks(self) -> Any:
        return self._batch

    def describe(self) -> dict[str, Any]:
        tasks = {name: task.describe() for name, task in self._by_name.items()}
        shared = {key: next(iter(tasks.values()))[key] for key in ("chat_template", "end_tokens")}
        tools, *others = (facts["tools"] for facts in tasks.values())
        return shared | {"tools": tools if all(x == tools for x in others) else [], "tasks": tasks}

    def preview(self) -> str:
        return "\n\n".join(f"{name}\n\n{task.preview()}" for name, task in self._by_name.items())

    def _mix(self, tasks: dict[str, TextTask], weights: TaskWeights) -> None:
        self._by_name, self._weights = tasks, weights
        observers = [task.observe for task in tasks.values()]
        has_choices = any("allowed_ids" in x.space.spaces for x in observers)
        vocabulary = len(next(iter(tasks.values())).tokenizer)
        observe = Observer(vocabulary, max(x.length for x in observers), has_choices)
        batches = {name: batch_for(task, self.num_envs) for name, task in tasks.items()}
        self._use(list(tasks.values()), _MixedBatch(batches, weights, self.num_envs), observe)


class _MixedBatch:
    """Has each task's batch play the envs that have drawn that task."""

    def __init__(self, batches: dict[str, EpisodeBatch], weights: TaskWeights, count: int) -> None:
        self._batches, self._weights, self.options = batches, weights, ResetOptions()
        self._rngs = [np.random.default_rng() for _ in range(count)]
        self._names: dict[int, str] = {}  # by env
        self.seats = math.lcm(*(batch.seats for batch in batches.values()))

    @property
    def episodes(self) -> list[TextEpisode]:
        return [self._batches[name].playing[env] for env, name in self._names.items()]

    def start(self, seeds: Sequence[int | None], options: ResetOptions) -> None:
        self.options, own = options, {}
        self._weights.on_reset(seeds[0])
        groups = list(dict.fromkeys(seeds))
        for env, seed in enumerate(seeds):
            if seed is not None:
                self._rngs[env] = seeding.np_random(seed)[0]
            self._names[env], own[env] = self._weights.choose(seed, self._rngs[env])
            if self.seats > 1 and seed is not None:  # a game's seats draw one task together
                first = groups[groups.index(seed) // self.seats * self.seats] or 0
                self._names[env], _ = self._weights.choose(first // self.seats, self._rngs[env])
        for name, batch in self._batches.items():
            batch.start_in({env: own[env] for env, x in self._names.items() if x == name}, options)

    def restart(self, env: int) -> None:
        del self._batches[self._names[env]].playing[env]
        self._names[env], seed = self._weights.choose(None, self._rngs[env])
        self._batches[self._names[env]].restart(env, seed)

    def request(self, env: int) -> Request | None:
        return self._batches[self._names[env]].request(env)

    def send(self, env: int, actions: list[int]) -> None:
        self._batches[self._names[env]].send(env, actions)

    def recv(self, may_wait: bool) -> list[Outcome]:
        outcomes = []
        for name, batch in self._batches.items():
            for outcome in batch.recv(may_wait):
                if outcome.terminated:
                    outcome.info.update(
                        task=name, start_id=f"{name}: {outcome.info.get('start_id')}"
                    )
                outcomes.append(outcome)
        return outcomes
