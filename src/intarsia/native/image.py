"""A lowered region as plain data with no address in it: the `Program` of `abi.h`."""

import functools
import struct
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from intarsia.errors import BackendError
from intarsia.graph.sizes import Size
from intarsia.native import abi
from intarsia.native.codegen import arena
from intarsia.native.ir.steps import Argument, Function, Lowered, Pointer, Step, Weights
from intarsia.native.ir.values import Buffer
from intarsia.native.memory import CACHE_LINE, round_up
from intarsia.native.packed_weights import Packed

# More weights than this come from memory on every call.
_CACHED_BYTES = 2**27
# What may stand in a field of each C type, besides 0: an integer, a class, or a pointer to these elements.
_KINDS: dict[str, object] = {
    "i64": int,
    "double": float,
    "Map*": Function,
    "float*": torch.float32,
    "double*": torch.float64,
    "Scale*": torch.float32,
    "int32_t*": torch.int32,
    "i64*": torch.int64,
    "Span*": torch.int64,
}

Link: TypeAlias = Function | torch.Tensor
TensorLayout: TypeAlias = tuple[torch.dtype, tuple[int, ...]]
"""A dtype, and for each dimension the number of its size in the program."""


@dataclass(frozen=True)
class Image:
    """`code` refers to the `symbols`, the inputs and outputs and the `links` by their places alone."""

    code: bytes
    symbols: tuple[str, ...]
    links: Sequence[Link]
    inputs: Sequence[TensorLayout]
    outputs: Sequence[TensorLayout]
    size_count: int
    phase_count: int


def encode(lowered: Lowered, packed: Mapping[Weights, Packed], typical_sizes: Mapping[str, int]) -> Image:
    """The arena is planned for the typical sizes, and holds at all."""
    return _Encoder(lowered, packed, typical_sizes).image()


def encode_sizes(sizes: Sequence[Size], symbols: Sequence[str]) -> tuple[bytes, int, dict[Size, int]]:
    """A program that only computes these: its code, its count of sizes, and the number of each."""
    table = _Sizes(symbols)
    numbers = {size: table.number(size) for size in (0, *sizes)}
    names = (field.name for field in abi.fields("Program") if field.c_type == "Table")
    tables = {name: table.table() if name == "sizes" else [] for name in names}
    code = _code(tables, tensors=0, links=0, arena_bytes=numbers[0], thread_bytes=0)
    return code, len(table.operations), numbers


def _code(tables: Mapping[str, Sequence[Sequence[int]]], **fields: int) -> bytes:
    body, places = array("q"), {}
    for name, items in tables.items():
        at = body.itemsize * (len(abi.words("Program")) + len(body))
        places[name] = abi.struct("Table", at=at, count=len(items))
        body.extend(word for item in items for word in item)
    return (array("q", abi.struct("Program", **fields, **places)) + body).tobytes()


