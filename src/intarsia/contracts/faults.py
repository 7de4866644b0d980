"""Which contracts a backend breaks on the very operators that a graph uses.

Each distinct operator is run on the hard inputs of the contracts, beside PyTorch, and so is each chain of
integer operators. There is no list of known faults: verdicts are measured, and cached by operator, dtypes,
backend version and processor.
"""

import hashlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from intarsia import backends, files, progress
from intarsia.backends.base import FULL_PRECISION
from intarsia.backends.casting import CastingBackend
from intarsia.contracts import integers
from intarsia.contracts.trials import Fault, Probe, all_that_apply, measure
from intarsia.graph import operators
from intarsia.graph.ir import Graph, Node, Ref, leaves
from intarsia.graph.sizes import evaluate
from intarsia.hardware.accelerators import device_key
from intarsia.units import plural

# Changed whenever the trials are, so that older verdicts are not reused.
_PROBE_VERSION = 5
# Compilers write scalar code for dimensions under about this size, and vector code for the others.
_FEW = 32

Faults = Mapping[str, frozenset[Fault]]
"""By the node's name."""
_Found = dict[Node, set[Fault]]


def find_faults(backend_name: str, graph: Graph, precisions: Mapping[Node, str]) -> Faults:
    """The faults of each of these nodes, at its precision."""
    if backend_name == backends.FALLBACK:
        return {}
    # A contract is about PyTorch's operators.
    precisions = {node: name for node, name in precisions.items() if node.kind not in operators.OWN}
    if graph.device.type != "cpu" and isinstance(backends.find(backend_name), CastingBackend):
        # The rounding is the casting pass's own, and the same on eager.
        precisions = dict.fromkeys(precisions, FULL_PRECISION)
    verdicts, unbounded = _Verdicts(backend_name, graph), integers.unbounded_nodes(graph)
    at_risk = [n for n in precisions if n in unbounded and integers.computes_with_integers(n, graph)]
    find = _by_operator if verdicts.backend.runs_single_nodes else _by_stage
    found = find(verdicts, precisions, at_risk)
    return {node.name: frozenset(faults) for node, faults in found.items() if faults}


def _by_operator(verdicts: "_Verdicts", precisions: Mapping[Node, str], at_risk: Sequence[Node]) -> _Found:
    graph, risky = verdicts.graph, set(at_risk)
    computing = {node for node in at_risk if node.kind not in operators.VIEWS}
    alone = [
        Probe([node], _alone(node, graph), precision, thorough=node in computing)
        for node, precision in precisions.items()
    ]
    # A bad index or a zero divisor is never tried, since it could take this process down.
    fusable = [n for n in at_risk if not integers.indices_of(n) and not integers.may_trap(n, graph)]
    # Most chains outlive the verdicts on their nodes, so one compile serves both.
    measured = verdicts.of(alone, along_with=list(_fusions(fusable, graph)))
    found = dict(zip(precisions, measured, strict=True))
    _excuse_small_positions(found, risky, graph)
    backend = verdicts.backend
    checks_indices = backend.checks_indices if graph.device.type == "cpu" else backend.asserts_indices
    for node, faults in found.items():
        if operators.index_arguments(node.op) and not checks_indices:
            faults.add(Fault.INDICES)
        if node in risky and integers.may_trap(node, graph) and not backend.checks_divisors:
            faults.add(Fault.DIVISOR)
    while True:
        staying = [node for node in fusable if all(fault.is_guardable for fault in found[node])]
        fusions = list(_fusions(staying, graph))
        wrong = [probe for probe, faults in zip(fusions, verdicts.of(fusions), strict=True) if faults]
        if not wrong:
            return found
        # A short one that fails may be all that is wrong with a longer one.
        for probe in [probe for probe in wrong if len(probe.nodes) == 1] or wrong:
            for node in probe.nodes:
                found[node].add(Fault.FUSED_INTEGERS)


def _by_stage(verdicts: "_Verdicts", precisions: Mapping[Node, str], at_risk: Sequence[Node]) -> _Found:
    """A backend that takes only whole regions has been judged on them, but not at the edges of integers."""
    graph, found = verdicts.graph, _Found()
    computing = {n for n in at_risk if n.kind not in operators.VIEWS and not integers.indices_of(n)}
    for is_given, run in itertools.groupby(graph.nodes, key=precisions.__contains__):
        stage = list(run)
        if not is_given or computing.isdisjoint(stage):
            continue
        if any(integers.may_trap(node, graph) for node in stage):
            found |= {node: {Fault.DIVISOR} for node in stage}
        elif verdicts.of([Probe(stage, graph.region(stage), precisions[stage[0]], only_integers=True)])[0]:
            found |= {node: {Fault.INTEGERS} for node in stage}
    return found


def _excuse_small_positions(found: _Found, at_risk: Collection[Node], graph: Graph) -> None:
    """A node that is wrong only on large integers may stay, behind a guard, if the sizes give it none."""
    watched = {
        node: integers.integers_of([node], graph)
        for node, faults in found.items()
        if Fault.LARGE_INTEGERS in faults and node not in at_risk
    }
    names = {name for values in watched.values() for name in values}
    large = integers.large_finder(sorted(names), graph)({}, graph.typical_sizes)
    for node, faults in found.items():
        if Fault.LARGE_INTEGERS in faults and (node not in watched or large.intersection(watched[node])):
            faults.remove(Fault.LARGE_INTEGERS)
            faults.add(Fault.INTEGERS)


