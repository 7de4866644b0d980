"""Graphs and entry points as JSON. Reading builds plain data and looks names up; it never runs any."""

import collections
import dataclasses
import functools
import keyword
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import torch

from intarsia import files
from intarsia.graph import operators, sizes
from intarsia.graph.copies import HALF
from intarsia.graph.entry import Entry
from intarsia.graph.ir import Envelope, Graph, Node, Ref, TensorType
from intarsia.graph.signature import Parameter, Signature
from intarsia.graph.sizes import Expr, Guard, Range, Size
from intarsia.graph.structure import Tree, is_model_output

Json = Any
OutputBase = Callable[[str], type]
"""Loads a `model_output` class's module if that is trusted, and gives the base for a stand-in."""
_TORCH_CONSTANTS = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format)
}


def structure_digest(graph: Graph) -> str:
    """Equal for graphs that differ only in their names and their weights' values, such as repeated blocks."""
    order = (*graph.inputs, *graph.weights, *(name for node in graph.nodes for name in node.outputs))
    number = {name: str(index) for index, name in enumerate(order)}
    nodes = [(node.op, _encode(dict(node.arguments), number)) for node in graph.nodes]
    types = [str(graph.types.get(name)) for name in order]
    outputs = [number[name] for name in graph.outputs]
    return files.digest(len(graph.inputs), nodes, types, outputs, str(dict(graph.ranges)), graph.device)


def encode_graph(graph: Graph) -> Json:
    """All but the weights."""
    return {
        "device": str(graph.device),
        "ranges": {name: asdict(span) for name, span in graph.ranges.items()},
        "inputs": graph.inputs,
        "outputs": graph.outputs,
        "nodes": list(map(_encode_node, graph.nodes)),
        "types": {name: [_constant(t.dtype), list(map(_size, t.shape))] for name, t in graph.types.items()},
        "envelopes": {name: _encode(list(limits)) for name, limits in graph.envelopes.items()},
    }


def encode_entry(entry: Entry) -> Json:
    """All but the values of the weights and the state."""
    signature = entry.signature
    return {
        **encode_graph(entry.graph),
        "guards": [[_size(guard.left), guard.comparison, _size(guard.right)] for guard in entry.guards],
        "writes": entry.writes,
        "input_dtypes": list(map(_constant, entry.input_dtypes)),
        "result_dtypes": list(map(_constant, entry.result_dtypes)),
        "result": _encode_tree(entry.result),
        "parameters": [asdict(parameter) for parameter in signature.parameters],
        "defaults": _encode(dict(signature.defaults)),
        "arguments": {name: _encode_tree(tree) for name, tree in signature.arguments.items()},
        "fills": signature.fills,
        "any_order": signature.any_order,
        "result_orders": entry.result_orders,
        "assumes": _encode(dict(entry.assumes)),
        "padding_mask": entry.padding_mask,
        "unpadded": entry.unpadded,
    }


def decode_graph(data: Json, weights: Mapping[str, torch.Tensor], device: torch.device) -> Graph:
    """Raises `ValueError`, `KeyError` or `TypeError` if the data is not a well-formed graph."""
    graph = Graph(
        inputs=tuple(data["inputs"]),
        nodes=tuple(
            Node(n["name"], n["op"], _decode_fields(n["arguments"], device), tuple(n["outputs"]), n["module"])
            for n in data["nodes"]
        ),
        outputs=tuple(data["outputs"]),
        types={
            name: TensorType(decode_dtype(dtype), tuple(map(_parse_size, shape)))
            for name, (dtype, shape) in data["types"].items()
        },
        weights=weights,
        ranges={name: Range(**span) for name, span in data["ranges"].items()},
        device=device,
        envelopes={
            name: Envelope(*map(float, _decode(limits, device)))
            for name, limits in data.get("envelopes", {}).items()
        },
    )
    _check(graph)
    return graph


def decode_entry(
    data: Json,
    weights: Mapping[str, torch.Tensor],
    state: Mapping[str, torch.Tensor],
    device: torch.device,
    output_base: OutputBase,
    defers_imports: bool = False,
) -> Entry:
    """Raises as `decode_graph` does. With `defers_imports`, the first call finds the result's class."""
    graph = decode_graph(data, weights, device)
    _check_types(graph, state)
    signature = Signature(
        parameters=tuple(Parameter(**parameter) for parameter in data["parameters"]),
        defaults=_decode_fields(data["defaults"], device),
        arguments={name: _decode_tree(tree, output_base) for name, tree in data["arguments"].items()},
        fills=data["fills"],
        any_order=data["any_order"],
    )
    return Entry(
        graph=graph,
        signature=signature,
        padding_mask=data.get("padding_mask"),
        unpadded=(unpadded[0], unpadded[1]) if (unpadded := data.get("unpadded")) else None,
        result=_decode_tree(data["result"], output_base, defers_imports),
        input_dtypes=tuple(map(decode_dtype, data["input_dtypes"])),
        result_dtypes=tuple(map(decode_dtype, data["result_dtypes"])),
        guards=tuple(Guard(_parse_size(a), sign, _parse_size(b)) for a, sign, b in data["guards"]),
        result_orders=tuple(map(tuple, data["result_orders"])),
        assumes=_decode_fields(data["assumes"], device),
        state=state,
        writes=tuple(data["writes"]),
    )