class _Sizes:
    """Numbers the sizes, each after those that it is computed from."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self._symbols = symbols
        self._numbers: dict[Size, int] = {}
        self.operations: dict[tuple[str, int, int], int] = {}

    def operation(self, name: str, left: int, right: int = 0) -> int:
        return self.operations.setdefault((name, left, right), len(self.operations))

    def number(self, size: Size) -> int:
        if size not in self._numbers:
            self._numbers[size] = self._compute(size)
        return self._numbers[size]

    def table(self) -> list[list[int]]:
        return [
            abi.struct("Size", operation=abi.CONSTANTS[name], left=left, right=right)
            for name, left, right in self.operations
        ]

    def _compute(self, size: Size) -> int:
        if isinstance(size, int):
            return self.operation("NUMBER", size)
        terms = []
        for factors, coefficient in size.terms:
            term = self.number(coefficient)
            for factor in factors:
                if factor.function:
                    value = self.operation(factor.function.upper(), *map(self.number, factor.operands))
                else:
                    value = self.operation("SYMBOL", self._symbols.index(factor.text))
                term = self.operation("MULTIPLY", term, value)
            terms.append(term)
        return functools.reduce(functools.partial(self.operation, "ADD"), terms)


class _Encoder:
    def __init__(
        self, lowered: Lowered, packed: Mapping[Weights, Packed], typical_sizes: Mapping[str, int]
    ) -> None:
        self._lowered, self._packed, self._symbols = lowered, packed, tuple(typical_sizes)
        self._is_streamed = sum(weights.panels.nbytes for weights in packed.values()) > _CACHED_BYTES
        self._sizes = _Sizes(self._symbols)
        tensors = [buffer for buffer, _ in (*lowered.inputs, *lowered.outputs)]
        self._bases = {buffer: base for base, buffer in enumerate(tensors, abi.CONSTANTS["FIRST_TENSOR"])}
        self._tensor_count = len(tensors)
        self._links: dict[Function | Buffer, int] = {}
        self._starts: dict[Buffer, int] = {}
        self._arena_bytes = self._plan_arena(typical_sizes)

    def image(self) -> Image:
        lowered, number = self._lowered, self._sizes.number
        tables: dict[str, list[list[int]]] = {name: [] for name in ("footprints", "axes", "words", "steps")}
        for step in lowered.steps:
            tables["steps"].append(abi.struct("Step", word=len(tables["words"])))
            tables["words"] += map(self._word, (step.kernel, *self._arguments(step)))
        starts = [index for index, waits in enumerate(arena.find_waits(lowered.steps)) if waits or not index]
        tables["phases"] = [
            abi.struct("Phase", first_step=first, end_step=end)
            for first, end in zip(starts, [*starts[1:], len(lowered.steps)], strict=False)
        ]
        axes = tables["axes"]
        footprints = ((each.buffer.numel, each.offset, each.dimensions) for each in lowered.footprints)
        for numel, offset, dimensions in dict.fromkeys(footprints):
            run = {"first_axis": len(axes), "end_axis": len(axes) + len(dimensions)}
            footprint = abi.struct("Footprint", numel=number(numel), offset=number(offset), **run)
            tables["footprints"].append(footprint)
            axes += [abi.struct("Axis", length=number(n), stride=number(stride)) for n, stride in dimensions]
        tables["positives"] = [abi.struct("Positive", size=number(size)) for size in lowered.positive]
        inputs = [(buffer.dtype, tuple(map(number, shape))) for buffer, shape in lowered.inputs]
        outputs = [(buffer.dtype, tuple(map(number, shape))) for buffer, shape in lowered.outputs]
        tables["sizes"] = self._sizes.table()
        links = [link if isinstance(link, Function) else _memory(link) for link in self._links]
        thread_bytes = round_up(max((step.thread_bytes for step in lowered.steps), default=0), CACHE_LINE)
        code = _code(
            tables,
            tensors=self._tensor_count,
            links=len(links),
            arena_bytes=self._arena_bytes,
            thread_bytes=thread_bytes,
        )
        return Image(code, self._symbols, links, inputs, outputs, len(tables["sizes"]), len(starts))

    def _plan_arena(self, typical_sizes: Mapping[str, int]) -> int:
        """Gives each temporary buffer its start, and returns the end. Both are numbers of sizes."""
        steps, number, operation = self._lowered.steps, self._sizes.number, self._sizes.operation
        used = {buffer for step in steps for buffer in step.buffers}
        temporary = {buffer for buffer in used if buffer.constant is None and buffer not in self._bases}
        end = number(0)
        for slot in arena.share_slots(steps, temporary, typical_sizes):
            self._starts |= dict.fromkeys(slot, end)
            largest = number(0)
            for nbytes in dict.fromkeys(buffer.numel * buffer.dtype.itemsize for buffer in slot):
                in_lines = (nbytes + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
                largest = operation("MAX", largest, number(in_lines))
            end = operation("ADD", end, largest)
        return end

    def _arguments(self, step: Step) -> list[Argument]:
        arguments: list[Argument] = []
        for argument in step.arguments:
            if isinstance(argument, Weights):
                arguments += self._packed[argument].struct(self._is_streamed)
            else:
                arguments.append(argument)
        if not step.kernel.source:
            _check(step.kernel.name, arguments)
        return arguments

    def _word(self, argument: Argument) -> list[int]:
        number = self._sizes.number
        match argument:
            case float():
                (bits,) = struct.unpack("q", struct.pack("d", argument))
                return _word(number(bits), abi.CONSTANTS["NO_BASE"])
            case Function():
                return _word(number(0), self._link(argument))
            case Pointer(buffer, offset):
                size = number(offset * buffer.dtype.itemsize)
                if buffer in self._starts:
                    start = self._sizes.operation("ADD", self._starts[buffer], size)
                    return _word(start, abi.CONSTANTS["ARENA"])
                return _word(size, self._bases[buffer] if buffer.constant is None else self._link(buffer))
        assert not isinstance(argument, Weights)
        return _word(number(argument), abi.CONSTANTS["NO_BASE"])

    def _link(self, link: Function | Buffer) -> int:
        place = self._links.setdefault(link, len(self._links))
        return abi.CONSTANTS["FIRST_TENSOR"] + self._tensor_count + place


@functools.lru_cache(4096)
def _word(size: int, base: int) -> list[int]:
    return abi.struct("Word", size=size, base=base)


def _memory(buffer: Buffer) -> torch.Tensor:
    assert buffer.constant is not None
    return buffer.constant


def _check(kernel: str, arguments: Sequence[Argument]) -> None:
    """Raises unless the arguments fit the kernel's struct. Only an open array may follow its end."""
    fields = abi.words(abi.KERNELS[kernel])
    has_formula = fields[-1].c_type == "Map*" and any(isinstance(word, Function) for word in arguments)
    is_open = has_formula or abi.fields(abi.KERNELS[kernel])[-1].length == 0
    if len(arguments) < len(fields) or (len(arguments) > len(fields) and not is_open):
        raise BackendError(f"the kernel {kernel} takes {len(fields)} arguments, not {len(arguments)}")
    for field, argument in zip(fields, arguments, strict=False):
        if isinstance(argument, Pointer):
            kind: object = argument.buffer.dtype
        else:
            kind = type(argument) if isinstance(argument, float | Function) else int
        if kind != _KINDS[field.c_type] and not (kind is int and argument == 0):
            raise BackendError(f"the kernel {kernel} takes {field.c_type} as its {field.name}, not {kind}")
