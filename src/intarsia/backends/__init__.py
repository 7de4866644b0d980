"""Backends, found through a lazy table and the entry-point group `intarsia.backends`."""

import functools
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points

import torch

from intarsia.backends.base import Backend
from intarsia.backends.exported import export_region
from intarsia.errors import BackendError, summarize

__all__ = ["Backend", "export_region"]

FALLBACK = "eager"
"""The backend that runs every node, and so takes those that others refuse."""

EVOLVED = "evolved"
"""It has kernels only for what `intarsia evolve` was run on, so it joins only where one of them fits."""

SIMULATED = ("pim",)
"""These stand for hardware that isn't here, so they join only when they are named."""

_FOR_NVIDIA = ("tensorrt",)
_GROUP = "intarsia.backends"
_BUILT_IN = {
    "eager": "eager:Eager",
    "native": "native:Native",
    "openvino": "openvino:OpenVino",
    "onnxruntime": "onnxruntime:OnnxRuntime",
    "inductor": "inductor:Inductor",
    "tensorrt": "tensorrt:TensorRt",
    "executorch": "executorch:ExecuTorch",
    EVOLVED: "evolved:EvolvedKernels",
    "pim": "pim:Pim",
}


@functools.cache
def _table() -> Mapping[str, EntryPoint]:
    table = {name: EntryPoint(name, f"{__name__}.{path}", _GROUP) for name, path in _BUILT_IN.items()}
    return table | {point.name: point for point in entry_points(group=_GROUP) if point.name not in table}


def known() -> list[str]:
    """Those that may run any model, on some machine."""
    return [name for name in _table() if name not in (EVOLVED, *SIMULATED)]


def names(device: torch.device | None = None) -> list[str]:
    """Those that may run any model, on this device or on one of this machine's."""
    has_nvidia = torch.version.cuda is not None and torch.cuda.device_count() > 0
    general = [name for name in known() if has_nvidia or name not in _FOR_NVIDIA]
    return [name for name in general if device is None or runs_on(name, device)]


def runs_on(name: str, device: torch.device) -> bool:
    """True too for one that can't be loaded, so that `find` gets to say why."""
    try:
        return _table()[name].load().runs_on(device)
    except Exception:
        return True


def remedy(name: str, device: torch.device, otherwise: str) -> str:
    """For one that doesn't run on this device: what to install, if that would help."""
    kind = _table()[name].load() if name in _table() else None
    missing_for = getattr(kind, "missing_for", None)
    return (missing_for and missing_for(device)) or otherwise


def find(name: str) -> Backend:
    """Raises `BackendError` if the backend can't run on this machine."""
    if name not in _table():
        raise BackendError("no installed package provides it")
    try:
        backend = _table()[name].load()()
        backend.version()
    except Exception as error:
        raise BackendError(summarize(error)) from error
    return backend
