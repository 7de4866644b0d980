"""Sounds, and WAV files."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_WAV_INTEGERS, _WAV_FLOATS, _WAV_EXTENSIBLE = 1, 3, 0xFFFE


@dataclass(frozen=True)
class Sound:
    samples: np.ndarray
    rate: int

    def at_rate(self, rate: int) -> np.ndarray:
        """Resampled through the spectrum, which also removes what the new rate can't carry."""
        if rate == self.rate:
            return self.samples
        count = max(1, round(len(self.samples) * rate / self.rate))
        spectrum = np.fft.rfft(self.samples)[: count // 2 + 1]
        return (np.fft.irfft(spectrum, count) * count / len(self.samples)).astype(np.float32)


def read_wav(path: Path) -> Sound:
    """The standard library's reader takes neither floats nor the header that most editors write."""
    raw = path.read_bytes()
    if raw[:4] != b"RIFF" or raw[8:12] != b"WAVE":
        raise ValueError("it has no WAV header")
    chunks: dict[bytes, bytes] = {}
    at = 12
    while at + 8 <= len(raw):
        name, size = struct.unpack_from("<4sI", raw, at)
        chunks.setdefault(name, raw[at + 8 : at + 8 + size])
        at += 8 + size + size % 2
    if not {b"fmt ", b"data"} <= chunks.keys():
        raise ValueError("it is cut short")
    coding, channels, rate, _, frame_bytes, _ = struct.unpack_from("<HHIIHH", chunks[b"fmt "])
    if coding == _WAV_EXTENSIBLE:
        (coding,) = struct.unpack_from("<H", chunks[b"fmt "], 24)
    data, width = chunks[b"data"], frame_bytes // channels
    data = data[: len(data) // frame_bytes * frame_bytes]
    if not data or not 1000 <= rate <= 1_000_000:
        raise ValueError(f"it holds {len(data) // frame_bytes} samples at {rate} Hz")
    if coding == _WAV_FLOATS:
        samples = np.frombuffer(data, f"<f{width}")
    elif coding == _WAV_INTEGERS and width <= 4:
        words = np.zeros((len(data) // width, 4), np.uint8)
        words[:, 4 - width :] = np.frombuffer(data, np.uint8).reshape(-1, width)
        if width == 1:
            words[:, 3] ^= 0x80  # Only 8-bit samples are unsigned.
        samples = words.view("<i4")[:, 0] / 2**31
    else:
        raise ValueError(f"it is compressed, with coding {coding}; save it as PCM")
    return Sound(samples.reshape(-1, channels).mean(axis=1).astype(np.float32), rate)
