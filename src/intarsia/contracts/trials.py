"""Running parts of a graph on a backend with hard inputs, beside PyTorch."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property, partial

import torch
from torch import Tensor

from intarsia import progress
from intarsia.backends.base import FULL_PRECISION, Backend
from intarsia.contracts import integers
from intarsia.contracts.edges import Edges
from intarsia.contracts.judge import ROUNDING
from intarsia.errors import summarize
from intarsia.graph import operators
from intarsia.graph.index_checks import checked_indices
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph, Node, Ref, with_names
from intarsia.graph.precisions import named
from intarsia.graph.quiet import quietly
from intarsia.graph.sizes import evaluate
from intarsia.hardware.accelerators import fp32_products

# Samples judge the rounding. Here a result only has to be recognizably the same, even if ill-conditioned.
_LOOSE = 0.25
_FP64 = 1e-10
# A guess at a processor's speed, in operations and in bytes a second.
_FLOPS, _BANDWIDTH = 5e10, 5e9


class Fault(StrEnum):
    """A guard can catch the first four. A node with any other must run elsewhere."""

    SPECIAL_VALUES = "it doesn't pass NaN and Inf on as PyTorch does (C-EXC-01)"
    MASKED_ROWS = "it doesn't treat a fully masked row as PyTorch does (C-EXC-01)"
    INDICES = "it doesn't promise an IndexError for an index out of range (C-EXC-02)"
    LARGE_INTEGERS = "it keeps integers whole only while they are small (C-INT-01)"
    RANGE = "it differs from PyTorch on large or zero inputs (C-PRC-02)"
    INTEGERS = "it doesn't compute integers as PyTorch does (C-INT)"
    FUSED_INTEGERS = "beside its neighbours, it doesn't compute integers as PyTorch does (C-INT)"
    DIVISOR = "it doesn't promise an error for an integer division by zero (C-INT)"
    FLOAT64 = "it doesn't compute float64 in float64 (C-PRC-01)"

    @property
    def is_guardable(self) -> bool:
        return self in (Fault.SPECIAL_VALUES, Fault.MASKED_ROWS, Fault.INDICES, Fault.LARGE_INTEGERS)


@dataclass(frozen=True, eq=False)
class Probe:
    """A region to try, and the graph's nodes that its faults count against."""

    nodes: Sequence[Node]
    region: Graph
    precision: str = FULL_PRECISION
    thorough: bool = True
    only_integers: bool = False


def measure(backend: Backend, probes: Sequence[Probe]) -> dict[Probe, set[Fault]]:
    """The faults that each probe shows. Those that can't be run are left out."""
    parts = [_Part(probe, f"p{number}_") for number, probe in enumerate(probes)]
    whole = [part for part in parts if part.edges]
    others = [part for part in parts if not part.edges]
    # Compiles take the time, so parts share one, unless the integers' many rounds would take longer.
    waste_s = max((len(part.edges or ()) for part in whole), default=0) * sum(part.seconds for part in others)
    if whole and waste_s > backend.compile_seconds(_side_by_side(whole)):
        found = _measure_together(backend, whole) | _measure_together(backend, others)
    else:
        found = _measure_together(backend, parts)
    return {part.probe: faults for part, faults in found.items()}


def all_that_apply(probe: Probe) -> set[Fault]:
    """The faults of a probe that can't be run."""
    part = _Part(probe, "")
    faults = {fault for fault, change in _trials() if not probe.only_integers and change(part)}
    return faults | {Fault.LARGE_INTEGERS} if part.edges else faults


