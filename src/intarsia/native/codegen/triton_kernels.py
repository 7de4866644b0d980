"""One loop nest as the body of a Triton kernel."""

import math
from collections.abc import Sequence

import torch

from intarsia.graph.sizes import Expr, Size
from intarsia.native.codegen.triton_blocks import Blocks, extent
from intarsia.native.codegen.triton_formulas import to_triton
from intarsia.native.ir.nests import Nest
from intarsia.native.ir.values import Apply, Lookup, Number, Read, Term, UnsupportedError

_TYPES = {
    torch.float32: "tl.float32",
    torch.int64: "tl.int64",
    torch.int32: "tl.int32",
    torch.bool: "tl.int1",
}
# PyTorch's extremes pass NaN on.
_COMBINE = {
    "sum": "totals + {0}",
    "product": "totals * {0}",
    "max": "tl.where(({0} > totals) | ({0} != {0}), {0}, totals)",
    "min": "tl.where(({0} < totals) | ({0} != {0}), {0}, totals)",
}


class Writer:
    """Sizes that aren't plain numbers become constants of the compiler's, which the launcher works out."""

    def __init__(self, nest: Nest, blocks: Blocks) -> None:
        self.nest, self.blocks, self.sizes = nest, blocks, dict[Size, str]()
        self.pointers = {buffer: f"in{n}" if n else "out" for n, buffer in enumerate(nest.buffers)}
        self.lines: list[str] = []
        self.known: dict[Term, str] = {}
        self.folded = range(nest.kept, len(nest.shape))
        # A position is broadcast over the `spread` indices, to the shape of the `mask`.
        self.indent, self.mask, self.spread, self.axes = "", "kept", ["row"], nest.kept
        self.checks_indices = False
        self.write()

    @property
    def parameters(self) -> list[str]:
        constants = [f"{name}: tl.constexpr" for name in (*self.sizes.values(), "ROWS")]
        return [*self.pointers.values(), *(["bad"] if self.checks_indices else []), *constants]

    def write(self) -> None:
        nest = self.nest
        reach = extent(nest, range(nest.kept)) + extent(nest, self.folded)
        reach = sum((buffer.numel for buffer in nest.buffers), reach)
        # A GPU emulates 64-bit integers.
        self.add(f"INDEX: tl.constexpr = tl.int32 if {self.size(reach)} < 2**30 else tl.int64")
        self.add("program = tl.program_id(0).to(INDEX)")
        if self.blocks.column_axes:
            self.multiply()
        else:
            self.add("row = program * ROWS + tl.arange(0, ROWS)[:, None]")
            self.add(f"kept = row < {self.extent(self.blocks.row_axes)}")
            self.split("row", self.blocks.row_axes)
            if nest.body:
                self.fold(nest.body)
        if not nest.is_scan:
            self.store(self.value(nest.result))

    def multiply(self) -> None:
        assert isinstance(self.nest.body, Apply)
        blocks = self.blocks
        height, width, length = map(self.extent, (blocks.row_axes, blocks.column_axes, self.folded))
        self.add(f"DOWN: tl.constexpr = ({height} + ROWS - 1) // ROWS")
        self.add(f"ACROSS: tl.constexpr = ({width} + {blocks.columns - 1}) // {blocks.columns}")
        self.add("row = program // ACROSS % DOWN * ROWS + tl.arange(0, ROWS)[:, None]")
        self.add(f"column = program % ACROSS * {blocks.columns} + tl.arange(0, {blocks.columns})[None, :]")
        self.split("row", blocks.row_axes)
        self.split("column", blocks.column_axes)
        self.split("program // (DOWN * ACROSS)", blocks.batch_axes)
        self.add(f"total = tl.zeros((ROWS, {blocks.columns}), tl.float32)")
        self.add(f"for start in range(0, {length}, {blocks.depth}):")
        self.indent, self.mask, self.axes = "    ", "live", len(self.nest.shape)
        sides = (("left", "row", height, "None, :"), ("right", "column", width, ":, None"))
        for factor, (name, index, end, along) in zip(self.nest.body.operands, sides, strict=True):
            self.known, self.spread = {}, [index, "step"]
            self.add(f"step = start + tl.arange(0, {blocks.depth}).to(INDEX)[{along}]")
            self.split("step", self.folded)
            self.add(f"live = ({index} < {end}) & (step < {length})")
            value = self.value(factor)
            self.add(f"{name} = {value if isinstance(factor, Read) else f'tl.where(live, {value}, 0)'}")
        self.add('total = tl.dot(left, right, total, input_precision="ieee")')
        self.known, self.indent, self.mask, self.axes = {}, "", "kept", self.nest.kept
        self.spread = ["row", "column"]
        self.add(f"kept = (row < {height}) & (column < {width})")

    def fold(self, body: Term) -> None:
        nest, is_float, depth = self.nest, body.dtype.is_floating_point, self.blocks.depth
        if nest.is_scan and nest.fold not in ("sum", "product"):
            raise UnsupportedError("it has no running extremes in Triton")
        extreme = math.inf if is_float else 2**63 - 1
        neutral = number({"sum": 0, "product": 1, "max": -extreme, "min": extreme}[nest.fold])
        length, ends = self.extent(self.folded), [self.value(end) for end in nest.span]
        dtype = "tl.float64" if nest.is_scan and is_float else "tl.float32" if is_float else "tl.int64"
        self.add(f"totals = tl.full((ROWS, {1 if nest.is_scan else depth}), {neutral}, {dtype})")
        live = f"kept & (step < {length})"
        if ends:
            live += f" & (step >= {ends[0]}) & (step < {ends[1]})"
            self.add(f"start = tl.cast(tl.min(tl.where(kept, {ends[0]}, {length})), tl.int64)")
            self.add(f"end = tl.max(tl.where(kept, {ends[1]}, 0))")
        self.add("while start < end:" if ends else f"for start in range(0, {length}, {depth}):")
        outside, self.indent, self.mask, self.axes = dict(self.known), "    ", "live", len(nest.shape)
        self.spread = ["row", "step"]
        self.add(f"step = start + tl.arange(0, {depth}).to(INDEX)[None, :]")
        self.split("step", self.folded)
        self.add(f"live = {live}")
        self.add(f"part = tl.where(live, tl.cast({self.value(body)}, {dtype}), {neutral})")
        running = f"tl.{'cumsum' if nest.fold == 'sum' else 'cumprod'}"
        last = f"tl.sum(tl.where(tl.arange(0, {depth})[None, :] == {depth - 1}, {{}}, 0), 1)[:, None]"
        if nest.is_scan:
            self.add(f"so_far = {_COMBINE[nest.fold].format(f'{running}(part, 1)')}")
            self.store("so_far")
        self.add(f"totals = {last.format('so_far') if nest.is_scan else _COMBINE[nest.fold].format('part')}")
        if ends:
            self.add(f"start += {depth}")
        self.known, self.indent, self.mask, self.axes, self.spread = outside, "", "kept", nest.kept, ["row"]
        total = f"tl.{nest.fold}(totals, 1)[:, None]"
        if nest.fold == "product":
            total = last.format(f"{running}(totals, 1)")
        if is_float and nest.fold in ("max", "min"):
            total += " + tl.sum(tl.where(totals != totals, totals, 0), 1)[:, None]"
        if not nest.is_scan:
            self.add(f"total = tl.cast({total}, {_TYPES[body.dtype]})")

    def split(self, flat: str, axes: Sequence[int]) -> None:
        for place, axis in enumerate(axes):
            inner = self.extent(axes[place + 1 :])
            index = flat if inner == "1" else f"{flat} // {inner}"
            self.add(f"i{axis} = {index} % {self.extent([axis])}" if place else f"i{axis} = {index}")

    def store(self, value: str) -> None:
        place, dtype = self.position(self.nest.place), _TYPES[self.nest.place.dtype]
        self.add(f"tl.store(out + {place}, tl.cast({value}, {dtype}), {self.mask})")

    def position(self, read: Read) -> str:
        # With no buffer it is a value, which may be of any size.
        index = "i{}" if read.buffer else "i{}.to(tl.int64)"
        strides = enumerate(read.strides[: self.axes])
        steps = [f"{index.format(axis)} * {self.size(stride)}" for axis, stride in strides if stride != 0]
        return f"({' + '.join([self.size(read.offset), *steps, *(f'0 * {name}' for name in self.spread)])})"

    def value(self, term: Term) -> str:
        if term not in self.known:
            text = self.expression(term)
            self.known[term] = f"v{len(self.lines)}"
            self.add(f"{self.known[term]} = {text}")
        return self.known[term]

    def expression(self, term: Term) -> str:
        if isinstance(term, Number):
            value = self.size(term.value) if isinstance(term.value, Expr) else number(term.value)
            return f"tl.full((1, 1), {value}, {_TYPES[term.dtype]})"
        if isinstance(term, Apply):
            formula = to_triton(term.template).format(*map(self.value, term.operands))
            return f"tl.cast({formula}, {_TYPES[term.dtype]})"
        read = term.table if isinstance(term, Lookup) else term
        position = self.position(read)
        if isinstance(term, Lookup):
            for operand, (size, stride) in zip(term.operands, term.dimensions, strict=True):
                index = self.checked(self.value(operand), self.size(size), bool(term.wraps))
                position += f" + {index} * {self.size(stride)}"
        if read.buffer is None:
            return f"tl.cast({position}, tl.int64)"
        return f"tl.load({self.pointers[read.buffer]} + {position}, {self.mask}, 0)"

    def checked(self, given: str, size: str, wraps: bool) -> str:
        """An index out of range is reported, and replaced by zero."""
        self.checks_indices = True
        index, inside = f"index{len(self.lines)}", f"inside{len(self.lines)}"
        self.add(f"{index} = {given} + tl.where({given} < 0, {size}, 0)" if wraps else f"{index} = {given}")
        self.add(f"{inside} = ({index} >= 0) & ({index} < {size})")
        self.add(f"tl.store(bad, 1, tl.max(tl.cast({self.mask} & ~{inside}, tl.int32)) > 0)")
        return f"tl.where({inside}, {index}, 0).to(INDEX)"

    def extent(self, axes: Sequence[int]) -> str:
        return self.size(extent(self.nest, axes))

    def size(self, size: Size) -> str:
        return self.sizes.setdefault(size, f"size{len(self.sizes)}") if isinstance(size, Expr) else str(size)

    def add(self, line: str) -> None:
        self.lines.append(self.indent + line)


def number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'
