"""`intarsia devices`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from intarsia.cli.options import Catalogs
from intarsia.cli.output import Json, emit, working
from intarsia.errors import BackendError
from intarsia.units import format_bytes, format_table, plural, printable


def devices(
    datasheets: Annotated[
        bool,
        typer.Option("--datasheets", help="List the catalog of devices that can be planned for instead."),
    ] = False,
    catalog: Catalogs = None,
    as_json: Json = False,
) -> None:
    """List this machine's devices and backends, and what is missing."""
    if datasheets or catalog:
        _list_catalog(catalog or [], as_json)
        return
    with working():
        from intarsia import backends
        from intarsia.hardware import find_devices
        from intarsia.hardware.graphics import find_graphics, graphics_lines

        graphics, local_devices = find_graphics(), find_devices()
        states: list[dict[str, Any]] = []
        for name in backends.names():
            try:
                states.append({"name": name, "available": True, "version": backends.find(name).version()})
            except BackendError as error:
                states.append({"name": name, "available": False, "reason": str(error)})
    lines = ["Devices"]
    for device in local_devices:
        cores = f", {plural(device.cores, 'core')}" if device.cores else ""
        lines.append(f"  {device.name:<12} {device.model}{cores}, {format_bytes(device.memory_bytes)}")
    lines += ["", "Vulkan", *graphics_lines(graphics), "", "Backends"]
    lines += [
        f"  {state['name']:<12} {state['version'] if state['available'] else 'missing: ' + state['reason']}"
        for state in states
    ]
    listed = [asdict(device) | {"features": sorted(device.features)} for device in local_devices]
    emit({"devices": listed, **graphics, "backends": states}, printable("\n".join(lines)), as_json)


def _list_catalog(extra: list[Path], as_json: bool) -> None:
    from intarsia.hardware.catalog import load_catalog

    sheets = load_catalog(extra).sheets
    rows = [["name", "GiB", "GB/s", "fp16 TFLOPS", "$ an hour", "source"]]
    for sheet in sheets:
        figures = sheet.memory_gib, sheet.memory_gb_per_s, sheet.fp16_tflops, sheet.usd_per_hour
        rows.append([sheet.name, *(f"{figure:g}" if figure else "" for figure in figures), sheet.source])
    table = format_table(rows, indent="")
    emit({"datasheets": [sheet.model_dump() for sheet in sheets]}, printable("\n".join(table)), as_json)
