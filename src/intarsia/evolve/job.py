"""One run of `intarsia evolve`, from the problem's file to the winner's."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

import torch

from intarsia import files, progress
from intarsia.errors import CaptureError, InputError, suggest, warn_of_fallback
from intarsia.evolve import confinement, sandbox
from intarsia.evolve.asker import Asker
from intarsia.evolve.endpoint import Endpoint
from intarsia.evolve.judge import Judge, Rules, Verdict
from intarsia.evolve.knowledge import Knowledge
from intarsia.evolve.nursery import Nursery
from intarsia.evolve.policies import POLICIES
from intarsia.evolve.problem import Script
from intarsia.evolve.rewriter import Rewriter
from intarsia.evolve.search import SPENT, Search
from intarsia.evolve.targets import Target
from intarsia.evolve.task import MARK, Task
from intarsia.evolve.tree import Kernel, Tree
from intarsia.hardware.accelerators import device_key
from intarsia.native import toolchain
from intarsia.native.ir.values import UnsupportedError
from intarsia.native.targets import instruction_sets
from intarsia.timing import Deadline
from intarsia.units import plural

SOLUTION_FILE, DATABASE = "solution.py", "search.db"
_OFFERED = "`intarsia optimize` now tries it wherever a model computes the same at this shape."


@dataclass(frozen=True)
class Wishes:
    folder: Path
    deadline: Deadline
    policy: str = "greedy"
    endpoint: Endpoint | None = None
    knowledge: Sequence[Path] = ()
    trusts_winner: bool = False


@dataclass(frozen=True)
class Outcome:
    """`written` gives the files by their role. `profile` is the winner's, in ms by operator."""

    verdict: Verdict
    kernels: Sequence[Kernel] = ()
    winner: Kernel | None = None
    stopped: str = ""
    written: Mapping[str, str] | None = None
    profile: Sequence[tuple[str, float]] = ()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self.verdict) | {
            "kernels": len(self.kernels),
            "failed_kernels": sum(bool(kernel.fault) for kernel in self.kernels),
            "written_by": self.winner and ("model" if self.winner.schedule is None else "generator"),
            "stopped": self.stopped,
            "files": self.written or {},
        }

    def __str__(self) -> str:
        is_missing = self.stopped and not self.winner
        lines = [str(self.verdict).replace("Wrong", "No kernel", 1) if is_missing else str(self.verdict)]
        if self.kernels:
            tried = plural(len(self.kernels), "kernel")
            lines.append(f"The search tried {tried}, and stopped since {self.stopped}.")
        if self.written:
            lines.append(f"Wrote {self.written['solution']} and {self.written['source']}.")
        return "\n".join(lines)


def grade(
    problem: Script, solution: Script, values: Mapping[str, Any], rules: Rules, nursery: Nursery
) -> Verdict:
    """A solution often repeats the problem's sizes, so the `values` of `--set` hold for it too."""
    if rules.confines and (obstacle := confinement.obstacle()):
        warn_of_fallback(f"{solution.path} runs with your files and your network, since {obstacle}.")
        rules = replace(rules, confines=False)
    with contextlib.closing(Judge(problem, nursery, rules)) as judge:
        progress.say(f"Loading and judging {solution.path}")
        try:
            solution = solution.with_values(values)
        except InputError as error:
            return Verdict(False, str(error).rstrip("."))
        return judge.grade(solution)


def evolve(problem: Script, target: Target, rules: Rules, wishes: Wishes, nursery: Nursery) -> Outcome:
    target.require()
    if wishes.policy not in POLICIES:
        raise InputError(f"There is no policy {wishes.policy!r}. {suggest(wishes.policy, POLICIES)}")
    if wishes.endpoint and rules.confines:
        sandbox.require()
    _check_folder(wishes.folder, [target.filename, *target.companions()])
    hardware = {target.name, target.device.type}
    if target.name == "c":
        hardware.add(instruction_sets()[0].name.partition("_")[0])
    knowledge = Knowledge(wishes.knowledge, hardware)
    with contextlib.closing(Judge(problem, nursery, rules)) as judge:
        judge.start_baselines()
        progress.say("Capturing the model")
        try:
            task = Task.capture(judge.reference, list(judge.cases.groups))
        except CaptureError as error:
            return _unbegun(f"the model can't be captured as a graph: {error}")
        unsupported = task.unsupported
        try:
            if task.loops:
                target.generate(task, {})
        except UnsupportedError as error:
            unsupported = str(error)
        if unsupported and not wishes.endpoint:
            return _unbegun(f"the generator has no kernel for it ({unsupported}). A model might: try --llm")
        return _search(task, target, judge, wishes, knowledge, unsupported)


