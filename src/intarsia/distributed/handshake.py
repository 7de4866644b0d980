"""Both ends of a connection prove that they know a key, which never crosses the wire."""

import contextlib
import contextvars
import hmac
import os
import secrets
import socket
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from intarsia import files
from intarsia.distributed.wire import PROTOCOL, Line
from intarsia.errors import InputError
from intarsia.hardware.sites import is_loopback

KEY_VARIABLE, KEY_FILE_VARIABLE = "INTARSIA_WORKER_KEY", "INTARSIA_WORKER_KEY_FILE"
HOW_TO_SET_A_KEY = (
    f"Set {KEY_VARIABLE}, or {KEY_FILE_VARIABLE}, to the same on both hosts. "
    "`openssl rand -hex 32` makes a key"
)
SECRET_BYTES = 32
# Whoever records a handshake can try keys against it at leisure.
_SHORTEST_KEY = 16
_MOST_BYTES, _MOST_WAITING, _GREETING_S = 1024, 128, 10


class RefusedError(ConnectionError):
    """One end doesn't accept the other. The text says why."""


def shared_key() -> bytes:
    """Empty if there is none."""
    key, path = os.environ.get(KEY_VARIABLE, "").strip(), os.environ.get(KEY_FILE_VARIABLE)
    if key and path:
        raise InputError(f"Both {KEY_VARIABLE} and {KEY_FILE_VARIABLE} are set. Unset one.")
    if path:
        key = files.read_text(Path(path).expanduser()).strip()
    if (key or path) and len(key) < _SHORTEST_KEY:
        raise InputError(
            f"The key in {path or KEY_VARIABLE} has {len(key)} characters, and needs at least "
            f"{_SHORTEST_KEY}. `openssl rand -hex 32` makes one."
        )
    return key.encode(errors="surrogateescape")


def greet(line: Line, key: bytes) -> bytes:
    """The dialling end. Gives a secret that only the two ends know."""
    line.send({"protocol": PROTOCOL, "nonce": (ours := secrets.token_hex(16))})
    challenge = _receive(line)
    if not challenge.get("has_key"):
        if not _is_on_this_host(line):
            raise RefusedError("it asks for no key, so it may be a stranger")
        key = b""
    elif not key:
        raise RefusedError(f"it needs a key. {HOW_TO_SET_A_KEY}")
    nonces = ours, _text(challenge, "nonce")
    line.send({"proof": _sign(key, "caller", nonces).hex()})
    if not _is_proof(_receive(line), _sign(key, "listener", nonces)):
        raise RefusedError("it doesn't know the key, so it may be a stranger")
    return _sign(key, "secret", nonces)


def masked(value: bytes, secret: bytes) -> bytes:
    """Its own inverse. A secret may mask only one value."""
    return bytes(a ^ b for a, b in zip(value, secret, strict=True))


def admit(
    listener: socket.socket,
    key: bytes,
    admitted: Callable[[Line, bytes], None],
    refused: Callable[[str], None] = lambda _: None,
) -> NoReturn:
    """Each caller has a thread, and the one that has waited longest makes room, so strangers block nobody."""
    waiting, lock = deque[Line](), threading.Lock()

    def examine(line: Line, caller: str) -> None:
        try:
            try:
                line.socket.settimeout(_GREETING_S)
                secret = _challenge(line, key)
            finally:
                with lock, contextlib.suppress(ValueError):
                    waiting.remove(line)
        except OSError as error:
            line.close()
            refused(f"{caller}: {error}")
        else:
            admitted(line, secret)

    while True:
        with contextlib.suppress(TimeoutError, ConnectionError):
            connected, address = listener.accept()
            with lock:
                waiting.append(line := Line(connected))
                if len(waiting) > _MOST_WAITING:
                    waiting.popleft().close()
            caller = address[0] if isinstance(address, tuple) else "this host"
            context = contextvars.copy_context()
            threading.Thread(target=context.run, args=(examine, line, caller), daemon=True).start()


def _challenge(line: Line, key: bytes) -> bytes:
    """The caller proves itself first, so that a stranger gets nothing to try keys against."""

    def refuse(reason: str) -> NoReturn:
        line.send({"refused": reason})
        raise RefusedError(reason)

    hello = line.receive(_MOST_BYTES)
    if not isinstance(hello, dict) or hello.get("protocol") != PROTOCOL:
        refuse("it runs another version of Intarsia. Install the same one on both hosts")
    nonces = _text(hello, "nonce"), secrets.token_hex(16)
    line.send({"nonce": nonces[1], "has_key": bool(key)})
    if not _is_proof(line.receive(_MOST_BYTES), _sign(key, "caller", nonces)):
        refuse(f"it has another key. {HOW_TO_SET_A_KEY}")
    line.send({"proof": _sign(key, "listener", nonces).hex()})
    return _sign(key, "secret", nonces)


def _receive(line: Line) -> dict[str, Any]:
    if not isinstance(message := line.receive(_MOST_BYTES), dict):
        raise ConnectionError("the other end sent a malformed message")
    if "refused" in message:
        raise RefusedError(_text(message, "refused"))
    return message


def _text(message: Any, name: str) -> str:
    text = message.get(name) if isinstance(message, dict) else None
    if not (isinstance(text, str) and text.isascii() and text.isprintable()):
        raise ConnectionError("the other end sent a malformed message")
    return text


def _sign(key: bytes, purpose: str, nonces: tuple[str, str]) -> bytes:
    return hmac.digest(key, "\n".join([purpose, *nonces]).encode(), "sha256")


def _is_proof(message: Any, expected: bytes) -> bool:
    return hmac.compare_digest(_text(message, "proof"), expected.hex())


def _is_on_this_host(line: Line) -> bool:
    return line.socket.family == socket.AF_UNIX or is_loopback(line.socket.getpeername()[0])
