"""Makes the envs that settings or a run folder name."""

import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from ppo_gym import limits
from ppo_gym.config.fields import Values
from ppo_gym.config.spec import EnvSettings
from ppo_gym.data.locations import portable_source
from ppo_gym.envs.control.families import suite_of
from ppo_gym.envs.control.named_wrappers import ACTION_MASK, NO_WRAPPER, NamedWrapper
from ppo_gym.envs.registration import GYMNASIUM, TEXT_VECTOR_ENV
from ppo_gym.envs.user_code import import_location, names_code
from ppo_gym.errors import InputError, brief, explain_batching_error, in_users_code
from ppo_gym.rollout.actions import Filler, has_choices, holds_mask
from ppo_gym.rollout.env import EnvHooks, offers_mask

_MOST_EVAL_ENVS = 20
_LONGEST_CLOSE = 2  # seconds
_EXTRAS = {"box2d": "Box2D", "mujoco": "MuJoCo"}
_AUTORESET_MODES = {"next-step": "NextStep", "same-step": "SameStep", "disabled": "Disabled"}
_OF_MAKE_VEC = {"num_envs", "vectorization_mode", "vector_kwargs", "wrappers"}
_CODE = ("reward", "dialogue", "tools", "environment_factory", "wording")
_PATHS, _DATA = ("tokenizer", "response_template", *_CODE), ("prompts", "eval_prompts")


def find_spec(env_id: str) -> EnvSpec:
    """The registration of an id. `module:Id` or `file.py:Id` imports that first, and there an env's
    class may stand for its id."""
    location, _, name = env_id.rpartition(":")
    if location:
        try:
            named = vars(import_location(location)).get(name)
        except (Exception, SystemExit) as error:
            raise InputError(
                f'Cannot import "{location}" for the env {name} ({brief(error)}). Install it, or '
                "run the command in its folder."
            ) from error
        if isinstance(named, type) and issubclass(named, gym.Env):
            return EnvSpec(name, entry_point=cast(Any, named))
    try:
        if family := suite_of(name):
            return family.spec(name)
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


def vector_kwargs(
    spec: EnvSpec, settings: EnvSettings, needs_own_seeds: bool = False, masks: bool = False
) -> Values:
    """For `make_envs`."""
    kwargs = dict(settings.env_kwargs or {})
    if reserved := kwargs.keys() & _OF_MAKE_VEC:
        raise InputError(
            f'"{min(reserved)}" is no argument of the env itself. Leave it out: see --help.'
        )
    mode: str | None = settings.vectorization_mode
    family = suite_of(spec.id)
    own = [x for x in settings.wrap if x.lower() != NO_WRAPPER]
    wrappers = [*own, *(family.wrappers if family else ()), *[ACTION_MASK] * masks]
    if wrappers:
        kwargs["wrappers"] = [str(NamedWrapper.parse(x)) for x in wrappers]
    if needs_own_seeds or wrappers or settings.autoreset_mode not in (None, "next-step"):
        if mode == "native" or spec.entry_point is None:
            raise InputError(
                "A native vector env has one seed and its own way to restart, so it takes no "
                "groups, wrappers, masks or --autoreset-mode. Use --vectorization-mode sync, on an "
                "env that has a single version."
            )
        mode = mode or "sync"
    if mode is not None:
        kwargs["vectorization_mode"] = "vector_entry_point" if mode == "native" else mode
    if settings.autoreset_mode is not None and mode in ("sync", "async"):
        kwargs["vector_kwargs"] = {"autoreset_mode": _AUTORESET_MODES[settings.autoreset_mode]}
    return kwargs


