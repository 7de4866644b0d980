"""Cheap checks that keep from a backend the inputs that it gets wrong.

A guard looks at a stage's inputs, and at a few extra outputs that the backend computes along the way.
If it trips, the stage runs on PyTorch instead, which gives the right answer or raises the right error.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from intarsia.backends.base import FULL_PRECISION, Compiled
from intarsia.backends.eager import Eager
from intarsia.contracts import integers
from intarsia.contracts.faults import Fault, Faults
from intarsia.graph import operators
from intarsia.graph.copies import widen
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph, Node, Ref, TensorType, leaves, map_leaves
from intarsia.graph.sizes import Size, evaluate

Check = Callable[[torch.Tensor, Mapping[str, int]], bool]
_LOG = logging.getLogger("intarsia")
# Its fourth power still fits fp32.
_ORDINARY = 1e9
_SHAPES_KEPT = 4096
_FEW = 512
# Given finite inputs of ordinary size, these give finite results.
_TOTAL = operators.aten("""
    _native_batch_norm_legit_no_training _to_copy abs adaptive_avg_pool1d adaptive_avg_pool2d add amax amin
    arange avg_pool1d avg_pool2d cat clamp clamp_max clamp_min constant_pad_nd copy cos cumsum erf flip full
    full_like gelu group_norm hardsigmoid hardswish hardtanh layer_norm leaky_relu linalg_vector_norm
    log_softmax masked_fill max max_pool1d max_pool2d maximum mean min minimum mul neg new_full new_ones
    new_zeros ones ones_like pad relu relu6 repeat rms_norm roll rsub scalar_tensor
    scaled_dot_product_attention sigmoid silu sin softmax square stack sub sum tanh tril triu
    upsample_bilinear2d upsample_nearest2d where zeros zeros_like
