"""What a fleet adds to a server's metrics."""

from intarsia.http.metrics import Metrics


class FleetMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__()
        self.retries = self.counter("retries", "Requests that were sent to an engine again.", "model")
        self.demand = self.gauge("demand_per_second", "Measured arrivals.", "model")
        self.replicas = self.gauge("replicas", "By state.", "model", "state")
        self.usd_per_hour = self.gauge("usd_per_hour", "What the replicas cost now.")
