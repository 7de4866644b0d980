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
from intarsia.native.host_target import instruction_sets
from intarsia.native.ir.nests import Loops
from intarsia.native.ir.values import EVOLVE_DTYPES, UnsupportedError
from intarsia.native.lowering import lower_to_nests

MARK = "# Written by intarsia evolve."


@dataclass(frozen=True)
class Task:
    """The kernel takes the graph's inputs, then the `weights`.

    It has no `loops` for the reason `unsupported`.
    """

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
        specs = tree_map(
            lambda leaf: next(remaining) if isinstance(leaf, torch.Tensor) else None, reference.arguments
        )
        call = signature.name(with_tensors(reference.arguments, reference.inputs), {})
        entry = trace(
            _with_buffers(reference.model), signature, [call], signature.name(specs, {})
        ).reference.entry
        whole, count = entry.graph, len(entry.input_dtypes)
        # The model repeats its answers, so no result depends on what calls write to its state.
        results = whole.outputs[: len(entry.result_dtypes)]
        graph = tidy(
            replace(
                whole, inputs=whole.inputs[:count], outputs=results, weights={**whole.weights, **entry.state}
            )
        )
        weights = [name for name in graph.weights if name in named_tensors(reference.model)]
        for name in (*graph.inputs, *weights, *graph.outputs):
            if name not in graph.types or graph.types[name].dtype not in EVOLVE_DTYPES:
                raise CaptureError(
                    f"a kernel takes and gives only float32, int64, int32 and bool in known shapes, "
                    f"unlike {name}"
                )
        try:
            return cls(
                reference, entry, graph, weights, lower_to_nests(graph, weights, instruction_sets()[0]), ""
            )
        except UnsupportedError as error:
            return cls(reference, entry, graph, weights, None, str(error))

    @cached_property
    def interface(self) -> Interface:
        labels = [f"in_{label}" for label in self.entry.signature.labels] + [
            f"w_{label}" for label in self.weights
        ]
        names = [re.sub(r"\W+", "_", label, flags=re.ASCII).rstrip("_") for label in labels]
        names = [f"{name}_{number}" if names.count(name) > 1 else name for number, name in enumerate(names)]
        types = self.graph.types
        return Interface(
            [
                Parameter(name, types[value])
                for name, value in zip(names, (*self.graph.inputs, *self.weights), strict=True)
            ],
            [Parameter(f"out{number}", types[value]) for number, value in enumerate(self.graph.outputs)],
            self.entry.guards,
        )

    @property
    def sizes(self) -> Mapping[str, int]:
        return self.graph.typical_sizes

    def solution(self, binding: str) -> str:
        """The problem's file, with a `ModelNew` in the place of its `Model`.

        The `binding` defines `KERNEL`.
        """
        module, forward = self.reference.problem.parse(), ast.parse(self._forward()).body
        for node in ast.walk(module):
            if isinstance(node, ast.Name) and node.id == "Model":
                node.id = "ModelNew"
        if classes := [
            node for node in module.body if isinstance(node, ast.ClassDef) and node.name == "Model"
        ]:
            classes[-1].name = "ModelNew"
            classes[-1].body = [
                node for node in classes[-1].body if getattr(node, "name", "") != "forward"
            ] + forward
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
        parameters = list(inspect.signature(reference.model.forward).parameters.values())[
            : len(reference.arguments)
        ]
        is_plain = all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
        names = (
            [parameter.name for parameter in parameters]
            if is_plain
            else [f"input{n}" for n in range(len(reference.arguments))]
        )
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
        results = (
            _Code(f"results[{number}]" + ("" if dtype == result.kind.dtype else f".to({dtype})"))
            for number, (result, dtype) in enumerate(
                zip(self.interface.results, self.entry.result_dtypes, strict=True)
            )
        )
        layout = tree_map(lambda leaf: next(results) if leaf is ... else leaf, reference.layout)
        layout = (
            tuple(layout)
            if isinstance(layout, tuple)
            else dict(layout)
            if isinstance(layout, dict)
            else layout
        )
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


def string_literal(text: str) -> str:
    """As readable as the text allows."""
    is_plain = (
        '"""' not in text
        and not text.endswith(("\\", '"'))
        and text.replace("\n", "").replace("\t", "").isprintable()
    )
    return f'r"""{text}"""' if is_plain else repr(text)
