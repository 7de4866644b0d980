"""The parts that every page is made of."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

# Okabe and Ito's colours, which colour-blind readers can tell apart, and then three more.
_OKABE_ITO = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6b6b6b")
_PALETTE = (*_OKABE_ITO, "#882255", "#999933", "#332288")
GOOD, BAD, PLAIN = "#d7efdf", "#fbdcd6", "#eeeeec"


def colours(names: Iterable[str]) -> dict[str, str]:
    return {name: _PALETTE[index % len(_PALETTE)] for index, name in enumerate(dict.fromkeys(names))}


@dataclass(frozen=True)
class Value:
    """A table's cell with a background, or with a second, smaller line."""

    text: str
    shade: str = ""
    note: str = ""


@dataclass(frozen=True)
class Table:
    """`numbers` lists the columns to align right. A wide table scrolls, with its first column in place."""

    header: Sequence[str]
    rows: Sequence[Sequence[str | Value]]
    numbers: Sequence[int] = ()
    caption: str = ""

    @classmethod
    def of(cls, rows: Sequence[Sequence[str]]) -> "Table":
        return cls(rows[0], rows[1:])


@dataclass(frozen=True)
class Figures:
    """Headline figures, each with its label."""

    items: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Sentences:
    items: Sequence[str]


@dataclass(frozen=True)
class Span:
    start: float
    end: float
    kind: str
    label: str = ""


def end_to_end(parts: Iterable[tuple[float, str, str]]) -> Iterator[Span]:
    """From each one's length, kind and label."""
    end = 0.0
    for length, kind, label in parts:
        yield Span(end, end := end + length, kind, label)


@dataclass(frozen=True)
class Lane:
    name: str
    spans: Sequence[Span]
    note: str = ""


@dataclass(frozen=True)
class Timeline:
    """Lanes on one scale that starts at zero. Spans are coloured by their kind."""

    lanes: Sequence[Lane]
    palette: Mapping[str, str] | None = None
    least_end: float = 0

    @cached_property
    def colours(self) -> dict[str, str]:
        kinds = {span.kind for lane in self.lanes for span in lane.spans}
        palette = self.palette or colours(sorted(kinds))
        return {kind: colour for kind, colour in palette.items() if kind in kinds}

    @cached_property
    def end(self) -> float:
        return max([self.least_end, *(span.end for lane in self.lanes for span in lane.spans)]) or 1


@dataclass(frozen=True)
class Series:
    """`intervals` gives each point's low and high."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    intervals: Sequence[Sequence[float]] = ()


@dataclass(frozen=True)
class Plot:
    """`x` is on a log scale, and `y` starts at zero. `limit` is a labelled line across `x`.

    A curve has many points, at whole numbers on a plain scale, and `y` spans only its values.
    """

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    joined: bool = True
    limit: tuple[float, str] | None = None
    is_curve: bool = False


@dataclass(frozen=True)
class Plots:
    """Small plots with one legend. They wrap instead of shrinking, so a phone can read them."""

    plots: Sequence[Plot]
    palette: dict[str, str] | None = None

    @cached_property
    def colours(self) -> dict[str, str]:
        return self.palette or colours(series.name for plot in self.plots for series in plot.series)


Part: TypeAlias = Table | Figures | Sentences | Timeline | Plots


@dataclass(frozen=True)
class Section:
    """A part that holds nothing is left out, and so is a section that has only such parts."""

    title: str
    parts: Sequence[Part]
    lead: str = ""
    folded: bool = False

    @property
    def filled(self) -> list[Part]:
        return list(filter(_is_filled, self.parts))


def _is_filled(part: Part) -> bool:
    match part:
        case Table(rows=items) | Figures(items) | Sentences(items) | Timeline(items) | Plots(items):
            return bool(items)
