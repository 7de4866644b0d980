"""The device that a comparison runs on, and the machine around it.

Children find both out. The cells are forked from this process, so a runtime that it imported would count in
their memory, and a GPU's driver that it started would be of no use to them.
"""

import platform
from collections.abc import Sequence
from contextlib import closing
from importlib.metadata import version
from typing import Any

import torch

from intarsia import backends, progress
from intarsia.compare.cells import BASELINE, PLAN, Machine
from intarsia.errors import BackendError
from intarsia.hardware import cpu, find_devices
from intarsia.hardware.accelerators import choose_device, device_key
from intarsia.processes.child import Child, Death
from intarsia.units import plural

_LEAST_WAIT_S = 120


def find_machine(device: str | None, names: Sequence[str], are_named: bool, timeout_s: float) -> Machine:
    """With no `device` it is the accelerator, unless backends were named and none of them runs there."""
    versions = {name: version(name) for name in ("intarsia", "torch", "transformers")}
    versions["python"] = platform.python_version()
    wait_s, device_types = max(timeout_s, _LEAST_WAIT_S), set[str]()
    for name in sorted({name.partition("#")[0] for name in names} - {BASELINE, PLAN}):
        with closing(Child(_describe_backend)) as child:
            found = child.ask(name, wait_s)
        versions[name], types = (f"missing: {found.detail}", []) if isinstance(found, Death) else found
        device_types.update(types)
    with closing(Child(_describe_device)) as child:
        chosen = child.ask(device, wait_s)
    if isinstance(chosen, Death):
        raise BackendError(f"The device's driver failed: {chosen.detail}. --device cpu races without it.")
    threads = torch.get_num_threads()
    title = f"{cpu().model}, {plural(threads, 'thread')}"
    host = cpu().model, threads, cpu().memory_bytes, platform.platform()
    if chosen is None:
        progress.say("Comparing on cpu")
    elif device is None and are_named and device_types and chosen["type"] not in device_types:
        progress.say(f"Comparing on cpu, since the named backends don't run on {chosen['name']}")
    else:
        progress.say(f"Comparing on {chosen['name']}, {chosen['model']}")
        title = f"{chosen['model']} ({chosen['name']}) with {title}"
        return Machine(title, *host, versions | {"device": chosen["key"]}, chosen["name"], chosen["bytes"])
    return Machine(title, *host, versions)


def _describe_backend(name: str) -> tuple[str, Sequence[str]]:
    try:
        backend = backends.find(name)
    except BackendError as error:
        return f"missing: {error}", []
    return backend.version(), [kind for kind in backend.device_types if backend.runs_on(torch.device(kind))]


def _describe_device(name: str | None) -> dict[str, Any] | None:
    """None for the processor."""
    if name == "cpu" or (device := choose_device(name)).type == "cpu":
        return None
    found = next(other for other in find_devices() if other.name == str(device))
    facts = {"name": found.name, "type": device.type, "model": found.model, "bytes": found.memory_bytes}
    return facts | {"key": device_key(device)}
