"""What decides the result of a run, by name: to check a resume, to compare runs and to log them."""

import json
import os
import re
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ppo_gym.config.envs import TextEnvSettings
from ppo_gym.config.fields import Setting, Settings, Values
from ppo_gym.envs.registration import GYMNASIUM
from ppo_gym.runs.record import Record

_FINGERPRINTS = {  # what each is of, and the settings that name that
    "data_fingerprint": ("the rows of its data or eval_data have", "data", "eval_data"),
    "model_fingerprint": ("the model that it started from has", "model"),
    "frozen_weights": ("the model that it started from has", "model"),
    "base_fingerprint": ("the model that it started from has", "model"),
    "start_fingerprint": ("the model that it started from has", "model"),
    "revision": ("its model on the hub has",),
    "reward_fingerprints": ("its reward model has",),
    "training_fingerprint": ("its prompts have", "prompts"),
    "held_out_fingerprint": ("its held-out prompts have", "prompts", "eval_prompts"),
    "opponent_fingerprint": ("its opponent has", "opponent"),
    "teacher_fingerprint": ("its teacher has", "reference"),
    "rows_fingerprint": ("the rows of its prompts have", "prompts", "eval_prompts"),
}
_NOT_COMPARED = (
    *("custom.env", "custom.eval_envs"),  # the spec and the spaces say what can be said of them
    "built.agent.precision",  # it follows the device
)
_NOT_FOR_PEOPLE = re.compile(r"_space\.|fingerprint|frozen_weights|revision|\.kind$")
_MOST_ITEMS, _LONGEST_TEXT = 32, 2000  # of a setting: more is data


@dataclass(frozen=True)
class Difference:
    name: str  # as in `entries`
    then: object
    now: object
    resume: str  # as its `Setting` says

    @property
    def setting(self) -> str:
        return self.name.rpartition(".")[2]


def entries(record: Record) -> Values:
    """By dotted name, such as `ppo.gamma`. They hold no secret, and data only as a checksum."""
    stored = record.to_json()
    flat: Values = {}
    for part, settings in record.parts().items():
        flat |= _of_settings(settings, stored["spec"][part], part)
    flat |= _flattened({"built": stored["built"], "custom": record.custom}, "")
    if record.parent:
        flat["parent.run_dir"] = record.parent["run_dir"]
    return {name: value for name, value in flat.items() if name not in _NOT_COMPARED}


def _of_settings(settings: Settings, stored: Values, part: str) -> Values:
    flat: Values = {}
    for name, value in stored.items():
        declared = settings.declared().get(name, Setting(default=None))
        if declared.resume in ("incidental", "implied") or (part == "own" and value is None):
            continue
        if name == "tasks":
            for task, own in (value or {}).items():
                flat |= _of_settings(settings, own, f"{part}.tasks.{task}")
        elif declared.names == "data" and isinstance(value, list | tuple | dict):
            flat[f"{part}.{name}"] = _checksum(value)
        elif declared.is_mapping:
            flat |= _flattened(value or {}, f"{part}.{name}.")
        else:
            flat[f"{part}.{name}"] = list(value) if isinstance(value, tuple) else value
    return flat


def short_settings(record: Record) -> Values:
    """`entries` for people: under the names of their flags, and without what follows from them."""
    short: Values = {}
    for name, value in sorted(entries(record).items(), key=lambda x: not x[0].startswith("ppo.")):
        own = re.sub(r"^(built\.)?\w+\.(env_kwargs\.|settings\.)?", "", name)
        is_repeat = own in short and name.startswith(("agent.", "built."))  # as an agent's seed is
        if name.startswith("custom."):
            short[own] = value
        elif not (is_repeat or _NOT_FOR_PEOPLE.search(name) or name.startswith("parent.")):
            short[own if short.get(own, value) == value else name] = value
    if short.get("env_id") == GYMNASIUM:  # so that it compares with an MLP's run
        short["env_id"] = short.pop("task")
    if short.get("stop_at_return") is None:
        short.pop("stop_at_return", None)
    if record.parent:
        short["init_from"] = "{run_dir}, iteration {iteration}".format_map(record.parent)
    declared = [x for part in record.parts().values() for x in part.declared().values()]
    if changes := changes_in_words(record, [x.name for x in declared if x.resume == "tunable"]):
        short["changes"] = changes
    return short


def changes_in_words(record: Record, names: Collection[str]) -> str:
    """What resumes have done to those settings."""
    template = "{setting} was {from} until iteration {iteration}"
    return ", ".join(template.format_map(x) for x in record.changes if x["setting"] in names)


def differences(then: Record, now: Record) -> list[Difference]:
    """A fact that `then` was too old to record is no difference."""
    old, new = entries(then), entries(now)
    rules = {
        f"{part}.{name}": declared.resume
        for part, settings in now.parts().items()
        for name, declared in settings.declared().items()
    }
    skipped = list(then.assumed)
    for name, setting in (("advantage", "advantage"), ("policy_loss", "surrogate")):
        if name in then.custom:  # the script's function stands in for the setting
            skipped.append(f"ppo.{setting}")
    skipped += [f"ppo.{name}" for name in then.custom if name != "advantage"]  # a schedule
    if isinstance(now.parts().get("env"), TextEnvSettings):  # its length follows from the limits
        skipped += [name for name in old if name.startswith("built.env.observation_space")]
    names = dict.fromkeys([*old, *(name for name in new if not name.startswith("built."))])
    return [
        Difference(name, old.get(name), new.get(name), rules.get(_outside_task(name), "fixed"))
        for name in sorted(names, key=lambda name: not name.startswith("custom."))
        if name not in skipped
        and json.dumps(old.get(name)) != json.dumps(new.get(name))  # so that NaN equals itself
    ]


def _outside_task(name: str) -> str:
    return re.sub(r"^env\.tasks\.[\w-]+\.", "env.", name)


def what_changed(name: str, record: Record) -> str | None:
    """In words, if the entry `name` is a fingerprint."""
    if (fingerprint := _FINGERPRINTS.get(name.rpartition(".")[2])) is None:
        return None
    words, *keys = fingerprint
    sources = short_settings(record)
    files = [x for key in keys if isinstance(x := sources.get(key), str) and os.path.exists(x)]
    return f"{words} changed ({' or '.join(files)})" if files else f"{words} changed"


def _flattened(values: Values, prefix: str) -> Values:
    flat: Values = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        if _is_data(name, value):
            flat[name] = _checksum(value)
        elif isinstance(value, dict):
            flat |= _flattened(value, f"{name}.")
            if key == "spaces":  # the weights follow the order of a Dict's keys
                flat[name] = list(value)
        else:
            flat[name] = value
    return flat


def _is_data(name: str, value: object) -> bool:
    """Among the arguments that a script gave its env or its agent."""
    if "_space." in name or name in (
        "built.env.rewards",
        "built.env.tools",
        "built.env.end_tokens",
    ):
        return False
    if isinstance(value, list):
        return len(value) > _MOST_ITEMS or not all(isinstance(x, int | float) for x in value)
    if isinstance(value, dict):
        return len(value) > _MOST_ITEMS and name.count(".") > 1
    return isinstance(value, str) and len(value) > _LONGEST_TEXT


def _checksum(data: Any) -> str:
    checksum = zlib.crc32(json.dumps(data, sort_keys=True).encode())
    return f"data of length {len(data):,}, checksum {checksum:08x}"
