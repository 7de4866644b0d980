"""Attention, and rotary embeddings."""

import math

import torch

from intarsia.graph.precisions import INT8_ATTENTION
from intarsia.graph.sizes import Size, product, quotient
from intarsia.native import abi
from intarsia.native.codegen.builder import Builder
from intarsia.native.ir.nests import positions, spread_axis, varies
from intarsia.native.ir.steps import Argument, Fields, Format, Pointer
from intarsia.native.ir.values import BOOL, FLOAT, Apply, Buffer, Number, Shape, UnsupportedError, Value
from intarsia.native.memory import round_up
from intarsia.native.ops.context import Context, constant, named, require, tuned
from intarsia.native.ops.products import multiply, strided
from intarsia.native.targets import MAX_HEAD_SIZE

_FEW_QUERIES = 8
_CHANGES = {
    "scale": "{0} * {1}",
    "add": "{0} + {1} * {2}",
    "fill": "{2} ? {1} : {0}",
    "keep": "{2} ? {0} : {1}",
}
_NO_MATRIX: list[Argument] = [0] * len(abi.words("Strided"))
_NO_MASK: Fields = {"mask": 0, "spans": 0, "mask_batch": 0, "mask_head": 0}


def has_few_queries(queries: Size, is_causal: bool) -> bool:
    """Whether the kernel for decoding is used, which takes its keys and values in up to two parts."""
    return isinstance(queries, int) and queries <= _FEW_QUERIES and not is_causal


def is_head_size(size: Size) -> bool:
    return isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE


def _four_dimensions(value: Value) -> Value:
    return value.arrange([None] * (4 - len(value.shape)) + list(range(len(value.shape))))


def _heads(c: Context, name: str) -> list[Value]:
    """The parts of an operand as [batch, head, row, channel], with contiguous rows."""
    parts = []
    for part in c[name] if isinstance(c[name], list) else [c[name]]:
        require(part.dtype == FLOAT, f"it has no attention for {part.dtype}")
        require(len(part.shape) == len(c.result.shape) in (3, 4), "its attention takes 3 or 4 dimensions")
        parts.append(_four_dimensions(in_rows(c.builder, part)))
    return parts


def in_rows(builder: Builder, value: Value) -> Value:
    value = builder.settle(value)
    return value if builder.stored(value).strides[-1] == 1 else builder.copy(value)


def _without_repeats(value: Value) -> Value:
    """With size 1 wherever it only repeats."""
    for axis in range(len(value.shape)):
        value = value if varies(value.term, axis) else value.narrow(axis, 0, 1)
    return value


def _additive_mask(builder: Builder, mask: Value | None) -> Value | None:
    """The mask in fp32 and without repeats. None if it hides nothing."""
    if mask is None:
        return None
    require(mask.dtype in (BOOL, FLOAT), "its attention takes a bool or fp32 mask")
    if ("mask", mask) not in builder.shared:
        found = builder.settle(_without_repeats(_four_dimensions(mask)))
        if (known := constant(found)) is not None and (known == (mask.dtype == BOOL)).all():
            return None
        if mask.dtype == BOOL:
            found = builder.copy(Value(found.shape, Apply("{0} ? 0.0f : -INFINITY", (found.term,), FLOAT)))
        builder.shared["mask", mask] = found
    return builder.shared["mask", mask]


def _mask_panels(builder: Builder, mask: Value, queries: Size, keys: Size) -> Fields:
    """The mask as `attention` reads it: its panels, their spans, and its strides by batch and by head."""
    key = mask, queries, keys
    if key not in builder.shared:
        (batches, heads), width = mask.shape[:2], builder.target.panel
        found = builder.stored(mask.broadcast((batches, heads, queries, keys)))
        per_head = (queries + width - 1) // width
        count = batches * heads * per_head
        panels, spans = (
            Buffer(FLOAT, count * width * keys),
            Buffer(torch.int64, len(abi.words("Span")) * count),
        )
        builder.call(
            "mask_panels",
            [panels, spans],
            mask=found.struct,
            outers=batches,
            inners=heads,
            queries=queries,
            keys=keys,
            panels=Pointer(panels),
            spans=Pointer(spans),
        )
        builder.shared[key] = {
            "mask": Pointer(panels),
            "spans": Pointer(spans),
            "mask_batch": 0 if batches == 1 else heads * per_head,
            "mask_head": 0 if heads == 1 else per_head,
        }
    return builder.shared[key]


def _is_packed(c: Context) -> bool:
    """Whether its rows lie end to end, as `native.packing` has them."""
    return "starts" in c.node.arguments


