"""One process's channels to its peers. Each has a thread, so transfers overlap with compute."""

import contextlib
import ctypes
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from intarsia.distributed import handshake
from intarsia.distributed.buffers import DriverError, GpuBuffer, HostBuffer
from intarsia.distributed.carriers import Carrier, Nccl, SharedMemory, Stream
from intarsia.distributed.wire import Line
from intarsia.errors import summarize
from intarsia.graph.codec import decode_dtype

CALLER = -1
Header: TypeAlias = dict[str, Any]
Named: TypeAlias = Mapping[str, torch.Tensor]


class Switchboard:
    """Messages to one peer arrive in order. `deliver` and `broken` are called on the channels' threads."""

    def __init__(
        self,
        index: int,
        key: bytes,
        timeout_s: float,
        device: torch.device,
        deliver: Callable[[Header, Named], None],
        broken: Callable[[int, str], None],
    ) -> None:
        self._index, self._key, self._timeout_s, self._device = index, key, timeout_s, device
        self._deliver, self._broken = deliver, broken
        self._outboxes: dict[int, queue.SimpleQueue[tuple[Header, Named] | None]] = {}
        self._lines: list[Line] = []
        self._threads: list[threading.Thread] = []
        self._echoes = threading.Semaphore(0)

    def listen(self, host: str | None) -> Any:
        """The address for `dial`. With no host, it can be reached only on this one."""
        family = socket.AF_UNIX if host is None else socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.socket(family)
        listener.bind(f"\0intarsia-{secrets.token_hex(8)}" if host is None else (host, 0))
        listener.listen()
        arguments = listener, self._key, self._accept
        threading.Thread(target=handshake.admit, args=arguments, daemon=True).start()
        return listener.getsockname().decode() if host is None else listener.getsockname()[1]

    def dial(self, peer: int, address: Any, is_direct: bool) -> str:
        """A direct channel joins two GPUs. If it must pass through host memory after all, this says why."""
        detour = ""
        for sends in (True, False):
            if isinstance(address, str):
                connected = socket.socket(socket.AF_UNIX)
                connected.connect(address)
            else:
                connected = socket.create_connection(tuple(address), self._timeout_s)
            line = Line(connected)
            handshake.greet(line, self._key)
            line.send({"peer": self._index, "sends": sends, "is_direct": is_direct})
            # The answer comes first, so that a carrier's own greeting is never read as part of this one.
            line.receive()
            detour = self._open(line, peer, sends, is_direct) or detour
        return detour

    def send(self, peer: int, header: Header, tensors: Named | None = None) -> None:
        """Tensors on this process's own device must be finished. Those on another are waited for."""
        for device in {x.device for x in (tensors or {}).values() if not x.is_cpu} - {self._device}:
            torch.accelerator.synchronize(device)
        self._outboxes.setdefault(peer, queue.SimpleQueue()).put((header, tensors or {}))

    def echo(self, peer: int, nbytes: int, repeats: int) -> list[float]:
        """The milliseconds until a peer has answered a message of this size, for each of several."""
        payload, times = {"payload": torch.ones(nbytes, dtype=torch.uint8, device=self._device)}, []
        finish_queued_work(self._device)
        for _ in range(repeats):
            started = time.perf_counter()
            self.send(peer, {"kind": "ping"}, payload)
            if not self._echoes.acquire(timeout=4 * self._timeout_s):
                raise ConnectionError(f"{nbytes} bytes did not arrive in {4 * self._timeout_s:g} s")
            times.append((time.perf_counter() - started) * 1e3)
        return times

    def close(self) -> None:
        for outbox in self._outboxes.values():
            outbox.put(None)
        for line in self._lines:
            line.close()
        # A thread that came back from PyTorch while Python was leaving would abort the process.
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(self._timeout_s + 1)

    def _accept(self, line: Line, _: bytes) -> None:
        try:
            line.socket.settimeout(self._timeout_s)
            hello = line.receive()
            line.send(None)
            self._open(line, hello["peer"], not hello["sends"], hello["is_direct"])
        except (OSError, RuntimeError):
            line.close()

    def _carrier(self, line: Line, sends: bool, is_direct: bool) -> Carrier:
        if line.socket.family == socket.AF_UNIX:
            buffer = GpuBuffer(line, sends, self._device) if is_direct else HostBuffer(line, sends)
            return SharedMemory(line, buffer)
        if is_direct:
            return Nccl(line, sends, self._device, self._timeout_s)
        return Stream(line, self._timeout_s)

    def _open(self, line: Line, peer: int, sends: bool, is_direct: bool) -> str:
        self._lines.append(line)
        try:
            carrier, detour = self._carrier(line, sends, is_direct), ""
        except DriverError as error:
            carrier, detour = self._carrier(line, sends, is_direct=False), str(error)
        line.socket.settimeout(None)
        outbox = self._outboxes.setdefault(peer, queue.SimpleQueue())

        def carry() -> None:
            try:
                with contextlib.nullcontext() if self._device.type == "cpu" else torch.Stream(self._device):
                    while sends and (message := outbox.get()):
                        self._send_one(carrier, *message)
                    while not sends:
                        self._receive_one(carrier, peer, line.receive())
            except Exception as error:
                self._broken(peer, summarize(error))

        self._threads.append(threading.Thread(target=carry, name=f"intarsia-channel-{peer}", daemon=True))
        self._threads[-1].start()
        return detour

    def _send_one(self, carrier: Carrier, header: Header, tensors: Named) -> None:
        kinds = {name: [str(x.dtype).removeprefix("torch."), x.shape] for name, x in tensors.items()}
        carrier.send({**header, "tensors": kinds}, [_plain(x, carrier.device) for x in tensors.values()])
        finish_queued_work(self._device)

    def _receive_one(self, carrier: Carrier, peer: int, header: Header) -> None:
        tensors = {
            name: torch.empty(shape, dtype=decode_dtype(dtype), device=carrier.device)
            for name, (dtype, shape) in header["tensors"].items()
        }
        carrier.receive_into(list(tensors.values()))
        if carrier.device != self._device:
            tensors = {name: tensor.to(self._device) for name, tensor in tensors.items()}
        finish_queued_work(self._device)
        if header["kind"] == "ping":
            self.send(peer, {"kind": "echo"})
        elif header["kind"] == "echo":
            self._echoes.release()
        else:
            self._deliver(header, tensors)


def finish_queued_work(device: torch.device) -> None:
    """Wait for this thread's stream, after which any other may use its tensors."""
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()


def _plain(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """With its values lying in memory as they read. Each operator that is spared saves a turn of the GIL."""
    if tensor.device == device and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().to(device).resolve_conj().resolve_neg().contiguous()


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """In host memory, and on one thread. PyTorch's would wake its pool to spin on the workers' cores."""
    if not tensor.is_cpu:
        return tensor.detach().cpu()
    source, copy = _plain(tensor, tensor.device), torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    ctypes.memmove(copy.data_ptr(), source.data_ptr(), copy.nbytes)
    return copy
