"""`fleet.yaml`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ByteSize, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from intarsia.files.settings import Settings
from intarsia.http.limits import Limits

# A name goes into commands, where a leading dash would make it a flag.
Name = Annotated[str, Field(pattern=r"^[^\s\x00-\x1f-][^\x00-\x1f]*$", max_length=256)]
Tokens = Annotated[float, Field(ge=1, le=1e7)]


class Model(Settings):
    name: Name
    model: Name
    ttft_ms: PositiveFloat
    tpot_ms: PositiveFloat
    requests_per_s: Annotated[float, Field(ge=0, le=1e7)] | None = None
    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    trace: Path | None = None
    max_tokens: Annotated[int, Field(ge=2)] | None = None
    dtype: str | None = None
    kv_dtype: str = "auto"
    weights: Name | None = None

    @model_validator(mode="after")
    def _one_kind_of_demand(self) -> Self:
        lengths = [self.input_tokens, self.output_tokens]
        if any(lengths) if self.trace else self.requests_per_s is None or not all(lengths):
            raise ValueError("give requests_per_s, input_tokens and output_tokens, or else a trace")
        return self


class MeasurementFile(Settings):
    """What `vllm bench serve` wrote doesn't say what it ran on, so these do."""

    file: Path
    model: str | None = None
    gpu: str | None = None
    tp: Annotated[int, Field(ge=1)] = 1

    @model_validator(mode="before")
    @classmethod
    def _from_a_path(cls, data: object) -> object:
        return {"file": data} if isinstance(data, str) else data


class Kubernetes(Settings):
    kubeconfig: Path | None = None
    context: str | None = None
    in_cluster: bool = False
    namespace: Annotated[str, Field(pattern=r"^[a-z0-9-]{1,63}$")] = "default"
    unschedulable_s: NonNegativeFloat = 300

    @model_validator(mode="after")
    def _one_cluster(self) -> Self:
        if bool(self.kubeconfig) == self.in_cluster:
            raise ValueError("name the cluster, with either a kubeconfig or in_cluster: true")
        return self


class Serve(Settings):
    command: str | list[str] | None = None
    kubernetes: Kubernetes | None = None
    replan_s: Annotated[float, Field(ge=1)] = 300
    headroom: Annotated[float, Field(ge=1, le=100)] = 1.2
    health_path: Annotated[str, Field(pattern=r"^/[\w./-]*$")] = "/health"
    check_s: PositiveFloat = 1
    ready_timeout_s: PositiveFloat = 1800
    unhealthy_s: PositiveFloat = 30
    drain_timeout_s: PositiveFloat = Limits.drain_timeout_s
    shortage_s: PositiveFloat = 900
    max_running: PositiveInt | None = None
    max_waiting: Annotated[int, Field(ge=0)] = Limits.max_waiting
    queue_timeout_s: PositiveFloat = Limits.body_timeout_s
    answer_timeout_s: PositiveFloat = Limits.write_timeout_s
    max_body_bytes: ByteSize = Field(default=ByteSize(Limits.max_body_bytes), gt=0)

    @property
    def limits(self) -> Limits:
        timeouts = self.queue_timeout_s, self.answer_timeout_s, self.drain_timeout_s
        return Limits(self.max_waiting, self.max_body_bytes, *timeouts)


class Fleet(Settings):
    """Its paths are relative to its own file."""

    version: Literal[1] = 1
    models: Annotated[list[Model], Field(min_length=1, max_length=100)]
    prices: Path | list[Path] | None = None
    available: dict[str, object] = Field(default_factory=dict)
    regions: list[str] | None = None
    measurements: list[MeasurementFile] = Field(default_factory=list)
    catalog: Path | None = None
    max_nodes: Annotated[int, Field(ge=1, le=8)] | None = None
    max_usd_per_hour: PositiveFloat | None = None
    startup_minutes: NonNegativeFloat = 5
    interval_minutes: PositiveFloat = 60
    image: Name = "vllm/vllm-openai:v0.35.0"
    serve: Serve = Serve()

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = [model.name for model in self.models]
        if len(set(names)) < len(names):
            raise ValueError(f"two models are named {max(names, key=names.count)!r}")
        return self
