"""From a job to an optimized module: capture it whole or in parts, place each part, and put them together."""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from intarsia import progress
from intarsia.contracts.judge import Score
from intarsia.errors import (
    CaptureError,
    FallbackWarning,
    InputError,
    NotCoveredError,
    ToleranceError,
    summarize,
    warn_of_fallback,
)
from intarsia.graph.assumptions import Watch
from intarsia.graph.capture import Capture
from intarsia.graph.copies import HALF, borrow, copy_model, identity, named_tensors, snapshot, widen
from intarsia.graph.entry import solve_sizes
from intarsia.graph.range_cover import cover_ranges
from intarsia.graph.reference import Tensors, cloned, run_model, try_call
from intarsia.graph.scratch import Scratch
from intarsia.graph.signature import Call, Signature
from intarsia.graph.structure import flatten
from intarsia.graph.variants import nearby
from intarsia.hardware.accelerators import explaining_out_of_memory
from intarsia.native.packed_weights import sharing
from intarsia.placement.conventions import Conventions
from intarsia.placement.description import machine
from intarsia.placement.generation import Steps
from intarsia.placement.job import Job, capture_whole, settle
from intarsia.placement.original import Answer, answer, confirm_copy, made_up, working_copy
from intarsia.placement.padding import find_padding_mask, padding_notes, with_room_to_skip
from intarsia.placement.parts import MOST_CALLS, capture_parts
from intarsia.placement.planner import Goal, Placed, place, with_own_error
from intarsia.placement.search.contenders import ORIGINAL
from intarsia.placement.search.field import is_large
from intarsia.placement.tradeoffs import sweep
from intarsia.placement.verification.evidence import (
    FULL_PRECISION_TOLERANCE,
    MARGIN,
    USUAL_TOLERANCE,
    make_judge,
    spread,
)
from intarsia.runtime.entrypoint import EntryPoint, Tally, join_graphs
from intarsia.runtime.executable import EAGER, Executable, graph_to_run, obey, probe
from intarsia.runtime.identity import Identity
from intarsia.runtime.module import OptimizedModule
from intarsia.runtime.plan import WHOLE, Plan, graph_name
from intarsia.timing import Deadline, finished, race

_MOST_CHECKS = 24
_MAKE_ROOM = (
    "Optimizing needs room for a second copy of the weights, and for the example in fp32. Use a half model, "
    "a smaller example, or several devices."
)


@torch.inference_mode(False)
@torch.no_grad()
@sharing()
def assemble(job: Job, goal: Goal, sweeps: bool = False) -> OptimizedModule:
    # A large model's weights are copied only after the search, whose contenders need the memory.
    large = is_large(sum(parameter.nbytes for parameter in job.model.parameters()), job.device)
    with (
        explaining_out_of_memory(job.device, _MAKE_ROOM),
        working_copy(job, borrow if large else snapshot) as model,
    ):
        return _assemble(replace(job, model=model), job.model, goal, sweeps, large)


def _assemble(job: Job, original: nn.Module, goal: Goal, sweeps: bool, large: bool) -> OptimizedModule:
    job, model_identity = settle(job)
    model = job.model
    try:
        graphs = capture_graphs(with_room_to_skip(job), goal.needs_bounded_sizes)
    except CaptureError as error:
        progress.say(f"It doesn't export whole, because {error}")
        notes = [*job.notes, *["There is no sweep, which needs one whole graph."] * sweeps]
        job = replace(job, model=snapshot(model) if large else model, notes=notes)
        return _assemble_parts(job, original, goal, model_identity, str(error))
    placed, plan = _place_whole(job, graphs, goal, sweeps)
    _warn_if_unused(plan, goal)
    entries = {name: (own.entry, own.cover) for name, own in placed.items()}
    executables = {} if large else {name: own.executable for name, own in placed.items()}
    captured = {name for name, entry_point in placed.items() if entry_point.executable.is_captured}
    del placed
    if large:
        progress.say("Copying the weights")
        model, copies = spilled(model)
        for name, (entry, cover) in entries.items():
            weights = {key: copies.get(identity(w), w).detach() for key, w in entry.graph.weights.items()}
            entries[name] = replace(entry, graph=replace(entry.graph, weights=weights)), cover
            graph = graph_to_run(entries[name][0])
            executable = Executable(graph, *obey(graph, cover, probe(graph, cover)))
            executables[name] = executable.captured() if name in captured else executable
    tally = Tally()
    entry_points = {
        name: EntryPoint(entry, executables[name], job.conventions.original_for(name, model), tally)
        for name, (entry, _) in entries.items()
    }
    join_graphs(entry_points)
    return job.conventions.module(plan, model_identity, entry_points, model, tally)