class _Part:
    """A probe's region under names of its own, with ordinary values for its inputs."""

    def __init__(self, probe: Probe, prefix: str) -> None:
        source = probe.region

        def renamed(name: str) -> str:
            return name if name in source.weights else f"{prefix}{name}"

        def rename(node: Node) -> Node:
            arguments, outputs = with_names(node.arguments, renamed), tuple(map(renamed, node.outputs))
            return replace(node, name=f"{prefix}{node.name}", arguments=arguments, outputs=outputs)

        self.probe, self.sizes = probe, source.typical_sizes
        self.region = region = replace(
            source,
            inputs=tuple(map(renamed, source.inputs)),
            nodes=tuple(map(rename, source.nodes)),
            outputs=tuple(map(renamed, source.outputs)),
            types={renamed(name): kind for name, kind in source.types.items()},
        )
        indices = {name for node in region.nodes for name in integers.indices_of(node)}
        random, self.ordinary = torch.Generator().manual_seed(0), dict[str, Tensor]()
        for name in region.inputs:
            shape, dtype = region.types[name].shape_at(self.sizes), region.types[name].dtype
            if dtype.is_floating_point:
                value = torch.rand(shape, generator=random, dtype=torch.float64) + 0.5
            else:
                value = torch.full(shape, 0 if name in indices else 1)
            self.ordinary[name] = value.to(region.device, dtype)
        for name, value in (pair for node in region.nodes for pair in _addresses(node, region)):
            if name in self.ordinary:
                self.ordinary[name].copy_(value)
        # A bag's offsets are addresses too, which not every kernel checks.
        fixed = indices | {node["offsets"].name for node in region.nodes if isinstance(node["offsets"], Ref)}
        # What an empty tensor holds is unspecified, so there is nothing to compare.
        fixed.update(region.inputs if all("empty" in node.kind for node in region.nodes) else ())
        self.free = [name for name in region.inputs if name not in fixed and self.ordinary[name].numel()]
        self.truncates = any(integers.truncates(node, region) for node in region.nodes)
        self.edges = None
        if any(integers.computes_with_integers(node, region) for node in region.nodes):
            self.edges = Edges(region, {name: self.ordinary[name] for name in self.free}, probe.thorough)

    @property
    def seconds(self) -> float:
        flops = sum(map(self.region.flops, self.region.nodes))
        nbytes = sum(map(self.region.bytes_moved, self.region.nodes))
        return evaluate(flops, self.sizes) / _FLOPS + evaluate(nbytes, self.sizes) / _BANDWIDTH

    @cached_property
    def _eager(self) -> Interpreter:
        return Interpreter(self.region)

    def expected(self, given: Mapping[str, Tensor]) -> list[Tensor] | None:
        """None if PyTorch rejects these inputs, and so has no answer to match."""
        try:
            with fp32_products(self.region.device), checked_indices(self.region.device):
                return self._eager([given.get(name, x) for name, x in self.ordinary.items()], self.sizes)
        except (RuntimeError, IndexError, ValueError):
            return None


