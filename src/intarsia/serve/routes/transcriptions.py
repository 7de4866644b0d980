"""OpenAI's transcriptions."""

import contextlib
import math
import tempfile
import zlib
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any, Literal

import aiohttp
from aiohttp import web
from pydantic import ConfigDict, Field

from intarsia.errors import InputError, summarize
from intarsia.http.exchange import Exchange, event, json_response
from intarsia.http.refusals import invalid
from intarsia.inputs.sounds import Sound, read_sound
from intarsia.serve.catalog import Catalog
from intarsia.serve.listener import SPEECH_MODEL, Listener, Recording
from intarsia.serve.routes.fields import Fields, parse

if TYPE_CHECKING:
    from intarsia.hf.transcription import Window

_MOST_FIELD_BYTES, _MOST_FIELDS = 2**14, 32
_FRAMES_A_SECOND = 100


class _Request(Fields):
    # A form has only texts.
    model_config = ConfigDict(strict=False)
    model: str | None = None
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: Annotated[float, Field(ge=0, le=1)] = 0
    timestamp_granularities: list[Literal["segment"]] = Field(default=[])
    stream: bool = False


async def transcribe(catalog: Catalog, exchange: Exchange) -> web.StreamResponse | None:
    if exchange.request.content_type != "multipart/form-data":
        raise invalid(None, "The body must be multipart/form-data, with the recording as `file`.")
    with tempfile.NamedTemporaryFile() as file:
        async with exchange.receiving(most := catalog.limits.max_upload_bytes):
            try:
                fields = await _read_form(exchange, file, most)
            except (ValueError, AssertionError, RuntimeError, aiohttp.http.HttpProcessingError) as error:
                raise invalid(None, f"The form can't be read: {summarize(error)}") from None
        request = parse(_Request, fields)
        if request.stream and request.response_format not in ("json", "text"):
            raise invalid("stream", f"A stream has only text, and so can't be {request.response_format}.")
        async with _windows(catalog, exchange, request, file) as windows:
            if request.stream:
                await _stream(exchange, windows)
                return None
            return _answer(request, [window async for window in windows])


async def transcribe_body(catalog: Catalog, exchange: Exchange) -> web.Response:
    """The body is the recording. Its start may have been read."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(exchange.body)
        async with exchange.receiving(most := catalog.limits.max_upload_bytes):
            async for chunk in exchange.request.content.iter_any():
                exchange.hold(len(chunk), most)
                file.write(chunk)
        async with _windows(catalog, exchange, _Request(), file) as windows:
            return json_response({"text": _text_of([window async for window in windows]).strip()})


async def _read_form(exchange: Exchange, file: IO[bytes], most_bytes: int) -> dict[str, Any]:
    fields, names = dict[str, Any](), list[str]()
    async for part in await exchange.request.multipart():
        if not isinstance(part, aiohttp.BodyPartReader) or not part.name or len(names) == _MOST_FIELDS:
            raise ValueError("it has a part with no name, or too many")
        if (name := part.name) in names and not name.endswith("[]"):
            raise invalid(name[:80], f"`{name[:80]}` is given twice.")
        if name == "file" and part.filename is None and "Content-Type" not in part.headers:
            raise invalid("file", "`file` is a text, and must be an upload. With curl, write file=@NAME.")
        names.append(name)
        value = bytearray()
        write: Callable[[bytes], object] = file.write if name == "file" else value.extend
        while chunk := await part.read_chunk(2**16):
            exchange.hold(len(chunk), most_bytes)
            write(chunk)
            if len(value) > _MOST_FIELD_BYTES:
                raise invalid(name[:80], f"`{name[:80]}` is over {_MOST_FIELD_BYTES:,} bytes.")
        if name.removesuffix("[]") == "timestamp_granularities":
            fields.setdefault("timestamp_granularities", []).append(value.decode())
        elif value:
            fields[name] = value.decode()
    if "file" not in names:
        raise invalid("file", "`file` is missing.", "missing_required_parameter")
    return fields


@contextlib.asynccontextmanager
async def _windows(
    catalog: Catalog, exchange: Exchange, request: _Request, file: IO[bytes]
) -> AsyncIterator[AsyncIterator["Window"]]:
    listener: Listener = catalog.lane(exchange, request.model, SPEECH_MODEL)
    transcriber = listener.transcriber(request.language, request.temperature, request.prompt)
    file.flush()
    with listener.admitting():
        sound = await listener.aside(_sound_in, Path(file.name), catalog.limits.max_audio_s)
        timed = request.response_format not in ("json", "text")
        with listener.results_of(Recording(transcriber, sound, timed)) as windows:
            yield windows


def _sound_in(path: Path, most_seconds: float) -> Sound:
    """It is decoded to its end, so that a fault shows before any work."""
    try:
        is_long = (sound := read_sound(path)).lasts_over(most_seconds)
    except Exception as error:
        # The message would name the temporary file.
        cause = (error.__cause__ or error) if isinstance(error, InputError) else error
        reason = getattr(cause, "strerror", None) or str(cause)
        raise invalid("file", f"`file` can't be read as audio: {reason}. Check or convert it.") from None
    if is_long:
        raise invalid("file", f"The recording lasts over {most_seconds:g} s. Split it.", "audio_too_long")
    return sound


async def _stream(exchange: Exchange, windows: AsyncIterator["Window"]) -> None:
    text = ""
    async for window in windows:
        piece = _text_of([window])
        text += (piece := piece if text else piece.lstrip())
        await exchange.write(event({"type": "transcript.text.delta", "delta": piece}))
    await exchange.write(event({"type": "transcript.text.done", "text": text.strip()}))


def _answer(request: _Request, windows: Sequence["Window"]) -> web.Response:
    from intarsia.api.subtitles import subtitles_of

    text, form, seconds = _text_of(windows).strip(), request.response_format, windows[-1].seconds
    usage = {"type": "duration", "seconds": math.ceil(seconds)}
    if form == "json":
        return json_response({"text": text, "usage": usage})
    if form == "text":
        return web.Response(text=f"{text}\n")
    starts = [0, *(window.done for window in windows[:-1])]
    segments = [
        vars(segment)
        | {"seek": round(start * _FRAMES_A_SECOND), "temperature": request.temperature}
        | {"compression_ratio": len(spoken := _text_of([window]).encode()) / len(zlib.compress(spoken))}
        for window, start in zip(windows, starts, strict=True)
        for segment in window.segments
    ]
    if form != "verbose_json":
        return web.Response(text=subtitles_of(segments, is_web=form == "vtt"))
    segments = [{"id": number} | segment for number, segment in enumerate(segments)]
    facts = {"task": "transcribe", "language": windows[0].language_name, "duration": seconds}
    return json_response(facts | {"text": text, "segments": segments, "usage": usage})


def _text_of(windows: Sequence["Window"]) -> str:
    return "".join(segment.text for window in windows for segment in window.segments)
