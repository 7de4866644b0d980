"""Running the cells: each in a process of its own, raced in turns, and written down as they finish."""

import os
import shutil
import signal
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import pydantic

from intarsia import backends, files, progress
from intarsia.compare.cells import BASELINE, LEAST_ROUNDS, PLAN, Block, Cell, Machine
from intarsia.compare.contestant import Contestant, Settings
from intarsia.errors import InputError, suggest
from intarsia.hardware import memory
from intarsia.processes.child import Child, Death
from intarsia.timing import Deadline, alternate
from intarsia.units import format_ms, plural

_MOST_ROUNDS, _RACE_S = 15, 6
_MOST_ALIVE = 32
_CELLS = pydantic.TypeAdapter(list[Cell])


def contestants(named: Sequence[str] | None, with_plan: bool) -> list[str]:
    """Eager is always there, as the baseline. A backend that is named twice races against itself."""
    for name in named or ():
        if name not in (known := [*backends.known(), PLAN]):
            raise InputError(f"There is no backend {name!r}. {suggest(name, known)}")
    names = list(named or backends.names())
    if BASELINE not in names:
        names.insert(0, BASELINE)
    if with_plan and PLAN not in names:
        names.append(PLAN)
    return _numbered(names)


@contextmanager
def compare(
    models: Sequence[str | Block],
    names: Sequence[str],
    batches: Sequence[int],
    settings: Settings,
    machine: Machine,
    resume: bool,
) -> Iterator[tuple[list[Cell], int]]:
    """The cells, and how many an interrupted run had left. The cache keeps them meanwhile."""
    labels = _numbered(list(map(str, models)))
    stamps = [(label, _stamp(label)) for label in (*labels, *(item.label for item in settings.items))]
    key = files.digest(len(labels), stamps, asdict(machine), repr(settings))
    folder = files.cache_folder("compare") / key
    try:
        lock = filelock.FileLock(f"{folder}.lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            "The same comparison is running already, and two would spoil each other's times."
        ) from None
    with lock, closing(_Runner(settings, folder)) as runner:
        if not resume:
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        _import_what_every_cell_needs(machine)
        for name in dict.fromkeys(model for model in models if isinstance(model, str)):
            runner.check(name)
        cells, resumed = [], 0
        for batch in batches:
            for model, label in zip(models, labels, strict=True):
                block = model if isinstance(model, Block) else None
                group = [Cell(label, name, batch, machine.name, block=block) for name in names]
                if recalled := runner.recall(group):
                    progress.say(f"{label} at batch {batch}: kept from an interrupted run")
                    resumed += len(recalled)
                else:
                    runner.measure(str(model), group)
                cells += recalled or group
            runner.race_models()
        yield sorted(cells, key=lambda cell: labels.index(cell.model)), resumed
        shutil.rmtree(folder)


