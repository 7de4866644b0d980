"""Inductor, the compiler behind `torch.compile`.

It is called below Dynamo, on symbolic shapes, so that no later shape can set off another compile.
"""

import contextlib
import functools
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from intarsia.backends.base import Compiled
from intarsia.backends.casting import CastingBackend
from intarsia.backends.casting.offers import ATTENTION
from intarsia.backends.exported import export_region, input_types
from intarsia.errors import BackendError
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph
from intarsia.graph.sizes import evaluate


class Inductor(CastingBackend):
    device_types = ("cpu", "cuda", "xpu", "mps")
    asserts_indices = multiplies_on_cores = True

    def version(self) -> str:
        if not _has_a_compiler():
            raise BackendError("it needs a C++ compiler, and none was found. Install g++, or set CXX")
        return str(torch.__version__)

    def compile_seconds(self, region: Graph) -> float:
        if region.device.type != "cpu":
            return 5 + 0.03 * len(region.nodes)
        return 15 + 0.1 * len(region.nodes) + region.weight_bytes / 1e8

    def compile_as_typed(self, region: Graph) -> Compiled:
        from torch._guards import TracingContext, detect_fake_mode, tracing
        from torch._inductor.compile_fx import compile_fx

        exported = export_region(region)
        module = exported.program.module(check_guards=False)
        _widen_searches(module.graph)
        if region.device.type != "cpu":
            _refuse_negative_indices(module.graph)
        module.graph.set_codegen(torch.fx.CodeGen())
        module.recompile()
        examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        settings = {
            "freezing": True,
            "cpp.dynamic_threads": True,
            # Its compile workers would outlive the call, and take cores from the measurements.
            "compile_threads": 1,
            # Its checks insist on the strides of dimensions of size 1, which PyTorch leaves open.
            "size_asserts": False,
            # It would compute them as it does indices, in numbers that neither wrap nor round.
            "constant_and_index_propagation": not _narrows_positions(region),
        }
        convolves = any(node.kind == "aten.conv2d" for node in region.nodes)
        if region.device.type == "cuda" and region.ranges and convolves:
            # Tensor cores want channels last, which by itself it avoids for dynamic shapes.
            settings["force_layout_optimization"] = True
        with torch.no_grad(), tracing(TracingContext(detect_fake_mode(examples))), _attention_kernels(region):
            compiled = compile_fx(module, examples, config_patches=settings)
        arguments = exported.arguments

        def run(inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> Sequence[torch.Tensor]:
            return compiled(*arguments(inputs, sizes))  # type: ignore[operator, arg-type]

        has_limits = region.device.type != "cpu" and region.ranges
        return _within_32_bits(run, region, examples) if has_limits else run


def _has_a_compiler() -> bool:
    """The one that Inductor would look for. Triton needs only one for C."""
    if sys.platform == "darwin" and "CXX" not in os.environ:
        # Without Apple's tools, clang++ is a stub that opens a window.
        selector = shutil.which("xcode-select")
        return bool(selector) and not subprocess.run(["xcode-select", "-p"], capture_output=True).returncode
    for_triton = [os.environ.get("CC", "gcc"), "clang"] if torch.accelerator.is_available() else []
    return any(map(shutil.which, [os.environ.get("CXX", "g++"), *for_triton]))


def _attention_kernels(region: Graph) -> contextlib.AbstractContextManager[object]:
    """The choice is compiled in. cuDNN's kernel is built anew for each length, and takes no single key."""
    lengths = [region.types[node["key"].name].shape[-2] for node in region.nodes if node.kind == ATTENTION]
    if region.device.type != "cuda" or all(isinstance(length, int) for length in lengths):
        return contextlib.nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _within_32_bits(compiled: Compiled, region: Graph, examples: Sequence[Any]) -> Compiled:
    """Triton kernels index in 32 bits if the example allows, and leave it to Dynamo to check other sizes."""
    dimensions = [
        (actual.node, size)
        for example, kind in zip(examples, input_types(region), strict=True)
        for actual, size in zip(example.shape, kind.shape, strict=True)
        if isinstance(actual, torch.SymInt)
    ]
    guards = dimensions[0][0].shape_env.guards if dimensions else []
    limits = [guard.expr for guard in guards if any(abs(n) >= 2**30 for n in guard.expr.atoms(sympy.Integer))]
    symbols = {name: size for node, size in dimensions for name in (node.expr, node._expr) if name.is_Symbol}
    eager = Interpreter(region)

    @functools.lru_cache(4096)
    def fits(*sizes: tuple[str, int]) -> bool:
        values = {name: sympy.Integer(evaluate(size, dict(sizes))) for name, size in symbols.items()}
        return all(limit.xreplace(values) == sympy.true for limit in limits)

    def run(inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> Sequence[torch.Tensor]:
        if fits(*sizes.items()):
            return compiled(inputs, sizes)
        logging.getLogger("intarsia").info("A tensor has over 2**31 values, so a piece ran eagerly")
        return eager(inputs, sizes)

    return run


def _narrows_positions(region: Graph) -> bool:
    """Whether integers that follow from the sizes alone have under 64 bits, or are made from floats."""
    from_data = {*region.inputs, *region.weights}
    for node in region.nodes:
        if from_data.intersection(node.inputs):
            from_data.update(node.outputs)
            continue
        from_floats = any(region.types[name].dtype.is_floating_point for name in node.inputs)
        for dtype in (region.types[name].dtype for name in node.outputs):
            if not dtype.is_floating_point and dtype != torch.bool and (from_floats or dtype.itemsize < 8):
                return True
    return False


def _refuse_negative_indices(graph: torch.fx.Graph) -> None:
    """It would count them from the end. Its own check of the upper bound then stops them, with no wait."""
    for node in graph.nodes:
        if node.target is torch.ops.aten.embedding.default:
            node.target = _with_no_negatives(node.target, 1)
        elif node.target in (torch.ops.aten.gather.default, torch.ops.aten.index_select.default):
            node.target = _with_no_negatives(node.target, 2)


def _with_no_negatives(lookup: Callable[..., Any], position: int) -> Callable[..., Any]:
    def checked(*arguments: Any, **keywords: Any) -> Any:
        index = arguments[position]
        index = torch.where(index < 0, torch.iinfo(torch.int32).max, index)
        return lookup(*arguments[:position], index, *arguments[position + 1 :], **keywords)

    return checked


def _widen_searches(graph: torch.fx.Graph) -> None:
    """Under 32 bits, its vector code for an extreme's position reads lanes that it never set.

    The wrong answers come and go with what the memory held, so no probe can be relied on to see them.
    """
    aten = torch.ops.aten
    for search in (aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim):
        for node in [node for node in graph.nodes if node.target is search]:
            dtype = node.all_input_nodes[0].meta["val"].dtype
            if dtype.itemsize < 4 and not dtype.is_floating_point:
                node.target = _in_int32(search)


def _in_int32(search: Callable[..., Any]) -> Callable[..., Any]:
    def widened(values: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        found = search(values.int(), *arguments, **keywords)
        return found if isinstance(found, torch.Tensor) else (found[0].to(values.dtype), found[1])

    return widened
