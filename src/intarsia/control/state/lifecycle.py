"""A resource's state machine. All of it happens within one of the store's transactions."""

import functools
import json
import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from intarsia.control.contract import Contract
from intarsia.control.refusals import RefusalError
from intarsia.control.state import audit
from intarsia.control.state.store import Store
from intarsia.errors import suggest


class State(StrEnum):
    READY = "READY"
    RESERVED = "RESERVED"
    RECOVERING = "RECOVERING"
    RUNNING = "RUNNING"
    ABORTING = "ABORTING"
    QUARANTINED = "QUARANTINED"


_AFTER_WORK = {State.RESERVED, State.READY, State.QUARANTINED}
TRANSITIONS = {
    State.READY: {State.RESERVED},
    State.RESERVED: {State.READY, State.RECOVERING, State.RUNNING},
    State.RECOVERING: _AFTER_WORK,
    State.RUNNING: {State.ABORTING, *_AFTER_WORK},
    State.ABORTING: _AFTER_WORK,
    State.QUARANTINED: {State.READY},
}


@dataclass
class Lease:
    """`ended` says how it ended."""

    id: str
    resource: str
    principal: str
    token: int
    since: float
    ttl_s: float
    expires: float
    ended: str | None


@dataclass
class Resource:
    """`run` is under way and must report by `due`. `adapter` is a digest of its settings, if it has one."""

    store: Store
    id: str
    state: str
    version: int
    token: int
    lease: Lease | None
    run: str | None
    due: float | None
    reason: str | None
    used_at: float | None
    calibrated_at: float | None
    telemetry: str
    adapter: str | None
    contract: Contract

    def move(self, state: State, event: str, **facts: Any) -> None:
        if state not in TRANSITIONS[State(self.state)]:
            raise RuntimeError(f"{self.id} can't go from {self.state} to {state}")
        self.state, self.version = state, self.version + 1
        self.save(event, **facts)
        if state is State.READY:
            with self.store.freed:
                self.store.freed.notify_all()

    def save(self, event: str, **facts: Any) -> None:
        self.store.execute(
            "UPDATE resources SET state = :state, version = :version, token = :token, lease = :lease,"
            " run = :run, due = :due, reason = :reason, used_at = :used_at, calibrated_at = :calibrated_at,"
            " telemetry = :telemetry WHERE id = :id",
            vars(self) | {"state": str(self.state), "lease": self.lease and self.lease.id},
        )
        audit.record(self.store, event, resource_id=self.id, state=self.state, token=self.token, **facts)

    def end_lease(self, how: str, **facts: Any) -> None:
        """A run under way keeps the resource from the next holder until it reports."""
        if not (lease := self.lease):
            return
        self.lease = None
        self.store.execute("UPDATE leases SET ended = ? WHERE id = ?", (how, lease.id))
        if self.state == State.RESERVED:
            self.move(State.READY, f"lease {how}", principal=lease.principal, **facts)
        else:
            self.save(f"lease {how}", principal=lease.principal, **facts)

    def quarantine(self, failure: RefusalError) -> None:
        """The run under way may have done anything, and may still be at it."""
        run, self.run, self.due, self.reason = self.run, None, None, failure.message
        result = json.dumps({"error": failure.to_dict()})
        self.store.execute("UPDATE runs SET status = 'unknown', result = ? WHERE id = ?", (result, run))
        self.store.execute("UPDATE doses SET ended = ? WHERE run = ?", (math.inf, run))
        self.move(State.QUARANTINED, "quarantined", run_id=run, reason=self.reason)
        self.end_lease("revoked")


def register(
    store: Store, resource_id: str, contract: Contract, adapter: str | None = None, token: int = 0
) -> None:
    """`token` is the highest that the device has seen, which is ahead of a database from a backup."""
    text = contract.model_dump_json(exclude_none=True)
    known = store.execute("SELECT contract, adapter FROM resources WHERE id = ?", (resource_id,)).fetchone()
    store.execute(
        "INSERT INTO resources (id, state, version, token, telemetry, adapter, contract)"
        " VALUES (?1, 'READY', 0, ?2, '{}', ?3, ?4)"
        " ON CONFLICT (id) DO UPDATE SET token = max(token, ?2), adapter = ?3, contract = ?4",
        (resource_id, token, adapter, text),
    )
    if known != (text, adapter):
        store.execute("UPDATE resources SET calibrated_at = NULL WHERE id = ?", (resource_id,))
        audit.record(store, "registered", resource_id=resource_id, contract=json.loads(text))


def load(store: Store, resource_id: str) -> Resource:
    """It is first brought up to date, so an expiry needs no process to be alive at the time."""
    query = "SELECT * FROM resources WHERE id = ?"
    if not (resource_id.isprintable() and (row := store.execute(query, (resource_id,)).fetchone())):
        raise not_found(resource_id, known_ids(store))
    fields: list[Any] = [*row[:4], row[4] and find_lease(store, row[4]), *row[5:-1], _parse(row[-1])]
    resource, now = Resource(store, *fields), store.now()
    if resource.lease and resource.lease.expires <= now:
        resource.end_lease("expired")
    if resource.due is not None and resource.due <= now:
        resource.quarantine(unknown_outcome(resource.id, resource.run, "its server never reported"))
    return resource


def find_lease(store: Store, lease_id: str) -> Lease | None:
    row = store.execute("SELECT * FROM leases WHERE id = ?", (lease_id,)).fetchone()
    return row and Lease(*row)


def known_ids(store: Store) -> list[str]:
    return [name for (name,) in store.execute("SELECT id FROM resources ORDER BY id")]


def not_found(resource_id: str, known: list[str]) -> RefusalError:
    hint = suggest(resource_id, {*known, "cpu"})
    return RefusalError("RESOURCE_NOT_FOUND", f"There is no resource {resource_id!r}. {hint}")


def unknown_outcome(resource_id: str, run_id: str | None, why: str) -> RefusalError:
    return RefusalError(
        "EXECUTION_STATUS_UNKNOWN",
        f"The outcome of {run_id} is unknown: {why}. An operator must check the device, and run "
        f"`intarsia control reconcile {resource_id}`.",
        run_id=run_id,
    )


@functools.lru_cache(512)
def _parse(contract: str) -> Contract:
    return Contract.model_validate_json(contract)
