"""The tools as an MCP server, over stdio or streamable HTTP."""

import asyncio
import contextlib
import json
import os
import secrets
import signal
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import anyio
import mcp_types as types
import uvicorn
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from intarsia.control.config import Config, Principal, token_digest
from intarsia.control.plane import Plane
from intarsia.control.protocol.tools import TOOLS, Call
from intarsia.control.refusals import RefusalError
from intarsia.errors import InputError
from intarsia.hardware.sites import format_address

_INSTRUCTIONS = (
    "Devices that serve one user at a time and can be harmed. Discover, describe, reserve, invoke, release. "
    "A result with `simulated: true` is not from hardware. Repeat a refused call only if it is `retryable`. "
    "Only a person can give an approval or lift a quarantine."
)
# Each call that waits in a queue or for a device takes one.
_THREADS = 2048
_GRACE_S = 2


def serve_stdio(plane: Plane) -> None:
    server = _server(plane, lambda: plane.config.stdio)

    async def serve() -> None:
        async with stdio_server() as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())

    anyio.run(serve)


def serve_http(
    plane: Plane, principals: Mapping[str, Principal], listener: socket.socket, ready: Callable[[str], None]
) -> None:
    """`principals` is by the digest of each one's token."""
    by_name = {principal.name: principal for principal in principals.values()}

    class Verifier:
        async def verify_token(self, token: str) -> AccessToken | None:
            if (principal := principals.get(token_digest(token))) is None:
                return None
            return AccessToken(token=token, client_id=principal.name, scopes=sorted(principal.scopes))

    def caller() -> Principal:
        token = get_access_token()
        assert token
        return by_name[token.client_id]

    host, port = listener.getsockname()[:2]
    origin = f"http://{format_address(host, port)}"
    # With no sessions, a client outlives a restart of the server, as its lease does.
    app = _server(plane, caller).streamable_http_app(
        json_response=True,
        json_cancel_on_disconnect=True,
        stateless_http=True,
        host=host,
        auth=AuthSettings.model_validate({"issuer_url": origin, "resource_server_url": None}),
        token_verifier=Verifier(),
    )
    # Connections inherit this. Without it, each reply waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Uvicorn raises the signal again once it has stopped, which must not cut off runs under way.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        ready(f"{origin}/mcp")
        settings = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=_GRACE_S, ws="none")
        uvicorn.Server(settings).run([listener])


def principals_of(config: Config, token_file: Path) -> dict[str, Principal]:
    """If CONFIG lists no tokens, there is one for this user in `token_file`."""
    if config.tokens:
        found: dict[str, Principal] = {token.digest(): token for token in config.tokens}
        if len(found) < len(config.tokens):
            raise InputError("Two of the tokens are the same. Give each principal its own.")
        return found
    try:
        with open(token_file, "a+", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.seek(0)
            if not (secret := file.read().strip()):
                file.write(secret := secrets.token_hex(24))
    except OSError as error:
        raise InputError(
            f"Can't use {token_file}: {error.strerror}. List tokens in CONFIG instead."
        ) from error
    return {token_digest(secret): config.stdio}


def _server(plane: Plane, caller: Callable[[], Principal]) -> Server[Any]:
    # anyio's threads cost two more turns of the event loop on each call.
    threads = ThreadPoolExecutor(_THREADS)
    listed = {
        name: types.Tool(
            name=name,
            description=kind.__doc__,
            input_schema=kind.model_json_schema(),
            annotations=types.ToolAnnotations(read_only_hint=scope == "read"),
        )
        for name, (scope, kind, _) in TOOLS.items()
    }

    async def list_tools(_: Any, __: Any) -> types.ListToolsResult:
        scopes = caller().scopes
        return types.ListToolsResult(
            tools=[tool for name, tool in listed.items() if TOOLS[name][0] in scopes]
        )

    async def call_tool(_: Any, given: types.CallToolRequestParams) -> types.CallToolResult:
        call = Call(plane, caller())
        try:
            # A run goes on to its end if the client leaves. Only a wait in the queue is given up.
            data = await asyncio.wrap_future(threads.submit(call.answer, given.name, given.arguments or {}))
            is_error = False
        except RefusalError as refusal:
            data, is_error = refusal.to_dict(), True
        finally:
            call.cancelled.set()
        text = types.TextContent(type="text", text=json.dumps(data))
        return types.CallToolResult(content=[text], structured_content=data, is_error=is_error)

    return Server(
        "intarsia-control",
        version=version("intarsia"),
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
