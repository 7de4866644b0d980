"""The front of a server: who may call, the routes that all have, and how each request ends and is counted."""

import asyncio
import contextlib
import functools
import logging
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import prometheus_client
from aiohttp import web
from yarl import URL

from intarsia.errors import IndexRangeError, InputError, summarize
from intarsia.hardware.sites import is_loopback
from intarsia.http.exchange import Exchange, Room, event, json_response
from intarsia.http.limits import KEYS_VARIABLE, Limits
from intarsia.http.metrics import Metrics
from intarsia.http.refusals import Dialect, Refusal, as_openai, invalid, unknown_model

Handler: TypeAlias = Callable[[Exchange], Awaitable[web.StreamResponse | None]]
"""It gives nothing if it has written a stream."""
# The requests under way may hold so many bodies of the largest size.
_BODIES_HELD = 256


class Route(NamedTuple):
    method: str
    path: str
    handler: Handler
    dialect: Dialect = as_openai


class Front(ABC):
    def __init__(
        self, models: Collection[str], keys: Sequence[str], limits: Limits, metrics: Metrics
    ) -> None:
        self.limits, self._names, self._metrics = limits, models, metrics
        self._keys, self._created = [key.encode() for key in keys], int(time.time())
        self._room = Room(max(_BODIES_HELD * limits.max_body_bytes, 2**30))
        self._under_way, self._is_closing, self._idle = 0, False, asyncio.Event()

    @abstractmethod
    def is_ready(self) -> bool:
        """Whether every model can be served."""

    @abstractmethod
    def refresh_gauges(self) -> None: ...

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/models", self._models),
            Route("GET", "/v1/models/{model:.+}", self._model),
            Route("GET", "/health", self._health),
            Route("GET", "/metrics", self._expose_metrics),
        ]

    def application(self) -> web.Application:
        app = web.Application()
        for route in [*self.routes(), Route("*", "/{path:.*}", self._unknown)]:
            app.add_routes([web.route(route.method, route.path, functools.partial(self._answer, route))])
        return app

    async def drain(self) -> None:
        """Refuses new requests, and waits for those under way."""
        self._is_closing = True
        if self._under_way:
            await self._idle.wait()

    def check_known(self, model: str) -> None:
        if model not in self._names:
            raise unknown_model(model, self._names)

    async def _answer(self, route: Route, request: web.Request) -> web.StreamResponse:
        exchange = Exchange(request, route.dialect, self.limits, self._room)
        self._under_way += 1
        try:
            await exchange.finish(response := await self._response(route, exchange))
            return response
        finally:
            exchange.release()
            self._count(exchange)
            self._under_way -= 1
            if self._is_closing and not self._under_way:
                self._idle.set()

    async def _response(self, route: Route, exchange: Exchange) -> web.StreamResponse:
        try:
            if exchange.request.path != "/health":
                self._check_caller(exchange.request)
            if self._is_closing:
                raise Refusal(503, "shutting_down", "The server is shutting down.")
            response = await route.handler(exchange)
            response = exchange.stream if response is None else response
            assert response is not None
            exchange.outcome = str(response.status)
            return response
        except ConnectionError:
            return web.Response(status=499) if exchange.stream is None else exchange.stream
        except Exception as error:
            return await _refuse(exchange, _as_refusal(error))

    def _check_caller(self, request: web.Request) -> None:
        if self._keys:
            scheme, _, key = request.headers.get("Authorization", "").partition(" ")
            given = key.strip().encode(errors="surrogateescape")
            is_known = any(secrets.compare_digest(given, known) for known in self._keys)
            if scheme.lower() != "bearer" or not is_known:
                raise Refusal(401, "invalid_api_key", "Send a valid key, as `Authorization: Bearer KEY`.")
        # Without a key, any web page that the user opens could otherwise reach loopback.
        elif not all(map(_is_local, filter(None, [f"//{request.host}", request.headers.get("Origin")]))):
            message = f"The Host or Origin header names another site. To allow that, set {KEYS_VARIABLE}."
            raise Refusal(403, "foreign_origin", message)

    def _count(self, exchange: Exchange) -> None:
        metrics, model = self._metrics, exchange.model
        if model or exchange.outcome != "200":
            metrics.requests.labels(model, exchange.outcome).inc()
        if model and exchange.outcome == "200":
            metrics.duration.labels(model).observe(seconds := time.monotonic() - exchange.started)
            metrics.first_byte.labels(model).observe(exchange.first_byte_s or seconds)
            for kind, count in zip(("input", "output"), exchange.tokens, strict=True):
                metrics.tokens.labels(model, kind).inc(count)

    async def _models(self, _: Exchange) -> web.Response:
        return json_response({"object": "list", "data": list(map(self._card, self._names))})

    async def _model(self, exchange: Exchange) -> web.Response:
        return json_response(self._card(exchange.request.match_info["model"]))

    def _card(self, model: str) -> dict[str, Any]:
        self.check_known(model)
        return {"id": model, "object": "model", "created": self._created, "owned_by": "intarsia"}

    async def _health(self, exchange: Exchange) -> web.Response:
        return json_response({"ready": (is_ready := self.is_ready())}, 200 if is_ready else 503)

    async def _expose_metrics(self, _: Exchange) -> web.Response:
        self.refresh_gauges()
        body = prometheus_client.generate_latest(self._metrics.registry)
        return web.Response(body=body, headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST})

    async def _unknown(self, exchange: Exchange) -> web.Response:
        request, methods = exchange.request, {route.path: route.method for route in self.routes()}
        if method := methods.get(request.path):
            raise Refusal(405, "unknown_url", f"{request.path} takes {method}, and not {request.method}.")
        known = ", ".join(path for path in methods if "{" not in path and f"/v1{path}" not in methods)
        raise Refusal(404, "unknown_url", f"There is no {request.path[:80]}. The routes are {known}.")


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError | IndexRangeError):
        return invalid(None, str(error))
    logging.getLogger("intarsia").error("A request failed", exc_info=error)
    return Refusal(500, "model_failed", f"The request failed with {summarize(error)}")


async def _refuse(exchange: Exchange, refusal: Refusal) -> web.StreamResponse:
    """In the middle of a stream, as its last event."""
    status, body = exchange.dialect(refusal)
    if exchange.stream is None:
        exchange.outcome = str(status)
        return json_response(body, status, {"Retry-After": "1"} if status in (429, 503) else None)
    exchange.outcome = "broken"
    with contextlib.suppress(ConnectionError):
        await exchange.write(event(body))
    return exchange.stream


@functools.lru_cache(64)
def _is_local(address: str) -> bool:
    try:
        return is_loopback(URL(address).host or "")
    except ValueError:
        return False
