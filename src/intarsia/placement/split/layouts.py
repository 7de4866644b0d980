"""The ways to use the devices that are always compared: each alone, replicas, and the best split."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from intarsia.errors import CapacityError
from intarsia.placement.split.chains import best_chain
from intarsia.placement.split.problem import Assignment, Objective, Problem, joint_interval_ms, replicas
from intarsia.placement.split.solver import solve
from intarsia.runtime.layout import DeviceUse
from intarsia.units import format_bytes

# Each further stage brings costs that the model leaves out, such as lost fusion.
_WORTH_MORE_STAGES = 0.96
NO_ROOM = "the model doesn't fit in its memory"


@dataclass
class Candidate:
    """An assignment for each route. With none, `outcome` says why."""

    name: str
    assignments: Sequence[Assignment]
    outcome: str = ""

    def predict(self, problem: Problem, objective: Objective) -> float:
        costs = [problem.cost(assignment) for assignment in self.assignments]
        return min(cost.latency_ms for cost in costs) if objective == "latency" else joint_interval_ms(costs)


def unsplit(problem: Problem, keeps_state: bool) -> list[Candidate]:
    found = []
    for device, name in enumerate(problem.devices):
        fits = math.isfinite(problem.cost(problem.all_on(device)).latency_ms)
        found.append(
            Candidate(f"{name} alone", [problem.all_on(device)] if fits else [], "" if fits else NO_ROOM)
        )
    if len(problem.devices) > 1:
        team = replicas(problem)
        if keeps_state:
            found.append(Candidate("replicas", [], "the model keeps state, which replicas wouldn't share"))
        elif len(team) < 2:
            found.append(Candidate("replicas", [], "no two devices with cores of their own can each hold it"))
        else:
            found.append(Candidate("replicas", [problem.all_on(device) for device in team]))
    return found


def split_for(
    problem: Problem, objective: Objective, seconds: float, shortlist: Iterable[Assignment] = ()
) -> Candidate:
    name = f"split for {objective}"
    solved = solve(problem, objective, seconds, shortlist)
    if solved is None or len(set(solved.assignment)) < 2:
        return Candidate(name, [], "no split fits" if solved is None else "no split beats one device")
    chain = best_chain(problem, objective)
    if chain and _WORTH_MORE_STAGES * problem.cost(chain).under(objective) <= solved.ms:
        return Candidate(name, [chain])
    return Candidate(name, [solved.assignment])


def needs_bytes(problem: Problem, device: int, assignments: Iterable[Assignment]) -> int:
    """What a device needs to hold all these routes at once."""
    chosen = [device if device in devices else -1 for devices in zip(*assignments, strict=True)]
    return problem.bytes_on(device, tuple(chosen))


def device_uses(
    problem: Problem, models: Sequence[str], assignments: Sequence[Assignment]
) -> list[DeviceUse]:
    return [
        DeviceUse(name, model, problem.memory_bytes[device], needs_bytes(problem, device, assignments))
        for device, (name, model) in enumerate(zip(problem.devices, models, strict=True))
    ]


def no_room_error(problem: Problem) -> CapacityError:
    limits = ", ".join(
        f"{format_bytes(problem.memory_bytes[d])} on {n}" for d, n in enumerate(problem.devices)
    )
    largest = max(
        sum(problem.weight_bytes[n] for n in op.weights) + op.working_bytes for op in problem.operators
    )
    return CapacityError(
        f"The model doesn't fit. It needs {format_bytes(problem.bytes_on(0, problem.all_on(0)))} in all, and "
        f"{format_bytes(largest)} for its largest operator, but may use {limits}. Add a device or raise a "
        "limit."
    )
