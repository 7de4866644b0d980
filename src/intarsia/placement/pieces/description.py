"""Writing down a cover as the pieces of a plan."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from intarsia.graph.ir import Graph, Node
from intarsia.graph.sizes import evaluate
from intarsia.runtime.executable import Choice
from intarsia.runtime.plan import Piece


def pieces_of(
    entry: str, graph: Graph, choices: Mapping[Node, Choice], device: str
) -> Iterator[tuple[Piece, list[Node]]]:
    """Each run of nodes that have one choice."""
    for choice, run in itertools.groupby(choices, key=choices.__getitem__):
        nodes = list(run)
        piece = Piece(
            entry=entry,
            nodes=[node.name for node in nodes],
            backend=choice.backend,
            precision=choice.precision,
            device=device,
            modules=module_span(nodes),
            flops=evaluate(sum(map(graph.flops, nodes)), graph.typical_sizes),
            bytes=evaluate(sum(map(graph.bytes_moved, nodes)), graph.typical_sizes),
        )
        yield piece, nodes


def module_span(nodes: Sequence[Node]) -> str:
    """The first and the last of the innermost modules. A parent only adds its residual, or a mask."""
    named = dict.fromkeys(node.module for node in nodes if node.module)
    parents = {name[:end] for name in named for end, character in enumerate(name) if character == "."}
    modules = [name for name in named if name not in parents]
    return " to ".join(dict.fromkeys(modules[:1] + modules[-1:]))
