"""A plain call on the step's own weights, so that a large or a rounded model holds them once."""

import statistics
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

from torch import nn

from intarsia import progress
from intarsia.contracts.judge import Score
from intarsia.graph.capture import Capture
from intarsia.graph.entry import Entry, solve_sizes
from intarsia.graph.narrow import Width
from intarsia.graph.narrowing import NarrowMatrix, narrowed
from intarsia.graph.reference import Tensors
from intarsia.graph.residence import release, release_weights
from intarsia.graph.scratch import Scratch
from intarsia.graph.sizes import evaluate
from intarsia.hardware.memory import trim
from intarsia.placement.contest.contender import ORIGINAL
from intarsia.placement.contest.field import sizes_of
from intarsia.placement.contest.task import Placed
from intarsia.placement.generation import building
from intarsia.placement.generation.paged import PagedPlan
from intarsia.placement.planner import with_inputs
from intarsia.placement.search.description import machine
from intarsia.placement.verification.accuracy import Accuracy
from intarsia.placement.verification.evidence import Evidence, spread
from intarsia.placement.verification.hard_inputs import find_mask
from intarsia.placement.verification.user_model import UserModel
from intarsia.runtime.executable import EAGER, Executable
from intarsia.runtime.plan import Plan, graph_name
from intarsia.timing import race

_TIMING_S = 0.5
_MOST_FLOPS, _FEWEST_SAMPLES = 6e13, 4
# Beside a budget of KL, a plan's tolerance only serves later checks, such as an exported library's.
_ROOM_OVER_ERROR = 2


class Baseline:
    """The model's answers and its time. They come first, since memory may not hold it beside the step."""

    def __init__(self, capture: Capture, model: nn.Module, accuracy: Accuracy) -> None:
        progress.say("Running the model on the samples")
        self.capture = capture
        with Scratch() as scratch:
            fewer = replace(capture, samples=_affordable(capture), range_ends=())
            self.evidence = Evidence(fewer, accuracy, scratch)
            self.unpadded = None if accuracy.max_kl else self.evidence.unpadded()
            cases = [*self.evidence.cases, *(self.unpadded.hard if self.unpadded else ())]
            answers = [answer for case in cases for answer in case.expected]
        for answer in answers:
            release(answer)
        trim()
        call = UserModel(model, capture, self.evidence).call_on(self.evidence.example)
        self.original_ms = race({ORIGINAL: call}, _TIMING_S / 2).latency_ms(ORIGINAL).median
        release_weights(model)


def place_on_steps_weights(
    name: str, baseline: Baseline, steps: PagedPlan, accuracy: Accuracy, is_alone: bool
) -> dict[str, Placed]:
    """Nothing if that misses the tolerance. A budget of KL has been confirmed on these weights already.

    A graph that `is_alone` may leave calls with padding, whose outputs there err most, to a second.
    """
    progress.say(f"Checking {name} on the step's weights")
    trim()
    capture, evidence, built = baseline.capture, baseline.evidence, steps.built

    def on(matrices: Mapping[Hashable, NarrowMatrix]) -> tuple[Entry, Executable]:
        entry = replace(capture.entry, graph=narrowed(capture.entry.graph, matrices, built.tables))
        return entry, building.compiled(entry)

    entry, run = on(built.matrices)
    if accuracy.max_kl:
        score = Score.worst(evidence.scores(run, evidence.cases))
        accuracy = replace(accuracy, tolerance=_ROOM_OVER_ERROR * max(score.error, steps.quality.error))
        return {name: _placed(name, entry, run, score, baseline, steps, accuracy)}
    score, holds = evidence.verify(run)
    if holds:
        return {name: _placed(name, entry, run, score, baseline, steps, accuracy)}
    placed = {}
    if is_alone and (unpadded := baseline.unpadded) and evidence.holds_at_tokens(run):
        score, holds = unpadded.verify(run)
        if holds:
            entry = replace(entry, unpadded=find_mask(capture))
            placed, name = {name: _placed(name, entry, run, score, baseline, steps, accuracy)}, graph_name(2)
    entry, run = on(_with_exact_inputs(built.matrices))
    score, holds = evidence.verify(run)
    return placed | {name: _placed(name, entry, run, score, baseline, steps, accuracy)} if holds else {}


def _placed(
    name: str,
    entry: Entry,
    run: Executable,
    score: Score,
    baseline: Baseline,
    steps: PagedPlan,
    accuracy: Accuracy,
) -> Placed:
    capture, evidence = baseline.capture, baseline.evidence
    example = evidence.example
    times = race({name: partial(run, example.inputs, example.sizes)}, _TIMING_S / 2)
    plan = Plan(
        pieces=list(building.pieces(name, entry, run)),
        tolerance=accuracy.tolerance,
        error=score.error,
        latency_ms=times.latency_ms(name).median,
        baselines_ms={EAGER.backend: baseline.original_ms},
        samples=len(evidence.cases),
        held_out_samples=len(evidence.held_out),
        machine=machine(),
        measured_at=sizes_of(example),
        top1_agreement=steps.quality.top1_agreement if accuracy.max_kl else score.top1_agreement,
        notes=list(capture.notes),
        max_kl=accuracy.max_kl,
        kl=steps.quality.kl if accuracy.max_kl else None,
    )
    return Placed(entry, run, with_inputs(plan, entry), accuracy)


def _affordable(capture: Capture) -> list[Tensors]:
    """The example, and as many samples as a large model answers in some minutes."""
    (example, *others), entry = capture.samples, capture.entry
    flops = sum(map(entry.graph.flops, entry.graph.nodes))
    mean = statistics.fmean(evaluate(flops, solve_sizes(entry.input_types, each)) for each in capture.samples)
    return [example, *spread(others, max(int(_MOST_FLOPS / (mean or 1)), _FEWEST_SAMPLES))]


def _with_exact_inputs(matrices: Mapping[Hashable, NarrowMatrix]) -> dict[Hashable, NarrowMatrix]:
    return {
        key: replace(m, width=Width(12, 32)) if m.width.weight_bits == 12 else m
        for key, m in matrices.items()
    }
