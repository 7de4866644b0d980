"""Moving tokens between padded rows and one run of them all, for the graphs that `native.packing` makes."""

import torch

from intarsia.graph.sizes import Size, product, quotient
from intarsia.native.ir.nests import positions
from intarsia.native.ir.steps import Pointer
from intarsia.native.ir.values import Apply, Number, Value
from intarsia.native.ops.context import Context, Rule, require
from intarsia.native.ops.lookups import gathered, indexed, selected


def _places(c: Context) -> list[Value]:
    """Where each row starts, and then each token's row and position."""
    b, (batches, length) = c.builder, c["mask"].shape
    (tokens,) = c.region.types[c.node.outputs[1]].shape
    made = [b.new((count,), torch.int64) for count in (batches + 1, tokens, tokens)]
    starts, rows, in_row = (buffer for buffer, _ in made)
    b.call(
        "place_tokens",
        [starts, rows, in_row],
        mask=b.stored(b.copy(c["mask"].to(torch.int64))).pointer,
        batches=batches,
        length=length,
        tokens=tokens,
        starts=Pointer(starts),
        rows=Pointer(rows),
        positions=Pointer(in_row),
    )
    return [value for _, value in made]


def _spread(c: Context, batch: Size, length: Size) -> Value:
    """The operand as [before, batch, between, length, after]."""
    before, between, after = c["extents"]
    return c.builder.reshape(c.builder.settle(c["self"]), (before, batch, between, length, after))


def _end_to_end(c: Context) -> Value:
    tokens = quotient(product(c["self"].shape), product(c["extents"]))
    require(tokens is not None, "its operand has no tokens")
    return _spread(c, 1, tokens or 0)


def _tokens(c: Context) -> Value:
    b, padded = c.builder, _spread(c, c["batch"], c["length"])
    if c["below"] is not None:
        operands = padded.term, Number(c["below"], torch.int64)
        padded = b.copy(Value(padded.shape, Apply("checked({0}, {1}, 0, &bad)", operands, padded.dtype)))
    if c["batch"] == 1:
        return b.reshape(b.copy(selected(b, padded, 3, c["positions"])), c.result.shape)
    found = indexed(b, padded, [None, c["rows"], None, c["positions"]])
    return b.reshape(b.copy(found.arrange([1, 2, 0, 3])), c.result.shape)


def _first_tokens(c: Context) -> Value:
    b, starts = c.builder, c["starts"]
    found = selected(b, _end_to_end(c), 3, starts.narrow(0, 0, starts.shape[0] - 1))
    return b.reshape(b.copy(found.arrange([0, 3, 2, 4])), c.result.shape)


def _rows(c: Context) -> Value:
    b, (before, between, after), batch = c.builder, c["extents"], c["starts"].shape[0] - 1
    shape = before, batch, between, c["length"], after
    start, end = (
        c["starts"].narrow(0, at, batch).arrange([None, 0, None, None, None]).broadcast(shape).term
        for at in (0, 1)
    )
    operands = start, positions(shape, 3).term, end
    place = Value(shape, Apply("{0} + {1} < {2} ? {0} + {1} : 0", operands, torch.int64))
    tokens = _end_to_end(c)
    found = gathered(b, tokens.broadcast((before, batch, *tokens.shape[2:])), 3, place)
    padded = Value(shape, Apply("{0} + {1} < {2} ? {3} : 0", (*operands, found.term), found.dtype))
    return b.reshape(b.copy(padded), c.result.shape)


RULES: dict[str, Rule] = {
    "packed.places": _places,
    "packed.tokens": _tokens,
    "packed.first_tokens": _first_tokens,
    "packed.rows": _rows,
}
