"""The page and the text for a rollout."""

from collections.abc import Mapping, Sequence
from typing import Any

from intarsia.report import kit
from intarsia.report.page import Page
from intarsia.report.spans import timeline
from intarsia.timeline import Span
from intarsia.units import plural

_STEPS_DRAWN = 8


def sentences(facts: Mapping[str, Any]) -> list[str]:
    groups = f" in {facts['groups']} groups" if facts["groups"] > 1 else ""
    busy = ", ".join(f"{name} {share:.0%}" for name, share in facts["busy"].items())
    return [
        f"{facts['steps']:,} steps of {plural(facts['envs'], 'environment')}, drawn by {facts['renderer']}: "
        f"{facts['steps_per_s']:,.1f} steps a second, or {facts['env_steps_per_s']:,.0f} frames",
        f"Mode: {facts['mode']}{groups}" + (f", because {facts['reason']}" if facts["reason"] else ""),
        f"Busy: {busy}",
    ]


def rollout_page(facts: Mapping[str, Any], spans: Sequence[Span]) -> Page:
    figures = [("steps a second", f"{facts['steps_per_s']:,.1f}")]
    for name, share in facts["busy"].items():
        figures.append((f"of the time, the {name} was busy", f"{share:.0%}"))
    labels = {f"step {facts['steps'] - back}" for back in range(_STEPS_DRAWN + 1)}
    last = [span for span in spans if span.label in labels]
    start = min(span.start_ms for span in last)
    last = [span._replace(start_ms=span.start_ms - start, end_ms=span.end_ms - start) for span in last]
    summary = kit.Sentences([f"{sentence}." for sentence in sentences(facts)])
    lead = "The last steps, as the host saw them. Gaps are waits for another lane."
    sections = [
        kit.Section("", [kit.Figures(figures), summary]),
        kit.Section("Timeline", [timeline(last, [span.kind for span in last])], lead),
    ]
    return Page(f"A rollout of {facts['scene']}", "Figures are measured.", sections)
