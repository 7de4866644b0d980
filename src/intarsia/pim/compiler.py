"""A kernel compiled for a target: its checked programs, and their simulated time beside the alternatives."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from intarsia.errors import CapacityError
from intarsia.pim.commands import Program
from intarsia.pim.kernels import Kernel
from intarsia.pim.nest import Nest
from intarsia.pim.search import Tuned, checked_program, tune
from intarsia.pim.target import Target
from intarsia.pim.timing import Time
from intarsia.units import format_table, plural

_LOOP_FACTS = ("extent", "groups", "cores", "tile", "block")


@dataclass(frozen=True)
class CompiledNest:
    program: Program
    tuned: Tuned
    checked_groups: int

    def to_dict(self) -> dict[str, Any]:
        tiling, nest = self.program.tiling, self.program.tiling.nest
        tiles, blocks = tiling.steps * tiling.widths, tiling.blocks * tiling.widths
        extents = [nest.extents[name] for name in nest.variables]
        loops = zip(nest.variables, extents, tiling.groups, tiling.cores, tiles, blocks, strict=True)
        return {
            "expression": str(nest),
            "lanes": tiling.lane,
            "loops": {name: dict(zip(_LOOP_FACTS, map(int, facts), strict=True)) for name, *facts in loops},
            "resident": sorted(nest.resident),
            "commands": self.program.counts(),
            "drafts": self.tuned.drafts,
            "timed": self.tuned.timed,
            "groups": int(tiling.groups.prod()),
            "checked_groups": self.checked_groups,
        }

    def lines(self) -> Iterator[str]:
        facts = self.to_dict()
        yield facts["expression"]
        rows = [
            [f"{name} (lanes)" if name == facts["lanes"] else name, *map(str, loop.values())]
            for name, loop in facts["loops"].items()
        ]
        yield from format_table([["loop", *_LOOP_FACTS], *rows])
        yield "  Commands: " + ", ".join(f"{count:,} {name}" for name, count in facts["commands"].items())
        yield (
            f"  Timed {facts['timed']} of {facts['drafts']:,} drafts. The values equal NumPy's in the "
            f"{facts['checked_groups']} of {plural(facts['groups'], 'group')} that were run."
        )


@dataclass(frozen=True)
class Compiled:
    """`fixed` is None if the fixed layout doesn't fit."""

    kernel: Kernel
    target: Target
    parts: Sequence[CompiledNest]
    fixed: Time | None
    compute_only: Time

    @property
    def time(self) -> Time:
        return Time.sum(part.tuned.time for part in self.parts)

    @property
    def programs(self) -> list[Program]:
        return [part.program for part in self.parts]

    def to_dict(self) -> dict[str, Any]:
        gpu_ns, total = self.kernel.roofline_ns(self.target), self.time.total
        softmax = "group" if self.programs[0].tiling.nest.local else "host"
        return {
            "kernel": self.kernel.name,
            "target": self.target.name,
            "shape": dict(self.kernel.shape),
            "figures": "simulated",
            "schedule": [part.to_dict() for part in self.parts],
            **({"softmax": softmax} if self.kernel.is_attention else {}),
            "time_us": _in_us(self.time),
            "fixed_layout_us": self.fixed and _in_us(self.fixed),
            "compute_only_us": _in_us(self.compute_only),
            "gpu_roofline_us": gpu_ns / 1e3,
            "gain_over_fixed_layout": self.fixed and self.fixed.total / total,
            "gain_over_compute_only": self.compute_only.total / total,
            "gain_over_gpu": gpu_ns / total,
        }

    def __str__(self) -> str:
        facts = self.to_dict()
        shape = ", ".join(f"{name}={size}" for name, size in self.kernel.shape.items())
        lines = [f"{self.kernel.name} on {self.target.name}, with {shape}"]
        for part in self.parts:
            lines += ["", *part.lines()]

        def row(name: str, time: Time | None) -> list[str]:
            if time is None:
                return [name, "", "", "", "doesn't fit", ""]
            phases = (time.rearranging_in, time.computing, time.rearranging_out, time.total)
            return [name, *(f"{ns / 1e3:,.2f}" for ns in phases), f"{time.total / self.time.total:.2f}x"]

        over_gpu = f"{gain:.2f}x" if (gain := facts["gain_over_gpu"]) >= 0.1 else f"{gain:.2g}x"
        table = [
            ["Simulated microseconds", "rearranging in", "computing", "rearranging out", "total", "gain"],
            [*row("This schedule", self.time)[:-1], ""],
            row("Fixed layout", self.fixed),
            row("Tuned for compute alone", self.compute_only),
            ["The GPU's roofline", "", "", "", f"{facts['gpu_roofline_us']:,.2f}", over_gpu],
        ]
        lines += ["", *format_table(table, indent="")]
        if resident := [name for part in facts["schedule"] for name in part["resident"]]:
            lines.append(
                f"Resident: {', '.join(resident)}. Placing that in the banks takes another "
                f"{self.time.placing / 1e3:,.2f} microseconds, once."
            )
        if self.kernel.is_attention:
            lines.append(f"The softmax runs in the {facts['softmax']}.")
        return "\n".join(lines)

    def trace(self) -> Iterator[str]:
        yield f"# Intarsia PIM trace, version 1, for {self.target.name!r}"
        for program in self.programs:
            yield from program.trace()


def compile_kernel(
    kernel: Kernel, target: Target, exhaustive: bool = False, every_group: bool = False
) -> Compiled:
    *others, last = kernel.variants(target)
    ways: list[tuple[tuple[Nest, ...], list[Tuned]]] = []
    for nests in others:
        with contextlib.suppress(CapacityError):
            ways.append((nests, [tune(nest, target, exhaustive) for nest in nests]))
    ways.append((last, [tune(nest, target, exhaustive) for nest in last]))

    nests, winners = min(ways, key=lambda way: sum(tuned.time.total for tuned in way[1]))
    parts = []
    for nest, tuned in zip(nests, winners, strict=True):
        program, groups = checked_program(nest, target, tuned.schedule, every_group)
        parts.append(CompiledNest(program, tuned, groups))
    fixed = [tuned.fixed for tuned in ways[0][1]]
    all_fixed = Time.sum(filter(None, fixed)) if all(fixed) else None
    compute_only = [Time.sum(choice.compute_only for choice in tuned) for _, tuned in ways]
    return Compiled(kernel, target, parts, all_fixed, min(compute_only, key=lambda time: time.computing))


def _in_us(time: Time) -> dict[str, float]:
    return {name: ns / 1e3 for name, ns in {**asdict(time), "total": time.total}.items()}
