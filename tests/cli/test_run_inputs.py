"""What reaches the model is what the user gave: every line, the whole sound, the picture as it looks."""

import io
import os
import struct
import sys
import wave
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from helpers import assert_same, in_process, tiny_bert, word_tokenizer
from PIL import Image, TiffImagePlugin

from intarsia import FallbackWarning, IntarsiaError
from intarsia.hf.processor import Processor
from intarsia.inputs.items import Item, read_argument, read_path
from intarsia.inputs.sounds import Sound

GREY = np.tile(np.arange(0, 256, 17, dtype=np.uint8), (4, 1))
BLACK = np.zeros_like(GREY)
QUICK = ("--backends", "eager", "--budget", 1000)


def picture(path):
    (item,) = read_path(Path(path))
    assert item.content.mode == "RGB"
    return np.asarray(item.content).astype(int)


def png(rows, width, bits, colour_type, clear):
    """Pillow writes neither 16-bit colour nor 2-bit grey."""
    header = struct.pack(">IIBBBBB", width, len(rows), bits, colour_type, 0, 0, 0)
    chunks = [b"IHDR" + header, *([b"tRNS" + clear] if clear else [])]
    chunks += [b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def write_wav(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes((samples * 2**15).astype("<i2").tobytes())


def noise(seconds):
    return np.random.default_rng(0).normal(0, 0.1, round(seconds * 16_000)).astype(np.float32)


def pipe(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


def palette_of_ink():
    image = Image.fromarray(GREY).convert("P")
    image.putpalette([0, 0, 0] * 256)
    image.info["transparency"] = bytes(range(255, -1, -1))
    return image


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("ink.png", Image.fromarray(np.dstack([BLACK, BLACK, BLACK, 255 - GREY]))),
        ("ink.tif", Image.fromarray(np.dstack([BLACK, BLACK, BLACK, 255 - GREY]))),
        ("grey_ink.png", Image.fromarray(np.dstack([BLACK, 255 - GREY]))),
        ("white_ink.png", Image.fromarray(np.dstack([BLACK + 255, GREY]))),
        ("palette.png", palette_of_ink()),
        ("float.tif", Image.fromarray((GREY / 255).astype(np.float32))),
        ("whole_floats.tif", Image.fromarray(GREY.astype(np.float32))),
        ("int32.tif", Image.fromarray(GREY.astype(np.int32))),
        ("big_endian.tif", Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2"))),
        ("cmyk.tif", Image.fromarray(GREY).convert("CMYK")),
    ],
)
def test_a_picture_looks_the_same_however_it_is_stored(tmp_path, name, image):
    image.save(tmp_path / name)
    assert np.abs(picture(tmp_path / name) - GREY[..., None]).max() <= 1


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (png([struct.pack(">3H", 0x1234, 0x8080, 0)], 3, 16, 0, b"\x12\x34"), [255, 128, 0]),
        (png([struct.pack(">6H", *[0x1234] * 3, *[0x8080] * 3)], 2, 16, 2, b"\x12\x34" * 3), [255, 128]),
        (png([struct.pack(">8H", 0, 0, 0, 0, *[0x8080] * 3, 0xFFFF)], 2, 16, 6, None), [255, 128]),
        (png([bytes([0b00011000])], 3, 2, 0, b"\0\1"), [0, 255, 170]),
        (png([bytes([0, 9])], 2, 8, 0, b"\0\0"), [255, 9]),
    ],
    ids=["16-bit grey", "16-bit colour", "16-bit alpha", "2-bit grey", "8-bit grey"],
)
def test_a_clear_colour_shows_the_ground(tmp_path, content, expected):
    (tmp_path / "a.png").write_bytes(content)
    assert picture(tmp_path / "a.png").tolist() == [[[level] * 3 for level in expected]]


