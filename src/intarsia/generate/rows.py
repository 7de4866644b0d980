"""Padded rows in lockstep on a paged model, for a loop that is not the engine's."""

import torch
from torch import Tensor

from intarsia.generate.cache import RowCache, check_rows
from intarsia.generate.decoder import Context, Run
from intarsia.generate.pages import PagedDecoder

_TOKENS_AT_ONCE = 512


class PagedCache(RowCache):
    """A context for each row. They hold no padding, which only the `mask` remembers."""

    def __init__(self, decoder: PagedDecoder, sources: list[Context] | None = None) -> None:
        self.decoder, self.sources = decoder, sources
        self.contexts: list[Context] = []
        self.mask = torch.empty(0, 0, dtype=torch.bool, device="cpu")

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.mask.shape[1]

    def reorder_cache(self, rows: Tensor) -> None:
        chosen, self.contexts = [self.contexts[row] for row in rows.tolist()], []
        for context in chosen:
            self.contexts.append(
                self.decoder.fork(context, context.length) if context in self.contexts else context
            )
        self.mask = self.mask[rows.cpu()]

    def keep(self, length: int) -> None:
        self.mask = self.mask[:, :length]
        for context, count in zip(self.contexts, self.mask.sum(1).tolist(), strict=True):
            context.length = count

    def __deepcopy__(self, memo: object) -> "PagedCache":
        copy = PagedCache(self.decoder, self.sources)
        copy.contexts, copy.mask = [self.decoder.fork(each, each.length) for each in self.contexts], self.mask
        return copy

    def step(self, ids: Tensor, mask: Tensor, positions: Tensor, keep: int) -> Tensor:
        past, device = self.get_seq_length(), ids.device
        check_rows(ids, mask, past, keep, len(self.contexts))
        ids, self.mask, positions = ids.cpu(), mask.cpu() != 0, positions.cpu()
        try:
            return self._add(ids, positions, past, keep).to(device)
        except BaseException:
            self.keep(past)
            raise

    def _add(self, ids: Tensor, positions: Tensor, past: int, keep: int) -> Tensor:
        decoder, is_real = self.decoder, self.mask[:, past:]
        rows = [
            (i[real].tolist(), p[real].tolist()) for i, p, real in zip(ids, positions, is_real, strict=True)
        ]
        if not past:
            self.contexts = [
                Context(source=self.sources[n] if self.sources else None) for n in range(len(rows))
            ]
        for context in self.contexts:
            context.is_long = decoder.is_long(int(positions.max()) + 1)
        # All but the wanted tokens go ahead in chunks, and only once for beams, which start alike.
        firsts: dict[object, Context] = {}
        for number, (context, (tokens, places)) in enumerate(zip(self.contexts, rows, strict=True)):
            first = firsts.setdefault((*tokens, *places, context.source, past and number), context)
            ahead = (
                len(tokens) - keep
                if len(rows) > 1
                else (len(tokens) - keep) // _TOKENS_AT_ONCE * _TOKENS_AT_ONCE
            )
            if first is not context:
                self.contexts[number] = decoder.fork(first, first.length)
            for start in range(0, ahead if first is context else 0, _TOKENS_AT_ONCE):
                chunk = slice(start, min(start + _TOKENS_AT_ONCE, ahead))
                decoder.step([Run(context, tokens[chunk], 0, places[chunk])])
            del tokens[:ahead], places[:ahead]
        runs = [Run(c, tokens, keep, places) for c, (tokens, places) in zip(self.contexts, rows, strict=True)]
        return torch.from_numpy(decoder.step(runs)).view(len(rows), keep, -1)
