"""A table's column of times, as logs and spreadsheets write them."""

import functools
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone

import dateutil.parser
import numpy as np
from numpy.typing import NDArray

from intarsia.files.tables import Row, Table

Times = NDArray[np.float64]

_DAY_S = 86_400
_UNITS_S = {"days": _DAY_S, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
# From 1995 to 2119. Spreadsheets count days from 1900 or 1904, and logs count smaller units from 1970.
_DATE_RANGES = {"days": (33_000, 80_000)} | {
    unit: (8e8 / _UNITS_S[unit], 4.7e9 / _UNITS_S[unit]) for unit in ("s", "ms", "us", "ns")
}
_MOST_DAYS, _LONGEST_GAP_DAYS = 1100, 300
_FIX = "format the column as yyyy-mm-dd hh:mm:ss.000"
# A clock, a day, month and year, or all of them with no marks between.
_DATE = re.compile(
    r":|\d[/.-]\w+[/.-]\d{2}(\d\d)?(?!\d)|[a-z]{3}\W+\d|^20\d{6}(T\d{6}|\d{6}$)", re.IGNORECASE
)
_CLOCK = re.compile(r":?(?<![\d+])(\d\d?):([0-5]\d)(?::([0-6]\d(?:[.,]\d+)?))?(?![.,:]?\d)")
_DAY_AND_MONTH = re.compile(r"(?<![\d/.:-])(\d\d?)([/.-])\d\d?(?![\d:])")
# dateutil takes GMT+1 as POSIX does, for an hour behind. Browsers mean ahead, and add the zone's name.
_ZONE_WORDS = re.compile(r"(GMT|UTC)(?=[+-])|\(.*\)$")
_NO_DATE = datetime(1904, 1, 1)


def read_seconds(table: Table, column: str, unit: str | None, usual_unit: str | None = None) -> Times:
    """Since the earliest row. `unit` is the one that the heading states, and `usual_unit` the layout's."""
    rows = table.rows
    if blank := next((row for row in rows if not row.text(column)), None):
        raise blank.error("the time is missing")
    if _DATE.search(rows[0].text(column)):
        return _from_dates(rows, column)
    return _from_numbers(rows, column, unit, usual_unit)


def _from_numbers(rows: Sequence[Row], column: str, stated: str | None, usual: str | None) -> Times:
    values = [row.number(column) for row in rows]
    if None in values:
        raise rows[values.index(None)].error("the time is missing")
    numbers, first = np.array(values, float), rows[0].text(column)
    least, most = numbers.min(), numbers.max()
    fitting = (unit for unit, (low, high) in _DATE_RANGES.items() if low < least and most < high)
    dated = next(fitting, None)
    if stated:
        # No clock has counted that many of a larger unit.
        unit = dated if dated and _UNITS_S[dated] < _UNITS_S[stated] else stated
    else:
        unit = dated if dated and dated != "days" else _likely_unit(rows[0], column, numbers, dated, usual)
    steps = np.diff(np.sort(numbers)) * _UNITS_S[unit]
    if unit == "days":
        is_rounded = np.allclose(numbers, numbers.round(4), rtol=0, atol=1e-10)
    else:
        is_rounded = "e" in first.lower() and not steps.all() and all(steps[steps > 0] > 1)
    if dated and is_rounded:
        raise rows[0].error(
            f"times such as {first} have lost their seconds to rounding. Save all their digits, or {_FIX}"
        )
    return (numbers - least) * _UNITS_S[unit]


def _likely_unit(first: Row, column: str, numbers: Times, dated: str | None, usual: str | None) -> str:
    """A unit is assumed only where the next one up or down would give a far less likely rate."""
    span, is_whole = float(np.ptp(numbers)), not (numbers % 1).any()
    gap = span / max(len(numbers) - 1, 1)
    if dated and (span < 1 or (usual == "days" and span <= 14 and not is_whole)):
        return "days"
    if dated and span < _MOST_DAYS and not (is_whole and usual in ("s", "ms")):
        doubt = "a spreadsheet's dates or seconds"
    elif 0 < span < 1 or 0 < gap < 1e-3:
        doubt = "a spreadsheet's fractions of a day, or seconds"
    elif usual == "s" or not span:
        return "s"
    elif usual == "ms" and gap >= 10:
        return "ms"
    elif usual != "ms" and gap <= (10 if is_whole else 60):
        return "s"
    else:
        doubt = "seconds, milliseconds or less"
    names = ", ".join(f"time_{unit}" for unit in _UNITS_S)
    raise first.error(
        f"times such as {first.text(column)} may be {doubt}. Name the column for its unit: {names}"
    )


def _from_dates(rows: Sequence[Row], column: str) -> Times:
    """Whether the day or the month comes first is settled by the whole column, if it matters."""
    readings, longest = [], 0
    order = _DAY_AND_MONTH.search(rows[0].text(column))
    for day_first in (False,) if order is None else (True,) if order[2] == "." else (False, True):
        moments = []
        for row in rows:
            if (moment := _moment(row.text(column), day_first)) is None:
                break
            moments.append(moment)
        else:
            readings.append(_seconds(rows, moments))
        longest = max(longest, len(moments))
    if not readings:
        text = rows[longest].text(column)[:40]
        raise rows[longest].error(f"{text!r} is not a date and a time. If a spreadsheet shortened it, {_FIX}")
    times = readings[0]
    if not np.allclose(times, readings[-1], rtol=0, atol=1e-3):
        raise rows[0].error("its dates could have the day or the month first. Write them as yyyy-mm-dd")
    ordered = np.argsort(times)
    if len(gaps := np.flatnonzero(np.diff(times[ordered]) > _LONGEST_GAP_DAYS * _DAY_S)):
        before, after = (rows[at] for at in ordered[gaps[0] :][:2])
        raise after.error(
            f"{after.text(column)[:40]!r} is read as about a year or more after the time before it, on line "
            f"{before.line}. Check both, and {_FIX}"
        )
    if (len(rows) > 20 and not (times % 60).any()) or (times.any() and not (times % _DAY_S).any()):
        raise rows[0].error(f"the times have lost their seconds. To keep them, {_FIX}")
    return times


def _seconds(rows: Sequence[Row], moments: Sequence[datetime]) -> Times:
    # An unknown zone, such as CST, cancels out only if it is the same throughout.
    zones = {zone for moment in moments if (zone := moment.tzname() or "").startswith("?")}
    if zones and len({moment.tzname() for moment in moments}) > 1:
        raise rows[0].error(f"its time zones differ, and {min(zones)[1:]} has no offset. Write it as +01:00")
    start = min(moments)
    times = np.array([(moment - start).total_seconds() for moment in moments])
    if any(moment.date() != _NO_DATE.date() for moment in moments) or times.max() < _DAY_S / 2:
        return times
    # Times of day alone show midnight only by their order.
    times += _DAY_S * np.cumsum(midnights := np.diff(times, prepend=times[0]) < -_DAY_S / 2)
    if np.diff(times).min() < -60 or (midnights.any() and np.diff(times).max() > _DAY_S / 2):
        raise rows[0].error(
            "its times have no dates and are out of order, so they may cross midnight. Add dates"
        )
    return times - times.min()


def _moment(text: str, day_first: bool) -> datetime | None:
    if (clock := _CLOCK.search(text)) is None:
        return None if ":" in text else _parse(text, day_first)
    # Parsing is slow, so the rows of one hour share it.
    hour = _parse(f"{text[: clock.start()]} {clock[1]}:00{text[clock.end() :]}", day_first)
    # Alone, 17:03 may be minutes and seconds.
    if hour is None or (hour.date() == _NO_DATE.date() and not clock[3]):
        return None
    return hour + timedelta(minutes=int(clock[2]), seconds=float((clock[3] or "0").replace(",", ".")))


@functools.lru_cache(4096)
def _parse(text: str, day_first: bool) -> datetime | None:
    def zone(name: str | None, offset: int | None) -> timezone:
        if name and offset is None:
            return timezone(timedelta(0), f"?{name}")
        return timezone(timedelta(seconds=offset or 0))

    if len(text) > 100:
        return None
    order = _DAY_AND_MONTH.search(text)
    try:
        moment = dateutil.parser.parse(
            _ZONE_WORDS.sub("", text), default=_NO_DATE, dayfirst=bool(order) and day_first, tzinfos=zone
        )
    except (ValueError, ArithmeticError):
        return None
    # dateutil swaps the day and the month, row by row, where they fit no other way.
    if order and int(order[1]) != (moment.day if day_first else moment.month):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC)
