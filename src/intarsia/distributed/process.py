"""The process behind one device. It takes its cores before it imports torch, which counts them only once."""

import contextlib
import os
import socket
import threading
import time
from typing import Any

from intarsia import processes
from intarsia.distributed.handshake import masked
from intarsia.distributed.wire import BEAT_S, Line
from intarsia.errors import InputError, summarize
from intarsia.hardware.sites import Site

_GREETING_S = 10
_UNANSWERED_MS = 60_000


def start(control: socket.socket, secret: bytes, allows_nccl: bool) -> processes.Process:
    """Hand a connection to a new process, which ends when that is closed, or when this process ends.

    The `secret` unmasks the crew's key, and goes through a pipe.
    """
    arguments = [control.fileno(), os.getpid(), secret.hex(), allows_nccl]
    with control:
        return processes.start_python(f"{__name__}:_main", arguments, descriptors=[control.fileno()])


def _main(*arguments: Any) -> None:
    with contextlib.suppress(OSError):
        _serve(*arguments)
    # Other threads may be inside a runtime, which an orderly exit would tear down under them.
    os._exit(0)


def _serve(descriptor: int, parent: int, secret: str, allows_nccl: bool) -> None:
    control = Line(socket.socket(fileno=descriptor))
    control.socket.set_inheritable(False)
    control.socket.settimeout(_GREETING_S)
    hello = control.receive()
    control.socket.settimeout(None)
    if control.socket.family != socket.AF_UNIX:
        # A caller whose host loses power never closes the connection.
        control.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNANSWERED_MS)
    try:
        key = masked(bytes.fromhex(hello["masked_key"]), bytes.fromhex(secret))
        site = Site.parse(hello["device"])
        _take_cores(site)
        threading.Thread(target=_beat, args=(control, parent), daemon=True).start()
        from intarsia.distributed.device import DeviceServer

        server = DeviceServer(control, site, hello, key, allows_nccl)
    except Exception as error:
        control.send({"refused": summarize(error)})
    else:
        server.serve()


def _take_cores(site: Site) -> None:
    if site.cores:
        allowed = os.sched_getaffinity(0)
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, site.cores)
        if os.sched_getaffinity(0) != set(site.cores):
            raise InputError(f"the cores that it may use are {', '.join(map(str, sorted(allowed)))}")
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(len(site.cores))


def _beat(control: Line, parent: int) -> None:
    """Not `end_with_parent`, since a worker outlives the thread that started it."""
    with contextlib.suppress(OSError):
        while os.getppid() == parent:
            control.send({"beat": True})
            time.sleep(BEAT_S)
    os._exit(0)
