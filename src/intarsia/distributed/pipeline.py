"""Admitting requests, giving each to a route, and collecting the results."""

import contextlib
import itertools
import math
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from intarsia.distributed.crew import Crew
from intarsia.distributed.deployer import Deployed
from intarsia.distributed.monitor import Monitor
from intarsia.distributed.switchboard import CALLER, Header, Named
from intarsia.distributed.wire import BEAT_S
from intarsia.distributed.wiring import returned_values, state_updates
from intarsia.errors import BackendError, IndexRangeError, WorkerError
from intarsia.graph.entry import Entry
from intarsia.runtime.entrypoint import settled

MOST_WAITING = 32
_MOST_DEPTH = 16
# A request may take this many times its planned latency, besides the time-out, before it counts as stalled.
_PATIENCE = 10


@dataclass(eq=False)
class Request:
    """`finish` makes the future's result from the values that the caller needs, on the caller's `stream`."""

    values: dict[str, torch.Tensor]
    sizes: Mapping[str, int]
    finish: Callable[[list[torch.Tensor]], Any]
    stream: torch.Stream | None
    future: "Future[Any]" = field(default_factory=Future)
    arrived_s: float = field(default_factory=time.perf_counter)
    finished_s: float = math.nan
    deployed: Deployed | None = None
    stage_ms: dict[str, float] = field(default_factory=dict)
    failure: Header | None = None
    awaited: set[int] = field(default_factory=set)
    running_s: float = 0.0


def depth(deployed: Deployed) -> int:
    """How many requests keep a route full. No queue in the workers can hold more."""
    route = deployed.route
    return min(math.ceil(route.latency_ms / route.interval_ms - 0.2) + 1, _MOST_DEPTH)


