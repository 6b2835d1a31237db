"""Control tasks with the same spaces, mixed by weight. Each episode is of one of them."""

from collections.abc import Callable
from functools import partial
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv

from ppo_gym.errors import InputError, excerpt
from ppo_gym.rollout.tasks import HasTaskWeights, TaskWeights
from ppo_gym.spaces import map_leaves, parts_of


class ControlMix(HasTaskWeights, SyncVectorEnv):
    """`new_tasks` makes a sync vector env for each. An episode's last `info` names its `task`."""

    held_out_of: "ControlMix | None" = None

    def __init__(self, new_tasks: Callable[[], dict[str, Any]], weights: TaskWeights) -> None:
        self._new_tasks, self._weights = new_tasks, weights
        self.tasks = tasks = new_tasks()
        (first_name, first), *others = tasks.items()
        for name, other in others:
            if _forms(other) != _forms(first):
                spaces = other.single_observation_space, other.single_action_space
                raise InputError(
                    f'One policy plays all tasks, and "{name}" has other spaces than '
                    f'"{first_name}": {excerpt(spaces, 160)}. Mix envs with the same ones, or add '
                    "a language model with --model."
                )
        super().__init__(
            [
                partial(_AnyTask, {k: x.envs[i] for k, x in tasks.items()}, weights)
                for i in range(first.num_envs)
            ],
            autoreset_mode=first.autoreset_mode,
        )

    def held_out(self) -> "ControlMix":
        envs = ControlMix(self._new_tasks, self.task_weights.for_held_out())
        envs.held_out_of = self
        return envs

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if "reset_mask" not in (options or {}):
            self.task_weights.on_reset(seed)
        return super().reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        self.task_weights.on_step()
        return super().step(actions)

    @property
    def max_episode_steps(self) -> int | None:
        limits = [getattr(x.envs[0].spec, "max_episode_steps", None) for x in self.tasks.values()]
        return max(filter(None, limits)) if all(limits) else None


class _AnyTask(gym.Env):
    def __init__(self, envs: dict[str, gym.Env], weights: TaskWeights) -> None:
        self._envs, self._weights, first = envs, weights, next(iter(envs.values()))
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.metadata = {"render_modes": []}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._task, seed = self._weights.choose(seed, self.np_random)
        return self._envs[self._task].reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self._envs[self._task].step(action)
        own = {"task": self._task} if terminated or truncated else {}
        return obs, reward, terminated, truncated, info | own

    def close(self) -> None:
        for env in self._envs.values():
            env.close()


def _forms(envs: SyncVectorEnv) -> object:
    """The bounds of observations may differ."""

    def form(part: gym.Space) -> object:
        return (part.shape, part.dtype) if isinstance(part, gym.spaces.Box) else part

    return map_leaves(form, parts_of(envs.single_observation_space)), envs.single_action_space
