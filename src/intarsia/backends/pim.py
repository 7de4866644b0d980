"""Processing-in-memory, simulated. It computes real fp16 values, far more slowly than the hardware would."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from intarsia.backends.base import Backend, Compiled
from intarsia.errors import CapacityError, InputError
from intarsia.graph.ir import Graph, Node, Ref
from intarsia.graph.precisions import FP16
from intarsia.pim.compiler import compile_kernel
from intarsia.pim.kernels import ATTENTION, Kernel, make_kernel
from intarsia.pim.predictor import MODEL_VERSION
from intarsia.pim.target import load_target

_POINTWISE = {
    "aten.add.Tensor": "x[n] + z[n]",
    "aten.sub.Tensor": "x[n] - z[n]",
    "aten.mul.Tensor": "x[n] * z[n]",
}
_PRODUCTS = {
    "aten.linear.default": ("input", "weight", "bias"),
    "aten.addmm.default": ("mat1", "mat2", "self"),
    "aten.mm.default": ("self", "mat2", ""),
    "aten.bmm.default": ("self", "mat2", ""),
    "aten.matmul.default": ("self", "other", ""),
}


@dataclass(frozen=True)
class _Call:
    """A node as a kernel. `operands` gives the value behind each tensor, and the host adds `bias`."""

    text: str
    shape: Mapping[str, int]
    operands: Mapping[str, str]
    resident: Sequence[str] | None = None
    bias: str | None = None

    @functools.cached_property
    def kernel(self) -> Kernel:
        return make_kernel(self.text, self.shape, self.resident)


class Pim(Backend):
    def __init__(self) -> None:
        self._target = load_target(os.environ.get("INTARSIA_PIM_TARGET") or "hbm-pim")

    def version(self) -> str:
        return f"simulated {self._target.name}, model {MODEL_VERSION}"

    def refusal(self, node: Node, graph: Graph) -> str | None:
        if reason := super().refusal(node, graph):
            return reason
        if not graph.dtypes(node) <= {torch.float32, torch.float16, torch.bfloat16}:
            return "it computes in fp16"
        core = self._target.core
        if node.kind == "aten.relu" and not core.relu:
            return f"the cores of {self._target.name} have no relu"
        if node.kind in ("aten.add", "aten.sub") and min(core.input_registers, core.scalars) < 2:
            return f"the cores of {self._target.name} have registers for only one term"
        if not _call_of(node, graph, graph.typical_sizes):
            return (
                "it has only products, unmasked attention, sums of rows, relu and arithmetic on equal shapes"
            )
        return None

    def precisions(self, node: Node, graph: Graph) -> Sequence[str]:
        return (FP16.name,)

    def operand_error(self, precision: str) -> float:
        return 2 * 2**-11

    def simulated_ms(self, node: Node, graph: Graph, within_ms: float) -> float:
        call = None if self.refusal(node, graph) else _call_of(node, graph, graph.typical_sizes)
        # With nothing resident, any gain would come from the target's host being faster than the device.
        if not call or not call.resident:
            return math.inf
        try:
            kernel = call.kernel
        except InputError:  # Its tensors are over the compiler's limits.
            return math.inf
        target, dram = self._target, self._target.dram
        lanes = target.system.groups * target.group.cores * target.core.lanes
        steps = sum(math.prod(nest.extents.values()) for nest in kernel.nests) / lanes
        # A kernel that can't win even with every lane busy isn't worth compiling.
        if steps * min(dram.t_ccd_long, dram.t_ccd_all_banks) * dram.ns_per_cycle > 1e6 * within_ms:
            return math.inf
        try:
            return compile_kernel(kernel, target).time.total / 1e6
        except CapacityError:
            return math.inf

    def compile(self, region: Graph, precisions: Mapping[str, str]) -> Compiled:
        def run(inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> Sequence[torch.Tensor]:
            values = dict(zip(region.inputs, inputs, strict=True), **region.weights)
            for node in region.nodes:
                kind = region.types[node.outputs[0]]
                if not all(values[name].numel() for name in node.inputs):
                    raise CapacityError("PIM kernels take no empty tensors.")
                call = _call_of(node, region, sizes)
                if call is None:
                    raise CapacityError(f"No PIM kernel computes {node.op} at these shapes.")
                shapes = {name: shape for nest in call.kernel.nests for name, shape in nest.shapes.items()}
                tensors = {
                    name: values[value].detach().half().reshape(shapes[name]).numpy()
                    for name, value in call.operands.items()
                }
                output = call.kernel.run(compile_kernel(call.kernel, self._target).programs, tensors)
                result = torch.from_numpy(output).reshape(kind.shape_at(sizes))
                values[node.outputs[0]] = (result + values[call.bias] if call.bias else result).to(kind.dtype)
            return [values[name] for name in region.outputs]

        return run


def _call_of(node: Node, graph: Graph, sizes: Mapping[str, int]) -> _Call | None:
    shapes = {name: graph.types[name].shape_at(sizes) for name in node.inputs}
    if any(0 in shape or not shape for shape in shapes.values()) or {node["alpha"], node["beta"]} - {None, 1}:
        return None

    if node.op in _PRODUCTS:
        return _product(node, graph, shapes)
    if node.kind == "aten.scaled_dot_product_attention":
        return _attention(node, shapes)
    if not (x := _value(node, "self")):
        return None
    flat = {"n": math.prod(shapes[x])}
    if node.op in _POINTWISE and (z := _value(node, "other")) and shapes[x] == shapes[z]:
        return _Call(f"y[n] = {_POINTWISE[node.op]}", flat, {"x": x, "z": z})
    if node.kind == "aten.relu":
        return _Call("relu", flat, {"x": x})
    if node.op == "aten.sum.dim_IntList" and list(node["dim"] or ()) in ([-1], [len(shapes[x]) - 1]):
        return _Call("reduce", {"b": math.prod(shapes[x][:-1]), "n": shapes[x][-1]}, {"x": x})
    return None


def _value(node: Node, argument: str) -> str | None:
    return given.name if isinstance(given := node[argument], Ref) else None


def _product(node: Node, graph: Graph, shapes: Mapping[str, Sequence[int]]) -> _Call | None:
    x, w, bias = (_value(node, argument) for argument in _PRODUCTS[node.op])
    if not x or not w or len(shapes[w]) < 2 or (len(shapes[w]) > 2 and shapes[w][:-2] != shapes[x][:-2]):
        return None
    heads, inner = math.prod(shapes[w][:-2]), shapes[x][-1]
    rows, columns = math.prod(shapes[x][:-1]) // heads, math.prod(shapes[w][-2:]) // inner
    shape = {"h": heads, "b": rows, "n": columns, "k": inner}
    text = f"y[h,b,n] += w[{'h,n,k' if node.kind == 'aten.linear' else 'h,k,n'}] * x[h,b,k]"
    return _Call(text, shape, {"x": x, "w": w}, ["w"] if w in graph.weights else [], bias)


def _attention(node: Node, shapes: Mapping[str, Sequence[int]]) -> _Call | None:
    q, k, v = (_value(node, argument) for argument in ("query", "key", "value"))
    if not (q and k and v) or node["attn_mask"] or node["is_causal"] or node["dropout_p"]:
        return None
    *batch, queries, size = shapes[q]
    has_usual_scale = node["scale"] is None or math.isclose(node["scale"], size**-0.5)
    if shapes[k] != shapes[v] or list(shapes[k][:-2]) != batch or not has_usual_scale:
        return None
    shape = {"h": math.prod(batch), "r": queries, "l": shapes[k][-2], "d": size}
    # Keys that a graph computes are not in the banks yet.
    return _Call(ATTENTION, shape, {"q": q, "k": k, "v": v}, resident=[])
