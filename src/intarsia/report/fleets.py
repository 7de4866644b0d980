"""The pages for a fleet's plan."""

from intarsia.fleet.plan import FleetPlan
from intarsia.report import kit
from intarsia.report.page import Page


def page(title: str, plan: FleetPlan) -> Page:
    wanted, served = sum(plan.demand.values()), sum(plan.served.values())
    figures = [
        ("an hour", f"${plan.usd_per_hour:,.2f}"),
        (f"is the least possible; the gap is {plan.gap:.2%}", f"${plan.lower_bound_usd_per_hour:,.2f}"),
        (f"of {wanted:.4g} requests a second are served", f"{served:.4g}"),
        ("instances", str(sum(replica.count * len(replica.instances) for replica in plan.replicas))),
    ]
    tables = {name: kit.Table.of(rows) for name, rows in plan.tables().items()}
    spending = kit.Timeline([_spending(model, plan) for model in plan.demand])
    label = "this plan" + (", which is short too" if plan.missing else "")
    bars = [_cost(label, label, plan.usd_per_hour)]
    bars += [_cost(name.replace("_", " "), "baseline", usd) for name, usd in plan.baselines.items()]
    sections = [
        kit.Section("", [kit.Figures(figures)]),
        kit.Section(
            "Where the money goes", [spending, tables["Replicas"]], "Dollars an hour, by model and GPU."
        ),
        kit.Section("Models", [tables["Models"]]),
        kit.Section("Baselines", [kit.Timeline(bars, kit.colours([label, "baseline"])), tables["Baselines"]]),
        kit.Section("Notes", [kit.Sentences(plan.notes)]),
    ]
    return Page(title, "Rates are estimated by a cost model, and replays of traces are simulated.", sections)


def _cost(name: str, kind: str, usd: float | None) -> kit.Lane:
    note = "can't serve it" if usd is None else f"${usd:,.2f}"
    return kit.Lane(name, [kit.Span(0, usd, kind)] if usd else [], note)


def _spending(model: str, plan: FleetPlan) -> kit.Lane:
    parts = []
    for replica in plan.replicas:
        if replica.model == model:
            gpus = " + ".join(sorted({gpu for stage in replica.stages for gpu in stage.gpus}))
            parts.append((replica.count * replica.usd_per_hour, gpus, replica.describe_instances()))
    return kit.Lane(model, list(kit.end_to_end(parts)), f"${sum(usd for usd, _, _ in parts):,.2f}")
