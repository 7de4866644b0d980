"""What operators do from a shell, and agents can't do over MCP."""

import contextlib
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from intarsia.control.adapters.link import Link, NoReplyError, NotSentError
from intarsia.control.config import Config, Entry, read_config
from intarsia.control.contract import Contract
from intarsia.control.plane import contract_of
from intarsia.control.refusals import RefusalError
from intarsia.control.runs import candidates
from intarsia.control.state import approvals, lifecycle
from intarsia.control.state.health import Health
from intarsia.control.state.lifecycle import Resource, State
from intarsia.control.state.store import Store, make_folder
from intarsia.files.settings import read_document, read_settings

_STOPPING_S = 2


def status(store: Store) -> dict[str, Any]:
    with store.transaction(durable=False):
        resources = [candidates.summary(lifecycle.load(store, name)) for name in lifecycle.known_ids(store)]
        return {"state": str(store.folder), "resources": resources, "approvals": approvals.pending(store)}


def validate(path: Path | None) -> dict[str, Any]:
    """Of a contract, or of all those of a CONFIG. Adapters are asked only to describe themselves."""
    document = read_document(path) if path else None
    keys = {str(key).strip().lower() for key in document} if isinstance(document, dict) else set()
    if path and not keys & {"resource", *Config.model_fields}:
        contracts = {path.name: read_settings(path, Contract)}
    else:
        contracts = {entry.id: _described(entry) for entry in read_config(path).resources}
    verdicts = [
        {"name": name, **contract.provenance, "objections": list(contract.objections())}
        for name, contract in contracts.items()
    ]
    return {"admissible": not any(verdict["objections"] for verdict in verdicts), "contracts": verdicts}


def reconcile(
    store: Store, resource_id: str, operator: str, config: Path | None, revoke: bool
) -> dict[str, Any]:
    """Shut out all earlier tokens, see that the device is idle and reporting, reset it, and free it."""
    entries = {entry.id: entry for entry in read_config(config).resources if entry.adapter}
    with store.transaction():
        resource = lifecycle.load(store, resource_id)
        if revoke:
            resource.end_lease("revoked", operator=operator)
        if resource.lease:
            raise RefusalError(
                "RESOURCE_BUSY",
                f"{resource_id} is leased to {resource.lease.principal}. --revoke ends that lease.",
            )
        if resource.run:
            raise RefusalError(
                "RESOURCE_BUSY", f"{resource_id} is finishing {resource.run}. Try again after it."
            )
        if resource.state != State.QUARANTINED:
            return candidates.summary(resource)
        resource.token += 1
        resource.save("reconciling", operator=operator)
    folder = store.resource_folder(resource_id)
    link = Link(folder, entries.get(resource_id))
    with contextlib.closing(link if link.digest == resource.adapter else Link(folder, None)) as link:
        try:
            _make_known(resource, link)
        except (NotSentError, NoReplyError) as error:
            raise _failure(resource, str(error)) from error
    with store.transaction():
        if (current := lifecycle.load(store, resource_id)).token != resource.token:
            raise _failure(resource, "another operator is reconciling it")
        current.reason, current.used_at, current.telemetry = None, store.now(), resource.telemetry
        ending = "UPDATE doses SET ended = ?1 WHERE resource = ?2 AND ended > ?1"
        store.execute(ending, (store.now(), resource_id))
        current.move(State.READY, "reconciled", operator=operator)
        return candidates.summary(current)


def _make_known(resource: Resource, link: Link) -> None:
    timeout_s, deadline = resource.contract.timing.timeout_s, time.monotonic() + _STOPPING_S
    while (fenced := link.call({"call": "fence", "token": resource.token}, timeout_s))["is_busy"]:
        if time.monotonic() > deadline:
            raise _failure(
                resource, f"the device is still at work. If its adapter hangs, kill process {fenced['pid']}"
            )
        time.sleep(0.02)
    _require_fresh(resource, link.telemetry(timeout_s))
    if action := resource.contract.reset:
        job = {"operation": action, "parameters": {}, "input": [], "run_id": f"reset-{resource.token}"}
        start_by = time.clock_gettime(time.CLOCK_BOOTTIME) + min(Health(resource).fresh_for_s, timeout_s)
        warrant = {"token": resource.token, "adapter": resource.adapter, "start_by": start_by}
        reply = link.call({"call": "recover", **warrant, **job}, timeout_s)
        if reply["status"] != "completed":
            raise _failure(resource, f"{action} failed: {reply.get('why', 'it was aborted')}")
        _require_fresh(resource, reply["telemetry"])


def _require_fresh(resource: Resource, reading: dict[str, Any]) -> None:
    resource.telemetry = json.dumps(reading)
    if stale := Health(resource).staleness():
        raise _failure(resource, f"t{stale.message[1:-1]}")


def _failure(resource: Resource, why: str) -> RefusalError:
    return RefusalError("RECONCILIATION_FAILED", f"{resource.id} stays in quarantine: {why}.")


def _described(entry: Entry) -> Contract:
    # The adapter's process may still be writing its log as the folder goes.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        contextlib.closing(Link(make_folder(Path(scratch, entry.id)), entry)) as link,
    ):
        return contract_of(entry, link if entry.adapter else None)[0]
