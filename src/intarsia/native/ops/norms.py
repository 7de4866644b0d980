"""Softmax and normalizations."""

from collections.abc import Sequence

import torch

from intarsia.graph.sizes import Size, product
from intarsia.native.codegen.nest_builder import NestBuilder
from intarsia.native.ir.steps import Argument, Pointer
from intarsia.native.ir.values import FLOAT, Buffer, Value, dense
from intarsia.native.ops.context import Context, constant, named, require, tuned
from intarsia.native.ops.pointwise import apply
from intarsia.native.ops.reductions import along_axis, along_rows, mean_of, moments
from intarsia.native.ops.windows import is_channels_last, pixel_rows, pixels_struct

# An image's sums are taken in parts, which the threads share.
_PIXELS_IN_A_PART, _MOST_PARTS = 64, 16


def _softmax(c: Context) -> Value:
    return along_axis(c, "softmax", c.floats("self"), logarithm=int("log" in c.node.kind))


def _softmax_nests(c: Context) -> Value:
    b = c.builder
    value = b.settle(c.floats("self"))
    axes = [c.axis("dim", len(value.shape))] if value.shape else []
    top = b.fold("max", value, axes)
    odds = b.formula("exponential({0} - {1})", value, top)
    if "log" in c.node.kind:
        return b.formula(
            "{0} - {1} - {2}", value, top, b.formula("logarithm({0})", b.fold("sum", odds, axes))
        )
    odds = b.store(odds)
    return b.formula("{0} * {1}", odds, b.formula("1 / {0}", b.fold("sum", odds, axes)))


def _standardized(b: NestBuilder, value: Value, axes: Sequence[int], epsilon: float) -> Value:
    variance, mean = moments(b, value := b.settle(value), axes)
    return b.formula("({0} - {1}) * {2}", value, mean, b.formula("1 / sqrtf({0} + {1})", variance, epsilon))


def _affine(b: NestBuilder, value: Value, gain: Value | None, bias: Value | None) -> Value:
    value = b.formula("{0} * {1}", value, gain) if gain else value
    return b.formula("{0} + {1}", value, bias) if bias else value


def _layer_norm(c: Context) -> Value:
    value, axes = c.floats("input"), len(c["normalized_shape"])
    affine: dict[str, Argument] = {}
    for name, factor in (("gain", c["weight"]), ("bias", c["bias"])):
        fits = factor is None or (factor.shape == value.shape[-axes:] and factor.dtype == FLOAT)
        require(fits and 0 < axes <= len(value.shape), "its weights don't match its input")
        affine[name] = 0 if factor is None else c.builder.rows(factor, axes).pointer
    epsilon = torch.finfo(FLOAT).eps if c["eps"] is None else float(c["eps"])
    centred, widens = c.node.kind != "aten.rms_norm", not c["spelled_out"]
    result = along_rows(
        c.builder,
        "normalize",
        value,
        axes,
        next=0,
        centred=int(centred),
        widens=int(widens),
        epsilon=epsilon,
        **affine,
    )
    step = c.builder.steps[-1]
    c.builder.offer_rounding(step, step.writes[0], product(value.shape[-axes:]))
    return result


def _layer_norm_nests(c: Context) -> Value:
    b, value = c.builder, c.floats("input")
    axes = range(len(value.shape) - len(c["normalized_shape"]), len(value.shape))
    if c.node.kind != "aten.rms_norm":
        return _affine(b, _standardized(b, value, axes, c["eps"]), c["weight"], c["bias"])
    square = mean_of(b, b.formula("{0} * {0}", value := b.settle(value)), axes)
    inverse = b.formula(
        "1 / sqrtf({0} + {1})", square, torch.finfo(FLOAT).eps if c["eps"] is None else c["eps"]
    )
    return _affine(b, b.formula("{0} * {1}", value, inverse), c["weight"], None)


