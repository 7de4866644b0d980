"""Machines other than x86 Linux with gcc, as far as this one can stand in for them."""

import ctypes
import json
import sys
from pathlib import Path

import pytest
import torch
from helpers import in_process, mlp, python

import intarsia
from intarsia import cli, control
from intarsia.errors import InputError
from intarsia.hardware import devices

# This process has no compiler on its path, and once its libraries are imported, nothing that macOS lacks.
LIKE_MACOS = """
import mmap, numpy, os, signal, sys, time, torch
import intarsia
from intarsia import cli, hardware

def is_ours(frame):
    return frame and (frame.f_globals.get("__name__", "").startswith("intarsia") or is_ours(frame.f_back))

def hide(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")) and is_ours(sys._getframe()):
        raise FileNotFoundError(2, "No such file", arguments[0])
    if event == "ctypes.dlsym" and arguments[1] in ("prctl", "mallopt", "malloc_trim", "memfd_create"):
        raise AttributeError(arguments[1])
    if event == "os.fork":
        raise OSError("a fork of a process that has used Apple's frameworks may crash")

def stat(path, real=os.stat, **options):
    return real("/absent" if str(path).startswith(("/proc/", "/sys/")) else path, **options)

hardware.cpu()
sys.addaudithook(hide)
os.stat = stat
for module, names in {
    os: "sched_getaffinity sched_setaffinity O_TMPFILE O_PATH O_DIRECT fdatasync posix_fadvise",
    mmap: "MADV_HUGEPAGE MAP_POPULATE",
    time: "CLOCK_BOOTTIME",
    signal: "sigtimedwait sigwaitinfo",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules["tempfile"]._O_TMPFILE_WORKS = False

torch.set_grad_enabled(False)
folder = sys.argv[1]
model, x = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU()).eval(), torch.randn(64, 256)
fast = intarsia.optimize(model, (x,), backends=["native"], tolerance=1e-5, budget_s=1)
fast.save(f"{folder}/m.intarsia")
torch.testing.assert_close(intarsia.load(f"{folder}/m.intarsia")(x), model(x), atol=1e-4, rtol=0)
assert {piece.backend for piece in fast.plan.pieces} == {"native"}
numpy.save(f"{folder}/x.npy", x.numpy())
cli.app(["run", f"{folder}/m.intarsia", f"{folder}/x.npy", "--json"], standalone_mode=False)
"""


def test_the_main_job_needs_no_compiler_and_nothing_that_only_linux_has(tmp_path):
    done = python("-W", "error::UserWarning:__main__", "-c", LIKE_MACOS, tmp_path, PATH=str(tmp_path), CC="")
    assert done.returncode == 0, done.stderr
    assert "error" not in json.loads(done.stdout)


def test_without_a_compiler_for_cpp_inductor_drops_out_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(intarsia.IntarsiaError, match=r"inductor can't run here.*Install g\+\+"):
        intarsia.optimize(mlp(), (torch.randn(2, 16),), backends=["inductor"])


@pytest.mark.parametrize(
    "arguments",
    [
        "evolve {file}",
        "finetune model {file} -o {folder}/out",
        "worker",
        "lease cpu --state {folder}/state -- true",
        "control status --state {folder}/state",
        "predictor --devices cpu,cores:0",
    ],
)
def test_a_command_for_linux_refuses_elsewhere_and_writes_nothing(arguments, tmp_path, monkeypatch):
    (file := tmp_path / "problem.py").touch()
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(InputError, match=r"needs Linux, since .* this is macOS"):
        in_process(*arguments.format(file=file, folder=tmp_path).split())
    assert list(tmp_path.iterdir()) == [file]


def test_so_do_splits_and_leases_in_python(tmp_path, monkeypatch):
    optimize, connect = intarsia.optimize, control.connect
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(InputError, match="several devices needs Linux"):
        optimize(mlp(), (torch.randn(2, 16),), devices=["cores:0", "cores:1"])
    with pytest.raises(InputError, match="Leasing a device needs Linux"):
        connect(state=tmp_path)


def test_windows_is_told_to_use_wsl_or_an_export(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(InputError, match=r"WSL.*x86_64-windows"):
        intarsia.__getattr__("load")
    with pytest.raises(InputError, match="WSL"):
        cli.app(["devices"], standalone_mode=False)


def test_an_arm_core_is_named_and_has_its_features(monkeypatch):
    core = "processor\t: 0\nFeatures\t: fp asimd asimddp\nCPU implementer\t: 0x41\nCPU part\t: 0xd0c\n\n"
    monkeypatch.setattr(Path, "read_text", lambda _: core * 2)
    found = devices.cpu.__wrapped__()
    assert found.features == {"fp", "asimd", "asimddp"} and "implementer 0x41, part 0xd0c" in found.model


def test_apples_features_go_by_linuxs_names(monkeypatch):
    values = {
        b"machdep.cpu.brand_string": b"Apple M1\0",
        b"hw.optional.neon": (1).to_bytes(4, "little"),
        b"hw.optional.arm.FEAT_DotProd": (1).to_bytes(4, "little"),
        b"hw.optional.arm.FEAT_I8MM": bytes(4),
    }

    def sysctlbyname(name, value, size, *_):
        value.raw, size._obj.value = values[name], len(values[name])
        return 0

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(ctypes.CDLL, "sysctlbyname", staticmethod(sysctlbyname), raising=False)
    found = devices.cpu.__wrapped__()
    assert (found.model, found.features) == ("Apple M1", {"asimd", "asimddp"})
