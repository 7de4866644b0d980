"""A person's consent to one run: this principal, operation, parameters and input, once."""

import json
import secrets
from typing import Any

from intarsia import files
from intarsia.control.refusals import RefusalError
from intarsia.control.state import audit
from intarsia.control.state.lifecycle import Resource
from intarsia.control.state.store import Store

_ASKED_FOR_S = 3600


def require(resource: Resource, request: dict[str, Any]) -> str:
    """The approval for this request. If there is none, it is asked for."""
    store = resource.store
    store.execute("DELETE FROM approvals WHERE expires <= ?", (store.now(),))
    # Consent to a twin must not carry over to the hardware that takes its name.
    digest = files.digest(request, resource.adapter, resource.contract.model_dump_json())
    row = store.execute("SELECT id, approver FROM approvals WHERE digest = ?", (digest,)).fetchone()
    name, approver = row or (f"approval-{secrets.token_hex(5)}", None)
    if approver:
        return name
    if not row:
        asked = name, digest, json.dumps(request), store.now() + _ASKED_FOR_S
        store.execute("INSERT INTO approvals VALUES (?, ?, ?, NULL, ?)", asked)
    raise RefusalError(
        "APPROVAL_REQUIRED",
        f"A person must approve this run, with `intarsia control approve {name}`. "
        "Then send it again unchanged.",
        approval_id=name,
    )


def use(store: Store, name: str) -> None:
    store.execute("DELETE FROM approvals WHERE id = ?", (name,))


def pending(store: Store) -> list[dict[str, Any]]:
    query = "SELECT id, request FROM approvals WHERE approver IS NULL AND expires > ? ORDER BY rowid"
    return [
        {"approval_id": name, **json.loads(request)} for name, request in store.execute(query, (store.now(),))
    ]


def approve(store: Store, name: str, approver: str, valid_s: float) -> dict[str, Any]:
    with store.transaction():
        if not (found := [approval for approval in pending(store) if approval["approval_id"] == name]):
            raise RefusalError(
                "INVALID_ARGUMENT", f"No request {name!r} is waiting. `intarsia control approve` lists them."
            )
        store.execute(
            "UPDATE approvals SET approver = ?, expires = ? WHERE id = ?",
            (approver, store.now() + valid_s, name),
        )
        audit.record(store, "approved", approver=approver, **found[0])
    return {**found[0], "approver": approver, "valid_s": valid_s}
