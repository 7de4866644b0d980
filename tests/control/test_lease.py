"""`intarsia lease`, with real commands and real signals."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import command, eventually, has_ended, in_process
from labs import Lab

from intarsia.control import connect

LEASE = [sys.executable, "-m", "intarsia", "lease"]
# A command that ignores polite requests, with a child that has left its session.
STUBBORN = "trap '' TERM; setsid sleep 1000 & echo $PPID $$ $!; wait"
WITHOUT_THE_LOCK = f"""exec {sys.executable} -c '
import os, subprocess
child = subprocess.Popen(["sleep", "1000"], close_fds=True)
print(os.getppid(), os.getpid(), child.pid, flush=True)
child.wait()'"""


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("INTARSIA_STATE_DIR", str(tmp_path / "state"))


@contextlib.contextmanager
def holding(script, *flags):
    """The holder, and the numbers on its command's first line."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*LEASE, "cpu", *flags, "--", "sh", "-c", script], process_group=0, **pipes
    ) as holder:
        try:
            yield holder, [int(word) for word in holder.stdout.readline().split()]
        finally:
            holder.kill()


def successor_finds_none_of(pids):
    gone = " && ".join(f"! grep -qs '^State:.[RSDT]' /proc/{pid}/status" for pid in pids)
    return command("lease", "cpu", "--wait", "--", "sh", "-c", gone).returncode == 0


def cpu():
    return in_process("control", "status")["resources"][0]


def test_the_command_keeps_its_arguments_streams_and_status():
    script = 'cat; echo "$1"; exit 7'
    done = subprocess.run(
        [*LEASE, "cpu", "--", "sh", "-c", script, "-", "$(a) --json"], input=b"in ", capture_output=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (7, b"in $(a) --json\n", b"")
    done = command("lease", "cpu", "--json", "--", "sh", "-c", "echo noise; kill -9 $$")
    assert done.returncode == json.loads(done.stdout)["exit_status"] == 137


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["cuda:99", "--", "true"], "has no cuda:99"),
        (["cpuu", "--", "true", "--json"], "Did you mean 'cpu'?"),
        (["\udcff", "--", "true"], "There is no resource"),
        (["cpu", "--", __file__], "not executable"),
        (["cpu", "--", "no-such-program"], "no such program"),
        (["cpu", "--", *LEASE, "cpu", "--wait", "--", "true"], "would wait for itself"),
    ],
)
def test_bad_input_is_explained(arguments, text):
    done = command("lease", *arguments)
    assert (done.returncode, done.stdout) == (2, "") and text in done.stderr


PLAIN_GPUS = "echo '0, GPU-aa, L4, [N/A]'; echo '1, GPU-bb, L4, [N/A]'"
DIVIDED_GPUS = """if [ "$1" = -L ]; then cat <<END
GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aa)
  MIG 3g.20gb     Device  0: (UUID: MIG-a0)
  MIG 1g.5gb      Device  1: (UUID: MIG-a1)
