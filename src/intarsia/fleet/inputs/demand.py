"""What a model is asked for: its requests' rate and lengths, and its latency targets."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from intarsia.errors import InputError, suggest
from intarsia.fleet.inputs import spec
from intarsia.fleet.inputs.traces import Trace, read_trace
from intarsia.inputs.model_shape import ModelShape, load_shape

_LEAST_MAX_TOKENS = 4096


@dataclass(frozen=True)
class Lengths:
    """In tokens. `prompt` and `context` are the means that a token sees, so long requests count for more.

    `spread` is the inputs' variance over their squared mean.
    """

    input: float
    output: float
    long_input: float
    short_output: float
    prompt: float
    context: float
    spread: float

    @classmethod
    def equal(cls, input_tokens: float, output_tokens: float) -> "Lengths":
        context = input_tokens + output_tokens / 2
        return cls(input_tokens, output_tokens, input_tokens, output_tokens, input_tokens, context, 0)

    @classmethod
    def of(cls, input_tokens: ArrayLike, output_tokens: ArrayLike) -> "Lengths":
        inputs, outputs = np.array(input_tokens, float), np.array(output_tokens, float)
        figures = [
            *(inputs.mean(), outputs.mean(), np.percentile(inputs, 98), np.percentile(outputs, 10)),
            *(np.average(inputs, weights=inputs), np.average(inputs + outputs / 2, weights=outputs)),
            inputs.var() / inputs.mean() ** 2,
        ]
        return cls(*map(float, figures))


@dataclass(frozen=True)
class Service:
    """All that one replica's rate depends on, besides its hardware."""

    shape: ModelShape
    lengths: Lengths
    ttft_ms: float
    tpot_ms: float
    max_tokens: int
    cache_format: str


@dataclass(frozen=True)
class Demand:
    """`weights` is what the engine loads. It is empty if they aren't known in the planned format."""

    name: str
    service: Service
    requests_per_s: float
    weights: str = ""
    quantizes_to: str = ""
    trace: Trace | None = None
    refused_share: float = 0.0

    def check_weights(self) -> None:
        if not self.weights:
            lack = f"is planned in {self.quantizes_to}" if self.quantizes_to else "has only a configuration"
            raise InputError(
                f"{self.name} {lack}. Give the Hugging Face id or folder of such weights as `weights`."
            )


def demand_of(model: spec.Model, folder: Path, notes: list[str]) -> Demand:
    stored = load_shape(model.model, folder)
    shape = stored.stored_as(model.dtype) if model.dtype else stored
    limit, trace, refused_share = model.max_tokens or shape.max_tokens, None, 0.0
    if limit > shape.max_tokens:
        raise InputError(f"max_tokens is {limit} for {model.name}, and the model takes {shape.max_tokens}.")
    if model.trace:
        trace = read_trace(folder / model.trace)
        trace = trace.at_rate(model.requests_per_s) if model.requests_per_s else trace
        totals = trace.input_tokens + trace.output_tokens
        if not (fits := totals <= limit).any():
            raise InputError(
                f"Every request of {model.trace} is over the {limit} tokens that {model.name} takes."
            )
        if refused_share := float(1 - fits.mean()):
            notes.append(
                f"{model.name} takes {limit} tokens, and will refuse {refused_share:.1%} of its trace."
            )
        lengths = Lengths.of(trace.input_tokens[fits], trace.output_tokens[fits])
        rate = trace.requests_per_s if model.requests_per_s is None else model.requests_per_s
        wanted = totals.max()
    else:
        lengths = Lengths.equal(model.input_tokens or 0, model.output_tokens or 0)
        rate = model.requests_per_s or 0
        if (total := lengths.input + lengths.output) > limit:
            whose = "max_tokens is" if model.max_tokens else "the model takes"
            raise InputError(f"A request to {model.name} has {total:g} tokens, and {whose} {limit}.")
        wanted = 2 * total
    max_tokens = int(min(limit, model.max_tokens or max(1024 * math.ceil(wanted / 1024), _LEAST_MAX_TOKENS)))
    cache_format = cache_format_of(model.kv_dtype)
    service = Service(shape, lengths, model.ttft_ms, model.tpot_ms, max_tokens, cache_format)
    quantizes_to = shape.expert_format if shape != stored else ""
    # vLLM converts only to fp8 as it loads.
    weights = model.weights or (_weights(model.model, folder) if quantizes_to in ("", "fp8") else "")
    return Demand(model.name, service, rate, weights, quantizes_to, trace, refused_share)


def cache_format_of(name: str) -> str:
    formats = {"fp8": "fp8", "fp16": "fp16", "bf16": "fp16", "auto": "fp16"}
    if name.lower() not in formats:
        raise InputError(f"There is no cache format {name!r}. {suggest(name, formats)}")
    return formats[name.lower()]


def _weights(model: str, folder: Path) -> str:
    if not (path := folder / Path(model).expanduser()).exists():
        return model
    if path.is_dir() or path.name == "config.json":
        return str((path if path.is_dir() else path.parent).resolve())
    # As in Hugging Face's cache, two dashes stand for the slash.
    return path.stem.replace("--", "/", 1) if "--" in path.stem else ""
