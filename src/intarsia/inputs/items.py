"""The items that an argument names: a text, a file, a folder or the pipe."""

import contextlib
import io
import itertools
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from intarsia import files
from intarsia.errors import InputError, IntarsiaError, summarize, warn_of_fallback
from intarsia.inputs import texts
from intarsia.inputs.sounds import Sound, read_sound
from intarsia.inputs.tensor_files import read_tensors

Modality = Literal["text", "image", "audio", "tensors"]
PLURALS = {"text": "texts", "image": "pictures", "audio": "sounds", "tensors": "tensor files"}
_SUFFIXES: dict[Modality, tuple[str, ...]] = {
    "text": (".txt", ".text", ".md", *texts.TABLES, *texts.JSON),
    "image": (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff"),
    "audio": (
        ".wav",
        ".mp3",
        ".flac",
        ".ogg",
        ".oga",
        ".opus",
        ".m4a",
        ".aac",
        ".aif",
        ".aiff",
        ".wma",
        ".amr",
    ),
    "tensors": (".npy", ".npz", ".safetensors", ".pt", ".pth"),
}
_MODALITY_OF = {suffix: modality for modality, suffixes in _SUFFIXES.items() for suffix in suffixes}
_TABLES = (*texts.TABLES, *texts.JSON)
_OTHER_FILES = {
    suffix: advice
    for suffixes, advice in {
        ".xlsx .xlsm .xls .ods": "it is a spreadsheet. Save it as .csv, and name its column with --column",
        ".gz .bz2 .xz .zst": "it is compressed. Unpack it, or pipe it in unpacked, as in "
        "`zcat FILE | intarsia run MODEL -`",
        ".zip": "it is an archive. Unpack it, and name the file or the folder",
        ".parquet": "it is a Parquet table. Save it as .csv or .jsonl, and name its column with --column",
        ".pdf .docx": "it is a document. Save its text as .txt, with one input a line",
    }.items()
    for suffix in suffixes.split()
}
_OTHER_MEDIA = (
    *(".heic", ".heif", ".jxl", ".jp2", ".svg", ".ppm", ".pgm", ".pbm", ".tga", ".exr", ".dng", ".dcm"),
    *(".mp4", ".mov", ".avi", ".mkv", ".webm"),
)
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")
# How to read what comes through a pipe, if it is no text. Pillow and FFmpeg tell their formats apart.
_STARTS = {
    rb"R(IFF|F64)....WAVE|FORM....AIF|fLaC[\0\x80]|OggS\0|\0...ftyp(M4A|mp4|iso)": ".wav",
    rb"ID3[\2-\4]\0|\xff[\xe2\xe3\xf1-\xf3\xf9-\xfb]": ".mp3",
    rb"\x93NUMPY": ".npy",
    rb"PK\x03\x04.{26}[^/\0]+/data\.pkl": ".pt",
    rb"PK\x03\x04.*(xl/workbook|xl/worksheets|opendocument\.spreadsheet)": ".xlsx",
    rb"PK\x03\x04": ".npz",
    rb"\x1f\x8b\x08|BZh[1-9]1AY&SY|\xfd7zXZ\0|\x28\xb5\x2f\xfd": ".gz",
    rb"PAR1\x15": ".parquet",
    rb"....\0\0\0\0\{": ".safetensors",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0\0\0\0|\0...ftypavi": ".png",
}
_MOST_SAMPLES = 4096


@dataclass(frozen=True)
class Item:
    """`content` is a string or a pair of them, a PIL image, a `Sound`, or tensors in a tuple or a dict.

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

    @property
    def kind(self) -> str:
        """For a message."""
        return f"a {PLURALS[self.modality].removesuffix('s')}"

    def after(self, first: str) -> "Item":
        """The pair of that text and this one."""
        return Item(f"{first}\t{self.label}", "text", (first, self.content), self.place)

    def parted(self) -> "Item":
        """The pair that a text with one tab holds. Any other item stays as it is."""
        if not isinstance(self.content, str) or self.content.count("\t") != 1:
            return self
        return Item(self.label, "text", tuple(self.content.split("\t")), self.place)


@dataclass(frozen=True)
class Failure:
    """Stands in the place of an input that can't be read or run. The `message` says where that is."""

    label: str
    message: str


@dataclass(frozen=True)
class Argument:
    """What one argument of a command holds. With `is_text`, it is itself a text, or a file of texts."""

    items: Iterable[Item | Failure]
    is_text: bool


def trial_item(modality: Modality) -> Item:
    """An input to try a model on, where its answer doesn't matter."""
    random = np.random.default_rng(0)
    if modality == "image":
        from PIL import Image

        return Item(
            "a trial image", modality, Image.fromarray(random.integers(0, 256, (224, 224, 3), np.uint8))
        )
    if modality == "audio":
        return Item(
            "a trial sound", modality, Sound(random.normal(0, 0.1, 16_000).astype(np.float32), 16_000)
        )
    return Item(text := "One Text, to try the Model on.", "text", text)


def read_argument(argument: str, columns: Sequence[str] = ()) -> Iterator[Item | Failure]:
    """The items in the file or folder that the argument names, or in the pipe. Anything else is a text.

    They are read as they are asked for, but a wrong path is refused at once.
    """
    if argument == "-":
        return _read_pipe(columns)
    if _is_path(argument, columns):
        return _read_path(Path(argument), columns)
    return iter([Item(argument, "text", argument)])


def read_arguments(arguments: Sequence[str], columns: Sequence[str]) -> list[Argument]:
    """If all they hold is one bad input, such as a table that lacks the column, it is refused at once."""
    streams = [read_argument(argument, columns) for argument in arguments]
    if len(streams) == 1:
        opening = list(itertools.islice(streams[0], 2))
        if len(opening) == 1 and isinstance(opening[0], Failure):
            raise InputError(opening[0].message)
        streams = [itertools.chain(opening, streams[0])]
    return [Argument(items, _is_text(word, columns)) for word, items in zip(arguments, streams, strict=True)]


def items_of(arguments: Iterable[Argument]) -> Iterator[Item | Failure]:
    return itertools.chain.from_iterable(argument.items for argument in arguments)


def is_piped_in(path: Path) -> bool:
    """Whether standard input is this very file."""
    try:
        return os.path.samestat(os.fstat(sys.stdin.fileno()), path.stat())
    except (AttributeError, OSError, ValueError):
        return False  # It is closed, or no file.


def files_among(arguments: Sequence[str], columns: Sequence[str], in_folders: bool) -> list[Path]:
    """Those that `read_argument` would read."""
    paths = [Path(argument) for argument in arguments if _is_path(argument, columns)]
    inside = (file for path in paths if in_folders and path.is_dir() for file in _walk(path, frozenset()))
    wanted = _suffixes_in_folders(columns)
    return [*paths, *(file for file in inside if file.suffix.lower() in wanted)]


def _is_path(argument: str, columns: Sequence[str]) -> bool:
    path = Path(argument)
    try:
        exists = bool(argument) and path.exists()
    except (OSError, ValueError):
        exists = False  # Too long for a file's name.
    looks_like_file = path.suffix.lower() in (*_MODALITY_OF, *_OTHER_FILES, *_OTHER_MEDIA) and not any(
        map(str.isspace, argument)
    )
    # A word may happen to be the name of a folder.
    is_word = exists and not path.suffix and "/" not in argument and not columns
    return looks_like_file or (exists and not is_word)


def _is_text(argument: str, columns: Sequence[str]) -> bool:
    if not _is_path(argument, columns):
        return argument != "-"
    return not (path := Path(argument)).is_dir() and _MODALITY_OF.get(path.suffix.lower() or ".txt") == "text"


def read_path(path: Path, columns: Sequence[str] = ()) -> list[Item]:
    """Samples: as `read_argument`, less the blank lines. Of very many, some are kept from all over."""
    is_pipe = str(path) == "-" and not path.exists()
    items = _read_pipe(columns) if is_pipe else _read_path(path, columns)
    kept: list[Item] = []
    step = 1
    for count, item in enumerate(item for item in items if not _is_blank(item)):
        if isinstance(item, Failure):
            raise InputError(item.message)
        if count % step == 0:
            kept.append(item)
        if len(kept) > _MOST_SAMPLES:
            kept, step = kept[::2], 2 * step
    return kept


def _read_path(path: Path, columns: Sequence[str]) -> Iterator[Item | Failure]:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}. Check the path.")
    paths = _inputs_in(path, columns) if path.is_dir() else [path]
    return _some((item for file in paths for item in _read_file(file, columns)), str(path))


