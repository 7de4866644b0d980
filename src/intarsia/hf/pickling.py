"""Stand-ins for what pickle can't find by name."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

_CAPTURING = "transformers.utils.output_capturing"


class Deferred:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


def defer_capturing_hooks(model: nn.Module) -> None:
    """For a copy that is only pickled. transformers collects hidden states with hooks that are closures."""
    for module in model.modules():
        for key, hook in module._forward_hooks.items():
            if getattr(hook, "__module__", "") == _CAPTURING:
                found = inspect.getclosurevars(hook).nonlocals
                settings = {name: value for name, value in found.items() if not callable(value)}
                module._forward_hooks[key] = Deferred(_capturing_hook, settings)  # type: ignore[assignment]


def _capturing_hook(settings: dict[str, Any]) -> Callable[..., Any]:
    from transformers.utils.output_capturing import install_output_capuring_hook

    install_output_capuring_hook(holder := nn.Module(), **settings)
    return next(iter(holder._forward_hooks.values()))
