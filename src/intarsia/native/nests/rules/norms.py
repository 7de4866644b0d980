"""Softmax and normalizations."""

from collections.abc import Sequence
from typing import Any

import torch

from intarsia.native.codegen.nest_builder import NestBuilder, nests_of
from intarsia.native.ir.values import Value
from intarsia.native.nests.rules.reductions import mean_of, moments
from intarsia.native.ops.context import Context, named
from intarsia.native.ops.pointwise import FLOAT


def _softmax(c: Context) -> Value:
    b = nests_of(c)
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


def _per_channel(c: Context, name: str) -> Any:
    return c[name] and c[name].arrange([0, *[None] * (len(c.result.shape) - 2)])


def _layer_norm(c: Context) -> Value:
    b, value = nests_of(c), c.floats("input")
    axes = range(len(value.shape) - len(c["normalized_shape"]), len(value.shape))
    if c.node.kind != "aten.rms_norm":
        return _affine(b, _standardized(b, value, axes, c["eps"]), c["weight"], c["bias"])
    square = mean_of(b, b.formula("{0} * {0}", value := b.settle(value)), axes)
    inverse = b.formula(
        "1 / sqrtf({0} + {1})", square, torch.finfo(FLOAT).eps if c["eps"] is None else c["eps"]
    )
    return _affine(b, b.formula("{0} * {1}", value, inverse), c["weight"], None)


def _group_norm(c: Context) -> Value:
    b, groups = nests_of(c), c["num_groups"] or c["group"]
    batches, channels, *rest = c.result.shape
    value = b.reshape(c.floats("input"), (batches, groups, channels // groups, *rest))
    factors = [
        own and b.reshape(own, (groups, channels // groups, *[1] * len(rest)))
        for own in (c["weight"], c["bias"])
    ]
    normal = _standardized(b, value, range(2, len(value.shape)), c["eps"])
    return b.reshape(_affine(b, normal, *factors), c.result.shape)


def _batch_norm(c: Context) -> Value:
    b, value = nests_of(c), c.floats("input")
    if c["training"]:
        normal = _standardized(b, value, [0, *range(2, len(value.shape))], c["eps"])
    else:
        inverse = b.formula("1 / sqrtf({0} + {1})", _per_channel(c, "running_var"), c["eps"])
        normal = b.formula("({0} - {1}) * {2}", value, _per_channel(c, "running_mean"), inverse)
    return _affine(b, normal, _per_channel(c, "weight"), _per_channel(c, "bias"))


RULES = named(
    {
        "softmax _softmax log_softmax _log_softmax": _softmax,
        "layer_norm native_layer_norm rms_norm": _layer_norm,
        "group_norm native_group_norm": _group_norm,
        "_native_batch_norm_legit _native_batch_norm_legit_functional": _batch_norm,
        "_native_batch_norm_legit_no_training": _batch_norm,
    }
)
