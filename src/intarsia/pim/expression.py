"""Index expressions, such as `y[b,n] += w[n,k] * x[b,k]`. They are parsed, and never evaluated."""

import ast
import math
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from intarsia.errors import InputError, suggest
from intarsia.pim.nest import ONE, Access, Index, Nest, Term

MOST_CHARACTERS = 500
MOST_VARIABLES = 8
MOST_TERMS = 8
MOST_ELEMENTS = 2**36
_FP16_MAX = 65504
_FP16_ROUNDS_TO_ZERO = 2**-25
_Product = tuple[float, tuple[Access, ...]]


@dataclass(frozen=True)
class Expression:
    """A nest that has no sizes yet."""

    output: Access
    products: tuple[_Product, ...]
    relu: bool

    @property
    def reads(self) -> list[Access]:
        return [access for _, factors in self.products for access in factors]

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(name for access in (self.output, *self.reads) for name in access.variables))

    def nest(self, extents: Mapping[str, int], resident: Collection[str] | None = None) -> Nest:
        """By default, the larger tensor of each summed product is resident, as weights are."""
        for name in set(resident or ()) - (tensors := {access.tensor for access in self.reads}):
            raise InputError(f"The kernel reads no tensor {name!r}. {suggest(name, tensors)}")

        def claim_to_the_banks(access: Access) -> tuple[bool, int]:
            return access.tensor in (resident or ()), math.prod(extents[name] for name in access.variables)

        terms = tuple(
            Term(scale, *[*sorted(factors, key=claim_to_the_banks, reverse=True), ONE, ONE][:2])
            for scale, factors in self.products
        )
        if resident is None:
            sums = len(self.variables) > len(self.output.variables)
            resident = {term.banked.tensor for term in terms if sums and term.held != ONE}
        for name in set(resident) - {term.banked.tensor for term in terms}:
            raise InputError(f"{name} can't be resident too: one tensor of a product goes to the registers.")
        sizes = {name: extents[name] for name in self.variables}
        nest = Nest(self.output, terms, sizes, self.relu, frozenset(resident))
        if nest.elements(nest.shapes) > MOST_ELEMENTS:
            raise InputError(f"Its tensors hold over {MOST_ELEMENTS:,} values, which is the limit.")
        return nest


def parse(text: str) -> Expression:
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"The kernel is over {MOST_CHARACTERS} characters long, which is the limit.")
    try:
        with warnings.catch_warnings(action="ignore"):
            expression = _statement(ast.parse(text.strip().replace("[]", "[()]")).body)
        _check(expression)
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else str(error)
        raise InputError(
            f"Can't compile {text!r}: {reason}. Write a kernel such as 'y[b,n] += w[n,k] * x[b,k]'."
        ) from None
    return expression


def _statement(body: list[ast.stmt]) -> Expression:
    match body:
        case [ast.AugAssign(target, ast.Add(), value)]:
            return Expression(_access(target), _products(value), relu=False)
        case [ast.Assign([target], ast.Call(ast.Name("relu"), [value], []))] | [
            ast.Assign([target], ast.Call(ast.Name("max"), [value, ast.Constant(0)], []))
        ]:
            expression = Expression(_access(target), _products(value), relu=True)
        case [ast.Assign([target], value)]:
            expression = Expression(_access(target), _products(value), relu=False)
        case _:
            raise ValueError("it must be one assignment, with = or +=")
    for name in expression.variables[len(expression.output.variables) :]:
        raise ValueError(f"the output lacks {name}, so it must be summed with +=")
    return expression


