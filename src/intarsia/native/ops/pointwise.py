"""Elementwise operators. Each only extends a formula, so that a chain of them becomes one loop."""

import re
from collections.abc import Callable
from typing import Any

import torch

from intarsia.graph.sizes import Expr, product
from intarsia.native.ir.values import BOOL, DOUBLE, FLOAT, INTEGERS, Apply, Number, Read, Term, Value, cast
from intarsia.native.ops.context import Context, Rule, named, require

# Each passes NaN on, as PyTorch does.
_MAXIMUM = "{0} > {1} || {0} != {0} ? {0} : {1}"
_MINIMUM = "{0} < {1} || {0} != {0} ? {0} : {1}"
# A call into libm, which no loop vectorizes, takes as long as about so many multiply-adds.
LIBM_WORK = 256


def number(argument: Any, dtype: torch.dtype) -> Term:
    """A number or a size, in this dtype."""
    if isinstance(argument, Expr):
        return cast(Number(argument, torch.int64), dtype)
    require(isinstance(argument, int | float), f"it can't compute with {type(argument).__name__} arguments")
    if dtype.is_floating_point:
        return Number(float(argument), dtype)
    if dtype == BOOL:
        return Number(int(bool(argument)), dtype)
    require(abs(argument) < 2**63 or argument == -(2**63), "a number doesn't fit the tensor's dtype")
    # PyTorch wraps it too, even for a comparison.
    ends = torch.iinfo(dtype)
    return Number((int(argument) - ends.min) % 2**ends.bits + ends.min, dtype)


def operand(c: Context, argument: Any, dtype: torch.dtype) -> Term:
    """A tensor or a number, in the result's shape and in this dtype."""
    if not isinstance(argument, Value):
        return number(argument, dtype)
    # A formula would be computed again for each copy that broadcasting makes.
    if not argument.is_cheap and product(argument.shape) != c.result.numel:
        argument = c.builder.copy(argument)
    return cast(argument.broadcast(c.result.shape).term, dtype)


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


def real_rule(template: str, *names: str) -> Callable[[Context], Value]:
    """In fp64 too, with libm's function in the place of each one like `sqrtf` or `wide_sin`."""
    wide = re.sub(r"wide_(\w+)\(|(\w+)f\(", r"\1\2(", template)
    return lambda c: float_rule(wide if c.result.dtype == DOUBLE else template, *names, only=(FLOAT, DOUBLE))(
        c
    )


def typed_rule(real: str | None, integer: str | None, *names: str) -> Callable[[Context], Value]:
    """A template for floats and one for integers. Booleans are computed as integers."""

    def lower(c: Context) -> Value:
        dtype = c.result.dtype
        if real and dtype.is_floating_point:
            return real_rule(real, *names)(c)
        template = f"({integer}) != 0" if dtype == BOOL else f"{integer}"
        return float_rule(template, *names, only=(BOOL, *INTEGERS) if integer else ())(c)

    return lower


def _arithmetic(template: str, *names: str) -> Rule:
    return typed_rule(template, template, *names)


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
        require(dtype in c.builder.dtypes, f"it has no kernels for {dtype}")
        return apply(c, f"{{0}} {symbol} {{1}}", c["self"], c["other"], dtype=dtype)

    return lower


def _test(template: str) -> Rule:
    return lambda c: apply(c, template, c["self"], dtype=DOUBLE if c["self"].dtype == DOUBLE else FLOAT)


def _clamp(c: Context) -> Value:
    value = c["self"]
    for template, sign, names in ((_MAXIMUM, "<", ("min", "min_val")), (_MINIMUM, ">", ("max", "max_val"))):
        for bound in (c[name] for name in names if c[name] is not None):
            # Two tests for NaN in a row keep GCC from vectorizing, and a plain number needs none.
            is_plain = isinstance(bound, int | float) and bound == bound
            value = apply(c, f"{{0}} {sign} {{1}} ? {{1}} : {{0}}" if is_plain else template, value, bound)
    return value


def _nan_to_num(c: Context) -> Value:
    if not (dtype := c.result.dtype).is_floating_point:
        return c["self"]
    defaults = {"nan": 0, "posinf": torch.finfo(dtype).max, "neginf": torch.finfo(dtype).min}
    values = (default if c[name] is None else c[name] for name, default in defaults.items())
    template = "either({0} != {0}, {1}, either({0} == INFINITY, {2}, either({0} == -INFINITY, {3}, {0})))"
    return apply(
        c, template.replace("either", "wide_either") if dtype == DOUBLE else template, c["self"], *values
    )


def choose(c: Context, condition: Value, yes: Any, no: Any) -> Value:
    operands = (operand(c, condition, BOOL), operand(c, yes, c.result.dtype), operand(c, no, c.result.dtype))
    return Value(c.result.shape, Apply("{0} ? {1} : {2}", operands, c.result.dtype))


def _where(c: Context) -> Value:
    require(c["self"] is not None, "it has no kernel for this overload")
    return choose(c, c["condition"], c["self"], c["other"])


def as_result(c: Context, argument: Any) -> Value:
    return Value(c.result.shape, operand(c, argument, c.result.dtype))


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
        "mul": lambda c: _arithmetic("{0} & {1}" if c.result.dtype == BOOL else "{0} * {1}", "other")(c),
        "neg": _arithmetic("-{0}"),
        "abs": typed_rule("fabsf({0})", "{0} < 0 ? -{0} : {0}"),
        "square": _arithmetic("{0} * {0}"),
        "maximum": _arithmetic(_MAXIMUM, "other"),
        "minimum": _arithmetic(_MINIMUM, "other"),
        "fmax": _arithmetic("({0} > {1}) | ({1} != {1}) ? {0} : {1}", "other"),
        "fmin": _arithmetic("({0} < {1}) | ({1} != {1}) ? {0} : {1}", "other"),
        "clamp clamp_min clamp_max hardtanh": _clamp,
        "copysign": real_rule("copysignf({0}, {1})", "other"),
        "sign sgn": typed_rule("(float)({0} > 0) - (float)({0} < 0)", "{0} > 0 ? 1 : {0} < 0 ? -1 : 0"),
        "lerp": real_rule(
            "fabsf({2}) < 0.5f ? {0} + {2} * ({1} - {0}) : {1} - ({1} - {0}) * (1.0f - {2})", "end", "weight"
        ),
        "addcmul": _arithmetic("{0} + {3} * {1} * {2}", "tensor1", "tensor2", "value"),
        "addcdiv": real_rule("{0} + {3} * {1} / {2}", "tensor1", "tensor2", "value"),
        "nan_to_num": _nan_to_num,
        "isnan": _test("{0} != {0}"),
        "isinf": _test("({0} == INFINITY) | ({0} == -INFINITY)"),
        "isfinite": _test("({0} < INFINITY) & ({0} > -INFINITY)"),
        "signbit": _test("copysign(1, {0}) < 0"),
        "eq": _comparison("=="),
        "ne": _comparison("!="),
        "lt": _comparison("<"),
        "le": _comparison("<="),
        "gt": _comparison(">"),
        "ge": _comparison(">="),
        "where": _where,
        "masked_fill": lambda c: choose(c, c["mask"], c["value"], c["self"]),
        "tril": _triangle("<="),
        "triu": _triangle(">="),
        "_to_copy": lambda c: as_result(c, c["self"]),
        "copy": lambda c: as_result(c, c["src"]),
    }
)
