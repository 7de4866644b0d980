"""The items that an argument names: a text, a file, a folder or the pipe."""

import io
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from intarsia import files
from intarsia.errors import InputError, IntarsiaError, summarize, warn_of_fallback
from intarsia.inputs.pictures import read_picture
from intarsia.inputs.sounds import Sound, read_wav
from intarsia.inputs.tensor_files import read_tensors
from intarsia.units import format_bytes

Modality = Literal["text", "image", "audio", "tensors"]
_SUFFIXES: dict[Modality, tuple[str, ...]] = {
    "text": (".txt", ".text", ".md"),
    "image": (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff"),
    "audio": (".wav",),
    "tensors": (".npy", ".npz", ".safetensors", ".pt", ".pth"),
}
_MODALITY_OF = {suffix: modality for modality, suffixes in _SUFFIXES.items() for suffix in suffixes}
_OTHER_FILES = (".csv", ".tsv", ".json", ".jsonl", ".pdf")
_OTHER_MEDIA = (
    *(".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".wma", ".amr"),
    *(".heic", ".heif", ".jxl", ".jp2", ".svg", ".ppm", ".pgm", ".pbm", ".tga", ".exr", ".dng", ".dcm"),
    *(".mp4", ".mov", ".avi", ".mkv", ".webm"),
)
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")
# How to read what comes through a pipe, if it is no text. Pillow tells images apart by itself.
_STARTS = {
    rb"RIFF....WAVE": ".wav",
    rb"\x93NUMPY": ".npy",
    rb"PK\x03\x04.{26}[^/\0]+/data\.pkl": ".pt",
    rb"PK\x03\x04": ".npz",
    rb"....\0\0\0\0\{": ".safetensors",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0\0\0\0|\0...ftypavi": ".png",
}
_MOST_PIPED_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Item:
    """`content` is a string, a PIL image, a `Sound`, or tensors in a tuple or a dict.

    `place` is the file and the line that a text came from.
    """

    label: str
    modality: Modality
    content: Any
    place: str = ""

    @property
    def name(self) -> str:
        """For a message."""
        shown = repr(self.label[:60] if self.modality == "text" else self.label)
        return f"{shown} ({self.place})" if self.place else shown


def trial_item(modality: Modality) -> Item:
    """An input to try a model on, where its answer doesn't matter."""
    random = np.random.default_rng(0)
    if modality == "image":
        return Item(
            "a trial image", modality, Image.fromarray(random.integers(0, 256, (224, 224, 3), np.uint8))
        )
    if modality == "audio":
        return Item(
            "a trial sound", modality, Sound(random.normal(0, 0.1, 16_000).astype(np.float32), 16_000)
        )
    return Item(text := "One Text, to try the Model on.", "text", text)


def read_argument(argument: str) -> list[Item]:
    """The items in the file or folder that the argument names, or in the pipe. Anything else is a text.

    Each line of a text file is an item, even a blank one, so that results line up with the file.
    """
    if argument == "-":
        return _read_pipe()
    path = Path(argument)
    try:
        exists = bool(argument) and path.exists()
    except (OSError, ValueError):
        exists = False  # Too long for a file's name.
    looks_like_file = path.suffix.lower() in (*_MODALITY_OF, *_OTHER_FILES, *_OTHER_MEDIA) and not any(
        map(str.isspace, argument)
    )
    # A word may happen to be the name of a folder.
    is_word = exists and not path.suffix and "/" not in argument
    return (
        _read_path(path)
        if looks_like_file or (exists and not is_word)
        else [Item(argument, "text", argument)]
    )


def read_path(path: Path) -> list[Item]:
    """Samples: as `read_argument` for a file, a folder or the pipe, less the blank lines."""
    items = _read_pipe() if str(path) == "-" and not path.exists() else _read_path(path)
    return [item for item in items if item.label]


def _read_path(path: Path) -> list[Item]:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}. Check the path.")
    paths = _inputs_in(path) if path.is_dir() else [path]
    return _some([item for file in paths for item in _read_file(file, str(file))], str(path))


def _some(items: list[Item], source: str) -> list[Item]:
    if not any(item.label for item in items):
        raise InputError(f"{source} holds no inputs. Intarsia reads {', '.join(_MODALITY_OF)}.")
    return items


def _inputs_in(folder: Path) -> list[Path]:
    """Notes and tables may lie beside the inputs. A picture or a sound is an input, in any format."""
    paths = list(_walk(folder, frozenset()))
    inputs = [path for path in paths if path.suffix.lower() in (*_MODALITY_OF, *_OTHER_MEDIA)]
    if inputs and (others := sorted(set(paths).difference(inputs))):
        warn_of_fallback(
            f"{len(others)} of the {len(paths)} files in {folder} are of no type that Intarsia reads, and "
            f"are left out: {', '.join(str(path.relative_to(folder)) for path in others[:5])}"
            f"{', ...' if len(others) > 5 else '.'}"
        )
    return inputs


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Through links too, but not round in a circle. `rglob` passes over links and unreadable folders."""
    if (real := folder.resolve()) in above:
        return
    try:
        for path in sorted(folder.iterdir()):
            if not path.name.startswith(".") and path.name.lower() not in _SYSTEM_FILES:
                yield from _walk(path, above | {real}) if path.is_dir() else [path]
    except OSError as error:
        raise InputError(f"Can't read the folder {folder}: {error.strerror}.") from error


def _read_pipe() -> list[Item]:
    source = "standard input"
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("- stands for standard input, but nothing is piped in. Pipe a file in, or name it.")
    raw = sys.stdin.buffer.read(_MOST_PIPED_BYTES + 1)
    if not raw:
        raise InputError("standard input holds no inputs, since the pipe was empty.")
    if len(raw) > _MOST_PIPED_BYTES:
        raise InputError(
            f"Over {format_bytes(_MOST_PIPED_BYTES)} were piped in, which is the limit. Name a file."
        )
    suffix = next((suffix for start, suffix in _STARTS.items() if re.match(start, raw, re.DOTALL)), ".txt")
    with tempfile.NamedTemporaryFile(suffix=suffix) as file:
        file.write(raw)
        file.flush()
        try:
            return _some(list(_read_file(Path(file.name), source)), source)
        except InputError as error:
            raise InputError(str(error).replace(file.name, source)) from error


def _read_file(path: Path, source: str) -> Iterator[Item]:
    modality = _MODALITY_OF.get(path.suffix.lower() or ".txt")
    if modality is None:
        raise InputError(
            f"Can't read {path}: its type is unknown. Convert it to one of {', '.join(_MODALITY_OF)}."
        )
    try:
        if modality == "text":
            # Only a line feed ends a line, whereas `splitlines` also cuts at a form feed and the like.
            for number, line in enumerate(map(str.strip, io.StringIO(files.read_text(path))), 1):
                yield Item(line, "text", line, f"{source}, line {number}")
        else:
            reader = {"image": read_picture, "audio": read_wav, "tensors": read_tensors}[modality]
            yield Item(source, modality, reader(path))
    except IntarsiaError:
        raise
    except Exception as error:
        raise InputError(
            f"Can't read {path} as {modality} ({summarize(error)}). Check or convert the file."
        ) from error
