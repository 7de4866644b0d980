"""Finding the layers that exporters spell out, so that backends can give them their kernels."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from intarsia.onnx_models.nodes import Body, Node
from intarsia.onnx_models.operators import Operators


def fuse(body: Body, constants: Mapping[str, np.ndarray]) -> Body:
    """Also drops the nodes that no output needs."""
    finder = _Finder(body, constants)
    rules = {"Add": finder.layer_norm, "MatMul": finder.attention}
    nodes = [(node.op in rules and rules[node.op](node)) or node for node in body.nodes]
    needed, kept = set(body.outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            kept.append(replace(node, outputs=tuple(name if name in needed else "" for name in node.outputs)))
            branches = [each for each in node.attributes.values() if isinstance(each, Body)]
            needed.update(name for each in Body((node,), ()).walk() for name in each.inputs if name)
            needed.update(name for branch in branches for name in branch.outputs)
    return replace(body, nodes=tuple(reversed(kept)))


class _Finder:
    """Each rule looks back from the last node of a run, and gives the node to put in its place."""

    def __init__(self, body: Body, constants: Mapping[str, np.ndarray]) -> None:
        self.makers = {name: node for node in body.nodes for name in node.outputs}
        self.readers = Counter([*body.outputs, *(name for node in body.walk() for name in node.inputs)])
        self.constants = constants

    def maker(self, name: str, *ops: str) -> Node | None:
        return node if (node := self.makers.get(name)) and node.op in ops else None

    def number(self, name: str) -> float | None:
        value = self.constants.get(name)
        return value.item() if value is not None and value.shape in ((), (1,)) else None

    def averaged(self, name: str) -> str | None:
        """What this is the mean of, along the last axis."""
        if (mean := self.maker(name, "ReduceMean")) is None or not mean.attributes.get("keepdims", 1):
            return None
        axes = [self.number(mean.inputs[1])] if mean.inputs[1:] else mean.attributes.get("axes")
        return mean.inputs[0] if axes == [-1] else None

    def layer_norm(self, node: Node) -> Node | None:
        if (
            (scaled := self.maker(node.inputs[0], "Mul"))
            and (normal := self.maker(scaled.inputs[0], "Div"))
            and (centred := self.maker(normal.inputs[0], "Sub"))
            and self.averaged(centred.inputs[1]) == centred.inputs[0]
            and (root := self.maker(normal.inputs[1], "Sqrt"))
            and (added := self.maker(root.inputs[0], "Add"))
            and (epsilon := self.number(added.inputs[1])) is not None
            and (square := self.maker(self.averaged(added.inputs[0]) or "", "Pow"))
            and (square.inputs[0], self.number(square.inputs[1])) == (normal.inputs[0], 2)
        ):
            inputs = centred.inputs[0], scaled.inputs[1], node.inputs[1]
            return replace(node, op="fused.LayerNorm", inputs=inputs, attributes={"epsilon": epsilon})
        return None

    def attention(self, node: Node) -> Node | None:
        weights, mask, scale, is_safe = node.inputs[0], "", 1.0, False
        # PyTorch's exporter writes zeros over the NaN of a row that sees no key.
        if (chosen := self.maker(weights, "Where")) and (test := self.maker(chosen.inputs[0], "IsNaN")):
            if test.inputs[0] != chosen.inputs[2] or self.number(chosen.inputs[1]) != 0:
                return None
            weights, is_safe = test.inputs[0], True
        if not (softmax := self.maker(weights, "Softmax")) or self.readers[weights] > 1 + is_safe:
            return None
        scores = softmax.inputs[0]
        if masked := self.maker(scores, "Add"):
            scores, mask = masked.inputs
        if (scaled := self.maker(scores, "Div", "Mul")) and (factor := self.number(scaled.inputs[1])):
            scores, scale = scaled.inputs[0], factor if scaled.op == "Mul" else 1 / factor
        if not (product := self.maker(scores, "MatMul")) or "axis" not in softmax.attributes:
            return None
        attributes = {"scale": scale, "axis": softmax.attributes["axis"], "is_safe": is_safe}
        return replace(
            node, op="fused.Attention", inputs=(*product.inputs, node.inputs[1], mask), attributes=attributes
        )


def _layer_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    if scale.shape == bias.shape == x.shape[-1:]:
        return F.layer_norm(x, x.shape[-1:], scale, bias, epsilon)
    return F.layer_norm(x, x.shape[-1:], eps=epsilon) * scale + bias


def _attention(
    query: Tensor,
    keys: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    axis: int,
    is_safe: bool,
    opset: int,
) -> Tensor:
    """`keys` are transposed. Only the shapes tell whether this is attention after all."""
    has_heads = query.dim() == 4 and query.shape[:-2] == keys.shape[:-2] == value.shape[:-2]
    shape = (*query.shape[:-1], keys.shape[-1])
    if has_heads and axis in (-1, 3) and (mask is None or torch.broadcast_shapes(mask.shape, shape) == shape):
        mask = None if mask is None else mask[(None,) * (4 - mask.dim())]
        return F.scaled_dot_product_attention(query, keys.mT, value, mask, scale=scale)
    scores = query @ keys * scale if mask is None else query @ keys * scale + mask
    weights = scores.softmax(axis) if opset >= 13 else scores.flatten(axis).softmax(-1).reshape(scores.shape)
    return (torch.where(weights.isnan(), 0, weights) if is_safe else weights) @ value


FUSED: Operators = {"fused.Attention": _attention, "fused.LayerNorm": _layer_norm}
