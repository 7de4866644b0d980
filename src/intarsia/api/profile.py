"""Where a loaded artifact's time and error come from."""

import itertools
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from intarsia import progress
from intarsia.api.calls import call_for
from intarsia.errors import InputError
from intarsia.generate.decoder import Context, Run
from intarsia.generate.pages import PagedDecoder
from intarsia.generate.stepper import DenseCache, Stepper, positions
from intarsia.graph import narrow, paged
from intarsia.graph.copies import widen
from intarsia.graph.entry import Entry, solve_sizes
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph, Node
from intarsia.graph.reference import Tensors, repeatable
from intarsia.graph.sizes import evaluate
from intarsia.hf.processor import Processor
from intarsia.hf.samples import samples_for
from intarsia.inputs.items import Item
from intarsia.placement.pieces import segments
from intarsia.placement.pieces.description import module_span
from intarsia.placement.verification.evidence import make_judge
from intarsia.runtime.entrypoint import EntryPoint
from intarsia.runtime.executable import Choice, Cover, Executable, graph_to_run, safe_executable
from intarsia.runtime.module import OptimizedModule
from intarsia.runtime.plan import DECODE, ENCODE, PREFILL, STEP, WHOLE
from intarsia.timing import finished, time_in_sequence

_TIMING_S = 1.0
# Where to cut a graph is found by PyTorch's operators.
_LIKE = {narrow.LINEAR: "aten.linear.default", paged.ATTEND: "aten.scaled_dot_product_attention.default"}

_Call = tuple[Tensors, Mapping[str, int]]
_Stage = tuple[Graph, Any]


@dataclass(frozen=True)
class Row:
    """`error` is that of the outputs when this piece runs as planned, and the rest on PyTorch in fp32.

    It is None if the artifact has only rounded weights, or the outputs go into the cache.
    """

    entry: str
    modules: str
    backend: str
    precision: str
    nodes: int
    flops: int
    latency_ms: float
    error: float | None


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
    calls: dict[str, _Call] = {
        name: (example, solve_sizes(points[name].entry.input_types, example))
        for name, example in examples.items()
    }
    if STEP in points:
        calls |= _paged_calls(module, points, points[WHOLE].entry.signature.unflatten(inputs))
    rows: list[Row] = []
    for name, call in calls.items():
        progress.say(f"Profiling {name}")
        rows += _profile_entry(name, points[name].entry, points[name].executable.cover, *call)
    return rows, source


def _paged_calls(
    module: OptimizedModule, points: Mapping[str, EntryPoint], given: Mapping[str, Any]
) -> dict[str, _Call]:
    """That which reads the source, and the step for the text's last token, with the others in the cache."""
    calls: dict[str, _Call] = {}

    def recorded(name: str, inputs: Sequence[Tensor], sizes: Mapping[str, int]) -> list[Tensor]:
        calls[name] = list(inputs), dict(sizes)
        return points[name].executable(inputs, sizes)

    steps = {name: (points[name].entry, partial(recorded, name)) for name in (ENCODE, STEP) if name in points}
    summary = module.plan.generation
    assert summary is not None
    decoder = PagedDecoder(steps, summary.most_tokens, summary.rope_switch)
    source = (
        decoder.encode(given[module._identity.attributes["main_input_name"]][:1])
        if decoder.takes_source
        else None
    )
    ids = given["decoder_input_ids" if source else "input_ids"][0].tolist()
    context = Context(source=source, is_long=decoder.is_long(len(ids)))
    for tokens in filter(None, (ids[:-1], ids[-1:])):
        decoder.step([Run(context, tokens)])
    return calls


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


