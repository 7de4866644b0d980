"""Linear layers that read the same rows, as one product with one launch."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from intarsia.graph.bounds import product_weight
from intarsia.graph.ir import Graph, Node, Ref, TensorType
from intarsia.graph.precisions import FP32, Precision

# Each slice of the result must start where a kernel can read it in place.
_ALIGNMENT = 8


def joined(region: Graph, chosen: Mapping[Node, Precision]) -> tuple[Graph, dict[Node, Precision]]:
    siblings: dict[object, list[Node]] = {}
    for node, precision in chosen.items():
        if precision != FP32 and _can_join(node, region):
            siblings.setdefault((node["input"], precision, node["bias"] is None), []).append(node)
    types, weights, replaced = dict(region.types), dict(region.weights), dict[Node, list[Node]]()
    for group in siblings.values():
        parts = [region.weights[node["weight"].name] for node in group]
        # A half model has no copy of its weights otherwise, and Inductor joins those of one shape itself.
        if len(group) < 2 or (parts[0].dtype != torch.float32 and len({part.shape for part in parts}) == 1):
            continue
        first, name = group[0], f"{group[0].name}/joined"
        arguments = {"input": first["input"], "bias": None}
        for key in ("weight", "bias") if first["bias"] else ("weight",):
            weights[f"{name}/{key}"] = whole = torch.cat([region.weights[node[key].name] for node in group])
            types[f"{name}/{key}"] = TensorType(torch.float32, tuple(whole.shape))
            arguments[key] = Ref(f"{name}/{key}")
        rows, start = types[first.outputs[0]].shape[:-1], 0
        types[name] = TensorType(torch.float32, (*rows, sum(map(len, parts))))
        for node, part in zip(group, parts, strict=True):
            span = {"self": Ref(name), "dim": -1, "start": start, "end": (start := start + len(part))}
            replaced[node] = [replace(node, op="aten.slice.Tensor", arguments=span)]
        replaced[first].insert(0, Node(name, first.op, arguments, (name,)))
    precisions = {new: precision for node, precision in chosen.items() for new in replaced.get(node, [node])}
    return replace(region, nodes=tuple(precisions), types=types, weights=weights), precisions


def _can_join(node: Node, region: Graph) -> bool:
    if node.kind != "aten.linear" or (weight := product_weight(node, region)) is None:
        return False
    kind = region.types.get(node.outputs[0])
    has_constant_bias = node["bias"] is None or node["bias"].name in region.weights
    return bool(kind and kind.dtype == torch.float32) and has_constant_bias and not len(weight) % _ALIGNMENT
