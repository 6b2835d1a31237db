"""Reads a run's `config.json`, and tells which of its entries decide what is learned."""

import json
import re
from pathlib import Path
from typing import Any

from ppo_gym.errors import InputError, brief

FORMAT_VERSION = 1
_SECTIONS = {"ppo": ("ppo", "env", "agent"), "supervised": ("stage", "settings", "data")}
# They change where and how a run is watched, and leave what it learns alone.
_INCIDENTAL = {
    *("format_version", "versions", "git_commit", "eval_env", "env.rebuildable"),
    *("run_dir", "out", "quiet", "device", "num_threads", "micro_batch_size"),
    *("eval_every", "checkpoint_every", "keep_checkpoints", "agent.precision"),
    *("shard", "ranks", "env.settings.reward_device", "env.kwargs.reward_device"),
}
_SECTION = re.compile(r"^(ppo|settings|env|agent)\.(settings\.|kwargs\.)?")
_BUDGETS = {"total_timesteps", "num_iterations", "epochs"}


def read_config(run_dir: Path) -> dict[str, Any]:
    try:
        config = json.loads((run_dir / "config.json").read_bytes())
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
    if version != 1 or not any(
        all(isinstance(config.get(name), dict) for name in names) for names in _SECTIONS.values()
    ):
        raise InputError(
            f"{run_dir / 'config.json'} is damaged or was not written by ppo-gym. Name the "
            "folder that training printed."
        )
    return config


def settings_of(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """What decides the result, by dotted name."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        name = prefix + key
        if name not in _INCIDENTAL and _own_name(name) not in _INCIDENTAL:
            flat |= settings_of(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def short_settings(config: dict[str, Any]) -> dict[str, Any]:
    """`settings_of`, for people: under the names of their flags, and without what follows."""
    short: dict[str, Any] = {}
    for name, value in settings_of(config).items():
        if name in ("advantage", "policy_loss") and str(value).startswith("ppo_gym."):
            value = value.rpartition(".")[2]
        if not re.search(r"_space\.|fingerprint|frozen_weights", name):
            own = "env_id" if name == "env.id" else _SECTION.sub("", name)
            if own != "seed" or name.startswith("ppo.") or "seed" not in short:
                short[own if short.get(own, value) == value else name] = value
    return short


def changes_to_training(then: dict[str, Any], now: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """What differs, budgets aside. A setting that a later release added is no difference."""
    old, new = settings_of(then), settings_of(now)
    added = {name for name in new.keys() - old.keys() if name.startswith("env.kwargs.")}
    return {
        name: (old.get(name), new.get(name))
        for name in (*old, *sorted(added))
        # As JSON, so that NaN equals itself.
        if json.dumps(old.get(name)) != json.dumps(new.get(name))
        and _own_name(name) not in _BUDGETS
    }


def _own_name(name: str) -> str:
    return name.removeprefix("ppo.").removeprefix("settings.")
