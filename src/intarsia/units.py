"""Numbers and tables as people read them."""

import re
from collections.abc import Mapping, Sequence

_SIZE = re.compile(r"(\d+(?:\.\d+)?(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_bytes(size: object) -> int | None:
    """A count of bytes, or a text such as `2GiB` or `500 MB`. None if it is neither."""
    if not (match := _SIZE.fullmatch(str(size).strip())):
        return None
    power = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_ms(milliseconds: float) -> str:
    return f"{milliseconds:.0f} ms" if milliseconds >= 100 else f"{milliseconds:.3g} ms"


def format_duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.3g} s"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' if count != 1 else ''}"


def format_ranges(ranges: Mapping[str, Sequence[int | None]]) -> str:
    return ", ".join(
        f"{name} {low} {f'to {high}' if high else 'or more'}" for name, (low, high) in ranges.items()
    )


def format_table(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def format_tables(tables: Mapping[str, Sequence[Sequence[str]]]) -> list[str]:
    """Each under its title, unless it has only a header."""
    return [line for title, rows in tables.items() if rows[1:] for line in ("", title, *format_table(rows))]


def printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
