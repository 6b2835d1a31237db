"""A run's `config.json`: its spec, and what building that showed. docs/api.md has the format."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from gymnasium import Space
from pydantic import TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from ppo_gym import limits
from ppo_gym.config.agents import LanguageSettings, MLPSettings
from ppo_gym.config.envs import ControlEnvSettings, TextEnvSettings
from ppo_gym.config.fields import Settings, Values
from ppo_gym.config.own import OwnSettings
from ppo_gym.config.ppo import PPOConfig
from ppo_gym.config.spec import RunSpec
from ppo_gym.config.stages import STAGES
from ppo_gym.errors import InputError, brief, excerpt, name_and_flag
from ppo_gym.runs import inputs, migrations
from ppo_gym.runs.paths import STAGE_RUN
from ppo_gym.secrets import redacted
from ppo_gym.spaces import space_from_json
from ppo_gym.writing import user_path

_KINDS: dict[str, dict[str, type[Settings]]] = {  # of each part of a spec
    "env": {"control": ControlEnvSettings, "text": TextEnvSettings},
    "agent": {"mlp": MLPSettings, "language": LanguageSettings},
    "ppo": {"ppo": PPOConfig},
    "own": {"own": OwnSettings},
    "stage": dict(STAGES),
}


class Parent(TypedDict):
    run_dir: str
    iteration: int
    steps: int


class Input(TypedDict):
    path: str
    size: int
    sha256: str


Change = TypedDict("Change", {"iteration": int, "setting": str, "from": Any, "to": Any})


@with_config(strict=True)
@dataclass(kw_only=True)
class Record:
    spec: Any
    """A `RunSpec`, or the settings of a supervised stage."""
    built: dict[str, Values]
    """By part: what only the built one could tell, such as its spaces and its fingerprints."""
    custom: dict[str, str] = field(default_factory=dict)
    """By part: the name of one that a script made, and that the spec cannot make again."""
    script_parts: Values | None = None
    """Checksums of a script's own code, by which `compare` tells its runs apart."""
    ranks: int = 1
    parent: Parent | None = None
    changes: list[Change] = field(default_factory=list)
    """What resumes have changed."""
    location: str | None = None
    inputs: list[Input] = field(default_factory=list)
    """The files outside the run that its spec names."""
    versions: dict[str, str] = field(default_factory=dict)
    git_commit: str | None = None
    assumed: list[str] = field(default_factory=list)
    """Settings that an older format did not record. A resume does not compare them."""

    def parts(self) -> dict[str, Settings]:
        return self.spec.parts() if isinstance(self.spec, RunSpec) else {"stage": self.spec}

    def space(self, kind: Literal["observation", "action"]) -> Space:
        return space_from_json(self.built["env"][f"{kind}_space"])

    def to_json(self) -> Values:
        """Without secrets."""
        spec = {name: _part_to_json(name, part) for name, part in self.parts().items()}
        built = {name: _facts_to_json(facts) for name, facts in self.built.items()}
        own = {name: value for name, value in vars(self).items() if name != "assumed"}
        return {"format_version": migrations.FORMAT_VERSION, **own, "spec": spec, "built": built}


def read_record(run_dir: Path, follow_move: bool = True) -> Record:
    """Of any version, as today's. If the run was moved, `follow_move` looks for its files too."""
    path = run_dir / "config.json"
    try:
        limits.DATA_FILE.check(path.stat().st_size, f"{path} has", "Restore it.")
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        if seeds := sorted(run_dir.glob("seed*/config.json")):
            raise InputError(
                f"{run_dir} is not a run, and holds one for each seed. Name one, such as "
                f"{seeds[0].parent}, or use ppo-gym compare."
            ) from error
        raise InputError(
            f"{run_dir} is not a run: its config.json cannot be read ({brief(error)}). Name the "
            "folder that training printed."
        ) from error
    migrations.check_version(stored, path)
    with reading(run_dir, blames_input=True):
        stored = migrations.migrated_record(stored, run_dir)
        if follow_move:
            stored = inputs.relocated(stored, run_dir)
        spec = _spec_from_json(stored["spec"])
        record = _validator().validate_json(json.dumps(stored | {"spec": None}))
        record.spec = spec
        for part in record.parts().keys() - {"ppo", "own"}:
            _facts_to_json(record.built[part])  # so that no message shows an old run's secrets
    return record


