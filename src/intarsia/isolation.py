"""Running work in a child process, so that a crash or a hang is a result like any other."""

import contextlib
import ctypes
import faulthandler
import json
import logging
import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal

from intarsia.errors import InputError, summarize

_SET_PARENT_DEATH_SIGNAL = 1
_IMPORTS_S = 300
_LONGEST_POLL_S = 2**31 // 1000


@dataclass(frozen=True)
class Death:
    """`status` is the child's exit status, which is negative for a signal."""

    kind: Literal["crash", "hang"]
    detail: str
    status: int | None = None


@dataclass(frozen=True)
class Fresh:
    """A handler that `module:function` makes from JSON arguments, in a new interpreter.

    A runtime that this process has used may hang in a fork of it, waiting for threads that weren't copied.
    With an `environment`, it gets that one and not this process's.
    """

    function: str
    arguments: Sequence[Any]
    environment: Mapping[str, str] | None = None


class Child:
    """Answers requests with `handle`. Both are JSON. It ends with its parent, as do its children.

    A fork calls `prepare` with its pipe's descriptor while it still has one thread. If that fails, so does
    every request.
    """

    def __init__(
        self, handle: Callable[[Any], Any] | Fresh, prepare: Callable[[int], None] | None = None
    ) -> None:
        # A fork, since a user's function may be a closure that no other process could import.
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        if isinstance(handle, Fresh):
            self._process = context.Process(target=_restart, args=(handle, theirs, os.getpid()))
        else:
            self._process = context.Process(target=_serve, args=(handle, theirs, os.getpid(), prepare))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._process.start()
        theirs.close()
        if isinstance(handle, Fresh):
            # Not on its command line, which other users can read.
            self.tell(handle.arguments)
            # Its imports don't count against the first request's time.
            with contextlib.suppress(EOFError, ConnectionError):
                if self._pipe.poll(_IMPORTS_S):
                    self._pipe.recv_bytes()

    @property
    def pid(self) -> int:
        """Also that of its process group."""
        return self._process.pid or 0

    def fileno(self) -> int:
        """It is readable once `listen` would not wait."""
        return self._pipe.fileno()

    def ask(self, request: Any, timeout_s: float) -> Any:
        """The answer, or the child's `Death`. An exception in `handle` is raised as an `InputError`."""
        self.tell(request)
        return self.listen(timeout_s)

    def tell(self, request: Any) -> None:
        # If the child is dead, `listen` says how it died.
        with contextlib.suppress(ConnectionError):
            self._pipe.send_bytes(json.dumps(request).encode())

    def listen(self, timeout_s: float) -> Any:
        try:
            if not self._pipe.poll(min(timeout_s, _LONGEST_POLL_S)):
                return Death("hang", f"no answer within {timeout_s:g} s")
            message = json.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode or 0
            how = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            return Death("crash", how, code)
        if "error" in message:
            raise InputError(message["error"])
        return message["result"]

    def close(self) -> None:
        if not self._pipe.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()
            self._pipe.close()


def run_isolated(
    handle: Callable[[int], Any] | Fresh, count: int, timeout_s: float
) -> Generator[Any, None, None]:
    """The result or the `Death` of each of so many jobs. They share a child until one of them ends it."""
    done = 0
    while done < count:
        with contextlib.closing(Child(handle)) as child:
            for index in range(done, count):
                result = child.ask(index, timeout_s)
                done += 1
                yield result
                if isinstance(result, Death):
                    break


def _restart(handle: Fresh, pipe: Connection, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.set_inheritable(pipe.fileno(), True)
    os.dup2(2, 1)
    start = (
        "import json, sys; sys.path[:], *rest = json.loads(sys.argv[1]); "
        "from intarsia.isolation import _resume; _resume(*rest)"
    )
    given = [list(map(str, sys.path)), handle.function, pipe.fileno(), parent]
    command = [sys.executable, "-W", "ignore", "-c", start, json.dumps(given)]
    os.execve(sys.executable, command, os.environ if handle.environment is None else handle.environment)


def _resume(function: str, descriptor: int, parent: int) -> None:
    logging.disable(logging.WARNING)
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    arguments = json.loads(pipe.recv_bytes())
    handle = pkgutil.resolve_name(function)(*arguments)
    pipe.send_bytes(b"ready")
    _serve(handle, pipe, parent)


def _serve(
    handle: Callable[[Any], Any], pipe: Connection, parent: int, prepare: Callable[[int], None] | None = None
) -> None:
    failure = None

    def work() -> None:
        while True:
            request = json.loads(pipe.recv_bytes())
            try:
                message = failure or {"result": handle(request)}
            except SystemExit as stop:
                os._exit(stop.code if isinstance(stop.code, int) else 1)
            except BaseException as error:
                message = {"error": summarize(error)}
            pipe.send_bytes(json.dumps(message).encode())

    faulthandler.disable()
    # A group of its own keeps Ctrl-C from it, and lets its compilers be stopped with it.
    os.setsid()
    # The watch below needs the GIL, which native code that hangs may hold.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    # What it prints must not land in a command's JSON.
    os.dup2(2, 1)
    try:
        if prepare:
            prepare(pipe.fileno())
    except Exception as error:
        failure = {"error": summarize(error)}
    # OpenMP's threads don't survive a fork, but a new thread starts a pool of its own.
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    while thread.is_alive() and os.getppid() == parent:
        thread.join(0.5)
    sys.stderr.flush()
    # A confined process may be allowed to signal only itself.
    with contextlib.suppress(PermissionError):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
