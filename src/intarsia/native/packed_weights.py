"""Weights laid out as `linear.c` reads them."""

import contextlib
import ctypes
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch

from intarsia.graph.copies import identity
from intarsia.graph.narrow import rotated
from intarsia.graph.residence import release
from intarsia.hardware import cpu
from intarsia.native import abi, toolchain
from intarsia.native.ir.steps import Argument, Format, Pointer, Weights
from intarsia.native.ir.values import Buffer
from intarsia.native.memory import CACHE_LINE, allocate, round_up
from intarsia.native.targets import Target

# Weights are read this many at a time, so that few of the originals are in memory at once.
_CHUNK = 2**20
_GLIMPSE = 64
# By the side of a tile's outputs, the points at which `winograd.c` evaluates, besides infinity.
_WINOGRAD_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


@dataclass(frozen=True, eq=False)
class Packed:
    """`exact` may hold the same weights in fp32 panels, which then stand for the original values."""

    weights: Weights
    format: Format
    panels: torch.Tensor
    irregular: bool
    width: int
    exact: "Packed | None" = None

    def struct(self, is_streamed: bool) -> list[Argument]:
        """The `Weights` of `abi.h`."""
        original, gain = self.weights.matrix, self.weights.gain
        column, tap, step = original.stride()
        strides = {"column": column, "lane": column, "tap": tap, "step": step}
        if self.exact:
            blocking, taps = self.exact.weights.blocking, original.shape[1]
            depth, original = blocking.blocks * blocking.block_size, self.exact.panels.view(torch.float32)
            strides = {"column": taps * depth, "lane": 1, "tap": depth * self.width, "step": self.width}
        # Only what rounds or transforms ever falls back on the original values.
        may_redo = self.format >= Format.INT16 or self.weights.winograd
        return abi.struct(
            "Weights",
            panels=_pointer(self.panels.view(torch.int32)),
            format=int(self.format),
            irregular=int(self.irregular),
            original=_pointer(original) if may_redo else 0,
            **strides,
            gain=_pointer(gain) if may_redo and gain is not None else 0,
            streamed=int(is_streamed),
        )


def with_fewer_originals(packed: Mapping[Weights, Packed]) -> dict[Weights, Packed]:
    """A matrix that one graph rounds and another has in fp32 is not needed a third time."""
    plain = {
        weights: identity(weights.matrix)
        for weights in packed
        if weights.blocking.groups == 1 and weights.gain is None and not (weights.winograd or weights.stacked)
    }
    exact = {key: packed[weights] for weights, key in plain.items() if packed[weights].format == Format.FP32}
    return {**packed, **{each: replace(packed[each], exact=exact.get(key)) for each, key in plain.items()}}


def _pointer(tensor: torch.Tensor) -> Pointer:
    return Pointer(Buffer(tensor.dtype, tensor.numel(), tensor))


_shared: ContextVar[MutableMapping[object, Packed]] = ContextVar("packed weights")


@contextlib.contextmanager
def sharing() -> Iterator[None]:
    """Regions built in this block share their packed weights. No weight may change during it."""
    token = _shared.set(weakref.WeakValueDictionary())
    try:
        yield
    finally:
        _shared.reset(token)


def packing_library(target: Target) -> ctypes.CDLL:
    """What `pack` needs of the target's kernels, in a form that runs on this machine."""
    source = toolchain.c_source("vector.h", "team.h", "staging.c")
    if target.features and target.features <= cpu().features:
        return toolchain.build(source, target)
    # Vectors that are wider than the processor's take long to optimize fully.
    return toolchain.build(f"#define PACKS_ONLY\n{source}", replace(target, flags="-O1"))


def pack(
    matrices: Sequence[Weights], library: ctypes.CDLL, target: Target, known: Iterable[Packed] = ()
) -> dict[Weights, Packed]:
    """Those not packed before, nor `known`, go into one block of memory, in order of use."""
    shared, keys = _shared.get({}), {weights: _key(weights, target) for weights in matrices}
    shared.update((_key(packed.weights, target), packed) for packed in known)
    found = {key: packed for key in keys.values() if (packed := shared.get(key))}
    missing = {key: weights for weights, key in keys.items() if key not in found}
    packers = [_Packer(weights, _likely_format(weights), library, target) for weights in missing.values()]
    sizes = [round_up(packer.nbytes, CACHE_LINE) for packer in packers]
    for key, packer, memory in zip(missing, packers, allocate(sum(sizes)).split(sizes), strict=True):
        packed = packer.fill(memory)
        if packed.format == Format.BF16 and packed.irregular:
            packer = replace(packer, format=Format.FP32)
            packed = packer.fill(allocate(packer.nbytes))
        shared[key] = found[key] = packed
    return {weights: found[key] for weights, key in keys.items()}


