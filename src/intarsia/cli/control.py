"""`intarsia control` and `intarsia lease`."""

import contextlib
import datetime
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from intarsia.cli.options import Host
from intarsia.cli.output import Json, announce, emit
from intarsia.errors import InputError, import_extra
from intarsia.units import format_duration, format_table, printable

if TYPE_CHECKING:
    from intarsia.control.state.store import Store

State = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="The folder of leases and logs. [default: INTARSIA_STATE_DIR, or yours]"
    ),
]
ResourceId = Annotated[str, typer.Argument(metavar="RESOURCE")]


def serve(
    config: Annotated[
        Path | None, typer.Argument(metavar="[CONFIG]", help="Resources and tokens. [default: three twins]")
    ] = None,
    http: Annotated[bool, typer.Option("--http", help="Serve streamable HTTP, and not stdio.")] = False,
    state: State = None,
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free one.")] = 8765,
    as_json: Json = False,
) -> None:
    """Serve the resources to agents and programs, as an MCP server. It needs the extra `control`."""
    import_extra("mcp", "control")
    from intarsia.control import plane
    from intarsia.control.config import read_config
    from intarsia.control.protocol import server
    from intarsia.control.state import store
    from intarsia.hardware.sites import listen_on

    settings, folder = read_config(config), store.state_folder(state)
    with plane.running(settings, folder) as running:
        if not http:
            if sys.stdin.isatty():
                print("Serving MCP on stdin and stdout. For a URL, add --http.", file=sys.stderr)
            server.serve_stdio(running)
            return
        token_file = None if settings.tokens else str(folder / "token")

        def ready(url: str) -> None:
            text = f"Serving at {url}"
            if token_file:
                text += f", with the token in {token_file}"
            announce({"url": url, "state": str(folder), "token_file": token_file}, text, as_json)

        server.serve_http(
            running, server.principals_of(settings, folder / "token"), listen_on(host, port), ready
        )


def status(state: State = None, as_json: Json = False) -> None:
    """Show who holds what, each resource's health, and the runs that await approval."""
    from intarsia.control import administration

    with _opened(state) as store:
        data = administration.status(store)
    rows = [["resource", "state", "health", "evidence", "holder", "waiting"]]
    for resource in data["resources"]:
        condition = [resource[key] for key in ("resource_id", "state", "health")]
        evidence = f"{resource['evidence']} {resource['evidence_level']}"
        if holder := resource["holder"]:
            holder += f", for {format_duration(resource['expires_in_s'])}"
        rows.append([*condition, evidence, holder or "", ", ".join(resource["waiting"])])
    lines = format_table(rows, indent="")
    lines += [f"\n{resource['reason']}" for resource in data["resources"] if resource["reason"]]
    if data["approvals"]:
        lines += ["", "Awaiting approval", *map(_describe_request, data["approvals"])]
    emit(data, printable("\n".join(lines)), as_json)


def validate(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="A contract or a CONFIG. [default: the twins]")
    ] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema of contracts.")] = False,
    as_json: Json = False,
) -> None:
    """Check that contracts are well formed, and that runs could be admitted under them."""
    from intarsia.control import administration, contract

    if schema:
        if file:
            raise InputError("--schema takes no FILE.")
        emit(contract.json_schema(), "", as_json=True)
        return
    data = administration.validate(file)
    lines = [
        f"{checked['name']} ({checked['evidence']}): {'; '.join(checked['objections']) or 'admissible'}"
        for checked in data["contracts"]
    ]
    emit(data, printable("\n".join(lines)), as_json)
    if not data["admissible"]:
        raise typer.Exit(1)


