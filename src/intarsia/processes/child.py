"""Running work in a child process, so that a crash or a hang is a result like any other."""

import contextlib
import faulthandler
import json
import logging
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Literal, NoReturn

from intarsia import processes
from intarsia.errors import InputError, summarize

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
    """Answers requests with `handle`. Both are JSON. It ends with the thread that made it.

    A fork calls `prepare` with its pipe's descriptor while it still has one thread. If that fails, so does
    every request.
    """

    def __init__(
        self, handle: Callable[[Any], Any] | Fresh, prepare: Callable[[int], None] | None = None
    ) -> None:
        (self._pipe, theirs), parent = Pipe(), os.getpid()
        with theirs:
            if isinstance(handle, Fresh):
                self._process = processes.start_python(
                    f"{__name__}:_serve_fresh",
                    [handle.function, handle.arguments, theirs.fileno(), parent],
                    label=[handle.function],
                    environment=handle.environment,
                    descriptors=[theirs.fileno()],
                )
            else:
                # A fork, since a user's function may be a closure that no other process could import.
                self._process = processes.fork(lambda: _serve_fork(handle, theirs, parent, prepare))
        # Also that of its process group.
        self.pid = self._process.pid
        if isinstance(handle, Fresh):
            self._await_imports()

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
            status = self._process.wait() or 0
            return Death("crash", processes.describe(status), status)
        if "error" in message:
            raise InputError(message["error"])
        return message["result"]

    def close(self) -> None:
        """Its children end too."""
        if not self._pipe.closed:
            self._process.end()
            self._pipe.close()

    def _await_imports(self) -> None:
        """They don't count against the first request's time."""
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                if self._pipe.poll(_IMPORTS_S):
                    self._pipe.recv_bytes()
        except BaseException:
            self.close()
            raise


def answering(children: Sequence[Child], timeout_s: float) -> list[Child]:
    """Those for which `listen` would not wait, as soon as there is one."""
    ready = wait([child._pipe for child in children], min(max(timeout_s, 0), _LONGEST_POLL_S))
    return [child for child in children if child._pipe in ready]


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


def _serve_fresh(function: str, arguments: Sequence[Any], descriptor: int, parent: int) -> NoReturn:
    processes.end_with_parent()
    logging.disable(logging.WARNING)
    os.set_inheritable(descriptor, False)
    pipe, handle = Connection(descriptor), pkgutil.resolve_name(function)(*arguments)
    pipe.send_bytes(b"ready")
    _serve(handle, pipe, parent, None)


def _serve_fork(
    handle: Callable[[Any], Any], pipe: Connection, parent: int, prepare: Callable[[int], None] | None
) -> NoReturn:
    # Like a new interpreter, it gets no Ctrl-C and no input, and prints nothing into a command's JSON.
    os.setsid()
    processes.end_with_parent()
    os.dup2(2, 1)
    with Path(os.devnull).open() as sys.stdin:
        _serve(handle, pipe, parent, prepare)


def _serve(
    handle: Callable[[Any], Any], pipe: Connection, parent: int, prepare: Callable[[int], None] | None
) -> NoReturn:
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
    # To its whole group, though a confined process may be allowed to signal only itself.
    with contextlib.suppress(PermissionError):
        processes.send(0, signal.SIGKILL)
    os._exit(1)
