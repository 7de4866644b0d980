"""Where a loaded artifact's time and error come from."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from intarsia import progress
from intarsia.api.calls import call_for
from intarsia.errors import InputError
from intarsia.generate.stepper import DenseCache, Stepper, positions
from intarsia.graph.copies import widen
from intarsia.graph.entry import Entry, solve_sizes
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph
from intarsia.graph.reference import Tensors, repeatable
from intarsia.graph.sizes import evaluate
from intarsia.hf.processor import Processor
from intarsia.hf.samples import samples_for
from intarsia.inputs.items import Item
from intarsia.placement.pieces import segments
from intarsia.placement.pieces.description import module_span
from intarsia.placement.verification.evidence import make_judge
from intarsia.runtime.entrypoint import EntryPoint
from intarsia.runtime.executable import Cover, graph_to_run, safe_executable
from intarsia.runtime.module import OptimizedModule
from intarsia.runtime.plan import DECODE, PREFILL, WHOLE
from intarsia.timing import finished, time_in_sequence

_TIMING_S = 1.0


@dataclass(frozen=True)
class Row:
    """`error` is that of the outputs when this piece runs as planned, and the rest on PyTorch in fp32."""

    entry: str
    modules: str
    backend: str
    precision: str
    nodes: int
    flops: int
    latency_ms: float
    error: float


@torch.no_grad()
def profile(module: OptimizedModule, items: Sequence[Item]) -> tuple[list[Row], str]:
    """The rows, and what the input was. The plan's pieces are cut further, between the model's blocks."""
    points = {name: point for name, point in module._entry_points.items() if isinstance(point, EntryPoint)}
    if module.plan.spread:
        raise InputError("This plan is over several devices, and has its stages' times. Leave out --profile.")
    inputs, source = _inputs(module, items)
    examples = {WHOLE: inputs}
    if PREFILL in points:
        ids = points[WHOLE].entry.signature.unflatten(inputs)["input_ids"][:1].long()
        mask, cache = torch.ones_like(ids), DenseCache(Stepper.over(points[PREFILL], points[DECODE]))
        examples[PREFILL] = [ids, mask, positions(mask)]
        cache.append(points[PREFILL](*examples[PREFILL])["added"])
        past_mask = mask[:, -max(ids.shape[1] - 1, 1) :]
        examples[DECODE] = [ids[:, -1:], past_mask, positions(mask)[:, -1:], cache.tensor]
    rows: list[Row] = []
    for name, example in examples.items():
        progress.say(f"Profiling {name}")
        rows += _profile_entry(name, points[name].entry, points[name].executable.cover, example)
    return rows, source


def _inputs(module: OptimizedModule, items: Sequence[Item]) -> tuple[Tensors, str]:
    entry, files = module._entry_points[WHOLE].entry, module._identity.processor_files
    processor = Processor.from_files(files) if files else None
    if not items and processor is None:
        random, sizes = torch.Generator().manual_seed(0), entry.graph.typical_sizes
        made = []
        for kind in entry.input_types:
            shape = kind.shape_at(sizes)
            x = torch.randn(shape, generator=random) if kind.dtype.is_floating_point else torch.ones(shape)
            made.append(x.to(module.device, kind.dtype))
        return made, "made-up values, so the errors are only a guide. Give a real input with --samples"
    source = "" if items else "the built-in sample "
    items = samples_for(processor, items)[0] if processor else items
    item = sorted(items, key=lambda item: len(item.label))[len(items) // 2]
    tensors = entry.signature.flatten(call_for([item], processor, entry))
    entry.sizes_for(tensors)
    return [widen(tensor).contiguous() for tensor in tensors], f"{source}{item.label[:60]!r}"


def _profile_entry(name: str, entry: Entry, cover: Cover, example: Tensors) -> Iterator[Row]:
    graph, sizes = replace(graph_to_run(entry), rounded={}), solve_sizes(entry.input_types, example)
    changes = (index for index in range(1, len(cover)) if cover[index] != cover[index - 1])
    cuts = sorted({*changes, *(part.start for part in segments.cut(graph)), len(cover)})
    parts = [slice(*ends) for ends in itertools.pairwise(cuts)]
    regions = [graph.region(graph.nodes[part]) for part in parts]
    runs = [safe_executable(region, cover[part]) for region, part in zip(regions, parts, strict=True)]
    exact = {**graph.weights, **dict(zip(graph.inputs, [*example, *entry.state.values()], strict=True))}
    _advance(exact, regions, list(map(Interpreter, regions)), sizes)
    expected = [exact[output] for output in graph.outputs]
    judge = make_judge([expected], entry.result, None)
    calls = [
        finished(partial(run, [exact[value] for value in region.inputs], sizes), graph.device)
        for region, run in zip(regions, runs, strict=True)
    ]
    times = [statistics.median(rounds) for rounds in time_in_sequence(calls, _TIMING_S)]
    for index, (part, region) in enumerate(zip(parts, regions, strict=True)):
        values = dict(exact)
        _advance(values, regions[index:], [runs[index], *map(Interpreter, regions[index + 1 :])], sizes)
        error = judge.score(expected, [values[output] for output in graph.outputs]).error
        flops = evaluate(sum(map(graph.flops, region.nodes)), sizes)
        modules = module_span(region.nodes)
        yield Row(name, modules, *cover[part.start], len(region.nodes), flops, times[index], error)


def _advance(
    values: dict[str, Any], regions: Sequence[Graph], runs: Sequence[Any], sizes: dict[str, int]
) -> None:
    for region, run in zip(regions, runs, strict=True):
        with repeatable(region.device):
            outputs = run([values[name] for name in region.inputs], sizes)
        values.update(zip(region.outputs, outputs, strict=True))
