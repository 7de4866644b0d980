"""How the control plane says no."""

from typing import Any

from intarsia.errors import IntarsiaError

# The same request may succeed later.
_RETRYABLE = {
    "APPROVAL_REQUIRED",
    "DOSE_EXCEEDED",
    "RECONCILIATION_FAILED",
    "REQUEST_IN_PROGRESS",
    "RESOURCE_BUSY",
    "RESOURCE_RESTING",
    "RESOURCE_UNFIT",
    "TELEMETRY_STALE",
    "UNAVAILABLE",
}
_BAD_INPUT = {"INADMISSIBLE", "INVALID_ARGUMENT", "RESOURCE_NOT_FOUND"}


class RefusalError(IntarsiaError):
    """A request was refused, or its run failed. Programs go by `code`."""

    def __init__(self, code: str, message: str, /, **details: Any) -> None:
        super().__init__(code, message)
        self.code, self.message, self.details = code, message, details
        self.retryable = code in _RETRYABLE
        self.exit_status = 2 if code in _BAD_INPUT else 1

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("code", "message", "retryable", "details")}
