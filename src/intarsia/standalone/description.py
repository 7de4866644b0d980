"""A plan as a library has it: methods with named ports, whose graphs are wholly native."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from intarsia import backends
from intarsia.contracts.faults import Fault, find_faults
from intarsia.errors import BackendError, InputError
from intarsia.graph import narrow, paged
from intarsia.graph.copies import widen
from intarsia.graph.entry import Entry
from intarsia.graph.ir import Graph, Node, Ref, TensorType
from intarsia.graph.precisions import FP32, named
from intarsia.graph.sizes import Size, evaluate
from intarsia.grouping import grouped
from intarsia.runtime import plan
from intarsia.runtime.executable import Cover, graph_to_run
from intarsia.runtime.padding import have_tokens
from intarsia.runtime.plan import DECODE, ENCODE, PREFILL, STEP, WHOLE, Refusal
from intarsia.standalone.alarms import ASSERTION, with_alarms
from intarsia.standalone.generation_settings import Settings

NATIVE = "native"
# As `intarsia_type` and INTARSIA_MAX_RANK in the header.
_DTYPES = ("float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool", "complex64")
MAX_RANK = 8
_MOST_NAMED = 5


@dataclass(frozen=True)
class Port:
    """An input with a `fill` may be left out. So may one that is `state`, which starts with that value.

    `kind` is that of the method's first graph, and `varies` tells of each dimension, over all its graphs.
    """

    name: str
    kind: TensorType
    fill: int | None = None
    state: torch.Tensor | None = None
    varies: tuple[bool, ...] = ()

    @property
    def dtype(self) -> str:
        return str(self.kind.dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Variant:
    """One graph of a method, as it is lowered. It `is_verified` if the plan ran it at these precisions.

    The graph's last outputs stand for the `alarms`. The plan ran some nodes on the backends `replaced`.
    `packed` is the same graph for a padded batch, with its tokens end to end.
    """

    entry: Entry
    graph: Graph
    precisions: Mapping[str, str]
    alarms: Sequence[str]
    replaced: frozenset[str]
    is_verified: bool
    packed: Graph | None = None

    @property
    def has_outputs_by_token(self) -> bool:
        return self.entry.padding_mask is not None and any(have_tokens(self.entry, self.entry.graph.outputs))

    @property
    def results(self) -> Sequence[str]:
        return self.graph.outputs[: len(self.graph.outputs) - len(self.alarms)]

    @property
    def rounds(self) -> bool:
        return any(named(precision).rounds for precision in self.precisions.values())

    @property
    def narrow_products(self) -> list[Node]:
        """Their weights are rounded for good, and they never fall back on the originals."""
        return [node for node in self.graph.nodes if node.kind == narrow.LINEAR]


@dataclass(frozen=True)
class Method:
    """A call goes to the first of the variants that takes it."""

    name: str
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    variants: Sequence[Variant]


@dataclass(frozen=True)
class Generation:
    """The methods that only the library's own `generate` calls. Each has one variant."""

    step: Method
    encode: Method | None
    most_tokens: int | None
    rope_switch: int | None
    settings: Settings

    @property
    def methods(self) -> list[Method]:
        return [self.step, self.encode] if self.encode else [self.step]

    @property
    def vocabulary(self) -> int:
        return evaluate(self.step.outputs[0].kind.shape[-1], {})

    @property
    def page_words(self) -> int:
        return int(_first(self.step, paged.ATTEND)["page_words"])

    @property
    def source(self) -> Port | None:
        return next(port for port in self.encode.inputs if port.name == "source") if self.encode else None

    @property
    def source_length(self) -> Size:
        """The keys that the encoder makes: a number, or one of the source's sizes."""
        if not self.encode:
            return 0
        return self.encode.variants[0].graph.types[_first(self.encode, paged.STORE)["key"].name].shape[2]

    def source_keys(self, source: torch.Tensor | None) -> int:
        if isinstance(length := self.source_length, int):
            return length
        assert source is not None
        assert self.source
        return source.shape[self.source.kind.shape.index(length)]


