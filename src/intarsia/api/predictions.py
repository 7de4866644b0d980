"""Running a model on users' inputs, from the processor to the labels. It works on arrays, with no torch."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from intarsia import progress
from intarsia.api.runner import Runner
from intarsia.errors import IndexRangeError, InputError, IntarsiaError, summarize
from intarsia.hf.answers import find_answer
from intarsia.hf.base_processor import SCENE_TASKS, BaseProcessor, lacks_processor
from intarsia.hf.readout import read_out, read_scores
from intarsia.inputs.arrays import Arrays
from intarsia.inputs.items import Failure, Item

# As sentence-transformers' `encode`. Large pictures and sounds come fewer at a time.
_BATCH_ROWS, _BATCH_BYTES = 32, 8 * 2**20
# A window is what is read, sorted and run before its results go out in order.
_WINDOW_ITEMS, _WINDOW_BYTES = 2048, 32 * 2**20


@dataclass(frozen=True)
class Prediction:
    """`tensors` are the outputs that the item would have alone, as a batch of one.

    `other_shapes` are those of outputs that were not kept.
    """

    item: Item
    tensors: Arrays
    reading: dict[str, Any]
    was_cut: bool
    other_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


Outcome = Prediction | Failure


def predict(
    runner: Runner,
    items: Iterable[Item | Failure],
    truncate: bool = False,
    threshold: float | None = None,
) -> Iterator[Outcome]:
    """One outcome for each item, in order and in steady memory. Only `truncate` lets a sound be cut."""
    predictor, items = Predictor(runner, truncate, threshold), iter(items)
    meter = progress.Meter("inputs")
    while window := predictor.take_window(items):
        yield from predictor.run_window(window, meter)


@dataclass
class _Row:
    """An item in its window. It has no `call` of its own if it is to be encoded with its batch."""

    index: int
    item: Item
    call: Arrays | None = None
    was_cut: bool = False


class Predictor:
    """`threshold` is the score that a box or a segment needs."""

    def __init__(self, runner: Runner, truncate: bool = False, threshold: float | None = None) -> None:
        self._runner, self._truncate, self._threshold = runner, truncate, threshold
        self._batching = runner.batching
        self._most_rows = min(_BATCH_ROWS, runner.batching.most_rows or _BATCH_ROWS)
        # The mean size of the last window's items, and the bytes that running each took up.
        self._usual_size, self._usual_bytes = 1.0, math.inf

    def take_window(self, items: Iterator[Item | Failure]) -> list[Item | Failure]:
        window: list[Item | Failure] = []
        held = 0.0
        for item in items:
            window.append(item)
            held += (size := _size(item)) + self._usual_bytes * max(1, size / self._usual_size)
            if held >= _WINDOW_BYTES or len(window) == _WINDOW_ITEMS:
                break
        return window

    def run_window(self, window: Sequence[Item | Failure], meter: progress.Meter) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        alike: dict[Hashable, list[_Row]] = defaultdict(list)
        for index, item in enumerate(window):
            if isinstance(item, Failure):
                outcomes[index] = item
                continue
            try:
                alike[self._prepare(row := _Row(index, item))].append(row)
            except Exception as error:
                outcomes[index] = failure_of(item, error)
        meter.add(len(outcomes))
        held = 0
        for rows in alike.values():
            rows.sort(key=lambda row: -_size(row.item))
            count = max(1, min(self._most_rows, _BATCH_BYTES // max(1, _bytes_in(rows[0].call))))
            for batch in (rows[start : start + count] for start in range(0, len(rows), count)):
                for row, outcome in zip(batch, self._run_or_halve(batch), strict=True):
                    outcomes[row.index] = outcome
                    held += _bytes_in(row.call) + _bytes_in(getattr(outcome, "tensors", None))
                meter.add(len(batch))
        if ran := [row.item for rows in alike.values() for row in rows if held]:
            self._usual_size, self._usual_bytes = max(1, sum(map(_size, ran)) / len(ran)), held / len(ran)
        return [outcomes[index] for index in range(len(window))]

    def _prepare(self, row: _Row) -> Hashable:
        """What the rows of a batch have in common. Rows are padded only if that is known to be harmless."""
        item = row.item
        if item.modality == "tensors":
            return row.index
        if (processor := self._runner.processor) is None:
            raise lacks_processor(item)
        if item.modality == "text" and self._batching.ignores_padding and processor.pads:
            return isinstance(item.content, tuple)
        row.call = self._taken(processor.arrays([item]))
        if self._batching.has_state:
            return row.index
        if item.modality == "audio":
            row.was_cut = _is_sound_cut(item, processor, self._truncate)
        return type(item.content), *((name, x.shape) for name, x in row.call.items())

    def _run_or_halve(self, rows: Sequence[_Row]) -> list[Outcome]:
        """A batch that fails is halved until the fault lies with one row."""
        try:
            return list(self._run(rows))
        except Exception as error:
            failure = failure_of(rows[0].item, error)
        if not (half := len(rows) // 2):
            return [failure]
        return self._run_or_halve(rows[:half]) + self._run_or_halve(rows[half:])

    def _run(self, rows: Sequence[_Row]) -> Iterator[Prediction]:
        items, is_padded = [row.item for row in rows], rows[0].call is None
        if items[0].modality == "tensors":
            yield Prediction(items[0], self._runner.run_tensors(items[0]), {}, False)
            return
        processor = self._runner.processor
        assert processor is not None
        if processor.embeds:
            calls: list[Arrays] = []

            def model(inputs: Arrays) -> Arrays:
                calls.append(inputs)
                return self._call(inputs, is_padded)

            for row, embedding in zip(rows, processor.embed(items, model)[:, None], strict=True):
                was_cut = row.was_cut or _is_text_cut(row.item, processor, calls[0])
                if processor.takes_pairs:
                    reading = read_scores(embedding[0], self._runner.config)
                    yield Prediction(row.item, {"scores": embedding}, reading, was_cut)
                else:
                    yield Prediction(row.item, {"embedding": embedding}, {}, was_cut)
        else:
            call = processor.arrays(items) if is_padded else _joined(rows)
            outputs = self._call(call, is_padded)
            for row, (inputs, tensors) in zip(rows, self._apart(call, outputs, rows), strict=True):
                was_cut = row.was_cut or _is_text_cut(row.item, processor, inputs)
                yield self._read(processor, Prediction(row.item, tensors, {}, was_cut), inputs)

    def _read(self, processor: BaseProcessor, raw: Prediction, inputs: Arrays) -> Prediction:
        config, task = self._runner.config, processor.settings["class_name"]
        if self._runner.is_tower:
            return replace(raw, tensors={"embedding": raw.tensors["pooler_output"]})
        if processor.answers_questions:
            answer = find_answer(
                processor, raw.item.content, raw.tensors, partial(self._call, is_padded=False)
            )
            return replace(raw, reading=answer, was_cut=False)
        if raw.item.modality == "image" and task.endswith(SCENE_TASKS):
            from intarsia.hf.scenes import read_scene

            picture, least = raw.item.content, self._threshold
            reading, maps = read_scene(task, processor.encoder, config, picture, raw.tensors, least)
            return replace(raw, tensors=raw.tensors | maps, reading=reading)
        return replace(raw, reading=read_out(processor, config, inputs, raw.tensors))

    def _taken(self, inputs: Arrays) -> Arrays:
        """A processor may give more than the model takes."""
        return {name: x for name, x in inputs.items() if name in self._batching.keywords}

    def _call(self, inputs: Arrays, is_padded: bool) -> Arrays:
        if is_padded and not inputs["attention_mask"].any(1).all():
            raise InputError("A text has no tokens, and this model can't run on none. Give it some words.")
        return self._runner.run(self._taken(inputs), is_padded)

    def _apart(self, call: Arrays, outputs: Arrays, rows: Sequence[_Row]) -> Iterator[tuple[Arrays, Arrays]]:
        """Each row's inputs and outputs, without the padding."""
        if len(rows) == 1:
            yield call, outputs
        elif rows[0].call is not None:
            for at, row in enumerate(rows):
                yield row.call or {}, _row_of(outputs, at, 0, ())
        else:
            for at, end in enumerate(np.count_nonzero(call["attention_mask"], axis=1)):
                yield (
                    _row_of(call, at, end, self._batching.inputs_by_token),
                    _row_of(outputs, at, end, self._batching.outputs_by_token),
                )


