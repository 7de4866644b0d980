"""From a job to an optimized module, for one device or several: capture, place, and put together."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from intarsia import progress
from intarsia.distributed.crew import Crew
from intarsia.distributed.entrypoint import SpreadEntryPoint
from intarsia.distributed.pipeline import Pipeline
from intarsia.errors import (
    CaptureError,
    InputError,
    IntarsiaError,
    NotCoveredError,
    ToleranceError,
    summarize,
    warn_of_fallback,
)
from intarsia.graph.capture import Capture, with_fp32_weights
from intarsia.graph.copies import borrow, copy_model, identity, named_tensors, snapshot
from intarsia.graph.entry import Entry, solve_sizes
from intarsia.graph.half_weights import is_staying_half, staying_half, widening_once
from intarsia.graph.precisions import LEAST_REDUCED_ERROR
from intarsia.graph.residence import release_weights
from intarsia.graph.scratch import Scratch, move_to_scratch
from intarsia.hardware.accelerators import explaining_out_of_memory
from intarsia.hardware.sites import are_cpus
from intarsia.native.packed_weights import sharing
from intarsia.placement.contest.task import Goal, Placed, Search, joined
from intarsia.placement.generation import building
from intarsia.placement.generation.dense import DenseSteps
from intarsia.placement.generation.paged import PagedPlan, PagedSteps
from intarsia.placement.generation.sharing import Baseline, place_on_steps_weights
from intarsia.placement.job import Job, capture_for_devices, capture_graphs, settle
from intarsia.placement.methods import place_methods
from intarsia.placement.original import working_copy
from intarsia.placement.padding import find_padding_mask, padding_notes, with_room_to_skip
from intarsia.placement.parts_assembly import assemble_parts
from intarsia.placement.planner import place, place_padding_apart
from intarsia.placement.search.field import is_large
from intarsia.placement.search.local import search_here
from intarsia.placement.split.search import goal_for_generation, search_on
from intarsia.placement.split.team import Team
from intarsia.placement.tradeoffs import sweep
from intarsia.runtime.entrypoint import BaseEntryPoint, EntryPoint, Tally, join_graphs
from intarsia.runtime.executable import EAGER, Executable, graph_to_run, safe_executable
from intarsia.runtime.module import OptimizedModule
from intarsia.runtime.plan import ENCODE, WHOLE, Plan, graph_name

_MAKE_ROOM = (
    "Optimizing needs room for a second copy of the weights, and for the example in fp32. Use a half model, "
    "a smaller example, or several devices."
)
_NO_GENERATION = "generate() is not optimized and needs the original model, because {}."
_NO_KL = "max_kl can't be used, because {}. Leave it out, or give a tolerance."


@torch.inference_mode(False)
@torch.no_grad()
@sharing()
@widening_once()
def assemble(job: Job, goal: Goal, team: Team | None = None, sweeps: bool = False) -> OptimizedModule:
    if goal.accuracy.max_kl and (refusal := _max_kl_refusal(job, goal, team, sweeps)):
        raise InputError(_NO_KL.format(refusal))
    weight_bytes = sum(parameter.nbytes for parameter in job.model.parameters())
    large = is_large(weight_bytes, torch.device("cpu") if team else job.device)
    job = replace(job, shares_weights=_shares_weights(job, goal, team, sweeps))
    if large and job.shares_weights:
        release_weights(job.model)
        if job.owns_model:
            move_to_scratch(job.model)
    make_copy: Callable[[nn.Module], nn.Module] = snapshot
    if large:
        # The weights are copied only after a search in this process, whose contenders need the memory.
        make_copy = (lambda model: _spilled(model)[0]) if team else borrow
    with contextlib.ExitStack() as stack:
        search: Search = search_here
        if team:
            # The workers import torch while the model is captured.
            crew = Crew(team.sites, team.timeout_s)
            stack.enter_context(crew.closed_on_error())
            search = partial(search_on, team, crew)
            goal = replace(goal, accuracy=replace(goal.accuracy, is_default=False))
        stack.enter_context(explaining_out_of_memory(job.device, _MAKE_ROOM))
        copy = replace(job, model=stack.enter_context(working_copy(job, make_copy)))
        module = _assemble(copy, job.model, goal, team, search, sweeps, is_borrowed=large and not team)
    pieces = module.plan.pieces
    if goal.exclusive and pieces and all(piece.backend == EAGER.backend for piece in pieces):
        warn_of_fallback(
            f"Everything runs eagerly, since {', '.join(goal.backends)} can't run any of this model within "
            "the tolerance. The plan says why."
        )
    return module


def _max_kl_refusal(job: Job, goal: Goal, team: Team | None, sweeps: bool) -> str:
    if team or job.device.type != "cpu" or building.NATIVE not in goal.backends:
        return "only native has weights of fewer bits, on one CPU"
    if sweeps:
        return "a sweep is over tolerances"
    try:
        return (
            "" if job.generates and job.conventions.text_model(job.model) else "the model generates no text"
        )
    except CaptureError as error:
        return str(error)


def _shares_weights(job: Job, goal: Goal, team: Team | None, sweeps: bool) -> bool:
    """Whether a plain call is to run on the weights of the step, if the model turns out to have one."""
    weights = sum(parameter.numel() for parameter in job.model.parameters())
    is_wanted = goal.accuracy.max_kl or job.shares_weights or is_large(4 * weights, torch.device("cpu"))
    return bool(is_wanted) and not _max_kl_refusal(job, goal, team, sweeps)


def _assemble(
    job: Job,
    original: nn.Module,
    goal: Goal,
    team: Team | None,
    search: Search,
    sweeps: bool,
    is_borrowed: bool,
) -> OptimizedModule:
    job, model_identity = settle(job)
    model = job.model
    # On workers, padding is only ever skipped, which pays on CPUs alone.
    minds_padding = not team or (job.device.type == "cpu" and are_cpus(team.sites))
    roomy = with_room_to_skip(job) if minds_padding else job
    try:
        bounded = goal.needs_bounded_sizes
        rounds = job.shares_weights and goal.accuracy.for_a_step().may_err_by(LEAST_REDUCED_ERROR)
        with staying_half() if rounds else contextlib.nullcontext():
            whole, *others = [capture_for_devices(roomy)] if team else capture_graphs(roomy, bounded)
    except CaptureError as error:
        if team:
            raise
        if goal.accuracy.max_kl:
            raise InputError(_NO_KL.format(error)) from error
        if not job.has_parts:
            raise InputError(f"The model can't be optimized, because {error}.") from error
        progress.say(f"It doesn't export whole, because {error}")
        notes = [*job.notes, "There is no sweep, which needs one whole graph."] if sweeps else job.notes
        job = replace(job, model=snapshot(model) if is_borrowed else model, notes=notes)
        return assemble_parts(job, original, goal, model_identity, str(error))
    if minds_padding:
        mask = find_padding_mask(whole, goal.accuracy)
        whole = replace(whole, entry=replace(whole.entry, padding_mask=mask))
    placed, plan = _place_all(job, [whole, *others], goal, team, search, sweeps, is_borrowed)
    if is_borrowed and not job.owns_model:
        model, runs = _on_copied_weights(model, placed)
    else:
        runs = {name: (found.entry, found.run) for name, found in placed.items()}
    tally, entry_points = Tally(), dict[str, BaseEntryPoint]()
    for name, (entry, run) in runs.items():
        stands_for = job.conventions.original_for(name, model)
        if isinstance(run, Pipeline):
            entry_points[name] = SpreadEntryPoint(entry, run, stands_for, tally)
        else:
            entry_points[name] = EntryPoint(entry, run, stands_for, tally)
    join_graphs(entry_points)
    # Never after `load`, whose model is not the one that was verified.
    if plan.runs_original:
        entry_points[WHOLE].prefer_original()
    return job.conventions.module(plan, model_identity, entry_points, model, tally)


def _on_copied_weights(
    model: nn.Module, placed: dict[str, Placed]
) -> tuple[nn.Module, dict[str, tuple[Entry, Executable | Pipeline]]]:
    """It empties `placed` first, since a large model has no room for its executables twice."""
    recipes = {name: (p.entry, p.executable.cover, p.executable.is_captured) for name, p in placed.items()}
    placed.clear()
    progress.say("Copying the weights")
    model, copies = _spilled(model)
    runs: dict[str, tuple[Entry, Executable | Pipeline]] = {}
    for name, (borrowed, cover, is_captured) in recipes.items():
        weights = {key: copies.get(identity(w), w).detach() for key, w in borrowed.graph.weights.items()}
        origins = {
            key: origin._replace(tensor=copies.get(identity(origin.tensor), origin.tensor).detach())
            for key, origin in borrowed.graph.origins.items()
        }
        entry = replace(borrowed, graph=replace(borrowed.graph, weights=weights, origins=origins))
        graph = graph_to_run(entry)
        executable = safe_executable(graph, cover)
        runs[name] = entry, executable.captured() if is_captured else executable
    return model, runs


def _spilled(model: nn.Module) -> tuple[nn.Module, dict[object, torch.Tensor]]:
    """A copy with its weights in scratch files, and its tensors by the identity of their originals."""
    with Scratch() as scratch:
        copy = copy_model(model, scratch.copy, torch.clone)
    originals = map(identity, named_tensors(model).values())
    return copy, dict(zip(originals, named_tensors(copy).values(), strict=True))


def _place_all(
    job: Job,
    graphs: Sequence[Capture],
    goal: Goal,
    team: Team | None,
    search: Search,
    sweeps: bool,
    is_borrowed: bool,
) -> tuple[dict[str, Placed], Plan]:
    """A step over pages comes first, since a plain call may then run on its weights."""
    paged, baselines, refusal = None, list[Baseline](), ""
    if job.generates and not team and job.device.type == "cpu" and building.NATIVE in goal.backends:
        paged, baselines, refusal = _place_paged(job, graphs, goal)
    found = _place_on_steps_weights(job, baselines, paged, goal) if paged and baselines else None
    if not found and is_staying_half(graphs[0].reference.model):
        graphs = with_fp32_weights(graphs, job.model)
    if paged is None:
        return _place_whole(job, graphs, goal, team, search, sweeps, is_borrowed, refusal)
    job = replace(job, generates=False)
    if ENCODE in paged.built.steps and not sweeps:
        # Few ever make a plain call of an encoder-decoder.
        goal = goal.share(1 / 4)
    placed, plan = found or _place_whole(job, graphs, goal, team, search, sweeps, is_borrowed)
    for name, (entry, run) in paged.built.steps.items():
        placed[name] = Placed(entry, run, plan, goal.accuracy)
    pieces, trials = [*plan.pieces, *paged.pieces], [*plan.trials, *paged.trials]
    return placed, replace(plan, pieces=pieces, trials=trials, generation=paged.summary)


def _place_paged(
    job: Job, graphs: Sequence[Capture], goal: Goal
) -> tuple[PagedPlan | None, list[Baseline], str]:
    """The plan, with a baseline for each graph that is to share its weights. Or else why there is none."""
    try:
        if not (model := job.conventions.text_model(graphs[0].reference.model)):
            return None, [], ""
        steps = PagedSteps(model, graphs[0])
        baselines = [Baseline(graph, job.model, goal.accuracy) for graph in graphs if job.shares_weights]
        return steps.place(goal), baselines, ""
    except (IntarsiaError, RuntimeError, ValueError, LookupError, TypeError) as error:
        # A graph of an unforeseen shape may fail in any way, and `prefill` and `decode` may still take it.
        refusal = (
            str(error) if isinstance(error, IntarsiaError) else f"its step fails with {summarize(error)}"
        ).rstrip(".")
        if goal.accuracy.max_kl:
            raise InputError(_NO_KL.format(refusal)) from error
        return None, [], refusal


def _place_on_steps_weights(
    job: Job, baselines: Sequence[Baseline], paged: PagedPlan, goal: Goal
) -> tuple[dict[str, Placed], Plan] | None:
    placed, graphs = dict[str, Placed](), [baseline.capture for baseline in baselines]
    for number, baseline in enumerate(baselines, 1):
        found = place_on_steps_weights(graph_name(number), baseline, paged, goal.accuracy, len(graphs) == 1)
        if not found:
            return None
        placed |= found
    plan, *others = (each.plan for each in placed.values())
    plan = replace(plan, error=max(each.plan.error for each in placed.values()))
    for other, graph in zip(others, graphs[1:], strict=False):
        plan = _widened(plan, other, solve_sizes(graphs[0].entry.input_types, graph.samples[0]))
    notes = [*job.notes, *plan.notes, *padding_notes(graphs[0].entry)]
    return placed, replace(plan, **joined(placed), notes=notes)


def _place_whole(
    job: Job,
    graphs: Sequence[Capture],
    goal: Goal,
    team: Team | None,
    search: Search,
    sweeps: bool,
    is_borrowed: bool,
    unpaged: str = "",
) -> tuple[dict[str, Placed], Plan]:
    """`unpaged` says why the model, which generates, has no step over pages."""
    whole, *others = graphs
    steps, notes = None, padding_notes(whole.entry)
    try:
        if job.generates and (causal := job.conventions.causal_model(whole.reference.model)):
            goal, said = goal_for_generation(goal, team, job.device) if team else (goal, [])
            if unpaged:
                said.append(f"It generates without a cache in pages, which is slower, because {unpaged}.")
            steps = DenseSteps(causal, whole, goal.needs_bounded_sizes)
            notes += said
    except CaptureError as error:
        notes.append(_NO_GENERATION.format(unpaged or error))
    except InputError as error:
        cause = summarize(error.__cause__ or error)
        notes.append(_NO_GENERATION.format(f"it doesn't run on a plain key-value cache ({cause})"))
    # The example's graph keeps a whole share, and all the others have one between them. A split needs
    # its time more than the steps do.
    methods = () if team else job.conventions.other_methods(job.model, job.calls[0])
    shares = 1 + bool(others) + sweeps + bool(methods) + (0 if not steps else 0.5 if team else 1.5)
    # Looking for padding in a call would wait for an accelerator, and a large model has room for one plan.
    if team or others or sweeps or job.device.type != "cpu" or is_borrowed or job.is_part:
        placed = {WHOLE: place(WHOLE, whole, job.model, goal.share(1 / shares), search)}
    else:
        placed = place_padding_apart(whole, job.model, goal.share(1 / shares))
    plan = replace(placed[WHOLE].plan, error=max(each.plan.error for each in placed.values()))
    goal = replace(goal, accuracy=placed[WHOLE].accuracy)
    if sweeps:
        plan = replace(plan, sweep=sweep(whole, job.model, placed[WHOLE], goal.share(1 / (shares - 1))))
    for done, other in enumerate(others):
        name, share = graph_name(done + 2), goal.share(1 / (shares - 1 - sweeps) / (len(others) - done))
        progress.say(f"Placing {name}")
        placed[name] = place(name, other, job.model, replace(share, favourite=placed[WHOLE].winner))
        plan = _widened(plan, placed[name].plan, solve_sizes(whole.entry.input_types, other.samples[0]))
    if methods:
        alone, said = place_methods(job, methods, goal)
        placed, notes = placed | alone, [*notes, *said]
        plan = replace(plan, error=max([plan.error, *(method.plan.error for method in alone.values())]))
    if steps:
        try:
            generating = steps.place(placed[WHOLE], goal)
        except (CaptureError, NotCoveredError, ToleranceError) as error:
            notes.append(_NO_GENERATION.format(error))
        except (MemoryError, torch.OutOfMemoryError):
            notes.append(_NO_GENERATION.format("there is too little memory for its steps"))
        else:
            placed |= generating.placed
            plan, notes = replace(plan, generation=generating.summary), [*notes, *generating.notes]
    return placed, replace(plan, **joined(placed), notes=[*job.notes, *plan.notes, *notes])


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