def _is_blank(item: Item | Failure) -> bool:
    return isinstance(item, Item) and not item.label.strip()


def _some(items: Iterator[Item | Failure], source: str) -> Iterator[Item | Failure]:
    opening = []
    for item in items:
        opening.append(item)
        if not _is_blank(item):
            yield from opening
            yield from items
            return
    yield Failure(source, f"{source} holds no inputs: it is blank, or has only a header.")


def _suffixes_in_folders(columns: Sequence[str]) -> set[str]:
    """Notes and tables may lie beside the inputs. A picture or a sound is an input, in any format."""
    return set(_TABLES) if columns else {*_MODALITY_OF, *_OTHER_MEDIA}.difference(_TABLES)


def _inputs_in(folder: Path, columns: Sequence[str]) -> list[Path]:
    wanted, paths = _suffixes_in_folders(columns), list(_walk(folder, frozenset()))
    inputs = [path for path in paths if path.suffix.lower() in wanted]
    if not inputs:
        known = ", ".join(suffix for suffix in _MODALITY_OF if suffix in wanted)
        tables = "" if columns else ", and tables with --column"
        raise InputError(f"{folder} holds no inputs. Intarsia reads {known}{tables}.")
    if others := sorted(set(paths).difference(inputs)):
        kind = "no tables" if columns else "tables or of no type that Intarsia reads"
        warn_of_fallback(
            f"{len(others)} of the {len(paths)} files in {folder} are {kind}, and "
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


def _read_pipe(columns: Sequence[str]) -> Iterator[Item | Failure]:
    source = "standard input"
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("- stands for standard input, but nothing is piped in. Pipe a file in, or name it.")
    pipe = io.BufferedReader(sys.stdin.buffer) if not sys.stdin.closed else None  # type: ignore[type-var]
    if pipe is None or not (start := pipe.peek()):
        raise InputError("standard input holds no inputs, since the pipe was empty.")
    suffix = next((suffix for mark, suffix in _STARTS.items() if re.match(mark, start, re.DOTALL)), None)
    if suffix is None:
        return _some(_caught(_read_texts(pipe, source, "", columns), source, "text"), source)
    with pipe, contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.NamedTemporaryFile(suffix=suffix))
        shutil.copyfileobj(pipe, file)
        file.flush()
        (item,) = _read_file(Path(file.name), columns)
        if isinstance(item, Item) and item.modality == "audio":
            # A long sound is read from its file later.
            weakref.finalize(item.content, stack.pop_all().close)
    if isinstance(item, Failure):
        return iter([Failure(source, item.message.replace(file.name, source))])
    return iter([Item(source, item.modality, item.content)])


