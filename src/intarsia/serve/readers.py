"""An encoder's way from texts to rows of tokens, and from a batch of rows to one raw vector each."""

import itertools
import math
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from intarsia.api.runner import Runner
from intarsia.errors import InputError, suggest
from intarsia.hf.plain_processor import PlainProcessor
from intarsia.http.refusals import Refusal, invalid
from intarsia.inputs.arrays import Arrays, widened
from intarsia.inputs.items import Item
from intarsia.serve.lanes import CHARACTERS_A_TOKEN
from intarsia.standalone.model_text import Text

if TYPE_CHECKING:
    from intarsia.hf.processor import Processor

Content: TypeAlias = str | tuple[str, str] | list[int]
Side: TypeAlias = Literal["left", "right"]
# For a model that states no limit, whose attention would otherwise take any memory.
_MOST_TOKENS = 2**13


@dataclass(slots=True)
class Row:
    """It has what `Tokenizer.arrays` reads of an encoding."""

    ids: np.ndarray
    type_ids: np.ndarray | int = 0
    prompt_length: int = 0
    was_cut: bool = False
    item: Item | None = None
    attention_mask = 1

    def __len__(self) -> int:
        return len(self.ids)


class Reader(ABC):
    """A row has at most `limit` tokens. Unless it `pads`, only rows of one length run together."""

    limit: int
    pads: bool
    is_quick = False
    pooling = "unknown"

    def __init__(self, runner: Runner) -> None:
        self._runner, self.most_rows = runner, runner.batching.most_rows or math.inf

    @abstractmethod
    def row(self, content: Content, cut: Side | None = None, prompt_name: str | None = None) -> Row:
        """Refuses what is too long, unless it may be `cut`."""

    @abstractmethod
    def run(self, rows: Sequence[Row]) -> np.ndarray:
        """Embeddings before their last norm, or scores before their activation."""

    def windows(self, query: str, document: str, most_tokens: int | None, most_windows: int) -> list[Row]:
        """The query with each part of the document. The last `was_cut` if something is left out."""
        if most_tokens:
            raise invalid("max_tokens_per_doc", "This model's texts can't be cut to a given length.")
        return [self.row((query, document), "right")]

    def _call(self, inputs: Arrays) -> Arrays:
        keywords = self._runner.batching.keywords
        return self._runner.run({name: x for name, x in inputs.items() if name in keywords}, self.pads)

    def _too_long(self, what: str) -> Refusal:
        message = f"has {what}, and the model takes {self.limit:,} tokens"
        return invalid(None, message, "context_length_exceeded")

    def _shortened(self, content: str | tuple[str, str], cut: Side | None) -> Any:
        if not isinstance(content, str):
            return tuple(self._shortened(text, cut) for text in content)
        if len(content) > (most := CHARACTERS_A_TOKEN * self.limit) and not cut:
            raise self._too_long(f"{len(content):,} characters")
        return content[-most:] if cut == "left" else content[:most]


def reader_for(runner: Runner) -> Reader:
    from intarsia.api.cached_runner import CachedRunner

    if isinstance(runner, CachedRunner):
        return PlainReader(runner, runner.processor.text)
    from intarsia.api.module_runner import ModuleRunner
    from intarsia.api.standalone import text_of

    assert isinstance(runner, ModuleRunner)
    assert runner.processor is not None
    if not (files := text_of(runner)).is_whole:
        return LibraryReader(runner, runner.processor)
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.files.items():
            Path(folder, name).write_bytes(content)
        return PlainReader(runner, Text(Path(folder)))


