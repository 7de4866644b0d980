"""Which contracts a backend breaks on the very operators that a graph uses.

Each distinct operator is run on the hard inputs of the contracts, beside PyTorch. There is no list of known
faults: verdicts are measured, and cached by operator, dtypes, backend version and processor.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial

import torch
from torch import Tensor

from intarsia import backends, files, progress
from intarsia.backends.base import FULL_PRECISION
from intarsia.errors import summarize
from intarsia.graph import operators
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph, Node, Ref, leaves, map_leaves
from intarsia.graph.quiet import quietly
from intarsia.graph.sizes import evaluate
from intarsia.hardware import cpu
from intarsia.units import plural

# Changed whenever the inputs below are, so that older verdicts are not reused.
_PROBE_VERSION = 3
# Samples judge the rounding. Here a result only has to be recognizably the same, even if ill-conditioned.
_LOOSE = 0.25
_FP64 = 1e-10


class Fault(StrEnum):
    """A guard can catch the first three. A node with any other must run elsewhere."""

    SPECIAL_VALUES = "it doesn't pass NaN and Inf on as PyTorch does (C-EXC-01)"
    MASKED_ROWS = "it doesn't treat a fully masked row as PyTorch does (C-EXC-01)"
    INDICES = "it doesn't promise an IndexError for an index out of range (C-EXC-02)"
    RANGE = "it differs from PyTorch on large or zero inputs (C-PRC-02)"
    INTEGERS = "it doesn't keep integers whole (C-INT)"
    DIVISOR = "it doesn't promise an error for an integer division by zero (C-INT)"
    FLOAT64 = "it doesn't compute float64 in float64 (C-PRC-01)"

    @property
    def is_guardable(self) -> bool:
        return self in (Fault.SPECIAL_VALUES, Fault.MASKED_ROWS, Fault.INDICES)


Faults = Mapping[str, frozenset[Fault]]
"""By the node's name."""


def find_faults(backend_name: str, graph: Graph, precisions: Mapping[Node, str]) -> Faults:
    """The faults of each of these nodes, at its precision."""
    backend = backends.find(backend_name)
    if backend_name == backends.FALLBACK or not backend.runs_single_nodes:
        return {}
    machine = (
        _PROBE_VERSION,
        backend_name,
        backend.version(),
        str(torch.__version__),
        cpu().model,
        graph.device,
    )
    keys = {
        node: files.digest(machine, _kind(node, graph), precision) for node, precision in precisions.items()
    }
    verdicts = {key: files.recall("verdicts", key) for key in set(keys.values())}
    untried = (node for node, key in keys.items() if verdicts[key] is None)
    by_size = sorted(untried, key=lambda node: -evaluate(graph.bytes_moved(node), graph.typical_sizes))
    if unknown := {keys[node]: node for node in by_size}:
        progress.say(f"Probing {plural(len(unknown), 'operator')} on {backend_name} with hard inputs")
        found = _probe(backend, graph, {node: precisions[node] for node in unknown.values()})
        for key, node in unknown.items():
            measured = found.get(node)
            verdicts[key] = sorted(
                fault.name for fault in (_all_that_apply(node, graph) if measured is None else measured)
            )
            if measured is not None:
                files.remember("verdicts", key, verdicts[key])

    # Integers made from sizes alone, such as positions, are small, and the samples have tested them.
    from_data = _depends_on_data(graph)
    faults = {}
    for node, key in keys.items():
        own = {Fault[name] for name in verdicts[key]} - (set() if node in from_data else {Fault.INTEGERS})
        # A bad index or a zero divisor is never tried here, since it could take this process down.
        own |= {Fault.INDICES} if operators.index_arguments(node.op) and not backend.checks_indices else set()
        own |= {Fault.DIVISOR} if node in from_data and _divides_integers(node, graph) else set()
        if own:
            faults[node.name] = frozenset(own)
    return faults


def _divides_integers(node: Node, graph: Graph) -> bool:
    divides = node.kind in ("aten.div", "aten.floor_divide", "aten.remainder", "aten.fmod")
    return (
        divides
        and isinstance(node["other"], Ref)
        and not graph.types[node.outputs[0]].dtype.is_floating_point
    )


def _depends_on_data(graph: Graph) -> set[Node]:
    tainted, found = {*graph.inputs, *graph.weights}, set()
    for node in graph.nodes:
        numbers = [
            item for item in leaves(node.arguments) if type(item) is int and node.kind not in operators.VIEWS
        ]
        if tainted.intersection(node.inputs) or any(abs(number) >= 2**15 for number in numbers):
            tainted.update(node.outputs)
            found.add(node)
    return found


