"""Running a graph on PyTorch's own operators."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from intarsia.graph import operators
from intarsia.graph.half_weights import widened_weights
from intarsia.graph.ir import Graph, Node, Ref, leaves
from intarsia.graph.lazy_fp32 import computed, lazily_widened
from intarsia.graph.sizes import Expr, evaluate
from intarsia.hardware.accelerators import fp32_products

Values = dict[str, Any]
Sizes = Mapping[str, Any]
Calls = Iterable[tuple[Sequence[torch.Tensor], Sizes]]


class Interpreter:
    """Calls each node in turn, and lets go of each value after its last reader."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        expiries = last_uses([(*node.inputs, *node.outputs) for node in graph.nodes], keep=graph.outputs)
        narrow = _narrow_weights(graph)
        self._steps = list(zip((_prepare(node, narrow) for node in graph.nodes), expiries, strict=True))
        self._outputs = [_reader(Ref(name), narrow) for name in graph.outputs]

    def __call__(
        self, inputs: Sequence[Any], sizes: Sizes, weights: Mapping[str, torch.Tensor] | None = None
    ) -> list[Any]:
        values: Values = dict(self._graph.weights if weights is None else weights)
        values.update(zip(self._graph.inputs, inputs, strict=True))
        for step, expired in self._steps:
            step(values, sizes)
            for name in expired:
                del values[name]
        return [computed(read(values, sizes)) for read in self._outputs if read]

    def watch(self, inputs: Sequence[Any], sizes: Sizes, observe: Callable[[str, Any], None]) -> None:
        """Run the graph, and show each value to `observe` once it is no longer needed."""
        values: Values = {**self._graph.weights, **dict(zip(self._graph.inputs, inputs, strict=True))}
        for step, expired in self._steps:
            step(values, sizes)
            for name in expired:
                observe(name, values.pop(name))
        for name in dict.fromkeys(self._graph.outputs):
            observe(name, values[name])


def last_uses(steps: Sequence[Iterable[str]], keep: Iterable[str]) -> list[list[str]]:
    """For each step, the names that no later step mentions."""
    last = {name: index for index, names in enumerate(steps) for name in names}
    kept = set(keep)
    expired: list[list[str]] = [[] for _ in steps]
    for name, index in last.items():
        if name not in kept:
            expired[index].append(name)
    return expired


def fold_constants(graph: Graph) -> Graph:
    """Compute once what depends on weights alone, such as a weight norm, and treat it as a weight."""
    values, remaining, narrow = dict(graph.weights), [], _narrow_weights(graph)
    for node in graph.nodes:
        if not _is_constant(node, graph, values):
            remaining.append(node)
        elif node.kind in operators.VIEWS and node.inputs[0] in narrow:
            _prepare(node, ())(values, {})
            narrow.update(node.outputs)
        else:
            with fp32_products(graph.device):
                _prepare(node, narrow)(values, {})
            values |= {name: computed(values[name]) for name in node.outputs}
    needed = {name for node in remaining for name in node.inputs}.union(graph.outputs)
    # Only an accelerator's backends read a weight that is stored more narrowly than its type.
    to_widen = narrow.intersection(graph.outputs)
    if graph.device.type == "cpu":
        to_widen |= narrow - _tables_for_native(remaining)
    weights = {name: x for name, x in values.items() if name in needed}
    weights |= widened_weights({name: x for name, x in weights.items() if name in to_widen})
    return replace(graph, nodes=tuple(remaining), weights=weights)


def _tables_for_native(nodes: Sequence[Node]) -> set[str]:
    """What is only looked up, in a graph that is made for `native`, which widens the rows that it reads."""
    if not any(node.kind in operators.OWN for node in nodes):
        return set()
    read = {name for node in nodes if node.kind != "aten.embedding" for name in node.inputs}
    return {node["weight"].name for node in nodes if node.kind == "aten.embedding"} - read


def _narrow_weights(graph: Graph) -> set[str]:
    types = graph.types
    return {name for name, x in graph.weights.items() if name in types and x.dtype != types[name].dtype}


def _is_constant(node: Node, graph: Graph, constants: Values) -> bool:
    return (
        node.is_pure
        and node.kind not in operators.ASSERTIONS
        and all(name in constants for name in node.inputs)
        and all(name in graph.types for name in node.outputs)
        and not any(isinstance(item, Expr) for item in leaves(node.arguments))
    )


def _prepare(node: Node, narrow: Container[str]) -> Callable[[Values, Sizes], None]:
    function = node.function or operators.resolve(node.op)
    varying = [(key, read) for key, argument in node.arguments.items() if (read := _reader(argument, narrow))]

    def step(values: Values, sizes: Sizes) -> None:
        arguments = dict(node.arguments)
        for key, read in varying:
            arguments[key] = read(values, sizes)
        result = function(**arguments)
        if isinstance(result, tuple | list):
            values.update(zip(node.outputs, result, strict=True))
        elif node.outputs:
            values[node.outputs[0]] = result

    return step


def _reader(argument: Any, narrow: Container[str]) -> Callable[[Values, Sizes], Any] | None:
    """How to get the argument's value during a call, or None if it never changes."""
    if isinstance(argument, Ref) and argument.name in narrow:
        return lambda values, sizes: lazily_widened(values[argument.name])
    if isinstance(argument, Ref):
        return lambda values, sizes: values[argument.name]
    if isinstance(argument, Expr):
        return lambda values, sizes: evaluate(argument, sizes)
    if isinstance(argument, list | tuple):
        items = [(item, _reader(item, narrow)) for item in argument]
        if any(read for _, read in items):
            return lambda values, sizes: [read(values, sizes) if read else item for item, read in items]
    return None
