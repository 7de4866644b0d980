"""A region ready to run: compiled kernels, packed weights, and a table of arguments for each shape."""

import ctypes
import functools
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from intarsia.errors import BackendError, IndexRangeError
from intarsia.graph.ir import Graph
from intarsia.graph.sizes import Expr, Size, evaluate
from intarsia.native import packed_weights, toolchain
from intarsia.native.codegen import arena
from intarsia.native.ir.steps import Argument, Function, Lowered, Pointer, Step, Weights
from intarsia.native.ir.values import Buffer
from intarsia.native.lowering import lower
from intarsia.native.memory import CACHE_LINE, allocate, round_up
from intarsia.native.targets import Target

# Waking the other threads costs more than this many operations take.
_PARALLEL_WORK = 100_000
# More weights than this come from memory on every call.
_CACHED_BYTES = 2**27
_SHAPES_KEPT = 4096
_OPENMP = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")


@functools.cache
def thread_pool() -> "ctypes.Array[ctypes.c_void_p] | None":
    """The entry points of PyTorch's OpenMP runtime, or None if it was built without one."""
    extension = ctypes.CDLL(torch._C.__file__)
    if not all(hasattr(extension, name) for name in _OPENMP):
        return None
    return (ctypes.c_void_p * len(_OPENMP))(*(_address(extension, name) for name in _OPENMP))


@dataclass(frozen=True)
class _Binding:
    """All that depends on the sizes."""

    table: bytes
    arena_bytes: int
    input_shapes: list[tuple[int, ...]]
    output_shapes: list[tuple[int, ...]]
    parallel: bool


class Program:
    """Calls from several threads are safe, since each takes an arena of its own."""

    def __init__(self, region: Graph, precisions: Mapping[str, str], target: Target) -> None:
        lowered = lower(region, precisions, target)
        library = toolchain.library(target)
        self._run, pointer, number = library.run_region, ctypes.c_void_p, ctypes.c_int64
        self._run.argtypes = (
            *(pointer, pointer, pointer, number, number),
            *(pointer, pointer, number, pointer),
        )
        self._lowered, self._symbols = lowered, tuple(region.ranges)
        self._layout = _Layout(lowered, library, target, region.typical_sizes)
        self._work = sum(map(region.flops, region.nodes))
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._idle_arenas: list[torch.Tensor] = []

    def __call__(self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> list[torch.Tensor]:
        return self._call(inputs, sizes, None)

    def time_steps(
        self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]
    ) -> list[tuple[Step, float]]:
        """Each step's seconds in one call."""
        finished = np.zeros(len(self._lowered.steps) + 1)
        self._call(inputs, sizes, finished.ctypes.data)
        return list(zip(self._lowered.steps, np.diff(finished).tolist(), strict=True))

    def _call(
        self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int], clock: int | None
    ) -> list[torch.Tensor]:
        key = tuple(sizes[name] for name in self._symbols)
        binding = self._bindings.get(key) or self._bind(key)
        lowered, layout = self._lowered, self._layout
        for tensor, (buffer, _), shape in zip(inputs, lowered.inputs, binding.input_shapes, strict=True):
            if tensor.shape != shape or tensor.dtype != buffer.dtype or not tensor.is_cpu:
                raise BackendError(
                    f"native kernels for {buffer.dtype}{shape} were given {tensor.dtype}{tuple(tensor.shape)}"
                )
        inputs = [tensor.resolve_neg().contiguous() for tensor in inputs]
        outputs = [
            torch.empty(shape, dtype=buffer.dtype, device="cpu")
            for (buffer, _), shape in zip(lowered.outputs, binding.output_shapes, strict=True)
        ]
        threads = torch.get_num_threads() if binding.parallel else 1
        steps, words = len(lowered.steps), len(binding.table) // 8
        memory = self._take_arena(binding.arena_bytes + steps * threads * CACHE_LINE + 8 * words)
        start = memory.data_ptr()
        bases = struct.pack(
            f"{2 + len(inputs) + len(outputs)}q", 0, start, *(t.data_ptr() for t in (*inputs, *outputs))
        )
        scratch = start + binding.arena_bytes
        bad_index = self._run(
            thread_pool(), binding.table, layout.base_of, words, steps, bases, scratch, threads, clock
        )
        self._idle_arenas.append(memory)
        if bad_index:
            raise IndexRangeError("index out of range: an index, such as a token id, lies outside its table")
        return outputs

    def _take_arena(self, nbytes: int) -> torch.Tensor:
        try:
            memory = self._idle_arenas.pop()
        except IndexError:
            return allocate(nbytes)
        return memory if len(memory) >= nbytes else allocate(nbytes)

    def _bind(self, key: tuple[int, ...]) -> _Binding:
        sizes = dict(zip(self._symbols, key, strict=True))
        table, arena_bytes = self._layout.fill(sizes)
        input_shapes, output_shapes = (
            [tuple(evaluate(size, sizes) for size in shape) for _, shape in tensors]
            for tensors in (self._lowered.inputs, self._lowered.outputs)
        )
        parallel = thread_pool() is not None and evaluate(self._work, sizes) >= _PARALLEL_WORK
        if len(self._bindings) >= _SHAPES_KEPT:
            self._bindings.clear()
        binding = self._bindings[key] = _Binding(table, arena_bytes, input_shapes, output_shapes, parallel)
        return binding


