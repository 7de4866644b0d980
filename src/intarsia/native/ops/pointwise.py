"""Elementwise operators. Each only extends a formula, so that a chain of them becomes one loop."""

from collections.abc import Callable
from typing import Any

import torch

from intarsia.graph.sizes import Expr, product
from intarsia.native.ir.values import BOOL, C_TYPES, FLOAT, Apply, Number, Read, Term, Value, cast
from intarsia.native.ops.context import Context, Rule, named, require, tuned

# Each passes NaN on, as PyTorch does.
_MAXIMUM = "{0} > {1} || {0} != {0} ? {0} : {1}"
_MINIMUM = "{0} < {1} || {0} != {0} ? {0} : {1}"
_POWERS = {
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "sqrtf({0})",
    -0.5: "1 / sqrtf({0})",
    -1: "1 / {0}",
    -2: "1 / ({0} * {0})",
}
_LIBM = "tan asin acos atan sinh cosh asinh acosh atanh erfc exp2 log2 log10"
_LIBM_PAIRS = "atan2 hypot fmod fmax fmin"
# A call into libm, which no loop vectorizes, takes as long as about so many multiply-adds.
LIBM_WORK = 256


def operand(c: Context, argument: Any, dtype: torch.dtype) -> Term:
    """A tensor or a number, in the result's shape and in this dtype."""
    if isinstance(argument, Value):
        # A formula would be computed again for each copy that broadcasting makes.
        if not argument.is_cheap and product(argument.shape) != c.result.numel:
            argument = c.builder.copy(argument)
        return cast(argument.broadcast(c.result.shape).term, dtype)
    if isinstance(argument, Expr):
        return cast(Number(argument, torch.int64), dtype)
    require(isinstance(argument, int | float), f"it can't compute with {type(argument).__name__} arguments")
    if dtype == FLOAT:
        return Number(float(argument), dtype)
    require(abs(argument) < 2**63 or argument == -(2**63), "a number doesn't fit the tensor's dtype")
    if dtype == torch.int32:
        # PyTorch wraps it too, even for a comparison.
        argument = (int(argument) + 2**31) % 2**32 - 2**31
    return Number(int(bool(argument) if dtype == BOOL else argument), dtype)


def apply(c: Context, template: str, *arguments: Any, dtype: torch.dtype | None = None) -> Value:
    """The template over these arguments, computed in `dtype`, which is the result's unless given."""
    operands = tuple(operand(c, argument, dtype or c.result.dtype) for argument in arguments)
    return Value(c.result.shape, Apply(template, operands, c.result.dtype))


def float_rule(
    template: str, *names: str, only: tuple[torch.dtype, ...] = (FLOAT,)
) -> Callable[[Context], Value]:
    def lower(c: Context) -> Value:
        require(c.result.dtype in only, f"it has no kernel for this operator on {c.result.dtype}")
        arguments = [c[name] for name in ("self", *names)]
        require(None not in arguments and len(c.node.outputs) == 1, "it has no kernel for this overload")
        return apply(c, template, *arguments)

    return lower


def _from_libm(template: str, *names: str) -> Rule:
    def lower(c: Context) -> Value:
        c.builder.limit_plain_work(LIBM_WORK * c.result.numel)
        return float_rule(template, *names)(c)

    return lower


def _arithmetic(template: str, *names: str) -> Rule:
    return float_rule(template, *names, only=(FLOAT, torch.int64, torch.int32))


def _bitwise(symbol: str) -> Rule:
    return float_rule(f"{{0}} {symbol} {{1}}", "other", only=(BOOL, torch.int64, torch.int32))


def _scaled(plain: str, scaled: str) -> Rule:
    return lambda c: (
        _arithmetic(plain, "other") if c["alpha"] == 1 else _arithmetic(scaled, "other", "alpha")
    )(c)


def _comparison(symbol: str) -> Rule:
    def lower(c: Context) -> Value:
        stand_ins: list[Any] = [
            torch.empty([1] if x.shape else [], dtype=x.dtype)
            if isinstance(x, Value)
            else 0
            if isinstance(x, Expr)
            else x
            for x in (c["self"], c["other"])
        ]
        dtype = torch.result_type(*stand_ins)
        require(dtype in C_TYPES, f"it has no kernels for {dtype}")
        return apply(c, f"{{0}} {symbol} {{1}}", c["self"], c["other"], dtype=dtype)

    return lower


def _test(template: str) -> Rule:
    return lambda c: apply(c, template, c["self"], dtype=FLOAT)


def _divide(c: Context) -> Value:
    require(c["rounding_mode"] is None, "it has no kernel for division with rounding")
    return float_rule("{0} / {1}", "other")(c)


def _remainder(c: Context) -> Value:
    """A divisor in a tensor could be zero, which stops a processor."""
    divisor = c["other"]
    require(
        isinstance(divisor, int) and 0 < divisor < 2**31, "it takes remainders only by a positive integer"
    )
    return float_rule("{0} % {1} + ({0} % {1} < 0 ? {1} : 0)", "other", only=(torch.int64, torch.int32))(c)


def _power(c: Context) -> Value:
    exponent = c["exponent"]
    known = isinstance(exponent, int | float) and exponent in _POWERS
    return (float_rule(_POWERS[exponent]) if known else float_rule("powf({0}, {1})", "exponent"))(c)


def _clamp(c: Context) -> Value:
    value = c["self"]
    for template, sign, names in ((_MAXIMUM, "<", ("min", "min_val")), (_MINIMUM, ">", ("max", "max_val"))):
        for bound in (c[name] for name in names if c[name] is not None):
            # Two tests for NaN in a row keep GCC from vectorizing, and a plain number needs none.
            is_plain = isinstance(bound, int | float) and bound == bound
            value = apply(c, f"{{0}} {sign} {{1}} ? {{1}} : {{0}}" if is_plain else template, value, bound)
    return value


