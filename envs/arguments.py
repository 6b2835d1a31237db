"""Checks that the arguments of a text env go together, and loads the data that they name."""

import os
from collections.abc import Mapping
from numbers import Real

from transformers import PreTrainedTokenizerBase

from ppo_gym.data.prompts import Prompts
from ppo_gym.data.sources import DataSource
from ppo_gym.envs.registration import BUILT_IN_PROMPTS
from ppo_gym.errors import InputError
from ppo_gym.settings import name_and_flag

TokenizerSource = str | os.PathLike | PreTrainedTokenizerBase
HeldOutSource = DataSource | float  # prompts of their own, or a share or count of the others

_NEED_DIALOGUE = {"max_turns", "max_episode_tokens", "dialogue_workers"}
_NEED_PROMPTS = {"eval_prompts", "prompt_column"}
_NEED_REWARD = {"reward_weights", "clip_reward", "reward_workers", "reward_device"}

_PLAIN = (int, float, str, list, tuple, type(None))


def check_arguments(
    given: Mapping[str, object], *, has_prompts: bool, has_reward: bool, has_dialogue: bool
) -> None:
    """Refuses a task that lacks a part, and any of the `given` keywords that it would ignore."""
    if not has_dialogue and not (has_prompts and has_reward):
        raise InputError("A text env needs prompts= and reward=, or else dialogue=.")
    if has_dialogue and has_prompts:
        raise InputError("A dialogue writes its own prompts. Leave out prompts (--prompts).")
    # None, 0 and an empty list ask for nothing. A data frame has no truth value to ask for.
    names = {name for name, x in given.items() if not isinstance(x, _PLAIN) or x}
    if not has_dialogue:
        _refuse(names & _NEED_DIALOGUE, "a dialogue")
    if not has_prompts:
        _refuse(names & _NEED_PROMPTS, "prompts")
    if not has_reward:
        _refuse(names & _NEED_REWARD, "a reward")


def load_prompts(
    source: DataSource | None, held_out: HeldOutSource | None, column: str
) -> tuple[Prompts | None, Prompts | None]:
    """The training prompts and the held-out ones. A dialogue has neither."""
    if source is None:
        return None, None
    prompts = _open_prompts(source, column)
    if not isinstance(held_out, int | float | Real | None):
        return prompts, _open_prompts(held_out, column)
    if not held_out:
        return prompts, None
    return prompts.split(float(held_out))


def _refuse(names: set[str], missing: str) -> None:
    if names:
        raise InputError(f"{name_and_flag(min(names))} needs {missing}. Leave it out.")


def _open_prompts(source: DataSource, column: str) -> Prompts:
    if isinstance(source, str):
        source = BUILT_IN_PROMPTS.get(source, source)
    return Prompts(source, column)
