"""`intarsia ptx`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from intarsia import files
from intarsia.cli.output import Json, emit
from intarsia.errors import InputError
from intarsia.units import format_ms, format_table, printable


def ptx(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="PTX, as `nvcc -ptx` writes it.")],
    launches: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help="A list of launches, to build their dependency graph from."),
    ] = None,
    objective: Annotated[
        str,
        typer.Option(metavar="latency|throughput", help="What to place launches for, if they have times."),
    ] = "latency",
    as_json: Json = False,
) -> None:
    """Say which pointer parameters each CUDA kernel reads and writes."""
    from intarsia.placement.ptx.analysis import analyse
    from intarsia.placement.ptx.parsing import parse

    if objective not in ("latency", "throughput"):
        raise InputError(f"There is no objective {objective!r}. Choose latency or throughput.")
    kernels = analyse(parse(files.read_text(file), str(file)))
    data: dict[str, Any] = {"kernels": {name: asdict(access) for name, access in kernels.items()}}
    rows = [
        (
            name,
            _listed([*access.reads, *access.variables_read]),
            _listed([*access.writes, *access.variables_written]),
            _listed(access.unknown),
            "it may reach any buffer" if access.indirect else "",
        )
        for name, access in kernels.items()
    ]
    lines = format_table([("kernel", "reads", "writes", "can't tell", ""), *rows], indent="")
    if launches:
        from intarsia.placement.ptx.launches import as_problem, dependencies, read_launches
        from intarsia.placement.split.solver import solve

        listed = read_launches(launches)
        edges = dependencies(listed, kernels)
        data["edges"] = [
            {
                "from": edge.start,
                "to": edge.end,
                "buffer": edge.buffer,
                "kind": edge.kind,
                "bytes": edge.bytes,
            }
            for edge in edges
        ]
        names = [f"{index} {launch.kernel}" for index, launch in enumerate(listed.launches)]
        waits = [(names[edge.end], names[edge.start], edge.buffer, edge.kind) for edge in edges]
        lines += ["", *format_table([("launch", "waits for", "buffer", "why"), *waits], indent="")]
        problem = as_problem(listed, edges)
        if problem and (solved := solve(problem, "latency" if objective == "latency" else "throughput")):
            placed = [problem.devices[device] for device in solved.assignment]
            data["placement"] = {
                "objective": objective,
                "devices": placed,
                "ms": solved.ms,
                "figures": "estimated",
            }
            lines += ["", *format_table([("launch", "device"), *zip(names, placed, strict=True)], indent="")]
            lines.append(f"An estimated {format_ms(solved.ms)} for each pass, placed for {objective}.")
    emit(data, printable("\n".join(lines)), as_json)


def _listed(items: list[Any]) -> str:
    return ", ".join(map(str, items)) or "-"
