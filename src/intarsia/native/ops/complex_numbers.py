"""Complex tensors, each as two real ones. The nodes that this makes never leave the generator.

An operator that treats both parts alike runs once on each. Any other becomes a node of the namespace
`complex`, which takes a list of the two parts for each complex operand, and gives both for a complex result.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch

from intarsia.graph import operators
from intarsia.graph.ir import Graph, Node, Ref, TensorType, leaves, map_leaves
from intarsia.native.ir.values import FLOAT, Value
from intarsia.native.ops.context import Context, Rule, require
from intarsia.native.ops.fourier import side_by_side
from intarsia.native.ops.pointwise import apply

COMPLEX = torch.complex64
_PARTS = ("real", "imag")
_ALIKE = (operators.VIEWS | operators.LOOKUPS) | operators.aten("""
    cat constant_pad_nd copy cumsum flip mean neg new_zeros pad repeat roll select_scatter slice_scatter stack
    sum zeros zeros_like
""")


def split(region: Graph) -> Graph:
    """The region's complex inputs and outputs get a last dimension of 2, as from `view_as_real`."""
    shapes = {name: kind.shape for name, kind in region.types.items() if kind.dtype == COMPLEX}
    if not shapes:
        return region
    parts = {name: [Ref(f"{name}:{part}") for part in _PARTS] for name in shapes}
    types, weights = dict(region.types), dict(region.weights)
    for name, shape in shapes.items():
        types[name] = TensorType(FLOAT, (*shape, 2))
        types |= {part.name: TensorType(FLOAT, shape) for part in parts[name]}
        if name in weights:
            pairs = torch.view_as_real(weights.pop(name).resolve_conj())
            weights |= {part.name: half for part, half in zip(parts[name], pairs.unbind(-1), strict=True)}
    nodes = [
        Node(part.name, "aten.select.int", {"self": Ref(name), "dim": -1, "index": index}, (part.name,))
        for name in region.inputs
        for index, part in enumerate(parts.get(name, ()))
    ]
    nodes += (made for node in region.nodes for made in _over_parts(node, parts))
    nodes += (
        Node(name, "aten.stack.default", {"tensors": parts[name], "dim": -1}, (name,))
        for name in dict.fromkeys(region.outputs)
        if name in parts and name not in region.inputs
    )
    return replace(region, nodes=tuple(nodes), types=types, weights=weights)


def _over_parts(node: Node, parts: dict[str, list[Ref]]) -> Iterator[Node]:
    def arguments(choose: Callable[[list[Ref]], Any]) -> dict[str, Any]:
        return map_leaves(
            lambda item: choose(parts[item.name]) if isinstance(item, Ref) and item.name in parts else item,
            {**operators.defaults(node.op), **node.arguments},
        )

    names = {*node.inputs, *node.outputs}
    if parts.keys().isdisjoint(names):
        yield node
        return
    indices = leaves([node[argument] for argument in operators.index_arguments(node.op)])
    is_all_complex = parts.keys() >= names - {index.name for index in indices if index}
    if node.kind in _ALIKE and is_all_complex and not node["value"]:
        for index in range(2):
            outputs = tuple(parts[name][index].name for name in node.outputs)
            yield replace(node, arguments=arguments(itemgetter(index)), outputs=outputs)
    else:
        outputs = tuple(part.name for name in node.outputs for part in parts.get(name, [Ref(name)]))
        op = node.op.replace("aten.", "complex.")
        yield replace(node, op=op, arguments=arguments(list), outputs=outputs)


def _parts(c: Context, name: str = "self") -> list[Any]:
    """Of any operand. A real one has no second part."""
    value = c[name]
    return (
        [value.real, value.imag]
        if isinstance(value, complex)
        else value
        if isinstance(value, list)
        else [value]
    )


def _both(c: Context, name: str = "self") -> list[Any]:
    return [*_parts(c, name), 0][:2]


def _sum(template: str) -> Rule:
    def lower(c: Context) -> list[Value]:
        require(c["alpha"] == 1, "it has no kernel for this overload")
        return [apply(c, template, *pair) for pair in zip(_both(c), _both(c, "other"), strict=True)]

    return lower


def _product(c: Context) -> list[Value]:
    left, right = sorted((_parts(c), _parts(c, "other")), key=len)
    if len(left) == 1:
        return [apply(c, "{0} * {1}", *left, part) for part in [*right, 0][:2]]
    return [apply(c, text, *left, *right) for text in ("{0} * {2} - {1} * {3}", "{0} * {3} + {1} * {2}")]


def _quotient(c: Context) -> list[Value]:
    left, right = _both(c), _parts(c, "other")
    if len(right) == 1:
        return [apply(c, "{0} / {1}", part, *right) for part in left]
    # In fp64, no square overflows.
    tops = ("(double){0} * {2} + (double){1} * {3}", "(double){1} * {2} - (double){0} * {3}")
    return [
        apply(c, f"({top})" + " / ((double){2} * {2} + (double){3} * {3})", *left, *right) for top in tops
    ]


def _of_parts(*templates: str) -> Rule:
    return lambda c: [apply(c, template, *_both(c)) for template in templates]


def _from_pairs(c: Context) -> list[Value]:
    pairs, rank = c.floats("self"), len(c.result.shape)
    require(pairs.shape == (*c.result.shape, 2), "its pairs don't match its result")
    return [pairs.narrow(rank, index, 1).arrange(range(rank)) for index in range(2)]


_RULES: dict[str, Rule] = {
    "add": _sum("{0} + {1}"),
    "sub": _sum("{0} - {1}"),
    "mul": _product,
    "div": _quotient,
    "abs": _of_parts("sqrt((double){0} * {0} + (double){1} * {1})"),
    "angle": _of_parts("wide_atan2({1}, {0})"),
    "exp": _of_parts("exponential({0}) * cosf({1})", "exponential({0}) * sinf({1})"),
    "_conj": _of_parts("{0}", "-{1}"),
    "conj_physical": _of_parts("{0}", "-{1}"),
    "_to_copy": lambda c: _of_parts("{0}", "{1}")(c) if c.result.dtype == FLOAT else [],
    "real": lambda c: _parts(c)[0],
    "imag": lambda c: _parts(c)[1],
    "complex": lambda c: [apply(c, "{0}", c[part]) for part in _PARTS],
    "polar": lambda c: [apply(c, f"{{0}} * {f}({{1}})", c["abs"], c["angle"]) for f in ("cosf", "sinf")],
    "view_as_complex": _from_pairs,
    "view_as_real": lambda c: side_by_side(c.builder, _parts(c)),
}
RULES = {f"complex.{name}": rule for name, rule in _RULES.items()}
