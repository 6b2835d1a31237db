"""What a prompt is: text, or a list of chat messages."""

from collections.abc import Mapping
from typing import TypeGuard

from ppo_gym import limits
from ppo_gym.errors import InputError, excerpt

Message = dict[str, str]  # "role" and "content"; any other key reaches the chat template as it is
Messages = list[Message]
Prompt = str | Messages


def as_messages(prompt: Prompt, role: str) -> Messages:
    """Text becomes one message from `role`. Messages stay as they are."""
    if isinstance(prompt, str):
        return [{"role": role, "content": prompt}]
    return prompt


def checked_prompt(value: object, where: str, noun: str = "A prompt") -> Prompt:
    """`value` if it is a prompt, or else an error that begins with `where`."""
    if isinstance(value, str):
        _check_length(len(value), where)
        return value
    if _is_chat(value):
        _check_length(sum(len(message["content"]) for message in value), where)
        return value
    raise InputError(
        f"{where} has {excerpt(value)}. {noun} must be text, or a list of messages that "
        'each have a "role" and a text "content".'
    )


def _is_chat(value: object) -> TypeGuard[Messages]:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    return isinstance(value.get("role"), str) and isinstance(value.get("content"), str)


def _check_length(length: int, where: str) -> None:
    limits.LINE.check(length, f"{where} has", "Shorten it.")
