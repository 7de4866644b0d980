"""A graph with each of its nodes given to a backend, compiled and ready to run."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from intarsia import backends
from intarsia.backends.base import FULL_PRECISION, Compiled
from intarsia.contracts.probing import Faults, find_faults
from intarsia.errors import BackendError, IntarsiaError, summarize
from intarsia.graph import operators
from intarsia.graph.interpreter import last_uses
from intarsia.graph.ir import Graph, Node
from intarsia.graph.quiet import quietly
from intarsia.runtime.forking import survive_forks
from intarsia.runtime.guards import guarded


class Choice(NamedTuple):
    backend: str
    precision: str = FULL_PRECISION

    def __str__(self) -> str:
        return self.backend if self.precision == FULL_PRECISION else f"{self.backend} {self.precision}"


EAGER = Choice(backends.FALLBACK)
Cover: TypeAlias = tuple[Choice, ...]
"""A choice for each node of a graph, in order."""
Compile: TypeAlias = Callable[[str, Graph, Mapping[str, str]], Compiled]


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
        own = {
            node: choice.precision
            for node, choice in zip(graph.nodes, cover, strict=True)
            if choice.backend == backend
        }
        faults |= find_faults(backend, graph, own)
    return faults


def obey(graph: Graph, cover: Cover, faults: Faults) -> tuple[Cover, Faults]:
    """The cover with eager for each node that no guard can make safe, and the faults that remain."""
    guardable = {name: own for name, own in faults.items() if all(fault.is_guardable for fault in own)}
    moved = faults.keys() - guardable.keys()
    return tuple(
        EAGER if node.name in moved else choice for node, choice in zip(graph.nodes, cover, strict=True)
    ), guardable


class Executable:
    """Neighbours on one backend form one stage, and so one call, if it can mix their precisions."""

    def __init__(
        self, graph: Graph, cover: Cover, faults: Faults | None = None, compile: Compile = compile_region
    ) -> None:
        self._graph, self.cover = graph, cover
        stages = []
        stage_of = {
            c: Choice(c.backend) if backends.find(c.backend).mixes_precisions else c for c in set(cover)
        }
        for (backend, _), run in itertools.groupby(
            zip(graph.nodes, cover, strict=True), key=lambda pair: stage_of[pair[1]]
        ):
            precisions = dict(run)
            region = graph.region(list(precisions))
            by_name = {node.name: choice.precision for node, choice in precisions.items()}
            compiled = guarded(region, by_name, faults or {}, partial(compile, backend))
            stages.append((compiled, region.inputs, region.outputs))
        expiries = last_uses([(*inputs, *outputs) for _, inputs, outputs in stages], keep=graph.outputs)
        self._stages = list(zip(stages, expiries, strict=True))
        self._constants = {name: graph.weights[name] for name in graph.outputs if name in graph.weights}
        self._shared = _shares_memory(graph)
        survive_forks(self)

    def __call__(self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> list[torch.Tensor]:
        values = dict(zip(self._graph.inputs, inputs, strict=True), **self._constants)
        for (run, reads, writes), expired in self._stages:
            values.update(zip(writes, run([values[name] for name in reads], sizes), strict=True))
            for name in expired:
                del values[name]
        outputs = zip(self._graph.outputs, self._shared, strict=True)
        return [values[name].clone() if shared else values[name] for name, shared in outputs]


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
