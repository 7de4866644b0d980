"""The process behind one device. It takes its cores before it imports torch, which counts them only once."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time

from intarsia.distributed.handshake import masked
from intarsia.distributed.wire import BEAT_S, Line
from intarsia.errors import InputError, summarize
from intarsia.hardware.sites import Site

_GREETING_S = 10
_UNANSWERED_MS = 60_000


def start(control: socket.socket, secret: bytes, allows_nccl: bool) -> "subprocess.Popen[bytes]":
    """Hand a connection to a new process, which ends when that is closed, or when this process ends.

    The `secret` unmasks the crew's key, and goes through a pipe.
    """
    arguments = map(str, (control.fileno(), os.getpid(), int(allows_nccl)))
    reading, writing = os.pipe()
    os.write(writing, secret)
    os.close(writing)
    with control, os.fdopen(reading, "rb") as given:
        return subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", "-m", __name__, *arguments],
            stdin=given,
            stdout=2,
            pass_fds=[control.fileno()],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            # Ctrl-C is for the caller to act on.
            start_new_session=True,
        )


def _main(descriptor: int, parent: int, allows_nccl: int) -> None:
    control = Line(socket.socket(fileno=descriptor))
    control.socket.set_inheritable(False)
    control.socket.settimeout(_GREETING_S)
    hello = control.receive()
    control.socket.settimeout(None)
    if control.socket.family != socket.AF_UNIX:
        # A caller whose host loses power never closes the connection.
        control.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNANSWERED_MS)
    try:
        key = masked(bytes.fromhex(hello["masked_key"]), sys.stdin.buffer.read())
        site = Site.parse(hello["device"])
        _take_cores(site)
        threading.Thread(target=_beat, args=(control, parent), daemon=True).start()
        from intarsia.distributed.device import DeviceServer

        server = DeviceServer(control, site, hello, key, bool(allows_nccl))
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
    with contextlib.suppress(OSError):
        while os.getppid() == parent:
            control.send({"beat": True})
            time.sleep(BEAT_S)
    os._exit(0)


if __name__ == "__main__":
    with contextlib.suppress(OSError):
        _main(*map(int, sys.argv[1:]))
    # Other threads may be inside a runtime, which an orderly exit would tear down under them.
    os._exit(0)
