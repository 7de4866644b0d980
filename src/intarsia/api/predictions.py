"""Running a loaded artifact on users' inputs, from the processor to the labels."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from intarsia import progress
from intarsia.errors import IndexRangeError, InputError, IntarsiaError, summarize
from intarsia.graph.entry import Entry
from intarsia.graph.signature import Call, Signature
from intarsia.graph.sizes import symbol
from intarsia.graph.structure import flatten
from intarsia.hf.answers import find_answer
from intarsia.hf.processor import Processor
from intarsia.hf.readout import read_out, read_scores
from intarsia.hf.scenes import SCENE_TASKS, read_scene
from intarsia.inputs.items import Failure, Item
from intarsia.runtime.module import OptimizedModule
from intarsia.runtime.padding import row_lengths
from intarsia.runtime.plan import WHOLE

if TYPE_CHECKING:
    from intarsia.hf.chat import Chat

# As sentence-transformers' `encode`. Large pictures and sounds come fewer at a time.
_BATCH_ROWS, _BATCH_BYTES = 32, 8 * 2**20
# A window is what is read, sorted and run before its results go out in order.
_WINDOW_ITEMS, _WINDOW_BYTES = 2048, 32 * 2**20


@dataclass(frozen=True)
class Prediction:
    """`tensors` are the outputs that the item would have alone, as a batch of one."""

    item: Item
    tensors: Mapping[str, torch.Tensor]
    reading: dict[str, Any]
    was_cut: bool


Outcome = Prediction | Failure


def predict(
    module: OptimizedModule,
    items: Iterable[Item | Failure],
    truncate: bool = False,
    threshold: float | None = None,
) -> Iterator[Outcome]:
    """One outcome for each item, in order and in steady memory. Only `truncate` lets a sound be cut."""
    predictor, items = Predictor(module, truncate, threshold), iter(items)
    meter = progress.Meter("inputs")
    while window := predictor.take_window(items):
        yield from predictor.run_window(window, meter)


def converse(
    module: OptimizedModule, items: Iterable[Item | Failure], chat: "Chat", only_answers: bool
) -> Iterator[Outcome]:
    """As `predict`, with a language model's answer to each text. Nothing is read ahead."""
    predictor = Predictor(module, truncate=False)
    meter = progress.Meter("inputs", is_shown=not only_answers)
    for item in items:
        if isinstance(item, Failure) or item.modality != "text":
            yield from predictor.run_window([item], meter)
            continue
        try:
            answer = chat.answer(predictor.processor, item)
        except InputError as error:
            yield failure_of(item, error)
            continue
        (outcome,) = (
            [Prediction(item, {}, {}, False)] if only_answers else predictor.run_window([item], meter)
        )
        yield (
            replace(outcome, reading=answer | outcome.reading) if isinstance(outcome, Prediction) else outcome
        )


@dataclass
class _Row:
    """An item in its window. It has no `call` of its own if it is to be encoded with its batch."""

    index: int
    item: Item
    call: Call | None = None
    was_cut: bool = False


