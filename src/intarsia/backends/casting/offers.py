"""The precisions that an accelerator has for a node."""

import functools
from collections.abc import Callable

import torch

from intarsia.backends.casting import products
from intarsia.graph import operators
from intarsia.graph.bounds import product_weight
from intarsia.graph.ir import Graph, Node
from intarsia.graph.precisions import BF16, BF16X3, FP16, FP32, KNOWN, TF32, Precision

ATTENTION = "aten.scaled_dot_product_attention"
BILINEAR = operators.CONVOLUTIONS.union(operators.PRODUCTS)
MULTIPLYING = BILINEAR | {ATTENTION} | operators.RECURRENT
IN_8_BITS = [precision for precision in KNOWN if precision.operands.itemsize == 1]
_MULTIPLE_FOR_8_BITS = 16


def offered(node: Node, graph: Graph) -> list[Precision]:
    """The most exact comes first."""
    if graph.device.type == "cpu" or not multiplies_fp32(node, graph):
        return [FP32]
    weight = product_weight(node, graph)
    takes_8_bits = weight is not None and not any(size % _MULTIPLE_FOR_8_BITS for size in weight.shape)
    return [precision for precision in _of_device(graph.device) if takes_8_bits or precision not in IN_8_BITS]


def multiplies_fp32(node: Node, graph: Graph) -> bool:
    if node.kind not in MULTIPLYING or not graph.is_typed(node):
        return False
    return graph.types[node.outputs[0]].dtype == torch.float32


@functools.cache
def _of_device(device: torch.device) -> list[Precision]:
    """Found by trying each, since the answer depends on the card, its libraries and PyTorch's build."""
    x = torch.ones(32, 32, device=device)
    has_tf32 = device.type == "cuda" and torch.cuda.is_tf32_supported()
    trials: dict[Precision, Callable[[], object]] = {
        BF16X3: lambda: products.in_three_parts(x, products.three_parts_of(x), len(x), None),
        TF32: lambda: x,
        FP16: lambda: products.into_fp32(x.half(), x.half(), len(x), None),
        BF16: lambda: x.bfloat16() @ x.bfloat16(),
    } | {precision: functools.partial(_multiply_in_8_bits, x, precision) for precision in IN_8_BITS}
    found = [FP32]
    for precision, trial in trials.items():
        try:
            trial()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError):
            continue
        if has_tf32 or precision != TF32:
            found.append(precision)
    return found


def _multiply_in_8_bits(x: torch.Tensor, precision: Precision) -> torch.Tensor:
    return products.in_8_bits(x, *products.rounded_rows(x, precision.operands), None)
