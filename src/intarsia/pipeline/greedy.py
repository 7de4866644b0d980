"""An order for any stages: a device that is free takes the most urgent task that is ready and fits."""

import heapq
import itertools
from collections import deque
from dataclasses import dataclass

from intarsia.pipeline.schedule import Schedule, Work


@dataclass(frozen=True)
class Policy:
    """A task's urgency is the time at which its microbatch would reach it alone, having set out on time.

    Microbatches set out `gaps` apart, as shares of one's whole way, so wide gaps favour the oldest. `lag`
    puts gradients back by such a share. The first stage holds at most `window` microbatches, and the last
    `floor`. With `frees_first`, a weight gradient goes before whatever is less urgent than a blocked forward.
    """

    gaps: tuple[float, ...]
    lag: float
    window: float
    floor: float
    frees_first: bool


def greedy(work: Work, policy: Policy) -> tuple[Schedule, float] | None:
    """The schedule and its makespan, or None if a device can't hold one microbatch in each of its stages.

    That much is always kept in reserve, or younger microbatches could take the room that the oldest needs.
    """
    problem, each, sizes = work.problem, work.each, work.activations
    count, last, devices = problem.microbatches, len(work.stages) - 1, [stage.device for stage in work.stages]
    room = [limit - state for limit, state in zip(problem.memory, work.state, strict=True)]
    for device, size in zip(devices, sizes, strict=True):
        room[device] -= size
    if min(room) < 0:
        return None
    urgency, caps = _urgencies(work, policy)
    durations, delays = work.durations, work.delays
    ready: list[list[tuple[float, int]]] = [[] for _ in room]
    blocked: list[list[tuple[float, int]]] = [[] for _ in room]
    weights: list[deque[int]] = [deque() for _ in room]
    orders: list[list[int]] = [[] for _ in room]
    is_free, held = [True] * len(room), [0] * len(sizes)
    # A task's end, or with `~task` its arrival over a link.
    events, woken, now = [(0.0, ~0)], [], 0.0
    push, pop = heapq.heappush, heapq.heappop
    while events:
        now, task = pop(events)
        if task < 0:
            device = devices[~task % each // count]
            push(ready[device], (urgency[~task], ~task))
        else:
            device = devices[stage := task % each // count]
            is_free[device] = True
            following, delay = -1, 0.0
            if task < each:
                following, delay = (task + each, 0.0) if stage == last else (task + count, delays[stage])
                if task < count - 1:
                    push(ready[device], (urgency[task + 1], task + 1))
            elif task < 2 * each:
                weights[device].append(task + each)
                if stage:
                    following, delay = task - count, delays[stage - 1]
            else:
                held[stage] -= 1
                # A stage with no forwards to come needs no reserve.
                if held[stage] or task % count == count - 1:
                    room[device] += sizes[stage]
                while blocked[device]:
                    push(ready[device], blocked[device].pop())
            if delay:
                push(events, (now + delay, ~following))
            elif following >= 0:
                woken.append(other := devices[following % each // count])
                push(ready[other], (urgency[following], following))
        woken.append(device)
        if events and events[0][0] <= now:
            continue
        for device in woken:
            if not is_free[device]:
                continue
            task, waiting = -1, ready[device]
            while waiting and not (policy.frees_first and blocked[device] and weights[device]):
                _, task = entry = pop(waiting)
                if task >= each:
                    break
                if not held[stage := task // count] or (
                    held[stage] < caps[stage] and sizes[stage] <= room[device]
                ):
                    room[device] -= sizes[stage] if held[stage] else 0
                    held[stage] += 1
                    break
                blocked[device].append(entry)
                task = -1
            if task < 0 and weights[device]:
                task = weights[device].popleft()
            if task >= 0:
                is_free[device] = False
                orders[device].append(task)
                push(events, (now + durations[task], task))
        woken.clear()
    return Schedule(work, orders), now


def _urgencies(work: Work, policy: Policy) -> tuple[list[float], list[float]]:
    """Of each forward and input gradient, and how many microbatches each stage may hold."""
    forward, backward, _ = work.stage_ms
    times = [0.0, *itertools.accumulate([*forward, *reversed(backward)])]
    whole, stages = times[-1] or 1.0, len(forward)
    there, back = times[:stages], times[2 * stages - 1 : stages - 1 : -1]
    departures = [whole * share for share in itertools.accumulate(policy.gaps)]
    arrivals = [*there, *(time + policy.lag * whole for time in back)]
    lifetimes = [(end - start) / whole for start, end in zip(there, back, strict=True)]
    caps = [policy.floor + (policy.window - policy.floor) * lifetime for lifetime in lifetimes]
    return [arrival + departure for arrival in arrivals for departure in departures], caps
