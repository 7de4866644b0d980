"""A comparison as text for the terminal, and as a page."""

import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from intarsia.compare.cells import BASELINE
from intarsia.grouping import grouped
from intarsia.report import kit
from intarsia.report.page import Page
from intarsia.units import format_bytes, format_ms, format_table, printable

Row = dict[str, Any]
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "latency": ("latency_ms", format_ms),
    "interval": ("interval_ms", lambda ends: " to ".join(format_ms(ms).removesuffix(" ms") for ms in ends)),
    "samples/s": ("throughput", lambda value: f"{value:,.{int(value < 100)}f}"),
    "RTR": ("relative_throughput", "{:.2f}".format),
    "ASE": ("scaling_efficiency", "{:.2f}".format),
    "BSR": ("scaling_resilience", "{:.2f}".format),
    "compile": ("compile_s", "{:.1f} s".format),
    "memory": ("peak_memory_bytes", format_bytes),
    "on device": ("peak_device_memory_bytes", format_bytes),
    "CPU": ("cpu_percent", "{:.0f}%".format),
    "error": ("error", "{:.1e}".format),
}
_KEY = (
    "RTR is throughput over that at the smallest batch, ASE is RTR as a share of linear scaling, and BSR is "
    "the speed-up over eager as a share of that at the smallest batch. "
    "The fastest backend can score low on all three."
)
# The speed-up at which the heat map's colour is full.
_HOTTEST = 6
_BARS = "Bars are 95% intervals."
_SHADES = "Green is faster, red is slower, and white can't be told from eager."
_BULLET = textwrap.TextWrapper(110, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False)


def text(data: Row) -> str:
    lines = [_measured_on(data)]
    for table in _tables(data):
        rows = [[value if isinstance(value, str) else value.text for value in row] for row in table.rows]
        lines += ["", table.caption, *format_table([table.header, *rows])]
    if len(data["machines"]) == 1:
        lines += ["", *textwrap.wrap(_KEY, 110)]
    for title, sentences in (("Findings", _findings(data)), ("Remarks", _remarks(data))):
        if sentences:
            lines += ["", title, *map(_BULLET.fill, sentences)]
    return printable("\n".join(lines))


def page(data: Row) -> Page:
    colours = kit.colours(cell["backend"] for cell in data["cells"])
    is_merged = len(data["machines"]) > 1

    def titled(subject: str, machine: str) -> str:
        return f"{subject} on {machine}" if is_merged else subject

    curves, heat_maps, depths = [], [], []
    for (machine, model), cells in _grouped(data["cells"], "machine", "model").items():
        heat_maps.append(_heat_map(titled(model, machine), cells))
        if series := _curves(cells):
            curves.append(kit.Plot(titled(model, machine), "batch", "samples a second", series))
    stacks = _grouped(data["depth_gains"], "machine", "block", "width", "batch")
    for (machine, block, width, batch), rows in stacks.items():
        series = [kit.Series(r["backend"], r["depths"], r["speedups"], r["intervals"]) for r in rows]
        title = titled(f"{block}, width {width}, batch {batch}", machine)
        depths.append(kit.Plot(title, "depth", "times as fast as eager", series))
    findings = kit.Sentences(_findings(data))
    sections = [
        kit.Section("Findings", [findings], "Only what the 95% intervals support is claimed."),
        kit.Section("Gain against depth", [kit.Plots(depths, colours)], _BARS),
        kit.Section("Speed-up over eager", heat_maps, f"{_SHADES} The small figure is samples a second."),
        kit.Section("Scaling with the batch", [kit.Plots(curves, colours)], _BARS),
        kit.Section("All figures", list(_tables(data)), "" if is_merged else _KEY),
        kit.Section("Remarks", [kit.Sentences(_remarks(data))]),
        kit.Section("Hardware and versions", list(map(_hardware, data["machines"])), folded=True),
    ]
    return Page("Backends compared", f"{_measured_on(data)}.", sections)


def _measured_on(data: Row) -> str:
    return f"Measured on {'; '.join(machine['name'] for machine in data['machines'])}"


def _hardware(machine: Row) -> kit.Table:
    memory = format_bytes(machine["memory_bytes"])
    if on_device := machine["device_memory_bytes"]:
        memory += f", and {format_bytes(on_device)} on {machine['device']}"
    rows = [("memory", memory), ("system", machine["system"]), *machine["versions"].items()]
    return kit.Table(("", ""), rows, caption=machine["name"])


