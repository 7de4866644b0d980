"""What kernels are written in. A target is a module of this package that defines `TARGET`."""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch

from intarsia.errors import InputError, suggest
from intarsia.evolve.task import Task
from intarsia.hardware.accelerators import choose_device
from intarsia.native.codegen.tuning import Schedule

_CPU = torch.device("cpu")
_FOR_THE_CPU, _FOR_ACCELERATORS = "c", "triton"


class Target(ABC):
    name: str
    language: str
    """As a Markdown fence names it."""
    filename: str
    knobs: Sequence[str]
    """The fields of a nest's `Tuning` that change what `generate` writes."""
    device_types: Sequence[str] = ("cpu",)
    is_timed = True
    has_profile = False
    """Whether its `KERNEL` can time each of a generated kernel's nests."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def require(self) -> None:  # noqa: B027
        """Raises unless the tools that a search needs are installed."""

    @abstractmethod
    def generate(self, task: Task, schedule: Schedule) -> str:
        """A kernel from the task's loops. Raises `UnsupportedError` with the reason."""

    @abstractmethod
    def instructions(self, task: Task) -> str:
        """What a language model must write."""

    @abstractmethod
    def bind(self, task: Task, source: str) -> str:
        """Python that defines `KERNEL`, a function from the task's tensors to a list of results."""

    def build(self, task: Task, source: str) -> None:  # noqa: B027
        """Compile a generated kernel ahead, in any of several threads. Raises `BackendError`."""

    def companions(self) -> Mapping[str, str]:
        """Further files that a reader of the source needs."""
        return {}

    def offer(self, task: Task, source: str) -> bool:
        """Give a verified kernel to the `evolved` backend, if that can run it."""
        return False


def choose(name: str | None, device_name: str | None) -> Target:
    """From the two flags. The default device is the accelerator, if the target runs on it."""
    kind = _kind(_FOR_ACCELERATORS if name is None else name)
    if device_name is None and set(kind.device_types) == {"cpu"}:
        return kind(_CPU)
    device = choose_device(device_name)
    if device.type not in kind.device_types:
        if device_name is not None:
            raise InputError(
                f"The target {kind.name} runs on {' or '.join(kind.device_types)}, not on --device {device}. "
                f"Leave out {'--device' if name is None else 'one of the two flags'}."
            )
        device = _CPU
    return find(_FOR_THE_CPU) if name is None and device == _CPU else kind(device)


def find(name: str, device: torch.device = _CPU) -> Target:
    return _kind(name)(device)


def _kind(name: str) -> type[Target]:
    if name not in (known := [module.name for module in pkgutil.iter_modules(__path__)]):
        raise InputError(f"There is no target {name!r}. {suggest(name, known)}")
    return importlib.import_module(f"{__name__}.{name}").TARGET
