"""Describes a `PPO` for its `config.json`. One that a script built has the same spec as one that
`make` built, as far as its parts can be described."""

import json
import os
import platform
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from typing import TYPE_CHECKING, Any, cast

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from ppo_gym.algorithm.advantages import ESTIMATORS
from ppo_gym.algorithm.agent import AgentHooks
from ppo_gym.algorithm.losses import SURROGATES
from ppo_gym.algorithm.teacher import Teacher
from ppo_gym.config.agents import LanguageSettings, MLPSettings
from ppo_gym.config.envs import (
    WEIGHT,
    ChatSettings,
    ControlEnvSettings,
    TextEnvSettings,
    TextSettings,
    from_make_vec,
    of_task,
)
from ppo_gym.config.fields import Values
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.config.spec import RunSpec
from ppo_gym.config.stages import StageSettings
from ppo_gym.distributed import ranks
from ppo_gym.envs.registration import is_text_env
from ppo_gym.rollout.env import EnvHooks
from ppo_gym.runs.record import Record
from ppo_gym.runs.script_parts import describe_parts, recorded_name
from ppo_gym.spaces import space_to_json
from ppo_gym.training.env_versions import env_versions
from ppo_gym.version import __version__

if TYPE_CHECKING:
    from ppo_gym.ppo import PPO

_SOURCES = (
    "prompts",
    "eval_prompts",
    "reward",
    "dialogue",
    "program",
    "tools",
    "environment_factory",
)
_LIBRARIES = ("torch", "gymnasium", "numpy", "transformers")


def describe_run(ppo: "PPO", callbacks: Sequence[object] = ()) -> Record:
    custom: dict[str, str] = {}
    env, agent = _env_settings(ppo.envs, custom), _agent_settings(ppo.agent, custom)
    if ppo.eval_envs is not None:
        env = replace(env, num_eval_envs=ppo.eval_envs.num_envs)
        if not _follow_from(ppo.eval_envs, ppo.envs):
            custom["eval_envs"] = recorded_name(ppo.eval_envs)
    of_env = {
        "observation_space": space_to_json(ppo.envs.single_observation_space),
        "action_space": space_to_json(ppo.envs.single_action_space),
        **EnvHooks.of(ppo.envs.unwrapped).describe(),
    }
    built = {"env": of_env, "agent": AgentHooks.of(ppo.agent).describe()}
    hooks: Values = {"bonus": ppo.bonus, "auxiliary_loss": ppo.auxiliary_loss}
    hooks |= {"optimizer": ppo.new_optimizer, **ppo.config.schedules()}
    custom |= {name: recorded_name(x) for name, x in hooks.items() if x is not None}
    if isinstance(ppo.reference, Teacher):
        built["reference"] = ppo.reference.describe()
        custom["reference"] = recorded_name(ppo.reference.agent)
    record = new_record(RunSpec(env, agent, _with_functions(ppo, custom), ppo.named), built)
    named = ppo.named.given() | {"advantage": ppo.named.estimator}
    record.custom = {part: name for part, name in custom.items() if not named.get(part)}
    record.parent = ppo.parent
    record.versions |= env_versions(ppo.envs)
    record.script_parts = describe_parts(
        agent=ppo.agent,
        policy_loss=ppo.policy_loss,
        advantage=ppo.advantage,
        envs=ppo.envs,
        eval_envs=ppo.eval_envs,
        callbacks=callbacks,
        **hooks,
    )
    return record


def new_record(spec: RunSpec | StageSettings, built: dict[str, Values]) -> Record:
    """With the versions of the code that runs."""
    versions = {"ppo-gym": __version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in _LIBRARIES}
    return Record(
        spec=spec,
        built=json.loads(json.dumps(built, default=_name_of, skipkeys=True)),
        ranks=ranks.world_size(),
        versions=versions,
        git_commit=_git_commit(),
    )


