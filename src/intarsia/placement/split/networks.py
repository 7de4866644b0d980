"""Random convolutional networks to train the split predictor on, built directly as graphs."""

import random
from typing import Any

import torch

from intarsia.graph.ir import Graph, Node, Ref, TensorType

_MOST_LAYER_FLOPS = 4e9
_MOST_LAYER_WEIGHTS = 2e7


def random_network(draw: random.Random) -> Graph:
    """Each step is drawn by itself, so no network follows a published family."""
    side, channels = draw.choice([28, 40, 64, 96, 128, 160, 192, 224, 256]), draw.choice([1, 3, 3, 3])
    net = _Builder(draw, (1, channels, side, side))
    width = draw.choice([8, 16, 24, 32, 48, 64, 64, 80])
    x = net.convolution("input", width, draw.choice([3, 5, 7]), draw.choice([1, 2, 2]))
    while net.shape(x)[2] > 3:
        for _ in range(draw.randint(1, 2)):
            x = net.step(x, width)
        width = min(2 * width if draw.random() < 0.6 else 8 * round(width * draw.uniform(1.2, 2.6) / 8), 1536)
        x = net.pool(x) if draw.random() < 0.4 else net.convolution(x, width, draw.choice([1, 3]), 2)
    if draw.random() < 0.5:
        x = net.add("adaptive_avg_pool2d.default", (*net.shape(x)[:2], 1, 1), self=Ref(x), output_size=[1, 1])
    features = net.types[x].numel
    x = net.add("reshape.default", (1, features), self=Ref(x), shape=[1, features])
    for _ in range(draw.randint(1, 3)):
        x = net.linear(x, draw.choice([16, 100, 500, 1500, 5000]))
    return Graph(("input",), tuple(net.nodes), (x,), net.types, net.weights, {}, torch.device("cpu"))


class _Builder:
    """Its weights have shapes and no values."""

    def __init__(self, draw: random.Random, shape: tuple[int, ...]) -> None:
        self._draw, self.types = draw, {"input": TensorType(torch.float32, shape)}
        self.nodes: list[Node] = []
        self.weights: dict[str, torch.Tensor] = {}

    def shape(self, name: str) -> tuple[int, ...]:
        return self.types[name].shape_at({})

    def add(self, /, op: str, result: tuple[Any, ...], **arguments: Any) -> str:
        name = f"n{len(self.nodes)}"
        shapes = {name: result} | ({f"{name}.1": (0,), f"{name}.2": (0,)} if "batch_norm" in op else {})
        self.types |= {output: TensorType(torch.float32, shape) for output, shape in shapes.items()}
        self.nodes.append(Node(name, f"aten.{op}", arguments, tuple(shapes)))
        return name

    def weight(self, *shape: int) -> Ref:
        name = f"w{len(self.weights)}"
        self.weights[name] = torch.empty(shape, device="meta")
        self.types[name] = TensorType(torch.float32, shape)
        return Ref(name)

    def step(self, x: str, width: int) -> str:
        """One to three convolutions, with or without a skip around them."""
        draw, y = self._draw, x
        skips = draw.random() < 0.5
        for _ in range(draw.randint(0, 2)):
            if draw.random() < 0.35:
                y = self.convolution(y, self.shape(y)[1], draw.choice([3, 3, 5]), 1, depthwise=True)
            else:
                inner = max(8 * round(width * draw.choice([0.25, 0.5, 1, 2, 4, 5]) / 8), 8)
                y = self.convolution(y, inner, draw.choice([1, 1, 3]), 1)
        y = self.convolution(y, self.shape(x)[1] if skips else width, draw.choice([1, 3, 3]), 1)
        if not skips:
            return y
        return self.activation(self.add("add.Tensor", self.shape(y), self=Ref(y), other=Ref(x)))

    def convolution(self, x: str, width: int, kernel: int, stride: int, depthwise: bool = False) -> str:
        _, channels, side, _ = self.shape(x)
        side, reads = (side - 1) // stride + 1, 1 if depthwise else channels
        weights = width * reads * kernel**2
        if kernel > 1 and (2 * weights * side**2 > _MOST_LAYER_FLOPS or weights > _MOST_LAYER_WEIGHTS):
            kernel = 1
        shape, normalises = (1, width, side, side), self._draw.random() < 0.7
        weight, bias = self.weight(width, reads, kernel, kernel), None if normalises else self.weight(width)
        window = {"stride": [stride] * 2, "padding": [kernel // 2] * 2, "groups": channels // reads}
        y = self.add("conv2d.default", shape, input=Ref(x), weight=weight, bias=bias, **window)
        if normalises:
            learnt = {name: self.weight(width) for name in ("weight", "bias", "running_mean", "running_var")}
            op = "_native_batch_norm_legit_no_training.default"
            y = self.add(op, shape, input=Ref(y), **learnt, momentum=0.1, eps=1e-5)
        return self.activation(y)

    def activation(self, x: str) -> str:
        kind = self._draw.choice(["relu", "relu", "hardtanh", ""])
        limits = {"min_val": 0.0, "max_val": 6.0} if kind == "hardtanh" else {}
        return self.add(f"{kind}.default", self.shape(x), self=Ref(x), **limits) if kind else x

    def pool(self, x: str) -> str:
        (_, channels, side, _), kernel = self.shape(x), self._draw.choice([2, 3])
        padding = kernel - 2
        side = (side + 2 * padding - kernel) // 2 + 1
        window = {"kernel_size": [kernel] * 2, "stride": [2, 2], "padding": [padding] * 2}
        return self.add("max_pool2d.default", (1, channels, side, side), self=Ref(x), **window)

    def linear(self, x: str, width: int) -> str:
        features = self.shape(x)[1]
        width = min(width, int(_MOST_LAYER_WEIGHTS // features))
        weight, bias = self.weight(width, features), self.weight(width)
        return self.activation(self.add("linear.default", (1, width), input=Ref(x), weight=weight, bias=bias))