def _grouped(rows: Iterable[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    return grouped(rows, lambda row: tuple(row[key] for key in keys))


def _findings(data: Row) -> list[str]:
    compiled = [c for c in data["cells"] if c["status"] == "ok" and c["speedup"] and c["backend"] != BASELINE]
    has_pairs = any(len(group) > 1 for group in _grouped(compiled, "machine", "batch", "backend").values())
    if has_pairs and not data["reversals"]:
        return [*data["findings"], "No two models clearly change their order between eager and a compiler."]
    return data["findings"]


def _remarks(data: Row) -> list[str]:
    remarked = [cell for cell in data["cells"] if cell["detail"]]
    groups = _grouped(remarked, "machine", "model", "backend", "status", "detail")
    unlike = [
        f"{model} had different inputs on different machines at batch {batch}, so those times don't compare."
        for (model, batch), group in _grouped(data["cells"], "model", "batch").items()
        if len({cell["inputs"] for cell in group} - {""}) > 1
    ]
    return unlike + [
        (f"{machine}: " if len(data["machines"]) > 1 else "")
        + f"{backend} on {model} at batch {', '.join(str(cell['batch']) for cell in group)}: "
        + (f"{status}: " if status != "ok" else "")
        + detail
        for (machine, model, backend, status, detail), group in groups.items()
    ]


def _shown(cell: Row | None, column: str) -> str:
    key, show = _COLUMNS[column]
    return "" if cell is None or cell[key] is None else show(cell[key])


def _tables(data: Row) -> Iterator[kit.Table]:
    """One for each model. Several machines stand side by side, with fewer figures for each."""
    machines = [machine["name"] for machine in data["machines"]]
    columns = list(_COLUMNS) if len(machines) == 1 else ["latency", "interval", "samples/s"]
    if all(machine["device"] == "cpu" for machine in data["machines"]):
        columns = [column for column in columns if column != "on device"]
    letters = [""] if len(machines) == 1 else [f"{number + 1}: " for number in range(len(machines))]
    if len(machines) > 1:
        yield kit.Table(("", "machine"), list(zip(letters, machines, strict=True)), caption="Machines")
    for (model,), cells in _grouped(data["cells"], "model").items():
        rows = []
        by_batch = sorted(cells, key=lambda cell: cell["batch"])
        for (batch, backend), group in _grouped(by_batch, "batch", "backend").items():
            row: list[str | kit.Value] = [backend, str(batch)]
            for machine in machines:
                cell = next((cell for cell in group if cell["machine"] == machine), None)
                row += [_shown(cell, column) for column in columns]
                if cell and cell["status"] != "ok":
                    failure = f"{_shown(cell, 'latency')} {cell['status']}".strip()
                    row[-len(columns)] = kit.Value(failure, kit.BAD)
            rows.append(row)
        header = ["backend", "batch", *(letter + column for letter in letters for column in columns)]
        first = next((cell for cell in cells if cell["inputs"]), None)
        caption = model + (f", with inputs {first['inputs']} at batch {first['batch']}" if first else "")
        yield kit.Table(header, rows, range(1, len(header)), caption)


def _curves(cells: Sequence[Row]) -> list[kit.Series]:
    timed = [cell for cell in cells if cell["status"] == "ok" and cell["throughput"]]
    return [
        kit.Series(
            backend,
            [cell["batch"] for cell in group],
            [cell["throughput"] for cell in group],
            [[1e3 * cell["batch"] / ms for ms in cell["interval_ms"]] for cell in group],
        )
        for (backend,), group in _grouped(timed, "backend").items()
    ]


def _heat_map(title: str, cells: Sequence[Row]) -> kit.Table:
    batches, rows = sorted({cell["batch"] for cell in cells}), []
    for (backend,), group in _grouped(cells, "backend").items():
        by_batch = {cell["batch"]: _heat(cell) for cell in group}
        rows.append([backend, *(by_batch.get(batch, "") for batch in batches)])
    header = ["backend", *(f"batch {batch}" for batch in batches)]
    return kit.Table(header, rows, range(1, len(header)), title)


def _heat(cell: Row) -> kit.Value:
    note = _shown(cell, "samples/s")
    if cell["status"] != "ok" or cell["speedup"] is None:
        return kit.Value(cell["status"] if cell["status"] != "ok" else "no baseline", kit.PLAIN, note)
    strength = min(abs(math.log(cell["speedup"], _HOTTEST)), 1)
    shade = f"hsl({150 if cell['speedup'] > 1 else 10} 55% {94 - 34 * strength:.0f}%)"
    return kit.Value(f"{cell['speedup']:.2f}x", shade if cell["differs_from_eager"] else "", note)
