"""The texts in a stream of lines: one a line, or from the columns of a table or of JSON Lines."""

import csv
import difflib
import itertools
import json
import re
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from intarsia import files
from intarsia.errors import InputError, suggest, warn_of_fallback
from intarsia.units import plural

TABLES = (".csv", ".tsv")
JSON = (".jsonl", ".ndjson", ".json")
_SEPARATORS = ",\t;|"
# For a table of one column, in which a spreadsheet leaves other countries' separators unquoted.
_NO_SEPARATOR = "\0"
_OPENING_LINES = 30
# How far a quotation mark that is never closed is followed.
_MOST_CELL_CHARACTERS = 2**24
_MARKDOWN_RULE = re.compile(r"[|\s:]*-[-|\s:]*")
# What a column is likely to be called: a few words, which are no number and no sentence.
_NAME = re.compile(r"(?![-+$€£.]?\d)(\S+\s+){0,3}\S*(?<![.!?])")
_Line = tuple[int, str]


class Row(NamedTuple):
    """A row with a `problem` has its raw line for a text."""

    place: str
    texts: Sequence[str]
    problem: str = ""


def read_rows(lines: Iterable[str], source: str, suffix: str, columns: Sequence[str]) -> Iterator[Row]:
    """Raises if the whole is unusable. Each plain line is a row, even a blank one."""
    # Files that were joined have a byte-order mark each.
    numbered = enumerate((line.removeprefix("\ufeff") for line in lines), 1)
    if not columns and suffix not in (*TABLES, *JSON):
        rows: Iterator[Row] = (Row(f"line {number}", [line.strip()]) for number, line in numbered)
    else:
        numbered = itertools.dropwhile(lambda line: _is_filler(line[1]), numbered)  # type: ignore[assignment]
        if not (opening := list(itertools.islice(numbered, _OPENING_LINES))):
            return
        whole = itertools.chain(opening, numbered)
        if suffix in JSON or (suffix not in TABLES and opening[0][1].lstrip().startswith(("{", "["))):
            rows = _json_rows(whole, source, columns)
        else:
            rows = _table_rows(whole, _find_header(opening, source, columns), source)
    for row in rows:
        problem = next(filter(None, map(files.fault_in_text, row.texts)), "")
        yield row._replace(problem=problem) if problem else row


def _is_filler(line: str) -> bool:
    return not line.strip() or bool(files.MARKDOWN_FENCE.fullmatch(line))


def _matches(column: str, names: Sequence[str]) -> list[int]:
    """Case and spaces tell names apart only where they have to."""

    def plain(name: str) -> str:
        return re.sub(r"[\s_*-]", "", unicodedata.normalize("NFKC", name).casefold())

    exact = [index for index, name in enumerate(names) if name.strip() == column]
    return exact or [index for index, name in enumerate(names) if plain(name) == plain(column)]


def _lacks_column(source: str, columns: Sequence[str], names: Sequence[str]) -> InputError:
    known = [name.strip()[:60] for name in names if name.strip()]
    if not columns:
        return InputError(
            f"{source} has the columns {', '.join(map(repr, known))}. Name the text's with --column NAME."
        )
    column = next((column for column in columns if not _matches(column, names)), columns[0])
    return InputError(f"{source} has no column {column!r}. {suggest(column, known)}")


def _json_rows(lines: Iterator[_Line], source: str, columns: Sequence[str]) -> Iterator[Row]:
    records = ((number, line) for number, line in lines if not _is_filler(line))
    starts = list(itertools.islice(records, 2))
    records = itertools.chain(starts, records)  # type: ignore[assignment]
    first = starts[0][1].lstrip()
    values: Iterator[tuple[str, str, Any]]
    if first.startswith("[") and (len(starts) == 1 or isinstance(_parse(first), Exception)):
        if isinstance(array := _parse("".join(line for _, line in records)), Exception):
            raise InputError(f"{source} is neither one JSON array nor an object on each line: {array}.")
        values = ((f"item {number}", "", value) for number, value in enumerate(array, 1))
    else:
        values = ((f"line {number}", line.strip(), _parse(line)) for number, line in records)
    opening = list(itertools.islice(values, _OPENING_LINES))
    keys = list(dict.fromkeys(key for *_, value in opening if isinstance(value, dict) for key in value))
    columns = columns or (keys if len(keys) == 1 else ())
    if keys and not (columns and all(_matches(column, keys) for column in columns)):
        # A key may first appear later, but then every row so far is lost: more likely, the name is wrong.
        raise _lacks_column(source, columns, keys)
    for place, line, value in itertools.chain(opening, values):
        try:
            yield Row(place, [_field(value, column) for column in columns] or [_string(value, "this")])
        except ValueError as error:
            yield Row(place, [line], str(error))


