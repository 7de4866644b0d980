"""The controller's state in SQLite. A replica is written down before it is launched."""

import contextlib
import json
import secrets
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import filelock

from intarsia import files
from intarsia.errors import InputError, refuse_newer_format
from intarsia.fleet.plan import Replica

RecordState = Literal["starting", "ready", "draining", "stopping"]
VERSION = 1
_APPLICATION = 0x696E7466
_MOST_CHANGES = 1000
_SCHEMA = f"""
BEGIN;
CREATE TABLE replicas (id TEXT PRIMARY KEY, replica TEXT, state TEXT, since REAL, launch TEXT, name TEXT);
CREATE TABLE changes (number INTEGER PRIMARY KEY, time REAL, change TEXT, reason TEXT);
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {VERSION};
COMMIT;
"""


@dataclass(eq=False)
class Record:
    """`since` dates its state. `launch` is a digest of its command, and `name` what it calls its model."""

    id: str
    replica: Replica
    state: RecordState
    since: float
    launch: str
    name: str


class Store:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute

    @property
    def fleet_id(self) -> str:
        """The label on all that this fleet launches."""
        if (known := self.get("fleet_id")) is None:
            self.set("fleet_id", known := secrets.token_hex(6))
        return known

    def records(self) -> list[Record]:
        rows = self._execute("SELECT * FROM replicas ORDER BY rowid")
        return [Record(id, Replica.model_validate_json(replica), *rest) for id, replica, *rest in rows]

    def save(self, record: Record) -> None:
        self._execute(
            "INSERT INTO replicas VALUES (:id, :replica, :state, :since, :launch, :name) "
            "ON CONFLICT (id) DO UPDATE SET replica = :replica, state = :state, since = :since",
            vars(record) | {"replica": record.replica.model_dump_json()},
        )

    def forget(self, record: Record) -> None:
        self._execute("DELETE FROM replicas WHERE id = ?", (record.id,))

    def log(self, change: str, reason: str) -> None:
        added = self._execute("INSERT INTO changes VALUES (NULL, ?, ?, ?)", (time.time(), change, reason))
        self._execute("DELETE FROM changes WHERE number <= ?", ((added.lastrowid or 0) - _MOST_CHANGES,))

    def changes(self, count: int) -> list[dict[str, Any]]:
        """The latest first."""
        rows = self._execute(
            "SELECT time, change, reason FROM changes ORDER BY number DESC LIMIT ?", (count,)
        )
        return [dict(zip(("time", "change", "reason"), row, strict=True)) for row in rows]

    def get(self, name: str, default: Any = None) -> Any:
        row = self._execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else default

    def set(self, name: str, value: Any) -> None:
        self._execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))


@contextlib.contextmanager
def owning(path: Path) -> Iterator[Store]:
    """Two controllers on one state would each start the plan's replicas."""
    files.check_writable(path)
    try:
        held = _lock(path).acquire(timeout=2)
    except filelock.Timeout:
        raise InputError(
            f"Another `intarsia fleet serve` is using {path}. Stop it, or name another --state."
        ) from None
    with held, _opened(path, "rwc") as store:
        yield store


def reading(path: Path) -> contextlib.AbstractContextManager[Store]:
    if not path.is_file():
        raise InputError(
            f"There is no state at {path}. `intarsia fleet serve` makes it; or name its --state."
        )
    return _opened(path, "ro")


def has_owner(path: Path) -> bool:
    try:
        with _lock(path).acquire(timeout=0):
            return False
    except filelock.Timeout:
        return True


def _lock(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(f"{path.resolve()}.lock")


@contextlib.contextmanager
def _opened(path: Path, mode: str) -> Iterator[Store]:
    try:
        connection = sqlite3.connect(f"{path.resolve().as_uri()}?mode={mode}", uri=True, isolation_level=None)
        with contextlib.closing(connection):
            if mode != "ro" and not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                connection.executescript(f"PRAGMA journal_mode = WAL; {_SCHEMA}")
            if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
                raise InputError(f"{path} is not a fleet's state. Name another --state.")
            refuse_newer_format(path, connection.execute("PRAGMA user_version").fetchone()[0], VERSION)
            connection.execute("PRAGMA synchronous = NORMAL")
            yield Store(connection)
    except sqlite3.Error as error:
        raise InputError(f"Can't use the fleet's state at {path}: {error}.") from error
