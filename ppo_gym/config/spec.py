"""Every setting of a run, by one flat name: a flag, a keyword of `make` and a key of a file."""

import os
from collections.abc import Mapping
from dataclasses import Field, dataclass, fields
from pathlib import Path
from typing import Literal

from ppo_gym.config.agents import LanguageSettings, MLPSettings
from ppo_gym.config.envs import TextSettings
from ppo_gym.config.fields import KEYS_AND_VALUES, Settings, Values, checked_setting, setting
from ppo_gym.config.layers import with_config_file
from ppo_gym.config.ppo import PPOConfig, merge_layers
from ppo_gym.config.recipes import RecipeName


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """Which runs to make."""

    env_id: str | None = None
    """A Gymnasium id, or module:Id or file.py:Id to import what registers it, or file.py:Class."""
    preset: str | None = None
    """Start from another env's preset, or from "cleanrl", or from "none"."""
    recipe: RecipeName | None = None
    """A published algorithm: a few settings that override the preset, and that flags override."""
    num_envs: int = setting(4, at_least=1)
    """Environments that are stepped together."""
    seed: tuple[int, ...] = setting((1,), at_least=0, below=2**63)
    """Fixes the first weights, the episodes, the actions and the minibatches. Several seeds make a
    run each."""
    jobs: int = setting(1, at_least=1)
    """Train this many seeds side by side, each on its share of the cores."""
    fast_paths: bool = True
    """Take the shortcuts that make training quicker. Without them, models run as they came."""
    preview: bool = False
    """Print the first episodes of a text task as the model will read them, and train nothing."""


@dataclass(frozen=True, kw_only=True)
class EnvSettings(Settings):
    """How the envs of a control task are made."""

    env_kwargs: dict | None = None
    """Arguments for the env, as in g=3.7 max_episode_steps=100. A value is a Python or JSON
    literal, or else text."""
    wrap: tuple[str, ...] = ()
    """A wrapper for each env, as module:Wrapper or file.py:Wrapper, with any arguments in brackets:
    "gymnasium.wrappers:FrameStackObservation(4)". Repeat it for more, the innermost first. "none"
    stands for no wrapper."""
    vectorization_mode: Literal["native", "sync", "async"] | None = None
    """The env's own batched version, copies in this process, or a process for each. None takes
    native where there is one that will do, and else sync."""
    autoreset_mode: Literal["next-step", "same-step", "disabled"] | None = None
    """When a sync or async env restarts. What is learned from is the same in all three."""


@dataclass(frozen=True, kw_only=True)
class TextSources(Settings):
    """What a text task is made of."""

    model: str | None = None
    """A causal language model or a LoRA adapter: a name on huggingface.co, or a folder. Given
    one, a Gymnasium env is played through text."""
    prompts: str | None = None
    """A .txt, .jsonl, .json, .csv, .tsv, .xlsx or .parquet file, a pattern or a folder of such
    files, or a dataset on huggingface.co as OWNER/NAME#SPLIT."""
    eval_prompts: float | str = 0.1
    """Held-out prompts: a share or a count of --prompts, or a file. 0 skips evaluation."""
    reward: tuple[str, ...] = ()
    """file.py:function, module:function, or a classifier as NAME or NAME#LABEL. Repeat it to add
    rewards up. It replaces the env's own."""
    dialogue: str | None = None
    """A class with start and respond, as file.py:Class. With --prompts, each one gets a row."""
    tools: tuple[str, ...] = ()
    """A function that the model may call, as file.py:function. Repeat it for more."""
    environment_factory: str | None = None
    """A class whose methods are tools, as file.py:Class. Each episode gets an instance."""


SHARED: tuple[type[Settings], ...] = (RunSettings, PPOConfig)
FOR_CONTROL: tuple[type[Settings], ...] = (EnvSettings, MLPSettings)
FOR_TEXT: tuple[type[Settings], ...] = (TextSources, TextSettings, LanguageSettings)

# The first class to declare a name has it, so `seed` and `fast_paths` are the run's.
DECLARED: dict[str, Field] = {
    declared.name: declared
    for kind in reversed((*SHARED, *FOR_CONTROL, *FOR_TEXT))
    for declared in fields(kind)
}
# The env checks these.
_MAY_BE_OBJECTS = ("prompts", "eval_prompts", "reward", "dialogue", "tools", "environment_factory")


def gather_settings(keywords: Mapping[str, object]) -> Values:
    """Those that a user gave, in the file `config` and over it as `keywords`, each checked."""
    layers = with_config_file(keywords, DECLARED, _plain)
    given = merge_layers(layers)
    for name in filter(given.get, KEYS_AND_VALUES):  # a flag overrides only the keys that it names
        given[name] = (layers[0].get(name) or {}) | given[name]
    return given


def given_for(kinds: tuple[type[Settings], ...], given: Values) -> list[str]:
    """The names in `given` that only `kinds` declare."""
    shared = {name for kind in SHARED for name in kind.names()} | {"env_kwargs"}
    return [name for kind in kinds for name in kind.among(given) if name not in shared]


def _plain(declared: Field, value: object) -> object:
    name = declared.name
    if isinstance(value, Path):
        value = os.fspath(value)
    if name in _MAY_BE_OBJECTS and not isinstance(value, str | int | float):
        return value
    return checked_setting(declared, value)
