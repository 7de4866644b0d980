"""The pages for a training run, and for a pipeline's plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from intarsia.pipeline.planner import Planned
from intarsia.pipeline.schedule import KINDS, Schedule
from intarsia.report import kit
from intarsia.report.page import Page
from intarsia.report.spans import timeline
from intarsia.timeline import Span
from intarsia.units import format_bytes, format_ms, plural

_FINETUNE_KINDS = ("forward", "backward", "load", "update", "save inputs")
_MOST_SPANS, _MOST_PLOTS = 30_000, 16


def finetune_page(model: str, facts: Mapping[str, Any], spans: Sequence[Span]) -> Page:
    figures = [
        ("of memory at the peak", format_bytes(facts["peak_bytes"] or 0)),
        ("was estimated for it", format_bytes(facts["predicted_peak_bytes"])),
    ]
    tiers = [(tier.replace("ram", "RAM"), format_bytes(size)) for tier, size in facts["state_bytes"].items()]
    sections = run_sections(facts, figures)
    if spans:
        work = [span for span in spans if span.kind != "wait"]
        lead = "The last step, as the host saw it. Gaps in the first lane are waits for the others."
        sections.append(kit.Section("Overlap", [timeline(work, _FINETUNE_KINDS)], lead))
    sections.append(kit.Section("Where the state is kept", [kit.Table(("Tier", "Size"), tiers, [1])]))
    sections.append(kit.Section("Notes", [kit.Sentences(facts["notes"])]))
    run = f"{facts['trained_parameters']:,} parameters, in {facts['precision']} on {facts['device']}"
    return Page(f"Fine-tuning {model}", f"{run}. Figures are measured.", sections)


def run_sections(facts: Mapping[str, Any], figures: Sequence[tuple[str, str]] = ()) -> list[kit.Section]:
    curves = {
        "training": {step: loss for step, loss in enumerate(facts["losses"], 1) if loss is not None},
        "held out": {score["step"]: score["loss"] for score in facts["eval_losses"]},
    }
    series = [kit.Series(name, list(curve), list(curve.values())) for name, curve in curves.items() if curve]
    skipped = f", of which {facts['skipped_steps']} were skipped" if facts["skipped_steps"] else ""
    headline = [
        (f"steps{skipped}", f"{facts['steps']:,}"),
        *((f"was the last {curve.name.replace(' ', '-')} loss", f"{curve.y[-1]:.3f}") for curve in series),
        ("tokens a second", f"{facts['tokens_per_s']:,.0f}"),
    ]
    plots = kit.Plots([kit.Plot("", "step", "loss", series, is_curve=True)])
    return [kit.Section("", [kit.Figures([*headline, *figures])]), kit.Section("Loss", [plots])]


def pipeline_run_page(model: str, facts: Mapping[str, Any]) -> Page:
    sections = [*run_sections(facts), kit.Section("Notes", [kit.Sentences(facts["notes"])])]
    return Page(f"Training {model}", f"On {plural(facts['ranks'], 'rank')}. Figures are measured.", sections)


def pipeline_page(profile: str, planned: Planned) -> Page:
    tables = {
        name: kit.Table(rows[0], rows[1:], range(1, len(rows[0]) - 1))
        for name, rows in planned.tables().items()
    }
    sections = [
        kit.Section("", [tables["Schedules"]]),
        kit.Section("The tuned plan's ranks", [tables["Ranks"]]),
    ]
    slowest = max(schedule.makespan_ms for schedule in planned.schedules.values())
    for name, schedule in planned.schedules.items():
        title = f"{name[0].upper()}{name[1:]}: {format_ms(schedule.makespan_ms)}, simulated"
        if sum(map(len, schedule.orders)) > _MOST_SPANS:
            parts, lead = [], "It has too many tasks to draw. Open --trace in Perfetto."
        else:
            parts = [replace(timeline(schedule.spans(), list(KINDS.values())), least_end=slowest)]
            lead = "" if schedule.fits else "Over the memory limit."
        sections.append(kit.Section(title, parts, lead))
    if any(planned.tuned.peak_bytes):
        lead = "Of the tuned plan, simulated."
        sections.append(kit.Section("Memory over time", [_memory(planned.tuned)], lead))
    return Page(f"A pipeline for {profile}", planned.headline(), sections)


def _memory(schedule: Schedule) -> kit.Plots:
    unit, name = (2**20, "MiB") if max(schedule.peak_bytes) > 2**24 else (1, "bytes")
    series = []
    for rank in range(len(schedule.orders)):
        times, sizes = zip(*schedule.memory_over_time(rank), strict=True)
        # Each size holds until the next change.
        x = [at for pair in zip(times, [*times[1:], schedule.makespan_ms], strict=True) for at in pair]
        series.append(kit.Series(f"rank {rank}", x, [size / unit for size in sizes for _ in range(2)]))
    return kit.Plots([kit.Plot(one.name, "ms", name, [one], is_curve=True) for one in series[:_MOST_PLOTS]])
