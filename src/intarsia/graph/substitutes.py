"""Stand-ins, during export, for the parts of PyTorch that export gets wrong."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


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
