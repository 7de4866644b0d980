"""The official MCP client behind a plain function, for programs without an event loop."""

import contextlib
import os
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any

import anyio.from_thread
import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client
from mcp_types.version import LATEST_MODERN_VERSION

from intarsia.control.protocol import Transport
from intarsia.control.refusals import RefusalError
from intarsia.errors import InputError, summarize
from intarsia.hardware.sites import is_loopback

TOKEN_VARIABLE = "INTARSIA_CONTROL_TOKEN"
_CONNECT_S = 10


@contextlib.contextmanager
def session(url: str, token: str | None) -> Iterator[Transport]:
    if not url.startswith(("http://", "https://")):
        raise InputError(
            f"{url!r} is not a URL such as http://127.0.0.1:8765/mcp. For a folder, pass state=."
        )
    token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
    if not token or not (token.isascii() and token.isprintable()):
        raise InputError(f"The server needs a token. Pass token=, or set {TOKEN_VARIABLE}.")
    with anyio.from_thread.start_blocking_portal() as portal:
        with contextlib.closing(_Sessions(portal, url, token)) as sessions:
            yield sessions.call
        # A call that Ctrl-C cut short may still be waiting.
        portal.call(portal.stop, True)


class _Sessions:
    """A failed request ends the SDK's session. So a call has one to itself, which is kept if it succeeds."""

    def __init__(self, portal: anyio.from_thread.BlockingPortal, url: str, token: str) -> None:
        self._portal, self._url, self._token = portal, url, token
        self._idle: deque[tuple[mcp.Client, contextlib.ExitStack]] = deque()

    def call(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            with contextlib.ExitStack() as stack:
                client = self._take(stack)
                result = self._portal.call(client.call_tool, tool, arguments)
                self._idle.append((client, stack.pop_all()))
        except Exception as error:
            cause = error
            while isinstance(cause, ExceptionGroup):
                cause = cause.exceptions[0]
            if isinstance(cause, RefusalError):
                raise cause from None
            message = f"No answer from {self._url} ({summarize(cause)})."
            raise RefusalError("UNAVAILABLE", message, unanswered=True) from cause
        data = result.structured_content
        if result.is_error:
            raise RefusalError(data["code"], data["message"], **data["details"])
        return data

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    def _take(self, stack: contextlib.ExitStack) -> mcp.Client:
        with contextlib.suppress(IndexError):
            client, kept = self._idle.pop()
            stack.callback(kept.close)
            return client
        opening = self._portal.wrap_async_context_manager(_connected(self._url, self._token))
        # The SDK would wrap an error that passed through it, even Ctrl-C.
        client = opening.__enter__()
        stack.callback(opening.__exit__, None, None, None)
        return client


@contextlib.asynccontextmanager
async def _connected(url: str, token: str) -> AsyncIterator[mcp.Client]:
    async def check(response: httpx2.Response) -> None:
        if response.status_code == 401:
            raise RefusalError("POLICY_DENIED", "The server doesn't know this token.")
        if response.status_code == 404 and not url.rstrip("/").endswith("/mcp"):
            raise RefusalError(
                "INVALID_ARGUMENT", f"Nothing is served at {url}. A server's URL ends in /mcp."
            )

    async with (
        httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {token}"},
            # A wait in the queue or a run may take as long as it was allowed to.
            timeout=httpx2.Timeout(_CONNECT_S, read=None),
            # A proxy would get the token of a request to this machine in the clear.
            trust_env=not is_loopback(httpx2.URL(url).host),
            event_hooks={"response": [check]},
        ) as http,
        # This version has no handshake, so a client outlives a restart of the server.
        mcp.Client(streamable_http_client(url, http_client=http), mode=LATEST_MODERN_VERSION) as client,
    ):
        yield client
