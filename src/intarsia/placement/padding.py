"""Finding out, by trying it, whether a model's answers depend on its padding."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim

from intarsia.contracts.judge import Judge
from intarsia.errors import InputError, NotCoveredError
from intarsia.graph.capture import Capture
from intarsia.graph.dimensions import resize
from intarsia.graph.entry import Entry, solve_sizes
from intarsia.graph.index_checks import checked_indices
from intarsia.graph.interpreter import Interpreter
from intarsia.graph.reference import Tensors, repeatable, try_call
from intarsia.graph.signature import Signature
from intarsia.graph.sizes import evaluate, symbols_in
from intarsia.graph.structure import flatten
from intarsia.placement.job import Job
from intarsia.placement.verification.accuracy import Accuracy
from intarsia.runtime.buckets import Bucketed
from intarsia.runtime.padding import PaddingSkipper, row_lengths

_ROWS = 3
_ROUNDING = 5e-5
_MOST_SAMPLES = 2
_MOST_FLOPS_A_ROW, _SHORTEST_CUT = 5e11, 32


def with_room_to_skip(job: Job) -> Job:
    """A pooling model with padded samples also gets the smaller shapes that skipping needs."""
    example = job.calls[0]
    if job.dynamic_shapes is not None or job.device.type != "cpu":
        return job
    for name in example:
        masks: list[Any] = [call.get(name) for call in job.calls]
        if not all(map(_is_mask, masks)) or all(mask[:, -1].all() for mask in masks):
            continue
        results: Tensors = []
        flatten(try_call(job.model, Signature.of(job.model), example), results, opaque=True)
        if any(result.shape[:2] == masks[0].shape for result in results):
            continue
        most = [max(mask.shape[axis] for mask in masks) for axis in (0, 1)]
        free = {axis: Dim(("batch", "length")[axis], max=size) for axis, size in enumerate(most) if size > 1}
        shapes, shape = {}, masks[0].shape
        for key, x in example.items():
            if isinstance(x, torch.Tensor):
                shapes[key] = {a: dim for a, dim in free.items() if x.shape[: a + 1] == shape[: a + 1]}
        return replace(job, dynamic_shapes=shapes, shapes_are_guessed=True)
    return job


def find_padding_mask(capture: Capture, accuracy: Accuracy) -> int | None:
    """The input that marks the tokens, if each row's answer is the same alone and without its padding."""
    entry = capture.entry
    if entry.writes or entry.state:
        return None
    is_on_cpu = entry.graph.device.type == "cpu"
    change = _change if is_on_cpu else _change_in_buckets
    for index in range(len(entry.input_types)):
        if all(_is_mask(sample[index]) for sample in capture.samples) and _has_rows(capture, index):
            trials = _padded(capture, index)
            if trials and not is_on_cpu:
                # Buckets also lengthen a row that has no token.
                trials.append([x.clone() for x in trials[0]])
                trials[-1][index][0] = 0
            errors = (change(capture, index, inputs) for inputs in trials)
            if trials and all(error <= _ROUNDING and accuracy.allows(2 * error) for error in errors):
                return index
    return None


def padding_notes(entry: Entry) -> list[str]:
    if entry.padding_mask is None or entry.graph.device.type != "cpu":
        return []
    if any(PaddingSkipper(entry, Interpreter(entry.graph)).outputs_by_token):
        return ["Padding has outputs of its own, so it is skipped only by `encode` and `intarsia run`."]
    mask = entry.signature.labels[entry.padding_mask]
    return [f"Calls skip the padding where {mask} ends in zeros. The plan was timed without skipping."]


