"""The pages for a fleet's plan."""

import itertools

from intarsia.fleet.plan import FleetPlan
from intarsia.report import kit
from intarsia.report.page import Page


def page(title: str, plan: FleetPlan) -> Page:
    figures = [
        ("an hour", f"${plan.usd_per_hour:,.2f}"),
        (f"is the least possible; the gap is {plan.gap:.2%}", f"${plan.lower_bound_usd_per_hour:,.2f}"),
        (
            f"of {sum(plan.demand.values()):.4g} requests a second are served",
            f"{sum(plan.served.values()):.4g}",
        ),
        ("instances", str(sum(replica.count * len(replica.instances) for replica in plan.replicas))),
    ]
    tables = {name: kit.Table(rows[0], rows[1:]) for name, rows in plan.tables().items()}
    plan_label = "this plan" + (", which is short too" if plan.missing else "")
    costs = {
        plan_label: plan.usd_per_hour,
        **{name.replace("_", " "): usd for name, usd in plan.baselines.items()},
    }
    bars = [
        kit.Lane(
            name,
            [kit.Span(0, usd, "baseline" if index else name)] if usd else [],
            "can't serve it" if usd is None else f"${usd:,.2f}",
        )
        for index, (name, usd) in enumerate(costs.items())
    ]
    return Page(
        title,
        "Rates are estimated by a cost model, and replays of traces are simulated.",
        [
            kit.Section("", [kit.Figures(figures)]),
            kit.Section(
                "Where the money goes",
                [_spending(plan), tables["Replicas"]],
                "Dollars an hour, by model and GPU.",
            ),
            kit.Section("Models", [tables["Models"]]),
            kit.Section(
                "Baselines", [kit.Timeline(bars, kit.colours([plan_label, "baseline"])), tables["Baselines"]]
            ),
            kit.Section("Notes", [kit.Sentences(plan.notes)]),
        ],
    )


def _spending(plan: FleetPlan) -> kit.Timeline:
    lanes = []
    for model in plan.demand:
        replicas = [replica for replica in plan.replicas if replica.model == model]
        ends = [0, *itertools.accumulate(replica.count * replica.usd_per_hour for replica in replicas)]
        spans = [
            kit.Span(
                start,
                end,
                " + ".join(sorted({gpu for stage in replica.stages for gpu in stage.gpus})),
                replica.describe_instances(),
            )
            for replica, (start, end) in zip(replicas, itertools.pairwise(ends), strict=True)
        ]
        lanes.append(kit.Lane(model, spans, f"${ends[-1]:,.2f}"))
    return kit.Timeline(lanes, kit.colours(sorted(span.kind for lane in lanes for span in lane.spans)))
