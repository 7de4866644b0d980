"""Mixtures of experts: rows that are sorted by their expert, each multiplied by that expert's matrix."""

from dataclasses import replace

import torch

from intarsia.graph.ir import Envelope
from intarsia.graph.precisions import FP32
from intarsia.graph.sizes import product
from intarsia.native import abi
from intarsia.native.ir.nests import positions
from intarsia.native.ir.steps import Blocking, Pointer, Weights
from intarsia.native.ir.values import Value
from intarsia.native.ops.context import Context, constant, named, require
from intarsia.native.ops.products import padded_bias, stage_fields

_MOST_BINS = 1024


def _grouped_product(c: Context) -> Value:
    builder, x, stack, ends = c.builder, c.floats("self"), constant(c.floats("mat2")), c["offs"]
    require(builder.has_kernels, "it has no loops for this operator")
    require(stack is not None and stack.dim() == 3 and stack.numel(), "it needs a constant stack of matrices")
    assert stack is not None
    count, depth, columns = stack.shape
    fits = x.shape[1:] == (depth,) and ends and (ends.shape, ends.dtype) == ((count,), torch.int32)
    require(fits and c["bias"] is None, "it groups only the rows of one matrix")
    blocking, rows = Blocking.of(depth, FP32, builder.target), x.shape[0]
    weights = Weights(stack.permute(2, 0, 1), replace(blocking, groups=count), stacked=True)
    stage, staged = stage_fields(
        builder, replace(weights, blocking=blocking), Envelope(), rows, builder.rows(x)
    )
    builder.call("stage", staged, **stage)
    out, result = builder.new((rows, columns))
    linear = abi.struct(
        "Linear",
        next=0,
        input=abi.struct("Stage", **stage),
        rows=rows,
        taps=1,
        sources=0,
        columns=columns,
        weights=weights,
        bias=padded_bias(builder, None, count * columns, count),
        out=Pointer(out),
        out_row=columns,
        out_group=0,
        epilogue=0,
    )
    step = builder.call("experts", [out], ends=builder.rows(ends).pointer, experts=count, linear=linear)
    builder.offer_epilogue(step, out, columns)
    return result


def _histogram(c: Context) -> Value:
    """How transformers counts each expert's rows. Every bin looks at every value."""
    b, x, bins, low, high = c.builder, c.floats("self"), c["bins"], c["min"], c["max"]
    require(isinstance(bins, int) and bins <= _MOST_BINS, f"it counts in at most {_MOST_BINS} bins")
    require(all(isinstance(end, int | float) for end in (low, high)) and low < high, "it needs a fixed range")
    x = b.reshape(x, (1, product(x.shape)))
    place = b.formula("floorf(({0} - {1}) * {3} / ({2} - {1}))", x, low, high, bins)
    place = b.formula(
        "{0} >= {1} && {0} <= {2} ? ({3} < {4} ? {3} : {4}) : -1", x, low, high, place, bins - 1
    )
    return b.fold("sum", b.formula("{0} == (int32_t){1}", place, positions((bins, 1), 0)), [1]).arrange([0])


RULES = named({"_grouped_mm": _grouped_product, "histc": _histogram})
