"""Rewriting a region so that each node computes in its precision. Inputs and outputs keep their dtypes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from intarsia.backends.casting import attention, convolutions, products
from intarsia.backends.casting.offers import (
    ATTENTION,
    BILINEAR,
    IN_8_BITS,
    MULTIPLYING,
    multiplies_fp32,
    offered,
)
from intarsia.backends.casting.siblings import joined
from intarsia.graph import operators
from intarsia.graph.bounds import find_bounds, product_bias, product_weight
from intarsia.graph.ir import Bound, Graph, Node, Ref, TensorType, map_leaves
from intarsia.graph.precisions import BF16, BF16X3, FP16, FP32, Precision

# Half of fp16's largest number, which leaves room for rounding.
_MOST = 2.0**15
# Values that can't reach this are scaled up, to keep them clear of fp16's subnormal numbers.
_LEAST = 2.0**-5
# A bound far above the usual values must not scale those down by more than this.
_MOST_SHRINKING = 2.0**9
_MOVING = operators.VIEWS | operators.aten("cat flip repeat roll stack")
# A half model computes these in half too. Squares, exponentials and long sums stay in fp32.
_HALF_SAFE = _MOVING | operators.aten("""
    _native_batch_norm_legit_no_training add avg_pool1d avg_pool2d constant_pad_nd embedding gelu group_norm
    hardsigmoid hardswish hardtanh layer_norm leaky_relu max_pool1d max_pool2d mul neg pad relu relu6 rms_norm
    sigmoid silu softmax sub tanh
