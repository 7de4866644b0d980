"""What the live module would leave to PyTorch at run time, as outputs that a library checks after a call."""

import math
from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch

from intarsia.graph.ir import Graph, Node, Ref, TensorType

ASSERTION = "aten._assert_async"


def with_alarms(graph: Graph, needs_finite: Container[str]) -> tuple[Graph, list[str]]:
    """The graph without its assertions, and with an output for each message that is true if all is well.

    The nodes named in `needs_finite` answer NaN or Inf in another way than PyTorch does.
    """
    nodes, types, messages = list[Node](), dict(graph.types), dict[str, str]()

    def add(op: str, source: str, dtype: torch.dtype = torch.bool, **more: Any) -> str:
        name = f"%alarm {len(nodes)}"
        nodes.append(Node(name, f"aten.{op}", {"self": Ref(source), **more}, (name,)))
        types[name] = TensorType(dtype, () if op == "all.default" else types[source].shape)
        return name

    for node in graph.nodes:
        place = f" in {node.module}" if node.module else ""
        if node.kind == ASSERTION:
            holds = add("all.default", add("ne.Scalar", node["self"].name, other=0))
            messages[holds] = (
                f"The model's own check fails{place}: {node['assert_msg'] or 'a tensor is false'}"
            )
            continue
        for name in node.inputs if node.name in needs_finite else ():
            if types[name].dtype.is_floating_point:
                # A mask hides with -Inf.
                size = name if Ref(name) == node["attn_mask"] else add("abs.default", name, types[name].dtype)
                holds = add("all.default", add("lt.Scalar", size, other=math.inf))
                messages[holds] = (
                    f"NaN or Inf reaches {node.kind}{place}, where PyTorch's answer would differ"
                )
        nodes.append(node)
    watched = replace(graph, nodes=tuple(nodes), outputs=(*graph.outputs, *messages), types=types)
    return watched, [message.rstrip(".") for message in messages.values()]
