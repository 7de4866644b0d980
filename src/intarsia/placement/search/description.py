"""Writing down the result of a search in this process as a plan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from intarsia.graph.ir import Node
from intarsia.hardware import cpu
from intarsia.hardware.accelerators import model_of
from intarsia.placement.contest.field import sizes_of
from intarsia.placement.pieces.description import pieces_of
from intarsia.placement.pieces.support import Support, count_refusals
from intarsia.placement.search.field import Covering, LocalField
from intarsia.runtime.executable import EAGER, Choice, Cover
from intarsia.runtime.plan import CHOSEN, Piece, Plan, Refusal, Trial
from intarsia.units import plural


def machine(device: torch.device | None = None) -> str:
    if device is not None and device.type != "cpu":
        return model_of(device)
    return f"{cpu().model}, {plural(torch.get_num_threads(), 'thread')}"


def describe(name: str, field: LocalField, winner: Covering) -> Plan:
    original, support = field.original, field.support
    assert original.latency is not None
    trials, baselines = [], {EAGER.backend: original.latency.median}
    for contender in (original, *sorted(field.contenders, key=lambda contender: contender.relative)):
        latency, error = contender.latency, finite(contender.score.error) if contender.score else None
        faster = contender.relative < winner.relative
        outcome = contender.outcome or ("slower across the ranges" if faster else "slower")
        median, interval = (latency.median, [latency.low, latency.high]) if latency else (None, None)
        trials.append(Trial(name, contender.name, outcome, median, interval, error))
        if latency and contender.name in support.backends:
            baselines.setdefault(contender.name, latency.median)
    pieces, notes = list(_pieces(name, winner, support)), []
    fastest = original if original.outcome == CHOSEN else winner
    if fastest is original:
        pieces = [replace(piece, reason="the fastest once the plan is loaded") for piece in pieces]
    if winner.guard_cost is not None:
        notes.append(f"Obeying the contracts changes the time by {winner.guard_cost:+.1%}.")
    assert fastest.latency is not None
    return field.plan(
        [winner],
        pieces=pieces,
        latency_ms=fastest.latency.median,
        baselines_ms=baselines,
        machine=machine(support.graph.device),
        range_latency_ms=dict(zip(map(sizes_of, field.evidence.range_ends), fastest.ends_ms, strict=False)),
        trials=trials,
        refusals=support.refusals(name),
        guards=_guards(name, winner, support),
        notes=notes,
    )


def _guards(name: str, winner: Covering, support: Support) -> list[Refusal]:
    faults, guarded = winner.faults or {}, []
    for node, choice in zip(support.graph.nodes, winner.cover, strict=True):
        guarded += [(choice.backend, node, str(fault)) for fault in sorted(faults.get(node.name, ()))]
    return count_refusals(name, guarded)


def _pieces(name: str, winner: Covering, support: Support) -> Iterator[Piece]:
    graph = support.graph
    choices = dict(zip(graph.nodes, winner.cover, strict=True))
    for piece, nodes in pieces_of(name, graph, choices, str(graph.device)):
        backend = support.backends.get(piece.backend)
        yield replace(
            piece,
            instruction_set=backend.instruction_set() if backend else "",
            reason=_reason(choices[nodes[0]], nodes, winner.cover, support),
            captured=winner.is_captured,
            threads=winner.threads if backend and backend.limits_threads else None,
        )


def _reason(choice: Choice, nodes: Sequence[Node], cover: Cover, support: Support) -> str:
    rivals = {other.backend for other in cover} | (set(support.backends) if support.exclusive else set())
    for rival in sorted(rivals - {choice.backend, EAGER.backend}):
        if all(support.reason(rival, node) for node in nodes):
            return f"{rival} is kept from {nodes[0].kind}; see the refusals"
    reduced = [other for other in cover if other.backend == choice.backend and other.rounds]
    if not choice.rounds and reduced:
        if support.exact.issuperset(nodes):
            return "it feeds an integer output or the state"
        return f"{reduced[0].precision} gains too little for its error"
    if choice == EAGER and support.exclusive:
        return "no named backend gave the right answer"
    return "fastest within the tolerance"


def finite(error: float) -> float | None:
    """JSON has no infinity."""
    return error if error < float("inf") else None