def _normalized_pixels(c: Context, image: Value, groups: Size) -> Value:
    """Each group of the channels of each image, which is channels-last and stays so."""
    b, (batches, channels, *rest) = c.builder, image.shape
    require(
        isinstance(groups, int) and groups > 0 and b.typical(channels) % groups == 0,
        "its groups don't divide its channels",
    )
    require(
        all(c[name] is None or c.floats(name).shape == (channels,) for name in ("weight", "bias")),
        "its weights don't match its input",
    )
    image, pixels = b.settle(image), product(rest)
    parts = min(max(b.typical(pixels) // _PIXELS_IN_A_PART, 1), _MOST_PARTS)
    sums = Buffer(torch.float64, 2 * batches * parts * channels)
    x = pixels_struct(pixel_rows(b, image))
    summed = b.call(
        "channel_sums", [sums], input=x, batches=batches, pixels=pixels, parts=parts, sums=Pointer(sums)
    )
    buffers, (mean, scale) = zip(
        *(b.new((batches, channels, *[1] * len(rest))) for _ in range(2)), strict=True
    )
    b.call(
        "group_moments",
        buffers,
        of=summed.arguments,
        groups=groups,
        epsilon=float(c["eps"]),
        gain=b.rows(c["weight"]).pointer if c["weight"] else 0,
        means=Pointer(buffers[0]),
        scales=Pointer(buffers[1]),
    )
    bias = c["bias"].arrange([0, *[None] * len(rest)]) if c["bias"] else 0
    return apply(c, "({0} - {1}) * {2} + {3}", image, mean, scale, bias)


def _group_norm(c: Context) -> Value:
    value, groups = c.floats("input"), c["num_groups"] or c["group"]
    if len(value.shape) > 2 and is_channels_last(c.builder, value):
        return _normalized_pixels(c, value, groups)
    batches, channels, *rest = value.shape
    grouped = c.builder.reshape(value, (batches, groups, channels // groups, *rest))
    normal = along_rows(
        c.builder,
        "normalize",
        grouped,
        1 + len(rest),
        next=0,
        centred=1,
        widens=1,
        epsilon=float(c["eps"]),
        gain=0,
        bias=0,
    )
    gain, bias = (
        default if c[name] is None else c[name].arrange([0, *[None] * len(rest)])
        for name, default in (("weight", 1), ("bias", 0))
    )
    return apply(c, "{0} * {1} + {2}", c.builder.reshape(normal, value.shape), gain, bias)


def _group_norm_nests(c: Context) -> Value:
    b, groups = c.builder, c["num_groups"] or c["group"]
    batches, channels, *rest = c.result.shape
    value = b.reshape(c.floats("input"), (batches, groups, channels // groups, *rest))
    factors = [
        factor and b.reshape(factor, (groups, channels // groups, *[1] * len(rest)))
        for factor in (c["weight"], c["bias"])
    ]
    normal = _standardized(b, value, range(2, len(value.shape)), c["eps"])
    return b.reshape(_affine(b, normal, *factors), c.result.shape)


def _batch_norm(c: Context) -> Value:
    value = c.floats("input")
    channels = [0, *[None] * (len(value.shape) - 2)]
    gain, bias = (c[name] and c[name].arrange(channels) for name in ("weight", "bias"))
    if c["training"]:
        # This is instance norm, whose batch has joined the channels.
        if c.builder.has_kernels and value.shape[0] == 1 and is_channels_last(c.builder, value):
            return _normalized_pixels(c, value, value.shape[1])
        normal = _standardized(c.builder, value, [0, *range(2, len(value.shape))], c["eps"])
        return _affine(c.builder, normal, gain, bias)
    if c.builder.has_kernels and (variance := constant(c.floats("running_var"))) is not None:
        scale = dense(c.builder.constant((variance + c["eps"]).rsqrt()).buffer, variance.shape)
    else:
        scale = c.builder.copy(c.builder.formula("1 / sqrtf({0} + {1})", c["running_var"], c["eps"]))
    arguments = value, c["running_mean"].arrange(channels), scale.arrange(channels), gain or 1, bias or 0
    return apply(c, "({0} - {1}) * ({2} * {3}) + {4}", *arguments)


RULES = named(
    {
        "softmax _softmax log_softmax _log_softmax": tuned(
            _softmax, _softmax_nests, lambda c: c.result.shape
        ),
        "layer_norm native_layer_norm rms_norm": tuned(_layer_norm, _layer_norm_nests),
        "group_norm native_group_norm": tuned(_group_norm, _group_norm_nests),
        "_native_batch_norm_legit _native_batch_norm_legit_functional": _batch_norm,
        "_native_batch_norm_legit_no_training": _batch_norm,
    }
)
