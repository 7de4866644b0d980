"""All that is known before any weight is read: the settings, the model's parts, and the room for them."""

import fnmatch
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from intarsia import files
from intarsia.errors import CapacityError, InputError
from intarsia.finetune import fused
from intarsia.finetune.budget import Layout, Load, Needs, Room, arrange
from intarsia.finetune.footprint import measure_footprint
from intarsia.finetune.lora import Adapters
from intarsia.finetune.loss import Loss, SlicedLoss, most_logits
from intarsia.finetune.rates import measure_rates
from intarsia.finetune.storage import Disk
from intarsia.finetune.units import divide
from intarsia.hardware import memory
from intarsia.training.arguments import choose_dtype, number, size_in_bytes
from intarsia.training.devices import free_device_bytes, training_device
from intarsia.training.pretrained import Pretrained
from intarsia.training.stack import LayerStack
from intarsia.units import format_bytes


@dataclass(frozen=True)
class Options:
    """As the user gave them."""

    memory: int | str
    offload_dir: str | Path | None = None
    max_grad_norm: float | None = None
    device: str | torch.device | None = None
    precision: str | None = None
    freeze: str | Sequence[str] = ()
    lora_rank: int | None = None
    lora_alpha: float | None = None


class Setup:
    def __init__(self, model: object, options: Options) -> None:
        self.budget = size_in_bytes("memory", options.memory)
        norm = options.max_grad_norm
        self.max_grad_norm = None if norm is None else number("max_grad_norm", norm, positive=True)
        device = training_device(options.device)
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        folder = options.offload_dir
        folder = files.cache_folder("scratch") if folder is None else files.as_path(folder).expanduser()
        self.disk = Disk(folder)
        self.stack = stack = LayerStack(Pretrained(model), device, choose_dtype(options.precision, device))
        self.adapters = _adapt(stack, options)
        _freeze(stack, options.freeze)
        self.notes: list[str] = []
        self.make_loss: Callable[..., Loss] = SlicedLoss
        if device.type == "cuda":
            self.make_loss = fused.install(stack, self.notes, self.budget - (memory.resident_bytes() or 0))
        self.units = divide(stack, whole_tables=self.make_loss is not SlicedLoss)
        if not self.units.parameters(only_trained=True):
            raise InputError("Every parameter is frozen, so there is nothing to train.")
        self.footprint = measure_footprint(stack)
        embedding, weight, *bias = stack.names([stack.embedding.weight, *stack.head.parameters()])
        self._needs = Needs(
            self.units,
            self.footprint,
            stack.dtype.itemsize,
            most_logits(device),
            clips=self.max_grad_norm is not None,
            rates=functools.cache(functools.partial(measure_rates, self.disk, stack.dtype)),
            fused_loss_bytes=0 if self.make_loss is SlicedLoss else fused.loss_bytes(stack),
        )
        self.table_names = embedding, weight, "".join(bias)

    @property
    def trained_shapes(self) -> dict[str, tuple[int, ...]]:
        parameters = self.stack.parameters
        names = {part.name for unit in self.units.all for part in unit.parts if part.is_trained}
        return {name: tuple(parameters[name].shape) for name in parameters if name in names}

    def room(self, most_base: int | None = None, kept_disk: int = 0) -> Room:
        """`kept_disk` is needed for other things. What the process holds beyond `most_base` is not ours."""
        memory.trim()
        resident = memory.resident_bytes() or 0
        base, device = min(resident, most_base or resident), self.stack.device
        host = min(self.budget, base + (memory.available_bytes() or self.budget))
        if host < self.budget:
            self.notes.append(f"Only {format_bytes(host)} of memory is available, so that is the budget.")
        free = None if device.type == "cpu" else free_device_bytes(device)
        return Room(host, base, self.disk.free_bytes - kept_disk, free)

    def arrange(self, load: Load, room: Room) -> Layout:
        layout = arrange(self._needs, load, room)
        if layout.disk_bytes and self.disk.is_memory:
            raise InputError(
                f"{self.disk.folder} is kept in memory, so offloading there saves none. Choose a folder on "
                "a disk."
            )
        if layout.disk_bytes > max(room.disk, 0):
            raise CapacityError(
                f"Offloading needs {format_bytes(layout.disk_bytes)} in {self.disk.folder}, which has "
                f"{format_bytes(max(room.disk, 0))} to spare. Choose another folder, or a larger memory "
                "budget."
            )
        return layout

    def notes_on(self, layout: Layout) -> list[str]:
        notes = list(self.notes)
        if layout.disk_bytes and not self.disk.is_direct:
            notes.append(f"{self.disk.folder} has no direct I/O, so offloading goes through the page cache.")
        if layout.disk_bytes and layout.slots == 1:
            notes.append("The budget holds one layer only, so the disk's work doesn't overlap with compute.")
        if layout.most_tokens < layout.load.widest:
            notes.append(
                f"Batches are cut into microbatches of {layout.most_tokens} tokens, with the same gradient."
            )
        return notes


def _adapt(stack: LayerStack, options: Options) -> Adapters | None:
    rank, alpha = options.lora_rank, options.lora_alpha
    if rank is None:
        if alpha is not None:
            raise InputError("lora_alpha has no meaning without lora_rank.")
        return None
    if isinstance(rank, bool) or not isinstance(rank, int) or rank < 1:
        raise InputError(f"lora_rank is {rank!r}, and must be a whole number, at least 1.")
    return Adapters(stack, rank, 2 * rank if alpha is None else number("lora_alpha", alpha, positive=True))


def _freeze(stack: LayerStack, patterns: str | Sequence[str]) -> None:
    """A pattern names parameters, or a module with all that is in it."""
    named = dict(stack.model.named_parameters(remove_duplicate=False))
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = fnmatch.filter(named, f"{pattern}") + fnmatch.filter(named, f"{pattern}.*")
        if not matches:
            raise InputError(
                f"No parameter matches {pattern!r}, so it can't be frozen. Names look like "
                f"{' and '.join(list(named)[:2])}, and * stands for any text."
            )
        for name in matches:
            named[name].requires_grad_(False)
