"""`intarsia show`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from intarsia.cli.options import Artifact, Columns, Report, Samples, check_report
from intarsia.cli.output import Json, emit, working
from intarsia.errors import InputError
from intarsia.runtime.plan import ENCODE
from intarsia.units import format_bytes, format_ms, format_table, printable


def show(
    file: Artifact,
    profile: Annotated[
        bool, typer.Option("--profile", help="Run it here, and show each piece's time and error.")
    ] = False,
    samples: Samples = None,
    columns: Columns = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Print an artifact's plan: what runs where, why, how fast and how wrong."""
    from intarsia.runtime import archive

    check_report(report)
    if samples and not profile:
        raise InputError("--samples gives the input to profile on. Add --profile.")
    with archive.read(file) as opened:
        plan, model, version = opened.plan, opened.manifest["model"]["class_name"], opened.manifest["version"]
    size = file.stat().st_size
    facts = {"artifact": str(file), "artifact_bytes": size, "format_version": version, "model": model}
    text = f"{file}: {model!r}, {format_bytes(size)}, format version {version}\n\n{plan}"
    if profile:
        facts |= (measured := _profile(file, samples or [], columns))
        text += f"\n\n{_profile_text(measured)}"
    if report:
        from intarsia.report import plans

        plans.page(f"{file.name}: {model}", plan, facts.get("profile", ())).write(report)
    emit({**plan.to_dict(), **facts}, text, as_json)


def _profile(file: Path, samples: list[Path], columns: list[str] | None) -> dict[str, Any]:
    with working():
        from intarsia.api.loader import load
        from intarsia.api.profile import profile
        from intarsia.inputs.items import read_path

        items = [item for path in samples for item in read_path(path, columns or ())]
        rows, source = profile(load(file), items)
    return {"profile": list(map(asdict, rows)), "profile_input": source}


def _profile_text(measured: dict[str, Any]) -> str:
    lines = [f"Profile, measured on {measured['profile_input']}"]
    for entry in dict.fromkeys(row["entry"] for row in measured["profile"]):
        rows = [row for row in measured["profile"] if row["entry"] == entry]
        total = sum(row["latency_ms"] for row in rows)
        table = [
            (
                row["modules"] or "(top level)",
                f"{row['backend']} {row['precision']}",
                format_ms(row["latency_ms"]),
                f"{row['latency_ms'] / total:.1%}",
                f"{row['flops'] / row['latency_ms'] / 1e6:.0f}",
                "" if row["error"] is None else f"{row['error']:.1e}",
            )
            for row in rows
        ]
        header = (f"modules of {entry}", "backend", "median", "share", "GFLOP/s", "error it adds")
        lines += [
            "",
            *format_table([header, *table, ("all, called one by one", "", format_ms(total), "", "", "")]),
        ]
        if entry != ENCODE and any(row["error"] is None for row in rows):
            lines.append("  The errors are unknown, since a compact artifact has only the rounded weights.")
    return printable("\n".join(lines))
