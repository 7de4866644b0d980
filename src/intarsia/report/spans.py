"""Spans of time as a page's timeline."""

from collections.abc import Sequence

from intarsia.report import kit
from intarsia.timeline import Span
from intarsia.units import format_ms


def timeline(spans: Sequence[Span], kinds: Sequence[str]) -> kit.Timeline:
    lanes, end = [], max(span.end_ms for span in spans)
    for name in sorted({span.lane for span in spans}, key=lambda name: (len(name), name)):
        in_lane = [span for span in spans if span.lane == name]
        drawn = [
            kit.Span(
                span.start_ms,
                span.end_ms,
                span.kind,
                f"{span.label}: {format_ms(span.end_ms - span.start_ms)}",
            )
            for span in in_lane
        ]
        busy = sum(span.end - span.start for span in drawn) / (end or 1)
        lanes.append(kit.Lane(name, drawn, f"{busy:.0%} of {format_ms(end)}"))
    used = {span.kind for span in spans}
    return kit.Timeline(lanes, {kind: colour for kind, colour in kit.colours(kinds).items() if kind in used})
