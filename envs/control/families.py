"""Families of control envs that work from their id alone. Each is an extra, imported when named."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict

from ppo_gym.config.presets import PRESETS
from ppo_gym.envs.control.wrappers import MiniGridFeatures
from ppo_gym.envs.user_code import import_suite
from ppo_gym.errors import InputError, nearest_name

_POOL = "EnvPool/"
MINIGRID_FEATURES = "ppo_gym.envs.control.families:minigrid_features"


@dataclass(frozen=True)
class Suite:
    ids: str  # a pattern
    module: str
    package: str
    preset: str | None = None
    wrappers: tuple[str, ...] = ()  # outside the user's
    find: Callable[[ModuleType, str], EnvSpec] = lambda module, env_id: gym.spec(env_id)

    def spec(self, env_id: str) -> EnvSpec:
        with warnings.catch_warnings(action="ignore"):
            return self.find(import_suite(self.module, self.package), env_id)


def _atari(module: ModuleType, env_id: str) -> EnvSpec:
    """Rewards stay the game's own: the preset clips them for learning alone."""
    spec = gym.spec(env_id)
    kwargs = spec.kwargs | {"reward_clipping": False}
    return replace(spec, entry_point="ppo_gym.envs.control.atari:AtariGame", kwargs=kwargs)


def _minatar(module: ModuleType, env_id: str) -> EnvSpec:
    module.register_envs()
    return gym.spec(env_id)


def _pool(module: ModuleType, env_id: str) -> EnvSpec:
    task, known = env_id.removeprefix(_POOL), module.list_all_envs()
    if task not in known:
        nearest = nearest_name(task, known)
        advice = f"Did you mean {nearest}?" if nearest else "envpool.list_all_envs() lists them."
        raise InputError(f'EnvPool has no env "{task}". {advice}')
    return EnvSpec(
        env_id, vector_entry_point="ppo_gym.envs.control.pool:PoolEnvs", kwargs={"task": task}
    )


def minigrid_features(env: gym.Env) -> gym.Env:
    """Unless a wrapper of the user's has already made something else of the observation."""
    space = env.observation_space
    return MiniGridFeatures(env) if isinstance(space, Dict) and "mission" in space.spaces else env


SUITES = (
    Suite("ALE/", "ale_py", "ale-py", "atari", find=_atari),
    Suite(
        "MiniGrid-|BabyAI-",
        "minigrid",
        "minigrid",
        "minigrid",
        (MINIGRID_FEATURES,),
    ),
    Suite("MinAtar/", "minatar.gym", "minatar", "minatar", find=_minatar),
    Suite("popgym-", "popgym", "popgym", "popgym"),
    Suite(_POOL, "envpool", "envpool", find=_pool),
)


def suite_of(env_id: str) -> Suite | None:
    return next((x for x in SUITES if re.match(x.ids, env_id)), None)


def preset_for(env_id: str) -> str | None:
    """The env's own preset, or its family's. EnvPool's versions of an env take that env's."""
    env_id = env_id.removeprefix("EnvPool/")
    if env_id in PRESETS:
        return env_id
    family = suite_of(env_id)
    return family.preset if family else None
