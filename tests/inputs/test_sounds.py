"""Sound files of every usual kind."""

import io
import sys

import av
import numpy as np
import pytest
import soundfile

from intarsia import IntarsiaError
from intarsia.inputs.items import read_argument, read_path
from intarsia.inputs.sounds import Sound


def tone(hertz, rate, seconds=1.0):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def write_m4a(path, samples, rate):
    with av.open(path, "w") as container:
        stream = container.add_stream("aac", rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T, np.float32), "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize("suffix", [".wav", ".aiff", ".flac", ".mp3", ".ogg", ".m4a"])
def test_a_sound_is_the_mean_of_its_channels_in_any_format(tmp_path, monkeypatch, suffix):
    write = write_m4a if suffix == ".m4a" else soundfile.write
    write(path := tmp_path / f"a{suffix}", np.stack([tone(440, 44_100), tone(1000, 44_100)], 1), 44_100)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    expected = (tone(440, 16_000) + tone(1000, 16_000)) / 2
    for (item,) in (read_path(path), read_argument("-")):
        actual = item.content.at_rate(16_000)
        # A codec may fill up its last frame, or trim it.
        assert actual.dtype == np.float32 and 15_900 < len(actual) < 16_400
        error = np.abs(actual[1000:15_000] - expected[1000:15_000]).mean()
        assert error < (1e-4 if suffix in (".wav", ".aiff", ".flac") else 1e-2)


def test_many_channels_are_mixed(tmp_path):
    channels = np.random.default_rng(0).uniform(-1, 1, (500, 9)).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", channels, 8000, "FLOAT")
    np.testing.assert_allclose(read_path(tmp_path / "a.wav")[0].content.samples, channels.mean(1), atol=1e-6)


def test_resampling_keeps_what_the_new_rate_carries_and_nothing_else():
    mixed = Sound((tone(7000, 48_000) + tone(9000, 48_000)).astype(np.float32), 48_000)
    np.testing.assert_allclose(mixed.at_rate(16_000)[200:-200], tone(7000, 16_000)[200:-200], atol=1e-3)
    assert [len(Sound(np.ones(n, np.float32), 8000).at_rate(16_000)) for n in (1, 10, 999)] == [2, 20, 1998]


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("other.wav", tone(440, 8000), 8000)
    (tmp_path / "a.mp3").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(IntarsiaError, match=r"Can't read .*a\.mp3 as audio"):
        read_path(tmp_path / "a.mp3")
