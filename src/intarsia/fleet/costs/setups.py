"""One way of running one model under one load, as a table's row or a command's flags give it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from intarsia.errors import InputError, suggest
from intarsia.files.tables import Row, Table, read_table
from intarsia.fleet.costs import steps
from intarsia.fleet.costs.calibration import engine_key
from intarsia.fleet.inputs.demand import cache_format_of
from intarsia.hardware.catalog import Catalog, Datasheet
from intarsia.inputs.model_shape import ModelShape, load_shape

PROTOCOLS = ("closed_loop", "closed_loop_mixed_lengths", "static_batch")
_COLUMNS = {
    **dict.fromkeys(["dataset", "protocol", "model", "config", "gpu", "gpu_count", "attention_dp"], ()),
    **dict.fromkeys(["engine", "dtype", "kv_dtype", "batch", "concurrency"], ()),
    **dict.fromkeys(["ttft_ms", "tpot_ms", "e2e_ms"], ()),
    "tp": ("tensor_parallel",),
    "input_len": ("input_tokens",),
    "output_len": ("output_tokens",),
}


class Prediction(NamedTuple):
    ttft_ms: float
    tpot_ms: float
    e2e_ms: float


@dataclass(frozen=True)
class Setup:
    """`batch` is for each of the data-parallel `ranks`. `engine` is a key of the fitted constants."""

    shape: ModelShape
    gpu: Datasheet
    tp: int
    batch: float
    input_tokens: float
    output_tokens: float
    ranks: int = 1
    engine: str = "vllm"
    is_static: bool = False
    cache_format: str = "fp16"

    @functools.cached_property
    def shard(self) -> steps.Shard:
        return steps.shard_of(self.shape, self.gpu, self.tp, self.ranks, self.cache_format)

    @property
    def subject(self) -> tuple[ModelShape, str, str]:
        """What a measurement of it tells about."""
        return self.shape, self.gpu.name, self.engine

    @property
    def sequences_that_fit(self) -> float:
        return self.shard.sequences(self.shape.layers, self.input_tokens + self.output_tokens)

    def predict(self, constants: steps.Constants) -> Prediction:
        protocol = steps.static_batch if self.is_static else steps.closed_loop
        ttft_ms, tpot_ms = protocol(self.shard, constants, self.batch, self.input_tokens, self.output_tokens)
        return Prediction(ttft_ms, tpot_ms, ttft_ms + (self.output_tokens - 1) * tpot_ms)


def read_setups(path: Path) -> Table:
    table = read_table(path, _COLUMNS, ("gpu", "input_len", "output_len"))
    for either in (("model", "config"), ("batch", "concurrency")):
        if table.positions.keys().isdisjoint(either):
            raise InputError(f"{path} has no column {' or '.join(either)}.")
    return table


def shape_finder(folders: Sequence[Path]) -> Callable[[str, str], ModelShape]:
    """From a row's `config`, or else its `model`. Each is looked up once, even if that fails."""

    @functools.cache
    def attempt(config: str, model: str) -> ModelShape | InputError:
        if not (config or model):
            return InputError("A row names neither a model nor a config.")
        names = [config, Path(config).name] if config else [model, f"models/{model.replace('/', '--')}.json"]
        existing = (folder / name for folder in folders for name in names if (folder / name).exists())
        try:
            return load_shape(str(next(existing, config or model)))
        except InputError as error:
            return error

    def find(config: str, model: str) -> ModelShape:
        if isinstance(result := attempt(config, model), InputError):
            raise InputError(str(result))
        return result

    return find


def setup_of(row: Row, shape: ModelShape, catalog: Catalog) -> Setup:
    """The measured columns are not read."""
    protocol, dtype = row.text("protocol").lower() or PROTOCOLS[0], row.text("dtype").lower()
    ranks = row.count("attention_dp", 1, default=1)
    tp = row.count("tp", 1, default=max(row.count("gpu_count", 1, default=1) // ranks, 1))
    batch = row.count("batch", 1) if row.text("batch") else max(row.count("concurrency", 1) / ranks, 1)
    inputs, outputs = row.count("input_len", 1), row.count("output_len", 1)
    try:
        if protocol not in PROTOCOLS:
            raise InputError(f"There is no protocol {protocol!r}. {suggest(protocol, PROTOCOLS)}")
        # The published runs with 8-bit or 4-bit floating weights mostly keep their cache in 8 bits.
        cache_format = cache_format_of(row.text("kv_dtype") or ("fp8" if dtype in ("fp8", "fp4") else "fp16"))
        shape = shape if dtype in ("", "unstated", "auto") else shape.stored_as(dtype)
        gpu, engine = catalog.find(row.text("gpu")), engine_key(row.text("engine"), protocol)
    except InputError as error:
        raise row.error(str(error)) from error
    is_static = protocol == "static_batch"
    return Setup(shape, gpu, tp, batch, inputs, outputs, ranks, engine, is_static, cache_format)