def _round(c: Context) -> Value:
    require(not c["decimals"], "it rounds only to whole numbers")
    return float_rule("rintf({0})")(c)


def _nan_to_num(c: Context) -> Value:
    largest = 3.4028234663852886e38
    defaults = {"nan": 0, "posinf": largest, "neginf": -largest}
    values = (default if c[name] is None else c[name] for name, default in defaults.items())
    template = "{0} != {0} ? {1} : {0} == INFINITY ? {2} : {0} == -INFINITY ? {3} : {0}"
    return apply(c, template, c.floats("self"), *values)


def choose(c: Context, condition: Value, yes: Any, no: Any) -> Value:
    operands = (operand(c, condition, BOOL), operand(c, yes, c.result.dtype), operand(c, no, c.result.dtype))
    return Value(c.result.shape, Apply("{0} ? {1} : {2}", operands, c.result.dtype))


def _where(c: Context) -> Value:
    require(c["self"] is not None, "it has no kernel for this overload")
    return choose(c, c["condition"], c["self"], c["other"])


def _as_result(c: Context, argument: Any) -> Value:
    return Value(c.result.shape, operand(c, argument, c.result.dtype))


def _arange(c: Context) -> Value:
    start, step = c["start"] or 0, c["step"] or 1
    require(not isinstance(start, float) and not isinstance(step, float), "it counts only in integers")
    return Value(c.result.shape, cast(Read(None, start, (step,)), c.result.dtype))


def _triangle(symbol: str) -> Rule:
    def lower(c: Context) -> Value:
        above = Read(None, -c["diagonal"], (*[0] * (len(c.result.shape) - 2), -1, 1))
        return choose(c, Value(c.result.shape, Apply(f"{{0}} {symbol} 0", (above,), BOOL)), c["self"], 0)

    return lower


RULES = named(
    {
        "add": _scaled("{0} + {1}", "{0} + {2} * {1}"),
        "sub": _scaled("{0} - {1}", "{0} - {2} * {1}"),
        "rsub": _scaled("{1} - {0}", "{1} - {2} * {0}"),
        "mul": lambda c: (_bitwise("&") if c.result.dtype == BOOL else _arithmetic("{0} * {1}", "other"))(c),
        "div": _divide,
        "remainder": _remainder,
        "pow": _power,
        "neg": _arithmetic("-{0}"),
        "abs": lambda c: _arithmetic("fabsf({0})" if c.result.dtype == FLOAT else "{0} < 0 ? -{0} : {0}")(c),
        "square": _arithmetic("{0} * {0}"),
        "maximum": _arithmetic(_MAXIMUM, "other"),
        "minimum": _arithmetic(_MINIMUM, "other"),
        "clamp clamp_min clamp_max hardtanh": _clamp,
        "tanh": float_rule("hyperbolic_tangent({0})"),
        "erf": float_rule("error_function({0})"),
        "exp": float_rule("exponential({0})"),
        "reciprocal": float_rule("1 / {0}"),
        "rsqrt": float_rule("1 / sqrtf({0})"),
        "expm1": float_rule("exp_minus_one({0})"),
        "log": tuned(float_rule("logf({0})"), float_rule("logarithm({0})")),
        "log1p": tuned(float_rule("log1pf({0})"), float_rule("log_one_plus({0})")),
        **{name: float_rule(f"{name}f({{0}})") for name in ("sqrt", "sin", "cos", "floor", "ceil", "trunc")},
        **{name: _from_libm(f"{name}f({{0}})") for name in _LIBM.split()},
        **{name: _from_libm(f"{name}f({{0}}, {{1}})", "other") for name in _LIBM_PAIRS.split()},
        "copysign": float_rule("copysignf({0}, {1})", "other"),
        "sign sgn": float_rule("(float)({0} > 0) - (float)({0} < 0)"),
        "frac": float_rule("{0} - truncf({0})"),
        "round": _round,
        "lerp": float_rule(
            "fabsf({2}) < 0.5f ? {0} + {2} * ({1} - {0}) : {1} - ({1} - {0}) * (1.0f - {2})", "end", "weight"
        ),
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
        "eq": _comparison("=="),
        "ne": _comparison("!="),
        "lt": _comparison("<"),
        "le": _comparison("<="),
        "gt": _comparison(">"),
        "ge": _comparison(">="),
        "__and__ bitwise_and logical_and": _bitwise("&"),
        "__or__ bitwise_or logical_or": _bitwise("|"),
        "__xor__ bitwise_xor logical_xor": _bitwise("^"),
        "bitwise_not logical_not": lambda c: apply(
            c, "!{0}" if c.result.dtype == BOOL else "~{0}", c["self"]
        ),
        "where": _where,
        "masked_fill": lambda c: choose(c, c["mask"], c["value"], c["self"]),
        "tril": _triangle("<="),
        "triu": _triangle(">="),
        "_to_copy": lambda c: _as_result(c, c["self"]),
        "copy": lambda c: _as_result(c, c["src"]),
        "zeros zeros_like new_zeros": lambda c: _as_result(c, 0),
        "ones ones_like new_ones": lambda c: _as_result(c, 1),
        "full full_like new_full": lambda c: _as_result(c, c["fill_value"]),
        "fill": lambda c: _as_result(c, c["value"]),
        "scalar_tensor": lambda c: _as_result(c, c["s"]),
        "arange": _arange,
    }
)
