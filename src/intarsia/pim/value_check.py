"""Checking a program by value, against NumPy.

The inputs are -1, 0 and 1, on which fp16 is exact. So the results must be equal, and no tolerance can hide
one lost term in a sum of thousands.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from intarsia.errors import CapacityError, ToleranceError
from intarsia.pim import host
from intarsia.pim.commands import Op, Program
from intarsia.pim.nest import Nest
from intarsia.pim.tiling import Array, Tiling

# Multiplications that are simulated, unless two groups alone need more.
_EFFORT = 2**20
# fp16 counts exactly to 2,048, which is over ten deviations of a sum of this many signs.
_MOST_SIGNS_IN_A_SUM = 2**15
_STRIDES = (1, 1009, 37, 211, 13, 523, 71, 307)
_PAGE = 2**16


def check(program: Program, every_group: bool = False) -> int:
    """Returns how many groups were simulated. All run the same commands, so a large program takes a few."""
    tiling = program.tiling
    signs = tuple(replace(term, scale=math.copysign(1, term.scale)) for term in tiling.nest.terms)
    nest = replace(tiling.nest, terms=signs)
    total = int(tiling.groups.prod())
    per_group = (program.commands["op"] == Op.MAC).sum() * tiling.cores.prod() * tiling.target.core.lanes
    count = total if every_group else min(total, max(2, int(_EFFORT // per_group)))
    # The first group has whole tiles, and the last has the padding.
    groups = np.linspace(0, total - 1, count).round().astype(int).tolist()

    chain = tiling.product(tiling.steps * tiling.widths, nest.summed) * tiling.adds_across
    boxes = [_box(tiling, group) for group in groups] if count < total else [{}]
    try:
        inputs = _inputs(nest, min(1, math.sqrt(_MOST_SIGNS_IN_A_SUM / chain)), boxes)
        errors = host.run(replace(program, tiling=replace(tiling, nest=nest)), inputs, groups, is_exact=True)
        for box in boxes:
            _inside(errors, nest.output.variables, box)[...] -= reference(nest, inputs, box)
    except MemoryError:
        raise CapacityError(
            f"There is too little memory here to check the values of {tiling.nest}. Make the shape smaller."
        ) from None
    # Groups that were not run leave zeros, so a result that lands in their part shows too.
    if wrong := np.count_nonzero(errors):
        raise ToleranceError(
            f"The commands for {tiling.nest} give {wrong:,} values that differ from NumPy's."
        )
    return count


def reference(nest: Nest, inputs: Mapping[str, Array], box: Mapping[str, slice]) -> Array:
    """In float64, over the part of the loops that `box` gives."""
    numbers = {name: number for number, name in enumerate(nest.variables)}
    total = np.zeros(())
    for term in nest.terms:
        used = [name for name in nest.output.variables if name in term.banked.variables + term.held.variables]
        operands: list[Array | list[int]] = []
        for access in (term.banked, term.held):
            variables = sorted(access.variables, key=numbers.__getitem__)
            part = _inside(host.loop_view(nest, access, inputs), variables, box)
            operands += [part.astype(np.float64), [numbers[name] for name in variables]]
        summed = np.einsum(*operands, [numbers[name] for name in used])
        spread = tuple(slice(None) if name in used else None for name in nest.output.variables)
        total = total + term.scale * summed[spread]
    return np.maximum(total, 0) if nest.relu else total


def _inside(tensor: Array, variables: Iterable[str], box: Mapping[str, slice]) -> Array:
    return host.part_of(tensor, (box.get(name, slice(None)) for name in variables))


def _inputs(nest: Nest, density: float, boxes: Sequence[Mapping[str, slice]]) -> dict[str, Array]:
    """Each is an overlapping view of a pool. Pages far from the boxes stay zeros, which cost no memory."""
    pools, inputs = {}, {}
    for name in dict.fromkeys(access.tensor for access in nest.reads):
        shape = nest.shapes[name]
        longest_first = sorted(range(len(shape)), key=lambda axis: -shape[axis])
        strides = [2 * _STRIDES[longest_first.index(axis) % len(_STRIDES)] for axis in range(len(shape))]
        pools[name] = np.zeros(1 + _span(shape, strides) // 2, np.float16)
        inputs[name] = as_strided(pools[name], shape, strides, writeable=False)

    random = np.random.default_rng(0)
    for name, pool in pools.items():
        pages: set[int] = set()
        for access in (read for read in nest.reads if read.tensor == name):
            view = host.loop_view(nest, access, inputs)
            variables = [variable for variable in nest.variables if variable in access.variables]
            for part in (_inside(view, variables, box) for box in boxes):
                start = part.ctypes.data - pool.ctypes.data
                end = start + _span(part.shape, part.strides)
                pages.update(range(start // 2 // _PAGE, end // 2 // _PAGE + 1))
        for number in sorted(pages):
            page = pool[number * _PAGE : (number + 1) * _PAGE]
            page[:] = np.array([-1, 1], np.float16)[random.integers(0, 2, len(page), np.uint8)]
            if density < 1:
                page[random.random(len(page), np.float32) > density] = 0
    return inputs


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The bytes from the first element to the last."""
    return sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True))


def _box(tiling: Tiling, group: int) -> dict[str, slice]:
    places, sizes = np.unravel_index(group, tuple(tiling.groups)), tiling.cores * tiling.steps * tiling.widths
    return {
        name: slice(place * size, (place + 1) * size)
        for name, place, size in zip(tiling.nest.variables, places, sizes, strict=True)
    }