class Pipeline:
    """Requests start in the order of their arrival, and each future is settled exactly once."""

    def __init__(self, crew: Crew, entry: Entry) -> None:
        self.crew, self._entry, self._returned = crew, entry, returned_values(entry)
        self._layouts: Mapping[str, Sequence[Deployed]] = {}
        self.monitor: Monitor | None = None
        self._changed, self._numbers = threading.Condition(), itertools.count()
        self._waiting: deque[Request] = deque()
        self._running: dict[int, Request] = {}
        self._load: Counter[Deployed] = Counter()
        self._finished: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        # Users' callbacks run on a thread of their own, where a slow one holds up no channel.
        self._settler = threading.Thread(target=self._settle_all, name="intarsia-results", daemon=True)
        self._settler.start()
        crew.on_result, crew.on_end, crew.on_tick = self._receive, self._fail_all, self._check_progress

    def use(self, layouts: Mapping[str, Sequence[Deployed]]) -> None:
        """If the two objectives have different layouts, it switches between them as the load changes."""
        self._layouts, switches = layouts, len(set(map(tuple, layouts.values()))) > 1
        self.monitor = Monitor(layouts["latency"][0].route.interval_ms / 1e3) if switches else None

    @property
    def routes(self) -> Sequence[Deployed]:
        return self._layouts[self.monitor.objective] if self.monitor else next(iter(self._layouts.values()))

    @property
    def is_settling(self) -> bool:
        return threading.current_thread() is self._settler

    def submit(
        self,
        inputs: Sequence[torch.Tensor],
        sizes: Mapping[str, int],
        finish: Callable[[list[torch.Tensor]], Any],
    ) -> Request:
        """Blocks while the queue is full. The inputs must not change until the request is done."""
        graph = self._entry.graph
        stream = None if graph.device.type == "cpu" else torch.accelerator.current_stream(graph.device)
        request = Request(dict(zip(graph.inputs, inputs, strict=False)), sizes, finish, stream)
        self.crew.check()
        with self._changed:
            self._changed.wait_for(lambda: len(self._waiting) < MOST_WAITING or self.crew.error)
            self.crew.check()
            self._waiting.append(request)
            self._dispatch()
        return request

    def __call__(self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> list[torch.Tensor]:
        """All of the graph's outputs from all its inputs, the state among both."""
        graph, updates = self._entry.graph, state_updates(self._entry)
        self.reset_state(inputs)
        returned = self.submit(inputs, sizes, list).future.result()
        values = dict(zip(returned_values(self._entry), returned, strict=True))
        values |= {updates[name]: value for name, value in self.get_state().items()}
        return [values[name].to(graph.device) for name in graph.outputs]

    def drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._waiting or self._running))

    def close(self) -> None:
        self.crew.close()
        if not self.is_settling:
            self._settler.join()

    def set_state(self, state: Named) -> None:
        for device, names in self._keepers().items():
            self.crew.ask(device, "set_state", {name: state[name] for name in names})

    def reset_state(self, inputs: Sequence[torch.Tensor]) -> None:
        """To the state among these, which are all the graph's inputs."""
        self.set_state(dict(zip(self._entry.graph.inputs, inputs, strict=True)))

    def get_state(self) -> Named:
        self.drain()
        held = {device: self.crew.ask(device, "get_state") for device in self._keepers()}
        return {name: held[device][name] for device, names in self._keepers().items() for name in names}

    def _keepers(self) -> dict[int, list[str]]:
        deployed, keepers = self.routes[0], dict[int, list[str]]()
        for number, device in enumerate(deployed.devices):
            for name in deployed.wirings[number].keeps:
                keepers.setdefault(device, []).append(name)
        return keepers

    def _dispatch(self) -> None:
        while self._waiting:
            free = [deployed for deployed in self.routes if self._load[deployed] < depth(deployed)]
            if not free:
                break
            request = self._waiting.popleft()
            if not request.future.set_running_or_notify_cancel():
                continue
            chosen = min(free, key=self._expected_ms)
            number, wiring = next(self._numbers), chosen.wirings[CALLER]
            request.deployed, request.awaited = chosen, set(wiring.after)
            self._running[number] = request
            self._load[chosen] += 1
            header = {"kind": "request", "request": number, "route": chosen.key, "stage": CALLER}
            header |= {"sizes": dict(request.sizes), "ms": {}, "failure": None}
            for device, names in wiring.sends:
                self.crew.board.send(device, header, {name: request.values[name] for name in names})
        self._changed.notify_all()

    def _expected_ms(self, deployed: Deployed) -> float:
        return deployed.route.latency_ms + self._load[deployed] * deployed.route.interval_ms

    def _receive(self, header: Header, tensors: Named) -> None:
        with self._changed:
            if (request := self._running.get(header["request"])) is None or request.deployed is None:
                return
            request.values.update(tensors)
            request.stage_ms |= header["ms"]
            request.failure = request.failure or header["failure"]
            request.awaited.discard(header["stage"])
            if request.awaited:
                return
            request.finished_s = time.perf_counter()
            del self._running[header["request"]]
            self._load[request.deployed] -= 1
            for other in self._running.values():
                if other.deployed is request.deployed:
                    other.running_s = 0
            if self.monitor:
                route = request.deployed.route
                moving_ms = max(route.latency_ms - sum(stage.ms for stage in route.stages), 0)
                execution_s = (sum(request.stage_ms.values()) + moving_ms) / 1e3
                self.monitor.observe(request.arrived_s, request.finished_s - request.arrived_s, execution_s)
            self._finished.put(request)
            self._dispatch()

    def _check_progress(self) -> None:
        """A worker whose kernel hangs still sends its heartbeat."""
        with self._changed:
            running = list(self._running.values())
        for request in running:
            request.running_s += BEAT_S
            assert request.deployed is not None
            typical = self._entry.graph.typical_sizes
            ratios = (size / max(typical.get(name, size), 1) for name, size in request.sizes.items())
            growth = math.prod(ratio for ratio in ratios if ratio > 1)
            limit_s = self.crew.timeout_s + _PATIENCE * growth * request.deployed.route.latency_ms / 1e3
            if request.running_s > limit_s + 2 * BEAT_S:
                devices = ", ".join(str(self.crew.sites[d]) for d in dict.fromkeys(request.deployed.devices))
                stalled = f"The work on {devices} has stalled: no result came for {limit_s:.0f} s."
                self.crew.end(WorkerError(stalled))

    def _fail_all(self) -> None:
        with self._changed:
            unstarted = [each for each in self._waiting if each.future.set_running_or_notify_cancel()]
            for request in (*self._running.values(), *unstarted):
                self._finished.put(request)
            self._finished.put(None)
            self._running.clear()
            self._waiting.clear()
            self._changed.notify_all()

    @torch.no_grad()
    def _settle_all(self) -> None:
        while request := self._finished.get():
            settled(partial(self._result, request), request.future)
            # Or this would keep the module alive, and with it the workers.
            del request

    def _result(self, request: Request) -> Any:
        with request.stream or contextlib.nullcontext():
            return request.finish(self._outputs(request))

    def _outputs(self, request: Request) -> list[torch.Tensor]:
        if math.isnan(request.finished_s):
            self.crew.check()
        if failure := request.failure:
            kind = IndexRangeError if failure["is_index"] else BackendError
            raise kind(f"The call failed on {self.crew.sites[failure['device']]}: {failure['text']}")
        graph, outputs = self._entry.graph, []
        for position, name in enumerate(self._returned):
            is_shared = name in graph.weights or name in self._returned[:position]
            value = graph.weights[name] if name in graph.weights else request.values[name]
            is_ready = value.device == graph.device and not is_shared
            outputs.append(value if is_ready else value.to(graph.device, copy=True))
        request.values.clear()
        return outputs
