"""Improving a finished schedule by moving single tasks on its critical path.

A greedy device never waits while it has work, though a short wait for an urgent task is often better.
"""

from intarsia.pipeline.schedule import Schedule
from intarsia.timeline import Deadlock

_FARTHEST = 12


def critical_path(schedule: Schedule) -> list[tuple[int, int, bool]]:
    """Each task's device and place there, and whether it waited for the device and not for its input."""
    work, ends, orders = schedule.work, schedule.ends, schedule.orders
    device = max((n for n, order in enumerate(orders) if order), key=lambda n: ends[orders[n][-1]])
    at, path = len(orders[device]) - 1, []
    while True:
        other, delay = next(iter(work.needs[orders[device][at]]), (None, 0.0))
        is_queued = at > 0 and (other is None or ends[orders[device][at - 1]] > ends[other] + delay)
        path.append((device, at, is_queued))
        if is_queued:
            at -= 1
        elif other is None:
            return path
        else:
            device = work.stages[schedule.cell(other).stage].device
            at = orders[device].index(other)


def candidate_moves(schedule: Schedule) -> list[tuple[int, int, int]]:
    """A device, a task's place, and its new place.

    Only the ends of a run on one device can shorten a path.
    """
    moves, run = [], []
    for device, at, is_queued in critical_path(schedule):
        run.append(at)
        if not is_queued:
            first, last = run[-1], run[0]
            for other in range(first + 1, min(last, first + _FARTHEST) + 1):
                moves += [(device, other, first), (device, first, other)]
            for other in range(max(first, last - _FARTHEST), last):
                moves += [(device, other, last), (device, last, other)]
            # The wait before the run may have room for a weight gradient that is due later.
            order = schedule.orders[device]
            later = [n for n in range(first + 1, last + 1) if order[n] >= 2 * schedule.work.each]
            moves += [(device, place, first) for place in later[:_FARTHEST]]
            run = []
    return moves


def reordered(schedule: Schedule, move: tuple[int, int, int]) -> Schedule | None:
    """None if that passes a task of the same microbatch or stream, overfills the device, or deadlocks."""
    work, (device, old, new) = schedule.work, move
    order, count = list(schedule.orders[device]), work.problem.microbatches
    task = order.pop(old)
    for other in order[min(old, new) : max(old, new)]:
        first, second = (other, task) if new < old else (task, other)
        is_chain = first % count == second % count and first < 2 * work.each
        is_needed = is_chain and (second < 2 * work.each or second == first + work.each)
        if is_needed or first // count == second // count:
            return None
    order.insert(new, task)
    if work.peak_bytes(device, order) > work.problem.memory[device]:
        return None
    moved = Schedule(work, [*schedule.orders[:device], order, *schedule.orders[device + 1 :]])
    try:
        return moved if moved.ends else None
    except Deadlock:
        return None