def _with_functions(ppo: "PPO", custom: dict[str, str]) -> PPOConfig:
    """A built-in function counts as the setting that names it. A schedule is recorded as a custom
    part, and its setting as the plain default."""
    named: Values = {name: PPOConfig.defaults()[name] for name in ppo.config.schedules()}
    if "kl_coef" in named:  # it has kept a reference
        named["log_kl"] = True
    for argument, setting, built_in in (
        ("advantage", "advantage", ESTIMATORS),
        ("policy_loss", "surrogate", SURROGATES),
    ):
        function = getattr(ppo, argument)
        if names := [name for name, x in built_in.items() if x is function]:
            named[setting] = names[0]
        else:
            custom[argument] = recorded_name(function)
    return replace(ppo.config, **named)


def _agent_settings(agent: Any, custom: dict[str, str]) -> MLPSettings | LanguageSettings | None:
    settings = getattr(agent, "settings", None)
    if not isinstance(settings, MLPSettings | LanguageSettings):
        settings = None
    if settings is None or not type(agent).__module__.startswith("ppo_gym.agents."):
        custom["agent"] = recorded_name(agent)
    return settings


def _env_settings(envs: VectorEnv, custom: dict[str, str]) -> ControlEnvSettings | TextEnvSettings:
    if (weights := EnvHooks.of(envs.unwrapped).task_weights) is not None:
        each = {k: _env_settings(x, custom) for k, x in cast(Any, envs.unwrapped).tasks.items()}
        tasks = {name: {WEIGHT: weights[name]} | of_task(x) for name, x in each.items()}
        if envs is not envs.unwrapped:
            custom["env"] = recorded_name(envs)
        kind = type(next(iter(each.values())))
        # A chat with the run keeps the settings on which its tasks agree.
        first, *others = (ChatSettings.among(x) for x in tasks.values())
        agreed = {k: x for k, x in first.items() if all(other[k] == x for other in others)}
        return kind.of(
            kind.defaults()
            | agreed
            | {"env_id": "+".join(tasks), "num_envs": envs.num_envs, "tasks": tasks}
        )
    spec = envs.unwrapped.spec
    if not isinstance(spec, EnvSpec):  # EnvPool has one of its own kind
        spec = None
    text = getattr(envs.unwrapped, "settings", None)
    is_text = isinstance(text, TextSettings)
    if isinstance(text, TextSettings):
        # Only a spec's envs are made again, so a script's data is not copied into other runs.
        unnamed = _SOURCES if spec is None else ()
        values = {name: x for name, x in text.given().items() if name not in unnamed}
    else:
        values = {
            name: x for name, x in (spec.kwargs if spec else {}).items() if name != "num_envs"
        }
    # A spec knows nothing of vector wrappers, and JSON cannot hold a function.
    is_whole = envs is envs.unwrapped or vars(envs).get("is_of_its_spec")
    if not (spec and is_whole and is_plain(values) and is_text == is_text_env(spec)):
        custom["env"] = recorded_name(envs)
    values = {name: x if is_plain(x) else _name_of(x) for name, x in values.items()}
    values = json.loads(json.dumps(values, default=_name_of))
    which: Values = {"env_id": spec and spec.id, "num_envs": envs.num_envs}
    if is_text:
        return TextEnvSettings(**values | {"trust_code": False}, **which)
    return ControlEnvSettings(**from_make_vec(values), **which)


def _follow_from(eval_envs: VectorEnv, envs: VectorEnv) -> bool:
    """Whether a command can make them again: as `envs.held_out()`, or as more of the same."""
    if EnvHooks.of(envs).held_out:
        return EnvHooks.of(eval_envs).held_out_of is envs
    ours: dict[str, str] = {}
    theirs: dict[str, str] = {}
    same = replace(_env_settings(eval_envs, ours), num_envs=envs.num_envs)
    return same == _env_settings(envs, theirs) and ours.keys() == theirs.keys()


def is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, str | int | float | os.PathLike)


def _name_of(value: object) -> str:
    return os.path.abspath(value) if isinstance(value, os.PathLike) else recorded_name(value)


def _git_commit() -> str | None:
    """The commit of the working directory's repository, which holds the user's experiment."""
    try:
        git = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True)
    except OSError:
        return None
    return git.stdout.strip() if git.returncode == 0 else None
