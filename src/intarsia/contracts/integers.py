"""Where a graph computes with integers, and which of those are known to stay small."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from intarsia.graph import operators
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph, Node, Ref, leaves
from intarsia.grouping import grouped

SMALL = 2**24
"""Integers under this are whole even in fp32."""
_DIVISIONS = operators.aten("div floor_divide fmod remainder")
# From small operands, these can wrap around to a result that looks small.
_EXPLOSIVE = operators.aten("__lshift__ bitwise_left_shift cumprod pow prod")
_SELECTING = operators.aten("masked_fill scaled_dot_product_attention where")


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def is_narrow(dtype: torch.dtype) -> bool:
    return is_integer(dtype) and dtype != torch.int64


def is_small(values: Tensor) -> bool:
    # A table of bytes may be too large to widen.
    return (is_integer(values.dtype) and values.itemsize <= 2) or bool((values.float().abs() < SMALL).all())


def indices_of(node: Node) -> set[str]:
    arguments = [node[name] for name in operators.index_arguments(node.op)]
    return {item.name for item in leaves(arguments) if isinstance(item, Ref)}


def truncates(node: Node, graph: Graph) -> bool:
    """Whether it casts floats to integers."""
    source = node["src"] if node.kind == "aten.copy" else node["self"]
    return (
        node.kind in ("aten._to_copy", "aten.copy")
        and graph.types[source.name].dtype.is_floating_point
        and is_integer(graph.types[node.outputs[0]].dtype)
    )


def computes_with_integers(node: Node, graph: Graph) -> bool:
    """Booleans count too. Indices, and masks that choose between floats, don't."""
    if "empty" in node.kind or not graph.is_typed(node):
        return False
    if node.kind == operators.EXPERTS:
        return False
    operands = [graph.types[name].dtype for name in node.inputs if name not in indices_of(node)]
    results = [graph.types[name].dtype for name in node.outputs]
    if node.kind in _SELECTING:
        return any(map(is_integer, operands)) or not results[0].is_floating_point
    return truncates(node, graph) or any(is_integer(d) or d == torch.bool for d in operands or results)


def may_trap(node: Node, graph: Graph) -> bool:
    """Whether it may divide an integer by zero, or the least one by -1. Either can end a process."""
    return (
        node.kind in _DIVISIONS
        and (isinstance(node["other"], Ref) or node["other"] == -1)
        and not graph.types[node.outputs[0]].dtype.is_floating_point
    )


def unbounded_nodes(graph: Graph) -> set[Node]:
    """Those whose integers may be anything. The others, such as positions, follow from the sizes alone."""
    tainted, found = {*graph.inputs, *graph.weights}, set()
    for node in graph.nodes:
        numbers = [] if node.kind in operators.VIEWS else leaves(node.arguments)
        results = [graph.types[name].dtype for name in node.outputs if name in graph.types]
        if (
            tainted.intersection(node.inputs)
            or not node.is_pure
            or (node.kind in _EXPLOSIVE and any(map(is_integer, results)))
            or any(map(is_narrow, results))
            or any(type(number) is int and abs(number) >= 2**15 for number in numbers)
        ):
            tainted.update(node.outputs)
            found.add(node)
    return found


def chains(nodes: Sequence[Node], graph: Graph) -> list[list[Node]]:
    """The groups of these nodes that pass integers, or casts of them, to each other."""
    group_of: dict[Node, set[Node]] = {node: {node} for node in nodes}
    for node in nodes:
        for name in node.outputs:
            if graph.types[name].dtype.is_floating_point and node.kind != "aten._to_copy":
                continue
            for reader in graph.readers.get(name, ()):
                if reader in group_of and group_of[reader] is not group_of[node]:
                    merged = group_of[node] | group_of[reader]
                    group_of.update(dict.fromkeys(merged, merged))
    groups = grouped(nodes, lambda node: id(group_of[node]))
    return [group for group in groups.values() if sum(n.kind not in operators.VIEWS for n in group) > 1]


def integers_of(nodes: Iterable[Node], graph: Graph) -> list[str]:
    """The integer values that these nodes read or make. A view is represented by what it shows."""
    source: dict[str, str] = {}
    for node in graph.nodes:
        if node.kind in operators.VIEWS:
            source.update(dict.fromkeys(node.outputs, source.get(node.inputs[0], node.inputs[0])))
    names = (name for node in nodes for name in (*node.inputs, *node.outputs))
    return list(dict.fromkeys(source.get(n, n) for n in names if is_integer(graph.types[n].dtype)))


def large_finder(
    names: Collection[str], graph: Graph
) -> Callable[[Mapping[str, Tensor], Mapping[str, int]], set[str]]:
    """A function from the graph's inputs by name, and the sizes, to those of the values that aren't small."""
    nodes = []
    for node in graph.ancestors(list(names)):
        if node.kind == "aten._to_copy" and truncates(node, graph):
            # Inf has no integer, so a model can only discard it, as T5 does with the logarithm of zero.
            finite = f"{node.outputs[0]}/finite"
            zeros = {"self": node["self"], "nan": 0.0, "posinf": 0.0, "neginf": 0.0}
            nodes.append(Node(finite, "aten.nan_to_num.default", zeros, (finite,)))
            nodes.append(replace(node, arguments={**node.arguments, "self": Ref(finite)}))
        else:
            nodes.append(node)
    read = {name for node in nodes for name in node.inputs}.union(names)
    inputs = tuple(name for name in graph.inputs if name in read)
    compute = Interpreter(replace(graph, inputs=inputs, nodes=tuple(nodes), outputs=tuple(names)))

    def find_large(given: Mapping[str, Tensor], sizes: Mapping[str, int]) -> set[str]:
        values = compute([given[name] for name in inputs], sizes)
        return {name for name, value in zip(names, values, strict=True) if not is_small(value)}

    return find_large
