"""An answer of the engine as text, while it comes."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from intarsia.errors import InputError
from intarsia.generate.engine import Engine, Request
from intarsia.runtime.text_stream import Decode, TextStream
from intarsia.units import plural


@dataclass(frozen=True)
class Reading:
    """How tokens become text, and what ends it besides the request's stops.

    The `unspoken` stops have no text. `is_whole` says whether tokens are all that a schema asks for.
    """

    decode: Decode
    unspoken: Collection[int] = ()
    stop_strings: Sequence[str] = ()
    seconds: float = math.inf
    is_whole: Callable[[Sequence[int]], bool] | None = None


class Reply:
    """Iterating gives its text in pieces. To follow several, `wait` for any one and `read` them all.

    Its `ending` is that of the engine's answer, or "time".
    """

    def __init__(self, engine: Engine, request: Request, reading: Reading) -> None:
        self.request, self.tokens, self.ending = request, list[int](), ""
        self._engine, self._reading, self._answer = engine, reading, engine.submit(request)
        self._stream, self._tail = TextStream(reading.decode), ""
        self._deadline = time.monotonic() + reading.seconds

    def __iter__(self) -> Iterator[str]:
        """A piece may be empty."""
        try:
            while not self.ending:
                self.wait()
                yield self.read()
        finally:
            self.cancel()

    @property
    def reused(self) -> int:
        return self._answer.reused

    @property
    def error(self) -> Exception | None:
        return self._answer.error if self.ending == "error" else None

    def wait(self) -> None:
        """For a token that isn't read yet, or the end. `text` raises the answer's own error."""
        try:
            self._engine.wait(self._answer, len(self.tokens) + 1)
        except Exception as error:
            if error is not self._answer.error:
                raise

    def read(self) -> str:
        """The text that has come since the last call."""
        if self.ending:
            return ""
        reading, ending, text = self._reading, str(self._answer.ending), ""
        for token in self._answer.new[len(self.tokens) :]:
            self.tokens.append(token)
            text += (piece := "" if token in reading.unspoken else self._stream.add(token))
            if self._completes_a_stop(piece):
                ending = "stop"
                break
        if not ending and self.tokens and time.monotonic() > self._deadline:
            ending = "time"
        if ending:
            self.ending = ending
            self.cancel()
            text += self._stream.flush()
        return text

    def cancel(self) -> None:
        self.ending = self.ending or "cancelled"
        self._answer.ending = self._answer.ending or "cancelled"

    def text(self) -> str:
        """All of it, once it has ended."""
        reading = self._reading
        if self.error:
            raise self.error
        if reading.is_whole and self.ending != "cancelled" and not reading.is_whole(self.tokens):
            raise InputError(
                f"The answer stops after {plural(len(self.tokens), 'token')}, before its JSON is whole. "
                "Raise --max-new-tokens, or bound the schema with maxLength, maxItems and maximum."
            )
        return reading.decode([token for token in self.tokens if token not in reading.unspoken])

    def _completes_a_stop(self, piece: str) -> bool:
        if not (stops := self._reading.stop_strings):
            return False
        self._tail = self._tail[-max(map(len, stops)) :] + piece
        return any(stop in self._tail for stop in stops)
