"""Sizes that depend on the input's shape, such as `384*batch*length`.

A size is an integer polynomial in a canonical form, so equal sizes compare equal. That is what lets
the kernel generator prove, once for all shapes, that a reshape needs no copy.
"""

import ast
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch

_MAX_TEXT = 2000
_MAX_TERMS = 256
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": lambda a, b: np.minimum(a, b) if _has_array(a, b) else torch.sym_min(a, b),
    "max": lambda a, b: np.maximum(a, b) if _has_array(a, b) else torch.sym_max(a, b),
}
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


@dataclass(frozen=True, order=True)
class _Factor:
    """A symbol, or a call of one of `_FUNCTIONS`."""

    text: str
    function: str = field(default="", compare=False)
    operands: "tuple[Size, ...]" = field(default=(), compare=False)

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        if not self.function:
            return values[self.text]
        return _FUNCTIONS[self.function](*(evaluate(operand, values) for operand in self.operands))


_Terms: TypeAlias = tuple[tuple[tuple[_Factor, ...], int], ...]


@dataclass(frozen=True)
class Expr:
    """A size that is not a plain integer: a sum of products, each with its coefficient."""

    terms: _Terms

    def __add__(self, other: "Size") -> "Size":
        return _collect(self.terms + _terms(other)) if other else self

    def __mul__(self, other: "Size") -> "Size":
        if not isinstance(other, Expr):
            return Expr(tuple((factors, a * other) for factors, a in self.terms)) if other else 0
        return _collect((tuple(sorted(f + g)), a * b) for f, a in self.terms for g, b in other.terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    def __floordiv__(self, other: "Size") -> "Size":
        return call("floordiv", self, other)

    def __repr__(self) -> str:
        products = (
            ([] if coefficient == 1 and factors else [str(coefficient)]) + [factor.text for factor in factors]
            for factors, coefficient in reversed(self.terms)
        )
        return " + ".join("*".join(parts) for parts in products).replace("+ -", "- ")


Size: TypeAlias = int | Expr


@dataclass(frozen=True)
class Range:
    """The values that a symbol may take. `high` is None when there is no limit."""

    low: int
    high: int | None
    typical: int

    def __contains__(self, value: int) -> bool:
        return self.low <= value and (self.high is None or value <= self.high)

    def __str__(self) -> str:
        return f"{self.low} or more" if self.high is None else f"{self.low} to {self.high}"


@dataclass(frozen=True)
class Guard:
    """A condition on sizes that a graph relies on, such as `mod(height, 16) == 0`."""

    left: Size
    comparison: str
    right: Size

    def __post_init__(self) -> None:
        if self.comparison not in _COMPARISONS:
            raise ValueError(f"{self.comparison!r} is not a comparison")

    @property
    def takes_one_for_two(self) -> bool:
        """Export reasons as if no size were 1, and capture tests that size against the model instead."""
        # It tests each size alone, so a true comparison of two of them must still be made.
        compares = self.comparison != "!=" and {self.left, self.right}.isdisjoint({1, 2})
        return not compares or len(symbols_in(self.left) | symbols_in(self.right)) < 2

    def holds(self, values: Mapping[str, Any]) -> bool:
        if self.takes_one_for_two:
            values = {name: value + (value == 1) for name, value in values.items()}
        return self.holds_exactly(values)

    def holds_exactly(self, values: Mapping[str, int]) -> bool:
        return _COMPARISONS[self.comparison](evaluate(self.left, values), evaluate(self.right, values))

    def __str__(self) -> str:
        return f"{self.left} {self.comparison} {self.right}"


def symbol(name: str) -> Expr:
    return Expr((((_Factor(name),), 1),))


def call(function: str, left: Size, right: Size) -> Size:
    """`floordiv`, `mod`, `min` or `max` of two sizes."""
    if isinstance(left, int) and isinstance(right, int):
        return _FUNCTIONS[function](left, right)
    if function in ("floordiv", "mod") and (exact := quotient(left, right)) is not None:
        return exact if function == "floordiv" else 0
    return Expr((((_Factor(f"{function}({left}, {right})", function, (left, right)),), 1),))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is plainly a whole number for every shape."""
    if size == divisor and divisor != 0:
        return 1
    if len(_terms(divisor)) != 1:
        return None
    ((common, scale),) = _terms(divisor)
    if any(
        coefficient % scale or Counter(common) - Counter(factors) for factors, coefficient in _terms(size)
    ):
        return None
    return _collect(
        (tuple(sorted((Counter(factors) - Counter(common)).elements())), coefficient // scale)
        for factors, coefficient in _terms(size)
    )


def evaluate(size: Size, values: Mapping[str, Any]) -> Any:
    """The size's value. Symbols may stand for integers, arrays of them, or `torch.SymInt`s during tracing."""
    if isinstance(size, int):
        return size
    return sum(
        math.prod((factor.evaluate(values) for factor in factors), start=coefficient)
        for factors, coefficient in size.terms
    )


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """The size with some of its symbols replaced."""

    def replaced(factor: _Factor) -> Size:
        if factor.function:
            return call(factor.function, *(substitute(operand, values) for operand in factor.operands))
        return values.get(factor.text, symbol(factor.text))

    return sum(product(map(replaced, factors)) * coefficient for factors, coefficient in _terms(size))


def symbols_in(size: Size) -> set[str]:
    found: set[str] = set()
    for factors, _ in _terms(size):
        for factor in factors:
            found.update(*(map(symbols_in, factor.operands) if factor.function else [[factor.text]]))
    return found


def solve(size: Size, value: Any) -> tuple[str, Any] | None:
    """The symbol and its value, if `size` has the form `a*symbol + b`."""
    terms = dict(_terms(size))
    constant = terms.pop((), 0)
    match list(terms.items()):
        case [((_Factor(name, ""),), scale)]:
            return name, (value - constant) // scale
    return None


def parse(text: str) -> Size:
    """Read what `str(size)` wrote. The text is parsed, never run."""
    try:
        if len(text) > _MAX_TEXT:
            raise ValueError("it is too long")
        return _from_syntax(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError, ZeroDivisionError) as error:
        raise ValueError(f"{text[:60]!r} is not a size: {error}") from None


def _from_syntax(node: ast.expr) -> Size:
    match node:
        case ast.Constant(value) if type(value) is int:
            return value
        case ast.Name(name):
            return symbol(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_from_syntax(operand)
        case ast.BinOp(left, ast.Add(), right):
            return _from_syntax(left) + _from_syntax(right)
        case ast.BinOp(left, ast.Sub(), right):
            return _from_syntax(left) - _from_syntax(right)
        case ast.BinOp(left, ast.Mult(), right):
            return _from_syntax(left) * _from_syntax(right)
        case ast.Call(ast.Name(function), [left, right], []) if function in _FUNCTIONS:
            return call(function, _from_syntax(left), _from_syntax(right))
    raise ValueError(f"it may hold only integers, names, +, -, * and {', '.join(_FUNCTIONS)}")


def _has_array(left: Any, right: Any) -> bool:
    return isinstance(left, np.ndarray) or isinstance(right, np.ndarray)


def _terms(size: Size) -> _Terms:
    if isinstance(size, Expr):
        return size.terms
    return (((), size),) if size else ()


def _collect(terms: Iterable[tuple[tuple[_Factor, ...], int]]) -> Size:
    sums: dict[tuple[_Factor, ...], int] = {}
    for factors, coefficient in terms:
        sums[factors] = sums.get(factors, 0) + coefficient
    if len(sums) > _MAX_TERMS:
        raise ValueError(f"a size has over {_MAX_TERMS} terms")
    kept = tuple(sorted(term for term in sums.items() if term[1]))
    return Expr(kept) if any(factors for factors, _ in kept) else sums.get((), 0)
