"""EnvPool's envs as a Gymnasium vector env that obeys its seed."""

from typing import Any

import envpool
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ppo_gym.errors import InputError


class PoolEnvs(VectorEnv):
    """A pool takes its seed when it is made, so a seeded reset makes a new one."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, num_envs: int, task: str, **kwargs: Any) -> None:
        if "batch_size" in kwargs:
            raise InputError("PPO steps all of a pool's envs together. Leave out batch_size.")
        self.num_envs, self._task, self._kwargs = num_envs, task, kwargs
        self._pool = self._new_pool(0)
        self.single_observation_space = self._pool.observation_space
        self.single_action_space = self._pool.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._pool.close()
            self._pool = self._new_pool(int(np.random.default_rng(seed).integers(2**30)))
        return self._pool.reset()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        return self._pool.step(actions)

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()

    def _new_pool(self, seed: int) -> Any:
        return envpool.make_gymnasium(self._task, num_envs=self.num_envs, seed=seed, **self._kwargs)
