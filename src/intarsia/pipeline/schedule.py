"""Stages, each device's order of work, and what the simulator makes of them.

For speed a task is a number: that of its kind, its stage and its microbatch, in that order of significance.
"""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from intarsia import timeline
from intarsia.pipeline.profile import TIMES, Problem

FORWARD, INPUT_GRAD, WEIGHT_GRAD = range(3)
KINDS = {"F": "forward", "I": "input gradient", "W": "weight gradient", "B": "both gradients"}


class Stage(NamedTuple):
    first: int
    end: int
    device: int


class Cell(NamedTuple):
    stage: int
    action: str
    microbatch: int

    def is_due(self, microbatches: int, learns: bool) -> bool:
        """A round may have fewer microbatches than its plan, and an evaluation has only forwards."""
        return self.microbatch < microbatches and (learns or self.action == "F")

    def __str__(self) -> str:
        return f"{self.stage}{self.action}{self.microbatch}"


class Idle(NamedTuple):
    """A device's wait before its first task, between its tasks, and after its last."""

    leading: float
    between: float
    trailing: float


class Work:
    """The tasks that some stages make."""

    def __init__(self, problem: Problem, stages: Sequence[Stage]) -> None:
        self.problem, self.stages = problem, stages
        self.each = len(stages) * problem.microbatches
        groups = [problem.layers[stage.first : stage.end] for stage in stages]
        self.stage_ms: list[list[float]] = [[] for _ in TIMES]
        self.state = [0] * problem.ranks
        for stage, group in zip(stages, groups, strict=True):
            self.state[stage.device] += sum(layer.state_bytes for layer in group)
            for times, name in zip(self.stage_ms, TIMES, strict=True):
                times.append(sum(getattr(layer, name) for layer in group) / problem.speeds[stage.device])
        self.activations = [sum(layer.activation_bytes for layer in group) for group in groups]
        self.delays = [
            problem.transfer_ms(giver.end - 1) if giver.device != taker.device else 0.0
            for giver, taker in itertools.pairwise(stages)
        ]

    @cached_property
    def durations(self) -> list[float]:
        return [ms for kind in self.stage_ms for ms in kind for _ in range(self.problem.microbatches)]

    @cached_property
    def needs(self) -> list[list[tuple[int, float]]]:
        return needs_of(self.delays, self.problem.microbatches)

    def task(self, cell: Cell) -> int:
        return task_of(cell, len(self.stages), self.problem.microbatches)

    def peak_bytes(self, device: int, order: Sequence[int], fused: frozenset[int] = frozenset()) -> int:
        """It depends on the device's order alone, and not on times."""
        held = peak = self.state[device]
        each, count = self.each, self.problem.microbatches
        for task in order:
            if task < each:
                held += self.activations[task // count]
                peak = held if held > peak else peak
            elif task >= 2 * each or task in fused:
                held -= self.activations[task % each // count]
        return peak


def task_of(cell: Cell, stages: int, microbatches: int) -> int:
    """Both gradients at once count as the input gradient."""
    kind = {"F": FORWARD, "W": WEIGHT_GRAD}.get(cell.action, INPUT_GRAD)
    return (kind * stages + cell.stage) * microbatches + cell.microbatch


def needs_of(delays: Sequence[float], count: int) -> list[list[tuple[int, float]]]:
    """`delays` has the transfer after each stage but the last."""
    each = (len(delays) + 1) * count
    return [
        *([[]] * count),
        *([(task, delays[task // count])] for task in range(each - count)),
        *([(each + count + task, delays[task // count])] for task in range(each - count)),
        *([(task, 0.0)] for task in range(each - count, 2 * each)),
    ]


@dataclass(frozen=True)
class Schedule:
    """The input gradients in `fused` include their weight gradients, and pass nothing on until both end."""

    work: Work
    orders: Sequence[Sequence[int]]
    fused: frozenset[int] = frozenset()

    @classmethod
    def of(cls, work: Work, cells: Sequence[Sequence[Cell]]) -> "Schedule":
        fused = frozenset(work.task(cell) for order in cells for cell in order if cell.action == "B")
        return cls(work, [[*map(work.task, order)] for order in cells], fused)

    @cached_property
    def durations(self) -> Sequence[float]:
        apart, each = self.work.durations, self.work.each
        if not self.fused:
            return apart
        return [ms + apart[task + each] if task in self.fused else ms for task, ms in enumerate(apart)]

    @cached_property
    def ends(self) -> dict[int, float]:
        return timeline.simulate(self.orders, self.durations, self.work.needs)

    @cached_property
    def makespan_ms(self) -> float:
        return max(self.ends[order[-1]] for order in self.orders if order)

    @cached_property
    def peak_bytes(self) -> list[int]:
        return [self.work.peak_bytes(device, order, self.fused) for device, order in enumerate(self.orders)]

    @property
    def fits(self) -> bool:
        return all(map(operator.le, self.peak_bytes, self.work.problem.memory))

    @cached_property
    def busy_ms(self) -> list[float]:
        return [sum(self.durations[task] for task in order) for order in self.orders]

    @cached_property
    def idle_ms(self) -> list[Idle]:
        idle = []
        for order, busy in zip(self.orders, self.busy_ms, strict=True):
            start, end = (self.start(order[0]), self.ends[order[-1]]) if order else (0, 0)
            idle.append(Idle(start, max(end - start - busy, 0), self.makespan_ms - end))
        return idle

    @property
    def bubble_rate(self) -> float:
        """As the Zero Bubble paper has it: over the longest time from a device's first task to its last."""
        span = max(busy + idle.between for busy, idle in zip(self.busy_ms, self.idle_ms, strict=True))
        return 1 - sum(self.busy_ms) / len(self.orders) / span

    def start(self, task: int) -> float:
        return max(self.ends[task] - self.durations[task], 0.0)

    def cell(self, task: int) -> Cell:
        kind, place = divmod(task, self.work.each)
        stage, microbatch = divmod(place, self.work.problem.microbatches)
        return Cell(stage, "B" if task in self.fused else "FIW"[kind], microbatch)

    def split(self) -> "Schedule":
        """With every weight gradient a task of its own, which is never slower."""
        parts = {task: (task, task + self.work.each) for task in self.fused}
        orders = [[part for task in order for part in parts.get(task, (task,))] for order in self.orders]
        return Schedule(self.work, orders)

    def spans(self) -> list[timeline.Span]:
        return [
            timeline.Span(f"rank {device}", KINDS[cell.action], str(cell), self.start(task), self.ends[task])
            for device, order in enumerate(self.orders)
            for task in order
            for cell in [self.cell(task)]
        ]

    def memory_over_time(self, device: int) -> list[tuple[float, int]]:
        points = [(0.0, self.work.state[device])]
        for task in self.orders[device]:
            stage, action, _ = self.cell(task)
            if action == "F":
                points.append((self.start(task), points[-1][1] + self.work.activations[stage]))
            elif action != "I":
                points.append((self.ends[task], points[-1][1] - self.work.activations[stage]))
        return points
