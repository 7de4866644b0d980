"""A graph whose integers come out right on a runtime that has no PyTorch to fall back on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from intarsia.backends.base import FULL_PRECISION
from intarsia.contracts import integers
from intarsia.contracts.faults import Fault, find_faults
from intarsia.errors import BackendError
from intarsia.graph.ir import Graph, Node, Ref, TensorType

_WRONG_VALUES = {Fault.INTEGERS, Fault.LARGE_INTEGERS, Fault.FUSED_INTEGERS}
_HIGHEST_POWER = 16


def with_exact_integers(backend_name: str, graph: Graph) -> Graph:
    """Nodes that the backend gets wrong are spelled with other operators. Raises if any is still wrong."""
    wrong = _wrong_nodes(backend_name, graph)
    nodes, types, origins = list[Node](), dict(graph.types), dict[Node, Node]()
    for node in graph.nodes:
        spelling = _Spelling(node, types)
        if node in wrong and node.kind in _RULES and integers.is_integer(types[node.outputs[0]].dtype):
            _RULES[node.kind](spelling)
        if spelling.nodes:
            spelling.nodes[-1] = replace(spelling.nodes[-1], outputs=node.outputs)
        origins |= dict.fromkeys(spelling.nodes or [node], node)
        nodes += spelling.nodes or [node]
    respelled = replace(graph, nodes=tuple(nodes), types=types)
    if wrong and (left := _wrong_nodes(backend_name, respelled)):
        node = origins[left[0]]
        dtype = graph.types[(*node.inputs, *node.outputs)[0]].dtype
        raise BackendError(
            f"its {node.kind} on {dtype} can differ from PyTorch's (C-INT). "
            "Compute that outside the model, or use `intarsia optimize`"
        )
    return respelled


def _wrong_nodes(backend_name: str, graph: Graph) -> list[Node]:
    nodes = [node for node in graph.nodes if integers.computes_with_integers(node, graph)]
    faults = find_faults(backend_name, graph, dict.fromkeys(nodes, FULL_PRECISION))
    return [node for node in nodes if _WRONG_VALUES.intersection(faults.get(node.name, ()))]


class _Spelling:
    """The nodes that replace one. The last gives its result."""

    def __init__(self, node: Node, types: dict[str, TensorType]) -> None:
        self.node, self.types, self.nodes = node, types, list[Node]()

    @property
    def result(self) -> TensorType:
        return self.types[self.node.outputs[0]]

    def add(self, op: str, source: Ref, kind: TensorType | None = None, **more: Any) -> Ref:
        name = f"{self.node.name}_step_{len(self.nodes)}"
        self.nodes.append(Node(name, f"aten.{op}", {"self": source, **more}, (f"%{name}",), self.node.module))
        self.types[f"%{name}"] = kind or self.result
        return Ref(f"%{name}")


def _sum(s: _Spelling) -> None:
    """Runtimes add in floating point, but keep running sums whole."""
    value, dtype = s.node["self"], s.result.dtype
    shape = list(s.types[value.name].shape)
    for axis in (s.node["dim"] or range(len(shape))) if shape else ():
        value = s.add("cumsum.default", value, TensorType(dtype, tuple(shape)), dim=axis, dtype=dtype)
        shape[axis] = 1
        value = s.add("slice.Tensor", value, TensorType(dtype, tuple(shape)), dim=axis, start=-1)
    s.add("reshape.default", value, shape=list(s.result.shape))


def _power(s: _Spelling) -> None:
    value = base = s.node["self"]
    exponent = 2 if s.node.kind == "aten.square" else s.node["exponent"]
    if isinstance(base, Ref) and isinstance(exponent, int) and exponent <= _HIGHEST_POWER:
        for _ in range(exponent - 1):
            value = s.add("mul.Tensor", value, other=base)


def _left_over(s: _Spelling, quotient: Ref) -> Ref:
    return s.add("sub.Tensor", s.node["self"], other=s.add("mul.Tensor", quotient, other=s.node["other"]))


def _floored(s: _Spelling) -> Ref:
    return s.add("floor_divide.default", s.node["self"], other=s.node["other"])


def _truncated(s: _Spelling) -> Ref:
    quotient, flags = _floored(s), replace(s.result, dtype=torch.bool)
    is_inexact = s.add("ne.Scalar", _left_over(s, quotient), flags, other=0)
    is_negative = s.add("lt.Scalar", quotient, flags, other=0)
    went_down = s.add("logical_and.default", is_inexact, flags, other=is_negative)
    return s.add("add.Tensor", quotient, other=s.add("_to_copy.default", went_down, dtype=s.result.dtype))


def _division(s: _Spelling) -> None:
    if isinstance(s.node["self"], Ref):
        truncates = s.node.kind == "aten.fmod" or s.node["rounding_mode"] == "trunc"
        quotient = _truncated(s) if truncates else _floored(s)
        if s.node.kind != "aten.div":
            _left_over(s, quotient)


_RULES: dict[str, Callable[[_Spelling], None]] = {
    "aten.sum": _sum,
    **dict.fromkeys(("aten.pow", "aten.square"), _power),
    **dict.fromkeys(("aten.div", "aten.fmod", "aten.remainder"), _division),
}
