"""Generating one C loop for a fused chain of elementwise operations.

Sizes, strides, offsets and numbers are all run-time arguments. So one kernel serves every shape and
every repeated layer, and nothing that a model or a file supplies ever becomes source text.
"""

from dataclasses import dataclass

from intarsia import files
from intarsia.graph.sizes import Size, product
from intarsia.native.ir.steps import Argument, Function, Pointer
from intarsia.native.ir.values import C_TYPES, Apply, Lookup, Number, Read, Term, Value

_TEMPLATE = """
void {name}(const i64 *arguments, i64 row, i64 row_end, i64 column, i64 column_end,
            volatile int *bad_index) {{
    {once}
    int bad = 0;
    for (; row < row_end; row++) {{
        {each_row}
        INDEPENDENT for (i64 i = column; i < column_end; i++) {{
            {each_element}
        }}
    }}
    if (bad) *bad_index = bad;
}}
"""


@dataclass(frozen=True)
class Loop:
    function: Function
    rows: Size
    columns: Size
    arguments: list[Argument]


def generate(value: Value, destination: Read, keep_last: bool = False) -> Loop:
    """A loop that stores `value` at `destination`. With `keep_last`, its columns are the last dimension."""
    merged = _merge_dimensions(
        Value(value.shape, Apply("", (value.term, destination), value.dtype)), keep_last
    )
    assert isinstance(merged.term, Apply)
    source, target = merged.term.operands
    assert isinstance(target, Read)
    writer = _Writer(merged.shape[:-1])
    if keep_last and len(merged.shape) == 2 and merged.merge(1):
        # Whole rows lie end to end, so that short ones fill vectors too.
        width = writer.argument("i64", merged.shape[1])
        writer.once.append(
            f"if (column_end - column == {width}) column_end *= row_end - row, row_end = row + 1;"
        )
    result, _ = writer.term(source)
    writer.each_element.append(f"{writer.element(target)} = {result};")
    parts = {
        "once": "\n    ".join(writer.once),
        "each_row": "\n        ".join(writer.each_row),
        "each_element": "\n            ".join(writer.each_element),
    }
    name = f"map_{files.digest(parts)[:16]}"
    function = Function(name, _TEMPLATE.format(name=name, **parts))
    return Loop(function, product(merged.shape[:-1]), merged.shape[-1], writer.arguments)


def _merge_dimensions(value: Value, keep_last: bool) -> Value:
    """As few dimensions as every read allows, and at least one."""
    value = value.arrange(
        [
            axis
            for axis, size in enumerate(value.shape)
            if size != 1 or (keep_last and axis == len(value.shape) - 1)
        ]
        or [None]
    )
    for axis in reversed(range(1, len(value.shape) - keep_last)):
        value = value.merge(axis) or value
    return value


class _Writer:
    """Puts each statement in the outermost of three scopes that it can stand in."""

    def __init__(self, row_shape: tuple[Size, ...]) -> None:
        self.arguments: list[Argument] = []
        self.once: list[str] = []
        self.each_row: list[str] = []
        self.each_element: list[str] = []
        self.known: dict[Term, tuple[str, bool]] = {}
        self.count = 0
        rest = "row"
        self.indices: list[str] = []
        for size in reversed(row_shape[1:]):
            extent = self.argument("i64", size)
            self.indices.insert(0, self.define("i64", f"{rest} % {extent}", self.each_row))
            rest = self.define("i64", f"{rest} / {extent}", self.each_row)
        if row_shape:
            self.indices.insert(0, rest)

    def define(self, c_type: str, expression: str, scope: list[str]) -> str:
        self.count += 1
        scope.append(f"{c_type} const v{self.count} = {expression};")
        return f"v{self.count}"

    def argument(self, c_type: str, value: Argument) -> str:
        word = f"{'(uintptr_t)' if isinstance(value, Pointer) else ''}arguments[{len(self.arguments)}]"
        self.arguments.append(value)
        return self.define(
            c_type, f"real_argument({word})" if isinstance(value, float) else f"({c_type}){word}", self.once
        )

    def element(self, read: Read, moved_by: str = "", varies: bool = False) -> str:
        if read.buffer is None:
            c_type, base = "i64", self.argument("i64", read.offset)
        else:
            c_type = f"{C_TYPES[read.dtype]} *"
            base = self.argument(c_type, Pointer(read.buffer, read.offset))
        *outer, inner = read.strides
        steps = [
            f" + {i} * {self.argument('i64', s)}" for i, s in zip(self.indices, outer, strict=True) if s != 0
        ]
        start = self.define(c_type, base + "".join(steps) + ("" if varies else moved_by), self.each_row)
        along = "0" if inner == 0 else "i" if inner == 1 else f"i * {self.argument('i64', inner)}"
        along += moved_by if varies else ""
        return f"{start} + {along}" if read.buffer is None else f"{start}[{along}]"

    def term(self, term: Term) -> tuple[str, bool]:
        """The C name of the term's value, and whether that varies along a row."""
        if isinstance(term, Number):
            # Not shared: equal numbers in one layer may differ in the next, and 0.0 equals -0.0.
            return self.argument(C_TYPES[term.dtype], term.value), False
        if isinstance(term, Read) and term in self.known:
            return self.known[term]
        operands = [self.term(operand) for operand in getattr(term, "operands", ())]
        varies = any(varying for _, varying in operands)
        match term:
            case Read():
                expression, varies = self.element(term), term.strides[-1] != 0
            case Apply():
                expression = term.template.format(*(name for name, _ in operands))
            case Lookup():
                moved_by = "".join(
                    f" + checked({index}, {self.argument('i64', size)}, {int(term.wraps)}, &bad)"
                    f" * {self.argument('i64', stride)}"
                    for (index, _), (size, stride) in zip(operands, term.dimensions, strict=True)
                )
                expression = self.element(term.table, moved_by, varies)
                varies = varies or term.table.strides[-1] != 0
        name = self.define(C_TYPES[term.dtype], expression, self.each_element if varies else self.each_row)
        self.known[term] = name, varies
        return name, varies
