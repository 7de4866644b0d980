"""The plan: what runs where, why, how fast and how wrong. Plain data, with no need for torch."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from intarsia.runtime.layout import Piece, Spread
from intarsia.units import format_bytes, format_ms, format_ranges, format_table, plural, printable

WHOLE = "forward"
"""The name of the entry point of a model that was captured whole."""
STEP, ENCODE = "step", "encode"
"""Those of a model that generates over a cache in pages: any new tokens, and the source that they read."""
PREFILL, DECODE = "prefill", "decode"
"""Those of a causal language model elsewhere: a prompt, and then one token at a time."""
CHOSEN = "chosen"
RUNNER_UP = "slower, and runs once the plan is loaded"
"""The outcome of the trial that won."""
_MOST_ROWS = 32


def graph_name(number: int) -> str:
    """The name of a whole model's entry point for some of its sizes. The example's is number 1."""
    return WHOLE if number == 1 else f"{WHOLE}#{number}"


def is_whole(entry: str) -> bool:
    return entry.partition("#")[0] == WHOLE and not entry.endswith(f".{WHOLE}")


@dataclass(frozen=True)
class Trial:
    """A way to run an entry point that was considered. Figures that were not measured are None."""

    entry: str
    name: str
    outcome: str
    latency_ms: float | None = None
    interval_ms: list[float] | None = None
    error: float | None = None


@dataclass(frozen=True)
class Refusal:
    """Why a backend doesn't get some nodes, or gets them only behind a guard."""

    entry: str
    backend: str
    operator: str
    nodes: int
    reason: str


@dataclass(frozen=True)
class Generation:
    """The error is that of the logits along continuations, against one pass of the model in fp32.

    The fields from `kl` on are of a step over pages. `weight_bytes` are those that one token reads.
    """

    prompt_tokens: int
    first_token_ms: float
    next_token_ms: float
    error: float
    top1_agreement: float | None
    kl: float | None = None
    bits_per_weight: float | None = None
    weight_bytes: int | None = None
    cache_bits: float = 32.0
    most_tokens: int | None = None
    rope_switch: int | None = None


@dataclass(frozen=True)
class Tradeoff:
    """The plan that a tolerance gets. `shares` splits its FLOPs by backend and precision."""

    tolerance: float
    error: float
    latency_ms: float
    top1_agreement: float | None
    shares: dict[str, float]


