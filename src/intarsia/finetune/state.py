"""One unit's weights and moments, and the two ways in which an update reaches them.

No update may be final before the whole gradient is known to be finite. So either the gradient is kept, and
applied when the unit is next loaded, or the update is written at once to a second copy, which then
becomes the first. The second way spreads the traffic over the long backward pass, but can't clip.
"""

import enum
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.optim.adamw import adamw

from intarsia.finetune.movers import BUFFERS_EACH, Movers
from intarsia.finetune.storage import PAGE, Array, Disk, InMemory, aligned, allocate
from intarsia.finetune.units import Part, Unit
from intarsia.training.checkpoints import KINDS
from intarsia.training.tensors import PIECE, Fill

T = TypeVar("T")


class Home(enum.StrEnum):
    DEVICE = "device"
    RAM = "ram"
    DISK = "disk"
    DISK_TWICE = "disk, two copies"

    def sizes(self, unit: Unit) -> list[int]:
        """The frozen weights; then weights, two moments and a gradient, or the first three twice."""
        return [unit.size - unit.trained, *[unit.trained] * (6 if self is Home.DISK_TWICE else 4)]

    def bytes_for(self, unit: Unit) -> int:
        return 4 * sum(self.sizes(unit))

    @property
    def is_disk(self) -> bool:
        return self in (Home.DISK, Home.DISK_TWICE)


@dataclass(frozen=True)
class Update:
    """`clip` scales the gradient."""

    lr: float
    weight_decay: float
    clip: float = 1.0


