"""Runs the native kernels on true and on altered graphs, as a file could hold them.

python tests/altered_graphs.py COUNT [SEED] [TARGET]

It is meant for AddressSanitizer: see `test_memory_safety.py`. Each case is printed before it runs.
"""

import copy
import json
import math
import random
import sys
from collections import Counter

import torch
from helpers import Function, graph_of
from torch import nn
from torch.nn import functional as F

from intarsia.graph import codec
from intarsia.graph.ir import TensorType
from intarsia.native import packed_weights, program
from intarsia.native.targets import TARGETS, runnable_targets

NUMBERS = [0, 1, 2, 3, 7, 17, 64, -1, -2, -9, 2**31, 2**32 + 1, 2**61, 2**63 - 1, -(2**63)]
DTYPES = ["float32", "int64", "int32", "bool"]
PRECISIONS = ["fp32", "int16", "int16-winograd", "int8", "int8-attention"]
MOST_VALUES = 2**21


def products(m, x, y):
    return m.norm(m.linear(x).relu()).softmax(1), torch.baddbmm(x[..., :5], x, y), x @ m.linear.weight.T


def windows(m, x, raw):
    pooled = F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2, ceil_mode=True), F.adaptive_avg_pool2d(x, 1)
    convolved = m.wide(x), m.each(x), m.strided(x), m.first(raw), m.line(raw[:, :, 0])
    return *pooled, *convolved, m.group(x)


def pictures(m, x, grid):
    resized = [F.interpolate(x, (4, 9), mode=mode) for mode in ("nearest", "bicubic", "area")]
    resized.append(F.interpolate(x, scale_factor=0.6, mode="bilinear", antialias=True))
    pooled = *F.max_pool2d(x, 3, 2, 1, return_indices=True), *F.adaptive_max_pool2d(x, 3, True)
    folded = F.fold(F.unfold(x, 3, 1, 1, 2), x.shape[2:], 3, 1, 1, 2)
    return *resized, *pooled, folded, F.grid_sample(x, grid, align_corners=False), m.deep(x[None]), m.tiles(x)


def attention(_, q, k, v, mask):
    attend = F.scaled_dot_product_attention
    few = attend(q[:, :, :1], k, v, mask[:1], enable_gqa=True)
    return attend(q, k, v, mask, enable_gqa=True), attend(k, k, v, is_causal=True), few


def moves(m, x, ids):
    found = m.table(ids), x.gather(1, ids), x.index_select(1, ids[0]), x[:, ids[0]], ids.cumsum(1)
    joined = torch.cat([x, x * 2], 1), torch.stack([x, x], 1), F.pad(x, (1, 2, 0, 1)), x.repeat(2, 3)
    cut = x[1:, ::2], x[:, -1], *x.split(4, 1), *x.unbind(0), x.T.reshape(-1), x[None].expand(2, 3, 9)
    return *found, *joined, *cut, x.sum(0), x.norm(dim=1), torch.where(x > 0, x, x[0])


def nests(m, x, ids):
    folded = (
        x.var(1),
        x.argmax(2),
        x.cumsum(1),
        F.max_pool3d(x[None], 2, 1, 1),
        m.up(x),
        m.bags(ids, ids[:2] * 0),
    )
    return (
        *folded,
        x.flip(1),
        F.pad(x, (2, 1), "reflect"),
        x.unfold(2, 3, 2),
        F.interpolate(x, scale_factor=2),
    )


def updates(_, x, ids):
    rows, mask = x[:, :4], x > 0
    scattered = (
        x.scatter_reduce(1, ids, x, "mean"),
        x.index_add(1, ids[0], rows),
        x.slice_scatter(rows, 1, 1, 9, 2),
    )
    ranked = *x.topk(3), *x.sort(0), x.argmax(1), F.pad(x, (-2, 3), "reflect")
    return *scattered, *ranked, x.index_put((ids[0] % 3, ids[1]), rows[0]), x.masked_scatter(mask, x)


def sequences(m, x, ends):
    spectrum = torch.stft(x[0], 6, 2, 4, m.stack[0, 0, :4], center=False, return_complex=True)
    signals = (
        torch.istft(spectrum, 6, 2, window=m.stack[0, 1, :6]),
        torch.fft.rfft(x, 67),
        torch.fft.ifft2(spectrum),
    )
    return *signals, m.lstm(x), m.gru(x), F.grouped_mm(x[0], m.stack, offs=ends), x @ m.heads


