"""Activation functions, as formulas."""

from intarsia.native.ir.steps import Format, Weights
from intarsia.native.ir.values import Read, Value
from intarsia.native.ops.context import Context, named
from intarsia.native.ops.pointwise import apply, float_rule, typed_rule

_RELU, _RELU6 = "{0} < 0 ? 0 : {0}", "{0} < 0 ? 0 : {0} > 6 ? 6 : {0}"
_RELU6_SHIFTED = "({0} + 3 < 0 ? 0 : {0} + 3 > 6 ? 6 : {0} + 3)"
_SELU = "1.05070099f * either({0} > 0, {0}, 1.67326324f * exp_minus_one({0}))"
_GELU_AFTER = {Format.INT16: "close_gelu", Format.INT8: "rough_gelu"}


def _rounding_of(c: Context, value: Value) -> Format:
    """The format of the product whose plain result this is, if it is one."""
    buffer = value.term.buffer if isinstance(value.term, Read) else None
    maker = c.builder.last_writer(buffer)
    arguments = maker.arguments if maker and maker.writes[0] is buffer else ()
    return min((a.blocking.format for a in arguments if isinstance(a, Weights)), default=Format.FP32)


def _gelu(c: Context) -> Value:
    """It need not be much more exact than its operand."""
    name = _GELU_AFTER.get(_rounding_of(c, c["self"]), "gelu")
    return float_rule(name + ("_tanh({0})" if c["approximate"] == "tanh" else "({0})"))(c)


def _glu(c: Context) -> Value:
    value = c.floats("self")
    axis = c.axis("dim", len(value.shape))
    half = c.result.shape[axis]
    return apply(c, "{0} * sigmoid({1})", value.narrow(axis, 0, half), value.narrow(axis, half, half))


def _prelu(c: Context) -> Value:
    value, slope = c.floats("self"), c["weight"]
    if c.node.kind == "aten.prelu" and slope.shape:
        slope = slope.arrange([0, *[None] * (len(value.shape) - 2)] if value.shape else [])
    return apply(c, "either({0} > 0, {0}, {0} * {1})", value, slope)


RULES = named(
    {
        "relu": typed_rule(_RELU, _RELU),
        "relu6": typed_rule(_RELU6, _RELU6),
        "leaky_relu": float_rule("{0} > 0 ? {0} : {0} * {1}", "negative_slope"),
        "hardsigmoid": float_rule(_RELU6_SHIFTED + " / 6"),
        "hardswish": float_rule("{0} * " + _RELU6_SHIFTED + " / 6"),
        "gelu": _gelu,
        "silu": float_rule("{0} * sigmoid({0})"),
        "sigmoid": float_rule("sigmoid({0})"),
        "elu": float_rule(
            "{2} * either({0} > 0, {0}, {1} * exp_minus_one({0} * {3}))", "alpha", "scale", "input_scale"
        ),
        "celu": float_rule("either({0} > 0, {0}, {1} * exp_minus_one({0} / {1}))", "alpha"),
        "selu": float_rule(_SELU),
        "softplus": float_rule(
            "either({0} * {1} > {2}, {0}, soft_plus({0} * {1}) / {1})", "beta", "threshold"
        ),
        "log_sigmoid": float_rule("-soft_plus(-{0})"),
        "mish": float_rule("mish({0})"),
        "threshold": float_rule("{0} <= {1} ? {2} : {0}", "threshold", "value"),
        "hardshrink": float_rule("fabsf({0}) <= {1} ? 0 : {0}", "lambd"),
        "softshrink": float_rule("fabsf({0}) <= {1} ? 0 : {0} - copysignf({1}, {0})", "lambd"),
        "prelu _prelu_kernel": _prelu,
        "glu": _glu,
    }
)