def make_envs(env_id: str, num_envs: int, kwargs: Values) -> VectorEnv:
    spec = find_spec(env_id)
    _check_count(num_envs, spec, kwargs.get("vectorization_mode"))
    if is_text_env(spec):
        kwargs = kwargs | {key: _absolute(kwargs[key]) for key in _PATHS if key in kwargs}
        kwargs |= {x: portable_source(kwargs[x]) for x in _DATA if isinstance(kwargs.get(x), str)}
    with _making(spec), _signals_for_workers(kwargs.get("vectorization_mode") == "async"):
        wrappers: Values = {"wrappers": _wrappers(kwargs)} if "wrappers" in kwargs else {}
        envs = gym.make_vec(spec, num_envs, **kwargs | wrappers)
    if envs.spec and wrappers:
        envs.spec.kwargs["wrappers"] = list(kwargs["wrappers"])  # by name, to be recorded
    if envs.spec and ":" in env_id:  # the run must record the module, which a spec forgets
        location, _, name = env_id.rpartition(":")
        is_file = location.endswith(".py")
        envs.spec.id = (
            f"{os.path.abspath(os.path.expanduser(location))}:{name}" if is_file else env_id
        )
    return envs


def make_env(env_id: str, kwargs: Values) -> gym.Env:
    """A single env, from the arguments of a vector env."""
    spec = find_spec(env_id)
    with _making(spec):
        env = gym.make(spec, **{key: x for key, x in kwargs.items() if key not in _OF_MAKE_VEC})
        for wrapper in _wrappers(kwargs):
            env = wrapper(env)
    return env


def has_mask(env_id: str, kwargs: Values) -> bool:
    with _probe(env_id, kwargs) as envs:
        if not has_choices(envs.single_action_space):
            return False
        _, infos = envs.reset(seed=0)
        return holds_mask(envs.single_observation_space) or offers_mask(envs, infos)


def close_envs(envs: VectorEnv) -> None:
    if isinstance(envs, AsyncVectorEnv) and sys.exception() is not None:
        _stop_workers(envs)
    else:
        envs.close()


def _stop_workers(envs: AsyncVectorEnv) -> None:
    """After an error, answers may be half read and workers dead. Gymnasium's `close` would take a
    step's answer for its own, and shut a pipe that a worker is about to write to."""
    envs.closed = True
    pipes = list(filter(None, envs.parent_pipes))
    for pipe in pipes:
        with suppress(OSError):
            pipe.send(("close", None))
    deadline = time.monotonic() + _LONGEST_CLOSE
    for process in envs.processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
    for pipe in pipes:
        pipe.close()


@contextmanager
def closing_envs(*several: VectorEnv | None) -> Iterator[None]:
    with ExitStack() as stack:
        for envs in filter(None, several):
            stack.callback(close_envs, envs)
        yield


def try_a_step(env_id: str, kwargs: Values) -> None:
    """Many envs first use an argument when they step."""
    with _probe(env_id, kwargs) as envs:
        obs, _ = envs.reset(seed=0)
        try:
            envs.step(Filler(envs, 0).drawn(obs))
        except (ValueError, TypeError) as error:
            explain_batching_error(error)
            raise


@contextmanager
def _probe(env_id: str, kwargs: Values) -> Iterator[VectorEnv]:
    """One env to try out, in this process. Its errors come as InputError."""
    if kwargs.get("vectorization_mode") == "async":
        kwargs = kwargs | {"vectorization_mode": "sync"}
    with closing(make_envs(env_id, 1, kwargs)) as envs, _making(find_spec(env_id)):
        yield envs


def make_renderer(env_id: str, kwargs: Values) -> gym.Env:
    """A single env that draws pictures, from the arguments of a vector env."""
    spec = find_spec(env_id)
    refusal = InputError(f"{env_id} draws no pictures, so it cannot be filmed. Leave out --video.")
    if is_text_env(spec) or spec.entry_point is None:
        raise refusal
    with make_env(env_id, kwargs) as plain:
        if "rgb_array" not in plain.metadata.get("render_modes", ()):
            raise refusal
    return make_env(env_id, kwargs | {"render_mode": "rgb_array"})