class Predictor:
    """`threshold` is the score that a box or a segment needs. A `method` other than `forward` is a tower."""

    def __init__(
        self,
        module: OptimizedModule,
        truncate: bool = False,
        threshold: float | None = None,
        method: str = WHOLE,
    ) -> None:
        self._module, self._truncate, self._threshold, self._method = module, truncate, threshold, method
        self._entry = module._entry_points[method].entry
        self._most_rows = _most_rows(self._entry)
        self._ignoring_padding = module._allow_skipping()
        self._processor: Processor | None = None
        # The mean size of the last window's items, and the bytes that running each took up.
        self._usual_size, self._usual_bytes = 1.0, math.inf

    @property
    def processor(self) -> Processor | None:
        """Loaded only for an item that needs it."""
        if self._processor is None and (files := self._module._identity.processor_files):
            self._processor = Processor.from_files(files)
        return self._processor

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
            count = max(1, min(self._most_rows, _BATCH_BYTES // max(1, _bytes_in(rows[0].call or {}))))
            for batch in (rows[start : start + count] for start in range(0, len(rows), count)):
                for row, outcome in zip(batch, self._run_or_halve(batch), strict=True):
                    outcomes[row.index] = outcome
                    held += _bytes_in(row.call or {}) + _bytes_in(getattr(outcome, "tensors", {}))
                meter.add(len(batch))
        if ran := [row.item for rows in alike.values() for row in rows if held]:
            self._usual_size, self._usual_bytes = max(1, sum(map(_size, ran)) / len(ran)), held / len(ran)
        return [outcomes[index] for index in range(len(window))]

    def _prepare(self, row: _Row) -> Hashable:
        """What the rows of a batch have in common. Rows are padded only if that is known to be harmless."""
        item = row.item
        processor = None if item.modality == "tensors" else self.processor
        if processor and item.modality == "text" and self._entry.padding_mask is not None and processor.pads:
            return isinstance(item.content, tuple)
        row.call = call_for([item], processor, self._entry)
        if processor is None or self._entry.state:
            return row.index
        if item.modality == "audio":
            row.was_cut = _is_sound_cut(item, processor, self._truncate)
        return type(item.content), *((name, getattr(x, "shape", None)) for name, x in row.call.items())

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
        processor = None if items[0].modality == "tensors" else self.processor
        if processor is None:
            assert rows[0].call is not None
            yield Prediction(items[0], _named(self._call(rows[0].call, is_padded)), {}, False)
        elif processor.embedder:
            calls: list[Call] = []

            def model(**inputs: Any) -> Any:
                calls.append(_fitted(inputs, self._entry))
                return self._call(calls[-1], is_padded)

            embeddings = processor.embeddings(items, model).split(1)
            for row, embedding in zip(rows, embeddings, strict=True):
                was_cut = row.was_cut or _is_text_cut(row.item, processor, calls[0])
                if processor.takes_pairs:
                    reading = read_scores(embedding[0], self._module.config)
                    yield Prediction(row.item, {"scores": embedding}, reading, was_cut)
                else:
                    yield Prediction(row.item, {"embedding": embedding}, {}, was_cut)
        else:
            call = call_for(items, processor, self._entry) if is_padded else _joined(rows)
            outputs = _named(self._call(call, is_padded))
            for row, (inputs, tensors) in zip(rows, self._apart(call, outputs, rows), strict=True):
                was_cut = row.was_cut or _is_text_cut(row.item, processor, inputs)
                yield self._read(processor, Prediction(row.item, tensors, {}, was_cut), inputs)

    def _read(self, processor: Processor, raw: Prediction, inputs: Call) -> Prediction:
        config, task = getattr(self._module, "config", None), processor.settings["class_name"]
        if self._method != WHOLE:
            return replace(raw, tensors={"embedding": raw.tensors["pooler_output"]})
        if processor.answers_questions:

            def model(**window: Any) -> dict[str, torch.Tensor]:
                return _named(self._call(_fitted(window, self._entry), is_padded=False))

            limit = processor.settings["max_length"]
            answer = find_answer(processor.tokenizer, limit, raw.item.content, raw.tensors, model)
            return replace(raw, reading=answer, was_cut=False)
        if raw.item.modality == "image" and task.endswith(SCENE_TASKS):
            picture, least = raw.item.content, self._threshold
            reading, maps = read_scene(task, processor.encoder, config, picture, raw.tensors, least)
            return replace(raw, tensors={**raw.tensors, **maps}, reading=reading)
        return replace(raw, reading=read_out(processor, config, inputs, raw.tensors))

    def _call(self, call: Call, is_padded: bool) -> Any:
        if is_padded and not self._mask(call).any(1).all():
            raise InputError("A text has no tokens, and this model can't run on none. Give it some words.")
        args, kwargs = self._entry.signature.unname(call)
        with self._ignoring_padding() if is_padded else contextlib.nullcontext():
            return getattr(self._module, self._method)(*args, **kwargs)

    def _mask(self, call: Call) -> torch.Tensor:
        assert self._entry.padding_mask is not None
        return self._entry.signature.flatten(call)[self._entry.padding_mask]

    def _apart(
        self, call: Call, outputs: Mapping[str, torch.Tensor], rows: Sequence[_Row]
    ) -> Iterator[tuple[Call, Mapping[str, torch.Tensor]]]:
        """Each row's inputs and outputs, without the padding."""
        entry = self._entry
        if len(rows) == 1:
            yield call, outputs
        elif rows[0].call is not None:
            for at, row in enumerate(rows):
                yield row.call or {}, {name: y[at : at + 1] for name, y in outputs.items()}
        else:
            length = entry.input_types[entry.padding_mask or 0].shape[1]
            kinds = [*entry.input_types, *(entry.graph.types[name] for name in entry.graph.outputs)]
            by_token = [kind.shape[1:2] == (length,) for kind in kinds]
            inputs = dict(zip(entry.signature.labels, entry.signature.flatten(call), strict=True))
            for at, end in enumerate(row_lengths(self._mask(call))):
                cut = [
                    x[at : at + 1, :end].clone() if is_cut else x[at : at + 1]
                    for x, is_cut in zip((*inputs.values(), *outputs.values()), by_token, strict=True)
                ]
                yield (
                    dict(zip(inputs, cut, strict=False)),
                    dict(zip(outputs, cut[len(inputs) :], strict=True)),
                )


def failure_of(item: Item, error: Exception) -> Failure:
    """Raises the error again if no input is to blame for it."""
    if not isinstance(error, IntarsiaError):
        return Failure(item.label, f"The model fails on {item.name} with {summarize(error)}")
    if not isinstance(error, InputError | IndexRangeError):
        raise error
    return Failure(item.label, str(error) if item.name in str(error) else f"{item.name}: {error}")


def _most_rows(entry: Entry) -> int:
    """1, unless every input and output starts with the same size, which may vary."""
    kinds = [*entry.input_types, *(entry.graph.types.get(name) for name in entry.graph.outputs)]
    firsts = {kind.shape[0] if kind and kind.shape else 1 for kind in kinds}
    spans = [span for name, span in entry.graph.ranges.items() if firsts == {symbol(name)}]
    return min(_BATCH_ROWS, spans[0].high or _BATCH_ROWS) if spans else 1


def _size(item: Item | Failure) -> int:
    """About the bytes that it holds. Texts are sorted by it."""
    if isinstance(item, Failure) or item.modality == "text":
        return len(item.label)
    if item.modality == "image":
        return 4 * math.prod(item.content.size)
    if item.modality == "audio":
        return item.content.samples.nbytes
    return _bytes_in(item.content if isinstance(item.content, dict) else dict(enumerate(item.content)))


def _bytes_in(values: Mapping[Any, Any]) -> int:
    return sum(value.nbytes for value in values.values() if isinstance(value, torch.Tensor))


def _joined(rows: Sequence[_Row]) -> Call:
    calls = [row.call or {} for row in rows]
    return {
        name: torch.cat([call[name] for call in calls]) if isinstance(value, torch.Tensor) else value
        for name, value in calls[0].items()
    }


def _named(output: Any) -> dict[str, torch.Tensor]:
    flat: list[torch.Tensor] = []
    tree = flatten(output, flat)
    return {name: tensor.cpu() for name, tensor in zip(tree.names(), flat, strict=True)}


def _is_text_cut(item: Item, processor: Processor, call: Call) -> bool:
    """Finding out takes another pass of the tokenizer, so only what reaches the limit is asked about."""
    return (
        item.modality == "text"
        and call["input_ids"].shape[1] >= processor.most_tokens
        and processor.is_cut(item)
    )


def _is_sound_cut(item: Item, processor: Processor, truncate: bool) -> bool:
    if (is_cut := processor.is_cut(item)) and not truncate:
        most = processor.most_samples
        part = f"first {most / processor.encoder.sampling_rate:g} s" if most else "start"
        raise InputError(
            f"{item.name} lasts {len(item.content.samples) / item.content.rate:g} s, and this model takes "
            f"only its {part}. Split the sound, or add --truncate to leave out the rest."
        )
    return is_cut


def call_for(items: Sequence[Item], processor: Processor | None, entry: Entry) -> Call:
    given = inputs_for(items, processor, entry.signature)
    named = given if isinstance(given, dict) else dict(zip(entry.signature.labels, given, strict=False))
    return _constants(entry) | _placed(named, entry)


def _fitted(inputs: Mapping[str, Any], entry: Entry) -> Call:
    """The call for what a library passes to its model, which may be more than that takes."""
    names = {*entry.signature.arguments, *(parameter.name for parameter in entry.signature.parameters)}
    tensors = {name: x for name, x in inputs.items() if name in names and isinstance(x, torch.Tensor)}
    return _constants(entry) | _placed(tensors, entry)


def _constants(entry: Entry) -> Call:
    return {
        name: tree.constant for name, tree in entry.signature.arguments.items() if tree.kind == "constant"
    }


def _placed(tensors: Mapping[str, torch.Tensor], entry: Entry) -> Call:
    dtypes = dict(zip(entry.signature.labels, entry.input_dtypes, strict=True))
    return {name: _fit(x, dtypes.get(name)).to(entry.graph.device) for name, x in tensors.items()}


def inputs_for(items: Sequence[Item], processor: Processor | None, signature: Signature) -> Any:
    """The model's arguments for a batch of items, or for one tensor file: a tuple, or a dict."""
    names, first = {parameter.name for parameter in signature.parameters}, items[0]
    if first.modality == "tensors":
        # A file's only tensor is the model's input, whatever it is called.
        unnamed = (
            isinstance(first.content, dict) and len(first.content) == 1 and names.isdisjoint(first.content)
        )
        return tuple(first.content.values()) if unnamed else first.content
    if processor is None:
        raise InputError(
            f"{first.name} is {first.modality}, but this model has no tokenizer or processor. "
            "Give a tensor file: .npy, .npz, .safetensors or .pt."
        )
    names.update(signature.arguments)
    return {name: tensor for name, tensor in processor.encode(items).items() if name in names}


def _fit(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """NumPy's floats are fp64 and a processor's are fp32, whatever the model's are."""
    if dtype is None or dtype.is_floating_point != tensor.is_floating_point():
        return tensor
    return tensor.to(dtype) if dtype.is_floating_point or dtype == torch.int64 else tensor
