"""The library's C: the kernels and the runtime as they are, and tables that describe one model."""

import math
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources

from intarsia import files
from intarsia.graph import narrow, paged
from intarsia.native import toolchain
from intarsia.native.image import encode_sizes
from intarsia.native.ir.steps import Function
from intarsia.native.program import GENERATED_HEADERS, PARALLEL_WORK
from intarsia.standalone.builds import Build
from intarsia.standalone.checks import Stored
from intarsia.standalone.description import Generation, Method, Port, Portable, Variant
from intarsia.standalone.project import Platform, package_text
from intarsia.standalone.shapes import shapes_of

_WORDS_IN_A_LINE = 24
_EXPORTING = """#if defined _WIN32
#define INTARSIA_PUBLIC __declspec(dllexport)
#else
#define INTARSIA_PUBLIC __attribute__((visibility("default")))
#endif
"""


@dataclass(frozen=True)
class Contents:
    """All that the tables describe. `states` has the places in the weights of each method's state."""

    portable: Portable
    builds: Sequence[Build]
    states: Sequence[Mapping[str, int]]
    weights_bytes: int
    checksum: int
    checks: Stored


@dataclass(frozen=True)
class Sources:
    """Texts by their paths in the folder. The `units` are compiled, each with its own flags."""

    texts: Mapping[str, str]
    units: Mapping[str, Sequence[str]]
    id: str

    def whole(self, text: str) -> str:
        """With the headers that it includes from the folder."""
        headers = {path.removeprefix("src/"): content for path, content in self.texts.items()}
        return re.sub(r'(?m)^#include "(?:\.\./)?(.+)"$', lambda found: headers[found[1]], text)

    def of_unit(self, path: str) -> str:
        return self.whole(self.texts[path])


def write_sources(contents: Contents, platform: Platform, name: str) -> Sources:
    generation = package_text("templates/generation.h", name=name) if contents.portable.generation else ""
    files_of_kernels = (*toolchain.LIBRARY_FILES, *toolchain.GENERATION_FILES)
    kernels = [file for file in files_of_kernels if file not in ("selftest.c", "narrow_packing.c", "beams.c")]
    texts = {
        f"{name}.h": package_text("templates/model.h", name=name, generation=generation),
        "src/kernels.inc": _widths(contents.portable) + _internal(toolchain.c_source(*kernels)),
        "src/formulas.inc": _internal(toolchain.c_source(*GENERATED_HEADERS)),
    }
    units: dict[str, list[str]] = {"src/runtime.c": []}
    for build in contents.builds:
        for kind, functions in (("kernels", build.kernels), ("formulas", build.formulas)):
            path = f"src/{kind}_{build.target.name}.c"
            texts[path], units[path] = _unit(name, build, kind, functions), build.target.flags.split()
    tables = _Tables(contents, name).text()
    identity = files.digest(tables, texts)
    texts["src/runtime.c"] = _runtime(contents, platform, name, f'#define ID "{identity}"\n{tables}')
    return Sources(texts, units, identity)


def _widths(portable: Portable) -> str:
    """The masks of `narrow.h`."""
    nodes = [node for variant in portable.variants for node in variant.graph.nodes]
    widths = {
        "WEIGHT_WIDTHS": {node["weight_bits"] for node in nodes if node.kind == narrow.LINEAR},
        "CACHE_WIDTHS": {node["bits"] for node in nodes if node.kind == paged.ATTEND},
    }
    return "".join(f"#define {name} {sum(1 << n for n in bits):#x}LL\n" for name, bits in widths.items())


def _internal(source: str) -> str:
    """With each function static, so that only those in use are compiled, and two models never clash."""
    source = re.sub(r'(?m)^#line 1 "(.+)"$', r"\n// ======== \1", source)
    source = re.sub(r"(?m)^#line .*\n", "", source)
    return re.sub(r"(?m)^(?=(?:void |i64 |int |uint64_t |double |const char \*)\w+\()", "static ", source)


def _unit(name: str, build: Build, kind: str, functions: Sequence[Function]) -> str:
    table = "".join(f"    (void (*)(void)){function.name},\n" for function in functions)
    return (
        f"// The {kind} of this model, for {build.target.name}.\n"
        f'{build.target.defines}#include "{kind}.inc"\n'
        + _internal("".join(function.source for function in functions))
        + f"\nvoid (*const {name}_{kind}_{build.target.name}[])(void) = {{\n{table}    0,\n}};\n"
    )


