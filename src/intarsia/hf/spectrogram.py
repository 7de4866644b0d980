"""Whisper's features of a recording of any length, in steady memory."""

import itertools
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import torch

from intarsia import files
from intarsia.errors import InputError
from intarsia.inputs.sounds import Sound

# As powers of ten: the least power of a band, and how far below the loudest all the others are held.
_SILENCE, _RANGE = -10, 8


class Spectrogram:
    """What the `extractor` gives for the whole sound, or padded to one window if it is shorter.

    Each frame depends on the loudest of all, so they wait in the `scratch` file.
    """

    def __init__(self, sound: Sound, extractor: Any, scratch: IO[bytes]) -> None:
        self._extractor, self._scratch = extractor, scratch
        self._samples, self.frames, self._peak = 0, 0, float(_SILENCE)
        self._last = np.empty(0, np.float32)
        filters = torch.from_numpy(extractor.mel_filters).float()
        size, hop = extractor.n_fft, extractor.hop_length
        window, held = torch.hann_window(size, device="cpu"), np.empty(0, np.float32)
        for block in _mirrored(self._padded(sound), size // 2):
            held = np.concatenate([held, block], dtype=np.float32)
            if (count := (len(held) - size) // hop + 1) > 0:
                self._add(torch.from_numpy(held).unfold(0, size, hop), window, filters)
                held = held[count * hop :]
        # The extractor drops the last frame.
        self.frames -= 1

    @property
    def seconds(self) -> float:
        return self._samples / self._extractor.sampling_rate

    def window(self, start: int) -> torch.Tensor:
        """[1, band, frame], with zeros past the end."""
        bands, width = self._extractor.feature_size, self._extractor.nb_max_frames
        frames = np.zeros((width, bands), np.float32)
        filled = frames[: self.frames - start]
        self._scratch.seek(start * frames.strides[0])
        stored = np.frombuffer(self._scratch.read(filled.nbytes), np.float32).reshape(filled.shape)
        filled[:] = (np.maximum(stored, np.float32(self._peak) - _RANGE) + 4) / 4
        return torch.from_numpy(frames).T[None].contiguous()

    def _padded(self, sound: Sound) -> Iterator[np.ndarray]:
        for block in sound.blocks(self._extractor.sampling_rate):
            if not np.isfinite(block).all():
                raise InputError("The sound holds samples that are NaN or infinite. Check or convert it.")
            self._samples += len(block)
            yield block
        silence = np.zeros(max(self._extractor.n_samples - self._samples, 0), np.float32)
        # The frames after the first part are all silent, and so cost nothing.
        yield from np.split(silence, [2 * self._extractor.n_fft])

    def _add(self, frames: torch.Tensor, window: torch.Tensor, filters: torch.Tensor) -> None:
        if frames[0].any() or frames.any():
            spectrum = torch.fft.rfft(frames * window)
            powers = torch.addcmul(spectrum.real.square(), spectrum.imag, spectrum.imag)
            bands = (powers @ filters).clamp_(min=10.0**_SILENCE).log10_().numpy()
        else:
            bands = np.full((len(frames), filters.shape[1]), _SILENCE, np.float32)
        # The last frame counts only once another follows it.
        counted = np.concatenate([self._last, bands[:-1]], axis=None)
        self._peak, self._last = float(counted.max(initial=self._peak)), bands[-1]
        self.frames += len(bands)
        try:
            self._scratch.write(bands.tobytes())
        except OSError as error:
            raise files.disk_error("Can't write a temporary file", error) from error


def _mirrored(blocks: Iterable[np.ndarray], width: int) -> Iterator[np.ndarray]:
    """With so many samples reflected about each end."""
    blocks, edge = iter(blocks), np.empty(0, np.float32)
    while len(edge) <= width:
        edge = np.concatenate([edge, next(blocks)])
    yield edge[width:0:-1]
    for block in itertools.chain([edge], blocks):
        yield block
        edge = np.concatenate([edge, block[-width - 1 :]])[-width - 1 :]
    yield edge[-2::-1]