def decode_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := _TORCH_CONSTANTS.get(name), torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def _check_types(graph: Graph, stored: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in stored.items():
        kind = graph.types[name]
        is_narrow = name in graph.weights and tensor.dtype in HALF and kind.dtype == torch.float32
        if kind != TensorType(kind.dtype if is_narrow else tensor.dtype, tuple(tensor.shape)):
            raise ValueError(f"the tensor {name} doesn't have its declared type")


def _check(graph: Graph) -> None:
    _check_types(graph, graph.weights)
    defined = {*graph.inputs, *graph.weights}
    for node in graph.nodes:
        operators.resolve(node.op)
        # Other compilers write argument names into source code.
        if unknown := node.arguments.keys() - (operators.defaults(node.op) or {"operands": None}).keys():
            raise ValueError(f"{node.op} has no argument {unknown.pop()!r}")
        if not defined.issuperset(node.inputs) or defined.intersection(node.outputs):
            raise ValueError(f"the node {node.name} is out of order")
        defined.update(node.outputs)
    if not defined.issuperset(graph.outputs):
        raise ValueError("an output is never computed")
    used = set().union(*(sizes.symbols_in(size) for kind in graph.types.values() for size in kind.shape))
    if not used <= graph.ranges.keys():
        raise ValueError("a size has no range")


def _encode_node(n: Node) -> Json:
    arguments = _encode(dict(n.arguments))
    return {"name": n.name, "op": n.op, "arguments": arguments, "outputs": n.outputs, "module": n.module}


def _size(size: Size) -> Json:
    return size if isinstance(size, int) else str(size)


def _parse_size(data: Json) -> Size:
    return data if type(data) is int else sizes.parse(data)


def _constant(value: object) -> str:
    return str(value).removeprefix("torch.")


def _encode(value: Any, rename: Mapping[str, str] | None = None) -> Json:
    match value:
        case Ref(name):
            return {"value": rename[name] if rename else name}
        case Expr():
            return {"size": str(value)}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"torch": _constant(value)}
        case torch.device():
            return {"device": "model"}
        case complex():
            return {"complex": str(value)}
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case list() | tuple():
            return [_encode(item, rename) for item in value]
        case dict():
            return {key: _encode(item, rename) for key, item in value.items()}
    return value


def _decode_fields(data: Json, device: torch.device) -> dict[str, Any]:
    return {key: _decode(item, device) for key, item in data.items()}


def _decode(data: Json, device: torch.device | None = None) -> Any:
    match data:
        case {"value": str(name)}:
            return Ref(name)
        case {"size": str(text)}:
            return sizes.parse(text)
        case {"torch": str(name)}:
            return _TORCH_CONSTANTS[name]
        case {"device": "model"}:
            return device
        case {"complex": str(text)}:
            return complex(text)
        case {"float": str(text)}:
            return float(text)
        case list():
            return [_decode(item, device) for item in data]
        case dict():
            raise ValueError(f"{str(data)[:60]} is not an argument")
    return data


def _encode_tree(tree: Tree) -> Json:
    data = {"kind": tree.kind, "children": list(map(_encode_tree, tree.children)), "keys": _encode(tree.keys)}
    if tree.container is not None:
        data["class"] = [tree.container.__module__, tree.container.__qualname__]
    return data | {"constant": _encode(tree.constant)}


def _decode_tree(data: Json, output_base: OutputBase, defers_imports: bool = False) -> Tree:
    kind, keys, container = data["kind"], tuple(_decode(data["keys"])), None
    if "class" in data:
        find = functools.partial(_find_class, kind, data["class"][0], data["class"][1], keys, output_base)
        container = _FoundLater(find, *data["class"]) if defers_imports and kind == "model_output" else find()
    children = tuple(_decode_tree(child, output_base) for child in data["children"])
    return Tree(kind, children, keys, _decode(data["constant"]), container)


class _FoundLater:
    """It stands in for a class in the making of instances, and in being saved."""

    def __init__(self, find: Callable[[], Any], module: str, qualified_name: str) -> None:
        self._find, self.__module__, self.__qualname__ = functools.cache(find), module, qualified_name

    def __call__(self, **fields: Any) -> Any:
        return self._find()(**fields)


def _find_class(
    kind: str, module: str, qualified_name: str, keys: tuple[Any, ...], output_base: OutputBase
) -> type | None:
    """The container's own class if it is at hand, or else a stand-in with its name and fields.

    Nothing is imported here, since importing a module runs it.
    """
    bases = (output_base(module),) if kind == "model_output" else ()
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    if kind in ("tuple", "list", "dict"):
        return found if found is collections.OrderedDict else None
    if not all(str(text).isidentifier() and not keyword.iskeyword(text) for text in (name, *keys)):
        raise ValueError(f"{name!r} is not a class with plain fields")
    if not isinstance(found, type):
        found = None
    if kind == "namedtuple":
        is_same = found and issubclass(found, tuple) and getattr(found, "__match_args__", ()) == keys
        return found if is_same else collections.namedtuple(name, keys)
    fields = {field.name for field in dataclasses.fields(found)} if dataclasses.is_dataclass(found) else set()
    if found and fields.issuperset(keys) and is_model_output(found) == (kind == "model_output"):
        return found
    if kind == "dataclass":
        return dataclasses.make_dataclass(name, keys)
    return dataclasses.make_dataclass(name, [(key, Any, None) for key in keys], bases=bases)
