"""The eight tools, whatever carries them. None of them approves a run or lifts a quarantine."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import pydantic
from pydantic import Field

from intarsia.control.adapters.link import Link
from intarsia.control.config import Principal, Scope
from intarsia.control.plane import Plane
from intarsia.control.refusals import RefusalError
from intarsia.control.runs import candidates, dispatch
from intarsia.control.runs.candidates import Arguments, Needs, RequestKey, Text
from intarsia.control.runs.dispatch import Invoke
from intarsia.control.state import audit, leases, lifecycle
from intarsia.control.state.health import Health
from intarsia.control.state.idempotency import Key
from intarsia.errors import suggest

Ttl = Annotated[Annotated[float, Field(gt=0)] | None, Field(description="Seconds until the lease expires.")]
_WORTH_A_FALLBACK = ("RESOURCE_BUSY", "RESOURCE_QUARANTINED", "TELEMETRY_STALE")
_LONGEST_MESSAGE = 500


class Describe(Arguments):
    """A resource's state, telemetry and contract: its operations, their bounds, and its safety limits."""

    resource_id: Text


class Reserve(Arguments):
    """Take an exclusive lease, for 60 seconds by default. Renew it in time, and release it when done."""

    resource_id: Text
    ttl_s: Ttl = None
    wait_s: float = Field(0, ge=0, le=86_400, description="How long to wait in the queue if it is taken.")
    fallback: list[Text] = Field(
        default_factory=list, max_length=16, description="Others that will do, in order."
    )
    idempotency_key: RequestKey = None


class Renew(Arguments):
    """Make a lease last for `ttl_s` from now. One that has expired can't be renewed."""

    lease_id: Text
    ttl_s: Ttl = None


class Release(Arguments):
    """End a lease, so that the next in line gets the resource."""

    lease_id: Text


class GetRun(Arguments):
    """A run's status, and its output once it has one."""

    run_id: Text


class Abort(Arguments):
    """Stop a run. Its dose stays spent."""

    run_id: Text


