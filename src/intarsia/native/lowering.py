"""Applying the operator table to a graph: for the backend it gives steps, and for `evolve` loop nests."""

from collections.abc import Mapping, Sequence

from intarsia.graph import operators
from intarsia.graph.ir import Graph, Node
from intarsia.graph.precisions import FP32, INT8, INT16, INT16_WINOGRAD, Precision, named
from intarsia.native.codegen.fusion import simplify
from intarsia.native.codegen.nest_builder import LoopsBuilder, NestBuilder
from intarsia.native.ir.nests import Loops
from intarsia.native.ir.steps import Format, Lowered, Weights
from intarsia.native.ir.values import C_TYPES, Buffer, UnsupportedError, Value, dense, terms
from intarsia.native.ops import MAY_ROUND, RULES, complex_numbers, patterns
from intarsia.native.ops.context import Context
from intarsia.native.targets import Target

# Longer formulas run out of registers and take long to compile.
_MOST_TERMS = 48


def lower(region: Graph, precisions: Mapping[str, str], target: Target) -> Lowered:
    """`precisions` maps a node's name to its precision. Raises `UnsupportedError` with the reason."""
    builder, region = NestBuilder(target, region.ranges), complex_numbers.split(region)
    _check(builder, region)
    return _apply_rules(builder, patterns.fuse(region), region.inputs, precisions)


def lower_to_nests(graph: Graph, weights: Sequence[str], target: Target) -> Loops:
    """The inputs and these `weights` become arguments, and other weights become literals.

    Raises `UnsupportedError` with the operator and the reason.
    """
    builder, kinds = LoopsBuilder(target, graph.ranges), {node.name: node.kind for node in graph.nodes}
    try:
        _check(builder, graph)
        lowered = _apply_rules(builder, graph, (*graph.inputs, *weights), {})
    except UnsupportedError as error:
        raise UnsupportedError(f"{kinds.get(builder.node, 'the graph')}: {error}") from None
    arguments, outputs = ([buffer for buffer, _ in ends] for ends in (lowered.inputs, lowered.outputs))
    nests = simplify(builder.nests, arguments[: len(graph.inputs)], outputs, builder.typical)
    kinds = {name: kind.removeprefix("aten.") for name, kind in kinds.items()}
    return Loops(nests, arguments, outputs, graph.typical_sizes, kinds)


def reduced_precisions(node: Node, graph: Graph, target: Target) -> tuple[Precision, ...]:
    """Only products with constant weights and attention have integer kernels."""
    if node.kind not in MAY_ROUND:
        return ()
    steps = lower(graph.region([node]), {node.name: INT16_WINOGRAD.name}, target).steps
    weights = [a for step in steps for a in step.arguments if isinstance(a, Weights)]
    if any(matrix.winograd for matrix in weights):
        return INT16, INT16_WINOGRAD, INT8
    rounds = any(matrix.blocking.format == Format.INT16 for matrix in weights)
    return (INT16, INT8) if rounds or any(step.kernel.name == "attention" for step in steps) else ()


def _check(builder: NestBuilder, region: Graph) -> None:
    for node in region.nodes:
        builder.node, names = node.name, (*node.inputs, *node.outputs)
        if node.kind in operators.RANDOM or not region.types.keys() >= set(names):
            raise UnsupportedError("it needs more than shapes to know the result's size")
        if node.kind not in RULES:
            raise UnsupportedError("it has no kernel for this operator")
        for name in names:
            if region.types[name].dtype not in C_TYPES:
                raise UnsupportedError(f"it has no kernels for {region.types[name].dtype}")


def _apply_rules(
    builder: NestBuilder, region: Graph, arguments: Sequence[str], precisions: Mapping[str, str]
) -> Lowered:
    inputs = [
        (Buffer(kind.dtype, kind.numel), kind.shape) for kind in map(region.types.__getitem__, arguments)
    ]
    values: dict[str, Value] = {name: dense(*given) for name, given in zip(arguments, inputs, strict=True)}
    for node in region.nodes:
        builder.node = node.name
        context = Context(builder, node, region, values, named(precisions.get(node.name, FP32.name)))
        results = RULES[node.kind](context)
        for name, value in zip(
            node.outputs, results if isinstance(results, list) else [results], strict=False
        ):
            kind = region.types[name]
            if (value.shape, value.dtype) != (kind.shape, kind.dtype):
                raise UnsupportedError(
                    f"its kernel gives {value.dtype}{value.shape}, not {kind.dtype}{kind.shape}"
                )
            uses = len(region.readers.get(name, ())) + (name in region.outputs)
            worth_storing = uses > 1 or sum(1 for _ in terms(value.term)) > _MOST_TERMS
            values[name] = builder.store(value) if worth_storing and not value.is_cheap else value
    if missing := [name for name in region.outputs if name not in values]:
        raise UnsupportedError(f"its kernel doesn't compute the side result {missing[0]}")
    return builder.finish(inputs, [values[name] for name in region.outputs])
