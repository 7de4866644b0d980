"""The state folder and its database, which any number of servers and commands on one machine share."""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from intarsia import files
from intarsia.control.refusals import RefusalError
from intarsia.errors import InputError, refuse_newer_format, require_linux

VERSION = 1
STATE_VARIABLE = "INTARSIA_STATE_DIR"
_APPLICATION = 0x696E7463
_LOCK_WAIT_S = 10
_SCHEMA = f"""
CREATE TABLE clock (boot TEXT, offset REAL);
CREATE TABLE resources (
    id TEXT PRIMARY KEY, state TEXT, version INTEGER, token INTEGER, lease TEXT, run TEXT, due REAL,
    reason TEXT, used_at REAL, calibrated_at REAL, telemetry TEXT, adapter TEXT, contract TEXT);
CREATE TABLE leases (
    id TEXT PRIMARY KEY, resource TEXT, principal TEXT, token INTEGER, since REAL, ttl_s REAL, expires REAL,
    ended TEXT) WITHOUT ROWID;
CREATE TABLE queue (place INTEGER PRIMARY KEY AUTOINCREMENT, resource TEXT, principal TEXT, expires REAL);
CREATE TABLE runs (
    id TEXT PRIMARY KEY, resource TEXT, principal TEXT, status TEXT, request TEXT, result TEXT
) WITHOUT ROWID;
CREATE TABLE doses (run TEXT PRIMARY KEY, resource TEXT, dose REAL, ended REAL) WITHOUT ROWID;
CREATE INDEX recent_doses ON doses (resource, ended, dose);
CREATE TABLE approvals (id TEXT PRIMARY KEY, digest TEXT UNIQUE, request TEXT, approver TEXT, expires REAL);
CREATE TABLE keys (
    principal TEXT, key TEXT, digest TEXT, made TEXT, PRIMARY KEY (principal, key)) WITHOUT ROWID;
CREATE TABLE audit (number INTEGER PRIMARY KEY AUTOINCREMENT, entry TEXT, hash TEXT);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {VERSION}
"""


def state_folder(given: Path | None) -> Path:
    require_linux("Leasing a device", "leases follow processes through /proc")
    chosen = given or os.environ.get(STATE_VARIABLE) or platformdirs.user_state_dir("intarsia")
    return Path(chosen).expanduser().absolute()


class Store:
    """Threads take turns on its one connection, so all use of `execute` lies within `transaction`."""

    def __init__(self, folder: Path, create: bool = True) -> None:
        self.folder, self._path = folder, folder / "control.db"
        self._lock, self._waited = threading.Lock(), threading.local()
        # For those of this process who wait for a resource. Other processes poll.
        self.freed = threading.Condition()
        if not create and not self._path.is_file():
            raise InputError(
                f"There is no state in {folder}. `intarsia control serve` or `intarsia lease` makes it; "
                "or name its --state."
            )
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            make_file(self._path)
            self._connection = sqlite3.connect(
                self._path, timeout=_LOCK_WAIT_S, isolation_level=None, check_same_thread=False
            )
            self.execute = self._connection.execute
            self._prepare()
            self._log = os.open(f"{self._path.resolve()}-wal", os.O_RDONLY)
            files.sync(folder)
        except (OSError, sqlite3.Error) as error:
            why = getattr(error, "strerror", None) or error
            raise InputError(f"Can't use the state in {folder}: {why}. Name another --state.") from error

    def now(self) -> float:
        """Close to Unix time, but nobody can set it."""
        return time.clock_gettime(time.CLOCK_BOOTTIME) + self._offset

    @property
    def sync_s(self) -> float:
        """How long this thread has waited for the disk, in all."""
        return getattr(self._waited, "seconds", 0.0)

    @contextlib.contextmanager
    def transaction(self, durable: bool = True, writes: bool = True) -> Iterator[None]:
        """A refusal keeps what was written before it, such as an expiry or a place in the queue."""
        try:
            with self._lock:
                self.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                try:
                    yield
                    self.execute("COMMIT")
                except RefusalError:
                    self.execute("COMMIT")
                    raise
                finally:
                    self._connection.rollback()
            if durable and writes:
                # SQLite would sync while it holds the write lock, and make everyone else wait for the disk.
                started = time.perf_counter()
                os.fdatasync(self._log)
                self._waited.seconds = self.sync_s + time.perf_counter() - started
        except (OSError, sqlite3.Error) as error:
            raise RefusalError("UNAVAILABLE", f"The state can't be used: {error}.") from error

    def one(self, query: str, *values: Any) -> Any:
        """The first column of the first row, or None."""
        row = self.execute(query, values).fetchone()
        return row and row[0]

    def resource_folder(self, resource_id: str) -> Path:
        return make_folder(make_folder(self.folder / "resources") / resource_id)

    def close(self) -> None:
        with self._lock:
            self._connection.close()
            os.close(self._log)

    def _prepare(self) -> None:
        self._check_format()
        self._use_write_ahead_log()
        self.execute("PRAGMA synchronous = NORMAL")
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        with self.transaction(durable=False):
            for statement in _SCHEMA.split(";") if self._is_empty() else ():
                self.execute(statement)
            if self.one("SELECT boot FROM clock") != boot:
                # No holder outlives a restart of the machine, and the old clock means nothing now.
                offset = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
                self.execute("DELETE FROM clock")
                self.execute("INSERT INTO clock VALUES (?, ?)", (boot, offset))
                self.execute("UPDATE leases SET expires = 0 WHERE ended IS NULL")
                self.execute("UPDATE resources SET due = 0 WHERE run IS NOT NULL")
                self.execute("DELETE FROM queue")
            self._offset: float = self.one("SELECT offset FROM clock")

    def _is_empty(self) -> bool:
        return not self.one("SELECT 1 FROM sqlite_master")

    def _check_format(self) -> None:
        if not self._is_empty() and self.one("PRAGMA application_id") != _APPLICATION:
            raise InputError(f"{self._path} is not the control plane's state. Name another --state.")
        refuse_newer_format(self._path, self.one("PRAGMA user_version"), VERSION)

    def _use_write_ahead_log(self) -> None:
        deadline = time.monotonic() + _LOCK_WAIT_S
        while True:
            try:
                self.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                # SQLite doesn't wait here for another process that is making the same database.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


def make_folder(path: Path) -> Path:
    """With its parent's permissions, so that a group that shares the state shares all of it."""
    with contextlib.suppress(FileExistsError):
        path.mkdir()
        path.chmod(path.parent.stat().st_mode & 0o7777)
    return path


def make_file(path: Path) -> Path:
    """One that exists is not opened: closing any handle of a database drops this process's locks on it."""
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(path.parent.stat().st_mode & 0o666)
    return path
