"""Applying the operator table to a graph: for the backend it gives steps, and for `evolve` loop nests."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from intarsia.graph import operators, spelled_attention
from intarsia.graph.ir import Graph, Node
from intarsia.graph.precisions import (
    FP32,
    INT8,
    INT8_ATTENTION,
    INT16,
    INT16_COARSE,
    INT16_WINOGRAD,
    Precision,
    named,
)
from intarsia.native.codegen.bands import in_bands, transforms_lines
from intarsia.native.codegen.fusion import simplify
from intarsia.native.codegen.nest_builder import LoopsBuilder, NestBuilder
from intarsia.native.ir.nests import Loops
from intarsia.native.ir.steps import Format, Lowered, Weights, arithmetic_for
from intarsia.native.ir.values import (
    DOUBLE,
    Buffer,
    Number,
    TooSlowError,
    UnsupportedError,
    Value,
    dense,
    terms,
)
from intarsia.native.ops import MAY_ROUND, RULES, complex_numbers, patterns
from intarsia.native.ops.context import Context, require
from intarsia.native.targets import Target

# Longer formulas run out of registers and take long to compile.
_MOST_TERMS = 48


def lower(region: Graph, precisions: Mapping[str, str], target: Target) -> Lowered:
    """`precisions` maps a node's name to its precision. Raises `UnsupportedError` with the reason."""
    builder, region = NestBuilder(target, region.ranges), complex_numbers.split(region)
    _check(builder, region)
    lowered = _apply_rules(builder, patterns.fuse(region), region.inputs, precisions)
    return replace(lowered, steps=in_bands(lowered.steps))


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
    integers = tuple(each for each in (INT16, INT8) if arithmetic_for(each, target) == each)
    for_attention = integers if target.rounds_attention else ()
    for_attention += (INT8_ATTENTION,) if target.attends_in_bytes else ()
    if spelled_attention.ending_at(node, graph):
        return for_attention
    with_int16 = replace(target, integer_bits=(16,))
    steps = lower(graph.region([node]), {node.name: INT16_COARSE.name}, with_int16).steps
    weights = [a for step in steps for a in step.arguments if isinstance(a, Weights)]
    sides, kernels = {matrix.winograd for matrix in weights} - {0}, {step.kernel.name for step in steps}
    rounds = any(matrix.blocking.format == Format.INT16 for matrix in weights)
    # The larger tiles pay even without int16.
    if any(map(transforms_lines, steps)):
        return (INT16_WINOGRAD,)
    if 4 in sides or (sides and INT16 in integers):
        is_coarse = 4 in sides and rounds and INT16 in integers
        offered = (*integers, INT16_WINOGRAD, *[INT16_COARSE] * is_coarse)
        return tuple(each for each in (INT16, INT16_WINOGRAD, INT16_COARSE, INT8) if each in offered)
    if rounds:
        return integers
    return for_attention if "attention" in kernels else ()


def _check(builder: NestBuilder, region: Graph) -> None:
    for node in region.nodes:
        builder.node = node.name
        _check_types(builder, node, region)


def _check_types(builder: NestBuilder, node: Node, region: Graph) -> None:
    names = (*node.inputs, *node.outputs)
    if node.kind in operators.RANDOM | operators.ASSERTIONS or not region.types.keys() >= set(names):
        raise UnsupportedError("it needs more than shapes to know the result's size")
    for name in names:
        if region.types[name].dtype not in builder.dtypes:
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
        precision = arithmetic_for(named(precisions.get(node.name, FP32.name)), builder.target)
        _define(Context(builder, node, region, values, precision))
    if missing := [name for name in region.outputs if name not in values]:
        raise UnsupportedError(f"no node computes {missing[0]}")
    return builder.finish(inputs, [values[name] for name in region.outputs])


def _define(c: Context, within: tuple[str, ...] = ()) -> None:
    """By the node's rule, or else by its decomposition. It is itself a part of the operators `within`."""
    try:
        results = _by_rule(c)
    except UnsupportedError as refusal:
        if isinstance(refusal, TooSlowError) or c.node.op in within:
            raise
        try:
            results = _by_decomposition(c, (*within, c.node.op))
        except TooSlowError:
            raise
        except UnsupportedError as cause:
            raise refusal from cause
    for name, value in results.items():
        c.values[name] = _stored_if_it_pays(c.builder, value, name, c.region)


def _by_rule(c: Context) -> dict[str, Value]:
    require(c.node.kind in RULES, "it has no kernel for this operator")
    results = RULES[c.node.kind](c)
    return _checked(
        c, dict(zip(c.node.outputs, results if isinstance(results, list) else [results], strict=False))
    )


def _by_decomposition(c: Context, within: tuple[str, ...]) -> dict[str, Value]:
    # It imports PyTorch's tracer, which takes a second and which most models never need.
    from intarsia.native.decomposition import decompose

    if c.node.kind in operators.PRODUCTS and c.result.dtype == DOUBLE:
        c.builder.limit_plain_work(c.region.flops(c.node) // 2)
    parts = decompose(c.node, c.region)
    values = {
        inner: _stored_if_it_pays(c.builder, c.value(outer), inner, parts)
        for inner, outer in zip(parts.inputs, c.node.inputs, strict=True)
    }
    for node in parts.nodes:
        _check_types(c.builder, node, parts)
        _define(Context(c.builder, node, parts, values, FP32), within)
    used = [name for number, name in enumerate(c.node.outputs) if c.is_used(number)]
    inside = replace(c, region=parts, values=values)
    return _checked(c, dict(zip(used, map(inside.value, parts.outputs), strict=True)))


def _checked(c: Context, results: dict[str, Value]) -> dict[str, Value]:
    for number, name in enumerate(c.node.outputs):
        kind, value = c.region.types[name], results.get(name)
        if value is None and kind.numel == 0:
            results[name] = Value(kind.shape, Number(0, kind.dtype))
        elif value is None:
            require(not c.is_used(number), f"its kernel doesn't compute the side result {number}")
        elif (value.shape, value.dtype) != (kind.shape, kind.dtype):
            raise UnsupportedError(
                f"its kernel gives {value.dtype}{value.shape}, not {kind.dtype}{kind.shape}"
            )
    return results


def _stored_if_it_pays(builder: NestBuilder, value: Value, name: str, region: Graph) -> Value:
    uses = len(region.readers.get(name, ())) + (name in region.outputs)
    pays = uses > 1 or sum(1 for _ in terms(value.term)) > _MOST_TERMS
    return builder.store(value) if pays and not value.is_cheap else value
