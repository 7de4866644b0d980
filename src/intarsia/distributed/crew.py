"""The caller's side: start a process for each device, connect them all, and notice when one is lost."""

import contextlib
import itertools
import os
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from intarsia import processes
from intarsia.distributed import handshake, process
from intarsia.distributed.switchboard import CALLER, Header, Named, Switchboard
from intarsia.distributed.wire import BEAT_S, Line
from intarsia.errors import BackendError, InputError, IntarsiaError, WorkerError, require_linux, summarize
from intarsia.hardware.sites import Site, format_address, is_loopback

# A runtime's import or its compiler may hold the GIL, and so hold up the heartbeat.
_LEAST_SETUP_SILENCE_S = 60
_LONGEST_COMMAND_S = 900


@dataclass
class _Member:
    site: Site
    control: Line
    child: processes.Process | None
    secret: bytes = field(repr=False)
    facts: "Future[Header]" = field(default_factory=Future)
    silent_s: float = 0.0
    has_spoken: bool = False


class Crew:
    """Once it has failed or been closed, whatever waits on it gets that error, and the workers are ended.

    A user of the crew sets `on_result`, `on_end`, and `on_tick`, which is called every `BEAT_S`.
    """

    def __init__(self, sites: Sequence[Site], timeout_s: float) -> None:
        require_linux("A plan over several devices", "its workers hold cores and share memory")
        self.sites, self.timeout_s, self.pid = sites, timeout_s, os.getpid()
        self.error: IntarsiaError | None = None
        self.is_setting_up = True
        self.notes: list[str] = []
        self.on_result: Callable[[Header, Named], None] = lambda *_: None
        self.on_end: Callable[[], None] = lambda: None
        self.on_tick: Callable[[], None] = lambda: None
        self._tickets, self._lock = itertools.count(), threading.Lock()
        # Every channel between two of the crew proves this key.
        self._key = secrets.token_bytes(handshake.SECRET_BYTES)
        self._asked: dict[int, Future[tuple[Header, Named]]] = {}
        self._members: list[_Member] = []
        self._ended = threading.Event()
        host = torch.device("cpu")
        self.board = Switchboard(CALLER, self._key, timeout_s, host, self._deliver, self._broken)
        with self.closed_on_error():
            for site in sites:
                self._members.append(self._start(site))
            # Only now, since a failure ends the members that there are.
            for index in range(len(sites)):
                listen = partial(self._listen, index)
                threading.Thread(target=listen, name="intarsia-control", daemon=True).start()
            threading.Thread(target=self._watch, name="intarsia-watch", daemon=True).start()

    @contextlib.contextmanager
    def closed_on_error(self) -> Any:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def facts(self, index: int) -> Header:
        return self._members[index].facts.result()

    def connect(self) -> None:
        """Wait for the workers, then join each pair. The end that is easier to reach is the one dialled."""
        order = sorted(range(len(self.sites)), key=lambda index: _reach(self.sites[index]))
        for index in order:
            address = self._address(index, None)
            try:
                self.board.dial(index, address, is_direct=False)
            except (OSError, RuntimeError) as error:
                raise self.error or self._unreachable("this host", index, summarize(error)) from error
        for one, other in itertools.combinations(order, 2):
            first, second = self.sites[one], self.sites[other]
            are_gpus = first.device.startswith("cuda:") and second.device.startswith("cuda:")
            is_direct = are_gpus and (
                first.address == second.address or all(self.facts(end)["allows_nccl"] for end in (one, other))
            )
            address = self._address(other, first.address)
            try:
                detour = self.ask(one, "dial", peer=other, address=address, is_direct=is_direct)
            except BackendError as error:
                raise self._unreachable(str(first), other, str(error)) from error
            if detour:
                self.notes.append(f"Tensors between {first} and {second} pass through host memory: {detour}.")

    def ask(self, index: int, command: str, tensors: Named | None = None, **arguments: Any) -> Any:
        """A command's result, or its tensors if it has none. Raises `BackendError` if the command fails."""
        ticket, future = next(self._tickets), Future[tuple[Header, Named]]()
        with self._lock:
            self.check()
            self._asked[ticket] = future
        header = {"kind": "command", "command": command, "ticket": ticket, **arguments}
        self.board.send(index, header, tensors)
        if not wait([future], limit_s := max(self.timeout_s, _LONGEST_COMMAND_S)).done:
            self._lose(self.sites[index], f"has stalled: `{command}` took over {limit_s:g} s")
        reply, given = future.result()
        if "error" in reply:
            raise BackendError(f"On {self.sites[index]}: {reply['error']}")
        return given if reply["result"] is None else reply["result"]

    def check(self) -> None:
        if os.getpid() != self.pid:
            raise InputError(
                "This module's workers belong to the process that made it. Load it again in this one."
            )
        if self.error:
            raise type(self.error)(*self.error.args)

    def close(self) -> None:
        if os.getpid() == self.pid:
            closed = "This module was closed, and its workers have ended. Load or optimize it again."
            self.end(InputError(closed))
            self._ended.wait()
            self.board.close()

    def end(self, error: IntarsiaError) -> None:
        with self._lock:
            if self.error:
                return
            self.error = error
        for member in self._members:
            member.control.close()
            if member.child:
                member.child.end()
        self._ended.set()
        waiting: list[Future[Any]] = [*self._asked.values(), *(member.facts for member in self._members)]
        for future in waiting:
            with contextlib.suppress(InvalidStateError):
                future.set_exception(error)
        self.on_end()

    def _start(self, site: Site) -> _Member:
        if site.address is None:
            (connected, theirs), secret = socket.socketpair(), secrets.token_bytes(handshake.SECRET_BYTES)
            # The other end of a link to a GPU here is at a worker, whose flag decides.
            return _Member(site, Line(connected), process.start(theirs, secret, allows_nccl=True), secret)
        key, address = handshake.shared_key(), format_address(*site.address)
        try:
            with contextlib.ExitStack() as on_error:
                line = Line(socket.create_connection(site.address, self.timeout_s))
                on_error.callback(line.close)
                secret = handshake.greet(line, key)
                on_error.pop_all()
        except handshake.RefusedError as error:
            raise InputError(f"The worker at {address} can't be used: {error}.") from error
        except OSError as error:
            raise WorkerError(
                f"Can't reach a worker at {address}: {error.strerror or error}. "
                f"Start one on that host with `intarsia worker --port {site.address[1]}`."
            ) from error
        line.socket.settimeout(None)
        return _Member(site, line, None, secret)

    def _listen(self, index: int) -> None:
        member = self._members[index]
        masked_key = handshake.masked(self._key, member.secret).hex()
        hello = {"device": member.site.device, "index": index, "masked_key": masked_key}
        try:
            member.control.send({**hello, "timeout_s": self.timeout_s})
            while True:
                message = member.control.receive()
                member.silent_s, member.has_spoken = 0, True
                if "ready" in message:
                    member.facts.set_result(message["ready"])
                elif "refused" in message:
                    self.end(InputError(f"The device {member.site} can't be used: {message['refused']}."))
                elif "broken" in message:
                    self._broken(message["broken"], message["reason"], str(member.site))
        except (OSError, InvalidStateError) as error:
            how = str(error)
            if member.child and not self.error and (status := member.child.wait(BEAT_S)) is not None:
                how = processes.describe(status)
            self._lose(member.site, f"has died or is cut off: {how}")

    def _lose(self, site: Site, how: str) -> None:
        self.end(WorkerError(f"The worker for {site} {how}."))

    def _watch(self) -> None:
        """It counts its own ticks, so that time in which this process was suspended is nobody's fault."""
        while not self._ended.wait(BEAT_S):
            for member in self._members:
                member.silent_s += BEAT_S
                is_patient = self.is_setting_up and (member.has_spoken or member.child is not None)
                limit_s = max(self.timeout_s, _LEAST_SETUP_SILENCE_S * is_patient)
                if member.silent_s > limit_s:
                    self._lose(member.site, f"has stalled: it was silent for {limit_s:g} s")
            self.on_tick()

    def _deliver(self, header: Header, tensors: Named) -> None:
        if header["kind"] != "reply":
            self.on_result(header, tensors)
        elif not self.error:
            with self._lock:
                future = self._asked.pop(header["ticket"])
            with contextlib.suppress(InvalidStateError):
                future.set_result((header, tensors))

    def _broken(self, peer: int, reason: str, reporter: str = "this host") -> None:
        # If a worker has died, its own line says so within a moment, and more clearly.
        if not self._ended.wait(2 * BEAT_S):
            other = "this host" if peer == CALLER else self.sites[peer]
            self.end(WorkerError(f"The link between {reporter} and {other} has failed: {reason}."))

    def _address(self, index: int, seen_from: tuple[str, int] | None) -> Any:
        facts, address = self.facts(index), self.sites[index].address
        return [address[0], facts["port"]] if address and address != seen_from else facts["local_address"]

    def _unreachable(self, dialler: str, index: int, reason: str) -> WorkerError:
        return WorkerError(
            f"{dialler} can't open a channel to {self.sites[index]}: {reason}. The hosts must reach each "
            "other on any port, with no address translation between them."
        )


def _reach(site: Site) -> int:
    return 0 if site.address is None else 1 if is_loopback(site.address[0]) else 2
