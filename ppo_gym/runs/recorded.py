"""Tells which entries of a run's `config.json` decide what is learned."""

import json
import os
import re
import zlib

from ppo_gym.config.fields import Values
from ppo_gym.errors import InputError, name_and_flag
from ppo_gym.secrets import redacted

# Of a text env: how its rewards and dialogues are called.
OF_CALLS = ("call_timeout", "call_retries", "on_call_failure")
# They change where and how a run is trained and watched, and not what it learns.
INCIDENTAL = (
    *("device", "shard", "num_threads", "micro_batch_size", "fast_paths", "quiet", "log_to"),
    *("eval_every", "checkpoint_every", "keep_checkpoints", *OF_CALLS),
)
# They say when a run ends, so any resume may change them.
ENDS = ("total_timesteps", "num_iterations", "epochs", "stop_at_return")
# They change what is learned from here on, and leave the meaning of all that is saved.
CHANGEABLE = (
    *("learning_rate", "anneal_lr", "max_grad_norm", "update_epochs", "num_minibatches"),
    *("kl_coef", "adaptive_kl", "target_kl", "ent_coef", "vf_coef"),
    *("clip_coef", "clip_coef_high", "clip_vloss", "gae_lambda", "norm_adv"),
    *("lr_schedule", "warmup_iterations", "weight_decay", "adam_epsilon", "dual_clip"),
    *("critic_learning_rate", "critic_rate_factor", "critic_lambda", "adaptive_lambda"),
    *("recompute_advantages", "refill_groups", "mask_truncated"),
)
_NOT_SETTINGS = {
    *("format_version", "versions", "git_commit", "eval_env", "env.rebuildable", "ranks"),
    *("run_dir", "out", "init_from", "parent.iteration", "parent.steps", "changes"),
    *("location", "inputs", "parts"),
    # Other entries say what these came to.
    *("agent.settings.revision", "revision", "env.kwargs.end_tokens", "env.kwargs.tokenizer"),
    *("env.kwargs.trust_code", "env.kwargs.data_version", "env.settings.data_version"),
    *("agent.precision", "reward_device", *INCIDENTAL),
}
_FINGERPRINTS = {  # what each is of, and the settings that name that
    "fingerprint": ("the rows of its data or eval_data have", "data.data", "data.eval_data"),
    "model_fingerprint": ("the model that it started from has", "stage.model"),
    "frozen_weights": ("the model that it started from has", "model"),
    "base_fingerprint": ("the model that it started from has", "model", "stage.model"),
    "start_fingerprint": ("the model that it started from has", "model"),
    "commit": ("its model on the hub has",),
    "reward_fingerprints": ("its reward model has",),
    "training_fingerprint": ("its prompts have", "prompts"),
    "held_out_fingerprint": ("its held-out prompts have", "prompts", "eval_prompts"),
    "rows_fingerprint": ("the rows of its prompts have", "prompts", "eval_prompts"),
}
# The model reads these, so they are no credentials, whatever they look like.
READ_BY_MODEL = (
    *("prompts", "eval_prompts", "system_prompt", "chat_template_kwargs"),
    *("choices", "stop_strings", "response_template"),
)
# Lists of text that are settings. Any other is a script's data.
_LISTS_OF_NAMES = ("wrappers", "reward", "rewards", "tools", "choices", "stop_strings")
_MOST_ITEMS, _LONGEST_TEXT = 32, 2000  # of a setting: more is data
_SECTION = re.compile(r"^(ppo|settings|env|agent)\.(settings\.|kwargs\.)?")
_PLAYED_IN_TEXT = "ppo_gym/Gymnasium-v0"
_SHORT_NAMES = {"env.id": "env_id", "parent.run_dir": "init_from"}
_OWN_SECTION = re.compile(
    rf"^(ppo|settings)\.|^(env|agent)\.\w+\.(?=reward_device|fast_paths|{'|'.join(OF_CALLS)})"
)