@pytest.mark.parametrize(
    "levels",
    [
        GREY * np.float32(3.3),
        GREY - np.float32(99),
        GREY * np.float32("nan"),
        GREY * np.int32(999),
        GREY * np.uint16(4),
    ],
)
def test_levels_with_no_known_white_are_refused(tmp_path, levels):
    Image.fromarray(levels).save(tmp_path / "a.tif")
    with pytest.raises(IntarsiaError, match=r"a\.tif has grey levels from"):
        picture(tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp", ".tif"])
def test_several_frames_are_refused(tmp_path, suffix):
    Image.fromarray(GREY).save(tmp_path / f"a{suffix}", save_all=True, append_images=[Image.fromarray(BLACK)])
    with pytest.raises(IntarsiaError, match="holds 2 pages or frames"):
        picture(tmp_path / f"a{suffix}")


def test_inks_take_their_colours_from_the_files_profile(tmp_path):
    """A press on which every mix of inks with no black is the grey of L* = 50.2, which is 119 in sRGB."""
    identity, ramp = struct.pack(">9i", *np.eye(3, dtype=int).flatten() << 16), bytes(range(256))
    corners = bytes([128, 128, 128, 0, 128, 128] * 8)
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4x4s12s12x4s88x", 144 + len(table), b"\2\0\0\0", b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    Image.new("CMYK", (2, 2), (200, 0, 0, 0)).save(tmp_path / "a.tif", icc_profile=profile)
    assert np.abs(picture(tmp_path / "a.tif") - 119).max() <= 2


def test_a_preview_is_no_frame(tmp_path):
    whole, preview = Image.fromarray(GREY), Image.new("L", (2, 2))
    whole.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[preview], quality=100)
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", new=True) as file:
        for image, kind in ((preview, 1), (whole, 0)):
            image.save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    for name in ("a.jpg", "a.tif"):
        assert np.abs(picture(tmp_path / name) - GREY[..., None]).max() <= 2


def test_no_file_of_a_folder_is_left_out_in_silence(tmp_path):
    (folder := tmp_path / "inputs").mkdir()
    (tmp_path / "more").mkdir()
    for path in (folder / "a.png", tmp_path / "more" / "b.png"):
        Image.fromarray(GREY).save(path)
    (folder / "linked").symlink_to(tmp_path / "more")
    (folder / "loop").symlink_to(folder)
    (folder / "Thumbs.db").touch()
    assert [item.label for item in read_path(folder)] == [f"{folder}/a.png", f"{folder}/linked/b.png"]
    (folder / "labels.csv").touch()
    with pytest.warns(FallbackWarning, match=r"1 of the 3 files .* labels\.csv"):
        assert len(read_path(folder)) == 2
    (folder / "labels.csv").rename(folder / "c.HEIC")
    with pytest.raises(IntarsiaError, match=r"c\.HEIC"):
        read_path(folder)
    (folder / "c.HEIC").unlink()
    (folder / "gone.png").symlink_to(tmp_path / "nowhere.png")
    with pytest.raises(IntarsiaError, match=r"gone\.png"):
        read_path(folder)


def test_row_i_is_line_i(tmp_path, monkeypatch):
    model, tokenizer = tiny_bert("BertForSequenceClassification", 1, initializer_range=0.3), word_tokenizer()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "bert")
    lines, path, artifact = (
        ["", "one", "", "two\fthree", "  ", "three", ""],
        tmp_path / "in.txt",
        tmp_path / "m",
    )
    path.write_bytes("".join(f"{line}\r\n" for line in lines).encode())
    assert [item.content for item in read_path(path)] == ["one", "two\fthree", "three"]
    in_process("optimize", tmp_path / "bert", "-o", artifact, "--samples", path, *QUICK)
    pipe(monkeypatch, path.read_bytes())
    in_process("run", artifact, path, "-", "-o", tmp_path / "out.npy")
    expected = model(**tokenizer(lines * 2, padding=True, return_tensors="pt")).logits
    assert_same(torch.from_numpy(np.load(tmp_path / "out.npy")), expected)


def test_a_blank_line_with_no_tokens_is_named(tmp_path):
    tokenizer = transformers.GPT2Tokenizer(vocab={"a": 0, "<|endoftext|>": 1}, merges=[])
    (tmp_path / "in.txt").write_text("a\n\na\n")
    processor = Processor("text", tokenizer, tokenizer, {"max_length": None})
    with pytest.raises(IntarsiaError, match=r"in\.txt, line 2\) has no tokens"):
        [processor.encode([item]) for item in read_argument(str(tmp_path / "in.txt"))]


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".gif", ".bmp", ".tif", ".webp", ".avif"])
def test_a_picture_comes_through_the_pipe(tmp_path, monkeypatch, suffix):
    Image.fromarray(GREY).save(path := tmp_path / f"a{suffix}")
    pipe(monkeypatch, path.read_bytes())
    assert np.array_equal(picture("-"), picture(path))


