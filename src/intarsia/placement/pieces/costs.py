"""Measuring what the solver needs: each segment's time and error, and the cost of a hand-over."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from intarsia import files, progress
from intarsia.graph.codec import structure_digest
from intarsia.graph.ir import Graph, Node, Ref, TensorType
from intarsia.hardware import cpu
from intarsia.hardware.accelerators import device_key
from intarsia.placement.pieces.support import Support
from intarsia.placement.verification.diagnosis import inputs_of
from intarsia.placement.verification.evidence import Case, Evidence
from intarsia.runtime.cover_times import time_covers
from intarsia.runtime.executable import EAGER, Choice, Cover, Executable
from intarsia.timing import Deadline, clock, finished, race

QUICK_S = 1.5
"""A trial that compiles this quickly is worth the time set aside for the final."""
_SEGMENT_RACE_S = 0.3


def machine_key(support: Support) -> list[object]:
    """All that a measurement depends on, besides what was measured."""
    versions = {name: backend.version() for name, backend in support.backends.items()}
    return [
        device_key(support.graph.device),
        sorted(cpu().features),
        torch.get_num_threads(),
        str(torch.__version__),
        versions,
        clock().name,
    ]


def distinct(graph: Graph, segments: Sequence[slice]) -> dict[str, list[int]]:
    """The indices of the segments that have each structure."""
    found: dict[str, list[int]] = {}
    for index, segment in enumerate(segments):
        found.setdefault(structure_digest(graph.region(graph.nodes[segment])), []).append(index)
    return found


def segment_times(
    support: Support, segments: Sequence[slice], choices: Sequence[Choice], case: Case, deadline: Deadline
) -> list[dict[Choice, float]]:
    """Each segment's time under each choice. A segment that time didn't reach has no figures."""
    graph = support.graph
    times: list[dict[Choice, float]] = [{} for _ in segments]
    structures = distinct(graph, segments)
    names = ", ".join(map(str, choices))
    progress.say(f"Timing {len(structures)} distinct pieces of {len(segments)} on {names}")
    for structure, indices in sorted(structures.items(), key=lambda item: -len(item[1])):
        region = graph.region(graph.nodes[segments[indices[0]]])
        covers = {str(choice): support.cover(choice, region.nodes) for choice in choices}
        key = files.digest(structure, covers, machine_key(support))
        if (measured := files.recall("pieces", key)) is None:
            if deadline.left_s <= 0:
                continue
            inputs, measured = inputs_of(region, graph, case), {}
            outcomes = time_covers(region, covers, inputs, case.sizes, _SEGMENT_RACE_S, finished)
            for name, outcome in outcomes.items():
                if isinstance(outcome, str):
                    progress.say(f"{name} is kept from the piece at {region.nodes[0].name}: {outcome}")
                else:
                    measured[name] = outcome
            files.remember("pieces", key, measured)
        for index in indices:
            times[index] = {choice: measured[str(choice)] for choice in choices if str(choice) in measured}
    return times


def segment_errors(
    graph: Graph,
    evidence: Evidence,
    segments: Sequence[slice],
    whole: Cover,
    case: Case,
    total: float,
    deadline: Deadline,
) -> list[float]:
    """What each segment adds to the error of the outputs, scaled so that all of them add up to `total`.

    It gets its part of the `whole` cover, since a precision may also round where no node offers it by name.
    """
    progress.say(f"Measuring the error that each of {len(segments)} pieces adds")
    errors: list[float | None] = []
    for segment in segments:
        cover = [EAGER] * len(graph.nodes)
        cover[segment] = whole[segment]
        if not any(chosen.rounds for chosen in cover):
            errors.append(0.0)
        elif deadline.left_s > 0:
            errors.append(max(0.0, evidence.scores(Executable(graph, tuple(cover)), [case])[0].error))
        else:
            errors.append(None)
    filled = [total / math.sqrt(len(segments)) if error is None else error for error in errors]
    scale = total / (math.hypot(*filled) or 1) if math.isfinite(total + sum(filled)) else 1
    return [error * scale for error in filled]


def hand_over_costs(support: Support, names: Sequence[str]) -> Mapping[str, Sequence[float]]:
    """For each backend, the time of a call that does nothing, and the extra time to switch to it.

    A switch is dear because the threads of the runtime that ran last still spin on the cores.
    """
    key = files.digest("hand-over", names, str(support.graph.device), machine_key(support))
    if (costs := files.recall("pieces", key)) is not None:
        return costs
    device, costs = support.graph.device, {}
    tiny, wide = (torch.ones(rows, 1024, device=device) for rows in (1, 256))
    for name in names:
        empty, alone = (partial(Executable(_doubling(x), (Choice(name),)), [x], {}) for x in (tiny, wide))
        other = partial(torch.add, wide, wide)
        both = partial(_in_turn, other, alone)
        calls: dict[str, Any] = {"empty": empty, "alone": alone, "other": other, "both": both}
        result = race({label: finished(call, device) for label, call in calls.items()}, _SEGMENT_RACE_S)
        ms = {label: result.latency_ms(label).median for label in calls}
        costs[name] = [ms["empty"], max(0.0, ms["both"] - ms["alone"] - ms["other"]) / 2]
    files.remember("pieces", key, costs)
    return costs


def _in_turn(*calls: Callable[[], object]) -> None:
    for call in calls:
        call()


def _doubling(x: torch.Tensor) -> Graph:
    node = Node("add", "aten.add.Tensor", {"self": Ref("x"), "other": Ref("x")}, ("y",))
    types = dict.fromkeys("xy", TensorType(x.dtype, tuple(x.shape)))
    return Graph(("x",), (node,), ("y",), types, {}, {}, x.device)
