"""Clients that leave the cores to the server. Requests are built before a run, and answers read after it."""

import base64
import bisect
import http.client
import io
import json
import re
import select
import socket
import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

HOST, PATIENCE_S = "127.0.0.1", 120
FIRST_TOKEN = re.compile(rb'"content": ?"[^"]')
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)")


def post(path: str, body: object, length: int | None = None) -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data


def embedding_request(model: str, text: str) -> bytes:
    return post("/v1/embeddings", {"model": model, "input": text, "encoding_format": "base64"})


def chat_request(model: str, prompt: str, tokens: int, streams: bool = True) -> bytes:
    body = {"model": model, "messages": [{"role": "user", "content": prompt}]}
    stream = {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
    return post("/v1/chat/completions", body | {"max_tokens": tokens, "temperature": 0} | stream)


class Reply:
    """The bytes of a response as they come, with their times."""

    def __init__(self) -> None:
        self.raw, self.closes = bytearray(), False
        self._began, self._ends, self._times = time.perf_counter(), [], []
        self._head, self._length = -1, None

    def feed(self, data: bytes) -> bool:
        """Whether it is whole now."""
        self._times.append(time.perf_counter())
        self.raw += data
        self._ends.append(len(self.raw))
        if self._head < 0:
            if (end := self.raw.find(b"\r\n\r\n")) < 0:
                return False
            self._head, head = end + 4, self.raw[:end].lower()
            self.closes = b"\r\nconnection: close" in head or head.startswith(b"http/1.0")
            if length := _LENGTH.search(head):
                self._length = self._head + int(length[1])
        return self.raw.endswith(b"\r\n0\r\n\r\n") if self._length is None else len(self.raw) >= self._length

    @property
    def status(self) -> int:
        return int(self.raw[9:12])

    @property
    def seconds(self) -> float:
        return self._times[-1] - self._began

    @property
    def first_token_s(self) -> float:
        return self._times[self._first_token()] - self._began

    @property
    def longest_pause_s(self) -> float:
        return float(np.diff(self._times[self._first_token() :]).max(initial=0))

    def _first_token(self) -> int:
        found = FIRST_TOKEN.search(self.raw)
        return bisect.bisect_left(self._ends, found.end() if found else len(self.raw))

    def body(self) -> bytes:
        response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(self.raw)))
        response.begin()
        return response.read()

    def _good_body(self) -> bytes:
        if self.status != 200:
            raise ValueError(f"status {self.status}: {self.body()[:200]!r}")
        return self.body()

    def embedding(self) -> np.ndarray:
        (item,) = json.loads(self._good_body())["data"]
        found = item["embedding"]
        return np.frombuffer(base64.b64decode(found), "<f4") if isinstance(found, str) else np.array(found)

    def chat(self) -> tuple[str, dict[str, Any]]:
        """The text and the usage."""
        if not (body := self._good_body()).startswith(b"data:"):
            whole = json.loads(body)
            return whole["choices"][0]["message"]["content"], whole["usage"]
        *lines, last = (line[5:].strip() for line in body.splitlines() if line.startswith(b"data:"))
        events = list(map(json.loads, lines))
        if last != b"[DONE]" or any("error" in event for event in events):
            raise ValueError(f"a broken stream: {body[-200:]!r}")
        pieces = (choice["delta"].get("content") or "" for event in events for choice in event["choices"])
        return "".join(pieces), events[-1]["usage"]


class Run(NamedTuple):
    """The processor time of the clients and of unrelated processes, over the time that passed."""

    replies: list[Reply]
    seconds: float
    cores: float
    others: float = 0


def closed_loop(port: int, requests: Sequence[bytes], clients: int) -> Run:
    """Each client keeps its connection, and sends the next request as soon as it has its answer."""
    sockets: dict[int, socket.socket] = {}
    reading: dict[int, Reply] = {}
    replies: list[Reply] = []

    def connect() -> int:
        made = socket.create_connection((HOST, port))
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sockets[made.fileno()] = made
        poll.register(made, select.EPOLLIN)
        return made.fileno()

    def send(client: int) -> None:
        request, reading[client] = requests[len(replies)], Reply()
        replies.append(reading[client])
        sockets[client].sendall(request)

    with select.epoll() as poll:
        try:
            first = [connect() for _ in range(min(clients, len(requests)))]
            began, used = time.perf_counter(), time.process_time()
            for client in first:
                send(client)
            while reading:
                if not (ready := poll.poll(PATIENCE_S)):
                    raise TimeoutError(f"no answer in {PATIENCE_S} s")
                for client, _ in ready:
                    if not (data := sockets[client].recv(1 << 16)):
                        raise ConnectionError("the server closed a connection before its answer ended")
                    if reading[client].feed(data):
                        closes, goes_on = reading.pop(client).closes, len(replies) < len(requests)
                        if closes or not goes_on:
                            sockets.pop(client).close()
                        if goes_on:
                            send(connect() if closes else client)
            seconds = time.perf_counter() - began
            return Run(replies, seconds, (time.process_time() - used) / seconds)
        finally:
            for each in sockets.values():
                each.close()


def relative_errors(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
