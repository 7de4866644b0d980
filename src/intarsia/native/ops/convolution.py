"""Convolution: the choice between its tuned kernels, and nests."""

import itertools
import math
from dataclasses import replace

import torch

from intarsia.graph.precisions import FP32, INT8, INT16_COARSE, INT16_WINOGRAD
from intarsia.graph.sizes import call, product
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.nests import spread_axis
from intarsia.native.ir.steps import FP32_WINOGRAD, Blocking, Weights
from intarsia.native.ir.values import FLOAT, Number, Shape, Value, dense
from intarsia.native.ops import winograd
from intarsia.native.ops.context import Context, constant, named, require, tuned
from intarsia.native.ops.direct import THIN, is_thin, multiply_directly, suits_winograd
from intarsia.native.ops.products import has_zeros, multiply_staged, padded_bias
from intarsia.native.ops.windows import (
    MIXED,
    WEIGHTED,
    Slide,
    Window,
    as_image,
    as_result,
    overlap_add,
    padded,
    per_axis,
    pixel_rows,
    slides_between,
    slides_of,
    sliding,
    taps_last,
    windows_in_place,
    within_channels,
)

# So few channels are raw pixels or sound. Faint detail in a bright, smooth area would not survive rounding.
_RAW_CHANNELS = 4
# From so many columns, it pays to copy and round the whole windows of a thin image.
_WIDE = 64
# These have room for the error of Winograd's transforms in a first layer.
_TALL_WINDOWS = (FP32_WINOGRAD, INT16_WINOGRAD, INT16_COARSE, INT8)


def _is_transposed(c: Context) -> bool:
    return c["transposed"] or "transpose" in c.node.kind


def _may_overhang(c: Context) -> bool:
    """Fusion may have taken in the padding of an earlier node, which can be more at one end."""
    return c["padding"] == "same" or bool(c["was_padded"])


def _has_kernel(c: Context) -> bool:
    shape = c["weight"].shape
    is_fixed = all(isinstance(size, int) and size > 0 for size in shape)
    return is_fixed and (not _is_transposed(c) or constant(c["weight"]) is not None)


