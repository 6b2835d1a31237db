"""A chat as sequences to learn from: each reply in the context that inference would give it."""

from collections import Counter
from itertools import pairwise

import numpy as np

from ppo_gym.data.chat.encoder import BEGUN, Chat
from ppo_gym.data.chat.messages import REASONING_KEYS, Conversation, Message, Messages, with_reply
from ppo_gym.data.chat.tokens import SEAM, TAG, Tokens

Pieces = list[str]  # of one sequence: context and reply in turns

_MANY_REPLIES = 8


def learned_turns(conversation: Conversation, first: int) -> list[int]:
    """The replies from the message `first` on. One that opens a chat has no context to follow."""
    messages = conversation.messages
    replies = [i for i in range(max(1, first), len(messages)) if messages[i]["role"] == "assistant"]
    return [i for i in replies if messages[i].get("weight") != 0]


def sequences(
    chat: Chat, conversation: Conversation, turns: list[int]
) -> tuple[list[Tokens], bool]:
    """One sequence if the template only appends, and else one for each reply that it rewrites.
    Also tells whether the template has left out a part of a reply."""
    several = None
    if len(turns) > _MANY_REPLIES:
        several = _by_windows(chat, conversation, turns)
    several = several or _pieces(chat, conversation, turns)
    replies = [reply for pieces in several for reply in pieces[1::2]]
    is_whole = all(map(_has_all_of, (conversation.messages[turn] for turn in turns), replies))
    return [_tokens(chat, pieces) for pieces in several], not is_whole


def _pieces(chat: Chat, conversation: Conversation, turns: list[int]) -> list[Pieces]:
    several: list[Pieces] = []
    so_far = ""
    for turn in turns:
        messages = _joined(conversation.messages[: turn + 1])
        context, reply = chat.reply_text(conversation.with_messages(messages))
        if several and context.startswith(so_far):
            several[-1] += [context.removeprefix(so_far), reply]
        else:
            several.append([context, reply])
        so_far = context + reply
    return several


def _joined(messages: Messages) -> Messages:
    """Once it is in the past, a reply that was begun in the prompt is one message."""
    for i, message in enumerate(messages[:-2]):
        if message.get(BEGUN):
            whole = with_reply([message], messages[i + 1] | {BEGUN: False})
            return messages[:i] + whole + messages[i + 2 :]
    return messages


def _by_windows(chat: Chat, conversation: Conversation, turns: list[int]) -> list[Pieces] | None:
    """Rendering the whole chat for each reply takes quadratic time. This renders each with the one
    before it, and gives None unless that adds up to what the whole chat renders as."""
    messages = conversation.messages
    first_question = next((i for i, x in enumerate(messages) if x["role"] == "user"), 0)
    [pieces] = _pieces(chat, conversation, turns[:1])
    for previous, turn in pairwise(turns):
        start = previous
        while start > first_question and messages[start]["role"] != "user":
            start -= 1
        window = messages[: min(start, first_question)] + messages[start : turn + 1]
        shift = turn + 1 - len(window)
        found = _pieces(chat, conversation.with_messages(window), [previous - shift, turn - shift])
        if len(found) > 1:
            return None
        pieces += found[0][2:]
    [last] = _pieces(chat, conversation, turns[-1:])
    return [pieces] if "".join(pieces) == "".join(last) else None


def _has_all_of(message: Message, reply: str) -> bool:
    texts = [message["content"], *(str(message.get(key, "")) for key in REASONING_KEYS)]
    reply = reply.replace(SEAM, "")
    names = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
    if any(reply.count(name) < count for name, count in names.items()):
        return False
    return all(part.strip() in reply for text in texts for part in TAG.split(text))


def _tokens(chat: Chat, pieces: Pieces) -> Tokens:
    ids = chat.coder.encode(pieces[0])
    learned = [False] * len(ids)
    for number, piece in enumerate(pieces[1:]):
        more = chat.coder.encode_after(ids, piece)
        ids += more
        learned += [number % 2 == 0] * len(more)
    return Tokens(np.array(ids, np.int64), np.array(learned))
