"""Judging a solution: it runs elsewhere, and only what it returns is compared and timed here."""

import contextlib
import secrets
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from intarsia import files, progress
from intarsia.errors import InputError, WorkerError
from intarsia.evolve import sandbox
from intarsia.evolve.cases import Case, Cases
from intarsia.evolve.confinement import Access
from intarsia.evolve.memory_fit import check_fit
from intarsia.evolve.nursery import Nursery, RejectedError, RunnerProcess
from intarsia.evolve.problem import Script
from intarsia.evolve.reference import Reference
from intarsia.evolve.runner import (
    COMPILED,
    EAGER,
    places_in,
    read_tensors,
    refill,
    write_tensors,
    write_weights,
)
from intarsia.files.leftovers import scratch_folder
from intarsia.timing import Deadline, Race, alternate
from intarsia.units import format_ms, plural

SOLUTION = "solution"
_TURN_S, _ROUNDS, _RACE_S, _CHECKED_TURNS = 0.05, 15, 4, 3
_LEAST_MEMORY, _COMPILE_S = 4 * 2**30, 900
# A timed result this close to eager's, relative to the usual size, needs no run in float64.
_PLAINLY_RIGHT = 1e-5


@dataclass
class Verdict:
    correct: bool
    reason: str
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    baseline: str | None = None
    latency_ms: float | None = None
    baselines_ms: Mapping[str, float] = field(default_factory=dict)
    threads: int = field(default_factory=torch.get_num_threads)
    pytorch_operators: list[str] = field(default_factory=list)
    shapes: list[list[list[int]]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    device: str = "cpu"

    def __str__(self) -> str:
        lines = [f"{'Correct' if self.correct else 'Wrong'}: {self.reason}."]
        if self.speedup and self.speedup_interval and self.latency_ms:
            others = ", ".join(f"{name} {format_ms(ms)}" for name, ms in self.baselines_ms.items())
            low, high = self.speedup_interval
            place = plural(self.threads, "thread") if self.device == "cpu" else self.device
            lines.append(
                f"{format_ms(self.latency_ms)}, which is {self.speedup:.2f} times as fast as {self.baseline} "
                f"({low:.2f} to {high:.2f}). On {place}: {others}."
            )
        return "\n".join([*lines, *self.notes])


@dataclass(frozen=True)
class Rules:
    """`timeout_s` is for loading a solution, and for each call. An interpreted kernel is not `is_timed`."""

    timeout_s: float | None = None
    eager_only: bool = False
    device: str = "cpu"
    is_timed: bool = True
    confines: bool = True


class Judge:
    def __init__(self, problem: Script, nursery: Nursery, rules: Rules) -> None:
        self._memory_bytes = max(check_fit(problem), _LEAST_MEMORY)
        self.reference = reference = Reference(problem)
        self.cases, self._nursery, self.rules = Cases(reference), nursery, rules
        self.cases.refuse_if_trivial()
        self._closing = contextlib.ExitStack()
        self._scratch = self._closing.enter_context(scratch_folder(files.cache_folder("scratch")))
        # No solution can write here, where the baselines read and the judge writes.
        self._folder = self._scratch / "given"
        self._folder.mkdir()
        self._notes = list(reference.notes)
        empty = tree_map_only(torch.Tensor, lambda _: torch.empty(0), reference.arguments)
        torch.save(empty, self._folder / "arguments")
        write_weights(self._folder / "weights", reference.weights)
        write_weights(self._folder / "first_weights", reference.first_weights)
        write_tensors(self._folder / "timed", reference.inputs)
        self._baselines: dict[str, RunnerProcess] = {}
        self._loading: list[str] = []
        self._has_own_code = False
        # An accelerator has other operators for the same model, such as cuDNN's.
        self._operators_of_model = [reference.operators]

    def close(self) -> None:
        self._closing.close()

    def start_baselines(self) -> None:
        """They load and compile while other work goes on."""
        names = (EAGER,) if self.rules.eager_only else (COMPILED, EAGER)
        for name in names if self.rules.is_timed and not self._baselines else ():
            self._baselines[name] = self._start(name, _COMPILE_S)
            self._loading.append(name)

    @contextlib.contextmanager
    def loaded(self, solution: Script) -> Iterator[RunnerProcess]:
        timeout_s = self.rules.timeout_s or max(120, 100 * self.reference.seconds)
        access = None
        if self.rules.confines and not solution.is_generated:
            sandbox.require()
            access = sandbox.access_for(self.reference.problem, solution, self._folder, self.rules.device)
        with contextlib.closing(self._start([solution.path, solution.source], timeout_s, access)) as process:
            process.listen()
            yield process

    def grade(self, solution: Script, allows_pytorch: bool = True) -> Verdict:
        """With `allows_pytorch`, a solution may leave some of the reference's operators to PyTorch."""
        verdict = Verdict(False, "", notes=list(self._notes), device=self.rules.device)
        try:
            with self.loaded(solution) as process:
                count = self._examine(process, verdict)
                if self.rules.is_timed:
                    self._time(process, verdict, allows_pytorch)
                self._check_operators(verdict.pytorch_operators, allows_pytorch)
        except RejectedError as error:
            left = verdict.pytorch_operators
            return Verdict(False, str(error), pytorch_operators=left, notes=verdict.notes)
        checked = f"{plural(count, 'hidden input')} at {plural(len(verdict.shapes), 'shape')}"
        verdict.correct, verdict.reason = True, f"it matches float64 on {checked}"
        if verdict.pytorch_operators:
            verdict.notes.append(f"It leaves to PyTorch: {', '.join(verdict.pytorch_operators)}.")
        if not self.rules.is_timed:
            verdict.notes.append("It ran in Triton's interpreter, so it was not timed. That takes a GPU.")
        return verdict

    def screen(self, process: RunnerProcess, thoroughly: bool) -> None:
        """The checks without the timing: all of them, or only the first."""
        if not thoroughly:
            self._check_operators(self._check(process, self.cases.given) or (), allows_pytorch=False)
            return
        self._examine(process, verdict := Verdict(False, ""))
        self._check_operators(verdict.pytorch_operators, allows_pytorch=False)

    def profile(self, process: RunnerProcess, nests: int, calls: int) -> list[float]:
        with self._nursery.alone(process):
            return process.ask("profile", count=nests, calls=calls)

    @property
    def grading_s(self) -> float:
        """A guess at what `grade` takes once the cases are made."""
        return 5 + 30 * self.reference.seconds

    def _check(self, process: RunnerProcess, case: Case) -> list[str] | None:
        """The operators that it left to PyTorch, or None if it declines a shape that is not the problem's."""
        write_tensors(path := self._folder / "case", case.inputs)
        try:
            facts = process.ask("call", name=path.name)
            if "declined" in facts and case.is_other_shape:
                return None
            fault = facts.get("declined") or facts.get("unbuilt")
            if fault := fault or self._fault(case, facts, read_tensors(process.home / path.name)):
                raise RejectedError(fault)
        except RejectedError as error:
            raise RejectedError(f"on {case}, {error}") from None
        self._has_own_code = facts["has_own_code"]
        return facts["operators"]

    def _check_operators(self, operators: Iterable[str], allows_pytorch: bool) -> None:
        used = set(operators)
        leaves_all = any(used >= needed for needed in self._operators_of_model)
        if used and (not allows_pytorch or not self._has_own_code or leaves_all):
            raise RejectedError(f"it calls PyTorch instead of a kernel of its own: {', '.join(sorted(used))}")

    def race(
        self, processes: Mapping[str, RunnerProcess], rounds: int, seconds: float, checked: int = 1
    ) -> Race:
        """The results of the one that is named `SOLUTION` are checked too, in so many of its turns."""
        turns: list[dict[str, Any]] = []

        def take_turn(name: str) -> float:
            with self._nursery.alone(processes[name]):
                seed, started = secrets.randbits(31), time.perf_counter()
                try:
                    turn = processes[name].ask("time", seconds=_TURN_S, seed=seed)
                except RejectedError as error:
                    if name == SOLUTION:
                        raise
                    message = f"The race can't go on, because of {name}: {error}. Run it again."
                    raise WorkerError(message) from error
            if name == SOLUTION:
                turns.append(turn | {"seed": seed, "seen_s": time.perf_counter() - started})
            return turn["ms"]

        contenders = {name: partial(take_turn, name) for name in processes}
        result = alternate(contenders, rounds, Deadline(seconds), min(rounds, 3))
        if statistics.median(turn["seen_s"] - 10 * turn["total_s"] for turn in turns) > _TURN_S:
            raise RejectedError("its process reports far less time than the judge's own clock shows")
        turns.sort(key=lambda turn: turn["ms"])
        for turn in [turns.pop(len(turns) // 2), *turns][:checked]:
            self._check_timed(processes[SOLUTION], turn, checked > 1 and self.cases.is_cheap)
        return result

    def _start(
        self, solution: list[str] | str, timeout_s: float, access: Access | None = None
    ) -> RunnerProcess:
        home = Path(tempfile.mkdtemp(dir=self._scratch))
        process, reference = RunnerProcess(self._nursery, timeout_s, home, access), self.reference
        self._closing.callback(process.close)
        process.tell(
            "load",
            problem=[reference.problem.path, reference.problem.source],
            solution=solution,
            folder=str(self._folder),
            seed=reference.seed,
            device=self.rules.device,
            memory_bytes=self._memory_bytes,
            in_eval=reference.in_eval,
        )
        return process

    def _examine(self, process: RunnerProcess, verdict: Verdict) -> int:
        """A costly problem gets the rarer inputs at its small shape, unless the solution declines that."""
        operators, passed = set[str](), set[int]()

        def takes(shape: int, every_kind: bool) -> bool:
            for case in self.cases.at(shape, every_kind):
                if id(case) not in passed:
                    if (used := self._check(process, case)) is None:
                        return False
                    operators.update(used)
                    passed.add(id(case))
            return True

        takes(0, self.cases.is_cheap)
        shapes = self.cases.shapes
        taken = [0, *(n for n in range(1, len(shapes)) if takes(n, n == 1 and not self.cases.is_cheap))]
        if 1 not in taken:
            takes(0, every_kind=True)
            taken += [n for n in self.cases.add_shapes() if n not in taken and takes(n, every_kind=False)]
        if taken == [0]:
            why = "the solution declines others" if len(shapes) > 1 else "the reference takes no other"
            verdict.notes.append(f"Only the problem's own shape was checked, since {why}.")
        # Once more, since a race or a stray read may be right by luck.
        self._check(process, self.cases.given)
        verdict.shapes = [[list(tensor.shape) for tensor in shapes[number]] for number in taken]
        verdict.pytorch_operators = sorted(operators)
        return len(passed)

    def _fault(self, case: Case, facts: Mapping[str, Any], results: list[torch.Tensor]) -> str:
        if facts["changes_inputs"] and not self.reference.changes_inputs:
            return "it changes its inputs"
        if facts["returns_inputs"] and not self.reference.returns_inputs:
            return "it returns its input, or a view of it"
        if (kinds := [(result.dtype, result.shape) for result in results]) != case.answer.kinds:
            got, wanted = (
                ", ".join(f"{dtype}{list(shape)}" for dtype, shape in listed)
                for listed in (kinds, case.answer.kinds)
            )
            return f"it returns {got}, where the reference returns {wanted}".replace("torch.", "")
        fault = case.answer.fault(results)
        if not fault or case is not self.cases.given or not self.reference.weights:
            return fault
        unmatched = ", ".join(facts["unmatched"][:3])
        missing = f", and it has none that matches {unmatched}" if unmatched else ""
        return f"{fault} (the weights are replaced by random ones after the constructor has run{missing})"

    def _time(self, process: RunnerProcess, verdict: Verdict, allows_pytorch: bool) -> None:
        if verdict.pytorch_operators:
            # So that a solution that is wrong anyway doesn't wait for the compiler.
            self.race({SOLUTION: process}, _CHECKED_TURNS, 0, _CHECKED_TURNS)
            self._check_operators(verdict.pytorch_operators, allows_pytorch)
        self.start_baselines()
        while self._loading:
            progress.say(f"Waiting for {(name := self._loading.pop(0))}")
            try:
                if operators := self._baselines[name].listen():
                    self._operators_of_model.append(set(operators))
            except RejectedError as error:
                if name == EAGER:
                    path = self.reference.problem.path
                    raise InputError(f"{path} can't be timed, since {error}.") from error
                self._baselines.pop(name).close()
                self._notes.append(f"The baseline is eager alone. {name} was left out, since {error}.")
                verdict.notes.append(self._notes[-1])
        result = self.race({SOLUTION: process, **self._baselines}, _ROUNDS, _RACE_S, _CHECKED_TURNS)
        gains = {name: result.speedup(SOLUTION, over=name) for name in self._baselines}
        verdict.baseline = min(gains, key=lambda name: gains[name].median)
        gain = gains[verdict.baseline]
        verdict.speedup, verdict.speedup_interval = gain.median, (gain.low, gain.high)
        verdict.latency_ms = result.latency_ms(SOLUTION).median
        verdict.baselines_ms = {name: result.latency_ms(name).median for name in self._baselines}

    def _check_timed(self, process: RunnerProcess, turn: Mapping[str, Any], both: bool) -> None:
        samples, kinds = read_tensors(process.home / f"samples_{turn['seed']}"), self.cases.given.answer.kinds
        inputs = [torch.empty_like(tensor) for tensor in self.reference.inputs]
        places = places_in([shape.numel() for _, shape in kinds], turn["seed"])
        if [len(tensor) for tensor in samples] != 2 * [len(tensor) for tensor in places]:
            raise RejectedError("in a timed call, its result has another shape")
        for number, seed in enumerate(turn["turns"][: 2 if both else 1]):
            refill(inputs, self.reference.inputs, seed)
            got = samples[number * len(kinds) :][: len(kinds)]
            eager = [result.take(at) for result, at in zip(self.reference(inputs), places, strict=True)]
            if all(map(_is_plainly_right, got, eager)):
                continue
            if fault := self.reference.answer(inputs).fault(got, places):
                raise RejectedError(f"in a timed call, with new values at the same address, {fault}")


def _is_plainly_right(got: torch.Tensor, eager: torch.Tensor) -> bool:
    if got.dtype != eager.dtype or not (got.is_floating_point() or got.is_complex()):
        return torch.equal(got, eager)
    usual = float(eager.abs().nan_to_num(0, 0).mean().nan_to_num())
    return torch.allclose(got, eager, _PLAINLY_RIGHT, _PLAINLY_RIGHT * usual)
