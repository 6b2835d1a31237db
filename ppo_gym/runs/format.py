"""Reads a run's `config.json` of any version, as today's. docs/runs.md describes the format."""

import json
import os
from pathlib import Path
from types import UnionType

from ppo_gym import limits
from ppo_gym.config.fields import Values
from ppo_gym.errors import InputError, brief
from ppo_gym.runs.inputs import guess_location

FORMAT_VERSION = 2

# A setting that is added needs no new version. Its row here has the value that runs had without it.
_ADDED_TO_PPO: Values = {
    **dict.fromkeys(("stop_at_return", "dual_clip", "critic_lambda", "adaptive_lambda")),
    **{"recompute_advantages": False, "mask_truncated": False, "surrogate": "clip"},
    **{"warmup_iterations": 0, "refill_groups": 0, "weight_decay": 0.0, "reward_bound": None},
    **{"adam_epsilon": 1e-5, "critic_rate_factor": 1.0},
}
_ADDED_TO_MLP: Values = {"grids": False, "action_mask": False, "scale_actions": False}
_ADDED_TO_SUITES: dict[str, Values] = {  # among their env_kwargs
    "ppo_gym/ReasoningGym-v0": {"strict": False, "instruction": "", "held_out_share": 0},
    "ppo_gym/GEM-v0": {"strict": False, "instruction": "", "held_out_share": 0},
    "ppo_gym/TextArena-v0": {"held_out_share": 0},
}

Shape = type | UnionType | dict[str, "Shape"] | list["Shape"]
_PPO: dict[str, Shape] = {
    "ppo": dict,
    "policy_loss": str,
    "advantage": str,
    "env": {
        **{"id": str | None, "num_envs": int, "rebuildable": bool},
        **dict.fromkeys(("kwargs", "settings", "observation_space", "action_space"), dict),
    },
    "eval_env": dict | None,
    "agent": {"class": str},
}
_STAGE: dict[str, Shape] = {
    "stage": {"name": str, "model": str},
    "settings": dict,
    "data": {"data": str | None, "eval_data": str | int | float | None, "fingerprint": int},
}
_OPTIONAL: dict[str, Shape] = {
    "location": str | None,
    "inputs": [{"path": str, "size": int, "sha256": str}],
    "parent": {"run_dir": str, "iteration": int},
    "changes": [{"iteration": int, "setting": str, "from": object, "to": object}],
}


def read_config(run_dir: Path) -> Values:
    path = run_dir / "config.json"
    try:
        limits.DATA_FILE.check(path.stat().st_size, f"{path} has", "Restore it.")
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"{run_dir} is not a run: its config.json cannot be read ({brief(error)}). Name the "
            "folder that training printed."
        ) from error
    version = config.get("format_version") if isinstance(config, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{run_dir} has format version {version}, and this ppo-gym reads up to "
            f"{FORMAT_VERSION}. Upgrade ppo-gym."
        )
    if version not in (1, 2):
        raise InputError(
            f"{path} is damaged or was not written by ppo-gym. Name the folder that training "
            "printed."
        )
    optional = {name: shape for name, shape in _OPTIONAL.items() if name in config}
    _check_shape(config, (_STAGE if "stage" in config else _PPO) | optional, path)
    if version == 1:
        config = _from_version_1(config, run_dir)
    if "ppo" in config:
        config["ppo"] = _without_aliases(_ADDED_TO_PPO | config["ppo"], path)
        config["env"]["kwargs"] = _with_moved_modules(config["env"]["kwargs"])
        _add_suite_arguments(config["env"], path)
        settings = config["agent"].get("settings")
        if isinstance(settings, dict) and "log_std_init" in settings:  # MLPAgent, or a subclass
            config["agent"]["settings"] = _ADDED_TO_MLP | settings
    return config


def _without_aliases(ppo: Values, path: Path) -> Values:
    """Both releases stored the schedule and the critic's rate under two names each."""
    anneals, critic_rate = ppo.pop("anneal_lr", True), ppo.pop("critic_learning_rate", None)
    ppo["lr_schedule"] = ppo.get("lr_schedule") or ("linear" if anneals else "constant")
    if critic_rate and ppo.get("learning_rate"):
        _check_shape([critic_rate, ppo["learning_rate"]], [float], path, "critic_learning_rate")
        ppo["critic_rate_factor"] = critic_rate / ppo["learning_rate"]
    return ppo


def _add_suite_arguments(env: Values, path: Path) -> None:
    """Runs without a data_version had partial credit, bare questions and none held out."""
    settings = env["settings"]
    if env["id"] not in _ADDED_TO_SUITES or "data_version" in settings:
        return
    _check_shape(settings, {"task": str, "env_kwargs": dict | None, "max_turns": int}, path)
    given = settings["env_kwargs"] or {}
    if settings["task"].startswith("rg:"):  # GEM's own env took no other arguments
        own = {name: given[name] for name in given.keys() & {"name", "size", "seed"}}
        given = {"size": 500, "seed": 42} | own
        env["kwargs"]["max_turns"] = settings["max_turns"]
    settings["env_kwargs"] = env["kwargs"]["env_kwargs"] = _ADDED_TO_SUITES[env["id"]] | given


def _from_version_1(config: Values, run_dir: Path) -> Values:
    """It recorded neither where it was written, nor checksums of the files that it names."""
    location = guess_location(config, Path(os.path.abspath(run_dir)))
    return config | {"format_version": 2, "location": location, "inputs": []}


def _check_shape(value: object, shape: Shape, path: Path, name: str = "") -> None:
    if isinstance(shape, dict) and isinstance(value, dict) and shape.keys() <= value.keys():
        for key, part in shape.items():
            _check_shape(value[key], part, path, key)
    elif isinstance(shape, list) and isinstance(value, list):
        for item in value:
            _check_shape(item, shape[0], path, name)
    elif isinstance(shape, dict | list) or not isinstance(value, shape):
        if isinstance(shape, dict) and isinstance(value, dict):
            name = min(shape.keys() - value.keys())
        raise InputError(f'{path} is damaged at "{name}". Restore it, or train again.')


def _with_moved_modules(kwargs: Values) -> Values:
    text = json.dumps(kwargs)
    for old, new in {"wrappers:": ":", "games.": ".suites.", "puzzles:": ".text.puzzles:"}.items():
        text = text.replace(f'"ppo_gym.envs.{old}', f'"ppo_gym.envs{new}')
    return json.loads(text)
