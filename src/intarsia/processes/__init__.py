"""The one way to start, watch, time out and end a child process. It needs only the standard library."""

import contextlib
import ctypes
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

_SET_PARENT_DEATH_SIGNAL = 1
_PACKAGE = str(Path(__file__).parents[1] / "__init__.py")
# Another interpreter gets this package, and none of the packages that lie beside it.
_BOOTSTRAP = """
import importlib.util, json, pkgutil, sys
package, path, function, arguments = json.loads(sys.stdin.readline())
sys.path[:] = path or sys.path
spec = importlib.util.spec_from_file_location("intarsia", package)
spec.loader.exec_module(sys.modules.setdefault("intarsia", importlib.util.module_from_spec(spec)))
pkgutil.resolve_name(function)(*arguments)
"""


class Process:
    """A child of this process. Any thread may wait for it or end it."""

    def __init__(self, pid: int, poll: Callable[[], int | None]) -> None:
        self.pid, self._poll = pid, poll
        self._status: int | None = None
        self._polling = threading.Lock()

    def status(self) -> int | None:
        """Its exit status, which is negative for a signal, or None while it runs."""
        with self._polling:
            if self._status is None:
                self._status = self._poll()
            return self._status

    def wait(self, timeout_s: float = math.inf) -> int | None:
        started = time.monotonic()
        while (status := self.status()) is None and (waited_s := time.monotonic() - started) < timeout_s:
            time.sleep(min(0.001 + waited_s / 8, 0.25))
        return status

    def signal(self, number: int) -> None:
        # Once it has been waited for, its number may be another's.
        if self._status is None:
            send(self.pid, number)

    def end(self) -> None:
        """Kill it, with the process group that it leads."""
        # macOS refuses to signal a group whose processes have all ended.
        with contextlib.suppress(PermissionError):
            send(-self.pid, signal.SIGKILL)
        # A fork may not have made its group yet.
        self.signal(signal.SIGKILL)
        self.wait()


def start(
    command: Sequence[str],
    *,
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
    output: IO[Any] | int = 2,
    descriptors: Sequence[int] = (),
    given: bytes = b"",
) -> Process:
    """It reads only what is `given`. What it prints stays out of a command's JSON. Raises `OSError`.

    It has a session of its own, so Ctrl-C doesn't reach it, and it may outlive this process.
    """
    child = subprocess.Popen(
        command,
        stdin=subprocess.PIPE if given else subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        cwd=folder,
        env=environment,
        pass_fds=descriptors,
        start_new_session=True,
    )
    if child.stdin:
        # If it has ended already, its status says why.
        with contextlib.suppress(BrokenPipeError), child.stdin:
            child.stdin.write(given)
    return Process(child.pid, child.poll)


def start_python(
    function: str,
    arguments: Sequence[Any],
    *,
    label: Sequence[str] = (),
    interpreter: str | None = None,
    **options: Any,
) -> Process:
    """Call `module:function` with JSON arguments in a new interpreter, with the options of `start`.

    Other users can read a command line, so that holds only the `label`. A named `interpreter` keeps its own
    import path and its warnings.
    """
    python = [interpreter] if interpreter else [sys.executable, "-P", "-W", "ignore"]
    path = None if interpreter else list(map(str, sys.path))
    call = json.dumps([_PACKAGE, path, function, arguments]) + "\n"
    return start([*python, "-c", _BOOTSTRAP, *(label or [function])], given=call.encode(), **options)


def start_in_group(command: Sequence[str], environment: Mapping[str, str], group: int) -> Process:
    """A user's command, which shares the terminal and the inheritable descriptors. Raises `OSError`.

    It ends with the thread that starts it, which must be this process's only one.
    """

    def enter() -> None:
        end_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    child = subprocess.Popen(command, env=environment, close_fds=False, process_group=group, preexec_fn=enter)
    return Process(child.pid, child.poll)


def fork(work: Callable[[], int]) -> Process:
    """A copy of this process that exits with what `work` returns, and runs none of the exit handlers."""

    def poll() -> int | None:
        try:
            ended, status = os.waitpid(pid, os.WNOHANG)
        except ChildProcessError:
            return 0  # Where SIGCHLD is ignored, no status is kept. `subprocess` says the same.
        return os.waitstatus_to_exitcode(status) if ended else None

    # Or both would print what is buffered.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError):
            stream.flush()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if not (pid := os.fork()):
            try:
                os._exit(work())
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
    return Process(pid, poll)


def end_with_parent() -> None:
    """Have Linux kill this process when the thread that started it ends, even in native code that hangs."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def send(pid: int, number: int) -> None:
    """To a process, or with a negative `pid` to its group, if it is still there."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def stop(pid: int, is_overdue: bool) -> None:
    """Ask a process or a group to end, even if it is paused. Kill one that is overdue."""
    send(pid, signal.SIGKILL if is_overdue else signal.SIGTERM)
    send(pid, signal.SIGCONT)


def describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"killed by {names.get(-status, f'signal {-status}')}"
