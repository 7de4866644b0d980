"""Compiling a graph with narrow weights on `native`, and writing down its pieces."""

from collections.abc import Iterator

from intarsia import backends
from intarsia.errors import BackendError
from intarsia.graph import narrow, operators
from intarsia.graph.entry import Entry
from intarsia.graph.ir import Graph, Node
from intarsia.graph.precisions import INT16
from intarsia.graph.sizes import evaluate
from intarsia.grouping import grouped
from intarsia.native.host_target import host_target
from intarsia.native.lowering import reduced_precisions
from intarsia.placement.pieces.description import module_span
from intarsia.runtime.executable import EAGER, Choice, Executable, graph_to_run, safe_executable
from intarsia.runtime.plan import Piece
from intarsia.units import plural

NATIVE = "native"
_MAY_ROUND = operators.CONVOLUTIONS | {"aten.scaled_dot_product_attention", "aten.matmul", "aten.bmm"}


def compiled(entry: Entry, rounds: bool = False) -> Executable:
    """With `rounds`, an encoder's attention and convolutions run in int16. Eager gets what is refused."""
    graph, native = graph_to_run(entry), backends.find(NATIVE)

    def choice(node: Node) -> Choice:
        if node.kind == narrow.LINEAR:
            return Choice(NATIVE, str(narrow.Width(node["weight_bits"], node["input_bits"])))
        may_round = (
            rounds and node.kind in _MAY_ROUND and INT16 in reduced_precisions(node, graph, host_target())
        )
        return Choice(NATIVE, INT16.name) if may_round else Choice(NATIVE)

    try:
        return safe_executable(graph, tuple(map(choice, graph.nodes)))
    except BackendError:
        # Asking about each node takes long, and few models need it.
        # Asked alone, it would refuse Intarsia's own operators too, and eager has no cache in pages.
        refused = {n for n in graph.nodes if n.kind not in operators.OWN and native.refusal(n, graph)}
        cover = (EAGER if node in refused else choice(node) for node in graph.nodes)
        return safe_executable(graph, tuple(cover))


def pieces(name: str, entry: Entry, executable: Executable) -> Iterator[Piece]:
    """One for each precision, since they alternate from product to product."""
    graph = graph_to_run(entry)
    choices = dict(zip(graph.nodes, executable.cover, strict=True))
    for choice, nodes in sorted(grouped(graph.nodes, choices.__getitem__).items()):
        is_narrow = nodes[0].kind == narrow.LINEAR
        reason = "the fewest bits that hold" if choice.rounds else ""
        yield Piece(
            entry=name,
            nodes=[node.name for node in nodes],
            backend=choice.backend,
            precision=choice.precision,
            device=str(graph.device),
            modules=plural(len(nodes), "product") if is_narrow and len(nodes) > 1 else module_span(nodes),
            flops=evaluate(sum(map(graph.flops, nodes)), graph.typical_sizes),
            bytes=evaluate(sum(map(graph.bytes_moved, nodes)), graph.typical_sizes),
            reason=f"{NATIVE} refuses it" if choice == EAGER else reason,
        )


def weights_read(step: Graph) -> tuple[int, float]:
    """The bytes of weights that one token's products read, and the mean bits of those weights."""
    sizes, nbytes, count = dict.fromkeys(step.ranges, 1), 0.0, 0
    for node in step.nodes:
        stored = [
            step.weights[name]
            for name in node.inputs
            if name in step.weights and step.weights[name].dim() > 1
        ]
        if stored and node.kind in (narrow.LINEAR, operators.EXPERTS, *operators.PRODUCTS):
            rows = (
                evaluate(step.types[node.outputs[0]].shape[0], sizes) if node["ends"] or node["offs"] else 1
            )
            nbytes += stored[0].nbytes * (rows / len(stored[0]) if node["ends"] or node["offs"] else 1)
            count += evaluate(step.flops(node), sizes) // 2
    return round(nbytes), 8 * nbytes / (count or 1)
