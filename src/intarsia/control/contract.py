"""What a resource can do, what harms it, and whether it is real."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, PositiveFloat

from intarsia.files.settings import Settings

Evidence = Literal["E0", "E1", "E2", "E3", "E4", "E5"]
EVIDENCE = {
    "E0": "mock",
    "E1": "twin",
    "E2": "emulator on this host",
    "E3": "vendor's simulator",
    "E4": "remote simulator",
    "E5": "attested hardware",
}
MOST_INPUTS = 65_536
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:-]{0,63}$")]
Seconds = Annotated[float, Field(gt=0, le=10**8)]


class Block(Settings):
    model_config = pydantic.ConfigDict(extra="forbid")


class Range(Block):
    """Both ends are allowed."""

    min: float
    max: float
    unit: str = ""

    @pydantic.model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min {self.min:g} is above max {self.max:g}")
        return self

    def holds(self, value: float) -> bool:
        return self.min <= value <= self.max

    def __str__(self) -> str:
        return f"{self.min:g} to {self.max:g} {self.unit}".strip()


class Parameter(Range):
    """One without a default must be given."""

    default: float | None = None
    integer: bool = False

    def holds(self, value: float) -> bool:
        return super().holds(value) and not (self.integer and value % 1)

    def __str__(self) -> str:
        return f"{'a whole number from ' if self.integer else ''}{super().__str__()}"


class Input(Range):
    modality: Name
    size: Annotated[int, Field(ge=1, le=MOST_INPUTS)]


class Output(Block):
    modality: Name
    size: Annotated[int, Field(ge=1)]
    unit: str = ""


class Dose(Block):
    """A run's dose is `factor` times the size of each parameter in `times`."""

    factor: PositiveFloat = 1
    times: list[Name] = Field(default_factory=list)

    def of(self, parameters: Mapping[str, float]) -> float:
        return self.factor * math.prod(abs(parameters[name]) for name in self.times)


class Operation(Block):
    description: str = ""
    input: Input | None = None
    output: Output | None = None
    parameters: dict[Name, Parameter] = Field(default_factory=dict)
    latency_ms: NonNegativeFloat | None = None
    cost: NonNegativeFloat | None = None
    dose: Dose | None = None
    needs_approval: bool = False

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for name, parameter in self.parameters.items():
            if parameter.default is not None and not parameter.holds(parameter.default):
                raise ValueError(f"the default of {name} is {parameter.default:g}, but must be {parameter}")
        if unknown := set(self.dose.times if self.dose else ()) - set(self.parameters):
            raise ValueError(f"the dose uses {min(unknown)!r}, which is not a parameter")
        return self


class Timing(Block):
    timeout_s: Seconds = Field(30, description="After this long, a run's outcome is unknown.")
    rest_s: NonNegativeFloat = Field(0, description="The least time between two runs.")
    max_ttl_s: Seconds = 3600
    max_hold_s: Seconds | None = Field(None, description="No renewal takes a lease past this age.")


class Calibration(Block):
    action: Name
    valid_s: Seconds


class Recovery(Block):
    """The action is taken before a run, if the signal is above or below its mark."""

    action: Name
    signal: Name
    above: float | None = None
    below: float | None = None

    @pydantic.model_validator(mode="after")
    def _has_a_mark(self) -> Self:
        if self.above is None and self.below is None:
            raise ValueError("give above or below")
        return self

    def is_due(self, value: float) -> bool:
        is_high = self.above is not None and value > self.above
        return is_high or (self.below is not None and value < self.below)


class Budget(Block):
    """The most dose in any window of time."""

    budget: PositiveFloat
    window_s: Seconds
    unit: str = ""


class Safety(Block):
    limits: dict[Name, Range] = Field(description="The range of each signal in which a run may start.")
    max_telemetry_age_s: Seconds = 30
    dose: Budget | None = None


class Contract(Block):
    """A resource of Intarsia's control plane."""

    schema_version: Literal[1]
    substrate: Name
    description: str = ""
    evidence: Evidence = Field(description="; ".join(map(": ".join, EVIDENCE.items())))
    attested_by: str = Field("", description="Who vouches that this is hardware. E5 needs it.")
    operations: dict[Name, Operation] = Field(default_factory=dict)
    timing: Timing = Field(default_factory=lambda: Timing.model_validate({}))
    reset: Name | None = Field(None, description="The action that makes an unknown state a known one.")
    calibration: Calibration | None = None
    recovery: list[Recovery] = Field(default_factory=list)
    safety: Safety | None = None

    @property
    def provenance(self) -> dict[str, Any]:
        """It goes with every lease and result."""
        return {"evidence": self.evidence, "simulated": self.evidence != "E5"}

    def objections(self) -> Iterator[str]:
        """Why nothing may run under this contract, though it is well formed."""
        if self.evidence == "E5" and not self.attested_by.strip():
            yield "evidence E5 needs attested_by"
        limits = self.safety.limits if self.safety else {}
        if self.operations and not limits:
            yield "nothing runs without safety.limits on at least one signal"
        for rule in self.recovery:
            if rule.signal not in limits:
                yield f"the recovery {rule.action} watches {rule.signal}, which safety.limits lacks"
        for name, operation in self.operations.items():
            if operation.dose and not (self.safety and self.safety.dose):
                yield f"{name} gives a dose, but safety.dose sets no budget"
            if self.substrate == "wetware" and operation.dose and not operation.needs_approval:
                yield f"{name} doses wetware, so it must have needs_approval"
            if (operation.latency_ms or 0) > 1000 * self.timing.timeout_s:
                yield f"{name} takes longer than timing.timeout_s"


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Contract.model_json_schema()}
