"""Tables as people and spreadsheets save them: any separator, decimal commas, a title above the header."""

import csv
import io
import itertools
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from intarsia.errors import InputError
from intarsia.files import MARKDOWN_FENCE, atomic_path, read_text
from intarsia.files.settings import read_document

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 30
_BLANK = {"", "-", "–", "—", "n/a", "#n/a", "na", "nan", "null", "none"}  # noqa: RUF001
_DECORATION = re.compile(r"[\s'’$]|usd", re.IGNORECASE)  # noqa: RUF001
_RULE = re.compile(r":?-{2,}:?|:-:?|-:|")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TOTALS = ("total", "totals", "sum", "grandtotal", "subtotal")
_GROUPED = r"[+-]?[1-9]\d{0,2}(?:\%s\d{3})+"
# A lone mark before exactly three digits may be either kind.
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBERS = {
    mark: re.compile(rf"(?:{_GROUPED % other}|[+-]?\d*)(?:\{mark}\d*)?(?:[eE][+-]?\d+)?")
    for mark, other in (".,", ",.")
}


@dataclass(frozen=True)
class Row:
    table: "Table"
    line: int
    cells: Sequence[str]

    def text(self, column: str) -> str:
        """Empty if the table has no such column."""
        index = self.table.positions.get(column)
        return "" if index is None or index >= len(self.cells) else self.cells[index]

    def number(self, column: str, is_count: bool = False) -> float | None:
        """None for an empty cell. In a count, a mark before three digits separates thousands."""
        if (text := self.text(column)).isdecimal() and len(text) < 300:
            return float(text)
        if text.lower() in _BLANK:
            return None
        plain, mark = self.table.bare_number(column, text), self.table.decimal_mark
        if _AMBIGUOUS.fullmatch(plain) and mark is None:
            if is_count and not plain.endswith(".000"):
                return float(re.sub("[.,]", "", plain))
            if ("," in plain) != (self.table.separator == ";"):
                raise self.error(
                    f"{column} is {text!r}, which may or may not have a decimal mark. Write it plainly"
                )
        for mark in ".," if _AMBIGUOUS.fullmatch(plain) is None else [self.table.decimal_mark or plain[-4]]:
            if _NUMBERS[mark].fullmatch(plain) and re.match(r"[+-]?[.,]?\d", plain):
                value = float(plain.replace("," if mark == "." else ".", "").replace(",", "."))
                if math.isfinite(value):
                    return value
        raise self.error(f"{column} is {text[:40]!r}, which is not a number")

    def count(self, column: str, least: int = 0, default: int | None = None) -> int:
        if (value := self.number(column, is_count=True)) is None and default is not None:
            return default
        if value is None or not least <= value < 2**53 or value % 1:
            raise self.error(
                f"{column} is {self.text(column)[:40]!r}, and must be a whole number, at least {least}"
            )
        return int(value)

    @property
    def is_total(self) -> bool:
        return any(plain_name(cell) in _TOTALS for cell in self.cells)

    def error(self, problem: str) -> InputError:
        if self.is_total:
            problem = "this row is a total, and would be read as data. Remove it"
        elif self.line == self.table.records[0][0] and not re.search(r"\d", "".join(self.cells)):
            problem = f"{problem.removesuffix('.')}. If this row holds units or more headings, remove it"
        place = f"{self.table.path}, {self.table.row_name} {self.line}"
        return InputError(f"{place}: {problem}{'' if problem[-1] in '.?' else '.'}")


@dataclass(frozen=True, eq=False)
class Table:
    """`positions` has the index of each wanted column that is there."""

    path: Path
    separator: str
    header: Sequence[str]
    positions: Mapping[str, int]
    records: Sequence[tuple[int, Sequence[str]]]
    row_name: str = "line"

    @property
    def rows(self) -> list[Row]:
        return [Row(self, line, cells) for line, cells in self.records]

    def heading(self, column: str) -> str:
        return plain_name(self.header[self.positions[column]])

    def bare_number(self, column: str, text: str) -> str:
        """Without spaces or a currency, nor the unit that the heading ends in, such as ms."""
        unit = re.split(r"[\W_]+", self.header[self.positions[column]].rstrip(")] "))[1:][-1:]
        return _DECORATION.sub("", text.translate(_FULL_WIDTH)).removesuffix("".join(unit))

    @cached_property
    def decimal_mark(self) -> str | None:
        """The one that the wanted columns' unambiguous numbers agree on."""
        cells = {(name, row.text(name)) for row in self.rows for name in self.positions}
        plain = (self.bare_number(name, cell) for name, cell in cells if "." in cell or "," in cell)
        fits = ([mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(cell)] for cell in plain)
        marks = {fitting[0] for fitting in fits if len(fitting) == 1}
        return marks.pop() if len(marks) == 1 else None


def plain_name(heading: str) -> str:
    return re.sub(r"[^a-z0-9]", "", heading.lower())