class _Layout:
    """The argument table that `run_region` takes, with holes for the sizes and the arena's offsets."""

    def __init__(
        self, lowered: Lowered, library: ctypes.CDLL, target: Target, typical: Mapping[str, int]
    ) -> None:
        arguments = [argument for step in lowered.steps for argument in step.arguments]
        sources = sorted({a.source for a in arguments if isinstance(a, Function)})
        self._library = library
        self._generated = (
            toolchain.build(
                toolchain.c_source("vector.h", "elementwise.h", "nests.h") + "".join(sources), target
            )
            if sources
            else library
        )
        self._packed = packed_weights.pack([a for a in arguments if isinstance(a, Weights)], library, target)
        self._streamed = sum(len(packed.panels) for packed in self._packed.values()) > _CACHED_BYTES

        # Base 0 is for plain numbers and constants, and base 1 is the arena.
        self._bases = {
            buffer: 2 + index for index, (buffer, _) in enumerate((*lowered.inputs, *lowered.outputs))
        }
        used = {buffer for step in lowered.steps for buffer in step.buffers}
        temporary = {buffer for buffer in used if buffer.constant is None and buffer not in self._bases}
        slots = arena.share_slots(lowered.steps, temporary, typical)
        self._slot_of = {buffer: 1 + index for index, slot in enumerate(slots) for buffer in slot}
        self._slot_bytes = [{buffer.numel * buffer.dtype.itemsize for buffer in slot} for slot in slots]
        self._limits = {(f.buffer.numel, f.offset, f.dimensions) for f in lowered.footprints}
        self._positive = set(lowered.positive)

        rows: list[tuple[Size, int, int]] = []
        for step, waits in zip(lowered.steps, arena.find_waits(lowered.steps), strict=True):
            words = [word for argument in step.arguments for word in self._words(argument)]
            rows += [*self._words(step.kernel), (int(waits), 0, 0), (len(words), 0, 0), *words]
        self._varying = list(dict.fromkeys(size for size, _, _ in rows if isinstance(size, Expr)))
        place: dict[Size, int] = {size: 1 + index for index, size in enumerate(self._varying)}
        columns = [
            (0 if size in place else size, place.get(size, 0), slot, base) for size, slot, base in rows
        ]
        self._fixed, self._size_index, self._slot_index, base_of = (
            np.array(columns, dtype=np.int64).reshape(-1, 4).T
        )
        self.base_of = base_of.tobytes()

    def fill(self, sizes: Mapping[str, int]) -> tuple[bytes, int]:
        """The table for these sizes, and the bytes of arena that it needs."""
        value = functools.cache(lambda size: evaluate(size, sizes))
        # A graph may come from a file, so what it declares is never trusted to stay in bounds.
        for numel, offset, dimensions in self._limits:
            spans = [(value(size), value(stride)) for size, stride in dimensions]
            last = value(offset) + sum((size - 1) * stride for size, stride in spans)
            empty = any(size == 0 for size, _ in spans)
            if any(min(span) < 0 for span in spans) or not (
                empty or 0 <= value(offset) <= last < value(numel)
            ):
                raise BackendError(
                    f"at the sizes {dict(sizes)}, the graph reaches outside one of its tensors"
                )
        if any(value(size) <= 0 for size in self._positive):
            raise IndexRangeError("index out of range: its table is empty")
        offsets = [0, 0]
        for tenants in self._slot_bytes:
            offsets.append(offsets[-1] + round_up(max(0, *map(value, tenants)), CACHE_LINE))
        varying = np.array([0, *map(value, self._varying)], dtype=np.int64)
        table = self._fixed + varying[self._size_index] + np.array(offsets, dtype=np.int64)[self._slot_index]
        return table.tobytes(), offsets[-1]

    def _words(self, argument: Argument) -> list[tuple[Size, int, int]]:
        """Each word's value, the slot whose offset is added to it, and its base."""
        match argument:
            case float():
                return [(struct.unpack("q", struct.pack("d", argument))[0], 0, 0)]
            case Function(name, source):
                return [(_address(self._generated if source else self._library, name), 0, 0)]
            case Weights():
                return [(word, 0, 0) for word in (*self._packed[argument].words, int(self._streamed))]
            case Pointer(Buffer(constant=torch.Tensor() as constant), offset):
                return [(offset * constant.itemsize + constant.data_ptr(), 0, 0)]
            case Pointer(buffer, offset):
                return [
                    (offset * buffer.dtype.itemsize, self._slot_of.get(buffer, 0), self._bases.get(buffer, 1))
                ]
        return [(argument, 0, 0)]


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
