"""The ways to use the devices that are always compared: each alone, replicas, and the best split."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from intarsia.errors import CapacityError
from intarsia.placement.contest.contender import Contender
from intarsia.placement.split.chains import best_chain
from intarsia.placement.split.problem import Assignment, Cost, Objective, Problem, joint_interval_ms, replicas
from intarsia.placement.split.solver import solve
from intarsia.runtime.layout import DeviceUse, Layout, Piece, Spread
from intarsia.units import format_bytes

# Each further stage brings costs that the model leaves out, such as lost fusion.
_WORTH_MORE_STAGES = 0.96
# A layout on several devices must win the race by this much.
_WORTH_MORE_PARTS = 0.97


@dataclass(eq=False)
class Candidate(Contender):
    """A contender with an assignment for each route. With none, `outcome` says why."""

    assignments: Sequence[Assignment] = ()

    def predict(self, problem: Problem, objective: Objective) -> float:
        costs = [problem.cost(assignment) for assignment in self.assignments]
        return min(cost.latency_ms for cost in costs) if objective == "latency" else joint_interval_ms(costs)

    def handicap_for(self, objective: Objective) -> float:
        if len(self.assignments) > 1 and objective == "latency":
            return math.inf  # With one request at a time, replicas are only their fastest device.
        return 1 / _WORTH_MORE_PARTS if len(set().union(*self.assignments)) > 1 else 1

    def estimated(self, costs: Sequence[Cost]) -> Layout:
        if not costs:
            return Layout(self.name, [], outcome=self.outcome)
        latency_ms, per_s = min(cost.latency_ms for cost in costs), 1e3 / joint_interval_ms(costs)
        return Layout(self.name, [], latency_ms, per_s, outcome=self.outcome or "no faster")


def unsplit(problem: Problem, keeps_state: bool) -> list[Candidate]:
    found = []
    for device, name in enumerate(problem.devices):
        if math.isfinite(problem.cost(problem.all_on(device)).latency_ms):
            found.append(Candidate(f"{name} alone", assignments=[problem.all_on(device)]))
        else:
            found.append(Candidate(f"{name} alone", "the model doesn't fit in its memory"))
    if len(problem.devices) > 1:
        team = replicas(problem)
        if keeps_state:
            found.append(Candidate("replicas", "the model keeps state, which replicas wouldn't share"))
        elif len(team) < 2:
            found.append(Candidate("replicas", "no two devices with cores of their own can each hold it"))
        else:
            found.append(Candidate("replicas", assignments=[problem.all_on(device) for device in team]))
    return found


def split_for(
    problem: Problem,
    objective: Objective,
    seconds: float,
    shortlist: Iterable[Assignment] = (),
    beside: Sequence[Assignment] = (),
) -> Candidate:
    """The devices must hold it `beside` those other routes."""
    name = f"split for {objective}"
    solved = solve(problem, objective, seconds, shortlist)
    if solved is None or len(set(solved.assignment)) < 2:
        return Candidate(name, "no split fits" if solved is None else "no split beats one device")
    best = best_chain(problem, objective)
    if not best or _WORTH_MORE_STAGES * problem.cost(best).under(objective) > solved.ms:
        best = solved.assignment
    limits = problem.memory_bytes.items()
    if any(_needs_bytes(problem, device, [*beside, best]) > limit for device, limit in limits):
        return Candidate(name, "it doesn't fit in memory beside the other split")
    return Candidate(name, assignments=[best])


def spread_of(
    objective: str,
    problem: Problem,
    models: Sequence[str],
    winners: Mapping[Objective, Candidate],
    layouts: Sequence[Layout],
) -> Spread:
    """`models` says what each device is."""
    chosen = {str(aim): winner.name for aim, winner in winners.items()}
    held = [assignment for winner in winners.values() for assignment in winner.assignments]

    def with_outcome(layout: Layout) -> Layout:
        won = [aim for aim, name in chosen.items() if name == layout.name]
        return replace(layout, outcome=f"chosen for {' and '.join(won)}") if won else layout

    devices = [
        DeviceUse(name, model, problem.memory_bytes[device], _needs_bytes(problem, device, held))
        for device, (name, model) in enumerate(zip(problem.devices, models, strict=True))
    ]
    return Spread(objective, chosen, list(map(with_outcome, layouts)), devices)


def held_pieces(spread: Spread) -> list[Piece]:
    """Those of its first layout."""
    return [piece for stage in next(iter(spread.held.values())).stages for piece in stage.pieces]


def _needs_bytes(problem: Problem, device: int, assignments: Iterable[Assignment]) -> int:
    """What a device needs to hold all these routes at once."""
    chosen = [device if device in devices else -1 for devices in zip(*assignments, strict=True)]
    return problem.bytes_on(device, tuple(chosen))


def no_room_error(problem: Problem) -> CapacityError:
    limits = ", ".join(f"{format_bytes(n)} on {problem.devices[d]}" for d, n in problem.memory_bytes.items())
    largest = max(problem.bytes_of(op.weights) + op.working_bytes for op in problem.operators)
    return CapacityError(
        f"The model doesn't fit. It needs {format_bytes(problem.bytes_on(0, problem.all_on(0)))} in all, and "
        f"{format_bytes(largest)} for its largest operator, but may use {limits}. Add a device or raise a "
        "limit."
    )
