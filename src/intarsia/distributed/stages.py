"""A device's share of each route: a stage runs once all that it needs has arrived, oldest request first."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from intarsia.distributed.switchboard import Header, Named, finish_queued_work
from intarsia.distributed.wiring import Wiring
from intarsia.errors import summarize
from intarsia.graph.ir import Graph
from intarsia.runtime.executable import Executable


@dataclass(frozen=True)
class LoadedStage:
    wiring: Wiring
    region: Graph
    run: Executable
    check_indices: Callable[[Sequence[torch.Tensor], Mapping[str, int]], None] | None


@dataclass
class _Request:
    """`report` travels on with the request: its sizes, each stage's time so far, and the first failure."""

    report: Header
    waiting: list[LoadedStage]
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    finished: set[int] = field(default_factory=set)


class StageRunner:
    """Its methods run on one thread. `schedule` queues a call for that thread, by its request's number."""

    def __init__(
        self,
        index: int,
        send: Callable[[int, Header, Named], None],
        schedule: Callable[[int, Callable[[], None]], None],
    ) -> None:
        self._index, self._send, self._schedule = index, send, schedule
        self.routes: dict[int, Sequence[LoadedStage]] = {}
        self.state: dict[str, torch.Tensor] = {}
        self._requests: dict[int, _Request] = {}

    def arrive(self, header: Header, tensors: Named) -> None:
        number = header["request"]
        request = self._requests.setdefault(number, _Request(header, list(self.routes[header["route"]])))
        request.report["ms"] |= header["ms"]
        request.report["failure"] = request.report["failure"] or header["failure"]
        request.values.update(tensors)
        request.finished.add(header["stage"])
        for stage in [stage for stage in request.waiting if request.finished.issuperset(stage.wiring.after)]:
            request.waiting.remove(stage)
            self._schedule(number, partial(self._run, stage, request))
        if not request.waiting:
            del self._requests[number]

    def _run(self, stage: LoadedStage, request: _Request) -> None:
        wiring, report, started = stage.wiring, request.report, time.perf_counter()
        # A failure travels the same way as a result, so that every device lets go of the request.
        if not report["failure"]:
            try:
                self._compute(stage, request.values, report["sizes"])
            except Exception as error:
                is_index = isinstance(error, IndexError)
                report["failure"] = {"device": self._index, "is_index": is_index, "text": summarize(error)}
        times = {**report["ms"], str(wiring.number): (time.perf_counter() - started) * 1e3}
        header = {**report, "stage": wiring.number, "ms": times}
        for peer, names in wiring.sends:
            if peer != self._index:
                self._send(peer, header, {} if report["failure"] else {n: request.values[n] for n in names})
        if any(peer == self._index for peer, _ in wiring.sends):
            self.arrive(dict(header), {})

    def _compute(self, stage: LoadedStage, values: dict[str, Any], sizes: Mapping[str, int]) -> None:
        values.update({name: self.state[name] for name in stage.wiring.keeps})
        try:
            inputs = [values[name] for name in stage.region.inputs]
            if stage.check_indices:
                stage.check_indices(inputs, sizes)
            outputs = stage.run(inputs, sizes)
            values.update(zip(stage.region.outputs, (x.contiguous() for x in outputs), strict=True))
        finally:
            finish_queued_work(stage.region.device)
        self.state.update({name: values[new] for name, new in stage.wiring.keeps.items()})
