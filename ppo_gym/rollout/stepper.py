"""Steps a Gymnasium vector env, so that its three autoreset modes look alike to the collector."""

from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from ppo_gym.errors import STEP_RULE, InputError, brief, explain_batching_error
from ppo_gym.rollout.actions import Filler
from ppo_gym.rollout.env import (
    Info,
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


class Transition(NamedTuple):
    """One step of every env. Arrays are `[envs]`, and zero for an env with no outcome to tell."""

    acted: np.ndarray  # the env was live, and took an action on this step
    waiting: np.ndarray  # the env has had its action, and will give the outcome on a later step
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    finals: dict[int, Final]  # by env that ended
    decay: np.ndarray  # 1 - the step's own discount


class Stepper:
    """Holds the current observations, and knows which envs are `live`: ready for an action."""

    def __init__(self, envs: VectorEnv, whole_episodes: bool, misses_mask: bool = False) -> None:
        if not isinstance(envs, VectorEnv):
            raise InputError(
                f"PPO needs a Gymnasium vector env, not {type(envs).__name__}. Make one with "
                "gymnasium.make_vec(id, num_envs) or gymnasium.vector.SyncVectorEnv."
            )
        self.envs = envs
        self.obs: Tree = None
        self.seconds = 0.0
        self.live = np.zeros(envs.num_envs, bool)
        self.waiting = np.zeros(envs.num_envs, bool)
        self._whole_episodes, self._no_decay = whole_episodes, np.zeros(envs.num_envs)
        base, metadata = envs.unwrapped, cast(Metadata, envs.metadata)
        self._idles = whole_episodes and metadata.get("can_idle", False)
        self._mode, self._misses_mask = autoreset_mode(envs), misses_mask
        check_no_normalizer(envs)
        keeps_pending_reset = isinstance(base, AsyncVectorEnv) and not base.shared_memory
        if whole_episodes and keeps_pending_reset and self._mode == AutoresetMode.NEXT_STEP:
            raise InputError(
                "AsyncVectorEnv(shared_memory=False) can lose the first step after a reset, which "
                "spoils whole episodes. Use shared_memory=True or another autoreset mode."
            )

    def reset(self, seed: int, group_size: int = 1) -> None:
        """Start an episode in every env, env i from `seed + i // group_size`."""
        options = dict(ResetOptions(may_idle=True)) if self._idles else None
        seeds: Any = [seed + i // group_size for i in range(self.envs.num_envs)]
        try:
            self.obs, infos = self.envs.reset(
                seed=seed if group_size == 1 else seeds, options=options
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
        if self._misses_mask and offers_mask(self.envs, infos):
            raise missed_mask()
        self._filler = Filler(self.envs, seed)
        self.live = np.ones(self.envs.num_envs, bool)
        self.waiting = ~self.live

    def step(self, live_actions: np.ndarray) -> Transition:
        """Step with one action for each live env."""
        is_played = self._whole_episodes and not self._idles  # else a restart ignores it
        actions = self._filler.around(live_actions, self.live, self.obs, is_played)
        started = perf_counter()
        try:
            self.obs, rewards, terminated, truncated, infos = self.envs.step(actions)
        except (ValueError, TypeError) as error:
            explain_batching_error(error)
            raise
        if np.shape(rewards) != self.live.shape:
            raise InputError(f"The envs' rewards have the shape {np.shape(rewards)}. {STEP_RULE}")
        if self._misses_mask and gives_mask(infos):
            raise missed_mask()
        self.seconds += perf_counter() - started
        acted = live = self.live
        if self._idles:
            waiting = cast(StepInfo, infos).get("waiting", np.zeros_like(live))
            live, self.waiting = (live | self.waiting) & ~waiting, waiting
        done = np.logical_or(terminated, truncated)
        decay = self._no_decay
        if "step_discount" in infos:
            decay = (1 - infos["step_discount"]) * (live & infos.get("_step_discount", True))
        if not self._idles and np.count_nonzero(live & ~done) == len(live):  # every episode goes on
            return Transition(acted, self.waiting, np.array(rewards, float), done, done, {}, decay)
        ended = (done & live).nonzero()[0].tolist()
        finals = {env: self._final(env, infos, terminated[env]) for env in ended}
        transition = Transition(
            acted,
            self.waiting,
            np.where(live, rewards, 0.0),
            np.logical_and(terminated, live),
            np.logical_and(truncated, live),
            finals,
            decay,
        )
        if self._mode == AutoresetMode.DISABLED and done.any():
            self.obs, _ = self.envs.reset(options={"reset_mask": done.copy()})
        if self._whole_episodes:
            self.live = live & ~done
        elif self._mode == AutoresetMode.NEXT_STEP:
            self.live = ~done  # a finished env spends the next step on its reset
        return transition

    def _final(self, env: int, infos: Info | list[Info], terminated: bool) -> Final:
        if self._mode != AutoresetMode.SAME_STEP:
            return Final(map_leaves(lambda leaf: leaf[env].copy(), self.obs), _info_of(env, infos))
        if isinstance(infos, list):
            final = Final(infos[env].get("final_obs"), infos[env].get("final_info", {}))
        else:
            obs = infos["final_obs"][env] if "final_obs" in infos else None
            final = Final(obs, _info_of(env, infos.get("final_info", {})))
        if final.obs is None and not terminated:  # nothing is bootstrapped from a terminal one
            raise InputError(
                "An episode was truncated and restarted in the same step, so its last observation "
                'is lost. Make the env give that in info["final_obs"], as Gymnasium\'s envs do.'
            )
        return final


def _info_of(env: int, infos: Tree) -> Tree:
    """One env's share of a vector env's info, where `_key` says which envs gave `key`."""
    if isinstance(infos, list):  # under DictInfoToList
        return infos[env]
    return {
        key: _info_of(env, value) if isinstance(value, dict) else value[env]
        for key, value in infos.items()
        if f"_{key}" in infos and infos[f"_{key}"][env]
    }