def _read_file(path: Path, columns: Sequence[str]) -> Iterator[Item | Failure]:
    suffix, source = path.suffix.lower() or ".txt", str(path)
    modality = _MODALITY_OF.get(suffix)

    def read() -> Iterator[Item | Failure]:
        if modality is None:
            unknown = f"its type is unknown. Convert it to one of {', '.join(_MODALITY_OF)}"
            raise InputError(f"Can't read {path}: {_OTHER_FILES.get(suffix, unknown)}.")
        if modality == "text":
            with path.open("rb") as file:
                yield from _read_texts(file, source, suffix, columns)
        else:
            from intarsia.inputs.pictures import read_picture

            reader = {"image": read_picture, "audio": read_sound, "tensors": read_tensors}[modality]
            yield Item(source, modality, reader(path))

    return _caught(read(), source, modality)


def _read_texts(
    stream: IO[bytes], source: str, suffix: str, columns: Sequence[str]
) -> Iterator[Item | Failure]:
    for row in texts.read_rows(files.decode_lines(stream), source, suffix, columns):
        label, place = "\t".join(row.texts), f"{source}, {row.place}"
        if row.problem:
            yield Failure(label, f"{place}: {row.problem}.")
        else:
            yield Item(label, "text", tuple(row.texts) if len(row.texts) > 1 else label, place)


def _caught(items: Iterable[Item | Failure], source: str, modality: str | None) -> Iterator[Item | Failure]:
    """A file that can't be read, or read further, loses no other file."""
    try:
        yield from items
    except IntarsiaError as error:
        yield Failure(source, str(error))
    except Exception as error:
        yield Failure(source, f"Can't read {source} as {modality} ({summarize(error)}). Check or convert it.")
