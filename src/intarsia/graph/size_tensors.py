"""Sizes that a model puts into tensors, as DeBERTa does with the span of its relative positions."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

_ARITHMETIC: dict[Any, Callable[[Any, Any], Any]] = {
    Tensor.add: operator.add,
    Tensor.sub: operator.sub,
    Tensor.mul: operator.mul,
    Tensor.__rsub__: lambda right, left: left - right,
}
_TAKING_NUMBERS = (Tensor.__getitem__, Tensor.clamp, torch.clamp)


class SizeTensors(TorchFunctionMode):
    """Export takes `torch.tensor(length)` for data. As the end of a slice or a clamp, it is a size again."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes = WeakTensorKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TAKING_NUMBERS and self._sizes:
            args = (args[0], *map(self._with_sizes, args[1:]))
        result = func(*args, **kwargs or {})
        if (
            func is torch.tensor
            and args
            and isinstance(args[0], torch.SymInt)
            and result.dtype == torch.int64
        ):
            self._sizes[result] = args[0]
        elif func in _ARITHMETIC and self._sizes and not kwargs:
            operands = [self._with_sizes(operand) for operand in args]
            if all(isinstance(operand, int | torch.SymInt) for operand in operands):
                self._sizes[result] = _ARITHMETIC[func](*operands)
        return result

    def _with_sizes(self, item: Any) -> Any:
        """A tensor that has been written to no longer holds its size."""
        if isinstance(item, slice):
            return slice(*map(self._with_sizes, (item.start, item.stop, item.step)))
        if isinstance(item, tuple):
            return tuple(map(self._with_sizes, item))
        is_size = isinstance(item, Tensor) and item in self._sizes and not item._version
        return self._sizes[item] if is_size else item
