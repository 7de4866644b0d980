"""A graph with each of its nodes given to a backend, compiled and ready to run."""

import copy
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from intarsia import backends
from intarsia.backends.base import FULL_PRECISION, Compiled
from intarsia.backends.casting.offers import MULTIPLYING
from intarsia.backends.casting.simplifications import simplified
from intarsia.contracts.faults import Fault, Faults, find_faults
from intarsia.errors import BackendError, IntarsiaError, summarize
from intarsia.graph import operators
from intarsia.graph.bounds import find_bounds
from intarsia.graph.copies import HALF
from intarsia.graph.entry import Entry
from intarsia.graph.interpreter import fold_constants, last_uses
from intarsia.graph.ir import Graph, Node
from intarsia.graph.precisions import named
from intarsia.graph.quiet import quietly
from intarsia.runtime.captured import Captured, capture_refusal
from intarsia.runtime.forks import survive_forks
from intarsia.runtime.guards import guarded
from intarsia.runtime.layout import Piece


class Choice(NamedTuple):
    backend: str
    precision: str = FULL_PRECISION

    @property
    def rounds(self) -> bool:
        return named(self.precision).rounds

    def __str__(self) -> str:
        return f"{self.backend} {self.precision}" if self.rounds else self.backend


EAGER = Choice(backends.FALLBACK)
Cover: TypeAlias = tuple[Choice, ...]
"""A choice for each node of a graph, in order."""
Compile: TypeAlias = Callable[[str, Graph, Mapping[str, str]], Compiled]


def graph_to_run(entry: Entry) -> Graph:
    """With its constants folded, and with what an accelerator's precisions need to know."""
    graph = fold_constants(entry.graph)
    if graph.device.type == "cpu":
        return graph
    graph = simplified(graph)
    results = zip(graph.outputs, entry.result_dtypes, strict=False)
    only_returned = {name for name in graph.outputs if graph.outputs.count(name) == 1} - graph.readers.keys()
    rounded = {name: dtype for name, dtype in results if dtype in HALF and name in only_returned}
    return replace(graph, bounds=find_bounds(graph), rounded=rounded)


def with_threads(graph: Graph, pieces: Sequence[Piece]) -> Graph:
    """Held to the threads that were chosen for these pieces of it, if any were."""
    threads = next((piece.threads for piece in pieces if piece.threads), None)
    return replace(graph, threads=max(threads, 1)) if threads else graph


def compile_region(backend: str, region: Graph, precisions: Mapping[str, str]) -> Compiled:
    """Raises `BackendError`, whatever the backend itself raises."""
    try:
        with quietly(), torch.no_grad():
            return backends.find(backend).compile(region, precisions)
    except IntarsiaError:
        raise
    except Exception as error:
        raise BackendError(summarize(error)) from error


def probe(graph: Graph, cover: Cover) -> Faults:
    """The contracts that each node's backend breaks on it."""
    faults: dict[str, Any] = {}
    for backend in dict.fromkeys(choice.backend for choice in cover):
        pairs = zip(graph.nodes, cover, strict=True)
        precisions = {node: choice.precision for node, choice in pairs if choice.backend == backend}
        faults |= find_faults(backend, graph, precisions)
    return faults


def obey(graph: Graph, cover: Cover, faults: Faults) -> tuple[Cover, Faults]:
    """The cover with eager for each node that no guard can make safe, and the faults that remain."""
    # On an accelerator, a guard that reads values would wait for the device in every call.
    is_on_cpu = graph.device.type == "cpu"
    caught = {fault for fault in Fault if fault.is_guardable} if is_on_cpu else {Fault.LARGE_INTEGERS}
    guardable = {name: found for name, found in faults.items() if caught.issuperset(found)}
    return eager_for(faults.keys() - guardable.keys(), graph, cover), guardable


def eager_for(names: Container[str], graph: Graph, cover: Cover) -> Cover:
    pairs = zip(graph.nodes, cover, strict=True)
    return tuple(EAGER if node.name in names else choice for node, choice in pairs)


