"""Makes the envs that a command names."""

import os
import sys
import warnings
from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id
from gymnasium.vector import VectorEnv

from ppo_gym.envs.registration import TEXT_VECTOR_ENV
from ppo_gym.errors import InputError, brief

_MOST_EVAL_ENVS = 20
_PATHS = ("tokenizer", "prompts", "eval_prompts", "reward")


def find_spec(env_id: str) -> EnvSpec:
    """The registration of an id. `module:Id` imports the module first, from here too."""
    module, _, name = env_id.rpartition(":")
    if module:
        sys.path.append(os.getcwd())
        try:
            import_module(module)
        except Exception as error:
            raise InputError(
                f'Cannot import "{module}" for the env {name} ({brief(error)}). Install it, or '
                "run the command in its folder."
            ) from error
    try:
        namespace, base, version = parse_env_id(name)
        if version is None:
            name = get_env_id(namespace, base, find_highest_version(namespace, base))
        with warnings.catch_warnings(action="ignore"):
            return gym.spec(name)
    except gym.error.Error as error:
        raise InputError(
            f'There is no env "{env_id}". {str(error).strip()} gymnasium.pprint_registry() lists '
            "the ids, and module:Id imports the module that registers yours."
        ) from error


def is_text_env(spec: EnvSpec) -> bool:
    return spec.vector_entry_point == TEXT_VECTOR_ENV


def make_envs(env_id: str, num_envs: int, kwargs: dict[str, Any]) -> VectorEnv:
    spec = find_spec(env_id)
    if is_text_env(spec):
        kwargs = kwargs | {key: _absolute(kwargs[key]) for key in _PATHS if key in kwargs}
    try:
        envs = gym.make_vec(spec, num_envs, **kwargs)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot make {env_id} ({brief(error)}).") from error
    if ":" in env_id and envs.spec:
        envs.spec.id = env_id  # the run must record the module, which a spec forgets
    return envs


def held_out_envs(envs: VectorEnv, kwargs: dict[str, Any], episodes: int) -> VectorEnv | None:
    """Text envs on their held-out prompts, or a second set of any others."""
    assert envs.spec is not None
    if episodes == 0:
        return None
    if is_text_env(envs.spec):
        return envs.held_out() if envs.spec.kwargs.get("eval_prompts") else None  # type: ignore[attr-defined]
    return make_envs(envs.spec.id, min(episodes, _MOST_EVAL_ENVS), kwargs)


def _absolute(source: Any) -> Any:
    """Files and folders by absolute path, so that the run can be evaluated from anywhere."""
    if isinstance(source, str) and source and os.path.exists(source.partition("#")[0]):
        return os.path.abspath(source)
    return source
