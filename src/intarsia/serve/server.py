"""The routes of `intarsia serve`, and its life from the first request to the last."""

import asyncio
import contextlib
import functools
import gc
import socket
import sys
from collections.abc import Callable, Sequence

from intarsia.http.front import Front, Route
from intarsia.http.hosting import Hosting
from intarsia.http.metrics import Metrics
from intarsia.http.refusals import as_cohere, as_openai, as_tei
from intarsia.serve.catalog import Catalog
from intarsia.serve.routes import cohere, completions, embeddings, hub, tei, transcriptions

_ROUTES = (
    ("POST", "/v1/embeddings", embeddings.embed, as_openai),
    ("POST", "/v1/chat/completions", completions.chat, as_openai),
    ("POST", "/v1/completions", completions.complete, as_openai),
    ("POST", "/v1/audio/transcriptions", transcriptions.transcribe, as_openai),
    ("POST", "/embed", tei.embed, as_tei),
    ("POST", "/rerank", tei.rerank, as_tei),
    ("POST", "/predict", tei.predict, as_tei),
    ("POST", "/similarity", tei.similarity, as_tei),
    ("GET", "/info", tei.info, as_tei),
    ("POST", "/v1/rerank", cohere.rerank, as_cohere),
    ("POST", "/v2/rerank", cohere.rerank, as_cohere),
    ("POST", "/", hub.run_task, as_tei),
)
# A model's thread waits so long for Python after each call, while requests keep the other one busy.
_SWITCH_S = 0.0002


class Server(Front):
    def __init__(self, catalog: Catalog, keys: Sequence[str]) -> None:
        super().__init__(catalog.lanes, keys, catalog.limits, Metrics())
        self._catalog = catalog

    def routes(self) -> list[Route]:
        routes = [*super().routes(), Route("GET", "/", self._health)]
        for method, path, handler, dialect in _ROUTES:
            routes.append(Route(method, path, functools.partial(handler, self._catalog), dialect))
        # So one URL suits every client, although OpenAI's expects it to end in /v1.
        openai = [route for route in routes if route.dialect is as_openai and route.path.startswith("/v1/")]
        return [*routes, *(route._replace(path=route.path.removeprefix("/v1")) for route in openai)]

    def is_ready(self) -> bool:
        """It listens only once its models are loaded."""
        return True

    def refresh_gauges(self) -> None:
        for name, lane in self._catalog.lanes.items():
            self._metrics.running.labels(name).set(running := min(lane.running, lane.requests))
            self._metrics.waiting.labels(name).set(lane.requests - running)


def serve(catalog: Catalog, keys: Sequence[str], listener: socket.socket, ready: Callable[[], None]) -> None:
    async def run() -> None:
        with contextlib.ExitStack() as stack:
            for lane in catalog.lanes.values():
                stack.enter_context(lane.working(catalog.limits.max_waiting))
            hosting = Hosting(Server(catalog, keys), listener)
            await hosting.start()
            ready()
            await hosting.asked_to_stop()
            await hosting.drain()
            await hosting.close()

    sys.setswitchinterval(_SWITCH_S)
    # What is loaded stays, and so is never scanned. What requests leave in cycles goes before it piles up.
    gc.freeze()
    gc.set_threshold(2000)
    asyncio.run(run())
    gc.unfreeze()
