"""Writing down the result of a search as a plan."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from intarsia.contracts.judge import Score
from intarsia.graph.ir import Graph, Node
from intarsia.graph.sizes import evaluate
from intarsia.hardware import cpu
from intarsia.hardware.accelerators import model_of
from intarsia.placement.pieces.support import Support
from intarsia.placement.search.contenders import Contender
from intarsia.placement.search.field import Field
from intarsia.placement.verification.evidence import Case, Evidence
from intarsia.runtime.executable import EAGER, Choice, Cover
from intarsia.runtime.plan import CHOSEN, Piece, Plan, Refusal, Trial
from intarsia.units import plural


def machine(device: torch.device | None = None) -> str:
    if device is not None and device.type != "cpu":
        return model_of(device)
    return f"{cpu().model}, {plural(torch.get_num_threads(), 'thread')}"


def verified_plan(evidence: Evidence, score: Score, **found: Any) -> Plan:
    """What a search has `found`, with what stands behind its error."""
    return Plan(
        tolerance=evidence.accuracy.tolerance,
        error=score.error,
        top1_agreement=score.top1_agreement,
        samples=len(evidence.cases),
        held_out_samples=len(evidence.held_out),
        measured_at=_sizes_of(evidence.example),
        **found,
    )


def describe(name: str, field: Field, winner: Contender) -> Plan:
    original, support, score = field.original, field.support, winner.confirmed
    assert score is not None and original.latency is not None
    trials, baselines = [], {EAGER.backend: original.latency.median}
    for contender in (original, *sorted(field.contenders, key=lambda contender: contender.relative)):
        latency, error = contender.latency, finite(contender.score.error) if contender.score else None
        faster = contender.relative < winner.relative
        outcome = contender.outcome or ("slower across the ranges" if faster else "slower")
        median, interval = (latency.median, [latency.low, latency.high]) if latency else (None, None)
        trials.append(Trial(name, contender.name, outcome, median, interval, error))
        if latency and contender.name in support.backends:
            baselines.setdefault(contender.name, latency.median)
    pieces = [replace(piece, captured=winner.is_captured) for piece in _pieces(name, winner.cover, support)]
    fastest, notes = winner, []
    if original.outcome == CHOSEN:
        assert original.score is not None
        fastest, score = original, replace(score, error=max(score.error, original.score.error))
        pieces = [replace(piece, reason="the fastest once the plan is loaded") for piece in pieces]
    if winner.guard_cost is not None:
        notes.append(f"Obeying the contracts changes the time by {winner.guard_cost:+.1%}.")
    assert fastest.latency is not None
    return verified_plan(
        field.evidence,
        score,
        pieces=pieces,
        latency_ms=fastest.latency.median,
        baselines_ms=baselines,
        machine=machine(support.graph.device),
        range_latency_ms=dict(zip(map(_sizes_of, field.evidence.range_ends), fastest.ends_ms, strict=False)),
        trials=trials,
        refusals=support.refusals(name),
        guards=_guards(name, winner, support),
        notes=notes,
        runs_original=fastest is original,
    )


def _sizes_of(case: Case) -> str:
    return ", ".join(f"{symbol} {size}" for symbol, size in case.sizes.items())


def _guards(name: str, winner: Contender, support: Support) -> list[Refusal]:
    counts = Counter(
        (choice.backend, node.kind, str(fault))
        for node, choice in zip(support.graph.nodes, winner.cover, strict=True)
        for fault in sorted((winner.faults or {}).get(node.name, ()))
    )
    return [Refusal(name, backend, kind, count, reason) for (backend, kind, reason), count in counts.items()]


def _pieces(name: str, cover: Cover, support: Support) -> list[Piece]:
    graph, pieces = support.graph, []
    for choice, run in itertools.groupby(zip(cover, graph.nodes, strict=True), key=lambda pair: pair[0]):
        nodes = [node for _, node in run]
        backend = support.backends.get(choice.backend)
        pieces.append(
            replace(
                piece_of(name, graph, nodes, choice, str(graph.device)),
                instruction_set=backend.instruction_set() if backend else "",
                reason=_reason(choice, nodes, cover, support),
            )
        )
    return pieces


def piece_of(entry: str, graph: Graph, nodes: Sequence[Node], choice: Choice, device: str) -> Piece:
    return Piece(
        entry=entry,
        nodes=[node.name for node in nodes],
        backend=choice.backend,
        precision=choice.precision,
        device=device,
        modules=module_span(nodes),
        flops=evaluate(sum(map(graph.flops, nodes)), graph.typical_sizes),
        bytes=evaluate(sum(map(graph.bytes_moved, nodes)), graph.typical_sizes),
    )


def module_span(nodes: Sequence[Node]) -> str:
    """The first and the last of the innermost modules. A parent only adds its residual, or a mask."""
    named = dict.fromkeys(node.module for node in nodes if node.module)
    parents = {name[:end] for name in named for end, character in enumerate(name) if character == "."}
    modules = [name for name in named if name not in parents]
    return " to ".join(dict.fromkeys(modules[:1] + modules[-1:]))


def _reason(choice: Choice, nodes: Sequence[Node], cover: Cover, support: Support) -> str:
    rivals = {other.backend for other in cover} | (set(support.backends) if support.exclusive else set())
    for rival in sorted(rivals - {choice.backend, EAGER.backend}):
        if all(support.reason(rival, node) for node in nodes):
            return f"{rival} is kept from {nodes[0].kind}; see the refusals"
    reduced = [other for other in cover if other.backend == choice.backend and other.rounds]
    if not choice.rounds and reduced:
        exact = support.exact.issuperset(nodes)
        return (
            "it feeds an integer output or the state"
            if exact
            else f"{reduced[0].precision} gains too little for its error"
        )
    if choice == EAGER and support.exclusive:
        return "no named backend gave the right answer"
    return "fastest within the tolerance"


def finite(error: float) -> float | None:
    """JSON has no infinity."""
    return error if error < float("inf") else None
