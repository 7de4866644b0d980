"""A node as a graph of simpler operators, traced from PyTorch's decomposition or from `ops.composites`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

from intarsia.errors import summarize
from intarsia.graph import operators
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.ir import Graph, Node, Ref, TensorType, leaves, map_leaves, with_names
from intarsia.graph.quiet import quietly
from intarsia.graph.sizes import Expr, Size, evaluate
from intarsia.graph.translate import size_from_sympy
from intarsia.native.ir.values import UnsupportedError
from intarsia.native.ops import RULES
from intarsia.native.ops.composites import COMPOSITES
from intarsia.native.ops.context import require

# A longer one is a loop in Python that has been unrolled.
_MOST_NODES = 200
_SMALL_SIZES = 64
_known: dict[str, Graph | str] = {}


def decompose(node: Node, graph: Graph) -> Graph:
    """Its inputs stand for the node's, and its outputs for those of the node's that the graph uses.

    It holds at all sizes in the graph's ranges. Raises `UnsupportedError` if there is no such graph.
    """
    require(node.op.startswith("aten.") and operators.is_allowed(node.op), "it is not one of PyTorch's")
    require(node.arguments.keys() <= operators.defaults(node.op).keys(), "it stands for several nodes")
    alone = _anonymous(node, graph)
    key = f"{alone.nodes[0].op}{alone.nodes[0].arguments}{alone.outputs}{alone.types}{alone.ranges}"
    if key not in _known:
        try:
            with quietly(), torch.no_grad():
                parts, unproven = _trace(alone)
                _known[key] = _confirmed(_exact_on_integers(parts), alone, unproven)
        except Exception as error:
            # PyTorch's code declines a case with an error of any kind.
            _known[key] = summarize(error)
    if isinstance(found := _known[key], str):
        raise UnsupportedError(found)
    return found


def _anonymous(node: Node, graph: Graph) -> Graph:
    """The node alone, under names that are the same in each layer of a model."""
    alone = graph.region([node])
    names = {name: str(number) for number, name in enumerate((*node.inputs, *node.outputs))}
    arguments = with_names(node.arguments, names.__getitem__)
    inputs, results, used = (
        tuple(map(names.__getitem__, x)) for x in (node.inputs, node.outputs, alone.outputs)
    )
    types = {new: graph.types[old] for old, new in names.items()}
    return Graph(
        inputs, (Node("whole", node.op, arguments, results),), used, types, {}, alone.ranges, graph.device
    )


def _trace(alone: Graph) -> tuple[Graph, list[dict[str, int]]]:
    """The parts, and the sizes at which tracing doesn't vouch for them."""
    (node,), shapes, sizes, symbols = alone.nodes, ShapeEnv(), {}, {}
    for name, span in alone.ranges.items():
        hint = max(span.typical, 2)
        symbol = shapes.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
        shapes.constrain_symbol_range(symbol, max(span.low, 2), span.high or 2**62)
        sizes[name], symbols[symbol] = shapes.create_symintnode(symbol, hint=hint), name
    with FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True), enable_python_dispatcher():
        kinds = {name: alone.types[name] for name in alone.inputs}
        inputs = {n: torch.empty(k.shape_at(sizes), dtype=k.dtype, device="cpu") for n, k in kinds.items()}
        given = map_leaves(
            lambda x: (
                inputs[x.name] if isinstance(x, Ref) else evaluate(x, sizes) if isinstance(x, Expr) else x
            ),
            node.arguments,
        )
        op, recorder = operators.resolve(node.op), _Recorder(inputs, kinds, symbols)
        assert isinstance(op, OpOverload)
        positional = [a for a in op._schema.arguments if not a.kwarg_only]
        results = recorder.expand(op, [given.pop(a.name, a.default_value) for a in positional], given)
    assumed = [guard.expr for guard in shapes.guards]
    assumed += [check.expr for checks in shapes.deferred_runtime_asserts.values() for check in checks]
    require(all(isinstance(x, sympy.Ne) and x.rhs in (0, 1) for x in assumed), f"it assumes {assumed}")
    found = dict(zip(node.outputs, leaves(results), strict=False))
    outputs = tuple(recorder.name_of(found[name]) for name in alone.outputs)
    parts = replace(
        alone, nodes=(*recorder.nodes,), outputs=outputs, types=recorder.types, weights=recorder.weights
    )
    return replace(parts, nodes=tuple(parts.ancestors(outputs))), list(_unproven(alone, assumed, symbols))


def _unproven(
    alone: Graph, assumed: Sequence[sympy.Basic], symbols: Mapping[sympy.Symbol, str]
) -> Iterator[dict[str, int]]:
    """Tracing reasons as if no size were 0 or 1, even one that follows from a symbol, as n // 4 does."""
    for name, span in alone.ranges.items():
        yield alone.typical_sizes | {name: span.low}
        untried = set(assumed)
        for size in range(span.low + 1, span.low + _SMALL_SIZES):
            sizes = alone.typical_sizes | {name: size}
            values = {symbol: sympy.Integer(sizes[label]) for symbol, label in symbols.items()}
            if size in span and (broken := {each for each in untried if not each.xreplace(values)}):
                untried -= broken
                yield sizes


