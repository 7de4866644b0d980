"""Collecting a region's steps: storing formulas when a kernel needs them, and fusing what it can."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from intarsia.graph.sizes import Size, call, evaluate, product
from intarsia.native import abi
from intarsia.native.codegen import elementwise
from intarsia.native.ir.steps import Argument, Fields, Footprint, Function, Lowered, Pointer, Step
from intarsia.native.ir.values import Buffer, Lookup, Read, Shape, Value, dense, is_dense, reads, terms
from intarsia.native.targets import Target


@dataclass(frozen=True)
class Stored:
    """A value that lies in memory."""

    buffer: Buffer
    offset: Size
    shape: Shape
    strides: Shape

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.buffer, self.offset)

    @property
    def struct(self) -> list[Argument]:
        """The `Strided` of `abi.h`, for a value of four dimensions."""
        outer, inner, row, column = self.strides
        return abi.struct("Strided", data=self.pointer, outer=outer, inner=inner, row=row, column=column)


class Builder:
    def __init__(self, target: Target, typical_sizes: Mapping[str, int]) -> None:
        self.target, self.node = target, ""
        self._sizes = {name: max(size, 2) for name, size in typical_sizes.items()}
        self.steps: list[Step] = []
        self.shared: dict[Any, Any] = {}
        """Work that several nodes can share, such as staging one input for three linear layers."""
        self._footprints: list[Footprint] = []
        self._positive: list[Size] = []
        self._writers: dict[Buffer | None, int] = {}
        self._open_epilogues: dict[Buffer, tuple[Step, int]] = {}
        self._fused: list[tuple[Step, Buffer, Buffer]] = []
        self._open_roundings: dict[Step, Size] = {}

    def new(self, shape: Shape, dtype: torch.dtype = torch.float32) -> tuple[Buffer, Value]:
        buffer = Buffer(dtype, product(shape))
        return buffer, dense(buffer, shape)

    def new_like(self, value: Value, shape: Shape) -> Value:
        """New memory, with its dimensions in the same order as the value's."""
        order = self.memory_order(value)
        return _unordered(self.new(tuple(shape[axis] for axis in order), value.dtype)[1], order)

    def constant(self, tensor: torch.Tensor) -> Pointer:
        return Pointer(Buffer(tensor.dtype, tensor.numel(), tensor.contiguous()))

    def typical(self, size: Size) -> int:
        return evaluate(size, self._sizes)

    def memory_order(self, value: Value) -> list[int]:
        """The dimensions from the outermost in, as the newest whole tensor in the formula has them."""
        axes = [axis for axis, size in enumerate(value.shape) if size != 1]
        whole = [r for r in reads(value.term) if r.buffer and all(r.strides[axis] != 0 for axis in axes)]
        if newest := max(whole, key=lambda read: self._writers.get(read.buffer, -1), default=None):
            axes.sort(key=lambda axis: -self.typical(newest.strides[axis]))
        return [axis for axis, size in enumerate(value.shape) if size == 1] + axes

    def call(self, kernel: str, writes: Sequence[Buffer], /, **fields: Argument | Sequence[Argument]) -> Step:
        """`fields` are those of the kernel's struct in `abi.h`."""
        arguments = abi.struct(abi.KERNELS[kernel], **fields)
        self._writers.update(dict.fromkeys(writes, len(self.steps)))
        self.steps.append(Step(Function(kernel), arguments, list(writes), self.node))
        return self.steps[-1]

    def offer_epilogue(self, step: Step, result: Buffer, columns: int) -> None:
        """Let the first formula over `result` run inside `step`, whose last argument is its function."""
        self._open_epilogues[result] = step, columns

    def offer_rounding(self, step: Step, result: Buffer, columns: Size) -> None:
        """Let `step`, whose struct starts with a `next`, stage `result` or its epilogue's for one product."""
        assert result in step.writes
        # The staged copy would be in memory together with the step's input.
        if not self.target.saves_memory:
            self._open_roundings[step] = columns

    def last_writer(self, buffer: Buffer | None) -> Step | None:
        return next((step for step in reversed(self.steps) if buffer in step.writes), None)

    def stage(self, x: Stored, depth: int, staged: Sequence[Buffer], fields: Fields) -> None:
        """Fill the `Stage` with these fields: in the kernel that makes `x`, if its rows line up."""
        maker, (rows, width) = self.last_writer(x.buffer), x.shape
        is_whole = x.offset == 0 and is_dense(x.shape, x.strides) and rows * width == x.buffer.numel
        if maker and is_whole and self._open_roundings.get(maker) == width == depth:
            words = abi.struct("Stage", **fields)
            maker.arguments[: len(words)] = words
            maker.writes += staged
            del self._open_roundings[maker]
        else:
            self.call("stage", staged, **fields)

    def settle(self, value: Value) -> Value:
        """The value as a plain read of memory."""
        return value if value.is_stored else self.store(value)

    def store(self, value: Value) -> Value:
        """A copy that keeps the layout, so that an image stays channels-last through a region."""
        order = self.memory_order(value)
        return _unordered(self.copy(value.arrange(order)), order)

    def copy(self, value: Value) -> Value:
        """A dense copy."""
        buffer, stored = self.new(value.shape, value.dtype)
        if not self._fuse(value, buffer):
            self.write(value, stored)
        return stored

    def reshape(self, value: Value, shape: Shape) -> Value:
        reshaped = value.reshape(shape) or self.copy(value).reshape(shape)
        assert reshaped is not None
        return reshaped

    def stored(self, value: Value) -> Stored:
        """Where a kernel finds the value."""
        value = self.settle(value)
        self._touch(value)
        assert isinstance(value.term, Read) and value.term.buffer is not None
        return Stored(value.term.buffer, value.term.offset, value.shape, value.term.strides)

    def rows(self, value: Value, width_axes: int = 1) -> Stored:
        """The value as a matrix whose rows are contiguous, each made of the last `width_axes` dimensions."""
        split = len(value.shape) - width_axes
        shape = (product(value.shape[:split]), product(value.shape[split:]))
        if (value, shape) not in self.shared:
            matrix = self.stored(self.reshape(value if value.is_stored else self.copy(value), shape))
            if matrix.strides[1] != 1 and shape[1] != 1:
                matrix = self.stored(self.reshape(self.copy(value), shape))
            self.shared[value, shape] = matrix
        return self.shared[value, shape]

    def write(self, value: Value, destination: Value) -> None:
        (place,) = reads(destination.term)
        assert place.buffer is not None
        self._touch(value)
        self._touch(destination := Value(value.shape, destination.term))
        order = self.memory_order(destination)
        loop = elementwise.generate(value.arrange(order), reads(destination.arrange(order).term)[0])
        self.call(
            "map",
            [place.buffer],
            rows=loop.rows,
            columns=loop.columns,
            formula=[loop.function, *loop.arguments],
        )

    def require_positive(self, size: Size) -> None:
        """At a shape where it isn't, a call raises `IndexError`."""
        self._positive.append(size)

    def finish(self, inputs: Sequence[tuple[Buffer, Shape]], results: Sequence[Value]) -> Lowered:
        outputs: list[tuple[Buffer, Shape]] = []
        for value in results:
            found = self.stored(value)
            whole = found.offset == 0 and found.buffer.numel == product(found.shape)
            free = found.buffer in self._writers and all(found.buffer is not taken for taken, _ in outputs)
            if not (whole and free and is_dense(found.shape, found.strides)):
                found = self.stored(self.copy(value))
            outputs.append((found.buffer, found.shape))
        self._work_in_place({buffer for buffer, _ in outputs})
        return Lowered(self.steps, inputs, outputs, list(dict.fromkeys(self._footprints)), self._positive)

    def _touch(self, value: Value) -> None:
        for term in terms(value.term):
            read, further = (term.table, term.dimensions) if isinstance(term, Lookup) else (term, ())
            # Nothing is looked up for an empty result.
            self._positive += [call("max", size, 1 - product(value.shape)) for size, _ in further]
            if isinstance(read, Read) and read.buffer is not None:
                dimensions = (*zip(value.shape, read.strides, strict=True), *further)
                self._footprints.append(Footprint(read.buffer, read.offset, dimensions))

    def _fuse(self, value: Value, destination: Buffer) -> bool:
        """Compute the formula inside the kernel that makes its newest operand, if it lines up."""
        made = [read.buffer for read in reads(value.term) if read.buffer and read.buffer in self._writers]
        newest = max(made, key=self._writers.__getitem__, default=None)
        if newest not in self._open_epilogues or any(isinstance(t, Lookup) for t in terms(value.term)):
            return False
        step, columns = self._open_epilogues[newest]
        fused = [read for read in reads(value.term) if read.buffer is newest]
        if product(value.shape) != newest.numel:
            return False
        if not all(read.offset == 0 and is_dense(value.shape, read.strides) for read in fused):
            return False
        if value.shape[-1:] != (columns,):
            if (as_rows := value.reshape((newest.numel // columns, columns))) is None:
                return False
            value = as_rows
        self._touch(value)
        loop = elementwise.generate(value, reads(dense(destination, value.shape).term)[0], keep_last=True)
        step.arguments[-1:] = [loop.function, *loop.arguments]
        step.writes.append(destination)
        self._writers[destination] = self._writers[newest]
        self._fused.append((step, newest, destination))
        del self._open_epilogues[newest]
        return True

    def _work_in_place(self, outputs: set[Buffer]) -> None:
        """A product that only its own epilogue reads needs no memory of its own."""
        users: dict[Buffer, set[Step]] = {}
        for step in self.steps:
            for buffer in step.buffers:
                users.setdefault(buffer, set()).add(step)
        for step, raw, final in self._fused:
            if users[raw] == {step} and raw not in outputs and raw.dtype == final.dtype:
                step.writes.remove(raw)
                step.arguments = [
                    Pointer(final, a.offset) if isinstance(a, Pointer) and a.buffer is raw else a
                    for a in step.arguments
                ]


def _unordered(value: Value, order: Sequence[int]) -> Value:
    """Undo `arrange(order)`."""
    return value.arrange([order.index(axis) for axis in range(len(order))])
