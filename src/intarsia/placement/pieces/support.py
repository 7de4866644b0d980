"""Which backend can run which node at which precision, and why not the others."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from intarsia.backends import Backend
from intarsia.backends.base import FULL_PRECISION
from intarsia.contracts.faults import Faults
from intarsia.graph.entry import Entry
from intarsia.graph.ir import Graph, Node
from intarsia.graph.operators import EXPERTS
from intarsia.runtime.executable import EAGER, Choice, Cover
from intarsia.runtime.plan import Refusal


class Support:
    """With `exclusive`, eager gets only the nodes that none of the backends runs."""

    def __init__(self, graph: Graph, entry: Entry, backends: Mapping[str, Backend], exclusive: bool) -> None:
        self.graph, self.backends, self.exclusive = graph, backends, exclusive
        self._reasons: dict[str, dict[Node, str]] = {name: {} for name in backends}
        self._precisions: dict[str, dict[Node, Sequence[str]]] = {name: {} for name in backends}
        for name, backend in backends.items():
            for node in graph.nodes:
                if reason := backend.refusal(node, graph):
                    self._reasons[name][node] = reason
                else:
                    self._precisions[name][node] = backend.precisions(node, graph)
        self.exact = exact_nodes(graph, entry)

    def choices(self, backend: str, nodes: Sequence[Node] | None = None) -> list[Choice]:
        """Its full precision, then each other one that it offers for some node that may use it."""
        free = (node for node in nodes or self.graph.nodes if node not in self.exact)
        offered = (
            p for node in free if not self.reason(backend, node) for p in self._precisions[backend][node]
        )
        return [Choice(backend, precision) for precision in dict.fromkeys((FULL_PRECISION, *offered))]

    def reason(self, backend: str, node: Node) -> str | None:
        return self._reasons[backend].get(node)

    def refuse(self, backend: str, nodes: Iterable[Node], reason: str) -> None:
        for node in nodes:
            self._reasons[backend].setdefault(node, reason)

    def refuse_moved(self, before: Cover, after: Cover, found: Faults) -> None:
        """The nodes that a contract took from their backend."""
        for node, was, now in zip(self.graph.nodes, before, after, strict=True):
            if was != now:
                worst = min(found[node.name], key=lambda fault: (fault.is_guardable, fault))
                self.refuse(was.backend, [node], str(worst))

    def cover(self, choice: Choice, nodes: Sequence[Node] | None = None) -> Cover:
        """The choice for each node that it suits, and the next best for the others."""
        nodes = self.graph.nodes if nodes is None else nodes
        offered = self._precisions[choice.backend] if choice != EAGER else {}
        if not any(choice.precision in offered.get(node, ()) for node in nodes if node not in self.exact):
            choice = Choice(choice.backend)
        return tuple(self.nearest(choice, node) for node in nodes)

    def refusals(self, entry_name: str) -> list[Refusal]:
        refused = [(name, node, why) for name, found in self._reasons.items() for node, why in found.items()]
        return count_refusals(entry_name, refused)

    def nearest(self, choice: Choice, node: Node) -> Choice:
        if choice == EAGER or node not in self._reasons[choice.backend]:
            if choice == EAGER or node not in self.exact:
                return choice
            offered, backend = self._precisions[choice.backend][node], self.backends[choice.backend]
            return choice if len(offered) == 1 and backend.mixes_precisions else Choice(choice.backend)
        others = (Choice(name) for name in self.backends if node not in self._reasons[name])
        return next(others, EAGER) if self.exclusive else EAGER


def count_refusals(entry_name: str, refused: Iterable[tuple[str, Node, str]]) -> list[Refusal]:
    """From a backend, a node and a reason each."""
    counts = Counter((backend, node.kind, reason) for backend, node, reason in refused)
    return [Refusal(entry_name, backend, kind, n, reason) for (backend, kind, reason), n in counts.items()]


def exact_nodes(graph: Graph, entry: Entry) -> set[Node]:
    """Integer results must be equal, and an error in the state would grow from call to call.

    A rounded router would now and then choose another expert, which no sample need show, and nearly all of
    such a model comes before a router. On an accelerator, its own half precision has that error too.
    """
    if graph.device.type == "cpu" and any(node.kind == EXPERTS for node in graph.nodes):
        return set(graph.nodes)
    results, updates = graph.outputs[: len(entry.result_dtypes)], graph.outputs[len(entry.result_dtypes) :]
    discrete = [name for name in results if name not in graph.types or not _is_inexact(graph, name)]
    return set(graph.ancestors([*discrete, *updates]))


def _is_inexact(graph: Graph, name: str) -> bool:
    return graph.types[name].dtype.is_floating_point or graph.types[name].dtype.is_complex
