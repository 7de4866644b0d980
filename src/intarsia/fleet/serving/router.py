"""Choosing an engine for each request, and a bounded queue for when all are full."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import aiohttp

_Answer = contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]


class QueueFullError(Exception):
    pass


@dataclass(eq=False)
class Engine:
    """It gets requests only while it is usable. `name` is what it calls its model."""

    id: str
    url: str
    name: str
    rate: float
    slots: int
    key: str = field(default="", repr=False, kw_only=True)
    is_healthy: bool = False
    is_open: bool = True
    in_flight: int = 0
    turn: float = 0.0
    answers: set[aiohttp.ClientResponse] = field(default_factory=set)
    session: aiohttp.ClientSession = field(
        default_factory=lambda: aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(sock_connect=5),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
    )

    @property
    def is_usable(self) -> bool:
        return self.is_healthy and self.is_open

    def ask(self, path: str, body: bytes | None = None, **options: Any) -> _Answer:
        """A GET, or with a `body` a POST. The key must not follow a redirect."""
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        if body is not None:
            headers["Content-Type"] = "application/json"
        send = self.session.get if body is None else self.session.post
        return send(self.url + path, data=body, headers=headers, allow_redirects=False, **options)

    async def close(self) -> None:
        """End the requests that an engine which hangs would hold for ever."""
        for answer in list(self.answers):
            answer.close()
        await self.session.close()


@dataclass(eq=False)
class _Waiter:
    granted: "asyncio.Future[Engine]"
    avoiding: Collection[Engine]


class Router:
    """One model's engines. `suspect` is told when one of them has failed a request."""

    def __init__(self, most_waiting: int, suspect: Callable[[], None]) -> None:
        self.engines: list[Engine] = []
        self.suspect, self._most_waiting = suspect, most_waiting
        self._waiters: deque[_Waiter] = deque()
        self._turn = 0.0

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    @contextlib.asynccontextmanager
    async def slot(self, timeout_s: float, avoiding: Collection[Engine] = ()) -> AsyncIterator[Engine]:
        """Raises `QueueFullError` or `TimeoutError`.

        A request that is tried again keeps its place in front.
        """
        engine = None if self._waiters else self._take(avoiding)
        engine = engine or await self._wait(timeout_s, avoiding)
        try:
            yield engine
        finally:
            self._release(engine)

    def admit(self) -> None:
        """Call it whenever an engine may have become free."""
        while self._waiters:
            if not self._waiters[0].granted.done():
                if (engine := self._take(self._waiters[0].avoiding)) is None:
                    return
                self._waiters[0].granted.set_result(engine)
            self._waiters.popleft()

    async def _wait(self, timeout_s: float, avoiding: Collection[Engine]) -> Engine:
        if len(self._waiters) >= self._most_waiting and not avoiding:
            raise QueueFullError
        waiter = _Waiter(asyncio.get_running_loop().create_future(), avoiding)
        (self._waiters.appendleft if avoiding else self._waiters.append)(waiter)
        try:
            async with asyncio.timeout(timeout_s):
                return await waiter.granted
        except BaseException:
            if waiter in self._waiters:
                self._waiters.remove(waiter)
            elif not waiter.granted.cancelled():
                self._release(waiter.granted.result())
            raise

    def _take(self, avoiding: Collection[Engine]) -> Engine | None:
        """The least loaded for its planned rate.

        Equally loaded ones take turns in proportion to their rates.
        """
        free = [engine for engine in self.engines if engine.is_usable and engine.in_flight < engine.slots]
        if not free:
            return None
        for candidate in free:
            # One that is new, or was passed over, has no backlog of turns to claim.
            candidate.turn = max(candidate.turn, self._turn - 1 / candidate.rate)
        engine = min(
            free, key=lambda engine: (engine in avoiding, engine.in_flight / engine.rate, engine.turn)
        )
        self._turn = engine.turn
        engine.turn += 1 / engine.rate
        engine.in_flight += 1
        return engine

    def _release(self, engine: Engine) -> None:
        engine.in_flight -= 1
        self.admit()
