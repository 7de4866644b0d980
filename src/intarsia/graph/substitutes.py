"""Stand-ins, during export, for the parts of PyTorch that export gets wrong."""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from intarsia.graph.authorship import is_from_library


class PoolingOfAnyLength(TorchFunctionMode):
    """Export fixes the length of `max_pool1d`'s input, but not the width of `max_pool2d`'s."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        pools = func in (functional.max_pool1d, torch.max_pool1d)
        if pools and args and isinstance(args[0].shape[-1], torch.SymInt):
            return _max_pool1d(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _max_pool1d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    settings = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True)
    pairs: list[Any] = [(across, along if isinstance(along, int) else along[0]) for across, along in settings]
    return torch.max_pool2d(x.unsqueeze(-2), *[*pairs, ceil_mode]).squeeze(-2)


class _LikeInt(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return args[0] if args and isinstance(args[0], torch.SymInt) else int(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, int)

    def __eq__(cls, other: object) -> bool:
        return other is int or other is cls

    def __hash__(cls) -> int:
        return hash(int)


class _Int(int, metaclass=_LikeInt):
    """Does what `int` does, but leaves a size free."""


@contextlib.contextmanager
def free_sizes(model: nn.Module) -> Iterator[None]:
    """Libraries' models write `int(height * 14)`, for which export would fix the height."""
    names = {kind.__module__ for kind in map(type, model.modules()) if is_from_library(kind)}
    scopes = [vars(sys.modules[name]) for name in names if _takes_the_stand_in(name)]
    scopes = [scope for scope in scopes if "int" not in scope]
    for scope in scopes:
        scope["int"] = _Int
    try:
        yield
    finally:
        for scope in scopes:
            del scope["int"]


@functools.cache
def _takes_the_stand_in(module: str) -> bool:
    """PyTorch and NumPy take only `int` itself for a dtype."""
    try:
        return not re.search(r"(dtype=|\.(to|type|astype)\()int\b", inspect.getsource(sys.modules[module]))
    except (OSError, TypeError):  # It has no source.
        return False


def imitate_nested_tensors(model: nn.Module) -> None:
    """`nn.TransformerEncoder` gives zeros at the padding, through nested tensors that export skips."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
            _zero_padding(module)


def _zero_padding(encoder: nn.TransformerEncoder) -> None:
    def after_last_layer(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
        mask = kwargs.get("src_key_padding_mask")
        if mask is None or kwargs.get("src_mask") is not None or output.dim() != 3:
            return output
        padding = mask != 0
        # The path is taken only if every row is padded on the right.
        holes = (padding.long().cumsum(1) > 0) & ~padding
        return output.masked_fill((padding & (holes.float().sum() == 0))[..., None], 0)

    if torch.backends.mha.get_fastpath_enabled():
        encoder.layers[-1].register_forward_hook(after_last_layer, with_kwargs=True)
