"""Linear layers and batched matrix products."""

from dataclasses import replace

import torch

from intarsia.graph.balances import may_rotate
from intarsia.graph.ir import Envelope
from intarsia.graph.narrow import ROTATED
from intarsia.graph.operators import VIEWS, aten
from intarsia.graph.sizes import Size, product
from intarsia.native import abi
from intarsia.native.codegen.builder import Builder, Stored
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.steps import Argument, Blocking, Fields, Format, Pointer, Weights
from intarsia.native.ir.values import FLOAT, Buffer, Value
from intarsia.native.memory import round_up
from intarsia.native.ops.context import Context, constant, named, require
from intarsia.native.ops.pointwise import apply

_RELUS, _KEEP_ZEROS = aten("relu relu6"), VIEWS | aten("clone contiguous dropout")
_LOWER_BOUNDS = {"aten.hardtanh": "min_val", "aten.clamp": "min", "aten.clamp_min": "min"}


def stage_fields(
    builder: Builder,
    weights: Weights,
    envelope: Envelope,
    rows: Size,
    x: Stored | None,
    is_marked: bool = False,
) -> tuple[Fields, list[Buffer]]:
    """The fields of the `Stage` for these weights' input, and the buffers that it fills."""
    blocking, balance = weights.blocking, weights.balance
    require(balance is None or balance.shape == (blocking.depth,), "its balance doesn't match its weights")
    blocks = (rows + 1) * blocking.groups * blocking.blocks
    # Each block has a scale, and room for an extent.
    staged = [Buffer(torch.int32, blocks * blocking.input_words), Buffer(FLOAT, 4 * blocks)]
    stage: Fields = {
        "blocking": abi.struct("Blocking", **vars(blocking)),
        "rows": rows,
        "x": x.pointer if x else 0,
        "x_row": x.strides[0] if x else 0,
        "balance": 0 if balance is None else builder.constant(balance),
        "rotates": int(weights.rotates),
        "envelope": abi.struct("Envelope", **envelope._asdict()),
        "words": Pointer(staged[0]),
        "scales": Pointer(staged[1]),
        "marks": 0,
    }
    if is_marked:
        staged.append(Buffer(torch.int64, 2 * blocks))
        stage["marks"] = Pointer(staged[-1])
    return stage, staged


def has_zeros(c: Context, name: str) -> bool:
    """Whether this value of the region comes from a ReLU."""
    while (maker := c.region.makers.get(name)) and maker.kind in _KEEP_ZEROS:
        name = maker.inputs[0]
    if maker is None or maker.kind not in _LOWER_BOUNDS:
        return maker is not None and maker.kind in _RELUS
    return maker[_LOWER_BOUNDS[maker.kind]] == 0


def _may_skip(builder: Builder, weights: Weights) -> bool:
    """Short blocks don't repay `sparse.c`'s counting, and four bytes are seldom all zero."""
    blocking = weights.blocking
    return builder.target.is_x86 and blocking.format != Format.INT8 and blocking.input_words >= 64


