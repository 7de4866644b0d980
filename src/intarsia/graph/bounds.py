"""How large each value can get, whatever the inputs. Behind a normalization that follows from the weights."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from intarsia.graph import operators
from intarsia.graph.ir import Bound, Graph, Node, Ref

PLAIN_CONVOLUTIONS = operators.aten("conv1d conv2d conv3d")
_UNKNOWN = Bound()
_WITHIN_ONE = operators.aten("_softmax cos erf hardsigmoid sigmoid sin softmax tanh")
# No result is larger than the value in its place.
_SHRINKING = operators.aten("abs gelu hardswish mish neg relu relu6 silu")
_PICKING = operators.VIEWS | operators.aten("""
    adaptive_avg_pool1d adaptive_avg_pool2d amax amin flip gather index index_select max_pool1d max_pool2d
    mean repeat roll
""")


def find_bounds(graph: Graph) -> dict[str, Bound]:
    """The graph's own bounds, and those that follow from them."""
    found = dict(graph.bounds)
    for node in graph.nodes:
        unknown = [name for name in node.outputs if name not in found and name in graph.types]
        if unknown and graph.types[unknown[0]].dtype.is_floating_point:
            peak, norm = _Rules(graph, found).bound(node)
            if peak < math.inf:
                found |= dict.fromkeys(unknown, Bound(peak, norm))
    return found


def product_weight(node: Node, graph: Graph) -> torch.Tensor | None:
    """The constant matrix of a plain linear layer, with a row for each output."""
    if node.kind == "aten.addmm" and (node["alpha"], node["beta"]) != (1, 1):
        return None
    argument = {"aten.linear": "weight", "aten.addmm": "mat2", "aten.mm": "mat2", "aten.matmul": "other"}
    weight = graph.weights.get(node[argument[node.kind]].name) if node.kind in argument else None
    if weight is None or weight.dim() != 2 or not weight.numel():
        return None
    return weight if node.kind == "aten.linear" else weight.T


def product_bias(node: Node) -> Ref | None:
    return node["self"] if node.kind == "aten.addmm" else node["bias"]


class _Rules:
    def __init__(self, graph: Graph, found: Mapping[str, Bound]) -> None:
        self._graph, self._found = graph, found

    def bound(self, node: Node) -> Bound:
        kind = node.kind
        if kind in _WITHIN_ONE:
            return Bound(1)
        if kind in _SHRINKING:
            return self._of(node["self"])
        if kind in _PICKING:
            return self._picked(node)
        if kind == "aten.embedding":
            return Bound(self._of(node["weight"]).peak)
        if kind in ("aten.cat", "aten.stack"):
            return Bound(max(self._of(part).peak for part in node["tensors"]))
        if kind in ("aten.add", "aten.sub"):
            first, factor, second = (self._of(node[key]).peak for key in ("self", "alpha", "other"))
            return Bound(first + factor * second)
        if kind == "aten.mul":
            return self._multiplied(node)
        if kind == "aten.div" and isinstance(node["other"], int | float) and not node["rounding_mode"]:
            return Bound(self._of(node["self"]).peak / abs(node["other"])) if node["other"] else _UNKNOWN
        if kind in ("aten.layer_norm", "aten.rms_norm"):
            return self._normalized(node)
        if kind == "aten.scaled_dot_product_attention":
            return _UNKNOWN if node["dropout_p"] else Bound(self._of(node["value"]).peak)
        if (weight := product_weight(node, self._graph)) is not None:
            return self._product(self._of(node[operators.PRODUCTS[kind]]), weight, product_bias(node))
        if kind in PLAIN_CONVOLUTIONS and node["weight"].name in self._graph.weights:
            filters = self._graph.weights[node["weight"].name].flatten(1)
            return self._product(Bound(self._of(node["input"]).peak), filters, node["bias"])
        return _UNKNOWN

    def _of(self, operand: Any) -> Bound:
        if operand is None or isinstance(operand, int | float):
            return Bound(abs(operand or 0))
        if not isinstance(operand, Ref):
            return _UNKNOWN
        if (weight := self._graph.weights.get(operand.name)) is not None:
            has_peak = weight.numel() and weight.is_floating_point()
            return Bound(float(weight.abs().max())) if has_peak else _UNKNOWN
        return self._found.get(operand.name, _UNKNOWN)

    def _width(self, name: str) -> object:
        return self._graph.types[name].shape[-1:] if name in self._graph.types else None

    def _picked(self, node: Node) -> Bound:
        source = self._of(node["self"])
        if node.kind == "aten.reshape" and self._width(node.inputs[0]) == self._width(node.outputs[0]):
            return source
        return Bound(source.peak)

    def _multiplied(self, node: Node) -> Bound:
        operands, width = (node["self"], node["other"]), self._width(node.outputs[0])
        for rows, scale in (operands, operands[::-1]):
            if self._is_inverse_rms(scale, rows):
                size = self._graph.types[rows.name].shape[-1]
                return Bound(math.sqrt(size), math.sqrt(size)) if isinstance(size, int) else _UNKNOWN
        first, second = map(self._of, operands)
        norms = [
            rows.norm * other.peak
            for operand, rows, other in zip(operands, (first, second), (second, first), strict=True)
            if isinstance(operand, Ref) and self._width(operand.name) == width and rows.norm < math.inf
        ]
        return Bound(first.peak * second.peak, min(norms, default=math.inf))

    def _is_inverse_rms(self, scale: Any, rows: Any) -> bool:
        """Whether `scale` is `rsqrt(mean(rows ** 2, -1) + eps)`, as most language models spell it out."""
        chain = []
        for kind in ("aten.rsqrt", "aten.add", "aten.mean", "aten.pow"):
            node = self._graph.makers.get(scale.name) if isinstance(scale, Ref) else None
            if node is None or node.kind != kind:
                return False
            chain.append(node)
            scale = node["self"]
        _, add, mean, power = chain
        adds_eps = isinstance(add["other"], float) and add["other"] * add["alpha"] > 0
        is_mean_square = mean["dim"] == [-1] and mean["keepdim"] and power["exponent"] == 2
        return scale == rows and adds_eps and is_mean_square

    def _normalized(self, node: Node) -> Bound:
        if not all(isinstance(size, int) for size in node["normalized_shape"]):
            return _UNKNOWN
        root = math.sqrt(math.prod(node["normalized_shape"]))
        gain, shift = self._of(node["weight"] or 1).peak, self._of(node["bias"]).peak
        return Bound(root * gain + shift, root * (gain + shift))

    def _product(self, rows: Bound, weight: torch.Tensor, bias: Ref | None) -> Bound:
        """By Hölder's inequality, for whichever pair of norms gives less."""
        if rows.peak == math.inf:
            return _UNKNOWN
        sums, norms = (torch.linalg.vector_norm(weight, p, 1, dtype=torch.float32).max() for p in (1, 2))
        return Bound(min(rows.peak * float(sums), rows.norm * float(norms)) + self._of(bias).peak)
