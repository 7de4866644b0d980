"""The best cut of the operators' own order into one run for each device, where the solver starts."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from intarsia.placement.split.problem import HOST, Assignment, Objective, Problem
from intarsia.timing import Deadline

# The table is square in the number of cuts.
_MOST_CUTS = 1600
_NEVER_MS = 1e12
Array = NDArray[np.float64]


def best_chain(problem: Problem, objective: Objective, seconds: float = 1.0) -> Assignment | None:
    """The best that uses two devices or more, or None if none fits."""
    deadline, chains = Deadline(seconds), _Chains(problem, objective)
    best: tuple[float, Assignment | None] = math.inf, None
    for order in _orders(problem):
        if (found := chains.through(order)) and (ms := problem.cost(found).under(objective)) < best[0]:
            best = ms, found
        if deadline.left_s < 0 and (best[1] or deadline.left_s < -4 * seconds):
            break
    return best[1]


def _orders(problem: Problem) -> Iterator[Sequence[int]]:
    """Every length has its turn early, in case time runs out."""
    devices = range(len(problem.devices))
    by_length = [itertools.permutations(devices, length) for length in range(len(devices), 1, -1)]
    return (order for orders in itertools.zip_longest(*by_length) for order in orders if order)


def bytes_across(problem: Problem) -> tuple[Array, Array]:
    """For the cut before each operator and after the last: the bytes that cross it, and how many values."""
    changes = np.zeros((2, len(problem.operators) + 2))
    for value in problem.values:
        if value.readers:
            changes[:, 0 if value.maker is None else value.maker + 1] += value.nbytes, 1
            changes[:, max(value.readers) + 1] -= value.nbytes, 1
    nbytes, count = changes.cumsum(axis=1)[:, :-1]
    return nbytes, count


class _Chains:
    """Dynamic programming on a simpler cost, in which whatever crosses a cut goes to the next device."""

    def __init__(self, problem: Problem, objective: Objective) -> None:
        count = len(problem.operators)
        self._problem, self._join = problem, np.add if objective == "latency" else np.maximum
        self._cuts = np.unique(np.linspace(0, count, min(count, _MOST_CUTS) + 1).astype(int))
        self._bytes, self._values = (across[self._cuts] for across in bytes_across(problem))
        ms = np.minimum([operator.ms for operator in problem.operators], _NEVER_MS)
        weights = [problem.bytes_of(operator.weights) for operator in problem.operators]
        working = max(operator.working_bytes for operator in problem.operators)
        self._runs = []
        for device in range(len(problem.devices)):
            run = self._between(ms[:, device])
            run[np.tril_indices_from(run)] = np.inf
            run[self._between(weights) + working > problem.memory_bytes.get(device, math.inf)] = np.inf
            self._runs.append(run)

    def through(self, order: Sequence[int]) -> Assignment | None:
        reached = np.full(len(self._cuts), np.inf)
        reached[0], previous, starts = 0, self._problem.source, []
        for device in order:
            if previous != device:
                link = self._problem.links[previous, device]
                crossing_ms = self._values * link.latency_ms + self._bytes / link.bytes_per_ms
                reached = self._join(reached, crossing_ms)
            table = self._join(reached[:, None], self._runs[device])
            starts.append(table.argmin(axis=0))
            reached, previous = table.min(axis=0), device
        if not reached[-1] < _NEVER_MS:
            return None
        assignment, end = [HOST] * len(self._problem.operators), len(self._cuts) - 1
        for device, start_of in zip(reversed(order), reversed(starts), strict=True):
            first, last = self._cuts[start_of[end]], self._cuts[end]
            assignment[first:last] = [device] * (last - first)
            end = start_of[end]
        return tuple(assignment)

    def _between(self, amounts: Sequence[float] | Array) -> Array:
        totals = np.concatenate([[0.0], np.cumsum(amounts)])[self._cuts]
        return totals[None, :] - totals[:, None]