def approve(
    approval_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Leave it out to list them.")
    ] = None,
    minutes: Annotated[
        int, typer.Option(min=1, max=10_080, metavar="MINUTES", help="How long it can be used.")
    ] = 10,
    state: State = None,
    as_json: Json = False,
) -> None:
    """Allow one run that needs a person's approval."""
    from intarsia.control import administration
    from intarsia.control.config import user_name
    from intarsia.control.state import approvals

    with _opened(state) as store:
        if approval_id:
            data = approvals.approve(store, approval_id, user_name(), 60 * minutes)
            text = f"Approved, for one run within {minutes} min:\n{_describe_request(data)}"
        else:
            data = {"approvals": administration.status(store)["approvals"]}
            text = "\n".join(map(_describe_request, data["approvals"])) or "No run awaits approval."
    emit(data, printable(text), as_json)


def reconcile(
    resource_id: ResourceId,
    revoke: Annotated[bool, typer.Option("--revoke", help="End its lease first.")] = False,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its CONFIG, if no server is running.")
    ] = None,
    state: State = None,
    as_json: Json = False,
) -> None:
    """Bring a quarantined resource back, once it is idle, reporting and reset."""
    from intarsia.control import administration
    from intarsia.control.config import user_name

    with _opened(state) as store:
        data = administration.reconcile(store, resource_id, user_name(), config, revoke)
    emit(data, f"{data['resource_id']} is {data['state']}, and its health is: {data['health']}.", as_json)


def audit(
    last: Annotated[int, typer.Option(min=0, max=10**9, metavar="N", help="How many entries to show.")] = 20,
    head: Annotated[
        str | None,
        typer.Option(metavar="HASH", help="A head noted earlier, which must still be in the chain."),
    ] = None,
    state: State = None,
    as_json: Json = False,
) -> None:
    """Verify the audit log's chain of hashes, and show its end."""
    from intarsia.control.state.audit import verify

    with _opened(state) as store:
        data = verify(store, last, head)
    verdict = (
        f"The log is intact: {data['count']} entries, with the head {data['head']}."
        if data["intact"]
        else f"The log is BROKEN: {data['problem']}."
    )
    emit(data, printable("\n".join([*map(_describe_entry, data["entries"]), verdict])), as_json)
    if not data["intact"]:
        raise typer.Exit(1)


def lease(
    resource_id: ResourceId,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND")],
    state: State = None,
    wait: Annotated[bool, typer.Option("--wait", help="Queue for it, if it is taken.")] = False,
    ttl: Annotated[
        int | None,
        typer.Option(
            min=1, max=10**9, metavar="SECONDS", help="How long it outlasts a paused holder. [default: 20]"
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Hold a resource, such as cpu or cuda:0, while a command runs."""
    from intarsia.control.lease import holder
    from intarsia.control.state import store

    def tell(refusal: Any) -> None:
        print(printable(f"Waiting: {refusal.message}"), file=sys.stderr)

    with _stdout_on_stderr() if as_json else contextlib.nullcontext():
        data = holder.hold(store.state_folder(state), resource_id, command, ttl, tell if wait else None)
    if as_json:
        emit(data, "", as_json)
    raise typer.Exit(data["exit_status"])


def _opened(state: Path | None) -> "contextlib.closing[Store]":
    from intarsia.control.state import store

    return contextlib.closing(store.Store(store.state_folder(state), create=False))


@contextlib.contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)


def _describe_request(request: dict[str, Any]) -> str:
    return (
        f"  {request['approval_id']}: {request['principal']} asks to {request['operation']} "
        f"{request['resource_id']} ({'simulated' if request['simulated'] else 'HARDWARE'}) "
        f"with {json.dumps(request['parameters'])}, "
        f"a dose of {request['dose']:.4g} and the input {request['input']}"
    )


def _describe_entry(entry: dict[str, Any]) -> str:
    hidden = ("number", "time", "event", "hash", "contract")
    shown = {key: value for key, value in entry.items() if key not in hidden and value is not None}
    facts = (f"{key}={json.dumps(value)}" for key, value in shown.items())
    when = datetime.datetime.fromtimestamp(entry["time"])
    return f"{entry['number']:>5}  {when:%Y-%m-%d %H:%M:%S}  {entry['event']}  {' '.join(facts)}"