class Executable:
    """Neighbours on one backend form one stage, and so one call, if it can mix their precisions."""

    def __init__(
        self, graph: Graph, cover: Cover, faults: Faults | None = None, compile: Compile = compile_region
    ) -> None:
        self._graph, self.cover = graph, cover
        self._captured: Captured | None = None
        stages, self._backends = [], list[str]()
        for backend, precisions in _stages(graph, cover):
            region = graph.region(list(precisions))
            by_name = {node.name: choice.precision for node, choice in precisions.items()}
            compiled = guarded(region, by_name, faults or {}, partial(compile, backend))
            stages.append((compiled, region.inputs, region.outputs))
            self._backends.append(backend)
        expiries = last_uses([(*inputs, *outputs) for _, inputs, outputs in stages], keep=graph.outputs)
        self._stages = list(zip(stages, expiries, strict=True))
        self._constants = {name: graph.weights[name] for name in graph.outputs if name in graph.weights}
        self._shared = _shares_memory(graph)
        # A lone stage that takes and gives just what the graph does is called with no bookkeeping.
        is_lone = [ends for _, *ends in stages] == [[graph.inputs, graph.outputs]] and not any(self._shared)
        self._lone = stages[0][0] if is_lone and graph.device.type == "cpu" else None
        survive_forks(self)

    @property
    def is_captured(self) -> bool:
        return self._captured is not None

    def capture_refusal(self) -> str | None:
        for name in dict.fromkeys(choice.backend for choice in self.cover):
            if not backends.find(name).can_be_captured:
                return f"{name} can't be captured"
        return capture_refusal(self._graph)

    def captured(self) -> "Executable":
        """The same compiled stages, launched together from a captured graph."""
        twin = copy.copy(self)
        twin._captured = Captured(self._run_stages, self._graph.device)
        return twin

    def packed(self, mask: int) -> Compiled | None:
        """As `Backend.compile_packed`, if one backend has the whole graph."""
        if len(self._stages) != 1:
            return None
        (((compiled, _, _), _),) = self._stages
        precisions = {node.name: c.precision for node, c in zip(self._graph.nodes, self.cover, strict=True)}
        with quietly(), torch.no_grad():
            return backends.find(self.cover[0].backend).compile_packed(
                self._graph, precisions, mask, compiled
            )

    def time_nodes(self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> dict[str, float]:
        """As `Backend.time_nodes`, for the backends that can. It must have no guards."""
        values, times = dict(zip(self._graph.inputs, inputs, strict=True)), dict[str, float]()
        for backend, ((run, reads, writes), expired) in zip(self._backends, self._stages, strict=True):
            given = [values[name] for name in reads]
            times |= backends.find(backend).time_nodes(run, given, sizes)
            if len(self._stages) > 1:
                values.update(zip(writes, run(given, sizes), strict=True))
                values = {name: value for name, value in values.items() if name not in expired}
        return times

    def __call__(self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> list[torch.Tensor]:
        if self._lone:
            return list(self._lone(inputs, sizes))
        if self._graph.device.type == "cpu":
            return self._run_stages(inputs, sizes)
        # Compiled kernels and captured graphs go to the thread's current device.
        with torch.accelerator.device_index(self._graph.device.index):
            return list((self._captured or self._run_stages)(inputs, sizes))

    def _run_stages(self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> list[torch.Tensor]:
        values = dict(zip(self._graph.inputs, inputs, strict=True), **self._constants)
        for (run, reads, writes), expired in self._stages:
            values.update(zip(writes, run([values[name] for name in reads], sizes), strict=True))
            for name in expired:
                del values[name]
        outputs = zip(self._graph.outputs, self._shared, strict=True)
        return [values[name].clone() if shared else values[name] for name, shared in outputs]


def safe_executable(graph: Graph, cover: Cover) -> Executable:
    """With the guards, and the eager nodes, that the contracts call for."""
    return Executable(graph, *obey(graph, cover, probe(graph, cover)))


def _stages(graph: Graph, cover: Cover) -> Iterator[tuple[str, dict[Node, Choice]]]:
    """Each stage's backend and nodes. TF32 is a switch, so products in true fp32 stand apart from others."""
    mixes = {name: backends.find(name).mixes_precisions for name in {choice.backend for choice in cover}}
    pairs = list(zip(graph.nodes, cover, strict=True))
    products = () if graph.device.type == "cpu" else MULTIPLYING
    switches = {node: not choice.rounds for node, choice in pairs if node.kind in products}
    keys, is_exact = {}, next(iter(switches.values()), True)
    for node, choice in pairs:
        is_exact = switches.get(node, is_exact)
        keys[node] = choice.backend, is_exact if mixes[choice.backend] else choice.precision
    for (backend, _), run in itertools.groupby(pairs, key=lambda pair: keys[pair[0]]):
        yield backend, dict(run)


def _shares_memory(graph: Graph) -> list[bool]:
    """For each output, whether it may be a view of an input, a weight or another output.

    The caller may write to a result, and that must change nothing else.
    """
    source: dict[str, str] = {}
    for node in graph.nodes:
        if _may_alias(node):
            source.update(dict.fromkeys(node.outputs, source.get(node.inputs[0], node.inputs[0])))
    taken, shared = {*graph.inputs, *graph.weights}, []
    for name in graph.outputs:
        shared.append(source.get(name, name) in taken)
        taken.add(source.get(name, name))
    return shared


def _may_alias(node: Node) -> bool:
    schema = getattr(operators.resolve(node.op), "_schema", None)
    return schema is not None and any(result.alias_info for result in schema.returns)