def _products(node: ast.expr) -> tuple[_Product, ...]:
    """The expression, multiplied out."""
    match node:
        case ast.Constant(int(number) | float(number)):
            return ((float(number), ()),)
        case ast.UnaryOp(ast.USub(), operand):
            return _times(((-1.0, ()),), _products(operand))
        case ast.BinOp(left, ast.Add(), right):
            return _products(left) + _products(right)
        case ast.BinOp(left, ast.Sub(), right):
            return _products(left) + _times(((-1.0, ()),), _products(right))
        case ast.BinOp(left, ast.Mult(), right):
            return _times(_products(left), _products(right))
        case ast.BinOp(left, ast.Div(), ast.Constant(int(number) | float(number))) if number:
            return _times(_products(left), ((1 / number, ()),))
        case ast.Subscript() | ast.Name():
            return ((1.0, (_access(node),)),)
    raise ValueError(
        f"a core can't compute {ast.unparse(node)}. It adds, multiplies, and takes relu of a whole result "
        "that is assigned with ="
    )


def _times(left: tuple[_Product, ...], right: tuple[_Product, ...]) -> tuple[_Product, ...]:
    if len(left) * len(right) > MOST_TERMS:
        raise ValueError(f"it has over {MOST_TERMS} terms")
    return tuple((a * b, ours + theirs) for a, ours in left for b, theirs in right)


def _access(node: ast.expr) -> Access:
    match node:
        case ast.Name(name):
            return Access(name, ())
        case ast.Subscript(ast.Name() | ast.Subscript() as inner, given):
            indices, start = given.elts if isinstance(given, ast.Tuple) else [given], _access(inner)
            return Access(start.tensor, start.indices + tuple(map(_index, indices)))
    raise ValueError(f"{ast.unparse(node)} is no tensor")


def _index(node: ast.expr) -> Index:
    strides = _strides(node)
    if max(strides.values(), default=0) > MOST_ELEMENTS:
        raise ValueError(f"the index {ast.unparse(node)} has a number over {MOST_ELEMENTS:,}")
    offset = strides.pop("", 0)
    return Index(tuple((+strides).items()), offset)


def _strides(node: ast.expr) -> Counter[str]:
    """The constant is under the empty name."""
    match node:
        case ast.Name(name):
            return Counter({name: 1})
        case ast.Constant(int(number)):
            return Counter({"": number})
        case ast.BinOp(left, ast.Add(), right):
            return _strides(left) + _strides(right)
        case ast.BinOp(ast.Constant(int(number)), ast.Mult(), inner) | ast.BinOp(
            inner, ast.Mult(), ast.Constant(int(number))
        ):
            return Counter({name: number * stride for name, stride in _strides(inner).items()})
    raise ValueError(
        f"the index {ast.unparse(node)} is not a sum of variables times whole numbers, as 2*i+k is"
    )


def _check(expression: Expression) -> None:
    output, variables = expression.output, expression.variables
    if output.indices != tuple(Index(((name, 1),)) for name in output.variables):
        raise ValueError("each index of the output must be a variable of its own")
    if not expression.reads or not 0 < len(variables) <= MOST_VARIABLES:
        raise ValueError(f"it must read a tensor, and have 1 to {MOST_VARIABLES} variables")
    if len(expression.products) > MOST_TERMS:
        raise ValueError(f"it has over {MOST_TERMS} terms")
    ranks: dict[str, int] = {}
    for access in expression.reads:
        if access.tensor == output.tensor:
            raise ValueError(f"it reads {output.tensor}, which it writes")
        if access.tensor in variables:
            raise ValueError(f"{access.tensor} is both a tensor and a variable")
        if ranks.setdefault(access.tensor, len(access.indices)) != len(access.indices):
            raise ValueError(f"{access.tensor} is used with different numbers of indices")
    for scale, factors in expression.products:
        written = " * ".join(map(str, factors)) or f"{scale:g}"
        if len(factors) > 2:
            raise ValueError(f"a core multiplies two tensors at a time, and {written} has {len(factors)}")
        if not abs(scale) <= _FP16_MAX:
            raise ValueError(f"the constant {scale:g} is too large for fp16")
        if 0 < abs(scale) <= _FP16_ROUNDS_TO_ZERO:
            raise ValueError(f"the constant {scale:g} is too small for fp16, which rounds it to 0")
        for name in set(variables) - {name for access in (output, *factors) for name in access.variables}:
            raise ValueError(f"{written} would be added once for each {name}")
