"""Finding the runs of nodes that one kernel computes. The nodes that this makes never leave the generator."""

import math
from dataclasses import replace
from typing import Any

import torch

from intarsia.graph import spelled_attention
from intarsia.graph.ir import Graph, Node, Ref
from intarsia.graph.operators import CONVOLUTIONS
from intarsia.native.ir.values import Shape
from intarsia.native.ops.attention import has_few_queries, is_head_size
from intarsia.native.ops.windows import per_axis


def fuse(region: Graph) -> Graph:
    finder = _Finder(region)
    rules = {
        "aten._native_batch_norm_legit_no_training": finder.folded_batch_norm,
        **dict.fromkeys(CONVOLUTIONS, finder.padded_convolution),
        "aten.mul": lambda node: finder.rms_norm(node) or finder.scaled_rms_norm(node) or finder.gelu(node),
        "aten.add": finder.rotary,
        "aten.scaled_dot_product_attention": finder.attention_in_place,
        **dict.fromkeys(("aten.matmul", "aten.bmm"), finder.spelled_attention),
    }
    nodes = []
    for node in region.nodes:
        nodes.append((node.kind in rules and rules[node.kind](node)) or node)
        finder.makers.update(dict.fromkeys(nodes[-1].outputs, nodes[-1]))
    fused = replace(region, nodes=tuple(nodes))
    return replace(fused, nodes=tuple(fused.ancestors(region.outputs)))


