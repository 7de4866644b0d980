"""Rewrites that always pay: dropping unused nests, and computing a formula where its operand is made."""

from collections.abc import Sequence
from dataclasses import replace

from intarsia.graph.sizes import product
from intarsia.native.ir.nests import Nest, Typical
from intarsia.native.ir.values import Apply, Buffer, Lookup, Read, Term, is_dense, terms


def simplify(
    nests: Sequence[Nest], inputs: Sequence[Buffer], outputs: Sequence[Buffer], typical: Typical
) -> list[Nest]:
    needed, live = set(outputs), list[Nest]()
    for nest in reversed(nests):
        if nest.buffer in needed:
            needed.update(nest.buffers)
            live.insert(0, nest)
    users: dict[Buffer, int] = {}
    for buffer in (*outputs, *(buffer for nest in live for buffer in nest.buffers)):
        users[buffer] = users.get(buffer, 0) + 1
    fused: list[Nest] = []
    for nest in live:
        makers = [maker for maker in fused if users[maker.buffer] == 2 and maker.buffer in nest.buffers[1:]]
        for maker in reversed(makers):
            if both := _as_epilogue(maker, nest, typical):
                fused.remove(maker)
                nest = both
                break
        fused.append(nest)
    # Work on weights alone goes first, or it would part nests that can share a loop.
    moving = set(inputs)
    for nest in fused:
        if moving.intersection(nest.buffers):
            moving.add(nest.buffer)
    return sorted(fused, key=lambda nest: nest.buffer in moving)


def _as_epilogue(maker: Nest, user: Nest, typical: Typical) -> Nest | None:
    """One nest for both, if the user is a formula that reads each of the maker's results once."""
    taken = {read for read in user.sources if read.buffer is maker.buffer}
    if (
        user.body
        or maker.is_scan
        or len(taken) != 1
        or any(isinstance(t, Lookup) for t in terms(user.result))
    ):
        return None
    (read,) = taken
    order = sorted(range(user.kept), key=lambda axis: -typical(read.strides[axis]))
    made = maker.shape[: maker.kept]
    for shape, strides in (
        (tuple(user.shape[axis] for axis in order), tuple(read.strides[axis] for axis in order)),
        (made, maker.place.strides[: maker.kept]),
    ):
        if product(shape) != maker.buffer.numel or not is_dense(shape, strides):
            return None
    if (whole := user.whole.arrange(order).reshape(made)) is None:
        return None
    moved = user.moved(whole.arrange([*range(maker.kept), *[None] * (len(maker.shape) - maker.kept)]), 0)
    return replace(maker, place=moved.place, result=_with(moved.result, maker.buffer, maker.result))


def _with(term: Term, buffer: Buffer, instead: Term) -> Term:
    if isinstance(term, Apply):
        return replace(term, operands=tuple(_with(operand, buffer, instead) for operand in term.operands))
    return instead if isinstance(term, Read) and term.buffer is buffer else term
