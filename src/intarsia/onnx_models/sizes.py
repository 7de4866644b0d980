"""The arithmetic on shapes, which a file spells out as nodes and a graph holds as sizes.

Such a value is an array: an ordinary one, or one of objects if it holds sizes that vary.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator

from intarsia.onnx_models.nodes import Node

MOST_VALUES = 64
"""Anything larger is a tensor."""
# The inputs whose values these only move.
_MOVED = {
    **dict.fromkeys(
        ("Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"), slice(1)
    ),
    **dict.fromkeys(("Tile", "Transpose", "Unsqueeze"), slice(1)),
    "Concat": slice(None),
    "Where": slice(1, None),
}
# A comparison makes export record its outcome as a condition on the sizes.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": lambda a: a if a >= 0 else -a,
    "Add": operator.add,
    "Div": lambda a, b: a // b if bool(a >= 0) == bool(b > 0) else -(-a // b),
    "Equal": lambda a, b: bool(a == b),
    "Greater": lambda a, b: bool(a > b),
    "GreaterOrEqual": lambda a, b: bool(a >= b),
    "Less": lambda a, b: bool(a < b),
    "LessOrEqual": lambda a, b: bool(a <= b),
    "Max": lambda *sizes: max(sizes),
    "Min": lambda *sizes: min(sizes),
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
_COUNTS: dict[str, Callable[..., Any]] = {
    "ConstantOfShape": math.prod,
    "Expand": lambda _, shape: math.prod(shape),
    "Range": lambda start, limit, delta: (limit - start) / delta,
    "Tile": lambda _, repeats: math.prod(repeats),
}


def evaluate(node: Node, inputs: Sequence[Any], opset: int) -> list[np.ndarray] | None:
    """The node's results, if they follow from sizes and small constants alone."""
    if node.op in ("Shape", "Size"):
        shape = list(inputs[0].shape)[node.attributes.get("start") : node.attributes.get("end")]
        return [_array(shape, (len(shape),)) if node.op == "Shape" else _array([math.prod(shape)], ())]
    if node.op == "CastLike" and _is_fixed(inputs[0]) and isinstance(inputs[1], torch.Tensor):
        return [inputs[0].astype(str(inputs[1].dtype).removeprefix("torch."))]
    if not all(x is None or isinstance(x, np.ndarray) for x in inputs) or "." in node.op:
        return None
    varying = {index for index, x in enumerate(inputs) if x is not None and not _is_fixed(x)}
    moved = range(len(inputs))[_MOVED.get(node.op, slice(0))]
    if varying <= set(moved):
        if node.op in _COUNTS and _COUNTS[node.op](*(x.tolist() for x in inputs)) > MOST_VALUES:
            return None
        return _move(node, inputs, moved, opset) if varying else _run(node, inputs, opset)
    if node.op == "Cast" and node.attributes["to"] in (onnx.TensorProto.INT64, onnx.TensorProto.INT32):
        return list(inputs)
    if node.op == "ReduceProd" and inputs[0].ndim == 1:
        return [_array([math.prod(inputs[0].flat)], (1,) if node.attributes.get("keepdims", 1) else ())]
    if node.op in _ELEMENTWISE and not node.attributes.get("fmod"):
        operands = np.broadcast_arrays(*inputs)
        columns = (x.ravel().tolist() for x in operands)
        return [_array(list(map(_ELEMENTWISE[node.op], *columns)), operands[0].shape)]
    return None


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if _is_fixed(value):
        dtype = getattr(torch, value.dtype.name)
        return torch.tensor(value.tolist(), dtype=dtype).reshape(value.shape)
    return torch.stack([torch.full((), size, dtype=torch.int64) for size in value.flat]).reshape(value.shape)


def _is_fixed(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype != object


def _array(values: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    # A size may turn out to be a number, as `length - length` does.
    values = [
        int(size) if isinstance(size, torch.SymInt) and size.node.expr.is_number else size for size in values
    ]
    if any(isinstance(size, torch.SymInt) for size in values):
        return np.fromiter(values, object, len(values)).reshape(shape)
    return np.array(values, None if values else np.int64).reshape(shape)


def _move(node: Node, inputs: Sequence[Any], moved: range, opset: int) -> list[np.ndarray]:
    """The node runs on the places of the sizes."""
    sizes, places = list[Any](), list(inputs)
    for index in moved:
        places[index] = np.arange(len(sizes), len(sizes) + inputs[index].size).reshape(inputs[index].shape)
        sizes += inputs[index].ravel().tolist()
    return [_array([sizes[place] for place in y.flat], y.shape) for y in _run(node, places, opset)]


def _run(node: Node, inputs: Sequence[Any], opset: int) -> list[np.ndarray]:
    feeds = {name: x for name, x in zip(node.inputs, inputs, strict=False) if name}
    proto = onnx.NodeProto.FromString(node.proto)
    # For a node alone, the evaluator ignores the opset.
    given, results = (
        [onnx.helper.make_empty_tensor_value_info(name) for name in names] for names in (feeds, proto.output)
    )
    graph = onnx.helper.make_graph([proto], "node", given, results)
    return [np.asarray(y) for y in ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)]
