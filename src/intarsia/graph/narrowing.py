"""Finding a graph's products with the model's matrices, and putting narrow weights in their place."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from intarsia.graph import narrow, operators
from intarsia.graph.copies import identity
from intarsia.graph.ir import Graph, Node, Origin, Ref, TensorType

# The arguments that hold the input, the matrix and the bias, and whether the matrix is [depth, column].
_OPERANDS = {
    "aten.linear": ("input", "weight", "bias", False),
    "aten.addmm": ("mat1", "mat2", "self", True),
    "aten.mm": ("self", "mat2", "", True),
    "aten.matmul": ("self", "other", "", True),
    operators.EXPERTS: ("self", "mat2", "bias", True),
}


@dataclass(frozen=True, eq=False)
class Product:
    node: Node
    input: str
    origin: Origin
    bias: Ref | None

    @property
    def key(self) -> Hashable:
        """The same in every graph of one model."""
        return identity(self.origin.stack)


@dataclass(frozen=True, eq=False)
class NarrowMatrix:
    width: narrow.Width
    packed: Tensor
    balance: Tensor


@dataclass(frozen=True, eq=False)
class NarrowTable:
    """An embedding as int8 `codes`, with one of the `steps` for each row."""

    codes: Tensor
    steps: Tensor


def products(graph: Graph) -> list[Product]:
    found = (_product(node, graph) for node in graph.nodes if node.kind in _OPERANDS)
    return [product for product in found if product]


def lookups(graph: Graph) -> dict[Node, Tensor]:
    """The embeddings of an input's tokens, with their tables."""
    embeddings = (node for node in graph.nodes if node.kind == "aten.embedding")
    return {
        node: graph.weights[node["weight"].name]
        for node in embeddings
        if node["weight"].name in graph.weights and graph.types[node.outputs[0]].dtype == torch.float32
    }


def narrowed(
    graph: Graph, matrices: Mapping[Hashable, NarrowMatrix], tables: Mapping[Hashable, NarrowTable]
) -> Graph:
    """`matrices` go by `Product.key`, and `tables` by the identity of their originals."""
    weights, origins, types = dict(graph.weights), dict(graph.origins), dict(graph.types)

    def add(origin: Origin, **tensors: Tensor) -> list[Ref]:
        names = [f"{origin.name}{'.T' if origin.is_transposed else ''}@{part}" for part in tensors]
        origins[names[0]] = origin
        for name, tensor in zip(names, tensors.values(), strict=True):
            weights[name], types[name] = tensor, TensorType(tensor.dtype, tuple(tensor.shape))
        return list(map(Ref, names))

    replaced: dict[Node, list[Node]] = {}
    for product in products(graph):
        if matrix := matrices.get(product.key):
            packed, balance = add(product.origin, narrow=matrix.packed, balance=matrix.balance)
            arguments = {
                "input": Ref(product.input),
                "weights": packed,
                "balance": balance,
                "bias": product.bias,
                "ends": product.node["offs"],
                "columns": product.origin.stack.shape[1],
                **matrix.width._asdict(),
            }
            replaced[product.node] = [
                replace(product.node, op=f"{narrow.LINEAR}.default", arguments=arguments)
            ]
    for node, original in lookups(graph).items():
        if table := tables.get(identity(original)):
            codes, steps = add(Origin(node["weight"].name, original), codes=table.codes, steps=table.steps)
            replaced[node] = list(_scaled_lookup(node, codes, steps, types))
    nodes = tuple(new for node in graph.nodes for new in replaced.get(node, [node]))
    return without_unused(replace(graph, nodes=nodes, weights=weights, types=types, origins=origins))


def without_unused(graph: Graph) -> Graph:
    checked = (name for node in graph.nodes if node.kind in operators.ASSERTIONS for name in node.inputs)
    needed = set(graph.ancestors([*graph.outputs, *checked]))
    nodes = tuple(node for node in graph.nodes if node in needed or node.kind in operators.ASSERTIONS)
    names = {*graph.inputs, *graph.outputs, *(name for n in nodes for name in (*n.inputs, *n.outputs))}

    def kept(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name in names}

    return replace(
        graph, nodes=nodes, types=kept(graph.types), weights=kept(graph.weights), origins=kept(graph.origins)
    )


def _product(node: Node, graph: Graph) -> Product | None:
    *names, is_transposed = _OPERANDS[node.kind]
    x, matrix, bias = (node[name] for name in names)
    while (maker := graph.makers.get(matrix.name)) and _swaps_last_two(maker, graph):
        matrix, is_transposed = maker["self"], not is_transposed
    if matrix.name not in graph.weights or x.name in graph.weights or not graph.is_typed(node):
        return None
    origin = Origin(matrix.name, graph.weights[matrix.name], is_transposed)
    is_plain = (
        origin.tensor.dim() == (3 if node.kind == operators.EXPERTS else 2)
        and origin.tensor.numel() > 0
        and graph.types[x.name].dtype == graph.types[matrix.name].dtype == torch.float32
        and node["alpha"] in (None, 1)
        and node["beta"] in (None, 1)
    )
    if not is_plain or (bias and bias.name not in graph.weights):
        return None
    if bias and (origin.tensor.dim() > 2 or graph.types[bias.name].shape != origin.stack.shape[1:2]):
        return None
    return Product(node, x.name, origin, bias)


def _swaps_last_two(node: Node, graph: Graph) -> bool:
    rank = len(graph.types[node.outputs[0]].shape)
    if node.kind == "aten.transpose":
        return {node["dim0"] % rank, node["dim1"] % rank} == {rank - 2, rank - 1}
    if node.kind == "aten.permute":
        return [axis % rank for axis in node["dims"]] == [*range(rank - 2), rank - 1, rank - 2]
    return node.kind == "aten.t" and rank == 2


def _scaled_lookup(node: Node, codes: Ref, steps: Ref, types: dict[str, TensorType]) -> Iterator[Node]:
    (result,) = node.outputs
    *rows, width = types[result].shape
    parts = {"codes": (codes, torch.int8, width), "steps": (steps, torch.float32, 1)}
    for part, (table, dtype, size) in parts.items():
        types[f"{result}@{part}"] = TensorType(dtype, (*rows, size))
        arguments = {"weight": table, "indices": node["indices"]}
        yield replace(node, name=f"{node.name}@{part}", arguments=arguments, outputs=(f"{result}@{part}",))
    yield replace(
        node,
        op="aten.mul.Tensor",
        arguments={"self": Ref(f"{result}@codes"), "other": Ref(f"{result}@steps")},
    )
