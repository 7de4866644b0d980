"""Exponentials, logarithms, trigonometry and their kin, as formulas."""

from intarsia.native.ir.values import DOUBLE, FLOAT, Value
from intarsia.native.ops.context import Context, Rule, named, require, tuned
from intarsia.native.ops.pointwise import LIBM_WORK, float_rule, real_rule

_WIDE = "sin cos tan asin acos atan sinh cosh asinh acosh atanh exp2 log2 log10"


def _own(name: str, function: str) -> Rule:
    """Our function in fp32, and libm's of this name in fp64."""
    return lambda c: float_rule(
        f"{name if c.result.dtype == DOUBLE else function}({{0}})", only=(FLOAT, DOUBLE)
    )(c)


def _from_libm(name: str, *names: str) -> Rule:
    def lower(c: Context) -> Value:
        require(c.builder.has_kernels or name == "erfc", "it has no kernel for this operator")
        c.builder.limit_plain_work(LIBM_WORK * c.result.numel)
        return real_rule(f"{name}f({{0}}{', {1}' if names else ''})", *names)(c)

    return lower


RULES = named(
    {
        "exp": _own("exp", "exponential"),
        "expm1": _own("expm1", "exp_minus_one"),
        "tanh": _own("tanh", "hyperbolic_tangent"),
        "erf": _own("erf", "error_function"),
        # Models floor logarithms into buckets, so the backend's are rounded to the nearest.
        "log": tuned(_own("log", "wide_log"), _own("log", "logarithm")),
        "log1p": tuned(_own("log1p", "wide_log1p"), _own("log1p", "log_one_plus")),
        **{name: _own(name, f"wide_{name}") for name in _WIDE.split()},
        "atan2": real_rule("wide_atan2({0}, {1})", "other"),
        "hypot": real_rule("wide_hypot({0}, {1})", "other"),
        "sqrt": real_rule("sqrtf({0})"),
        "rsqrt": real_rule("1 / sqrtf({0})"),
        "reciprocal": real_rule("1 / {0}"),
        "erfc": _from_libm("erfc"),
        "lgamma": _from_libm("lgamma"),
        "nextafter": _from_libm("nextafter", "other"),
        "xlogy": float_rule("either(({0} == 0) & ({1} == {1}), 0, {0} * logarithm({1}))", "other"),
        "logaddexp": float_rule(
            "either({0} == {1}, {0} + 0.693147181f, either({0} > {1}, {0}, {1}) + "
            "soft_plus(-fabsf({0} - {1})))",
            "other",
        ),
    }
)
