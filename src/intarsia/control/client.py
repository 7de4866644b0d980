"""The Python client, for a server's URL or for a state folder on this machine."""

import contextlib
import math
import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

from intarsia.control.protocol import Transport
from intarsia.control.refusals import RefusalError
from intarsia.errors import InputError, import_extra

_RETRY_S = (0.1, 0.5, 2)


class Client(contextlib.AbstractContextManager["Client"]):
    """Each method returns its tool's JSON, or raises `RefusalError`."""

    def __init__(self, transport: Transport, resources: contextlib.ExitStack) -> None:
        self._transport, self._resources, self._leases = transport, resources, set[Lease]()

    def call(self, tool: str, /, **arguments: Any) -> dict[str, Any]:
        return self._transport(tool, {name: value for name, value in arguments.items() if value is not None})

    def discover(self, **needs: Any) -> list[dict[str, Any]]:
        return self.call("discover_resources", **needs)["resources"]

    def describe(self, resource_id: str) -> dict[str, Any]:
        return self.call("describe_resource", resource_id=resource_id)

    def reserve(
        self, resource_id: str, *, ttl_s: float | None = None, wait_s: float = 0, fallback: Sequence[str] = ()
    ) -> "Lease":
        choices = [fallback] if isinstance(fallback, str) else list(fallback)
        granted = self._once(
            "reserve_resource", resource_id=resource_id, ttl_s=ttl_s, wait_s=wait_s, fallback=choices
        )
        self._leases.add(lease := Lease(self, granted))
        return lease

    def close(self) -> None:
        """Its leases are released."""
        with self._resources:
            for lease in list(self._leases):
                lease.release()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _once(self, tool: str, **arguments: Any) -> dict[str, Any]:
        """Under one key, a call whose reply was lost can be sent again and take effect only once."""
        key, pauses, may_have_run = uuid.uuid4().hex, list(_RETRY_S), False
        while True:
            try:
                return self.call(tool, **arguments, idempotency_key=key)
            except RefusalError as refusal:
                may_have_run |= tool == "invoke" and "unanswered" in refusal.details
                if refusal.code == "UNAVAILABLE" and pauses:
                    time.sleep(pauses.pop(0))
                elif "retry_after_s" in refusal.details:
                    time.sleep(refusal.details["retry_after_s"])
                elif refusal.code == "UNAVAILABLE" and may_have_run:
                    message = f"The run may or may not have happened. {refusal.message}"
                    raise RefusalError("EXECUTION_STATUS_UNKNOWN", message) from refusal
                else:
                    raise


class Lease(contextlib.AbstractContextManager["Lease"]):
    """It renews itself until it is released."""

    def __init__(self, client: Client, granted: dict[str, Any]) -> None:
        self.lease_id: str = granted["lease_id"]
        self.resource_id: str = granted["resource_id"]
        self.simulated: bool = granted["simulated"]
        self.passed_over: list[dict[str, Any]] = granted["passed_over"]
        self._client, self._released = client, threading.Event()
        self._renewal = threading.Thread(target=self._renew, args=(granted["ttl_s"] / 4,), daemon=True)
        self._renewal.start()

    def invoke(
        self,
        operation: str,
        input: Any = None,
        parameters: Mapping[str, float] | None = None,
        *,
        max_telemetry_age_s: float | None = None,
    ) -> dict[str, Any]:
        """It waits out the resource's rest between runs, and for its sensors' next reading."""
        return self._client._once(
            "invoke",
            lease_id=self.lease_id,
            operation=operation,
            input=_plain(input),
            parameters={name: _plain(value) for name, value in (parameters or {}).items()},
            max_telemetry_age_s=max_telemetry_age_s,
        )

    def release(self) -> None:
        if self._released.is_set():
            return
        self._released.set()
        self._renewal.join()
        self._client._leases.discard(self)
        try:
            self._client.call("release_resource", lease_id=self.lease_id)
        except RefusalError as refusal:
            # Unrenewed, it ends either way. Raising would hide the error that ended its block.
            if refusal.code not in ("LEASE_EXPIRED", "UNAVAILABLE"):
                raise

    def __exit__(self, *_: object) -> None:
        self.release()

    def __deepcopy__(self, _: object) -> Self:
        """Copies of a model share its one device."""
        return self

    def __reduce__(self) -> NoReturn:
        raise InputError("A lease can't be saved or sent to another process. Save the model's state_dict().")

    def _renew(self, period_s: float) -> None:
        while not self._released.wait(period_s):
            try:
                self._client.call("renew_lease", lease_id=self.lease_id)
            except RefusalError as refusal:
                # The next `invoke` says that it is lost.
                if not refusal.retryable:
                    return


def connect(
    url: str | None = None,
    *,
    token: str | None = None,
    state: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
) -> Client:
    """With no `url`, this process acts as one more server of `state`, and needs no MCP."""
    if (url and (state or config)) or (token and not url):
        raise InputError("Give a url and a token for a server, or else state and config for this machine.")
    resources = contextlib.ExitStack()
    if url:
        import_extra("mcp", "control")
        from intarsia.control.protocol.remote import session

        return Client(resources.enter_context(session(url, token)), resources)
    return Client(resources.enter_context(_in_process(state, config)), resources)


@contextlib.contextmanager
def _in_process(state: Any, config: Any) -> Iterator[Transport]:
    from intarsia.control import plane
    from intarsia.control.config import read_config
    from intarsia.control.protocol import tools
    from intarsia.control.state import store

    settings = read_config(Path(config) if config else None)
    with plane.running(settings, store.state_folder(state and Path(state))) as running:
        yield lambda tool, arguments: tools.Call(running, settings.stdio).answer(tool, arguments)


def _plain(value: Any) -> Any:
    """Arrays, tensors and tuples as JSON has them. JSON would turn NaN into null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, float) and not math.isfinite(value):
        raise RefusalError("INVALID_ARGUMENT", f"Inputs and parameters must be finite, and one is {value}.")
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
