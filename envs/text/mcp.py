"""Tools that come with a JSON schema: a user's own, and those of an MCP server."""

import asyncio
import os
import shlex
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from ppo_gym.data.chat.messages import checked_tools, to_json
from ppo_gym.envs.text.calls import threads
from ppo_gym.envs.user_code import import_suite
from ppo_gym.errors import InputError, brief, excerpt

_LONGEST_START, _LONGEST_CLOSE = 60, 10  # seconds
_INVALID_ARGUMENTS = -32602  # JSON-RPC's code


class DescribedTool:
    """`schema` is OpenAI's, with or without its wrapper, or MCP's."""

    def __init__(self, schema: Mapping[str, Any], function: Callable[..., object]) -> None:
        parameters = ("inputSchema", "input_schema")
        own = {"parameters" if key in parameters else key: x for key, x in schema.items()}
        [self.schema] = checked_tools([own], "tools") or []
        self.func, self.__name__ = function, self.schema["function"]["name"]

    def __call__(self, /, **arguments: object) -> object:
        return self.func(**arguments)


class MCPServer:
    """One session serves every episode. It opens at the first call, and again after it is lost."""

    def __init__(self, source: str) -> None:
        self._library, self._source = import_suite("mcp", '"mcp>=2.4"'), source
        self._loop = threads.event_loop(os.getpid())
        self._client: Future[Any] | None = None
        self._holder: asyncio.Task | None = None

    def tools(self) -> list[DescribedTool]:
        listing = asyncio.run_coroutine_threadsafe(self._list(), self._loop)
        try:
            found = listing.result(_LONGEST_START)
        except Exception as error:
            listing.cancel()
            cause = brief(error.__cause__ or error)
            raise InputError(
                f"The MCP server {excerpt(self._source)} lists no tools ({cause}). Give --mcp the "
                "URL of one that is running, or a command that serves one on stdio."
            ) from error
        if not found:
            raise InputError(f"The MCP server {excerpt(self._source)} has no tools. Name another.")
        return [
            DescribedTool(
                {"name": x.name, "description": x.description or "", "parameters": x.input_schema},
                partial(self._call, x.name),
            )
            for x in found
        ]

    def close(self) -> None:
        with suppress(Exception):
            asyncio.run_coroutine_threadsafe(self._close(), self._loop).result(_LONGEST_CLOSE)

    async def _list(self) -> list[Any]:
        client = await self._connected()
        tools = (page := await client.list_tools()).tools
        while page.next_cursor:
            tools += (page := await client.list_tools(cursor=page.next_cursor)).tools
        return tools

    async def _call(self, name: str, /, **arguments: object) -> str:
        """The model is told of a `ValueError`. A `ConnectionError` is an outage, and is retried."""
        client = await self._connected()
        try:
            result = await client.call_tool(name, arguments)
        except Exception as error:
            if getattr(error, "code", None) == _INVALID_ARGUMENTS:
                raise ValueError(str(error)) from None
            if self._client and self._client.done() and self._client.result() is client:
                await self._close()
            raise ConnectionError(f"The MCP server has failed: {brief(error)}") from error
        texts = [getattr(part, "text", None) or f"[{part.type}]" for part in result.content]
        text = "\n".join(texts) if texts else to_json(result.structured_content)
        if result.is_error:
            raise ValueError(text)
        return text

    async def _connected(self) -> Any:
        if self._client is None or self._holder is None or self._holder.done():
            self._client = Future()
            self._client.set_running_or_notify_cancel()  # a call that times out cancels nothing
            self._holder = asyncio.create_task(self._hold(self._client))
        return await asyncio.wrap_future(self._client)

    async def _hold(self, opened: Future[Any]) -> None:
        """A session must be left by the task that has entered it."""
        try:
            async with self._library.Client(self._target()) as client:
                opened.set_result(client)
                await asyncio.Event().wait()
        except BaseException as error:
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            if not opened.done():
                failure = ConnectionError("The MCP server cannot be reached.")
                failure.__cause__ = error
                opened.set_exception(failure)

    async def _close(self) -> None:
        holder, self._holder, self._client = self._holder, None, None
        if holder is not None:
            holder.cancel()
            await asyncio.wait([holder])

    def _target(self) -> object:
        if self._source.startswith(("http://", "https://")):
            return self._source
        command, *args = shlex.split(self._source)
        return self._library.StdioServerParameters(command=command, args=args, env=dict(os.environ))
