"""From a graph over a batch that is padded on the right, to one that runs its tokens end to end.

The inputs and outputs stay as they are. Ids, positions and masks are computed as before. From the embeddings
on, [batch, length] becomes [1, tokens], and attention is told where each row starts. What pools the tokens
gets them back in rows, with zeros for the padding. That is right only if no answer depends on the padding,
which the caller must know. The nodes that this makes never leave the generator.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from intarsia.graph import narrow, operators
from intarsia.graph.ir import Graph, Node, Ref, TensorType, leaves, map_leaves
from intarsia.graph.sizes import Expr, Range, Size, substitute, symbol, symbols_in
from intarsia.native.ir.values import FLOAT, UnsupportedError
from intarsia.native.ops import patterns
from intarsia.native.ops.attention import is_head_size
from intarsia.native.ops.context import require
from intarsia.native.token_axes import TokenAxes

# The graph's new symbol. It comes last, which an exported library relies on.
_TOKENS = "packed tokens"
_SPELLED = "fused.attention"
_ATTENTIONS = ("aten.scaled_dot_product_attention", _SPELLED)
_ATTENDED = ("query", "key", "value")
_COSTLY = frozenset({*_ATTENTIONS, *operators.PRODUCTS, narrow.LINEAR, operators.EXPERTS}).union(
    operators.CONVOLUTIONS, operators.RECURRENT
)
# What these make of a padding mask at a token doesn't depend on the tokens after it.
_BLIND_TO_LATER_TOKENS = operators.VIEWS | operators.POINTWISE | operators.aten("cumsum index repeat")
_STARTS, _ROWS, _POSITIONS = "%row starts", "%token rows", "%token positions"


def packed_graph(graph: Graph, mask: int) -> Graph:
    """`mask` is the index of the input, in which each row must be some ones and then only zeros.

    Raises `UnsupportedError` with the reason.
    """
    kinds = [graph.types[name] for name in graph.inputs]
    # PyTorch lets NaN in the padding reach the answers.
    require(not any(kind.dtype.is_floating_point for kind in kinds), "its inputs are not all integers")
    require(not any(kind.dtype.is_complex for kind in graph.types.values()), "it has complex numbers")
    batch, length = kinds[mask].shape
    symbols = set(map(symbol, graph.ranges))
    require({batch, length} <= symbols and batch != length, "its batch or its length is not free")
    assert isinstance(batch, Expr)
    assert isinstance(length, Expr)
    return _Packer(TokenAxes(patterns.fuse(graph), batch, length), graph.inputs[mask]).graph()


def with_tokens(sizes: Mapping[str, int], mask: torch.Tensor) -> dict[str, int]:
    """The sizes of a call, as its packed graph takes them."""
    return {**sizes, _TOKENS: int(np.count_nonzero(mask.numpy(force=True)))}


class _Packer:
    def __init__(self, axes: TokenAxes, mask: str) -> None:
        self._axes, self._graph, self._mask = axes, axes.graph, mask
        self._batch, self._length = str(axes.batch), str(axes.length)
        self._end_to_end: dict[str, Size] = {self._batch: 1, self._length: symbol(_TOKENS)}
        self._nodes: list[Node] = []
        self._types = dict(self._graph.types)
        self._packed = self._choose_packed()
        self._for_first_tokens = self._choose_for_first_tokens()

    def graph(self) -> Graph:
        graph, tokens = self._graph, TensorType(torch.int64, (symbol(_TOKENS),))
        places = {
            _STARTS: TensorType(torch.int64, (self._axes.batch + 1,)),
            _ROWS: tokens,
            _POSITIONS: tokens,
        }
        self._types |= places
        self._nodes.append(Node(_STARTS, "packed.places.default", {"mask": Ref(self._mask)}, tuple(places)))
        for node in graph.nodes:
            self._add(node)
        outputs = tuple(self._in_rows(name) for name in graph.outputs)
        typical = graph.ranges[self._batch].typical * graph.ranges[self._length].typical
        ranges = {**graph.ranges, _TOKENS: Range(1, None, typical)}
        packed = replace(graph, nodes=tuple(self._nodes), outputs=outputs, types=self._types, ranges=ranges)
        return replace(packed, nodes=tuple(packed.ancestors(outputs)))

    def _choose_packed(self) -> set[Node]:
        """All that is costly for each token, and what leads there from the embeddings."""
        graph, both = self._graph, {self._batch, self._length}
        costly = [
            node
            for node in graph.nodes
            if node.kind in _COSTLY and both <= symbols_in(graph.types[node.outputs[0]].numel)
        ]
        require(costly, "it does little for each token")
        needed = set(graph.ancestors([node.outputs[0] for node in costly]))
        chosen, packed, back_in_rows = set[Node](), set[str](), set[str]()
        for node in graph.nodes:
            varying = [name for name in node.inputs if self._axes.varying(name)]
            if node in needed:
                is_wanted = node in costly or node.kind == "aten.embedding" or not packed.isdisjoint(varying)
            else:
                # What applies the mask for pooling must see the padding, to give it its value.
                is_wanted = packed.issuperset(varying)
            is_able = self._is_within_rows(node) if node.kind in _ATTENTIONS else self._axes.is_by_token(node)
            if is_wanted and is_able and back_in_rows.isdisjoint(node.inputs):
                chosen.add(node)
                packed.update(node.outputs)
            elif not (packed.isdisjoint(node.inputs) and back_in_rows.isdisjoint(node.inputs)):
                if node in needed:
                    raise UnsupportedError(f"{node.kind} may mix its tokens")
                back_in_rows.update(node.outputs)
        require(chosen.issuperset(costly), "it mixes its tokens in other ways than attention")
        return chosen

    def _is_within_rows(self, attention: Node) -> bool:
        """Whether it is the kernel's kind of attention, among the tokens of each row."""
        shapes = [self._axes.shape(attention[name].name) for name in _ATTENDED]
        if attention.kind == _SPELLED:
            shapes[1] = (*shapes[1][:-2], *shapes[1][:-3:-1])
        ends = self._axes.batch, self._axes.length
        return self._graph.types[attention.outputs[0]].dtype == FLOAT and all(
            len(shape) == 4 and shape[::2] == ends and isinstance(shape[1], int) and is_head_size(shape[3])
            for shape in shapes
        )

    def _choose_for_first_tokens(self) -> set[Node]:
        """The nodes behind the last attention, if no output needs more of them than a CLS token."""
        graph, chosen = self._graph, set[Node]()
        for node in reversed(graph.nodes):
            if node not in self._packed or node.kind in _ATTENTIONS or set(node.outputs) & set(graph.outputs):
                continue
            readers = (reader for name in node.outputs for reader in graph.readers.get(name, ()))
            reads_packed = all(self._is_packed(name) for name in node.inputs if self._axes.varying(name))
            if reads_packed and all(
                each in chosen or self._axes.takes_first_tokens(each) for each in readers
            ):
                chosen.add(node)
        return chosen

    def _is_packed(self, name: str) -> bool:
        return self._graph.makers.get(name) in self._packed

    def _add(self, node: Node) -> None:
        sizes: Mapping[str, Size] = {}
        if node in self._for_first_tokens:
            sizes, names = {self._length: 1}, {name: self._first_tokens(name) for name in node.inputs}
        elif node in self._packed and node.kind in _ATTENTIONS:
            self._nodes.append(self._attention(node))
            self._types[node.outputs[0]] = self._resized(node.outputs[0], self._end_to_end)
            return
        elif node in self._packed:
            # An id that is out of range is an error in the padding too.
            below = self._axes.shape(node["weight"].name)[0] if node.kind == "aten.embedding" else None
            sizes, names = self._end_to_end, {name: self._tokens(name, below) for name in node.inputs}
        elif self._axes.takes_first_tokens(node) and self._is_packed(name := node["self"].name):
            names = {name: self._first_tokens(name)}
        else:
            names = {name: self._in_rows(name) for name in node.inputs}
        self._nodes.append(replace(node, arguments=_rewritten(node.arguments, names, sizes)))
        self._types |= {name: self._resized(name, sizes) for name in node.outputs}

    def _attention(self, node: Node) -> Node:
        """Every row takes its corner of one mask: that of a row with no padding."""
        operands = {name: Ref(self._tokens(node[name].name)) for name in _ATTENDED}
        others = {name: given for name, given in node.arguments.items() if name not in operands}
        masks = self._for_one_full_row([item.name for item in leaves(others) if isinstance(item, Ref)])
        rows = {"starts": Ref(_STARTS), "longest": self._axes.length}
        return replace(node, arguments=_rewritten(others, masks, {self._batch: 1}) | operands | rows)

    def _for_one_full_row(self, values: Sequence[str]) -> dict[str, str]:
        """Adds nodes for these, and gives the new names of all that depend on the batch."""
        graph, sizes, names = self._graph, {self._batch: 1}, {self._mask: f"{self._mask}/one row"}
        ones = {"size": [1, self._axes.length], "fill_value": 1, "dtype": graph.types[self._mask].dtype}
        self._new(names[self._mask], "aten.full", self._resized(self._mask, sizes), **ones)
        nodes, of_mask = graph.ancestors(values), {self._mask}
        read = {*values, *(name for node in nodes for name in node.inputs)}
        require(read.intersection(graph.inputs) <= of_mask, "its attention's bias depends on its tokens")
        for node in nodes:
            if not of_mask.isdisjoint(node.inputs):
                require(node.kind in _BLIND_TO_LATER_TOKENS, f"its attention's mask goes through {node.kind}")
                of_mask.update(node.outputs)
            arguments = _rewritten(node.arguments, names, sizes)
            if arguments != _rewritten(node.arguments, {}, {}):
                names |= {name: f"{name}/one row" for name in node.outputs}
                outputs = tuple(map(names.__getitem__, node.outputs))
                if outputs[0] not in self._types:
                    self._nodes.append(Node(outputs[0], node.op, arguments, outputs, node.module))
                    self._types |= {names[name]: self._resized(name, sizes) for name in node.outputs}
        return names

    def _tokens(self, name: str, below: Size | None = None) -> str:
        """The value with its tokens end to end."""
        if self._is_packed(name) or not self._axes.varying(name):
            return name
        places = {"rows": Ref(_ROWS), "positions": Ref(_POSITIONS), "length": self._axes.length}
        kind = self._resized(name, self._end_to_end)
        batch = self._axes.batch if self._axes.has_tokens(name) else 1
        return self._moved(name, f"tokens {below}", "packed.tokens", kind, **places, batch=batch, below=below)

    def _first_tokens(self, name: str) -> str:
        if not self._is_packed(name) or self._graph.makers[name] in self._for_first_tokens:
            return name
        kind = self._resized(name, {self._length: 1})
        return self._moved(name, "first", "packed.first_tokens", kind, starts=Ref(_STARTS))

    def _in_rows(self, name: str) -> str:
        if not self._is_packed(name):
            return name
        rows = {"starts": Ref(_STARTS), "length": self._axes.length}
        return self._moved(name, "rows", "packed.rows", self._graph.types[name], **rows)

    def _moved(self, name: str, suffix: str, op: str, kind: TensorType, /, **arguments: Any) -> str:
        extents = list(self._axes.extents(name))
        return self._new(f"{name}/{suffix}", op, kind, self=Ref(name), extents=extents, **arguments)

    def _new(self, name: str, op: str, kind: TensorType, /, **arguments: Any) -> str:
        if name not in self._types:
            self._nodes.append(Node(name, f"{op}.default", arguments, (name,)))
            self._types[name] = kind
        return name

    def _resized(self, name: str, sizes: Mapping[str, Size]) -> TensorType:
        kind = self._graph.types[name]
        return replace(kind, shape=tuple(substitute(size, sizes) for size in kind.shape))


def _rewritten(arguments: Mapping[str, Any], names: Mapping[str, str], sizes: Mapping[str, Size]) -> Any:
    def rewrite(item: Any) -> Any:
        if isinstance(item, Ref):
            return Ref(names.get(item.name, item.name))
        return substitute(item, sizes) if isinstance(item, Expr) else item

    return map_leaves(rewrite, arguments)