def padded_bias(builder: Builder, bias: torch.Tensor | None, columns: int, groups: int = 1) -> Pointer:
    padded = torch.zeros(groups, round_up(columns // groups, builder.target.panel), dtype=FLOAT, device="cpu")
    padded[:, : columns // groups] = 0 if bias is None else bias.reshape(groups, -1)
    return builder.constant(padded)


def multiply_staged(
    builder: Builder,
    x: Stored,
    weights: Weights,
    envelope: Envelope,
    bias: torch.Tensor | None,
    rows: Size,
    sources: Argument = 0,
    is_sparse: bool = False,
) -> Value:
    """Stage the input, once for all its readers, and multiply it. Gives [rows, columns]."""
    (columns, taps, _), groups = weights.matrix.shape, weights.blocking.groups
    balance = weights.balance is not None and weights.balance.numpy().tobytes()
    key = x, weights.blocking, envelope, balance, weights.rotates
    if key not in builder.shared:
        builder.shared[key], staged = stage_fields(
            builder, weights, envelope, x.shape[0], x, is_sparse and _may_skip(builder, weights)
        )
        builder.stage(x, weights.blocking.depth, staged, builder.shared[key])
    out, result = builder.new((rows, columns))
    step = builder.call(
        "linear",
        [out],
        next=0,
        input=abi.struct("Stage", **builder.shared[key]),
        rows=rows,
        taps=taps,
        sources=sources,
        columns=columns // groups,
        weights=weights,
        bias=padded_bias(builder, bias, columns, groups),
        out=Pointer(out),
        out_row=columns,
        out_group=columns // groups,
        epilogue=0,
    )
    builder.offer_epilogue(step, out, columns)
    if groups == 1:
        builder.offer_rounding(step, out, columns)
    return result


def _rotating(weights: Weights) -> Weights:
    """Its balance gains the signs of a bent function, or else a mean would gather in one channel."""
    assert weights.balance is not None
    signs = weights.balance.new_tensor([(-1) ** (n & n >> 3).bit_count() for n in range(ROTATED)])
    balance = (weights.balance.view(-1, ROTATED) * signs).flatten()
    blocking = replace(weights.blocking, block_size=round_up(weights.blocking.block_size, ROTATED))
    return replace(weights, blocking=blocking, balance=balance, rotates=True)


def _linear(c: Context, x: Value, matrix: torch.Tensor, bias: torch.Tensor | None, weight: str) -> Value:
    builder, (columns, depth), balance = c.builder, matrix.shape, c.balance(weight)
    require(x.shape[-1] == depth, "its input doesn't match its weights")
    weights = Weights(matrix[:, None], Blocking.of(depth, c.precision, builder.target), balance=balance)
    exponents = c.region.balances.get(c.node[weight].name)
    if weights.blocking.format == Format.INT8 and may_rotate(exponents, depth):
        weights = _rotating(weights)
    rows = builder.rows(x)
    is_sparse = any(has_zeros(c, name) for name in c.node.inputs)
    result = multiply_staged(builder, rows, weights, c.envelope(weight), bias, rows.shape[0], 0, is_sparse)
    return builder.reshape(result, (*x.shape[:-1], columns))


def _is_one_for_each_head(x: Value, stack: torch.Tensor) -> bool:
    """Whether [..., head, row, depth] meets a matrix for each head, as for relative positions."""
    if not 3 <= stack.dim() <= len(x.shape) or not stack.numel() or product(stack.shape[:-3]) != 1:
        return False
    return (x.shape[-3], x.shape[-1]) == stack.shape[-3:-1]


def _linear_by_head(c: Context, x: Value, stack: torch.Tensor, weight: str) -> Value:
    if stack.stride(0) == 0:
        return _linear(c, x, stack[0].T, None, weight)
    builder, (heads, depth, columns), rank = c.builder, stack.shape, len(x.shape)
    swap = [*range(rank - 3), rank - 2, rank - 3, rank - 1]
    x = x.arrange(swap)
    rows = builder.rows(x, 2)
    weights = Weights(stack.mT.reshape(-1, 1, depth), Blocking.of(depth, c.precision, builder.target, heads))
    result = multiply_staged(builder, rows, weights, c.envelope(weight), None, rows.shape[0])
    return builder.reshape(result, (*x.shape[:-1], columns)).arrange(swap)


def strided(builder: Builder, value: Value) -> list[Argument]:
    """The `Strided` struct of a matrix, or of a batch of them."""
    *batch, rows, columns = value.shape
    found = builder.stored(
        builder.reshape(builder.settle(value), (product(batch[:-1]), product(batch[-1:]), rows, columns))
    )
    return found.struct


def _multiply(c: Context, a: Value, b: Value, weight: str, bias: Value | None = None) -> Value:
    """`a @ b + bias`, with the broadcasting of `torch.matmul`. `weight` is the argument that gave `b`."""
    builder = c.builder
    if not builder.has_kernels:
        result = _product_nest(c, a, b)
        return result if bias is None else builder.formula("{0} + {1}", result, bias)
    require(a.dtype == b.dtype == FLOAT, f"it has no matrix product for {a.dtype}")
    matrix, vector = constant(b), constant(bias)
    if matrix is not None and matrix.dim() == 2 and matrix.numel():
        if vector is not None and vector.shape == matrix.shape[1:]:
            return _linear(c, a, matrix.T, vector, weight)
        result = _linear(c, a, matrix.T, None, weight)
    elif matrix is not None and _is_one_for_each_head(a, matrix):
        result = _linear_by_head(c, a, matrix.flatten(0, -3), weight)
    else:
        batch = c.result.shape[: len(c.result.shape) - (len(a.shape) > 1) - (len(b.shape) > 1)]
        a = builder.settle(a if len(a.shape) > 1 else a.arrange([None, 0]))
        b = builder.settle(b if len(b.shape) > 1 else b.arrange([0, None]))
        (rows, depth), columns = a.shape[-2:], b.shape[-1]
        out, result = builder.new((*batch, rows, columns))
        builder.call(
            "matmul",
            [out],
            a=strided(builder, a.broadcast((*batch, rows, depth))),
            b=strided(
                builder, Value((*b.shape[:-2], depth, columns), b.term).broadcast((*batch, depth, columns))
            ),
            out=strided(builder, result),
            outers=product(batch[:-1]),
            inners=product(batch[-1:]),
            rows=rows,
            depth=depth,
            columns=columns,
        )
        result = builder.reshape(result, c.result.shape)
    return result if bias is None else apply(c, "{0} + {1}", result, bias)


def multiply(b: NestBuilder, left: Value, right: Value) -> Value:
    """As `torch.matmul` of matrices, in a nest."""
    require(left.dtype == right.dtype == FLOAT, f"it has no matrix product for {left.dtype}")
    left, right = (
        b.settle(factor).arrange(
            [*range(len(factor.shape) - 2), *(n and len(factor.shape) + n for n in order)]
        )
        for factor, order in ((left, (-2, None, -1)), (right, (None, -1, -2)))
    )
    pairs = b.formula("{0} * {1}", left, right)
    rank = len(pairs.shape) - 1
    return b.fold("sum", pairs, [rank]).arrange(range(rank))


def _product_nest(c: Context, left: Value, right: Value) -> Value:
    left = left if len(left.shape) > 1 else left.arrange([None, 0])
    right = right if len(right.shape) > 1 else right.arrange([0, None])
    return c.builder.reshape(multiply(c.builder, left, right), c.result.shape)


def _linear_layer(c: Context) -> Value:
    weight = c["weight"]
    return _multiply(c, c["input"], weight.arrange(range(len(weight.shape))[::-1]), "weight", c["bias"])


def _add_product(left: str, right: str, c: Context) -> Value:
    if c["alpha"] == 1 and c["beta"] == 1:
        return _multiply(c, c[left], c[right], right, c["self"])
    result = _multiply(c, c[left], c[right], right)
    # With beta at zero, PyTorch doesn't read the addend, which may hold NaN.
    return apply(c, "{0} * {1} + {2} * {3}", result, c["alpha"], c["self"] if c["beta"] else 0, c["beta"])


RULES = named(
    {
        "linear": _linear_layer,
        "matmul": lambda c: _multiply(c, c["self"], c["other"], "other"),
        "mm bmm": lambda c: _multiply(c, c["self"], c["mat2"], "mat2"),
        "dot": lambda c: _product_nest(c, c["self"], c["tensor"]),
        "addmm": lambda c: _add_product("mat1", "mat2", c),
        "baddbmm": lambda c: _add_product("batch1", "batch2", c),
    }
)
