"""`intarsia fleet serve` and `intarsia fleet status`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from intarsia.cli.fleet import FleetFile
from intarsia.cli.options import Host, Port
from intarsia.cli.output import Json, announce, emit, warn, working
from intarsia.units import printable

State = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The controller's database. [default: fleet.db beside fleet.yaml]"),
]


def serve(
    file: FleetFile,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    state: State = None,
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave the replicas running at the end, for the next controller.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print what would be started and drained.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Serve the models behind an OpenAI-compatible gateway, and keep their replicas true to the demand.

    Clients must send one of the keys in INTARSIA_API_KEYS, which has commas between them.
    """
    from intarsia.fleet.scenario import read_scenario
    from intarsia.fleet.serving import reports

    state, stdout = state or file.with_suffix(".db"), sys.stdout
    with working():
        scenario = read_scenario(file)
        if not dry_run:
            from intarsia.fleet.serving import service

            def ready(url: str) -> None:
                announce({"url": url, "state": str(state)}, f"Serving at {url}", as_json, stdout)

            options = service.Options(host, port, state, keep)
            service.serve(scenario, options, ready, lambda text: warn(printable(text)))
            return
        data = reports.dry_run(scenario, state)
    emit(data, printable(reports.describe_dry_run(data)), as_json)
    if data["missing"]:
        raise typer.Exit(1)


def status(
    file: Annotated[
        Path, typer.Argument(metavar="[fleet.yaml]", help="The fleet that is being served.")
    ] = Path("fleet.yaml"),
    state: State = None,
    as_json: Json = False,
) -> None:
    """Show a served fleet's demand, replicas and cost, and why it last changed."""
    from intarsia.fleet.serving import reports

    data = reports.status_of(state or file.with_suffix(".db"))
    emit(data, printable(reports.describe_status(data)), as_json)
