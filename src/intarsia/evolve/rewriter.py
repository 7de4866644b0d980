"""The operator that needs no model: it reschedules the nests where the last profile saw the time go."""

from random import Random
from typing import Any

import torch

from intarsia import files
from intarsia.evolve.targets import Target
from intarsia.evolve.task import Task
from intarsia.evolve.tree import Kernel, Tree
from intarsia.hardware.accelerators import model_of
from intarsia.native.codegen.tuning import OPTIONS, Schedule, likeness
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
        self.likenesses = [likeness(nest, task.loops) for nest in task.loops.nests]
        self._kinds, self._work = dict[str, str](), dict.fromkeys(self.likenesses, 0.0)
        for nest_id, nest in zip(self.likenesses, task.loops.nests, strict=True):
            self._kinds[nest_id] = task.loops.kinds.get(nest.node, "copy").strip("_")
            self._work[nest_id] += task.loops.typical(nest.work)
        # If nothing worked in an earlier run, its cause may be gone.
        self._seen = {kernel.source for kernel in tree.kernels.values() if tree.ranked}

    def first_kernels(self) -> list[Kernel]:
        """The default schedule, and the one that won on nests like these before."""
        learnt = {
            nest_id: tuning
            for nest_id in self._work
            if (tuning := files.recall("tunings", self._key(nest_id)))
        }
        made = (
            self._new(None, {}, "the default schedule"),
            self._new(None, learnt, "a warm start from similar problems"),
        )
        return [kernel for kernel in made if kernel]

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
            files.remember("tunings", self._key(nest_id), (winner.schedule or {}).get(nest_id, {}))

    def describe(self, kernel: Kernel) -> list[tuple[str, float]]:
        """Its profile by operator, the costliest first."""
        return sorted(
            ((self._kinds[nest_id], ms) for nest_id, ms in kernel.profile.items() if nest_id in self._kinds),
            key=lambda pair: -pair[1],
        )

    def _rewrite(self, parent: Kernel, mate: Kernel | None) -> tuple[Schedule, str]:
        random, schedule = self._random, dict(parent.schedule or {})
        if mate:
            crossed = {
                nest_id: (random.choice([parent, mate]).schedule or {}).get(nest_id, {})
                for nest_id in self._work
            }
            return crossed, f"crossed with {mate.id}"
        profiled = [kernel for kernel in self._tree.ranked if kernel.profile.keys() == self._work.keys()]
        if len(self._work) > 1 and len(profiled) > 2 and random.random() < _MERGING:
            # Another nest's schedule hardly changes this one's time, so each can take its own best.
            fastest = {
                nest_id: min(profiled, key=lambda kernel: kernel.profile[nest_id]) for nest_id in self._work
            }
            return {
                nest_id: (kernel.schedule or {}).get(nest_id, {}) for nest_id, kernel in fastest.items()
            }, "each nest's best so far"
        shares, changes = parent.profile or self._work, []
        count = random.randint(1, min(len(shares), _MOST_NESTS) + 1)
        for nest_id in random.choices(list(shares), [share + 1e-9 for share in shares.values()], k=count):
            (knob,) = random.choices(
                self._target.knobs, [_WEIGHTS.get(name, 1) for name in self._target.knobs]
            )
            tuning: dict[str, Any] = dict(schedule.get(nest_id, {}))
            current = tuning.pop(knob, OPTIONS[knob][0])
            value = random.choice([other for other in OPTIONS[knob] if other != current])
            schedule[nest_id] = tuning | ({knob: value} if value != OPTIONS[knob][0] else {})
            changes.append(f"{self._kinds[nest_id]}: {knob}={value}")
        return schedule, ", ".join(changes)

    def _new(self, parent: Kernel | None, schedule: Schedule, change: str) -> Kernel | None:
        if (source := self._target.generate(self._task, schedule)) in self._seen:
            return None
        self._seen.add(source)
        return Kernel(
            parent.id if parent else None,
            change,
            source,
            {nest_id: t for nest_id, t in schedule.items() if t},
        )

    def _key(self, nest: str) -> str:
        return files.digest(nest, self._target.name, model_of(self._target.device), torch.get_num_threads())
