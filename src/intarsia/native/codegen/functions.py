"""One nest as a C function, in the way that was chosen for it. It returns the errors that it found."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from intarsia.graph.sizes import Size, call, product, symbols_in
from intarsia.native.codegen.expressions import Statements, block, number_text, size_text
from intarsia.native.codegen.tuning import Tuning
from intarsia.native.codegen.ways import Way
from intarsia.native.ir.nests import Nest, Typical, varies
from intarsia.native.ir.values import C_TYPES, FLOAT, Apply, Buffer, reads

NAME = "@"
"""Stands for the function's name, so that nests that are alike give the same text."""
# Waking the other threads costs more than this many steps take.
_PARALLEL_WORK = 2**15
COMBINE = {
    "sum": "{0} + {1}",
    "product": "{0} * {1}",
    "max": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "min": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
}
_MAP_RUN, _STREAM_RUN, _SCATTERED_RUN = 2**13, 2**10, 4
# Threads that scatter into shorter runs would share cache lines.
_SHORTEST_SCATTER = 64
_TILE_FOLDS = {
    "sum": ("{0} + {1}", "sum_lanes"),
    "product": ("{0} * {1}", "multiply_lanes"),
    "max": ("largest({0}, {1})", "largest_lane"),
}
_TASK_ROWS, _PANEL_BYTES, _TOTALS_BYTES = 96, 2**15, 2**17


class _Loop(NamedTuple):
    """One of the outer loops, whose steps are the tasks that threads share."""

    name: str
    extent: Size
    step: int = 1

    @property
    def steps(self) -> Size:
        return (self.extent + self.step - 1) // self.step


