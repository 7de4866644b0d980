"""Sounds, decoded and resampled by FFmpeg through PyAV."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

# FFmpeg goes by a file's content, and would follow a playlist to other files and hosts.
_CONTAINERS = "wav,w64,aiff,mp3,flac,ogg,mov,aac,asf,amr,matroska"
_RATES = range(1000, 1_000_001)
# FFmpeg's default filter is 32 taps long, and dulls the top fifth of the band.
_FILTER = {"filter_size": "128"}


@dataclass(frozen=True)
class Sound:
    samples: np.ndarray
    rate: int

    def at_rate(self, rate: int) -> np.ndarray:
        if rate == self.rate:
            return self.samples
        import av

        # The silence after it lets a sound through that is shorter than the filter.
        padded = np.pad(self.samples.astype(np.float32), (0, self.rate // 4))
        frame = av.AudioFrame.from_ndarray(padded[None], "flt", "mono")
        frame.sample_rate = self.rate
        count = max(1, round(len(self.samples) * rate / self.rate))
        return _mono([frame], av.AudioResampler("flt", rate=rate, options=_FILTER))[:count]


def read_sound(path: Path) -> Sound:
    import av

    if not path.stat().st_size:
        raise ValueError("it is empty")
    options = {"format_whitelist": _CONTAINERS}
    with path.open("rb") as file, av.open(file, "r", options=options, metadata_errors="ignore") as container:
        if not container.streams.audio:
            raise ValueError("it holds no sound")
        stream = container.streams.audio[0]
        samples = _mono(container.decode(stream), av.AudioResampler("flt"))
        if not len(samples) or stream.rate not in _RATES:
            raise ValueError(f"it holds {len(samples)} samples at {stream.rate} Hz")
        return Sound(samples, stream.rate)


def _mono(frames: Iterable[Any], resampler: Any) -> np.ndarray:
    """The mean of the channels. FFmpeg's own mix would be louder."""
    converted = [part for frame in frames for part in resampler.resample(frame)] + resampler.resample(None)
    parts = [part.to_ndarray().reshape(part.samples, -1).mean(axis=1) for part in converted]
    return np.concatenate(parts or [np.empty(0, np.float32)])
