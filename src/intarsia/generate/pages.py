"""A model on its `step`, over a cache in pages that sequences share."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch

from intarsia.backends.base import Compiled
from intarsia.errors import InputError, NotCoveredError
from intarsia.generate.decoder import Context, Decoder, Run
from intarsia.graph import paged
from intarsia.graph.entry import Entry
from intarsia.graph.paged import PAGE
from intarsia.graph.sizes import evaluate
from intarsia.hardware.memory import available_bytes
from intarsia.native.memory import reserve
from intarsia.runtime.plan import ENCODE, STEP
from intarsia.units import format_bytes

# The cache is reserved whole, and takes memory only where it has been written.
_SHARE_OF_MEMORY, _UNKNOWN_MEMORY, _MOST_PAGES = 0.6, 2**32, 2**14

Steps: TypeAlias = Mapping[str, tuple[Entry, Compiled]]


class _Page:
    """It is free again once no context holds it. One that `is_shared` is copied before it is written."""

    __slots__ = ("_free", "is_shared", "number")

    def __init__(self, number: int, free: Callable[[int], None]) -> None:
        self.number, self._free, self.is_shared = number, free, False

    def __del__(self) -> None:
        self._free(self.number)


class PagedDecoder(Decoder):
    """Threads may step at once, each on contexts of its own."""

    is_paged = True

    def __init__(
        self, steps: Steps, most_tokens: int | None, rope_switch: int | None, cache_bytes: int | None = None
    ) -> None:
        self._steps, self.most_tokens = steps, most_tokens
        graph = steps[STEP][0].graph
        self.rope_switch = rope_switch if "horizon" in graph.inputs else None
        self.vocabulary = evaluate(graph.types[graph.outputs[0]].shape[-1], {})
        self.page_bytes = 4 * next(node["page_words"] for node in graph.nodes if node.kind == paged.ATTEND)
        cache_bytes = cache_bytes or int(_SHARE_OF_MEMORY * (available_bytes() or _UNKNOWN_MEMORY))
        memory = reserve(min(cache_bytes, _MOST_PAGES * self.page_bytes), self.page_bytes)
        self._page_count = len(memory) // self.page_bytes
        self._cache = memory[: self._page_count * self.page_bytes].view(torch.int32)
        self._pages = self._cache.view(self._page_count, -1).numpy()
        # The page that was freed last is taken first, since it is in memory already.
        self._free = list(reversed(range(self._page_count)))
        self._taking = threading.Lock()

    @property
    def takes_source(self) -> bool:
        return ENCODE in self._steps

    def encode(self, source: torch.Tensor) -> Context:
        """The keys and values of one source, which has a batch of 1, for any number of contexts to read."""
        entry, run = self._steps[ENCODE]
        source = source.to("cpu", entry.graph.types["source"].dtype).contiguous()
        sizes = self._sizes_of(source)
        key = next(node["key"] for node in entry.graph.nodes if node.kind == paged.STORE)
        context = Context(evaluate(entry.graph.types[key.name].shape[2], sizes))
        context.memory += [self._take() for _ in range(0, context.length, PAGE)]
        runs = _table([(context.length, context.length, context)])
        inputs = {"source": source, "source_runs": runs, "cache": self._cache}
        sizes |= {"words": len(self._cache), "source_count": 1, "source_width": runs.shape[1]}
        run([inputs[name] for name in entry.graph.inputs], sizes)
        return context

    def step(self, runs: Sequence[Run]) -> np.ndarray:
        if self.rope_switch and len({run.context.is_long for run in runs}) > 1:
            groups = itertools.groupby(runs, lambda run: run.context.is_long)
            return np.concatenate([self.step(list(group)) for _, group in groups])
        entry, compiled = self._steps[STEP]
        inputs, sizes = self.inputs_for(runs)
        (logits,) = compiled([inputs[name] for name in entry.graph.inputs], sizes)
        for run in runs:
            run.context.length += len(run.tokens)
        return logits.numpy().reshape(-1, self.vocabulary)[: sum(run.wanted for run in runs)]

    def inputs_for(self, runs: Sequence[Run]) -> tuple[dict[str, torch.Tensor], dict[str, int]]:
        """The step's inputs by name, and its sizes. The contexts get the pages that they lack."""
        ids, positions, wanted, rows = list[int](), list[int](), list[int](), []
        for context, tokens, count, given in runs:
            end = context.length + len(tokens)
            if self.most_tokens and end > self.most_tokens:
                raise NotCoveredError(
                    f"The text has {end:,} tokens, and the model takes {self.most_tokens:,}."
                )
            self._extend(context, end)
            ids += tokens
            positions += range(context.length, end) if given is None else given
            wanted += range(len(ids) - count, len(ids))
            rows.append((len(tokens), end, context))
        inputs = {
            "ids": torch.from_numpy(np.array([ids], np.int64)),
            "positions": torch.from_numpy(np.array([positions], np.int64)),
            "wanted": torch.from_numpy(np.array(wanted or [0], np.int64)),
            "runs": _table(rows),
            "cache": self._cache,
        }
        sizes = {"tokens": len(ids), "wanted": len(wanted) or 1, "words": self._pages.size}
        sizes["run_count"], sizes["run_width"] = inputs["runs"].shape
        if self.rope_switch:
            inputs["horizon"] = torch.tensor(self.rope_switch if runs[0].context.is_long else 0, device="cpu")
        if self.takes_source:
            inputs["source_runs"] = _table(_by_source(runs))
            sizes["source_count"], sizes["source_width"] = inputs["source_runs"].shape
        return inputs, sizes

    def fork(self, context: Context, length: int) -> Context:
        pages = context.memory[: length // PAGE]
        for page in pages:
            page.is_shared = True
        if length % PAGE:
            pages.append(self._copy(context.memory[length // PAGE]))
        return Context(length, pages, context.source, context.is_long)

    def has_room_for(self, runs: Sequence[Run]) -> bool:
        """With a page to spare for each, to copy one that is shared."""
        lacking = (
            (run.context.length + len(run.tokens)) // PAGE + 2 - len(run.context.memory) for run in runs
        )
        return sum(max(count, 1) for count in lacking) <= len(self._free)

    def memory_bytes(self, contexts: Sequence[Context]) -> int:
        return self.page_bytes * len({page.number for context in contexts for page in context.memory})

    def _sizes_of(self, source: torch.Tensor) -> dict[str, int]:
        graph = self._steps[ENCODE][0].graph
        shape, sizes = graph.types["source"].shape, {}
        if source.dim() == len(shape):
            pairs = zip(shape, source.shape, strict=True)
            sizes = {str(size): given for size, given in pairs if not isinstance(size, int)}
        if source.dim() != len(shape) or graph.types["source"].shape_at(sizes) != source.shape:
            raise NotCoveredError(
                f"The source has the shape {list(source.shape)}, and must have {list(shape)}."
            )
        for name, size in sizes.items():
            if size not in graph.ranges[name]:
                raise NotCoveredError(f"The source has a length of {size:,}, outside {graph.ranges[name]}.")
        return sizes

    def _extend(self, context: Context, end: int) -> None:
        pages = context.memory
        del pages[-(-context.length // PAGE) :]
        if context.length % PAGE and pages[-1].is_shared:
            pages[-1] = self._copy(pages[-1])
        while len(pages) * PAGE < end:
            pages.append(self._take())

    def _copy(self, page: _Page) -> _Page:
        copy = self._take()
        self._pages[copy.number] = self._pages[page.number]
        return copy

    def _take(self) -> _Page:
        with self._taking:
            if not self._free:
                raise InputError(
                    f"The cache is full, at {self._page_count * PAGE:,} tokens in "
                    f"{format_bytes(self._cache.nbytes)}. Shorten the texts, or free some memory."
                )
            return _Page(self._free.pop(), self._free.append)


def _by_source(runs: Sequence[Run]) -> list[tuple[int, int, Context]]:
    """Neighbours with one source, such as beams, read it together."""
    rows = []
    for source, group in itertools.groupby(runs, lambda run: run.context.source):
        if source is None:
            raise InputError("This model has an encoder, so each sequence needs a source.")
        rows.append((sum(len(run.tokens) for run in group), source.length, source))
    return rows


def _table(rows: Sequence[tuple[int, int, Context]]) -> torch.Tensor:
    """The `runs` of `graph.paged`."""
    width = max(len(context.memory) for *_, context in rows)
    table = [
        [count, length, *[page.number for page in context.memory], *[0] * (width - len(context.memory))]
        for count, length, context in rows
    ]
    return torch.from_numpy(np.array(table, np.int32))
