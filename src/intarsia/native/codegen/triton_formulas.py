"""The generator's C formulas as Triton expressions."""

import re

from intarsia.native.ir.values import UnsupportedError

_TOKEN = re.compile(r"\{\d+\}|\d+\.?\d*(?:e[-+]?\d+)?f?|\w+|[<>=!]=|&&|\|\||\S")
# C's binary operators, from the loosest to the tightest.
_LEVELS = [level.split() for level in ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "+ -", "* / %")]
_CASTS = {"float": "tl.float32", "i64": "tl.int64", "int32_t": "tl.int32", "uint8_t": "tl.int1"}
_CONSTANTS = {"INFINITY": 'float("inf")', "NAN": 'float("nan")', "total": "total"}
_BUILT_IN = {
    **{f"{name}f": f"tl.{name}" for name in ("sin", "cos", "floor", "ceil", "log")},
    **{f"wide_{name}": f"tl.{name}" for name in ("sin", "cos", "exp2", "log2")},
    **{
        # The plain one is approximate on a GPU.
        "sqrtf": "tl.sqrt_rn",
        "fabsf": "tl.abs",
        "exponential": "tl.exp",
        "logarithm": "tl.log",
        "error_function": "tl.erf",
        "either": "tl.where",
    },
}
HELPERS = {
    "sigmoid": "1 / (1 + tl.exp(-x))",
    "exp_minus_one": (
        "tl.where(tl.abs(x) < 0.1, x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x / 120)))), "
        "tl.exp(x) - 1)"
    ),
    "log_one_plus": 'tl.where((1 + x == 1) | (x == float("inf")), x, tl.log(1 + x) * (x / ((1 + x) - 1)))',
    "hyperbolic_tangent": (
        "tl.where(x < 0, 1, -1) * exp_minus_one(-2 * tl.abs(x)) / (tl.exp(-2 * tl.abs(x)) + 1)"
    ),
    "soft_plus": "tl.where(x > 0, x, 0) + log_one_plus(tl.exp(-tl.abs(x)))",
    "mish": "x * hyperbolic_tangent(soft_plus(x))",
    "gelu": "0.5 * x * (1 + tl.erf(x * 0.70710678))",
    "gelu_tanh": "x * sigmoid(1.59576912 * (x + 0.044715 * x * x * x))",
}
"""Functions of `x`. Each uses only those before it."""


def to_triton(template: str) -> str:
    """The result has the same `{0}`, `{1}` and so on."""
    tokens = [*_TOKEN.findall(template), ""]

    def takes(*wanted: str) -> str:
        return tokens.pop(0) if tokens[0] in wanted else ""

    def choice() -> str:
        condition = binary(0)
        if not takes("?"):
            return condition
        yes, _, no = choice(), takes(":"), choice()
        return f"tl.where({condition}, {yes}, {no})"

    def binary(level: int) -> str:
        if level == len(_LEVELS):
            return unary()
        text = binary(level + 1)
        while sign := takes(*_LEVELS[level]):
            text = f"({text} {sign[0] if sign in ('||', '&&') else sign} {binary(level + 1)})"
        return text

    def unary() -> str:
        token = tokens.pop(0)
        if token in ("-", "~", "!"):
            # Triton's minus subtracts from zero, which loses the sign of a zero.
            return {"-": "({} * -1)", "~": "(~{})", "!": "({} == 0)"}[token].format(unary())
        if token == "(" and (kind := takes(*_CASTS)) and takes(")"):
            return f"tl.cast({unary()}, {_CASTS[kind]})"
        if token == "(":
            return (choice(), takes(")"))[0]
        if not takes("("):
            return _CONSTANTS.get(token, token.removesuffix("f"))
        if token not in _BUILT_IN and token not in HELPERS:
            raise UnsupportedError(f"it has no {token.removesuffix('f').removeprefix('wide_')} in Triton")
        operands = [choice()]
        while takes(",", ")") == ",":
            operands.append(choice())
        return f"{_BUILT_IN.get(token, token)}({', '.join(operands)})"

    return choice()
