"""Makes the envs that a spec names, and closes them."""

import inspect
import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from ppo_gym import limits
from ppo_gym.config.envs import WEIGHT, ControlEnvSettings, TextEnvSettings, TextSettings
from ppo_gym.config.fields import Values
from ppo_gym.envs.control.families import suite_of
from ppo_gym.envs.control.mix import ControlMix
from ppo_gym.envs.control.named_wrappers import NamedWrapper
from ppo_gym.envs.registration import (
    GYMNASIUM,
    OPEN_ENV,
    PETTING_ZOO,
    PETTING_ZOO_TEXT,
    is_text_env,
)
from ppo_gym.envs.user_code import import_location, name_of, names_code
from ppo_gym.errors import InputError, brief, excerpt, explain_batching_error, in_users_code
from ppo_gym.rollout.actions import Filler
from ppo_gym.rollout.arrays import foreign_leaf, like, to_numpy
from ppo_gym.rollout.tasks import TaskWeights
from ppo_gym.secrets import hidden

_LONGEST_CLOSE = 2  # seconds
_EXTRAS = {"box2d": "Box2D", "mujoco": "MuJoCo"}
OF_MAKE_VEC = {"num_envs", "vectorization_mode", "vector_kwargs", "wrappers"}


def find_spec(env_id: object) -> EnvSpec:
    """The registration of an id. `module:Id` or `file.py:Id` imports that first, and there a class
    or a function that makes the env may stand for its id. So it may in a script."""
    if callable(env_id):
        return _spec_of_factory(env_id)
    if not isinstance(env_id, str):
        raise InputError(
            f"{excerpt(env_id)} is no env's id. Give an id, or a function that makes one env, as "
            "in lambda: MyEnv(). Pass a vector env that you have built to PPO."
        )
    location, _, name = env_id.rpartition(":")
    if location:
        try:
            named = getattr(import_location(location), name, None)
        except (Exception, SystemExit) as error:
            raise InputError(
                f'Cannot import "{location}" for the env {name} ({brief(error)}). Install it, or '
                "run the command in its folder."
            ) from error
        is_class = isinstance(named, type) and issubclass(named, gym.Env | VectorEnv)
        if is_class or (callable(named) and find_highest_version(None, name) is None):
            return _spec_of_factory(cast(Any, named), name)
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


def _spec_of_factory(factory: Any, name: str | None = None) -> EnvSpec:
    name = name or re.sub(r"\W", "", name_of(factory))
    if "num_envs" in inspect.signature(factory).parameters:
        return EnvSpec(name, vector_entry_point=factory)

    def one_env(**kwargs: object) -> gym.Env:
        if not isinstance(env := factory(**kwargs), gym.Env):
            raise InputError(
                f"{name} gave {excerpt(env)}. Have it give one Gymnasium env, or take num_envs "
                "and give a vector env of so many."
            )
        return env

    return EnvSpec(name, cast(Any, factory if isinstance(factory, type) else one_env))


def make_envs(env: ControlEnvSettings | TextEnvSettings) -> VectorEnv:
    if env.tasks:
        return _mix(env)
    env_id, kwargs = env.env_id, env.for_make_vec()
    spec = find_spec(env_id)
    if is_text_env(spec) != isinstance(env, TextEnvSettings):
        raise InputError(f"{env_id} is another kind of env than the run was trained on.")
    _check_count(env.num_envs, spec, kwargs.get("vectorization_mode"))
    with _making(spec), _signals_for_workers(kwargs.get("vectorization_mode") == "async"):
        wrappers: Values = {"wrappers": _wrappers(kwargs)} if "wrappers" in kwargs else {}
        envs = gym.make_vec(spec, env.num_envs, **kwargs | wrappers)
    if callable(env_id):  # no command can make it again, and its name tells no envs apart
        envs.unwrapped.spec = None
        return envs
    if envs is not envs.unwrapped:  # its own vector wrappers come with it each time
        vars(envs)["is_of_its_spec"] = True
    if envs.spec and wrappers:
        envs.spec.kwargs["wrappers"] = list(kwargs["wrappers"])  # by name, to be recorded
    if envs.spec and ":" in env_id:  # the run must record the module, which a spec forgets
        location, _, name = env_id.rpartition(":")
        is_file = location.endswith(".py")
        envs.spec.id = (
            f"{os.path.abspath(os.path.expanduser(location))}:{name}" if is_file else env_id
        )
    return envs


