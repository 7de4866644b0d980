"""Moving tensors' bytes in one direction: through shared memory on one host, and a socket or NCCL across."""

import contextlib
import ctypes
import math
import socket
import struct
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from intarsia.distributed.buffers import Buffer, Stretch
from intarsia.distributed.wire import Line

# A time limit applies to each chunk, so that a large tensor on a slow link is not taken for a stall.
_CHUNK_BYTES = 2**20


class Carrier(Protocol):
    """Its tensors are contiguous, and on its `device`. The header arrives before them, on the line."""

    device: torch.device

    def send(self, header: Any, parts: Sequence[torch.Tensor]) -> None: ...

    def receive_into(self, parts: Sequence[torch.Tensor]) -> None: ...


class SharedMemory:
    """Through one buffer, which the two ends fill and empty in turn."""

    def __init__(self, line: Line, buffer: Buffer) -> None:
        self._line, self._buffer, self.device, self._is_in_use = line, buffer, buffer.device, False

    def send(self, header: Any, parts: Sequence[torch.Tensor]) -> None:
        for number, load in enumerate(self._loads(parts)):
            if self._is_in_use:
                self._line.await_nudge()
            self._buffer.copy(load)
            if number:
                self._line.nudge()
            else:
                self._line.send(header)
            self._is_in_use = True

    def receive_into(self, parts: Sequence[torch.Tensor]) -> None:
        for number, load in enumerate(self._loads(parts)):
            if number:
                self._line.await_nudge()
            self._buffer.copy([(private, shared, nbytes) for shared, private, nbytes in load])
            self._line.nudge()

    def _loads(self, parts: Sequence[torch.Tensor]) -> list[list[Stretch]]:
        """The copies that make each filling of the buffer."""
        loads: list[list[Stretch]] = [[]]
        used = 0
        for part in parts:
            address, left = part.data_ptr(), part.nbytes
            while left:
                if used == self._buffer.nbytes:
                    loads.append([])
                    used = 0
                nbytes = min(left, self._buffer.nbytes - used)
                loads[-1].append((self._buffer.address + used, address, nbytes))
                used, address, left = used + nbytes, address + nbytes, left - nbytes
        return loads


class Stream:
    """On the line itself, whose ends have proved themselves. Gloo would listen on a port open to anyone."""

    device = torch.device("cpu")

    def __init__(self, line: Line, timeout_s: float) -> None:
        self._line, self._timeout_s = line, timeout_s

    def send(self, header: Any, parts: Sequence[torch.Tensor]) -> None:
        with self._limited(socket.SO_SNDTIMEO):
            self._line.send(header)
            for chunk in self._chunks(parts):
                self._line.socket.sendall(chunk, socket.MSG_NOSIGNAL)

    def receive_into(self, parts: Sequence[torch.Tensor]) -> None:
        with self._limited(socket.SO_RCVTIMEO):
            for chunk in self._chunks(parts):
                filled = 0
                while filled < len(chunk):
                    if not (count := self._line.socket.recv_into(chunk[filled:], 0, socket.MSG_WAITALL)):
                        raise ConnectionError("the connection was closed")
                    filled += count

    @contextlib.contextmanager
    def _limited(self, option: int) -> Iterator[None]:
        """The system's limit. With Python's, each packet would take a turn of the GIL."""
        seconds = math.ceil(min(self._timeout_s, 2**31))
        self._line.socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))
        try:
            yield
        except BlockingIOError:
            raise ConnectionError(f"nothing moved for {seconds} s") from None
        self._line.socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, 0))

    def _chunks(self, parts: Sequence[torch.Tensor]) -> Iterator[memoryview]:
        for part in parts:
            for start in range(0, part.nbytes, _CHUNK_BYTES):
                kind = ctypes.c_char * min(_CHUNK_BYTES, part.nbytes - start)
                yield memoryview(kind.from_address(part.data_ptr() + start)).cast("B")


class Nccl:
    """A process group of two GPUs, apart from any that the user has. Its ports take no key."""

    def __init__(self, line: Line, sends: bool, device: torch.device, timeout_s: float) -> None:
        self._line, self.device, self._timeout = line, device, timedelta(seconds=timeout_s)
        self._store, rank = LineStore(line), int(not sends)
        groups: Any = dist
        self._group = groups.ProcessGroupNCCL(self._store, rank, 2)
        # A group may connect on first use, and its store needs the line to itself.
        self._move([torch.zeros(1, dtype=torch.uint8, device=device)], sends)
        self._store.hang_up()

    def send(self, header: Any, parts: Sequence[torch.Tensor]) -> None:
        self._line.send(header)
        self._move(parts, sends=True)

    def receive_into(self, parts: Sequence[torch.Tensor]) -> None:
        self._move(parts, sends=False)

    def _move(self, parts: Sequence[torch.Tensor], sends: bool) -> None:
        start, peer = (self._group.send, 1) if sends else (self._group.recv, 0)
        flat = [part.as_strided((part.numel(),), (1,)).view(torch.uint8) for part in parts if part.numel()]
        chunks = [chunk for part in flat for chunk in part.split(_CHUNK_BYTES)]
        for work in [start([chunk], peer, 0) for chunk in chunks]:
            work.wait(self._timeout)


class LineStore(dist.Store):
    """Where two ranks meet. torch's own store would listen on every interface."""

    def __init__(self, line: Line) -> None:
        super().__init__()
        self._line: Line | None = line
        self._values: dict[str, bytes] = {}

    def hang_up(self) -> None:
        """The line now carries headers, and what a group's watchdog sets on a failure must stay off it."""
        self._line = None

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else bytes(value)
        if line := self._line:
            line.send([key, self._values[key].hex()])

    def get(self, key: str) -> bytes:
        while key not in self._values and (line := self._line):
            theirs, value = line.receive()
            self._values[theirs] = bytes.fromhex(value)
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        """NCCL's monitor polls this from a thread of its own, which must not read the line."""
        return all(key in self._values for key in keys)