def without_secrets(config: Values) -> Values:
    """They can stand wherever a user's own arguments do: with the env, and with the agent."""

    def cleaned(section: Values) -> Values:
        return section | redacted({k: x for k, x in section.items() if k not in READ_BY_MODEL})

    config = dict(config)
    for part in config.keys() & {"env", "agent"}:
        config[part] = entries = dict(config[part])
        for name, value in entries.items():
            if name in ("kwargs", "settings") and isinstance(value, dict):
                entries[name] = cleaned(value)
            elif not name.endswith("_space"):
                entries |= redacted({name: value})
    return config


def settings_of(config: Values) -> Values:
    """What decides the result, by dotted name. It holds no secret, and no data."""
    return _flattened(without_secrets(config), "")


def _flattened(values: Values, prefix: str) -> Values:
    flat: Values = {}
    for key, value in values.items():
        name = prefix + key
        if own_name(name) in _NOT_SETTINGS:
            continue
        if _is_data(name, value):
            checksum = zlib.crc32(json.dumps(value, sort_keys=True).encode())
            flat[name] = f"data of length {len(value):,}, checksum {checksum:08x}"
        elif isinstance(value, dict):
            flat |= _flattened(value, f"{name}.")
            if key == "spaces":  # the weights follow the order of a Dict's keys
                flat[name] = list(value)
        else:
            flat[name] = value
    return flat


def _is_data(name: str, value: object) -> bool:
    """Among the arguments that a script gave its env or its agent."""
    if not re.match(r"(env|agent)\.(kwargs|settings)\.", name):
        return False
    if name.split(".", 2)[2] in (*_LISTS_OF_NAMES, "system_prompt"):
        return False
    if isinstance(value, list):
        return len(value) > _MOST_ITEMS or not all(isinstance(x, int | float) for x in value)
    if isinstance(value, dict):
        return len(value) > _MOST_ITEMS or name.endswith((".prompts", ".eval_prompts"))
    return isinstance(value, str) and len(value) > _LONGEST_TEXT


def short_settings(config: Values) -> Values:
    """`settings_of`, for people: under the names of their flags, and without what follows."""
    short: Values = {}
    for name, value in settings_of(config).items():
        if name in ("advantage", "policy_loss") and str(value).startswith("ppo_gym."):
            value = value.rpartition(".")[2]
        if not re.search(r"_space\.|fingerprint|frozen_weights|commit", name):
            own = _SHORT_NAMES.get(name) or _SECTION.sub("", name)
            if own != "seed" or name.startswith("ppo.") or "seed" not in short:
                short[own if short.get(own, value) == value else name] = value
    if short.get("env_id") == _PLAYED_IN_TEXT:  # so that it compares with an MLP's run
        short["env_id"] = short.pop("task")
    if short.get("stop_at_return") is None:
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
    for name in ("ppo.advantage", "ppo.surrogate"):  # the functions' names say what they came to
        old.pop(name, None)
    added = [x for x in new if x.startswith(("env.kwargs.", "parent."))]
    added = [x for x in added if x != "env.kwargs.env_kwargs.action_mask"]  # a game's, once unset
    return {
        name: (old.get(name), new.get(name))
        for name in (*old, *added)
        if json.dumps(old.get(name)) != json.dumps(new.get(name))  # so that NaN equals itself
    }


def has_same_base(then: Values, now: Values) -> bool:
    """Whether two agents have equal frozen weights. The first two releases checked a sample."""
    name = "base_fingerprint" if "base_fingerprint" in then else "frozen_weights"
    return then.get(name) == now.get(name)


def what_changed(name: str, config: Values) -> str | None:
    """In words, if the entry `name` is a fingerprint."""
    if (fingerprint := _FINGERPRINTS.get(name.rpartition(".")[2])) is None:
        return None
    words, *keys = fingerprint
    sources = short_settings(config)
    files = [x for key in keys if isinstance(x := sources.get(key), str) and os.path.exists(x)]
    return f"{words} changed ({' or '.join(files)})" if files else f"{words} changed"


def check_may_change(setting: str) -> None:
    if setting not in (*ENDS, *CHANGEABLE, *INCIDENTAL):
        raise InputError(
            f"A resumed run keeps its {name_and_flag(setting)}. To change that, start a new run "
            "from this one with init_from (--init-from)."
        )


def own_name(name: str) -> str:
    """A dotted name as the setting is called, if it is one of the trainer's."""
    return _OWN_SECTION.sub("", name)
