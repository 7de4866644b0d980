"""A convolutional network as the split predictor sees it: layers, their features, and what each cut costs."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from intarsia.graph import operators
from intarsia.graph.ir import Graph, Node
from intarsia.graph.sizes import Size, evaluate
from intarsia.hardware.links import Link
from intarsia.placement.pieces.segments import is_heavy
from intarsia.placement.split.problem import Objective

FEATURES = 25


@dataclass(frozen=True)
class Cnn:
    """A layer is a convolution, a product or a pooling, with the light nodes that follow it."""

    graph: Graph

    @cached_property
    def cuts(self) -> list[int]:
        nodes = self.graph.nodes
        starts = [index for index, node in enumerate(nodes) if is_heavy(node) or "pool" in node.kind]
        return [0, *starts[1:], len(nodes)]

    @cached_property
    def layers(self) -> list[Graph]:
        nodes = self.graph.nodes
        return [self.graph.region(nodes[start:end]) for start, end in itertools.pairwise(self.cuts)]

    @cached_property
    def flops(self) -> torch.Tensor:
        flops = [self._at(sum(map(self.graph.flops, layer.nodes))) for layer in self.layers]
        return torch.tensor(list(map(float, flops)))

    @cached_property
    def features(self) -> torch.Tensor:
        return torch.tensor([self._describe(layer) for layer in self.layers])

    @cached_property
    def adjacency(self) -> torch.Tensor:
        """Normalised as a graph convolution needs it, with each layer its own neighbour."""
        maker = {name: index for index, layer in enumerate(self.layers) for name in layer.outputs}
        joined = torch.eye(len(self.layers))
        for index, layer in enumerate(self.layers):
            for other in (maker[name] for name in layer.inputs if name in maker):
                joined[index, other] = joined[other, index] = 1
        scale = joined.sum(1).rsqrt()
        return scale[:, None] * joined * scale

    @cached_property
    def crossing_bytes(self) -> torch.Tensor:
        """For the cut before each layer and after the last. Skip connections count."""
        maker = {name: index for index, layer in enumerate(self.layers) for name in layer.outputs}
        last = {name: index for index, layer in enumerate(self.layers) for name in layer.inputs}
        crossing = torch.zeros(len(self.layers) + 1)
        for name, index in (last | dict.fromkeys(self.graph.outputs, len(self.layers))).items():
            crossing[maker.get(name, -1) + 1 : index + 1] += self._bytes([name])
        return crossing

    def cut_costs(self, layer_ms: torch.Tensor, link: Link, objective: Objective) -> torch.Tensor:
        """The layers before a cut run on the first device, where the input arises."""
        totals = torch.cat([torch.zeros(1, 2), layer_ms.cumsum(0)])
        head, tail = totals[:, 0], totals[-1, 1] - totals[:, 1]
        crossing = link.latency_ms + self.crossing_bytes / link.bytes_per_ms
        crossing[-1] = 0
        return head + crossing + tail if objective == "latency" else head.maximum(tail).maximum(crossing)

    def _at(self, size: Size) -> int:
        return evaluate(size, self.graph.typical_sizes)

    def _bytes(self, names: Sequence[str]) -> int:
        return sum(self._at(self.graph.types[name].nbytes) for name in names if name in self.graph.types)

    def _describe(self, layer: Graph) -> list[float]:
        main = next((node for node in layer.nodes if is_heavy(node) or "pool" in node.kind), layer.nodes[0])
        is_convolution = main.kind in operators.CONVOLUTIONS
        read, made = (self._shape(names[0]) for names in (main.inputs, main.outputs))
        weight = self._shape(main["weight"].name) if is_convolution else (1, 1, *_pair(main, "kernel_size"))
        light = [node for node in layer.nodes if node is not main]
        amounts = [
            self._at(sum(map(self.graph.flops, layer.nodes))),
            self._at(sum(map(self.graph.bytes_moved, light))),
            self._bytes(main.inputs[:1]),
            self._bytes(main.outputs[:1]),
            self._bytes(list(layer.weights)),
            read[1],
            made[1],
            math.prod(made[2:]),
            weight[1],
        ]
        return [
            *(math.log1p(amount) / 5 - 1.5 for amount in amounts),
            math.log(math.prod(weight[2:])) / 2,
            math.prod(weight[2:]) == 9 and _pair(main, "stride")[0] == 1,
            math.prod(weight[2:]) == 1,
            # Kernels work on blocks of channels.
            *(math.log2(math.gcd(count, 64)) / 6 for count in (read[1], made[1])),
            *(any(node.kind == f"aten.{kind}" for node in light) for kind in ("relu", "hardtanh")),
            sum(node.kind not in operators.VIEWS for node in light) / 3,
            float(weight[1] < 8),
            math.log(_pair(main, "stride")[0]),
            is_convolution,
            is_convolution and (main["groups"] or 1) > 1,
            main.kind in operators.PRODUCTS,
            "max_pool" in main.kind,
            any("norm" in node.kind for node in light),
            len(layer.inputs) > 1,
        ]

    def _shape(self, name: str) -> tuple[int, ...]:
        kind = self.graph.types.get(name)
        return (*(kind.shape_at(self.graph.typical_sizes) if kind else ()), 1, 1)


def _pair(node: Node, argument: str) -> Sequence[int]:
    value = node[argument] or 1
    return [value, value] if isinstance(value, int) else value