@dataclass(frozen=True)
class Portable:
    methods: Sequence[Method]
    tolerance: float
    notes: Sequence[str]
    generation: Generation | None = None

    @property
    def all_methods(self) -> list[Method]:
        return [*self.methods, *(self.generation.methods if self.generation else ())]

    @property
    def variants(self) -> list[Variant]:
        return [variant for method in self.all_methods for variant in method.variants]

    @property
    def programs(self) -> list[tuple[Graph, Variant]]:
        """Each variant's graph, and then the packed ones."""
        variants = self.variants
        return [(each.graph, each) for each in variants] + [(x.packed, x) for x in variants if x.packed]

    @property
    def precisions(self) -> list[str]:
        return sorted({name for variant in self.variants for name in variant.precisions.values()})

    @property
    def rounds(self) -> bool:
        return any(variant.rounds for variant in self.variants)

    def in_full_precision(self) -> "Portable":
        def exact(variant: Variant) -> Variant:
            return replace(
                variant, precisions=dict.fromkeys(variant.precisions, FP32.name), is_verified=False
            )

        methods = [replace(method, variants=list(map(exact, method.variants))) for method in self.methods]
        note = "The plan errs too much for this tolerance, so all of it runs in fp32."
        return replace(self, methods=methods, notes=[*self.notes, note])


def describe(
    entries: Mapping[str, tuple[Entry, Cover]], tolerance: float, refusals: Sequence[Refusal] = ()
) -> Portable:
    """What a cover gives to another backend runs on native in fp32. `refusals` are those of the plan.

    Raises if native can't run all of a graph, and names the operators.
    """
    notes, methods = list[str](), list[Method]()
    names = [name for name in entries if name not in (PREFILL, DECODE, STEP, ENCODE)]
    by_method = grouped(names, lambda name: name.partition("#")[0])
    for method in sorted(by_method, key=lambda name: name != WHOLE):
        variants = [
            _variant(*entries[name], [refusal for refusal in refusals if refusal.entry == name])
            for name in by_method[method]
        ]
        methods.append(_method(method, variants))
    others = {name for method in methods for variant in method.variants for name in variant.replaced}
    if others:
        notes.append(
            f"What the plan runs on {' and '.join(sorted(others))} runs on native in fp32. "
            "Optimizing with native as the only backend may give a faster library."
        )
    return Portable(methods, tolerance, list(dict.fromkeys([*notes, *_notes_on_ports(methods)])))


def describe_generation(
    entries: Mapping[str, tuple[Entry, Cover]], limits: plan.Generation, config: Mapping[str, Any]
) -> Generation:
    """`config` is transformers' generation config. Raises a `BackendError` whose text is only the cause."""
    if STEP not in entries:
        raise BackendError("its plan has no step over a cache in pages")
    names = [name for name in (STEP, ENCODE) if name in entries]
    for entry, cover in map(entries.__getitem__, names):
        for node, choice in zip(graph_to_run(entry).nodes, cover, strict=True):
            if choice.backend != NATIVE and node.kind != ASSERTION:
                raise BackendError(f"native can't run {node.kind} in its step")
    step, *encode = (_method(name, [_variant(*entries[name], ())]) for name in names)
    switch = limits.rope_switch if "horizon" in step.variants[0].graph.inputs else None
    found = Generation(
        step, next(iter(encode), None), limits.most_tokens, switch, Settings.of(config, bool(encode))
    )
    if (
        found.source
        and not isinstance(keys := found.source_length, int)
        and keys not in found.source.kind.shape
    ):
        raise BackendError("its encoder changes the length of a source that varies")
    return found


def _first(method: Method, kind: str) -> Node:
    return next(node for node in method.variants[0].graph.nodes if node.kind == kind)


def _variant(entry: Entry, cover: Cover, refusals: Sequence[Refusal]) -> Variant:
    graph, native = graph_to_run(entry), backends.find(NATIVE)
    choices = {
        node: choice for node, choice in zip(graph.nodes, cover, strict=True) if node.kind != ASSERTION
    }
    moved = {node: choice.backend for node, choice in choices.items() if choice.backend != NATIVE}
    # The search also refuses what native takes, but was found to get wrong.
    known = {refusal.operator: refusal.reason for refusal in refusals if refusal.backend == NATIVE}
    _refuse((node, native.refusal(node, graph) or known.get(node.kind)) for node in moved)
    precisions = {node: FP32.name if node in moved else choice.precision for node, choice in choices.items()}
    faults = find_faults(NATIVE, graph, precisions)
    _refuse(
        (node, min(faults.get(node.name, frozenset()) - {Fault.SPECIAL_VALUES}, default=None))
        for node in choices
    )
    graph, alarms = with_alarms(_with_computed_outputs(graph), faults)
    by_name = {node.name: precision for node, precision in precisions.items()}
    return Variant(entry, graph, by_name, alarms, frozenset(moved.values()), is_verified=not moved)