def _is_mask(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.dim() != 2 or not value.numel():
        return False
    return bool(((value == 0) | (value == 1)).all() and value.any(1).all())


def _has_rows(capture: Capture, mask: int) -> bool:
    """Whether every input and output is [batch, ...] or [batch, length, ...], with a length that varies."""
    graph = capture.entry.graph
    batch, length = capture.entry.input_types[mask].shape
    free = symbols_in(batch) | symbols_in(length)
    for name in (*graph.inputs, *graph.outputs):
        shape = graph.types[name].shape if name in graph.types else ()
        rest = shape[2:] if shape[:2] == (batch, length) else shape[1:]
        if shape[:1] != (batch,) or any(free & symbols_in(size) for size in rest):
            return False
    return not isinstance(length, int) and batch != length


def _padded(capture: Capture, mask: int) -> list[Tensors]:
    """Samples with padding, and two whose masks hide real tokens, from another place in each row."""
    entry, longest = capture.entry, max(capture.samples, key=lambda sample: sample[mask].shape[1])
    longest = _affordable(entry, longest, mask)
    batch, length = entry.input_types[mask].shape[0], longest[mask].shape[1]
    highs = [entry.graph.ranges[symbol].high or _ROWS for symbol in symbols_in(batch)]
    rows = batch if isinstance(batch, int) else min(_ROWS, *highs)
    made = [[resize(x, [rows]).clone() for x in longest] for _ in range(2)]
    for row in range(rows):
        made[0][mask][row, max(1, length * (row + 1) // (rows + 1)) :] = 0
        # In a long row, real tokens can drown what the padding adds, as in a maximum.
        made[1][mask][row, row + 1 :] = 0
    given = [sample for sample in capture.samples if not sample[mask][:, -1].all()]
    return [*made, *given[:_MOST_SAMPLES]] if length > _ROWS else []


def _affordable(entry: Entry, sample: Tensors, mask: int) -> Tensors:
    """Only its start, if the model has billions of weights."""
    (rows, length), graph = sample[mask].shape, entry.graph
    flops = evaluate(sum(map(graph.flops, graph.nodes)), solve_sizes(entry.input_types, sample)) / rows
    kept = max(int(length * _MOST_FLOPS_A_ROW / max(flops, _MOST_FLOPS_A_ROW)), _SHORTEST_CUT)
    cut = [x[:, :kept] if x.shape[:2] == (rows, length) else x for x in sample]
    try:
        entry.sizes_for(entry.as_given(cut))
    except NotCoveredError:
        return sample
    return cut if _is_mask(cut[mask]) else sample


def _change_in_buckets(capture: Capture, mask: int, inputs: Tensors) -> float:
    """The error that more padding causes. An artifact may come to a CPU, so skipping must be harmless too."""
    entry = replace(capture.entry, padding_mask=mask)
    # There must be room to add some.
    width = entry.input_types[mask].shape[1]
    shorter = [
        x[:, :-1].contiguous() if x.shape[:2] == inputs[mask].shape and kind.shape[1] == width else x
        for x, kind in zip(inputs, entry.input_types, strict=True)
    ]
    try:
        with repeatable(entry.graph.device), checked_indices(entry.graph.device):
            expected = capture.reference.outputs(shorter)
            actual = Bucketed(entry, Interpreter(entry.graph)).padded_by(1, shorter)
            skipping = _change(capture, mask, inputs)
    except (InputError, RuntimeError, IndexError, ValueError):
        return math.inf
    return max(skipping, Judge([expected]).score(expected, actual).error)


def _change(capture: Capture, mask: int, inputs: Tensors) -> float:
    """The error that skipping alone causes."""
    entry = replace(capture.entry, padding_mask=mask)
    skipper, lengths = PaddingSkipper(entry, Interpreter(entry.graph)), row_lengths(inputs[mask])
    shortest = max([1, *(entry.graph.ranges[s].low for s in symbols_in(entry.input_types[mask].shape[1]))])
    groups = [
        ([row for row, length in enumerate(lengths) if length == n], max(n, shortest)) for n in set(lengths)
    ]
    try:
        expected, actual = capture.reference.outputs(inputs), skipper.run(inputs, groups, checked=False)
    except (InputError, RuntimeError, IndexError, ValueError):
        return math.inf
    tokens = torch.arange(inputs[mask].shape[1]) < torch.tensor(lengths)[:, None]

    def seen(outputs: Sequence[torch.Tensor]) -> Tensors:
        return [y[tokens] if cut else y for y, cut in zip(outputs, skipper.outputs_by_token, strict=False)]

    return Judge([seen(expected)]).score(seen(expected), seen(actual)).error
