"""One captured entry point in, one plan out: searched for, or recalled from the cache and verified again."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import pydantic
from torch import nn

from intarsia import files, progress
from intarsia.backends import EVOLVED, Backend
from intarsia.backends.base import Compiled
from intarsia.backends.evolved import EvolvedKernels, find_matches
from intarsia.contracts.judge import Score
from intarsia.errors import BackendError
from intarsia.graph.balances import balances
from intarsia.graph.capture import Capture
from intarsia.graph.codec import structure_digest
from intarsia.graph.entry import Entry
from intarsia.graph.envelopes import envelopes
from intarsia.graph.ir import Graph
from intarsia.graph.matcher import gather
from intarsia.graph.operators import CONVOLUTIONS
from intarsia.graph.precisions import LEAST_REDUCED_ERROR, named
from intarsia.placement.description import describe, finite
from intarsia.placement.pieces.costs import machine_key
from intarsia.placement.pieces.support import Support
from intarsia.placement.search.candidates import search
from intarsia.placement.search.field import OUT_OF_TIME, Field
from intarsia.placement.verification.evidence import MARGIN, MARGIN_WITHOUT_SAMPLES, Evidence, Metric, spread
from intarsia.placement.verification.own_error import is_half, own_score, timed_call
from intarsia.runtime import spot_checks
from intarsia.runtime.executable import EAGER, Choice, Cover, Executable, graph_to_run, obey, probe
from intarsia.runtime.plan import WHOLE, Plan
from intarsia.timing import Deadline

_MOST_BALANCED_ON = 4
# Other blocks and tiles change an error by about this much, with the same arithmetic.
_LEAST_ROOM = 1.1


@dataclass(frozen=True)
class Goal:
    """With `exclusive`, eager is no candidate, and only takes what the backends can't run.

    `favourite` names a contender that wins a close race. With `allows_own_error`, the user named no
    tolerance, and a half model on an accelerator gets its own error as one. With `has_own_error`, it has.
    """

    tolerance: float
    metric: Metric | None
    backends: Mapping[str, Backend]
    exclusive: bool
    budget_s: float
    deadline: Deadline
    favourite: str = ""
    tries_evolved: bool = False
    allows_own_error: bool = False
    has_own_error: bool = False
    captures: bool = True

    def share(self, fraction: float) -> "Goal":
        """The goal for a part of the work, with this share of the time that is left."""
        seconds = fraction * max(self.deadline.left_s, 0)
        return replace(self, budget_s=fraction * self.budget_s, deadline=Deadline(seconds))

    @property
    def needs_bounded_sizes(self) -> bool:
        return self.exclusive and any(backend.needs_bounded_sizes for backend in self.backends.values())


@dataclass(frozen=True)
class Placed:
    entry: Entry
    cover: Cover
    executable: Executable
    plan: Plan

    @property
    def winner(self) -> str:
        return next(trial.name for trial in self.plan.trials if trial.outcome == "chosen")


def place(name: str, capture: Capture, model: nn.Module, goal: Goal) -> Placed:
    evidence = Evidence(capture, goal.tolerance, goal.metric)
    device, notes = capture.entry.graph.device, list[str]()
    if goal.allows_own_error and device.type != "cpu" and is_half(model, capture):
        error = own_score(model, capture, evidence, [*evidence.choosing, *evidence.held_out]).error
        goal, notes = with_own_error(goal, error)
    if goal.has_own_error:
        evidence.allow(goal.tolerance)
    entry, graph = prepare(capture.entry, evidence)
    if goal.tries_evolved and device.type == "cpu" and (matches := find_matches(graph)):
        graph = gather(graph, [match.nodes for _, match in matches])
        constant = [node for node in entry.graph.nodes if node not in set(graph.nodes)]
        entry = replace(entry, graph=replace(entry.graph, nodes=(*constant, *graph.nodes)))
        goal = replace(goal, backends={**goal.backends, EVOLVED: EvolvedKernels()})
    support = Support(graph, entry, goal.backends, goal.exclusive)
    key = _cache_key(name, support, evidence, goal)
    if not (found := _recall(key, support, evidence, goal)):
        original = timed_call(model, capture)
        result = search(Field(support, evidence, original, goal.deadline, goal.favourite, goal.captures))
        assert result.winner.executable is not None
        found = result.winner.cover, result.winner.executable, describe(name, result, support, evidence)
        files.remember(
            "plans", key, {"budget_s": goal.budget_s, "cover": found[0], "plan": found[2].to_dict()}
        )
    cover, executable, plan = found
    entry = with_spot_check(entry, executable, plan, evidence, spot_checks.machine_of(cover, device))
    if name == WHOLE and device.type != "cpu" and not goal.exclusive:
        plan = _or_the_original(plan, model, capture, evidence)
    plan = with_circumstances(replace(plan, notes=[*notes, *plan.notes]), capture, model, evidence)
    return Placed(entry, cover, executable, plan)


def with_own_error(goal: Goal, error: float) -> tuple[Goal, list[str]]:
    """The goal of a half model that errs by so much itself, and a note if that changes it."""
    if not goal.tolerance < _LEAST_ROOM * error < math.inf:
        return goal, []
    note = (
        f"No tolerance was given, and in its half precision the model itself is {error:.1e} from fp32. So "
        "the plan is allowed that error, and a tenth more for the order of additions."
    )
    tolerance = float(f"{_LEAST_ROOM * error:.3g}")
    return replace(goal, tolerance=tolerance, allows_own_error=False, has_own_error=True), [note]


def _or_the_original(plan: Plan, model: nn.Module, capture: Capture, evidence: Evidence) -> Plan:
    """The model as it is wins if it is as fast as the best of the others, and exact enough."""
    reference, *others = plan.trials
    if (original_ms := plan.baselines_ms[EAGER.backend]) > plan.latency_ms:
        return plan
    score = own_score(model, capture, evidence, [*evidence.choosing, *evidence.held_out])
    if score.error > evidence.tolerance:
        return replace(
            plan, trials=[replace(reference, error=finite(score.error), outcome="too inexact"), *others]
        )
    runner_up = "slower, and runs where the model is not at hand"
    trials = [
        replace(reference, error=score.error, outcome="chosen"),
        *(replace(trial, outcome=runner_up) if trial.outcome == "chosen" else trial for trial in others),
    ]
    pieces = [replace(piece, reason="the fastest where the model is not at hand") for piece in plan.pieces]
    error = max(plan.error, score.error)
    return replace(
        plan, runs_original=True, pieces=pieces, latency_ms=original_ms, error=error, trials=trials
    )


def prepare(entry: Entry, evidence: Evidence) -> tuple[Entry, Graph]:
    """The entry with its balances and envelopes, and its graph with the constants folded."""
    evidence.answer_all()  # A sample that the model refuses must not reach its graph.
    graph = graph_to_run(entry)
    may_round = evidence.has_metric or evidence.tolerance >= LEAST_REDUCED_ERROR
    is_on_cpu = graph.device.type == "cpu"
    if may_round and is_on_cpu:
        typical = [(case.inputs, case.sizes) for case in spread(evidence.real, _MOST_BALANCED_ON)]
        graph = replace(graph, balances=graph.balances or balances(graph, typical))
    # On an accelerator only convolutions read them.
    if may_round and (is_on_cpu or any(node.kind in CONVOLUTIONS for node in graph.nodes)):
        verified = [(case.inputs, case.sizes) for case in evidence.choosing]
        graph = replace(graph, envelopes=envelopes(graph, verified))
    return replace(
        entry, graph=replace(entry.graph, balances=graph.balances, envelopes=graph.envelopes)
    ), graph


def with_spot_check(entry: Entry, run: Compiled, plan: Plan, evidence: Evidence, machine: str) -> Entry:
    """Elsewhere its error may grow by the room that the plan has left here. A metric's room is unknown."""
    room = MARGIN * evidence.tolerance / plan.error if plan.error and not evidence.has_metric else 0
    rounds = any(named(piece.precision).rounds for piece in plan.pieces)
    least = (LEAST_REDUCED_ERROR if evidence.has_metric else plan.error / 10) if rounds else 0
    example = evidence.example
    check = spot_checks.record(entry, example.inputs, example.sizes, run, least, max(room, _LEAST_ROOM))
    return replace(entry, spot_check=replace(check, machine=machine))


