"""Operators that give a copy of a tensor with some of its places updated.

Each is the reverse of a lookup or a view, which finds the places in the copy and checks their indices.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from intarsia.graph.sizes import Size, product, quotient
from intarsia.native.codegen.functions import COMBINE
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.nests import spread_axis, varies
from intarsia.native.ir.values import BOOL, Value, dense_strides
from intarsia.native.ops import views
from intarsia.native.ops.context import Context, Rule, named, require
from intarsia.native.ops.lookups import MASKS, gathered, indexed, selected, with_dimensions
from intarsia.native.ops.pointwise import as_result, choose, number

Places = Callable[[Value], Value]
"""From a tensor to the lookup of its places that are updated."""
_FOLDS = {
    **dict.fromkeys(["sum", "add", "mean"], "sum"),
    **dict.fromkeys(["prod", "multiply"], "product"),
    "amax": "max",
    "amin": "min",
}


def _filled(shape: tuple[Size, ...], value: Any, dtype: torch.dtype) -> Value:
    return Value(shape, number(value, dtype))


def _identity(fold: str, dtype: torch.dtype) -> float:
    if fold in ("sum", "product") or dtype == BOOL:
        return fold in ("product", "min")
    if dtype.is_floating_point:
        return -math.inf if fold == "max" else math.inf
    return torch.iinfo(dtype).min if fold == "max" else torch.iinfo(dtype).max


def _updated(c: Context, places: Places, source: Value, reduce: str | None) -> Value:
    """With no `reduce`, the last update of a place stays."""
    b, dtype = c.builder, c.result.dtype
    require(reduce is None or reduce in _FOLDS, "it has no such reduction")
    result, includes_self = b.store(with_dimensions(c["self"])), c["include_self"] is not False
    template = "{1}" if reduce is None else COMBINE[_FOLDS[reduce]]
    if reduce and not includes_self:
        b.scatter(places(result), "{1}", _filled((), _identity(_FOLDS[reduce], dtype), dtype))
    b.scatter(places(result), f"({template}) != 0" if dtype == BOOL else template, source)
    if reduce == "mean":
        counts = b.store(_filled(result.shape, includes_self, torch.int64))
        b.scatter(places(counts), "{0} + {1}", _filled((), 1, torch.int64))
        template = "{0} / {1}" if dtype.is_floating_point else "integer_floor_quotient({0}, {1}, &bad)"
        divisors = b.formula("{0} + ({0} == 0)", counts, dtype=torch.int64)
        result = b.formula(template, result, divisors, dtype=dtype)
    return b.reshape(result, c.result.shape)


def _reduction(c: Context) -> str | None:
    return "sum" if c.node.kind.endswith("_add") or c["accumulate"] else c["reduce"]


def _scatter(c: Context) -> Value:
    index = with_dimensions(c["index"])
    if 0 in index.shape:
        return c["self"]
    axis = c.axis("dim", len(index.shape))
    if c["src"] is None:
        source = _filled((), c["value"], c.result.dtype)
    else:
        source = with_dimensions(c["src"])
        require(len(source.shape) == len(index.shape), "it needs an index of the source's rank")
        source = Value(index.shape, views.whole(c.builder, source).term)
    return _updated(c, lambda table: gathered(c.builder, table, axis, index), source, _reduction(c))


def _along_index(c: Context) -> Value:
    b, source = c.builder, with_dimensions(c["source"])
    axis = c.axis("dim", len(source.shape))
    if c["alpha"] not in (None, 1):
        scaled = "{0} && {1}" if source.dtype == BOOL else "{0} * {1}"
        source = b.formula(scaled, source, _filled((), c["alpha"], source.dtype), dtype=source.dtype)
    return _updated(c, lambda table: selected(b, table, axis, c["index"]), source, _reduction(c))


def _index_put(c: Context) -> Value:
    given = [(axis, index) for axis, index in enumerate(c["indices"]) if index is not None]
    if not any(index.dtype in MASKS for _, index in given):
        return _updated(c, lambda table: indexed(c.builder, table, c["indices"]), _values(c), _reduction(c))
    require(len(given) == 1, "beside other indices, it needs the values of a mask to know what it selects")
    return _put_by_mask(c, *given[0])


def _values(c: Context) -> Value:
    """PyTorch ignores their leading dimensions of size 1."""
    shape = c["values"].shape
    first = next((axis for axis, size in enumerate(shape) if size != 1), len(shape))
    return c["values"].arrange(range(first, len(shape)))


def _insist(b: NestBuilder, template: str, *operands: Value) -> None:
    """A call raises `IndexError` unless the condition holds."""
    b.store(b.formula(f"checked(!({template}), 1, 0, &bad)", *operands, dtype=torch.int64))


def _ranks(b: NestBuilder, mask: Value) -> tuple[Value, Value]:
    """For each element of the mask, how many are set up to and with it. And how many are in all."""
    flat = b.reshape(mask, (product(mask.shape),)).to(torch.int64)
    return b.reshape(b.scan("sum", flat, 0), mask.shape), b.fold("sum", flat, [0])


def _put_by_mask(c: Context, first: int, mask: Value) -> Value:
    b, rank, mask = c.builder, len(c.result.shape), c.builder.settle(mask.to(BOOL))
    after, values = rank - first - len(mask.shape), _values(c)
    missing = first + 1 + after - len(values.shape)
    require(min(missing, after) >= 0, "its values don't match its mask")
    values = values.arrange([*[None] * missing, *range(len(values.shape))])
    if values.shape[first] == 1:
        values = values.arrange(
            [*range(first), *[None] * len(mask.shape), *range(first + 1, first + 1 + after)]
        )
    else:
        (ranks, total), count = _ranks(b, mask), _filled((), values.shape[first], torch.int64)
        _insist(b, "{0} == {1} || {1} == 1", total, count)
        if values.shape[first] == 0:
            return c["self"]
        places = b.formula("{0} && {2} > 1 ? {1} - 1 : 0", mask, ranks, count, dtype=torch.int64)
        values = indexed(b, values, [*[None] * first, places])
    if c["accumulate"]:
        template = "{0} || {1}" if values.dtype == BOOL else "{0} + {1}"
        values = b.formula(template, c["self"], values, dtype=values.dtype)
    return choose(c, mask.arrange([*range(len(mask.shape)), *[None] * after]), values, c["self"])


def _masked_scatter(c: Context) -> Value:
    b, shape, source = c.builder, c.result.shape, c["source"]
    if 0 in shape:
        return as_result(c, 0)
    mask = b.settle(c["mask"]).broadcast(shape)
    # Where the mask is broadcast over the last axes, whole rows move.
    first = max((axis + 1 for axis in range(len(shape)) if varies(mask.term, axis)), default=0)
    count = product(source.shape)
    if (rows := quotient(count, product(shape[first:]))) is None:
        first, rows = len(shape), count
    row, chosen = shape[first:], mask.arrange(range(first))
    ranks, total = _ranks(b, chosen)
    _insist(b, "{0} <= {1}", total, _filled((), rows, torch.int64))
    if rows == 0:
        return as_result(c, c["self"])
    axes = (rows, product(row)), *zip(row, dense_strides(row), strict=True)
    table = spread_axis(b.reshape(b.settle(source), (count,)), 0, 0, *axes)
    places = b.formula("{0} ? {1} - 1 : 0", chosen, ranks, dtype=torch.int64)
    return choose(c, mask, indexed(b, table, [places]), c["self"])


def _repeated_positions(c: Context) -> Value:
    """Each position as often as `repeats` says. A run's end adds one to all that follows."""
    require(c["repeats"] is not None and c["self"] is None, "it has no kernel for this overload")
    b, (length,) = c.builder, c.result.shape
    repeats, wanted = b.settle(c["repeats"].to(torch.int64)), _filled((), length, torch.int64)
    _insist(b, "{0} >= 0", repeats)
    _insist(b, "{0} == {1}", b.fold("sum", repeats, [0]), wanted)
    steps = b.store(_filled((length + 1,), 0, torch.int64))
    b.scatter(selected(b, steps, 0, b.scan("sum", repeats, 0)), "{0} + {1}", _filled((), 1, torch.int64))
    return b.scan("sum", steps.narrow(0, 0, length), 0).to(c.result.dtype)


def _into_view(view: Callable[[Context, Value, tuple[Size, ...]], Value]) -> Rule:
    def lower(c: Context) -> Value:
        source, result = c["src"].to(c.result.dtype), c.builder.store(c["self"])
        c.builder.overwrite(source, view(c, result, source.shape))
        return result

    return lower


RULES = named(
    {
        "scatter scatter_add scatter_reduce": _scatter,
        "index_add index_copy index_reduce": _along_index,
        "index_put": _index_put,
        "masked_scatter": _masked_scatter,
        "repeat_interleave": _repeated_positions,
        "slice_scatter": _into_view(views.sliced),
        "select_scatter": _into_view(views.one_of),
        "diagonal_scatter": _into_view(views.diagonal),
    }
)
