"""The usual changes to a row of logits. Each function makes a `Rule`, which holds no state."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from intarsia.generate.beams import log_softmax
from intarsia.generate.engine import Rule
from intarsia.grouping import grouped


def ruling_out(tokens: Iterable[int], start: int = 0, end: float = math.inf) -> Rule:
    """While the count of new tokens is from `start` up to `end`."""
    banned = np.fromiter(tokens, np.int64)

    def rule(new: Sequence[int], logits: np.ndarray) -> None:
        if start <= len(new) < end:
            logits[banned] = -np.inf

    return rule


def forcing(tokens: int | list[int], after: int) -> Rule:
    """One of these, after so many new ones."""

    def rule(new: Sequence[int], logits: np.ndarray) -> None:
        if len(new) == after:
            logits[:] = -np.inf
            logits[tokens] = 0

    return rule


def penalizing(prompt: Sequence[int], penalty: float) -> Rule:
    """The tokens that the text has already."""
    given = np.unique(np.array(prompt, np.int64))

    def rule(new: Sequence[int], logits: np.ndarray) -> None:
        seen = np.concatenate([given, np.array(new, np.int64)])
        values = logits[seen]
        logits[seen] = np.where(values < 0, values * penalty, values / penalty)

    return rule


def without_repeats(prompt: Sequence[int], size: int) -> Rule:
    """No run of so many tokens comes twice."""

    def rule(new: Sequence[int], logits: np.ndarray) -> None:
        tokens = np.array([*prompt, *new])
        count = max(len(tokens) - size + 1, 0)
        matches = np.ones(count, bool)
        for offset in range(size - 1 if count else 0):
            matches &= tokens[offset : offset + count] == tokens[count + offset]
        logits[tokens[size - 1 :][matches]] = -np.inf

    return rule


def biasing(prompt: Sequence[int], biases: Mapping[tuple[int, ...], float]) -> Rule:
    """A bias goes to the last of its tokens, if the text ends with the others."""
    following = {
        start: (np.array([run[-1] for run in runs]), np.array([biases[run] for run in runs], np.float32))
        for start, runs in grouped(biases, lambda run: run[:-1]).items()
    }
    lengths = sorted(set(map(len, following)))
    longest = max(lengths, default=0) or 1

    def rule(new: Sequence[int], logits: np.ndarray) -> None:
        last = (*prompt[-longest:], *new[-longest:])
        for length in lengths:
            if length <= len(last) and (found := following.get(last[len(last) - length :])):
                logits[found[0]] += found[1]

    return rule


def normalizing() -> Rule:
    return lambda _, logits: log_softmax(logits)


def in_timed_segments(first: int, stop: int, latest_start: int | None) -> Rule:
    """Whisper's: text stands between two times, which never go back. The tokens from `first` on are times.

    The one before them asks for no times, and those below `stop` are text.
    """

    def rule(new: Sequence[int], logits: np.ndarray) -> None:
        times, others = logits[first:], logits[:first]
        others[-1] = -np.inf
        if not new:
            others[:] = -np.inf
            if latest_start is not None:
                times[latest_start + 1 :] = -np.inf
            return
        follows_time = new[-1] >= first
        if follows_time and (len(new) == 1 or new[-2] >= first):
            times[:] = -np.inf
            return
        if follows_time:
            others[:stop] = -np.inf
        latest = next((token for token in reversed(new) if token >= first), first - 1)
        # A segment may start when the last one ended, but must itself take some time.
        times[: latest - first + (not follows_time)] = -np.inf
        # All times together compete with the likeliest other token.
        best_time, best_other = times.max(initial=-np.inf), others.max()
        may_win = best_time + math.log(len(times) or 1) > best_other
        if may_win and best_time + math.log(np.exp(times - best_time).sum()) > best_other:
            others[:] = -np.inf

    return rule