def read_table(
    path: Path, columns: Mapping[str, Collection[str]], required: Collection[str], verbatim: bool = False
) -> Table:
    """`columns` gives each wanted column's other names.

    Case, spaces and punctuation in a name don't matter. Cells of prose are read `verbatim`: they keep
    their spaces, and none starts a comment.
    """
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a workbook. Save the sheet as CSV.")
    text = read_text(path)
    known = {plain_name(name): column for column, names in columns.items() for name in (column, *names)}

    def found_in(cells: Iterable[str]) -> list[str]:
        return [known[name] for cell in cells if (name := plain_name(cell)) in known]

    openings = []
    for separator in _SEPARATORS:
        first = itertools.islice(_records(text[: 2**16], separator, path, strict=False), _MOST_TITLE_ROWS)
        openings += [(separator, line, cells) for line, cells in first]
    if not openings:
        raise InputError(f"{path} is empty.")
    separator, start, header = max(openings, key=lambda opening: len(set(found_in(opening[2]))))
    if missing := [column for column in required if column not in found_in(header)]:
        raise InputError(f"{path} has no column {' or '.join([missing[0], *columns[missing[0]]][:3])}.")
    positions = {known[name]: at for at, cell in enumerate(header) if (name := plain_name(cell)) in known}
    if len(positions) < len(names := found_in(header)):
        raise InputError(f"{path} has two columns for {max(names, key=names.count)}. Keep one.")
    records = [
        record
        for record in _records(text, separator, path, strict=True, verbatim=verbatim)
        if record[0] > start and [cell.strip() for cell in record[1]] != header
    ]
    width = max(at for at, cell in enumerate(header) if cell) + 1
    if "```" in text or "~~~" in text:
        records = _inside_fence(path, text.split("\n"), start, records, width)
    # Markdown draws a rule under the header.
    if separator == "|" and records and all(_RULE.fullmatch(cell.strip()) for cell in records[0][1]):
        del records[0]
    for line, cells in records:
        if any(cell.strip() if verbatim else cell[:1].isdigit() for cell in cells[width:]):
            raise InputError(
                f"{path}, line {line} has more cells than the header. Put quotes around any with a comma."
            )
    if not records:
        raise InputError(f"{path} has a header and no rows.")
    return Table(path, separator, header[:width], positions, records)


def json_values(path: Path, lines: Iterable[str]) -> Iterator[tuple[str, int, Any]]:
    """Those of JSON Lines, or of one array. Each follows the word for its place, and its number."""
    filled = (
        pair for pair in enumerate(lines, 1) if pair[1].strip() and not MARKDOWN_FENCE.fullmatch(pair[1])
    )
    for count, (number, line) in enumerate(filled):
        if not count and line.lstrip().startswith("["):
            yield from (("item", *item) for item in enumerate(read_document(path, is_json=True), 1))
            return
        yield "line", number, parse_json(line, f"{path}, line {number}")


def parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else "it is too deep or too long"
        raise InputError(f"{place}: this is not JSON on one line: {reason}.") from error


def write_table(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with (
        atomic_path(path) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        csv.writer(file).writerows(map(_as_text, row) for row in rows)


def _as_text(value: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    if not isinstance(value, str) or re.fullmatch(r"[+-][\d.,]+", value):
        return value
    is_formula = value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula else value


def _inside_fence(
    path: Path, lines: Sequence[str], start: int, records: list[tuple[int, list[str]]], width: int
) -> list[tuple[int, list[str]]]:
    """A table that was copied from Markdown ends at its fence. One inside a quoted cell is text."""
    fences = [at for at, (line, _) in enumerate(records) if MARKDOWN_FENCE.fullmatch(lines[line - 1])]
    if not fences or not any(map(MARKDOWN_FENCE.fullmatch, lines[: start - 1])):
        return records[:-1] if fences == [len(records) - 1] else records
    for line, cells in records[fences[0] + 1 :]:
        if len(fences) > 1 or len(cells) >= width:
            raise InputError(
                f"{path}, line {line} comes after the table's closing Markdown fence, and may be a row. "
                "Remove the fences, and any text that is not part of the table."
            )
    return records[: fences[0]]


def _records(
    text: str, separator: str, path: Path, strict: bool, verbatim: bool = False
) -> Iterable[tuple[int, list[str]]]:
    # An open quotation swallows this last line, and so shows itself.
    reader = csv.reader(io.StringIO(f"{text}\n\x1a"), delimiter=separator, skipinitialspace=True)
    line, usual_limit = 1, csv.field_size_limit(len(text) + 2)
    try:
        for cells in reader:
            if cells == ["\x1a"]:
                continue
            if cells and cells[-1].endswith("\n\x1a"):
                raise csv.Error("a quotation mark is never closed")
            if any(bare := [cell.strip() for cell in cells]) and (verbatim or not bare[0].startswith("# ")):
                yield line, cells if verbatim else bare
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(f"{path}, line {line}: this is not CSV: {error}.") from error
    finally:
        csv.field_size_limit(usual_limit)
