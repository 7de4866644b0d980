"""The sliding window: while one unit computes, the next ones load and the last one is written back."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

import torch

from intarsia.finetune.budget import Layout
from intarsia.finetune.movers import Movers, helper_threads
from intarsia.finetune.state import Home, UnitState, Update
from intarsia.finetune.storage import Array, allocate, stored_at
from intarsia.timeline import Span


@dataclass(frozen=True)
class Stop:
    """A unit's turn. Going forward it saves its inputs in a stretch of `record`, and later gets them back."""

    state: UnitState
    is_backward: bool = False
    record: Array | None = None
    stretch: range = range(0)

    @property
    def learns(self) -> bool:
        return self.is_backward and bool(self.state.unit.trained)


@dataclass
class Visit:
    """`saved` is the stop's stretch. The caller adds to `to_save`, by offset there, and to `reached`."""

    weights: dict[str, torch.Tensor]
    master: torch.Tensor
    saved: torch.Tensor | None = None
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    to_save: dict[int, torch.Tensor] = field(default_factory=dict)
    reached: set[str] = field(default_factory=set)


@dataclass
class _Slot:
    """Buffers on the host, their counterpart on the device, and the last job that needs them."""

    host: torch.Tensor
    on_device: torch.Tensor | None
    inputs: torch.Tensor = field(default_factory=lambda: torch.empty(0))
    staging: torch.Tensor | None = None
    job: Future[Any] | None = None

    def wait(self) -> None:
        if self.job is not None:
            self.job.result()


class Window:
    """Every job waits only for jobs that were submitted before it, so none can deadlock."""

    def __init__(self, layout: Layout, device: torch.device, dtype: torch.dtype, movers: Movers) -> None:
        self._movers, self._device = movers, device
        self._loader, self._writer = helper_threads(1, "loader"), helper_threads(1, "writer")
        size, trained = layout.slot_size, layout.gradient_size
        crosses = device.type != "cpu" and not layout.is_resident
        self._slots = [
            _Slot(
                allocate(size),
                torch.empty(size, dtype=dtype, device=device) if layout.is_staged else None,
                allocate(layout.record_size, crosses),
                allocate(size * dtype.itemsize // 4, pinned=True).view(dtype) if crosses else None,
            )
            for _ in range(layout.slots)
        ]
        self._gradient_slots = [
            _Slot(allocate(trained, crosses), torch.empty(trained, device=device) if crosses else None)
            for _ in range(layout.gradient_slots)
        ]
        self.spans: list[Span] = []
        self._started = 0.0

    @property
    def buffer(self) -> torch.Tensor:
        """For work between tours."""
        return self._slots[0].host

    @contextlib.contextmanager
    def tour(self, stops: Sequence[Stop], update: Update | None) -> Iterator[list[float]]:
        """Call `visit` for each stop. Afterwards, the list holds each gradient's sum of squares."""
        if self._device.type != "cpu":
            # Side streams are about to use what was filled, settled or given up since the last tour.
            torch.accelerator.synchronize(self._device)
        self._ahead = zip(stops, itertools.cycle(self._slots))
        self._free_gradients = itertools.cycle(self._gradient_slots)
        self._loading: deque[tuple[Stop, _Slot, Future[Visit]]] = deque()
        self._writing: list[Future[float]] = []
        self._update, self.spans, self._started = update, [], time.perf_counter()
        squares: list[float] = []
        try:
            yield squares
            with self._timed("compute", "wait", "the last write-backs"):
                squares += [job.result() for job in self._writing]
        finally:
            wait([job for _, _, job in self._loading])
            wait(self._writing)
            self._loading.clear()
            self._ahead = zip((), (), strict=True)
            for slot in (*self._slots, *self._gradient_slots):
                slot.job = None

    @contextlib.contextmanager
    def visit(self) -> Iterator[Visit]:
        for stop, slot in itertools.islice(self._ahead, len(self._slots) - len(self._loading)):
            self._loading.append((stop, slot, self._loader.submit(self._load, stop, slot)))
        stop, slot, loading = self._loading[0]
        unit, gradient, spare = stop.state.unit, None, None
        with self._timed("compute", "wait", unit.name):
            visit = loading.result()
            self._loading.popleft()
            if stop.learns:
                (spare := next(self._free_gradients)).wait()
                if spare.on_device is None or stop.state.home is Home.DEVICE:
                    gradient = stop.state.gradient.room(0, unit.trained, spare.host)
                else:
                    gradient = spare.on_device[: unit.trained]
                visit.gradients = unit.views(gradient)
        with self._timed("compute", "backward" if stop.is_backward else "forward", unit.name):
            yield visit
        slot.job = self._writer.submit(self._write, stop, visit, gradient, spare, self._movers.mark())
        self._writing.append(slot.job)
        if spare is not None:
            spare.job = slot.job

    def close(self) -> None:
        self._loader.shutdown()
        self._writer.shutdown()

    def _load(self, stop: Stop, slot: _Slot) -> Visit:
        slot.wait()
        unit = stop.state.unit
        with self._timed("prefetch", "load", unit.name), self._movers.aside():
            master, frozen = stop.state.load(slot.host, self._movers)
            weights = master
            if slot.on_device is not None:
                weights, frozen = self._stage(master, slot, 0), self._stage(frozen, slot, unit.trained)
            visit = Visit(unit.views(weights, frozen), master)
            if stop.record is not None:
                fetch = stop.record.read if stop.is_backward else stop.record.room
                visit.saved = fetch(stop.stretch.start, len(stop.stretch), slot.inputs)
        return visit

    def _stage(self, values: torch.Tensor, slot: _Slot, start: int) -> torch.Tensor:
        assert slot.on_device is not None
        at = slice(start, start + len(values))
        pinned = None if slot.staging is None else slot.staging[at]
        return self._movers.stage(values, pinned, slot.on_device[at])

    def _write(
        self, stop: Stop, visit: Visit, gradient: torch.Tensor | None, spare: _Slot | None, done: Any
    ) -> float:
        done.synchronize()
        state = stop.state
        if stop.record is not None and visit.saved is not None and not stop.is_backward:
            with self._timed("write-back", "save inputs", state.unit.name):
                with self._movers.aside():
                    for offset, values in visit.to_save.items():
                        place = stored_at(visit.saved, offset, values.shape, values.dtype)
                        place.copy_(values, non_blocking=True)
                # Only now have the copies ended.
                visit.to_save.clear()
                stop.record.write(stop.stretch.start, visit.saved)
        if gradient is None or spare is None or self._update is None:
            return 0.0
        with self._timed("write-back", "update", state.unit.name):
            if not gradient.is_cpu and state.home is not Home.DEVICE:
                with self._movers.aside():
                    gradient = spare.host[: len(gradient)].copy_(gradient, non_blocking=True)
            with self._movers.aside():
                return state.receive(gradient, visit.reached, visit.master, self._update, self._movers)

    @contextlib.contextmanager
    def _timed(self, lane: str, kind: str, label: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        times = (1e3 * (at - self._started) for at in (start, time.perf_counter()))
        self.spans.append(Span(lane, kind, label, *times))
