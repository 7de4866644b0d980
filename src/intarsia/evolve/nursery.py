"""A process for each contender. They are forks of one that has only imported torch, so they start at once.

That one never has the user's environment, so none of them can find it in the memory that it inherits.
"""

import contextlib
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from intarsia import processes
from intarsia.errors import InputError, WorkerError
from intarsia.evolve import sandbox
from intarsia.evolve.confinement import Access
from intarsia.evolve.runner import Runner
from intarsia.hardware.memory import die_first_if_memory_runs_out
from intarsia.processes.child import Child, Death, Fresh

_RELAY_S = 60
_CONFINED = "Without --unconfined, it has no network, and no files but those that the problem names"


class RejectedError(Exception):
    """A solution has failed. The text says how."""


class Nursery:
    def __init__(self) -> None:
        self._child = Child(Fresh(f"{__name__}:_relay", (), sandbox.environment()))
        self.processes: list[RunnerProcess] = []

    def ask(self, *request: Any, timeout_s: float = 0) -> Any:
        answer = self._child.ask(request, timeout_s + _RELAY_S)
        if isinstance(answer, Death):
            raise WorkerError(f"The process that starts the solutions has ended: {answer.detail}.")
        return answer

    @contextlib.contextmanager
    def alone(self, process: "RunnerProcess") -> Iterator[None]:
        """Stop the others, with their threads and their children, so that none takes a core."""
        others = [other for other in self.processes if other is not process]
        try:
            for other in others:
                other.signal(signal.SIGSTOP)
            yield
        finally:
            for other in others:
                other.signal(signal.SIGCONT)

    def close(self) -> None:
        for process in self.processes:
            process.signal(signal.SIGKILL)
        self._child.close()


class RunnerProcess:
    """A `Runner` at the other end. Its errors, its death and its silence are raised as `RejectedError`.

    It writes its results in `home`. With an `access`, it is confined to that and its home.
    """

    def __init__(self, nursery: Nursery, timeout_s: float, home: Path, access: Access | None) -> None:
        self._nursery, self.timeout_s, self.home = nursery, timeout_s, home
        self.is_confined = access is not None
        self._pid = nursery.ask("start", 0, str(home), access and asdict(access))
        nursery.processes.append(self)

    def ask(self, method: str, **arguments: Any) -> Any:
        self.tell(method, **arguments)
        return self.listen()

    def tell(self, method: str, **arguments: Any) -> None:
        self._nursery.ask("tell", self._pid, [method, arguments])

    def listen(self) -> Any:
        answer = self._nursery.ask("listen", self._pid, self.timeout_s, timeout_s=self.timeout_s)
        if "failure" in answer:
            if self.is_confined and "PermissionError" in answer["failure"]:
                raise RejectedError(f"{answer['failure']}. {_CONFINED}")
            raise RejectedError(answer["failure"])
        return answer["result"]

    def signal(self, number: int) -> None:
        processes.send(-self._pid, number)

    def close(self) -> None:
        if self in self._nursery.processes:
            self._nursery.processes.remove(self)
            self.signal(signal.SIGKILL)
            # After Ctrl-C, the nursery may still be waiting for this process.
            with contextlib.suppress(WorkerError, InputError):
                self._nursery.ask("close", self._pid)
            shutil.rmtree(self.home, ignore_errors=True)


def _prepare(home: str, access: dict[str, Any] | None, pipe: int) -> None:
    die_first_if_memory_runs_out()
    if access:
        sandbox.enter(Access(**access), home, pipe)


def _relay() -> Callable[[Sequence[Any]], Any]:
    children: dict[int, Child] = {}

    def handle(request: Sequence[Any]) -> Any:
        action, pid, *rest = request
        if action == "start":
            child = Child(Runner(Path(rest[0])), partial(_prepare, *rest))
            children[child.pid] = child
            return child.pid
        if action != "listen":
            return children[pid].tell(*rest) if action == "tell" else children.pop(pid).close()
        try:
            answer = children[pid].listen(*rest)
        except InputError as error:
            return {"failure": _explained(str(error))}
        if isinstance(answer, Death):
            return {"failure": f"it {'hangs' if answer.kind == 'hang' else 'crashes'}: {answer.detail}"}
        return {"result": answer}

    return handle


def _explained(error: str) -> str:
    if "MemoryError" in error or "allocate memory" in error:
        return f"it passes the limit on memory ({error})"
    return error if error.startswith(("it ", "its ", "a call ")) else f"it fails with {error}"
