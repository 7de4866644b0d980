"""JSON messages over a socket. Nothing that is received is ever unpickled or evaluated."""

import contextlib
import json
import socket
import threading
from typing import Any

PROTOCOL = 3
BEAT_S = 0.25
_MAGIC = b"inta"
_MOST_BYTES = 2**26


class Line:
    """Raises `ConnectionError` when the other end has gone, or doesn't speak this protocol."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket, self._sending = connected, threading.Lock()
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: Any) -> None:
        body = json.dumps(message, separators=(",", ":")).encode()
        with self._sending:
            self.socket.sendall(_MAGIC + len(body).to_bytes(4, "big") + body, socket.MSG_NOSIGNAL)

    def receive(self, most_bytes: int = _MOST_BYTES) -> Any:
        head = self._read(8)
        if not head.startswith(_MAGIC) or (size := int.from_bytes(head[4:], "big")) > most_bytes:
            raise ConnectionError("the other end doesn't speak Intarsia's protocol")
        try:
            return json.loads(self._read(size))
        except (ValueError, RecursionError) as error:
            raise ConnectionError("the other end sent a malformed message") from error

    def nudge(self) -> None:
        """The least that can be said, for when the other end knows what comes next."""
        self.socket.sendall(b".", socket.MSG_NOSIGNAL)

    def await_nudge(self) -> None:
        self._read(1)

    def close(self) -> None:
        """Also wakes a thread that waits to receive."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (part := self.socket.recv(min(size - len(data), 2**20))):
                raise ConnectionError("the connection was closed")
            data += part
        return data