def _parse(text: str) -> Any:
    """The value, or the error."""
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        return ValueError(error.msg.removesuffix(" at"))
    except (ValueError, RecursionError):
        return ValueError("it is too deep or too long")


def _field(record: Any, column: str) -> str:
    if not isinstance(record, Mapping):
        _string(record, "this", wanted=f"an object with the key {column!r}")
        raise ValueError(f"this is a string, and must be an object with the key {column!r}")
    if column not in record:
        if len(found := _matches(column, keys := list(record))) != 1:
            raise ValueError(f"this object has no key {column!r}. Add it, or remove the row")
        column = keys[found[0]]
    return _string(record[column], repr(column))


def _string(value: Any, name: str, wanted: str = "a string") -> str:
    if isinstance(value, Exception):
        raise ValueError(f"this is not JSON on one line: {value}")
    if not isinstance(value, str):
        raise ValueError(f"{name} is {json.dumps(value)[:40]}, and must be {wanted}")
    return value


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    positions: list[int]


def _find_header(opening: Sequence[_Line], source: str, columns: Sequence[str]) -> _Header:
    """The first line that names the columns. A title may stand above it, but no other header."""
    lines = [line[: 2**16] for _, line in opening]
    split = [
        {separator: _cells(line, separator) for separator in (_NO_SEPARATOR, *_SEPARATORS)} for line in lines
    ]
    for at, ((number, _), ways) in enumerate(zip(opening, split, strict=True)):
        fits = [way for way in ways.items() if columns and all(_matches(name, way[1]) for name in columns)]
        if not fits:
            continue
        separator, names = max(fits, key=lambda way: len(way[1]))
        if rival := _header_above(lines[: at + 1], separator):
            raise InputError(
                f"{_lacks_column(source, columns, rival)} If line {number} is the header, and no row, "
                "put an empty line above it."
            )
        for column in columns:
            if len(_matches(column, names)) > 1:
                raise InputError(f"{source} has two columns named {column!r}. Rename one.")
        return _Header(number, separator, names, [_matches(column, names)[0] for column in columns])
    if problem := files.fault_in_text(opening[0][1]):
        raise InputError(f"{source}, line {opening[0][0]}: {problem}.")
    raise _lacks_column(source, columns, _likeliest_header(lines, split, columns))


def _header_above(lines: Sequence[str], separator: str) -> list[str]:
    """The names of an earlier header, if the last line is more likely one of its rows than under a title."""
    *above, last = lines
    width = len(_cells(last, separator))
    block = list(itertools.takewhile(lambda line: any(_cells(line, separator)), reversed(above)))
    for line in reversed(block):
        names = _cells(line, separator)
        if width == 1:
            # A title has several words.
            is_header = len(line.split()) == 1 and line[0].isalpha() and not line.startswith("sep=")
        else:
            # An index has no name, and in a title a space follows each comma.
            is_spaced_alike = (f"{separator} " in line) <= (f"{separator} " in last)
            is_header = len(names) == width and all(names[1:]) and is_spaced_alike and _are_names(names)
        if is_header:
            return max((names, *(_cells(line, other) for other in _SEPARATORS)), key=len)
    return []


