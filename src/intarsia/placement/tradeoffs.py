"""The trade between error and speed: a plan for each of several tolerances, raced against the chosen one."""

from dataclasses import replace
from functools import partial

from torch import nn

from intarsia import progress
from intarsia.backends import FALLBACK
from intarsia.errors import ToleranceError
from intarsia.graph.capture import Capture
from intarsia.graph.entry import solve_sizes
from intarsia.placement.planner import Goal, Placed, place
from intarsia.runtime.plan import WHOLE, Tradeoff
from intarsia.timing import finished, race

_TOLERANCES = (1e-5, 1e-4, 1e-3, 1e-2, 5e-2)
_RACE_S = 0.7


def sweep(capture: Capture, model: nn.Module, chosen: Placed, goal: Goal) -> list[Tradeoff]:
    inputs = [*capture.samples[0], *capture.entry.state.values()]
    arguments = inputs, solve_sizes(capture.entry.input_types, capture.samples[0])
    goal = replace(goal, allows_own_error=False, has_own_error=False)
    capture, others = replace(capture, entry=chosen.entry), sorted(set(_TOLERANCES) - {goal.tolerance})
    found = [_tradeoff(chosen, chosen, 1)]
    for done, tolerance in enumerate(others):
        progress.say(f"Planning for the tolerance {tolerance:g}")
        try:
            placed = place(
                WHOLE, capture, model, replace(goal.share(1 / (len(others) - done)), tolerance=tolerance)
            )
        except ToleranceError:
            progress.say(f"Nothing stays within {tolerance:g}")
            continue
        calls = {
            name: finished(partial(own.executable, *arguments), capture.entry.graph.device)
            for name, own in (("chosen", chosen), ("other", placed))
        }
        if placed.plan.runs_original or chosen.plan.runs_original:
            ratio = _share_of_original(placed) / _share_of_original(chosen)
        elif (placed.cover, placed.executable.is_captured) == (chosen.cover, chosen.executable.is_captured):
            ratio = 1
        else:
            ratio = race(calls, _RACE_S).speedup("chosen", over="other").median
        found.append(_tradeoff(placed, chosen, ratio))
        del placed, calls  # A large model has room for only one more plan.
    return sorted(found, key=lambda tradeoff: tradeoff.tolerance)


def _share_of_original(placed: Placed) -> float:
    return placed.plan.latency_ms / placed.plan.baselines_ms[FALLBACK]


def _tradeoff(placed: Placed, chosen: Placed, ratio: float) -> Tradeoff:
    plan = placed.plan
    shares: dict[str, float] = {}
    for piece in plan.pieces:
        choice = f"{piece.backend} {piece.precision}"
        shares[choice] = shares.get(choice, 0) + piece.flops / (sum(p.flops for p in plan.pieces) or 1)
    return Tradeoff(plan.tolerance, plan.error, chosen.plan.latency_ms * ratio, plan.top1_agreement, shares)
