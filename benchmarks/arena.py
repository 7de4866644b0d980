"""Contenders in processes of their own, which take turns."""

import multiprocessing
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from unittest import mock

from intarsia.timing import Race, alternate, take_turn

SOURCE = Path(__file__).resolve().parents[1] / "src"
# Idle thread pools spin for up to this long.
_SPINNING_S = 0.25
Prepare = Callable[[], tuple[Callable[[], object] | None, dict[str, Any]]]
"""Runs in the contender's process. It gives the call to time, if there is one, and facts to report."""


class Arena:
    """With no `turn_s`, a turn is one call, which returns times of its own."""

    def __init__(self, turn_s: float | None) -> None:
        self.facts: dict[str, dict[str, Any]] = {}
        self.failures: dict[str, str] = {}
        self._turn_s, self._pipes, self._processes = turn_s, {}, []

    def __enter__(self) -> "Arena":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.terminate()

    def enter(self, name: str, prepare: Prepare, python: str = sys.executable, source: Path = SOURCE) -> None:
        """`python` may be that of another environment, and `source` that of another checkout of Intarsia."""
        self._finish(name, self._start(name, prepare, python, source))

    def enter_together(self, contenders: dict[str, Prepare]) -> None:
        """For those that measure nothing while they are built, and so can share the cores."""
        building: dict[Connection, str] = {}
        waiting = list(contenders.items())
        while waiting or building:
            while waiting and len(building) < len(os.sched_getaffinity(0)):
                name, prepare = waiting.pop()
                building[self._start(name, prepare, sys.executable, SOURCE)] = name
            for pipe in wait(building):
                self._finish(building.pop(pipe), pipe)

    def _start(self, name: str, prepare: Prepare, python: str, source: Path) -> Connection:
        print(f"building {name}", file=sys.stderr)
        context = multiprocessing.get_context("spawn")
        context.set_executable(python)
        pipe, theirs = context.Pipe()
        self._processes.append(context.Process(target=_serve, args=(prepare, self._turn_s, theirs)))
        # The child takes this process's search path.
        theirs_only = subprocess.check_output(
            [python, "-I", "-c", "import sys; print(*sys.path, sep='\\n')"], text=True
        )
        rest = sys.path if python == sys.executable else theirs_only.splitlines()
        with mock.patch.object(sys, "path", [str(source.with_name("benchmarks")), str(source), *rest]):
            self._processes[-1].start()
        theirs.close()
        return pipe

    def _finish(self, name: str, pipe: Connection) -> None:
        try:
            reply = pipe.recv()
        except EOFError:
            reply = "its process died"
        if isinstance(reply, str):
            self.failures[name] = reply
        else:
            self._pipes[name], self.facts[name] = pipe, reply

    def race(self, rounds: int) -> Race:
        if not self._pipes:
            sys.exit(f"Every contender failed: {self.failures}")
        return alternate({name: partial(_ask, pipe) for name, pipe in self._pipes.items()}, rounds)


class ForkedArena(Arena):
    """Its contenders inherit this process's imports. So this process must not have started any threads."""

    def _start(self, name: str, prepare: Prepare, python: str, source: Path) -> Connection:
        context = multiprocessing.get_context("fork")
        pipe, theirs = context.Pipe()
        self._processes.append(context.Process(target=_serve, args=(prepare, self._turn_s, theirs)))
        self._processes[-1].start()
        theirs.close()
        return pipe


def _serve(prepare: Prepare, turn_s: float | None, pipe: Connection) -> None:
    import torch

    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    torch.set_grad_enabled(False)
    try:
        call, facts = prepare()
    except Exception as failure:
        traceback.print_exc()
        pipe.send(f"{type(failure).__name__}: {' '.join(str(failure).split())[:200]}")
        return
    pipe.send(facts)
    while call and pipe.recv():
        if turn_s is None:
            times = call()
            time.sleep(_SPINNING_S)
        pipe.send(times if turn_s is None else take_turn(call, turn_s))


def _ask(pipe: Connection) -> float:
    pipe.send(True)
    return pipe.recv()
