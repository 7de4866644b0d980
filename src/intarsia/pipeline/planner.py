"""From a profile to a tuned plan beside its baselines, as data and as text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from intarsia.pipeline.baselines import BASELINES
from intarsia.pipeline.plan import FORMAT
from intarsia.pipeline.profile import Problem
from intarsia.pipeline.schedule import Schedule
from intarsia.pipeline.tuner import tune
from intarsia.units import format_bytes, format_table, plural

TUNED = "tuned"


@dataclass(frozen=True)
class Planned:
    problem: Problem
    tuned: Schedule
    baselines: Mapping[str, Schedule]

    @property
    def schedules(self) -> dict[str, Schedule]:
        return {TUNED: self.tuned, **self.baselines}

    @property
    def fitting_ms(self) -> dict[str, float]:
        return {name: schedule.makespan_ms for name, schedule in self.baselines.items() if schedule.fits}

    def to_dict(self) -> dict[str, Any]:
        tuned, problem = self.tuned, self.problem
        return {
            "format": FORMAT,
            "figures": "simulated",
            "ranks": problem.ranks,
            "microbatches": problem.microbatches,
            **_figures(tuned),
            "lower_bound_ms": min(problem.lower_bound_ms(), tuned.makespan_ms),
            "baselines": self.fitting_ms,
            "baseline_details": {
                name: _figures(schedule) | {"fits": schedule.fits}
                for name, schedule in self.baselines.items()
            },
            "stages": [
                {"layers": [stage.first, stage.end], "device": stage.device} for stage in tuned.work.stages
            ],
            "stage_ms": [[round(ms, 6) for ms in times] for times in zip(*tuned.work.stage_ms, strict=True)],
            "order": [[str(tuned.cell(task)) for task in order] for order in tuned.orders],
        }

    def headline(self) -> str:
        ms, bound = self.tuned.makespan_ms, self.problem.lower_bound_ms()
        text = f"A step takes {ms:,.2f} ms, simulated, in {plural(len(self.tuned.work.stages), 'stage')}."
        if fitting := self.fitting_ms:
            name = min(fitting, key=fitting.__getitem__)
            text += f" That is {fitting[name] / ms:.2f} times as fast as {name}, the best baseline that fits."
        return f"{text} No plan can take less than {bound:,.2f} ms."

    def tables(self) -> dict[str, list[list[str]]]:
        tuned = self.tuned
        schedules = [["Schedule", "Step, ms", "Idle", "Peak memory"]]
        for name, schedule in self.schedules.items():
            idle_share = 1 - sum(schedule.busy_ms) / len(schedule.busy_ms) / schedule.makespan_ms
            memory = format_bytes(max(schedule.peak_bytes)) + ("" if schedule.fits else ", over the limit")
            schedules.append([name, f"{schedule.makespan_ms:,.2f}", f"{idle_share:.1%}", memory])
        ranks = [["Rank", "Busy, ms", "Idle before", "between", "after", "Peak memory", "Layers"]]
        for rank, peak in enumerate(tuned.peak_bytes):
            spans = [(stage.first, stage.end - 1) for stage in tuned.work.stages if stage.device == rank]
            layers = ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in spans)
            times = (f"{ms:,.1f}" for ms in (tuned.busy_ms[rank], *tuned.idle_ms[rank]))
            ranks.append([str(rank), *times, format_bytes(peak), layers or "none: it would slow the others"])
        return {"Schedules": schedules, "Ranks": ranks}

    def __str__(self) -> str:
        tables = ["\n".join(format_table(rows)) for rows in self.tables().values()]
        return "\n\n".join([self.headline(), *tables])


def plan(problem: Problem, seconds: float, seed: int = 0) -> Planned:
    """A baseline with more stages than there are layers is left out."""
    schedules = {name: baseline.evenly(problem) for name, baseline in BASELINES.items()}
    baselines = {name: schedule for name, schedule in schedules.items() if schedule}
    return Planned(problem, tune(problem, list(baselines.values()), seconds, seed), baselines)


def _figures(schedule: Schedule) -> dict[str, Any]:
    return {
        "makespan_ms": schedule.makespan_ms,
        "bubble_rate": schedule.bubble_rate,
        "peak_bytes": schedule.peak_bytes,
        "idle_ms": [idle._asdict() for idle in schedule.idle_ms],
    }