def held_out_envs(envs: VectorEnv, episodes: int, num_envs: int | None = None) -> VectorEnv | None:
    """Text envs on their held-out prompts, or a second set of any others."""
    spec, held_out = envs.spec, EnvHooks.of(envs).held_out
    if episodes == 0 or spec is None:
        return None
    kwargs = {key: value for key, value in spec.kwargs.items() if key != "num_envs"}
    if held_out and is_text_env(spec):
        has_some = kwargs.get("prompts") is None or not _is_nothing(kwargs.get("eval_prompts"))
        return held_out() if has_some else None
    return make_envs(spec.id, num_envs or min(episodes, _MOST_EVAL_ENVS), kwargs)


def code_named(env_id: str, kwargs: Values) -> list[str]:
    """The files and modules that making this env would import, beyond its registered ones."""
    wrappers = [x.location for x in _wrappers(kwargs) if not x.is_trusted]
    if ":" in env_id:
        return [env_id.rpartition(":")[0], *wrappers]
    spec = find_spec(env_id)
    changed = [
        kwargs[key] for key in _CODE if key in kwargs and kwargs[key] != spec.kwargs.get(key)
    ]
    code = [str(source).rpartition(":")[0] for source in _leaves(changed) if names_code(source)]
    if spec.id == GYMNASIUM:  # the env that it plays may name code in its turn
        code += code_named(kwargs["task"], kwargs.get("env_kwargs") or {})
    return code + wrappers


def _wrappers(kwargs: Values) -> list[NamedWrapper]:
    return list(map(NamedWrapper.parse, kwargs.get("wrappers", ())))


def _check_count(num_envs: int, spec: EnvSpec, mode: str | None) -> None:
    limit = limits.COPIED_ENVS
    if mode == "async":
        limit = limits.ASYNC_ENVS
    elif mode != "sync" and spec.vector_entry_point and not is_text_env(spec):
        limit = limits.NATIVE_ENVS
    limit.check(num_envs, "num_envs (--num-envs) asks for", "Lower it.")


@contextmanager
def _signals_for_workers(starts_workers: bool) -> Iterator[None]:
    """They inherit these: a terminal sends Ctrl-C to them too, and they must live to be closed."""
    starts_workers &= threading.current_thread() is threading.main_thread()  # only it may
    theirs = {signal.SIGINT: signal.SIG_IGN, signal.SIGTERM: signal.SIG_DFL}
    ours = {x: signal.signal(x, handler) for x, handler in theirs.items() if starts_workers}
    try:
        yield
    finally:
        for number, handler in ours.items():
            signal.signal(number, handler)


@contextmanager
def _making(spec: EnvSpec) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"Out of memory for {spec.id}. Lower num_envs (--num-envs).") from error
    except Exception as error:
        family = re.match(r"gymnasium\.envs\.(box2d|mujoco)\b", str(spec.entry_point))
        if family and isinstance(error, gym.error.DependencyNotInstalled | ImportError):
            raise InputError(
                f'{spec.id} needs {_EXTRAS[family[1]]}: pip install "gymnasium[{family[1]}]"'
            ) from error
        # Gymnasium raises a TypeError anew, with the env's own as its context.
        if place := in_users_code(error) or in_users_code(error.__context__ or error):
            raise InputError(f"{spec.id} raised {place}. Fix it.") from error
        cause = brief(error).partition(" was raised from the environment creator")[0]
        advice = "Check --env-kwargs and --vectorization-mode."
        if isinstance(error, gym.error.DependencyNotInstalled | ImportError):
            advice = "Install what it lacks, or use a newer version of the env."
        raise InputError(f"Cannot make {spec.id} ({cause}). {advice}") from error


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _absolute(source: object) -> object:
    """Files and folders by absolute path, so that the run can be evaluated from anywhere."""
    if isinstance(source, list | tuple):
        return [_absolute(item) for item in source]
    if not isinstance(source, str):
        return source
    path = source.rpartition(":")[0] if names_code(source) else source.partition("#")[0]
    is_module = names_code(source) and not path.endswith(".py")
    return source if is_module or not os.path.exists(path) else os.path.abspath(source)


def _is_nothing(eval_prompts: object) -> bool:
    """A data frame has no truth value to ask for."""
    return isinstance(eval_prompts, int | float | None) and not eval_prompts