def _alone(node: Node, graph: Graph) -> Graph:
    region, indices = graph.region([node]), integers.indices_of(node)
    looked_up = region.weights.keys() - indices if indices else ()
    # Its indices will reach few entries of a table, so one with large integers is filled like an input.
    tables = [
        name
        for name, weight in region.weights.items()
        if name in looked_up and integers.is_integer(weight.dtype) and not integers.is_small(weight)
    ]
    weights = {name: weight for name, weight in region.weights.items() if name not in tables}
    return replace(region, inputs=(*region.inputs, *tables), weights=weights)


def _fusions(nodes: Sequence[Node], graph: Graph) -> Iterator[Probe]:
    """A compiler that fuses nodes may skip the wrapping or the truncation between them.

    A chain can hide that from most inputs, so each narrow result is also tried with a cast to fp32 after it.
    And each cast from floats is tried after a product, which stands for whatever makes them.
    """
    for chain in integers.chains(nodes, graph):
        yield Probe(chain, graph.region(chain), only_integers=True)
        for node in chain:
            result, computes = node.outputs[0], node.kind not in operators.VIEWS
            is_passed_on = not set(chain).isdisjoint(graph.readers.get(result, ()))
            if computes and is_passed_on and integers.is_narrow(graph.types[result].dtype):
                arguments = {"self": Ref(result), "dtype": torch.float32}
                cast = Node("as_float", "aten._to_copy.default", arguments, (f"{result}/as_float",))
                types = {**graph.types, cast.outputs[0]: replace(graph.types[result], dtype=torch.float32)}
                pair = replace(graph, nodes=(node, cast), outputs=cast.outputs, types=types)
                yield Probe([node], pair.region(pair.nodes), only_integers=True)
    for node in nodes:
        if node.kind == "aten._to_copy" and integers.truncates(node, graph):
            half = f"{node.inputs[0]}/half"
            product = Node("doubled", "aten.mul.Tensor", {"self": Ref(half), "other": 2}, node.inputs)
            types = {**graph.types, half: graph.types[node.inputs[0]]}
            pair = replace(graph, nodes=(product, node), outputs=node.outputs, types=types, weights={})
            yield Probe([node], pair.region(pair.nodes), only_integers=True)


class _Verdicts:
    """Recalled from the cache, or measured and then kept there."""

    def __init__(self, backend_name: str, graph: Graph) -> None:
        self.backend, self.graph, self._name = backends.find(backend_name), graph, backend_name
        versions = (_PROBE_VERSION, self.backend.version(), str(torch.__version__))
        self._machine = (backend_name, *versions, device_key(graph.device))
        self._known: dict[str, list[str] | None] = {}

    def of(self, probes: Sequence[Probe], along_with: Sequence[Probe] = ()) -> list[set[Fault]]:
        """If any of the probes has to be run, those `along_with` them are run too."""
        keys = [self._key(probe) for probe in probes]
        if unknown := self._unknown(keys, probes):
            unknown |= self._unknown([self._key(probe) for probe in along_with], along_with)
            progress.say(f"Probing {plural(len(unknown), 'operator')} on {self._name} with hard inputs")
            found = measure(self.backend, list(unknown.values()))
            for key, probe in unknown.items():
                faults = found[probe] if probe in found else all_that_apply(probe)
                self._known[key] = sorted(fault.name for fault in faults)
                if probe in found:
                    files.remember("verdicts", key, self._known[key])
        return [{Fault[name] for name in self._known[key] or ()} for key in keys]

    def _key(self, probe: Probe) -> str:
        return files.digest(self._machine, _kind(probe), probe.precision)

    def _unknown(self, keys: Sequence[str], probes: Sequence[Probe]) -> dict[str, Probe]:
        """The smallest probe of each kind that has no verdict."""
        for key in set(keys) - self._known.keys():
            self._known[key] = files.recall("verdicts", key)
        untried = [(key, probe) for key, probe in zip(keys, probes, strict=True) if self._known[key] is None]
        sizes = self.graph.typical_sizes
        untried.sort(key=lambda pair: -evaluate(self.graph.bytes_moved(pair[1].nodes[0]), sizes))
        return dict(untried)


def _kind(probe: Probe) -> object:
    """All that picks a kernel. For integers that includes the constants, and roughly the shapes."""
    region = probe.region
    with_integers = any(integers.computes_with_integers(node, region) for node in region.nodes)
    order = {name: place for place, name in enumerate(region.types)}

    def describe_tensor(name: str, node: Node) -> object:
        kind, weight = region.types[name], region.weights.get(name)
        facts: list[object] = [str(kind.dtype), weight is not None]
        if with_integers:
            # A tensor with no dimensions is promoted as a number is.
            facts += [order[name], bool(kind.shape), name in region.outputs]
        if with_integers and probe.thorough:
            facts.append([min(n, 2) + (n >= _FEW) if isinstance(n, int) else None for n in kind.shape])
        if with_integers and weight is not None and not weight.is_floating_point():
            facts.append(None if integers.indices_of(node) else _content(weight))
        return str(facts)

    def describe(item: object, node: Node, is_listed: bool) -> object:
        if isinstance(item, Ref):
            return describe_tensor(item.name, node)
        is_operand = with_integers and not is_listed and node.kind not in operators.VIEWS
        is_number = isinstance(item, int | float)
        picks_a_kernel = isinstance(item, str | bool | torch.dtype | None) or (is_operand and is_number)
        return repr(item) if picks_a_kernel else "number"

    def describe_node(node: Node) -> object:
        arguments = {
            name: list(dict.fromkeys(describe(item, node, isinstance(value, list)) for item in leaves(value)))
            for name, value in node.arguments.items()
        }
        return node.op, arguments, [describe_tensor(name, node) for name in node.outputs if with_integers]

    return probe.only_integers, list(map(describe_node, region.nodes))


def _content(weight: torch.Tensor) -> str:
    return hashlib.sha256(weight.cpu().contiguous().numpy().tobytes()).hexdigest()
