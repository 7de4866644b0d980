"""Fusing neighbouring nests: they take turns on chunks of a common outer axis, which stay in the cache."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from intarsia.graph.sizes import Size, product, quotient, symbol
from intarsia.native.codegen.tuning import Tuning
from intarsia.native.ir.nests import Loops, Nest
from intarsia.native.ir.values import Buffer, Read, reads

FIRST, COUNT = symbol("first"), symbol("count")
_CHUNK_BYTES = 2**18
# Weights beyond this would come from memory again for each chunk.
_SHARED_BYTES = 2**19


@dataclass
class Group:
    """Nests by their number. With an `extent`, they run over `count` steps of it from `first` on.

    Each thread has its own of the `private` buffers, with so many elements.
    """

    nests: dict[int, Nest]
    extent: Size | None = None
    chunk: int = 1
    private: Mapping[Buffer, Size] = field(default_factory=dict)


def groups_of(loops: Loops, tunings: Sequence[Tuning], threads: int) -> list[Group]:
    runs: list[tuple[list[int], list[Size]]] = []
    for number, nest in enumerate(loops.nests):
        members, extents = runs[-1] if runs else ([], [])
        nests, joins = [*(loops.nests[member] for member in members), nest], tunings[number].joins
        extents = [] if joins is False else [size for size in extents if _can_share(nests, size)]
        if joins is None:
            extents = [size for size in extents if _pays(nests, size, loops, threads)]
        if extents:
            runs[-1] = [*members, number], extents
        else:
            prefixes = (product(nest.shape[: axis + 1]) for axis in range(nest.kept))
            runs.append(([number], [size for size in dict.fromkeys(prefixes) if loops.typical(size) > 1]))
    return [
        _chunked(loops, members, extents[-1], tunings[members[0]].chunk, threads)
        if len(members) > 1
        else Group({members[0]: loops.nests[members[0]]})
        for members, extents in runs
    ]


def _leading(nest: Nest, extent: Size) -> Nest | None:
    """With `extent` as its first axis."""
    for axis in range(nest.kept):
        if (rest := quotient(product(nest.shape[: axis + 1]), extent)) is not None:
            whole = nest.whole.reshape((extent, rest, *nest.shape[axis + 1 :]))
            return nest.moved(whole, nest.kept - axis + 1) if whole else None
    return None


def _handed_on(nests: Sequence[Nest]) -> set[Buffer]:
    users = Counter(buffer for nest in nests for buffer in nest.buffers)
    return {nest.buffer for nest in nests if users[nest.buffer] > 1}


def _can_share(nests: Sequence[Nest], extent: Size) -> bool:
    """Whether each step of the axis has its own slab of every buffer that one nest hands to another."""
    handed_on = _handed_on(nests)
    for nest in nests:
        if not (split := _leading(nest, extent)):
            return False
        slabs = [read for read in reads(split.whole.term) if read.buffer in handed_on]
        if not all(read.buffer and read.strides[0] * extent == read.buffer.numel for read in slabs):
            return False
    return True


def _pays(nests: Sequence[Nest], extent: Size, loops: Loops, threads: int) -> bool:
    steps = loops.typical(extent)
    if steps < 4 * threads and steps % threads:
        return False
    for nest in nests:
        split = _leading(nest, extent)
        assert split is not None
        # With many rows in each step, the weights are used often enough anyway.
        rows = loops.typical(product(split.shape[1 : split.kept - 1]))
        shared = [read.buffer for read in reads(split.body) if read.strides[0] == 0] if split.body else []
        is_large = any(buffer and 4 * loops.typical(buffer.numel) > _SHARED_BYTES for buffer in shared)
        if is_large and rows < 24 and not split.span:
            return False
    return True


def _chunked(loops: Loops, members: Sequence[int], extent: Size, scale: float, threads: int) -> Group:
    nests = [loops.nests[number] for number in members]
    others = (nest for number, nest in enumerate(loops.nests) if number not in members)
    private = _handed_on(nests).difference(loops.outputs, *(nest.buffers for nest in others))
    steps, touched = loops.typical(extent), {buffer for nest in nests for buffer in nest.buffers}
    sizes = sorted(loops.typical(buffer.numel) * buffer.dtype.itemsize for buffer in touched)
    chunk = min(_CHUNK_BYTES * steps // max(sum(sizes[-2:]), 1), -(-steps // (2 * threads)))
    # A product wants whole tiles of rows.
    has_product = any(len({read.buffer for read in reads(nest.body)}) > 1 for nest in nests if nest.body)
    if has_product and all(loops.typical(product(nest.shape[: nest.kept - 1])) <= steps for nest in nests):
        chunk = max(chunk, min(12, steps // threads))
    chunk = max(int(chunk * scale), 1)
    chunk -= chunk % 12 if chunk > 12 else 0

    def move(read: Read) -> Read:
        return read if read.buffer in private else replace(read, offset=read.offset + FIRST * read.strides[0])

    parts = {}
    for number, nest in zip(members, nests, strict=True):
        split = _leading(nest, extent)
        assert split is not None
        shape = (COUNT if chunk > 1 else 1, *split.shape[1:])
        parts[number] = split.moved(split.whole.restride(shape, move), split.kept)
    used = dict.fromkeys(nest.buffer for nest in nests if nest.buffer in private)
    slabs = {buffer: chunk * (quotient(buffer.numel, extent) or buffer.numel) for buffer in used}
    return Group(parts, extent, chunk, slabs)
