"""A plot as inline SVG. Titles and legends are left to the page, where they can wrap."""

import io
import re

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from intarsia.report.kit import Plot

_MARKERS = "osD^vP*X<"
_MOST_MARKERS = 40
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "intarsia",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e3",
}


def draw(plot: Plot, colours: dict[str, str]) -> Markup:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.2, 3), layout="constrained")
        axes = figure.add_subplot(xlabel=plot.x_label, ylabel=plot.y_label)
        size, line = (5, "-") if plot.joined else (8, "")
        for series in plot.series:
            colour, marker = colours[series.name], _MARKERS[list(colours).index(series.name) % len(_MARKERS)]
            shown = marker if len(series.x) <= _MOST_MARKERS else None
            axes.plot(series.x, series.y, color=colour, marker=shown, ms=size, ls=line)
            if series.intervals:
                axes.vlines(series.x, *zip(*series.intervals, strict=True), color=colour, lw=1)
        if plot.limit:
            axes.axvline(plot.limit[0], color="#444", ls="--", lw=1)
            axes.text(plot.limit[0], 1.01, plot.limit[1], ha="center", transform=axes.get_xaxis_transform())
        if plot.is_curve:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        else:
            _scale_by_logarithm(axes, plot)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Inside HTML it needs no namespaces, and its style sheet would apply to the whole page.
    inline = svg.getvalue()[svg.getvalue().index("<svg") :]
    return Markup(re.sub(r' xmlns(:\w+)?="[^"]*"|<style.*?</style>', "", inline))


def _scale_by_logarithm(axes: Axes, plot: Plot) -> None:
    axes.set_xscale("log")
    if plot.joined:
        axes.set_xticks(sorted({x for series in plot.series for x in series.x}))
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if plot.joined else f"{x:.0e}".replace("e-0", "e-"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_ylim(0, axes.get_ylim()[1] * 1.03)
