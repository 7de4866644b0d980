"""From a `torch.export` program to a graph."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import statically_known_true

from intarsia.errors import CaptureError
from intarsia.graph import gradients, operators, sizes, strided
from intarsia.graph.copies import identity
from intarsia.graph.dimensions import Axis, Dimension
from intarsia.graph.ir import Graph, Node, Ref, TensorType, leaves, map_leaves
from intarsia.graph.placeholders import REAL_OPERATORS
from intarsia.graph.sizes import Guard, Range, Size

# Checks of what the types already say, and hints for export's own solver.
_DROPPED = {"aten._assert_tensor_metadata", "aten.sym_constrain_range", "aten.sym_constrain_range_for_size"}
# A question about the layout becomes the size that export found for it.
_DROPPED |= {"aten.sym_storage_offset", "aten.sym_stride"}
# Nothing in a graph is written to, so a copy is the same as the original.
_COPIES = operators.aten("alias clone contiguous detach detach_ lift_fresh_copy")
_DROPOUTS = {"aten.dropout", "aten.feature_dropout"}
_CASTS = {"aten.to", "aten.type_as"}
# A view needs the strides that export saw, and another backend may hand over different ones.
_RESHAPES = {"aten.view.default", "aten._unsafe_view.default"}
_CHECKED = {
    "aten._unsafe_index.Tensor": "aten.index.Tensor",
    "aten._unsafe_index_put.default": "aten.index_put.default",
}
_SYMPY_FUNCTIONS = {
    **dict.fromkeys(["FloorDiv", "CleanDiv"], "floordiv"),
    **dict.fromkeys(["Mod", "PythonMod"], "mod"),
    "Min": "min",
    "Max": "max",
}


@dataclass(frozen=True)
class Translation:
    graph: Graph
    guards: tuple[Guard, ...]
    state: Mapping[str, torch.Tensor]
    writes: tuple[int, ...]


def translate(
    program: ExportedProgram, dimensions: Mapping[Axis, Dimension], device: torch.device
) -> Translation:
    """The program's root must hold the model as its attribute `model`."""
    # Removing in-place writes takes longer than the export itself, and many models have none.
    if _unlisted(program):
        program = program.run_decompositions({})
    if unlisted := _unlisted(program):
        table = torch.export.default_decompositions().materialize() | gradients.decompositions()
        table[torch.ops.aten.resize.default] = strided.resized
        program = program.run_decompositions({op: rule for op, rule in table.items() if not _is_kept(op)})
        unlisted = _unlisted(program)
    if unlisted:
        raise CaptureError(f"it uses {unlisted[0]}, which is not among the operators that a graph may hold")
    if program.graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default):
        program = program.run_decompositions({torch.ops.aten.as_strided.default: strided.as_views})
    _refuse_other_devices(program, device)
    return _Translator(program, dimensions, device).run()


def _refuse_other_devices(program: ExportedProgram, device: torch.device) -> None:
    """What a model makes on the host from constants and sizes, its graph makes on the device."""
    signature = program.graph_signature
    given = {*signature.user_inputs, *signature.inputs_to_parameters}
    for node in program.graph.nodes:
        for other in _devices_of(node) - {device}:
            is_constant = (
                node.name not in given
                and _name_of(node.target).rpartition(".")[0] not in operators.RANDOM
                and not any(device in _devices_of(source) for source in node.all_input_nodes)
            )
            if other.type != "cpu" or not is_constant or any(user.op == "output" for user in node.users):
                raise CaptureError(f"it works on both {device} and {other}")


def _devices_of(node: torch.fx.Node) -> set[torch.device]:
    return {x.device for x in leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)}


def _name_of(target: Any) -> str:
    name = f"python.{getattr(target, '__name__', '')}"
    return name if operators.PYTHON.get(name) is target else REAL_OPERATORS.get(str(target), str(target))


def _is_kept(target: Any) -> bool:
    name = _name_of(target)
    if not isinstance(target, torch._ops.OpOverload):
        return name in operators.PYTHON or target is operator.getitem
    rewritten = name in _RESHAPES or name in _CHECKED or name.rpartition(".")[0] in _DROPPED | _COPIES
    return rewritten or (operators.is_allowed(name) and not target._schema.is_mutable)


def _unlisted(program: ExportedProgram) -> list[str]:
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    return [str(node.target) for node in calls if not (_is_kept(node.target) or _is_cast(node))]


def _is_cast(node: torch.fx.Node) -> bool:
    """Whether the node at most changes its operand's dtype, once both are on the graph's device."""
    kind = _name_of(node.target).rpartition(".")[0]
    if kind in _DROPOUTS:
        return node.args[2:] == (False,)
    return kind in _CASTS