def _exact_on_integers(parts: Graph) -> Graph:
    """One that takes integers through floats and back, as resizing bytes does, rounds unlike the kernel."""
    if not any(parts.types[name].dtype.is_floating_point for name in (*parts.inputs, *parts.outputs)):
        data = set(parts.inputs)
        for node in parts.nodes:
            data.update(() if data.isdisjoint(node.inputs) else node.outputs)
        require(not any(parts.types[name].dtype.is_floating_point for name in data), "it rounds integers")
    return parts


def _confirmed(parts: Graph, alone: Graph, unproven: Sequence[Mapping[str, int]]) -> Graph:
    random = torch.Generator().manual_seed(0)
    for sizes in unproven:
        inputs = []
        for kind in map(alone.types.__getitem__, alone.inputs):
            # Integers may be indices, so they stay at zero.
            values = torch.rand(kind.shape_at(sizes), generator=random, device="cpu")
            inputs.append(values > 0.5 if kind.dtype == torch.bool else values.to(kind.dtype))
        try:
            expected = Interpreter(alone)(inputs, sizes)
        except (RuntimeError, IndexError):
            continue
        actual = Interpreter(parts)(inputs, sizes)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
    return parts


def _definition(op: OpOverload) -> Callable[..., Any]:
    found = COMPOSITES.get(str(op)) or decomposition_table.get(op) or getattr(op, "impl_aten", None)
    require(found or op._can_decompose(), f"{op} has no decomposition")
    return found or op.decompose


class _Recorder(TorchDispatchMode):
    """Makes a node of each operator that has a rule, and expands the others."""

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        types: Mapping[str, TensorType],
        symbols: Mapping[sympy.Symbol, str],
    ) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.types, self.weights = dict(types), dict[str, Tensor]()
        self._symbols, self._expanding = symbols, list[OpOverload]()
        # The tensors are held, so that no two have the same id.
        self._names = {id(tensor): (tensor, name) for name, tensor in inputs.items()}
        # An input counts twice, since its memory is the caller's too.
        self._sharers = Counter({tensor.untyped_storage(): 2 for tensor in inputs.values()})

    def expand(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        require(op not in self._expanding, f"{op} is defined by itself")
        self._expanding.append(op)
        with self:
            result = _definition(op)(*args, **kwargs)
        self._expanding.pop()
        require(result is not NotImplemented, f"{op} has no decomposition for these arguments")
        return result

    def name_of(self, tensor: Tensor) -> str:
        """One that no operator has made is a constant of the decomposition."""
        if id(tensor) not in self._names:
            require(type(tensor) is Tensor, "it uses a tensor that wasn't traced")
            self.weights[self._define(tensor)] = tensor
        return self._names[id(tensor)][1]

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, str(op.overloadpacket)
        require(kind not in operators.ASSERTIONS | operators.RANDOM, f"it uses {op}")
        if op.namespace == "aten" and op._schema.is_mutable:
            return self._write(op, args, kwargs)
        if not any("Tensor" in str(result.type) for result in op._schema.returns):
            return op(*args, **kwargs)
        if not (kind in RULES and operators.is_allowed(str(op))):
            return self.expand(op, args, kwargs)
        require(len(self.nodes) < _MOST_NODES, "its decomposition is too long")
        names = (argument.name for argument in op._schema.arguments)
        arguments = map_leaves(self._argument, dict(zip(names, args, strict=False)) | kwargs)
        result = op(*args, **kwargs)
        self.nodes.append(
            Node(f"part{len(self.nodes)}", str(op), arguments, (*map(self._define, leaves(result)),))
        )
        return result

    def _write(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        """An operator in place gives its tensor a new value, which is sound if nothing shares its memory."""
        target, name = args[0], op.overloadpacket.__name__
        require(name.endswith("_") and self._sharers[target.untyped_storage()] == 1, f"it writes with {op}")
        with self:
            result = getattr(torch.ops.aten, name[:-1])(*args, **kwargs).to(target.dtype)
        self._names[id(target)] = target, self.name_of(result)
        return target

    def _define(self, tensor: Tensor) -> str:
        name = f"%{len(self.types)}"
        self.types[name] = TensorType(tensor.dtype, tuple(map(self._size, tensor.shape)))
        self._names[id(tensor)] = tensor, name
        self._sharers[tensor.untyped_storage()] += 1
        return name

    def _size(self, size: int | torch.SymInt) -> Size:
        return size if isinstance(size, int) else size_from_sympy(size.node.expr, self._symbols)

    def _argument(self, item: Any) -> Any:
        require(
            not isinstance(item, torch.SymFloat | torch.SymBool), "it computes with sizes beyond integers"
        )
        if isinstance(item, torch.SymInt):
            return self._size(item)
        return Ref(self.name_of(item)) if isinstance(item, Tensor) else item
