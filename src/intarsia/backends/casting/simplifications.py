"""Exact rewrites that suit an accelerator. Each node keeps its name, so that plans stay valid."""

from dataclasses import replace

import torch

from intarsia.backends.casting.attention import attend
from intarsia.backends.casting.offers import ATTENTION
from intarsia.graph import operators
from intarsia.graph.ir import Graph, Node


def simplified(graph: Graph) -> Graph:
    def simplify(node: Node) -> Node:
        if any(name not in graph.types for name in node.inputs):
            return node
        if node.kind == ATTENTION and node["attn_mask"]:
            return _with_the_least_mask(node, graph)
        return _as_broadcast(node, graph) if node.kind in ("aten.matmul", "aten.bmm", "aten.mm") else node

    return replace(graph, nodes=tuple(map(simplify, graph.nodes)))


def _as_broadcast(node: Node, graph: Graph) -> Node:
    """An outer product, such as a rotary embedding's angles, gains nothing from being rounded."""
    left, right = node["self"], node["other"] or node["mat2"]
    shapes = [graph.types[factor.name].shape for factor in (left, right)]
    if min(map(len, shapes)) < 2 or shapes[0][-1] != 1:
        return node
    return replace(node, op="aten.mul.Tensor", arguments={"self": left, "other": right})


def _with_the_least_mask(node: Node, graph: Graph) -> Node:
    """Export spells out masks that hide nothing, or only the future. The quickest kernels take neither."""
    name, only_repeats = node["attn_mask"].name, True
    while (maker := graph.makers.get(name)) and maker.kind in operators.VIEWS:
        only_repeats &= maker.kind == "aten.expand"
        name = maker["self"].name
    mask = graph.weights.get(name)
    if mask is not None and mask.dtype == torch.bool and not node["is_causal"]:
        if mask.all():
            return replace(node, arguments={**node.arguments, "attn_mask": None})
        square = tuple(graph.types[node[side].name].shape[-2] for side in ("query", "key"))
        if only_repeats and mask.shape[-2:] == square and torch.equal(mask, torch.ones_like(mask).tril()):
            return replace(node, arguments={**node.arguments, "attn_mask": None, "is_causal": True})
    return replace(node, function=attend)
