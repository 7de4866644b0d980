"""ONNX's operators on values and shapes, in PyTorch's terms.

A function takes its node's inputs in order and its attributes by name, so an attribute that a later opset
made an input needs no second form. `Tensor` parameters get tensors, `Operand` ones may get a number instead,
and the others get numbers or lists. `opset` is the file's version, and `outputs` counts the node's results.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional as F

from intarsia.onnx_models.nodes import UnsupportedError

Operand: TypeAlias = Tensor | float
Sizes: TypeAlias = list[Any]
Operators: TypeAlias = dict[str, Callable[..., Any]]
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(what)


def dtype_of(code: int) -> torch.dtype:
    name = onnx.helper.tensor_dtype_to_np_dtype(code).name
    require(isinstance(dtype := getattr(torch, name, None), torch.dtype), f"the type {name}")
    return dtype  # type: ignore[return-value]


def _unary(function: Callable[..., Tensor], **defaults: float | str) -> Callable[..., Tensor]:
    def apply(x: Tensor, **attributes: Any) -> Tensor:
        require(attributes.keys() <= defaults.keys(), f"the attributes {', '.join(attributes)}")
        return function(x, *(defaults | attributes).values())

    return apply


def _binary(function: Callable[[Any, Any], Tensor]) -> Callable[..., Tensor]:
    def apply(a: Operand, b: Operand) -> Tensor:
        return function(a, b)

    return apply


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def apply(*operands: Tensor) -> Tensor:
        return functools.reduce(function, operands)

    return apply


def _reduction(function: Callable[[Tensor, list[int], bool], Tensor]) -> Callable[..., Tensor]:
    def apply(
        x: Tensor, axes: Sizes | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and (noop_with_empty_axes or not x.dim()):
            return function(x[None], [0], False).to(x.dtype)
        return function(x, axes or list(range(x.dim())), bool(keepdims)).to(x.dtype)

    return apply


def _position(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return apply


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return apply


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in sorted((axis % x.dim() for axis in axes), reverse=True):
        x = x.prod(axis, keep)
    return x


def _divide(a: Any, b: Any) -> Tensor:
    if any(x.is_floating_point() for x in (a, b) if isinstance(x, Tensor)):
        return a / b
    return torch.div(a, b, rounding_mode="trunc")


def _mean(*operands: Tensor) -> Tensor:
    return functools.reduce(torch.add, operands) / len(operands)


def _mod(a: Tensor, b: Operand, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else a % b


def _power(base: Tensor, exponent: Operand) -> Tensor:
    return (base**exponent).to(base.dtype)


def _clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = x if min is None else x.clamp(min=min)
    return x if max is None else x.clamp(max=max)


def _is_inf(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


def _cast(x: Tensor, to: int, saturate: int = 1, round_mode: str = "") -> Tensor:
    return x.to(dtype_of(to))


def _cast_like(x: Tensor, like: Tensor, saturate: int = 1, round_mode: str = "") -> Tensor:
    return x.to(like.dtype)


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


def _dropout(
    x: Tensor, ratio: float = 0.5, training_mode: bool = False, seed: int = 0
) -> tuple[Tensor, Tensor]:
    require(not training_mode or not ratio, "training mode")
    return x, torch.ones_like(x, dtype=torch.bool)


def _reshape(x: Tensor, shape: Sizes, allowzero: int = 0) -> Tensor:
    is_copied = [isinstance(size, int) and not size and not allowzero for size in shape]
    return x.reshape([x.shape[axis] if is_copied[axis] else size for axis, size in enumerate(shape)])


def _flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(x: Tensor, axes: Sizes | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(tuple(axes))


def _unsqueeze(x: Tensor, axes: Sizes | int) -> Tensor:
    axes = axes if isinstance(axes, list) else [axes]
    for axis in sorted(axis % (x.dim() + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _transpose(x: Tensor, perm: Sizes | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.dim()))))


def _expand(x: Tensor, shape: Sizes) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


def _tile(x: Tensor, repeats: Sizes) -> Tensor:
    return x.repeat(repeats)


def _concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


def _split(
    x: Tensor, split: Sizes | None = None, axis: int = 0, num_outputs: int = 0, *, outputs: int
) -> tuple[Tensor, ...]:
    return x.split(split, axis) if split else x.chunk(outputs, axis)


def _split_to_sequence(x: Tensor, split: Sizes | int | None = None, axis: int = 0, keepdims: int = 1) -> Any:
    return [list(x.unbind(axis) if split is None and not keepdims else x.split(split or 1, axis))]


def _slice(
    x: Tensor, starts: Sizes, ends: Sizes, axes: Sizes | None = None, steps: Sizes | None = None
) -> Tensor:
    for axis, start, end, step in zip(
        axes or range(x.dim()), starts, ends, steps or [1] * len(ends), strict=False
    ):
        if step < 0:
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        # Exporters write the largest integer for "to the end".
        is_open = isinstance(end, int) and end >= 2**31 - 1
        x = torch.ops.aten.slice(x, axis, start, None if is_open else end, step)
    return x


def pad(
    x: Tensor, pads: Sizes, value: float = 0, axes: Sizes | None = None, mode: str = "constant"
) -> Tensor:
    around = dict(
        zip(
            (a % x.dim() for a in axes or range(x.dim())),
            zip(pads, pads[len(pads) // 2 :], strict=False),
            strict=False,
        )
    )
    pairs = [around.get(axis, (0, 0)) for axis in range(x.dim())]
    while pairs and all(isinstance(size, int) and not size for size in pairs[0]):
        del pairs[0]
    sizes = [size for pair in reversed(pairs) for size in pair]
    if not sizes or mode == "constant":
        return F.pad(x, sizes, value=np.ravel(value)[0].item()) if sizes else x
    # PyTorch wants exactly one or two dimensions ahead of the padded ones.
    rows = F.pad(x.reshape(1, -1, *x.shape[-len(pairs) :]), sizes, _PAD_MODES[mode])
    return rows.reshape(*x.shape[: -len(pairs)], *rows.shape[2:])


def _gather(x: Tensor, indices: Operand, axis: int = 0) -> Tensor:
    if not isinstance(indices, Tensor):
        return x.select(axis, indices)  # type: ignore[arg-type]
    return torch.ops.aten.index(x, [*[None] * (axis % x.dim()), indices.long()])


def _from_the_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


def _gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_the_start(indices, x.shape[axis]))


def _gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(x.shape[axis]).reshape(-1, *[1] * (indices.dim() - 2 - axis))
        for axis in range(batch_dims)
    ]
    return x[(*batches, *indices.unbind(-1))]


def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices = _from_the_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    require(reduction != "mean", "a mean")
    how = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[reduction]
    return x.scatter_reduce(axis, indices, updates, how)


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    require(reduction in ("none", "add"), f"the reduction {reduction}")
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


def _constant_of_shape(shape: Sizes, value: Any = None) -> Tensor:
    value = np.zeros(1, np.float32) if value is None else value
    return torch.full(shape, value.item(), dtype=getattr(torch, value.dtype.name))


def _range(start: Any, limit: Any, delta: Any) -> Tensor:
    return torch.arange(*(x[0] if isinstance(x, list) else x for x in (start, limit, delta)))


def _one_hot(indices: Tensor, depth: Any, values: Tensor, axis: int = -1) -> Tensor:
    depth = int(np.ravel(depth)[0])
    is_hot = _from_the_start(indices.long(), depth)[..., None] == torch.arange(depth)
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)


def _trilu(x: Tensor, k: int = 0, upper: int = 1) -> Tensor:
    return x.triu(k) if upper else x.tril(k)


def _cumsum(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = int(np.ravel(axis)[0])
    x = x.flip(axis) if reverse else x
    if exclusive:
        x = pad(x, [1, -1], axes=[axis])
    x = x.cumsum(axis, dtype=x.dtype)
    return x.flip(axis) if reverse else x


def _top_k(x: Tensor, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    # Equal values come in the order of their places, which `topk` doesn't promise.
    ordered = x.sort(stable=True, dim=axis, descending=bool(largest))
    values, indices = (y.narrow(axis, 0, k[0] if isinstance(k, list) else k) for y in ordered)
    return values, indices


def _einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


def _space_to_depth(x: Tensor, blocksize: int) -> Tensor:
    return F.pixel_unshuffle(x, blocksize).unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)


_SAME_NAME = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log Log1p Neg Reciprocal Relu
    Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh
"""
OPERATORS: Operators = {
    **{name: _unary(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    "Identity": _unary(lambda x: x),
    "Not": _unary(torch.logical_not),
    "BitwiseNot": _unary(torch.bitwise_not),
    "Celu": _unary(F.celu, alpha=1.0),
    "Elu": _unary(F.elu, alpha=1.0),
    "Gelu": _unary(lambda x, form: F.gelu(x, approximate=form), approximate="none"),
    "HardSigmoid": _unary(lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), alpha=0.2, beta=0.5),
    "HardSwish": _unary(F.hardswish),
    "LeakyRelu": _unary(F.leaky_relu, alpha=0.01),
    "Mish": _unary(F.mish),
    "Selu": _unary(lambda x, alpha, gamma: gamma * F.elu(x, alpha), alpha=1.67326319, gamma=1.05070102),
    "Softplus": _unary(F.softplus),
    "Softsign": _unary(F.softsign),
    "Swish": _unary(lambda x, alpha: x * torch.sigmoid(alpha * x), alpha=1.0),
    "ThresholdedRelu": _unary(lambda x, alpha: torch.where(x > alpha, x, 0), alpha=1.0),
    "Add": _binary(operator.add),
    "Sub": _binary(operator.sub),
    "Mul": _binary(operator.mul),
    "Div": _binary(_divide),
    "Equal": _binary(operator.eq),
    "Greater": _binary(operator.gt),
    "GreaterOrEqual": _binary(operator.ge),
    "Less": _binary(operator.lt),
    "LessOrEqual": _binary(operator.le),
    **dict.fromkeys(("And", "BitwiseAnd"), _variadic(torch.bitwise_and)),
    **dict.fromkeys(("Or", "BitwiseOr"), _variadic(torch.bitwise_or)),
    **dict.fromkeys(("Xor", "BitwiseXor"), _variadic(torch.bitwise_xor)),
    "MatMul": _variadic(torch.matmul),
    "Max": _variadic(torch.maximum),
    "Mean": _mean,
    "Min": _variadic(torch.minimum),
    "Sum": _variadic(torch.add),
    "PRelu": _variadic(lambda x, slope: torch.where(x < 0, x * slope, x)),
    "ReduceL1": _reduction(lambda x, axes, keep: x.abs().sum(axes, keep)),
    "ReduceL2": _reduction(lambda x, axes, keep: x.square().sum(axes, keep).sqrt()),
    "ReduceLogSum": _reduction(lambda x, axes, keep: x.sum(axes, keep).log()),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(torch.sum),
    "ReduceSumSquare": _reduction(lambda x, axes, keep: x.square().sum(axes, keep)),
    "ArgMax": _position(torch.argmax),
    "ArgMin": _position(torch.argmin),
    "LogSoftmax": _softmax(torch.log_softmax),
    "Softmax": _softmax(torch.softmax),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Clip": _clip,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "CumSum": _cumsum,
    "DepthToSpace": _depth_to_space,
    "Dropout": _dropout,
    "Einsum": _einsum,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "IsInf": _is_inf,
    "Mod": _mod,
    "OneHot": _one_hot,
    "Pad": pad,
    "Pow": _power,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "SequenceAt": lambda tensors, position: tensors[position],
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "TopK": _top_k,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
    "Where": _where,
}
