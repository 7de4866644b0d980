"""The Prometheus metrics of any server. Their labels are never a client's own text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        outcomes = "By HTTP status, or `cancelled` or `broken`."
        self.requests = self.counter("requests", outcomes, "model", "outcome")
        self.tokens = self.counter("tokens", "Of the requests that were answered.", "model", "kind")
        self.first_byte = self._histogram("first_byte_seconds", "Until an answer starts.")
        self.duration = self._histogram("request_seconds", "Until it ends.")
        self.waiting = self.gauge("waiting_requests", "In the queue.", "model")
        self.running = self.gauge("running_requests", "Being answered.", "model")

    def counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"intarsia_{name}", text, labels, registry=self.registry)

    def gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"intarsia_{name}", text, labels, registry=self.registry)

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"intarsia_{name}", text, ["model"], registry=self.registry, buckets=_SECONDS)
