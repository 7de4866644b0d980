"""Sorting and selection. Values of any dtype become integer keys, whose order a kernel finds."""

import torch

from intarsia.graph.sizes import Size, call
from intarsia.native import abi
from intarsia.native.ir.steps import Fields, Pointer
from intarsia.native.ir.values import DOUBLE, FLOAT, INTEGERS, Buffer, Value, with_item
from intarsia.native.ops.context import Context, named, require
from intarsia.native.ops.lookups import gathered, with_dimensions
from intarsia.native.ops.reductions import last_swapped_with

_ORDINALS = {FLOAT: "ordinal_of_float({0})", DOUBLE: "ordinal_of_double({0})"}
# A task has scratch memory of its own, and should have some hundreds of keys.
_MOST_TASKS, _TASK_KEYS = 64, 512
# From this length on, PyTorch has a radix sort for a vector of integers.
_SORTED_BY_DIGITS = 2**15


def _stability(c: Context, width: Size) -> Size:
    """Above zero where ties keep their order."""
    if c["stable"] or (c.node.kind == "aten.sort" and not c.is_used(1)):
        return 1
    by_digits = c["self"].dtype in INTEGERS and len(c["self"].shape) == 1 and not c["descending"]
    return width // _SORTED_BY_DIGITS if by_digits else 0


def _ranked(c: Context, descending: bool, count: Size | None = None) -> list[Value]:
    """The values in order along `dim`, and their positions. With a `count`, only the first so many."""
    b, source = c.builder, c["self"]
    require(b.has_kernels, "it has no schedules for sorting")
    value = b.settle(with_dimensions(source))
    last, axis = len(value.shape) - 1, c.axis("dim", len(value.shape))
    swap = last_swapped_with(axis, last + 1)
    template = f"{'~' if descending else ''}(i64){_ORDINALS.get(value.dtype, '{0}')}"
    keys = b.rows(b.formula(template, value.arrange(swap), dtype=torch.int64))
    rows, width = keys.shape
    shape = with_item(value.arrange(swap).shape, last, width if count is None else count)
    out, order = b.new(shape, torch.int64)
    tasks = call("min", call("min", rows, rows * width // _TASK_KEYS + 1), _MOST_TASKS)
    scratch = Buffer(torch.int64, 4 * tasks * width)
    r = abi.struct(
        "IntegerRows",
        x=keys.pointer,
        x_row=keys.strides[0],
        rows=rows,
        width=width,
        out=b.stored(order).pointer,
    )
    fields: Fields = {"r": r, "stable": _stability(c, width), "tasks": tasks, "scratch": Pointer(scratch)}
    if count is None:
        b.call("sort_keys", [out, scratch], **fields)
    else:
        b.require_positive(width - count + 1)
        b.call(
            "least_keys",
            [out, scratch],
            all=abi.struct("SortKeys", **fields),
            count=count,
            sorted=int(c["sorted"]),
        )
    results = gathered(b, value, axis, order := order.arrange(swap)), order
    return [result if source.shape else result.arrange([]) for result in results]


RULES = named(
    {
        "sort": lambda c: _ranked(c, c["descending"]),
        "argsort": lambda c: _ranked(c, c["descending"])[1],
        "topk": lambda c: _ranked(c, c["largest"], c["k"] if c["self"].shape else 1),
    }
)
