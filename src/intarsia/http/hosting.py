"""A front on its socket, from the first request until a signal has ended it."""

import asyncio
import os
import signal
import socket

from aiohttp import web

from intarsia import progress
from intarsia.hardware.sites import format_address
from intarsia.http.front import Front

# What was cut short gets a moment to say so.
_LAST_WORDS_S = 1


def url_of(listener: socket.socket) -> str:
    return f"http://{format_address(*listener.getsockname()[:2])}"


class Hosting:
    def __init__(self, front: Front, listener: socket.socket) -> None:
        self._front, self._listener = front, listener
        self._asked, self._hurried = asyncio.Event(), asyncio.Event()
        self._runner = web.AppRunner(
            front.application(),
            handler_cancellation=True,
            access_log=None,
            auto_decompress=False,
            shutdown_timeout=_LAST_WORDS_S,
        )

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener, backlog=4096).start()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(
                number, lambda: (self._hurried if self._asked.is_set() else self._asked).set()
            )
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            loop.add_signal_handler(signal.SIGHUP, self._hang_up)

    async def asked_to_stop(self) -> None:
        await self._asked.wait()

    async def drain(self) -> None:
        """Until the requests under way have ended, a second signal comes, or the time is up."""
        progress.say("Finishing the requests under way. Interrupt again to cut them short")
        for site in self._runner.sites:
            await site.stop()
        waits = [asyncio.create_task(self._front.drain()), asyncio.create_task(self._hurried.wait())]
        await asyncio.wait(
            waits, timeout=self._front.limits.drain_timeout_s, return_when=asyncio.FIRST_COMPLETED
        )

    async def close(self) -> None:
        await self._runner.cleanup()

    def _hang_up(self) -> None:
        """The terminal has gone, and writing to it would fail."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        self._asked.set()
