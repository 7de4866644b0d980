"""Reading an engine's answer on its way through: whole events, the model's name, and the tokens used."""

import json
import re
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

_USAGE = [re.compile(rb'"%s_tokens":\s*(\d{1,9})' % kind) for kind in (b"prompt", b"completion")]
_MODEL = re.compile(rb'"model":\s*"(?:[^"\\]|\\.)*"')
_CHARACTERS_PER_TOKEN = 4
MOST_ANSWER_BYTES = 2**27


async def whole_events(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Only whole events are passed on, so that an error can follow them if the engine dies."""
    pending = b""
    async for chunk in content.iter_any():
        pending += chunk
        ends = [at + len(mark) for mark in (b"\n\n", b"\r\n\r\n") if (at := pending.rfind(mark)) >= 0]
        if end := max(ends, default=0):
            yield pending[:end]
            pending = pending[end:]
        elif len(pending) > MOST_ANSWER_BYTES:
            raise aiohttp.ClientPayloadError("an event has no end")
    if pending.strip():
        _check_whole(pending.rpartition(b"data:")[2].replace(b"[DONE]", b"0"))
        yield pending


async def whole_body(answer: aiohttp.ClientResponse) -> bytes:
    body = await answer.read()
    if answer.status == 200 and answer.content_length is None:
        _check_whole(body)
    return body


def _check_whole(text: bytes) -> None:
    """An engine that ends its answer by closing the connection looks just like one that has died."""
    try:
        json.loads(text)
    except ValueError:
        raise aiohttp.ClientPayloadError("the answer stops short") from None


def renamed(answer: bytes, model: str) -> bytes:
    """Inside a JSON string every quote is escaped, so the pattern can't match generated text."""
    return _MODEL.sub(lambda _: b'"model":' + json.dumps(model).encode(), answer)


class Usage:
    """The engine's own count if it gives one. Otherwise an event is a token, and so are four characters."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request, self._events = request, 0
        self._stated: list[int | None] = [None, None]

    def see(self, answer: bytes, is_stream: bool) -> None:
        self._events += answer.count(b"data:") if is_stream else len(answer) // _CHARACTERS_PER_TOKEN
        if b'_tokens"' in answer:
            for index, pattern in enumerate(_USAGE):
                if counts := pattern.findall(answer):
                    self._stated[index] = int(counts[-1])

    def tokens(self) -> tuple[int, int]:
        prompt = self._request.get("messages") or self._request.get("prompt")
        inputs, outputs = self._stated
        return inputs or _characters(prompt, 6) // _CHARACTERS_PER_TOKEN, outputs or self._events


def _characters(prompt: Any, depth: int) -> int:
    """Of its text, and not of an image beside it. A number is a token."""
    if isinstance(prompt, dict):
        prompt = [prompt.get("content"), prompt.get("text")]
    if isinstance(prompt, list):
        return sum(_characters(part, depth - 1) for part in prompt) if depth else 0
    if isinstance(prompt, int):
        return _CHARACTERS_PER_TOKEN
    return len(prompt) if isinstance(prompt, str) else 0
