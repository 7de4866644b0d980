"""Readers of users' files."""

import gzip
import io
import struct
import sys
import wave
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from intarsia import IntarsiaError
from intarsia.inputs.items import read_argument, read_path
from intarsia.inputs.tensor_files import write_tensors

TONE = 0.5 * np.sin(2 * np.pi * 440 * np.arange(4410) / 44_100)


@pytest.mark.parametrize("width", [1, 2, 3, 4])
@pytest.mark.parametrize("channels", [1, 2])
def test_wav_of_any_width_is_read_and_resampled(tmp_path, width, channels):
    levels = np.round(TONE * 2 ** (8 * width - 1)).astype("<i8") + 128 * (width == 1)
    with wave.open(str(tmp_path / "tone.WAV"), "wb") as file:
        file.setparams((channels, width, 44_100, 0, "NONE", ""))
        file.writeframes(levels.repeat(channels).view(np.uint8).reshape(-1, 8)[:, :width].tobytes())
    (item,) = read_path(tmp_path / "tone.WAV")
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(1600) / 16_000)
    actual = item.content.at_rate(16_000)
    # Near its ends, the filter also hears the tone start and stop.
    np.testing.assert_allclose(actual[64:-64], expected[64:-64], atol=1e-2 if width == 1 else 1e-4)


def test_float_wav_with_an_extensible_header_and_an_odd_chunk(tmp_path):
    header = struct.pack("<HHIIHHHHIH", 0xFFFE, 1, 44_100, 176_400, 4, 32, 22, 32, 4, 3)
    header += bytes.fromhex("000000001000800000aa00389b71")
    chunks = [(b"fmt ", header), (b"LIST", b"INFOodd"), (b"data", TONE.astype("<f4").tobytes())]
    body = b"".join(
        name + struct.pack("<I", len(data)) + data + b"\0" * (len(data) % 2) for name, data in chunks
    )
    (tmp_path / "a.wav").write_bytes(b"RIFF" + struct.pack("<I", len(body) + 4) + b"WAVE" + body)
    np.testing.assert_allclose(read_path(tmp_path / "a.wav")[0].content.samples, TONE, atol=1e-7)


def test_images_are_turned_upright_and_made_rgb(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (30, 10), 200).save(tmp_path / "a.jpg", exif=exif)
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save(tmp_path / "b.png")
    (tmp_path / ".hidden.png").write_text("not an image")
    turned, deep = (item.content for item in read_path(tmp_path))
    assert (turned.size, turned.mode, deep.getpixel((0, 0))) == ((10, 30), "RGB", (128, 128, 128))


def test_an_argument_is_a_text_unless_it_names_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lines.txt").write_text("one\n\n  two  \n")
    (tmp_path / "docs").mkdir()
    assert [item.content for item in read_argument("lines.txt")] == ["one", "", "two"]
    for text in ("docs", "See lines.txt", "long " * 2000, ""):
        assert [item.content for item in read_argument(text)] == [text]
    with pytest.raises(IntarsiaError, match=r"no file or folder cat\.jpg"):
        read_argument("cat.jpg")


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".pt"])
def test_written_tensors_read_back(tmp_path, suffix):
    results = [{"same": np.full((1, 2), n), "ragged": np.ones((1, n))} for n in (1, 2)]
    write_tensors(tmp_path / f"out{suffix}", results)
    content = read_path(tmp_path / f"out{suffix}")[0].content
    assert {name: t.tolist() for name, t in content.items()} == {
        "same": [[1, 1], [2, 2]],
        "ragged.0": [[1]],
        "ragged.1": [[1, 1]],
    }


class Trap:
    def __reduce__(self):
        return pytest.fail, ("code from a tensor file ran",)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.pt", lambda path: torch.save(Trap(), path)),
        ("a.npy", lambda path: np.save(path, np.array([Trap()]))),
        ("a.safetensors", lambda path: path.write_bytes(safetensors.torch.save({"x": torch.ones(9)})[:-4])),
        ("a.wav", lambda path: path.write_bytes(b"RIFF\0\0\0\0WAVE")),
        ("a.png", lambda path: path.write_text("text")),
        ("a.txt", lambda path: path.write_text("\n \n")),
        ("a.mp3", lambda path: path.write_text("")),
    ],
)
def test_a_bad_file_is_named_in_a_clear_error(tmp_path, name, write):
    write(tmp_path / name)
    with pytest.raises(IntarsiaError, match=name):
        read_path(tmp_path / name)


def test_an_empty_sound_file_is_called_empty(tmp_path):
    (tmp_path / "a.mp3").touch()
    with pytest.raises(IntarsiaError, match=r"a\.mp3 .*it is empty"):
        read_path(tmp_path / "a.mp3")


@pytest.mark.parametrize(
    ("name", "advice"), [("a.xlsx", r"spreadsheet\. Save it as \.csv"), ("a.csv.gz", "compressed.*zcat")]
)
def test_a_table_that_is_packed_says_how_to_unpack_it(tmp_path, monkeypatch, name, advice):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"text\none\n"))
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as workbook:
        for member in ("[Content_Types].xml", "xl/workbook.xml"):
            workbook.writestr(member, "<x/>")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((tmp_path / name).read_bytes())))
    for path, source in ((tmp_path / name, name), (Path("-"), "standard input")):
        with pytest.raises(IntarsiaError, match=f"{source}: it is .*{advice}"):
            read_path(path, ["text"])
