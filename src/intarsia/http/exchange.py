"""One request and its answer: reading the body within the limits, and writing JSON or a stream of events."""

import asyncio
import codecs
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import orjson
from aiohttp import web

from intarsia.http.limits import Limits
from intarsia.http.refusals import Dialect, Refusal, invalid

END_OF_STREAM = b"data: [DONE]\n\n"


@dataclass
class Room:
    """The bytes that all requests' bodies may still take."""

    left: int


class Exchange:
    """A handler sets the `model` once it is known to be ours, and the `tokens` that went in and came out."""

    def __init__(self, request: web.Request, dialect: Dialect, limits: Limits, room: Room) -> None:
        self.request, self.dialect, self._limits, self._room = request, dialect, limits, room
        self.model, self.outcome, self.tokens = "", "cancelled", (0, 0)
        self.started, self.first_byte_s = time.monotonic(), 0.0
        self.body, self._held = b"", 0
        self.stream: web.StreamResponse | None = None

    async def json(self, loads: Callable[[bytes], Any] = orjson.loads) -> dict[str, Any]:
        """It may be asked for again."""
        most, chunks = self._limits.max_body_bytes, [self.body]
        async with self.receiving(most):
            async for chunk in self.request.content.iter_any():
                self.hold(len(chunk), most)
                chunks.append(chunk)
        self.body = b"".join(chunks)
        try:
            fields = loads(self.body.removeprefix(codecs.BOM_UTF8))
        except (ValueError, RecursionError) as error:
            raise invalid(None, f"The body is not valid JSON in UTF-8: {error}.", "invalid_json") from None
        if not isinstance(fields, dict):
            raise invalid(None, "The body must be a JSON object.")
        return fields

    @contextlib.asynccontextmanager
    async def receiving(self, most_bytes: int) -> AsyncIterator[None]:
        """Around the reading of a body, whose every part the reader has to `hold`."""
        if (self.request.content_length or 0) > most_bytes:
            raise _too_large(most_bytes)
        if (coding := self.request.headers.get("Content-Encoding", "identity")) != "identity":
            raise Refusal(415, "compressed_body", f"The body is in {coding[:40]}. Send it uncompressed.")
        # The time is for each `max_body_bytes`, since an upload may be larger.
        seconds = self._limits.body_timeout_s * max(most_bytes / self._limits.max_body_bytes, 1)
        try:
            async with asyncio.timeout(None if self.request.content.is_eof() else seconds):
                yield
        except TimeoutError:
            raise Refusal(408, "body_timeout", "The body didn't arrive in time.") from None
        except web.RequestPayloadError:
            raise invalid(None, "The body stops short.", "invalid_json") from None

    def hold(self, count: int, most_bytes: int) -> None:
        self._held += count
        self._room.left -= count
        if self._held > most_bytes:
            raise _too_large(most_bytes)
        if self._room.left < 0:
            raise Refusal(429, "queue_full", "Too many large requests are under way. Try again soon.")

    def release(self) -> None:
        self._room.left += self._held

    async def open_stream(self, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        usual = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        self.stream = web.StreamResponse(status=status, headers={**usual, **(headers or {})})
        self.first_byte_s = time.monotonic() - self.started
        await self.stream.prepare(self.request)

    async def write(self, events: bytes) -> None:
        """Raises `ConnectionError` if the client has left, or has stopped reading."""
        if self.stream is None:
            await self.open_stream()
        assert self.stream is not None
        if events.rstrip().endswith(END_OF_STREAM.rstrip()):
            # Clients may leave as soon as they have read this.
            self.outcome = str(self.stream.status)
        await self._within_time(self.stream.write(events))

    async def finish(self, response: web.StreamResponse) -> None:
        """Until the system has the answer's last byte, which a shutdown must not cut off."""

        async def send() -> None:
            await response.prepare(self.request)
            await response.write_eof()
            if (transport := self.request.transport) and transport.get_write_buffer_size():
                transport.set_write_buffer_limits(0)
                await self.request.writer.drain()

        with contextlib.suppress(ConnectionError):
            await self._within_time(send())

    async def _within_time(self, writing: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(self._limits.write_timeout_s):
                await writing
        except TimeoutError:
            # It would hold its place, and hold up a drain.
            if self.request.transport:
                self.request.transport.abort()
            raise ConnectionError from None


def event(data: Any) -> bytes:
    return b"data: %s\n\n" % orjson.dumps(data)


def json_response(data: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    body = orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def _too_large(most_bytes: int) -> Refusal:
    return Refusal(413, "body_too_large", f"The body is over {most_bytes} bytes.")
