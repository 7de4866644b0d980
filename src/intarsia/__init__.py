"""Fit PyTorch models to the hardware at hand: measure, split, verify, run."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from intarsia.errors import FallbackWarning, IntarsiaError
from intarsia.errors import refuse_windows as _refuse_windows

if TYPE_CHECKING:
    from intarsia.api.loader import load
    from intarsia.api.optimizer import optimize
    from intarsia.api.standalone import export
    from intarsia.contracts.checker import check
    from intarsia.finetune.trainer import StreamingTrainer
    from intarsia.pipeline.trainer import PipelineTrainer

__version__ = "0.1.0"
__all__ = [
    "FallbackWarning",
    "IntarsiaError",
    "PipelineTrainer",
    "StreamingTrainer",
    "check",
    "export",
    "load",
    "optimize",
]

# These need torch, which takes seconds to import.
_LAZY = {
    "PipelineTrainer": "intarsia.pipeline.trainer",
    "StreamingTrainer": "intarsia.finetune.trainer",
    "check": "intarsia.contracts.checker",
    "export": "intarsia.api.standalone",
    "optimize": "intarsia.api.optimizer",
    "load": "intarsia.api.loader",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'intarsia' has no attribute {name!r}")
    _refuse_windows()
    return getattr(_import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
