"""The operator that needs no model: it reschedules the nests where the last profile saw the time go."""

from collections.abc import Mapping
from random import Random
from typing import Any

import torch

from intarsia import files
from intarsia.evolve.targets import Target
from intarsia.evolve.task import Task
from intarsia.evolve.tree import Kernel, Tree
from intarsia.hardware.accelerators import model_of
from intarsia.native.codegen.tuning import OPTIONS, Schedule
from intarsia.timing import Deadline

# The choices that change the most are tried most.
_WEIGHTS = {"vectorize": 4, "tile": 3, "joins": 2}
_MOST_TRIES, _MOST_NESTS, _MERGING = 40, 4, 0.25


class Rewriter:
    """It gives None once it finds nothing new."""

    batch = 2
    repairs = False

    def __init__(self, task: Task, target: Target, tree: Tree, random: Random) -> None:
        assert task.loops is not None
        self._task, self._target, self._tree, self._random = task, target, tree, random
        self._work = dict.fromkeys(task.likenesses, 0.0)
        for nest_id, nest in zip(task.likenesses, task.loops.nests, strict=True):
            self._work[nest_id] += task.loops.typical(nest.work)
        # If nothing worked in an earlier run, its cause may be gone.
        self._seen = {kernel.source for kernel in tree.kernels.values() if tree.ranked}

    def first_kernels(self) -> list[Kernel]:
        """The default schedule, and the one that won on nests like these before."""
        learnt = {nest_id: files.recall("tunings", self._key(nest_id)) or {} for nest_id in self._work}
        schedules = {"the default schedule": {}, "a warm start from similar problems": learnt}
        return [new for change, schedule in schedules.items() if (new := self._new(None, schedule, change))]

    def __call__(self, parent: Kernel | None, mate: Kernel | None, deadline: Deadline) -> Kernel | None:
        assert parent is not None
        for _ in range(_MOST_TRIES if self._work else 0):
            schedule, change = self._rewrite(parent, mate)
            if (kernel := self._new(parent, schedule, change)) or deadline.left_s <= 0:
                return kernel
            mate = None
        return None

    def remember(self, winner: Kernel) -> None:
        for nest_id in self._work if winner.schedule is not None else ():
            files.remember("tunings", self._key(nest_id), _tuning(winner, nest_id))

    def _rewrite(self, parent: Kernel, mate: Kernel | None) -> tuple[Schedule, str]:
        random, schedule = self._random, dict(parent.schedule or {})
        if mate:
            crossed = {nest_id: _tuning(random.choice([parent, mate]), nest_id) for nest_id in self._work}
            return crossed, f"crossed with {mate.id}"
        profiled = [kernel for kernel in self._tree.ranked if kernel.profile.keys() == self._work.keys()]
        if len(self._work) > 1 and len(profiled) > 2 and random.random() < _MERGING:
            # Another nest's schedule hardly changes this one's time, so each can take its own best.
            best = {n: _tuning(min(profiled, key=lambda kernel: kernel.profile[n]), n) for n in self._work}
            return best, "each nest's best so far"
        shares, knobs, changes = parent.profile or self._work, self._target.knobs, []
        count = random.randint(1, min(len(shares), _MOST_NESTS) + 1)
        for nest_id in random.choices(list(shares), [share + 1e-9 for share in shares.values()], k=count):
            (knob,) = random.choices(knobs, [_WEIGHTS.get(name, 1) for name in knobs])
            tuning: dict[str, Any] = dict(schedule.get(nest_id, {}))
            current = tuning.pop(knob, OPTIONS[knob][0])
            value = random.choice([other for other in OPTIONS[knob] if other != current])
            schedule[nest_id] = tuning | ({knob: value} if value != OPTIONS[knob][0] else {})
            changes.append(f"{self._task.kinds[nest_id]}: {knob}={value}")
        return schedule, ", ".join(changes)

    def _new(self, parent: Kernel | None, schedule: Schedule, change: str) -> Kernel | None:
        if (source := self._target.generate(self._task, schedule)) in self._seen:
            return None
        self._seen.add(source)
        tuned = {nest_id: tuning for nest_id, tuning in schedule.items() if tuning}
        return Kernel(parent.id if parent else None, change, source, tuned)

    def _key(self, nest: str) -> str:
        return files.digest(nest, self._target.name, model_of(self._target.device), torch.get_num_threads())


def _tuning(kernel: Kernel, nest_id: str) -> Mapping[str, Any]:
    return (kernel.schedule or {}).get(nest_id, {})