""")
_FACTORS = {
    **dict.fromkeys(operators.CONVOLUTIONS, ("input", "weight")),
    "aten.addmm": ("mat1", "mat2"),
    "aten.baddbmm": ("batch1", "batch2"),
    "aten.bmm": ("self", "mat2"),
    "aten.linear": ("input", "weight"),
    "aten.matmul": ("self", "other"),
    "aten.mm": ("self", "mat2"),
}


def uses_tf32(chosen: Mapping[Node, Precision]) -> bool:
    """Whatever a reduced precision leaves in fp32 is multiplied in TF32, which is one switch for a region."""
    asked = [precision != FP32 for node, precision in chosen.items() if node.kind in MULTIPLYING]
    return bool(asked) and all(asked)


def cast(region: Graph, chosen: Mapping[Node, Precision]) -> Graph:
    return region if set(chosen.values()) <= {FP32} else _Rewriter(*joined(region, chosen)).rewritten()


class _Rewriter:
    """A value keeps its name, and may change its dtype. A copy in another dtype is made once."""

    def __init__(self, region: Graph, chosen: Mapping[Node, Precision]) -> None:
        self._region, self._chosen = region, chosen
        self._types, self._weights = dict(region.types), dict(region.weights)
        self._nodes: list[Node] = []
        self._bounds = find_bounds(region) if FP16 in chosen.values() else {}
        # A model that its maker stored in fp16 is known to fit that range.
        self._fits_fp16 = any(weight.dtype == torch.float16 for weight in region.weights.values())
        scaled = {
            node
            for node, precision in chosen.items()
            if precision == FP16 and not self._fits_fp16 and convolutions.can_scale(node, region)
        }
        self._gauges = convolutions.find_gauges(region, scaled, self._bounds) if scaled else {}

    def rewritten(self) -> Graph:
        region = self._region
        for node, precision in self._chosen.items():
            self._rewrite(node, precision)
        outputs = tuple(
            name
            if name not in self._types or region.rounded.get(name) == self._types[name].dtype
            else self._as(Ref(name), region.types[name].dtype).name
            for name in region.outputs
        )
        read = {name for node in self._nodes for name in node.inputs}.union(outputs)
        weights = {name: weight for name, weight in self._weights.items() if name in read}
        return replace(region, nodes=tuple(self._nodes), outputs=outputs, types=self._types, weights=weights)

    def _rewrite(self, node: Node, precision: Precision) -> None:
        if precision in IN_8_BITS and precision not in offered(node, self._region):
            precision = BF16
        is_all_half = precision == BF16 or (precision == FP16 and self._fits_fp16)
        if not multiplies_fp32(node, self._region):
            self._keep(node, self._dtype_to_keep(node, precision if is_all_half else None))
        elif is_all_half and (node.kind in BILINEAR or node.kind == ATTENTION):
            self._keep(node, precision.operands)
        elif node in self._gauges:
            self._convolve_in_fp16(node)
        elif precision == FP16:
            self._in_fp16(node)
        elif precision == BF16X3:
            self._in_three_parts(node)
        elif precision in IN_8_BITS:
            self._in_8_bits(node, precision)
        else:
            self._keep(node, torch.float32)

    def _dtype_to_keep(self, node: Node, all_half: Precision | None) -> torch.dtype:
        """Half, if the operands are that already and the node may stay so."""
        floats = [name for name in node.inputs if self._was_fp32(name)]
        held = {self._types[name].dtype for name in floats if name not in self._weights}
        if node["dtype"] or not all(map(self._was_fp32, node.outputs)):
            return torch.float32
        if all_half and node.kind in _HALF_SAFE and held <= {all_half.operands}:
            constants = [self._weights[name] for name in floats if name in self._weights]
            # Such as a mask's lowest number, which would become infinite.
            fits = all(weight.to(all_half.operands).isfinite().all() for weight in constants)
            return all_half.operands if fits and (held or node.kind == "aten.embedding") else torch.float32
        only_moves = node.kind in _MOVING and len(held) == 1 and self._weights.keys().isdisjoint(floats)
        return held.pop() if only_moves else torch.float32

    def _in_fp16(self, node: Node) -> None:
        """Nothing overflows, whatever the input: by a bound, by a scale for each row, or by using TF32."""
        weight = product_weight(node, self._region)
        factors = _FACTORS.get(node.kind, ("query", "key", "value"))
        peaks = [self._peak(node[key]) for key in factors] if node[factors[0]] else [math.inf]
        fits = all(_LEAST <= peak <= _MOST for peak in (*peaks, self._peak(Ref(node.outputs[0]))))
        if fits and (weight is None or self._feeds_a_product(node)):
            self._keep(node, torch.float16)
        elif weight is None:
            self._keep(node, torch.float32)
        else:
            row_step, weight_step = map(_step_for, peaks)
            rounded = self._constant(node, "fp16", products.aligned(weight / weight_step, torch.float16))
            if row_step > _MOST_SHRINKING:
                rows, function = self._as(node[factors[0]], torch.float32), products.in_scaled_fp16
                self._call(node, function, x=rows, weight=rounded, width=len(weight), scale=weight_step)
            else:
                rows = self._as(node[factors[0]], torch.float16, row_step)
                scale = row_step * weight_step
                self._call(node, products.into_fp32, x=rows, weight=rounded, width=len(weight), scale=scale)

    def _convolve_in_fp16(self, node: Node) -> None:
        x, filters = self._as(node["input"], torch.float32), self._region.weights[node["weight"].name]
        norm = convolutions.verified_norm(node, self._region) or 1
        if measures_itself := node in self._gauges[node]:
            name, given = f"{node.name}/measure", {"x": x, "scale": math.sqrt(filters.shape[1]) / norm}
            self._nodes.append(Node(name, "aten.amax.default", given, (name,), function=convolutions.measure))
        rounded, steps = convolutions.scaled_filters(filters)
        arguments = {
            **node.arguments,
            "input": x,
            "weight": self._constant(node, "fp16", rounded),
            "filter_steps": self._constant(node, "steps", steps),
            "measures": [Ref(f"{gauge.name}/measure") for gauge in self._gauges[node]],
            # Behind a bias, values don't shrink with the input.
            "least": 0 if measures_itself else 1,
            "step": norm / convolutions.ROW_NORM,
        }
        self._call(node, partial(convolutions.convolve, operators.resolve(node.op)), **arguments)

    def _in_three_parts(self, node: Node) -> None:
        if (weight := product_weight(node, self._region)) is not None:
            rows = self._as(node[_FACTORS[node.kind][0]], torch.float32)
            parts = self._constant(node, "parts", products.three_parts_of(weight))
            self._call(node, products.in_three_parts, x=rows, weight=parts, width=len(weight))
        elif node.kind in BILINEAR:
            thrice = partial(products.thrice, operators.resolve(node.op), *_FACTORS[node.kind])
            self._keep(node, torch.float32, thrice)
        else:
            self._keep(node, torch.float32)

    def _in_8_bits(self, node: Node, precision: Precision) -> None:
        weight = product_weight(node, self._region)
        assert weight is not None
        rounded, steps = products.rounded_rows(weight.contiguous(), precision.operands)
        rows, stored = node[_FACTORS[node.kind][0]], self._constant(node, precision.name, rounded)
        scales = self._constant(node, "steps", steps)
        self._call(node, products.in_8_bits, torch.bfloat16, x=rows, weight=stored, weight_steps=scales)

    def _feeds_a_product(self, node: Node) -> bool:
        """Then its result is rounded anyway. One that joins the residual stream, or is returned, is not."""
        waiting, seen = [node], {node}
        while waiting:
            for reader in (r for name in waiting.pop().outputs for r in self._region.readers.get(name, ())):
                if reader.kind in MULTIPLYING:
                    return True
                if reader not in seen and not self._joins_two_paths(reader):
                    seen.add(reader)
                    waiting.append(reader)
        return False

    def _joins_two_paths(self, node: Node) -> bool:
        """A rotary embedding's sum has half a head's width or a whole one's, and so a higher rank than 3."""
        added = [name for name in node.inputs if name not in self._weights and name in self._types]
        return node.kind == "aten.add" and len(added) == 2 and len(self._types[added[0]].shape) <= 3

    def _peak(self, value: Ref) -> float:
        if (weight := self._region.weights.get(value.name)) is not None:
            return float(weight.abs().max()) if weight.numel() else math.inf
        return self._bounds.get(value.name, Bound()).peak

    def _was_fp32(self, name: str) -> bool:
        return name in self._region.types and self._region.types[name].dtype == torch.float32

    def _keep(self, node: Node, dtype: torch.dtype, function: Callable[..., Any] | None = None) -> None:
        """The same operator, with this dtype wherever it had fp32."""
        mask = node["attn_mask"] if node.kind == ATTENTION and dtype != torch.float32 else None

        def convert(item: Any) -> Any:
            is_cast = isinstance(item, Ref) and self._was_fp32(item.name) and item != mask
            return self._as(item, dtype) if is_cast else item

        arguments = map_leaves(convert, node.arguments)
        if mask:
            function = partial(
                attention.attend_in_half,
                clears_rows=not attention.gives_zeros(self._region.device, dtype),
                closed_below=attention.closed_below(self._region.device),
            )
        self._add(replace(node, arguments=arguments, function=function or node.function), dtype)

    def _call(
        self, node: Node, function: Callable[..., Any], dtype: torch.dtype = torch.float32, **arguments: Any
    ) -> None:
        bias = product_bias(node)
        arguments["bias"] = bias and self._as(bias, dtype)
        self._add(replace(node, arguments=arguments, function=function), dtype)

    def _add(self, node: Node, dtype: torch.dtype) -> None:
        self._nodes.append(node)
        for name in filter(self._was_fp32, node.outputs):
            self._types[name] = replace(self._types[name], dtype=dtype)

    def _constant(self, node: Node, label: str, weight: torch.Tensor) -> Ref:
        name = f"{node.name}/{label}"
        self._weights[name], self._types[name] = weight, TensorType(weight.dtype, tuple(weight.shape))
        return Ref(name)

    def _as(self, value: Ref, dtype: torch.dtype, step: float = 1) -> Ref:
        """The value in this dtype, divided by `step`."""
        kind, name = self._types[value.name], f"{value.name}/{dtype}/{step}"
        if kind.dtype == dtype and step == 1:
            return value
        if name not in self._types:
            self._types[name] = replace(kind, dtype=dtype)
            convert = partial(_converted, dtype=dtype, step=step)
            if value.name in self._weights:
                self._weights[name] = convert(self._weights[value.name])
            else:
                conversion = Node(name, "aten._to_copy.default", {"x": value}, (name,), function=convert)
                self._nodes.append(conversion)
        return Ref(name)


def _converted(x: torch.Tensor, dtype: torch.dtype, step: float) -> torch.Tensor:
    return (x if step == 1 else x.float() / step).to(dtype)


def _step_for(peak: float) -> float:
    """A power of two to divide by, so that values up to this peak suit fp16."""
    if not peak < math.inf:
        return math.inf
    if not peak or _LEAST <= peak <= _MOST:
        return 1
    return 2.0 ** math.ceil(math.log2(peak / (_MOST if peak > _MOST else 1)))
