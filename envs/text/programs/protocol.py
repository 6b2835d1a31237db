"""OpenAI's chat completions: what a request may hold, and the forms of an answer."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from ppo_gym.data.chat.messages import (
    Message,
    Messages,
    Tools,
    as_messages,
    checked_prompt,
    checked_tools,
    reasoning_of,
    to_json,
)
from ppo_gym.errors import InputError

MODEL = "policy"
_MOST_STOPS, _LONGEST_STOP = 16, 1000


class APIError(Exception):
    def __init__(self, status: int, message: str, code: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        own = {"message": message, "type": "invalid_request_error", "param": param, "code": code}
        self.body = {"error": own}


class _Body(BaseModel, strict=True):
    """Settings of the sampler, such as the temperature, are the run's whatever is asked."""

    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str = MODEL
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    stop: str | list[str] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None
    # What would be ignored, and leave the program with another answer than it has asked for:
    n: Literal[1] | None = 1
    logprobs: Literal[False] | None = False
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    functions: None = None


@dataclass(frozen=True)
class ChatRequest:
    messages: Messages
    tools: Tools | None
    may_call: bool
    stops: tuple[str, ...]
    most_tokens: int | None
    body: _Body

    @classmethod
    def parse(cls, data: bytes) -> "ChatRequest":
        try:
            body = _Body.model_validate_json(data)
            said = [x | {"content": x.get("content") or ""} for x in body.messages]
            messages = as_messages(checked_prompt(said, "messages"), "user")
            tools = checked_tools(body.tools, "tools")
        except ValidationError as error:
            first = error.errors()[0]
            param = str(first["loc"][0]) if first["loc"] else None
            message = f"{param or 'The body'}: {first['msg']}."
            raise APIError(400, message, "invalid_value", param) from None
        except (InputError, AttributeError, TypeError) as error:
            raise APIError(400, str(error), "invalid_value", "messages") from None
        stops = tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop or ()))
        if len(stops) > _MOST_STOPS or any(len(stop) > _LONGEST_STOP for stop in stops):
            message = f"Give up to {_MOST_STOPS} stops, of up to {_LONGEST_STOP:,} characters."
            raise APIError(400, message, "invalid_value", "stop")
        may_call = bool(tools) and body.tool_choice != "none"
        most = body.max_completion_tokens or body.max_tokens
        return cls(messages, tools, may_call, stops, most, body)


def completion(
    request: ChatRequest, reply: Message, has_ended: bool, tokens: tuple[int, int]
) -> dict[str, Any]:
    """`tokens` counts those of the prompt and of the reply. Each call of that has an id."""
    message = {"role": "assistant", "content": reply["content"]}
    if reasoning := reasoning_of(reply):
        message["reasoning_content"] = reasoning
    if calls := reply.get("tool_calls"):
        message["content"] = reply["content"] or None
        message["tool_calls"] = [
            {
                "id": call["id"],
                "type": "function",
                "function": call["function"]
                | {"arguments": to_json(call["function"]["arguments"])},
            }
            for call in calls
        ]
    reason = "tool_calls" if calls else "stop" if has_ended else "length"
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.body.model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": tokens[0],
            "completion_tokens": tokens[1],
            "total_tokens": sum(tokens),
        },
    }


def events(request: ChatRequest, whole: dict[str, Any]) -> Iterator[str]:
    """A completion as server-sent events. It comes at once, since it is sampled in a batch."""
    [choice], common = whole["choices"], {key: whole[key] for key in ("id", "created", "model")}
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [x | {"index": i} for i, x in enumerate(delta["tool_calls"])]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if (request.body.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": whole["usage"]})
    for chunk in chunks:
        yield f"data: {json.dumps(common | chunk | {'object': 'chat.completion.chunk'})}\n\n"
    yield "data: [DONE]\n\n"
