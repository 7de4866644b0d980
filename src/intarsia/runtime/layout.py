"""A plan over several devices. Plain data, with no need for torch."""

from dataclasses import dataclass, field

from intarsia.units import format_bytes, format_ms, format_table


@dataclass(frozen=True)
class Piece:
    """Consecutive nodes of an entry point's graph, and what runs them."""

    entry: str
    nodes: list[str]
    backend: str
    precision: str
    device: str
    instruction_set: str = ""
    modules: str = ""
    flops: int = 0
    bytes: int = 0
    reason: str = ""
    captured: bool = False
    threads: int | None = None


@dataclass(frozen=True)
class Stage:
    """One call on one device. A stage with no pieces only passes on the inputs that arise there."""

    device: str
    pieces: list[Piece]
    modules: str = ""
    ms: float = 0.0
    weight_bytes: int = 0


@dataclass(frozen=True)
class Route:
    """The stages that a request goes through, its time alone, and the time between results under load."""

    stages: list[Stage]
    latency_ms: float
    interval_ms: float


@dataclass(frozen=True)
class Layout:
    """A way to use the devices: one alone, a replica on each, or a split. Each request takes one route."""

    name: str
    routes: list[Route]
    predicted_latency_ms: float | None = None
    predicted_per_s: float | None = None
    latency_ms: float | None = None
    throughput_per_s: float | None = None
    error: float | None = None
    usd_per_hour: float | None = None
    requests_per_usd: float | None = None
    outcome: str = ""

    @property
    def stages(self) -> list[Stage]:
        return [stage for route in self.routes for stage in route.stages]


@dataclass(frozen=True)
class DeviceUse:
    name: str
    model: str
    memory_limit_bytes: int
    needs_bytes: int


@dataclass(frozen=True)
class MeasuredLink:
    start: str
    end: str
    latency_ms: float
    mb_per_s: float


@dataclass(frozen=True)
class Spread:
    """`chosen` names the layout that is held for each objective. An adaptive plan has both."""

    objective: str
    chosen: dict[str, str]
    layouts: list[Layout]
    devices: list[DeviceUse]
    links: list[MeasuredLink] = field(default_factory=list)
    timeout_s: float = 15.0

    @property
    def held(self) -> dict[str, Layout]:
        by_name = {layout.name: layout for layout in self.layouts}
        return {objective: by_name[name] for objective, name in self.chosen.items()}

    def sections(self) -> list[list[str]]:
        tables = [("Layouts", self.layout_rows())]
        for name, layout in {layout.name: layout for layout in self.held.values()}.items():
            tables.append((f"Stages of {name}", stage_rows(layout)))
        tables += [("Devices", self.device_rows()), ("Links", self.link_rows())]
        return [[title, *format_table(rows)] for title, rows in tables if len(rows) > 1]

    def layout_rows(self) -> list[list[str]]:
        titles = ["latency", "per s", "estimated latency", "estimated per s", "$ an hour", "requests a $"]
        rows = [["layout", *titles, "outcome"]]
        for layout in self.layouts:
            figures = [
                layout.latency_ms and format_ms(layout.latency_ms),
                layout.throughput_per_s and f"{layout.throughput_per_s:,.1f}",
                layout.predicted_latency_ms and format_ms(layout.predicted_latency_ms),
                layout.predicted_per_s and f"{layout.predicted_per_s:,.1f}",
                layout.usd_per_hour and f"{layout.usd_per_hour:.2f}",
                layout.requests_per_usd and f"{layout.requests_per_usd:,.0f}",
            ]
            rows.append([layout.name, *(figure or "" for figure in figures), layout.outcome])
        used = [column for column in zip(*rows, strict=True) if any(column[1:])]
        return [list(row) for row in zip(*used, strict=True)]

    def device_rows(self) -> list[list[str]]:
        rows = [["device", "model", "needs", "may use"]]
        for d in self.devices:
            rows.append([d.name, d.model, format_bytes(d.needs_bytes), format_bytes(d.memory_limit_bytes)])
        return rows

    def link_rows(self) -> list[list[str]]:
        rows = [["from", "to", "latency", "MB/s"]]
        for link in self.links:
            rows.append([link.start, link.end, format_ms(link.latency_ms), f"{link.mb_per_s:,.1f}"])
        return rows


def stage_rows(layout: Layout) -> list[list[str]]:
    rows = [
        [
            stage.device,
            stage.modules or ("(top level)" if stage.pieces else "(passes on the inputs)"),
            ", ".join(dict.fromkeys(f"{piece.backend} {piece.precision}" for piece in stage.pieces)),
            format_ms(stage.ms),
            format_bytes(stage.weight_bytes),
        ]
        for stage in layout.stages
    ]
    return [["device", "modules", "backends", "time", "weights"], *rows]
