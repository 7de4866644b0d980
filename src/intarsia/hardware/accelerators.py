"""Choosing the device that work runs on, and setting how exactly it multiplies."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from intarsia.errors import CapacityError, InputError, suggest
from intarsia.hardware.devices import find_devices

_SWITCHES: Any = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)  # type: ignore[attr-defined]
_switching = threading.RLock()


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, with its number. By default it is the accelerator, if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    wanted = str(name or accelerator or "cpu").strip().lower()
    wanted = "cpu" if wanted == "cpu:0" else wanted
    if accelerator and wanted in (accelerator.type, "gpu"):
        wanted = f"{accelerator.type}:{torch.accelerator.current_device_index()}"
    if wanted not in (present := [device.name for device in find_devices()]):
        raise InputError(f"PyTorch finds no device {str(name)!r} here. {suggest(wanted, present)}")
    return torch.device(wanted)


def model_of(device: torch.device) -> str:
    """Such as `NVIDIA H100 80GB HBM3`, or the processor's name."""
    name = str(choose_device(device))
    return next(present.model for present in find_devices() if present.name == name)


def describe_device(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else f"{device} ({model_of(device)})"


@contextlib.contextmanager
def explaining_out_of_memory(device: torch.device, fix: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise CapacityError(f"{describe_device(device)} ran out of memory. {fix}") from error


@functools.cache
def device_key(device: torch.device) -> str:
    """For cache keys: changes with the card, its driver and PyTorch's libraries for it."""
    facts = [model_of(device), str(torch.__version__)]
    if device.type == "cuda":
        facts += [str(torch.backends.cudnn.version()), _driver_version()]
    return ", ".join(facts)


def _driver_version() -> str:
    paths = (Path("/sys/module", module, "version") for module in ("nvidia", "amdgpu"))
    return "".join(path.read_text().strip() for path in paths if path.exists())


@contextlib.contextmanager
def fp32_products(device: torch.device, tf32: bool = False) -> Iterator[None]:
    """Within this block fp32 is true fp32, or TF32 if that is asked for. cuDNN's own default is TF32.

    PyTorch's switches are for the whole process, so such blocks take turns.
    """
    if device.type != "cuda":
        yield
        return
    with _switching:
        before = [switch.fp32_precision for switch in _SWITCHES]
        matmul = _older_switch(torch.get_float32_matmul_precision, "highest")
        cudnn = _older_switch(torch._C._get_cudnn_allow_tf32, True)
        try:
            # PyTorch has an older and a newer set of switches, and raises if the two disagree.
            torch.backends.cuda.matmul.allow_tf32 = tf32
            torch._C._set_cudnn_allow_tf32(tf32)
            for switch in _SWITCHES:
                switch.fp32_precision = "tf32" if tf32 else "ieee"
            yield
        finally:
            torch.backends.cuda.matmul.allow_tf32 = matmul != "highest"
            if matmul == "medium":
                torch.set_float32_matmul_precision(matmul)
            torch._C._set_cudnn_allow_tf32(cudnn)
            for switch, precision in zip(_SWITCHES, before, strict=True):
                switch.fp32_precision = precision


def _older_switch(read: Callable[[], Any], default: Any) -> Any:
    try:
        return read()
    except RuntimeError:  # The user has set the newer ones.
        return default