def _kind(node: Node, graph: Graph) -> object:
    """All that picks a kernel, but for sizes."""

    def describe(item: object) -> object:
        if isinstance(item, Ref):
            return str(graph.types[item.name].dtype), item.name in graph.weights
        return item if isinstance(item, str | bool | torch.dtype | None) else "number"

    arguments = {
        name: list(dict.fromkeys(map(describe, leaves(value)))) for name, value in node.arguments.items()
    }
    return node.op, arguments


@dataclass(frozen=True)
class _Alone:
    """A node with inputs of its own, and ordinary values for them."""

    node: Node
    region: Graph
    ordinary: Mapping[str, Tensor]
    free: Sequence[str]


def _probe(backend: backends.Backend, graph: Graph, precisions: Mapping[Node, str]) -> dict[Node, set[Fault]]:
    """All the nodes go side by side into one region, since compiles take the time. Failures are left out."""
    parts = [_isolate(node, graph) for node in precisions]
    joined = replace(
        graph,
        inputs=tuple(name for part in parts for name in part.region.inputs),
        nodes=tuple(part.region.nodes[0] for part in parts),
        outputs=tuple(name for part in parts for name in part.region.outputs),
        types={name: kind for part in parts for name, kind in part.region.types.items()},
        weights={name: weight for part in parts for name, weight in part.region.weights.items()},
    )
    joined, sizes = joined.region(joined.nodes), graph.typical_sizes
    found: dict[Node, set[Fault]] = {node: set() for node in precisions}
    rounds = {
        node: precision != FULL_PRECISION and set(backend.precisions(node, graph)) != {FULL_PRECISION}
        for node, precision in precisions.items()
    }
    try:
        with quietly(), torch.no_grad():
            compiled = backend.compile(
                joined, {node.name: precision for node, precision in precisions.items()}
            )
            for fault, change in _trials():
                given = {part.node: change(part) for part in parts}
                if any(given.values()):
                    values = {
                        n: t for part in parts for n, t in {**part.ordinary, **given[part.node]}.items()
                    }
                    actual = dict(
                        zip(
                            joined.outputs,
                            compiled([values[n].clone() for n in joined.inputs], sizes),
                            strict=True,
                        )
                    )
                    for part in parts:
                        if given[part.node] and not _agrees(
                            part, values, actual, sizes, fault, rounds[part.node]
                        ):
                            found[part.node].add(fault)
    except Exception as error:
        if len(parts) > 1:
            halves = (dict(list(precisions.items())[start::2]) for start in (0, 1))
            return {node: faults for half in halves for node, faults in _probe(backend, graph, half).items()}
        progress.say(f"{parts[0].node.op} can't be probed ({summarize(error)}), so it is not trusted")
        return {}
    return found


def _all_that_apply(node: Node, graph: Graph) -> set[Fault]:
    part = _isolate(node, graph)
    return {fault for fault, change in _trials() if change(part)}


def _isolate(node: Node, graph: Graph) -> _Alone:
    def own(name: str) -> str:
        return name if name in graph.weights else f"{node.name}/{name}"

    arguments = map_leaves(
        lambda item: Ref(own(item.name)) if isinstance(item, Ref) else item, node.arguments
    )
    alone = replace(node, arguments=arguments, outputs=tuple(map(own, node.outputs)))
    types = {own(name): graph.types[name] for name in (*node.inputs, *node.outputs)}
    used = tuple(own(name) for name in node.outputs if name in graph.readers or name in graph.outputs)
    region = replace(graph, nodes=(alone,), outputs=used, types=types).region([alone])
    indices = {
        item.name
        for key in operators.index_arguments(node.op)
        for item in leaves(alone[key])
        if isinstance(item, Ref)
    }
    random, ordinary = torch.Generator().manual_seed(0), {}
    for name in region.inputs:
        shape, dtype = types[name].shape_at(graph.typical_sizes), types[name].dtype
        if dtype.is_floating_point:
            value = torch.rand(shape, generator=random, dtype=torch.float64) + 0.5
        else:
            value = torch.full(shape, 0 if name in indices else 1)
        ordinary[name] = value.to(graph.device, dtype)
    return _Alone(
        node,
        region,
        ordinary,
        [name for name in region.inputs if name not in indices and ordinary[name].numel()],
    )


Change = Callable[[_Alone], dict[str, Tensor]]


