"""The operations that a contract can name, each with PyTorch's definition and the scale of its error."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

FLOATS = ("float32", "float64")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
DTYPES: Mapping[str, torch.dtype] = {name: getattr(torch, name) for name in FLOATS + INTEGERS}
COLUMNS = 5
"""The columns of a product, and the width of a table or an attention head."""

Dimension = Literal["rows", "n"] | int


@dataclass(frozen=True)
class Operand:
    """The protocol's generator fills `data`. The other roles have fixed kinds of values."""

    shape: tuple[Dimension, ...]
    role: Literal["data", "divisor", "weight", "table", "index", "mask"] = "data"

    @property
    def is_constant(self) -> bool:
        return self.role in ("weight", "table")


@dataclass(frozen=True)
class Operation:
    """`magnitude(reference, *inputs)` is what a rounding error is relative to, in float64.

    `n` is how many terms meet in one result. A fused operation lists the `stages` that it is made of: the
    first takes all the inputs, and each later one takes the result so far.
    """

    function: Callable[..., Tensor]
    operands: Sequence[Operand]
    dtypes: Sequence[str]
    magnitude: Callable[..., Tensor]
    reduces: bool = False
    stages: Sequence[str] = ()


_ROWS = Operand(("rows", "n"))
_WEIGHT = Operand((COLUMNS, "n"), "weight")
_TABLE = Operand(("n", COLUMNS), "table")
_MATRIX, _INDICES = Operand(("n", COLUMNS)), Operand(("rows",), "index")
_KEYS = Operand((1, 1, "n", COLUMNS))
_ATTENDED = [Operand((1, 1, "rows", COLUMNS)), _KEYS, _KEYS, Operand((1, 1, "rows", "n"), "mask")]


def _own_size(reference: Tensor, *inputs: Tensor) -> Tensor:
    return reference.abs()


def _size_and_input(reference: Tensor, x: Tensor) -> Tensor:
    """For functions that are computed through 1 + f(x), or that scale the error of their argument."""
    return (1 + reference.abs()) * (1 + x.abs())


