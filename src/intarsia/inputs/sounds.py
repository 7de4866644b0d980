"""Sounds, decoded and resampled by FFmpeg through PyAV."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from intarsia.errors import InputError, summarize

# FFmpeg goes by a file's content, and would follow a playlist to other files and hosts.
_CONTAINERS = "wav,w64,aiff,mp3,flac,ogg,mov,aac,asf,amr,matroska"
_RATES = range(1000, 1_000_001)
# FFmpeg's default filter is 32 taps long, and dulls the top fifth of the band.
_FILTER = {"filter_size": "128"}
_BLOCK_SAMPLES, _MOST_HELD_SAMPLES = 2**16, 2**21


class Sound:
    def __init__(self, samples: np.ndarray, rate: int) -> None:
        self.samples, self.rate = samples, rate

    def at_rate(self, rate: int) -> np.ndarray:
        return self.samples if rate == self.rate else np.concatenate(list(self.blocks(rate)))

    def blocks(self, rate: int) -> Iterator[np.ndarray]:
        """The samples at this rate, some seconds at a time."""
        return self._own_blocks() if rate == self.rate else _resampled(self._own_blocks(), self.rate, rate)

    def lasts_over(self, seconds: float) -> bool:
        """It decodes no more than that."""
        counts = itertools.accumulate(map(len, self._own_blocks()))
        return any(count > seconds * self.rate for count in counts)

    def _own_blocks(self) -> Iterator[np.ndarray]:
        return (self.samples[at : at + _BLOCK_SAMPLES] for at in range(0, len(self.samples), _BLOCK_SAMPLES))


class _LongSound(Sound):
    """It stays in its file until all its `samples` are asked for."""

    def __init__(self, path: Path, rate: int) -> None:
        self._path, self.rate = path, rate

    @functools.cached_property
    def samples(self) -> np.ndarray:  # type: ignore[override]
        return np.concatenate(list(self._own_blocks()))

    def _own_blocks(self) -> Iterator[np.ndarray]:
        if "samples" in vars(self):
            yield from super()._own_blocks()
            return
        try:
            yield from (block for block, _ in _decoded(self._path))
        except Exception as error:
            raise InputError(
                f"Can't read {self._path} as audio ({summarize(error)}). Check or convert it."
            ) from error


def read_sound(path: Path) -> Sound:
    if not path.stat().st_size:
        raise ValueError("it is empty")
    blocks, count, rate = [], 0, 0
    with contextlib.closing(_decoded(path)) as decoded:
        for block, rate in decoded:
            blocks.append(block)
            if (count := count + len(block)) > _MOST_HELD_SAMPLES and rate in _RATES and path.is_file():
                return _LongSound(path, rate)
    if not count or rate not in _RATES:
        raise ValueError(f"it holds {count} samples at {rate} Hz")
    return Sound(np.concatenate(blocks), rate)


def _decoded(path: Path) -> Generator[tuple[np.ndarray, int], None, None]:
    """Blocks of samples, each with the rate."""
    import av

    options = {"format_whitelist": _CONTAINERS}
    with path.open("rb") as file, av.open(file, "r", options=options, metadata_errors="ignore") as container:
        if not container.streams.audio:
            raise ValueError("it holds no sound")
        stream, resampler = container.streams.audio[0], av.AudioResampler("flt", frame_size=_BLOCK_SAMPLES)
        for frame in container.decode(stream):
            if parts := resampler.resample(frame):
                yield _mono(parts), stream.rate
        yield _mono(resampler.resample(None)), stream.rate


def _resampled(blocks: Iterable[np.ndarray], given_rate: int, rate: int) -> Iterator[np.ndarray]:
    import av

    def convert(samples: np.ndarray) -> list[Any]:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None], np.float32), "flt", "mono")
        frame.sample_rate = given_rate
        return resampler.resample(frame)

    resampler, taken, given = av.AudioResampler("flt", rate=rate, options=_FILTER), 0, 0
    for block in filter(len, blocks):
        yield (converted := _mono(convert(block)))
        taken, given = taken + len(block), given + len(converted)
    # The silence after it lets out what the filter still holds.
    rest = _mono([*convert(np.zeros(given_rate // 4)), *resampler.resample(None)])
    yield rest[: max(max(1, round(taken * rate / given_rate)) - given, 0)]


def _mono(frames: Iterable[Any]) -> np.ndarray:
    """The mean of the channels. FFmpeg's own mix would be louder."""
    parts = [frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1) for frame in frames]
    return np.concatenate(parts or [np.empty(0, np.float32)])