def capture_graphs(job: Job, bounded: bool) -> list[Capture]:
    """The example's graph, and any others that the declared ranges need."""
    if job.shapes_are_guessed:
        return [capture_whole(job, bounded)]
    progress.say("Capturing the model with torch.export")
    return cover_ranges(job.model, Signature.of(job.model), job.calls, job.dynamic_shapes, bounded)


def spilled(model: nn.Module) -> tuple[nn.Module, dict[object, torch.Tensor]]:
    """A copy with its weights in scratch files, and its tensors by the identity of their originals."""
    with Scratch() as scratch:
        copy = copy_model(model, scratch.copy, torch.clone)
    return copy, dict(
        zip(map(identity, named_tensors(model).values()), named_tensors(copy).values(), strict=True)
    )


def _place_whole(
    job: Job, graphs: Sequence[Capture], goal: Goal, sweeps: bool
) -> tuple[dict[str, Placed], Plan]:
    whole, *others = graphs
    whole = replace(whole, entry=replace(whole.entry, padding_mask=find_padding_mask(whole, goal.tolerance)))
    steps, notes = None, padding_notes(whole.entry)
    no_generation = "generate() is not optimized and needs the original model, because {}."
    try:
        if job.generates and (causal := job.conventions.causal_model(whole.reference.model)):
            steps = Steps(causal, whole, goal.needs_bounded_sizes)
    except CaptureError as error:
        notes.append(no_generation.format(error))
    except InputError as error:
        cause = summarize(error.__cause__ or error)
        notes.append(no_generation.format(f"it doesn't run on a plain key-value cache ({cause})"))
    # The example's graph keeps a whole share, and all the others have one between them.
    shares = 1 + bool(others) + sweeps + 1.5 * bool(steps)
    placed = {WHOLE: place(WHOLE, whole, job.model, goal.share(1 / shares))}
    plan = placed[WHOLE].plan
    if plan.tolerance != goal.tolerance:
        goal = replace(goal, tolerance=plan.tolerance, allows_own_error=False, has_own_error=True)
    if sweeps:
        plan = replace(plan, sweep=sweep(whole, job.model, placed[WHOLE], goal.share(1 / (shares - 1))))
    for done, other in enumerate(others):
        name, share = graph_name(done + 2), goal.share(1 / (shares - 1 - sweeps) / (len(others) - done))
        progress.say(f"Placing {name}")
        placed[name] = place(name, other, job.model, replace(share, favourite=placed[WHOLE].winner))
        plan = _widened(plan, placed[name].plan, solve_sizes(whole.entry.input_types, other.samples[0]))
    if steps:
        try:
            generating = steps.place(placed[WHOLE], goal)
        except (CaptureError, NotCoveredError, ToleranceError) as error:
            notes.append(no_generation.format(error))
        else:
            placed |= generating.placed
            plan, notes = replace(plan, generation=generating.summary), [*notes, *generating.notes]
    return placed, replace(plan, **_joined(placed), notes=[*job.notes, *plan.notes, *notes])


def _widened(plan: Plan, other: Plan, example: Mapping[str, int]) -> Plan:
    """The plan with the sizes and the error of one more graph, which may take only the sizes `example`."""
    ranges = dict(plan.ranges)
    for name, (low, high) in ({name: [size, size] for name, size in example.items()} | other.ranges).items():
        known_low, known_high = ranges.get(name, (low, high))
        ranges[name] = [min(low or 1, known_low or 1), max(high, known_high) if high and known_high else None]
    return replace(
        plan,
        ranges=ranges,
        error=max(plan.error, other.error),
        samples=plan.samples + other.samples,
        held_out_samples=plan.held_out_samples + other.held_out_samples,
    )


def _joined(placed: Mapping[str, Placed]) -> dict[str, Any]:
    """The lists of a plan that cover all its entry points."""
    return {
        name: [item for own in placed.values() for item in getattr(own.plan, name)]
        for name in ("pieces", "trials", "refusals", "guards")
    }


def _warn_if_unused(plan: Plan, goal: Goal) -> None:
    if goal.exclusive and plan.pieces and all(piece.backend == EAGER.backend for piece in plan.pieces):
        warn_of_fallback(
            f"Everything runs eagerly, since {', '.join(goal.backends)} can't run any of this model within "
            "the tolerance. The plan says why."
        )