class _Runner:
    """Cells stay alive while memory allows, so that different models can race in the same rounds too."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self._settings, self._timeout_s, self._folder = settings, settings.timeout_s, folder
        self._alive: list[tuple[Cell, Child]] = []
        self._groups: list[list[Cell]] = []
        self._group_bytes = 0

    def check(self, model: str) -> None:
        """A name or a sample that is wrong stops the run before it starts. A crash is left to the cells."""
        progress.say(f"Loading {model}")
        with closing(Child(Contestant(Cell(model, BASELINE, 1, ""), model, self._settings, Path()))) as child:
            # This may be a download, which no cell's time limit should have to cover.
            child.ask("check", max(self._timeout_s, 3600) if not _stamp(model) else self._timeout_s)

    def recall(self, group: list[Cell]) -> list[Cell]:
        try:
            cells = _CELLS.validate_json(self._file(group).read_bytes())
        except (OSError, ValueError):
            return []
        # The user may have stopped the run to give these more time or memory.
        return [] if any(cell.status in ("timeout", "out_of_memory") for cell in cells) else cells

    def measure(self, model: str, group: list[Cell]) -> None:
        free = memory.available_bytes() or 0
        if len(self._alive) + len(group) > _MOST_ALIVE or free < 3 * self._group_bytes:
            self.race_models()
        artifact, first = self._folder / f"{files.digest(group[0].model)}.intarsia", len(self._alive)
        # The plan goes first, so that its own races have the memory and the processor to themselves.
        for cell in sorted(group, key=lambda cell: not cell.backend.startswith(PLAN)):
            progress.say(f"{cell.model} at batch {cell.batch}: building {cell.backend}")
            needed = max(other.compile_memory_bytes or 0 for other in group)
            if (memory.available_bytes() or needed) < needed:
                first = self._make_room(first)
            self._build(cell, model, artifact)
            if cell.status == "out_of_memory" and any(_is_running(other) for other, _ in self._alive):
                first, cell.status, cell.detail = self._make_room(first), "ok", ""
                self._build(cell, model, artifact)
        self._group_bytes = max(self._group_bytes, free - (memory.available_bytes() or 0))
        self._race(self._alive[first:])
        self._groups.append(group)
        self._write(group)
        times = (f"{c.backend} {format_ms(c.latency.median) if c.latency else c.status}" for c in group)
        progress.say(f"{group[0].model} at batch {group[0].batch}: {', '.join(times)}")

    def race_models(self) -> None:
        if len(self._groups) > 1:
            progress.say(f"Racing {plural(len(self._groups), 'model')} against each other")
            self._race(self._alive)
            for group in self._groups:
                self._write(group)
        self.close()

    def close(self) -> None:
        for _, child in self._alive:
            child.close()
        self._alive, self._groups = [], []

    def _build(self, cell: Cell, model: str, artifact: Path) -> None:
        self._alive.append((cell, child := Child(Contestant(cell, model, self._settings, artifact))))
        vars(cell).update(self._ask(cell, child, "build"))

    def _make_room(self, first: int) -> int:
        """Race and free the waiting cells, so that the next is not blamed for their memory."""
        progress.say("Memory is short, so the cells built so far race now")
        self._race(self._alive[first:])
        self.race_models()
        return 0

    def _race(self, entrants: Sequence[tuple[Cell, Child]]) -> None:
        def turn(cell: Cell, child: Child) -> float:
            return self._ask(cell, child, "turn").get("ms", 0.0) if _is_running(cell) else 0.0

        running = [(cell, child) for cell, child in entrants if _is_running(cell)]
        if turns := {str(number): partial(turn, *pair) for number, pair in enumerate(running)}:
            race, name = alternate(turns, _MOST_ROUNDS, Deadline(_RACE_S), LEAST_ROUNDS), uuid.uuid4().hex[:8]
            for (cell, _), times in zip(running, race.rounds_ms.values(), strict=True):
                cell.rounds_ms = cell.rounds_ms | {name: list(times)} if _is_running(cell) else {}

    def _ask(self, cell: Cell, child: Child, request: str) -> dict[str, Any]:
        budget_s = self._settings.budget_s if cell.backend.startswith(PLAN) else 0
        answer = child.ask(request, self._timeout_s + budget_s)
        if isinstance(answer, Death):
            killed = answer.status == -signal.SIGKILL
            detail = f"{answer.detail}, as Linux does when memory runs out" if killed else answer.detail
            status = "timeout" if answer.kind == "hang" else "out_of_memory" if killed else "crash"
            answer = {"status": status, "detail": detail}
        cell.status, cell.detail = answer.get("status", cell.status), answer.get("detail", cell.detail)
        if not _is_running(cell):
            child.close()
        return answer

    def _file(self, group: list[Cell]) -> Path:
        key = files.digest([(cell.model, cell.backend, cell.batch) for cell in group])
        return self._folder / f"{key}.json"

    def _write(self, group: list[Cell]) -> None:
        files.write_text(self._file(group), _CELLS.dump_json(group).decode())


def _is_running(cell: Cell) -> bool:
    return cell.status in ("ok", "inexact")


def _numbered(names: list[str]) -> list[str]:
    return [f"{name}#{n + 1}" if (n := names[:at].count(name)) else name for at, name in enumerate(names)]


def _stamp(model: str) -> list[tuple[str, int, int]]:
    """Changes when a model's own files do."""
    path = Path(model.rpartition(":")[0] if ".py:" in model else model).expanduser()
    paths = sorted(path.iterdir()) if os.path.isdir(path) else [path] if os.path.isfile(path) else []  # noqa: PTH112, PTH113
    stats = {str(file.resolve()): file.stat() for file in paths if file.is_file()}
    return [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]


def _import_what_every_cell_needs(machine: Machine) -> None:
    """Cells are forked from this process, and so import it only once."""
    import torch._dynamo
    import torch.export._trace  # noqa: F401

    # It imports optional packages that may start the driver, which no fork could then use.
    if machine.device == "cpu":
        from intarsia.hf.models import preload

        preload()
