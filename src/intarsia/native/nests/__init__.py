"""A graph as plain loop nests, which a search can fuse, tile, vectorize, unroll and thread."""

from collections.abc import Sequence

from intarsia.graph import operators
from intarsia.graph.ir import Graph
from intarsia.native.codegen.fusion import simplify
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.nests import Loops
from intarsia.native.ir.values import Buffer, UnsupportedError, dense
from intarsia.native.lowering import apply_rules, check
from intarsia.native.nests.rules import RULES
from intarsia.native.targets import Target


def lower(graph: Graph, weights: Sequence[str], target: Target) -> Loops:
    """The inputs and these `weights` become arguments, and other weights become literals.

    Raises `UnsupportedError` with the operator and the reason.
    """
    builder = NestBuilder(target, graph.typical_sizes)
    names = (*graph.inputs, *weights)
    arguments = [(Buffer(kind.dtype, kind.numel), kind.shape) for kind in map(graph.types.__getitem__, names)]
    values = {name: dense(*argument) for name, argument in zip(names, arguments, strict=True)}
    try:
        for node in graph.nodes:
            builder.node = node.name
            if node.kind in operators.RANDOM or not graph.types.keys() >= {*node.inputs, *node.outputs}:
                raise UnsupportedError("it needs more than shapes to know the result's size")
            check(node, graph, RULES)
        results = apply_rules(builder, graph, values, RULES, {})
    except UnsupportedError as error:
        kind = next((node.kind for node in graph.nodes if node.name == builder.node), "the graph")
        raise UnsupportedError(f"{kind}: {error}") from None
    outputs = [buffer for buffer, _ in builder.finish(arguments, results).outputs]
    buffers = [buffer for buffer, _ in arguments]
    nests = simplify(builder.nests, buffers[: len(graph.inputs)], outputs, builder.typical)
    kinds = {node.name: node.kind.removeprefix("aten.") for node in graph.nodes}
    return Loops(nests, buffers, outputs, graph.typical_sizes, kinds)
