"""A comparison's results as data, and in files. `docs/compare.md` describes the format."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pydantic

from intarsia import files
from intarsia.compare import findings
from intarsia.compare.cells import Cell, Machine
from intarsia.errors import InputError
from intarsia.files.tables import write_table

FORMAT, VERSION = "intarsia-compare", 1
SUFFIXES = (".json", ".csv")
_INTERVALS = {
    "interval_ms": ("latency_low_ms", "latency_high_ms"),
    "speedup_interval": ("speedup_low", "speedup_high"),
}


@dataclass(frozen=True)
class Results:
    machines: list[Machine]
    cells: list[Cell]

    def to_dict(self) -> dict[str, Any]:
        claims = {
            "winners": list(findings.winners(self.cells)),
            "reversals": list(findings.reversals(self.cells)),
            "depth_gains": list(findings.depth_gains(self.cells)),
        }
        prefix = "{machine}: " if len(self.machines) > 1 else ""
        return {
            "format": FORMAT,
            "version": VERSION,
            "figures": "measured",
            "machines": list(map(asdict, self.machines)),
            "cells": [asdict(cell) | findings.figures(cell, self.cells) for cell in self.cells],
            **claims,
            "findings": [prefix.format_map(row) + row["text"] for rows in claims.values() for row in rows],
        }


def check_output(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"Can't write results to {path}: its name must end in {' or '.join(SUFFIXES)}.")
    files.check_writable(path)


def write(path: Path, data: dict[str, Any]) -> None:
    if path.suffix.lower() == ".json":
        files.write_text(path, json.dumps(data, indent=2))
        return
    rows = list(_flat_rows(data))
    header = list(dict.fromkeys(key for row in rows for key in row))
    write_table(path, [header, *([row.get(key) for key in header] for row in rows)])


def merge(paths: Sequence[Path]) -> Results:
    """Machines of one name are told apart by their files, so that two runs on one machine can be compared."""
    merged = Results([], [])
    loaded = [(path, _read(path)) for path in paths]
    names = [machine.name for _, results in loaded for machine in results.machines]
    for path, results in loaded:
        for machine in results.machines:
            name = machine.name if names.count(machine.name) == 1 else f"{machine.name} [{path.stem}]"
            while any(name == other.name for other in merged.machines):
                name += "'"
            merged.machines.append(replace(machine, name=name))
            cells = (cell for cell in results.cells if cell.machine == machine.name)
            merged.cells.extend(replace(cell, machine=name) for cell in cells)
    return merged


def _read(path: Path) -> Results:
    text, fix = files.read_text(path), "`intarsia compare -o FILE.json` writes what --merge reads."
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). {fix}") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT or not isinstance(data.get("version"), int):
        raise InputError(f"{path} holds no comparison. {fix}")
    if (found := data["version"]) > VERSION:
        raise InputError(f"{path} has format version {found}, and this Intarsia reads {VERSION}. Upgrade it.")
    try:
        results = pydantic.TypeAdapter(Results).validate_python(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged at {place}: {first['msg']}. {fix}") from error
    if strays := {cell.machine for cell in results.cells} - {machine.name for machine in results.machines}:
        raise InputError(f"{path} has cells for the machine {min(strays)!r}, which `machines` doesn't list.")
    return results


def _flat_rows(data: dict[str, Any]) -> Iterator[dict[str, Any]]:
    machines = {machine["name"]: machine for machine in data["machines"]}
    for cell in data["cells"]:
        row: dict[str, Any] = {}
        machine = machines[cell["machine"]]
        for key, value in cell.items():
            if key in _INTERVALS:
                low, high = _INTERVALS[key]
                row[low], row[high] = value or (None, None)
            elif key == "block":
                row |= {f"block_{name}": v for name, v in (value or {}).items()}
            elif key != "rounds_ms":
                row[key] = value
        hardware = {key: value for key, value in machine.items() if key not in ("name", "versions")}
        yield row | hardware | {f"version_{name}": text for name, text in machine["versions"].items()}