def _runtime(contents: Contents, platform: Platform, name: str, tables: str) -> str:
    folder = resources.files("intarsia.standalone") / "c"
    own = [file for file in platform.runtime_files if (folder / file).is_file()]
    shared = [file for file in platform.runtime_files if file not in own]
    generation = ["generation.c"] if contents.portable.generation else []

    def section(file: str) -> str:
        return f"\n// ======== {file}\n{package_text(f'c/{file}', name=name)}"

    return "".join(
        [
            "// The runtime, and this model's tables. It runs on any processor of the platform.\n",
            contents.builds[-1].target.defines,
            _internal(toolchain.c_source(*shared, "program.c") + section("checksum.c")),
            f'\n{_EXPORTING}#include "../{name}.h"\n',
            section("tables.h"),
            f"\n// ======== The model\n{tables}",
            *map(section, ("system.h", *own, "runtime.c", *generation, "self_check.c")),
        ]
    )


class _Tables:
    """Instances of the structs of `c/tables.h` and the header. Equal arrays are defined only once."""

    def __init__(self, contents: Contents, name: str) -> None:
        self._contents, self._name = contents, name
        self._arrays: dict[tuple[str, str], str] = {}
        self._most = dict.fromkeys(("SIZES", "SHAPE_SIZES", "SYMBOLS", "LINKS", "TENSORS", "DIMENSIONS"), 1)

    def text(self) -> str:
        contents, methods = self._contents, self._contents.portable.all_methods
        sets = [(target, build) for build in contents.builds for target in build.serves]
        graphs = (self._graph(n, method, v) for n, method in enumerate(methods) for v in method.variants)
        states = (
            self._array("i64", (places.get(port.name, 0) for port in method.inputs))
            for method, places in zip(methods, contents.states, strict=True)
        )
        tables = {
            "intarsia_method METHODS": list(map(self._method, methods)),
            "i64 *const FIRST_STATES": list(states),
            "Graph GRAPHS": list(graphs),
            "InstructionSet SETS": [self._set(target.features, build) for target, build in sets],
            "char *const SET_NAMES": [_string(target.name) for target, _ in sets],
            "Check CHECKS": self._checks() or ["{0}"],
        }
        values = {f"MOST_{name}": most for name, most in self._most.items()} | {
            "PARALLEL_WORK": PARALLEL_WORK,
            "WEIGHTS_CHECKSUM": f"{contents.checksum:#x}ULL",
            "CHECK_COUNT": len(contents.checks.checks),
            "CHECKS_BYTES": contents.checks.nbytes,
            "SET_LIST": _string(", ".join(target.name for target, _ in sets)),
        }
        public = len(contents.portable.methods)
        description = _struct(public, len(sets), "METHODS", "SET_NAMES", contents.weights_bytes, "ID")
        generation = list(self._generation(contents.portable.generation, public))
        lines = [
            *(f"#define {name} {value}" for name, value in values.items()),
            *(
                f"extern Function *const {', *const '.join(f'{t}[]' for t in self._functions(b))};"
                for b in contents.builds
            ),
            *(
                f"static const {c_type} {name}[] = {{\n{body}\n}};"
                for (c_type, body), name in self._arrays.items()
            ),
            *(f"static const {name}[] = {{\n{_lines(items, 1)}\n}};" for name, items in tables.items()),
            f"static const intarsia_description DESCRIPTION = {description};",
            *generation,
        ]
        return "\n".join(lines) + "\n"

    def _generation(self, generation: Generation | None, first_method: int) -> Iterator[str]:
        """What `c/generation.c` reads."""
        if generation is None:
            return
        source, keys, settings = generation.source, generation.source_length, generation.settings
        axis = source.kind.shape.index(keys) if source and not isinstance(keys, int) else None
        values = {
            "STEP_METHOD": first_method,
            "ENCODE_METHOD": first_method + bool(source),
            "VOCABULARY": generation.vocabulary,
            "PAGE_TOKENS": paged.PAGE,
            "PAGE_BYTES": f"{4 * generation.page_words}LL",
            "ROPE_SWITCH": generation.rope_switch or 0,
            "SOURCE_KEYS(shape)": keys if axis is None else f"(shape)[{axis}]",
        }
        yield from (f"#define {name} {value}" for name, value in values.items())
        sampling = {**settings.sampling} | ({} if settings.samples else {"temperature": 0.0})
        fields = _struct(
            *(
                generation.vocabulary,
                min(generation.most_tokens or 0, 2**30),
                len(settings.stops),
                len(settings.start),
            ),
            *(self._array("int32_t", tokens) for tokens in (settings.stops, settings.start)),
            self._array("intarsia_port", [_port(source, _usual(generation.methods[-1]))] if source else []),
            _struct(*(f".{name} = {_number(value)}" for name, value in sampling.items())),
        )
        yield f"static const intarsia_generation GENERATION = {fields};"

    def _array(self, c_type: str, items: Iterable[object]) -> str:
        """Its name, or a null pointer if it is empty."""
        texts = [_number(item) if isinstance(item, int) else str(item) for item in items]
        body = _lines(texts, _WORDS_IN_A_LINE if c_type in ("i64", "int") else 1)
        return self._arrays.setdefault((c_type, body), f"TABLE_{len(self._arrays)}") if texts else "0"

    def _make_room(self, **counts: int) -> None:
        self._most |= {name: max(self._most[name], count) for name, count in counts.items()}

    def _functions(self, build: Build) -> list[str]:
        return [f"{self._name}_{kind}_{build.target.name}" for kind in ("kernels", "formulas")]

    def _method(self, method: Method) -> str:
        usual, ends = _usual(method), (method.inputs, method.outputs)
        ports = (self._array("intarsia_port", (_port(port, usual) for port in end)) for end in ends)
        return _struct(_string(method.name), *map(len, ends), *ports)

    def _graph(self, number: int, method: Method, variant: Variant) -> str:
        shapes, entry = shapes_of(method, variant), variant.entry
        code, count, numbers = encode_sizes(shapes.sizes, shapes.dimensions)
        self._make_room(SHAPE_SIZES=count, DIMENSIONS=len(shapes.dimensions))
        self._make_room(SYMBOLS=len((variant.packed or variant.graph).ranges))
        self._make_room(TENSORS=len(variant.graph.inputs) + len(variant.graph.outputs))
        conditions = [
            _struct(
                numbers[size],
                "INT64_MIN" if low is None else low,
                "INT64_MAX" if high is None else min(high, 2**63 - 1),
                numbers[shown],
                _string(complaint),
            )
            for size, low, high, shown, complaint in shapes.conditions
        ]
        outputs = (
            _struct(len(shape), _struct(*(numbers[size] for size in shape))) for shape in shapes.outputs
        )
        mask, unpadded = entry.unpadded or (-1, 0)
        programs = enumerate(self._contents.portable.programs)
        packed = next((place for place, (graph, _) in programs if graph is variant.packed), 0)
        return _struct(
            self._array("i64", array("q", code)),
            self._array("Condition", conditions),
            self._array("Shape", outputs),
            self._array("int", (numbers[size] for size in shapes.symbols)),
            self._array("char *const", map(_string, variant.alarms)),
            *(number, len(conditions), len(shapes.symbols), len(variant.alarms), numbers[shapes.work]),
            *(mask, entry.padding_mask == mask, unpadded),
            _struct(packed, entry.padding_mask or 0, variant.has_outputs_by_token),
        )

    def _set(self, features: Iterable[str], build: Build) -> str:
        functions = {function: ~number for number, function in enumerate((*build.kernels, *build.formulas))}
        images = []
        for image in build.images:
            self._make_room(SIZES=image.size_count, LINKS=len(image.links))
            links = (functions[link] if isinstance(link, Function) else link for link in image.links)
            images.append(_struct(self._array("i64", array("q", image.code)), self._array("i64", links)))
        return _struct(
            self._array("char *const", [*map(_string, sorted(features)), 0]),
            self._array("Image", images),
            *self._functions(build),
            len(build.kernels),
        )

    def _checks(self) -> list[str]:
        found, stored = [], self._contents.checks
        for check, places in zip(stored.checks, stored.places, strict=True):
            measures = [*((0.0, False) for _ in check.inputs), *zip(check.scales, check.centred, strict=True)]
            arrays = (
                _struct(at, tensor.nbytes, *measure, tensor.dim(), _struct(*tensor.shape))
                for at, tensor, measure in zip(places, (*check.inputs, *check.answers), measures, strict=True)
            )
            found.append(
                _struct(check.method, self._array("Array", arrays), check.limit, check.ignores_padding)
            )
        return found


