"""A transcript as SubRip or WebVTT."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from intarsia import files
from intarsia.api.predictions import Outcome, Prediction
from intarsia.errors import InputError
from intarsia.inputs.items import Failure, Item

SUFFIXES = (".srt", ".vtt")
# A blank line would end the cue.
_SPACES = re.compile(r"[\s\0-\x1f\x7f-\x9f]+")
# SubRip has no escapes, so an invisible joiner breaks up what a player would take for a tag or for times.
_SUBRIP_MARKUP = re.compile(r"<(?=\s*/?\s*\w)|\{(?=\\|\w:)|\\(?=[Nnh])|--(?=>)")


def one_recording(items: Iterable[Item | Failure], path: Path) -> list[Item | Failure]:
    first, *others = itertools.islice(items, 2)
    if others or (isinstance(first, Item) and first.modality != "audio"):
        raise InputError(f"{path} holds the subtitles of one recording. Give one sound, or write to .jsonl.")
    return [first]


def write_subtitles(path: Path, outcomes: Iterable[Outcome]) -> Path:
    segments = [x for each in outcomes if isinstance(each, Prediction) for x in each.reading["segments"]]
    with files.atomic_path(path) as scratch:
        scratch.write_bytes(subtitles_of(segments, is_web=path.suffix == ".vtt").encode())
    return path


def subtitles_of(segments: Iterable[Mapping[str, Any]], is_web: bool) -> str:
    return "".join(["WEBVTT\n\n" if is_web else "", *_cues(segments, is_web)])


def _cues(segments: Iterable[Mapping[str, Any]], is_web: bool) -> Iterator[str]:
    """In order, and each with some text and some length."""
    numbers, end = itertools.count(1), 0
    for segment in segments:
        if text := _SPACES.sub(" ", segment["text"]).strip():
            start = max(round(1000 * segment["start"]), end)
            end = max(round(1000 * segment["end"]), start + 1)
            times = f"{_clock(start)} --> {_clock(end)}"
            if is_web:
                yield f"{times}\n{html.escape(text, quote=False)}\n\n"
            else:
                text = _SUBRIP_MARKUP.sub("\\g<0>\u2060", text)
                yield f"{next(numbers)}\n{times.replace('.', ',')}\n{text}\n\n"


def _clock(milliseconds: int) -> str:
    minutes, seconds = divmod(milliseconds / 1000, 60)
    return f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
