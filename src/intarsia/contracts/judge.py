"""The error of a result against the reference, as `docs/accuracy.md` defines it."""

import math
import statistics
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import torch

Tensors = Sequence[torch.Tensor]
ROUNDING = 1e-3
"""At full precision, an error above this is a fault, and not the order of additions."""


@dataclass(frozen=True)
class Score:
    """The worst error, and how many rows of logits picked the reference's class.

    `sampled` holds the error on each real input, where the caller tells those from made ones.
    """

    error: float
    agreeing: int = 0
    rows: int = 0
    sampled: tuple[float, ...] = ()

    @classmethod
    def worst(cls, scores: Iterable["Score"]) -> "Score":
        scores = list(scores)
        error = max((score.error for score in scores), default=0.0)
        agreeing, rows = sum(score.agreeing for score in scores), sum(score.rows for score in scores)
        return cls(error, agreeing, rows, tuple(each for score in scores for each in score.sampled))

    @property
    def top1_agreement(self) -> float | None:
        return self.agreeing / self.rows if self.rows else None


class Judge:
    """`typical` holds reference outputs, which set each output's scale. `logits` lists outputs by index."""

    def __init__(
        self,
        typical: Sequence[Tensors],
        logits: Collection[int] = (),
        metric: Callable[[Tensors, Tensors], float] | None = None,
    ) -> None:
        self._logits, self._metric = logits, metric
        self._typical_rms = [
            statistics.median(_rms(self._comparable(index, output)) for output in outputs)
            for index, outputs in enumerate(zip(*typical, strict=True))
        ]

    def score(self, expected: Tensors, actual: Tensors) -> Score:
        if [(t.shape, t.dtype) for t in expected] != [(t.shape, t.dtype) for t in actual]:
            return Score(math.inf)
        if self._metric:
            error = self._metric(expected, actual)
        else:
            error = max(map(self._error, range(len(expected)), expected, actual), default=0.0)
        same = [
            expected[i].argmax(-1) == actual[i].argmax(-1) for i in self._logits if _has_classes(expected[i])
        ]
        agreeing, rows = sum(int(s.sum()) for s in same), sum(s.numel() for s in same)
        return Score(math.inf if math.isnan(error) else error, agreeing, rows)

    def scale(self, index: int, expected: torch.Tensor) -> float:
        """What the root mean square of this output's difference is divided by."""
        return self._scale_of(index, self._comparable(index, expected))

    def is_centred(self, index: int, output: torch.Tensor) -> bool:
        return index in self._logits and _has_classes(output)

    def _scale_of(self, index: int, comparable: torch.Tensor) -> float:
        # The floor keeps an output that happens to be near zero from deciding everything.
        return max(_rms(comparable), self._typical_rms[index])

    def _error(self, index: int, expected: torch.Tensor, actual: torch.Tensor) -> float:
        if not (expected.is_floating_point() or expected.is_complex()):
            return 0.0 if torch.equal(expected, actual) else math.inf
        if not (_is_finite(expected) and _is_finite(actual)):
            special = ~(expected.isfinite() & actual.isfinite())
            if not torch.allclose(expected[special], actual[special], equal_nan=True):
                return math.inf
        want = self._comparable(index, expected)
        difference, scale = _rms(self._comparable(index, actual).sub_(want)), self._scale_of(index, want)
        return difference / scale if scale else math.inf if difference else 0.0

    def _comparable(self, index: int, output: torch.Tensor) -> torch.Tensor:
        """The finite values in fp64, centred if they are logits: a softmax ignores their mean."""
        real = torch.view_as_real(output.resolve_conj()) if output.is_complex() else output
        # Not every other accelerator has fp64.
        values = real.to(real.device if real.is_cuda else "cpu", torch.float64, copy=True)
        centre = self.is_centred(index, output)
        if _is_finite(values):
            return values.sub_(values.mean(-1, keepdim=True)) if centre else values
        values[~values.isfinite()] = math.nan
        return (values - values.nanmean(-1, keepdim=True) if centre else values).nan_to_num(0)


def _is_finite(tensor: torch.Tensor) -> bool:
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def _has_classes(logits: torch.Tensor) -> bool:
    return logits.dim() > 0 and logits.shape[-1] > 1 and logits.is_floating_point()


def _rms(values: torch.Tensor) -> float:
    return float(values.norm()) / math.sqrt(values.numel() or 1)
