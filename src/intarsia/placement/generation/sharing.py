"""A plain call on the step's own weights, so that a large or a rounded model holds them once."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

from torch import nn

from intarsia import progress
from intarsia.contracts.judge import Score
from intarsia.graph.capture import Capture
from intarsia.graph.narrow import Width
from intarsia.graph.narrowing import NarrowMatrix, narrowed
from intarsia.placement.contest.contender import ORIGINAL
from intarsia.placement.contest.field import sizes_of
from intarsia.placement.contest.task import Placed
from intarsia.placement.generation import building
from intarsia.placement.generation.paged import PagedPlan
from intarsia.placement.planner import with_inputs
from intarsia.placement.search.description import machine
from intarsia.placement.verification.accuracy import Accuracy
from intarsia.placement.verification.evidence import Evidence
from intarsia.placement.verification.user_model import UserModel
from intarsia.runtime.executable import EAGER
from intarsia.runtime.plan import Plan
from intarsia.timing import race

_TIMING_S = 0.5
# Beside a budget of KL, a plan's tolerance only serves later checks, such as an exported library's.
_ROOM_OVER_ERROR = 2


def place_on_steps_weights(
    name: str, capture: Capture, model: nn.Module, steps: PagedPlan, accuracy: Accuracy
) -> Placed | None:
    """Nothing if that misses the tolerance. A budget of KL has been confirmed on these weights already."""
    progress.say(f"Checking {name} on the step's weights")
    evidence, built = Evidence(replace(capture, range_ends=()), accuracy), steps.built
    for matrices in (built.matrices, _with_exact_inputs(built.matrices)):
        entry = replace(capture.entry, graph=narrowed(capture.entry.graph, matrices, built.tables))
        run = building.compiled(entry)
        if accuracy.max_kl:
            score = Score.worst(evidence.scores(run, evidence.cases))
            accuracy = replace(accuracy, tolerance=_ROOM_OVER_ERROR * max(score.error, steps.quality.error))
            break
        score, holds = evidence.verify(run)
        if holds:
            break
    else:
        return None
    example = evidence.example
    calls = {name: partial(run, example.inputs, example.sizes)}
    times = race(calls | {ORIGINAL: UserModel(model, capture, evidence).call_on(example)}, _TIMING_S)
    plan = Plan(
        pieces=list(building.pieces(name, entry, run)),
        tolerance=accuracy.tolerance,
        error=score.error,
        latency_ms=times.latency_ms(name).median,
        baselines_ms={EAGER.backend: times.latency_ms(ORIGINAL).median},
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


def _with_exact_inputs(matrices: Mapping[Hashable, NarrowMatrix]) -> dict[Hashable, NarrowMatrix]:
    return {
        key: replace(m, width=Width(12, 32)) if m.width.weight_bits == 12 else m
        for key, m in matrices.items()
    }
