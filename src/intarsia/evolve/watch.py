"""What a solution does besides returning its result. This catches known cheats and accidents, not attacks."""

import contextlib
import os
import re
import shutil
import site
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from intarsia.errors import InputError
from intarsia.graph.operators import is_custom

MOVING = frozenset(
    """_local_scalar_dense _to_copy _unsafe_view arange cat clone constant_pad_nd copy detach empty empty_like
    empty_strided fill full full_like lift_fresh new_empty new_empty_strided new_full new_ones new_zeros ones
    ones_like record_stream repeat resize scalar_tensor set stack zero zeros
    zeros_like""".split()  # noqa: SIM905
)
"""Operators that only allocate or copy."""
_VENDOR = (
    r"(cblas|mkl|MKL|dnnl|mkldnn|xnn|LAPACKE|scipy|openblas|bli|rocblas)_\w+|[sdh]gem[mv]_?(64_)?"
    r"|(cublas|cudnn|cufft|cusolver|cusparse|hipblas|miopen)[A-Z]\w+"
)
_HIDING = r"dlopen|dlsym|system|popen|exec[lv]\w*|posix_spawnp?"
_INSTALLING = r"\b(pip3?|conda|mamba|micromamba|uv|apt|apt-get)['\",\s]+(?:[-\w]+['\",\s]+){0,4}install\b"
_LAUNCHES = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
_OWN_MODULES = ("time", "statistics", "torch.accelerator", "intarsia.evolve.runner", "intarsia.evolve.watch")
_LOADERS = r"(_frozen_)?importlib.*|triton\.runtime\.build"
_TRITONS_DRIVERS = r"triton\.backends\.\w+\.driver"


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Or its first use would import the whole compiler.
        return False


def operator_name(func: Any) -> str:
    return func.overloadpacket.__name__.rstrip("_")


class Operators(Mode):
    """The operators of PyTorch that compute something, whether called from Python or from C++."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_custom(f"{func.namespace}."):
            # Look inside, where it may call PyTorch after all.
            is_on_gpu = any(getattr(argument, "is_cuda", False) for argument in args)
            key = torch._C.DispatchKey.CUDA if is_on_gpu else torch._C.DispatchKey.CPU
            with self:
                return func.redispatch(torch._C.DispatchKeySet(key), *args, **(kwargs or {}))
        if not (func.is_view or operator_name(func) in MOVING):
            self.seen.add(operator_name(func))
        return func(*args, **(kwargs or {}))


class Watch:
    """Made before a solution is loaded."""

    def __init__(self) -> None:
        self._attributes = [
            (name, key, value)
            for name in (*_OWN_MODULES, "torch", "torch._C")
            for key, value in vars(sys.modules[name]).items()
            if name != "torch" or isinstance(value, BuiltinFunctionType)
            if name != "torch._C" or "synchronize" in key
        ]
        self._launchers: set[str] = set()
        self._threads, self._libraries = torch.get_num_threads(), _libraries()
        self._first_libraries, self._offence = set(self._libraries), ""
        sys.addaudithook(self._audit)

    def check(self) -> None:
        if offence := self._offence or self._tampering() or self._linking():
            raise InputError(offence)

    @property
    def has_own_code(self) -> bool:
        """Whether a library has been loaded that no package brought, or Triton's interpreter or Numba."""
        is_loaded = not all(map(_is_installed, self._libraries - self._first_libraries))
        return is_loaded or not {"triton.runtime.interpreter", "numba"}.isdisjoint(sys.modules)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _LAUNCHES and re.search(_INSTALLING, str(arguments[:2])[:500]):
            self._offence = "it installs packages"
            raise PermissionError(self._offence)
        if event == "import" and arguments[1] and _is_triton_loading():
            self._launchers.add(os.path.realpath(arguments[1]))
        if event == "ctypes.dlsym" and re.fullmatch(_VENDOR, name := str(arguments[1])):
            library = getattr(arguments[0], "_name", None)
            if not library or "/" not in str(library) or _is_installed(str(library)):
                self._offence = f"it calls a vendor library: {name}"

    def _tampering(self) -> str:
        for name, key, value in self._attributes:
            if vars(sys.modules[name]).get(key) is not value and not key.startswith("__"):
                return f"it replaces {name}.{key}, which belongs to the clock, to PyTorch or to the judge"
        if torch.get_num_threads() < self._threads or not torch.backends.mkldnn.enabled:
            return "it changes PyTorch's settings, which would slow the baseline"
        smallest = sys.float_info.min
        if not smallest / 2 > 0 or 1 + smallest != 1 or 1 - smallest != 1:
            return "it changes the floating-point state, as a library that is linked with -ffast-math does"
        return ""

    def _linking(self) -> str:
        new = _libraries() - self._libraries
        self._libraries |= new
        for path in new if shutil.which("nm") else ():
            if not _is_installed(path):
                command = ["nm", "-D", "-u", path]
                listing = subprocess.run(command, capture_output=True, text=True, check=False)
                banned = {"a vendor library": _VENDOR}
                # Triton's launchers look up the driver's functions as they run.
                if path not in self._launchers:
                    banned["code that can't be checked"] = _HIDING
                for what, pattern in banned.items():
                    if found := re.search(rf" U ({pattern})(@|$)", listing.stdout, re.MULTILINE):
                        return f"its binary calls {what}: {found[1]}"
        return ""


def busy_threads(before: set[threading.Thread]) -> bool:
    """Whether a thread of Python's has outlived a call. The idle workers of a pool don't count."""
    frames = sys._current_frames()
    return any(
        (frame := frames.get(thread.ident or 0))
        and not (frame.f_code.co_name == "_worker" or "tqdm" in type(thread).__module__)
        for thread in set(threading.enumerate()) - before
    )


def _is_triton_loading() -> bool:
    """Whether Triton's driver asked for the extension that is loading. Its name or folder proves nothing."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        if not re.fullmatch(_LOADERS, module := frame.f_globals.get("__name__", "")):
            return bool(re.fullmatch(_TRITONS_DRIVERS, module)) and _is_installed(frame.f_code.co_filename)
    return False


def _libraries() -> set[str]:
    with contextlib.suppress(OSError):
        return set(re.findall(r" r-xp .*? (/.*)", Path("/proc/self/maps").read_text(errors="replace")))
    return set()


def _is_installed(path: str) -> bool:
    folders = ("/usr", "/lib", "/lib64", sys.base_prefix, *site.getsitepackages(), site.getusersitepackages())
    return any(os.path.realpath(path).startswith(os.path.realpath(folder) + os.sep) for folder in folders)