def _memory(c: Context, key: Value, value: Value, queries: Size) -> list[Argument]:
    """The `Memory` struct, with the keys and values staged if the precision allows."""
    builder, (batches, heads, keys, _) = c.builder, key.shape
    key_size, value_size = builder.typical(key.shape[3]), builder.typical(value.shape[3])
    lanes, packing = builder.target.lanes, dict[str, Argument](starts=0, tokens=0)
    groups = batches * heads * ((keys + lanes - 1) // lanes)
    if _is_packed(c):
        starts = builder.stored(c["starts"])
        require(starts.strides == (1,), "its rows' starts must be a list")
        builder.require_positive(starts.shape[0])
        packing = {"starts": starts.pointer, "tokens": keys}
        batches = starts.shape[0] - 1
        groups, keys = (keys // lanes + batches) * heads, queries
    memory: Fields = {
        **packing,
        "key": strided(builder, key),
        "value": strided(builder, value),
        "batches": batches,
        "heads": heads,
        "queries": queries,
        "keys": keys,
        "key_size": key_size,
        "value_size": value_size,
    }
    for name in ("query", "key", "value"):
        memory[f"{name}_envelope"] = abi.struct("Envelope", **c.envelope(name)._asdict())
    if not (c.precision.rounds and builder.target.rounds_attention):
        return abi.struct("Memory", **memory, words=0, format=Format.FP32.value)
    # Each key has four words of notes, and room for itself and its values in int16.
    words = 4 + (round_up(key_size, 4) + round_up(value_size, lanes)) // 2
    staged = Buffer(torch.int32, groups * lanes * words)
    format = Format.INT8 if c.precision == INT8_ATTENTION else Format.INT16
    memory |= {"words": Pointer(staged), "format": format.value}
    return builder.call("stage_keys", [staged], **memory).arguments


def _group_size(query: Shape, keys: list[Value], values: list[Value]) -> Size:
    """How many query heads share a key head, once the shapes are known to fit."""
    (batches, heads, _, key_size), (_, key_heads, _, value_size) = query, values[0].shape
    fixed = is_head_size(key_size) and is_head_size(value_size)
    require(fixed, f"its attention takes heads of a fixed size up to {MAX_HEAD_SIZE}")
    for key, value in zip(keys, values, strict=True):
        rows = (batches, key_heads, key.shape[2])
        fits = key.shape == (*rows, key_size) and value.shape == (*rows, value_size)
        require(fits, "its attention doesn't broadcast batches")
    if (group := quotient(heads, key_heads)) is None:
        raise UnsupportedError("its key heads must divide the query heads")
    return group


def _attention(c: Context) -> Value:
    require(not c["dropout_p"], "it has no attention with dropout")
    (query,), keys, values = (_heads(c, name) for name in ("query", "key", "value"))
    scale = 1 / math.sqrt(c.builder.typical(query.shape[3]) or 1) if c["scale"] is None else float(c["scale"])
    result = _attend(c, query, keys, values, c["attn_mask"], scale, c["is_causal"])
    return result.arrange(range(4 - len(c.result.shape), 4))


def _spelled_attention(c: Context) -> Value:
    """What `graph.spelled_attention` finds. Layers that add up the same biases and masks share the sum."""
    b, changes, key = c.builder, c["changes"], _transposed(c.floats("key"))
    shapes = [c.result.shape, key.shape, *(shape for *_, shape in changes)]
    *batches, heads = max(shapes, key=len)[:-2]

    def by_head(value: Value) -> Value:
        return b.reshape(value, (product(batches), heads, *value.shape[-2:]))

    mask = nothing = Value((1,) * 4, Number(0.0, FLOAT))
    for kind, operand, number, shape in changes:
        operands = [_without_repeats(by_head(operand.broadcast(tuple(shape))))] if operand else []
        if mask is not nothing or kind not in ("scale", "add"):
            mask = b.formula(_CHANGES[kind], mask, number, *operands)
        elif operands:
            mask = operands[0] if number == 1 else b.formula("{0} * {1}", *operands, number)
    query, key, value = (in_rows(b, by_head(x)) for x in (c.floats("query"), key, c.floats("value")))
    added = None if mask is nothing else mask
    result = _attend(c, query, [key], [value], added, c["scale"], False, c["filled_below"])
    return b.reshape(result, c.result.shape)


def _attend(
    c: Context,
    query: Value,
    keys: list[Value],
    values: list[Value],
    mask: Value | None,
    scale: float,
    is_causal: bool,
    filled_below: float | None = None,
) -> Value:
    """Only attention that is spelled out has a `filled_below`."""
    builder = c.builder
    group, mask = _group_size(query.shape, keys, values), _additive_mask(builder, mask)
    (batches, heads, queries, key_size), value_size = query.shape, values[0].shape[3]
    scores = (batches, heads, queries, sum(key.shape[2] for key in keys))
    if _is_packed(c):
        is_one_run = batches == 1 and scores[3] == queries and not has_few_queries(queries, is_causal)
        require(is_one_run, "its rows don't lie end to end")
        scores = (1, heads, c["longest"], c["longest"])
    fits = mask is None or all(size in (1, full) for size, full in zip(mask.shape, scores, strict=True))
    require(fits, "its mask doesn't match its queries")
    # Heads side by side are what the next linear layer wants, so the usual transpose is then free.
    out, result = builder.new((batches, queries, heads, value_size))
    result = result.arrange([0, 2, 1, 3])
    common: Fields = {
        "query": strided(builder, query),
        "out": strided(builder, result),
        "heads_per_key": group,
        "scale": scale,
    }
    if has_few_queries(queries, is_causal):
        parts = [
            abi.struct("KeyPart", key=strided(builder, k), value=strided(builder, v), keys=k.shape[2])
            for k, v in zip(keys, values, strict=True)
        ]
        first, second, *_ = *parts, [0] * len(abi.words("KeyPart"))
        added = strided(builder, mask.broadcast(scores)) if mask else _NO_MATRIX
        builder.call(
            "attend_few",
            [out],
            parts=[*first, *second],
            mask=added,
            batches=batches,
            heads=heads,
            queries=queries,
            key_size=key_size,
            value_size=value_size,
            **common,
        )
    else:
        panels = _mask_panels(builder, mask, *scores[2:]) if mask else _NO_MASK
        memory = _memory(c, keys[0], values[0], scores[2])
        common |= {
            "causal": int(is_causal),
            "filled_below": -math.inf if filled_below is None else filled_below,
            "if_all_hidden": 0.0 if filled_below is None else math.nan,
        }
        builder.call("attention", [out], memory=memory, **common, **panels)
    return result


def _transposed(value: Value) -> Value:
    rank = len(value.shape)
    return value.arrange([*range(rank - 2), rank - 1, rank - 2])


def _attention_nests(c: Context) -> Value:
    b, query, key, values, mask = c.builder, c.floats("query"), c["key"], c["value"], c["attn_mask"]
    require(not c["dropout_p"], "it has no dropout")
    if c["enable_gqa"]:
        shared = query.shape[-3] // key.shape[-3]
        key, values = (
            b.reshape(
                spread_axis(b.settle(heads), len(heads.shape) - 3, 0, (heads.shape[-3], 1), (shared, 0)),
                (*heads.shape[:-3], query.shape[-3], *heads.shape[-2:]),
            )
            for heads in (key, values)
        )
    scale = b.formula("1 / sqrtf({0})", query.shape[-1]) if c["scale"] is None else c["scale"]
    scores = b.formula("{0} * {1}", multiply(b, query, _transposed(key)), scale)
    last = len(scores.shape) - 1
    if c["is_causal"]:
        later = (positions(scores.shape, axis) for axis in (last, last - 1))
        scores = b.formula("(int32_t){1} > (int32_t){2} ? -INFINITY : {0}", scores, *later)
    if mask:
        scores = b.formula("{0} + ({1} ? 0 : -INFINITY)" if mask.dtype == BOOL else "{0} + {1}", scores, mask)
    # A row that is masked whole gives zeros.
    top = b.formula("{0} == -INFINITY ? 0 : {0}", b.fold("max", scores := b.store(scores), [last]))
    odds = b.store(b.formula("exponential({0} - {1})", scores, top))
    share = b.formula("{0} == 0 ? 0 : 1 / {0}", b.fold("sum", odds, [last]))
    return b.formula("{0} * {1}", multiply(b, odds, values), share)


def _rotate(c: Context) -> Value:
    """x * cos + cat(-second half, first half) * sin, with no pass for the `cat`."""
    x, cos, sin = (c.builder.settle(c.floats(name)).broadcast(c.result.shape) for name in ("x", "cos", "sin"))
    result, axis, half = c.builder.new_like(x, x.shape), len(x.shape) - 1, x.shape[-1] // 2
    for this, other, sign in ((0, half, "-"), (half, 0, "+")):
        reads = (
            v.narrow(axis, start, half).term for v, start in ((x, this), (cos, this), (x, other), (sin, this))
        )
        destination = result.narrow(axis, this, half)
        formula = Apply(f"{{0}} * {{1}} {sign} {{2}} * {{3}}", tuple(reads), FLOAT)
        c.builder.write(Value(destination.shape, formula), destination)
    return result


RULES = {
    **named({"scaled_dot_product_attention": tuned(_attention, _attention_nests)}),
    "fused.attention": _spelled_attention,
    "fused.rotary": _rotate,
}
