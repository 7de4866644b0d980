"""Timing routes on their workers."""

import statistics
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from intarsia.distributed.deployer import Deployed
from intarsia.distributed.pipeline import Pipeline, Request, depth
from intarsia.placement.verification.evidence import Case
from intarsia.timing import Deadline


def serve(
    pipeline: Pipeline, routes: Sequence[Deployed], case: Case, seconds: float, is_crowded: bool
) -> list[Request]:
    """The requests that finished while every route was kept full, or else one at a time."""
    pipeline.use({"": routes})
    room = sum(map(depth, routes)) + 1 if is_crowded else 0
    deadline, pending, started = Deadline(seconds), set[Future[None]](), list[Request]()
    while len(started) < (room + 2 * len(routes) + 1 if is_crowded else 2) or deadline.left_s > 0:
        pipeline.reset_state(case.inputs)
        started.append(pipeline.submit(case.inputs, case.sizes, lambda _: None))
        pending.add(started[-1].future)
        if len(pending) > room:
            pending = wait(pending, return_when=FIRST_COMPLETED).not_done
    for request in started:
        request.future.result()
    started.sort(key=lambda request: request.finished_s)
    # The last of a crowd find the routes emptying, and the first of a series wakes the workers.
    return started[: 2 - room or None] if is_crowded else started[1:]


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
