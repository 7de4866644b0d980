"""Progress goes to the `intarsia` logger, and to stderr when a person is watching."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar

_started: ContextVar[float | None] = ContextVar("started", default=None)
_INTERVAL_S = 3


@contextlib.contextmanager
def shown(when: bool = True) -> Iterator[None]:
    token = _started.set(_started.get() or (time.monotonic() if when else None))
    try:
        yield
    finally:
        _started.reset(token)


def say(text: str) -> None:
    logging.getLogger("intarsia").info(text)
    if (started := _started.get()) is not None:
        print(f"[{time.monotonic() - started:5.1f} s] {text}", file=sys.stderr, flush=True)


class Meter:
    """Says every few seconds how much of a stream is done."""

    def __init__(self, unit: str, is_shown: bool = True) -> None:
        self._unit, self._is_shown = unit, is_shown
        self._count = self._count_said = 0
        self._said_at = 0.0

    def add(self, count: int) -> None:
        # The first results wait for what is loaded on demand, and say nothing of the rate.
        if not self._count:
            self._count_said, self._said_at = count, time.monotonic()
        self._count += count
        if self._is_shown and count and (seconds := time.monotonic() - self._said_at) >= _INTERVAL_S:
            rate = (self._count - self._count_said) / seconds
            say(f"{self._count:,} {self._unit} done, {rate:,.{0 if rate >= 10 else 2}f} a second")
            self._count_said, self._said_at = self._count, self._said_at + seconds