""").union(operators.VIEWS, operators.LOOKUPS, operators.CONVOLUTIONS, operators.PRODUCTS)
_MOVING = operators.VIEWS | operators.aten("_to_copy add tril triu where")


def guarded(
    region: Graph,
    precisions: Mapping[str, str],
    faults: Faults,
    compile: Callable[[Graph, Mapping[str, str]], Compiled],
) -> Compiled:
    """The compiled region, behind whatever guards its nodes' faults call for."""
    guards = _Guards(region, faults)
    if not (guards.before or guards.after or guards.by_size):
        return compile(region, precisions)
    watched = guards.rewritten()
    by_name = {node.name: precisions.get(node.name, FULL_PRECISION) for node in watched.nodes}
    compiled = compile(watched, by_name)
    eager, count = Eager().compile(region, {}), len(region.outputs)
    before = [(region.inputs.index(name), check) for name, check in guards.before]
    after = [check for _, check in guards.after]

    by_size, verdicts = guards.by_size, dict[tuple[object, ...], bool]()

    def run(inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> Sequence[torch.Tensor]:
        if (safe := verdicts.get(key := tuple(sizes.items()))) is None:
            if len(verdicts) >= _SHAPES_KEPT:
                verdicts.clear()
            given = dict(zip(region.inputs, inputs, strict=True))
            safe = verdicts[key] = all(check(given, sizes) for check in by_size)
        if safe and all(check(inputs[index], sizes) for index, check in before):
            outputs = compiled(inputs, sizes)
            if all(check(value, sizes) for value, check in zip(outputs[count:], after, strict=True)):
                return outputs[:count]
        _LOG.info("A guard tripped, so the piece at %s ran eagerly", region.nodes[0].name)
        return eager(inputs, sizes)

    return run


def index_checker(region: Graph) -> Callable[[Sequence[torch.Tensor], Mapping[str, int]], None]:
    """It raises `IndexError` for an index out of range, if that follows from integers alone, as ids do.

    On an accelerator it waits for the device, which such an index would otherwise stop for good.
    """
    cheap = [
        (index, low, size)
        for node in region.nodes
        if operators.index_arguments(node.op) and all(name in region.types for name in node.inputs)
        for index, low, size in _indices(node, region)
        if all(_makes_plain_integers(maker, region) for maker in region.ancestors([index]))
    ]
    names = tuple(index for index, _, _ in cheap)
    compute = Interpreter(replace(region, nodes=tuple(region.ancestors(names)), outputs=names))

    def check(inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> None:
        for values, (_, low, size) in zip(compute(inputs, sizes), cheap, strict=True):
            (least, most), end = _span(values), evaluate(size, sizes)
            if values.numel() and not evaluate(low, sizes) <= least <= most < end:
                raise IndexError(f"indices from {least} to {most} are out of range for a size of {end}")

    return check


def _makes_plain_integers(node: Node, region: Graph) -> bool:
    if node.kind in operators.RANDOM or operators.is_custom(node.op) or operators.index_arguments(node.op):
        return False
    return all(n in region.types and not region.types[n].dtype.is_floating_point for n in node.outputs)


class _Guards:
    def __init__(self, region: Graph, faults: Faults) -> None:
        self.region, self.types = region, dict(region.types)
        self.nodes: list[Node] = []
        self.before: list[tuple[str, Check]] = []
        self.after: list[tuple[str, Check]] = []
        # Positions and the like depend on the sizes alone, and so are checked once for each shape.
        self.by_size: list[Callable[[Mapping[str, torch.Tensor], Mapping[str, int]], bool]] = []
        if small := [node for node in region.nodes if Fault.LARGE_INTEGERS in faults.get(node.name, ())]:
            find_large = integers.large_finder(integers.integers_of(small, region), region)
            self.by_size.append(lambda given, sizes: not find_large(given, sizes))
        self.done: dict[Any, Any] = {}
        dropping = [node for node in region.nodes if Fault.SPECIAL_VALUES in faults.get(node.name, ())]
        feeding = {name for node in dropping for name in node.inputs}
        feeding.update(name for node in region.ancestors(list(feeding)) for name in node.inputs)
        floats = {name for name in feeding if self.types[name].dtype.is_floating_point}
        self.before += [(name, _is_ordinary) for name in region.inputs if name in floats]
        # Infinities that the model writes on purpose, as in a mask, are no alarm. What they turn into is.
        weights = floats & region.weights.keys()
        infinite = {name for name in weights if not _is_ordinary(region.weights[name], {})}
        for node in region.nodes:
            broken = faults.get(node.name, frozenset())
            if Fault.MASKED_ROWS in broken:
                self.watch_mask(node["attn_mask"].name)
            self.nodes.append(self.with_safe_indices(node) if Fault.INDICES in broken else node)
            risky = bool(infinite.intersection(node.inputs))
            if _has_special_number(node) or (risky and node.kind in _MOVING):
                infinite.update(node.outputs)
            elif risky or not _is_total(node):
                for name in floats.intersection(node.outputs):
                    self.watch_sum(name)
        for name in infinite & region.weights.keys():
            if region.weights[name].isnan().any():
                self.watch_sum(name)

    def rewritten(self) -> Graph:
        outputs = (*self.region.outputs, *(name for name, _ in self.after))
        return replace(self.region, nodes=tuple(self.nodes), outputs=outputs, types=self.types)

    def add(
        self, op: str, source: str, shape: Sequence[Size], dtype: torch.dtype = torch.bool, **more: Any
    ) -> str:
        name = f"guard_{len(self.nodes)}"
        self.nodes.append(Node(name, f"aten.{op}", {"self": Ref(source), **more}, (f"%{name}",)))
        self.types[f"%{name}"] = TensorType(dtype, tuple(shape))
        return f"%{name}"

    def watch_sum(self, name: str) -> None:
        self.after.append((self.add("sum.default", name, (), dtype=self.types[name].dtype), _is_ordinary))

    def watch_mask(self, mask: str) -> None:
        if mask in self.done:
            return
        self.done[mask] = True
        # Repeating a mask along other dimensions changes none of its rows.
        maker = next((node for node in self.region.nodes if mask in node.outputs), None)
        if maker and maker.kind == "aten.expand" and self.types[maker.inputs[0]].shape:
            mask = maker.inputs[0]
        shape = self.types[mask].shape
        if self.types[mask].dtype != torch.bool:
            mask = self.add("gt.Scalar", mask, shape, other=-math.inf)
        open_rows = self.add("any.dim", mask, shape[:-1], dim=-1)
        self.after.append((open_rows, lambda rows, sizes: not rows.numel() or _span(rows)[0]))

    def with_safe_indices(self, node: Node) -> Node:
        """An index from outside is checked first. One made inside is clamped, and compared afterwards."""
        safe = {}
        for index, low, size in _indices(node, self.region):
            if (key := (index, low, size)) not in self.done:
                self.done[key] = self.secure(index, low, size)
            safe[index] = Ref(self.done[key])

        def replaced(item: Any) -> Any:
            return safe.get(item.name, item) if isinstance(item, Ref) else item

        changed = {key: map_leaves(replaced, node[key]) for key in operators.index_arguments(node.op)}
        return replace(node, arguments={**node.arguments, **changed})

    def secure(self, index: str, low: Size, size: Size) -> str:
        def in_range(values: torch.Tensor, sizes: Mapping[str, int]) -> bool:
            least, most = _span(values)
            return not values.numel() or (evaluate(low, sizes) <= least and most < evaluate(size, sizes))

        kind = self.types[index]
        if index in self.region.inputs:
            self.before.append((index, in_range))
            return index
        makers = self.region.ancestors([index])
        if set(self.region.inputs).isdisjoint(name for node in makers for name in node.inputs):
            compute = Interpreter(replace(self.region, inputs=(), nodes=tuple(makers), outputs=(index,)))
            self.by_size.append(lambda given, sizes: in_range(compute([], sizes)[0], sizes))
            return index
        clamped = self.add("clamp.default", index, kind.shape, kind.dtype, min=low, max=size - 1)
        moved = self.add("ne.Tensor", clamped, kind.shape, other=Ref(index))
        self.after.append((moved, lambda flags, sizes: not _span(flags)[1]))
        return clamped


def _indices(node: Node, region: Graph) -> Iterator[tuple[str, Size, Size]]:
    """Each integer index of the node, with its lowest value and the size that it must stay under."""
    table = region.types[(node["self"] or node["weight"]).name]
    (argument,) = operators.index_arguments(node.op)
    if isinstance(node[argument], Ref):
        is_flat = node.kind in ("aten.take", "aten.put")
        size = table.numel if is_flat else (table.shape or (1,))[node["dim"] or 0]
        yield node[argument].name, -size if is_flat else 0, size
        return
    axis = 0
    for index in node[argument]:
        kind = None if index is None else region.types[index.name]
        if kind and kind.dtype != torch.bool:
            yield index.name, -table.shape[axis], table.shape[axis]
        axis += len(kind.shape) if kind and kind.dtype == torch.bool else 1


def _is_ordinary(values: torch.Tensor, sizes: Mapping[str, int]) -> bool:
    """Finite, and small enough that the products further on won't overflow."""
    least, most = _span(values)
    return least > -_ORDINARY and most < _ORDINARY


def _span(values: torch.Tensor) -> tuple[Any, Any]:
    if not values.numel():
        return 0, 0
    if values.numel() <= _FEW and not values.is_floating_point():
        # Right after a model has run, the caches are cold, and less code is faster than vector code.
        items = values.flatten().tolist()
        return min(items), max(items)
    # NumPy uses one thread. PyTorch would wake its pool, to spin on the cores that the backend needs next.
    array = widen(values).numpy(force=True) if values.is_cpu else values
    return array.min().item(), array.max().item()


def _has_special_number(node: Node) -> bool:
    return any(isinstance(item, float) and math.isinf(item) for item in leaves(node.arguments))


def _is_total(node: Node) -> bool:
    if any(isinstance(item, float) and math.isnan(item) for item in leaves(node.arguments)):
        return False
    if node.kind == "aten.div":
        return isinstance(node["other"], int | float) and node["other"] != 0
    if node.kind == "aten.pow":
        return node["exponent"] in (1, 2, 3)
    return node.kind in _TOTAL