def true_graphs():
    def ints(*shape):
        return torch.randint(0, 9, shape)

    r = torch.randn
    convolutions = {
        "wide": nn.Conv2d(64, 64, 3, padding=1),
        "each": nn.Conv2d(64, 64, 3, groups=64),
        "strided": nn.Conv2d(64, 10, 3, 2, 2, 2, groups=2),
        "first": nn.Conv2d(3, 5, 3),
        "line": nn.Conv1d(3, 5, 2),
    }
    layers = {
        "lstm": nn.LSTM(12, 9, 2, bidirectional=True, proj_size=5),
        "gru": nn.GRU(12, 33, batch_first=True),
    }
    for model, *inputs in (
        (
            Function(sequences, **layers, stack=r(1, 12, 20), heads=r(3, 12, 7)),
            r(3, 4, 12),
            torch.tensor([4]).int(),
        ),
        (Function(products, linear=nn.Linear(19, 35), norm=nn.LayerNorm(35)), r(2, 7, 19), r(2, 19, 5)),
        (Function(windows, **convolutions, group=nn.GroupNorm(4, 64)), r(1, 64, 11, 10), r(2, 3, 6, 7)),
        (
            Function(pictures, deep=nn.Conv3d(1, 3, 2), tiles=nn.Conv2d(17, 5, 3, padding=1)),
            r(1, 17, 23, 22),
            r(1, 3, 4, 2),
        ),
        (Function(attention), r(2, 4, 13, 10), r(2, 2, 21, 10), r(2, 2, 21, 6), r(13, 21)),
        (Function(moves, table=nn.Embedding(9, 5)), r(3, 9), ints(3, 4)),
        (Function(updates), r(3, 9), ints(3, 4)),
        (
            Function(nests, up=nn.ConvTranspose1d(5, 3, 3, 2), bags=nn.EmbeddingBag(9, 5)),
            r(2, 5, 19),
            ints(7),
        ),
    ):
        yield graph_of(model, *inputs)


def places(data):
    """Each number, flag and dtype, as its container and its key there."""
    for key, item in enumerate(data) if isinstance(data, list) else data.items():
        if isinstance(item, list | dict):
            yield from places(item)
        elif isinstance(item, int) or item in DTYPES:
            yield data, key


def altered(data, chance):
    data = copy.deepcopy(data)
    found = [*places(data["types"]), *places([node["arguments"] for node in data["nodes"]])]
    for container, key in chance.choices(found, k=chance.choice([1, 1, 2, 3])):
        old = container[key]
        if isinstance(old, str | bool):
            container[key] = chance.choice(DTYPES) if isinstance(old, str) else not old
        elif isinstance(container, list) and chance.random() < 0.1:
            container.append(old)
        else:
            new = chance.choice([old + 1, old - 1, 2 * old, 3 * old + 1, chance.choice(NUMBERS)])
            # Changing a size wherever it stands gets past the checks that compare two shapes.
            for others, place in found if chance.random() < 0.3 else [(container, key)]:
                if others[place] == old and not isinstance(others[place], bool):
                    others[place] = new
    return data


def tensor(kind):
    if math.prod(max(size, 1) for size in kind.shape) > MOST_VALUES:
        raise MemoryError
    values = torch.randn(kind.shape) if kind.dtype.is_floating_point else torch.randint(0, 3, kind.shape)
    return values.to(kind.dtype)


def run(data, weight_names, precision, target):
    """A file's author picks its weights, and the caller's inputs have the types that it declares."""
    kinds = {name: TensorType(codec.decode_dtype(d), tuple(s)) for name, (d, s) in data["types"].items()}
    graph = codec.decode_graph(
        data, {name: tensor(kinds[name]) for name in weight_names}, torch.device("cpu")
    )
    compiled = program.Program(graph, {node.name: precision for node in graph.nodes}, target)
    compiled([tensor(kinds[name]) for name in graph.inputs], {})


def on_the_heap(nbytes):
    """The sanitizer doesn't watch mapped memory. Sizes that no machine has must still fail."""
    if nbytes > MOST_VALUES * 64:
        raise MemoryError
    return torch.zeros(nbytes, dtype=torch.uint8)


def main(count, seed=0, name=None):
    program.allocate = packed_weights.allocate = on_the_heap
    torch.manual_seed(0)
    target, chance = TARGETS[name] if name else runnable_targets()[0], random.Random(seed)
    regions = [
        (json.loads(json.dumps(codec.encode_graph(region))), list(region.weights))
        for graph in true_graphs()
        for region in (graph.region([node]) for node in graph.nodes)
    ]
    outcomes = Counter()
    for data, weights in regions:
        for precision in PRECISIONS:
            print(precision, json.dumps(data), file=sys.stderr)
            run(data, weights, precision, target)
            outcomes["true"] += 1
    for data, weights in chance.choices(regions, k=int(count)):
        data, precision = altered(data, chance), chance.choice(PRECISIONS)
        print(precision, json.dumps(data), file=sys.stderr)
        try:
            run(data, weights, precision, target)
        except Exception:
            outcomes["refused"] += 1
        else:
            outcomes["ran"] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
