"""The loop: select a kernel, rewrite it, build it, check it, and race it against the best."""

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Protocol

from intarsia import progress
from intarsia.errors import BackendError
from intarsia.evolve.judge import SOLUTION, Judge, Verdict
from intarsia.evolve.nursery import RejectedError, RunnerProcess
from intarsia.evolve.policies import Policy
from intarsia.evolve.problem import Script
from intarsia.evolve.runner import with_notes
from intarsia.evolve.targets import Target
from intarsia.evolve.task import Task
from intarsia.evolve.tree import Kernel, Tree
from intarsia.timing import Deadline
from intarsia.units import format_ms

SPENT = "the budget was spent"
_STALLED, _MOST_REPAIRS, _MOST_FINALISTS = 60, 3, 5
# A kernel that seems this much faster than the best is raced for longer, and must then still be.
_GAIN = 1.015
_BEST = "the best kernel so far"


class Operator(Protocol):
    """The one way to a new kernel. A `batch` is built at a time. One that `repairs` gets failures back."""

    batch: int
    repairs: bool

    def __call__(self, parent: Kernel | None, mate: Kernel | None, deadline: Deadline) -> Kernel | None: ...


class Search:
    def __init__(self, task: Task, target: Target, judge: Judge, tree: Tree) -> None:
        self._task, self._target, self._judge, self.tree = task, target, judge, tree
        self._best: tuple[Kernel, RunnerProcess] | None = None
        self._holding = contextlib.ExitStack()
        self._round_s = 0.0

    def solution(self, kernel: Kernel) -> Script:
        source = self._task.solution(self._target.bind(self._task, kernel.source))
        return Script(self._task.reference.problem.path, source, is_generated=kernel.schedule is not None)

    def run(self, operator: Operator, policy: Policy, deadline: Deadline, random: Random) -> str:
        """Gives the reason why it stopped."""
        tree, start = self.tree, len(self.tree.kernels)
        while deadline.left_s > self._round_s / 2:
            best, tried = next(iter(tree.ranked), None), list(tree.kernels.values())[start:]
            if best and not self._target.is_timed and (not operator.repairs or best.schedule is None):
                return "a kernel works, and in the interpreter none can be found faster"
            if best and sum(kernel.id > best.id for kernel in tried) >= _STALLED:
                return f"{_STALLED} kernels in a row brought no gain"
            started = time.monotonic()
            chosen = (self._select(operator.repairs, policy, random) for _ in range(operator.batch))
            made = [operator(parent, mate, deadline) for parent, mate in chosen]
            if not (new := [kernel for kernel in made if kernel]):
                return SPENT if deadline.left_s <= 0 else "no new kernel was proposed"
            self.enter(new)
            self._round_s = 0 if operator.repairs else time.monotonic() - started
        return SPENT

    def enter(self, kernels: Sequence[Kernel]) -> None:
        with ThreadPoolExecutor(max(len(kernels), 1)) as pool:
            list(pool.map(self._build, kernels))
        for kernel in kernels:
            if not kernel.fault:
                try:
                    self._measure(kernel)
                except RejectedError as error:
                    kernel.fault = str(error)
            self.tree.save(kernel)
            if kernel.fault or self.tree.ranked[0] is kernel:
                success = format_ms(kernel.ms) if kernel.ms else "it works"
                outcome = kernel.fault.partition("\n")[0] or success
                progress.say(f"Kernel {kernel.id} ({kernel.change[:70]}): {outcome}")

    def conclude(self) -> tuple[Kernel | None, Verdict]:
        """The fastest kernel that passes the whole of the judge."""
        self._release()
        failed = [kernel for kernel in self.tree.kernels.values() if kernel.source]
        verdict = Verdict(False, failed[-1].fault.partition("\n")[0] if failed else "no kernel was proposed")
        ranked = self.tree.ranked
        # If the leaders share a fault, the first kernel may lack it.
        first = sorted(ranked[_MOST_FINALISTS:], key=lambda kernel: kernel.id)[:1]
        for kernel in ranked[:_MOST_FINALISTS] + first:
            progress.say(f"Judging kernel {kernel.id} in full")
            if (verdict := self._judge.grade(self.solution(kernel), allows_pytorch=False)).correct:
                return kernel, verdict
            kernel.fault = verdict.reason
            self.tree.save(kernel)
        return None, verdict

    def _select(self, repairs: bool, policy: Policy, random: Random) -> tuple[Kernel | None, Kernel | None]:
        last = next(reversed(self.tree.kernels.values()), None)
        if repairs and last and last.fault and last.schedule is None:
            failures = [kernel for kernel in self.tree.lineage(last)[: _MOST_REPAIRS + 1] if kernel.fault]
            if len(failures) <= _MOST_REPAIRS:
                return last, None
        return policy(self.tree, random) if self.tree.ranked else (None, None)

    def _build(self, kernel: Kernel) -> None:
        """A model's kernel is built where it is confined, since a compiler reads any file that it names."""
        try:
            if not kernel.fault and kernel.schedule is not None:
                self._target.build(self._task, kernel.source)
        except BackendError as error:
            kernel.fault = with_notes(error)

    def _measure(self, kernel: Kernel) -> None:
        """A new schedule meets one case now. A model's kernel meets all, since faults are its feedback."""
        judge, leader = self._judge, self._leader()
        with contextlib.ExitStack() as stack:
            process = stack.enter_context(judge.loaded(self.solution(kernel)))
            judge.screen(process, thoroughly=kernel.schedule is None or not leader)
            if not self._target.is_timed:
                return
            contenders = {SOLUTION: process} | ({_BEST: leader[1]} if leader else {})
            checked = int(kernel.schedule is None)
            race = judge.race(contenders, 2, 0, checked)
            kernel.ms = race.latency_ms(SOLUTION).median
            if leader:
                gain = race.speedup(SOLUTION, over=_BEST).median
                if gain > 1:
                    longer = judge.race(contenders, 7, 1, checked)
                    gain = min(gain, longer.speedup(SOLUTION, over=_BEST).median)
                # Times are chained through ratios, which cancels the machine's drift.
                kernel.ms = (leader[0].ms or 0) / (gain if gain > _GAIN else min(gain, 0.999))
            if self._target.has_profile and kernel.schedule is not None:
                kernel.profile = self._profile(process, kernel.ms)
            if not leader or kernel.fitness > leader[0].fitness:
                self._release()
                self._best, self._holding = (kernel, process), stack.pop_all()

    def _profile(self, process: RunnerProcess, ms: float) -> dict[str, float]:
        nests = self._task.likenesses
        seconds = self._judge.profile(process, len(nests), calls=min(int(30 / ms) + 1, 100))
        shares = dict.fromkeys(nests, 0.0)
        for nest, nest_s in zip(nests, seconds, strict=True):
            shares[nest] += ms * nest_s / (sum(seconds) or 1)
        return shares

    def _leader(self) -> tuple[Kernel, RunnerProcess] | None:
        """The best kernel, loaded. A resumed search has to load it first."""
        if self._best is None and self.tree.ranked and self._target.is_timed:
            best = self.tree.ranked[0]
            self._best = best, self._holding.enter_context(self._judge.loaded(self.solution(best)))
        return self._best

    def _release(self) -> None:
        self._holding.close()
        self._best = None
