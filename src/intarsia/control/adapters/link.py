"""A server's end of the line to an adapter's process, which it starts if nobody has."""

import json
import socket
import sys
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from intarsia import processes
from intarsia.control.adapters import host
from intarsia.control.config import Entry
from intarsia.control.state.store import make_file
from intarsia.errors import InputError
from intarsia.processes.descendants import SHARED

_RESTART_S = 0.5


class NotSentError(Exception):
    """The adapter surely didn't get the message."""


class NoReplyError(Exception):
    """The adapter may have got the message, or may yet."""


class Link:
    """Without `entry` it only reaches a process that is running."""

    ANSWER_S = 2.0
    STARTING_S = 60.0

    def __init__(self, folder: Path, entry: Entry | None) -> None:
        self._folder, self._entry = folder, entry
        self.digest = entry.digest() if entry else None
        self._idle: deque[socket.socket] = deque()
        # It carries nothing, and keeps the process from ending between calls.
        self._anchor: socket.socket | None = None
        self._process: processes.Process | None = None
        self._started_at, self._starting = -_RESTART_S, threading.Lock()

    def describe(self) -> dict[str, Any]:
        name, deadline, described = self._folder.name, time.monotonic() + self.STARTING_S, None
        # The process of a server that has just stopped may be on its way out.
        for _ in range(3):
            try:
                described = self.call({"call": "describe"}, max(deadline - time.monotonic(), 0.1))
                if described["digest"] == self.digest:
                    return described
                why = "another server runs it with other settings. Stop that one, or name another --state"
            except NoReplyError as error:
                why = str(error)
            except NotSentError as error:
                stop = "" if str(error).endswith("?") else "."
                raise InputError(f"{name} can't be served: {error}{stop}") from error
            self.close()
            time.sleep(_RESTART_S)
        raise InputError(f"{name} can't be served: {why}.")

    def telemetry(self, timeout_s: float = ANSWER_S) -> dict[str, Any]:
        try:
            return self.call({"call": "telemetry"}, timeout_s)
        except (NotSentError, NoReplyError) as error:
            return {"fault": str(error)}

    def call(self, message: dict[str, Any], timeout_s: float = ANSWER_S) -> dict[str, Any]:
        deadline = time.monotonic() + timeout_s
        line, chunks = self._send(json.dumps(message).encode() + b"\n", deadline), [b""]
        try:
            while not chunks[-1].endswith(b"\n"):
                line.settimeout(max(deadline - time.monotonic(), 0.001))
                chunks.append(line.recv(2**16))
                if not chunks[-1]:
                    raise ConnectionResetError
        except OSError as error:
            line.close()
            if isinstance(error, TimeoutError):
                raise NoReplyError(f"the adapter didn't answer within {timeout_s:.3g} s") from error
            raise NoReplyError("the adapter's process ended") from error
        self._idle.append(line)
        return json.loads(b"".join(chunks))

    def close(self) -> None:
        for line in filter(None, (*self._idle, self._anchor)):
            line.close()
        self._idle.clear()

    def _send(self, data: bytes, deadline: float) -> socket.socket:
        """Until its last byte is sent a message does nothing, so it may be tried on another connection."""
        while time.monotonic() < deadline:
            try:
                line = self._idle.pop()
            except IndexError:
                line = self._connect(deadline)
            try:
                line.settimeout(max(deadline - time.monotonic(), 0.001))
                line.sendall(data)
                return line
            except OSError:
                line.close()
        raise NotSentError("the adapter doesn't take messages")

    def _connect(self, deadline: float) -> socket.socket:
        while time.monotonic() < deadline:
            try:
                with self._starting:
                    old, self._anchor = self._anchor, self._dial()
                if old:
                    old.close()
                return self._dial()
            except (FileNotFoundError, ConnectionRefusedError):
                with self._starting:
                    self._start()
                time.sleep(0.01)
            except OSError as error:
                raise NotSentError(f"the adapter can't be reached ({error.strerror or error})") from error
        raise NotSentError("the adapter hasn't started yet")

    def _dial(self) -> socket.socket:
        line = socket.socket(socket.AF_UNIX)
        try:
            line.settimeout(self.ANSWER_S)
            with host.address_in(self._folder) as address:
                line.connect(address)
        except OSError:
            line.close()
            raise
        return line

    def _start(self) -> None:
        if not (entry := self._entry):
            raise NotSentError("its adapter isn't running. Start its server, or name its --config")
        log = self._folder / "adapter.log"
        if self._process and (status := self._process.status()) != 0:
            if status is None:
                return
            self._process = None
            if status > 0:
                last = [*["no reason given"], *log.read_text(errors="replace").strip().splitlines()][-1]
                raise NotSentError(f"its adapter failed. {last.removesuffix('.')}")
        if time.monotonic() < self._started_at + _RESTART_S:
            return
        python, folder = entry.python or sys.executable, str(self._folder)
        try:
            with make_file(log).open("ab") as output:
                # Neither Ctrl-C nor this server's end may reach a device in the middle of a run.
                self._process = processes.start_python(
                    f"{host.__name__}:main",
                    [folder, entry.adapter, entry.options, self.digest],
                    label=[folder, SHARED],
                    interpreter=python,
                    output=output,
                )
        except OSError as error:
            raise NotSentError(f"{python} can't be started ({error.strerror})") from error
        self._started_at = time.monotonic()
