"""The audit log. Each entry's hash covers the hash before it, so a change to one breaks the chain."""

import hashlib
import json
import re
import time
from collections import deque
from typing import Any

from intarsia.control.state.store import Store
from intarsia.errors import InputError


def record(store: Store, event: str, **facts: Any) -> None:
    """It belongs in the transaction of the change that it tells of."""
    entry = json.dumps({"time": time.time(), "event": event, **facts})
    before = store.one("SELECT hash FROM audit ORDER BY number DESC LIMIT 1") or ""
    store.execute("INSERT INTO audit VALUES (NULL, ?, ?)", (entry, _link(before, entry)))


def verify(store: Store, last: int, known_head: str | None = None) -> dict[str, Any]:
    """Whoever can write the state can forge a whole chain, but not one that holds a hash noted earlier."""
    if known_head is not None and not re.fullmatch("[0-9a-f]{64}", known_head := known_head.strip().lower()):
        raise InputError(f"{known_head!r} is not a whole hash. Give all 64 digits.")
    head, count, problem, is_anchored = "", 0, None, known_head is None
    latest: deque[tuple[int, str, str]] = deque(maxlen=last)
    with store.transaction(writes=False):
        written = store.one("SELECT seq FROM sqlite_sequence WHERE name = 'audit'") or 0
        for number, entry, stored in store.execute("SELECT * FROM audit ORDER BY number"):
            if number != count + 1:
                problem = f"entry {count + 1} is missing"
            elif not isinstance(entry, str) or stored != _link(head, entry):
                problem = f"entry {number} was changed"
            if problem:
                break
            head, count, is_anchored = stored, number, is_anchored or stored == known_head
            latest.append((number, entry, stored))
    if not problem and count < written:
        problem = f"the entries after {count} were removed"
    if not problem and not is_anchored:
        problem = f"no entry has the hash {known_head}"
    entries = [{"number": number, **json.loads(entry), "hash": stored} for number, entry, stored in latest]
    return {"intact": not problem, "problem": problem, "count": count, "head": head, "entries": entries}


def _link(before: str, entry: str) -> str:
    return hashlib.sha256((before + entry).encode()).hexdigest()
