"""An embedding model, a reranker or a classifier. Whatever rows are waiting run as one batch, at once."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from intarsia.api.runner import Runner
from intarsia.errors import InputError, summarize
from intarsia.http.refusals import Refusal
from intarsia.serve.lanes import Job, Lane
from intarsia.serve.readers import Content, Row, Side, reader_for
from intarsia.standalone.model_text import sigmoid, softmax

EMBEDDING, RERANKER, CLASSIFIER = "embedding model", "reranker", "classifier"
# A larger batch gains no speed, and makes newcomers wait. The second bounds its arrays, which are rectangles.
BATCH_TOKENS, _BATCH_CELLS = 1024, 2**14
_ROWS_A_PLACE = 32
# Less text is tokenized sooner than it is handed to a thread.
_QUICK_CHARACTERS = 2048
T = TypeVar("T")


class _Rows(Job):
    def __init__(self, rows: Sequence[Row]) -> None:
        super().__init__()
        self.rows, self.lacking = rows, len(rows)
        self.vectors: list[Any] = [None] * len(rows)
        self.waiting = deque(sorted(range(len(rows)), key=lambda at: len(rows[at])))


class Encoder(Lane[_Rows]):
    """A place is a request, or 32 inputs of a large one. Its vectors have so many `dimensions`."""

    width = 32

    def __init__(self, name: str, runner: Runner) -> None:
        super().__init__(name)
        self.reader = reader = reader_for(runner)
        takes_pairs = bool(runner.settings.get("pairs"))
        self.dimensions = reader.run([reader.row(("a", "b") if takes_pairs else "a")]).shape[1]
        self.kind, self.labels = EMBEDDING, list[str]()
        if takes_pairs or runner.settings["class_name"].endswith("ForSequenceClassification"):
            self.kind = RERANKER if self.dimensions == 1 else CLASSIFIER
            self.labels = [runner.config.id2label.get(n, f"LABEL_{n}") for n in range(self.dimensions)]
        if "sentences" in runner.settings and not takes_pairs:
            self.kind = EMBEDDING
        self._is_one_label = (
            self.dimensions > 1 and runner.config.problem_type != "multi_label_classification"
        )

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(logits) if self._is_one_label else sigmoid(logits)

    async def encode(
        self,
        contents: Sequence[Content],
        field: str,
        cut: Side | None = None,
        prompt_name: str | None = None,
        advice: str = "Shorten it.",
    ) -> tuple[np.ndarray, int]:
        """A raw vector for each input of the request's `field`, and the count of their tokens."""

        def read(number: int, content: Content) -> Row:
            try:
                return self.reader.row(content, cut, prompt_name)
            except Refusal as refusal:
                if refusal.param:
                    raise
                message = f"Input {number} {refusal.message}."
                message += f" {advice}" if refusal.code == "context_length_exceeded" else ""
                raise Refusal(refusal.status, refusal.code, message, field) from None

        with self.admitting(places_for(len(contents))):
            rows = await self.read_each(read, contents)
            return await self.vectors_of(rows), sum(map(len, rows))

    async def read_each(self, read: Callable[[int, Any], T], contents: Sequence[Any]) -> list[T]:
        """Much text is read on a thread, a share at a time, which ends the work if the client leaves."""
        results, share, size = list[T](), list[tuple[int, Any]](), 0
        for number, content in enumerate(contents):
            share.append((number, content))
            size += sum(map(len, content)) if isinstance(content, tuple) else len(content) + 32
            if size > 32 * _QUICK_CHARACTERS or number == len(contents) - 1:
                if size <= _QUICK_CHARACTERS and self.reader.is_quick:
                    results += (read(*each) for each in share)
                else:
                    results += await self.aside(list, itertools.starmap(read, share))
                share, size = [], 0
        return results

    async def vectors_of(self, rows: Sequence[Row]) -> np.ndarray:
        with self.results_of(job := _Rows(rows)) as results:
            async for _ in results:
                pass
        if not np.isfinite(vectors := np.array(job.vectors, np.float32)).all():
            raise Refusal(500, "model_failed", "The model gives NaN or infinity for this input.")
        return vectors

    def advance(self, jobs: list[_Rows]) -> None:
        batch = self._fill(turns := deque(jobs))
        # Those that got no turn come first in the next batch.
        jobs[:] = dict.fromkeys([*turns, *jobs])
        self._run(batch)

    def _fill(self, turns: deque[_Rows]) -> list[tuple[_Rows, int]]:
        """A row of each request in turn, so that a large one holds up no other."""
        batch, tokens, longest, passed = list[tuple[_Rows, int]](), 0, 0, list[_Rows]()
        while turns and len(batch) < self.reader.most_rows:
            length = len(turns[0].rows[turns[0].waiting[0]])
            cells = (len(batch) + 1) * max(longest, length)
            if batch and (tokens + length > BATCH_TOKENS or cells > _BATCH_CELLS):
                break
            job = turns.popleft()
            if batch and length != longest and not self.reader.pads:
                passed.append(job)
                continue
            batch.append((job, job.waiting.popleft()))
            job.has_begun, tokens, longest = True, tokens + length, max(longest, length)
            if job.waiting:
                turns.append(job)
        turns.extendleft(reversed(passed))
        return batch

    def _run(self, batch: Sequence[tuple[_Rows, int]]) -> None:
        """A batch that fails is halved until the fault lies with one row."""
        try:
            vectors = self.reader.run([job.rows[at] for job, at in batch])
        except Exception as error:
            if half := len(batch) // 2:
                self._run(batch[:half])
                self._run(batch[half:])
            elif isinstance(error, InputError | IndexError):
                self.end(
                    batch[0][0], InputError(f"The model can't take input {batch[0][1]}: {summarize(error)}")
                )
            else:
                self.end(batch[0][0], error)
            return
        for (job, at), vector in zip(batch, vectors, strict=True):
            job.vectors[at], job.lacking = vector, job.lacking - 1
            if not job.lacking:
                self.end(job)


def places_for(inputs: int) -> int:
    return -(-inputs // _ROWS_A_PLACE)
