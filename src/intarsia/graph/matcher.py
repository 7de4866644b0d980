"""Finding where a graph computes the same as a small one, at its typical sizes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from intarsia.graph import operators
from intarsia.graph.ir import Graph, Node, Ref, TensorType, leaves, map_leaves
from intarsia.graph.sizes import Expr, evaluate


@dataclass(frozen=True)
class Match:
    """`values` gives the graph's name for each of the pattern's."""

    nodes: Sequence[Node]
    values: Mapping[str, str]


def at_typical_sizes(graph: Graph) -> Graph:
    sizes = graph.typical_sizes

    def fixed(item: Any) -> Any:
        return evaluate(item, sizes) if isinstance(item, Expr) else item

    return replace(
        graph,
        nodes=tuple(replace(node, arguments=map_leaves(fixed, node.arguments)) for node in graph.nodes),
        types={name: TensorType(kind.dtype, kind.shape_at(sizes)) for name, kind in graph.types.items()},
        ranges={},
    )


class Matcher:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._fixed = graph, at_typical_sizes(graph)
        self._makers = {name: node for node in self._fixed.nodes for name in node.outputs}

    def matches(self, pattern: Graph, taken: Collection[str]) -> Iterator[Match]:
        """The pattern has fixed sizes.

        Nodes whose names are `taken`, which may grow meanwhile, are left out.
        """
        last, *others = [
            node for node in reversed(pattern.nodes) if pattern.readers.keys().isdisjoint(node.outputs)
        ]
        makers = {name: node for node in pattern.nodes for name in node.outputs}

        def extensions(sink: Node, values: dict[str, str], nodes: dict[str, str]) -> Iterator[Any]:
            for candidate in (node for node in self._fixed.nodes if node.op == sink.op):
                tried = dict(values), dict(nodes)
                if self._unify(pattern, makers, sink, candidate, *tried, taken):
                    yield tried

        for found in extensions(last, {}, {}):
            for sink in others:
                found = found and next(extensions(sink, *found), None)
            if found:
                values, names = found[0], set(found[1].values())
                nodes = [node for node in self._graph.nodes if node.name in names]
                region = self._graph.region(nodes)
                # One call must do: nothing else may need its inner values, or lie between two of its nodes.
                is_closed = {values[name] for name in pattern.outputs}.issuperset(region.outputs)
                is_closed &= {*region.inputs, *region.weights}.issuperset(map(values.get, pattern.inputs))
                if is_closed and names.isdisjoint(node.name for node in self._graph.ancestors(region.inputs)):
                    yield Match(nodes, values)

    def _unify(
        self,
        pattern: Graph,
        makers: Mapping[str, Node],
        sink: Node,
        candidate: Node,
        values: dict[str, str],
        nodes: dict[str, str],
        taken: Collection[str],
    ) -> bool:
        """Walk back from both, and extend `values` and `nodes` for as long as they agree."""
        waiting: list[tuple[Node, Node | None]] = [(sink, candidate)]
        while waiting:
            ours, theirs = waiting.pop()
            if theirs is None or theirs.name in taken or nodes.get(ours.name, theirs.name) != theirs.name:
                return False
            if ours.name in nodes:
                continue
            if theirs.name in nodes.values() or _form(ours) != _form(theirs):
                return False
            nodes[ours.name] = theirs.name
            for name, other in zip(_names(ours), _names(theirs), strict=True):
                if values.setdefault(name, other) != other or pattern.types.get(
                    name
                ) != self._fixed.types.get(other):
                    return False
                if name in makers and name not in ours.outputs:
                    waiting.append((makers[name], self._makers.get(other)))
        return True


def _arguments(node: Node) -> list[tuple[str, Any]]:
    return sorted({**operators.defaults(node.op), **node.arguments}.items())


def _form(node: Node) -> str:
    return repr(
        (
            node.op,
            len(node.outputs),
            map_leaves(lambda item: ... if isinstance(item, Ref) else item, _arguments(node)),
        )
    )


def _names(node: Node) -> list[str]:
    return [*(item.name for item in leaves(_arguments(node)) if isinstance(item, Ref)), *node.outputs]


def gather(graph: Graph, groups: Sequence[Sequence[Node]]) -> Graph:
    """The same graph, in an order that keeps each group's nodes together."""
    group_of = {node: group for group in groups for node in group}
    waiting = [group_of.get(node, [node]) for node in graph.nodes if group_of.get(node, [node])[-1] is node]
    ready, order = {*graph.inputs, *graph.weights}, list[Node]()
    while waiting:
        runnable = (
            group
            for group in waiting
            if all(
                name in ready or any(name in maker.outputs for maker in group)
                for node in group
                for name in node.inputs
            )
        )
        if (group := next(runnable, None)) is None:
            return graph  # Two groups wait for each other.
        waiting.remove(group)
        order += group
        ready.update(name for node in group for name in node.outputs)
    return replace(graph, nodes=tuple(order))