class UnitState:
    def __init__(self, unit: Unit, home: Home, disk: Disk, device: torch.device) -> None:
        self.unit, self.home = unit, home
        if home.is_disk:
            arrays = disk.arrays(home.sizes(unit))
        elif home is Home.RAM:
            arrays = [InMemory(values) for values in allocate(sum(home.sizes(unit))).split(home.sizes(unit))]
        else:
            arrays = [InMemory(torch.zeros(size, device=device)) for size in home.sizes(unit)]
        self._frozen, self._current, self._spare = arrays[0], arrays[1:4], arrays[4:]
        self.updates = {part.name: 0 for part in unit.parts if part.is_trained}
        self._reached: Collection[str] = ()
        self._pending: Update | None = None
        self.is_torn = False

    @property
    def gradient(self) -> Array:
        return self._spare[0]

    def load(self, buffer: torch.Tensor, movers: Movers) -> tuple[torch.Tensor, torch.Tensor]:
        """The trained and the frozen weights, up to date."""
        trained, size = self.unit.trained, self.unit.size
        if self._pending is None:
            weights = self._current[0].read(0, trained, buffer)
        else:
            weights = self.settle(buffer, movers)
        return weights, self._frozen.read(0, size - trained, buffer[trained:])

    def settle(self, buffer: torch.Tensor, movers: Movers) -> torch.Tensor:
        """Apply the kept gradient, if any."""
        weights, update = self._current[0].room(0, self.unit.trained, buffer), self._pending

        def apply(start: int, count: int, buffers: torch.Tensor) -> None:
            assert update is not None
            piece = self._current[0].read(start, count, weights[start:])
            gradient = self.gradient.read(start, count, buffers[2])
            self._adamw(start, piece, gradient, update, self._current, buffers)

        if update is not None:
            self.is_torn = True
            self._in_pieces(apply, movers)
            self._count_update()
            self._pending, self.is_torn = None, False
        return weights

    def receive(
        self,
        gradient: torch.Tensor,
        reached: Collection[str],
        weights: torch.Tensor,
        update: Update,
        movers: Movers,
    ) -> float:
        """Take a step's gradient, to no effect before `commit`. Returns the sum of its squares.

        As in PyTorch, a parameter that the gradient never `reached` is left alone.
        """
        self._reached = reached

        def take(start: int, count: int, buffers: torch.Tensor) -> float:
            piece = gradient[start : start + count]
            squares = _squares([piece[at] for _, at in self._overlaps(start, count)])
            if self.home is Home.DISK_TWICE:
                self._adamw(start, weights[start : start + count], piece, update, self._spare, buffers)
            else:
                self.gradient.write(start, piece)
            return squares

        return sum(self._in_pieces(take, movers))

    def commit(self, update: Update) -> None:
        if self.home is Home.DISK_TWICE:
            self._current, self._spare = self._spare, self._current
            self._count_update()
        else:
            self._pending = update

    def fill_with(self, weights: Fill, saved: Fill | None = None) -> None:
        """`weights` gives values by a parameter's name, and `saved` those of trained ones by `kind/name`."""
        unit, buffer = self.unit, allocate(PIECE)
        jobs = [(self._frozen, unit.trained, unit.size, weights, "")]
        if saved is None:
            jobs.append((self._current[0], 0, unit.trained, weights, ""))
        else:
            for array, kind in zip(self._current, KINDS, strict=True):
                jobs.append((array, 0, unit.trained, saved, f"{kind}/"))
        for array, low, high, fill, prefix in jobs:
            for start in range(low, high, PIECE):
                piece = buffer[: min(PIECE, high - start)].zero_()
                for part in unit.parts:
                    if at := _overlap(part.offset, part.size, start, len(piece)):
                        fill(prefix + part.name, part.first + start + at.start - part.offset, piece[at])
                array.write(start - low, piece)
        self._pending, self.is_torn = None, False

    def copy_out(self, kind: str, part: Part, start: int, out: torch.Tensor, buffer: torch.Tensor) -> None:
        """Copy what `part` holds of its parameter's elements from `start` on.

        `buffer` is two pages longer.
        """
        if at := _overlap(part.first, part.size, start, len(out)):
            array = self._current[KINDS.index(kind)] if part.is_trained else self._frozen
            offset = part.offset if part.is_trained else part.offset - self.unit.trained
            first = offset + start + at.start - part.first
            skip, count = first % PAGE, at.stop - at.start
            out[at] = array.read(first - skip, aligned(skip + count), buffer)[skip : skip + count]

    def _in_pieces(self, work: Callable[[int, int, torch.Tensor], T], movers: Movers) -> list[T]:
        """A device takes a unit whole, on the caller's stream: a piece is less work than its launch."""
        if self.home is Home.DEVICE:
            return [work(0, self.unit.trained, torch.empty(BUFFERS_EACH, 0))]
        return movers.map(work, self.unit.trained)

    def _overlaps(self, start: int, count: int) -> Iterator[tuple[Part, slice]]:
        for part in self.unit.parts:
            if part.name in self._reached and (at := _overlap(part.offset, part.size, start, count)):
                yield part, at

    def _adamw(
        self,
        start: int,
        weights: torch.Tensor,
        gradient: torch.Tensor,
        update: Update,
        into: list[Array],
        buffers: torch.Tensor,
    ) -> None:
        first, second = (self._current[1 + n].read(start, len(weights), buffers[n]) for n in range(2))
        if update.clip != 1:
            gradient.mul_(update.clip)
        overlaps = list(self._overlaps(start, len(weights)))
        steps = torch.tensor([float(self.updates[part.name]) for part, _ in overlaps], device=weights.device)
        adamw(
            params=[weights[at] for _, at in overlaps],
            grads=[gradient[at] for _, at in overlaps],
            exp_avgs=[first[at] for _, at in overlaps],
            exp_avg_sqs=[second[at] for _, at in overlaps],
            max_exp_avg_sqs=[],
            state_steps=list(steps),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            lr=update.lr,
            weight_decay=update.weight_decay,
        )
        for array, values in zip(into, (weights, first, second), strict=True):
            array.write(start, values)

    def _count_update(self) -> None:
        for name in self._reached:
            self.updates[name] += 1


def _overlap(first: int, size: int, start: int, count: int) -> slice | None:
    """Where the `size` elements from `first` lie among the `count` from `start`."""
    low, high = max(first, start), min(first + size, start + count)
    return slice(low - start, high - start) if low < high else None


def _squares(parts: list[torch.Tensor]) -> float:
    norms = torch.stack([torch.linalg.vector_norm(part) for part in parts]).tolist() if parts else []
    return sum(norm**2 for norm in norms)