def with_circumstances(plan: Plan, capture: Capture, model: nn.Module, evidence: Evidence) -> Plan:
    """The plan, with the inputs that it covers and what stands behind its error."""
    entry, notes = capture.entry, [*capture.notes, *plan.notes]
    if not evidence.held_out and evidence.limit < evidence.tolerance:
        notes.append(
            f"There were no samples to confirm on, so the plan keeps a wider margin: it may use only "
            f"{MARGIN_WITHOUT_SAMPLES:.0%} of the tolerance. Pass real inputs as samples."
        )
    return replace(
        plan,
        inputs={
            label: str(replace(kind, dtype=dtype))
            for label, dtype, kind in zip(
                entry.signature.labels, entry.input_dtypes, entry.input_types, strict=True
            )
        },
        ranges={symbol: [span.low, span.high] for symbol, span in entry.graph.ranges.items()},
        eager_error=finite(own_score(model, capture, evidence, [evidence.example]).error)
        if is_half(model, capture)
        else None,
        notes=notes,
    )


def _cache_key(name: str, support: Support, evidence: Evidence, goal: Goal) -> str:
    graph = support.graph
    cases = (*evidence.choosing, *evidence.held_out)
    # A glimpse of each tensor is enough, since a recalled plan is verified again.
    glimpses = [
        (tensor.shape, str(tensor.dtype), tensor.flatten()[:: tensor.numel() // 16 + 1].tolist())
        for tensor in (*graph.weights.values(), *(tensor for case in cases for tensor in case.inputs))
    ]
    code = getattr(goal.metric, "__code__", None)
    metric = (code.co_code.hex(), code.co_names) if code else type(goal.metric).__name__
    names = [(node.name, node.module) for node in graph.nodes]
    wishes = (goal.tolerance, metric, goal.exclusive, goal.favourite, goal.captures)
    return files.digest(name, structure_digest(graph), names, glimpses, wishes, machine_key(support))


def _recall(
    key: str, support: Support, evidence: Evidence, goal: Goal
) -> tuple[Cover, Executable, Plan] | None:
    if (stored := files.recall("plans", key)) is None:
        return None
    plan = pydantic.TypeAdapter(Plan).validate_python(stored["plan"])
    if goal.budget_s > 1.25 * stored["budget_s"] and any(
        OUT_OF_TIME in trial.outcome for trial in plan.trials
    ):
        return None
    progress.say("Verifying the plan that the cache holds for this model and machine")
    cover = tuple(Choice(*choice) for choice in stored["cover"])
    try:
        allowed, faults = obey(support.graph, cover, probe(support.graph, cover))
        if allowed != cover:
            progress.say("A backend in it now breaks a contract, so the search starts over")
            return None
        executable = Executable(support.graph, cover, faults)
        if any(piece.captured for piece in plan.pieces):
            executable = executable.captured()
    except BackendError as error:
        progress.say(f"It no longer compiles ({error}), so the search starts over")
        return None
    chosen = Score.worst(evidence.scores(executable, evidence.choosing))
    score = Score.worst([chosen, *evidence.scores(executable, evidence.held_out)])
    if chosen.error > evidence.allowed_error(chosen) or score.error > goal.tolerance:
        return None
    note = "The times were measured by an earlier run, and come from the cache. The error was measured again."
    return (
        cover,
        executable,
        replace(plan, error=score.error, top1_agreement=score.top1_agreement, notes=[*plan.notes, note]),
    )