def _trials() -> Iterator[tuple[Fault, Change]]:
    """Each hard input, as the values that it replaces. None are replaced where it doesn't apply."""
    for value in (math.nan, math.inf, -math.inf):
        for operand in range(3):
            yield (Fault.SPECIAL_VALUES, partial(_plant, value=value, operand=operand))
    yield Fault.RANGE, _spread_out
    yield Fault.MASKED_ROWS, _mask_a_row
    for bits in (6, 20, 34, 62):
        yield Fault.INTEGERS, partial(_widen_integers, bits=bits)
    yield (
        Fault.FLOAT64,
        lambda part: {n: part.ordinary[n] for n in part.free if part.ordinary[n].dtype == torch.float64},
    )


def _makes_integers(part: _Alone) -> bool:
    dtype = part.region.types[part.region.outputs[0]].dtype
    return part.node.kind == "aten._to_copy" and not dtype.is_floating_point and dtype != torch.bool


def _plant(part: _Alone, value: float, operand: int) -> dict[str, Tensor]:
    """At the first place, the last, and one between: vector code treats heads and tails apart."""
    floats = [name for name in part.free if part.ordinary[name].is_floating_point()]
    # What NaN becomes as an integer is undefined in PyTorch too.
    if operand >= len(floats) or _makes_integers(part):
        return {}
    planted = part.ordinary[floats[operand]].clone()
    planted.view(-1)[[0, planted.numel() // 2 + (planted.numel() > 2), -1][planted.numel() < 4 :]] = value
    return {floats[operand]: planted}


def _spread_out(part: _Alone) -> dict[str, Tensor]:
    """Zeros, and values whose exponential leaves the range of fp32."""
    random, levels = torch.Generator().manual_seed(0), torch.tensor([0, 1.5, -1.5, 20, -20, 110, -110])
    floats = {name: x for name in part.free if (x := part.ordinary[name]).is_floating_point()}
    picks = {name: torch.randint(len(levels), x.shape, generator=random) for name, x in floats.items()}
    return {} if _makes_integers(part) else {name: levels[picks[name]].to(x) for name, x in floats.items()}


def _mask_a_row(part: _Alone) -> dict[str, Tensor]:
    mask = part.region.nodes[0]["attn_mask"]
    if not isinstance(mask, Ref) or mask.name not in part.free:
        return {}
    masked = part.ordinary[mask.name].clone()
    masked.view(-1, masked.shape[-1])[-1] = -math.inf if masked.is_floating_point() else False
    return {mask.name: masked}


def _widen_integers(part: _Alone, bits: int) -> dict[str, Tensor]:
    """Odd values of both signs, so that none is a zero divisor. Some have no low bits but the last."""
    random = torch.Generator().manual_seed(bits)
    changed: dict[str, Tensor] = {}
    for name in part.free:
        x = part.ordinary[name]
        if x.dtype != torch.bool and (not x.is_floating_point() or (_makes_integers(part) and bits < 62)):
            magnitude = torch.randint(2, 2**bits, x.shape, generator=random) | 3
            values = magnitude * (1 - 2 * torch.randint(0, 2, x.shape, generator=random))
            if bits > 32 and x.dtype == torch.int64 and x.numel() > 1:
                values.view(-1)[0] = 2**32
            fits = (
                x.is_floating_point()
                and bits >= 8 * part.region.types[part.region.outputs[0]].dtype.itemsize - 1
            )
            changed |= {} if fits else {name: values.to(x.device, x.dtype)}
    return changed


def _agrees(
    part: _Alone,
    values: Mapping[str, Tensor],
    actual: Mapping[str, Tensor],
    sizes: Mapping[str, int],
    fault: Fault,
    rounds: bool,
) -> bool:
    """A node that `rounds` is judged on its special values. Hard inputs would only magnify its rounding."""
    inputs = [values[name] for name in part.region.inputs]
    try:
        expected = Interpreter(part.region)(inputs, sizes)
    except (RuntimeError, IndexError, ValueError):
        return True  # PyTorch rejects this input, so it has no answer to match.
    for name, want in zip(part.region.outputs, expected, strict=True):
        got = actual[name]
        if not want.is_floating_point():
            if not torch.equal(got, want):
                return False
            continue
        tolerance = _FP64 if fault == Fault.FLOAT64 and want.dtype == torch.float64 else _LOOSE
        scale = float(want.nan_to_num(0, 0, 0).abs().max()) if want.numel() else 0
        same = torch.isclose(got, want, rtol=0, atol=tolerance * scale, equal_nan=True)
        if rounds and fault in (Fault.RANGE, Fault.SPECIAL_VALUES):
            same |= want.isfinite() & got.isfinite()
        # Where an infinity goes in, PyTorch's own kernels disagree on whether Inf or NaN comes out.
        if not (same | (want.isnan() & got.isinf() & any(x.isinf().any() for x in inputs))).all():
            return False
    return True