def failure_of(item: Item, error: Exception) -> Failure:
    """Raises the error again if no input is to blame for it."""
    if not isinstance(error, IntarsiaError):
        return Failure(item.label, f"The model fails on {item.name} with {summarize(error)}")
    if not isinstance(error, InputError | IndexRangeError):
        raise error
    return Failure(item.label, str(error) if item.name in str(error) else f"{item.name}: {error}")


def _size(item: Item | Failure) -> int:
    """About the bytes that it holds. Texts are sorted by it."""
    if isinstance(item, Failure) or item.modality == "text":
        return len(item.label)
    if item.modality == "image":
        return 4 * math.prod(item.content.size)
    if item.modality == "audio":
        return item.content.samples.nbytes
    return _bytes_in(item.content if isinstance(item.content, dict) else dict(enumerate(item.content)))


def _bytes_in(values: dict[Any, Any] | None) -> int:
    return sum(value.nbytes for value in (values or {}).values())


def _joined(rows: Sequence[_Row]) -> Arrays:
    calls = [row.call or {} for row in rows]
    return {name: np.concatenate([call[name] for call in calls]) for name in calls[0]}


def _row_of(batch: Arrays, at: int, length: int, by_token: Sequence[str]) -> Arrays:
    """What is cut is copied, so that the batch's padding isn't kept with it."""
    return {
        name: x[at : at + 1, :length].copy() if name in by_token else x[at : at + 1]
        for name, x in batch.items()
    }


def _is_text_cut(item: Item, processor: BaseProcessor, call: Arrays) -> bool:
    """Finding out takes another pass of the tokenizer, so only what reaches the limit is asked about."""
    return (
        item.modality == "text"
        and call["input_ids"].shape[1] >= processor.most_tokens
        and processor.is_cut(item)
    )


def _is_sound_cut(item: Item, processor: BaseProcessor, truncate: bool) -> bool:
    if (is_cut := processor.is_cut(item)) and not truncate:
        most = processor.most_samples
        part = f"first {most / processor.encoder.sampling_rate:g} s" if most else "start"
        raise InputError(
            f"{item.name} lasts {len(item.content.samples) / item.content.rate:g} s, and this model takes "
            f"only its {part}. Split the sound, or add --truncate to leave out the rest."
        )
    return is_cut
