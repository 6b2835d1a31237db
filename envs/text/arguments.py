"""Checks that the arguments of a text env go together, and loads the data that they name."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

from transformers import PreTrainedTokenizerBase

from ppo_gym.data.options import DATA_VERSION, ReadOptions
from ppo_gym.data.prompts import Prompts
from ppo_gym.data.sources import DataSource
from ppo_gym.envs.registration import BUILT_IN_PROMPTS, GAMES
from ppo_gym.envs.text.dialogue import DialogueSource
from ppo_gym.envs.text.rewards import RewardSources
from ppo_gym.envs.text.tools import FactorySource, ToolSources
from ppo_gym.errors import InputError, name_and_flag

TokenizerSource = str | os.PathLike | PreTrainedTokenizerBase
HeldOutSource = DataSource | float  # prompts of their own, or a share or count of the others

_NEEDS = {  # the settings that would be ignored without each part
    "a dialogue": {"task", "env_kwargs", "wording"},
    "a dialogue or tools": {"max_turns", "max_episode_tokens", "dialogue_workers"},
    "tools": {"response_template"},
    "prompts": {"eval_prompts", "prompt_column", "encoding"},
    "a reward": {"reward_weights", "clip_reward", "reward_workers", "reward_device"},
}
_PLAIN = (int, float, str, list, tuple, dict, type(None))


@dataclass(frozen=True, kw_only=True)
class Sources:
    """The arguments of a text env that may be objects. `TextEnv` describes them."""

    tokenizer: TokenizerSource | None
    prompts: DataSource | None
    reward: RewardSources | None
    eval_prompts: HeldOutSource | None
    dialogue: DialogueSource | None
    tools: ToolSources | None
    environment_factory: FactorySource | None
    data_version: int = DATA_VERSION

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment_factory)

    @property
    def has_turns(self) -> bool:
        return self.has_tools or self.dialogue is not None

    @property
    def has_reward(self) -> bool:
        return self.reward is not None and self.reward not in ([], (), {})

    @property
    def makes_prompts(self) -> bool:
        return self.dialogue is not None or bool(self.environment_factory)


def check_arguments(sources: Sources, given: Mapping[str, object]) -> None:
    """Refuses a task that lacks a part, and any of the `given` keywords that it would ignore."""
    if sources.tokenizer is None:
        raise InputError("A text env needs tokenizer=, which can be the model's name.")
    if not sources.makes_prompts and not (sources.prompts is not None and sources.has_reward):
        raise InputError("A text env needs prompts= and reward=, or else dialogue=.")
    if str(sources.dialogue).startswith(GAMES):
        if not given.get("task"):
            raise InputError(f"Name the env to play with {name_and_flag('task')}.")
        if sources.prompts is not None:
            raise InputError("This env writes its own prompts. Leave out prompts (--prompts).")
    if sources.has_tools and (given.get("choices") or given.get("history") is False):
        raise InputError("Tools need free replies and the history. Leave out choices and history.")
    has = {
        "a dialogue": sources.dialogue is not None,
        "a dialogue or tools": sources.has_turns,
        "tools": sources.has_tools,
        "prompts": sources.prompts is not None,
        "a reward": sources.has_reward or bool(sources.environment_factory),
    }
    # None, 0 and an empty list ask for nothing. A data frame has no truth value to ask for.
    given = {**given, "eval_prompts": sources.eval_prompts}
    names = {name for name, x in given.items() if not isinstance(x, _PLAIN) or x}
    for part, settings in _NEEDS.items():
        if not has[part] and names & settings:
            raise InputError(f"{name_and_flag(min(names & settings))} needs {part}. Leave it out.")
    if not sources.has_turns and given.get("turn_gamma", 1) != 1:
        raise InputError(f"{name_and_flag('turn_gamma')} needs a dialogue or tools. Leave it out.")


def load_prompts(
    source: DataSource | None,
    held_out: HeldOutSource | None,
    column: str,
    may_lack_prompt: bool,
    options: ReadOptions,
) -> tuple[Prompts | None, Prompts | None]:
    """The training prompts and the held-out ones. A dialogue may make its own."""
    if source is None:
        return None, None
    prompts = _open_prompts(source, column, may_lack_prompt, options)
    if not isinstance(held_out, int | float | Real | None):
        held = _open_prompts(held_out, column, may_lack_prompt, options)
        return prompts.without_copies(held), held
    if not held_out:
        return prompts, None
    return prompts.split(float(held_out))


def _open_prompts(
    source: DataSource, column: str, may_lack_prompt: bool, options: ReadOptions
) -> Prompts:
    if isinstance(source, str):
        source = BUILT_IN_PROMPTS.get(source, source)
    return Prompts(source, column, may_lack_prompt, options)
