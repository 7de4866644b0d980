"""This machine's devices as resources. They are found without torch, which takes seconds to import."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from intarsia.control.contract import Contract
from intarsia.control.refusals import RefusalError
from intarsia.errors import InputError
from intarsia.hardware import cpu

_VISIBLE = "CUDA_VISIBLE_DEVICES"
# What the outermost lease could see, so that a lease inside it can take a second GPU.
_LEASABLE = "INTARSIA_LEASABLE_GPUS"
_NO_GPU_FOUND = 6
_GPU = re.compile(r"^(\d+), (GPU-\S+), ([^,\n]*)(?:, (.*))?$", re.MULTILINE)
_INSTANCE = re.compile(r"^\s+(MIG \S+)\s+Device\s+(\d+): \(UUID: (MIG-\S+)\)", re.MULTILINE)


@dataclass(frozen=True)
class Local:
    model: str
    uuid: str = ""

    @property
    def contract(self) -> Contract:
        facts = {"substrate": "digital", "description": self.model, "attested_by": "the operating system"}
        return Contract.model_validate({"schema_version": 1, "evidence": "E5", **facts})


def is_device(name: str) -> bool:
    return bool(re.fullmatch(r"cpu|cuda:\d+(\.\d+)?", name))


def find(name: str) -> Local:
    return Local(cpu().model) if name == "cpu" else _pick(name, _gpus())


def confine(name: str) -> tuple[Local, dict[str, str]]:
    """The device, and the environment that confines a command to it. It never widens this process's own."""
    if name == "cpu":
        return find(name), {}
    gpus = _gpus()
    device, visible = _pick(name, gpus), _visible(gpus)
    if name not in visible:
        raise InputError(
            f"{name} is hidden by {_VISIBLE}, which leaves {', '.join(visible) or 'no GPU'}. "
            "A lease goes by the numbers in nvidia-smi."
        )
    return device, {_VISIBLE: device.uuid, _LEASABLE: ",".join(gpus[other].uuid for other in visible)}


def _pick(name: str, gpus: Mapping[str, Local]) -> Local:
    if name in gpus:
        return gpus[name]
    message = f"This machine has no {name}. It has: {', '.join(['cpu', *gpus])}."
    if instances := [other for other in gpus if other.startswith(f"{name}.")]:
        message = f"{name} is divided by MIG. Name an instance: {', '.join(instances)}."
    raise RefusalError("RESOURCE_NOT_FOUND", message)


def _gpus() -> dict[str, Local]:
    """By the driver's numbers, which are the same for all users. Under MIG, only instances compute."""
    rows = _GPU.findall(_ask("--query-gpu=index,uuid,name,mig.mode.current", "--format=csv,noheader"))
    cards = re.split("^(?=GPU )", _ask("-L"), flags=re.MULTILINE) if any("Enabled" in r for r in rows) else []
    gpus = {}
    for index, uuid, model, mig in rows:
        if mig != "Enabled":
            gpus[f"cuda:{index}"] = Local(model, uuid)
        for profile, number, instance in _INSTANCE.findall(next((c for c in cards if uuid in c), "")):
            gpus[f"cuda:{index}.{number}"] = Local(f"{model} {profile}", instance)
    return gpus


def _ask(*options: str) -> str:
    try:
        done = subprocess.run(
            ["nvidia-smi", *options], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30
        )
    except FileNotFoundError:
        return ""
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RefusalError("UNAVAILABLE", f"nvidia-smi can't list the GPUs: {error}.") from error
    if done.returncode not in (0, _NO_GPU_FOUND):
        said = " ".join(_GPU.sub("", done.stdout + done.stderr).split())[:300].rstrip(".")
        raise RefusalError(
            "UNAVAILABLE", f"nvidia-smi can't list the GPUs (status {done.returncode}): {said}."
        )
    return done.stdout


def _visible(gpus: Mapping[str, Local]) -> list[str]:
    """As CUDA reads the variable: numbers or the starts of UUIDs, up to the first that names nothing."""
    if (listed := os.environ.get(_VISIBLE)) is None:
        return list(gpus)
    if listed and listed in os.environ.get(_LEASABLE, "").split(","):
        listed = os.environ[_LEASABLE]
    visible: list[str] = []
    for entry in map(str.strip, listed.split(",")):
        if entry.isdecimal():
            _check_order(gpus)
            named = [name for name in gpus if name.partition(".")[0] == f"cuda:{int(entry)}"][:1]
        else:
            named = [name for name, gpu in gpus.items() if entry and gpu.uuid.startswith(entry)]
        if len(named) != 1:
            break
        visible += named
    return visible


def _check_order(gpus: Mapping[str, Local]) -> None:
    """CUDA numbers the fastest card first, and nvidia-smi goes by the bus."""
    if len({gpu.model for gpu in gpus.values()}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise InputError(
            f"{_VISIBLE}={os.environ[_VISIBLE]} may not mean nvidia-smi's numbers, since the GPUs differ. "
            "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, list UUIDs, or unset it."
        )
