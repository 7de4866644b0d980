"""Tidying a freshly translated graph."""

from dataclasses import replace

from intarsia.graph import operators
from intarsia.graph.ir import Graph, Node, with_names


def tidy(graph: Graph) -> Graph:
    return _integers_first(_prune(graph))


def _prune(graph: Graph) -> Graph:
    """Drop repeated and unused nodes, and checks on sizes, which the guards make before a call."""
    renamed: dict[str, str] = {}
    seen: dict[str, tuple[str, ...]] = {}
    nodes = []
    for node in graph.nodes:
        arguments = with_names(node.arguments, lambda name: renamed.get(name, name))
        earlier = seen.setdefault(f"{node.op}{arguments}", node.outputs) if node.is_pure else node.outputs
        if _is_whole_slice(node):
            earlier = (arguments["self"].name,)
        if earlier == node.outputs:
            nodes.append(replace(node, arguments=arguments))
        renamed.update(zip(node.outputs, earlier, strict=True))
    outputs = tuple(renamed.get(name, name) for name in graph.outputs)
    graph = replace(graph, nodes=tuple(nodes), outputs=outputs)

    checks = [
        node
        for node in nodes
        if node.kind in operators.ASSERTIONS
        and not all(source.op in operators.PYTHON for source in graph.ancestors(node.inputs))
    ]
    live = {*checks, *graph.ancestors([*graph.outputs, *(name for node in checks for name in node.inputs)])}
    names = {name for node in live for name in (*node.inputs, *node.outputs)}.union(graph.inputs, outputs)
    return replace(
        graph,
        nodes=tuple(node for node in nodes if node in live),
        types={name: kind for name, kind in graph.types.items() if name in names},
        weights={name: weight for name, weight in graph.weights.items() if name in names},
    )


def _is_whole_slice(node: Node) -> bool:
    """Export keeps `x[:]` along a dynamic dimension, and drops it along a fixed one."""
    return node.kind == "aten.slice" and (node["start"], node["end"], node["step"]) == (0, 2**63 - 1, 1)


def _integers_first(graph: Graph) -> Graph:
    """Masks and positions go first, so that a backend that refuses them keeps the rest in one piece.

    Those that read only the inputs lead, since they are the likeliest to be refused.
    """
    ready, rest = set(graph.inputs), list(graph.nodes)
    first: list[Node] = []
    for constants in (None, graph.weights):
        ready.update(constants or ())
        waiting, rest = rest, []
        for node in waiting:
            is_due = ready.issuperset(node.inputs) and (node.inputs or constants is not None)
            if is_due and _is_discrete(node, graph):
                ready.update(node.outputs)
                first.append(node)
            else:
                rest.append(node)
    return replace(graph, nodes=(*first, *rest))


def _is_discrete(node: Node, graph: Graph) -> bool:
    is_known = bool(node.outputs) and node.is_pure and graph.is_typed(node)
    return is_known and not any(dtype.is_floating_point for dtype in graph.dtypes(node))
