"""The host's side of a run: it rearranges tensors into bursts, and bursts into the output."""

from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from intarsia.errors import InputError
from intarsia.pim.commands import Op, Program
from intarsia.pim.machine import Machine
from intarsia.pim.nest import ONE, Access, Nest
from intarsia.pim.tiling import Array, Tiling

# Vectors are rearranged in batches, which spreads the cost of NumPy's calls.
_BATCH_VALUES, _KEPT_BATCHES = 2**15, 1024


def run(
    program: Program, inputs: Mapping[str, Array], groups: Sequence[int] | None = None, is_exact: bool = False
) -> Array:
    """The output, in fp32, since the host adds up partial sums. With `groups`, only their share of it.

    If fp16 `is_exact` on these inputs, fp32 gives the same values, and NumPy is ten times as fast at it.
    """
    dtype = np.float32 if is_exact else np.float16
    tiling, nest = program.tiling, program.tiling.nest
    chosen = np.arange(tiling.groups.prod()) if groups is None else np.array(groups)
    sources = {}
    for number, term in enumerate(nest.terms):
        for is_held, access, scale in ((False, term.banked, 1.0), (True, term.held, term.scale)):
            layout = _Layout(tiling, access, chosen, in_registers=is_held)
            sources[is_held, number] = _Source(layout, loop_view(nest, access, inputs), scale, dtype)

    def supply(op: int, term: int, vector: int) -> tuple[Array, Array]:
        return sources[op == Op.LOAD, term].bursts(vector)

    layout = _Layout(tiling, nest.output, chosen, in_registers=True)
    machine = Machine(tiling.target, len(chosen), len(layout.ports), dtype)
    results = machine.run(program.commands, supply, layout.ports, nest.relu)
    output = np.zeros(nest.shapes[nest.output.tensor], np.float32)
    strides = [output.strides[nest.output.variables.index(name)] // 4 for name in layout.variables]
    with np.errstate(all="ignore"):
        for start in range(0, len(vectors := list(results)), layout.batch):
            batch = vectors[start : start + layout.batch]
            places, is_real = layout.locate(np.array(batch), strides)
            bursts = np.array([results[vector] for vector in batch], np.float32)
            np.add.at(output.reshape(-1), places[is_real], bursts[is_real])
    return output


def loop_view(nest: Nest, access: Access, inputs: Mapping[str, Array]) -> Array:
    """The tensor in fp16, with an axis for each of the access's variables, in the nest's order."""
    if access == ONE:
        return np.ones((), np.float16)
    with np.errstate(over="ignore"):
        tensor = np.asarray(inputs[access.tensor], np.float16)
    if tensor.shape != nest.shapes[access.tensor]:
        raise InputError(f"{access.tensor} has the shape {tensor.shape}, not {nest.shapes[access.tensor]}.")
    if min(tensor.strides, default=0) < 0:
        tensor = tensor.copy()
    variables = [name for name in nest.variables if name in access.variables]
    by_axis = list(zip((dict(index.strides) for index in access.indices), tensor.strides, strict=True))
    return as_strided(
        part_of(tensor, (slice(index.offset, None) for index in access.indices)),
        [nest.extents[name] for name in variables],
        [sum(strides.get(name, 0) * step for strides, step in by_axis) for name in variables],
        writeable=False,
    )


def part_of(tensor: Array, slices: Iterable[slice]) -> Array:
    """A view, even of a tensor that has no axes."""
    index: tuple[slice | EllipsisType, ...] = (*slices, ...)
    return tensor[index]


class _Layout:
    """Which element of a tensor lies in each lane of each burst, and which burst belongs to each core."""

    def __init__(self, tiling: Tiling, access: Access, groups: Array, in_registers: bool) -> None:
        self._tiling, self._axes = tiling, tiling.axes(access.variables)
        self.variables = [tiling.nest.variables[axis] for axis in self._axes]
        self._is_packed = in_registers and tiling.is_packed(access)
        self._blocks = tiling.blocks if in_registers else tiling.steps
        steps = tiling.product(tiling.steps, self.variables)
        self._per_block = tiling.registers(access) if in_registers else steps

        cores = np.indices(tuple(tiling.cores)).reshape(len(tiling.cores), -1)
        identity = cores[self._axes]
        if access is tiling.nest.output:
            summed = tiling.axes(tiling.nest.summed)
            partner = np.arange(cores.shape[1]) % tiling.cores[summed].prod()
            identity = np.vstack([identity, partner // tiling.adds_across])
        elif not tiling.target.group.broadcast:
            identity = cores
        identity = np.vstack([identity, np.zeros(cores.shape[1], int)])
        _, owners, ports = np.unique(identity, axis=1, return_index=True, return_inverse=True)
        self.ports = ports.reshape(-1)
        group = np.array(np.unravel_index(groups, tuple(tiling.groups)))
        tile = group[:, :, None] * tiling.cores[:, None, None] + cores[:, None, owners]
        self._starts = (tile * (tiling.steps * tiling.widths)[:, None, None])[..., None]
        self.batch = max(_BATCH_VALUES // (self._starts[0].size * tiling.target.core.lanes), 1)

    def locate(self, vectors: Array, strides: Sequence[int]) -> tuple[Array, Array]:
        """By vector, group, burst and lane: the element's place in memory, and whether it is no padding."""
        tiling, lanes = self._tiling, np.arange(self._tiling.target.core.lanes)
        block, register = divmod(vectors[:, None, None, None], int(self._per_block))
        slot = register * len(lanes) + lanes if self._is_packed else register
        places = np.zeros((len(vectors), *self._starts.shape[1:3], len(lanes)), np.int64)
        is_real = np.ones(places.shape, bool)
        for axis, name, stride in reversed(list(zip(self._axes, self.variables, strides, strict=True))):
            size, steps = int(self._blocks[axis]), int(tiling.steps[axis])
            (block, outer), (slot, inner) = divmod(block, -(-steps // size)), divmod(slot, size)
            step = outer * size + inner
            index = self._starts[axis] + (step * len(lanes) + lanes if name == tiling.lane else step)
            places += index * stride
            is_real &= (index < tiling.nest.extents[name]) & (step < steps)
        return places, is_real & (slot == 0)


class _Source:
    def __init__(self, layout: _Layout, view: Array, scale: float, dtype: DTypeLike) -> None:
        self._layout, self._scale, self._dtype = layout, scale, dtype
        self._strides = [stride // view.itemsize for stride in view.strides]
        span = 1 + sum(stride * (size - 1) for stride, size in zip(self._strides, view.shape, strict=True))
        self._memory = as_strided(view, (span,), (view.itemsize,), writeable=False)
        self._batches: dict[int, Array] = {}

    def bursts(self, vector: int) -> tuple[Array, Array]:
        number, place = divmod(vector, self._layout.batch)
        if number not in self._batches:
            if len(self._batches) == _KEPT_BATCHES:
                self._batches.popitem()
            self._batches[number] = self._gather(number * self._layout.batch + np.arange(self._layout.batch))
        return self._batches[number][place], self._layout.ports

    def _gather(self, vectors: Array) -> Array:
        places, is_real = self._layout.locate(vectors, self._strides)
        values = np.where(is_real, self._memory[places * is_real], np.float16(0))
        return (values if self._scale == 1 else values * np.float16(self._scale)).astype(self._dtype)
