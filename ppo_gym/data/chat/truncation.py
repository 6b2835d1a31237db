"""Truncates a prompt from the left, and keeps the template's markup and the system prompt."""

from bisect import bisect_left
from collections.abc import Callable

from ppo_gym.data.chat.messages import Messages

_LONGEST_TOKEN = 64  # characters; only bounds the search for where to cut


def fit_chat(messages: Messages, limit: int, count: Callable[[Messages], int]) -> Messages | None:
    """Truncates a chat to `limit` tokens, as measured by `count`.

    It drops the oldest exchanges, then the beginnings of tool results, then the beginning of the
    last user message. Returns `messages` itself if it fits, and None if no cut is enough.
    """
    may_fit = sum(len(x["content"]) + 1 for x in messages) <= limit * _LONGEST_TOKEN
    if may_fit and count(messages) <= limit:
        return messages
    questions = [i for i, x in enumerate(messages) if x["role"] == "user"] or [len(messages) - 1]
    head = messages[: questions[0]]
    starts = questions[-limit:]  # an exchange has at least one token

    def fits_from(start: int) -> bool:
        return count(head + messages[start:]) <= limit

    start = starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits_from)]
    kept = head + messages[start:]
    results = [i for i, message in enumerate(kept) if message["role"] == "tool"]
    results.sort(key=lambda i: -len(kept[i]["content"]))
    for i in [*results, len(head)]:

        def with_content(text: str, i: int = i, chat: Messages = kept) -> Messages:
            return [*chat[:i], chat[i] | {"content": text}, *chat[i + 1 :]]

        text = fit_text(kept[i]["content"], limit, lambda text: count(with_content(text)))
        if text is not None:
            return messages if with_content(text) == messages else with_content(text)
        kept = with_content(kept[i]["content"][-1:])
    return None


def fit_text(text: str, limit: int, count: Callable[[str], int]) -> str | None:
    """The longest suffix of `text` that fits, or None if not even one character does."""
    tail = text[-limit * _LONGEST_TOKEN :]
    if count(tail) <= limit:
        return tail
    start = bisect_left(range(len(tail)), True, key=lambda start: count(tail[start:]) <= limit)
    return tail[start:] or None
