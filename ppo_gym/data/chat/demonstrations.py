"""Tokenizes a chat for SFT and DPO, with each reply in the context that it has at inference."""

from collections import Counter
from itertools import pairwise

import numpy as np

from ppo_gym.data.chat.encoder import BEGUN, Chat
from ppo_gym.data.chat.messages import REASONING_KEYS, Conversation, Message, Messages, with_reply
from ppo_gym.data.chat.tokens import ESCAPE, TAG, Tokens

Pieces = list[str]  # one sequence as text: [context, reply, context, reply, ...]

_WINDOWS_ABOVE_REPLIES = 8


def learned_turns(conversation: Conversation, first: int) -> list[int]:
    """The indices of the assistant messages to train on, from `first` on. It skips those of weight
    0, and one that opens the chat and so has no context."""
    messages = conversation.messages
    replies = [i for i in range(max(1, first), len(messages)) if messages[i]["role"] == "assistant"]
    return [i for i in replies if messages[i].get("weight") != 0]


def sequences(
    chat: Chat, conversation: Conversation, turns: list[int]
) -> tuple[list[Tokens], bool]:
    """Returns the training sequences, and whether the template dropped part of a reply.

    A template that only appends gives one sequence. A new one starts wherever the template rewrites
    earlier turns.
    """
    rendered = None
    if len(turns) > _WINDOWS_ABOVE_REPLIES:
        rendered = _pieces_by_windows(chat, conversation, turns)
    rendered = rendered or _pieces(chat, conversation, turns)
    replies = [reply for pieces in rendered for reply in pieces[1::2]]
    is_whole = all(
        map(_is_fully_rendered, (conversation.messages[turn] for turn in turns), replies)
    )
    return [_tokens(chat, pieces) for pieces in rendered], not is_whole


def _pieces(chat: Chat, conversation: Conversation, turns: list[int]) -> list[Pieces]:
    rendered: list[Pieces] = []
    so_far = ""
    for turn in turns:
        messages = _merge_prefill(conversation.messages[: turn + 1])
        context, reply = chat.reply_text(conversation.with_messages(messages))
        if rendered and context.startswith(so_far):
            rendered[-1] += [context.removeprefix(so_far), reply]
        else:
            rendered.append([context, reply])
        so_far = context + reply
    return rendered


def _merge_prefill(messages: Messages) -> Messages:
    """Merges an earlier prefill and its continuation into one message."""
    for i, message in enumerate(messages[:-2]):
        if message.get(BEGUN):
            whole = with_reply([message], messages[i + 1] | {BEGUN: False})
            return messages[:i] + whole + messages[i + 2 :]
    return messages


def _pieces_by_windows(
    chat: Chat, conversation: Conversation, turns: list[int]
) -> list[Pieces] | None:
    """Like `_pieces`, in linear time: renders each reply with only the previous one as context.
    Returns None if the result differs from rendering the whole chat."""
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


def _is_fully_rendered(message: Message, reply: str) -> bool:
    """Whether the rendered `reply` has the message's content, reasoning and tool calls."""
    texts = [message["content"], *(str(message.get(key, "")) for key in REASONING_KEYS)]
    reply = reply.replace(ESCAPE, "")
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
