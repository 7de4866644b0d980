"""All of a graph's nests as one C file, under a schedule."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from intarsia.graph.sizes import Size, evaluate, substitute, symbols_in
from intarsia.native.c_kernel import INCLUDE, Interface
from intarsia.native.codegen import ways
from intarsia.native.codegen.expressions import block, number_text, size_text
from intarsia.native.codegen.functions import NAME, FunctionWriter, parallel_for
from intarsia.native.codegen.groups import Group, groups_of
from intarsia.native.codegen.tuning import Schedule, Tuning, likeness
from intarsia.native.ir.nests import Loops, Nest
from intarsia.native.ir.values import C_TYPES, Buffer, reads


def write_c(loops: Loops, interface: Interface, schedule: Schedule, lanes: int, threads: int) -> str:
    tunings = [Tuning(**schedule.get(likeness(nest, loops), {})) for nest in loops.nests]
    file = _File(loops, tunings, lanes, threads)
    names = [tensor.name for tensor in (*interface.arguments, *interface.results)]
    file.names = dict(zip((*loops.arguments, *loops.outputs), names, strict=True))
    groups = groups_of(loops, tunings, threads)
    last_use = {buffer: group for group in groups for nest in group.nests.values() for buffer in nest.buffers}
    for group in groups:
        file.add(group)
        file.release(buffer for buffer in list(file.names) if last_use.get(buffer, group) is group)
    advice = [f"prefer_huge_pages({file.names[out]}, {_bytes(out, out.numel)});" for out in loops.outputs]
    shared = " + ".join(f"room({_bytes(slot, slot.numel)})" for slot in file.slots.values()) or "0"
    private = [f"each = most(each, {size});" for size in dict.fromkeys(file.private_bytes)]
    parts = [
        [INCLUDE, "", "int is_timed;", f"double seconds[{max(len(loops.nests), 1)}];", *file.literals],
        *file.functions.values(),
        block(
            "i64 scratch_bytes(void)",
            "i64 each = 0;",
            *private,
            f"return {shared} + each * omp_get_max_threads();",
        ),
        block(
            interface.prototype,
            "int bad = 0;",
            *(_taken(name, slot, slot.numel, "scratch") for name, slot in file.slots.items()),
            *advice,
            *file.lines,
            "return bad;",
        ),
    ]
    return "\n\n".join("\n".join(part) for part in parts) + "\n"


@dataclass
class _File:
    loops: Loops
    tunings: Sequence[Tuning]
    lanes: int
    threads: int
    names: dict[Buffer, str] = field(default_factory=dict)
    functions: dict[tuple[str, ...], list[str]] = field(default_factory=dict)
    function_names: dict[tuple[str, ...], str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    literals: list[str] = field(default_factory=list)
    slots: dict[str, Buffer] = field(default_factory=dict)
    free: list[str] = field(default_factory=list)
    private_bytes: list[str] = field(default_factory=list)

    def add(self, group: Group) -> None:
        sizes = {**self.loops.sizes, "count": group.chunk, "first": 0, "column": 0}
        private, calls = dict(group.private), list[tuple[int, FunctionWriter]]()

        def writer(nest: Nest, tuning: Tuning, is_shared: bool) -> tuple[list[Nest], FunctionWriter]:
            nest, way = ways.choose(nest.merged(), tuning, lambda size: evaluate(size, sizes), self.lanes)
            packers, nest = ways.with_panels(nest, way, self.lanes)
            sharing = (1, ("first", "count")) if is_shared else (self.threads, ())
            return packers, FunctionWriter(
                nest, way, tuning, lambda size: evaluate(size, sizes), self.lanes, *sharing
            )

        for number, nest in group.nests.items():
            packers, function = writer(nest, self.tunings[number], group.extent is not None)
            for packer in packers:
                moving = [*packer.shape, *(read.offset for read in reads(packer.whole.term))]
                is_made_here = any(read.buffer in private for read in packer.sources)
                if is_made_here or any(symbols_in(size) & {"first", "count"} for size in moving):
                    private[packer.buffer] = substitute(packer.buffer.numel, {"count": group.chunk})
                    calls.append((number, writer(packer, Tuning(), True)[1]))
                else:
                    self.lines.append(self._call(number, writer(packer, Tuning(), False)[1]))
            calls.append((number, function))
        self.names |= {buffer: f"own{number}" for number, buffer in enumerate(private)}
        lines = [self._call(*call) for call in calls]
        if group.extent is None:
            self.lines += lines
            return
        tuning, extent = self.tunings[next(iter(group.nests))], size_text(group.extent)
        each = " + ".join(f"room({_bytes(*pair)})" for pair in private.items()) or "0"
        self.private_bytes.append(each)
        work = sum(self.loops.typical(self.loops.nests[number].work) for number in group.nests)
        is_parallel = tuning.threads != "one" and (tuning.threads is not None or work > 2**15)
        if is_parallel:
            self.lines.append(parallel_for(tuning, 1))
        self.lines += block(
            f"for (i64 first = 0; first < {extent}; first += {group.chunk})",
            f"const i64 count = least({group.chunk}, {extent} - first);",
            f"char *mine = scratch + omp_get_thread_num() * ({each});",
            *(_taken(self.names[buffer], buffer, numel, "mine") for buffer, numel in private.items()),
            *lines,
        )

    def release(self, buffers: Iterable[Buffer]) -> None:
        self.free += [self.names.pop(buffer) for buffer in buffers if self.names[buffer] in self.slots]

    def _call(self, number: int, writer: FunctionWriter) -> str:
        text = tuple(writer.write())
        if text not in self.functions:
            kind = self.loops.kinds.get(writer.nest.node, "copy").strip("_")
            name = self.function_names[text] = f"{kind}_{len(self.functions)}"
            self.functions[text] = [line.replace(NAME, name) for line in text]
        arguments = [
            self._name(buffer) + (f" + {base}" if base else "")
            for buffer, (_, base) in writer.pointers.items()
        ]
        arguments += writer.variables
        return f"TIMED({number}, {self.function_names[text]}({', '.join(arguments)}));"

    def _name(self, buffer: Buffer) -> str:
        if buffer in self.names:
            return self.names[buffer]
        if buffer.constant is not None:
            name = f"table{len(self.literals)}"
            values = ", ".join(number_text(value, buffer.dtype) for value in buffer.constant.tolist()) or "0"
            self.literals.append(f"static const {C_TYPES[buffer.dtype]} {name}[] = {{{values}}};")
        elif alike := [
            slot
            for slot in self.free
            if (self.slots[slot].dtype, self.slots[slot].numel) == (buffer.dtype, buffer.numel)
        ]:
            self.free.remove(name := alike[-1])
        else:
            self.slots[name := f"buffer{len(self.slots)}"] = buffer
        self.names[buffer] = name
        return name


def _bytes(buffer: Buffer, numel: Size) -> str:
    return str(numel * buffer.dtype.itemsize)


def _taken(name: str, buffer: Buffer, numel: Size, cursor: str) -> str:
    return f"{C_TYPES[buffer.dtype]} *{name} = take(&{cursor}, {_bytes(buffer, numel)});"
