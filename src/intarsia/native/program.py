"""A region ready to run in this process: its image, linked to compiled kernels and to its constants."""

import ctypes
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from intarsia.errors import BAD_INDEX, BackendError, DivisionError, IndexRangeError
from intarsia.graph.ir import Graph
from intarsia.graph.sizes import Size, evaluate
from intarsia.native import abi, packed_weights, toolchain
from intarsia.native.host import address, host
from intarsia.native.image import Image, encode
from intarsia.native.ir.steps import Function, Step, Weights
from intarsia.native.lowering import lower
from intarsia.native.memory import allocate
from intarsia.native.targets import Target

GENERATED_HEADERS = ("vector.h", "team.h", "elementwise.h", "nests.h", "exact.h")
"""What a generated `Function` may use. It is a `Map` of `abi.h`, or as a step's kernel a `Kernel`."""
# Waking the other threads costs more than this many operations take. Moving a byte counts as two.
PARALLEL_WORK = 2_000_000
_SHAPES_KEPT = 4096
_CPU = torch.device("cpu")
_BINDING_FIELDS = [field.name for field in abi.words("Binding")]
_STEP_RECORD = np.dtype([("finished", np.float64), ("tasks", np.int64)])
_FAILURES = {
    abi.CONSTANTS[status]: (kind, message)
    for status, kind, message in (
        ("BAD_SIZE", BackendError, "at the sizes {}, one of the graph's sizes overflows or divides by zero"),
        ("OUT_OF_BOUNDS", BackendError, "at the sizes {}, the graph reaches outside one of its tensors"),
        ("EMPTY_TABLE", IndexRangeError, "index out of range: its table is empty"),
        ("BAD_INDEX", IndexRangeError, BAD_INDEX),
        ("ZERO_DIVISOR", DivisionError, "ZeroDivisionError: the model divides an integer by zero"),
    )
}


@dataclass(frozen=True)
class _Binding:
    """The `Binding` of `abi.h`, and what Python needs of it."""

    words: bytes
    threads: int
    scratch_bytes: int
    inputs: list[tuple[torch.dtype, tuple[int, ...]]]
    outputs: list[tuple[torch.dtype, tuple[int, ...]]]


