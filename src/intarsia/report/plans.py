"""The page for a plan: the model as a strip, the race, and error against speed."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from intarsia.report import kit
from intarsia.report.page import Page
from intarsia.runtime.layout import Spread, stage_rows
from intarsia.runtime.plan import WHOLE, Plan, Trial
from intarsia.units import format_ms, plural

# An exact result has no place on a log scale.
_LEAST_ERROR = 1e-7


def page(title: str, plan: Plan, profile: Sequence[dict[str, Any]] = ()) -> Page:
    sections = [
        kit.Section("", [_figures(plan)]),
        *(_spread(plan.spread) if plan.spread else _strip(plan)),
        *_races(plan),
        *_tradeoffs(plan),
        *_profile(profile),
    ]
    pieces = [
        (
            piece.entry,
            piece.modules or "(top level)",
            f"{piece.backend} {piece.precision}",
            str(len(piece.nodes)),
            f"{piece.flops / 1e6:,.0f}",
            piece.reason,
        )
        for piece in plan.pieces
    ]
    trials = [
        (trial.name, trial.entry, "" if trial.error is None else f"{trial.error:.1e}", trial.outcome)
        for trial in plan.trials
    ]
    limits = [
        (refusal.backend, refusal.operator, refusal.entry, str(refusal.nodes), kind, refusal.reason)
        for kind, refusals in (("refused", plan.refusals), ("guarded", plan.guards))
        for refusal in refusals
    ]
    tables = {
        "Pieces": kit.Table(("entry", "modules", "backend", "nodes", "MFLOPs", "why"), pieces, (3, 4)),
        "Every contender": kit.Table(("contender", "entry", "error", "outcome"), trials, (2,)),
        "Refusals and guards": kit.Table(
            ("backend", "operator", "entry", "nodes", "", "reason"), limits, (3,)
        ),
    }
    if plan.notes:
        sections.append(kit.Section("Notes", [kit.Sentences(plan.notes)]))
    sections += [kit.Section(name, [table], folded=True) for name, table in tables.items() if table.rows]
    at = f", at {plan.measured_at}" if plan.measured_at else ""
    others = " Estimates are labelled." if plan.spread is not None and plan.figures == "measured" else ""
    return Page(title, f"All figures were {plan.figures} on {plan.machine}{at}.{others}", sections)


def _figures(plan: Plan) -> kit.Figures:
    items = [("median latency", format_ms(plan.latency_ms))]
    if "eager" in plan.baselines_ms:
        items.append(("as fast as eager", f"{plan.baselines_ms['eager'] / plan.latency_ms:.2f}x"))
    if plan.throughput_per_s:
        items.append(("calls a second", f"{plan.throughput_per_s:,.1f}"))
    if plan.samples:
        label = f"worst error of {plural(plan.samples, 'input')}; the tolerance is {plan.tolerance:g}"
        items.append((label, f"{plan.error:.1e}"))
    if plan.top1_agreement is not None:
        items.append(("top-1 agreement", f"{plan.top1_agreement:.1%}"))
    if plan.generation:
        items.append(("tokens a second", f"{1e3 / plan.generation.next_token_ms:.0f}"))
    return kit.Figures(items)


def _strip(plan: Plan) -> Iterator[kit.Section]:
    lanes = []
    for entry, group in itertools.groupby(
        plan.pieces, key=lambda piece: "model" if plan.needs_model else piece.entry
    ):
        pieces = list(group)
        weights = [piece.flops or 1 for piece in pieces]
        ends = [0, *(end / sum(weights) for end in itertools.accumulate(weights))]
        spans = [
            kit.Span(
                start,
                end,
                f"{piece.backend} {piece.precision}",
                f"{piece.modules or '(top level)'}: {end - start:.0%} of the FLOPs",
            )
            for piece, (start, end) in zip(pieces, itertools.pairwise(ends), strict=True)
        ]
        lanes.append(kit.Lane(entry, spans, plural(len(pieces), "piece")))
    if lanes:
        colours = kit.colours(sorted(span.kind for lane in lanes for span in lane.spans))
        yield kit.Section(
            "What runs where",
            [kit.Timeline(lanes, colours)],
            "From input to output. A piece's width is its share of the FLOPs.",
        )


def _spread(spread: Spread) -> Iterator[kit.Section]:
    def table(rows: list[list[str]]) -> kit.Table:
        return kit.Table(rows[0], rows[1:])

    yield kit.Section("Layouts", [table(spread.layout_rows())])
    colours = kit.colours([device.name for device in spread.devices])
    for name, layout in {layout.name: layout for layout in spread.held.values()}.items():
        spans: dict[str, list[kit.Span]] = {}
        for route in layout.routes:
            ends = itertools.accumulate(stage.ms for stage in route.stages)
            for stage, end in zip(route.stages, ends, strict=True):
                spans.setdefault(stage.device, []).append(
                    kit.Span(end - stage.ms, end, stage.device, stage.modules)
                )
        lanes = [
            kit.Lane(device, device_spans, format_ms(sum(span.end - span.start for span in device_spans)))
            for device, device_spans in spans.items()
        ]
        parts: list[kit.Part] = [
            kit.Timeline(lanes, {device: colours[device] for device in spans}),
            table(stage_rows(layout)),
        ]
        yield kit.Section(f"Stages of {name}", parts, "One request on each route, without its transfers.")
    yield kit.Section(
        "Devices and links", [table(rows) for rows in (spread.device_rows(), spread.link_rows()) if rows[1:]]
    )


def _timed(plan: Plan) -> dict[str, list[tuple[Trial, float]]]:
    by_entry: dict[str, list[tuple[Trial, float]]] = {}
    for trial in plan.trials:
        if trial.latency_ms is not None:
            by_entry.setdefault(trial.entry, []).append((trial, trial.latency_ms))
    return {entry: sorted(trials, key=lambda pair: pair[1]) for entry, trials in by_entry.items()}


def _races(plan: Plan) -> Iterator[kit.Section]:
    palette = {
        "chosen": "#009e73",
        "within the tolerance": "#9db4c4",
        "rejected": "#d55e00",
        "the original model": "#6b6b6b",
    }
    for entry, trials in _timed(plan).items():
        lanes = []
        for trial, ms in trials:
            kind = {"chosen": "chosen", "the reference": "the original model"}.get(trial.outcome) or (
                "within the tolerance" if trial.outcome.startswith("slower") else "rejected"
            )
            note = format_ms(ms) + ("" if trial.error is None else f", error {trial.error:.1e}")
            lanes.append(kit.Lane(trial.name, [kit.Span(0, ms, kind, trial.outcome)], note))
        used = {
            kind: colour
            for kind, colour in palette.items()
            if any(lane.spans[0].kind == kind for lane in lanes)
        }
        title = "The race" if entry == WHOLE else f"The race for {entry}"
        yield kit.Section(
            title,
            [kit.Timeline(lanes, used)],
            "Median time of one call. Shorter is better.",
            plan.needs_model,
        )


def _tradeoffs(plan: Plan) -> Iterator[kit.Section]:
    plots, limit = [], (max(plan.tolerance, _LEAST_ERROR), "tolerance")
    for entry, trials in _timed(plan).items():
        eager = next((ms for trial, ms in trials if trial.outcome == "the reference"), None)
        series = [
            kit.Series(trial.name, [max(trial.error, _LEAST_ERROR)], [eager / ms])
            for trial, ms in trials
            if eager and trial.error is not None
        ]
        if eager and plan.sweep and entry == WHOLE:
            errors = [max(point.error, _LEAST_ERROR) for point in plan.sweep]
            series.append(
                kit.Series("plans of the sweep", errors, [eager / point.latency_ms for point in plan.sweep])
            )
        if series:
            plots.append(
                kit.Plot(entry, "error", "times as fast as eager", series, joined=False, limit=limit)
            )
    if plots:
        colours = kit.colours([series.name for plot in plots for series in plot.series])
        lead = f"Higher is faster, and left of the line is allowed. Exact results sit at {_LEAST_ERROR:g}."
        yield kit.Section("Error against speed", [kit.Plots(plots, colours)], lead)


def _profile(rows: Sequence[dict[str, Any]]) -> Iterator[kit.Section]:
    for entry, group in itertools.groupby(rows, key=lambda row: row["entry"]):
        lanes = [
            kit.Lane(
                row["modules"] or "(top level)",
                [kit.Span(0, row["latency_ms"], f"{row['backend']} {row['precision']}")],
                f"{format_ms(row['latency_ms'])}, error {row['error']:.1e}",
            )
            for row in group
        ]
        colours = kit.colours(sorted(lane.spans[0].kind for lane in lanes))
        yield kit.Section(
            f"Profile of {entry}",
            [kit.Timeline(lanes, colours)],
            "Each piece's time on this machine, and the error that it adds.",
            entry != WHOLE,
        )
