"""Traces of requests, in the layouts of Azure, Mooncake and BurstGPT."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from intarsia.errors import InputError
from intarsia.files import read_text
from intarsia.files.tables import Table, json_values, plain_name, read_table
from intarsia.files.times import read_seconds

_UNITS = {
    "s": ("s", "sec", "secs", "seconds"),
    "ms": ("ms", "millis", "milliseconds"),
    "us": ("us", "microseconds"),
    "ns": ("ns", "nanoseconds"),
    "days": ("days",),
}
_UNIT_OF = {word: unit for unit, words in _UNITS.items() for word in words}
_TIMES = ("time", "timestamp", "arrived_at", "arrival_time")
# By their names for the input: Azure's times are dates, and Mooncake's and BurstGPT's are numbers.
_USUAL_UNITS = {"contexttokens": "days", "inputlength": "ms", "requesttokens": "s"}
_INPUTS = ("ContextTokens", "input_length", "input_len", "prompt_tokens", "Request tokens")
_OUTPUTS = ("GeneratedTokens", "output_length", "output_len", "completion_tokens", "Response tokens")
_STAMPS = ("time", *(f"{name}_{word}" for word in ("s", "", *_UNIT_OF) for name in _TIMES))
_COLUMNS = {"timestamp": _STAMPS, "input_tokens": _INPUTS, "output_tokens": _OUTPUTS}


@dataclass(frozen=True, eq=False)
class Trace:
    """In order of arrival, which starts at 0."""

    arrivals_s: NDArray[np.float64]
    input_tokens: NDArray[np.int64]
    output_tokens: NDArray[np.int64]

    @property
    def requests_per_s(self) -> float:
        return (len(self.arrivals_s) - 1) / float(self.arrivals_s[-1] - self.arrivals_s[0])

    def at_rate(self, requests_per_s: float) -> "Trace":
        return replace(self, arrivals_s=self.arrivals_s * self.requests_per_s / requests_per_s)

    def between(self, start_s: float, end_s: float) -> "Trace":
        window = slice(*np.searchsorted(self.arrivals_s, [start_s, end_s]))
        return Trace(self.arrivals_s[window], self.input_tokens[window], self.output_tokens[window])


def random_trace(
    requests_per_s: float, input_tokens: float, output_tokens: float, seconds: float, seed: int
) -> Trace:
    """Poisson arrivals of equal requests."""
    random = np.random.default_rng(seed)
    arrivals = np.sort(random.uniform(0, seconds, random.poisson(requests_per_s * seconds)))
    inputs, outputs = (np.full(len(arrivals), round(tokens)) for tokens in (input_tokens, output_tokens))
    return Trace(arrivals, inputs, outputs)


def read_trace(path: Path) -> Trace:
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    table = _json_table(path) if is_json else read_table(path, _COLUMNS, _COLUMNS)
    rows = table.rows
    # Some traces record a failed request with no tokens.
    inputs, outputs = (np.array([max(row.count(name), 1) for row in rows]) for name in list(_COLUMNS)[1:])
    usual_unit = _USUAL_UNITS.get(table.heading("input_tokens"))
    times = read_seconds(table, "timestamp", _stated_unit(table), usual_unit)
    if not np.ptp(times):
        raise InputError(f"{path}: all its requests have the same time, so it gives no rate.")
    order = np.argsort(times, kind="stable")
    return Trace(times[order], inputs[order], outputs[order])


def _json_table(path: Path) -> Table:
    known = {plain_name(name): column for column, names in _COLUMNS.items() for name in (column, *names)}
    header: dict[str, str] = {}
    records = []
    for word, number, fields in json_values(path, read_text(path).split("\n")):
        if not isinstance(fields, dict):
            raise InputError(f"{path}, {word} {number}: each {word} must be one JSON object.")
        given = {known.get(plain_name(key)): (key, str(value).strip()) for key, value in fields.items()}
        if len(keys := [key for key in fields if plain_name(key) in known]) > len(given.keys() - {None}):
            raise InputError(f"{path}, {word} {number}: two of {', '.join(keys)} mean the same. Keep one.")
        if missing := [column for column in _COLUMNS if column not in given]:
            raise InputError(f"{path}, {word} {number}: it has no {missing[0]}.")
        records.append((number, [given[column][1] for column in _COLUMNS]))
        header = header or {column: given[column][0] for column in _COLUMNS}
    if not records:
        raise InputError(f"{path} is empty.")
    positions = {column: at for at, column in enumerate(header)}
    return Table(path, ",", list(header.values()), positions, records, word)


def _stated_unit(table: Table) -> str | None:
    written = table.header[table.positions["timestamp"]]
    heading = re.sub("[\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}]", "u", written)
    if heading.lower() in ("times", "timestamps"):
        return None
    units = {plain_name(name + word): unit for name in _TIMES for word, unit in _UNIT_OF.items()}
    return units.get(plain_name(heading))
