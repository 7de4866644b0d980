"""A kernel that is one C function of tensors. Its sizes are macros, so each shape gets a build of its own."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from intarsia.errors import BackendError, IndexRangeError, NotCoveredError
from intarsia.graph import sizes
from intarsia.graph.codec import decode_dtype
from intarsia.graph.entry import solve_sizes
from intarsia.graph.ir import TensorType
from intarsia.graph.sizes import Guard
from intarsia.native import toolchain
from intarsia.native.host import openmp_library
from intarsia.native.ir.values import C_TYPES
from intarsia.native.memory import allocate
from intarsia.native.targets import TARGETS, runnable_targets

INCLUDE = '#include "intarsia.h"'
FORMAT = 1


def header() -> str:
    return toolchain.c_source("vector.h", "elementwise.h", "nests.h", "exact.h", "c_kernel.h")


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: TensorType


@dataclass(frozen=True)
class Interface:
    """All tensors are dense. The `guards` say which sizes the kernel is for."""

    arguments: Sequence[Parameter]
    results: Sequence[Parameter]
    guards: Sequence[Guard]

    @property
    def prototype(self) -> str:
        tensors = [f"const {C_TYPES[each.kind.dtype]} *{each.name}" for each in self.arguments]
        tensors += [f"{C_TYPES[each.kind.dtype]} *{each.name}" for each in self.results]
        return f"int kernel({', '.join(tensors)}, char *scratch)"

    def sizes_for(self, tensors: Sequence[torch.Tensor]) -> dict[str, int]:
        """Raises unless the kernel is for these tensors."""
        wanted = [argument.kind for argument in self.arguments]
        if [len(kind.shape) for kind in wanted] == [tensor.dim() for tensor in tensors]:
            found = solve_sizes(wanted, tensors)
            expected = [(kind.dtype, kind.shape_at(found)) for kind in wanted]
            is_alike = expected == [(tensor.dtype, tensor.shape) for tensor in tensors]
            if is_alike and all(found.values()) and all(guard.holds_exactly(found) for guard in self.guards):
                return found
        given = [TensorType(tensor.dtype, tuple(tensor.shape)) for tensor in tensors]
        # Weights that fit would only bury the mismatch.
        pairs = [pair for pair in zip(wanted, given, strict=False) if pair[0] != pair[1]]
        ours = ", ".join(str(kind) for kind, _ in pairs) or f"{len(wanted)} tensors"
        theirs = ", ".join(str(kind) for _, kind in pairs) or f"{len(given)} tensors"
        conditions = "".join(f", with {guard}" for guard in self.guards)
        raise NotCoveredError(f"The kernel is for {ours}{conditions}, but got {theirs}.")

    def to_dict(self) -> dict[str, Any]:
        def listed(kind: TensorType) -> list[str]:
            return [str(kind.dtype).removeprefix("torch."), *map(str, kind.shape)]

        arguments = {parameter.name: listed(parameter.kind) for parameter in self.arguments}
        results = {parameter.name: listed(parameter.kind) for parameter in self.results}
        guards = [[str(guard.left), guard.comparison, str(guard.right)] for guard in self.guards]
        return {"format": FORMAT, "arguments": arguments, "results": results, "guards": guards}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Interface":
        if data["format"] > FORMAT:
            raise BackendError("This kernel was written by a later release of Intarsia. Upgrade it.")

        def parameter(name: str, dtype: str, *shape: str) -> Parameter:
            return Parameter(name, TensorType(decode_dtype(dtype), tuple(map(sizes.parse, shape))))

        arguments = [parameter(name, *listed) for name, listed in data["arguments"].items()]
        results = [parameter(name, *listed) for name, listed in data["results"].items()]
        guards = [Guard(sizes.parse(left), sign, sizes.parse(right)) for left, sign, right in data["guards"]]
        return cls(arguments, results, guards)


@dataclass(frozen=True)
class _Build:
    library: ctypes.CDLL
    run: Callable[..., int]
    scratch_bytes: Callable[[], int]
    results: list[tuple[tuple[int, ...], torch.dtype]]


class CKernel:
    """A kernel that `intarsia evolve` wrote, as a function from tensors to a list of tensors.

    The first call at each shape compiles it. It is safe to call from several threads.
    """

    def __init__(self, source: str, header: str, interface: Mapping[str, Any], instruction_set: str) -> None:
        self._text = source.replace(INCLUDE, f'{header}#line 1 "kernel.c"', 1)
        self._interface, self._instruction_set = Interface.from_dict(interface), instruction_set
        self._builds: dict[object, _Build] = {}
        self._idle: list[torch.Tensor] = []

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        key = tuple([(tensor.shape, tensor.dtype, tensor.is_cpu) for tensor in tensors])
        build = self._builds.get(key) or self._builds.setdefault(key, self._build(tensors))
        dense = [tensor.contiguous() for tensor in tensors]
        results = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in build.results]
        needed = build.scratch_bytes()
        try:
            scratch = self._idle.pop()
        except IndexError:
            scratch = allocate(needed)
        scratch = scratch if scratch.numel() >= needed else allocate(needed)
        is_bad = build.run(*map(torch.Tensor.data_ptr, (*dense, *results, scratch)))
        self._idle.append(scratch)
        if is_bad:
            raise IndexRangeError("index out of range: the kernel found an index that lies outside its table")
        return results

    def _profile(self, call: Callable[[], object], count: int) -> list[float]:
        """The seconds of each of a generated kernel's `count` nests, during `call`."""
        libraries = [build.library for build in self._builds.values()]
        for library in libraries:
            ctypes.c_int.in_dll(library, "is_timed").value = 1
        call()
        for library in libraries:
            ctypes.c_int.in_dll(library, "is_timed").value = 0
        times = ((ctypes.c_double * count).in_dll(library, "seconds") for library in libraries)
        return [sum(seconds) for seconds in zip(*times, strict=True)]

    def _compile(self, sizes: Mapping[str, int]) -> Path:
        target = TARGETS.get(self._instruction_set)
        if target is None or target not in runnable_targets():
            raise BackendError(
                f"The kernel needs {self._instruction_set}, which this processor lacks. Evolve it here."
            )
        macros = "".join(f"#define {name} {size}L\n" for name, size in sorted(sizes.items()))
        strict = "-Werror=implicit-function-declaration"
        return toolchain.compile_library(macros + self._text, target, strict, openmp=openmp_library())

    def _build(self, tensors: Sequence[torch.Tensor]) -> _Build:
        if not all(tensor.is_cpu for tensor in tensors):
            raise NotCoveredError(
                "The kernel runs on the processor, and was given a tensor on another device."
            )
        found = self._interface.sizes_for(tensors)
        library = toolchain.load(self._compile(found))
        if not hasattr(library, "kernel"):
            raise BackendError(f"the source doesn't define {self._interface.prototype}")
        library.kernel.argtypes = [ctypes.c_void_p] * (len(tensors) + len(self._interface.results) + 1)
        scratch_bytes: Any = getattr(library, "scratch_bytes", functools.partial(int))
        scratch_bytes.restype = ctypes.c_int64
        results = [(result.kind.shape_at(found), result.kind.dtype) for result in self._interface.results]
        return _Build(library, library.kernel, scratch_bytes, results)


def sizes_for(interface: Mapping[str, Any], tensors: Sequence[torch.Tensor]) -> dict[str, int]:
    """The value of each of a kernel's sizes.

    Raises `NotCoveredError` unless the kernel is for these tensors.
    """
    return Interface.from_dict(interface).sizes_for(tensors)
