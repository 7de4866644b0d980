"""Finding the processor and the accelerators."""

import ctypes
import functools
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

# Apple's names for the features that Linux lists.
_APPLE_FEATURES = {"asimd": "neon", "asimddp": "arm.FEAT_DotProd", "i8mm": "arm.FEAT_I8MM"}


@dataclass(frozen=True)
class Device:
    name: str
    model: str
    memory_bytes: int
    cores: int | None = None
    features: frozenset[str] = frozenset()


@functools.cache
def cpu() -> Device:
    """This processor, with the cores that this process may use."""
    facts = _apple_facts() if sys.platform == "darwin" else _cpuinfo()
    model = facts.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in facts:
        # Virtual machines often give generations of processors one name.
        model += f" (family {facts['cpu family']}, model {facts.get('model')})"
    elif "CPU part" in facts:
        # Linux has only numbers for an Arm core.
        model += f" (implementer {facts.get('CPU implementer')}, part {facts['CPU part']})"
    return Device(
        name="cpu",
        model=model,
        memory_bytes=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        features=frozenset(facts.get("flags", facts.get("Features", "")).split()),
    )


def find_devices() -> list[Device]:
    """The processor, then each accelerator that PyTorch can use."""
    import torch

    devices = [cpu()]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        module = torch.get_device_module(accelerator)
        for index in range(torch.accelerator.device_count()):
            name = f"{accelerator.type}:{index}"
            if hasattr(module, "get_device_properties"):
                properties = module.get_device_properties(index)
                devices.append(Device(name, properties.name, properties.total_memory))
            else:
                devices.append(Device(name, accelerator.type, module.recommended_max_memory()))
    return devices


def _cpuinfo() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    first_core = path.read_text().split("\n\n")[0] if path.exists() else ""
    rows = (line.partition(":") for line in first_core.splitlines())
    return {key.strip(): value.strip() for key, _, value in rows}


def _apple_facts() -> dict[str, str]:
    """Under the keys of /proc/cpuinfo."""
    features = [name for name, apples in _APPLE_FEATURES.items() if any(_sysctl(f"hw.optional.{apples}"))]
    model = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
    return {"model name": model, "Features": " ".join(features)}


def _sysctl(name: str) -> bytes:
    """Empty if there is no such value."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if failed else value.raw[: size.value]
