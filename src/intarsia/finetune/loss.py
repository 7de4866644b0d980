"""Cross entropy over a head that arrives in slices of its vocabulary, and so never has all its logits.

A running maximum and sum give the softmax's denominator, as in tiled attention, and the same pass gives the
gradient of the hidden states. The head's own gradient needs that denominator, so it takes a second pass.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch.nn.functional import linear

from intarsia.training.anatomy import Anatomy

Tensor = torch.Tensor
Totals = Sequence[Tensor | None]
"""The gradients of a slice's weight and bias, where they are trained."""


def most_logits(device: torch.device) -> int:
    """At once. A processor wants them in its cache, and a GPU wants enough to fill it."""
    return 2**21 if device.type == "cpu" else 2**26


class Loss(Protocol):
    def absorb(self, rows: range, weight: Tensor, bias: Tensor | None) -> None: ...

    def finish(self) -> tuple[float, Tensor | None]:
        """The mean loss, and its gradient for the hidden states."""

    def add_gradient(self, rows: range, weight: Tensor, bias: Tensor | None, totals: Totals) -> None: ...


class SlicedLoss:
    def __init__(self, hidden: Tensor, targets: Tensor, anatomy: Anatomy, learns: bool) -> None:
        self._hidden, self._targets, self._anatomy = hidden, targets, anatomy
        self._top = torch.full((len(hidden),), torch.finfo(torch.float32).min, device=hidden.device)
        # The target's term is kept apart, or a confident prediction's gradient would be lost to rounding.
        self._others, self._target_logit = torch.zeros_like(self._top), torch.zeros_like(self._top)
        self._rows = torch.zeros(2, *hidden.shape, device=hidden.device) if learns else None

    def absorb(self, rows: range, weight: Tensor, bias: Tensor | None) -> None:
        for at, logits, slope, (token, column) in self._chunks(rows, weight, bias):
            self._target_logit[at][token] = logits[token, column]
            top = torch.maximum(self._top[at], logits.amax(1))
            shrink, self._top[at] = (self._top[at] - top).exp_(), top
            odds = logits.sub_(top[:, None]).exp_()
            odds[token, column] = 0
            self._others[at].mul_(shrink).add_(odds.sum(1))
            if self._rows is not None:
                others, chosen = self._rows[:, at]
                chosen[token] = weight[column].float() * (1 if slope is None else slope[token, column, None])
                odds = odds if slope is None else odds.mul_(slope)
                _add_product(others.mul_(shrink[:, None]), odds, weight)

    def finish(self) -> tuple[float, Tensor | None]:
        self._total = self._others + (self._target_logit - self._top).exp()
        loss = float((self._top - self._target_logit + self._total.log()).mean())
        if self._rows is None:
            return loss, None
        (others, chosen), self._rows = self._rows, None
        return loss, others.addcmul_(chosen, -self._others[:, None]) * self._factor[:, None]

    def add_gradient(self, rows: range, weight: Tensor, bias: Tensor | None, totals: Totals) -> None:
        factor, (of_weight, of_bias) = self._factor, totals
        for at, logits, slope, (token, column) in self._chunks(rows, weight, bias):
            errors = logits.sub_(self._top[at, None]).exp_()
            errors[token, column] = -self._others[at][token]
            errors = (errors if slope is None else errors.mul_(slope)).mul_(factor[at, None])
            if of_weight is not None:
                _add_product(of_weight, errors.T, self._hidden[at])
            if of_bias is not None:
                of_bias += errors.sum(0)

    @property
    def _factor(self) -> Tensor:
        return self._anatomy.scale / len(self._hidden) / self._total

    def _chunks(
        self, rows: range, weight: Tensor, bias: Tensor | None
    ) -> Iterator[tuple[slice, Tensor, Tensor | None, tuple[Tensor, Tensor]]]:
        """Some tokens, their logits, the slope of the cap at each, and where their targets are."""
        step = max(most_logits(weight.device) // len(rows), 1)
        for start in range(0, len(self._hidden), step):
            at, cap = slice(start, start + step), self._anatomy.cap
            logits = self._anatomy.logits(linear(self._hidden[at], weight, bias).float())
            slope = None if cap is None else (logits / cap).square_().neg_().add_(1)
            columns = self._targets[at] - rows.start
            (tokens,) = ((columns >= 0) & (columns < len(rows))).nonzero(as_tuple=True)
            yield at, logits, slope, (tokens, columns[tokens])


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Sums are in fp32, whatever the precision of `right`."""
    if right.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left.to(right.dtype) @ right
