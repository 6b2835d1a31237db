"""Reads a run's `config.json`, and tells which of its entries decide what is learned."""

import json
import re
from pathlib import Path

from ppo_gym.errors import InputError, brief
from ppo_gym.settings import Values, name_and_flag

FORMAT_VERSION = 1
_SECTIONS = {"ppo": ("ppo", "env", "agent"), "supervised": ("stage", "settings", "data")}
# They change where and how a run is trained and watched, and not what it learns.
INCIDENTAL = (
    *("device", "shard", "num_threads", "micro_batch_size", "fast_paths", "quiet", "log_to"),
    *("eval_every", "checkpoint_every", "keep_checkpoints"),
)
# They say when a run ends, so any resume may change them.
ENDS = ("total_timesteps", "num_iterations", "epochs", "stop_at_return")
# They change what is learned from here on, and leave the meaning of all that is saved.
CHANGEABLE = (
    *("learning_rate", "anneal_lr", "max_grad_norm", "update_epochs", "num_minibatches"),
    *("kl_coef", "adaptive_kl", "target_kl", "ent_coef", "vf_coef"),
    *("clip_coef", "clip_coef_high", "clip_vloss", "gae_lambda", "norm_adv"),
)
_NOT_SETTINGS = {
    *("format_version", "versions", "git_commit", "eval_env", "env.rebuildable", "ranks"),
    *("run_dir", "out", "init_from", "parent.iteration", "parent.steps", "changes"),
    *("agent.precision", "reward_device", *INCIDENTAL),
}
_SECTION = re.compile(r"^(ppo|settings|env|agent)\.(settings\.|kwargs\.)?")
_SHORT_NAMES = {"env.id": "env_id", "parent.run_dir": "init_from"}
_OWN_SECTION = re.compile(r"^(ppo|settings)\.|^(env|agent)\.\w+\.(?=reward_device|fast_paths)")


def read_config(run_dir: Path) -> Values:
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


def settings_of(config: Values, prefix: str = "") -> Values:
    """What decides the result, by dotted name."""
    flat: Values = {}
    for key, value in config.items():
        name = prefix + key
        if own_name(name) not in _NOT_SETTINGS:
            flat |= settings_of(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def short_settings(config: Values) -> Values:
    """`settings_of`, for people: under the names of their flags, and without what follows."""
    short: Values = {}
    for name, value in settings_of(config).items():
        if name in ("advantage", "policy_loss") and str(value).startswith("ppo_gym."):
            value = value.rpartition(".")[2]
        if not re.search(r"_space\.|fingerprint|frozen_weights", name):
            own = _SHORT_NAMES.get(name) or _SECTION.sub("", name)
            if own != "seed" or name.startswith("ppo.") or "seed" not in short:
                short[own if short.get(own, value) == value else name] = value
    if short.get("stop_at_return") is None:  # a run from before that setting is alike
        short.pop("stop_at_return", None)
    if "init_from" in short:
        short["init_from"] += f", iteration {config['parent']['iteration']}"
    changes = [x for x in config.get("changes", ()) if x["setting"] in CHANGEABLE]
    if changes:
        template = "{setting} was {from} until iteration {iteration}"
        short["changes"] = ", ".join(map(template.format_map, changes))
    return short


def differences(then: Values, now: Values) -> dict[str, tuple[object, object]]:
    """Among what decides the result. A setting that a later release added is no difference."""
    old, new = settings_of(then), settings_of(now)
    added = [x for x in new if x.startswith(("env.kwargs.", "parent.", "ppo.stop_at_return"))]
    return {
        name: (old.get(name), new.get(name))
        for name in (*old, *added)
        if json.dumps(old.get(name)) != json.dumps(new.get(name))  # so that NaN equals itself
    }


def check_may_change(setting: str) -> None:
    if setting not in (*ENDS, *CHANGEABLE, *INCIDENTAL):
        raise InputError(
            f"A resumed run keeps its {name_and_flag(setting)}. To change that, start a new run "
            "from this one with init_from (--init-from)."
        )


def own_name(name: str) -> str:
    """A dotted name as the setting is called, if it is one of the trainer's."""
    return _OWN_SECTION.sub("", name)
