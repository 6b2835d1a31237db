"""Tools, calls and results as plain text, for a chat template that has no place for them.

It is the format of Hermes and Qwen, which many models have seen. docs/chats.md shows it.
"""

from ppo_gym.data.chat.messages import Message, Messages, Tools, to_json

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
_HOW_TO_CALL = f'To call one, write {CALL_START}{{"name": ..., "arguments": {{...}}}}{CALL_END}'


def with_tools(messages: Messages, tools: Tools, role: str, explain_calls: bool) -> Messages:
    """They follow the system prompt or, if `role` is "user", go before the first message."""
    lines = ["You have these tools:", *(to_json(tool["function"]) for tool in tools)]
    text = "\n".join([*lines, _HOW_TO_CALL] if explain_calls else lines)
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *others]
    if role == "system":
        return [{"role": role, "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *others]


def with_calls_as_text(message: Message) -> Message:
    message = dict(message)
    calls = message.pop("tool_calls", ())
    lines = [f"{CALL_START}{to_json(call['function'])}{CALL_END}" for call in calls]
    return message | {"content": "\n".join(filter(None, [message["content"], *lines]))}


def with_results_as_text(messages: Messages) -> Messages:
    """Results in a row become one message of the user, because many templates insist on turns."""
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
