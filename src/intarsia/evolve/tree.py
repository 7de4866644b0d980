"""The search graph in SQLite. Each kernel is stored once it is judged, so a kill loses only the last."""

import contextlib
import json
import sqlite3
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from intarsia.errors import InputError
from intarsia.native.codegen.tuning import Schedule

_FORMAT = 1
_TABLE = """CREATE TABLE IF NOT EXISTS kernels (
    id INTEGER PRIMARY KEY, search TEXT NOT NULL, parent INTEGER REFERENCES kernels, change TEXT NOT NULL,
    source TEXT NOT NULL, schedule TEXT NOT NULL, fault TEXT NOT NULL, ms REAL, profile TEXT NOT NULL,
    at_s REAL NOT NULL)"""
_AS_JSON = ("schedule", "profile")


@dataclass
class Kernel:
    """A model's kernel has no `schedule`. `profile` splits `ms` over the nests, by their likeness."""

    parent: int | None
    change: str
    source: str
    schedule: Schedule | None = None
    fault: str = ""
    ms: float | None = None
    profile: Mapping[str, float] = field(default_factory=dict)
    at_s: float = 0
    id: int = 0

    @property
    def fitness(self) -> float:
        """Zero if it fails. Only ratios matter, so the baseline's time is left out."""
        return 0 if self.fault else 1 / (self.ms or 1)


def _from_row(row: sqlite3.Row) -> Kernel:
    return Kernel(**{k: json.loads(row[k]) if k in _AS_JSON else row[k] for k in Kernel.__annotations__})


class Tree:
    """One file can hold several searches, such as those for other sizes or machines."""

    def __init__(self, path: Path, search: str) -> None:
        self._path, self._search = path, search
        with self._transaction() as database:
            if database.execute("PRAGMA user_version").fetchone()[0] > _FORMAT:
                raise InputError(f"{path} was written by a later release of Intarsia. Upgrade it.")
            database.execute(_TABLE)
            database.execute(f"PRAGMA user_version = {_FORMAT}")
            rows = database.execute("SELECT * FROM kernels WHERE search = ? ORDER BY id", [search]).fetchall()
            self.kernels = {row["id"]: _from_row(row) for row in rows}
        self._started = time.monotonic() - max((kernel.at_s for kernel in self.kernels.values()), default=0)

    @property
    def ranked(self) -> list[Kernel]:
        """Those that work, the fastest first, and of equals the newest."""
        working = [kernel for kernel in self.kernels.values() if not kernel.fault]
        return sorted(working, key=lambda kernel: (-kernel.fitness, -kernel.id))

    def children(self, parent: int | None) -> list[Kernel]:
        return [kernel for kernel in self.kernels.values() if kernel.parent == parent]

    def lineage(self, kernel: Kernel) -> list[Kernel]:
        """From the kernel up."""
        found = [kernel]
        while (parent := found[-1].parent) is not None:
            found.append(self.kernels[parent])
        return found

    def save(self, kernel: Kernel) -> None:
        kernel.at_s = kernel.at_s or time.monotonic() - self._started
        row = {key: json.dumps(value) if key in _AS_JSON else value for key, value in asdict(kernel).items()}
        row |= {"id": kernel.id or None, "search": self._search}
        with self._transaction() as database:
            statement = f"REPLACE INTO kernels ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
            kernel.id = database.execute(statement, list(row.values())).lastrowid or 0
        self.kernels[kernel.id] = kernel

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self._path, timeout=30)) as database, database:
                database.row_factory = sqlite3.Row
                yield database
        except (sqlite3.Error, json.JSONDecodeError) as error:
            raise InputError(
                f"Can't use {self._path} ({error}). Move it away, or choose another folder with -o."
            ) from error
