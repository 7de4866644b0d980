"""Intarsia's own operators: products with narrow weights, and attention over a cache in pages.

A graph may come from a file, so each size that a kernel relies on is checked here.
"""

import torch

from intarsia.graph import narrow, paged
from intarsia.graph.sizes import call
from intarsia.native import abi
from intarsia.native.ir.steps import Argument, Pointer
from intarsia.native.ir.values import FLOAT, Buffer, Number, Value
from intarsia.native.ops.attention import in_rows, is_head_size
from intarsia.native.ops.context import Context, Rule, constant, require
from intarsia.native.ops.products import strided

# As `FEW_ROWS` and `CHUNK` in the kernels.
_FEW_ROWS, _PAGES_IN_A_CHUNK = 16, 4
# More weights than this come from memory at every step.
_CACHED_BYTES = 2**26


def _dense_constant(c: Context, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    found = constant(c[name])
    fits = found is not None and (found.dtype, found.shape) == (dtype, shape) and found.is_contiguous()
    require(fits, f"its {name} must be a constant of {dtype}{list(shape)}")
    assert found is not None
    return found


def _narrow_input(c: Context, width: narrow.Width, depth: int) -> list[Argument]:
    """The `NarrowInput`, staged once for all the products that read it alike."""
    builder, x = c.builder, c.builder.rows(c.floats("input"))
    balance = _dense_constant(c, "balance", FLOAT, (narrow.padded(depth),))
    key = x, balance.data_ptr(), max(width.weight_bits, 8), width.input_bits
    if key not in builder.shared:
        rows, blocks = x.shape[0], len(narrow.block_sizes(depth))
        # A few rows are floats for 12 bits, and for more there are floats only if int16 is no faster.
        bits = 32 if width.weight_bits == 12 and 16 not in builder.target.integer_bits else width.input_bits
        words = Buffer(torch.int32, (rows + _FEW_ROWS) * blocks * (narrow.BLOCK * bits // 32))
        scales = Buffer(FLOAT, 4 * rows * blocks)
        builder.shared[key] = {
            **width._asdict(),
            "rows": rows,
            "depth": depth,
            "x": x.pointer,
            "x_row": x.strides[0],
            "balance": builder.constant(balance),
            "words": Pointer(words),
            "scales": Pointer(scales),
        }
        builder.call("stage_narrow", [words, scales], **builder.shared[key])
    return abi.struct("NarrowInput", **builder.shared[key] | width._asdict())


def _narrow_bytes(c: Context) -> int:
    if narrow.LINEAR not in c.builder.shared:
        names = {node["weights"].name for node in c.region.nodes if node.kind == narrow.LINEAR}
        c.builder.shared[narrow.LINEAR] = sum(
            c.region.weights[n].nbytes for n in names & c.region.weights.keys()
        )
    return c.builder.shared[narrow.LINEAR]


def _narrow_linear(c: Context) -> Value:
    builder, x, columns, ends = c.builder, c.floats("input"), c["columns"], c["ends"]
    width, depth = narrow.Width(c["weight_bits"], c["input_bits"]), x.shape[-1]
    require(builder.has_kernels and width in narrow.WIDTHS, f"it has no kernel for {width}")
    require(all(isinstance(size, int) and size > 0 for size in (depth, columns)), "its matrix must be fixed")
    depth = builder.typical(depth)
    experts = c["weights"].shape[0] if ends else 1
    require(not ends or (ends.shape, ends.dtype) == ((experts,), torch.int32), "it needs each expert's end")
    bias: Argument = 0
    if c["bias"]:
        bias = builder.constant(narrow.to_padded_depth(_dense_constant(c, "bias", FLOAT, (columns,))))
    # That checks the depth against the balance, before anything counts its blocks.
    staged = _narrow_input(c, width, depth)
    shape = narrow.packed_shape((experts, columns, depth), width.weight_bits)
    out, result = builder.new((builder.rows(x).shape[0], columns))
    step = builder.call(
        "narrow_linear",
        [out],
        input=staged,
        weights=builder.constant(_dense_constant(c, "weights", torch.int32, shape)),
        ends=builder.rows(ends).pointer if ends else 0,
        experts=experts,
        columns=columns,
        bypasses=int(_narrow_bytes(c) > _CACHED_BYTES),
        bias=bias,
        out=Pointer(out),
        epilogue=0,
    )
    builder.offer_epilogue(step, out, columns)
    return builder.reshape(result, (*x.shape[:-1], columns))


def _heads(c: Context, name: str) -> Value:
    value = c.floats(name)
    fits = len(value.shape) == 4 and value.shape[0] == 1 and isinstance(value.shape[1], int)
    require(c.builder.has_kernels and fits and is_head_size(value.shape[3]), f"its {name} is no row of heads")
    return in_rows(c.builder, value)


def _pages(c: Context, like: Value, heads: int, value_size: int) -> tuple[Buffer, list[Argument]]:
    """The cache, and the `Pages` of one layer in it."""
    (_, _, tokens, key_size), bits, start = like.shape, c["bits"], c["start"]
    ranks = [(c[name].dtype, len(c[name].shape)) for name in ("cache", "runs")]
    are_inputs = all(c.node[name].name in c.region.inputs for name in ("cache", "runs"))
    require(are_inputs and ranks == [(torch.int32, 1), (torch.int32, 2)], "its cache and runs must be inputs")
    require(bits in paged.CACHE_BITS and is_head_size(value_size), "it has no such cache")
    assert isinstance(key_size, int)
    end = start + paged.layer_words(heads, key_size, value_size, bits)
    require(0 <= start < end <= c["page_words"] < 2**31, "its layer doesn't fit a page")
    cache, runs = c.builder.stored(c["cache"]), c.builder.stored(c["runs"])
    return cache.buffer, abi.struct(
        "Pages",
        words=cache.pointer,
        word_count=cache.shape[0],
        page_words=c["page_words"],
        start=start,
        bits=bits,
        heads=heads,
        key_size=key_size,
        value_size=value_size,
        runs=runs.pointer,
        run_count=runs.shape[0],
        run_row=runs.shape[1],
        tokens=tokens,
    )


def _store_keys(c: Context) -> Value:
    builder, key, value = c.builder, _heads(c, "key"), _heads(c, "value")
    require(key.shape[:3] == value.shape[:3], "its keys don't match its values")
    cache, pages = _pages(c, key, builder.typical(key.shape[1]), builder.typical(value.shape[3]))
    builder.call("store_keys", [cache], pages=pages, key=strided(builder, key), value=strided(builder, value))
    return Value((0,), Number(0.0, FLOAT))


def _attend_pages(c: Context) -> Value:
    builder, query, key_heads = c.builder, _heads(c, "query"), c["key_heads"]
    heads, tokens, value_size = builder.typical(query.shape[1]), query.shape[2], c.result.shape[-1]
    require(key_heads > 0 and heads % key_heads == 0, "its key heads must divide the query heads")
    require(is_head_size(value_size), "its values are too large")
    assert isinstance(value_size, int)
    _, pages = _pages(c, query, key_heads, value_size)
    distances, bias = builder.typical(c["bias"].shape[-1]) if c["bias"] else 0, None
    if c["bias"]:
        require(distances > 0, "its bias is empty")
        bias = builder.constant(_dense_constant(c, "bias", FLOAT, (heads, distances)))
    chunks = (c["runs"].shape[1] + _PAGES_IN_A_CHUNK - 1) // _PAGES_IN_A_CHUNK
    part = 16 + paged.value_channels(value_size, c["bits"])
    parts = Buffer(FLOAT, call("min", tokens, _FEW_ROWS) * chunks * (heads * part))
    # Heads side by side are what the next product wants, so the usual transpose is then free.
    out, result = builder.new((1, tokens, heads, value_size))
    builder.call(
        "attend_pages",
        [out, parts],
        pages=pages,
        query=strided(builder, query),
        heads_per_key=heads // key_heads,
        causal=int(c["causal"]),
        window=c["window"],
        scale=float(c["scale"]),
        bias=bias or 0,
        distances=distances,
        parts=Pointer(parts),
        out=Pointer(out),
    )
    return result.arrange([0, 2, 1, 3])


RULES: dict[str, Rule] = {
    narrow.LINEAR: _narrow_linear,
    paged.STORE: _store_keys,
    paged.ATTEND: _attend_pages,
}