def _profile_entry(
    name: str, entry: Entry, cover: Cover, example: Tensors, sizes: Mapping[str, int]
) -> Iterator[Row]:
    graph = replace(graph_to_run(entry), rounded={})
    parts = _parts(graph, cover)
    regions = [graph.region(graph.nodes[part]) for part in parts]
    planned = [
        (region, safe_executable(region, cover[part])) for region, part in zip(regions, parts, strict=True)
    ]
    narrowed = (node["weights"].name for node in graph.nodes if node.kind == narrow.LINEAR)
    is_judged = name != ENCODE and all(weights in graph.origins for weights in narrowed)
    references = [
        list(_reference(region, cover[part])) if is_judged else [stage]
        for region, part, stage in zip(regions, parts, planned, strict=True)
    ]
    exact = {**graph.weights, **dict(zip(graph.inputs, [*example, *entry.state.values()], strict=True))}
    _advance(exact, itertools.chain(*references), sizes)
    expected = [exact[output] for output in graph.outputs]
    judge = make_judge([expected], entry.result, None) if is_judged else None
    calls = [
        finished(partial(run, [exact[value] for value in region.inputs], sizes), graph.device)
        for region, run in planned
    ]
    times = [statistics.median(rounds) for rounds in time_in_sequence(calls, _TIMING_S)]
    for index, (part, region) in enumerate(zip(parts, regions, strict=True)):
        error = None
        if judge:
            values = dict(exact)
            _advance(values, itertools.chain([planned[index]], *references[index + 1 :]), sizes)
            error = judge.score(expected, [values[output] for output in graph.outputs]).error
        flops = evaluate(sum(map(graph.flops, region.nodes)), sizes)
        modules, (backend, precision) = module_span(region.nodes), cover[part.start]
        precision = "+".join(sorted({each.precision for each in cover[part] if each.rounds})) or precision
        yield Row(name, modules, backend, precision, len(region.nodes), flops, times[index], error)


def _parts(graph: Graph, cover: Cover) -> list[slice]:
    """Narrow weights change their bits from product to product, which makes no cut."""
    kinds = [
        Choice(choice.backend) if node.kind == narrow.LINEAR else choice
        for node, choice in zip(graph.nodes, cover, strict=True)
    ]
    changes = (index for index in range(1, len(cover)) if kinds[index] != kinds[index - 1])
    alike = replace(
        graph, nodes=tuple(replace(node, op=_LIKE.get(node.kind, node.op)) for node in graph.nodes)
    )
    cuts = sorted({*changes, *(part.start for part in segments.cut(alike)), len(cover)})
    return [slice(*ends) for ends in itertools.pairwise(cuts)]


def _reference(region: Graph, cover: Cover) -> Iterator[_Stage]:
    """On PyTorch, with the model's own weights. It has no kernels for the cache, which stays as planned."""
    pairs = zip(region.nodes, cover, strict=True)
    for is_cache, group in itertools.groupby(pairs, lambda pair: pair[0].kind in (paged.STORE, paged.ATTEND)):
        nodes, choices = zip(*group, strict=True)
        stage = region.region(nodes)
        if is_cache:
            yield stage, Executable(stage, choices)
        else:
            yield stage, Interpreter(replace(stage, nodes=tuple(_unrounded(node, region) for node in nodes)))


def _unrounded(node: Node, graph: Graph) -> Node:
    if node.kind == narrow.LINEAR:
        return replace(node, function=partial(_product, graph.origins[node["weights"].name].stack))
    if node.kind == "aten.embedding":
        # A narrow table is two lookups, of codes and of steps, whose results are multiplied.
        table, _, part = node["weight"].name.rpartition("@")
        if origin := graph.origins.get(f"{table}@codes"):
            rows = (
                origin.tensor if part == "codes" else torch.ones(len(origin.tensor), 1, device=graph.device)
            )
            return replace(node, function=lambda indices, **_: rows[indices].float())
    return node


def _product(stack: Tensor, input: Tensor, bias: Tensor | None, ends: Tensor | None, **_: Any) -> Tensor:
    if ends is None:
        return functional.linear(input, stack[0].float(), bias)
    *groups, rest = input.tensor_split(ends.tolist())
    products = (functional.linear(rows, matrix.float()) for rows, matrix in zip(groups, stack, strict=True))
    return torch.cat([*products, input.new_zeros(len(rest), stack.shape[1])])


def _advance(values: dict[str, Any], stages: Iterable[_Stage], sizes: Mapping[str, int]) -> None:
    for region, run in stages:
        with repeatable(region.device):
            outputs = run([values[name] for name in region.inputs], sizes)
        values.update(zip(region.outputs, outputs, strict=True))