def test_sounds_and_tensors_come_through_the_pipe(tmp_path, monkeypatch):
    write_wav(tmp_path / "a.wav", noise(0.01))
    # A program that writes to a pipe can't know the length beforehand.
    raw = (tmp_path / "a.wav").read_bytes()
    pipe(monkeypatch, raw[:40] + b"\xff" * 4 + raw[44:])
    np.testing.assert_allclose(next(read_argument("-")).content.samples, noise(0.01), atol=1e-4)
    x = torch.arange(3.0)
    np.save(tmp_path / "x.npy", x.numpy())
    np.savez(tmp_path / "x.npz", x.numpy())
    torch.save(x, tmp_path / "x.pt")
    safetensors.torch.save_file({"arr_0": x}, tmp_path / "x.safetensors")
    for path in tmp_path.glob("x.*"):
        pipe(monkeypatch, path.read_bytes())
        assert_same(next(read_argument("-")).content, (x,))


def test_a_pipe_with_no_inputs_is_refused(monkeypatch):
    for content, message in (
        (b"", "standard input holds no inputs"),
        (b"ID3\0\xff", "standard input.* text"),
    ):
        pipe(monkeypatch, content)
        with pytest.raises(IntarsiaError, match=message):
            read_path(Path("-"))
    keyboard, terminal = os.openpty()
    with (
        os.fdopen(keyboard),
        os.fdopen(terminal) as stdin,
        pytest.raises(IntarsiaError, match="nothing is piped"),
    ):
        monkeypatch.setattr(sys, "stdin", stdin)
        read_argument("-")


@pytest.mark.parametrize(
    ("extractor", "options", "fits", "too_long"),
    [
        ("WhisperFeatureExtractor", {"chunk_length": 1}, 1, 1 + 1 / 16_000),
        ("ASTFeatureExtractor", {"max_length": 100}, 1, 1.1),
        ("ClapFeatureExtractor", {"sampling_rate": 16_000, "max_length_s": 1, "frequency_max": 8000}, 1, 1.1),
        ("ClvpFeatureExtractor", {"default_audio_length": 1}, 1, 1.1),
        ("Wav2Vec2FeatureExtractor", {}, 40, None),
        ("SeamlessM4TFeatureExtractor", {}, 1.0143, None),
    ],
)
@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_every_processor_that_cuts_a_sound_is_found_out(extractor, options, fits, too_long):
    processor = Processor("audio", getattr(transformers, extractor)(**options), None, {})
    for seconds in filter(None, (0.3, fits, too_long)):
        for samples in (noise(seconds), 0 * noise(seconds)):
            assert processor.is_cut(Item("a", "audio", Sound(samples, 16_000))) == (seconds == too_long)


def test_a_long_sound_is_cut_only_on_request(tmp_path, capsys):
    sizes = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    config = transformers.WhisperConfig(**sizes, max_source_positions=50, is_encoder_decoder=False)
    for part in (
        transformers.WhisperForAudioClassification(config),
        transformers.WhisperFeatureExtractor(chunk_length=1),
    ):
        part.save_pretrained(tmp_path / "whisper")
    artifact, short, long, output = (tmp_path / name for name in ("m", "1.wav", "2.wav", "out.npy"))
    write_wav(short, noise(1))
    write_wav(long, noise(2))
    in_process("optimize", tmp_path / "whisper", "-o", artifact, "--samples", long, *QUICK)
    with pytest.raises(IntarsiaError, match=r"2\.wav' lasts 2 s.* first 1 s.*--truncate"):
        in_process("run", artifact, short, long, "-o", output)
    assert not output.exists()
    in_process("run", artifact, short, long, "-o", output, "--truncate")
    assert np.array_equal(*np.load(output))
    assert "1 of 2 sounds are longer" in capsys.readouterr().err
