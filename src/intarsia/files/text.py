"""Text as people save it."""

import io
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from intarsia.errors import InputError
from intarsia.units import format_bytes

MAX_TEXT_BYTES = 64 * 2**20
MARKDOWN_FENCE = re.compile(r"\s*(`{3,}|~{3,})\w*[\s,;|]*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MOST_CHAOS = 0.2
_SAMPLE_BYTES = 2**20


def decode_lines(stream: IO[bytes], longest: int = -1) -> Iterator[str]:
    """The lines of a stream in UTF-8, UTF-16, UTF-32 or Windows-1252, with their ends made `\\n`.

    A line that is valid UTF-8 is read as that. Bytes that are no text are kept for `fault_in_text` to find.
    """
    import charset_normalizer.utils

    raw = io.BufferedReader(stream)  # type: ignore[type-var]
    marked, _ = charset_normalizer.utils.identify_sig_or_bom(raw.peek())
    encoding = marked if marked in ("utf_16", "utf_32") else "utf_8_sig"
    with io.TextIOWrapper(raw, encoding, "surrogateescape") as text:
        # Nothing has to be known until a line isn't UTF-8, so a pipe's lines go out as they come.
        sample = io.StringIO()
        while (line := text.readline(longest)) and (line.isascii() or not _SURROGATE.search(line)):
            if not line.isascii() and sample.tell() < _SAMPLE_BYTES:
                sample.write(line)
            yield line
        ahead = [line, *text.readlines(_SAMPLE_BYTES)] if line else []
        is_windows = not marked and _is_windows_1252(sample.getvalue() + "".join(ahead))
        for line in itertools.chain(ahead, iter(lambda: text.readline(longest), "")):
            if is_windows and _SURROGATE.search(line):
                yield line.encode(errors="surrogateescape").decode("cp1252", "surrogateescape")
            else:
                yield line


def fault_in_text(text: str) -> str:
    if "\0" in text:
        return "this is not Unicode text, since it holds NUL bytes. Save it as UTF-8"
    return "this is not Unicode text. Save it as UTF-8" if _SURROGATE.search(text) else ""


def read_lines(path: Path) -> Iterator[str]:
    """As `decode_lines`, for a file that must be text throughout."""
    try:
        for number, line in enumerate(decode_lines(path.open("rb"), MAX_TEXT_BYTES), 1):
            if fault := fault_in_text(line):
                raise InputError(f"{path}, line {number}: {fault}.")
            yield line
    except UnicodeError as error:
        raise InputError(f"{path} is not Unicode text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error


def read_text(path: Path) -> str:
    """All of `read_lines`, up to a limit."""
    text = io.StringIO()
    for line in read_lines(path):
        text.write(line)
        if text.tell() > MAX_TEXT_BYTES:
            raise InputError(f"{path} is over {format_bytes(MAX_TEXT_BYTES)}, the limit for text. Split it.")
    return text.getvalue()


def _is_windows_1252(sample: str) -> bool:
    """`sample` was read as UTF-8. Among more code pages, a guess is often wrong."""
    invalid = len(_SURROGATE.findall(sample))
    valid = len(sample) - len(sample.encode("ascii", "ignore")) - invalid
    # A code page makes few valid sequences, and only by chance. With more, this is UTF-8 with damage.
    if invalid <= 10 * valid:
        return False
    import charset_normalizer

    raw = sample.encode(errors="surrogateescape")
    matches = charset_normalizer.from_bytes(
        raw, threshold=math.inf, cp_isolation=["cp1252"], preemptive_behaviour=False
    )
    return any(match.chaos < _MOST_CHAOS for match in matches)
