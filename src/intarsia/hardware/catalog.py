"""Accelerators described by their datasheets. Users add their own, or correct these."""

import functools
import os
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path

import platformdirs
from pydantic import NonNegativeFloat, PositiveFloat

from intarsia.errors import InputError, suggest
from intarsia.files.settings import Settings, read_document, validate


class Datasheet(Settings):
    """Peak figures, without sparsity. Bandwidths are for one direction, and 0 means that it has none."""

    name: str
    aliases: tuple[str, ...] = ()
    memory_gib: PositiveFloat
    memory_gb_per_s: PositiveFloat
    fp32_tflops: PositiveFloat
    fp16_tflops: PositiveFloat
    fp8_tflops: NonNegativeFloat = 0
    fp4_tflops: NonNegativeFloat = 0
    has_bf16: bool = True
    host_gb_per_s: PositiveFloat = 32
    peer_gb_per_s: NonNegativeFloat = 0
    usd_per_hour: PositiveFloat | None = None
    vendor: str = "nvidia"
    source: str = "the user's catalog"

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30)


class _File(Settings):
    version: int = 1
    devices: list[dict[str, object]]


class Catalog:
    def __init__(self, sheets: Iterable[Datasheet]) -> None:
        self.sheets = list(sheets)
        self._by_name = {_plain(alias): sheet for sheet in self.sheets for alias in sheet.aliases}
        self._by_name |= {_plain(sheet.name): sheet for sheet in self.sheets}

    def get(self, name: str) -> Datasheet | None:
        return self._by_name.get(_plain(name))

    def find(self, name: str) -> Datasheet:
        if (sheet := self.get(name)) is None:
            hint = suggest(name.upper(), (sheet.name for sheet in self.sheets))
            raise InputError(f"The catalog has no device {name!r}. {hint} Or add it with --catalog FILE.")
        return sheet

    def extended(self, path: Path) -> "Catalog":
        """An entry with a known name replaces only the figures that it gives."""
        file = validate(read_document(path), _File, str(path))
        if file.version != 1:
            raise InputError(f"{path} has format version {file.version}, and this Intarsia reads version 1.")
        sheets = {sheet.name: sheet for sheet in self.sheets}
        for entry in file.devices:
            given = {key.lower(): value for key, value in entry.items()}
            if known := self.get(str(given.get("name"))):
                given = known.model_dump() | {"source": f"{known.source}; changed by {path.name}"} | given
                given["name"] = known.name
            sheet = validate(given, Datasheet, f"{path}, device {given.get('name', len(sheets))}")
            sheets[sheet.name] = sheet
        return Catalog(sheets.values())


def load_catalog(extra: Sequence[Path] = ()) -> Catalog:
    """The built-in devices, then the user's own `catalog.yaml`, then these files."""
    named = os.environ.get("INTARSIA_CATALOG")
    users_file = Path(named or platformdirs.user_config_path("intarsia") / "catalog.yaml")
    paths = [users_file, *extra] if named or users_file.exists() else extra
    return functools.reduce(Catalog.extended, paths, _built_in())


@functools.cache
def _built_in() -> Catalog:
    with resources.as_file(resources.files("intarsia.hardware") / "catalog.yaml") as path:
        return Catalog([]).extended(path)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]|^(nvidia|amd|tesla)", "", name.strip().lower())
