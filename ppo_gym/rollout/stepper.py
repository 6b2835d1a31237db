"""Steps a Gymnasium vector env, so that its three autoreset modes look alike to the collector."""

import copy
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from ppo_gym.errors import STEP_RULE, InputError, brief, explain_batching_error, name_and_flag
from ppo_gym.rollout.actions import Filler
from ppo_gym.rollout.arrays import foreign_leaf, is_tensor, like, to_numpy
from ppo_gym.rollout.chunks import Info
from ppo_gym.rollout.env import (
    Metadata,
    ResetOptions,
    StepInfo,
    autoreset_mode,
    check_no_normalizer,
    gives_mask,
    missed_mask,
    offers_mask,
)
from ppo_gym.spaces import Tree, map_leaves


class Final(NamedTuple):
    """The true last observation of an episode, and what the env said with it."""

    obs: Tree
    info: Info
    terminated: bool


class Transition(NamedTuple):
    """What the envs have said at once. Arrays are `[envs]`, and count only where `told`."""

    told: np.ndarray  # the env has given the outcome of its newest action
    rewards: np.ndarray
    discounts: np.ndarray
    mid_turn: np.ndarray
    finals: dict[int, Final]  # by env that ended


class Stepper:
    """Holds the current observations, and knows which envs are `live`: ready for an action.

    It takes and gives NumPy's arrays, whichever kind the envs use.
    """

    def __init__(self, envs: VectorEnv, whole_episodes: bool, misses_mask: bool = False) -> None:
        if not isinstance(envs, VectorEnv):
            raise InputError(
                f"PPO needs a Gymnasium vector env, not {type(envs).__name__}. Make one with "
                "gymnasium.make_vec(id, num_envs) or gymnasium.vector.SyncVectorEnv."
            )
        self.envs = envs
        self.obs: Tree = None
        self.example: Any = None  # one of the envs' arrays, if they are not NumPy's
        self.live = np.zeros(envs.num_envs, bool)
        self.waiting = np.zeros(envs.num_envs, bool)
        self._whole_episodes = whole_episodes
        self._ones, self._nowhere = np.ones(envs.num_envs), np.zeros(envs.num_envs, bool)
        base, metadata = envs.unwrapped, cast(Metadata, envs.metadata)
        self.idles = whole_episodes and metadata.get("can_idle", False)
        if metadata.get("must_idle") and not whole_episodes:
            raise InputError(
                f"The seats of a game play it to its end. Set {name_and_flag('num_steps')} to None."
            )
        self._takes_options = self.idles or (whole_episodes and metadata.get("takes_limits", False))
        self.mode, self._misses_mask = autoreset_mode(envs), misses_mask
        check_no_normalizer(envs)
        keeps_pending_reset = isinstance(base, AsyncVectorEnv) and not base.shared_memory
        if whole_episodes and keeps_pending_reset and self.mode == AutoresetMode.NEXT_STEP:
            raise InputError(
                "AsyncVectorEnv(shared_memory=False) can lose the first step after a reset, which "
                "spoils whole episodes. Use shared_memory=True or another autoreset mode."
            )

    def reset(self, seed: int, group_size: int = 1, options: ResetOptions | None = None) -> None:
        """Start an episode in every env, env i from `seed + i // group_size`."""
        seeds: Any = [seed + i // group_size for i in range(self.envs.num_envs)]
        try:
            self.obs, infos = self.envs.reset(
                seed=seed if group_size == 1 else seeds,
                options=dict(options) if options and self._takes_options else None,
            )
        except InputError:
            raise
        except Exception as error:
            if group_size > 1:
                raise InputError(
                    f"Groups need a seed for each env, which this vector env refused "
                    f'({brief(error)}). Make it with vectorization_mode="sync".'
                ) from error
            if seed < 2**31:
                raise
            self.obs, infos = self.envs.reset(seed=(seed + 2**29) % 2**30)  # it takes 32-bit seeds
        self.example = foreign_leaf(self.obs)
        if self.example is not None:
            self.obs = to_numpy(self.obs)
        if self._misses_mask and offers_mask(self.envs, infos):
            raise missed_mask()
        self._filler = Filler(self.envs, seed)
        self.waiting = _by_env(infos, "waiting", self._nowhere) if self.idles else self._nowhere
        self.live = ~self.waiting

    def step(self, live_actions: np.ndarray) -> Transition:
        """Step with one action for each live env."""
        is_played = self._whole_episodes and not self.idles  # else a restart ignores it
        actions = self._filler.around(live_actions, self.live, self.obs, is_played)
        try:
            result = self.envs.step(
                actions if self.example is None else like(self.example, actions)
            )
        except (ValueError, TypeError) as error:
            explain_batching_error(error)
            raise
        if self.example is not None:
            result = to_numpy(result)
        transition = self.take_in(*result)
        if self.mode == AutoresetMode.DISABLED and (done := np.logical_or(*result[2:4])).any():
            self.obs = to_numpy(
                self.envs.reset(options={"reset_mask": like(self.example, done)})[0]
            )
        return transition

    def take_in(
        self, obs: Tree, rewards: Any, terminated: Any, truncated: Any, infos: Any
    ) -> Transition:
        """What a step of the envs gave."""
        self.obs = obs
        if np.shape(rewards) != self.live.shape:
            raise InputError(f"The envs' rewards have the shape {np.shape(rewards)}. {STEP_RULE}")
        if self._misses_mask and gives_mask(infos):
            raise missed_mask()
        live = self.live
        if self.idles:
            waiting = cast(StepInfo, infos).get("waiting", np.zeros_like(live))
            live, self.waiting = (live | self.waiting) & ~waiting, waiting
        done = np.logical_or(terminated, truncated)
        discounts = _by_env(infos, "step_discount", self._ones)
        mid_turn = _by_env(infos, "mid_turn", self._nowhere)
        transition = Transition(live, np.array(rewards, float), discounts, mid_turn, {})
        if not self.idles and np.count_nonzero(live > done) == len(live):  # every episode goes on
            return transition
        for env in (done & live).nonzero()[0].tolist():
            transition.finals[env] = self._final(env, infos, bool(terminated[env]))
        if self._whole_episodes:
            self.live = live & ~done
        elif self.mode == AutoresetMode.NEXT_STEP:
            self.live = ~done  # a finished env spends the next step on its reset
        return transition

    def _final(self, env: int, infos: Info | list[Info], terminated: bool) -> Final:
        if self.mode != AutoresetMode.SAME_STEP:
            obs, info = _row_of(env, self.obs), _info_of(env, infos)
        elif isinstance(infos, list):
            obs, info = infos[env].get("final_obs"), infos[env].get("final_info", {})
        else:
            obs = _row_of(env, infos["final_obs"]) if "final_obs" in infos else None
            info = _info_of(env, infos.get("final_info", {}))
        if obs is None and not terminated:  # nothing is bootstrapped from a terminal one
            raise InputError(
                "An episode was truncated and restarted in the same step, so its last observation "
                'is lost. Make the env give that in info["final_obs"], as Gymnasium\'s envs do.'
            )
        return Final(obs, info, terminated)


def _row_of(env: int, batch: Tree) -> Tree:
    """A copy, since an env may write to the same memory again."""
    return map_leaves(lambda x: x[env].clone() if is_tensor(x) else copy.copy(x[env]), batch)


def _by_env(infos: Info | list[Info], key: str, usual: np.ndarray) -> np.ndarray:
    if isinstance(infos, list):
        return np.array([info.get(key, x) for info, x in zip(infos, usual, strict=True)])
    return np.where(infos.get(f"_{key}", True), infos[key], usual) if key in infos else usual


def _info_of(env: int, infos: Tree) -> Tree:
    """One env's share of a vector env's info, where `_key` says which envs gave `key`."""
    if isinstance(infos, list):  # under DictInfoToList
        return infos[env]
    return {
        key: _info_of(env, value) if isinstance(value, dict) else value[env]
        for key, value in infos.items()
        if f"_{key}" in infos and infos[f"_{key}"][env]
    }
