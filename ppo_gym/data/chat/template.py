"""Renders a chat template without losing any message. Its capabilities are found by probing it."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from transformers import PreTrainedTokenizerBase

from ppo_gym.data.chat.messages import Conversation, Message, Messages, Tools, to_json
from ppo_gym.data.chat.tokens import ESCAPE
from ppo_gym.errors import InputError, brief

# Placeholders and probe messages, rendered to see where a template puts each part.
ASKED, REPLIED, MARK = "xASKEDx", "xREPLIEDx", "xMARKx"
_NAME = "xNAMEx"
QUESTION: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": REPLIED}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": _NAME, "arguments": {"x": REPLIED}}}],
}
RESULT: Message = {"role": "tool", "name": _NAME, "content": MARK}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "An x."}}}
TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "xTOOLx", "parameters": _PARAMETERS},
}
# Mistral's templates want nine letters or digits. Kimi's have the tool's name nowhere else.
_ID_FORMATS = (None, "call{number:05d}", "functions.{name}:{index}")
# The fallback for a template without tool support: the format of Hermes and Qwen (docs/data.md).
_CALL_START, _CALL_END = "<tool_call>", "</tool_call>"
_HOW_TO_CALL = f'To call one, write {_CALL_START}{{"name": ..., "arguments": {{...}}}}{_CALL_END}'


class TemplateError(InputError):
    """The template cannot render a conversation. The caller adds which row of data it was."""


@dataclass(frozen=True)
class _CallRequirements:
    """What a template demands of tool calls, beyond what transformers documents."""

    id_format: str | None
    arguments_as_text: bool


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, object]) -> None:
        self._tokenizer, self._options = tokenizer, options
        self.name = f'The chat template of "{tokenizer.name_or_path or "the tokenizer"}"'
        self.source = str(tokenizer.chat_template)
        self._roles = {"user": True, "assistant": True}  # whether the template renders each role
        # Some templates fail without a list of tools, or need the content as a list of parts.
        for needs_tools, needs_parts in itertools.product((False, True), repeat=2):
            self._needs_tool_list, self._needs_content_parts = needs_tools, needs_parts
            if self._shows_a_chat():
                return
        self._needs_tool_list = self._needs_content_parts = False
        # This raises the template's own error, if it has one.
        self._apply(Conversation([QUESTION, REPLY, QUESTION]))
        raise TemplateError(
            f"{self.name} does not show what a user and an assistant say. Give the tokenizer "
            "another template, or pass --no-chat-template."
        )

    def render(
        self, chat: Conversation, *, add_generation_prompt: bool = False, prefill: bool = False
    ) -> str:
        """Renders a chat as text. With `prefill`, the last message is left open to be continued."""
        roles = {message["role"] for message in chat.messages}
        if chat.tools or "tool" in roles or any("tool_calls" in x for x in chat.messages):
            chat = self._with_tools(chat)
        for role in sorted(roles - {"tool"}):
            chat = self._with_role(chat, role)
        return self._apply(
            chat, add_generation_prompt=add_generation_prompt, continue_final_message=prefill
        )

    def try_render(self, chat: Conversation, *, add_generation_prompt: bool = False) -> str:
        """Like `render`, but returns "" if the template refuses the chat."""
        try:
            return self.render(chat, add_generation_prompt=add_generation_prompt)
        except TemplateError:
            return ""

    @property
    def has_calls(self) -> bool:
        """Whether the template has its own format for tool calls."""
        return self._call_requirements is not None

    def _with_role(self, chat: Conversation, role: str) -> Conversation:
        """Checks that the template renders `role`, since many silently skip unknown roles.
        "developer" falls back to "system"."""
        if role not in self._roles:
            first = next(i for i, message in enumerate(chat.messages) if message["role"] == role)
            messages = [QUESTION, {"role": role, "content": MARK}]
            if first == 0:
                messages.reverse()
            self._roles[role] = self._shows(Conversation(messages), MARK)
        if role == "system":
            self._check_later_system_messages(chat)
        if self._roles[role]:
            return chat
        if role == "developer":
            messages = [x | {"role": "system"} if x["role"] == role else x for x in chat.messages]
            return self._with_role(chat.with_messages(messages), "system")
        raise TemplateError(
            f'{self.name} refuses or leaves out messages with the role "{role}". Move their text '
            "into the user's, or name another model."
        )

    def _check_later_system_messages(self, chat: Conversation) -> None:
        if any(x["role"] == "system" for x in chat.messages[1:]) and not self._shows_later_system:
            raise TemplateError(
                f"{self.name} shows a system message only at the start. Move the later ones there."
            )

    @cached_property
    def _shows_later_system(self) -> bool:
        system = {"role": "system", "content": MARK}
        first = {"role": "system", "content": "xFIRSTx"}
        chat = Conversation([first, QUESTION, REPLY, system, QUESTION])
        return self._shows(chat, MARK) and self._shows(chat, "xFIRSTx")

    def _with_tools(self, chat: Conversation) -> Conversation:
        """Adapts tools, calls and results to the template. Each falls back to plain text."""
        if not self.has_calls and "tool_calls" in self.source:
            self._check_renders_calls()
        messages = self._with_calls(chat.messages, self._call_requirements)
        if not self._shows_results:
            messages = with_results_as_text(messages)
        if not chat.tools or self._shows_tools:
            return chat.with_messages(messages)
        system = {"role": "system", "content": MARK}
        role = "system" if self._shows(Conversation([system, QUESTION]), MARK) else "user"
        messages = _with_tools_as_text(messages, chat.tools, role, not self.has_calls)
        return replace(chat, messages=messages, tools=None)

    def _check_renders_calls(self) -> None:
        """Refuses a template that raises on a tool call. It has a format of its own, so the model
        would not know the plain-text fallback."""
        messages = self._with_calls(
            [QUESTION, CALL, RESULT], _CallRequirements(_ID_FORMATS[1], False)
        )
        try:
            self._apply(Conversation(messages, [TOOL]))
        except TemplateError as error:
            raise TemplateError(
                f"{self.name} has a format for tool calls, and fails to render one "
                f"({brief(error.__cause__ or error)}). Give the tokenizer a mended template."
            ) from error

    @cached_property
    def _shows_tools(self) -> bool:
        return self._shows(Conversation([QUESTION], [TOOL]), "xTOOLx")

    @cached_property
    def _call_requirements(self) -> _CallRequirements | None:
        candidates = [
            _CallRequirements(ids, as_text) for as_text in (False, True) for ids in _ID_FORMATS
        ]
        shown = [needs for needs in candidates if self._shows_call(needs, [])]
        # Some templates need more fields once a call has a result.
        answered = (needs for needs in shown if self._shows_call(needs, [RESULT, REPLY]))
        return next(answered, shown[0] if shown else None)

    def _shows_call(self, needs: _CallRequirements, later: Messages) -> bool:
        messages = self._with_calls([QUESTION, CALL, *later], needs)
        try:
            text = self._apply(Conversation(messages, [TOOL])).partition(ASKED)[2]
        except TemplateError:
            return False
        return REPLIED in text and _NAME in text

    @cached_property
    def _shows_results(self) -> bool:
        messages = self._with_calls([QUESTION, CALL, RESULT], self._call_requirements)
        return self._shows(Conversation(messages, [TOOL]), MARK)

    def _with_calls(self, messages: Messages, needs: _CallRequirements | None) -> Messages:
        """Adds the ids and names that the template needs, or writes calls as plain text."""
        if needs is None:
            return [_with_calls_as_text(message) for message in messages]
        numbers, changed = itertools.count(1), []
        unanswered: list[Message] = []
        for message in messages:
            if "tool_calls" in message:
                unanswered = [_adapt_call(x, needs, next(numbers)) for x in message["tool_calls"]]
                message = message | {"tool_calls": list(unanswered)}
            elif message["role"] == "tool" and unanswered:
                call = unanswered.pop(0)
                if needs.id_format:
                    message = {"tool_call_id": call["id"]} | message
                if "tool_call_id" not in message:
                    message = {"name": call["function"]["name"]} | message
            changed.append(message)
        return changed

    def _shows_a_chat(self) -> bool:
        chat = Conversation([QUESTION, REPLY, {"role": "user", "content": MARK}])
        return all(self._shows(chat, mark) for mark in (ASKED, REPLIED, MARK))

    def _shows(self, chat: Conversation, mark: str) -> bool:
        try:
            return mark in self._apply(chat)
        except TemplateError:
            return False

    def _apply(self, chat: Conversation, **flags: bool) -> str:
        messages = chat.messages
        if self._needs_content_parts:
            messages = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]
        tools = chat.tools or ([] if self._needs_tool_list else None)
        keywords: dict[str, Any] = {**self._options, **chat.options, **flags, "tools": tools}
        try:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, **keywords)
        except Exception as error:  # a template can raise any kind of error
            raise TemplateError(
                f"{self.name} refuses the conversation ({brief(error)}). Change its roles, or "
                "leave out the system prompt."
            ) from error
        return cast(str, text).replace(ascii(ESCAPE)[1:-1], ESCAPE)  # undo JSON's \u escape


def _adapt_call(call: Message, needs: _CallRequirements, number: int) -> Message:
    if needs.id_format:
        own = needs.id_format.format(number=number, index=number - 1, name=call["function"]["name"])
        call = call | {"id": own if "{name}" in needs.id_format else call.get("id", own)}
    if needs.arguments_as_text:
        function = call["function"]
        call = call | {"function": function | {"arguments": to_json(function["arguments"])}}
    return call


def _with_tools_as_text(
    messages: Messages, tools: Tools, role: str, explain_calls: bool
) -> Messages:
    """Lists the tools after the system prompt or, if `role` is "user", in the first message."""
    lines = ["You have these tools:", *(to_json(tool["function"]) for tool in tools)]
    text = "\n".join([*lines, _HOW_TO_CALL] if explain_calls else lines)
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *others]
    if role == "system":
        return [{"role": role, "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *others]


def _with_calls_as_text(message: Message) -> Message:
    message = dict(message)
    calls = message.pop("tool_calls", ())
    lines = [f"{_CALL_START}{to_json(call['function'])}{_CALL_END}" for call in calls]
    return message | {"content": "\n".join(filter(None, [message["content"], *lines]))}


def with_results_as_text(messages: Messages) -> Messages:
    """Joins consecutive tool results into one user message, as many templates need alternation."""
    joined: Messages = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        if message["role"] != "tool":
            joined.append(message)
            continue
        text = f"<tool_response>{message['content']}</tool_response>"
        if previous.get("role") == "tool":
            text = f"{joined.pop()['content']}\n{text}"
        joined.append({"role": "user", "content": text})
    return joined