class FunctionWriter:
    """The sizes named in `variables` are the function's arguments. Any others are macros."""

    def __init__(
        self,
        nest: Nest,
        way: Way,
        tuning: Tuning,
        typical: Typical,
        lanes: int,
        threads: int,
        variables: Sequence[str] = (),
    ) -> None:
        self.nest, self.way, self.tuning, self.typical, self.lanes = nest, way, tuning, typical, lanes
        self.variables = variables
        is_small = tuning.threads is None and typical(nest.work) < _PARALLEL_WORK
        self.threads = 1 if is_small or tuning.threads == "one" else threads
        self.pointers: dict[Buffer, tuple[str, Size]] = {}
        for read in reads(nest.whole.term):
            if read.buffer and read.buffer not in self.pointers:
                name = f"in{len(self.pointers)}" if self.pointers else "out"
                self.pointers[read.buffer] = name, read.offset if isinstance(read.offset, int) else 0
        self.parameters = {
            name: f"{'' if name == 'out' else 'const '}{C_TYPES[buffer.dtype]} *restrict {name}"
            for buffer, (name, _) in self.pointers.items()
        } | {name: f"i64 {name}" for name in variables}
        self.outer = [axis for axis in range(nest.kept) if axis not in (way.columns, way.rows)]
        self.extents = [size_text(size) for size in nest.shape]

    def write(self) -> list[str]:
        """A function that does all the work, on OpenMP's threads."""
        helper, loops, body = self._parts()
        pragma = [parallel_for(self.tuning, len(loops))] if self.threads > 1 else []
        heads = [_loop(loop.name, size_text(loop.extent), loop.step) for loop in loops]
        head = f"OUTLINED int {NAME}({', '.join(self.parameters.values())})"
        return [*helper, *block(head, "int bad = 0;", *pragma, *_nested(heads, body), "return bad;")]

    def write_tasks(self) -> tuple[list[str], Size]:
        """A function that does a range of the tasks, and how many there are."""
        helper, loops, body = self._parts()
        indices = ["i64 rest = task;"]
        for loop in reversed(loops):
            steps = size_text(loop.steps or 1)
            indices += [f"const i64 {loop.name} = rest % {steps} * {loop.step};", f"rest /= {steps};"]
        head = f"OUTLINED int {NAME}_tasks({', '.join(self.parameters.values())}, i64 task, i64 task_end)"
        each = block("for (; task < task_end; task++)", *indices[:-1], *body)
        count = product(loop.steps for loop in loops)
        return [*helper, *block(head, "int bad = 0;", *each, "return bad;")], count

    def _parts(self) -> tuple[list[str], list[_Loop], list[str]]:
        kinds = {"map": self._map, "stream": self._stream, "tile": self._tiled, "scatter": self._scatter}
        helper, loops, body = kinds[self.way.kind]()
        loops = [_Loop(f"i{axis}", self.nest.shape[axis]) for axis in self.outer] + loops
        if self.tuning.swaps != bool(self.way.packed):
            loops = [loops[-1], *loops[:-1]]
        return helper, loops, body

    def _varies(self, size: Size) -> bool:
        return not symbols_in(size).isdisjoint(self.variables)

    def _statements(self, axis: int | None, **named: str) -> Statements:
        roles = {getattr(self.way, role): index for role, index in named.items()}
        indices = [roles.get(other, f"i{other}") for other in range(len(self.nest.shape))]
        return Statements(self.pointers, indices, axis)

    def _columns(self, longest: int, shortest: int = 1) -> tuple[int, list[_Loop], str]:
        extent = self.extents[self.way.columns]
        parts = max(-(-self.typical(self.nest.shape[self.way.columns]) // self.threads), 1)
        tasks = math.prod(self.typical(self.nest.shape[axis]) for axis in self.outer)
        run = max(int(longest * self.tuning.block), 1)
        run = min(run, max(-(-parts // self.lanes) * self.lanes, shortest)) if tasks < self.threads else run
        loop = _Loop("column", self.nest.shape[self.way.columns], run)
        return run, [loop], f"const i64 columns = least({run}, {extent} - column);"

    def _one_column(self) -> tuple[int, list[_Loop], str]:
        return 1, [_Loop("column", self.nest.shape[self.way.columns])], "const i64 columns = 1;"

    def _stores(self, statements: Statements, head: str, total: str = "") -> list[str]:
        result = statements.scalar(self.nest.result)
        given = [f"const {C_TYPES[self.nest.body.dtype]} total = {total};"] if self.nest.body else []
        stored = f"{statements.element(self.nest.place)} = {result};"
        return [*statements.before, *block(head, *given, *statements.inside, stored)]

    def _map(self) -> tuple[list[str], list[_Loop], list[str]]:
        _, loops, count = self._columns(_MAP_RUN)
        head = f"INDEPENDENT {_unrolled(self.tuning.unroll)}{_loop('c', 'columns')}"
        statements = self._statements(self.way.columns, columns="(column + c)")
        return [], loops, [count, *self._stores(statements, head)]

    def _folds(self, start: str = "", end: str = "") -> list[str]:
        """The loops over the folded axes. A short window is unrolled."""
        nest, loops = self.nest, []
        for axis in range(nest.kept, len(nest.shape)):
            size = nest.shape[axis]
            if axis == nest.kept and start:
                loops.append(f"for (i64 i{axis} = {start}; i{axis} < {end}; i{axis}++)")
            else:
                loops.append(_loop(f"i{axis}", self.extents[axis]))
            if axis == len(nest.shape) - 1 and self.tuning.unroll > 1:
                times = size if isinstance(size, int) and size <= 8 else self.tuning.unroll
                loops[-1] = _unrolled(times) + loops[-1]
            elif self.way.kind == "tile":
                loops[-1] = f"ROLLED {loops[-1]}"
        return loops

    def _span(self, **named: str) -> list[str]:
        ends = self._statements(None, **named)
        start, end = (
            f"bounded({ends.scalar(term)}, {self.extents[self.nest.kept]}, &bad)" for term in self.nest.span
        )
        return block("", *ends.before, f"start = {start}, end = {end};")

    def _stream(self) -> tuple[list[str], list[_Loop], list[str]]:
        nest, axis = self.nest, self.way.columns
        assert nest.body is not None
        is_dense = all(read.strides[axis] in (0, 1) for read in reads(nest.body))
        run, loops, count = self._columns(_STREAM_RUN if is_dense else _SCATTERED_RUN)
        if (
            any(varies(end, axis) for end in nest.span)
            or nest.shape[axis] == 1
            or self._folds_along_integers()
        ):
            run, loops, count = self._one_column()
        # PyTorch's scans, too, keep their totals in fp64.
        wide = nest.is_scan and nest.body.dtype == FLOAT and nest.fold in ("sum", "product")
        each, step = _loop("c", "columns"), self._statements(axis, columns="(column + c)")
        value = step.scalar(nest.body)
        combined = COMBINE[nest.fold].format("totals[c]", value)
        lines = [*step.inside, f"totals[c] = {combined};"]
        if nest.is_scan:
            lines.append(f"{step.element(nest.place)} = totals[c];")
        folds = self._folds("start", "end") if nest.span else self._folds()
        body = [
            count,
            f"{'double' if wide else C_TYPES[nest.body.dtype]} totals[{run}];",
            f"{each} totals[c] = {_neutral(nest)};",
            *(["i64 start, end;", *self._span(columns="column")] if nest.span else []),
            *_nested(folds, [*step.before, *block(f"INDEPENDENT {each}", *lines)]),
        ]
        if not nest.is_scan:
            statements = self._statements(axis, columns="(column + c)")
            body += self._stores(statements, f"INDEPENDENT {each}", "totals[c]")
        return [], loops, body

    def _folds_along_integers(self) -> bool:
        """Such a fold gains nothing from several rows at once, and the compiler may vectorize it."""
        nest = self.nest
        assert nest.body is not None
        return (
            not nest.body.dtype.is_floating_point
            and len(nest.shape) > nest.kept
            and self.typical(nest.shape[-1]) >= 2 * self.lanes
            and all(read.strides[-1] in (0, 1) for read in reads(nest.body))
        )

    def _scatter(self) -> tuple[list[str], list[_Loop], list[str]]:
        """Each task has places of its own, and updates them in order."""
        nest, axis = self.nest, self.way.columns
        assert isinstance(nest.body, Apply)
        is_dense = nest.place.strides[axis] == 1
        _, loops, count = self._columns(_STREAM_RUN, _SHORTEST_SCATTER) if is_dense else self._one_column()
        step = self._statements(axis, columns="(column + c)")
        value, place = step.scalar(nest.body), step.expression(nest.body.operands[0])
        each = block(f"INDEPENDENT {_loop('c', 'columns')}", *step.inside, f"{place} = {value};")
        return [], loops, [count, *_nested(self._folds(), [*step.before, *each])]

    def _tiled(self) -> tuple[list[str], list[_Loop], list[str]]:
        nest, way, lanes = self.nest, self.way, self.lanes
        is_dot = way.columns >= nest.kept
        wide = 1 if is_dot else way.width * lanes
        rows: Size = 1 if way.rows is None else nest.shape[way.rows]
        columns: Size = 1 if is_dot else nest.shape[way.columns]
        tall = min(int(_TASK_ROWS * self.tuning.block), _TOTALS_BYTES // (4 * wide))
        tasks = math.prod(self.typical(nest.shape[axis]) for axis in self.outer)
        tasks *= -(-self.typical(columns) // wide)
        blocks = max(-(-self.typical(rows) // tall), 1)
        if self.threads > 1 and tasks < 4 * self.threads:
            blocks = -(-blocks // self.threads) * self.threads
        tall = max(-(-self.typical(rows) // (blocks * way.height)), 1) * way.height
        room = -(-tall // lanes) * lanes

        outer = [f"i{axis}" for axis in self.outer]
        given = [*self.parameters, *outer, "top + row", "column", "start", "end"]
        # A size that only a run knows can't be unrolled.
        last_rows = 1 if self._varies(rows) else call("mod", rows, way.height)
        last_columns = call("mod", columns, wide)
        last_vectors = way.width if self._varies(columns) else (last_columns + lanes - 1) // lanes
        heights = [(f"row + {way.height} <= rows", way.height), (size_text(last_rows), last_rows)]
        widths = [
            (f"columns == {wide}", way.width, wide),
            (size_text(last_columns), last_vectors, last_columns),
        ]
        calls = [
            f"if ({when_rows} && {when_columns}) bad |= {NAME}_tile({', '.join(given)}, totals[row], "
            f"{size_text(height)}, {size_text(vectors)}, {size_text(count)});"
            for when_rows, height in (heights if way.height > 1 else heights[:1])
            for when_columns, vectors, count in widths
            if height != 0 and count != 0
        ]
        step = f"row + {way.height} <= rows ? {way.height} : most({size_text(last_rows)}, 1)"
        branches = [calls[0], *(f"else {line}" for line in calls[1:])]
        sweep = block(f"for (i64 row = 0; row < rows; row += {step})", *branches)
        body = [
            f"const i64 rows = least({tall}, {size_text(rows)} - top), columns = least({wide}, "
            f"{size_text(columns)} - column);",
            f"_Alignas(64) float totals[{room}][{wide}];",
            *self._in_blocks(sweep, wide),
            *self._finish(room, wide),
        ]
        loops = [_Loop("top", rows, tall), _Loop("column", columns, wide)]
        return self._tile(wide), loops, body

    def _in_blocks(self, sweep: list[str], wide: int) -> list[str]:
        """A block of the fold uses so much of a panel as stays in the first cache."""
        nest = self.nest
        if nest.span:
            return ["i64 start, end;", *self._span(columns="column", rows="top"), *sweep]
        if len(nest.shape) == nest.kept or wide == 1:
            return [f"const i64 start = 0, end = {(*self.extents, 1)[nest.kept]};", *sweep]
        inner = math.prod(max(self.typical(size), 1) for size in nest.shape[nest.kept + 1 :])
        depth = max(int(_PANEL_BYTES * self.tuning.depth) // (4 * wide * inner), 1)
        extent = self.extents[nest.kept]
        head = f"for (i64 start = 0; !start || start < {extent}; start += {depth})"
        return block(head, f"const i64 end = least({extent}, start + {depth});", *sweep)

    def _tile(self, wide: int) -> list[str]:
        nest, way = self.nest, self.way
        assert nest.body is not None
        (combine, across), neutral = _TILE_FOLDS[nest.fold], _neutral(nest)
        each_row, each_vector = f"UNROLLED {_loop('r', 'rows')}", f"UNROLLED {_loop('j', 'vectors')}"

        def update(at: str, count: str, heads: Sequence[str], is_partial: bool = False) -> list[str]:
            assert nest.body is not None
            step = self._statements(way.columns, rows="(row + r)", columns=at)
            to = "sums[r][0]" if is_partial else "sums[r][j]"
            value = step.vector(nest.body, count)
            value = f"first_lanes({value}, {count}, {neutral})" if is_partial else value
            return _nested([" ".join(heads)], [*step.before, f"{to} = {combine.format(to, value)};"])

        folds, place = self._folds("start", "end"), f"totals + r * {wide} + j * LANES"
        if way.columns < nest.kept:
            step = update("(column + j * LANES)", "columns - j * LANES", (each_row, each_vector))
            added = combine.format(f"load({place})", "sums[r][j]")
            kept = "sums[r][j]" if nest.span else f"start ? {added} : sums[r][j]"
            lines = [*_nested(folds, step), f"{each_row} {each_vector} store({place}, {kept});"]
        else:
            extent = self.extents[-1]
            whole = update("(k + j * LANES)", "LANES", (each_row, each_vector))
            steps = [
                "i64 k = 0;",
                *block(f"ROLLED for (; k + vectors * LANES <= {extent}; k += vectors * LANES)", *whole),
                *block(f"for (; k < {extent}; k += LANES)", *update("k", f"{extent} - k", [each_row], True)),
            ]
            joined = f"{each_vector} if (j) sums[r][0] = {combine.format('sums[r][0]', 'sums[r][j]')};"
            totals = block(each_row, joined, f"totals[r] = {across}(sums[r][0]);")
            lines = [*_nested(folds[:-1], steps), *totals]
        indices = (*(f"i{axis}" for axis in self.outer), "row", "column", "start", "end")
        parameters = [*self.parameters.values(), *(f"i64 {index}" for index in indices), "float *totals"]
        return block(
            f"INLINE int {NAME}_tile({', '.join(parameters)}, const int rows, const int vectors, "
            f"const i64 columns)",
            "int bad = 0;",
            f"floats sums[{way.height}][{way.width}];",
            f"{each_row} {each_vector} sums[r][j] = splat({neutral});",
            *lines,
            "return bad;",
        )

    def _finish(self, room: int, wide: int) -> list[str]:
        """Store along whichever axis lies contiguous in the result."""
        way, strides = self.way, [abs(self.typical(stride)) for stride in self.nest.place.strides]
        named = {"rows": "(top + r)", "columns": "(column + c)" if wide > 1 else "0"}
        each_row, each_column = _loop("r", "rows"), _loop("c", "columns")
        if wide > 1 and (way.rows is None or strides[way.columns] <= strides[way.rows]):
            statements = self._statements(way.columns, **named)
            return block(each_row, *self._stores(statements, f"INDEPENDENT {each_column}", "totals[r][c]"))
        total = "turned[c][r]" if wide > 1 else "totals[r][0]"
        stores = self._stores(self._statements(way.rows, **named), f"INDEPENDENT {each_row}", total)
        if wide == 1:
            return stores
        return [
            f"_Alignas(64) float turned[{wide}][{room}];",
            f"turn(turned[0], {room}, totals[0], {wide}, rows, columns);",
            *block(each_column, *stores),
        ]


def parallel_for(tuning: Tuning, loops: int) -> str:
    order = "guided" if tuning.threads == "dynamic" else "static"
    return f"#pragma omp parallel for collapse({loops}) schedule({order}) reduction(|: bad)"


def _loop(index: str, end: str, step: int = 1) -> str:
    return f"for (i64 {index} = 0; {index} < {end}; {index}{'++' if step == 1 else f' += {step}'})"


def _unrolled(times: int) -> str:
    return f'_Pragma("GCC unroll {times}") ' if times > 1 else ""


def _nested(heads: Sequence[str], lines: Sequence[str]) -> list[str]:
    return [*heads[:-1], *block(heads[-1] if heads else "", *lines)]


def _neutral(nest: Nest) -> str:
    assert nest.body is not None
    if (dtype := nest.body.dtype).is_floating_point:
        low, high = -math.inf, math.inf
    else:
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return number_text({"sum": 0, "product": 1, "max": low, "min": high}[nest.fold], dtype)
