"""Moving tensors' bytes in one direction: through shared memory on one host, and a socket or NCCL across."""

import contextlib
import ctypes
import math
import mmap
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from intarsia.runtime.workers.wire import Line

_SHARED_BYTES = 2**23
# A time limit applies to each chunk, so that a large tensor on a slow link is not taken for a stall.
_CHUNK_BYTES = 2**20


class Carrier(Protocol):
    """Its tensors are contiguous, and on its `device`. The header arrives before them, on the line."""

    device: torch.device

    def send(self, header: Any, parts: Sequence[torch.Tensor]) -> None: ...

    def receive_into(self, parts: Sequence[torch.Tensor]) -> None: ...


class SharedMemory:
    """A buffer with no name, which the system frees however the two processes end."""

    device = torch.device("cpu")

    def __init__(self, line: Line, sends: bool) -> None:
        if sends:
            descriptor = os.memfd_create("intarsia")
            os.ftruncate(descriptor, _SHARED_BYTES)
            socket.send_fds(line.socket, [b"."], [descriptor])
        else:
            _, (descriptor,), *_ = socket.recv_fds(line.socket, 1, 1)
        self._buffer = (ctypes.c_char * _SHARED_BYTES).from_buffer(mmap.mmap(descriptor, _SHARED_BYTES))
        os.close(descriptor)
        self._line, self._is_in_use = line, False

    def send(self, header: Any, parts: Sequence[torch.Tensor]) -> None:
        for number, load in enumerate(self._loads(parts)):
            if self._is_in_use:
                self._line.await_nudge()
            for shared, own, nbytes in load:
                ctypes.memmove(shared, own, nbytes)
            if number:
                self._line.nudge()
            else:
                self._line.send(header)
            self._is_in_use = True

    def receive_into(self, parts: Sequence[torch.Tensor]) -> None:
        for number, load in enumerate(self._loads(parts)):
            if number:
                self._line.await_nudge()
            for shared, own, nbytes in load:
                ctypes.memmove(own, shared, nbytes)
            self._line.nudge()

    def _loads(self, parts: Sequence[torch.Tensor]) -> list[list[tuple[int, int, int]]]:
        """Each filling of the buffer, as stretches: an address in it, one in a tensor, and their length."""
        loads: list[list[tuple[int, int, int]]] = [[]]
        used = 0
        for part in parts:
            address, left = part.data_ptr(), part.nbytes
            while left:
                if used == _SHARED_BYTES:
                    loads.append([])
                    used = 0
                nbytes = min(left, _SHARED_BYTES - used)
                loads[-1].append((ctypes.addressof(self._buffer) + used, address, nbytes))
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
        self._store, rank = _LineStore(line), int(not sends)
        groups: Any = dist
        self._group = groups.ProcessGroupNCCL(self._store, rank, 2)
        # A group may connect on first use, and its store needs the line to itself.
        self._move([torch.zeros(1, dtype=torch.uint8, device=device)], sends)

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


class _LineStore(dist.Store):
    """Where two ranks meet. torch's own store would listen on every interface."""

    def __init__(self, line: Line) -> None:
        super().__init__()
        self._line = line
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else bytes(value)
        self._line.send([key, self._values[key].hex()])

    def get(self, key: str) -> bytes:
        while key not in self._values:
            theirs, value = self._line.receive()
            self._values[theirs] = bytes.fromhex(value)
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)
