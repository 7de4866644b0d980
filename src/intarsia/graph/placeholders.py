"""Operators that export sees in the place of those that it can't trace. A graph holds the real ones.

Export would unroll a recurrent layer, which fixes its length, and it takes a grouped product only in bf16.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_RECURRENT = {getattr(torch, name): name for name in ("gru", "lstm", "rnn_relu", "rnn_tanh")}
_GROUPED = "aten._grouped_mm.default"

REAL_OPERATORS = {
    **{f"intarsia_export.{name}.default": f"aten.{name}.input" for name in _RECURRENT.values()},
    "intarsia_export.grouped_mm.default": _GROUPED,
    # Its own placeholder, for the same reason.
    "transformers.grouped_mm_fallback.default": _GROUPED,
}
"""Each takes its placeholder's arguments in the same order."""


class Placeholders(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The overload for packed sequences has its weights in that place.
        if func in _RECURRENT and not kwargs and isinstance(args[3], int):
            func = getattr(torch.ops.intarsia_export, _RECURRENT[func])
        elif func is torch._grouped_mm and [x.dim() for x in args[:2]] == [2, 3]:
            func = torch.ops.intarsia_export.grouped_mm
        return func(*args, **kwargs)


def _recurrent_results(x: Tensor, hx: Tensor | list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    states, (*_, bidirectional, _) = hx if isinstance(hx, list) else [hx], settings
    sequence = x.new_empty(*x.shape[:2], (1 + bidirectional) * states[0].shape[2])
    return sequence, *(state.new_empty(state.shape) for state in states)


def _grouped_result(x: Tensor, stack: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(x.shape[0], stack.shape[2])


def _define(name: str, real: Any, results: Callable[..., Any]) -> None:
    schema = str(real._schema)
    torch.library.define(f"intarsia_export::{name}", schema[schema.index("(") :])
    torch.library.register_fake(f"intarsia_export::{name}", results)


_define("grouped_mm", torch.ops.aten._grouped_mm.default, _grouped_result)
for _name in _RECURRENT.values():
    _define(_name, getattr(torch.ops.aten, _name).input, _recurrent_results)
