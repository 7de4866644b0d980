"""A problem as a kernel sees it: a graph of dense tensors, and the `ModelNew` that calls such a kernel."""

import ast
import inspect
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map

from intarsia.errors import CaptureError, IntarsiaError
from intarsia.evolve.cases import Group
from intarsia.evolve.reference import Reference
from intarsia.evolve.runner import with_tensors
from intarsia.graph.capture import trace
from intarsia.graph.cleanup import tidy
from intarsia.graph.copies import borrow, named_tensors
from intarsia.graph.entry import Entry
from intarsia.graph.ir import Graph
from intarsia.graph.signature import Signature
from intarsia.native.c_kernel import Interface, Parameter
from intarsia.native.codegen.tuning import likeness
from intarsia.native.ir.nests import Loops
from intarsia.native.ir.values import EVOLVE_DTYPES, UnsupportedError
from intarsia.native.lowering import lower_to_nests
from intarsia.native.targets import instruction_sets

MARK = "# Written by intarsia evolve."


@dataclass(frozen=True)
class Task:
    """The kernel takes the graph's inputs, then the `weights`. `unsupported` says why it has no `loops`."""

    reference: Reference
    entry: Entry
    graph: Graph
    weights: Sequence[str]
    loops: Loops | None
    unsupported: str

    @classmethod
    def capture(cls, reference: Reference, groups: Sequence[Group]) -> "Task":
        """With the groups' sizes left open, if export and the generator can follow them."""
        try:
            task = cls._capture(reference, groups)
        except IntarsiaError:
            if not groups:
                raise
            return cls._capture(reference, ())
        if task.loops or not groups:
            return task
        return fixed if (fixed := cls._capture(reference, ())).loops else task

    @classmethod
    def _capture(cls, reference: Reference, groups: Sequence[Group]) -> "Task":
        signature, dims = Signature.of(reference.model), [{} for _ in reference.inputs]  # type: ignore[var-annotated]
        for number, group in enumerate(groups):
            dim = torch.export.Dim(f"N{number}")
            for index, axis in group:
                dims[index][axis] = dim
        remaining = iter(dims)
        specs = tree_map(lambda x: next(remaining) if torch.is_tensor(x) else None, reference.arguments)
        call = signature.name(with_tensors(reference.arguments, reference.inputs), {})
        traced = trace(_with_buffers(reference.model), signature, [call], signature.name(specs, {}))
        entry = traced.reference.entry
        whole, count = entry.graph, len(entry.input_dtypes)
        # The model repeats its answers, so no result depends on what calls write to its state.
        results = whole.outputs[: len(entry.result_dtypes)]
        stored = {**whole.weights, **entry.state}
        graph = tidy(replace(whole, inputs=whole.inputs[:count], outputs=results, weights=stored))
        weights = [name for name in graph.weights if name in named_tensors(reference.model)]
        for name in (*graph.inputs, *weights, *graph.outputs):
            if name not in graph.types or graph.types[name].dtype not in EVOLVE_DTYPES:
                raise CaptureError(
                    f"a kernel takes and gives only float32, int64, int32 and bool in known shapes, "
                    f"unlike {name}"
                )
        try:
            loops = lower_to_nests(graph, weights, instruction_sets()[0])
        except UnsupportedError as error:
            return cls(reference, entry, graph, weights, None, str(error))
        return cls(reference, entry, graph, weights, loops, "")

    @cached_property
    def interface(self) -> Interface:
        labels = [*map("in_{}".format, self.entry.signature.labels), *map("w_{}".format, self.weights)]
        names = [re.sub(r"\W+", "_", label, flags=re.ASCII).rstrip("_") for label in labels]
        names = [f"{name}_{number}" if names.count(name) > 1 else name for number, name in enumerate(names)]
        types = self.graph.types
        given = [types[value] for value in (*self.graph.inputs, *self.weights)]
        results = [Parameter(f"out{number}", types[value]) for number, value in enumerate(self.graph.outputs)]
        return Interface(list(map(Parameter, names, given)), results, self.entry.guards)

    @cached_property
    def likenesses(self) -> list[str]:
        """That of each nest, which names it in schedules and profiles."""
        return [likeness(nest, self.loops) for nest in self.loops.nests] if self.loops else []

    @cached_property
    def kinds(self) -> dict[str, str]:
        """The operator behind each likeness."""
        kinds = [self.loops.kinds.get(nest.node, "copy") for nest in self.loops.nests] if self.loops else []
        return {nest_id: kind.strip("_") for nest_id, kind in zip(self.likenesses, kinds, strict=True)}

    def by_operator(self, profile: Mapping[str, float]) -> list[tuple[str, float]]:
        """The costliest comes first."""
        named = [(self.kinds[nest_id], ms) for nest_id, ms in profile.items() if nest_id in self.kinds]
        return sorted(named, key=lambda pair: -pair[1])

    @property
    def sizes(self) -> Mapping[str, int]:
        return self.graph.typical_sizes

    def solution(self, binding: str) -> str:
        """The problem's file, with a `ModelNew` for its `Model`. The `binding` defines `KERNEL`."""
        module, forward = self.reference.problem.parse(), ast.parse(self._forward()).body
        for node in ast.walk(module):
            if isinstance(node, ast.Name) and node.id == "Model":
                node.id = "ModelNew"
        if classes := [n for n in module.body if isinstance(n, ast.ClassDef) and n.name == "Model"]:
            kept = [node for node in classes[-1].body if getattr(node, "name", "") != "forward"]
            classes[-1].name, classes[-1].body = "ModelNew", kept + forward
        else:
            module.body.append(ast.ClassDef("ModelNew", [ast.Name("ModelNew")], [], forward, []))
        header = "import torch\nfrom intarsia.evolve import NotCoveredError\n"
        if self.weights:
            getters = f"WEIGHTS = [attrgetter(name) for name in {list(self.weights)!r}]\n"
            header = f"from operator import attrgetter\n{header}{getters}"
        note = "It is for inference: it has no gradients and no dropout, and updates no running statistics."
        return f"{MARK} {note}\n{ast.unparse(module)}\n\n\n{header}{binding}"

    def _forward(self) -> str:
        reference, lines = self.reference, list[str]()
        count = len(reference.arguments)
        parameters = list(inspect.signature(reference.model.forward).parameters.values())[:count]
        names = [parameter.name for parameter in parameters]
        if any(parameter.kind is not parameter.POSITIONAL_OR_KEYWORD for parameter in parameters):
            names = [f"input{number}" for number in range(count)]
        leaves = [
            (name + keystr(path), leaf)
            for name, argument in zip(names, reference.arguments, strict=True)
            for path, leaf in tree_leaves_with_path(argument)
        ]
        fixed = [(text, leaf) for text, leaf in leaves if isinstance(leaf, int | float | str | None)]
        fixed += [
            (f"self.get_submodule({path!r}).training", module.training)
            for path, module in reference.model.named_modules()
            if getattr(module, "track_running_stats", False)
        ][:1]
        for text, value in fixed:
            message = f"This kernel was made for {text} = {value!r}."
            lines += [f"if {text} != {_literal(value)}:", f"    raise NotCoveredError({message!r})"]
        tensors = [(text, leaf) for text, leaf in leaves if isinstance(leaf, torch.Tensor)]
        kinds = [argument.kind.dtype for argument in self.interface.arguments]
        given = [
            text if leaf.dtype == dtype else f"{text}.float()"
            for (text, leaf), dtype in zip(tensors, kinds, strict=False)
        ]
        stored = named_tensors(reference.model)
        widened = any(stored[name].dtype != self.graph.types[name].dtype for name in self.weights)
        weight = "w.float() if (w := get(self)).is_floating_point() else w" if widened else "get(self)"
        if self.weights:
            given.append(f"*[{weight} for get in WEIGHTS]")
        outputs = zip(self.interface.results, self.entry.result_dtypes, strict=True)
        results = (
            _Code(f"results[{number}]" + ("" if dtype == result.kind.dtype else f".to({dtype})"))
            for number, (result, dtype) in enumerate(outputs)
        )
        layout = tree_map(lambda leaf: next(results) if leaf is ... else leaf, reference.layout)
        if isinstance(layout, tuple | dict):
            layout = tuple(layout) if isinstance(layout, tuple) else dict(layout)
        lines += [f"results = KERNEL({', '.join(given)})", f"return {layout!r}"]
        return f"def forward(self, {', '.join(names)}):\n" + textwrap.indent("\n".join(lines), "    ")


@dataclass(frozen=True)
class _Code:
    text: str

    def __repr__(self) -> str:
        return self.text


def _with_buffers(model: nn.Module) -> nn.Module:
    """A copy whose plain tensors are buffers, since export lets a call write only to those."""
    for module in (model := borrow(model)).modules():
        for name in [name for name, value in vars(module).items() if type(value) is torch.Tensor]:
            module.register_buffer(name, vars(module).pop(name))
    return model


def _literal(value: object) -> str:
    return f"float('{value}')" if isinstance(value, float) and "n" in repr(value) else repr(value)


def listed(parameters: Sequence[Parameter]) -> str:
    return "\n".join(f"- {parameter.name}: {parameter.kind}" for parameter in parameters)


def string_literal(text: str) -> str:
    """As readable as the text allows."""
    is_printable = text.replace("\n", "").replace("\t", "").isprintable()
    is_plain = is_printable and '"""' not in text and not text.endswith(("\\", '"'))
    return f'r"""{text}"""' if is_plain else repr(text)
