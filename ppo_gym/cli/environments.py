"""Makes the envs that a command names."""

import os
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id
from gymnasium.vector import VectorEnv

from ppo_gym.envs.registration import TEXT_VECTOR_ENV
from ppo_gym.envs.user_code import import_module, names_code
from ppo_gym.errors import InputError, brief

_MOST_EVAL_ENVS = 20
_PATHS = ("tokenizer", "prompts", "eval_prompts", "reward", "dialogue")


def find_spec(env_id: str) -> EnvSpec:
    """The registration of an id. `module:Id` imports the module first, from here too."""
    module, _, name = env_id.rpartition(":")
    if module:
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
        paths = [key for key in _PATHS if isinstance(kwargs.get(key), str) or key == "reward"]
        kwargs = {key: _absolute(value) if key in paths else value for key, value in kwargs.items()}
    try:
        envs = gym.make_vec(spec, num_envs, **kwargs)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot make {env_id} ({brief(error)}).") from error
    if ":" in env_id and envs.spec:
        envs.spec.id = env_id  # the run must record the module, which a spec forgets
    return envs


def held_out_envs(envs: Any, episodes: int) -> VectorEnv | None:
    """Text envs on their held-out prompts, or a second set of any others."""
    kwargs = {key: value for key, value in envs.spec.kwargs.items() if key != "num_envs"}
    if episodes == 0:
        return None
    if is_text_env(envs.spec):
        return envs.held_out() if kwargs.get("eval_prompts") or kwargs.get("dialogue") else None
    return make_envs(envs.spec.id, min(episodes, _MOST_EVAL_ENVS), kwargs)


def code_named(env_id: str, kwargs: dict[str, Any]) -> list[str]:
    """The files and modules that making this env would import, beyond its registered ones."""
    if ":" in env_id:
        return [env_id.rpartition(":")[0]]
    registered = find_spec(env_id).kwargs
    changed = [
        kwargs[key]
        for key in ("reward", "dialogue")
        if kwargs.get(key) != registered.get(key) and key in kwargs
    ]
    return [source.rpartition(":")[0] for source in _leaves(changed) if names_code(source)]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _absolute(source: Any) -> Any:
    """Files and folders by absolute path, so that the run can be evaluated from anywhere."""
    if isinstance(source, list | tuple):
        return [_absolute(item) for item in source]
    if not isinstance(source, str):
        return source
    path = source.rpartition(":")[0] if names_code(source) else source.partition("#")[0]
    is_module = names_code(source) and not path.endswith(".py")
    return source if is_module or not os.path.exists(path) else os.path.abspath(source)
