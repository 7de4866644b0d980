"""A run's course: checked, written down, sent to the device once, and settled."""

import contextlib
import json
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from intarsia.control.adapters.link import Link, NoReplyError, NotSentError
from intarsia.control.contract import MOST_INPUTS, Contract
from intarsia.control.refusals import RefusalError
from intarsia.control.runs import admission
from intarsia.control.runs.candidates import Arguments, RequestKey, Text
from intarsia.control.state import approvals, audit, leases, lifecycle
from intarsia.control.state.health import Health
from intarsia.control.state.idempotency import Key
from intarsia.control.state.lifecycle import Resource, State
from intarsia.control.state.store import Store

# How long after a run's time-out its server may take to report, before others give it up.
_REPORT_S = 2
_MOST_RECOVERIES = 6


class Invoke(Arguments):
    """Run an operation on a leased resource, within the bounds that `describe_resource` gives."""

    lease_id: Text
    operation: Text
    input: list[float] = Field(default_factory=list, max_length=MOST_INPUTS)
    parameters: dict[Text, float] = Field(default_factory=dict, max_length=256)
    max_telemetry_age_s: Annotated[float, Field(gt=0)] | None = None
    wait: bool = Field(True, description="If false, return once it has started, and ask `get_run` later.")
    idempotency_key: RequestKey = None


@dataclass(frozen=True)
class Dispatch:
    """An operation or a recovery that is on record and may be sent."""

    resource_id: str
    contract: Contract
    request: dict[str, Any]
    message: dict[str, Any]

    @property
    def is_recovery(self) -> bool:
        return self.message["call"] == "recover"


