"""The formulas in a contract. They are parsed and interpreted, never given to Python to evaluate."""

import ast
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from intarsia.errors import suggest

Names = Mapping[str, Any]
_MAX_LENGTH = 500
_OPERATORS: Mapping[type, Callable[..., torch.Tensor]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: torch.logical_not,
    ast.And: torch.logical_and,
    ast.Or: torch.logical_or,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def _gamma(names: Names, count: torch.Tensor) -> torch.Tensor:
    """The classical bound on the relative error of `count` roundings in a row."""
    total = count * names["u"]
    return torch.where(total < 1, total / (1 - total), torch.inf)


def same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _close(names: Names, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    # Subtracting before widening keeps the low bits of large integers. A gap that wraps is no small one.
    gap = torch.maximum((a - b).double().abs(), (a.double() - b.double()).abs())
    return same(a, b) | (a.isfinite() & b.isfinite() & (gap <= names["tolerance"]))


# Each with the number of its arguments. `sum`, `max` and `min` work along the last dimension.
_FUNCTIONS: Mapping[str, tuple[int, Callable[..., torch.Tensor]]] = {
    "abs": (1, lambda _, x: x.abs()),
    "sqrt": (1, lambda _, x: x.sqrt()),
    "finite": (1, lambda _, x: x.isfinite()),
    "nan": (1, lambda _, x: x.isnan()),
    "whole": (1, lambda _, x: (x == x.round()).all()),
    "sum": (1, lambda _, x: x.sum(-1, keepdim=True)),
    "max": (1, lambda _, x: x.amax(-1, keepdim=True)),
    "min": (1, lambda _, x: x.amin(-1, keepdim=True)),
    "gamma": (1, _gamma),
    "same": (2, lambda _, a, b: same(a, b)),
    "close": (2, _close),
}


@dataclass(frozen=True)
class Formula:
    text: str
    names: frozenset[str]
    evaluate: Callable[[Names], torch.Tensor]


def parse_formula(text: str, allowed: Collection[str]) -> Formula:
    """Raises `ValueError` with the cause. `allowed` are the names that the formula may use."""
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"a formula may have at most {_MAX_LENGTH} characters")
    try:
        tree = ast.parse(text, mode="eval").body
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        return Formula(text, frozenset(names & set(allowed)), _compile(tree, allowed))
    except (SyntaxError, RecursionError, MemoryError, OverflowError):
        raise ValueError(f"{text!r} is not a formula") from None


def _compile(node: ast.expr, allowed: Collection[str]) -> Callable[[Names], torch.Tensor]:
    def apply(function: Callable[..., torch.Tensor], *operands: ast.expr) -> Callable[[Names], torch.Tensor]:
        parts = [_compile(operand, allowed) for operand in operands]
        return lambda names: function(names, *(part(names) for part in parts))

    def plain(kind: ast.AST, *operands: ast.expr) -> Callable[[Names], torch.Tensor]:
        return apply(lambda _, *values: _OPERATORS[type(kind)](*values), *operands)

    match node:
        case ast.Constant(int() | float() as value):
            number = torch.tensor(float(value), dtype=torch.float64)
            return lambda _: number
        case ast.Name(name):
            if name not in allowed:
                raise ValueError(f"{name!r} means nothing here. {suggest(name, allowed)}")
            return lambda names: _as_tensor(names[name])
        case ast.UnaryOp(kind, operand) if type(kind) in _OPERATORS:
            return plain(kind, operand)
        case ast.BinOp(left, kind, right) if type(kind) in _OPERATORS:
            return plain(kind, left, right)
        case ast.BoolOp(kind, [first, *rest]):
            return plain(kind, first, rest[0] if len(rest) == 1 else ast.BoolOp(kind, rest))
        case ast.Compare(left, [kind], [right]) if type(kind) in _OPERATORS:
            return plain(kind, left, right)
        case ast.Compare(left, [kind, *kinds], [middle, *rest]) if kinds:
            return plain(ast.And(), ast.Compare(left, [kind], [middle]), ast.Compare(middle, kinds, rest))
        case ast.Call(ast.Name(name), arguments, []):
            if name not in _FUNCTIONS:
                raise ValueError(f"there is no function {name!r}. {suggest(name, _FUNCTIONS)}")
            if len(arguments) != _FUNCTIONS[name][0]:
                raise ValueError(f"{name} takes {_FUNCTIONS[name][0]} arguments, not {len(arguments)}")
            return apply(_FUNCTIONS[name][1], *arguments)
    raise ValueError(
        f"{ast.unparse(node)!r} is not allowed: use numbers, names, arithmetic, comparisons and calls"
    )


def _as_tensor(value: Any) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)
