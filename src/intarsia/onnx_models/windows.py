"""ONNX's operators over pictures: convolution, pooling and resizing. `operators` has the conventions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from intarsia.onnx_models.operators import Operators, Sizes, pad, require

_LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
# Where output `x` lies in the input, given the scale and the two lengths.
_SOURCES: dict[str, Callable[..., Any]] = {
    "asymmetric": lambda x, scale, old, new: x / scale,
    "half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5 if new > 1 else 0 * x,
    "tf_half_pixel_for_nn": lambda x, scale, old, new: (x + 0.5) / scale,
    "align_corners": lambda x, scale, old, new: x * (old - 1) / max(new - 1, 1),
}
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


class _Window:
    """PyTorch pads both sides alike. So `padding` is what they share, and `rest` is left for `pad`."""

    def __init__(
        self,
        x: Tensor,
        kernel_shape: Sizes,
        strides: Sizes | None = None,
        dilations: Sizes | None = None,
        pads: Sizes | None = None,
        auto_pad: str = "NOTSET",
    ) -> None:
        self.rank = rank = x.dim() - 2
        self.kernel, self.strides, self.dilations = (
            kernel_shape,
            strides or [1] * rank,
            dilations or [1] * rank,
        )
        self.pads = pads or [0] * 2 * rank
        if auto_pad.startswith("SAME"):
            totals = [
                max(0, dilation * (size - 1) - (int((length - 1) % stride) if stride > 1 else 0))
                for length, size, stride, dilation in zip(
                    x.shape[2:], self.kernel, self.strides, self.dilations, strict=True
                )
            ]
            less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
            self.pads = less + more if auto_pad == "SAME_UPPER" else more + less
        self.padding = list(map(min, self.pads[:rank], self.pads[rank:]))
        self.rest = [given - shared for given, shared in zip(self.pads, self.padding * 2, strict=True)]
        self.axes = list(range(2, x.dim()))

    def for_pooling(self, x: Tensor, value: float) -> Tensor:
        """PyTorch's pooling pads by half a window at most."""
        if any(self.rest) or any(2 * p > size for p, size in zip(self.padding, self.kernel, strict=True)):
            self.rest, self.padding = self.pads, [0] * self.rank
        return pad(x, self.rest, value, self.axes)


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, group: int = 1, **window: Any) -> Tensor:
    w = _Window(x, **dict[str, Any](window, kernel_shape=weight.shape[2:]))
    convolve = getattr(F, f"conv{w.rank}d")
    return convolve(pad(x, w.rest, 0, w.axes), weight, bias, w.strides, w.padding, w.dilations, group)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    output_padding: Sizes | None = None,
    **window: Any,
) -> Tensor:
    require("output_shape" not in window and "SAME" not in window.get("auto_pad", ""), "automatic padding")
    w, convolve = (
        _Window(x, **dict[str, Any](window, kernel_shape=weight.shape[2:])),
        getattr(F, f"conv_transpose{x.dim() - 2}d"),
    )
    y = convolve(x, weight, bias, w.strides, w.padding, output_padding or 0, group, w.dilations)
    return pad(y, [-size for size in w.rest], 0, w.axes)


def _max_pool(
    x: Tensor, ceil_mode: int = 0, storage_order: int = 0, *, outputs: int, **window: Any
) -> Tensor:
    require(outputs == 1, "the places of the maxima")
    w = _Window(x, **window)
    x = w.for_pooling(x, -math.inf)
    return getattr(F, f"max_pool{w.rank}d")(x, w.kernel, w.strides, w.padding, w.dilations, bool(ceil_mode))


def _average_pool(x: Tensor, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any) -> Tensor:
    w = _Window(x, **window)
    require(set(w.dilations) == {1}, "dilation")

    def average(y: Tensor) -> Tensor:
        y, pool = w.for_pooling(y, 0), getattr(F, f"avg_pool{w.rank}d")
        return pool(y, w.kernel, w.strides, w.padding, bool(ceil_mode), bool(count_include_pad))

    means = average(x)
    return means / average(torch.ones_like(x[:1, :1])) if any(w.rest) and not count_include_pad else means


def _global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.dim())), keepdim=True)


def _global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.dim())), keepdim=True)


def _resize(
    x: Tensor,
    roi: Sizes | None = None,
    scales: Sizes | None = None,
    sizes: Sizes | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    axes: Sizes | None = None,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    *,
    opset: int,
) -> Tensor:
    source = coordinate_transformation_mode
    if opset < 11:
        scales, source, nearest_mode = scales or roi, "asymmetric", "floor"
    require(source in _SOURCES, f"the coordinates {source}")
    require(keep_aspect_ratio_policy == "stretch", "a policy for the aspect ratio")
    shape, factors = list(x.shape), dict[int, float]()
    for axis, given in zip(axes or range(x.dim()), sizes or scales or (), strict=True):
        if sizes:
            shape[axis] = given
        elif given == int(given):
            shape[axis] *= int(given)
        else:
            shape[axis], factors[axis % x.dim()] = (
                int(np.float32(int(shape[axis])) * np.float32(given)),
                given,
            )
    if 3 <= x.dim() <= 5 and tuple(shape[:2]) == x.shape[:2] and not factors:
        if (mode, source, nearest_mode) == ("nearest", "asymmetric", "floor"):
            return F.interpolate(x, shape[2:])
        # PyTorch's filter leaves out what lies outside, and reads the centre for a single pixel.
        is_alike = bool(antialias) == bool(exclude_outside) and (
            source != "pytorch_half_pixel" or 1 not in shape[2:]
        )
        is_cubic = mode == "cubic" and cubic_coeff_a == (-0.5 if antialias else -0.75)
        if (
            is_alike
            and (mode == "linear" or is_cubic)
            and source in ("half_pixel", "pytorch_half_pixel", "align_corners")
        ):
            kind, corners = "bicubic" if is_cubic else _LINEAR[x.dim() - 2], source == "align_corners"
            return F.interpolate(x, shape[2:], mode=kind, align_corners=corners, antialias=bool(antialias))
    require(mode != "cubic" and not antialias, f"this form of {mode} resizing")
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if old != new or axis in factors:
            old, new = int(old), int(new)
            scale = np.float32(factors.get(axis, new / old))
            places = _SOURCES[source](np.arange(new, dtype=np.float32), scale, old, new)
            x = _sample(
                x, axis, (_ROUNDINGS[nearest_mode](places) if mode == "nearest" else places).clip(0, old - 1)
            )
    return x


def _sample(x: Tensor, axis: int, places: np.ndarray) -> Tensor:
    """Linear interpolation along one axis."""
    below, above = (
        x.index_select(axis, torch.tensor(f(places).astype(int).tolist())) for f in (np.floor, np.ceil)
    )
    if not (places % 1).any():
        return below
    return below + (above - below) * torch.tensor((places % 1).tolist()).reshape(
        -1, *[1] * (x.dim() - 1 - axis)
    )


def _grid_sample(
    x: Tensor, grid: Tensor, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


WINDOWS: Operators = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": _global_average_pool,
    "GlobalMaxPool": _global_max_pool,
    "GridSample": _grid_sample,
    "MaxPool": _max_pool,
    "Resize": _resize,
    "Upsample": _resize,
}
