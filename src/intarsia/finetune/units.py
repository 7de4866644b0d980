"""The model's parameters, grouped into the units that move between tiers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from intarsia.finetune.storage import LINE, aligned
from intarsia.training.stack import LayerStack

_MOST_SLICES = 64


@dataclass(frozen=True)
class Part:
    """A parameter's elements from `first` on, which lie at `offset` in their unit."""

    name: str
    first: int
    shape: tuple[int, ...]
    offset: int
    is_trained: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Unit:
    """Flat values: `trained` of them first, then the frozen. A slice of a table holds `rows` of it."""

    name: str
    parts: Sequence[Part]
    trained: int
    size: int
    rows: range = range(0)

    def views(self, trained: torch.Tensor, frozen: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        views = {}
        for part in self.parts:
            flat, start = (trained, part.offset) if part.is_trained else (frozen, part.offset - self.trained)
            if flat is not None:
                views[part.name] = flat[start : start + part.size].view(part.shape)
        return views


@dataclass(frozen=True)
class Units:
    """`layers` is the stem, each block and the tail. With tied weights, `head` is `embedding`."""

    embedding: Sequence[Unit]
    layers: Sequence[Unit]
    head: Sequence[Unit]

    @cached_property
    def all(self) -> list[Unit]:
        return list(dict.fromkeys([*self.embedding, *self.layers, *self.head]))

    @property
    def blocks(self) -> Sequence[Unit]:
        return self.layers[1:-1]

    @cached_property
    def lowest_trained(self) -> int:
        """The layer at which the backward pass can stop. The embedding is -1."""
        if any(unit.trained for unit in self.embedding):
            return -1
        return next((index for index, unit in enumerate(self.layers) if unit.trained), len(self.layers))

    def parameters(self, only_trained: bool = False) -> int:
        parts = [part for unit in self.all for part in unit.parts]
        return sum(part.size for part in parts if part.is_trained or not only_trained)


def divide(stack: LayerStack, whole_tables: bool) -> Units:
    """Tables are cut into slices the size of a block, or a large vocabulary would size the window."""
    parameters = stack.parameters

    def unit(name: str, names: Iterable[str], rows: range = range(0)) -> Unit:
        parts, end, trained = [], 0, 0
        for is_trained in (True, False):
            for key in names:
                if (parameter := parameters[key]).requires_grad == is_trained:
                    shape = (len(rows), *parameter.shape[1:]) if rows else tuple(parameter.shape)
                    parts.append(Part(key, rows.start * math.prod(shape[1:]), shape, end, is_trained))
                    end += aligned(parts[-1].size, 2 * LINE)
            end = aligned(end)
            trained = end if is_trained else trained
        return Unit(name, parts, trained, end, rows)

    blocks = [unit(f"block {n}", stack.names(block.parameters())) for n, block in enumerate(stack.blocks)]

    def slices(name: str, module: nn.Module) -> list[Unit]:
        names = stack.names(module.parameters())
        rows, width = parameters[names[0]].shape
        count = min(math.ceil(rows * width / max(block.size for block in blocks)), _MOST_SLICES)
        step = rows if whole_tables else math.ceil(rows / count)
        return [
            unit(f"{name} {n}", names, range(start, min(start + step, rows)))
            for n, start in enumerate(range(0, rows, step))
        ]

    is_tied = stack.head.weight is stack.embedding.weight
    head = slices("table" if is_tied else "head", stack.head)
    layers = [unit("stem", stack.anatomy.stem), *blocks, unit("tail", stack.anatomy.tail)]
    return Units(head if is_tied else slices("embedding", stack.embedding), layers, head)
