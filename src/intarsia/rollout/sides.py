"""One side's thread, and the account of its time."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager

from intarsia.errors import WorkerError
from intarsia.timeline import Span

_SPANS_KEPT = 240


class Side:
    """Runs work in order. Its thread is a daemon, so work that never returns can't keep a program alive."""

    def __init__(self, name: str) -> None:
        self.name, self.busy_s = name, 0.0
        self.spans: deque[Span] = deque(maxlen=_SPANS_KEPT)
        self._queue: queue.SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last: Future[None] | None = None

    @contextmanager
    def timed(self, step: int, envs: slice) -> Iterator[None]:
        start = time.perf_counter()
        yield
        end = time.perf_counter()
        self.busy_s += end - start
        which = f"environments {envs.start}-{envs.stop - 1}"
        self.spans.append(Span(self.name, which, f"step {step}", 1e3 * start, 1e3 * end))

    def submit(self, work: Callable[[], None], in_thread: bool) -> Future[None]:
        future: Future[None] = Future()
        if not in_thread and self.is_idle:
            _run(work, future, Exception)
            return future
        if self._thread is None:
            self._thread = threading.Thread(target=_serve, args=(self._queue,), name=self.name, daemon=True)
            self._thread.start()
        self._last = future
        self._queue.put((work, future))
        return future

    def finish(self, future: Future[None], timeout_s: float) -> None:
        if not future.done() and not wait([future], timeout_s).done:
            raise WorkerError(
                f"The {self.name} has not answered for {timeout_s:g} s. If it is slow, raise the time-out."
            )
        future.result()

    @property
    def is_idle(self) -> bool:
        return self._last is None or self._last.done()

    def settle(self, timeout_s: float) -> bool:
        """Whether all work has ended in time, well or badly."""
        wait([self._last] if self._last else [], timeout_s)
        return self.is_idle

    def close(self) -> None:
        self._queue.put(None)
        if self._thread and self.is_idle:
            self._thread.join()


def _serve(tasks: queue.SimpleQueue[tuple[Callable[[], None], Future[None]] | None]) -> None:
    while task := tasks.get():
        _run(*task, BaseException)
        del task


def _run(work: Callable[[], None], future: Future[None], kept: type[BaseException]) -> None:
    """In the caller's thread, Ctrl-C must not wait in a future."""
    try:
        work()
    except kept as error:
        future.set_exception(error)
    else:
        future.set_result(None)