GPU 1: NVIDIA L4 (UUID: GPU-bb)
END
else echo '0, GPU-aa, NVIDIA A100-SXM4-40GB, Enabled'; echo '1, GPU-bb, NVIDIA L4, [N/A]'; fi"""


@pytest.fixture
def lease_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for variable in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(variable, raising=False)

    def lease(listing, name, visible=None, inside=()):
        (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{listing}\n")
        tool.chmod(0o755)
        environment = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
        return command("lease", name, "--", *inside, "printenv", "CUDA_VISIBLE_DEVICES", **environment)

    return lease


@pytest.mark.parametrize(
    ("listing", "name", "visible", "uuid"),
    [
        (PLAIN_GPUS, "cuda:1", None, "GPU-bb"),
        (PLAIN_GPUS, "cuda:1", "1", "GPU-bb"),
        (PLAIN_GPUS, "cuda:0", "GPU-b,GPU-a", "GPU-aa"),
        (DIVIDED_GPUS, "cuda:0.1", None, "MIG-a1"),
        (DIVIDED_GPUS, "cuda:0.1", "MIG-a1", "MIG-a1"),
        (DIVIDED_GPUS, "cuda:1", None, "GPU-bb"),
    ],
)
def test_a_gpu_is_found_and_the_command_confined_to_it(lease_gpu, listing, name, visible, uuid):
    assert lease_gpu(listing, name, visible).stdout == f"{uuid}\n"


@pytest.mark.parametrize(
    ("listing", "visible", "message"),
    [
        (PLAIN_GPUS, "1", "hidden by CUDA_VISIBLE_DEVICES, which leaves cuda:1"),
        (PLAIN_GPUS, "", "leaves no GPU"),
        (PLAIN_GPUS, "1,-1,0", "leaves cuda:1."),
        ("echo '0, GPU-aa, T4, [N/A]'; echo '1, GPU-bb, L4, [N/A]'", "0", "CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        (DIVIDED_GPUS, None, "Name an instance: cuda:0.0, cuda:0.1"),
        ("echo 'Driver/library version mismatch'; exit 18", None, "(status 18): Driver/library version"),
        (f"{PLAIN_GPUS}; echo 'GPU is lost' >&2; exit 15", None, "(status 15): GPU is lost."),
        ("echo 'No devices were found'; exit 6", None, "has no cuda:0. It has: cpu."),
    ],
)
def test_a_gpu_that_is_hidden_divided_or_broken_is_not_leased(lease_gpu, listing, visible, message):
    done = lease_gpu(listing, "cuda:0", visible)
    assert done.returncode and not done.stdout and message in done.stderr


def test_a_lease_inside_another_may_take_what_the_outer_could_see(lease_gpu):
    inner = [*LEASE, "cuda:1", "--"]
    assert lease_gpu(PLAIN_GPUS, "cuda:0", inside=inner).stdout == "GPU-bb\n"
    assert "hidden" in lease_gpu(PLAIN_GPUS, "cuda:0", "0", inside=inner).stderr


def test_commands_that_start_together_take_turns(tmp_path):
    script = f"cd {tmp_path} && mkdir mine && sleep 0.1 && rmdir mine"
    holders = [subprocess.Popen([*LEASE, "cpu", "--wait", "--", "sh", "-c", script]) for _ in range(6)]
    assert [holder.wait() for holder in holders] == [0] * 6


def test_the_lease_is_renewed_and_a_signal_is_passed_on():
    with holding("trap 'exit 5' TERM; sleep 3.5; echo; sleep 1000 & wait", "--ttl", "3") as (holder, _):
        busy = command("lease", "cpu", "--", "true")
        assert busy.returncode == 1 and "RESOURCE_BUSY" in busy.stderr
        holder.terminate()
        assert holder.wait() == 5 and cpu()["state"] == "READY"


@pytest.mark.parametrize("victim", ["holder", "group", "keeper"])
def test_a_kill_leaves_nothing_behind(victim):
    with holding(STUBBORN, "--ttl", "4") as (holder, (keeper, *pids)):
        os.kill({"holder": holder.pid, "group": -holder.pid, "keeper": keeper}[victim], signal.SIGKILL)
        assert successor_finds_none_of(pids)


@pytest.mark.parametrize("script", [STUBBORN, WITHOUT_THE_LOCK])
def test_what_survives_both_holder_and_keeper_blocks_the_resource(script):
    with holding(script, "--ttl", "2") as (holder, (keeper, _, orphan)):
        holder.send_signal(signal.SIGSTOP)
        os.kill(keeper, signal.SIGKILL)
        eventually(lambda: cpu()["state"] == "READY")
        assert "still used by a command" in cpu()["reason"]
        assert "still used by a command" in command("lease", "cpu", "--", "true").stderr
        os.kill(orphan, signal.SIGKILL)
        assert successor_finds_none_of([orphan])


def test_a_paused_holder_loses_its_command_before_the_next_starts():
    with holding(STUBBORN, "--ttl", "3") as (holder, (_, *pids)):
        holder.send_signal(signal.SIGSTOP)
        assert successor_finds_none_of(pids)
        holder.send_signal(signal.SIGCONT)
        assert holder.wait() == 1 and "ran out, so the command was stopped" in holder.stderr.read()


def test_an_operator_revokes_a_lease():
    with holding(STUBBORN, "--ttl", "4") as (holder, (_, *pids)):
        assert command("control", "reconcile", "cpu").returncode == 1
        in_process("control", "reconcile", "cpu", "--revoke")
        assert holder.wait() == 1 and "was revoked" in holder.stderr.read() and all(map(has_ended, pids))


def test_the_command_reads_the_terminal_and_gets_ctrl_c_once():
    script = """
import signal, time
count = []
signal.signal(signal.SIGINT, lambda *_: count.append(1))
print("got", input(), flush=True)
while not count:
    time.sleep(0.01)
time.sleep(0.5)
exit(10 + len(count))
"""
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", *LEASE, "cpu", "--", sys.executable, "-c", script],
        stdin=theirs,
        stdout=subprocess.PIPE,
    ) as holder:
        os.write(ours, b"this\n")
        assert holder.stdout.readline() == b"got this\n"
        os.write(ours, b"\x03")
        assert holder.wait() == 11


def test_a_hang_up_reaches_the_command():
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", *LEASE, "cpu", "--", "sh", "-c", "echo; exec sleep 30"],
        stdin=theirs,
        stdout=subprocess.PIPE,
    ) as holder:
        holder.stdout.readline()
        os.close(ours)
        assert holder.wait() == 128 + signal.SIGHUP


def test_an_adapter_that_the_command_started_is_left_to_other_servers(tmp_path):
    lab = Lab(tmp_path)
    serve = f"from intarsia import control; c = control.connect(config={str(lab.config)!r}); input('\\n')"
    with subprocess.Popen(
        [*LEASE, "cpu", "--", sys.executable, "-c", serve], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        with connect(config=lab.config) as client, client.reserve("bench") as lease:
            lab.set("wait")
            run = client.call("invoke", lease_id=lease.lease_id, operation="heat", input=[0, 0], wait=False)
            holder.communicate(b"\n")
            lab.set("wait", False)
            eventually(lambda: client.call("get_run", run_id=run["run_id"])["status"] == "completed")


def test_a_group_shares_all_of_a_state_that_it_can_write(tmp_path):
    (state := tmp_path / "state").mkdir()
    state.chmod(0o770)
    command("lease", "cpu", "--", "true")
    assert {path.stat().st_mode & 0o067 for path in Path(state).rglob("*")} == {0o060}
