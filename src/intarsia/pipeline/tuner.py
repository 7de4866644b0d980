"""Tuning partition, placement and schedule together.

Many starts are tried, and the better half goes on each round. A round changes what the bubbles point to, and
falls through to the other kinds of change when that stalls. Effort is counted in simulated tasks, so a
result repeats unless the machine is too slow for its budget.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from intarsia.errors import CapacityError
from intarsia.pipeline import baselines, partitions
from intarsia.pipeline.critical_path import candidate_moves, reordered
from intarsia.pipeline.greedy import Policy, greedy
from intarsia.pipeline.partitions import Stages
from intarsia.pipeline.profile import Problem
from intarsia.pipeline.schedule import Schedule, Work
from intarsia.timing import Deadline
from intarsia.units import format_bytes

_TASKS_A_SECOND = 500_000
_MOST_TRIES = 50_000
_FINALISTS = 8
_STALL = 6
# Every stage has real costs that a profile doesn't show, so it must gain at least this share.
_STAGE_COST = 1e-4
_HEAT = 3e-3


@dataclass(frozen=True, order=True)
class _Design:
    policy: Policy = field(compare=False)
    schedule: Schedule = field(compare=False)
    cost: float

    @property
    def stages(self) -> Stages:
        return tuple(self.schedule.work.stages)


def tune(problem: Problem, known: Sequence[Schedule], seconds: float, seed: int) -> Schedule:
    """Never slower than any `known` schedule that fits."""
    best = _Tuner(problem, seconds, seed).run(known)
    fitting = [schedule for schedule in known if schedule.fits]
    return min([best, *fitting], key=lambda schedule: schedule.makespan_ms)


class _Tuner:
    def __init__(self, problem: Problem, seconds: float, seed: int) -> None:
        self._problem, self._draw = problem, random.Random(seed)
        self._seconds, self._deadline = seconds, Deadline(seconds)
        self._tasks = self._tries = 0
        self._bound = problem.lower_bound_ms()
        self._is_optimal = False

    def run(self, known: Sequence[Schedule]) -> Schedule:
        fixed = [schedule for schedule in (*known, *self._rebalanced_baselines()) if schedule.fits]
        designs = sorted(self._starts([tuple(schedule.work.stages) for schedule in fixed]))
        if not designs and not fixed:
            raise _no_room(self._problem)
        designs = designs[:_FINALISTS]
        rounds = len(designs).bit_length()
        for left in range(rounds, 0, -1):
            share = (0.7 - self._spent) / left / len(designs)
            designs = sorted(self._improve(design, self._spent + share) for design in designs)
            designs = designs[: max(len(designs) // 2, 1)]
        finalists = [design.schedule for design in designs] + [schedule.split() for schedule in fixed]
        return self._reorder(min(finalists, key=_cost))

    @property
    def _spent(self) -> float:
        """The share of the effort."""
        if self._is_optimal or self._deadline.left_s <= 0:
            return 1.0
        share = max(self._tasks / (_TASKS_A_SECOND * self._seconds), self._tries / _MOST_TRIES)
        # On a slow machine the clock takes over, in time to leave each phase its turn.
        return max(share, 1 - self._deadline.left_s / self._seconds - 0.2)

    def _cut(self, devices: Sequence[int]) -> Stages:
        weights = [layer.ms for layer in self._problem.layers]
        return partitions.balanced(weights, self._problem.speeds, devices)

    def _rebalanced_baselines(self) -> Iterator[Schedule]:
        problem = self._problem
        for baseline in [*baselines.BASELINES.values(), baselines.interleaved(4)]:
            if baseline.chunks * problem.ranks <= len(problem.layers) and self._deadline.left_s > 0:
                yield baseline.on(problem, self._cut(baseline.place(problem.ranks, baseline.chunks)))

    def _starts(self, known: Sequence[Stages]) -> Iterator[_Design]:
        """Each cut with its best of a few policies."""
        problem, count = self._problem, self._problem.microbatches
        is_limited = not math.isinf(min(problem.memory))
        sizes = sum(layer.activation_bytes for layer in problem.layers) or 1
        room = sum(problem.memory) - sum(layer.state_bytes for layer in problem.layers)
        fitting = min(room / sizes, count)
        seen, has_design = set(), False
        for stages in itertools.chain(self._cuts(), known):
            if stages in seen or (has_design and self._spent > 0.2):
                continue
            seen.add(stages)
            work = Work(problem, stages)
            shapes = [(fitting, fitting), (1.5 * fitting, fitting / 2)] if is_limited else [(count, count)]
            policies = [
                Policy((gap / problem.ranks,) * count, 0.0, window, floor, is_limited)
                for gap in (0.3, 1)
                for window, floor in shapes
            ]
            if designs := [design for policy in policies if (design := self._try(work, policy))]:
                has_design = True
                yield min(designs)

    def _cuts(self) -> Iterator[Stages]:
        problem = self._problem
        layers, ranks = problem.layers, problem.ranks
        by_speed = sorted(range(ranks), key=lambda rank: -problem.speeds[rank])
        for chunks in (2, 1, 4, 3, 6, 8, 12):
            for place in (baselines.waves, baselines.round_robin):
                if chunks * ranks <= len(layers) and (chunks < 3 or self._spent < 0.2):
                    yield self._cut(place(ranks, chunks))
        # A slow device or a slow link may be best left out.
        for used in {1, ranks // 2, ranks - 1} - {0}:
            yield self._cut(by_speed[:used])
        if not math.isinf(max(problem.memory)):
            sizes = [layer.least_bytes for layer in layers]
            yield partitions.balanced(sizes, problem.memory, range(ranks))
            yield from filter(None, [partitions.packed(problem)])

    def _try(self, work: Work, policy: Policy) -> _Design | None:
        self._count(work, 1)
        if (scheduled := greedy(work, policy)) is None:
            return None
        schedule, ms = scheduled
        self._is_optimal |= ms <= self._bound * (1 + 1e-9)
        return _Design(policy, schedule, ms * (1 + _STAGE_COST * len(work.stages)))

    def _count(self, work: Work, share: float) -> None:
        self._tries += 1
        self._tasks += int(share * (3 * work.each + 2 * len(self._problem.layers)))

    def _improve(self, design: _Design, until: float) -> _Design:
        best, began = design, self._spent
        while (spent := self._spent) < min(until, 1):
            heat = _HEAT * (until - spent) / (until - began)
            for change in self._by_promise(design.schedule):
                tries = (change(design) for _ in range(_STALL) if self._spent < 1)
                accepted = (new for new in tries if new and self._accepts(new.cost, design.cost, heat))
                if better := next(accepted, None):
                    design, is_gain = better, better.cost < design.cost
                    best = min(best, design)
                    if is_gain:
                        break
        return best

    def _accepts(self, new: float, old: float, heat: float) -> bool:
        return new <= old * (1 + heat * self._draw.expovariate(1))

    def _by_promise(self, schedule: Schedule) -> list[Callable[[_Design], _Design | None]]:
        """Unequal loads point to the partition, idle ends to the placement, and gaps to the order."""
        busy, idle = schedule.busy_ms, schedule.idle_ms
        cheapest = min(layer.ms for layer in self._problem.layers if layer.ms) * self._problem.microbatches
        if max(busy) - min(busy) > cheapest:
            return [self._repartition, self._replace, self._reschedule]
        if sum(wait.leading + wait.trailing for wait in idle) > sum(wait.between for wait in idle):
            return [self._replace, self._reschedule, self._repartition]
        return [self._reschedule, self._repartition, self._replace]

    def _pick(self, design: _Design, busiest: bool) -> int:
        """A stage, more likely of a busy device or of an idle one."""
        busy = design.schedule.busy_ms
        drawn = self._draw.choices(range(len(design.stages)), k=2)
        return (max if busiest else min)(drawn, key=lambda index: busy[design.stages[index].device])

    def _repartition(self, design: _Design) -> _Design | None:
        stages = design.stages
        giver = self._pick(design, busiest=True)
        near = min(max(giver + self._draw.choice([-2, -1, 1, 2]), 0), len(stages) - 1)
        taker = self._draw.choice([near, self._pick(design, busiest=False)])
        return self._with(design, partitions.move_layer(stages, giver, taker))

    def _replace(self, design: _Design) -> _Design | None:
        stages, draw = design.stages, self._draw
        index = self._pick(design, busiest=True)
        if draw.random() < 0.5:
            return self._with(design, partitions.swap_devices(stages, index, draw.randrange(len(stages))))
        idlest = min(draw.choices(range(self._problem.ranks), k=2), key=design.schedule.busy_ms.__getitem__)
        changed = partitions.hand_over(stages, index, idlest, draw)
        return self._with(design, partitions.merged(changed) if draw.random() < 0.2 else changed)

    def _with(self, design: _Design, stages: Stages) -> _Design | None:
        work = Work(self._problem, stages)
        loads = [0.0] * self._problem.ranks
        for stage, *times in zip(stages, *work.stage_ms, strict=True):
            loads[stage.device] += sum(times) * self._problem.microbatches
        if stages == design.stages or max(loads) > design.cost:
            self._count(work, 0.1)
            return None
        return self._try(work, design.policy)

    def _reschedule(self, design: _Design) -> _Design | None:
        policy, draw = design.policy, self._draw
        factor, one = draw.lognormvariate(0, 0.5), draw.randrange(len(policy.gaps))
        changes: list[dict[str, Any]] = [
            {"gaps": tuple(gap * factor for gap in policy.gaps)},
            {"gaps": tuple(gap * factor**2 if n == one else gap for n, gap in enumerate(policy.gaps))},
            {"gaps": tuple(gap * factor if n >= one else gap for n, gap in enumerate(policy.gaps))},
            {"lag": policy.lag + draw.gauss(0, 0.15)},
        ]
        if not math.isinf(min(self._problem.memory)):
            changes += [{"window": policy.window * factor**0.4}, {"floor": policy.floor * factor**0.6}]
            changes.append({"frees_first": not policy.frees_first})
        return self._try(design.schedule.work, replace(policy, **draw.choice(changes)))

    def _reorder(self, schedule: Schedule) -> Schedule:
        best, began, moves = schedule, self._spent, candidate_moves(schedule)
        while moves and (spent := self._spent) < 1 and best.makespan_ms > self._bound * (1 + 1e-9):
            moved = reordered(schedule, self._draw.choice(moves))
            self._count(schedule.work, 0.25 if moved else 0.02)
            heat = _HEAT / 3 * (1 - spent) / (1 - began)
            if moved and self._accepts(moved.makespan_ms, schedule.makespan_ms, heat):
                schedule, moves = moved, candidate_moves(moved)
                best = min(best, schedule, key=lambda schedule: schedule.makespan_ms)
        return best


def _cost(schedule: Schedule) -> float:
    return schedule.makespan_ms * (1 + _STAGE_COST * len(schedule.work.stages))


def _no_room(problem: Problem) -> CapacityError:
    sizes = [layer.least_bytes for layer in problem.layers]
    least = max(*sizes, math.ceil(sum(sizes) / problem.ranks))
    return CapacityError(
        f"No plan was found within a memory of {format_bytes(min(problem.memory))} a rank. Even with one "
        f"microbatch at a time, some rank needs at least {least:,} bytes. Give more memory or more ranks."
    )
