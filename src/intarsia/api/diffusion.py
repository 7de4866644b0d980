"""Optimizing a diffusers pipeline: a plan for each of its models, and then a check of its pictures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map

from intarsia import progress
from intarsia.api.arguments import check_model
from intarsia.contracts.judge import Judge
from intarsia.errors import CaptureError, InputError, ToleranceError, summarize
from intarsia.graph.assumptions import Settings, Watch
from intarsia.graph.copies import HALF, borrow, snapshot
from intarsia.graph.precisions import named
from intarsia.graph.reference import device_of
from intarsia.graph.signature import Call
from intarsia.hf import diffusion
from intarsia.hf.conventions import TRANSFORMERS
from intarsia.hf.hosts import Host
from intarsia.inputs import builtin
from intarsia.placement.assembly import assemble
from intarsia.placement.contest.task import Goal
from intarsia.placement.job import Job
from intarsia.placement.search.description import machine
from intarsia.placement.verification.accuracy import Metric
from intarsia.placement.verification.evidence import spread
from intarsia.runtime.entrypoint import EntryPoint, Tally
from intarsia.runtime.executable import EAGER
from intarsia.runtime.identity import Identity
from intarsia.runtime.module import OptimizedModule
from intarsia.runtime.plan import Plan

_MOST_REQUESTS, _CALLS_OF_EACH = 4, 4
_STEPS = 8
# The rest is for the check, and for planning again if that fails.
_FIRST_SHARE = 0.6


@torch.inference_mode(False)
@torch.no_grad()
def optimize_pipeline(
    host: Host, args: Any, kwargs: Any, samples: Any, goal: Goal, missing: Sequence[str]
) -> OptimizedModule:
    pipeline, models, accuracy = host.owner, host.model, goal.accuracy
    check_model(models)
    requests, notes = _requests(pipeline, args, kwargs, samples)
    progress.say("Running the pipeline")
    recordings = [diffusion.record(pipeline, models, request) for request in requests]
    jobs = _jobs(models, recordings, notes)
    # The pictures of a half pipeline change by more than any tolerance with the order of additions.
    is_half = any(parameter.dtype in HALF for parameter in models.parameters())
    each = accuracy.for_one_of(len(jobs))
    if is_half:
        each = replace(accuracy.for_a_step(), is_default=accuracy.is_default)
    parts = _optimized(jobs, replace(goal.share(_FIRST_SHARE), accuracy=each), notes)

    def difference() -> float:
        progress.say("Checking the pipeline's results")
        trial = _joined(pipeline, models, parts, _plan(parts, recordings[0], models))._model
        results = (diffusion.generate(pipeline, trial, request) for request in requests)
        return max(map(_error, recordings, results, [accuracy.metric] * len(requests)))

    error, tolerance = difference(), accuracy.tolerance
    rounding = {path: jobs[path] for path, part in parts.items() if _rounds(part.plan)}
    if is_half:
        notes.append(f"The error is each model's against fp32. The results differ by {error:.1e} in half.")
        error = max((part.plan.error for part in parts.values()), default=0)
        tolerance = max((part.plan.tolerance for part in parts.values()), default=tolerance)
    elif rounding and not error <= accuracy.limit(has_held_out=False):
        notes.append(f"With its models held to {each}, the pipeline's results were off by {error:.1e}.")
        parts = {path: part for path, part in parts.items() if path not in rounding}
        parts |= _optimized(rounding, replace(goal, accuracy=each.at_full_precision()), notes)
        error = difference()
    if not error <= tolerance:
        raise ToleranceError(
            f"Even in fp32, the pipeline's results are off by {error:.1e}, and the tolerance is "
            f"{tolerance:g}. Its steps magnify the last bits of each sum. Raise the tolerance."
        )
    plan = _plan(parts, recordings[0], models)
    plan = replace(
        plan, error=error, tolerance=tolerance, samples=len(requests), notes=[*notes, *plan.notes, *missing]
    )
    return _joined(pipeline, models, parts, plan)


def _requests(pipeline: Any, args: Any, kwargs: Any, samples: Any) -> tuple[list[dict[str, Any]], list[str]]:
    """The keywords of some calls. A sample has those of the example, unless it gives its own."""
    parameters, notes = diffusion.parameters_of(pipeline), []

    def by_name(given: Any) -> dict[str, Any]:
        if isinstance(given, Mapping):
            return dict(given)
        return dict(zip(parameters, given if isinstance(given, tuple) else (given,), strict=False))

    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs must be a dict of the pipeline's keywords, not a {type(kwargs).__name__}.")
    example = by_name(args) | dict(kwargs or {})
    requests = [example | by_name(s) for s in ([samples] if isinstance(samples, str | Mapping) else samples)]
    lacks_prompt = "prompt" in parameters and example.keys().isdisjoint(("prompt", "prompt_embeds"))
    if lacks_prompt and not requests:
        requests = [example | {"prompt": prompt} for prompt in builtin.PROMPTS]
        notes.append("No prompt was given, so the error was measured on built-in ones.")
    elif not requests or (example and not lacks_prompt):
        requests.insert(0, example)
    if "num_inference_steps" in parameters and any("num_inference_steps" not in r for r in requests):
        requests = [{"num_inference_steps": _STEPS} | request for request in requests]
        notes.append(f"No num_inference_steps was given, so the error was measured after {_STEPS} steps.")
    return spread(requests, _MOST_REQUESTS), notes


def _jobs(models: nn.Module, recordings: Sequence[diffusion.Recording], notes: list[str]) -> dict[str, Job]:
    """The largest model is last, and gets the time that the others leave."""
    jobs = {}
    for path in dict.fromkeys(path for recording in recordings for path in recording.calls):
        if any(path in recording.stateful for recording in recordings):
            notes.append(f"{path} stays in Python, because it keeps state in one of its arguments.")
            continue
        calls = [call for each in recordings for call in spread(each.calls.get(path, ()), _CALLS_OF_EACH)]
        model = models.get_submodule(path)
        jobs[path] = Job(model, calls, _any_batch(calls[0]), shapes_are_guessed=True, is_part=True)
    return dict(sorted(jobs.items(), key=lambda item: sum(x.numel() for x in item[1].model.parameters())))


def _any_batch(example: Call) -> dict[str, Any]:
    """Guidance and each further prompt add rows."""
    rows = [x.shape[:1] for x in tree_leaves(example) if isinstance(x, torch.Tensor) and x.dim()][:1]
    return tree_map(
        lambda x: {0: Dim.AUTO} if isinstance(x, torch.Tensor) and x.shape[:1] in rows else None, example
    )


def _optimized(jobs: Mapping[str, Job], goal: Goal, notes: list[str]) -> dict[str, OptimizedModule]:
    parts = {}
    for done, (path, job) in enumerate(jobs.items()):
        progress.say(f"Optimizing {path}")
        try:
            part = assemble(job, goal.share(1 / (len(jobs) - done)))
        except (CaptureError, InputError) as error:
            notes.append(f"{path} stays in Python: {error}")
            continue
        if part.plan.runs_original:
            notes.append(f"{path} stays in Python, because nothing was faster.")
        else:
            parts[path] = part
    return parts


def _rounds(plan: Plan) -> bool:
    return any(named(piece.precision).rounds for piece in plan.pieces)


def _error(recording: diffusion.Recording, result: Any, metric: Metric | None) -> float:
    if metric:
        try:
            return float(metric(recording.result, result))
        except Exception as error:
            raise InputError(
                f"The metric fails on two of the pipeline's results with {summarize(error)}"
            ) from error
    if not (expected := diffusion.values_in(recording.result)):
        raise InputError("The pipeline's result holds no array to compare. Give a metric for it.")
    return Judge([expected]).score(expected, diffusion.values_in(result)).error


def _plan(parts: Mapping[str, OptimizedModule], example: diffusion.Recording, models: nn.Module) -> Plan:
    plans = {path: part.plan for path, part in parts.items()}
    lists: dict[str, Any] = {
        name: [
            replace(item, entry=f"{path}.{item.entry}")
            for path, plan in plans.items()
            for item in getattr(plan, name)
        ]
        for name in ("pieces", "trials", "refusals", "guards")
    }
    counted = [(len(example.calls.get(path, ())), plan) for path, plan in plans.items()]
    eager_ms = sum(count * plan.baselines_ms[EAGER.backend] for count, plan in counted)
    return Plan(
        **lists,
        tolerance=0,
        error=0,
        latency_ms=sum(count * plan.latency_ms for count, plan in counted),
        baselines_ms={EAGER.backend: eager_ms} if eager_ms else {},
        samples=0,
        held_out_samples=0,
        machine=machine(device_of(models, {})),
        inputs={f"{path}.{name}": kind for path, plan in plans.items() for name, kind in plan.inputs.items()},
        needs_model=True,
        notes=[
            "The times add up the example's calls of the optimized models. The artifact needs the pipeline: "
            "load(path, model=pipeline).",
            *(f"{path}: {note}" for path, plan in plans.items() for note in plan.notes),
        ],
    )


def _joined(pipeline: Any, models: nn.Module, parts: Mapping[str, OptimizedModule], plan: Plan) -> Any:
    """A model in parts. Each part has a snapshot of its weights already, so only the rest is copied."""
    models = borrow(models)
    for path in parts:
        models.set_submodule(path, nn.Identity())
    models, tally, entry_points = snapshot(models), Tally(), {}
    for path, part in parts.items():
        models.set_submodule(path, part._model)
        for name, point in part._entry_points.items():
            assert isinstance(point, EntryPoint)
            module, state = TRANSFORMERS.original_for(name, part._model), point.entry.state
            assert module is not None
            entry = replace(point.entry, assumes=Settings(module, state).portable(TRANSFORMERS.provenance))
            watch = Watch(module, entry.assumes, state, TRANSFORMERS.provenance)
            entry_points[f"{path}.{name}"] = EntryPoint(entry, point.executable, module, tally, watch)
    identity = replace(Identity.of(models, []), class_name=type(pipeline).__name__)
    return OptimizedModule(plan, identity, entry_points, models, tally)
