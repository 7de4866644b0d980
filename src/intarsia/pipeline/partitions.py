"""Cutting layers into stages, and small changes to such a cut."""

import itertools
import random
from collections.abc import Sequence

from intarsia.pipeline.profile import Problem
from intarsia.pipeline.schedule import Stage

Stages = tuple[Stage, ...]


def balanced(weights: Sequence[float], capacities: Sequence[float], devices: Sequence[int]) -> Stages:
    """Stages on `devices`, in that order, that load each in proportion to its capacity."""
    used = set(devices)
    due = [sum(weights) * capacity / sum(capacities[device] for device in used) for capacity in capacities]
    loads, cuts = [0.0] * len(capacities), [len(weights)]
    # From the end, so that a device that gets a heavy head can make up for it in its other stages.
    for index in reversed(range(len(devices))):
        device, cut = devices[index], cuts[-1]
        target = loads[device] + (due[device] - loads[device]) / devices[: index + 1].count(device)
        while cut > index and (
            not index or cut == cuts[-1] or loads[device] + weights[cut - 1] / 2 <= target
        ):
            cut -= 1
            loads[device] += weights[cut]
        cuts.append(cut)
    cuts.reverse()
    while _shift_a_run(cuts, loads, weights, capacities, devices):
        pass
    return tuple(Stage(*ends, device) for ends, device in zip(itertools.pairwise(cuts), devices, strict=True))


def _shift_a_run(
    cuts: list[int],
    loads: list[float],
    weights: Sequence[float],
    capacities: Sequence[float],
    devices: Sequence[int],
) -> bool:
    """Move some adjacent cuts by one layer, which takes a layer from one stage and gives one to another."""

    def imbalance(by_device: Sequence[float]) -> float:
        pairs = zip(by_device, capacities, strict=True)
        return sum((load / capacity) ** 3 * load for load, capacity in pairs)

    best: tuple[float, range, int, list[float]] = 0.999999 * imbalance(loads), range(0), 0, loads
    for giver in (index for index in range(len(devices)) if cuts[index + 1] - cuts[index] > 1):
        for step, reach in ((-1, range(giver + 1, len(devices))), (1, range(giver, 0, -1))):
            tried = list(loads)
            for length, cut in enumerate(reach[: len(capacities)], 1):
                weight = weights[cuts[cut] - 1] if step < 0 else -weights[cuts[cut]]
                tried[devices[cut - 1]] -= weight
                tried[devices[cut]] += weight
                if (score := imbalance(tried)) < best[0]:
                    best = score, reach[:length], step, list(tried)
    _, moved, step, loads[:] = best
    for cut in moved:
        cuts[cut] += step
    return bool(moved)


def packed(problem: Problem) -> Stages | None:
    """For when only memory matters: the largest layer goes to the emptiest device."""
    sizes = [layer.least_bytes for layer in problem.layers]
    room, owners = list(problem.memory), [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = room.index(max(room))
        room[owners[index]] -= sizes[index]
    stages = [Stage(index, index + 1, owner) for index, owner in enumerate(owners)]
    return merged(stages) if min(room) >= 0 else None


def merged(stages: Sequence[Stage]) -> Stages:
    runs = ([*run] for _, run in itertools.groupby(stages, key=lambda stage: stage.device))
    return tuple(run[0]._replace(end=run[-1].end) for run in runs)


def move_layer(stages: Stages, giver: int, taker: int) -> Stages:
    """One stage loses a layer and another gains one, as the cuts between them shift. An empty one goes."""
    cuts = [0, *(stage.end for stage in stages)]
    for cut in range(min(giver, taker) + 1, max(giver, taker) + 1):
        cuts[cut] += 1 if taker < giver else -1
    pairs = zip(itertools.pairwise(cuts), stages, strict=True)
    return tuple(Stage(first, end, stage.device) for (first, end), stage in pairs if first < end)


def hand_over(stages: Stages, index: int, device: int, draw: random.Random) -> Stages:
    """Some layers at one end of a stage, or all of them, become a stage on `device`."""
    stage = stages[index]
    cut = draw.choice([stage.first + 1, stage.end - 1, draw.randint(stage.first, stage.end)])
    owners = draw.sample([stage.device, device], 2) if stage.first < cut < stage.end else [device, device]
    halves = Stage(stage.first, cut, owners[0]), Stage(cut, stage.end, owners[1])
    return (*stages[:index], *(half for half in halves if half.first < half.end), *stages[index + 1 :])


def swap_devices(stages: Stages, first: int, second: int) -> Stages:
    devices = {first: stages[second].device, second: stages[first].device}
    return tuple(stage._replace(device=devices.get(at, stage.device)) for at, stage in enumerate(stages))
