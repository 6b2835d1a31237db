"""Real servers: `servers.py mcp`, or `servers.py http FD` for all kinds on a socket."""

import enum
import os
import socket
import sys


def mcp_server():
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

    server = MCPServer("sums", log_level="CRITICAL")

    @server.tool()
    def add(a: int) -> int:
        """Adds one."""
        if a < 0:
            raise ToolError("No negative numbers.")
        return a + 1

    @server.tool()
    def process() -> int:
        """Says which process this is."""
        return os.getpid()

    return server


def http_app():
    from fastmcp import FastMCP
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
    from openenv.core.env_server.mcp_environment import MCPEnvironment
    from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
    from starlette.responses import JSONResponse

    counts = {"opened": 0, "open": 0}

    class Guess(Action):
        number: int

    class Side(enum.StrEnum):
        LEFT, RIGHT = "left", "right"

    class Turn(Action):
        side: Side

    class Hint(Observation):
        hint: str

    class Guessing(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state, secret = State(), None

        def reset(self, seed=None, episode_id=None, most=9):
            if self.secret is None:
                counts.update(opened=counts["opened"] + 1, open=counts["open"] + 1)
            self.secret = seed % most
            return Hint(hint=f"Guess a number under {most}.")

        def step(self, action, **kwargs):
            if action.number == self.secret:
                return Hint(hint="Yes.", done=True, reward=1)
            is_low = action.number < self.secret
            return Hint(hint="Higher." if is_low else "Lower.", reward=None if is_low else -0.25)

        def close(self):
            counts["open"] -= self.secret is not None

    class WithTools(MCPEnvironment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def __init__(self):
            tools = FastMCP("tools")

            @tools.tool
            def add(a: int) -> int:
                """Adds one."""
                return a + 1

            super().__init__(tools)

        def reset(self, seed=None, episode_id=None, **kwargs):
            return Observation()

        def _step_impl(self, action, **kwargs):
            return Observation()

    app = mcp_server().streamable_http_app()
    app.add_route("/counts", lambda request: JSONResponse(counts))
    app.mount("/guess", create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=4))
    app.mount("/turn", create_fastapi_app(Guessing, Turn, Hint))
    app.mount("/tools", create_fastapi_app(WithTools, CallToolAction, CallToolObservation, 4))
    return app


if sys.argv[1] == "mcp":
    mcp_server().run()
else:
    import uvicorn

    config = uvicorn.Config(http_app(), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