@dataclass
class Call:
    plane: Plane
    principal: Principal
    cancelled: threading.Event = field(default_factory=threading.Event)
    started: float = field(default_factory=time.perf_counter)

    def answer(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Every refusal is raised, and logged."""
        try:
            if name not in TOOLS:
                raise RefusalError(
                    "INVALID_ARGUMENT", f"There is no tool {name[:60]!r}. {suggest(name, TOOLS)}"
                )
            scope, kind, work = TOOLS[name]
            if scope not in self.principal.scopes:
                raise RefusalError(
                    "POLICY_DENIED", f"{name} needs the scope {scope}, which {self.principal.name} lacks."
                )
            with self.plane.serving():
                return work(self, _parse(kind, arguments))
        except RefusalError as refusal:
            store = self.plane.store
            with contextlib.suppress(RefusalError), store.transaction(durable=False):
                told = {"code": refusal.code, "message": refusal.message[:_LONGEST_MESSAGE]}
                audit.record(store, "refused", principal=self.principal.name, tool=name[:60], **told)
            raise

    def discover(self, needs: Needs) -> dict[str, Any]:
        store, allowed = self.plane.store, filter(self.principal.may_use, self.plane.ids)
        with store.transaction(durable=False):
            return candidates.match([lifecycle.load(store, name) for name in allowed], needs)

    def describe(self, given: Describe) -> dict[str, Any]:
        self.plane.check_access(self.principal, given.resource_id)
        with self.plane.store.transaction(durable=False):
            resource = lifecycle.load(self.plane.store, given.resource_id)
            contract = resource.contract.model_dump(mode="json", exclude_none=True)
            telemetry = Health(resource).signals
            return candidates.summary(resource) | {"telemetry": telemetry, "contract": contract}

    def reserve(self, given: Reserve) -> dict[str, Any]:
        choices = [given.resource_id, *given.fallback]
        passed_over: list[dict[str, Any]] = []
        for name in choices:
            self.plane.check_access(self.principal, name)
        key = Key(self.principal.name, given.idempotency_key, ["reserve", choices, given.ttl_s])

        def take(name: str, wait_s: float) -> dict[str, Any]:
            claim = leases.Claim(name, key, given.ttl_s, cancelled=self.cancelled)
            return leases.reserve(self.plane.store, claim, wait_s)

        for name in choices if given.fallback else ():
            try:
                return take(name, 0) | {"passed_over": passed_over}
            except RefusalError as refusal:
                if refusal.code not in _WORTH_A_FALLBACK:
                    raise
                passed_over.append({"resource_id": name, "code": refusal.code, "message": refusal.message})
        return take(given.resource_id, given.wait_s) | {"passed_over": []}

    def renew(self, given: Renew) -> dict[str, Any]:
        return leases.renew(self.plane.store, self.principal.name, given.lease_id, given.ttl_s)

    def release(self, given: Release) -> dict[str, Any]:
        return leases.release(self.plane.store, self.principal.name, given.lease_id)

    def invoke(self, given: Invoke) -> dict[str, Any]:
        store, synced_s = self.plane.store, self.plane.store.sync_s
        what = given.lease_id, given.operation, given.parameters, given.input
        run = dispatch.Run(store, Key(self.principal.name, given.idempotency_key, what), given, self._link_of)
        if not isinstance(begun := run.begin(), dispatch.Dispatch):
            # Until the operation starts, the key stands for a recovery, which isn't the run asked for.
            if begun["status"] == "running" and (given.wait or "recoveries" not in begun):
                message = "The first call with this key is still running."
                raise RefusalError("REQUEST_IN_PROGRESS", message, run_id=begun["run_id"], retry_after_s=0.1)
            return dispatch.raise_if_failed(begun)
        if not given.wait:
            self.plane.workers.submit(run.complete, begun)
            return {"run_id": begun.message["run_id"], "status": "running", **begun.request}
        result = dispatch.raise_if_failed(run.complete(begun))
        spent = {"device": run.device_s, "sync": store.sync_s - synced_s + run.device_sync_s}
        spent["overhead"] = time.perf_counter() - self.started - sum(spent.values())
        return result | {"timing_ms": {part: round(1000 * seconds, 4) for part, seconds in spent.items()}}

    def get_run(self, given: GetRun) -> dict[str, Any]:
        with self.plane.store.transaction(durable=False):
            return dispatch.view(self.plane.store, self.principal.name, given.run_id)

    def abort(self, given: Abort) -> dict[str, Any]:
        return dispatch.abort(self.plane.store, self.principal.name, given.run_id, self.plane.links.get)

    def _link_of(self, resource_id: str) -> Link | None:
        # The lease may date from before this principal's rights were cut.
        self.principal.check_use(resource_id)
        return self.plane.links.get(resource_id)


TOOLS: dict[str, tuple[Scope, type[Arguments], Callable[[Call, Any], dict[str, Any]]]] = {
    "discover_resources": ("read", Needs, Call.discover),
    "describe_resource": ("read", Describe, Call.describe),
    "reserve_resource": ("reserve", Reserve, Call.reserve),
    "renew_lease": ("reserve", Renew, Call.renew),
    "release_resource": ("reserve", Release, Call.release),
    "invoke": ("invoke", Invoke, Call.invoke),
    "get_run": ("read", GetRun, Call.get_run),
    "abort_run": ("invoke", Abort, Call.abort),
}


def _parse(kind: type[Arguments], arguments: Mapping[str, Any]) -> Arguments:
    try:
        return kind.model_validate(arguments)
    except pydantic.ValidationError as error:
        # A misspelt name also leaves one missing, and explains both.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        name = ".".join(map(str, problem["loc"]))[:60]
        if problem["type"] == "extra_forbidden":
            message = f"There is no argument {name!r}. {suggest(name, kind.model_fields)}"
        elif problem["type"] == "missing":
            message = f"The argument {name} is missing."
        else:
            message = f"{name} is {problem['input']!a:.60}. {problem['msg']}."
        raise RefusalError("INVALID_ARGUMENT", message) from None
