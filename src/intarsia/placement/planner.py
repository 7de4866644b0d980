"""One captured entry point in, one plan out, whether the search is in this process or on several devices."""

from dataclasses import replace

from torch import nn

from intarsia import progress
from intarsia.graph.balances import balances
from intarsia.graph.capture import Capture
from intarsia.graph.entry import Entry, SpotCheck
from intarsia.graph.envelopes import envelopes
from intarsia.graph.ir import Graph
from intarsia.graph.operators import CONVOLUTIONS
from intarsia.graph.precisions import LEAST_REDUCED_ERROR, named
from intarsia.placement.contest.task import Goal, Placed, Search, Task
from intarsia.placement.search.description import finite
from intarsia.placement.search.local import search_here
from intarsia.placement.verification.accuracy import LEAST_ROOM, MARGIN, MARGIN_WITHOUT_SAMPLES
from intarsia.placement.verification.evidence import Evidence, spread
from intarsia.placement.verification.hard_inputs import find_mask
from intarsia.placement.verification.user_model import UserModel
from intarsia.runtime import spot_checks
from intarsia.runtime.executable import EAGER, Executable, graph_to_run
from intarsia.runtime.plan import WHOLE, Plan, graph_name
from intarsia.units import format_ms

_MOST_BALANCED_ON = 4
_SHARE_OF_UNPADDED = 0.8


def place(name: str, capture: Capture, model: nn.Module, goal: Goal, search: Search = search_here) -> Placed:
    task, notes = _task(name, capture, model, goal)
    return _finished(task, search(task), notes)


def place_padding_apart(capture: Capture, model: nn.Module, goal: Goal) -> dict[str, Placed]:
    """A plan for calls like the samples, which have no padding, and if need be a second for calls with some.

    A model's outputs at padded positions mean nothing, but often err several times as much as the others.
    """
    task, notes = _task(WHOLE, capture, model, goal)
    if (unpadded := task.evidence.unpadded()) is None:
        return {WHOLE: _finished(task, search_here(task), notes)}
    quick = search_here(replace(task, evidence=unpadded, goal=goal.share(_SHARE_OF_UNPADDED)))
    score, holds = task.evidence.verify(quick.run)
    if holds:
        plan = replace(quick.plan, error=max(quick.plan.error, score.error), samples=len(task.evidence.cases))
        return {WHOLE: _finished(task, replace(quick, plan=plan), notes)}
    progress.say("Placing calls with padding")
    if not task.evidence.holds_at_tokens(quick.run):
        return {WHOLE: _finished(task, search_here(replace(task, goal=goal.share(1))), notes)}
    used = {EAGER.backend, *(choice.backend for choice in quick.executable.cover)}
    backends = {name: backend for name, backend in goal.backends.items() if name in used}
    careful = search_here(replace(task, name=graph_name(2), goal=replace(goal.share(1), backends=backends)))
    quick = replace(quick, entry=replace(quick.entry, unpadded=find_mask(capture)))
    note = (
        f"Outputs at padded positions err by up to {score.error:.1e} on these pieces. So calls that return "
        f"them run on {graph_name(2)}, which takes {format_ms(careful.plan.latency_ms)}."
    )
    return {WHOLE: _finished(task, quick, [*notes, note]), graph_name(2): _finished(task, careful, [])}


def _task(name: str, capture: Capture, model: nn.Module, goal: Goal) -> tuple[Task, list[str]]:
    evidence, notes = Evidence(capture, goal.accuracy), list[str]()
    user_model = UserModel(model, capture, evidence)
    if goal.accuracy.is_default and user_model.is_half and capture.entry.graph.device.type != "cpu":
        evidence.accuracy, notes = goal.accuracy.or_own_error(user_model.error_on(evidence.cases))
    task = Task(name, *_prepare(capture.entry, evidence), evidence, user_model, goal)
    return task, [*capture.notes, *notes]


def _finished(task: Task, placed: Placed, notes: list[str]) -> Placed:
    evidence, user_model = task.evidence, task.model
    entry = replace(placed.entry, spot_check=_spot_check(placed, evidence))
    notes = [*notes, *placed.plan.notes]
    if not evidence.held_out and evidence.limit and not evidence.accuracy.is_own_error:
        notes.append(
            f"There were no samples to confirm on, so the plan keeps a wider margin: it may use only "
            f"{MARGIN_WITHOUT_SAMPLES:.0%} of the tolerance. Pass real inputs as samples."
        )
    plan = replace(
        with_inputs(placed.plan, entry),
        eager_error=finite(user_model.error_on([evidence.example])) if user_model.is_half else None,
        notes=notes,
    )
    return replace(placed, entry=entry, plan=plan)


def with_inputs(plan: Plan, entry: Entry) -> Plan:
    inputs = zip(entry.signature.labels, entry.input_dtypes, entry.input_types, strict=True)
    return replace(
        plan,
        inputs={label: str(replace(kind, dtype=dtype)) for label, dtype, kind in inputs},
        ranges={symbol: [span.low, span.high] for symbol, span in entry.graph.ranges.items()},
    )


def _prepare(entry: Entry, evidence: Evidence) -> tuple[Entry, Graph]:
    """The entry with its balances and envelopes, and its graph with the constants folded."""
    evidence.answer_all()  # A sample that the model refuses must not reach its graph.
    graph = graph_to_run(entry)
    may_round = evidence.accuracy.may_err_by(LEAST_REDUCED_ERROR)
    is_on_cpu = graph.device.type == "cpu"
    if may_round and is_on_cpu:
        typical = [(case.inputs, case.sizes) for case in spread(evidence.real, _MOST_BALANCED_ON)]
        graph = replace(graph, balances=graph.balances or balances(graph, typical))
    # On an accelerator only convolutions read them.
    if may_round and (is_on_cpu or any(node.kind in CONVOLUTIONS for node in graph.nodes)):
        verified = [(case.inputs, case.sizes) for case in evidence.choosing]
        graph = replace(graph, envelopes=envelopes(graph, verified))
    stored = replace(entry.graph, balances=graph.balances, envelopes=graph.envelopes)
    return replace(entry, graph=stored), graph


def _spot_check(placed: Placed, evidence: Evidence) -> SpotCheck:
    """Elsewhere its error may grow by the room that the plan has left here. A metric's room is unknown."""
    entry, run, plan = placed.entry, placed.run, placed.plan
    accuracy, example = placed.accuracy, evidence.example
    room = MARGIN * accuracy.headroom(plan.error) if plan.error and not accuracy.metric else 0
    rounds = any(named(piece.precision).rounds for piece in plan.pieces)
    least = (LEAST_REDUCED_ERROR if accuracy.metric else plan.error / 10) if rounds else 0
    check = spot_checks.record(entry, example.inputs, example.sizes, run, least, max(room, LEAST_ROOM))
    # Workers are checked on every load, since they may be on other hosts by then.
    machine = spot_checks.machine_of(run.cover, entry.graph.device) if isinstance(run, Executable) else ""
    return replace(check, machine=machine)