@dataclass(frozen=True)
class Plan:
    pieces: list[Piece]
    tolerance: float
    error: float
    latency_ms: float
    baselines_ms: dict[str, float]
    samples: int
    held_out_samples: int
    machine: str
    measured_at: str = ""
    inputs: dict[str, str] = field(default_factory=dict)
    ranges: dict[str, list[int | None]] = field(default_factory=dict)
    range_latency_ms: dict[str, float] = field(default_factory=dict)
    top1_agreement: float | None = None
    eager_error: float | None = None
    needs_model: bool = False
    trials: list[Trial] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    guards: list[Refusal] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    figures: str = "measured"
    generation: Generation | None = None
    sweep: list[Tradeoff] = field(default_factory=list)
    throughput_per_s: float | None = None
    spread: Spread | None = None
    runs_original: bool = False
    max_kl: float | None = None
    kl: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        sections = [
            self._summary(),
            *(self.spread.sections() if self.spread else []),
            self._pieces(),
            self._trials(),
            self._sweep(),
            self._refusals("Refusals", self.refusals),
            self._refusals("Guards, which send hard inputs to PyTorch", self.guards),
            self._notes(),
        ]
        return printable("\n\n".join("\n".join(lines) for lines in sections if lines))

    def _summary(self) -> list[str]:
        speed = format_ms(self.latency_ms) + (f" at {self.measured_at}" if self.measured_at else "")
        if "eager" in self.baselines_ms:
            speed += f", {self.baselines_ms['eager'] / self.latency_ms:.2f}x as fast as eager"
        error = f"{self.error:.1e} (tolerance {self.tolerance:g}), worst of {plural(self.samples, 'input')}"
        error += f", {self.held_out_samples} held out"
        if self.max_kl and self.kl is not None:
            error = f"KL {self.kl:.2g} nats a token on held-out text (budget {self.max_kl:g})"
        if self.top1_agreement is not None:
            error += f"; top-1 agreement {self.top1_agreement:.1%}"
        if self.eager_error is not None:
            error += f"; eager's own error is {self.eager_error:.1e}"
        original = "Nothing was faster than the model as it is, so calls run that"
        if not self.needs_model:
            original += ". Loaded from a file, it runs the pieces"
        rows = [
            ("Plan", original if self.runs_original else ""),
            ("Latency", f"{speed} ({self.figures} on {self.machine})"),
            ("Throughput", f"{self.throughput_per_s:,.1f} calls a second" if self.throughput_per_s else ""),
            ("Elsewhere", "; ".join(f"{format_ms(ms)} at {at}" for at, ms in self.range_latency_ms.items())),
            ("Error", error if self.samples else ""),
            ("Generation", self._generation()),
            ("Weights", self._weights()),
            ("Inputs", ", ".join(f"{name}: {kind}" for name, kind in self.inputs.items())),
            ("Ranges", format_ranges(self.ranges)),
        ]
        return format_table([row for row in rows if row[1]], indent="")

    def _generation(self) -> str:
        if (steps := self.generation) is None:
            return ""
        # With a budget of KL, the line of the error has these.
        has_kl = steps.kl is not None and steps.top1_agreement is not None and not self.max_kl
        quality = f", KL {steps.kl:.2g}, top-1 agreement {steps.top1_agreement:.1%}" if has_kl else ""
        return (
            f"{format_ms(steps.first_token_ms)} for a prompt of {plural(steps.prompt_tokens, 'token')}, then "
            f"{1e3 / steps.next_token_ms:.0f} tokens a second; error {steps.error:.1e}{quality}"
        )

    def _weights(self) -> str:
        if (steps := self.generation) is None or steps.weight_bytes is None:
            return ""
        return (
            f"{steps.bits_per_weight:.1f} bits each, so a token reads {format_bytes(steps.weight_bytes)}; "
            f"the cache has {steps.cache_bits:g} bits"
        )

    def _sweep(self) -> list[str]:
        rows = [
            (
                f"{point.tolerance:g}" + (" (this plan)" if point.tolerance == self.tolerance else ""),
                f"{point.error:.1e}",
                "" if point.top1_agreement is None else f"{point.top1_agreement:.1%}",
                format_ms(point.latency_ms),
                f"{self.baselines_ms['eager'] / point.latency_ms:.2f}x",
                ", ".join(f"{share:.0%} {choice}" for choice, share in point.shares.items()),
            )
            for point in self.sweep
        ]
        header = "tolerance", "error", "top-1", "median", "over eager", "FLOPs"
        return _section("Error against speed", header, rows)

    def _pieces(self) -> list[str]:
        def total(entry: str) -> int:
            """The parts of one model add up, but its entry points are alternatives."""
            return sum(p.flops for p in self.pieces if self.needs_model or p.entry == entry) or 1

        rows = [
            (
                self._within(piece.entry, piece.modules or "(top level)"),
                str(len(piece.nodes)),
                f"{piece.flops / total(piece.entry):.0%}",
                f"{piece.backend} {piece.precision}",
                f"{piece.device} {'captured' if piece.captured else piece.instruction_set}".strip()
                + (f", {plural(piece.threads, 'thread')}" if piece.threads else ""),
                piece.reason,
            )
            for piece in self.pieces
            if not (self.spread and piece.entry == WHOLE)
        ]
        return _section("Pieces", ("modules", "nodes", "FLOPs", "backend", "device", "why"), rows)

    def _trials(self) -> list[str]:
        rows = [
            (
                self._within(trial.entry, trial.name),
                "" if trial.latency_ms is None else format_ms(trial.latency_ms),
                " to ".join(f"{ms:.3g}" for ms in trial.interval_ms or ()),
                "" if trial.error is None else f"{trial.error:.1e}",
                trial.outcome,
            )
            for trial in self.trials
            if trial.entry not in (PREFILL, DECODE) or trial.error is not None or trial.latency_ms
        ]
        return _section("Race", ("contender", "median", "interval", "error", "outcome"), rows)

    def _refusals(self, title: str, refusals: Sequence[Refusal]) -> list[str]:
        rows = [(r.backend, self._within(r.entry, r.operator), str(r.nodes), r.reason) for r in refusals]
        return _section(title, ("backend", "operator", "nodes", "reason"), rows)

    def _notes(self) -> list[str]:
        wrapper = textwrap.TextWrapper(110, initial_indent="  - ", subsequent_indent="    ")
        return ["Notes", *map(wrapper.fill, self.notes)] if self.notes else []

    @staticmethod
    def _within(entry: str, text: str) -> str:
        return text if entry == WHOLE else f"{entry.removesuffix('.' + WHOLE)}: {text}"


def _section(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    lines = [title, *format_table([header, *rows[:_MOST_ROWS]])] if rows else []
    if len(rows) > _MOST_ROWS:
        lines.append(f"  ... and {len(rows) - _MOST_ROWS} more, which the JSON form lists")
    return lines