class Program:
    """Calls from several threads are safe, since each takes scratch memory of its own.

    It shares the packed weights and the idle scratch memory of a `twin`, which has the same target.
    """

    def __init__(
        self, region: Graph, precisions: Mapping[str, str], target: Target, twin: "Program | None" = None
    ) -> None:
        lowered, self.target = lower(region, precisions, target), target
        weights = [a for step in lowered.steps for a in step.arguments if isinstance(a, Weights)]
        # Other regions can share these for as long as they are held.
        self._packed: dict[Weights, packed_weights.Packed] = packed_weights.pack(
            weights, toolchain.library(target), target, twin._packed.values() if twin else ()
        )
        self.image = encode(lowered, self._packed, region.typical_sizes)
        self._links, self._steps = link(self.image, target), lowered.steps
        self._host, self._parallel_for = host(), address(host(), "pytorch_parallel_for")
        self._work, self._threads = work_of(region), region.threads
        self._typical_work = max(evaluate(self._work, region.typical_sizes), 1)
        self._complex_outputs = [
            n for n, name in enumerate(region.outputs) if region.types[name].dtype.is_complex
        ]
        self._takes_complex = any(region.types[name].dtype.is_complex for name in region.inputs)
        self._addresses = struct.Struct(f"{len(self.image.inputs) + len(self.image.outputs)}q")
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._idle_scratch: list[torch.Tensor] = twin._idle_scratch if twin else []

    def __call__(self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> list[torch.Tensor]:
        return self._call(inputs, sizes, None)

    def time_steps(
        self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]
    ) -> list[tuple[Step, float]]:
        """Each step's seconds in one call."""
        records = np.zeros(len(self._steps) + 1, _STEP_RECORD)
        self._call(inputs, sizes, records.ctypes.data)
        return list(zip(self._steps, np.diff(records["finished"]).tolist(), strict=True))

    def count_tasks(
        self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int], threads: int
    ) -> tuple[list[int], list[torch.Tensor]]:
        """Each step's tasks for so many threads, and the outputs. The cores that there are do all of them."""
        records = np.zeros(len(self._steps) + 1, _STEP_RECORD)
        outputs = self._call(inputs, sizes, records.ctypes.data, threads)
        return records["tasks"][1:].tolist(), outputs

    def _call(
        self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int], records: int | None, seats: int = 0
    ) -> list[torch.Tensor]:
        image = self.image
        if self._takes_complex:
            inputs = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in inputs]
        key = (seats or torch.get_num_threads(), *map(sizes.__getitem__, image.symbols))
        binding = self._bindings.get(key) or self._bind(key)
        # Plain loops and no helpers, since a small model's call is mostly these lines.
        held, outputs = [], []
        for tensor, (dtype, shape) in zip(inputs, binding.inputs, strict=True):
            if tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_cpu:
                raise BackendError(
                    f"native kernels for {dtype}{shape} were given {tensor.dtype}{tuple(tensor.shape)}"
                )
            held.append((tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous())
        for dtype, shape in binding.outputs:
            outputs.append(torch.empty(shape, dtype=dtype, device=_CPU))
        tensors = self._addresses.pack(*map(torch.Tensor.data_ptr, held + outputs))
        threads = self._host.pytorch_threads(binding.threads) if binding.threads > 1 else 1
        scratch = self._take_scratch(binding.scratch_bytes)
        status = self._host.run_program(
            image.code,
            binding.words,
            self._links,
            tensors,
            scratch.data_ptr(),
            address(self._host, "pool_parallel_for") if seats else self._parallel_for,
            binding.threads if seats else threads,
            records,
        )
        self._idle_scratch.append(scratch)
        if status:
            raise _failure(status, sizes)
        for place in self._complex_outputs:
            outputs[place] = torch.view_as_complex(outputs[place])
        return outputs

    def _take_scratch(self, nbytes: int) -> torch.Tensor:
        try:
            memory = self._idle_scratch.pop()
        except IndexError:
            return allocate(nbytes)
        return memory if memory.nbytes >= nbytes else allocate(nbytes)

    def _bind(self, key: tuple[int, ...]) -> _Binding:
        image, (threads, *symbols) = self.image, key
        sizes = dict(zip(image.symbols, symbols, strict=True))
        work = evaluate(self._work, sizes)
        if self._threads:
            threads = min(threads, max(self._threads, self._threads * work // self._typical_work))
        threads = threads if work >= PARALLEL_WORK else 1
        words = (ctypes.c_int64 * (len(_BINDING_FIELDS) + image.size_count))()
        if status := self._host.bind_program(image.code, _pack(symbols), threads, words):
            raise _failure(status, sizes)
        inputs, outputs = (
            [(dtype, tuple(words[len(_BINDING_FIELDS) + n] for n in shape)) for dtype, shape in tensors]
            for tensors in (image.inputs, image.outputs)
        )
        scratch_bytes = words[_BINDING_FIELDS.index("scratch_bytes")]
        if len(self._bindings) >= _SHAPES_KEPT:
            self._bindings.clear()
        binding = self._bindings[key] = _Binding(bytes(words), threads, scratch_bytes, inputs, outputs)
        return binding


def work_of(region: Graph) -> Size:
    """In the units of `PARALLEL_WORK`."""
    return sum(region.flops(node) + 2 * region.bytes_moved(node) for node in region.nodes)


def link(image: Image, target: Target) -> bytes:
    """The addresses of the image's links in this process. Its generated functions are compiled here."""
    library = generated = toolchain.library(target)
    if sources := sorted({item.source for item in image.links if isinstance(item, Function) and item.source}):
        generated = toolchain.build(toolchain.c_source(*GENERATED_HEADERS) + "".join(sources), target)

    def address_of(function: Function) -> int:
        if function.source:
            return address(generated, function.name)
        holder = library if hasattr(library, function.name) else toolchain.generation_library(target)
        return address(holder, function.name)

    return _pack(
        [address_of(item) if isinstance(item, Function) else item.data_ptr() for item in image.links]
    )


def _pack(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def _failure(status: int, sizes: Mapping[str, int]) -> Exception:
    kind, message = _FAILURES[status]
    return kind(message.format(dict(sizes)))