class _Translator:
    def __init__(
        self, program: ExportedProgram, dimensions: Mapping[Axis, Dimension], device: torch.device
    ) -> None:
        self.program, self.dimensions, self.device = program, dimensions, device
        self.values: dict[str, Any] = {}
        self.types: dict[str, TensorType] = {}
        self.nodes: list[Node] = []
        self.symbols: dict[sympy.Symbol, str] = {}
        self.ranges: dict[str, Range] = {}
        self.shape_env: Any = None

    def run(self) -> Translation:
        signature = self.program.graph_signature
        placeholders = {node.name: node for node in self.program.graph.find_nodes(op="placeholder")}
        inputs = [spec.arg.name for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
        for index, name in enumerate(inputs):
            self._declare_symbols(index, placeholders[name].meta["val"])
        for name in inputs:
            self._bind_input(name, placeholders[name].meta["val"])
        written = [spec.target for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT]
        weights, state = self._bind_stored(written)
        inputs += state
        for node in self.program.graph.nodes:
            if node.op == "call_function":
                self._add(node)

        finals = self._argument(self.program.graph.output_node().args[0])
        results, updates, writes = [], [], []
        for spec, final in zip(signature.output_specs, finals, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                results.append(final.name)
                continue
            target = _path(spec.target or "")
            if target not in inputs or self.types.get(final.name) != self.types[target]:
                raise CaptureError(
                    f"a call changes {target or 'its surroundings'} in a way that a graph can't"
                )
            updates.append(final.name)
            writes.append(inputs.index(target))
        graph = Graph(
            tuple(inputs),
            tuple(self.nodes),
            (*results, *updates),
            self.types,
            weights,
            self.ranges,
            self.device,
        )
        return Translation(graph, self._guards(), state, tuple(writes))

    def _declare_symbols(self, index: int, fake: torch.Tensor) -> None:
        for axis, size in enumerate(fake.shape):
            if not isinstance(size, torch.SymInt) or not size.node.expr.free_symbols:
                continue
            self.shape_env, dimension = size.node.shape_env, self.dimensions[index, axis]
            for found in size.node.expr.free_symbols - self.symbols.keys():
                name = dimension.name
                while name in self.ranges:
                    name += "_"
                self.symbols[found] = name
                allowed = self.shape_env.var_to_range[found]
                # Export never offers 1, which capture goes on to test.
                low = int(allowed.lower) if allowed.lower > 2 else 1
                high = int(allowed.upper) if isinstance(allowed.upper, sympy.Integer) else None
                if size.node.expr == found:
                    low = max(low, dimension.low)
                    high = min(filter(None, (high, dimension.high)), default=None)
                self.ranges[name] = Range(low, high, int(self.shape_env.backed_var_to_val[found]))

    def _bind_input(self, name: str, fake: torch.Tensor) -> None:
        self.values[name] = self._define(name, fake)
        if name not in self.types:
            raise CaptureError(f"export gave an input the shape {tuple(fake.shape)}, which can't be checked")

    def _bind_stored(
        self, written: Sequence[str | None]
    ) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """The weights, and the state."""
        stored = {**self.program.state_dict, **self.program.constants}
        weights: dict[str, torch.Tensor] = {}
        state: dict[str, torch.Tensor] = {}
        first_names: dict[tuple[Any, ...], str] = {}
        specs = [
            spec for spec in self.program.graph_signature.input_specs if spec.kind != InputKind.USER_INPUT
        ]
        # State goes first, so that another name for the same buffer reads the state too.
        for spec in sorted(specs, key=lambda spec: spec.target not in written):
            tensor = stored.get(spec.target or "")
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
                raise CaptureError(f"{_path(spec.target or spec.arg.name)} is not a plain, dense tensor")
            name = first_names.setdefault(identity(tensor), _path(spec.target or ""))
            if name not in state:
                (state if spec.target in written else weights)[name] = tensor.detach().to(self.device)
            self.values[spec.arg.name] = self._define(name, tensor)
        return weights, state

    def _add(self, node: torch.fx.Node) -> None:
        op = _name_of(node.target)
        fake: Any = node.meta.get("val")
        kind = op.rpartition(".")[0]
        if node.target is operator.getitem:
            source, index = self._argument(node.args)
            self.values[node.name] = source[index]
        elif kind in _COPIES or (_is_cast(node) and fake.dtype == node.all_input_nodes[0].meta["val"].dtype):
            self.values[node.name] = self._argument(node.args[0])
        elif isinstance(fake, int | torch.SymInt) and (size := self._size(fake)) is not None:
            self.values[node.name] = size
        elif kind not in _DROPPED:
            arguments = self._arguments(node)
            if kind in _CASTS:
                op, arguments = "aten._to_copy.default", {"self": arguments["self"], "dtype": fake.dtype}
            elif op in _RESHAPES:
                op, arguments = (
                    "aten.reshape.default",
                    {"self": arguments["self"], "shape": arguments["size"]},
                )
            if isinstance(fake, tuple | list):
                outputs = [self._define(f"%{node.name}.{index}", item) for index, item in enumerate(fake)]
                self.values[node.name] = outputs
            else:
                outputs = [self._define(f"%{node.name}", fake)] if kind not in operators.ASSERTIONS else []
                self.values[node.name] = outputs[0] if outputs else None
            stack = list(node.meta.get("nn_module_stack", {}).values())
            module = _path(f"{stack[-1][0]}.").rstrip(".") if stack else ""
            names = tuple(ref.name for ref in outputs)
            self.nodes.append(Node(node.name, _CHECKED.get(op, op), arguments, names, module))

    def _arguments(self, node: torch.fx.Node) -> dict[str, Any]:
        if not isinstance(node.target, torch._ops.OpOverload):
            return {"operands": self._argument(node.args)}
        real = REAL_OPERATORS.get(str(node.target))
        names = operators.defaults(real) if real else (a.name for a in node.target._schema.arguments)
        return self._argument({**dict(zip(names, node.args, strict=False)), **node.kwargs})

    def _argument(self, argument: Any) -> Any:
        def convert(item: Any) -> Any:
            if isinstance(item, torch.device):
                return self.device
            return self.values[item.name] if isinstance(item, torch.fx.Node) else item

        return map_leaves(convert, argument)

    def _define(self, name: str, fake: Any) -> Ref:
        if isinstance(fake, torch.Tensor):
            shape = [self._size(size) for size in fake.shape]
            if None not in shape:
                self.types[name] = TensorType(fake.dtype, tuple(size for size in shape if size is not None))
        return Ref(name)

    def _size(self, size: int | torch.SymInt) -> Size | None:
        """None if the size depends on data, or needs more than integer arithmetic."""
        # A dimension broadcasts only if its size is plainly 1, which `min(1, length)` is not.
        if isinstance(size, torch.SymInt) and size.node.hint == 1 and statically_known_true(size == 1):
            return 1
        try:
            return size if isinstance(size, int) else self._from_sympy(size.node.expr)
        except LookupError:
            return None

    def _from_sympy(self, expr: sympy.Expr) -> Size:
        return size_from_sympy(expr, self.symbols)

    def _guards(self) -> tuple[Guard, ...]:
        """What export assumed about the sizes, beyond their ranges."""
        if self.shape_env is None:
            return ()
        assumed = [guard.expr for guard in self.shape_env.guards]
        assumed += [
            check.expr for checks in self.shape_env.deferred_runtime_asserts.values() for check in checks
        ]
        guards: list[Guard] = []
        for expr in map(self.shape_env.replace, dict.fromkeys(assumed)):
            if expr.free_symbols and expr.free_symbols <= self.symbols.keys():
                guards += self._conditions(expr)
        return tuple(guard for guard in dict.fromkeys(guards) if not self._is_implied(guard))

    def _conditions(self, expr: sympy.Expr) -> list[Guard]:
        if isinstance(expr, sympy.And):
            return [guard for part in expr.args for guard in self._conditions(part)]
        if isinstance(expr, sympy.Or):
            # Keeping to the alternative that the example took is stricter, and so still safe.
            taken = next(part for part in expr.args if part.subs(self.shape_env.backed_var_to_val))
            return self._conditions(taken)
        try:
            return [Guard(self._from_sympy(expr.lhs), expr.rel_op, self._from_sympy(expr.rhs))]
        except (LookupError, AttributeError):
            raise CaptureError(f"export assumed {expr} of the sizes, which can't be checked") from None

    def _is_implied(self, guard: Guard) -> bool:
        solved = sizes.solve(guard.left - guard.right, 0)
        if solved is None or guard.comparison == "==":
            return guard.left == guard.right
        name, crossing = solved
        span = self.ranges[name]
        near = (crossing - 1, crossing, crossing + 1, span.low, span.high or 2**62)
        return all(guard.holds({name: value}) for value in near if value in span)


def size_from_sympy(expr: sympy.Expr, symbols: Mapping[sympy.Symbol, str]) -> Size:
    """Raises `LookupError` if it has other symbols, or needs more than integer arithmetic."""
    if expr.is_Integer:
        return int(expr)
    if expr.is_Symbol:
        return sizes.symbol(symbols[expr])
    if type(expr).__name__ in ("TruncToInt", "FloorToInt"):
        return _scaled(expr.args[0], symbols)
    operands = [size_from_sympy(operand, symbols) for operand in expr.args]
    if expr.is_Add:
        return sum(operands)
    if expr.is_Mul:
        return sizes.product(operands)
    if expr.is_Pow and isinstance(operands[1], int) and operands[1] > 0:
        return sizes.product([operands[0]] * operands[1])
    return reduce(partial(sizes.call, _SYMPY_FUNCTIONS[type(expr).__name__]), operands)


def _scaled(expr: sympy.Expr, symbols: Mapping[sympy.Symbol, str]) -> Size:
    """A size times a factor such as 0.5, rounded down. With a short binary fraction, floats are exact."""
    factor, rest = expr.as_coeff_Mul()
    above, below = float(factor).as_integer_ratio()
    if type(rest).__name__ != "ToFloat" or not (0 < above < 2**10 and rest.args[0].is_nonnegative):
        raise LookupError(expr)
    return size_from_sympy(rest.args[0], symbols) * above // below


def _path(target: str) -> str:
    return target.removeprefix("model.")