def run_path(run_dir: str | os.PathLike) -> Path:
    """A stage keeps its run inside its model's folder."""
    path = user_path(run_dir)
    return path / STAGE_RUN if (path / STAGE_RUN / "config.json").is_file() else path


def read_parent(source: str | os.PathLike) -> tuple[Path, str, Record]:
    """The run that `init_from` names, and which checkpoint. A run's folder stands for its last."""
    path, checkpoint = user_path(source), "last"
    if path.parent.name == "checkpoints" and path.name.isdecimal():
        path, checkpoint = path.parent.parent, path.name
    record = read_record(run_path(path))
    if not isinstance(record.spec, RunSpec):
        raise InputError(f"{source} is no PPO run. To start from its model, name it with --model.")
    return path, checkpoint, record


def check_same_policy(run_dir: Path, record: Record, settings: Values) -> None:
    """`settings` are those of an agent that is to take the run's weights."""
    agent = record.spec.agent
    for name, then in (agent.given() if agent else {}).items():
        if agent.declared()[name].shapes_policy and settings.get(name, then) != then:
            raise InputError(
                f"{run_dir} was trained with {name_and_flag(name)} = {excerpt(then)}, and with "
                f"{excerpt(settings[name])} its weights would be another policy. To use them, "
                "keep that setting."
            )


@contextmanager
def reading(run_dir: Path, blames_input: bool = False) -> Iterator[None]:
    """Around code that takes a record apart: a missing or odd entry is bad input. With
    `blames_input`, so is a setting that its own class refuses."""
    odd = LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError
    try:
        yield
    except odd as error:
        if isinstance(error, InputError) and not blames_input:
            raise
        raise InputError(
            f"{run_dir / 'config.json'} is damaged ({_cause(error)}). Restore it, or train again."
        ) from error


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return f'at "{".".join(map(str, error.errors()[0]["loc"]))}"'
    return str(error).rstrip(".") if isinstance(error, InputError) else brief(error)


@cache
def _validator() -> TypeAdapter[Record]:
    return TypeAdapter(Record)


def _spec_from_json(stored: Values) -> RunSpec | Settings:
    """A setting that is newer than the run takes its plain default."""
    parts: Values = {}
    for part, values in stored.items():
        kind = _KINDS[part][values["kind"]]
        defaults = {x.name: x.default for x in kind.declared().values() if not x.alias_of}
        parts[part] = kind.of(defaults | {k: x for k, x in values.items() if k != "kind"})
    own = replace(
        parts.get("own", OwnSettings()), trust_code=False
    )  # that is never a run's to give
    return parts.get("stage") or RunSpec(parts["env"], parts.get("agent"), parts["ppo"], own)


def _part_to_json(part: str, settings: Settings) -> Values:
    [kind] = [name for name, kind in _KINDS[part].items() if type(settings) is kind]
    return {"kind": kind} | _values_to_json(settings)


def _values_to_json(settings: Any) -> Values:
    stored: Values = {}
    for name, value in settings.given().items():
        declared = settings.declared()[name]
        value = os.path.abspath(value) if isinstance(value, os.PathLike) else value
        if name == "tasks" and value:
            each = {task: _values_to_json(x) for task, x in settings.by_task().items()}
            stored[name] = {
                task: {k: each[task].get(k, x) for k, x in value[task].items()} for task in value
            }
        elif not declared.alias_of:
            stored[name] = value if declared.verbatim else redacted(value, (name,))
    return stored


def _facts_to_json(facts: Values) -> Values:
    """The keys of a space are no names of secrets."""
    return facts | redacted({name: x for name, x in facts.items() if not name.endswith("_space")})