@dataclass
class Run:
    """The serving of one order. Its time at the device and the disk is counted apart."""

    store: Store
    key: Key
    order: Invoke
    link_of: Callable[[str], Link | None]
    recoveries: list[str] = field(default_factory=list)
    device_s: float = 0
    device_sync_s: float = 0

    def begin(self) -> Dispatch | dict[str, Any]:
        """What to send, or the run that the order's key made before."""
        store, order = self.store, self.order
        while True:
            with store.transaction(writes=False):
                resource_id = leases.owned(store, self.key.principal, order.lease_id).resource
                version = store.one("SELECT version FROM resources WHERE id = ?", resource_id)
            link = self.link_of(resource_id)
            reading = link.telemetry() if link else {"fault": "this server has no adapter for it"}
            with store.transaction():
                if earlier := self.key.recall(store):
                    return view(store, self.key.principal, earlier)
                dispatch = self._admit(version, reading, link)
            if not dispatch.is_recovery:
                return dispatch
            self.recoveries.append(dispatch.request["operation"])
            raise_if_failed(self.complete(dispatch))

    def complete(self, dispatch: Dispatch) -> dict[str, Any]:
        link, run_id = self.link_of(dispatch.resource_id), dispatch.message["run_id"]
        assert link
        try:
            reply = link.call(dispatch.message, dispatch.contract.timing.timeout_s)
        except NotSentError as error:
            reply = {"status": "refused", "why": str(error)}
        except NoReplyError as error:
            reply = {"status": "unknown", "why": str(error)}
            threading.Thread(target=_try_to_abort, args=(link, run_id), daemon=True).start()
        self.device_s += reply.get("device_s", 0)
        self.device_sync_s += reply.get("sync_s", 0)
        try:
            with self.store.transaction():
                status, result = self._settle(dispatch, reply)
        except RefusalError as failure:
            # It is not to be taken for a refusal that left the device alone.
            why = f"it can't be recorded. {failure.message.removesuffix('.')}"
            raise lifecycle.unknown_outcome(dispatch.resource_id, run_id, why) from failure
        return {"run_id": run_id, "status": status, **dispatch.request, **result}

    def _admit(self, version: int, reading: dict[str, Any], link: Link | None) -> Dispatch:
        order = self.order
        resource, lease = leases.held(self.store, self.key.principal, order.lease_id)
        if link and link.digest != resource.adapter:
            message = f"Another server has registered {resource.id} with other settings. Restart this one."
            raise RefusalError("UNAVAILABLE", message)
        operation = admission.find_operation(resource, order.operation)
        parameters = admission.complete_parameters(operation, order.parameters)
        admission.check_input(operation, order.input)
        # After any other run, the reading would tell of a device that has since changed.
        if resource.state != State.RESERVED or resource.version != version:
            raise RefusalError("RESOURCE_BUSY", f"{resource.id} is at another run of this lease.")
        admission.check_dose(resource, dose := operation.dose.of(parameters) if operation.dose else 0)
        asked = {"resource_id": resource.id, "principal": lease.principal, **resource.contract.provenance}
        what = {"operation": order.operation, "parameters": parameters, "input": order.input, "dose": dose}
        request = asked | what
        approval = approvals.require(resource, request) if operation.needs_approval else None
        admission.check_rest(resource)
        health = Health(resource, reading)
        start_within_s = min(self._fresh_for_s(health), lease.expires - self.store.now())
        if action := self._next_recovery(health):
            recovery = {**asked, "operation": action, "parameters": {}, "input": [], "dose": 0}
            return self._record(resource, State.RECOVERING, recovery, start_within_s)
        if unfit := health.unfitness():
            raise unfit
        if not health.is_calibrated:
            raise RefusalError("RESOURCE_UNFIT", f"The calibration of {resource.id} has run out.")
        if approval:
            approvals.use(self.store, approval)
        request |= {"approval_id": approval, "recoveries": self.recoveries}
        return self._record(resource, State.RUNNING, request, start_within_s)

    def _fresh_for_s(self, health: Health) -> float:
        if stale := health.staleness() or health.lag():
            raise stale
        if (most_s := self.order.max_telemetry_age_s) is None:
            return health.fresh_for_s
        if (age_s := health.age_s or 0) >= most_s:
            raise RefusalError(
                "TELEMETRY_STALE", f"The telemetry is {age_s:.3g} s old, not under {most_s:g} s."
            )
        return min(health.fresh_for_s, most_s - age_s)

    def _next_recovery(self, health: Health) -> str | None:
        """The least tried, so that one that doesn't help doesn't crowd out the rest."""
        if len(self.recoveries) >= _MOST_RECOVERIES:
            return None
        return min(health.actions_due(), key=self.recoveries.count, default=None)

    def _record(
        self, resource: Resource, state: State, request: dict[str, Any], start_within_s: float
    ) -> Dispatch:
        store, timeout_s = self.store, resource.contract.timing.timeout_s
        # The time comes first so that new rows go to the table's end.
        resource.run = run_id = f"run-{time.time_ns() // 10**6:x}{secrets.token_hex(4)}"
        resource.due = store.now() + timeout_s + _REPORT_S
        row = run_id, resource.id, request["principal"], json.dumps(request)
        store.execute("INSERT INTO runs VALUES (?, ?, ?, 'running', ?, '{}')", row)
        self.key.remember(store, run_id)
        if request["dose"]:
            dose = run_id, resource.id, request["dose"], resource.due
            store.execute("INSERT INTO doses VALUES (?, ?, ?, ?)", dose)
        told = {key: request[key] for key in ("principal", "operation", "parameters", "dose")}
        resource.move(state, "run started", run_id=run_id, approval_id=request.get("approval_id"), **told)
        message = {
            "call": "recover" if state is State.RECOVERING else "invoke",
            "run_id": run_id,
            "token": resource.token,
            "adapter": resource.adapter,
            "start_by": time.clock_gettime(time.CLOCK_BOOTTIME) + min(start_within_s, timeout_s),
            **{key: request[key] for key in ("operation", "parameters", "input")},
        }
        return Dispatch(resource.id, resource.contract, request, message)

    def _settle(self, dispatch: Dispatch, reply: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        store, run_id, status = self.store, dispatch.message["run_id"], reply["status"]
        resource = lifecycle.load(store, dispatch.resource_id)
        is_current = resource.run == run_id
        if status == "unknown":
            failure = lifecycle.unknown_outcome(resource.id, run_id, reply["why"])
            if is_current:
                resource.quarantine(failure)
            return status, {"error": failure.to_dict()}
        health, result = Health(resource, reply.get("telemetry")), {"output": reply.get("output")}
        if fault := _fault(dispatch, reply, health):
            result["error"] = RefusalError(*fault, run_id=run_id).to_dict()
            status = "failed" if status == "completed" else status
        else:
            # A slow sensor's last reading can't tell what this run did. The next run waits for a new one.
            result["checked_after"] = dispatch.is_recovery or not health.lag()
        store.execute(
            "UPDATE runs SET status = ?, result = ? WHERE id = ?", (status, json.dumps(result), run_id)
        )
        if dispatch.request["dose"]:
            row = store.now(), 0 if status == "refused" else dispatch.request["dose"], run_id
            store.execute("UPDATE doses SET ended = ?, dose = ? WHERE run = ?", row)
        if status == "refused" or dispatch.is_recovery:
            self.key.forget(store, run_id)
        if not is_current:
            # It was given up while this server stood still. Only an operator lifts a quarantine.
            audit.record(store, f"run {status} late", resource_id=resource.id, run_id=run_id)
            return status, result
        calibration = dispatch.contract.calibration
        if not dispatch.is_recovery and status != "refused":
            resource.used_at = store.now()
        elif status == "completed" and calibration and calibration.action == dispatch.request["operation"]:
            resource.calibrated_at = store.now()
        resource.run = resource.due = None
        resource.move(State.RESERVED if resource.lease else State.READY, f"run {status}", run_id=run_id)
        return status, result


def view(store: Store, principal: str, run_id: str) -> dict[str, Any]:
    resource_id = store.one("SELECT resource FROM runs WHERE id = ? AND principal = ?", run_id, principal)
    if not resource_id:
        raise RefusalError("RUN_NOT_FOUND", f"{principal} has no run {run_id!r}.")
    # Loading gives up a run that is overdue.
    lifecycle.load(store, resource_id)
    query = "SELECT status, request, result FROM runs WHERE id = ?"
    status, request, result = store.execute(query, (run_id,)).fetchone()
    return {"run_id": run_id, "status": status, **json.loads(request), **json.loads(result)}


def raise_if_failed(run: dict[str, Any]) -> dict[str, Any]:
    if error := run.get("error"):
        raise RefusalError(error["code"], error["message"], **error["details"])
    return run


def abort(store: Store, principal: str, run_id: str, link_of: Callable[[str], Link | None]) -> dict[str, Any]:
    """The run as it is once the device has stopped, or has had its time to."""
    with store.transaction():
        run = view(store, principal, run_id)
        resource = lifecycle.load(store, run["resource_id"])
        if resource.run == run_id and resource.state == State.RUNNING:
            resource.move(State.ABORTING, "abort asked", run_id=run_id, principal=principal)
    link = link_of(resource.id)
    if run["status"] in ("running", "unknown") and not (link and _try_to_abort(link, run_id)):
        raise RefusalError("UNAVAILABLE", f"The adapter of {resource.id} didn't confirm the abort.")
    while run["status"] == "running":
        time.sleep(0.02)
        with store.transaction(durable=False):
            run = view(store, principal, run_id)
    return run


def _try_to_abort(link: Link, run_id: str) -> bool:
    with contextlib.suppress(NotSentError, NoReplyError):
        return bool(link.call({"call": "abort", "run_id": run_id}))
    return False


def _fault(dispatch: Dispatch, reply: dict[str, Any], health: Health) -> tuple[str, str] | None:
    """The code and message, unless the run gave a result that can be trusted."""
    if reply["status"] == "refused":
        return "UNAVAILABLE", f"{dispatch.resource_id} was not touched: {reply['why']}."
    if reply["status"] == "aborted":
        return "RUN_ABORTED", f"The run on {dispatch.resource_id} was aborted."
    if dispatch.is_recovery:
        return None
    promised = dispatch.contract.operations[dispatch.request["operation"]].output
    if problem := health.staleness() or health.unfitness():
        return "POSTCONDITION_FAILED", f"The run ended, but its result is in doubt. {problem.message}"
    if promised and (len(reply["output"]) != promised.size or None in reply["output"]):
        return "POSTCONDITION_FAILED", f"The run ended, but didn't give {promised.size} finite numbers."
    return None