def _key(weights: Weights, target: Target) -> object:
    factors = (factor is not None and factor.numpy().tobytes() for factor in (weights.gain, weights.balance))
    transforms = weights.winograd, weights.stacked, weights.rotates
    return identity(weights.matrix), weights.blocking, *transforms, target, *factors


def _transform(side: int) -> torch.Tensor:
    """From the nine taps of a filter to its values at each place of a tile."""
    points = _WINOGRAD_POINTS[side]
    rows = [[p**n / math.prod(p - other for other in points if other != p) for n in range(3)] for p in points]
    along_axis = torch.tensor([*rows, [0, 0, 1]], dtype=torch.float64, device="cpu")
    return along_axis.kron(along_axis)


def _likely_format(weights: Weights) -> Format:
    """Weights from a bf16 checkpoint lose nothing in bf16, and then take half the memory and bandwidth."""
    if weights.blocking.format != Format.FP32 or weights.gain is not None or weights.winograd:
        return weights.blocking.format
    glimpse = weights.matrix[0, 0, :_GLIMPSE].clone()
    release(weights.matrix)
    return Format.BF16 if torch.equal(glimpse.bfloat16().float(), glimpse) else Format.FP32


@dataclass(frozen=True)
class _Packer:
    weights: Weights
    format: Format
    library: ctypes.CDLL
    target: Target

    @property
    def columns(self) -> int:
        """Of one group."""
        taps_are_groups = self.weights.winograd or self.weights.stacked
        return len(self.weights.matrix) // (1 if taps_are_groups else self.weights.blocking.groups)

    @property
    def panel_bytes(self) -> int:
        blocking, taps = self.weights.blocking, self.weights.matrix.shape[1]
        taps = 1 if self.weights.stacked else taps // 9 if self.weights.winograd else taps
        words = self.library.block_words(ctypes.c_int64(self.format), ctypes.c_int64(blocking.block_size))
        return 4 * taps * blocking.blocks * words

    @property
    def nbytes(self) -> int:
        return self.weights.blocking.groups * -(-self.columns // self.target.panel) * self.panel_bytes

    def fill(self, memory: torch.Tensor) -> Packed:
        fields = abi.struct("Blocking", **vars(replace(self.weights.blocking, format=self.format)))
        blocking = (ctypes.c_int64 * len(fields))(*fields)
        irregular, panels = False, -(-self.columns // self.target.panel)
        for group, first, values in self._chunks():
            start = memory.data_ptr() + (group * panels + first // self.target.panel) * self.panel_bytes
            words = (values.data_ptr(), *values.shape[:2], start)
            irregular |= bool(self.library.pack_weights(blocking, *map(ctypes.c_int64, words)))
            release(self.weights.matrix)
        return Packed(self.weights, self.format, memory, irregular, self.target.panel)

    def _chunks(self) -> Iterator[tuple[int, int, torch.Tensor]]:
        """A group, a column in it, and the values to pack from there."""
        weights = self.weights
        step = round_up(max(_CHUNK // weights.matrix[0].numel(), 1), self.target.panel)
        for group in range(len(weights.matrix) // self.columns):
            for first in range(0, self.columns, step):
                columns = slice(
                    group * self.columns + first, group * self.columns + min(first + step, self.columns)
                )
                values = weights.matrix[columns]
                values = values if weights.gain is None else values * weights.gain[columns, None, None]
                values = values if weights.balance is None else values / weights.balance
                values = rotated(values) if weights.rotates else values
                if weights.winograd:
                    planes = values.unflatten(1, (-1, 9)).movedim(2, 0).double()
                    for place, part in enumerate(torch.tensordot(_transform(weights.winograd), planes, 1)):
                        yield place, first, part.float()
                elif weights.stacked:
                    for tap, part in enumerate(values.unbind(1)):
                        yield tap, first, part.float()[:, None].contiguous()
                else:
                    yield group, first, values.contiguous()
