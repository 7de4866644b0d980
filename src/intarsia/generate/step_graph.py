"""From a model's graph over one text to its step: any new tokens of any sequences, over a cache in pages.

Only attention lets tokens meet, so all else already works on tokens side by side. Each attention becomes a
store into the cache and a read of it, and positions become an input. No architecture is known here, and so
the caller must compare the step's answers with the graph's.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from intarsia.errors import CaptureError
from intarsia.generate.masks import Masks, Reach
from intarsia.graph import paged, spelled_attention
from intarsia.graph.entry import Entry
from intarsia.graph.ir import Graph, Node, Ref, TensorType, map_leaves, with_names
from intarsia.graph.narrowing import products, without_unused
from intarsia.graph.signature import Parameter, Signature
from intarsia.graph.sizes import Expr, Range, Size, evaluate, product, substitute, symbol, symbols_in
from intarsia.graph.spelled_attention import Change
from intarsia.graph.structure import Tree
from intarsia.runtime.plan import ENCODE, STEP

_TOKENS, _WANTED = symbol("tokens"), symbol("wanted")
_NEW_INPUTS = {
    "cache": TensorType(torch.int32, (symbol("words"),)),
    "runs": TensorType(torch.int32, (symbol("run_count"), symbol("run_width"))),
    "source_runs": TensorType(torch.int32, (symbol("source_count"), symbol("source_width"))),
    "wanted": TensorType(torch.int64, (_WANTED,)),
    "horizon": TensorType(torch.int64, ()),
}
_NEW_RANGES = {
    name: Range(1, None, typical)
    for name, typical in {"tokens": 1, "wanted": 1, "words": 1, "run_count": 1, "source_count": 1}.items()
} | dict.fromkeys(("run_width", "source_width"), Range(3, None, 3))


@dataclass(frozen=True, eq=False)
class _Attention:
    """Its operands are [1, head, token, channel]. With no `reach`, it reads the source."""

    node: Node
    query: Ref
    key: Ref
    value: Ref
    scale: float
    reach: Reach | None


class StepGraphs:
    """`whole` takes `ids` and `positions` of the shape [1, tokens], and perhaps a `source` to encode.

    Raises `CaptureError` if its attention is not of a kind that the cache can serve.
    """

    def __init__(self, whole: Graph, names: Sequence[str], most_tokens: int | None) -> None:
        renamed = dict(zip(whole.inputs, names, strict=False))
        nodes = (
            replace(node, arguments=with_names(node.arguments, lambda name: renamed.get(name, name)))
            for node in whole.ancestors(whole.outputs[:1])
        )
        types = {renamed.get(name, name): kind for name, kind in whole.types.items()}
        self._whole = replace(whole, inputs=tuple(names), nodes=tuple(nodes), types=types)
        self._types, self._weights = types | _NEW_INPUTS, dict(whole.weights)
        self._masks = Masks(self._whole, "positions", most_tokens)
        self._added: dict[Node, list[Node]] = {}
        self._attentions = list(self._find_attentions())
        if not any(attention.reach for attention in self._attentions):
            raise CaptureError("it has no attention of the usual kind")

    @property
    def cached_values(self) -> list[tuple[str, str]]:
        """For each layer of the cache, the key and the value of `whole` that it holds."""
        return [(self._in_whole(each.key.name), self._in_whole(each.value.name)) for each in self._attentions]

    @cached_property
    def encoder_values(self) -> set[str]:
        return _descendants(self._whole.nodes, {"source"}) - _descendants(self._whole.nodes, {"ids"})

    def bits_read(self, layer: int, bits: int, length: int) -> int:
        """Of one layer of the cache, by a token that follows so many."""
        attention = self._attentions[layer]
        keys = evaluate(self._shape(attention.key)[2], {"tokens": length, "source": length})
        keys = min(keys, attention.reach.window or keys) if attention.reach else keys
        return 32 * keys * self._layer_words(attention, bits) // paged.PAGE

    def graphs(self, cache_bits: int | Sequence[int]) -> dict[str, Graph]:
        """`step`, and `encode` if there is a source, which only fills pages. Each layer may have its bits."""
        by_layer = [cache_bits] * len(self._attentions) if isinstance(cache_bits, int) else cache_bits
        layouts, ends = {}, {True: 0, False: 0}
        for attention, bits in zip(self._attentions, by_layer, strict=True):
            # A page holds a text's own keys, or a source's.
            layouts[attention] = {"start": ends[bool(attention.reach)], "bits": bits}
            ends[bool(attention.reach)] += self._layer_words(attention, bits)
        replaced = {
            attention.node: self._over_pages(attention, page_words=max(ends.values()), **layout)
            for attention, layout in layouts.items()
        }
        nodes = [new for node in self._whole.nodes for new in replaced.get(node, [node])]
        step = self._graph(nodes, self._whole.outputs[:1])
        step = self._graph(list(self._with_positions(step)), step.outputs)
        found = {STEP: self._for_wanted_tokens(step)}
        if of_source := [_stored(each.node) for each in self._attentions if not each.reach]:
            found[ENCODE] = self._graph(nodes, of_source)
        if "source" in found[STEP].inputs or "ids" in found.get(ENCODE, self._graph([], [])).inputs:
            raise CaptureError("its decoder and its encoder meet in other ways than attention")
        return found

    def _graph(self, nodes: Sequence[Node], outputs: Sequence[str]) -> Graph:
        """With its inputs in the order of their first use, which spares a call any bookkeeping."""
        graph = replace(
            self._whole,
            inputs=(),
            nodes=tuple(nodes),
            outputs=tuple(outputs),
            types=dict(self._types),
            weights=dict(self._weights),
            ranges={**self._whole.ranges, **_NEW_RANGES},
        )
        graph = without_unused(graph)
        graph = graph.region(graph.nodes)
        if unknown := set(graph.inputs) - {*self._whole.inputs, *_NEW_INPUTS}:
            raise CaptureError(f"its answers depend on its state {min(unknown)}")
        return graph

    def _layer_words(self, attention: _Attention, bits: int) -> int:
        _, heads, _, key_size = self._shape(attention.key)
        return paged.layer_words(heads, key_size, self._shape(attention.value)[3], bits)

    def _in_whole(self, name: str) -> str:
        added = {node.name: node for nodes in self._added.values() for node in nodes}
        return self._in_whole(added[name]["self"].name) if name in added else name

    def _shape(self, value: Ref) -> Any:
        return self._types[value.name].shape

    def _new(self, near: Node, name: str, op: str, kind: TensorType, /, **arguments: Any) -> Node:
        self._types[name] = kind
        return Node(name, op, arguments, (name,), near.module)

    def _prepared(self, near: Node, op: str, shape: Sequence[Size], /, **arguments: Any) -> Ref:
        """The result of a new node, which runs just before the attention `near`."""
        earlier = self._added.setdefault(near, [])
        kind = TensorType(torch.float32, tuple(shape))
        earlier.append(self._new(near, f"%{near.name}/{len(earlier)}", op, kind, **arguments))
        return Ref(earlier[-1].name)

    def _find_attentions(self) -> Iterator[_Attention]:
        graph, spelled = self._whole, spelled_attention.find(self._whole)
        by_ids = _descendants(graph.nodes, {"ids"})
        for node in graph.nodes:
            if by_ids.isdisjoint(node.inputs):
                continue
            if found := spelled.get(node.name):
                assert found.value is not None
                operands = found.query, self._untransposed(node, found.key), found.value
                scale, changes, is_causal = found.scale, found.changes, False
            elif node.kind == "aten.scaled_dot_product_attention" and not node["dropout_p"]:
                operands, is_causal = (node["query"], node["key"], node["value"]), node["is_causal"]
                scale = self._shape(node["query"])[-1] ** -0.5 if node["scale"] is None else node["scale"]
                changes = tuple(self._changes_of(node["attn_mask"]))
            else:
                continue
            query, key, value = (self._as_heads(node, operand) for operand in operands)
            unrepeated = [spelled_attention.before_repeat(graph, operand) for operand in (key, value)]
            if unrepeated[0] and unrepeated[1] and len({self._shape(x)[1] for x in unrepeated if x}) == 1:
                key, value = unrepeated[0], unrepeated[1]
            if self._shape(query)[2] != _TOKENS or self._shape(key)[:3] != self._shape(value)[:3]:
                raise CaptureError("its attention is not over the tokens of its text")
            reach: Reach | None = None
            if operands[2].name not in by_ids:
                if is_causal or not self._masks.hides_nothing(changes):
                    raise CaptureError("its decoder doesn't see all of its source alike")
            elif self._shape(key)[2] != _TOKENS or (is_causal and changes):
                raise CaptureError("its attention is not over the tokens of its text")
            else:
                reach = Reach() if is_causal else self._masks.reach(changes, self._shape(query)[1])
            yield _Attention(node, query, key, value, float(scale), reach)

    def _changes_of(self, mask: Ref | None) -> Iterator[Change]:
        if mask and self._types[mask.name].dtype == torch.bool:
            yield Change("keep", mask, -math.inf, ())
        elif mask:
            yield Change("add", mask, 1.0, ())

    def _untransposed(self, near: Node, key: Ref) -> Ref:
        *batch, channels, keys = self._shape(key)
        maker, last_two = self._whole.makers.get(key.name), {len(batch), len(batch) + 1}
        is_transposed = maker and maker.kind == "aten.transpose"
        if maker and is_transposed and {maker[n] % (len(batch) + 2) for n in ("dim0", "dim1")} == last_two:
            return maker["self"]
        return self._prepared(
            near, "aten.transpose.int", (*batch, keys, channels), self=key, dim0=-2, dim1=-1
        )

    def _as_heads(self, near: Node, value: Ref) -> Ref:
        *batch, rows, channels = self._shape(value)
        shape = [1, product(batch), rows, channels]
        if not (isinstance(shape[1], int) and isinstance(channels, int)):
            raise CaptureError("the heads of its attention have no fixed size")
        if batch == shape[:2]:
            return value
        return self._prepared(near, "aten.reshape.default", shape, self=value, shape=shape)

    def _over_pages(self, attention: _Attention, **layout: int) -> list[Node]:
        node, reach, bias = attention.node, attention.reach, None
        pages = {"cache": Ref("cache"), "runs": Ref("runs" if reach else "source_runs"), **layout}
        nothing = TensorType(torch.float32, (0,))
        store = self._new(
            node,
            _stored(node),
            f"{paged.STORE}.default",
            nothing,
            key=attention.key,
            value=attention.value,
            **pages,
        )
        if reach and reach.bias is not None:
            bias = Ref(f"{node.name}/bias")
            self._weights[bias.name] = reach.bias
            self._types[bias.name] = TensorType(torch.float32, tuple(reach.bias.shape))
        attend = self._new(
            node,
            f"%{node.name}/heads",
            f"{paged.ATTEND}.default",
            TensorType(torch.float32, (*self._shape(attention.query)[:3], self._shape(attention.value)[3])),
            query=attention.query,
            stored=Ref(store.name) if reach else None,
            **pages,
            key_heads=self._shape(attention.key)[1],
            scale=attention.scale,
            causal=bool(reach),
            window=reach.window if reach else 0,
            bias=bias,
        )
        shape = list(self._types[node.outputs[0]].shape)
        result = replace(
            node, op="aten.reshape.default", arguments={"self": Ref(attend.name), "shape": shape}
        )
        return [*self._added.get(node, ()), store, attend, result]

    def _with_positions(self, step: Graph) -> Iterator[Node]:
        """A model that takes no positions counts its tokens, and one that does may look at the largest."""
        for node in step.nodes:
            kind = step.types.get(node.outputs[0]) if len(node.outputs) == 1 else None
            counts = kind and "positions" not in step.inputs and kind.numel == _TOKENS
            if node.op == "aten.max.default" and node["self"] == Ref("positions"):
                yield replace(node, op="aten.clone.default", arguments={"self": Ref("horizon")})
            elif kind and counts and node.kind == "aten.arange" and node["step"] in (None, 1):
                yield from self._counting_from(node["start"] or 0, node, kind)
            elif kind and counts and node.kind == "aten.cumsum" and not kind.dtype.is_floating_point:
                yield from self._counting_from(1, node, kind)
            else:
                yield node

    def _counting_from(self, first: int, node: Node, kind: TensorType) -> Iterator[Node]:
        integers = replace(kind, dtype=torch.int64)
        shaped = {"self": Ref("positions"), "shape": list(kind.shape)}
        yield self._new(node, f"%{node.name}/places", "aten.reshape.default", integers, **shaped)
        shifted = {"self": Ref(f"%{node.name}/places"), "other": first}
        yield self._new(node, f"%{node.name}/counts", "aten.add.Tensor", integers, **shifted)
        arguments = {"self": Ref(f"%{node.name}/counts"), "dtype": kind.dtype}
        yield replace(node, op="aten._to_copy.default", arguments=arguments)

    def _for_wanted_tokens(self, step: Graph) -> Graph:
        """After the last attention, or else from the last product on, only the `wanted` tokens go on."""
        last = next(node for node in reversed(step.nodes) if node.kind == paged.ATTEND)
        of_inputs = _descendants(step.nodes, set(step.inputs))
        for cut in (last.outputs[0], *(each.input for each in products(step)[-1:])):
            later = _descendants(step.nodes, {cut})
            tail = [node for node in step.nodes if not later.isdisjoint(node.inputs)]
            read = [name for name in step.region(tail).inputs if _has_tokens(step.types.get(name))]
            shapes = [step.types[name].shape for name in read]
            if of_inputs.issuperset(read) and all(_is_by_token(shape) for shape in shapes):
                return self._narrowed_to_wanted(step, tail, read)
        raise CaptureError("its logits are not computed token by token")

    def _narrowed_to_wanted(self, step: Graph, tail: Sequence[Node], read: Sequence[str]) -> Graph:
        def fewer(item: Any) -> Any:
            if isinstance(item, Ref) and item.name in read:
                return Ref(f"{item.name}/wanted")
            return substitute(item, {"tokens": _WANTED}) if isinstance(item, Expr) else item

        def with_fewer(kind: TensorType) -> TensorType:
            return replace(kind, shape=tuple(map(fewer, kind.shape)))

        later, types = set(tail), dict(self._types)
        nodes = [node for node in step.nodes if node not in later]
        for name in read:
            arguments = {"self": Ref(name), "dim": types[name].shape.index(_TOKENS), "index": Ref("wanted")}
            kind = with_fewer(types[name])
            nodes.append(self._new(tail[0], f"{name}/wanted", "aten.index_select.default", kind, **arguments))
        nodes += [replace(node, arguments=map_leaves(fewer, node.arguments)) for node in tail]
        self._types |= {n: with_fewer(types[n]) for node in tail for n in node.outputs if n in types}
        graph = self._graph(nodes, step.outputs)
        self._types = types
        return graph


def as_entry(graph: Graph) -> Entry:
    """It takes the graph's inputs by their names."""
    tensor, results = Tree("tensor"), [graph.types[name].dtype for name in graph.outputs]
    parameters = tuple(Parameter(name, "POSITIONAL_OR_KEYWORD", True) for name in graph.inputs)
    return Entry(
        graph=graph,
        signature=Signature(parameters, {}, dict.fromkeys(graph.inputs, tensor)),
        result=Tree("tuple", (tensor,) * len(results)),
        input_dtypes=tuple(graph.types[name].dtype for name in graph.inputs),
        result_dtypes=tuple(results),
        result_orders=((),) * len(results),
        guards=(),
        state={},
        writes=(),
    )


def _stored(attention: Node) -> str:
    return f"%{attention.name}/stored"


def _descendants(nodes: Sequence[Node], values: set[str]) -> set[str]:
    """These values, and all that depend on them."""
    found = set(values)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _has_tokens(kind: TensorType | None) -> bool:
    return kind is not None and "tokens" in symbols_in(kind.numel)


def _is_by_token(shape: Sequence[Size]) -> bool:
    return [size for size in shape if not isinstance(size, int)] == [_TOKENS]
