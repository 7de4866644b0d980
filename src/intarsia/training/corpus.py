"""Records as tokens, kept on disk, and the batches that each step takes from them."""

import array
import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from intarsia import files
from intarsia.errors import InputError, summarize
from intarsia.training.batches import IGNORED
from intarsia.training.records import Chat, Pair, Text, read_records
from intarsia.units import plural

Tokens = tuple[list[int], list[int]]
"""Ids, and their labels."""
PACKED_LENGTH = 512


class Corpus:
    """With a `length`, examples are cut to it, and text is packed into full ones.

    With none, each record stays whole, and an example must fit the model's `context`.
    """

    def __init__(
        self, path: Path, tokenizer: Any, length: int | None, vocabulary: int, context: int | None = None
    ) -> None:
        self._tokenizer, self._length, self._context = tokenizer, length, context or sys.maxsize
        self._file = tempfile.TemporaryFile(dir=files.cache_folder("scratch"))  # noqa: SIM115
        self._ends = array.array("q", [0])
        self.longest = self._cut = 0
        dropped, digest = 0, hashlib.sha256()
        for ids, labels in self._examples(path):
            if all(label == IGNORED for label in labels[1:]):
                dropped += len(ids) > 1
                continue
            if max(ids) >= vocabulary:
                raise InputError(f"The tokenizer gives the id {max(ids)}, which the model lacks.")
            digest.update(raw := np.array([ids, labels], np.int32).tobytes())
            try:
                self._ends.append(self._ends[-1] + self._file.write(raw))
                self._file.flush()
            except OSError as error:
                raise files.disk_error(f"Can't keep the tokens in {files.cache_root()}", error) from error
            self.longest = max(self.longest, len(ids))
        del self._tokenizer
        if not len(self):
            hint = f" Each example needs an answer{' within --length tokens' if self._cut else ''}."
            raise InputError(f"{path} has nothing to learn from.{hint if dropped else ''}")
        self.fingerprint = digest.hexdigest()[:32]
        self.notes: list[str] = []
        if self._cut:
            self.notes.append(f"Cut {plural(self._cut, 'example')} of {path} to {length} tokens.")
        if dropped:
            self.notes.append(f"Left out {plural(dropped, 'example')} of {path} with no answer to learn.")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def close(self) -> None:
        self._file.close()

    def batch(self, indices: Sequence[int]) -> dict[str, torch.Tensor]:
        """Padded on the right, where no real token sees it, so it needs no attention mask."""
        spans = [(self._ends[index], self._ends[index + 1]) for index in indices]
        raws = [bytearray(os.pread(self._file.fileno(), end - start, start)) for start, end in spans]
        rows = [torch.frombuffer(raw, dtype=torch.int32).view(2, -1).long() for raw in raws]
        pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        labels = pad([labels for _, labels in rows], padding_value=IGNORED)
        return {"input_ids": pad([ids for ids, _ in rows]), "labels": labels}

    def _examples(self, path: Path) -> Iterator[Tokens]:
        stream: list[int] = []
        size = self._length or min(PACKED_LENGTH, self._context)
        for place, record in read_records(path):
            if not isinstance(record, Text):
                ids, labels = self._pair(record) if isinstance(record, Pair) else self._chat(record, place)
                yield self._fitted(ids, labels, place)
                continue
            ids = self._text(record)
            if self._length or record.is_passage or len(ids) > self._context:
                stream += ids
                whole = len(stream) - len(stream) % size
                for start in range(0, whole, size):
                    yield (block := stream[start : start + size]), block
                del stream[:whole]
                continue
            if len(stream) + len(ids) > size:
                yield stream, stream
                stream = []
            if len(ids) > size:
                yield ids, ids
            else:
                stream += ids
        yield stream, stream

    def _fitted(self, ids: list[int], labels: list[int], place: str) -> Tokens:
        if self._length:
            self._cut += len(ids) > self._length
        elif len(ids) > self._context:
            raise InputError(
                f"{place} is {len(ids):,} tokens long, and the model takes {self._context:,}. Shorten it, or "
                f"give --length {self._context} to cut such examples, which may lose their answers."
            )
        return ids[: self._length], labels[: self._length]

    def _text(self, record: Text) -> list[int]:
        if not record.text.strip():
            return []
        ids = self._tokenizer(record.text, add_special_tokens=record.starts, verbose=False).input_ids
        return self._ended(ids) if record.ends else ids

    def _ended(self, ids: list[int]) -> list[int]:
        end = self._tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def _pair(self, record: Pair) -> Tokens:
        text = record.prompt + record.completion
        ids, labels = self._labelled(text, [(len(record.prompt), len(text))], add_special_tokens=True)
        ended = self._ended(ids) if record.completion.strip() else ids
        return ended, labels + ended[len(ids) :]

    def _chat(self, record: Chat, place: str) -> Tokens:
        if not self._tokenizer.chat_template:
            raise InputError(
                f"{place} has messages, but the tokenizer has no chat template. Use prompt and completion."
            )

        def render(count: int, opens: bool = False) -> str:
            try:
                return self._tokenizer.apply_chat_template(
                    record.messages[:count], tools=record.tools, tokenize=False, add_generation_prompt=opens
                )
            except Exception as error:
                raise InputError(f"{place}: the chat template refuses this: {summarize(error)}") from error

        text, spans = render(len(record.messages)), []
        for index, message in enumerate(record.messages):
            if message["role"] != "assistant" or index < record.first_learnt:
                continue
            before, through = render(index, opens=True) if index else "", render(index + 1)
            start = len(os.path.commonprefix([before, text]))  # noqa: RUF071
            if before and through.startswith(before) and text.startswith(through):
                spans.append((start, len(through.rstrip())))
            # Some templates rewrite earlier turns, as by dropping their reasoning.
            elif (answer := message["content"].rpartition("</think>")[2].strip()) and answer in text[start:]:
                start = text.index(answer, start)
                end = start + len(answer)
                added = self._tokenizer.get_added_vocab()
                closer = max((len(token) for token in added if text.startswith(token, end)), default=0)
                spans.append((start, end + closer))
            elif answer:
                raise InputError(
                    f"{place}: message {index + 1} can't be found in what the chat template writes."
                )
        return self._labelled(text, spans, add_special_tokens=False)

    def _labelled(self, text: str, spans: Sequence[tuple[int, int]], add_special_tokens: bool) -> Tokens:
        """The whole is tokenized at once, as the model will meet it.

        A token that touches a span is learnt.
        """
        encoded = self._tokenizer(
            text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        if "offset_mapping" not in encoded:
            raise InputError("This tokenizer can't say where its tokens lie. Save it with a tokenizer.json.")
        labels = [
            token if any(end > low and start < high for low, high in spans) else IGNORED
            for token, (start, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True)
        ]
        return encoded.input_ids, labels


class Sampler:
    """Each step's examples follow from the seed and the step's number, so a resumed run takes the same."""

    def __init__(self, indices: Sequence[int], seed: int) -> None:
        self._indices, self._seed = indices, seed
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def take(self, step: int, count: int) -> list[int]:
        return [self._at(*divmod(at, len(self._indices))) for at in range(step * count, (step + 1) * count)]

    def _at(self, epoch: int, position: int) -> int:
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.RandomState([self._seed, epoch]).permutation(len(self._indices))
        return self._indices[self._order[position]]
