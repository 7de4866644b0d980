"""The OpenAI-compatible front of a fleet."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from intarsia.errors import suggest
from intarsia.fleet.deployment.commands import ENGINE_KEY_VARIABLE
from intarsia.fleet.inputs import spec
from intarsia.fleet.serving import answers
from intarsia.fleet.serving.meter import Meter
from intarsia.fleet.serving.metrics import Metrics
from intarsia.fleet.serving.router import Engine, QueueFullError, Router
from intarsia.hardware.sites import is_loopback

_ATTEMPTS = 3
_TRY_ELSEWHERE = (429, 502, 503)
_ENGINE_FAILURES = (aiohttp.ClientError, TimeoutError)
_KINDS = {401: "authentication_error", 429: "rate_limit_error"}


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        self.status = status
        kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def response(self) -> web.Response:
        headers = {"Retry-After": "1"} if self.status in (429, 503) else None
        return web.json_response(self.body, status=self.status, headers=headers)


@dataclass
class _Call:
    request: web.Request
    model: str
    fields: dict[str, Any]
    raw: bytes
    started: float
    usage: answers.Usage
    outcome: str = "cancelled"

    def passed_on(self, part: bytes, engine: Engine, is_stream: bool) -> bytes:
        self.usage.see(part, is_stream)
        return answers.renamed(part, self.model) if engine.name != self.model else part


class Gateway:
    def __init__(
        self,
        settings: spec.Serve,
        keys: Sequence[str],
        routers: Mapping[str, Router],
        meters: Mapping[str, Meter],
        metrics: Metrics,
    ) -> None:
        self._settings, self._keys = settings, [key.encode() for key in keys]
        self._routers, self._meters, self._metrics, self._created = routers, meters, metrics, int(time.time())
        self.app = web.Application(client_max_size=settings.max_body_bytes, middlewares=[self._guard])
        routes = [
            web.get("/v1/models", self._models),
            web.get("/v1/models/{model:.+}", self._model),
            web.post("/v1/completions", self._complete),
            web.post("/v1/chat/completions", self._complete),
            web.get("/health", self._health),
            web.get("/metrics", self._expose_metrics),
        ]
        self.app.add_routes(routes)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path != "/health":
                self._check_caller(request)
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            message = f"The body is over {self._settings.max_body_bytes} bytes."
            refusal = Refusal(413, "body_too_large", message)
        except web.HTTPException as error:
            message = f"{error.reason}: {request.method} {request.path[:80]}"
            refusal = Refusal(error.status, "unknown_url", message)
        except Refusal as error:
            refusal = error
        self._metrics.requests.labels("", str(refusal.status)).inc()
        return refusal.response()

    def _check_caller(self, request: web.Request) -> None:
        if self._keys:
            scheme, _, key = request.headers.get("Authorization", "").partition(" ")
            given = key.strip().encode(errors="surrogateescape")
            is_known = any(secrets.compare_digest(given, known) for known in self._keys)
            if scheme.lower() != "bearer" or not is_known:
                raise Refusal(401, "invalid_api_key", "Send a valid key, as `Authorization: Bearer KEY`.")
        # Without a key, any web page that the user opens could otherwise reach loopback.
        elif not all(map(_is_local, filter(None, [f"//{request.host}", request.headers.get("Origin")]))):
            raise Refusal(403, "foreign_origin", "With no API key, the gateway answers only this machine.")

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list(map(self._card, self._routers))})

    async def _model(self, request: web.Request) -> web.Response:
        return web.json_response(self._card(request.match_info["model"]))

    def _card(self, model: str) -> dict[str, Any]:
        if model not in self._routers:
            hint = suggest(model[:80], self._routers)
            raise Refusal(404, "model_not_found", f"There is no model {model[:80]!r}. {hint}")
        return {"id": model, "object": "model", "created": self._created, "owned_by": "intarsia"}

    async def _health(self, _: web.Request) -> web.Response:
        """200 once every model can be served."""
        routers = self._routers.values()
        is_ready = all(any(engine.is_usable for engine in router.engines) for router in routers)
        return web.json_response({"ready": is_ready}, status=200 if is_ready else 503)

    async def _expose_metrics(self, _: web.Request) -> web.Response:
        for model, router in self._routers.items():
            self._metrics.waiting.labels(model).set(router.waiting)
            self._metrics.in_flight.labels(model).set(sum(engine.in_flight for engine in router.engines))
            self._metrics.demand.labels(model).set(self._meters[model].requests_per_s())
        body = prometheus_client.generate_latest(self._metrics.registry)
        return web.Response(body=body, headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        call = await self._read(request)
        self._meters[call.model].arrived()
        try:
            return await self._try_engines(call)
        except Refusal as refusal:
            call.outcome = str(refusal.status)
            return refusal.response()
        finally:
            self._metrics.requests.labels(call.model, call.outcome).inc()
            if call.outcome == "200":
                self._count(call)

    async def _read(self, request: web.Request) -> _Call:
        started = time.monotonic()
        if (request.content_length or 0) > self._settings.max_body_bytes:
            raise web.HTTPRequestEntityTooLarge(self._settings.max_body_bytes, request.content_length or 0)
        try:
            async with asyncio.timeout(self._settings.queue_timeout_s):
                fields = json.loads(raw := await request.read())
        except TimeoutError:
            raise Refusal(408, "body_timeout", "The body didn't arrive in time.") from None
        except (ValueError, RecursionError, web.RequestPayloadError):
            raise Refusal(400, "invalid_json", "The body is not valid JSON.") from None
        if not isinstance(fields, dict) or not isinstance(fields.get("model"), str):
            raise Refusal(400, "missing_model", "The body must be a JSON object with a `model`.")
        return _Call(request, self._card(fields["model"])["id"], fields, raw, started, answers.Usage(fields))

    async def _try_engines(self, call: _Call) -> web.StreamResponse:
        """Another engine gets the request only if the client has been sent nothing yet."""
        router, failed = self._routers[call.model], list[Engine]()
        while True:
            try:
                async with router.slot(self._settings.queue_timeout_s, failed) as engine:
                    try:
                        response = await self._ask(engine, call, may_retry=len(failed) + 1 < _ATTEMPTS)
                        if response is not None:
                            return response
                    except aiohttp.ClientError:  # A connection that timed out is one too.
                        self._distrust(engine, call)
                    except TimeoutError:
                        raise Refusal(504, "engine_timeout", "The engine gave no answer in time.") from None
            except QueueFullError:
                raise Refusal(429, "queue_full", f"Too many requests are waiting for {call.model}.") from None
            except TimeoutError:
                raise Refusal(503, "no_engine", f"No replica of {call.model} became free in time.") from None
            failed.append(engine)
            if len(failed) == _ATTEMPTS:
                raise Refusal(
                    502, "engine_failed", f"{_ATTEMPTS} attempts at an engine of {call.model} failed."
                )
            self._metrics.retries.labels(call.model).inc()

    async def _ask(self, engine: Engine, call: _Call, may_retry: bool) -> web.StreamResponse | None:
        """None if the engine is too busy.

        When the client leaves, this is cancelled, which closes the connection.
        """
        if engine.session.closed:
            raise aiohttp.ClientConnectionError
        is_renamed = engine.name != call.model
        body = json.dumps({**call.fields, "model": engine.name}).encode() if is_renamed else call.raw
        async with contextlib.AsyncExitStack() as stack:
            async with asyncio.timeout(self._settings.answer_timeout_s):
                answer = await stack.enter_async_context(engine.ask(call.request.path, body))
                engine.answers.add(answer)
                stack.callback(engine.answers.discard, answer)
                if answer.status == 401:
                    # Passed on, it would tell the client that its own key is wrong.
                    message = f"The engine has another key than the gateway's {ENGINE_KEY_VARIABLE}."
                    raise Refusal(502, "engine_key", message)
                if answer.status in _TRY_ELSEWHERE and may_retry:
                    return None
                events = answers.whole_events(answer.content)
                is_stream = answer.content_type == "text/event-stream"
                part = await anext(events, b"") if is_stream else await answers.whole_body(answer)
            self._metrics.first_byte.labels(call.model).observe(time.monotonic() - call.started)
            headers = {
                "Content-Type": answer.headers.get("Content-Type", "application/json"),
                "Intarsia-Replica": engine.id,
            }
            if not is_stream:
                call.outcome, body = str(answer.status), call.passed_on(part, engine, is_stream=False)
                return web.Response(body=body, status=answer.status, headers=headers)
            headers["Cache-Control"] = "no-cache"
            response = web.StreamResponse(status=answer.status, headers=headers)
            with contextlib.suppress(ConnectionError):
                await self._stream(engine, call, response, part, events)
            return response

    async def _stream(
        self, engine: Engine, call: _Call, response: web.StreamResponse, part: bytes, events: Any
    ) -> None:
        """Raises `ConnectionError` only for the client's side."""
        await response.prepare(call.request)
        while part:
            try:
                async with asyncio.timeout(self._settings.answer_timeout_s):
                    await response.write(call.passed_on(part, engine, is_stream=True))
            except TimeoutError:
                # A client that has stopped reading would hold its slot, and hold up a drain.
                if call.request.transport:
                    call.request.transport.abort()
                return
            if part.rstrip().endswith(b"data: [DONE]"):
                # Clients may leave as soon as they have read this.
                call.outcome = str(response.status)
            try:
                async with asyncio.timeout(self._settings.answer_timeout_s):
                    part = await anext(events, b"")
            except _ENGINE_FAILURES:
                self._distrust(engine, call)
                if call.outcome == "cancelled":
                    call.outcome = "broken"
                    broken = Refusal(502, "engine_failed", "The engine failed in the middle of its answer.")
                    await response.write(f"data: {json.dumps(broken.body)}\n\n".encode())
                return
        call.outcome = str(response.status)

    def _distrust(self, engine: Engine, call: _Call) -> None:
        """It gets nothing more until it has passed a health check, which comes at once."""
        engine.is_healthy = False
        self._routers[call.model].suspect()

    def _count(self, call: _Call) -> None:
        self._meters[call.model].answered(*(tokens := call.usage.tokens()))
        self._metrics.duration.labels(call.model).observe(time.monotonic() - call.started)
        for kind, count in zip(("input", "output"), tokens, strict=True):
            self._metrics.tokens.labels(call.model, kind).inc(count)


def _is_local(address: str) -> bool:
    try:
        return is_loopback(URL(address).host or "")
    except ValueError:
        return False
