"""Spans of time as a page's timeline."""

from collections.abc import Sequence

from intarsia.grouping import grouped
from intarsia.report import kit
from intarsia.timeline import Span
from intarsia.units import format_ms


def timeline(spans: Sequence[Span], kinds: Sequence[str]) -> kit.Timeline:
    by_lane, lanes, end = grouped(spans, lambda span: span.lane), [], max(span.end_ms for span in spans)
    for name in sorted(by_lane, key=lambda name: (len(name), name)):
        drawn = list(map(_drawn, by_lane[name]))
        busy = sum(span.end - span.start for span in drawn) / (end or 1)
        lanes.append(kit.Lane(name, drawn, f"{busy:.0%} of {format_ms(end)}"))
    return kit.Timeline(lanes, kit.colours(kinds))


def _drawn(span: Span) -> kit.Span:
    label = f"{span.label}: {format_ms(span.end_ms - span.start_ms)}"
    return kit.Span(span.start_ms, span.end_ms, span.kind, label)