def _mix(env: Any) -> VectorEnv:
    weights = TaskWeights({name: values[WEIGHT] for name, values in env.tasks.items()})

    def each() -> dict[str, Any]:
        with ExitStack() as on_failure:
            tasks = {}
            for name, own in env.by_task().items():
                with in_task(name):
                    tasks[name] = on_failure.enter_context(closing(make_envs(own)))
            on_failure.pop_all()
        return tasks

    if isinstance(env, ControlEnvSettings):
        return ControlMix(each, weights)
    from ppo_gym.envs.text.mix import TextMix  # a control run never imports transformers

    return TextMix(each(), weights)


@contextmanager
def in_task(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.add_note(f'That is in the task "{name}".')
        raise


def make_env(env_id: str, kwargs: Values) -> gym.Env:
    """A single env, from the arguments of a vector env."""
    spec = find_spec(env_id)
    with _making(spec):
        env = gym.make(spec, **{key: x for key, x in kwargs.items() if key not in OF_MAKE_VEC})
        for wrapper in _wrappers(kwargs):
            env = wrapper(env)
    return env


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


def try_a_step(env: ControlEnvSettings) -> None:
    """Many envs first use an argument when they step."""
    with probe(env) as envs:
        obs, _ = envs.reset(seed=0)
        try:
            envs.step(like(foreign_leaf(obs), Filler(envs, 0).drawn(to_numpy(obs))))
        except (ValueError, TypeError) as error:
            explain_batching_error(error)
            raise


@contextmanager
def probe(env: ControlEnvSettings) -> Iterator[VectorEnv]:
    """One env to try out, in this process. Its errors come as InputError."""
    mode = "sync" if env.vectorization_mode == "async" else env.vectorization_mode
    one = replace(env, num_envs=1, vectorization_mode=mode)
    if env.env_id == PETTING_ZOO:  # self-play takes an env for each seat
        one = replace(one, env_kwargs=(env.env_kwargs or {}) | {"opponent": "random"})
    with closing(make_envs(one)) as envs, _making(find_spec(env.env_id)):
        yield envs


def make_renderer(env: ControlEnvSettings | TextEnvSettings) -> gym.Env:
    """A single env that draws pictures."""
    if env.tasks:
        raise InputError("A mix of tasks cannot be filmed. Leave out --video.")
    env_id, kwargs = str(env.env_id), env.for_make_vec()
    spec = find_spec(env_id)
    refusal = InputError(f"{env_id} draws no pictures, so it cannot be filmed. Leave out --video.")
    if is_text_env(spec) or spec.entry_point is None:
        raise refusal
    with make_env(env_id, kwargs) as plain:
        if "rgb_array" not in plain.metadata.get("render_modes", ()):
            raise refusal
    return make_env(env_id, kwargs | {"render_mode": "rgb_array"})


def code_named(env_id: str, kwargs: Values) -> list[str]:
    """The files and modules that making this env would import, beyond its registered ones, and the
    servers that it would start or call."""
    wrappers = [x.location for x in _wrappers(kwargs) if not x.is_trusted]
    if ":" in env_id:
        return [env_id.rpartition(":")[0], *wrappers]
    spec = find_spec(env_id)
    names = [name for name, x in TextSettings.declared().items() if x.names == "code"]
    changed = [
        kwargs[name] for name in names if name in kwargs and kwargs[name] != spec.kwargs.get(name)
    ]
    code = [str(source).rpartition(":")[0] for source in _leaves(changed) if names_code(source)]
    if spec.id == GYMNASIUM:  # the env that it plays may name code in its turn
        code += code_named(str(kwargs["task"]), kwargs.get("env_kwargs") or {})
    elif spec.id in (PETTING_ZOO, PETTING_ZOO_TEXT) and names_code(kwargs.get("task")):
        code.append(kwargs["task"].rpartition(":")[0])
    # A stranger's run must not choose what is started here, or where the prompts are sent.
    servers = [*kwargs.get("mcp", ()), *[kwargs.get("task")] * (spec.id == OPEN_ENV)]
    return code + wrappers + [hidden(str(x)) for x in servers]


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
