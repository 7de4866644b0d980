"""Memory that two processes on one host share: the host's own, or a GPU's. The system frees it with them."""

import ctypes
import mmap
import os
import socket
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import torch

from intarsia.distributed.wire import Line

Stretch: TypeAlias = tuple[int, int, int]
"""The address to copy to, the one to copy from, and the bytes."""
_CLOSE_ON_EXEC = 1
_LAZY_ENABLE_PEER_ACCESS = 1


class Buffer(Protocol):
    """The sending end makes it, and the other opens it."""

    device: torch.device
    address: int
    nbytes: int

    def copy(self, stretches: Sequence[Stretch]) -> None:
        """Returns once the bytes have arrived."""


class HostBuffer:
    device, nbytes = torch.device("cpu"), 2**23

    def __init__(self, line: Line, sends: bool) -> None:
        if sends:
            # Some builds of Python, such as conda's, lack os.memfd_create.
            descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"intarsia", _CLOSE_ON_EXEC)
            if descriptor < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            os.ftruncate(descriptor, self.nbytes)
            socket.send_fds(line.socket, [b"."], [descriptor])
        else:
            _, (descriptor,), *_ = socket.recv_fds(line.socket, 1, 1)
        self._bytes = (ctypes.c_char * self.nbytes).from_buffer(mmap.mmap(descriptor, self.nbytes))
        self.address = ctypes.addressof(self._bytes)
        os.close(descriptor)

    def copy(self, stretches: Sequence[Stretch]) -> None:
        for stretch in stretches:
            ctypes.memmove(*stretch)


class DriverError(RuntimeError):
    pass


class _Handle(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 64),)


class GpuBuffer:
    """On the sender's card, from which the receiver's copies. If they can't, both ends raise `DriverError`.

    NCCL would open ports for this. PyTorch's own sharing leaves a file behind when a process is killed.
    """

    nbytes = 2**25

    def __init__(self, line: Line, sends: bool, device: torch.device) -> None:
        self.device, self._context = device, ctypes.c_void_p()
        address, handle = ctypes.c_void_p(), _Handle()
        if not sends:
            handle = _Handle.from_buffer_copy(bytes.fromhex(_granted(line)))
        try:
            self._start_driver()
            if sends:
                self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(self.nbytes))
                self._call("cuIpcGetMemHandle", ctypes.byref(handle), address)
            else:
                self._call("cuIpcOpenMemHandle_v2", ctypes.byref(address), handle, _LAZY_ENABLE_PEER_ACCESS)
        except DriverError as error:
            line.send({"refused": str(error)})
            self._free(address)
            raise
        line.send({"handle": bytes(handle).hex()})
        if sends:
            try:
                _granted(line)
            except DriverError:
                self._free(address)
                raise
        self.address = address.value or 0

    def copy(self, stretches: Sequence[Stretch]) -> None:
        stream = torch.cuda.current_stream(self.device)
        self._call("cuCtxSetCurrent", self._context)
        handle = ctypes.c_void_p(stream.cuda_stream)
        for target, source, nbytes in stretches:
            pointers = ctypes.c_void_p(target), ctypes.c_void_p(source)
            self._call("cuMemcpyAsync", *pointers, ctypes.c_size_t(nbytes), handle)
        stream.synchronize()

    def _start_driver(self) -> None:
        """With the context that PyTorch uses too."""
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise DriverError("a peer copy needs NVIDIA's driver") from None
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(card := ctypes.c_int()), self.device.index)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), card)
        self._call("cuCtxSetCurrent", self._context)

    def _free(self, address: ctypes.c_void_p) -> None:
        if address:
            self._call("cuMemFree_v2", address)

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            self._driver.cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
            raise DriverError(f"{function} fails: {text.value.decode() if text.value else status}")


def _granted(line: Line) -> str:
    if "refused" in (answer := line.receive()):
        raise DriverError(answer["refused"])
    return answer["handle"]
