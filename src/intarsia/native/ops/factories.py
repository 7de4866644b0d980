"""Tensors that are made from numbers and sizes. They are formulas too, and take no memory."""

from typing import Any

import torch

from intarsia.native.ir.nests import positions
from intarsia.native.ir.values import BOOL, DOUBLE, FLOAT, Apply, Read, Value
from intarsia.native.ops.context import Context, named, require
from intarsia.native.ops.pointwise import as_result, operand


def _stepping(c: Context, template: str, dtype: torch.dtype, *numbers: Any) -> Value:
    """The template over each element's position and then these numbers, computed in `dtype`."""
    operands = tuple(operand(c, argument, dtype) for argument in (positions(c.result.shape, 0), *numbers))
    return Value(c.result.shape, Apply(template, operands, dtype)).to(c.result.dtype)


def _widest(c: Context) -> torch.dtype:
    return DOUBLE if DOUBLE in c.builder.dtypes else FLOAT


def _arange(c: Context) -> Value:
    start, step = c["start"] or 0, c["step"] or 1
    if isinstance(start, float) or isinstance(step, float):
        # For an integer result, PyTorch truncates both before it counts.
        dtype = _widest(c) if c.result.dtype.is_floating_point else torch.int64
        return _stepping(c, "{1} + {0} * {2}", dtype, start, step)
    return Value(c.result.shape, Read(None, start, (step,))).to(c.result.dtype)


def _linspace(c: Context) -> Value:
    """Each half counts from its own end, so that both ends are exact."""
    dtype = c.result.dtype
    require(dtype.is_floating_point, "it spaces only floats")
    step = _stepping(c, "({2} - {1}) / ({3} > 1 ? {3} - 1 : 1)", dtype, c["start"], c["end"], c["steps"])
    template = "2 * {0} + 1 < {3} || {3} == 1 ? {1} + {4} * {0} : {2} - {4} * ({3} - 1 - {0})"
    return _stepping(c, template, dtype, c["start"], c["end"], c["steps"], step)


def _eye(c: Context) -> Value:
    return Value(c.result.shape, Apply("{0} == 0", (Read(None, 0, (1, -1)),), BOOL)).to(c.result.dtype)


RULES = named(
    {
        "zeros zeros_like new_zeros": lambda c: as_result(c, 0),
        "empty empty_like empty_permuted empty_strided new_empty": lambda c: as_result(c, 0),
        "ones ones_like new_ones": lambda c: as_result(c, 1),
        "full full_like new_full": lambda c: as_result(c, c["fill_value"]),
        "fill": lambda c: as_result(c, c["value"]),
        "scalar_tensor": lambda c: as_result(c, c["s"]),
        "arange": _arange,
        "linspace": _linspace,
        "eye": _eye,
    }
)
