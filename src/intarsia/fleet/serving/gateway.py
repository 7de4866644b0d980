"""The OpenAI-compatible front of a fleet."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp import web

from intarsia.fleet.deployment.commands import ENGINE_KEY_VARIABLE
from intarsia.fleet.inputs import spec
from intarsia.fleet.serving import answers
from intarsia.fleet.serving.meter import Meter
from intarsia.fleet.serving.metrics import FleetMetrics
from intarsia.fleet.serving.router import Engine, QueueFullError, Router
from intarsia.http.exchange import Exchange
from intarsia.http.front import Front, Route
from intarsia.http.refusals import Refusal

_ATTEMPTS = 3
_TRY_ELSEWHERE = (429, 502, 503)
_ENGINE_FAILURES = (aiohttp.ClientError, TimeoutError)


@dataclass
class _Call:
    exchange: Exchange
    model: str
    fields: dict[str, Any]
    usage: answers.Usage

    def passed_on(self, part: bytes, engine: Engine, is_stream: bool) -> bytes:
        self.usage.see(part, is_stream)
        return answers.renamed(part, self.model) if engine.name != self.model else part


class Gateway(Front):
    def __init__(
        self,
        settings: spec.Serve,
        keys: Sequence[str],
        routers: Mapping[str, Router],
        meters: Mapping[str, Meter],
        metrics: FleetMetrics,
    ) -> None:
        super().__init__(routers, keys, settings.limits, metrics)
        self._settings, self._routers, self._meters = settings, routers, meters
        self._metrics: FleetMetrics = metrics

    def routes(self) -> list[Route]:
        return [
            *super().routes(),
            Route("POST", "/v1/completions", self._complete),
            Route("POST", "/v1/chat/completions", self._complete),
        ]

    def is_ready(self) -> bool:
        return all(any(engine.is_usable for engine in router.engines) for router in self._routers.values())

    def refresh_gauges(self) -> None:
        for model, router in self._routers.items():
            self._metrics.waiting.labels(model).set(router.waiting)
            self._metrics.running.labels(model).set(sum(engine.in_flight for engine in router.engines))
            self._metrics.demand.labels(model).set(self._meters[model].requests_per_s())

    async def _complete(self, exchange: Exchange) -> web.StreamResponse:
        # What is valid is for the engine to say, and this reader takes more.
        fields = await exchange.json(json.loads)
        if not isinstance(model := fields.get("model"), str):
            raise Refusal(400, "missing_model", "The body must be a JSON object with a `model`.")
        self.check_known(model)
        exchange.model, call = model, _Call(exchange, model, fields, answers.Usage(fields))
        self._meters[model].arrived()
        try:
            response = await self._try_engines(call)
            exchange.outcome = str(response.status)
            return response
        finally:
            if exchange.outcome == "200":
                exchange.tokens = call.usage.tokens()
                self._meters[model].answered(*exchange.tokens)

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
        body = (
            json.dumps({**call.fields, "model": engine.name}).encode() if is_renamed else call.exchange.body
        )
        async with contextlib.AsyncExitStack() as stack:
            async with asyncio.timeout(self._settings.answer_timeout_s):
                answer = await stack.enter_async_context(engine.ask(call.exchange.request.path, body))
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
            call.exchange.first_byte_s = time.monotonic() - call.exchange.started
            headers = {
                "Content-Type": answer.headers.get("Content-Type", "application/json"),
                "Intarsia-Replica": engine.id,
            }
            if not is_stream:
                body = call.passed_on(part, engine, is_stream=False)
                return web.Response(body=body, status=answer.status, headers=headers)
            try:
                await call.exchange.open_stream(answer.status, headers)
                await self._stream(engine, call, part, events)
            except ConnectionError:
                # aiohttp's own kind is a `ClientError` too, for which the engine would be blamed.
                raise ConnectionError from None
            return call.exchange.stream

    async def _stream(self, engine: Engine, call: _Call, part: bytes, events: AsyncIterator[bytes]) -> None:
        """Raises `ConnectionError` only for the client's side."""
        while part:
            await call.exchange.write(call.passed_on(part, engine, is_stream=True))
            try:
                async with asyncio.timeout(self._settings.answer_timeout_s):
                    part = await anext(events, b"")
            except _ENGINE_FAILURES:
                self._distrust(engine, call)
                if call.exchange.outcome != "cancelled":
                    return
                raise Refusal(
                    502, "engine_failed", "The engine failed in the middle of its answer."
                ) from None

    def _distrust(self, engine: Engine, call: _Call) -> None:
        """It gets nothing more until it has passed a health check, which comes at once."""
        engine.is_healthy = False
        self._routers[call.model].suspect()
