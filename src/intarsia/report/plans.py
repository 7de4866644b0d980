"""The page for a plan: the model as a strip, the race, and error against speed."""

from collections.abc import Iterator, Sequence
from typing import Any

from intarsia.grouping import grouped
from intarsia.report import kit
from intarsia.report.page import Page
from intarsia.runtime.layout import Spread, stage_rows
from intarsia.runtime.plan import WHOLE, Piece, Plan, Trial
from intarsia.units import format_ms, plural

# An exact result has no place on a log scale.
_LEAST_ERROR = 1e-7
_TOP_LEVEL = "(top level)"
_OUTCOME_COLOURS = {
    "chosen": "#009e73",
    "within the tolerance": "#9db4c4",
    "rejected": "#d55e00",
    "the original model": "#6b6b6b",
}


def page(title: str, plan: Plan, profile: Sequence[dict[str, Any]] = ()) -> Page:
    sections = [
        kit.Section("", [_figures(plan)]),
        *(_spread(plan.spread) if plan.spread else [_strip(plan)]),
        *_races(plan),
        _tradeoffs(plan),
        *_profile(profile),
        kit.Section("Notes", [kit.Sentences(plan.notes)]),
        *(kit.Section(name, [table], folded=True) for name, table in _details(plan)),
    ]
    at = f", at {plan.measured_at}" if plan.measured_at else ""
    others = " Estimates are labelled." if plan.spread is not None and plan.figures == "measured" else ""
    return Page(title, f"All figures were {plan.figures} on {plan.machine}{at}.{others}", sections)


def _details(plan: Plan) -> Iterator[tuple[str, kit.Table]]:
    pieces = [
        (p.entry, p.modules or _TOP_LEVEL, _choice(p), str(len(p.nodes)), f"{p.flops / 1e6:,.0f}", p.reason)
        for p in plan.pieces
    ]
    yield "Pieces", kit.Table(("entry", "modules", "backend", "nodes", "MFLOPs", "why"), pieces, (3, 4))
    trials = [(t.name, t.entry, "" if t.error is None else f"{t.error:.1e}", t.outcome) for t in plan.trials]
    yield "Every contender", kit.Table(("contender", "entry", "error", "outcome"), trials, (2,))
    limits = [
        (refusal.backend, refusal.operator, refusal.entry, str(refusal.nodes), kind, refusal.reason)
        for kind, refusals in (("refused", plan.refusals), ("guarded", plan.guards))
        for refusal in refusals
    ]
    header = ("backend", "operator", "entry", "nodes", "", "reason")
    yield "Refusals and guards", kit.Table(header, limits, (3,))


def _choice(piece: Piece) -> str:
    return f"{piece.backend} {piece.precision}"


def _figures(plan: Plan) -> kit.Figures:
    items = [("median latency", format_ms(plan.latency_ms))]
    if "eager" in plan.baselines_ms:
        items.append(("as fast as eager", f"{plan.baselines_ms['eager'] / plan.latency_ms:.2f}x"))
    if plan.throughput_per_s:
        items.append(("calls a second", f"{plan.throughput_per_s:,.1f}"))
    if plan.max_kl:
        items.append(
            (f"KL in nats a token, on held-out text; the budget is {plan.max_kl:g}", f"{plan.kl:.2g}")
        )
    elif plan.samples:
        label = f"worst error of {plural(plan.samples, 'input')}; the tolerance is {plan.tolerance:g}"
        items.append((label, f"{plan.error:.1e}"))
    if plan.top1_agreement is not None:
        items.append(("top-1 agreement", f"{plan.top1_agreement:.1%}"))
    if steps := plan.generation:
        items.append(("tokens a second", f"{1e3 / steps.next_token_ms:.0f}"))
        if steps.kl is not None and not plan.max_kl:
            items.append(("KL in nats a token, when it generates", f"{steps.kl:.2g}"))
        if steps.top1_agreement is not None and not plan.max_kl:
            items.append(("top-1 agreement when it generates", f"{steps.top1_agreement:.1%}"))
        if steps.bits_per_weight is not None:
            items.append(
                (f"bits a weight; the cache has {steps.cache_bits:g}", f"{steps.bits_per_weight:.1f}")
            )
    return kit.Figures(items)