def _convolve(c: Context) -> Value:
    """Fusion may have added a batch norm's `gain` and `shift` to the node."""
    filters, groups = c.floats("weight"), c["groups"]
    (first, second, *taps), weight, bias = (
        map(c.builder.typical, filters.shape),
        constant(filters),
        constant(c["bias"]),
    )
    image, window = as_image(c, c.floats("input"), taps)
    channels, columns = (first, second * groups) if _is_transposed(c) else (second * groups, first)
    fits = groups > 0 and image.shape[1] == channels and first % groups == 0
    require(fits and (not c["bias"] or c["bias"].shape == (columns,)), "its input doesn't match its weights")
    if weight is None:
        result = _directly(
            c,
            image,
            window,
            c.builder.reshape(filters, (groups, first // groups, second * window.taps)),
            None,
        )
    elif _is_transposed(c):
        result = _transposed(c, image, window, weight)
    else:
        if c["gain"] is not None:
            bias = c["shift"] + (0 if bias is None else bias * c["gain"])
        result = _with_constants(c, image, window, weight, bias)
        if c["bias"] and constant(c["bias"]) is None:
            gain = 1 if c["gain"] is None else dense(c.builder.constant(c["gain"]).buffer, (columns,))
            result = c.builder.formula("{0} + {1} * {2}", result, c["bias"], gain)
        return as_result(c, result, window)
    return as_result(c, _finished(c, result, (columns,)), window)


def _finished(c: Context, result: Value, per_channel: Shape) -> Value:
    """With the bias and the batch norm, where no kernel has taken them in."""
    b = c.builder
    if c["bias"]:
        result = b.formula("{0} + {1}", result, b.reshape(c["bias"], per_channel))
    if c["gain"] is not None:
        folded = (dense(b.constant(c[name]).buffer, per_channel) for name in ("gain", "shift"))
        result = b.formula("{0} * {1} + {2}", result, *folded)
    return result


def _with_constants(
    c: Context, image: Value, window: Window, weight: torch.Tensor, bias: torch.Tensor | None
) -> Value:
    builder, groups, gain, (columns, depth) = c.builder, c["groups"], c["gain"], weight.shape[:2]
    matrix = weight.flatten(2).transpose(1, 2)
    if depth == 1 and groups > 1 and columns // groups < builder.target.lanes:
        return _depthwise(c, image, window, _scaled(weight, gain), bias)
    if groups > 1 and _suits_vectors(c, window, depth, columns // groups):
        return _within_vectors(c, image, window, _scaled(weight, gain).unflatten(1, (depth, -1)), bias)
    if groups == 1 and (convolve := winograd.kernel_for(c, window, depth, columns)):
        return convolve(c, pixel_rows(builder, image), window, matrix, bias)
    is_shallow = depth < THIN and (window.taps > 1 or groups > 1)
    if is_shallow and c.precision.rounds and groups == 1 and depth > _RAW_CHANNELS and columns >= _WIDE:
        return _by_whole_windows(c, image, window, matrix, bias)
    if is_shallow or (window.taps == 1 and is_thin(builder, window.outputs, depth, columns // groups)):
        return _directly(c, image, window, _scaled(weight, gain).reshape(groups, columns // groups, -1), bias)
    x = pixel_rows(builder, image)
    weights = Weights(
        matrix, Blocking.of(depth, c.precision, builder.target, groups), gain, c.balance("weight")
    )
    in_order = all((s.taps, s.stride, s.padding, s.size) == (1, 1, 0, s.outputs) for s in window.slides)
    sources = 0 if in_order else window.sources(builder)
    is_sparse = has_zeros(c, c.node["input"].name)
    return multiply_staged(
        builder, x, weights, c.envelope("weight"), bias, window.outputs, sources, is_sparse
    )


def _scaled(weight: torch.Tensor, gain: torch.Tensor | None) -> torch.Tensor:
    return weight.flatten(1) if gain is None else weight.flatten(1) * gain[:, None]


def _depthwise(
    c: Context, image: Value, window: Window, filters: torch.Tensor, bias: torch.Tensor | None
) -> Value:
    builder, (batches, channels, *sizes) = c.builder, image.shape
    if (copies := len(filters) // c["groups"]) > 1:
        repeated = spread_axis(image, 1, 0, (channels, 1), (copies, 0)).arrange([0, 3, 4, 5, 1, 2])
        image = builder.reshape(repeated, (batches, *sizes, len(filters))).arrange([0, 4, 1, 2, 3])
    return _within_vectors(c, image, window, filters[:, None], bias)


def _suits_vectors(c: Context, window: Window, depth: int, columns: int) -> bool:
    """Whether several groups fill a vector, whose lanes only x86 can permute at will."""
    x, target = window.x, c.builder.target
    has_runs = x.taps % 3 == 0 and (x.stride == 1 or (x.stride, x.dilation) == (2, 1))
    return has_runs and depth == columns and target.is_x86 and target.lanes % (2 * depth) == 0


def _within_vectors(
    c: Context, image: Value, window: Window, filters: torch.Tensor, bias: torch.Tensor | None
) -> Value:
    """`filters` are [channel, channel of its group, tap]."""
    channels, group, _ = filters.shape
    own = torch.arange(channels, device="cpu")
    by_distance = filters[own, (own % group) ^ own[:group, None]].permute(2, 0, 1).flatten(0, 1)
    table = torch.cat([by_distance, (filters.new_zeros(channels) if bias is None else bias)[None]])
    how = {"kind": MIXED if group > 1 else WEIGHTED, "group": group, "divisor": 0, "counts_padding": 0}
    return within_channels(c, image, window, weights=c.builder.constant(table), **how)


def _directly(
    c: Context, image: Value, window: Window, filters: torch.Tensor | Value, bias: torch.Tensor | None
) -> Value:
    builder, groups = c.builder, c["groups"]
    windows, depth = windows_in_place(builder, image, window, _may_overhang(c)), image.shape[1] // groups
    grouped = spread_axis(windows, 1, 0, (groups, depth), (depth, 1)).arrange([1, 0, 3, 4, 5, 2, 6, 7, 8])
    columns = groups * builder.typical(filters.shape[1])
    by_winograd = c.precision in _TALL_WINDOWS and suits_winograd(builder, grouped)
    return multiply_directly(
        builder, grouped, filters, padded_bias(builder, bias, columns, groups), by_winograd
    )


def _by_whole_windows(
    c: Context, image: Value, window: Window, matrix: torch.Tensor, bias: torch.Tensor | None
) -> Value:
    """A tap of an image with few channels is too thin for a pass of its own."""
    builder, envelope = c.builder, c.envelope("weight")
    windows = windows_in_place(builder, image, window, _may_overhang(c))
    x = builder.rows(windows.arrange([0, *range(2, 8), 1]), 4)
    weights = Weights(
        matrix.flatten(1)[:, None], Blocking.of(matrix[0].numel(), c.precision, builder.target), c["gain"]
    )
    envelope = envelope._replace(squares=window.taps * envelope.squares)
    return multiply_staged(builder, x, weights, envelope, bias, window.outputs)


def _transposed(c: Context, image: Value, window: Window, weight: torch.Tensor) -> Value:
    """Each pixel is multiplied by all the taps at once, and the products are added where they land."""
    builder, groups, (channels, columns) = c.builder, c["groups"], weight.shape[:2]
    depth, x = channels // groups, pixel_rows(builder, image)
    matrix = weight.reshape(groups, depth, columns, window.taps).permute(0, 3, 2, 1).reshape(-1, 1, depth)
    blocking = Blocking.of(depth, FP32 if depth <= _RAW_CHANNELS else c.precision, builder.target, groups)
    products = multiply_staged(builder, x, Weights(matrix, blocking), c.envelope("weight"), None, x.shape[0])
    by_tap = builder.reshape(products, (x.shape[0], groups, window.taps, columns)).arrange([0, 2, 1, 3])
    return overlap_add(
        builder, builder.reshape(by_tap, (x.shape[0], window.taps, groups * columns)), window.reversed
    )


def _contract(b: NestBuilder, windows: Value, filters: Value, into: Value) -> None:
    """[batch, group, in, *outputs, *taps] by [group, out, in, *taps] gives [batch, group, out, *outputs]."""
    rank = len(filters.shape) - 3
    places, taps = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    pairs = b.formula(
        "{0} * {1}",
        windows.arrange([0, 1, None, *places, 2, *taps]),
        filters.arrange([0, 1, *[None] * rank, 2, *places]),
    )
    b.limit_plain_work(product(pairs.shape))
    b.fold(
        "sum", pairs, range(3 + rank, 4 + 2 * rank), into.arrange([*range(3 + rank), *[None] * (1 + rank)])
    )


def _convolve_nests(c: Context) -> Value:
    b, value, weight, groups = c.builder, c.floats("input"), c.builder.settle(c.floats("weight")), c["groups"]
    rank = len(weight.shape) - 2
    slides = slides_of(c, value, weight.shape[2:])
    batch, (channels, *places) = product(value.shape[: -rank - 1]), c.result.shape[-rank - 1 :]
    value = b.reshape(value, (batch, groups, value.shape[-rank - 1] // groups, *value.shape[-rank:]))
    filters = b.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    result = b.new((batch, groups, channels // groups, *places))[1]
    if _is_transposed(c):
        _spread(b, value, filters.arrange([0, 2, 1, *range(3, 3 + rank)]), slides, result)
    else:
        _contract(b, sliding(b, value, slides, 0, _may_overhang(c)), filters, result)
    return b.reshape(_finished(c, result, (groups, channels // groups, *[1] * rank)), c.result.shape)


def _spread(b: NestBuilder, value: Value, filters: Value, slides: list[Slide], result: Value) -> None:
    """A transposed convolution. Outputs a stride apart use the same taps, and are an ordinary one."""
    before = [max(((slide.taps - 1) * slide.dilation - slide.padding) // slide.stride, 0) for slide in slides]
    after = [
        call("max", (slide.outputs - 1 + slide.padding) // slide.stride + 1 - slide.size, 0)
        for slide in slides
    ]
    value = padded(b, value, before, after, 0)
    for phases in itertools.product(*(range(slide.stride) for slide in slides)):
        windows, used, into = value, filters, result
        for number, (slide, phase) in reversed(list(enumerate(zip(slides, phases, strict=True)))):
            axis, count = 3 + number, (slide.outputs - phase + slide.stride - 1) // slide.stride
            taps = [
                n
                for n in range(slide.taps)
                if (phase + slide.padding - n * slide.dilation) % slide.stride == 0
            ]
            step, last = slide.stride // math.gcd(slide.stride, slide.dilation), max(taps, default=0)
            start = before[number] + (phase + slide.padding - last * slide.dilation) // slide.stride
            windows = spread_axis(
                windows, axis, start, (count, 1), (len(taps), step * slide.dilation // slide.stride)
            )
            used, into = (
                used.narrow(axis, last, len(taps), -step),
                into.narrow(axis, phase, count, slide.stride),
            )
        if 0 in used.shape:
            b.write(Value(into.shape, Number(0.0, FLOAT)), into)
        else:
            _contract(b, taps_last(windows, 3), used, into)


def _blocks(c: Context, sizes: Shape) -> list[Slide]:
    """The windows of `im2col` and `col2im` over an image of these sizes."""
    return [
        replace(s, outputs=(s.size + 2 * s.padding - (s.taps - 1) * s.dilation - 1 + s.stride) // s.stride)
        for s in slides_between(c, sizes, sizes, per_axis(c["kernel_size"], 2))
    ]


def _image_to_columns(c: Context) -> Value:
    image, rank = c["self"], len(c["self"].shape)
    windows = sliding(c.builder, image, _blocks(c, image.shape[-2:]), 0, False)
    return c.builder.reshape(
        windows.arrange([*range(rank - 2), rank, rank + 1, rank - 2, rank - 1]), c.result.shape
    )


def _columns_to_image(c: Context) -> Value:
    b, columns, channels = c.builder, c.floats("self"), c.result.shape[-3]
    require(b.has_kernels, "it has no loops for this operator")
    y, x = _blocks(c, c.result.shape[-2:])
    window = Window(product(c.result.shape[:-3]), Slide(), y, x)
    places = y.outputs * x.outputs
    require(
        product(columns.shape) == channels * window.taps * window.outputs,
        "its windows don't match its result",
    )
    columns = b.reshape(columns, (window.batches, channels, window.taps, places)).arrange([0, 3, 2, 1])
    pixels = overlap_add(b, b.reshape(columns, (window.outputs, window.taps, channels)), window)
    return as_result(c, pixels, window.reversed)


RULES = named(
    {
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution": tuned(
            _convolve, _convolve_nests, _has_kernel
        ),
        "im2col": _image_to_columns,
        "col2im": _columns_to_image,
    }
)
