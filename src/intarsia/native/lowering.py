"""From a region's nodes to kernel calls. Each module holds the rules for one family of operators."""

from collections.abc import Mapping

from intarsia.graph.ir import Graph, Node
from intarsia.native.codegen.builder import Builder
from intarsia.native.ir.steps import WINOGRAD, Format, Lowered, Weights
from intarsia.native.ir.values import C_TYPES, Buffer, UnsupportedError, Value, dense, terms
from intarsia.native.ops import attention, layout, patterns, pointwise, products, reductions, windows
from intarsia.native.ops.context import Context, Rule
from intarsia.native.targets import Target

_RULES: dict[str, Rule] = {
    kind: rule
    for family in (attention, layout, pointwise, products, reductions, windows)
    for kind, rule in family.RULES.items()
}
# Longer formulas run out of registers and take long to compile.
_MOST_TERMS = 48


def lower(region: Graph, precisions: Mapping[str, str], target: Target) -> Lowered:
    """`precisions` maps a node's name to its precision. Raises `UnsupportedError` with the reason."""
    builder = Builder(target, region.typical_sizes)
    for node in region.nodes:
        check(node, region, _RULES)
    region = patterns.fuse(region)
    inputs = [
        (Buffer(kind.dtype, kind.numel), kind.shape)
        for kind in (region.types[name] for name in region.inputs)
    ]
    values: dict[str, Value] = {
        name: dense(*given) for name, given in zip(region.inputs, inputs, strict=True)
    }
    return builder.finish(inputs, apply_rules(builder, region, values, _RULES, precisions))


def apply_rules(
    builder: Builder,
    region: Graph,
    values: dict[str, Value],
    rules: Mapping[str, Rule],
    precisions: Mapping[str, str],
) -> list[Value]:
    """The region's outputs, from the `values` of its inputs."""
    for node in region.nodes:
        builder.node = node.name
        context = Context(builder, node, region, values, precisions.get(node.name, "fp32"))
        results = rules[node.kind](context)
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
    return [values[name] for name in region.outputs]


def reduced_precisions(node: Node, graph: Graph, target: Target) -> tuple[str, ...]:
    """Only products with constant weights and attention have integer kernels."""
    if node.kind not in {*products.RULES, *windows.RULES, *attention.RULES}:
        return ()
    steps = lower(graph.region([node]), {node.name: WINOGRAD}, target).steps
    weights = [a for step in steps for a in step.arguments if isinstance(a, Weights)]
    if any(own.winograd for own in weights):
        return "int16", WINOGRAD, "int8"
    rounds = any(own.blocking.format == Format.INT16 for own in weights)
    return ("int16", "int8") if rounds or any(step.kernel.name == "attention" for step in steps) else ()


def check(node: Node, region: Graph, rules: Mapping[str, Rule]) -> None:
    if node.kind not in rules:
        raise UnsupportedError("it has no kernel for this operator")
    for name in (*node.inputs, *node.outputs):
        if region.types[name].dtype not in C_TYPES:
            raise UnsupportedError(f"it has no kernels for {region.types[name].dtype}")