class PlainReader(Reader):
    """On the files that an export has, which were checked against the model's own libraries."""

    is_quick = True

    def __init__(self, runner: Runner, text: Text) -> None:
        super().__init__(runner)
        self._text, self._settings, head = text, text.tokenizer.settings, text.settings["head"]
        if head is None and not runner.settings["class_name"].endswith("ForSequenceClassification"):
            raise InputError(text.settings["refusal"])
        self.pads = PlainProcessor(text, runner.settings).pads
        self.limit = (self._settings["truncation"] or {}).get("max_length", _MOST_TOKENS)
        prompts = {None: text.settings["prompt"], **text.settings["prompts"]}
        self._prompts = {
            name: (x, text.tokenizer.length_as_prompt(x) if x else 0) for name, x in prompts.items()
        }
        for module in head["modules"] if head else ():
            if module["kind"].endswith("Pooling"):
                self.pooling = "+".join(np.atleast_1d(module["config"].get("pooling_mode", "splade")))
        # Rows are cut here, so that threads share a tokenizer whose settings never change.
        self._backend = text.tokenizer.backend
        self._backend.no_truncation()
        self._vocabulary = self._backend.get_vocab_size()

    def row(self, content: Content, cut: Side | None = None, prompt_name: str | None = None) -> Row:
        if isinstance(content, list):
            row, owners = self._of_ids(content, prompt_name)
        else:
            row, owners = self._of_text(self._shortened(content, cut), prompt_name)
        if not len(row):
            raise invalid(None, "has no tokens", "empty_input")
        if len(row) <= self.limit:
            return row
        if not cut:
            raise self._too_long(f"{len(row):,} tokens")
        first, second = (np.flatnonzero(np.equal(owners(), number)) for number in (0, 1))
        # A prompt stays, whichever end goes.
        first = first[first >= min(row.prompt_length, self.limit // 2)]
        counts = _shares(len(first), len(second), self.limit - (len(row) - len(first) - len(second)))
        parts = zip((first, second), counts, strict=True)
        gone = np.concatenate([x[count:] if cut == "right" else x[: len(x) - count] for x, count in parts])
        return _kept(row, np.delete(np.arange(len(row)), gone), True)

    def windows(self, query: str, document: str, most_tokens: int | None, most_windows: int) -> list[Row]:
        longest = CHARACTERS_A_TOKEN * self.limit
        row, owners = self._of_text(read := (query[:longest], document[: longest * most_windows]), None)
        first, second = (np.flatnonzero(np.equal(owners(), number)) for number in (0, 1))
        room, wanted = self.limit - (len(row) - len(first) - len(second)), len(second[:most_tokens])
        asked = min(len(first), max(room // 2, room - wanted))
        width = max(room - asked, 1)
        end = min(wanted, width * most_windows)
        was_cut = asked < len(first) or end < len(second) or read != (query, document)
        frame = np.delete(np.arange(len(row)), np.concatenate([first[asked:], second]))
        before, after = np.split(frame, np.searchsorted(frame, second[:1]) if len(second) else [len(frame)])
        parts = (second[start : min(start + width, end)] for start in range(0, end or 1, width))
        return [_kept(row, np.concatenate([before, part, after]), was_cut) for part in parts]

    def run(self, rows: Sequence[Row]) -> np.ndarray:
        outputs = self._call(inputs := self._text.tokenizer.arrays(rows))
        if self._text.settings["head"] is None:
            return widened(outputs["logits"])
        return self._text.pool(inputs, outputs, np.array([[row.prompt_length] for row in rows]), raw=True)

    def _of_text(self, content: str | tuple[str, str], prompt_name: str | None) -> tuple[Row, Any]:
        """With a function that gives each token's text: 0, 1, or None for a special token."""
        if prompt_name not in self._prompts:
            known = [name for name in self._prompts if name]
            hint = suggest(str(prompt_name)[:80], known) if known else "The model has none."
            raise invalid("prompt_name", f"There is no prompt named {prompt_name!r:.80}. {hint}")
        prompt, length = self._prompts[prompt_name]
        prompted, adds = self._text.prompted([content], prompt), self._settings["add_special_tokens"]
        (encoding,) = self._backend.encode_batch_fast(prompted, add_special_tokens=adds)
        row = Row(np.array(encoding.ids, np.int32), np.array(encoding.type_ids, np.int8), length)
        return row, lambda: np.array(encoding.sequence_ids)

    def _of_ids(self, ids: list[int], prompt_name: str | None) -> tuple[Row, Any]:
        """They are taken as they are."""
        if prompt_name is not None:
            raise invalid("prompt_name", "A prompt can't go before token ids. Send a text.")
        if ids and not 0 <= min(ids) <= max(ids) < self._vocabulary:
            raise invalid(None, f"has a token id outside 0 to {self._vocabulary - 1:,}")

        def owners() -> np.ndarray:
            ends = (at for at in (0, -1) if ids[at] in self._settings["special_ids"])
            (found := np.zeros(len(ids), int))[list(ends)] = -1
            return found

        return Row(np.array(ids, np.int32)), owners


class LibraryReader(Reader):
    """For what only the model's own libraries can do, such as a tokenizer in Python or a chat template."""

    def __init__(self, runner: Runner, processor: "Processor") -> None:
        super().__init__(runner)
        if processor.embedder:
            processor.embedder.make_raw()
        elif not runner.settings["class_name"].endswith("ForSequenceClassification"):
            raise InputError(f"a {runner.settings['class_name']} is no model of sentence-transformers")
        self._processor, self.pads = processor, runner.batching.ignores_padding and processor.pads
        self.limit = int(min(processor.most_tokens, runner.settings["max_length"] or _MOST_TOKENS))
        # The tokenizer's settings change with each call.
        self._turns = threading.Lock()

    def row(self, content: Content, cut: Side | None = None, prompt_name: str | None = None) -> Row:
        if (
            isinstance(content, list)
            or prompt_name
            or cut not in (None, self._processor.tokenizer.truncation_side)
        ):
            raise invalid("inputs", "This model takes no token ids, named prompts or other side to cut.")
        item = Item("the input", "text", self._shortened(content, cut))
        with self._turns:
            ids = self._processor.arrays([item])["input_ids"][0]
            was_cut = len(ids) >= self.limit and self._processor.is_cut(item)
        if len(ids) > self.limit or (was_cut and not cut):
            raise self._too_long("more tokens")
        return Row(ids, was_cut=was_cut, item=item)

    def run(self, rows: Sequence[Row]) -> np.ndarray:
        items, parts = [row.item for row in rows if row.item], []
        with self._turns:
            for _, alike in itertools.groupby(items, lambda item: type(item.content)):
                if self._processor.embeds:
                    parts.append(self._processor.embed(list(alike), self._call))
                else:
                    parts.append(self._call(self._processor.arrays(list(alike)))["logits"])
        return widened(np.concatenate(parts))


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The tokens that each text keeps, as with transformers' `longest_first`."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _kept(row: Row, places: np.ndarray, was_cut: bool) -> Row:
    types = row.type_ids if isinstance(row.type_ids, int) else row.type_ids[places]
    return Row(row.ids[places], types, row.prompt_length, was_cut)
