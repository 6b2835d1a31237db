"""Checks that the arguments of a text env go together, and loads the data that they name."""

from ppo_gym.config.envs import TextSettings
from ppo_gym.data.options import ReadOptions
from ppo_gym.data.prompts import Prompts
from ppo_gym.data.sources import DataSource
from ppo_gym.envs.registration import BUILT_IN_PROMPTS, GAMES
from ppo_gym.errors import InputError, name_and_flag


def check_arguments(settings: TextSettings) -> None:
    """Refuses a task that lacks a part, and any setting that it would ignore."""
    if settings.tokenizer is None:
        raise InputError("A text env needs tokenizer=, which can be the model's name.")
    is_scored = settings.has_reward or not settings.needs_reward
    if not settings.makes_prompts and not (settings.prompts is not None and is_scored):
        raise InputError("A text env needs prompts= and reward=, or else dialogue=.")
    if str(settings.dialogue).startswith(GAMES):
        if not settings.task:
            raise InputError(f"Name the env to play with {name_and_flag('task')}.")
        if settings.prompts is not None and not str(settings.dialogue).endswith(":OpenEnv"):
            raise InputError("This env writes its own prompts. Leave out prompts (--prompts).")
    if settings.has_tools and (settings.choices or settings.history is False):
        raise InputError("Tools need free replies and the history. Leave out choices and history.")
    if settings.program is not None:
        others = [
            x
            for x in ("dialogue", "tools", "mcp", "environment_factory", "choices")
            if getattr(settings, x)
        ]
        if others := others + ["history"] * (settings.history is False):
            raise InputError(
                f"A program says what the model reads and may call. Leave out "
                f"{name_and_flag(others[0])}."
            )
    has = {
        None: True,
        "a dialogue": settings.dialogue is not None,
        "a dialogue or tools": settings.has_turns,
        "tools": settings.has_turns,  # a program or a dialogue may offer some
        "prompts": settings.prompts is not None,
        "a reward": settings.has_reward or bool(settings.environment_factory),
    }
    for name, value in settings.given().items():
        declared = settings.declared()[name]
        if not has[declared.needs] and _asks_for_something(value, declared.default):
            raise InputError(f"{name_and_flag(name)} needs {declared.needs}. Leave it out.")


def _asks_for_something(value: object, default: object) -> bool:
    """A data frame has no truth value to ask for."""
    is_plain = isinstance(value, int | float | str | list | tuple | dict | None)
    return not is_plain or (value != default and bool(value or default))


def load_prompts(settings: TextSettings) -> tuple[Prompts | None, Prompts | None]:
    """The training prompts and the held-out ones. A dialogue may make its own."""
    options = ReadOptions(settings.encoding, settings.data_version)

    def read(source: DataSource) -> Prompts:
        if isinstance(source, str):
            source = BUILT_IN_PROMPTS.get(source, source)
        return Prompts(source, settings.prompt_column, settings.makes_prompts, options)

    if settings.prompts is None:
        return None, None
    prompts = read(settings.prompts)
    if not settings.holds_out:
        return prompts, None
    if isinstance(settings.eval_prompts, float):  # a share or a count
        return prompts.split(settings.eval_prompts)
    held_out = read(settings.eval_prompts)
    return prompts.without_copies(held_out), held_out
