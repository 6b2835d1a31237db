"""Prompt and message types. Validates messages, and converts other libraries' to transformers'."""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, cast

from ppo_gym import limits
from ppo_gym.errors import InputError, excerpt

Message = dict[str, Any]  # "role" and a text "content"; any other key reaches the template as it is
Messages = list[Message]
Prompt = str | Messages
Tools = list[dict[str, Any]]  # JSON schemas

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"},
    **{"model": "assistant", "function_call": "assistant"},
    **{"observation": "tool", "function": "tool", "function_response": "tool"},
}
REASONING_KEYS = ("thinking", "reasoning_content", "reasoning")
_CALLS = ("tool_calls", "function_call")
_BEGINS_WITH_KEY = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_KNOWN_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human)["']""")
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|\}\s+\{""")


@dataclass(frozen=True)
class Conversation:
    """The inputs of a chat template: messages, tools and template kwargs."""

    messages: Messages
    tools: Tools | None = None
    options: Mapping[str, object] = field(default_factory=dict)  # such as enable_thinking

    def with_messages(self, messages: Messages) -> "Conversation":
        return replace(self, messages=messages)


def as_messages(prompt: Prompt, role: str) -> Messages:
    """Text becomes one message from `role`. Messages stay as they are."""
    if isinstance(prompt, str):
        return [{"role": role, "content": prompt}]
    return prompt


def with_system(messages: Messages, system: str | None) -> Messages:
    """Prepends a system prompt, unless the chat has one."""
    if system is None or (messages and messages[0]["role"] in ("system", "developer")):
        return list(messages)
    return [{"role": "system", "content": system}, *messages]


def with_reply(messages: Messages, reply: Message) -> Messages:
    """Appends a reply. After a prefill, the two are merged into one message."""
    *earlier, last = messages
    if last["role"] == "assistant":
        return [*earlier, last | reply | {"content": last["content"] + reply["content"]}]
    return [*messages, reply]


def reasoning_of(message: Message) -> object:
    """The message's reasoning under any of the known keys, or None."""
    return next((message[key] for key in REASONING_KEYS if message.get(key)), None)


def as_text(message: Message) -> str:
    """A message with its reasoning and calls as text, for display or a model without a template."""
    thought = f"<think>{reasoning}</think>" if (reasoning := reasoning_of(message)) else ""
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    lines = [f"{call['name']}({to_json(call['arguments'])})" for call in calls]
    return "\n".join(filter(None, [thought, message["content"], *lines]))


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def checked_prompt(value: object, where: str, noun: str = "A prompt") -> Prompt:
    """Validates `value` as text or messages. An error message begins with `where`."""
    if isinstance(value, str):
        limits.LINE.check(len(value), f"{where} has", "Shorten it.")
        if not (chat := _chat_in_text(value, where)):
            return value
        value = chat
    if isinstance(value, Mapping) and ("role" in value or "from" in value):
        value = [value]
    if not (isinstance(value, list) and value and all(map(_is_message, value))):
        raise InputError(
            f"{where} has {excerpt(value)}. {noun} must be text, or a list of messages that "
            'each have a "role" and a text "content".'
        )
    # Parquet gives every message the keys of all others, and every call their arguments too.
    is_padded = any(message.get("tool_calls", ()) is None for message in value)
    messages = [_normalized_message(message, where, is_padded) for message in value]
    limits.LINE.check(sum(len(x["content"]) for x in messages), f"{where} has", "Shorten it.")
    return messages


def checked_text(value: object, where: str) -> str | None:
    """Validates a text cell. Returns None for an empty one."""
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas' empty cell
        return None
    if not isinstance(value, str):
        raise InputError(f"{where} has {excerpt(value)}. Make it text, or rename the column.")
    return value if value.strip() else None


def checked_history(value: object, where: str) -> Messages:
    """Earlier turns: messages or, as in LLaMA-Factory, pairs of a question and its reply."""
    value = _parsed_cell(value, where)
    if isinstance(value, list) and all(isinstance(x, list | tuple) and len(x) == 2 for x in value):
        roles = ("user", "assistant")
        value = [{"role": roles[i], "content": pair[i]} for pair in value for i in (0, 1)]
    return as_messages(checked_prompt(value, where, "A history"), "user") if value else []


def checked_tools(value: object, where: str) -> Tools | None:
    """Validates tool schemas, with or without OpenAI's wrapper, as objects or as JSON text."""
    value = _parsed_cell(value, where)
    if not value:
        return None
    tools = []
    for tool in value if isinstance(value, list) else [value]:
        tool = _without_none(_parsed(tool, where) if isinstance(tool, str) else tool)
        match tool:
            case {"function": {"name": str()}}:
                tools.append({"type": "function", **tool})
            case {"name": str()}:
                function = {key: x for key, x in tool.items() if key != "type"}
                tools.append({"type": "function", "function": function})
            case _:
                raise InputError(f'{where} has {excerpt(tool)}. A tool is a schema with a "name".')
    return tools


def checked_options(value: object, where: str) -> dict[str, object]:
    """Validates a cell of chat template kwargs."""
    value = _parsed_cell(value, where)
    if not isinstance(value, dict | None):
        raise InputError(f"{where} has {excerpt(value)}. Give it an object of keys and values.")
    return _without_none(value or {})


def _chat_in_text(text: str, where: str) -> list[object] | None:
    """Parses messages that a table's cell holds as text. Returns None for any other text."""
    if not _BEGINS_WITH_KEY.match(text):
        return None
    try:
        value = _parsed(text, where)
    except InputError:
        # Text after the list, such as a question about it, makes the whole cell text.
        has_trailing_text = re.search(r"\]\s*[^\s\]]", text[text.rfind("}") :])
        if has_trailing_text or not _KNOWN_ROLE.search(text):
            return None
        raise
    return value if isinstance(value, list) and all(map(_is_message, value)) else None


def _is_message(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    has_body = any(value.get(key) is not None for key in ("content", "value", *_CALLS))
    return has_body and isinstance(value.get("role") or value.get("from"), str)


def _normalized_message(given: Mapping[str, Any], where: str, is_padded: bool) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role", None) or message.pop("from")
    content = message.pop("content" if "content" in message else "value", "")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":  # ShareGPT's
        content, calls = "", content
    role = _ROLES.get(role.strip().lower(), role)
    if role == "tool" and not isinstance(content, str) and not _is_content_parts(content):
        content = to_json(content)
    message = {"role": role, "content": _content(content, where), **message}
    if calls := _normalized_calls(calls, where):
        message["tool_calls"] = _without_none(calls) if is_padded else calls
    return message


def _is_content_parts(content: object) -> bool:
    return isinstance(content, list) and all(isinstance(x, dict) and "type" in x for x in content)


def _content(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if _is_content_parts(content) and all(isinstance(part.get("text"), str) for part in content):
        return "".join(part["text"] for part in content)
    raise InputError(f'{where} has the "content" {excerpt(content)}. Only text can be trained on.')


def _normalized_calls(calls: object, where: str) -> list[Message]:
    """Normalizes tool calls to have their arguments as a dict. OpenAI's are JSON strings."""
    calls = _parsed_cell(calls, where)
    checked = []
    for call in calls if isinstance(calls, list) else filter(None, [calls]):
        if isinstance(call, dict) and not call.get("function"):
            call = {"function": call}
        match call:
            case {"function": {"name": str(name)} as function}:
                arguments = function.get("arguments") or function.get("parameters") or {}
            case _:
                raise InputError(f'{where} has the tool call {excerpt(call)}. Give it a "name".')
        if isinstance(arguments, str):
            arguments = _parsed(arguments, where)
        others = {key: value for key, value in cast(Message, call).items() if value is not None}
        function = {"name": name, "arguments": arguments}
        checked.append({"type": "function", **others, "function": function})
    return checked


def _parsed_cell(value: object, where: str) -> object:
    if not isinstance(value, str | float):
        return value
    text = checked_text(value, where)
    return None if text is None else _parsed(text, where)


def _parsed(text: str, where: str) -> Any:
    """Parses JSON, or the Python literal that pandas writes, whose arrays lack commas."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(_STRING_OR_GAP.sub(lambda x: x[1] or "}, {", text.strip()))
    raise InputError(f"{where} has {excerpt(text)}, which is not valid JSON. Save it as JSON.")


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_without_none, value))
    return value
