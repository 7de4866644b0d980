"""Starting, watching and ending children, with real processes and real signals."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import eventually, has_ended

from intarsia import processes
from intarsia.errors import InputError
from intarsia.processes.child import Child, Death, Fresh, answering, run_isolated

HANDLERS = """
import ctypes, os, subprocess, sys

def make(greeting):
    def handle(request):
        match request:
            case "facts":
                print("noise", flush=True)
                return {"greeting": greeting, "input": sys.stdin.read(), "environment": dict(os.environ)}
            case "start":
                return subprocess.Popen(["sleep", "1000"]).pid
            case "hang":
                ctypes.PyDLL(None).sleep(1000)  # It holds the GIL.
            case "raise":
                raise KeyError("lost")
            case int():
                os.kill(os.getpid(), request)
        sys.exit(3)
    return handle
"""


@pytest.fixture(params=["fork", "fresh"])
def handler(request, tmp_path, monkeypatch):
    """The code that makes it. Only `sys.path` leads to its module."""
    (tmp_path / "handlers.py").write_text(HANDLERS)
    monkeypatch.syspath_prepend(tmp_path)
    is_fork = request.param == "fork"
    return "__import__('handlers').make('hello')" if is_fork else "Fresh('handlers:make', ['hello'])"


@pytest.fixture
def child(handler):
    with contextlib.closing(Child(eval(handler))) as started:
        yield started


def test_an_error_is_raised_and_the_child_goes_on(child):
    with pytest.raises(InputError, match="KeyError: 'lost'"):
        child.ask("raise", 120)
    assert child.ask("facts", 120)["greeting"] == "hello"


@pytest.mark.parametrize(
    ("message", "death"),
    [
        ("exit", Death("crash", "exited with status 3", 3)),
        (signal.SIGKILL, Death("crash", "killed by SIGKILL", -9)),
        (40, Death("crash", "killed by signal 40", -40)),
    ],
)
def test_a_death_is_an_answer(child, message, death):
    assert child.ask(message, 120) == death


def test_a_child_that_hangs_is_ended_with_what_it_started(child):
    grandchild = child.ask("start", 120)
    assert child.ask("hang", 0.05) == Death("hang", "no answer within 0.05 s")
    child.close()
    assert not Path(f"/proc/{child.pid}").exists() and has_ended(grandchild)


def test_a_child_keeps_off_its_parents_streams_and_does_not_outlive_it(handler, tmp_path):
    script = f"""
import json, os
from intarsia.processes.child import Child, Fresh
print("once")
child = Child({handler})
print(json.dumps([child.pid, child.ask("facts", 120)["input"], input()]), flush=True)
child.ask("hang", 0.2)
os.kill(os.getpid(), 9)
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        input="typed\n",
        capture_output=True,
        text=True,
        timeout=120,
    )
    first, second = done.stdout.splitlines()
    pid, *inputs = json.loads(second)
    assert (first, inputs, done.stderr) == ("once", ["", "typed"], "noise\n") and has_ended(pid)


@pytest.mark.parametrize("handler", ["fresh"], indirect=True)
def test_a_new_interpreter_gets_only_its_environment_and_shows_no_argument(handler, monkeypatch):
    monkeypatch.setenv("UNRELATED", "1")
    secret = "long secret " * 20_000
    with contextlib.closing(Child(Fresh("handlers:make", [secret], {"GIVEN": "1"}))) as child:
        facts = child.ask("facts", 120)
        assert "secret" not in Path(f"/proc/{child.pid}/cmdline").read_text()
    assert facts["greeting"] == secret and facts["environment"].keys() & {"GIVEN", "UNRELATED"} == {"GIVEN"}


def test_jobs_share_a_child_until_one_ends_it():
    first, second, death, last = run_isolated(lambda job: os._exit(4) if job == 2 else os.getpid(), 4, 120)
    assert first == second != last and death.status == 4


def test_only_the_children_that_have_answered_are_given():
    with contextlib.closing(Child(time.sleep)) as slow, contextlib.closing(Child(time.sleep)) as quick:
        slow.tell(1000)
        assert not answering([slow, quick], -1)
        quick.tell(0)
        assert answering([slow, quick], 120) == [quick]


def test_a_started_command_outlives_its_parent_and_is_stopped_even_while_paused(tmp_path):
    def state():
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]

    command = ["sh", "-c", "trap 'touch asked; exit' TERM; kill -STOP $$; sleep 1000"]
    with contextlib.closing(Child(lambda _: processes.start(command, folder=tmp_path).pid)) as parent:
        pid = parent.ask(None, 120)
    eventually(lambda: state() == "T")
    processes.stop(-pid, is_overdue=False)
    assert has_ended(pid) and (tmp_path / "asked").exists()


def test_a_wait_runs_out_and_leaves_the_process_running():
    process = processes.start(["sleep", "1000"])
    assert process.wait(0.01) is None
    process.end()
    assert process.status() == -signal.SIGKILL
