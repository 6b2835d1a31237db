"""The contents of `config.json`: every resolved setting, and what is needed to rebuild the run."""

import json
import os
import platform
import subprocess
from collections.abc import Sequence
from importlib import metadata

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from ppo_gym.algorithm.agent import AgentHooks
from ppo_gym.config.fields import Values
from ppo_gym.config.ppo import ALIASES
from ppo_gym.distributed import ranks
from ppo_gym.rollout.env import EnvHooks
from ppo_gym.runs.names import recorded_name
from ppo_gym.runs.recorded import without_secrets
from ppo_gym.runs.script_parts import describe_parts
from ppo_gym.runs.spaces import space_to_json
from ppo_gym.training.trainer import Trainer
from ppo_gym.version import __version__

_LIBRARIES = ("torch", "gymnasium", "numpy", "transformers")


def describe_run(ppo: Trainer, callbacks: Sequence[object] = ()) -> Values:
    agent = ppo.agent
    description: Values = {
        "ppo": {name: x for name, x in vars(ppo.config).items() if name not in ALIASES},
        "ranks": ranks.world_size(),
        "policy_loss": ppo.policy_loss,
        "advantage": ppo.advantage,
        "env": _describe_envs(ppo.envs),
        "eval_env": ppo.eval_envs and _describe_eval_envs(ppo.eval_envs, ppo.envs),
        "agent": {"class": type(agent), **AgentHooks.of(agent).describe()},
        "parts": describe_parts(
            agent=agent,
            policy_loss=ppo.policy_loss,
            advantage=ppo.advantage,
            envs=ppo.envs,
            eval_envs=ppo.eval_envs,
            callbacks=callbacks,
        ),
    }
    if ppo.parent:
        description["parent"] = ppo.parent
    return with_provenance(description)


def with_provenance(description: Values) -> Values:
    """As plain JSON without secrets, with the versions of the code that ran."""
    description = description | {
        "versions": {
            "ppo-gym": __version__,
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in _LIBRARIES},
        },
        "git_commit": _git_commit(),
    }
    return without_secrets(json.loads(json.dumps(description, default=_name_of, skipkeys=True)))


def _describe_envs(envs: VectorEnv) -> Values:
    spec = envs.unwrapped.spec
    if not isinstance(spec, EnvSpec):  # EnvPool has one of its own kind
        spec = None
    kwargs = dict(spec.kwargs) if spec else {}
    kwargs.pop("num_envs", None)
    plain = _is_plain(kwargs)
    return {
        "id": spec.id if spec else None,
        "num_envs": envs.num_envs,
        "kwargs": {
            key: value if _is_plain(value) else _name_of(value) for key, value in kwargs.items()
        },
        # A spec knows nothing of vector wrappers, and JSON cannot hold a function.
        "rebuildable": spec is not None and envs is envs.unwrapped and plain,
        "settings": EnvHooks.of(envs.unwrapped).describe(),
        "observation_space": space_to_json(envs.single_observation_space),
        "action_space": space_to_json(envs.single_action_space),
    }


def _describe_eval_envs(eval_envs: VectorEnv, envs: VectorEnv) -> Values:
    """Whether a command can make them again: as `envs.held_out()`, or as more of the same."""
    ours, theirs = _describe_envs(eval_envs), _describe_envs(envs)
    alike = all(ours[key] == theirs[key] for key in ("id", "kwargs", "rebuildable"))
    is_held_out = EnvHooks.of(eval_envs).held_out_of is envs
    follows = is_held_out if EnvHooks.of(envs).held_out else alike
    return {"num_envs": eval_envs.num_envs, "follows_from_env": follows}


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float | os.PathLike)


def _name_of(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    return recorded_name(value)


def _git_commit() -> str | None:
    """The commit of the working directory's repository, which holds the user's experiment."""
    try:
        git = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True)
    except OSError:
        return None
    return git.stdout.strip() if git.returncode == 0 else None
