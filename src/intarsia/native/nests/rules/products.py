"""Matrix products, attention and embedding bags."""

import math
from typing import Any

import torch

from intarsia.graph.sizes import quotient
from intarsia.native.codegen.nest_builder import NestBuilder, nests_of, positions
from intarsia.native.ir.nests import spread_axis
from intarsia.native.ir.values import Lookup, Number, Read, Value
from intarsia.native.ops.context import Context, Rule, named, require
from intarsia.native.ops.pointwise import BOOL, FLOAT, cast

_SUM, _MEAN, _MAX = range(3)


def multiply(b: NestBuilder, left: Value, right: Value) -> Value:
    """As `torch.matmul` of matrices."""
    require(left.dtype == right.dtype == FLOAT, f"it has no matrix product for {left.dtype}")
    left, right = (
        b.settle(own).arrange([*range(len(own.shape) - 2), *(n and len(own.shape) + n for n in order)])
        for own, order in ((left, (-2, None, -1)), (right, (None, -1, -2)))
    )
    pairs = b.formula("{0} * {1}", left, right)
    rank = len(pairs.shape) - 1
    return b.fold("sum", pairs, [rank]).arrange(range(rank))


def _transposed(value: Value) -> Value:
    rank = len(value.shape)
    return value.arrange([*range(rank - 2), rank - 1, rank - 2]) if rank > 1 else value


def _product(c: Context, left: Value, right: Value) -> Value:
    left = left if len(left.shape) > 1 else left.arrange([None, 0])
    right = right if len(right.shape) > 1 else right.arrange([0, None])
    return c.builder.reshape(multiply(nests_of(c), left, right), c.result.shape)


def _linear(c: Context) -> Value:
    result = _product(c, c["input"], _transposed(c["weight"]))
    return nests_of(c).formula("{0} + {1}", result, c["bias"]) if c["bias"] else result


def _adding(left: str, right: str) -> Rule:
    # With beta at zero, PyTorch doesn't read the addend, which may hold NaN.
    return lambda c: nests_of(c).formula(
        "{0} * {1} + {2} * {3}",
        _product(c, c[left], c[right]),
        c["alpha"],
        c["beta"] and c["self"],
        c["beta"],
    )


def _attention(c: Context) -> Value:
    b, query, key, values, mask = nests_of(c), c.floats("query"), c["key"], c["value"], c["attn_mask"]
    require(not c["dropout_p"], "it has no dropout")
    if c["enable_gqa"]:
        shared = query.shape[-3] // key.shape[-3]
        key, values = (
            b.reshape(
                spread_axis(b.settle(own), len(own.shape) - 3, 0, (own.shape[-3], 1), (shared, 0)),
                (*own.shape[:-3], query.shape[-3], *own.shape[-2:]),
            )
            for own in (key, values)
        )
    scale = b.formula("1 / sqrtf({0})", query.shape[-1]) if c["scale"] is None else c["scale"]
    scores = b.formula("{0} * {1}", multiply(b, query, _transposed(key)), scale)
    last = len(scores.shape) - 1
    if c["is_causal"]:
        later = (positions(scores.shape, axis) for axis in (last, last - 1))
        scores = b.formula("(int32_t){1} > (int32_t){2} ? -INFINITY : {0}", scores, *later)
    if mask:
        scores = b.formula("{0} + ({1} ? 0 : -INFINITY)" if mask.dtype == BOOL else "{0} + {1}", scores, mask)
    # A row that is masked whole gives zeros.
    top = b.formula("{0} == -INFINITY ? 0 : {0}", b.fold("max", scores := b.store(scores), [last]))
    odds = b.store(b.formula("exponential({0} - {1})", scores, top))
    share = b.formula("{0} == 0 ? 0 : 1 / {0}", b.fold("sum", odds, [last]))
    return b.formula("{0} * {1}", multiply(b, odds, values), share)


def _embedding_bag(c: Context) -> Value:
    b, table, mode = nests_of(c), c.builder.stored(c.floats("weight")), c["mode"]
    (bags, width), (count,) = c.result.shape, c["indices"].shape
    rows, span = _bags(b, c["offsets"], bags, count, c["include_last_offset"])

    def by_bag(flat: Value) -> Value:
        return spread_axis(flat, 0, 0, *rows).broadcast((bags, width, rows[2][0]))

    indices = by_bag(c["indices"])
    entry = Read(table.buffer, table.offset, (0, table.strides[1], 0))
    found = Value(indices.shape, Lookup(entry, (indices.term,), ((table.shape[0], table.strides[0]),), False))
    if c["per_sample_weights"]:
        found = b.formula("{0} * {1}", found, by_bag(c["per_sample_weights"]))
    sizes = b.formula("{1} - {0}", *span) if span else rows[2][0]
    if c["padding_idx"] >= 0:
        counts = b.formula("{0} != {1}", indices, Value((), Number(c["padding_idx"], torch.int64)))
        found = b.formula("{0} ? {1} : {2}", counts, found, -math.inf if mode == _MAX else 0)
        sizes = b.fold("sum", counts.narrow(1, 0, 1), [2], span=span)
    result = b.fold("max" if mode == _MAX else "sum", found, [2], span=span)
    if mode != _SUM:
        result = b.formula("{1} > 0 ? {0} / {1} : 0" if mode == _MEAN else "{1} > 0 ? {0} : 0", result, sizes)
    return result.arrange([0, 1])


def _bags(b: NestBuilder, offsets: Value, bags: Any, count: Any, has_end: bool) -> tuple[Any, list[Value]]:
    """How the flat indices spread over bags, columns and members, and the ends of unequal bags."""
    step = offsets.term
    if (
        isinstance(step, Read)
        and not step.buffer
        and step.offset == 0
        and quotient(count, bags) == step.strides[0]
    ):
        return [(bags, step.strides[0]), (1, 0), (step.strides[0], 1)], []
    offsets = Value(offsets.shape, cast(offsets.term, torch.int64))
    if not has_end:
        whole = b.new((bags + 1,), torch.int64)[1]
        b.write(offsets, whole.narrow(0, 0, bags))
        b.write(Value((1,), Number(count, torch.int64)), whole.narrow(0, bags, 1))
        offsets = whole
    ends = [offsets.narrow(0, start, bags).arrange([0, None, None]) for start in (0, 1)]
    return [(bags, 0), (1, 0), (count, 1)], ends


RULES = named(
    {
        "linear": _linear,
        "matmul": lambda c: _product(c, c["self"], c["other"]),
        "mm bmm": lambda c: _product(c, c["self"], c["mat2"]),
        "dot": lambda c: _product(c, c["self"], c["tensor"]),
        "addmm": _adding("mat1", "mat2"),
        "baddbmm": _adding("batch1", "batch2"),
        "scaled_dot_product_attention": _attention,
        "_embedding_bag _embedding_bag_forward_only": _embedding_bag,
    }
)
