"""The trade between error and speed: a plan for each of several tolerances, raced against the chosen one."""

from dataclasses import replace
from functools import partial

from torch import nn

from intarsia import progress
from intarsia.backends import FALLBACK
from intarsia.errors import ToleranceError
from intarsia.graph.capture import Capture
from intarsia.graph.entry import solve_sizes
from intarsia.placement.contest.task import Goal, Placed
from intarsia.placement.planner import place
from intarsia.placement.verification.accuracy import Accuracy
from intarsia.runtime.executable import Executable
from intarsia.runtime.plan import WHOLE, Tradeoff
from intarsia.timing import finished, race

_TOLERANCES = (1e-5, 1e-4, 1e-3, 1e-2, 5e-2)
_RACE_S = 0.7


def sweep(capture: Capture, model: nn.Module, chosen: Placed, goal: Goal) -> list[Tradeoff]:
    capture, others = replace(capture, entry=chosen.entry), sorted(set(_TOLERANCES) - {chosen.plan.tolerance})
    found = [_tradeoff(chosen, chosen, 1)]
    for done, tolerance in enumerate(others):
        progress.say(f"Planning for the tolerance {tolerance:g}")
        accuracy = Accuracy(tolerance, goal.accuracy.metric)
        share = replace(goal.share(1 / (len(others) - done)), accuracy=accuracy)
        try:
            placed = place(WHOLE, capture, model, share)
        except ToleranceError:
            progress.say(f"Nothing stays within {tolerance:g}")
            continue
        ours, theirs = chosen.executable, placed.executable
        if placed.plan.runs_original or chosen.plan.runs_original:
            ratio = _share_of_original(placed) / _share_of_original(chosen)
        elif (ours.cover, ours.is_captured) == (theirs.cover, theirs.is_captured):
            ratio = 1
        else:
            ratio = _time_ratio(theirs, ours, capture)
        found.append(_tradeoff(placed, chosen, ratio))
        del placed, theirs  # A large model has room for only one more plan.
    return sorted(found, key=lambda tradeoff: tradeoff.tolerance)


def _time_ratio(other: Executable, chosen: Executable, capture: Capture) -> float:
    entry, example = capture.entry, capture.samples[0]
    arguments = [*example, *entry.state.values()], solve_sizes(entry.input_types, example)
    runs = {"chosen": chosen, "other": other}
    calls = {name: finished(partial(run, *arguments), entry.graph.device) for name, run in runs.items()}
    return race(calls, _RACE_S).speedup("chosen", over="other").median


def _share_of_original(placed: Placed) -> float:
    return placed.plan.latency_ms / placed.plan.baselines_ms[FALLBACK]


def _tradeoff(placed: Placed, chosen: Placed, ratio: float) -> Tradeoff:
    plan = placed.plan
    shares: dict[str, float] = {}
    for piece in plan.pieces:
        choice = f"{piece.backend} {piece.precision}"
        shares[choice] = shares.get(choice, 0) + piece.flops / (sum(p.flops for p in plan.pieces) or 1)
    return Tradeoff(plan.tolerance, plan.error, chosen.plan.latency_ms * ratio, plan.top1_agreement, shares)
