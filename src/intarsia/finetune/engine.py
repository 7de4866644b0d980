"""The training state in its tiers, and a step over it."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from intarsia.errors import IntarsiaError
from intarsia.finetune.budget import Layout, Load, Room
from intarsia.finetune.movers import Movers
from intarsia.finetune.passes import Pass
from intarsia.finetune.setup import Setup
from intarsia.finetune.state import Home, UnitState, Update
from intarsia.finetune.storage import PAGE, InMemory, allocate
from intarsia.finetune.units import Part, Unit
from intarsia.finetune.window import Window
from intarsia.hardware import memory
from intarsia.hardware.accelerators import explaining_out_of_memory
from intarsia.timeline import Span
from intarsia.training import checkpoints
from intarsia.training.batches import count_targets, read_batches
from intarsia.training.checkpoints import Checkpoint
from intarsia.training.stack import Inputs
from intarsia.training.steps import Outcome, clip_factor
from intarsia.training.tensors import PIECE, Fill

# The heap can grow by this much within one layer, which is more than a small budget keeps spare.
_LEAST_HEADROOM = 64 * 2**20
_MAKE_ROOM = "Stop other programs that use it, or use shorter rows, or fewer."


class Engine:
    def __init__(
        self, setup: Setup, room: Room, layout: Layout, checkpoint: Checkpoint | None = None
    ) -> None:
        self.setup, self.layout, self._room = setup, layout, room
        self.steps = 0
        self.spans: list[Span] = []
        self._movers = Movers(setup.stack.device)
        self._places: dict[str, list[tuple[Unit, Part]]] = {}
        for unit in setup.units.all:
            for part in unit.parts:
                self._places.setdefault(part.name, []).append((unit, part))
        self._first_values: Fill = (setup.adapters or setup.stack.source).fill
        self._others_bytes = (memory.resident_bytes() or 0) - room.base
        with explaining_out_of_memory(setup.stack.device, _MAKE_ROOM):
            self._states = {unit: self._new_state(unit, home) for unit, home in layout.homes.items()}
            self._open_window()
        if checkpoint:
            self.restore(checkpoint)
        else:
            for state in self._states.values():
                state.fill_with(self._first_values)

    def step(self, given: object, lr: float, weight_decay: float) -> Outcome:
        batches, update = self._prepare(given), Update(lr, weight_decay)
        tokens = sum(batch.input_ids.numel() for batch in batches)
        outcome = Outcome(math.nan, math.nan, tokens, count_targets(batches))
        if outcome.targets:
            loss, norm = self._run(batches, update)
            outcome, self.spans = replace(outcome, loss=loss, grad_norm=norm), self._window.spans
        if not outcome.is_skipped:
            update = replace(update, clip=clip_factor(outcome.grad_norm, self.setup.max_grad_norm))
            for state in self._states.values():
                if state.unit.trained:
                    state.commit(update)
        self.steps += 1
        return outcome

    def evaluate(self, given: object) -> tuple[float, int]:
        """The mean loss, and the count of labels behind it."""
        batches = self._prepare(given)
        if not (count := count_targets(batches)):
            return math.nan, 0
        self.setup.stack.model.eval()
        try:
            with self.setup.stack.private_randomness():
                return self._run(batches, None)[0], count
        finally:
            self.setup.stack.model.train()

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        with self._settled() as fill:
            if self.setup.adapters:
                self.setup.adapters.save(folder, _weights_of(fill), dtype)
            else:
                self.setup.stack.source.save(folder, self.setup.trained_shapes, _weights_of(fill), dtype)

    def save_checkpoint(self, folder: Path, run: dict[str, Any]) -> Path:
        stack = self.setup.stack
        stack.source.check_destination(folder)
        with self._settled() as fill, checkpoints.writing(folder):
            checkpoints.write_share(checkpoints.begin(folder), self.setup.trained_shapes, fill, stack.device)
            updates = {name: n for state in self._states.values() for name, n in state.updates.items()}
            state = checkpoints.State(self.steps, stack.source.fingerprint(), updates, run)
            return checkpoints.commit(folder, state)

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.check(self.setup.stack.source.fingerprint(), self.setup.trained_shapes)
        for state in self._states.values():
            state.is_torn = True
        for state in self._states.values():
            state.fill_with(self._first_values, checkpoint.fill)
            state.updates = {name: checkpoint.state.updates[name] for name in state.updates}
        checkpoint.restore_random_state(self.setup.stack.device)
        self.steps = checkpoint.state.step

    def close(self) -> None:
        self._window.close()
        self._movers.close()
        del self._window, self._states, self._records, self._movers
        memory.trim()

    def _prepare(self, given: object) -> list[Inputs]:
        self._check_whole()
        batches = read_batches(given, self.setup.stack)
        sizes = [batch.input_ids.numel() for batch in batches]
        rows, lengths = zip(*(batch.input_ids.shape for batch in batches), strict=True)
        load = Load(sum(sizes), sum(rows), max(lengths), max(sizes)).covering(self.layout.load)
        if load != self.layout.load:
            with explaining_out_of_memory(self.setup.stack.device, _MAKE_ROOM):
                self._rearrange(self.setup.arrange(load, self._room))
        pieces = []
        for batch in batches:
            most = max(self.layout.most_tokens // batch.input_ids.shape[1], 1)
            pieces += [batch.rows(start, start + most) for start in range(0, len(batch.input_ids), most)]
        return pieces

    def _run(self, batches: Sequence[Inputs], update: Update | None) -> tuple[float, float]:
        learns, kept = update is not None, self.layout.kept_share
        work = Pass(self.setup, self._states, self._records, batches, learns, kept, self._keep_heap_small)
        with (
            explaining_out_of_memory(self.setup.stack.device, _MAKE_ROOM),
            memory.keeping_the_heap(),
            torch.inference_mode(False),
            torch.no_grad(),
            self._window.tour(work.stops, update) as squares,
        ):
            loss = work.run(self._window)
        return loss, math.sqrt(sum(squares))

    def _keep_heap_small(self) -> None:
        """glibc keeps what is freed, which is fast, but its holes can add up beyond the plan."""
        most = min(self.layout.host_bytes, self._room.host - _LEAST_HEADROOM)
        if (memory.resident_bytes() or 0) > self._others_bytes + most:
            memory.trim()

    def _new_state(self, unit: Unit, home: Home) -> UnitState:
        return UnitState(unit, home, self.setup.disk, self.setup.stack.device)

    def _open_window(self) -> None:
        layout, stack = self.layout, self.setup.stack
        recorded = () if layout.is_resident else layout.recorded
        on_disk = recorded[: layout.records_on_disk]
        arrays = self.setup.disk.arrays([layout.record_size] * len(on_disk))
        arrays += [InMemory(allocate(layout.record_size)) for _ in recorded[len(on_disk) :]]
        self._records = dict(zip(recorded, arrays, strict=True))
        self._window = Window(layout, stack.device, stack.dtype, self._movers)

    def _rearrange(self, layout: Layout) -> None:
        """A larger batch than any before takes its memory from the state, which moves to the disk."""
        moving = [unit for unit, home in layout.homes.items() if home is not self._states[unit].home]
        with self._settled(moving) as fill:
            self._window.close()
            del self._window, self._records
            memory.trim()
            try:
                # Those that shrink go first.
                for unit in sorted(moving, key=lambda unit: -list(Home).index(layout.homes[unit])):
                    state = self._new_state(unit, layout.homes[unit])
                    state.fill_with(_weights_of(fill), fill)
                    state.updates, self._states[unit] = self._states[unit].updates, state
                self.layout = layout
            finally:
                self._open_window()

    @contextlib.contextmanager
    def _settled(self, units: Sequence[Unit] | None = None) -> Iterator[Fill]:
        """Values by `kind/name`, with every update applied."""
        self._check_whole()
        memory.trim()
        for unit in self._states if units is None else units:
            self._states[unit].settle(self._window.buffer, self._movers)
        buffer = allocate(PIECE + 2 * PAGE)

        def fill(key: str, start: int, out: torch.Tensor) -> None:
            kind, _, name = key.partition("/")
            for unit, part in self._places[name]:
                self._states[unit].copy_out(kind, part, start, out, buffer)

        yield fill

    def _check_whole(self) -> None:
        if any(state.is_torn for state in self._states.values()):
            raise IntarsiaError(
                "An update failed half-way, so the trainer's state is lost. Load a checkpoint."
            )


def _weights_of(fill: Fill) -> Fill:
    return lambda name, start, out: fill(f"weights/{name}", start, out)
