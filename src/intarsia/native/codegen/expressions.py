"""Terms as C. Only numbers and the generator's own templates become text, never a name from a model."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from intarsia.graph.sizes import Expr, Size
from intarsia.native.ir.nests import varies
from intarsia.native.ir.values import C_TYPES, Apply, Buffer, Lookup, Number, Read, Term, terms

# GCC's vectors have these operators too.
_ARITHMETIC = re.compile(r"(\{\d\}|[-+*/() ])+")


def size_text(size: Size) -> str:
    return text if re.fullmatch(r"\w+", text := str(size)) else f"({text})"


def number_text(value: Size | float, dtype: torch.dtype) -> str:
    if isinstance(value, Expr):
        return size_text(value)
    if dtype == torch.int64:
        # C would multiply two plain literals in 32 bits.
        return "INT64_MIN" if value == -(2**63) else f"({int(value)}LL)"
    if not dtype.is_floating_point:
        return size_text(int(value))
    with np.errstate(over="ignore"):
        real, suffix = (np.float32(value), "f") if dtype == torch.float32 else (np.float64(value), "")
    text = "NAN" if math.isnan(real) else "INFINITY" if math.isinf(real) else f"{abs(real)!s}{suffix}"
    return f"(-{text})" if math.copysign(1, real) < 0 else text


def position_text(read: Read, indices: Sequence[str], base: Size = 0) -> str:
    steps = [
        index if stride == 1 else f"{index} * {size_text(stride)}"
        for index, stride in zip(indices, read.strides, strict=True)
        if stride != 0 and index != "0"
    ]
    return " + ".join(steps if steps and read.offset == base else [size_text(read.offset - base), *steps])


@dataclass
class Statements:
    """Those that change along `axis` go `inside` its loop, and the others `before` it.

    `pointers` gives each buffer's name, and the offset that it already has.
    """

    pointers: Mapping[Buffer, tuple[str, Size]]
    indices: Sequence[str]
    axis: int | None
    before: list[str] = field(default_factory=list)
    inside: list[str] = field(default_factory=list)
    _names: dict[str, str] = field(default_factory=dict)

    def element(self, read: Read, moved_by: str = "") -> str:
        if read.buffer is None:
            return position_text(read, self.indices)
        name, base = self.pointers[read.buffer]
        return f"{name}[{position_text(read, self.indices, base)}{moved_by}]"

    def scalar(self, term: Term) -> str:
        if isinstance(term, Number):
            return number_text(term.value, term.dtype)
        if isinstance(term, Apply) and not term.operands:
            return term.template
        has_total = any(isinstance(part, Apply) and not part.operands for part in terms(term))
        scope = self.inside if has_total or varies(term, self.axis) else self.before
        return self._define(C_TYPES[term.dtype], self.expression(term), scope)

    def vector(self, term: Term, count: str) -> str:
        """The term at the next `count` places along the axis, or at as many as a vector holds."""
        assert self.axis is not None
        if not varies(term, self.axis):
            return self._define("floats", f"splat({self.scalar(term)})", self.before)
        read = term.table if isinstance(term, Lookup) else term
        is_in_place = not any(varies(operand, self.axis) for operand in getattr(term, "operands", ()))
        if isinstance(read, Read) and read.strides[self.axis] == 1 and is_in_place:
            return self._define("floats", f"load_some(&{self.expression(term)}, {count}, 0)", self.before)
        if (
            isinstance(term, Apply)
            and _ARITHMETIC.fullmatch(term.template)
            and all(operand.dtype == torch.float32 for operand in term.operands)
        ):
            operands = (self.vector(operand, count) for operand in term.operands)
            return self._define("floats", term.template.format(*operands), self.before)
        return self._lane_by_lane(term, count)

    def _lane_by_lane(self, term: Term, count: str) -> str:
        indices = [
            f"({name} + lane)" if axis == self.axis else name for axis, name in enumerate(self.indices)
        ]
        each = Statements(self.pointers, indices, self.axis, self.before, [], self._names)
        known, result = set(self._names), each.scalar(term)
        # What the loop defines ends with it.
        for expression in self._names.keys() - known:
            if any(f" {self._names[expression]} = " in line for line in each.inside):
                self._names[f"ended {len(self._names)} {expression}"] = self._names.pop(expression)
        lanes = f"lanes{len(self._names)}"
        self.before += [
            f"float {lanes}[LANES] = {{0}};",
            *block(
                f"ROLLED for (i64 lane = 0; lane < least({count}, LANES); lane++)",
                *each.inside,
                f"{lanes}[lane] = {result};",
            ),
        ]
        return self._define("floats", f"load({lanes})", self.before)

    def expression(self, term: Read | Apply | Lookup | Number) -> str:
        operands = [self.scalar(operand) for operand in getattr(term, "operands", ())]
        if isinstance(term, Apply):
            return term.template.format(*operands)
        if isinstance(term, Read):
            return self.element(term)
        assert isinstance(term, Lookup)
        moved_by = ""
        for index, operand, (size, stride) in zip(operands, term.operands, term.dimensions, strict=True):
            checked = f"checked({index}, {size_text(size)}, {int(term.wraps)}, &bad)"
            scope = self.inside if varies(operand, self.axis) else self.before
            moved_by += f" + {self._define('i64', checked, scope)} * {size_text(stride)}"
        return self.element(term.table, moved_by)

    def _define(self, c_type: str, expression: str, scope: list[str]) -> str:
        if (key := f"{c_type} {expression}") not in self._names:
            self._names[key] = f"v{len(self._names)}"
            scope.append(f"const {c_type} {self._names[key]} = {expression};")
        return self._names[key]


def block(head: str, *lines: str) -> list[str]:
    return [f"{head} {{".lstrip(), *(line if line.startswith("#") else f"    {line}" for line in lines), "}"]
