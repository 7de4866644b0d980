"""Exclusive leases, each with a higher fencing token than the last, and the queue for them."""

import fcntl
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from intarsia.control.refusals import RefusalError
from intarsia.control.state import lifecycle
from intarsia.control.state.health import Health
from intarsia.control.state.idempotency import Key
from intarsia.control.state.lifecycle import Lease, Resource, State
from intarsia.control.state.store import Store
from intarsia.processes import descendants

LEASE_VARIABLE = "INTARSIA_LEASE_ID"
DEFAULT_TTL_S = 60
_POLL_S = 0.1
# A waiter that has been silent for this long holds nobody up. If it wakes, it has its place again.
_PLACE_KEPT_S = 2
_LONGEST_QUEUE = 256


@dataclass
class Claim:
    """One caller's wish for a resource. `place` is its number in the queue, once it has one."""

    resource_id: str
    key: Key
    ttl_s: float | None = None
    needs_telemetry: bool = True
    cancelled: threading.Event = field(default_factory=threading.Event)
    place: int | None = None


def reserve(
    store: Store, claim: Claim, wait_s: float = 0, on_wait: Callable[[RefusalError], None] | None = None
) -> dict[str, Any]:
    deadline = time.monotonic() + wait_s
    try:
        while True:
            may_wait = time.monotonic() < deadline and not claim.cancelled.is_set()
            is_first_try = claim.place is None
            try:
                with store.transaction():
                    return _grant(store, claim, may_wait)
            except RefusalError as refusal:
                if not (may_wait and claim.place and refusal.code == "RESOURCE_BUSY"):
                    raise
                if on_wait and is_first_try:
                    on_wait(refusal)
            with store.freed:
                store.freed.wait(_POLL_S)
            if claim.cancelled.is_set():
                raise RefusalError("RESOURCE_BUSY", f"The wait for {claim.resource_id} was cancelled.")
    finally:
        if claim.place:
            with store.transaction(durable=False):
                store.execute("DELETE FROM queue WHERE place = ?", (claim.place,))


def renew(store: Store, principal: str, lease_id: str, ttl_s: float | None = None) -> dict[str, Any]:
    # Only a restart of the machine could undo this, and that ends every lease.
    with store.transaction(durable=False):
        resource, lease = held(store, principal, lease_id)
        lease.ttl_s = _checked_ttl(resource, ttl_s or lease.ttl_s)
        lease.expires = _expiry(resource, lease.since, lease.ttl_s)
        store.execute(
            "UPDATE leases SET ttl_s = ?, expires = ? WHERE id = ?", (lease.ttl_s, lease.expires, lease.id)
        )
        return _view(resource, lease)


def release(store: Store, principal: str, lease_id: str) -> dict[str, Any]:
    with store.transaction():
        if (lease := owned(store, principal, lease_id)).ended != "released":
            held(store, principal, lease_id)[0].end_lease("released")
    return {"lease_id": lease.id, "resource_id": lease.resource, "released": True}


def owned(store: Store, principal: str, lease_id: str) -> Lease:
    lease = lifecycle.find_lease(store, lease_id)
    if lease is None or lease.principal != principal:
        raise RefusalError("LEASE_NOT_FOUND", f"{principal} has no such lease. Reserve the resource first.")
    return lease


def held(store: Store, principal: str, lease_id: str) -> tuple[Resource, Lease]:
    lease = owned(store, principal, lease_id)
    resource = lifecycle.load(store, lease.resource)
    if not resource.lease or resource.lease.id != lease_id:
        how = f"was {lease.ended}" if lease.ended in ("released", "revoked") else "has expired"
        raise RefusalError("LEASE_EXPIRED", f"The lease on {resource.id} {how}. Reserve it again.")
    return resource, resource.lease


def waiting(store: Store, resource_id: str, before: int | None = None) -> list[str]:
    query = "SELECT principal FROM queue WHERE resource = ? AND expires > ? AND place < ? ORDER BY place"
    return [name for (name,) in store.execute(query, (resource_id, store.now(), before or 2**62))]


def command_lock(store: Store, resource_id: str) -> Path:
    """The processes of `intarsia lease` can't check a token, so they hold this until the last has ended."""
    return store.folder / "resources" / resource_id / "command.lock"


def stragglers(store: Store, resource_id: str) -> str | None:
    """Says so, if something is left of an earlier holder's command."""
    why = "is still used by a command of its last holder"
    try:
        with command_lock(store, resource_id).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            unfinished = lock.read().decode(errors="replace")
    except FileNotFoundError:
        return None
    except BlockingIOError:
        return why
    left = unfinished and descendants.with_variable(LEASE_VARIABLE, unfinished)
    return f"{why}, in process {min(left)}" if left else None


def _grant(store: Store, claim: Claim, may_wait: bool) -> dict[str, Any]:
    principal, now = claim.key.principal, store.now()
    if earlier := claim.key.recall(store):
        return _view(*held(store, principal, earlier))
    resource = lifecycle.load(store, claim.resource_id)
    ttl_s = _checked_ttl(resource, claim.ttl_s or min(DEFAULT_TTL_S, resource.contract.timing.max_ttl_s))
    if resource.state == State.QUARANTINED:
        raise RefusalError("RESOURCE_QUARANTINED", f"{resource.id} is in quarantine. {resource.reason}")
    ahead = len(waiting(store, resource.id, claim.place))
    if why := _why_taken(resource, ahead):
        if may_wait and ahead < _LONGEST_QUEUE:
            store.execute("DELETE FROM queue WHERE expires <= ?", (now,))
            row = claim.place, resource.id, principal, now + _PLACE_KEPT_S
            claim.place = store.execute("INSERT OR REPLACE INTO queue VALUES (?, ?, ?, ?)", row).lastrowid
        raise RefusalError("RESOURCE_BUSY", f"{resource.id} {why}.", waiting=ahead)
    if claim.needs_telemetry and (stale := Health(resource).staleness()):
        raise stale
    resource.token += 1
    name, expires = f"lease-{secrets.token_hex(12)}", _expiry(resource, now, ttl_s)
    resource.lease = lease = Lease(name, resource.id, principal, resource.token, now, ttl_s, expires, None)
    store.execute("INSERT INTO leases VALUES (?, ?, ?, ?, ?, ?, ?, ?)", astuple(lease))
    claim.key.remember(store, lease.id)
    resource.move(State.RESERVED, "reserved", principal=principal, ttl_s=ttl_s)
    return _view(resource, lease)


def _why_taken(resource: Resource, ahead: int) -> str | None:
    if resource.lease:
        return f"is leased to {resource.lease.principal}"
    if resource.state != State.READY:
        return "is finishing a run of its last holder"
    if ahead:
        return "goes first to those who are waiting"
    return stragglers(resource.store, resource.id)


def _checked_ttl(resource: Resource, ttl_s: float) -> float:
    if ttl_s > (most := resource.contract.timing.max_ttl_s):
        raise RefusalError(
            "INADMISSIBLE",
            f"A lease on {resource.id} lasts at most {most:g} s, not {ttl_s:g}. Ask for less, and renew it.",
        )
    return ttl_s


def _expiry(resource: Resource, since: float, ttl_s: float) -> float:
    return min(resource.store.now() + ttl_s, since + (resource.contract.timing.max_hold_s or float("inf")))


def _view(resource: Resource, lease: Lease) -> dict[str, Any]:
    return {
        "lease_id": lease.id,
        "resource_id": resource.id,
        "fencing_token": lease.token,
        "ttl_s": lease.ttl_s,
        "expires_in_s": round(lease.expires - resource.store.now(), 3),
        **resource.contract.provenance,
    }
