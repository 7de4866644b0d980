"""Choosing between the latency plan and the throughput plan as the load changes."""

import statistics
from collections import deque

# Tessera's threshold on a request's latency over its execution time, and a lower one for the way back.
_CROWDED = 1.5
_CALM = 1.2
_RECENT = 3
_CALM_REQUESTS = 8
_CALM_S = 0.3
# The throughput plan shows no queue under a load that the latency plan couldn't carry.
_ROOM_TO_RETURN = 0.75


class Monitor:
    """Quick to leave the latency plan, since a queue that has built up drains slowly, and slow to return."""

    def __init__(self, latency_plan_interval_s: float) -> None:
        self.objective, self.switches = "latency", 0
        self._interval_s = latency_plan_interval_s
        self._ratios: deque[float] = deque(maxlen=_RECENT)
        self._calm_arrivals: deque[float] = deque()

    def observe(self, arrived_s: float, latency_s: float, execution_s: float) -> None:
        """Execution is the time that the request would have taken with no other in its way."""
        self._ratios.append(latency_s / execution_s)
        ratio = statistics.fmean(self._ratios)
        if self.objective == "latency":
            if ratio >= _CROWDED:
                self._switch("throughput")
            return
        arrivals = self._calm_arrivals
        if ratio > _CALM:
            arrivals.clear()
            return
        arrivals.append(arrived_s)
        while len(arrivals) > _CALM_REQUESTS and arrived_s - arrivals[1] >= _CALM_S:
            arrivals.popleft()
        span_s = arrived_s - arrivals[0]
        has_room = (len(arrivals) - 1) * self._interval_s < _ROOM_TO_RETURN * span_s
        if len(arrivals) >= _CALM_REQUESTS and span_s >= _CALM_S and has_room:
            self._switch("latency")

    def _switch(self, objective: str) -> None:
        self.objective, self.switches = objective, self.switches + 1
        self._calm_arrivals.clear()
