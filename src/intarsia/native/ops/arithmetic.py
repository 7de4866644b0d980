"""Division, powers, rounding and bits, as formulas with PyTorch's wrapping and errors."""

import torch

from intarsia.native.ir.values import BOOL, FLOAT, INTEGERS, Value
from intarsia.native.ops.context import Context, Rule, named, require
from intarsia.native.ops.pointwise import apply, float_rule, real_rule, typed_rule

_POWERS = {
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "sqrtf({0})",
    -0.5: "1 / sqrtf({0})",
    -1: "1 / {0}",
    -2: "1 / ({0} * {0})",
}


def _division(real: str, function: str, plain: str = "") -> Rule:
    """`plain` is for integers whose divisor is a positive number, and is what Triton can take too."""

    def lower(c: Context) -> Value:
        divisor, dtype = c["other"], c.result.dtype
        is_safe = dtype in INTEGERS and isinstance(divisor, int) and 0 < divisor <= torch.iinfo(dtype).max
        require(
            is_safe or dtype not in INTEGERS or c.builder.has_kernels, "it divides only by a positive number"
        )
        return typed_rule(real, plain if plain and is_safe else f"{function}({{0}}, {{1}}, &bad)", "other")(c)

    return lower


_DIVISIONS = {
    None: real_rule("{0} / {1}", "other"),
    "trunc": _division("truncf({0} / {1})", "integer_quotient"),
    "floor": _division("real_floor_quotient({0}, {1})", "integer_floor_quotient"),
}


def _divide(c: Context) -> Value | list[Value]:
    require(c["rounding_mode"] in _DIVISIONS, "it has no such rounding")
    return _DIVISIONS[c["rounding_mode"]](c)


def _power(c: Context) -> Value:
    exponent = c["exponent"]
    if isinstance(exponent, int | float) and exponent in _POWERS:
        template = _POWERS[exponent]
        return typed_rule(template, template if exponent in (1, 2, 3) else None)(c)
    return typed_rule("wide_pow({0}, {1})", "integer_power({0}, {1})", "exponent")(c)


def _round(c: Context) -> Value:
    if not (decimals := c["decimals"]):
        return typed_rule("nearbyintf({0})", "{0}")(c)
    require(c.result.dtype == FLOAT and abs(decimals) < 300, "it rounds only fp32 to decimals")
    template = "nearbyintf({0} * {1}) / {1}" if decimals > 0 else "nearbyintf({0} / {1}) * {1}"
    return apply(c, template, c["self"], 10.0 ** abs(decimals))


def _shift(function: str) -> Rule:
    return lambda c: typed_rule(None, f"{function}({{0}}, {{1}}, {8 * c.result.dtype.itemsize})", "other")(c)


def _common_divisor(c: Context) -> Value:
    sizes = (apply(c, "{0} < 0 ? -{0} : {0}", c[name]) for name in ("self", "other"))
    return apply(c, "common_divisor({0}, {1})", *sizes)


def _bitwise(symbol: str) -> Rule:
    return float_rule(f"{{0}} {symbol} {{1}}", "other", only=(BOOL, *INTEGERS))


RULES = named(
    {
        "div": _divide,
        "floor_divide": _DIVISIONS["floor"],
        "fmod": _division("real_rest({0}, {1})", "integer_rest", "{0} % {1}"),
        "remainder": _division(
            "real_floor_rest({0}, {1})", "integer_floor_rest", "{0} % {1} + ({0} % {1} < 0 ? {1} : 0)"
        ),
        "gcd": _common_divisor,
        "pow": _power,
        "round": _round,
        **{name: typed_rule(f"{name}f({{0}})", "{0}") for name in ("floor", "ceil", "trunc")},
        "frac": real_rule("{0} - truncf({0})"),
        "__lshift__ bitwise_left_shift": _shift("shift_left"),
        "__rshift__ bitwise_right_shift": _shift("shift_right"),
        "__and__ bitwise_and logical_and": _bitwise("&"),
        "__or__ bitwise_or logical_or": _bitwise("|"),
        "__xor__ bitwise_xor logical_xor": _bitwise("^"),
        "bitwise_not logical_not": lambda c: apply(
            c, "!{0}" if c.result.dtype == BOOL else "~{0}", c["self"]
        ),
    }
)