def _unbegun(reason: str) -> Outcome:
    return Outcome(Verdict(False, reason), stopped="it could not begin")


def _search(
    task: Task, target: Target, judge: Judge, wishes: Wishes, knowledge: Knowledge, unsupported: str
) -> Outcome:
    wishes.folder.mkdir(parents=True, exist_ok=True)
    processor = instruction_sets()[0].name, torch.get_num_threads()
    machine = device_key(target.device), *processor, toolchain.generator_digest()
    key = files.digest(task.reference.problem.source, task.interface.to_dict(), target.name, machine)
    tree, random = Tree(wishes.folder / DATABASE, key), Random()
    rewriter = None if unsupported else Rewriter(task, target, tree, random)
    asker = wishes.endpoint and Asker(task, target, tree, wishes.endpoint, knowledge)
    search, notes = Search(task, target, judge, tree), list[str]()
    if tree.kernels:
        progress.say(f"Resuming after {plural(len(tree.kernels), 'kernel')}")
    search.enter(rewriter.first_kernels() if rewriter else [])

    def left() -> Deadline:
        return Deadline(wishes.deadline.left_s - judge.grading_s)

    stopped = "no kernel works"
    if asker:
        stopped = search.run(asker, POLICIES[wishes.policy], left(), random)
        # The budget's end cuts the last request short, which is no failure if others were answered.
        if asker.failure and (left().left_s > 0 or not asker.replies):
            stopped = f"the model's server failed: {asker.failure}"
            sequel = " The generator went on alone." if rewriter and left().left_s > 0 else ""
            notes.append(f"The model's server failed: {asker.failure}.{sequel}")
            warn_of_fallback(notes[-1])
    if rewriter and tree.ranked and (not asker or notes):
        stopped = search.run(rewriter, POLICIES[wishes.policy], left(), random)
    winner, verdict = search.conclude()
    verdict.notes += notes
    if winner is None:
        return Outcome(verdict, list(tree.kernels.values()), None, stopped)
    if asker and not (asker.replies or asker.failure):
        verdict.notes.append("The budget ended before the model was asked.")
    elif asker and asker.replies and winner.schedule is not None:
        verdict.notes.append("The model wrote no better kernel, so the winner is the generator's.")
    if len(tree.kernels) <= 2 and stopped == SPENT:
        verdict.notes.append("There was hardly time to search. Run it again with a larger --budget.")
    if rewriter:
        rewriter.remember(winner)
    # Only the generator's kernels are known to check their indices.
    takes_floats = all(argument.kind.dtype.is_floating_point for argument in task.interface.arguments)
    if winner.schedule is None and takes_floats and not wishes.trusts_winner:
        verdict.notes.append(
            f"A language model wrote {target.filename}. Read it before you run it, since only the search "
            "confines it. `intarsia optimize` tries such a kernel only after a search with --trust-winner."
        )
    elif (winner.schedule is not None or takes_floats) and target.offer(task, winner.source):
        verdict.notes.append(_OFFERED)
    texts = {SOLUTION_FILE: search.solution(winner).source, target.filename: winner.source}
    for name, text in {**texts, **target.companions()}.items():
        files.write_text(wishes.folder / name, text)
    roles = {"solution": SOLUTION_FILE, "source": target.filename, "database": DATABASE}
    written = {role: str(wishes.folder / name) for role, name in roles.items()}
    profile = task.by_operator(winner.profile)
    return Outcome(verdict, list(tree.kernels.values()), winner, stopped, written, profile)


def _check_folder(folder: Path, names: Sequence[str]) -> None:
    """Files that are someone's own work must not be overwritten."""
    if not (existing := files.nearest_existing(folder)).is_dir():
        raise InputError(f"Can't write in {folder}: {existing} is not a folder.")
    files.check_writable(existing / DATABASE)
    solution = folder / SOLUTION_FILE
    is_ours = solution.is_file() and solution.read_bytes().startswith(MARK.encode())
    for path in (solution, *(folder / name for name in names)):
        if path.exists() and not is_ours:
            raise InputError(
                f"{path} is not from an earlier search, and would be overwritten. Choose another -o."
            )
