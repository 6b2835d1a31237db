"""Cuts a prompt to a number of tokens, and keeps the template and the system prompt whole."""

from bisect import bisect_left
from collections.abc import Callable

from ppo_gym.data.messages import Messages

_LONGEST_TOKEN = 64  # characters; only bounds the search for where to cut


def fit_chat(messages: Messages, limit: int, count: Callable[[Messages], int]) -> Messages | None:
    """A chat loses its oldest exchanges, and then the last question loses its beginning.

    `count` gives the tokens of a chat. The result is `messages` itself if that fits, and None if
    no cut is enough.
    """
    is_modest = sum(len(x["content"]) + 1 for x in messages) <= limit * _LONGEST_TOKEN
    if is_modest and count(messages) <= limit:
        return messages
    questions = [i for i, x in enumerate(messages) if x["role"] == "user"] or [len(messages) - 1]
    head, starts = messages[: questions[0]], questions[-limit:]  # an exchange has a token or more

    def fits_from(start: int) -> bool:
        return count(head + messages[start:]) <= limit

    start = starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits_from)]
    question, *rest = messages[start:]

    def asking(text: str) -> Messages:
        return [*head, question | {"content": text}, *rest]

    text = fit_text(question["content"], limit, lambda text: count(asking(text)))
    if text is None:
        return None
    return messages if asking(text) == messages else asking(text)


def fit_text(text: str, limit: int, count: Callable[[str], int]) -> str | None:
    """The longest end of `text` that fits, or None if not even one character does."""
    tail = text[-limit * _LONGEST_TOKEN :]
    if count(tail) <= limit:
        return tail
    start = bisect_left(range(len(tail)), True, key=lambda start: count(tail[start:]) <= limit)
    return tail[start:] or None
