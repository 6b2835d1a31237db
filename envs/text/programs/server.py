"""The endpoint on loopback. It hands each request to the episode whose key it bears."""

import asyncio
import json
import socket
import threading
from collections.abc import Awaitable, Callable
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from ppo_gym import limits
from ppo_gym.envs.text.programs.protocol import MODEL, APIError, ChatRequest, events

Handler = Callable[[ChatRequest, bool], Awaitable[dict[str, Any]]]
"""Gives the completion. It is told whether the client is trying a request again."""

_LONGEST_CLOSE = 2  # seconds


class Endpoint:
    def __init__(self) -> None:
        self.handlers: dict[str, Handler] = {}  # by live key
        routes = [
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
            Route("/v1/models", self._models),
        ]
        refusals: Any = {APIError: _refusal, HTTPException: _unknown_route}
        app = Starlette(routes=routes, exception_handlers=refusals)
        options: Any = {"log_config": None, "log_level": "critical", "lifespan": "off"}
        config = uvicorn.Config(
            app, loop="asyncio", ws="none", timeout_graceful_shutdown=1, **options
        )
        self._server = uvicorn.Server(config)
        listening = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{listening.getsockname()[1]}/v1"
        serving = self._server.serve([listening])
        self._thread = threading.Thread(target=asyncio.run, args=[serving], daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(_LONGEST_CLOSE)

    async def _complete(self, request: Request) -> Response:
        handler, data = self._handler(request), bytearray()
        try:
            async for part in request.stream():
                if len(data) <= limits.REQUEST.most:  # the rest is read, so that the client listens
                    data += part
        except ClientDisconnect:
            return Response(status_code=400)
        if len(data) > limits.REQUEST.most:
            message = f"A request may have up to {limits.REQUEST.most:,} bytes."
            raise APIError(413, message, "request_too_large")
        asked = ChatRequest.parse(bytes(data))
        whole = await handler(asked, request.headers.get("x-stainless-retry-count", "0") != "0")
        if asked.body.stream:
            return StreamingResponse(events(asked, whole), media_type="text/event-stream")
        return _json(whole)

    async def _models(self, request: Request) -> Response:
        self._handler(request)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "ppo-gym"}
        return _json({"object": "list", "data": [model]})

    def _handler(self, request: Request) -> Handler:
        key = request.headers.get("authorization", "").removeprefix("Bearer ")
        if (handler := self.handlers.get(key)) is None:
            message = "That is no key of an episode under way. Use the api_key that you were given."
            raise APIError(401, message, "invalid_api_key")
        return handler


def _json(body: object, status: int = 200) -> Response:
    """In ASCII, since a reply may end in half a character."""
    return Response(json.dumps(body), status, media_type="application/json")


async def _refusal(request: Request, error: APIError) -> Response:
    return _json(error.body, error.status)


async def _unknown_route(request: Request, error: HTTPException) -> Response:
    message = "Only POST /v1/chat/completions is served. Have the client use chat completions."
    return await _refusal(request, APIError(error.status_code, message, "unknown_url"))