def _addresses(node: Node, region: Graph) -> Iterator[tuple[str, Tensor]]:
    """Integers that leave no part of the result unspecified, where zeros or ones would."""

    def shape(value: Ref) -> tuple[int, ...]:
        return region.types[value.name].shape_at(region.typical_sizes)

    if node.kind == operators.EXPERTS and node["offs"]:
        yield node["offs"].name, torch.tensor(shape(node["self"])[0])
    written: list[tuple[int, Ref]] = []
    if node.kind == "aten.index_copy" and shape(node["self"]):
        written = [(shape(node["self"])[node["dim"]], node["index"])]
    elif node.kind == "aten.index_put" and not node["accumulate"]:
        written = [pair for pair in zip(shape(node["self"]), node["indices"], strict=False) if pair[1]]
    # PyTorch's threads race for a place that is written twice. Indices of one shape count as digits.
    units: dict[tuple[int, ...], int] = {}
    if all(size and integers.is_integer(region.types[index.name].dtype) for size, index in written):
        for size, index in written:
            unit = units.get(shape(index), 1)
            yield index.name, (torch.arange(math.prod(shape(index))) // unit % size).view(shape(index))
            units[shape(index)] = unit * size


def _side_by_side(parts: Sequence[_Part]) -> Graph:
    regions = [part.region for part in parts]
    return replace(
        regions[0],
        inputs=tuple(name for region in regions for name in region.inputs),
        nodes=tuple(node for region in regions for node in region.nodes),
        outputs=tuple(name for region in regions for name in region.outputs),
        types={name: kind for region in regions for name, kind in region.types.items()},
        weights={name: weight for region in regions for name, weight in region.weights.items()},
        ranges={name: span for region in regions for name, span in region.ranges.items()},
    )


Run = Callable[[Mapping[_Part, Mapping[str, Tensor]]], dict[str, Tensor]]
"""From the values that replace each part's ordinary ones, to all outputs by name."""


def _measure_together(backend: Backend, parts: Sequence[_Part]) -> dict[_Part, set[Fault]]:
    joined = _side_by_side(parts)
    precisions = {node.name: part.probe.precision for part in parts for node in part.region.nodes}
    found: dict[_Part, set[Fault]] = {part: set() for part in parts}
    try:
        with quietly(), torch.no_grad():
            compiled = backend.compile(joined, precisions)

            def run(given: Mapping[_Part, Mapping[str, Tensor]]) -> dict[str, Tensor]:
                changed = {name: value.clone() for values in given.values() for name, value in values.items()}
                inputs = [changed.get(name, value) for part in parts for name, value in part.ordinary.items()]
                return dict(zip(joined.outputs, compiled(inputs, joined.typical_sizes), strict=True))

            faults = itertools.chain(_float_faults(backend, parts, run), _integer_faults(parts, run))
            for part, fault in faults:
                found[part].add(fault)
    except Exception as error:
        if len(parts) > 1:
            return _measure_together(backend, parts[::2]) | _measure_together(backend, parts[1::2])
        op = parts[0].probe.nodes[0].op
        progress.say(f"{op} can't be probed ({summarize(error)}), so it is not trusted")
        return {}
    return found


def _integer_faults(parts: Sequence[_Part], run: Run) -> Iterator[tuple[_Part, Fault]]:
    """Each part's first fault, which is at the smallest values that show one."""
    rounds = {part: iter(part.edges) for part in parts if part.edges}
    while given := {part: values for part in rounds if (values := next(rounds[part], None)) is not None}:
        expected = {part: results for part in given if (results := part.expected(given[part])) is not None}
        actual = run({part: given[part] for part in expected}) if expected else {}
        for part, results in expected.items():
            if not all(map(_equal, (actual[name] for name in part.region.outputs), results)):
                whole = [x for x in (*given[part].values(), *results) if integers.is_integer(x.dtype)]
                yield part, Fault.INTEGERS if all(map(integers.is_small, whole)) else Fault.LARGE_INTEGERS
                del rounds[part]


def _equal(got: Tensor, want: Tensor) -> bool:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    if want.is_floating_point():
        return torch.allclose(got, want, rtol=ROUNDING, atol=ROUNDING, equal_nan=True)
    return torch.equal(got, want)


def _float_faults(backend: Backend, parts: Sequence[_Part], run: Run) -> Iterator[tuple[_Part, Fault]]:
    alone = [part for part in parts if not part.probe.only_integers]
    rounding = {
        part
        for part in alone
        if named(part.probe.precision).rounds
        and any(named(name).rounds for name in backend.precisions(part.region.nodes[0], part.region))
    }
    for fault, change in _trials():
        if given := {part: values for part in alone if (values := change(part))}:
            actual = run(given)
            for part, values in given.items():
                if not _agrees(part, values, actual, fault, part in rounding):
                    yield part, fault


Change = Callable[[_Part], dict[str, Tensor]]


def _trials() -> Iterator[tuple[Fault, Change]]:
    """Each hard input, as the floats and masks that it replaces. None are replaced where it doesn't apply."""
    for value in (math.nan, math.inf, -math.inf):
        for operand in range(3):
            yield (Fault.SPECIAL_VALUES, partial(_plant, value=value, operand=operand))
    yield Fault.RANGE, _spread_out
    yield Fault.MASKED_ROWS, _mask_a_row
    yield Fault.FLOAT64, _in_float64


def _in_float64(part: _Part) -> dict[str, Tensor]:
    return {name: x for name in part.free if (x := part.ordinary[name]).dtype == torch.float64}


def _plant(part: _Part, value: float, operand: int) -> dict[str, Tensor]:
    """At the first place, the last, and one between: vector code treats heads and tails apart."""
    floats = [name for name in part.free if part.ordinary[name].is_floating_point()]
    # What NaN becomes as an integer is undefined in PyTorch too.
    if operand >= len(floats) or part.truncates:
        return {}
    planted = part.ordinary[floats[operand]].clone()
    planted.view(-1)[[0, planted.numel() // 2 + (planted.numel() > 2), -1][planted.numel() < 4 :]] = value
    return {floats[operand]: planted}


def _spread_out(part: _Part) -> dict[str, Tensor]:
    """Zeros, and values whose exponential leaves the range of fp32."""
    random, levels = torch.Generator().manual_seed(0), torch.tensor([0, 1.5, -1.5, 20, -20, 110, -110])
    floats = {name: x for name in part.free if (x := part.ordinary[name]).is_floating_point()}
    picks = {name: torch.randint(len(levels), x.shape, generator=random) for name, x in floats.items()}
    return {} if part.truncates else {name: levels[picks[name]].to(x) for name, x in floats.items()}


def _mask_a_row(part: _Part) -> dict[str, Tensor]:
    mask = part.region.nodes[0]["attn_mask"]
    if not isinstance(mask, Ref) or mask.name not in part.free:
        return {}
    masked = part.ordinary[mask.name].clone()
    masked.view(-1, masked.shape[-1])[-1] = -math.inf if masked.is_floating_point() else False
    return {mask.name: masked}


def _agrees(
    part: _Part, given: Mapping[str, Tensor], actual: Mapping[str, Tensor], fault: Fault, rounds: bool
) -> bool:
    """A node that `rounds` is judged on its special values. Hard inputs would only magnify its rounding."""
    if (expected := part.expected(given)) is None:
        return True
    for name, want in zip(part.region.outputs, expected, strict=True):
        got = actual[name]
        if want.is_complex():
            # Which part of a number is NaN or Inf depends on the order of the arithmetic.
            got, want = (
                torch.view_as_real(x.resolve_conj()).where(x.isfinite()[..., None], math.nan)
                for x in (got, want)
            )
        if not want.is_floating_point():
            if not _equal(got, want):
                return False
            continue
        slack = _FP64 if fault == Fault.FLOAT64 and want.dtype == torch.float64 else _LOOSE
        scale = float(want.nan_to_num(0, 0, 0).abs().max()) if want.numel() else 0
        same = torch.isclose(got, want, rtol=0, atol=slack * scale, equal_nan=True)
        if rounds and fault in (Fault.RANGE, Fault.SPECIAL_VALUES):
            same |= want.isfinite() & got.isfinite()
        # Where an infinity goes in, PyTorch's own kernels disagree on whether Inf or NaN comes out.
        if not (same | (want.isnan() & got.isinf() & any(x.isinf().any() for x in given.values()))).all():
            return False
    return True