def _usual(method: Method) -> Mapping[str, int]:
    return method.variants[0].graph.typical_sizes


def _port(port: Port, usual: Mapping[str, int]) -> str:
    shape = port.kind.shape
    return _struct(
        *(_string(port.name), _string(str(port.kind)), f"INTARSIA_{port.dtype.upper()}"),
        *(port.kind.dtype.itemsize, len(shape), port.state is not None),
        _struct(*(-1 if varies else size for size, varies in zip(shape, port.varies, strict=True))),
        _struct(*port.kind.shape_at(usual)),
    )


def _struct(*fields: object) -> str:
    texts = (_number(field) if isinstance(field, int | float) else str(field) for field in fields)
    return "{" + (", ".join(texts) or "0") + "}"


def _number(value: float) -> str:
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) else "INFINITY"
    return "INT64_MIN" if value == -(2**63) else str(int(value))


def _string(text: str) -> str:
    """Any byte that could mean something to the compiler is escaped."""
    plain = re.compile(rb"[\w ,.()\[\]+*<>=!-]")
    encoded = (bytes([byte]) for byte in text.encode(errors="replace"))
    return '"' + "".join(c.decode() if plain.match(c) else f"\\{c[0]:03o}" for c in encoded) + '"'


def _lines(items: Sequence[str], in_a_line: int) -> str:
    return "\n".join(
        f"    {', '.join(items[at : at + in_a_line])}," for at in range(0, len(items), in_a_line)
    )
