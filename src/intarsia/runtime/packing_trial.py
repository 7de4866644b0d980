"""Whether a plan still gives its answers when it runs a padded batch with the tokens end to end."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from intarsia.backends.base import Compiled
from intarsia.contracts.judge import Judge
from intarsia.errors import NotCoveredError, warn_of_fallback
from intarsia.graph.entry import Entry
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.reference import repeatable
from intarsia.graph.sizes import symbols_in
from intarsia.runtime import spot_checks

Call = tuple[list[Tensor], dict[str, int]]

# The first row is then long enough for attention in integers, and the second too short.
_ROWS, _WIDTH = 3, 52
_IDS_BELOW = (64, 8, 0)
_ROUNDING = 5e-5
# Two draws of the same noise may differ this much, over the few values of a classifier.
_ROOM = 4


def padded_calls(entry: Entry) -> Iterator[Call]:
    """Made-up batches with padding, each with smaller ids, since the model may refuse some."""
    assert entry.padding_mask is not None
    if not (sizes := _sizes(entry)):
        return
    graph, (rows, width) = entry.graph, entry.input_types[entry.padding_mask].shape_at(sizes)
    lengths = torch.tensor([width - 1, 2, width // 2 + 1], device="cpu").repeat(rows)[:rows]
    stored = entry.spot_check.inputs[:1] if entry.spot_check else []
    for pattern in (*stored, *(_pattern(entry, below) for below in _IDS_BELOW)):
        inputs = spot_checks.repeated(graph, pattern, sizes)
        inputs[entry.padding_mask].copy_(torch.arange(width, device="cpu") < lengths[:, None])
        yield inputs, sizes


def _sizes(entry: Entry) -> dict[str, int] | None:
    """Of a small call that the graph takes, and that has room for padding."""
    assert entry.padding_mask is not None
    graph, mask = entry.graph, entry.input_types[entry.padding_mask]
    wanted = graph.typical_sizes
    for size, most in zip(mask.shape, (_ROWS, _WIDTH), strict=True):
        for name in symbols_in(size):
            wanted[name] = max(min(most, graph.ranges[name].high or most), graph.ranges[name].low)
    for sizes in (wanted, graph.typical_sizes):
        with contextlib.suppress(NotCoveredError):
            if mask.shape_at(sizes)[1] > 1:
                return entry.sizes_at([kind.shape_at(sizes) for kind in entry.input_types])
    return None


def _pattern(entry: Entry, below: int) -> Sequence[Tensor]:
    """For an entry that was stored with none."""
    fills = (entry.signature.fills.get(label, below) for label in entry.signature.labels)
    like = [
        torch.full((_ROWS * _WIDTH,), fill, dtype=kind.dtype, device="cpu")
        for fill, kind in zip(fills, entry.input_types, strict=True)
    ]
    return spot_checks.patterns_like(like)[0]


def packing_holds(entry: Entry, plain: Compiled, packed: Compiled) -> bool:
    """It warns if the two disagree."""
    for call in padded_calls(entry):
        try:
            usual = plain(*call)
        except spot_checks.REFUSALS:
            continue
        return _agrees(entry, call, usual, packed(*call))
    return False


def _agrees(entry: Entry, call: Call, usual: Sequence[Tensor], found: Sequence[Tensor]) -> bool:
    assert entry.padding_mask is not None
    graph = entry.graph
    is_token, width = call[0][entry.padding_mask] != 0, entry.input_types[entry.padding_mask].shape[1]
    by_token = [graph.types[name].shape[1:2] == (width,) for name in graph.outputs]

    def error_of(*both: Sequence[Tensor]) -> float:
        right, given = (
            [y[is_token] if cut else y for y, cut in zip(ys, by_token, strict=True)] for ys in both
        )
        return Judge([right]).score(right, given).error

    limit = max(_ROUNDING, entry.spot_check.limit if entry.spot_check else 0)
    if error_of(usual, found) <= limit:
        return True
    # Only now is it worth reading the original weights, to tell rounding from a fault.
    with repeatable(graph.device):
        expected = Interpreter(graph)(*call)
    if (error := error_of(expected, found)) <= max(limit, _ROOM * error_of(expected, usual)):
        return True
    warn_of_fallback(
        f"With the tokens of a batch end to end, the model errs by {error:.1e} on made-up inputs. "
        "So its padded batches run in groups of like length, which is slower."
    )
    return False
