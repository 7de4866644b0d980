"""The twin plane: what the last telemetry says of a resource. It records, and predicts nothing."""

import functools
import json
import time
from collections.abc import Iterator
from typing import Any

from intarsia.control.refusals import RefusalError
from intarsia.control.state.lifecycle import Resource

_CLOCK_SKEW_S = 1


class Health:
    def __init__(self, resource: Resource, reading: dict[str, Any] | None = None) -> None:
        """A new `reading` takes the place of the resource's last."""
        self._resource, self._safety, self._now = resource, resource.contract.safety, time.time()
        if reading is None:
            reading = json.loads(resource.telemetry)
        else:
            resource.telemetry = json.dumps(reading)
        self._fault: str | None = reading.get("fault")
        self._touched_at: float = reading.get("touched_at", 0)
        self.signals: dict[str, dict[str, Any]] = reading.get("signals", {})
        self._limits = self._safety.limits if self._safety and resource.adapter else {}

    @functools.cached_property
    def age_s(self) -> float | None:
        """That of the oldest signal with a limit, from when the sensor took it. None if one is missing."""
        if not self._limits or any(self.value(name) is None for name in self._limits):
            return None
        ages = [self._now - self.signals[name]["observed_at"] for name in self._limits]
        return None if min(ages) < -_CLOCK_SKEW_S else max(*ages, 0)

    @property
    def fresh_for_s(self) -> float:
        if self._safety is None or self.age_s is None:
            return 0
        return self._safety.max_telemetry_age_s - self.age_s

    def value(self, signal: str) -> float | None:
        return self.signals.get(signal, {}).get("value")

    def staleness(self) -> RefusalError | None:
        if not self._limits or self.fresh_for_s > 0:
            return None
        missing = ", ".join(name for name in self._limits if self.value(name) is None)
        if self._fault or missing:
            why = f"is missing: {self._fault or f'no value for {missing}'}"
        elif self.age_s is None:
            why = "is dated in the future"
        else:
            why = f"is {self.age_s:.3g} s old, and may be {self.age_s + self.fresh_for_s:g} s"
        return RefusalError("TELEMETRY_STALE", f"The telemetry of {self._resource.id} {why}.")

    def lag(self) -> RefusalError | None:
        """A reading from before the last run may be young, and still knows nothing of that run's wear."""
        if all(self.signals[name]["observed_at"] >= self._touched_at for name in self._limits):
            return None
        message = f"The sensors of {self._resource.id} haven't reported since its last run."
        return RefusalError("TELEMETRY_STALE", message, retry_after_s=0.1)

    def unfitness(self) -> RefusalError | None:
        for name, limit in self._limits.items():
            if (value := self.value(name)) is not None and not limit.holds(value):
                message = f"The {name} of {self._resource.id} is {value:.4g}, and must be {limit}."
                return RefusalError("RESOURCE_UNFIT", message, signal=name)
        return None

    def actions_due(self) -> Iterator[str]:
        contract = self._resource.contract
        for rule in contract.recovery:
            if (value := self.value(rule.signal)) is not None and rule.is_due(value):
                yield rule.action
        if contract.calibration and not self.is_calibrated:
            yield contract.calibration.action

    @property
    def calibration_age_s(self) -> float | None:
        calibrated_at = self._resource.calibrated_at
        return calibrated_at and self._resource.store.now() - calibrated_at

    @property
    def is_calibrated(self) -> bool:
        calibration, age_s = self._resource.contract.calibration, self.calibration_age_s
        return not calibration or (age_s is not None and age_s <= calibration.valid_s)

    @property
    def grade(self) -> str:
        if not self._limits:
            return "unmonitored"
        if self.staleness():
            return "unknown"
        if any(self.actions_due()):
            return "needs recovery"
        return "unfit" if self.unfitness() else "healthy"

    def to_dict(self) -> dict[str, Any]:
        return {
            "health": self.grade,
            "drift": self.value("drift"),
            "telemetry_age_s": self.age_s,
            "calibration_age_s": self.calibration_age_s,
        }
