"""An env of PettingZoo as a `Game`. A parallel one is played seat by seat, to the same effect."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_gym.envs.control.wrappers import with_mask
from ppo_gym.envs.games.table import Move, Turn, with_own_memory
from ppo_gym.envs.suites import check_is_known, explaining_failure
from ppo_gym.envs.user_code import import_named, import_suite, names_code
from ppo_gym.errors import InputError, excerpt, name_and_flag
from ppo_gym.rollout.actions import MASK, checked_mask_size, holds_mask
from ppo_gym.spaces import Tree


class PettingZooGame:
    """`task` is an id, or a function that makes the env. A mask is put into the observation."""

    def __init__(self, task: Any, **env_kwargs: Any) -> None:
        with explaining_failure(str(task)):
            self.env = env = _made(task, env_kwargs)
            env.reset(seed=0)
        self._agents = list(env.possible_agents)
        self.players = list(map(str, self._agents))
        self._seats = {agent: seat for seat, agent in enumerate(self._agents)}
        self._space = env.observation_space(self._agents[0])
        self.action_space = env.action_space(self._agents[0])
        for agent in self._agents:
            own = env.observation_space(agent), env.action_space(agent)
            if own != (self._space, self.action_space):
                raise InputError(
                    f"One policy plays every seat of {task}, and {agent} has other spaces than "
                    f"{self.players[0]}: {excerpt(own)}. Pad them in a function of your own, as "
                    "SuperSuit does, and name that as the task."
                )
        self._has_mask = holds_mask(self._space) or MASK in env.last()[4]
        self._mask: Any = None

    @property
    def observation_space(self) -> Space:
        if not self._has_mask:
            return self._space
        space, size = self._space, checked_mask_size(self.action_space)
        parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"observation": space}
        return spaces.Dict(parts | {MASK: spaces.MultiBinary(size)})

    def reset(self, seed: int) -> None:
        self.env.reset(seed=seed)

    def turn(self) -> Turn | None:
        env = self.env
        if not env.agents:
            return None
        seat = self._seats[env.agent_selection]
        obs, reward, terminated, truncated, info = env.last()
        if self._has_mask:
            is_over, size = terminated or truncated, checked_mask_size(self.action_space)
            self._mask = np.ones(size, np.int8) if is_over else _mask_of(obs, info)
            obs = with_mask(obs, self._mask)
        if terminated or truncated:
            env.step(None)
        return Turn(seat, obs, float(reward), bool(terminated), bool(truncated))

    def play(self, action: Any) -> None:
        self.env.step(action)

    def random_move(self, rng: np.random.Generator) -> Any:
        space = self.action_space
        if isinstance(space, spaces.Discrete):
            is_legal = self._mask if self._has_mask else np.ones(space.n)
            return int(space.start + rng.choice(np.flatnonzero(is_legal)))
        space.seed(int(rng.integers(2**31)))
        if self._has_mask:
            return space.sample(tuple(np.split(self._mask, space.nvec.cumsum()[:-1])))
        return space.sample()

    def player_of(self, policy: Any) -> Move:
        own = with_own_memory(policy)
        return lambda observation: own.predict(observation, deterministic=False)

    def close(self) -> None:
        self.env.close()


def _made(task: Any, env_kwargs: dict[str, Any]) -> Any:
    library = import_suite("pettingzoo", "pettingzoo")
    if task is None:
        raise InputError(f"Name the game with {name_and_flag('task')}, as in classic/tictactoe-v3.")
    if callable(task) or names_code(task):
        env = (task if callable(task) else import_named(task))(**env_kwargs)
    else:
        if task.startswith("mpe/"):  # that package registers its envs when it is imported
            import_suite("mpe2", "mpe2")
        check_is_known(
            task,
            {*library.aec_registry, *library.parallel_registry},
            "PettingZoo",
            "pettingzoo.pprint_registry()",
        )
        env = library.make(
            "aec" if task in library.aec_registry else "parallel", task, **env_kwargs
        )
    if isinstance(env, library.ParallelEnv):
        return import_suite("pettingzoo.utils", "pettingzoo").parallel_to_aec(env)
    if not isinstance(env, library.AECEnv):
        raise InputError(f"{task} gave {excerpt(env)}. Have it give an env of PettingZoo.")
    return env


def _mask_of(obs: Tree, info: dict[str, Any]) -> np.ndarray:
    mask = obs[MASK] if isinstance(obs, dict) and MASK in obs else info[MASK]
    return np.concatenate(mask, None) if isinstance(mask, tuple) else np.asarray(mask, np.int8)