def _likeliest_header(
    lines: Sequence[str], split: Sequence[Mapping[str, list[str]]], columns: Sequence[str]
) -> list[str]:
    """For a message: the first line, unless that has one cell and a line of names follows."""
    shapes = Counter((separator, len(cells)) for ways in split for separator, cells in ways.items())
    usual = [
        shape
        for shape, count in shapes.items()
        if shape[1] > 1 and (2 * count > len(split) or len(split[0][shape[0]]) == shape[1])
    ]
    separator, _ = max(usual, key=shapes.__getitem__, default=(_NO_SEPARATOR, 1))
    first = split[0][separator]
    if any(difflib.get_close_matches(column, first) for column in columns):
        return first
    # A spreadsheet pads a title with empty cells.
    is_title = len(first) > 2 and not any(first[1:])
    for line, ways in zip(lines, split, strict=True):
        if any((names := ways[separator])[1:]) and not line.startswith("#"):
            is_prose = separator == "," and ", " in line
            return names if is_title or (_are_names(names) and not is_prose) else first
    return first


def _are_names(cells: Sequence[str]) -> bool:
    return all(map(_NAME.fullmatch, cells)) and not cells[0].startswith("#")


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _table_rows(lines: Iterator[_Line], header: _Header, source: str) -> Iterator[Row]:
    width = max(at for at, name in enumerate(header.names) if name) + 1
    body = itertools.dropwhile(lambda line: line[0] <= header.line, lines)
    # Empty rows move the results after them. Those at the end move none.
    empty = between = first_empty = 0
    for number, line, cells in _records(body, header.separator, len(header.names)):
        place, problem = f"line {number}", ""
        if cells is None:
            problem = (
                'its quotation marks don\'t pair up. Put the cell in quotes, and write each " in it as ""'
            )
        elif not line.strip() or (len(header.names) > 1 and not any(cells)):
            empty, first_empty = empty + 1, first_empty or number
            continue
        elif _is_filler(line) or (len(header.names) > 1 and _is_no_row(line, cells, header)):
            continue
        elif any(cells[width:]):
            problem = f"it has more cells than the header. Put quotes around any with a {header.separator!r}"
        elif len(cells) <= (last := max(header.positions)):
            problem = f"it ends before the column {header.names[last]!r}. Complete the row, or remove it"
        else:
            yield Row(place, [cells[at] for at in header.positions])
        if problem:
            yield Row(place, [line.strip()], problem)
        between = empty
    if between:
        warn_of_fallback(
            f"{source} has {plural(between, 'empty row')} among its inputs, from line {first_empty} on. "
            "An empty row is left out, so the results after it don't line up with their rows. Remove it, "
            "or fill it in."
        )


def _is_no_row(line: str, cells: list[str], header: _Header) -> bool:
    """The header of a second file, or the rule that Markdown draws under a header."""
    is_rule = header.separator == "|" and bool(_MARKDOWN_RULE.fullmatch(line))
    return cells == header.names or is_rule


def _records(
    lines: Iterator[_Line], separator: str, width: int
) -> Iterator[tuple[int, str, list[str] | None]]:
    """Each record's first line, and its cells. A stray quotation mark spoils only its own line."""
    waiting = deque[_Line]()
    padding = re.compile(f'(?<=") +(?=[{separator}]|$)')

    def take() -> _Line | None:
        return waiting.popleft() if waiting else next(lines, None)

    def parse(first: _Line, tidy: Callable[[str], str]) -> list[str] | None:
        taken: list[_Line] = []

        def record() -> Iterator[str]:
            yield tidy(first[1])
            for line in iter(take, None):
                taken.append(line)
                yield tidy(line[1])

        cells: list[str] | None
        usual_limit = csv.field_size_limit(_MOST_CELL_CHARACTERS + len(first[1]))
        try:
            cells = next(csv.reader(record(), delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            cells = None
        finally:
            csv.field_size_limit(usual_limit)
        # Lines that each have a whole row's tabs are rows, though two marks in them happen to pair up.
        are_rows = separator == "\t" and all(line.count("\t") == width - 1 for _, line in (first, *taken))
        if cells is None or (taken and are_rows):
            waiting.extendleft(reversed(taken))
            return None
        return cells

    for first in iter(take, None):
        if (cells := parse(first, str)) is None:
            cells = parse(first, lambda line: padding.sub("", line))
        # Many programs write tabs between cells and quote nothing.
        if cells is None and separator == "\t":
            cells = first[1].split(separator)
        yield *first, None if cells is None else [cell.strip() for cell in cells]
