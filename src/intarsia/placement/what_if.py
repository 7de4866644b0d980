"""Planning for hardware that isn't here, from its datasheets. Every figure is an estimate."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from intarsia import backends
from intarsia.backends import Backend
from intarsia.errors import InputError, suggest
from intarsia.graph.copies import HALF, borrow
from intarsia.graph.interpreter import fold_constants
from intarsia.graph.ir import Graph, Node
from intarsia.graph.precisions import FP16, FP32
from intarsia.graph.sizes import evaluate
from intarsia.hardware.catalog import Catalog, Datasheet
from intarsia.hardware.links import Link
from intarsia.hardware.sites import MOST_DEVICES
from intarsia.placement.job import Job, capture_for_devices, settle
from intarsia.placement.pieces.segments import is_heavy
from intarsia.placement.split import layouts
from intarsia.placement.split.operators import Operators
from intarsia.placement.split.problem import HOST, Problem
from intarsia.placement.split.team import by_device, memory_limit, objectives
from intarsia.runtime.executable import Choice
from intarsia.runtime.layout import Layout
from intarsia.runtime.plan import Plan

# Assumptions, and the same for every device.
_COMPUTE_SHARE = 0.6
_BANDWIDTH_SHARE = 0.8
_LAUNCH_MS = 0.005
_TRANSFER_MS = 0.02


def find_sheets(devices: str, catalog: Catalog) -> dict[str, Datasheet]:
    """By name, with a number for one that is named several times."""
    sheets = [catalog.find(name.strip()) for name in devices.split(",")]
    if len(sheets) > MOST_DEVICES:
        raise InputError(f"There are {len(sheets)} devices, and the limit is {MOST_DEVICES}.")
    counts = Counter(sheet.name for sheet in sheets)
    return {
        (f"{sheet.name} #{sheets[:index].count(sheet) + 1}" if counts[sheet.name] > 1 else sheet.name): sheet
        for index, sheet in enumerate(sheets)
    }


def find_simulated(name: str | None) -> dict[str, Backend]:
    if name is None:
        return {}
    if name not in backends.SIMULATED:
        known = ", ".join(backends.SIMULATED)
        raise InputError(
            f"--what-if runs nothing, so --backends may name only a simulated one ({known}), not {name!r}."
        )
    return {name: backends.find(name)}


@torch.no_grad()
def what_if(
    job: Job,
    sheets: dict[str, Datasheet],
    objective: str,
    memory: Any,
    source: str | None,
    simulated: Mapping[str, Backend] | None = None,
) -> Plan:
    """Each device is taken to have the `simulated` backends, which get the nodes that they are faster at."""
    wanted, names = objectives(objective), list(sheets)

    def index_of(name: str) -> int:
        if name.upper() not in (known := [listed.upper() for listed in names]):
            raise InputError(f"{name} is not among the devices. {suggest(name, names)}")
        return known.index(name.upper())

    limits = {device: sheet.memory_bytes for device, sheet in enumerate(sheets.values())}
    limits |= by_device(memory, len(names), index_of, memory_limit)
    origin = HOST if source is None else index_of(source)
    job, identity = settle(replace(job, model=borrow(job.model)))
    entry = capture_for_devices(job).entry
    graph, is_half = fold_constants(entry.graph), identity.dtype in HALF
    if is_half:
        # The graph computes in fp32, and a GPU would not.
        wide = {name: kind for name, kind in graph.types.items() if kind.dtype == torch.float32}
        narrowed = {name: replace(kind, dtype=identity.dtype) for name, kind in wide.items()}
        graph = replace(graph, types={**graph.types, **narrowed})
    operators = Operators(replace(entry, graph=graph))
    fastest = [
        {node: _fastest(graph, node, sheet, is_half, simulated or {}) for node in graph.nodes}
        for sheet in sheets.values()
    ]
    times = [[sum(best[node][0] for node in nodes) or 1e-6 for nodes in operators.nodes] for best in fastest]
    timed, links = operators.timed(times), _links(list(sheets.values()))
    problem = Problem(names, timed, operators.values, links, operators.weight_bytes, limits, (), origin)
    candidates = layouts.unsplit(problem, bool(entry.state))
    candidates += [layouts.split_for(problem, aim, 3.5) for aim in wanted if len(names) > 1]
    if not (running := [candidate for candidate in candidates if not candidate.outcome]):
        raise layouts.no_room_error(problem)
    winners = {aim: min(running, key=lambda candidate: candidate.predict(problem, aim)) for aim in wanted}
    choices = [{node: choice for node, (_, choice) in by_node.items()} for by_node in fastest]

    def describe(candidate: layouts.Candidate) -> Layout:
        layout = candidate.estimated(list(map(problem.cost, candidate.assignments)))
        prices = [sheets[names[device]].usd_per_hour for device in set().union(*candidate.assignments)]
        usd = sum(filter(None, prices)) if prices and all(prices) else None
        return replace(
            layout,
            routes=[operators.route(problem, assignment, choices) for assignment in candidate.assignments],
            usd_per_hour=usd,
            requests_per_usd=usd and layout.predicted_per_s and 3600 * layout.predicted_per_s / usd,
        )

    models = [sheet.name for sheet in sheets.values()]
    spread = layouts.spread_of(objective, problem, models, winners, list(map(describe, candidates)))
    held = list(spread.held.values())
    return Plan(
        pieces=layouts.held_pieces(spread),
        tolerance=math.nan,
        error=math.nan,
        latency_ms=held[-1].predicted_latency_ms or 0.0,
        baselines_ms={each.name: ms for each in spread.layouts if (ms := each.predicted_latency_ms)},
        samples=0,
        held_out_samples=0,
        machine=", ".join(names),
        measured_at=", ".join(f"{symbol} {size}" for symbol, size in graph.typical_sizes.items()),
        notes=_notes(sheets, simulated or {}),
        figures="simulated" if simulated else "estimated",
        throughput_per_s=held[0].predicted_per_s,
        spread=spread,
    )


def _fastest(
    graph: Graph, node: Node, sheet: Datasheet, is_half: bool, simulated: Mapping[str, Backend]
) -> tuple[float, Choice]:
    best = _roofline_ms(graph, node, sheet, is_half), Choice("roofline", (FP16 if is_half else FP32).name)
    for name, backend in simulated.items():
        if (ms := backend.simulated_ms(node, graph, best[0] - _LAUNCH_MS) + _LAUNCH_MS) < best[0]:
            best = ms, Choice(name, backend.precisions(node, graph)[0])
    return best


def _roofline_ms(graph: Graph, node: Node, sheet: Datasheet, is_half: bool) -> float:
    """Only products and convolutions reach the tensor cores."""
    sizes = graph.typical_sizes
    flops, nbytes = evaluate(graph.flops(node), sizes), evaluate(graph.bytes_moved(node), sizes)
    tflops = sheet.fp16_tflops if is_half and is_heavy(node) else sheet.fp32_tflops
    computing_ms = flops / (_COMPUTE_SHARE * tflops * 1e9)
    moving_ms = nbytes / (_BANDWIDTH_SHARE * sheet.memory_gb_per_s * 1e6)
    return max(computing_ms, moving_ms) + (_LAUNCH_MS if nbytes else 0)


def _links(sheets: Sequence[Datasheet]) -> dict[tuple[int, int], Link]:
    """All in one host. Only devices of one kind are joined by their own link, such as NVLink."""
    links = {}
    for ends in itertools.permutations(range(HOST, len(sheets)), 2):
        linked = [sheets[end] for end in ends if end != HOST]
        direct = linked[0].peer_gb_per_s if len(linked) == 2 and linked[0] == linked[1] else 0
        gb_per_s = direct or min(sheet.host_gb_per_s for sheet in linked)
        links[ends] = Link(_TRANSFER_MS, _BANDWIDTH_SHARE * gb_per_s * 1e6, _LAUNCH_MS)
    return links


def _notes(sheets: dict[str, Datasheet], simulated: Mapping[str, Backend]) -> list[str]:
    notes = [
        f"Nothing was run. Each operator is taken to reach {_COMPUTE_SHARE:.0%} of the peak FLOPS or "
        f"{_BANDWIDTH_SHARE:.0%} of the peak bandwidth, and to take {_LAUNCH_MS * 1e3:g} microseconds to "
        "launch. The devices are taken to share one host."
    ]
    for sheet in dict.fromkeys(sheets.values()):
        price = "" if sheet.usd_per_hour else " It has no price: give usd_per_hour with --catalog."
        notes.append(f"{sheet.name}: {sheet.source}.{price}")
    for name, backend in simulated.items():
        times = f"The times of {name} are simulated ({backend.version()})."
        notes.append(f"{times} Its error on this model is not measured.")
    return notes
