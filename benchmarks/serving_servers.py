"""Servers in processes of their own, on loopback, and the search for a peer's best settings."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from serving_clients import HOST, PATIENCE_S, Run, closed_loop

OURS = "intarsia"
_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
_HEALTH = f"GET /health HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode()
# Idle thread pools spin for up to this long.
_SPINNING_S = 0.25
# A peer's setting must win by more than chance would give it.
_CLEAR_GAIN = 1.02
# Other processes may take this much of a core. Beside more, llama-server's threads can run ten times slower.
_BUSY_CORES, _TRIES = 0.15, 4
_BUSY = "Other processes keep the cores busy, which would give a peer poor settings. Run this again later."
Figures = dict[str, Any]


class Server(NamedTuple):
    process: subprocess.Popen
    port: int

    def load(self, requests: Sequence[bytes], clients: int) -> Run:
        before = self._others_seconds()
        run = closed_loop(self.port, requests, clients)
        others = max(0, self._others_seconds() - before) / run.seconds
        time.sleep(_SPINNING_S)
        return run._replace(others=others)

    def wait_until_alone(self) -> None:
        for _ in range(2 * PATIENCE_S):
            before = self._others_seconds()
            time.sleep(0.5)
            if self._others_seconds() - before < 0.5 * _BUSY_CORES:
                return
        sys.exit(_BUSY)

    def _others_seconds(self) -> float:
        """A clock of the processor time that neither the server nor the clients take."""
        user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
        own = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (user + nice + system - sum(map(int, own))) / os.sysconf("SC_CLK_TCK") - time.process_time()

    def resident_mib(self) -> float:
        pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20

    def open_files(self) -> int:
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))


@contextmanager
def _running(command: Sequence[object], variables: dict[str, str], **streams: Any) -> Iterator[Any]:
    environment = os.environ | _NO_TELEMETRY | variables
    with subprocess.Popen(list(map(str, command)), env=environment, **streams) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()


@contextmanager
def ours(*models: object) -> Iterator[Server]:
    command = [sys.executable, "-m", "intarsia", "serve", *models, "--port", 0, "--json"]
    with _running(command, {}, stdout=subprocess.PIPE) as process:
        line = process.stdout.readline()
        if "url" not in (said := json.loads(line or "{}")):
            sys.exit(f"`intarsia serve` didn't start: {said}")
        yield Server(process, urlsplit(said["url"]).port)


class Peer(NamedTuple):
    """Each of `choices` lists settings that exclude each other: flags, or a variable as in NAME=value."""

    command: Sequence[object]
    choices: Sequence[Sequence[str]]
    log: Path

    @contextmanager
    def serving(self, settings: Sequence[str]) -> Iterator[Server]:
        with socket.create_server((HOST, 0)) as free:
            port = free.getsockname()[1]
        words = " ".join(settings).split()
        variables = dict(word.split("=") for word in words if "=" in word)
        command = [*self.command, *(x for x in words if "=" not in x), "--host", HOST, "--port", port]
        with self.log.open("w") as log, _running(command, variables, stdout=log, stderr=log) as process:
            deadline = time.monotonic() + PATIENCE_S
            while not _is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise OSError(f"it didn't start. See {self.log}")
                time.sleep(0.05)
            yield Server(process, port)

    def tune(self, trial: Callable[[Server, int], Figures]) -> Figures:
        """The figures of the settings with the most `per_second`, changing one at a time from the first."""

        def tried(settings: list[str]) -> Figures:
            with self.serving(settings) as server:
                for number in range(_TRIES):
                    server.wait_until_alone()
                    figures = trial(server, number) | {"settings": settings}
                    if figures["others_cores"] < _BUSY_CORES:
                        break
                else:
                    sys.exit(_BUSY)
            print(f"{self.log.stem}: {figures['per_second']:.0f}/s with", *settings, file=sys.stderr)
            return figures

        best = tried([first for first, *_ in self.choices])
        for place, (_, *others) in enumerate(self.choices):
            for other in others:
                found = tried([other if at == place else x for at, x in enumerate(best["settings"])])
                if found["per_second"] > _CLEAR_GAIN * best["per_second"]:
                    best = found
        return best


def _is_healthy(port: int) -> bool:
    try:
        return closed_loop(port, [_HEALTH], 1).replies[0].status == 200
    except ConnectionError:
        return False


def llama_server(program: Path, file: Path, flags: str, choices: Sequence[Sequence[str]]) -> Peer:
    """Its own threads for HTTP, and the clients, may want a core that OpenMP's threads would spin on."""
    cores = len(os.sched_getaffinity(0))
    threads = [f"-t {cores}", f"-t {cores} OMP_WAIT_POLICY=passive", f"-t {max(1, cores - 1)}"]
    command = [program, "-m", file, "--offline", "--no-ui", "--verbosity", 1, *flags.split()]
    return Peer(command, [threads, ["-fa on", "-fa off"], *choices], file.with_suffix(".log"))


def described_use(figures: Figures) -> str:
    busy = f", while OTHER processes took {figures['others_cores']:.0%}"
    return f"clients at {figures['clients_cores']:.1%} of a core" + busy * (
        figures["others_cores"] >= _BUSY_CORES
    )
