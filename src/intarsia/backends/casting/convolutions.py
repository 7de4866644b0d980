"""Convolutions in fp16 on values of any size, with no wait for the host.

Their results are fp16 too, and no useful bound follows from a deep network's weights. So the first one
measures each of its inputs, and the later ones scale theirs by that measure and by their envelopes.
"""

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from intarsia.graph import operators
from intarsia.graph.bounds import PLAIN_CONVOLUTIONS
from intarsia.graph.envelopes import envelope_of
from intarsia.graph.ir import Graph, Node

# The norms that a row of channels and a result are scaled to. That leaves results 32 times their envelope.
ROW_NORM, _RESULT_PEAK = 2.0**7, 2.0**11
_TINY = 1e-30
# Their results grow no faster than their operands.
_PROPORTIONAL = operators.aten("""
    _native_batch_norm_legit_no_training adaptive_avg_pool1d adaptive_avg_pool2d add avg_pool1d avg_pool2d cat
    constant_pad_nd elu gelu hardswish hardtanh leaky_relu max_pool1d max_pool2d mish mul pad prelu relu relu6
    silu sub upsample_bilinear2d upsample_nearest2d
""")


def can_scale(node: Node, graph: Graph) -> bool:
    filters = graph.weights.get(node["weight"].name) if node.kind in PLAIN_CONVOLUTIONS else None
    return filters is not None and len(graph.types[node["input"].name].shape) == filters.dim()


def verified_norm(node: Node, graph: Graph) -> float | None:
    """No row of its input was longer on the samples."""
    norm = math.sqrt(envelope_of(graph, node, "weight").squares)
    return norm if 0 < norm < math.inf else None


def find_gauges(graph: Graph, scaled: Container[Node], bounded: Container[str]) -> Mapping[Node, list[Node]]:
    """For each scaled convolution, those whose measures it follows. One that measures follows itself."""
    followed: dict[str, list[Node]] = {}
    found = {}
    for node in graph.nodes:
        growing = [name for name in node.inputs if name not in bounded and name not in graph.weights]
        is_known = all(name in followed and _same_rows(graph, name, node.outputs[0]) for name in growing)
        gauges = list(dict.fromkeys(gauge for name in growing for gauge in followed.get(name, ())))
        if node in scaled:
            found[node] = gauges if is_known and verified_norm(node, graph) else [node]
            if verified_norm(node, graph):
                followed[node.outputs[0]] = found[node]
        elif is_known and node.kind in _PROPORTIONAL and not _multiplies_two(node, growing):
            followed[node.outputs[0]] = gauges
    return found


def _same_rows(graph: Graph, *names: str) -> bool:
    shapes = [graph.types[name].shape for name in names]
    return len({(len(shape), shape[:1]) for shape in shapes}) == 1


def _multiplies_two(node: Node, growing: Container[str]) -> bool:
    factors = (getattr(node[key], "name", "") for key in ("self", "other"))
    return node.kind == "aten.mul" and all(name in growing for name in factors)


def scaled_filters(filters: Tensor) -> tuple[Tensor, Tensor]:
    """The filters in fp16, and each one's scale, by which no row of `ROW_NORM` can overflow a result."""
    reach = torch.linalg.vector_norm(filters.flatten(1), dim=1, dtype=torch.float32)
    reach *= math.sqrt(math.prod(filters.shape[2:])) * ROW_NORM / _RESULT_PEAK
    steps = reach.clamp_min(_TINY).log2().ceil().exp2().reshape(-1, *[1] * (filters.dim() - 2))
    return (filters / steps[:, None]).half(), steps


def measure(x: Tensor, scale: float) -> Tensor:
    """Each input's largest finite value, times the scale."""
    return x.abs().nan_to_num(0, 0).amax(list(range(1, x.dim())), keepdim=True).clamp_min(_TINY) * scale


def convolve(
    function: Callable[..., Tensor],
    /,
    input: Tensor,
    measures: Sequence[Tensor],
    least: float,
    step: float,
    filter_steps: Tensor,
    bias: Tensor | None,
    **options: Any,
) -> Tensor:
    steps = step * functools.reduce(torch.maximum, measures).clamp_min(least) if measures else step
    result = function(input=(input / steps).half(), bias=None, **options) * filter_steps * steps
    return result if bias is None else result + bias.reshape(filter_steps.shape)