def _refuse(reasons: Iterable[tuple[Node, str | None]]) -> None:
    found = {node.kind: (node, reason) for node, reason in reasons if reason}
    if not found:
        return
    listed = [
        f"{kind}{f' in {node.module}' if node.module else ''} ({reason})"
        for kind, (node, reason) in found.items()
    ]
    more = f", and {len(listed) - _MOST_NAMED} more" if len(listed) > _MOST_NAMED else ""
    raise BackendError(
        f"A standalone library has only the native backend, which can't run "
        f"{'; '.join(listed[:_MOST_NAMED])}{more}. Nothing was written. "
        "Spell that with other operators, or export the part of the model that comes before it."
    )


def _with_computed_outputs(graph: Graph) -> Graph:
    """A program has only what nodes make, so a constant that the model returns is copied by one."""
    copies = {name: f"%copy of {name}" for name in graph.outputs if name in graph.weights}
    nodes = (Node(copy, "aten.clone.default", {"self": Ref(name)}, (copy,)) for name, copy in copies.items())
    return replace(
        graph,
        nodes=(*graph.nodes, *nodes),
        outputs=tuple(copies.get(name, name) for name in graph.outputs),
        types={**graph.types, **{copy: graph.types[name] for name, copy in copies.items()}},
    )


def _method(name: str, variants: Sequence[Variant]) -> Method:
    ports = [_ports(variant) for variant in variants]
    kinds = {tuple((port.name, port.dtype) for port in (*inputs, *outputs)) for inputs, outputs in ports}
    if len(kinds) > 1:
        raise InputError(
            f"The model's {name} gives different outputs at different sizes, and a library's are fixed. "
            "Optimize it for a narrower range."
        )
    inputs, outputs = ([_merged(same) for same in zip(*end, strict=True)] for end in zip(*ports, strict=True))
    return Method(name, inputs, outputs, variants)


def _merged(ports: Sequence[Port]) -> Port:
    shapes = [port.kind.shape for port in ports]
    varies = (
        not isinstance(size, int) or any(shape[axis : axis + 1] != (size,) for shape in shapes)
        for axis, size in enumerate(shapes[0])
    )
    return replace(ports[0], varies=tuple(varies))


def _ports(variant: Variant) -> tuple[list[Port], list[Port]]:
    entry, graph = variant.entry, variant.graph
    labels = [re.sub(r"\['?(.*?)'?\]", r".\1", label) for label in entry.signature.labels]
    names = _distinct([*(f"input.{x}" if x[0].isdigit() else x for x in labels), *entry.state])
    states = [*(None for _ in labels), *map(widen, entry.state.values())]
    inputs = [
        Port(name, graph.types[value], entry.signature.fills.get(name), state)
        for name, value, state in zip(names, graph.inputs, states, strict=True)
    ]
    updates = [f"new_{names[index]}" for index in entry.writes]
    names = [*_distinct(entry.result.names(), taken=updates), *updates]
    outputs = [Port(name, graph.types[value]) for name, value in zip(names, variant.results, strict=True)]
    if not outputs:
        raise InputError("The model returns no tensor, so a library would have nothing to give.")
    for port in (*inputs, *outputs):
        if port.dtype not in _DTYPES or len(port.kind.shape) > MAX_RANK:
            raise InputError(
                f"{port.name} is {port.kind}, but a library's tensors have at most {MAX_RANK} dimensions, "
                f"and one of the types {', '.join(_DTYPES)}. Convert it outside the model."
            )
    return inputs, outputs


def _distinct(names: Iterable[str], taken: Sequence[str] = ()) -> list[str]:
    found: list[str] = []
    for name in names:
        while name in found or name in taken:
            name += "_"
        found.append(name)
    return found


def _notes_on_ports(methods: Sequence[Method]) -> Iterator[str]:
    for entry in (variant.entry for method in methods for variant in method.variants):
        if not {torch.float16, torch.bfloat16}.isdisjoint((*entry.input_dtypes, *entry.result_dtypes)):
            yield "The model's tensors of half precision are float32 in the library."
        if entry.writes:
            yield "What a call writes in place is an extra output, named new_*, to pass to the next call."
