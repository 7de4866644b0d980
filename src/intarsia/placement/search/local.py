"""The search in this process, or the plan that the cache holds from an earlier one, verified again."""

from dataclasses import replace

import pydantic

from intarsia import files, progress
from intarsia.backends import EVOLVED
from intarsia.backends.evolved import EvolvedKernels, find_matches
from intarsia.errors import BackendError
from intarsia.graph.codec import structure_digest
from intarsia.graph.matcher import gather
from intarsia.placement.contest.task import Placed, Task
from intarsia.placement.pieces.costs import machine_key
from intarsia.placement.pieces.support import Support
from intarsia.placement.search.candidates import enter_candidates
from intarsia.placement.search.description import describe
from intarsia.placement.search.field import OUT_OF_TIME, LocalField
from intarsia.placement.search.final import decide
from intarsia.runtime.executable import Choice, Executable, obey, probe, with_threads
from intarsia.runtime.plan import Plan


def search_here(task: Task) -> Placed:
    task = _with_evolved_kernels(task)
    support = Support(task.graph, task.entry, task.goal.backends, task.goal.exclusive)
    key = _cache_key(task, support)
    if recalled := _recall(key, task):
        return recalled
    field = LocalField(task, support)
    enter_candidates(field, task.goal.are_named)
    winner = decide(field)
    plan = describe(task.name, field, winner)
    found = {"budget_s": task.goal.budget_s, "cover": winner.cover, "plan": plan.to_dict()}
    files.remember("plans", key, found)
    assert winner.executable is not None
    return Placed(task.entry, winner.executable, plan, task.evidence.accuracy)


def _with_evolved_kernels(task: Task) -> Task:
    """Each kernel's nodes must be neighbours."""
    entry, graph, goal = task.entry, task.graph, task.goal
    if not (goal.tries_evolved and (matches := find_matches(graph))):
        return task
    graph = gather(graph, [match.nodes for _, match in matches])
    computed = set(graph.nodes)
    constant = [node for node in entry.graph.nodes if node not in computed]
    entry = replace(entry, graph=replace(entry.graph, nodes=(*constant, *graph.nodes)))
    goal = replace(goal, backends={**goal.backends, EVOLVED: EvolvedKernels()})
    return replace(task, entry=entry, graph=graph, goal=goal)


def _cache_key(task: Task, support: Support) -> str:
    graph, goal, accuracy = task.graph, task.goal, task.evidence.accuracy
    inputs = (tensor for case in task.evidence.cases for tensor in case.inputs)
    # A glimpse of each tensor is enough, since a recalled plan is verified again.
    glimpses = [
        (tensor.shape, str(tensor.dtype), tensor.flatten()[:: tensor.numel() // 16 + 1].tolist())
        for tensor in (*graph.weights.values(), *inputs)
    ]
    code = getattr(accuracy.metric, "__code__", None)
    metric = (code.co_code.hex(), code.co_names) if code else type(accuracy.metric).__name__
    names = [(node.name, node.module) for node in graph.nodes]
    wishes = (
        repr(replace(accuracy, metric=None)),
        metric,
        goal.exclusive,
        goal.favourite,
        goal.captures,
        goal.are_named,
    )
    return files.digest(task.name, structure_digest(graph), names, glimpses, wishes, machine_key(support))


def _recall(key: str, task: Task) -> Placed | None:
    if (stored := files.recall("plans", key)) is None:
        return None
    plan = pydantic.TypeAdapter(Plan).validate_python(stored["plan"])
    graph, evidence = task.graph, task.evidence
    was_short = any(OUT_OF_TIME in trial.outcome for trial in plan.trials)
    if was_short and task.goal.budget_s > 1.25 * stored["budget_s"]:
        return None
    progress.say("Verifying the plan that the cache holds for this model and machine")
    cover = tuple(Choice(*choice) for choice in stored["cover"])
    try:
        allowed, faults = obey(graph, cover, probe(graph, cover))
        if allowed != cover:
            progress.say("A backend in it now breaks a contract, so the search starts over")
            return None
        executable = Executable(with_threads(graph, plan.pieces), cover, faults)
        if any(piece.captured for piece in plan.pieces):
            executable = executable.captured()
    except BackendError as error:
        progress.say(f"It no longer compiles ({error}), so the search starts over")
        return None
    score, holds = evidence.verify(executable)
    worst = max(score.error, task.model.error_on(evidence.cases)) if plan.runs_original else score.error
    if not (holds and evidence.accuracy.allows(worst)) or (plan.runs_original and task.model.objection()):
        return None
    note = "The times were measured by an earlier run, and come from the cache. The error was measured again."
    plan = replace(plan, error=worst, top1_agreement=score.top1_agreement, notes=[*plan.notes, note])
    return Placed(task.entry, executable, plan, evidence.accuracy)
