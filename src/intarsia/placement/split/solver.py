"""Operator placement as a mixed-integer program, after Tessera (arXiv 2604.10180)."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from intarsia.milp import Program
from intarsia.placement.split.chains import best_chain
from intarsia.placement.split.problem import HOST, Assignment, Objective, Problem, Value
from intarsia.timing import Deadline

# Measured costs are less exact than this, so a large problem need not be solved further.
_GAP = 0.005
_EXACT_UP_TO = 40


@dataclass(frozen=True)
class Solved:
    """No assignment costs less than `bound_ms`."""

    assignment: Assignment
    ms: float
    bound_ms: float


def solve(
    problem: Problem, objective: Objective, seconds: float = 3.5, shortlist: Iterable[Assignment] = ()
) -> Solved | None:
    """None if nothing that fits was found. The search starts from the best of the shortlist and its own."""
    deadline = Deadline(seconds)
    known = [*shortlist, *map(problem.all_on, range(len(problem.devices)))]
    known += filter(None, [best_chain(problem, objective, seconds / 4)])

    def ms(assignment: Assignment) -> float:
        return problem.cost(assignment).under(objective)

    best, model = min(known, key=ms), _Model(problem)
    start: dict[int, float] = {}
    for chosen, row in zip(best, model.places, strict=True):
        start |= {variable: float(device == chosen) for device, variable in enumerate(row)}
    gap = _GAP if len(problem.operators) > _EXACT_UP_TO else 0
    solution = model.minimising(objective).solve(deadline.left_s, gap, start if ms(best) < math.inf else None)
    if solution:
        best = min(best, tuple(int(solution.values[row].argmax()) for row in model.places), key=ms)
    if ms(best) == math.inf:
        return None
    return Solved(best, ms(best), min(max(solution.bound, 0), ms(best)) if solution else 0)


class _Model:
    """`places[k][d]` is 1 if operator k runs on device d."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._program = problem, Program()
        self._devices = range(len(problem.devices))
        self._latency: dict[int, float] = defaultdict(float)
        self._loads: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self._always = self._program.variable()
        self._program.require({self._always: 1}, 1, 1)
        self.places = [
            [self._program.variable(high=float(ms < math.inf), integer=True) for ms in operator.ms]
            for operator in problem.operators
        ]
        for operator, row in zip(problem.operators, self.places, strict=True):
            self._program.require(dict.fromkeys(row, 1), 1, 1)
            for device, ms in enumerate(operator.ms):
                if ms < math.inf:
                    self._latency[row[device]] += ms
                    for resource in problem.resources_of(device):
                        self._loads[resource][row[device]] += ms
        for value in problem.values:
            self._add_transfers(value)
        for device, limit in problem.memory_bytes.items():
            if problem.bytes_on(device, problem.all_on(device)) > limit:
                self._add_memory(device, max(limit, 1))

    def minimising(self, objective: Objective) -> Program:
        worst = self._program.variable(cost=1)
        for terms in [self._latency] if objective == "latency" else self._loads.values():
            self._program.require({**terms, worst: -1}, high=0)
        return self._program

    def _charge(self, variable: int, start: int, end: int, nbytes: int) -> None:
        self._latency[variable] += self._problem.links[start, end].transfer_ms(nbytes)
        for resource, ms in self._problem.transfer_loads(start, end, nbytes):
            self._loads[resource][variable] += ms

    def _add_transfers(self, value: Value) -> None:
        """One variable for each destination and origin, however many readers the destination has."""
        source, readers = self._problem.source, [r for r in value.readers if r != value.maker]
        if value.maker is None:
            made_on = {source: self._always}
            if source != HOST:
                self._charge(self._always, HOST, source, value.nbytes)
        else:
            made_on = dict(enumerate(self.places[value.maker]))
            for device, variable in made_on.items() if value.is_returned else ():
                self._charge(variable, device, HOST, value.nbytes)
        for end in self._devices if readers else ():
            sent = {start: self._program.variable() for start in made_on if start != end}
            for start, variable in sent.items():
                self._charge(variable, start, end, value.nbytes)
                if len(sent) > 1:
                    self._program.require({variable: 1, made_on[start]: -1}, high=0)
            there = dict.fromkeys([*sent.values(), *([made_on[end]] if end in made_on else [])], 1)
            for reader in readers:
                self._program.require({**there, self.places[reader][end]: -1}, low=0)

    def _add_memory(self, device: int, limit: int) -> None:
        """In shares of the limit, since HiGHS's tolerances are absolute."""
        users: dict[str, list[int]] = defaultdict(list)
        working = self._program.variable()
        terms: dict[int, float] = defaultdict(float, {working: 1})
        for operator, row in zip(self._problem.operators, self.places, strict=True):
            if operator.working_bytes:
                self._program.require({working: 1, row[device]: -operator.working_bytes / limit}, low=0)
            for name in set(operator.weights):
                users[name].append(row[device])
        for name, variables in users.items():
            held = variables[0]
            if len(variables) > 1:
                held = self._program.variable()
                for variable in variables:
                    self._program.require({held: 1, variable: -1}, low=0)
            terms[held] += self._problem.weight_bytes[name] / limit
        self._program.require(terms, high=1)