def _strip(plan: Plan) -> kit.Section:
    lanes = []
    for entry, pieces in grouped(plan.pieces, lambda p: "model" if plan.needs_model else p.entry).items():
        total = sum(piece.flops or 1 for piece in pieces)
        shares = [(piece.flops or 1) / total for piece in pieces]
        spans = kit.end_to_end(
            (share, _choice(piece), f"{piece.modules or _TOP_LEVEL}: {share:.0%} of the FLOPs")
            for piece, share in zip(pieces, shares, strict=True)
        )
        lanes.append(kit.Lane(entry, list(spans), plural(len(pieces), "piece")))
    lead = "From input to output. A piece's width is its share of the FLOPs."
    return kit.Section("What runs where", [kit.Timeline(lanes)], lead)


def _spread(spread: Spread) -> Iterator[kit.Section]:
    yield kit.Section("Layouts", [kit.Table.of(spread.layout_rows())])
    colours = kit.colours(device.name for device in spread.devices)
    for name, layout in {layout.name: layout for layout in spread.held.values()}.items():
        spans: list[kit.Span] = []
        for route in layout.routes:
            spans += kit.end_to_end((stage.ms, stage.device, stage.modules) for stage in route.stages)
        lanes = [
            kit.Lane(device, on_device, format_ms(sum(span.end - span.start for span in on_device)))
            for device, on_device in grouped(spans, lambda span: span.kind).items()
        ]
        parts: list[kit.Part] = [kit.Timeline(lanes, colours), kit.Table.of(stage_rows(layout))]
        yield kit.Section(f"Stages of {name}", parts, "One request on each route, without its transfers.")
    tables = [kit.Table.of(spread.device_rows()), kit.Table.of(spread.link_rows())]
    yield kit.Section("Devices and links", tables)


def _timed(plan: Plan) -> dict[str, list[tuple[Trial, float]]]:
    timed = [(trial, trial.latency_ms) for trial in plan.trials if trial.latency_ms is not None]
    by_entry = grouped(timed, lambda pair: pair[0].entry)
    return {entry: sorted(trials, key=lambda pair: pair[1]) for entry, trials in by_entry.items()}


def _races(plan: Plan) -> Iterator[kit.Section]:
    for entry, trials in _timed(plan).items():
        lanes = []
        for trial, ms in trials:
            lost = "within the tolerance" if trial.outcome.startswith("slower") else "rejected"
            kind = {"chosen": "chosen", "the reference": "the original model"}.get(trial.outcome, lost)
            note = format_ms(ms) + ("" if trial.error is None else f", error {trial.error:.1e}")
            lanes.append(kit.Lane(trial.name, [kit.Span(0, ms, kind, trial.outcome)], note))
        title = "The race" if entry == WHOLE else f"The race for {entry}"
        lead = "Median time of one call. Shorter is better."
        yield kit.Section(title, [kit.Timeline(lanes, _OUTCOME_COLOURS)], lead, folded=plan.needs_model)


def _tradeoffs(plan: Plan) -> kit.Section:
    plots, limit = [], (max(plan.tolerance, _LEAST_ERROR), "tolerance")
    for entry, trials in _timed(plan).items():
        if not (eager := next((ms for trial, ms in trials if trial.outcome == "the reference"), None)):
            continue
        series = [
            kit.Series(trial.name, [max(trial.error, _LEAST_ERROR)], [eager / ms])
            for trial, ms in trials
            if trial.error is not None
        ]
        if plan.sweep and entry == WHOLE:
            errors = [max(point.error, _LEAST_ERROR) for point in plan.sweep]
            gains = [eager / point.latency_ms for point in plan.sweep]
            series.append(kit.Series("plans of the sweep", errors, gains))
        plots.append(kit.Plot(entry, "error", "times as fast as eager", series, joined=False, limit=limit))
    lead = f"Higher is faster, and left of the line is allowed. Exact results sit at {_LEAST_ERROR:g}."
    return kit.Section("Error against speed", [kit.Plots([plot for plot in plots if plot.series])], lead)


def _profile(rows: Sequence[dict[str, Any]]) -> Iterator[kit.Section]:
    for entry, group in grouped(rows, lambda row: row["entry"]).items():
        lanes = [
            kit.Lane(
                row["modules"] or _TOP_LEVEL,
                [kit.Span(0, row["latency_ms"], f"{row['backend']} {row['precision']}")],
                format_ms(row["latency_ms"])
                + ("" if row["error"] is None else f", error {row['error']:.1e}"),
            )
            for row in group
        ]
        lead = "Each piece's time on this machine, and the error that it adds."
        yield kit.Section(f"Profile of {entry}", [kit.Timeline(lanes)], lead, folded=entry != WHOLE)
