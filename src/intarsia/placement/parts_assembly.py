"""An optimized module for a model that doesn't export whole: its parts are placed, and judged together."""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.utils import _pytree

from intarsia import progress
from intarsia.contracts.judge import Score
from intarsia.errors import FallbackWarning, InputError, ToleranceError
from intarsia.graph.assumptions import Watch
from intarsia.graph.capture import Capture
from intarsia.graph.copies import HALF, borrow, copy_model, named_tensors, widen
from intarsia.graph.reference import Tensors, cloned, run_model, try_call
from intarsia.graph.signature import Call, Signature
from intarsia.graph.structure import flatten
from intarsia.graph.variants import nearby
from intarsia.placement.contest.contender import ORIGINAL
from intarsia.placement.contest.task import Goal, Placed, joined
from intarsia.placement.conventions import Conventions
from intarsia.placement.job import Job
from intarsia.placement.original import Answer, answer, confirm_copy, made_up
from intarsia.placement.parts import MOST_CALLS, capture_parts
from intarsia.placement.planner import place
from intarsia.placement.search.description import machine
from intarsia.placement.verification.accuracy import Accuracy
from intarsia.placement.verification.evidence import make_judge, spread
from intarsia.runtime.entrypoint import EntryPoint, Tally
from intarsia.runtime.executable import EAGER
from intarsia.runtime.identity import Identity
from intarsia.runtime.module import OptimizedModule
from intarsia.runtime.plan import WHOLE, Plan
from intarsia.timing import Deadline, finished, race

_MOST_CHECKS = 24


def assemble_parts(
    job: Job, original: nn.Module, goal: Goal, model_identity: Identity, cause: str
) -> OptimizedModule:
    model, conventions, calls = job.model, job.conventions, spread(job.calls, _MOST_CHECKS)
    # Each of them may take a branch of its own.
    distinct = {id(call): call for call in (*calls, *spread(job.calls, MOST_CALLS))}
    confirm_copy(original, model, list(distinct.values()), conventions)
    captures, left_out = capture_parts(job, goal)
    why = f"The model doesn't export whole, because {cause}. The artifact needs it: load(path, model=model)."
    notes = [why, *job.notes, *left_out]
    if model_identity.generation_json:
        notes.append("generate() is not optimized, and runs the model's own.")
    if not captures:
        notes.append("Nothing was optimized, since no submodule exports either.")
    with contextlib.suppress(InputError):  # The model is particular about its inputs.
        answer(original, other := made_up(calls[0], nearby), conventions)
        calls.append(other)
    reference, reference_calls = _in_fp32(model, calls, notes)
    answers = [
        answer(original if reference is model else borrow(reference), call, conventions)
        for call in reference_calls
    ]
    accuracy = goal.accuracy
    own_score = partial(_score, model, lambda copy: copy, calls, answers, accuracy)
    if accuracy.is_default and reference is not model and job.device.type != "cpu":
        accuracy, said = accuracy.or_own_error(own_score().error)
        notes += said
    first, build = accuracy.for_one_of(len(captures)), partial(_build, model_identity, conventions)
    for each in (first, first.at_full_precision(), None):
        placed = _place_parts(model, captures, replace(goal, accuracy=each)) if each else {}
        unchecked = _merged(placed, accuracy, notes, job.device)
        judged = placed if reference is model else {path: _unrounded(part) for path, part in placed.items()}
        fresh = partial(build, judged, unchecked)
        score = _score(reference, fresh, reference_calls, answers, accuracy)
        if accuracy.allows(score.error):
            break
        notes.append(f"With its parts held to {each}, the whole model was off by {score.error:.1e}.")
    else:
        raise ToleranceError(
            f"The model differs from itself by {score.error:.1e} between two runs. Raise the tolerance."
        )
    args, kwargs = Signature.of(model).unname(cloned(calls[0]))
    contenders = {ORIGINAL: borrow(model), "optimized": build(placed, unchecked, borrow(model))}
    runs = {name: partial(contender, *args, **kwargs) for name, contender in contenders.items()}
    result = race({name: finished(run, model_identity.device) for name, run in runs.items()}, 0.5)
    plan = replace(
        unchecked,
        error=score.error,
        top1_agreement=score.top1_agreement,
        latency_ms=result.latency_ms("optimized").median,
        baselines_ms={EAGER.backend: result.latency_ms(ORIGINAL).median},
        samples=len(calls),
    )
    if placed and not goal.exclusive and result.speedup("optimized", over=ORIGINAL).median <= 1:
        error = max(plan.error, own_score().error)
        if accuracy.allows(error):
            plan = replace(plan, runs_original=True, error=error, latency_ms=plan.baselines_ms[EAGER.backend])
    return build(placed, plan, model)


