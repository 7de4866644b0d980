"""An adapter's process. It answers all servers of a state, and ends once they have gone and it is idle.

Messages are lines of JSON on a Unix socket in the resource's folder.
"""

import contextlib
import fcntl
import inspect
import json
import os
import pkgutil
import runpy
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from intarsia.control.adapters import Adapter
from intarsia.control.adapters.gate import Gate
from intarsia.errors import InputError, suggest, summarize

ENTRY_POINTS = "intarsia.adapters"
_BUILT_IN = {
    "chemical-twin": "intarsia.control.adapters.twins:Chemical",
    "wetware-twin": "intarsia.control.adapters.twins:Wetware",
    "solid-state-twin": "intarsia.control.adapters.twins:SolidState",
    "cortical-labs": "intarsia.control.adapters.cortical:Cortical",
}
_FIRST_CALLER_S = 30


@contextlib.contextmanager
def address_in(folder: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, and the folder's may have more."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)


def main(folder: str, name: str, options: dict[str, Any], digest: str) -> None:
    home = Path(folder)
    os.umask(~home.stat().st_mode & 0o777)
    with (home / "adapter.lock").open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        try:
            (home / "adapter").mkdir(exist_ok=True)
            gate = Gate(_make(name, home / "adapter", options), home, digest)
        except Exception as error:
            traceback.print_exc()
            sys.exit(summarize(error))
        with contextlib.closing(gate.adapter):
            serve(gate, home)


def serve(gate: Gate, folder: Path) -> None:
    callers, counting, ending = set[socket.socket](), threading.Lock(), threading.Event()

    def answer(caller: socket.socket) -> None:
        try:
            with contextlib.suppress(ConnectionError), caller, caller.makefile("rb") as lines:
                for line in lines:
                    caller.sendall(json.dumps(gate.handle(json.loads(line))).encode() + b"\n")
        finally:
            with counting:
                callers.remove(caller)
                if not callers:
                    ending.set()
                    listener.shutdown(socket.SHUT_RDWR)

    (folder / "socket").unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        with address_in(folder) as address:
            listener.bind(address)
        listener.listen(1024)
        listener.settimeout(_FIRST_CALLER_S)
        threads: list[threading.Thread] = []
        with contextlib.suppress(OSError):
            while True:
                caller, _ = listener.accept()
                listener.settimeout(None)
                with counting:
                    if ending.is_set():
                        # It would keep alive a process that nobody else can reach, or replace.
                        caller.close()
                        break
                    callers.add(caller)
                threads = list(filter(threading.Thread.is_alive, threads))
                threads.append(thread := threading.Thread(target=answer, args=(caller,)))
                thread.start()
        for thread in threads:
            thread.join()


def _make(name: str, folder: Path, options: dict[str, Any]) -> Adapter:
    kind = _find(name)
    try:
        inspect.signature(kind).bind(folder, **options)
    except TypeError as error:
        known = ", ".join(list(inspect.signature(kind).parameters)[1:]) or "none"
        raise InputError(f"The options of {name} don't fit: {error}. It takes: {known}.") from None
    return kind(folder, **options)


def _find(name: str) -> Any:
    if name.endswith(".py"):
        raise InputError(f"Name the adapter's class too, as in {name}:Class.")
    file, _, attribute = name.rpartition(":")
    if name in _BUILT_IN:
        kind = pkgutil.resolve_name(_BUILT_IN[name])
    elif file.endswith(".py"):
        sys.path.insert(0, str(Path(file).parent))
        if (kind := runpy.run_path(file).get(attribute)) is None:
            raise InputError(f"{file} defines no {attribute!r}.")
    else:
        from importlib.metadata import entry_points

        if name not in (installed := entry_points(group=ENTRY_POINTS)).names:
            raise InputError(f"There is no adapter {name!r}. {suggest(name, {*_BUILT_IN, *installed.names})}")
        kind = installed[name].load()
    if not (isinstance(kind, type) and issubclass(kind, Adapter)):
        raise InputError(f"{name} is not a subclass of intarsia.control.Adapter.")
    return kind
