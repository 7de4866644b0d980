"""A model's thread and its bounded queue. Requests cross to it as jobs, and results come back as events."""

import asyncio
import contextlib
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from intarsia.http.refusals import Refusal

# No token is longer on average, so a longer text is refused or cut before it is tokenized.
CHARACTERS_A_TOKEN = 250
_HELPERS = 3
_END = object()


class Job:
    """Only the lane's thread does its work. Once it `has_ended`, from either side, no more is done."""

    def __init__(self) -> None:
        self.events, self.has_ended, self.has_begun = asyncio.Queue[Any](), False, False

    def drop(self) -> None:
        """Lets go of what it holds of the model."""


J = TypeVar("J", bound=Job)
T = TypeVar("T")


class Lane(ABC, Generic[J]):
    """It works on `width` places at once. `kind` says what the model is for."""

    kind: str
    width: int

    def __init__(self, name: str) -> None:
        self.name, self._taken, self._places = name, 0, 0
        self._arrivals, self._outbox = queue.SimpleQueue[J | None](), list[tuple[Job, Any]]()
        self._jobs: list[J] = []
        self.requests, self._helpers = 0, ThreadPoolExecutor(_HELPERS)

    @abstractmethod
    def advance(self, jobs: list[J]) -> None:
        """Does a short share of the work, such as one batch. It may reorder the jobs."""

    def rest(self) -> None:
        """After the last job has gone."""

    @property
    def running(self) -> int:
        return sum(job.has_begun and not job.has_ended for job in list(self._jobs))

    @contextlib.contextmanager
    def working(self, max_waiting: int) -> Iterator[None]:
        self._places, loop = self.width + max_waiting, asyncio.get_running_loop()
        (thread := threading.Thread(target=self._work, args=[loop], name=self.name, daemon=True)).start()
        try:
            yield
        finally:
            self._arrivals.put(None)
            thread.join()

    @contextlib.contextmanager
    def admitting(self, places: int = 1) -> Iterator[None]:
        """Around all of a request's work. One that is larger than the queue gets in when that is empty."""
        if self._taken and self._taken + places > self._places:
            raise Refusal(429, "queue_full", f"Too many requests are waiting for {self.name}.")
        self._taken, self.requests = self._taken + places, self.requests + 1
        try:
            yield
        finally:
            self._taken, self.requests = self._taken - places, self.requests - 1

    async def aside(self, function: Callable[..., T], *arguments: Any) -> T:
        """Work that is too slow for the event loop, and that the model's thread shouldn't wait for."""
        return await asyncio.get_running_loop().run_in_executor(self._helpers, function, *arguments)

    @contextlib.contextmanager
    def results_of(self, job: J) -> Iterator[AsyncIterator[Any]]:
        """Leaving the block ends the job."""
        self._arrivals.put(job)
        try:
            yield _Events(job)
        finally:
            job.has_ended = True

    def post(self, job: J, event: Any) -> None:
        self._outbox.append((job, event))

    def end(self, job: J, error: Exception | None = None) -> None:
        job.has_ended = True
        self.post(job, error or _END)

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while self._take_arrivals():
            try:
                self._advance_or_rest()
            # A panic in a tokenizer's or a grammar's Rust is no `Exception`.
            except BaseException as error:
                for job in self._jobs:
                    self.end(job, error if isinstance(error, Exception) else RuntimeError(error))
            if self._outbox:
                loop.call_soon_threadsafe(_deliver, self._outbox)
                self._outbox = []

    def _take_arrivals(self) -> bool:
        while not (self._jobs and self._arrivals.empty()):
            if (job := self._arrivals.get()) is None:
                return False
            self._jobs.append(job)
        return True

    def _advance_or_rest(self) -> None:
        for job in [job for job in self._jobs if job.has_ended]:
            self._jobs.remove(job)
            job.drop()
        if self._jobs:
            self.advance(self._jobs)
        else:
            self.rest()


class _Events:
    def __init__(self, job: Job) -> None:
        self._events = job.events

    def __aiter__(self) -> "_Events":
        return self

    async def __anext__(self) -> Any:
        if (event := await self._events.get()) is _END:
            raise StopAsyncIteration
        if isinstance(event, Exception):
            raise event
        return event


def _deliver(outbox: list[tuple[Job, Any]]) -> None:
    for job, event in outbox:
        job.events.put_nowait(event)