def _in_fp32(model: nn.Module, calls: Sequence[Call], notes: list[str]) -> tuple[nn.Module, Sequence[Call]]:
    """A half-precision model's own rounding would hide its parts' errors, and exceed the tolerance."""
    if not any(tensor.dtype in HALF for tensor in named_tensors(model).values()):
        return model, calls
    wide, wide_calls = copy_model(model, widen, widen), _pytree.tree_map_only(torch.Tensor, widen, calls)
    try:
        try_call(wide, Signature.of(wide), wide_calls[0])
    except InputError:
        notes.append("The error is against the model in half precision, since it doesn't run in fp32.")
        return model, calls
    notes.append("The error is measured in fp32. Between parts, values are rounded as in the original model.")
    return wide, wide_calls


def _unrounded(part: Placed) -> Placed:
    inputs, results = (
        tuple(torch.float32 if dtype in HALF else dtype for dtype in dtypes)
        for dtypes in (part.entry.input_dtypes, part.entry.result_dtypes)
    )
    return replace(part, entry=replace(part.entry, input_dtypes=inputs, result_dtypes=results))


def _place_parts(model: nn.Module, captures: Mapping[str, Capture], goal: Goal) -> dict[str, Placed]:
    placed = {}
    for done, (path, part) in enumerate(captures.items()):
        progress.say(f"Placing {path}")
        share = max(goal.deadline.left_s - 2, 0) / (len(captures) - done)
        part_goal = replace(goal, budget_s=share, deadline=Deadline(share))
        placed[path] = place(f"{path}.{WHOLE}", part, model.get_submodule(path), part_goal)
    return placed


def _merged(
    placed: Mapping[str, Placed], accuracy: Accuracy, notes: Sequence[str], device: torch.device
) -> Plan:
    return Plan(
        **joined(placed),
        tolerance=accuracy.tolerance,
        error=math.nan,
        latency_ms=math.nan,
        baselines_ms={},
        samples=0,
        held_out_samples=0,
        machine=machine(device),
        needs_model=True,
        notes=list(notes),
    )


def _build(
    identity: Identity, conventions: Conventions, placed: Mapping[str, Placed], plan: Plan, model: nn.Module
) -> OptimizedModule:
    tally, entry_points = Tally(), {}
    for path, part in placed.items():
        module = model.get_submodule(path)
        watch = Watch(module, part.entry.assumes, part.entry.state, conventions.provenance)
        entry_points[f"{path}.{WHOLE}"] = EntryPoint(part.entry, part.executable, module, tally, watch)
    return conventions.module(plan, identity, entry_points, model, tally)


def _score(
    model: nn.Module,
    optimized: Callable[[nn.Module], nn.Module],
    calls: Sequence[Call],
    answers: Sequence[Answer],
    accuracy: Accuracy,
) -> Score:
    """End to end, since a small error in a part may flip a branch in Python."""
    signature, scores = Signature.of(model), []
    for call, (answered, tree) in zip(calls, answers, strict=True):
        results: Tensors = []
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            flatten(run_model(optimized(borrow(model)), signature, cloned(call)), results, opaque=True)
        expected, actual = list(map(widen, answered)), list(map(widen, results))
        scores.append(make_judge([expected], tree, accuracy.metric).score(expected, actual))
    return Score.worst(scores)
