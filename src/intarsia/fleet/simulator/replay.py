"""Replaying one model's requests on simulated engines."""

import heapq
import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from intarsia.fleet.inputs.demand import Demand, Service
from intarsia.fleet.inputs.traces import Trace
from intarsia.fleet.plan import Replica
from intarsia.fleet.planner.replicas import Planner
from intarsia.fleet.simulator.engines import Engine, Request, Speed

# Beyond this many engines, a request goes to the best of a few, as it would behind several routers.
_MOST_CHOICES = 24
_MOST_REPLAYED = 60_000


class Pool:
    """Sends each request to the least loaded of the engines that are open. With none, it waits."""

    def __init__(self, service: Service, trace: Trace) -> None:
        self._service = service
        columns = (1e3 * trace.arrivals_s).tolist(), trace.input_tokens.tolist(), trace.output_tokens.tolist()
        self.requests = list(itertools.starmap(Request, zip(*columns, strict=True)))
        taken = (request for request in self.requests if request.input + request.output <= service.max_tokens)
        self._coming = [(request.arrival, number, request) for number, request in enumerate(taken)]
        self._numbers, self._turn = itertools.count(len(self._coming)), 0
        self._open: dict[Engine, str] = {}
        self._all: dict[Engine, str] = {}
        self._stranded: list[Request] = []

    def open(self, engine: Engine, phase: str, now: float) -> None:
        self._open[engine] = self._all[engine] = phase
        stranded, self._stranded = self._stranded, []
        for request in stranded:
            self._expect(request, now)

    def close(self, engine: Engine) -> None:
        """It finishes what it has."""
        self._open.pop(engine, None)

    def remove(self, engine: Engine, now: float) -> None:
        """What it has starts over elsewhere."""
        self.close(engine)
        if self._all.pop(engine, None):
            for request in engine.requests:
                request.prefilled, request.first_token = 0, math.inf
                self._expect(request, now)

    def advance(self, until: float) -> None:
        prefillers = [engine for engine, phase in self._all.items() if phase == "prefill"]
        starters = [engine for engine, phase in self._open.items() if phase != "decode"]
        decoders = [engine for engine, phase in self._open.items() if phase == "decode"]
        starters = starters if decoders else [engine for engine in starters if self._open[engine] == "both"]
        while True:
            now = min(self._coming[0][0], until) if self._coming else until
            for engine in prefillers:
                engine.advance(now)
                while engine.handed_over:
                    self._expect(request := engine.handed_over.pop(), request.first_token)
            if not self._coming or self._coming[0][0] >= until:
                break
            now, _, request = heapq.heappop(self._coming)
            self._route(request, now, decoders if request.prefilled else starters)
        for engine in self._all:
            engine.advance(until)

    def figures(self) -> dict[str, np.ndarray]:
        """Each request's two times, which are infinite if it never finished, and whether both were met."""
        rows = map(operator.attrgetter("arrival", "first_token", "finish", "output"), self.requests)
        arrival, first, finish, output = np.array(list(rows)).reshape(-1, 4).T
        is_done = np.isfinite(finish)
        ttft_ms = np.where(is_done, first - arrival, math.inf)
        decoding_ms = np.where(is_done, finish - np.where(is_done, first, 0), math.inf)
        tpot_ms = decoding_ms / np.maximum(output - 1, 1)
        in_time = (ttft_ms <= self._service.ttft_ms) & (tpot_ms <= self._service.tpot_ms)
        return {"arrival_ms": arrival, "ttft_ms": ttft_ms, "tpot_ms": tpot_ms, "in_time": in_time}

    def _expect(self, request: Request, when: float) -> None:
        heapq.heappush(self._coming, (when, next(self._numbers), request))

    def _route(self, request: Request, now: float, engines: Sequence[Engine]) -> None:
        if not engines:
            request.prefilled = 0
            self._stranded.append(request)
            return
        if (stride := math.ceil(len(engines) / _MOST_CHOICES)) > 1:
            self._turn += 1
            engines = engines[self._turn % stride :: stride]
        for engine in engines:
            engine.advance(now)
        min(engines, key=lambda engine: engine.load(self._service.lengths.input)).add(request, now)


def speed_of(planner: Planner, replica: Replica) -> Speed:
    kinds = [planner.scenario.offer_at[place].kind for place in replica.places]
    return Speed(replica, kinds, planner.raters[replica.model])


def attainment_on(
    planner: Planner, demand: Demand, replicas: Sequence[Replica], trace: Trace | None = None
) -> float:
    """The share of the requests that it can take at all that meet both targets.

    A long trace's busiest part stands for it.
    """
    trace, service = trace or demand.trace, planner.raters[demand.name].service
    assert trace is not None
    if len(times := trace.arrivals_s) > _MOST_REPLAYED:
        start = int((times[_MOST_REPLAYED:] - times[:-_MOST_REPLAYED]).argmin())
        trace = trace.between(times[start], times[start + _MOST_REPLAYED] + 1e-9)
    pool = Pool(service, trace)
    for replica in replicas:
        speed = speed_of(planner, replica)
        for _ in range(replica.count * replica.copies):
            pool.open(Engine(speed), replica.phase, 0)
    pool.advance(math.inf)
    is_taken = trace.input_tokens + trace.output_tokens <= service.max_tokens
    return float(pool.figures()["in_time"][is_taken].mean())
