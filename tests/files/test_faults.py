"""Ctrl-C, a kill, a full disk and a shared cache leave no broken file and no stray process."""

import contextlib
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch
from helpers import assert_same, eventually, mlp, python

import intarsia
from intarsia.files.leftovers import scratch_folder

SOURCE = """
import torch
def build():
    torch.manual_seed(0)
    layers = torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 16)
    return torch.nn.Sequential(*layers).eval(), (torch.randn(1, 16),)
"""
WRITER = """
import os, pathlib, sys
from intarsia import files
with files.atomic_path(pathlib.Path(sys.argv[1])) as scratch:
    scratch.write_text(sys.argv[2])
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def start(tmp_path):
    """Starts `optimize` on an empty cache. `survivors` finds its descendants by their environment."""
    (tmp_path / "model.py").write_text(SOURCE)
    (tmp_path / "out").mkdir()
    mark = uuid.uuid4().hex
    environment = os.environ | {"INTARSIA_CACHE_DIR": str(tmp_path / "cache"), "MARK": mark}

    def survivors():
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if mark.encode() in path.read_bytes():
                    yield int(path.parent.name)

    def start(name):
        given = ["optimize", "model.py:build", "-o", f"out/{name}", "--backends", "native", "--budget", "5"]
        return subprocess.Popen(
            [sys.executable, "-m", "intarsia", *given],
            cwd=tmp_path,
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    yield start
    eventually(lambda: not list(survivors()), 60)


def test_interrupted_runs_leave_a_cache_that_two_more_can_share(start, tmp_path):
    def unfinished():
        return list((tmp_path / "cache").rglob(".unfinished*"))

    def is_compiling(run):
        children = Path(f"/proc/{run.pid}/task/{run.pid}/children")
        return list((tmp_path / "cache").glob("*/kernels/*.so.lock")) and children.read_text()

    (old := tmp_path / "out/a.intarsia").write_text("old")
    for stop, status in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        with start("a.intarsia") as run:
            eventually(lambda: is_compiling(run))
            os.killpg(run.pid, stop)
            assert "Traceback" not in run.communicate()[1] and run.returncode == status
        assert list(old.parent.iterdir()) == [old] and old.read_text() == "old"

    for run in [start("a.intarsia"), start("b.intarsia")]:
        errors = run.communicate()[1]
        assert run.returncode == 0, errors
    assert not unfinished()
    model, x = mlp(), torch.ones(3, 16)
    for name in ("a.intarsia", "b.intarsia"):
        assert_same(intarsia.load(tmp_path / "out" / name)(x), model(x))


def test_a_killed_writers_file_is_cleared_away_and_a_live_ones_is_not(tmp_path):
    @contextlib.contextmanager
    def writing(text):
        command = [sys.executable, "-c", WRITER, tmp_path / "file", text]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            yield writer

    def contents():
        return sorted(path.read_text() for path in tmp_path.iterdir())

    with writing("live"):
        with writing("killed") as killed:
            killed.kill()
        assert contents() == ["killed", "live"]
        with writing("next"):
            pass
        assert contents() == ["live", "next"]
    assert contents() == ["live"]


def test_a_killed_runs_scratch_folder_is_cleared_away_and_a_live_ones_is_not(tmp_path):
    script = """
import os, pathlib, sys
from intarsia.files.leftovers import scratch_folder
with scratch_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "weights").write_text("")
    os.kill(os.getpid(), int(sys.argv[2]))
"""
    with scratch_folder(tmp_path) as live:
        assert python("-c", script, tmp_path, "9").returncode == -signal.SIGKILL
        assert len(list(tmp_path.iterdir())) == 2
        assert python("-c", script, tmp_path, "0").returncode == 0
        assert list(tmp_path.iterdir()) == [live]
    assert not list(tmp_path.iterdir())


def test_a_full_disk_keeps_the_old_artifact(tmp_path):
    (path := tmp_path / "m.intarsia").write_text("old")
    script = """
import resource, sys, intarsia
loaded = intarsia.load(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
try:
    loaded.save(sys.argv[2])
except intarsia.IntarsiaError as error:
    print(error)
    sys.exit(error.exit_status)
"""
    done = python("-c", script, Path(__file__).parents[1] / "data/version_1.intarsia", path)
    assert done.returncode == 1 and "Can't write" in done.stdout, done.stderr
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
