"""What the gateway sees of each model's demand."""

import time
from collections import deque

from intarsia.fleet.inputs.demand import Lengths

_LEAST_LENGTHS = 30
_MOST_LENGTHS = 4096
_BUCKETS = 60


class Meter:
    """Arrivals count even if they are turned away for lack of room, since they are demand all the same."""

    def __init__(self, window_s: float) -> None:
        self._started, self._bucket_s = time.monotonic(), window_s / _BUCKETS
        self._counts: deque[int] = deque([0], _BUCKETS + 1)
        self._bucket = 0
        self._lengths: deque[tuple[int, int]] = deque(maxlen=_MOST_LENGTHS)

    def arrived(self) -> None:
        self._advance()
        self._counts[-1] += 1

    def answered(self, input_tokens: int, output_tokens: int) -> None:
        self._lengths.append((max(input_tokens, 1), max(output_tokens, 1)))

    @property
    def has_full_window(self) -> bool:
        self._advance()
        return self._bucket >= _BUCKETS

    def requests_per_s(self) -> float:
        """Over the window, or its last third if that is higher: too few replicas cost more than too many."""
        self._advance()
        if not (whole := list(self._counts)[:-1]):
            return 0.0
        return max(sum(whole) / len(whole), sum(last := whole[-_BUCKETS // 3 :]) / len(last)) / self._bucket_s

    def lengths(self) -> Lengths | None:
        if len(self._lengths) < _LEAST_LENGTHS:
            return None
        return Lengths.of(*zip(*self._lengths, strict=True))

    def _advance(self) -> None:
        now = int((time.monotonic() - self._started) / self._bucket_s)
        self._counts.extend([0] * min(now - self._bucket, _BUCKETS + 1))
        self._bucket = now
