"""What `fleet status` and `fleet serve --dry-run` say. Neither changes anything."""

import time
from pathlib import Path
from typing import Any

from intarsia.fleet.deployment.commands import slug
from intarsia.fleet.scenario import Scenario
from intarsia.fleet.serving import store
from intarsia.fleet.serving.launcher_choice import launcher_for
from intarsia.fleet.serving.replanner import Question, answer, planner_for
from intarsia.fleet.transition import Room, difference
from intarsia.units import format_tables


def status_of(path: Path) -> dict[str, Any]:
    with store.reading(path) as state:
        status = state.get("status", {})
        records = state.records()
        changes = state.changes(10)
        url = state.get("url")
    replicas = []
    for record in records:
        address, running, is_healthy = status.get("engines", {}).get(record.id, (None, 0, False))
        facts = record.replica.model_dump(include={"model", "instances", "region", "rate", "usd_per_hour"})
        condition = {"state": record.state, "healthy": is_healthy, "running": running, "url": address}
        replicas.append({"id": record.id, **facts, **condition})
    return {
        "controller_running": store.has_owner(path),
        "stopping": status.get("stopping", False),
        "url": url,
        "updated_at": status.get("time"),
        "demand": status.get("demand", {}),
        "replicas": replicas,
        "usd_per_hour": sum(record.replica.usd_per_hour for record in records),
        "max_usd_per_hour": status.get("max_usd_per_hour"),
        "spent_usd": status.get("spent_usd", 0),
        "last_change": changes[0] if changes else None,
        "changes": changes,
        "notes": status.get("notes", []),
    }


def describe_status(status: dict[str, Any]) -> str:
    def ago(moment: float) -> str:
        seconds = max(time.time() - moment, 0)
        return f"{seconds:.0f} s ago" if seconds < 120 else f"{seconds / 60:.0f} min ago"

    head = f"Serving at {status['url']}, as of {ago(status['updated_at'] or time.time())}."
    if not status["controller_running"]:
        head = "The controller is not running. Its last record follows."
        if status["replicas"]:
            head += " These replicas may still run, and starting it again adopts them."
    elif status["stopping"]:
        head = "The controller is stopping."
    cap = f", under a cap of ${status['max_usd_per_hour']:,.2f}" if status["max_usd_per_hour"] else ""
    models = [["model", "measured", "planned for", "ready (estimated)", "missing", "waiting"]]
    for name, figures in status["demand"].items():
        models.append([name, *(f"{value or 0:.3g}" for value in figures.values())])
    replicas = [["id", "state", "instances", "region", "requests/s", "running", "$/h"]]
    for replica in status["replicas"]:
        is_silent = replica["state"] == "ready" and not replica["healthy"]
        state = "ready, not answering" if is_silent else replica["state"]
        where = " + ".join(replica["instances"]), replica["region"]
        load = f"{replica['rate']:.3g}", str(replica["running"]), f"{replica['usd_per_hour']:.2f}"
        replicas.append([replica["id"], state, *where, *load])
    changes = [["when", "what", "why"]]
    changes += [[ago(change["time"]), change["change"], change["reason"]] for change in status["changes"][:5]]
    cost = f"${status['usd_per_hour']:,.2f} an hour{cap}, and ${status['spent_usd']:,.2f} so far."
    tables = format_tables({"Requests a second": models, "Replicas": replicas, "Latest changes": changes})
    return "\n".join([head, cost, *status["notes"], *tables])


def dry_run(scenario: Scenario, path: Path) -> dict[str, Any]:
    """The first plan, and the way to it from the replicas that the state records."""
    from intarsia.fleet.serving import recovery
    from intarsia.fleet.serving.members import keepable

    launcher, rented, rates = launcher_for(scenario, path, "new"), [], None
    if path.exists():
        with store.reading(path) as state:
            launcher = launcher_for(scenario, path, state.get("fleet_id", "new"))
            rented, rates = recovery.adopt(scenario, state, launcher), recovery.last_rates(scenario, state)
    question = Question(Room(scenario.stock, scenario.settings.max_usd_per_hour), rates, {}, keepable(rented))
    target = answer(planner_for(scenario, launcher.most_nodes), question)
    lacking, kept, surplus = difference(target.replicas, rented)
    starts = []
    for number, replica in enumerate(lacking):
        launch = launcher.describe(f"{slug(replica.model)}-{number}", replica)
        starts.append({"model": replica.model, "instances": replica.instances, "launch": launch})
    return {
        "usd_per_hour": sum(replica.count * replica.usd_per_hour for replica in target.replicas),
        "replicas": [replica.model_dump(mode="json") for replica in target.replicas],
        "missing": target.missing,
        "start": starts,
        "keep": [member.record.id for member in kept],
        "drain": [member.record.id for member in surplus],
        "notes": target.notes,
    }


def describe_dry_run(data: dict[str, Any]) -> str:
    lines = [f"Nothing was changed. The plan costs ${data['usd_per_hour']:,.2f} an hour.", *data["notes"]]
    lines += [
        f"\nIt would start {launch['model']} on {' + '.join(launch['instances'])}:\n{launch['launch']}"
        for launch in data["start"]
    ]
    return "\n".join(lines + [f"It would {verb} {id}." for verb in ("keep", "drain") for id in data[verb]])
