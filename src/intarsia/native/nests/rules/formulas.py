"""More elementwise operators."""

from intarsia.native.ir.values import Value
from intarsia.native.ops.context import Context, Rule, named, require
from intarsia.native.ops.pointwise import FLOAT, apply, float_rule

_SELU = "1.05070099f * either({0} > 0, {0}, 1.67326324f * exp_minus_one({0}))"
_LIBM = "tan asin acos atan sinh cosh asinh acosh atanh erfc exp2 log2 log10 trunc"


def _test(template: str) -> Rule:
    return lambda c: apply(c, template, c["self"], dtype=FLOAT)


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


def _round(c: Context) -> Value:
    require(not c["decimals"], "it rounds only to whole numbers")
    return float_rule("rintf({0})")(c)


def _nan_to_num(c: Context) -> Value:
    largest = 3.4028234663852886e38
    defaults = {"nan": 0, "posinf": largest, "neginf": -largest}
    values = (default if c[name] is None else c[name] for name, default in defaults.items())
    template = "{0} != {0} ? {1} : {0} == INFINITY ? {2} : {0} == -INFINITY ? {3} : {0}"
    return apply(c, template, c.floats("self"), *values)


RULES = named(
    {
        "log": float_rule("logarithm({0})"),
        "log1p": float_rule("log_one_plus({0})"),
        "expm1": float_rule("exp_minus_one({0})"),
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
        "sign sgn": float_rule("(float)({0} > 0) - (float)({0} < 0)"),
        "frac": float_rule("{0} - truncf({0})"),
        "round": _round,
        "lerp": float_rule("{0} + {2} * ({1} - {0})", "end", "weight"),
        "addcmul": float_rule("{0} + {3} * {1} * {2}", "tensor1", "tensor2", "value"),
        "addcdiv": float_rule("{0} + {3} * {1} / {2}", "tensor1", "tensor2", "value"),
        "xlogy": float_rule("either(({0} == 0) & ({1} == {1}), 0, {0} * logarithm({1}))", "other"),
        "logaddexp": float_rule(
            "either({0} == {1}, {0} + 0.693147181f, either({0} > {1}, {0}, {1}) + "
            "soft_plus(-fabsf({0} - {1})))",
            "other",
        ),
        "nan_to_num": _nan_to_num,
        "isnan": _test("{0} != {0}"),
        "isinf": _test("fabsf({0}) == INFINITY"),
        "isfinite": _test("fabsf({0}) < INFINITY"),
        "fill": lambda c: apply(c, "{0}", c["value"]),
        **{name: float_rule(f"{name}f({{0}})") for name in _LIBM.split()},
        **{
            name: float_rule(f"{name}f({{0}}, {{1}})", "other")
            for name in ("atan2", "hypot", "copysign", "fmod", "fmax", "fmin")
        },
    }
)