def _norms(reference: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return x.norm(dim=-1, keepdim=True) * weight.norm(dim=-1)


def _conditioning(x: Tensor) -> Tensor:
    """How much of the precision is lost in subtracting the mean."""
    spread = (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
    return 1 + x.square().mean(-1, keepdim=True).sqrt() / spread


def _softmax_size(reference: Tensor, x: Tensor) -> Tensor:
    return reference * (1 + (x - x.amax(-1, keepdim=True)).abs().nan_to_num(0, 0, 0))


def _attention_size(reference: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    scores = (query.abs() @ key.abs().mT).nan_to_num(0, 0, 0).amax(-1, keepdim=True)
    return value.abs().nan_to_num(0, 0, 0).amax(-2, keepdim=True) * (1 + scores)


def _layer_norm(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:])


def _unary(
    function: Callable[..., Tensor], dtypes: Sequence[str] = FLOATS, size: Callable[..., Tensor] = _own_size
) -> Operation:
    return Operation(function, [_ROWS], dtypes, size)


def _binary(function: Callable[..., Tensor]) -> Operation:
    return Operation(function, [_ROWS, _ROWS], FLOATS + INTEGERS, _own_size)


def _division(function: Callable[..., Tensor], dtypes: Sequence[str]) -> Operation:
    return Operation(function, [_ROWS, Operand(("rows", "n"), "divisor")], dtypes, _own_size)


def _along_rows(
    function: Callable[..., Tensor], size: Callable[..., Tensor], dtypes: Sequence[str] = FLOATS
) -> Operation:
    return Operation(function, [_ROWS], dtypes, size, reduces=True)


_SINGLE: Mapping[str, Operation] = {
    "relu": _unary(torch.relu),
    "gelu": _unary(functional.gelu, size=_size_and_input),
    "tanh": _unary(torch.tanh, size=_size_and_input),
    "sigmoid": _unary(torch.sigmoid, size=_size_and_input),
    "exp": _unary(torch.exp, size=lambda reference, x: reference * (1 + x.abs())),
    "sqrt": _unary(torch.sqrt),
    "abs": _unary(torch.abs, FLOATS + INTEGERS),
    "clamp": _unary(lambda x: x.clamp(-1, 1)),
    "round": _unary(torch.round),
    "to_int64": _unary(lambda x: x.to(torch.int64)),
    "to_int32": _unary(lambda x: x.to(torch.int32), ["int64"]),
    "add": _binary(torch.add),
    "sub": _binary(torch.sub),
    "mul": _binary(torch.mul),
    "maximum": _binary(torch.maximum),
    "minimum": _binary(torch.minimum),
    "greater": _binary(torch.gt),
    "div": _division(torch.div, FLOATS),
    "floor_divide": _division(lambda x, y: torch.div(x, y, rounding_mode="floor"), INTEGERS),
    "remainder": _division(torch.remainder, INTEGERS),
    "sum": _along_rows(lambda x: x.sum(-1), lambda _, x: x.abs().sum(-1), FLOATS + INTEGERS),
    "cumsum": _along_rows(lambda x: x.cumsum(-1), lambda _, x: x.abs().cumsum(-1), FLOATS + INTEGERS),
    "mean": _along_rows(lambda x: x.mean(-1), lambda _, x: x.abs().mean(-1)),
    "max": _along_rows(lambda x: x.amax(-1), _own_size, FLOATS + INTEGERS),
    "min": _along_rows(lambda x: x.amin(-1), _own_size, FLOATS + INTEGERS),
    "var": _along_rows(
        lambda x: x.var(-1, correction=0), lambda reference, x: (reference + 1e-5) * _conditioning(x)[..., 0]
    ),
    "softmax": _along_rows(lambda x: x.softmax(-1), _softmax_size),
    "log_softmax": _along_rows(
        lambda x: x.log_softmax(-1), lambda reference, x: 1 + reference.abs() + x.abs()
    ),
    "logsumexp": _along_rows(lambda x: x.logsumexp(-1), lambda reference, _: 1 + reference.abs()),
    "layer_norm": _along_rows(_layer_norm, lambda reference, x: (1 + reference.abs()) * _conditioning(x)),
    "matmul": Operation(
        torch.matmul, [_ROWS, _MATRIX], FLOATS, lambda r, a, b: _norms(r, a, b.mT), reduces=True
    ),
    "linear": Operation(functional.linear, [_ROWS, _WEIGHT], FLOATS, _norms, reduces=True),
    "attention": Operation(
        functional.scaled_dot_product_attention, _ATTENDED, FLOATS, _attention_size, reduces=True
    ),
    "embedding": Operation(functional.embedding, [_INDICES, _TABLE], FLOATS, _own_size),
    "index_select": Operation(lambda x, at: x.index_select(1, at), [_ROWS, _INDICES], FLOATS, _own_size),
    "gather": Operation(
        lambda x, index: x.gather(1, index), [_ROWS, Operand(("rows", 1), "index")], FLOATS, _own_size
    ),
}


def _fused(first: str, second: str, size: Callable[..., Tensor]) -> Operation:
    """`size(reference, between, first's magnitude)` carries the first stage's error through the second."""
    a, b = _SINGLE[first], _SINGLE[second]

    def magnitude(reference: Tensor, *inputs: Tensor) -> Tensor:
        between = a.function(*inputs)
        return size(reference, between, a.magnitude(between, *inputs))

    return Operation(
        lambda *inputs: b.function(a.function(*inputs)), a.operands, FLOATS, magnitude, True, (first, second)
    )


OPERATIONS: Mapping[str, Operation] = {
    **_SINGLE,
    "linear_relu": _fused("linear", "relu", lambda reference, between, size: size),
    "linear_gelu": _fused("linear", "gelu", lambda reference, between, size: 1 + 2 * size),
    "add_layer_norm": _fused(
        "add", "layer_norm", lambda reference, between, _: (1 + reference.abs()) * _conditioning(between)
    ),
    "mul_softmax": _fused(
        "mul", "softmax", lambda reference, between, size: reference * (1 + 2 * size.amax(-1, keepdim=True))
    ),
    "mul_sum": _fused("mul", "sum", lambda reference, between, size: size.sum(-1)),
}