def _assemble_parts(
    job: Job, original: nn.Module, goal: Goal, model_identity: Identity, cause: str
) -> OptimizedModule:
    model, conventions, calls = job.model, job.conventions, spread(job.calls, _MOST_CHECKS)
    # Each of them may take a branch of its own.
    confirm_copy(
        original,
        model,
        list({id(c): c for c in (*calls, *spread(job.calls, MOST_CALLS))}.values()),
        conventions,
    )
    parts = capture_parts(job, goal)
    notes = [
        f"The model doesn't export whole, because {cause}. The artifact needs it: load(path, model=model).",
        *job.notes,
        *parts.notes,
    ]
    notes += ["generate() is not optimized, and runs the model's own."] * bool(model_identity.generation_json)
    notes += ["Nothing was optimized, since no submodule exports either."] * (not parts.captures)
    with contextlib.suppress(InputError):  # The model is particular about its inputs.
        answer(original, other := made_up(calls[0], nearby), conventions)
        calls.append(other)
    reference, reference_calls = _in_fp32(model, calls, notes)
    answers = [
        answer(original if reference is model else borrow(reference), call, conventions)
        for call in reference_calls
    ]
    if goal.allows_own_error and reference is not model and job.device.type != "cpu":
        error = _score(model, lambda copy: copy, calls, answers, goal).error
        goal, said = with_own_error(goal, error)
        notes += said
    goal = replace(goal, allows_own_error=False, has_own_error=False)
    # The parts' errors add like independent noise. A metric is for the whole model only.
    first = (
        MARGIN * (USUAL_TOLERANCE if goal.metric else goal.tolerance) / math.sqrt(len(parts.captures) or 1)
    )
    for tolerance in (first, min(first, FULL_PRECISION_TOLERANCE), None):
        placed = (
            {}
            if tolerance is None
            else _place_parts(model, parts.captures, replace(goal, tolerance=tolerance, metric=None))
        )
        build = partial(_build, model_identity=model_identity, conventions=conventions, placed=placed)
        unchecked = _merged(placed, goal, notes, job.device)
        judged = placed if reference is model else {path: _unrounded(own) for path, own in placed.items()}
        fresh = partial(
            _build, plan=unchecked, model_identity=model_identity, conventions=conventions, placed=judged
        )
        score = _score(reference, fresh, reference_calls, answers, goal)
        if score.error <= goal.tolerance:
            break
        notes.append(f"With its parts held to {tolerance}, the whole model was off by {score.error:.1e}.")
    else:
        raise ToleranceError(
            f"The model differs from itself by {score.error:.1e} between two runs. Raise the tolerance."
        )
    args, kwargs = Signature.of(model).unname(cloned(calls[0]))
    contenders = {ORIGINAL: borrow(model), "optimized": build(borrow(model), unchecked)}
    result = race(
        {
            name: finished(partial(m, *args, **kwargs), model_identity.device)
            for name, m in contenders.items()
        },
        0.5,
    )
    plan = replace(
        unchecked,
        error=score.error,
        top1_agreement=score.top1_agreement,
        latency_ms=result.latency_ms("optimized").median,
        baselines_ms={EAGER.backend: result.latency_ms(ORIGINAL).median},
        samples=len(calls),
    )
    _warn_if_unused(plan, goal)
    return build(model, plan)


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
        tuple(torch.float32 if dtype in HALF else dtype for dtype in own)
        for own in (part.entry.input_dtypes, part.entry.result_dtypes)
    )
    return replace(part, entry=replace(part.entry, input_dtypes=inputs, result_dtypes=results))


def _place_parts(model: nn.Module, captures: Mapping[str, Capture], goal: Goal) -> dict[str, Placed]:
    placed = {}
    for done, (path, part) in enumerate(captures.items()):
        progress.say(f"Placing {path}")
        share = max(goal.deadline.left_s - 2, 0) / (len(captures) - done)
        own = replace(goal, budget_s=share, deadline=Deadline(share))
        placed[path] = place(f"{path}.{WHOLE}", part, model.get_submodule(path), own)
    return placed


def _merged(placed: Mapping[str, Placed], goal: Goal, notes: Sequence[str], device: torch.device) -> Plan:
    return Plan(
        **_joined(placed),
        tolerance=goal.tolerance,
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
    model: nn.Module,
    plan: Plan,
    model_identity: Identity,
    conventions: Conventions,
    placed: Mapping[str, Placed],
) -> OptimizedModule:
    tally, entry_points = Tally(), {}
    for path, part in placed.items():
        module = model.get_submodule(path)
        watch = Watch(module, part.entry.assumes, part.entry.state, conventions.provenance)
        entry_points[f"{path}.{WHOLE}"] = EntryPoint(part.entry, part.executable, module, tally, watch)
    return conventions.module(plan, model_identity, entry_points, model, tally)


def _score(
    model: nn.Module,
    optimized: Callable[[nn.Module], nn.Module],
    calls: Sequence[Call],
    answers: Sequence[Answer],
    goal: Goal,
) -> Score:
    """End to end, since a small error in a part may flip a branch in Python."""
    signature, scores = Signature.of(model), []
    for call, (answered, tree) in zip(calls, answers, strict=True):
        results: Tensors = []
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            flatten(run_model(optimized(borrow(model)), signature, cloned(call)), results, opaque=True)
        expected, actual = list(map(widen, answered)), list(map(widen, results))
        scores.append(make_judge([expected], tree, goal.metric).score(expected, actual))
    return Score.worst(scores)
