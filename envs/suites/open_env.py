"""An OpenEnv server as a dialogue. It speaks JSON over a WebSocket, with a session for each."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import httpx
import numpy as np

from ppo_gym.data.chat.messages import Tools, checked_tools, to_json
from ppo_gym.envs.user_code import import_suite
from ppo_gym.errors import InputError, brief, excerpt, name_and_flag

_PATIENCE = 30  # seconds, to connect
_LARGEST_MESSAGE = 2**24  # bytes
_NOT_SHOWN = ("done", "reward", "metadata")


class OpenEnv:
    """`task` is the server's URL, and other keywords go to its `reset`, with the episode's seed.

    A reply is the action's one field or, if that has several, the whole action as JSON. Where the
    server has tools, they are the model's, and a reply without a call ends the episode.
    """

    is_reusable = True

    def __init__(self, task: str, **reset_kwargs: Any) -> None:
        if not re.match("https?://", task):
            raise InputError(
                f"The task is the server's URL, as in http://127.0.0.1:8000, not {excerpt(task)}."
            )
        self._connect = import_suite("websockets.sync.client", "websockets").connect
        self._url, self._reset_kwargs = task.rstrip("/"), reset_kwargs
        self._socket: Any = None
        try:
            answer = httpx.get(f"{self._url}/schema", timeout=_PATIENCE).raise_for_status()
            schema = answer.json()["action"]
            named = schema["properties"].items()
            fields = {k: _resolved(x, schema) for k, x in named if k != "metadata"}
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"There is no OpenEnv server at {excerpt(task)} ({brief(error)}). Start it first."
            ) from error
        needed = schema.get("required") or list(fields)
        self._fields, self._only = fields, needed[0] if len(needed) == 1 else None
        self._has_tools = "tool_name" in fields or not fields
        self.offered_tools: Tools | None = None
        self._choices: Any = fields[self._only].get("enum") if self._only else None
        if self._choices and not self._has_tools:
            self.legal_replies = lambda: list(map(str, self._choices))

    def start(self, rng: np.random.Generator, seed: int, prompt: Any = None) -> Any:
        """With prompts of your own, what the server shows at first follows each."""
        shown = _text(self._ask("reset", {"seed": seed} | self._reset_kwargs)["observation"])
        if self._has_tools:
            tools = self._ask("step", {"type": "list_tools"})["observation"]["tools"]
            listed = [
                {"parameters" if k == "input_schema" else k: x for k, x in one.items()}
                for one in tools
            ]
            self.offered_tools = checked_tools(listed, "The server's list of tools")
        elif self._only is None:
            shown += f"\nReply with a JSON object of these fields: {to_json(self._fields)}"
        if prompt and not isinstance(prompt, str):
            return [*prompt, {"role": "user", "content": shown}] if shown else prompt
        return "\n\n".join(filter(None, [prompt, shown])) or "Begin."

    def respond(self, reply: str) -> tuple[str | None, float]:
        if self._has_tools:
            return None, 0.0
        if (action := self._action(reply)) is None:
            return "That is no valid action. Try again.", 0.0
        return self._step(action)

    def call_tool(self, name: str, arguments: dict[str, Any]) -> tuple[str | None, float]:
        return self._step({"type": "call_tool", "tool_name": name, "arguments": arguments})

    def close(self) -> None:
        socket, self._socket = self._socket, None
        if socket is not None:
            with suppress(Exception):
                socket.send(json.dumps({"type": "close"}))
                socket.recv(_PATIENCE)  # it has freed the session once it hangs up
            socket.close()

    def _action(self, reply: str) -> object:
        if self._only is None:
            found = _json_in(reply, r"\{.*\}")
            return found if isinstance(found, dict) else None
        if self._choices:
            return {self._only: next(x for x in self._choices if str(x) == reply)}
        kind = self._fields[self._only].get("type", "string")
        if kind == "string":
            return {self._only: reply}
        pattern = r"-?\d+(\.\d+)?" if kind in ("integer", "number") else r"\S.*\S|\S"
        return None if (value := _json_in(reply, pattern)) is None else {self._only: value}

    def _step(self, action: object) -> tuple[str | None, float]:
        try:
            result = self._ask("step", action)
        except _InvalidActionError as error:
            return f"That is no valid action ({error}). Try again.", 0.0
        shown = _text(result["observation"]) or "Go on."
        return None if result.get("done") else shown, result.get("reward") or 0.0

    def _ask(self, kind: str, data: object) -> dict[str, Any]:
        from websockets.exceptions import WebSocketException

        try:
            if self._socket is None and kind != "reset":
                raise RuntimeError("The OpenEnv server has lost this episode's session.")
            self._socket = self._socket or self._connect(
                f"ws{self._url.removeprefix('http')}/ws",
                open_timeout=_PATIENCE,
                max_size=_LARGEST_MESSAGE,
            )
            with suppress(WebSocketException):  # a server that has hung up may have said why
                self._socket.send(json.dumps({"type": kind, "data": data}))
            answer = json.loads(self._socket.recv())
        except (WebSocketException, OSError) as error:
            self.close()
            raise ConnectionError(f"The OpenEnv server does not answer ({brief(error)})") from error
        said = answer["data"]
        if answer["type"] != "error":
            return said
        if said.get("code") == "CAPACITY_REACHED":
            raise InputError(
                f"The OpenEnv server allows {said.get('max_sessions')} sessions at once, and each "
                f"env needs one. Lower {name_and_flag('num_envs')}, or raise its "
                "max_concurrent_envs."
            )
        is_ours = kind == "step" and said.get("code") == "VALIDATION_ERROR"
        raise (_InvalidActionError if is_ours else RuntimeError)(said.get("message"))


class _InvalidActionError(Exception): ...


def _resolved(field: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """Pydantic writes an enum as a reference, and an optional field as a choice with null."""
    kinds = [x for x in field.get("anyOf", ()) if x.get("type") != "null"]
    if len(kinds) == 1:
        field = {k: x for k, x in field.items() if k != "anyOf"} | kinds[0]
    if "$ref" not in field:
        return field
    return schema["$defs"][field["$ref"].rpartition("/")[2]] | {
        k: x for k, x in field.items() if k != "$ref"
    }


def _json_in(reply: str, pattern: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(found[0]) if (found := re.search(pattern, reply, re.DOTALL)) else None
    return None


def _text(observation: dict[str, Any]) -> str:
    """One field stands alone, and several have their names. A tool's result is just its text."""
    if "tool_name" in observation:
        result = observation.get("error") or observation.get("result")
        parts = result.get("content") if isinstance(result, dict) else None
        if isinstance(parts, Sequence) and all(isinstance(x, dict) and "text" in x for x in parts):
            return "\n".join(x["text"] for x in parts)
        observation = {"result": result}
    shown = {
        name: x if isinstance(x, str) else to_json(x)
        for name, x in observation.items()
        if name not in _NOT_SHOWN and x not in (None, "", [], {})
    }
    if len(shown) == 1:
        return next(iter(shown.values()))
    return "\n".join(f"{name}: {text}" for name, text in shown.items())
