"""Reading an ONNX file into plain nodes and arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_HALF = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_DOMAINS = ("", "ai.onnx")


class UnsupportedError(Exception):
    """It says what of a node has no counterpart here."""


@dataclass(frozen=True)
class Node:
    """An input that is left out has an empty name. `proto` is the node as it was serialized."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    proto: bytes


@dataclass(frozen=True)
class Body:
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for branch in node.attributes.values():
                yield from branch.walk() if isinstance(branch, Body) else ()


def read_body(graph: onnx.GraphProto, constants: dict[str, np.ndarray]) -> Body:
    """Its initializers and constant nodes, and those of its branches, go to `constants`."""
    constants.update((tensor.name, numpy_helper.to_array(tensor)) for tensor in graph.initializer)
    nodes = []
    for node in graph.node:
        attributes = {each.name: _value(each, constants) for each in node.attribute}
        op = node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}"
        if op == "Constant":
            ((kind, value),) = attributes.items()
            constants[node.output[0]] = np.asarray(value, np.float32 if "float" in kind else None)
        else:
            proto = b"" if op == "If" else node.SerializeToString()
            nodes.append(Node(node.name, op, tuple(node.input), tuple(node.output), attributes, proto))
    return Body(tuple(nodes), tuple(output.name for output in graph.output))


def _value(attribute: onnx.AttributeProto, constants: dict[str, np.ndarray]) -> Any:
    match value := helper.get_attribute_value(attribute):
        case onnx.GraphProto():
            return read_body(value, constants)
        case TensorProto():
            return numpy_helper.to_array(value)
        case bytes():
            return value.decode()
        case [bytes(), *_]:
            return [item.decode() for item in value]
    return value


def opset_of(model: onnx.ModelProto) -> int:
    return max(each.version for each in model.opset_import if each.domain in _DOMAINS)


def widen(graph: onnx.GraphProto) -> bool:
    """Turn all that is in half precision into fp32, and say whether there was any."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    declared = [value.type.tensor_type for value in (*graph.input, *graph.output, *graph.value_info)]
    tensors = [x for x in (*graph.initializer, *(a.t for a in attributes)) if x.data_type in _HALF]
    types = [kind for kind in declared if kind.elem_type in _HALF]
    casts = [attribute for attribute in attributes if attribute.name == "to" and attribute.i in _HALF]
    for tensor in tensors:
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
        )
    for kind in types:
        kind.elem_type = TensorProto.FLOAT
    for cast in casts:
        cast.i = TensorProto.FLOAT
    branches = [widen(attribute.g) for attribute in attributes if attribute.HasField("g")]
    return bool(tensors or types or casts) or any(branches)
