"""Checking on an accelerator, where a failed kernel can leave a process unable to use the device again.

Workers are forks of a process that has never used it, so a spoilt one is replaced at once. Several work at a
time, since nearly all of the time goes into compiling.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from intarsia.contracts.language import Contract
from intarsia.contracts.protocol import DEVICE_LOST, Outcome, measure
from intarsia.contracts.subjects import OnDevice, Subject
from intarsia.errors import InputError, summarize
from intarsia.grouping import grouped
from intarsia.hardware.devices import cpu, find_devices
from intarsia.hardware.memory import available_bytes
from intarsia.processes.child import Child, Death, answering
from intarsia.timing import Deadline

# Of the host's memory and of the device's. It leaves room for other programs.
_BYTES_EACH, _MOST_WORKERS = 4 * 2**30, 16


def count_for(device: torch.device) -> int:
    memory = next(found.memory_bytes for found in find_devices() if found.name == str(device))
    room = min(memory, available_bytes() or memory)
    return max(min(cpu().cores or 1, room // _BYTES_EACH, _MOST_WORKERS), 1)


@dataclass
class _Worker:
    """It is at the first of its `jobs`, where an earlier process has `passed` so many cases."""

    jobs: deque[int] = field(default_factory=deque)
    passed: int = 0
    child: Child | None = None
    deadline: Deadline = field(default_factory=lambda: Deadline(0))


class Workers:
    """Gives a job's outcome by its number. `make` gives the subject, and is called only in the workers."""

    def __init__(
        self,
        make: Callable[[], Subject],
        suite: Sequence[Contract],
        device: torch.device,
        count: int,
        timeout_s: float,
    ) -> None:
        self._make, self._device, self._timeout_s = make, device, timeout_s
        self._jobs = [(contract, op, dtype) for contract in suite for op, dtype in contract.scope]
        self._workers = [_Worker() for _ in range(count)]
        self._subject: OnDevice | None = None
        self._outcomes: dict[int, dict[str, Any]] = {}
        # One worker takes an operation's jobs, and so compiles it once. The slowest kinds go first.
        kinds = [(contract.must_raise, op, dtype) for contract, op, dtype in self._jobs]
        groups = grouped(range(len(kinds)), kinds.__getitem__)
        order = sorted(groups, key=lambda key: (key[0], len(groups[key])), reverse=True)
        self._waiting = deque(groups[key] for key in order)

    def __call__(self, number: int) -> dict[str, Any]:
        while number not in self._outcomes:
            for worker in self._workers:
                if not worker.jobs and self._waiting:
                    worker.jobs.extend(self._waiting.popleft())
                    self._start(worker)
            for worker in self._ready():
                self._collect(worker)
        return self._outcomes[number]

    def _ready(self) -> Iterable[_Worker]:
        busy = {worker.child: worker for worker in self._workers if worker.child and worker.jobs}
        ready = answering(list(busy), min(worker.deadline.left_s for worker in busy.values()))
        return [worker for child, worker in busy.items() if child in ready or worker.deadline.left_s <= 0]

    def _start(self, worker: _Worker) -> None:
        worker.child = worker.child or Child(self._work)
        worker.child.tell([worker.jobs[0], worker.passed])
        worker.deadline = Deadline(self._timeout_s)

    def _collect(self, worker: _Worker) -> None:
        assert worker.child is not None
        answer, (_, op, dtype) = worker.child.listen(0), self._jobs[worker.jobs[0]]
        if isinstance(answer, Death) and answer.kind == "hang":
            answer = Death("hang", f"no answer within {self._timeout_s:g} s")
        answer, is_spoilt = (answer, True) if isinstance(answer, Death) else answer
        outcome = Outcome.of_answer(op, dtype, answer)
        if is_spoilt:
            worker.child.close()
            worker.child = None
        if is_spoilt and outcome.verdict == "pass" and outcome.cases > worker.passed:
            worker.passed = outcome.cases
        else:
            note = {"reason": DEVICE_LOST} if worker.passed and outcome.verdict == "pass" else {}
            self._outcomes[worker.jobs.popleft()], worker.passed = asdict(outcome) | note, 0
        if worker.jobs:
            self._start(worker)

    def _work(self, request: Sequence[int]) -> tuple[dict[str, Any], bool]:
        if self._subject is None:
            try:
                torch.accelerator.set_device_index(self._device)
                torch.zeros(1, device=self._device)
            except RuntimeError as error:
                # Or it would pass for the error that a contract demands.
                raise InputError(f"{self._device} can't be used: {summarize(error)}") from None
            self._subject = OnDevice(self._make(), self._device)
        (contract, op, dtype), passed = self._jobs[request[0]], request[1]
        with torch.no_grad():
            outcome = measure(contract, self._subject, op, dtype, passed)
        return asdict(outcome), self._subject.has_lost_device()
