"""A lowered region: kernel calls whose arguments are still in terms of symbols and buffers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeAlias

import torch

from intarsia.graph.precisions import (
    FP32,
    INT8,
    INT8_ATTENTION,
    INT16,
    INT16_COARSE,
    INT16_WINOGRAD,
    Precision,
)
from intarsia.graph.sizes import Size
from intarsia.native.ir.values import Buffer, Shape
from intarsia.native.targets import BLOCK_SIZE, Target


@dataclass(frozen=True)
class Pointer:
    buffer: Buffer
    offset: Size = 0


@dataclass(frozen=True)
class Function:
    """A kernel of the shared library, or a generated one with its source."""

    name: str
    source: str = ""


class Format(IntEnum):
    """How a product's operands are stored, as in `abi.h`."""

    FP32 = 0
    BF16 = 1
    INT16 = 2
    INT8 = 3

    @property
    def values_per_input_word(self) -> int:
        return {Format.INT16: 2, Format.INT8: 4}.get(self, 1)


FP32_WINOGRAD = Precision("fp32-winograd", 0.0)
"""What is left of `int16-winograd` on a target without int16: its larger tiles, which are in fp32 anyway."""
FORMATS = {
    FP32: Format.FP32,
    FP32_WINOGRAD: Format.FP32,
    INT16: Format.INT16,
    INT16_WINOGRAD: Format.INT16,
    INT16_COARSE: Format.INT16,
    INT8: Format.INT8,
    INT8_ATTENTION: Format.INT8,
}


def arithmetic_for(precision: Precision, target: Target) -> Precision:
    """The precision itself if the target has it, or else the next more exact one that it has."""
    if precision == INT8_ATTENTION and not target.attends_in_bytes:
        precision = INT8
    if precision == INT8 and 8 not in target.integer_bits:
        precision = INT16
    if 16 not in target.integer_bits:
        with_tiles = FP32 if target.saves_memory else FP32_WINOGRAD
        return {INT16: FP32, INT16_WINOGRAD: with_tiles, INT16_COARSE: with_tiles}.get(precision, precision)
    return precision


@dataclass(frozen=True)
class Blocking:
    """How a product's depth is cut. The fields are those of the struct in `abi.h`."""

    format: Format
    groups: int
    depth: int
    blocks: int
    block_size: int

    @classmethod
    def of(cls, depth: int, precision: Precision, target: Target, groups: int = 1) -> "Blocking":
        format = FORMATS[arithmetic_for(precision, target)]
        unit = target.lanes * format.values_per_input_word
        # A block of a panel of weights should fit the L1 cache.
        blocks = -(-depth // (BLOCK_SIZE // 2 if format == Format.FP32 else BLOCK_SIZE))
        if format == Format.INT16 and target.crosses and depth >= BLOCK_SIZE // 2:
            # Crossed blocks have half the range. They round as finely as the others by being shorter.
            blocks = max(-(-depth // (BLOCK_SIZE // 2)), 2)
        return cls(format, groups, depth, blocks, -(-depth // (blocks * unit)) * unit)

    @property
    def input_words(self) -> int:
        """The words of one staged block of one row."""
        return self.block_size // self.format.values_per_input_word


@dataclass(frozen=True, eq=False)
class Weights:
    """[columns, taps, depth], packed when the region is built. It stands for the struct in `abi.h`.

    Each column is multiplied by its `gain`, and each channel of the depth is divided by its `balance`.
    If it `rotates`, each run of 64 channels then passes through Hadamard's matrix, as the input's does.
    If `stacked`, each tap is a matrix of its own, and is packed as a group.
    For `winograd`, which is the side of a tile's outputs, each nine taps are transformed.
    """

    matrix: torch.Tensor
    blocking: Blocking
    gain: torch.Tensor | None = None
    balance: torch.Tensor | None = None
    winograd: int = 0
    stacked: bool = False
    rotates: bool = False


Argument: TypeAlias = Size | float | Pointer | Function | Weights
Fields: TypeAlias = dict[str, Argument | Sequence[Argument]]
"""A struct of `abi.h`, by the names of its fields."""


@dataclass(eq=False)
class Step:
    """`arguments` are the words of the kernel's struct in `abi.h`. `node` is the one that asked for it.

    Each thread that runs it needs `thread_bytes` of memory.
    Steps that write the same buffer may run at once, unless the later one `updates` it.
    A `source` is the step before, if only this one reads its result and could have it made in bands.
    """

    kernel: Function
    arguments: list[Argument]
    writes: list[Buffer]
    node: str = ""
    thread_bytes: int = 0
    updates: bool = False
    source: "Step | None" = None

    @property
    def buffers(self) -> list[Buffer]:
        return [argument.buffer for argument in self.arguments if isinstance(argument, Pointer)]


@dataclass(frozen=True)
class Footprint:
    """The elements of a buffer that some kernel may touch."""

    buffer: Buffer
    offset: Size
    dimensions: tuple[tuple[Size, Size], ...]


@dataclass(frozen=True)
class Lowered:
    steps: Sequence[Step]
    inputs: Sequence[tuple[Buffer, Shape]]
    outputs: Sequence[tuple[Buffer, Shape]]
    footprints: Sequence[Footprint] = field(repr=False)
    # Sizes that must be above zero, such as those of the tables that bad indices are clamped into.
    positive: Sequence[Size] = ()
