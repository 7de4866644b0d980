"""A fleet's plan as plain data, and its file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt

from intarsia import files
from intarsia.errors import InputError, refuse_newer_format
from intarsia.files.settings import read_document, validate
from intarsia.fleet.inputs.stock import Place
from intarsia.units import format_tables, plural

FORMAT = "intarsia-fleet-plan"
VERSION = 1


class _Data(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class ReplicaStage(_Data):
    """`nodes` are indices into the replica's instances. With several, each holds these layers."""

    layers: PositiveInt
    nodes: tuple[int, ...]
    instances: tuple[str, ...]
    gpus: tuple[str, ...]
    tensor_parallel: tuple[PositiveInt, ...]


class Replica(_Data):
    """`rate` and `usd_per_hour` are for one of `count`. Its node may run several `copies` of the pipeline."""

    model: str
    count: PositiveInt
    instances: tuple[str, ...]
    region: str
    stages: tuple[ReplicaStage, ...] = Field(min_length=1)
    rate: NonNegativeFloat
    usd_per_hour: NonNegativeFloat
    phase: Literal["both", "prefill", "decode"] = "both"
    copies: PositiveInt = 1
    max_sequences: PositiveInt
    chunk_tokens: PositiveInt
    runs_on_stock_vllm: bool = True
    rests_on: tuple[str, ...] = ()

    @property
    def identity(self) -> str:
        """Equal for replicas that can stand in for each other."""
        fixed = {"model", "instances", "region", "stages", "phase", "copies"}
        return files.digest(self.model_dump(include=fixed))[:8]

    @property
    def places(self) -> list[Place]:
        return [(instance, self.region) for instance in self.instances]

    def replace(self, **changes: Any) -> "Replica":
        return self.model_copy(update=changes)

    def describe_layout(self) -> str:
        def describe(stage: ReplicaStage) -> str:
            gpus = "+".join(f"{tp}x{gpu}" for tp, gpu in zip(stage.tensor_parallel, stage.gpus, strict=True))
            return gpus + (f" ({stage.layers} layers)" if len(self.stages) > 1 else "")

        text = " > ".join(map(describe, self.stages))
        if self.copies > 1:
            text = f"{self.copies} copies of {text}"
        if self.phase != "both":
            text += f", {self.phase} only"
        return text if self.runs_on_stock_vllm else f"{text}, not stock vLLM"

    def describe_instances(self) -> str:
        counts = {name: self.instances.count(name) for name in self.instances}
        return " + ".join(f"{count} {name}" if count > 1 else name for name, count in counts.items())


class FleetPlan(_Data):
    """`headroom` is how many times its mean rate a model is sized for, to carry its trace's bursts."""

    format: Literal["intarsia-fleet-plan"] = "intarsia-fleet-plan"
    version: int = VERSION
    figures: str = "estimated"
    usd_per_hour: float
    lower_bound_usd_per_hour: float
    gap: float
    startup_usd_per_hour: float = 0
    replicas: list[Replica]
    demand: dict[str, float]
    served: dict[str, float]
    missing: dict[str, float]
    headroom: dict[str, float]
    simulated_attainment: dict[str, float] = Field(default_factory=dict)
    baselines: dict[str, float | None] = Field(default_factory=dict)
    baselines_served: dict[str, dict[str, float]] = Field(default_factory=dict)
    layouts: Literal["stock", "all"] = "stock"
    fleet_file: str = ""
    notes: list[str] = Field(default_factory=list)

    def save(self, path: Path) -> None:
        with files.atomic_path(path) as scratch:
            scratch.write_text(json.dumps(self.model_dump(mode="json"), indent=2) + "\n")

    def tables(self) -> dict[str, list[list[str]]]:
        replicas = [["model", "count", "instances", "region", "layout", "requests/s each", "$/h each"]]
        for replica in self.replicas:
            what = replica.describe_instances(), replica.region, replica.describe_layout()
            each = f"{replica.rate:.3g}", f"{replica.usd_per_hour:.2f}"
            replicas.append([replica.model, str(replica.count), *what, *each])
        models = [["model", "requests/s", "served", "headroom", "trace in time (simulated)"]]
        for name, rate in self.demand.items():
            in_time = f"{self.simulated_attainment[name]:.1%}" if name in self.simulated_attainment else ""
            rates = f"{rate:.4g}", f"{self.served[name]:.4g}"
            models.append([name, *rates, f"{self.headroom[name]:.2f}x", in_time])
        if not self.simulated_attainment:
            models = [row[:3] for row in models]
        baselines = [["baseline", "$/h", "of this plan", "requests/s served"]]
        for name, usd in self.baselines.items():
            cost = "can't serve it" if usd is None else f"{usd:.2f}"
            ratio = f"{usd / self.usd_per_hour:.2f}x" if usd and self.usd_per_hour else ""
            served = sum(self.baselines_served[name].values())
            baselines.append([name.replace("_", " "), cost, ratio, f"{served:.4g}"])
        return {"Replicas": replicas, "Models": models, "Baselines": baselines}

    def lines(self) -> Iterator[str]:
        startup = f", and ${self.startup_usd_per_hour:.2f} to start it" if self.startup_usd_per_hour else ""
        count = plural(sum(replica.count for replica in self.replicas), "replica")
        yield f"${self.usd_per_hour:,.2f} an hour for {count}{startup}. The rates are estimated."
        if self.replicas:
            yield (
                f"At those rates, no plan serves as much for under ${self.lower_bound_usd_per_hour:,.2f} "
                f"(gap {self.gap:.2%})."
            )
        if self.missing:
            yield f"It serves only {sum(self.served.values()) / sum(self.demand.values()):.0%} of the demand."
        yield from format_tables(self.tables())
        if self.notes:
            yield from ["", "Notes", *(f"  - {note}" for note in self.notes)]


def is_plan(document: Any) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def read_plan(path: Path) -> FleetPlan:
    if not is_plan(document := read_document(path)):
        raise InputError(f"{path} is not a fleet's plan. `intarsia fleet plan -o` writes those.")
    if isinstance(version := document.get("version"), int):
        refuse_newer_format(path, version, VERSION)
    return validate(document, FleetPlan, str(path))
