"""Running routes on their workers, to time them and to check their answers."""

import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass

import torch

from intarsia.distributed.deployer import Deployed
from intarsia.distributed.pipeline import Pipeline, Request, depth
from intarsia.graph.entry import Entry
from intarsia.placement.verification.evidence import Case
from intarsia.timing import Deadline


@dataclass(frozen=True)
class Trials:
    pipeline: Pipeline
    entry: Entry
    example: Case

    def answer(
        self, route: Deployed, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]
    ) -> list[torch.Tensor]:
        self.pipeline.use({"": [route]})
        return self.pipeline(inputs, sizes)

    def alone(self, routes: Sequence[Deployed], seconds: float) -> list[Request]:
        """One request at a time, after one that wakes the workers."""
        self.pipeline.use({"": routes})
        deadline, done = Deadline(seconds), list[Request]()
        while len(done) < 2 or deadline.left_s > 0:
            self.pipeline.set_state(dict(zip(self.entry.graph.inputs, self.example.inputs, strict=True)))
            done.append(self.pipeline.submit(self.example.inputs, self.example.sizes, lambda _: None))
            done[-1].future.result()
        return done[1:]

    def crowded(self, routes: Sequence[Deployed], seconds: float) -> list[Request]:
        """The requests that finished while every route was kept full."""
        self.pipeline.use({"": routes})
        deadline, room = Deadline(seconds), sum(map(depth, routes)) + 1
        pending, started = deque[Request](), list[Request]()
        while len(started) < room + 2 * len(routes) + 1 or deadline.left_s > 0:
            started.append(self.pipeline.submit(self.example.inputs, self.example.sizes, lambda _: None))
            pending.append(started[-1])
            if len(pending) > room:
                next(
                    iter(wait([request.future for request in pending], return_when=FIRST_COMPLETED).done)
                ).result()
                pending = deque(request for request in pending if not request.future.done())
        self.pipeline.drain()
        for request in started:
            request.future.result()
        return sorted(started, key=lambda request: request.finished_s)[: -room + 2 or None]


def latency_ms(requests: Sequence[Request]) -> float:
    return 1e3 * statistics.median(request.finished_s - request.arrived_s for request in requests)


def interval_ms(requests: Sequence[Request]) -> float:
    """Each route's rate is taken apart, since replicas may finish in step."""
    ends: dict[object, list[float]] = {}
    for request in requests:
        ends.setdefault(request.deployed, []).append(request.finished_s)
    return 1e3 / sum((len(times) - 1) / (times[-1] - times[0]) for times in ends.values() if len(times) > 1)


def stage_ms(requests: Sequence[Request]) -> list[float]:
    """Means, since it is the total time that limits a stage's rate."""
    numbers = sorted(requests[0].stage_ms, key=int)
    return [statistics.fmean(request.stage_ms[number] for request in requests) for number in numbers]
