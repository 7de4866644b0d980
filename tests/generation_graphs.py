"""Graphs of the generation kernels alone, with their inputs and their answers in float64."""

import math
from dataclasses import dataclass

import torch

from intarsia.graph import narrow, paged
from intarsia.graph.ir import Graph, Node, Ref, TensorType
from intarsia.native import narrow_weights


def _graph(inputs, weights, nodes, shapes):
    types = {name: TensorType(x.dtype, tuple(x.shape)) for name, x in (inputs | weights).items()}
    types |= {name: TensorType(torch.float32, shape) for name, shape in shapes.items()}
    nodes = tuple(Node(name, f"{op}.default", arguments, (name,)) for name, op, arguments in nodes)
    outputs = tuple(node.name for node in reversed(nodes))
    return Graph(tuple(inputs), nodes, outputs, types, weights, {}, torch.device("cpu"))


def packed(stack, balance, bits, feedback=None):
    """With no feedback, each weight is rounded on its own."""
    (words,) = narrow_weights.in_one_block([narrow.packed_shape(stack.shape, bits)])
    if bits > 8:
        narrow_weights.pack_nearest(stack, balance, bits, words)
    else:
        sizes = narrow.block_sizes(stack.shape[2])
        alone = [narrow_weights.Feedback(torch.eye(size), torch.ones(size)) for size in sizes]
        narrow_weights.pack_with_feedback(stack, balance, bits, feedback or alone, words)
    return words


def restored(words, balance, bits, shape):
    """The matrices that the words stand for."""
    stack = narrow.unpacked(words, shape[2], bits).double()
    return ((narrow.rotated(stack) if bits <= 8 else stack) * balance)[:, : shape[1], : shape[2]]


class Product:
    def __init__(self, width, stack, has_bias=False, is_balanced=True):
        self.width, self.shape = width, stack.shape
        self.balance = torch.randint(-1, 2, [narrow.padded(stack.shape[2])]).mul(is_balanced).exp2()
        self.words = packed(stack, self.balance, width.weight_bits)
        self.bias = torch.randn(stack.shape[1]) if has_bias else None

    def graph(self, x, ends=None):
        inputs = {"x": x} | ({} if ends is None else {"ends": ends})
        weights = {"weights": self.words, "balance": self.balance}
        weights |= {} if self.bias is None else {"bias": self.bias}
        arguments = {"input": Ref("x"), "columns": self.shape[1], **self.width._asdict()}
        for name in ("weights", "balance", "bias", "ends"):
            arguments[name] = Ref(name) if name in inputs | weights else None
        nodes, shapes = [("out", narrow.LINEAR, arguments)], {"out": (len(x), self.shape[1])}
        return _graph(inputs, weights, nodes, shapes), list(inputs.values())

    def expected(self, x, ends=None):
        stack, result = self.matrices, torch.zeros(len(x), self.shape[1], dtype=torch.float64)
        bounds = [0, *([len(x)] if ends is None else ends.tolist())]
        for matrix, start, end in zip(stack, bounds, bounds[1:], strict=False):
            result[start:end] = x[start:end].double() @ matrix.T
        return result if self.bias is None else result + self.bias

    @property
    def matrices(self):
        return restored(self.words, self.balance, self.width.weight_bits, self.shape)


@dataclass
class Attention:
    """Each of `runs` is the new tokens of a sequence, and all its keys. The cache starts full of NaN."""

    bits: int
    runs: list[tuple[int, int]]
    key_heads: int = 2
    heads_per_key: int = 2
    key_size: int = 16
    value_size: int = 16
    window: int = 0
    distances: int = 0
    causal: bool = True

    def __post_init__(self):
        heads, lengths = self.key_heads * self.heads_per_key, [length for _, length in self.runs]
        self.queries = [torch.randn(heads, count, self.key_size) for count, _ in self.runs]
        self.keys = [torch.randn(self.key_heads, length, self.key_size) for length in lengths]
        self.values = [torch.randn(self.key_heads, length, self.value_size) for length in lengths]
        self.bias = torch.randn(heads, self.distances) if self.distances else None
        counts = [math.ceil(length / paged.PAGE) for length in lengths]
        *self.pages, self.spare_pages = torch.randperm(sum(counts) + 2).split([*counts, 2])
        self.words = paged.layer_words(self.key_heads, self.key_size, self.value_size, self.bits)
        # Another layer lies on each side of this one.
        self.cache = torch.full([sum(counts) + 2, self.words + 2 * paged.PAGE], -1, dtype=torch.int32)

    def graph(self):
        """The earlier keys are stored first, as an earlier step would have."""
        new = [count if self.causal else 0 for count, _ in self.runs]
        spans = {
            "earlier": [(0, length - count) for count, (_, length) in zip(new, self.runs, strict=True)],
            "new": [(length - count, length) for count, (_, length) in zip(new, self.runs, strict=True)],
        }
        layout = {"cache": Ref("cache"), "page_words": self.cache.shape[1], "start": paged.PAGE}
        layout["bits"] = self.bits
        inputs, nodes = {"cache": self.cache.view(-1)}, []
        for name, pairs in spans.items():
            if rows := [(n, start, end) for n, (start, end) in enumerate(pairs) if start < end]:
                for part, given in (("key", self.keys), ("value", self.values)):
                    inputs[f"{name} {part}"] = torch.cat([given[n][None, :, a:b] for n, a, b in rows], 2)
                inputs[f"{name} runs"] = self._table([(n, end - start, end) for n, start, end in rows])
                operands = {part: Ref(f"{name} {part}") for part in ("key", "value", "runs")}
                nodes.append((name, paged.STORE, operands | layout))
        inputs["query"] = torch.cat(self.queries, 1)[None]
        inputs["runs"] = self._table([(n, *run) for n, run in enumerate(self.runs)])
        weights = {} if self.bias is None else {"bias": self.bias}
        arguments = {"query": Ref("query"), "stored": Ref(nodes[-1][0]), "runs": Ref("runs"), **layout}
        arguments |= {"key_heads": self.key_heads, "scale": self.key_size**-0.5, "causal": self.causal}
        arguments |= {"window": self.window, "bias": Ref("bias") if weights else None}
        shapes = {name: (0,) for name, *_ in nodes} | {"out": (*inputs["query"].shape[:3], self.value_size)}
        graph = _graph(inputs, weights, [*nodes, ("out", paged.ATTEND, arguments)], shapes)
        return graph, list(inputs.values())

    def expected(self):
        answers = []
        for query, *pair in zip(self.queries, self.keys, self.values, strict=True):
            key, value = (x.double().repeat_interleave(self.heads_per_key, 0) for x in pair)
            scores, places = query.double() @ key.mT * self.key_size**-0.5, torch.arange(key.shape[1])
            if self.causal:
                distance = places[-query.shape[1] :, None] - places
                if self.bias is not None:
                    scores += self.bias[:, distance.clamp(0, self.distances - 1)]
                scores.masked_fill_((distance < 0) | (distance >= (self.window or math.inf)), -math.inf)
            answers.append(scores.softmax(-1) @ value)
        return torch.cat(answers, 1)[None]

    def _table(self, rows):
        """Past a sequence's own pages stand numbers that nothing may follow."""
        table = torch.full([len(rows), 2 + max(map(len, self.pages))], 2**30, dtype=torch.int32)
        for row, (sequence, count, length) in zip(table, rows, strict=True):
            row[: 2 + len(self.pages[sequence])] = torch.tensor([count, length, *self.pages[sequence]])
        return table
