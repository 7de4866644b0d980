"""A nest as one step of a program, under the default schedule.

Its pointers, and those of its sizes that vary, are run-time arguments. So one function serves every shape,
and no name from a model or a file becomes source text.
"""

from dataclasses import replace

from intarsia import files
from intarsia.graph.sizes import Expr, Size, evaluate, substitute, symbol
from intarsia.native.codegen import ways
from intarsia.native.codegen.expressions import block
from intarsia.native.codegen.functions import NAME, FunctionWriter
from intarsia.native.codegen.tuning import Tuning
from intarsia.native.ir.nests import Nest, Typical
from intarsia.native.ir.steps import Argument, Fields, Function, Pointer
from intarsia.native.ir.values import Apply, Buffer, Lookup, Number, Read, Term, Value

# A program doesn't know its threads, so it is cut into tasks for this many.
_THREADS = 8
# `map` gives a task of this much work a turn of its own.
_LARGE_TASK = 2048
_MAP = "const i64 *arguments, i64 task, i64 task_end, i64 column, i64 column_end, volatile int *bad"


def arguments(nest: Nest, typical: Typical, lanes: int) -> Fields:
    """Those of the kernel `map`. Its rows are the nest's tasks, and its columns say how much work one is."""
    parameters = _Parameters()
    whole = Value(tuple(map(parameters.size, nest.shape)), parameters.term(nest.whole.term))
    sizes = {str(name): size for size, name in parameters.sizes.items()}
    usual = {name: typical(size) for name, size in sizes.items()}

    def typical_here(size: Size) -> int:
        return evaluate(size, usual)

    general, way = ways.choose(nest.moved(whole, nest.kept), Tuning(), typical_here, lanes, may_pack=False)
    writer = FunctionWriter(general, way, Tuning(), typical_here, lanes, _THREADS, tuple(sizes))
    lines, tasks = writer.write_tasks()
    pointers = {buffer: pointer for pointer, buffer in parameters.buffers.items()}
    given: list[Argument] = [*(pointers[buffer] for buffer in writer.pointers), *sizes.values()]
    words = [f"{'(void *)(uintptr_t)' if n < len(pointers) else ''}arguments[{n}]" for n in range(len(given))]
    run = f"const int found = column ? 0 : {NAME}_tasks({', '.join(words)}, task, task_end);"
    text = "\n".join(["", *lines, *block(f"void {NAME}({_MAP})", run, "if (found) *bad = found;"), ""])
    name = f"nest_{files.digest(text)[:16]}"
    work = min(typical(nest.work) // max(typical_here(tasks), 1), _LARGE_TASK)
    formula = [Function(name, text.replace(NAME, name)), *given]
    return {"rows": substitute(tasks, sizes), "columns": max(work, 1), "formula": formula}


class _Parameters:
    """Gives each size that varies a name, and each place that a read starts from a buffer of its own."""

    def __init__(self) -> None:
        self.sizes: dict[Size, Expr] = {}
        self.buffers: dict[Pointer, Buffer] = {}

    def size(self, size: Size) -> Size:
        return (
            self.sizes.setdefault(size, symbol(f"size{len(self.sizes)}")) if isinstance(size, Expr) else size
        )

    def read(self, read: Read) -> Read:
        strides = tuple(map(self.size, read.strides))
        if read.buffer is None:
            return Read(None, self.size(read.offset), strides)
        return Read(
            self.buffers.setdefault(Pointer(read.buffer, read.offset), replace(read.buffer)), 0, strides
        )

    def term(self, term: Term) -> Term:
        match term:
            case Read():
                return self.read(term)
            case Number(value):
                return replace(term, value=self.size(value)) if isinstance(value, Expr) else term
            case Apply():
                return replace(term, operands=tuple(map(self.term, term.operands)))
        dimensions = tuple((self.size(size), self.size(stride)) for size, stride in term.dimensions)
        return Lookup(self.read(term.table), tuple(map(self.term, term.operands)), dimensions, term.wraps)