class _Finder:
    """Each rule looks back from the last node of a run, and gives the node to put in its place."""

    def __init__(self, region: Graph) -> None:
        self.region = region
        self.makers: dict[str, Node] = {}
        self.attentions = spelled_attention.find(region)

    def shape(self, value: Ref) -> Shape:
        return self.region.types[value.name].shape

    def maker(self, value: Any, *kinds: str) -> Node | None:
        """The fp32 node that gives the value, if it is of one of these kinds."""
        node = self.makers.get(value.name) if isinstance(value, Ref) else None
        if node is None or any(self.region.types[name].dtype != torch.float32 for name in node.inputs):
            return None
        if node.kind == "aten.slice" and self.shape(node["self"]) == self.shape(value):
            return self.maker(node["self"], *kinds)
        return node if node.kind.removeprefix("aten.") in kinds and node["alpha"] in (None, 1) else None

    def has_one_reader(self, node: Node) -> bool:
        return node.outputs[0] not in self.region.outputs and len(self.region.readers[node.outputs[0]]) == 1

    def folded_batch_norm(self, node: Node) -> Node | None:
        conv, weights = (
            self.maker(node["input"], "conv1d", "conv2d", "conv3d", "convolution"),
            self.region.weights,
        )
        if not conv or not self.has_one_reader(conv) or "gain" in conv.arguments:
            return None
        batched = len(self.shape(node["input"])) == len(self.shape(conv["weight"]))
        if not batched or any(name not in weights for name in node.inputs if name != node["input"].name):
            return None
        mean, variance, scale, shift = (
            default if node[name] is None else weights[node[name].name].double()
            for name, default in (("running_mean", 0), ("running_var", 1), ("weight", 1), ("bias", 0))
        )
        gain = scale / torch.as_tensor(variance + node["eps"]).sqrt()
        folded = {"gain": gain.float(), "shift": (shift - mean * gain).float()}
        return replace(conv, arguments={**conv.arguments, **folded}, outputs=node.outputs[:1])

    def padded_convolution(self, node: Node) -> Node | None:
        """Zeros that a node before it adds become its own padding. Its size implies those at the end."""
        pad, rank = self.maker(node["input"], "pad", "constant_pad_nd"), len(self.shape(node["weight"])) - 2
        if not pad or pad["mode"] not in (None, "constant") or pad["value"] or len(pad["pad"]) > 2 * rank:
            return None
        own = per_axis(0 if node["padding"] == "valid" else node["padding"], rank)
        is_plain = not node["transposed"] and "transpose" not in node.kind and len(own) == rank
        if not (is_plain and all(isinstance(amount, int) and amount >= 0 for amount in (*pad["pad"], *own))):
            return None
        before = [*pad["pad"][::2], *[0] * rank][:rank][::-1]
        folded = {
            "input": pad["self"],
            "padding": [*map(sum, zip(own, before, strict=True))],
            "was_padded": True,
        }
        return replace(node, arguments={**node.arguments, **folded})

    def rms_norm(self, node: Node) -> Node | None:
        for x, factor in _either_way(node):
            if (
                (root := self.maker(factor, "rsqrt"))
                and (added := self.maker(root["self"], "add"))
                and isinstance(added["other"], float)
                and (mean := self.maker(added["self"], "mean"))
                and (square := self.maker(mean["self"], "pow"))
                and (square["self"], square["exponent"], mean["keepdim"]) == (x, 2, True)
                and self.shape(x)
                and mean["dim"] in ([-1], [len(self.shape(x)) - 1])
            ):
                arguments = {"input": x, "normalized_shape": list(self.shape(x)[-1:]), "eps": added["other"]}
                return replace(node, op="aten.rms_norm.default", arguments={**arguments, "spelled_out": True})
        return None

    def scaled_rms_norm(self, node: Node) -> Node | None:
        for normal, weight in _either_way(node):
            if (
                (norm := self.maker(normal, "rms_norm"))
                and norm["weight"] is None
                and self.has_one_reader(norm)
                and isinstance(weight, Ref)
                and self.region.types[weight.name].dtype == torch.float32
                and list(self.shape(weight)) == norm["normalized_shape"]
            ):
                return replace(norm, arguments={**norm.arguments, "weight": weight}, outputs=node.outputs)
        return None

    def beside(self, value: Any, kind: str, number: float) -> Ref | None:
        """The tensor that a node of this kind makes the value from, together with that number."""
        node = self.maker(value, kind)
        own = node and node["exponent" if kind == "pow" else "other"]
        is_that = isinstance(own, int | float) and math.isclose(own, number, rel_tol=1e-8)
        return node["self"] if node and is_that else None

    def gelu(self, node: Node) -> Node | None:
        """As GPT-2 spells it: x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))."""
        for half, gate in _either_way(node):
            if (
                (x := self.beside(half, "mul", 0.5))
                and (tanh := self.maker(self.beside(gate, "add", 1), "tanh"))
                and (inner := self.maker(self.beside(tanh["self"], "mul", math.sqrt(2 / math.pi)), "add"))
                and inner["self"] == x == self.beside(self.beside(inner["other"], "mul", 0.044715), "pow", 3)
            ):
                return replace(node, op="aten.gelu.default", arguments={"self": x, "approximate": "tanh"})
        return None

    def rotary(self, node: Node) -> Node | None:
        plain, turned = self.maker(node["self"], "mul"), self.maker(node["other"], "mul")
        if not (plain and turned and node["alpha"] == 1 and (joined := self.maker(turned["self"], "cat"))):
            return None
        x, cos, sin, halves = plain["self"], plain["other"], turned["other"], joined["tensors"]
        shape = self.shape(Ref(node.outputs[0]))
        if (
            all(isinstance(value, Ref) for value in (x, cos, sin))
            and self.shape(x) == self.shape(turned["self"]) == shape
            and len(halves) == 2
            and (negated := self.maker(halves[0], "neg"))
            and self.is_half(negated["self"], x, 1)
            and self.is_half(halves[1], x, 0)
        ):
            return replace(node, op="fused.rotary.default", arguments={"x": x, "cos": cos, "sin": sin})
        return None

    def is_half(self, value: Ref, whole: Ref, which: int) -> bool:
        *rest, width = self.shape(whole)
        part = self.maker(value, "slice")
        return (
            part is not None
            and self.shape(value) == (*rest, width // 2)
            and width // 2 * 2 == width
            and (part["self"], part["start"] or 0, part["step"]) == (whole, which * (width // 2), 1)
        )

    def attention_in_place(self, node: Node) -> Node:
        """Read keys and values from before their heads are repeated, and before they join their cache."""
        operands: list[Any] = [node["key"], node["value"]]
        unrepeated = [spelled_attention.before_repeat(self.region, operand) for operand in operands]
        if unrepeated[0] and unrepeated[1] and self.shape(unrepeated[0])[1] == self.shape(unrepeated[1])[1]:
            operands = unrepeated
        if has_few_queries(self.shape(node["query"])[-2], node["is_causal"]):
            keys, values = (self.before_join(operand) for operand in operands)
            if keys and values and self.shape(keys[0])[:-1] == self.shape(values[0])[:-1]:
                operands = [keys, values]
        return replace(node, arguments={**node.arguments, "key": operands[0], "value": operands[1]})

    def spelled_attention(self, node: Node) -> Node | None:
        if not (found := self.attentions.get(node.name)):
            return None
        *_, queries, key_size = self.shape(found.query)
        sizes = key_size, self.shape(Ref(node.outputs[0]))[-1]
        if has_few_queries(queries, False) or not all(map(is_head_size, sizes)):
            return None
        arguments = {**vars(found), "scale": float(found.scale), "filled_below": found.filled_below}
        return replace(node, op="fused.attention.default", arguments=arguments)

    def before_join(self, value: Ref) -> list[Ref] | None:
        joined, rank = self.maker(value, "cat"), len(self.shape(value))
        if not joined or joined["dim"] % rank != rank - 2:
            return None
        return (
            joined["tensors"] if [len(self.shape(part)) for part in joined["tensors"]] == [rank] * 2 else None
        )


def _either_way(node: Node) -> list[tuple[Any, Any]]:
    return [(node["self"], node["other"]), (node["other"], node["self"])]
