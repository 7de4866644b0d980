"""`intarsia worker`: start a process for each device that a caller on another host asks for."""

import signal
import threading
from collections.abc import Callable
from typing import NoReturn

from intarsia import processes, progress
from intarsia.distributed import handshake, process
from intarsia.distributed.wire import Line
from intarsia.errors import InputError
from intarsia.hardware.sites import format_address, is_loopback, listen_on

MOST_DEVICES = 64


def serve(host: str, port: int, trusted_network: bool, ready: Callable[[str], None]) -> NoReturn:
    key = handshake.shared_key()
    if not is_loopback(host) and not key:
        raise InputError(
            f"On {host}, a worker needs a key, or anyone who can reach it could run models on this machine. "
            f"{handshake.HOW_TO_SET_A_KEY}."
        )
    listener = listen_on(host, port)
    listener.settimeout(1)
    ready(format_address(*listener.getsockname()[:2]))
    children: list[processes.Process] = []
    lock = threading.Lock()

    def start(line: Line, secret: bytes) -> None:
        with lock, line.socket:
            caller = line.socket.getpeername()[0]
            children[:] = [child for child in children if child.status() is None]
            if len(children) >= MOST_DEVICES:
                progress.say(f"Refusing {caller}, since {MOST_DEVICES} devices are running")
                return
            progress.say(f"Starting a device for {caller}")
            children.append(child := process.start(line.socket, secret, trusted_network))
        child.wait()

    try:
        handshake.admit(listener, key, start, lambda why: progress.say(f"Refusing {why}"))
    finally:
        for child in children:
            child.signal(signal.SIGKILL)
