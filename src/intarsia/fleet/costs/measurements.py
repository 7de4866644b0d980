"""Users' own measurements, which override the cost model for their model and GPU."""

import math
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from intarsia.errors import InputError
from intarsia.files import read_text
from intarsia.files.settings import read_document
from intarsia.fleet.costs.calibration import constants_for, evidence_for
from intarsia.fleet.costs.setups import Prediction, Setup, read_setups, setup_of, shape_finder
from intarsia.fleet.costs.steps import Constants
from intarsia.fleet.inputs.spec import MeasurementFile
from intarsia.hardware.catalog import Catalog, Datasheet
from intarsia.inputs.model_shape import ModelShape

_PRINTED = {
    "Successful requests": "completed",
    "Total input tokens": "total_input_tokens",
    "Total generated tokens": "total_output_tokens",
    "Request throughput (req/s)": "request_throughput",
    "Mean TTFT (ms)": "mean_ttft_ms",
    "Mean TPOT (ms)": "mean_tpot_ms",
}
_ROUNDS = 30
# One run with a long queue would otherwise move the prefill's cost without bound.
_MOST_SCALE = 20
Named = Callable[[str], ModelShape | None]
"""The shape of a model that is being planned, by its name or id. With no name, the only one."""


@dataclass(frozen=True)
class Measured:
    setup: Setup
    ttft_ms: float | None
    tpot_ms: float | None


class CostModel:
    """The fitted constants, scaled so that they reproduce the user's measurements wherever there are some."""

    def __init__(self, measurements: Sequence[Measured] = ()) -> None:
        self.measurements = measurements
        self._scaled: dict[object, Constants] = {}

    def constants(self, shape: ModelShape, gpu: Datasheet, tp: int, engine: str = "vllm") -> Constants:
        if (key := (shape, gpu, tp, engine)) not in self._scaled:
            self._scaled[key] = _scale_to(constants_for(gpu, engine), self._nearest(shape, gpu, tp, engine))
        return self._scaled[key]

    def predict(self, setup: Setup) -> Prediction:
        ttft_ms, tpot_ms, _ = setup.predict(self.constants(setup.shape, setup.gpu, setup.tp, setup.engine))
        same = [measured for measured in self.measurements if measured.setup == setup]
        ttft_ms = statistics.median([measured.ttft_ms for measured in same if measured.ttft_ms] or [ttft_ms])
        tpot_ms = statistics.median([measured.tpot_ms for measured in same if measured.tpot_ms] or [tpot_ms])
        return Prediction(ttft_ms, tpot_ms, ttft_ms + (setup.output_tokens - 1) * tpot_ms)

    def evidence(self, shape: ModelShape, gpu: Datasheet, tp: int, engine: str = "vllm") -> str:
        if not (nearest := self._nearest(shape, gpu, tp, engine)):
            return evidence_for(gpu)
        if nearest[0].setup.tp != tp:
            return "your measurements at another degree of tensor parallelism"
        return "your measurements"

    def _nearest(self, shape: ModelShape, gpu: Datasheet, tp: int, engine: str) -> list[Measured]:
        alike = [
            measured for measured in self.measurements if measured.setup.subject == (shape, gpu.name, engine)
        ]
        return [measured for measured in alike if measured.setup.tp == tp] or alike


def _scale_to(constants: Constants, measurements: Sequence[Measured]) -> Constants:
    """Each of the two times depends on both scales, but mostly on one, so taking turns converges."""
    for _ in range(_ROUNDS if measurements else 0):
        for time, scale in (("tpot_ms", "decode_scale"), ("ttft_ms", "prefill_scale")):
            known = [(ms, measured.setup) for measured in measurements if (ms := getattr(measured, time))]
            ratios = [ms / getattr(setup.predict(constants), time) for ms, setup in known]
            value = getattr(constants, scale) * statistics.geometric_mean(ratios or [1])
            constants = replace(constants, **{scale: min(max(value, 1 / _MOST_SCALE), _MOST_SCALE)})
    return constants


def read_measurements(
    entries: Sequence[MeasurementFile], folder: Path, catalog: Catalog, named: Named
) -> list[Measured]:
    measurements: list[Measured] = []
    for entry in entries:
        path = folder / entry.file
        if path.suffix.lower() == ".json" or "Serving Benchmark Result" in read_text(path):
            measurements.append(_from_benchmark(path, entry, catalog, named))
        else:
            measurements += _from_table(path, catalog, named)
    return measurements


def _from_table(path: Path, catalog: Catalog, named: Named) -> Iterator[Measured]:
    find, table = shape_finder([path.parent]), read_setups(path)
    if table.positions.keys().isdisjoint(("ttft_ms", "tpot_ms")):
        raise InputError(f"{path} has no column ttft_ms or tpot_ms, so it holds no measurements.")
    for row in table.rows:
        times = row.number("ttft_ms"), row.number("tpot_ms")
        if any(ms is not None and ms <= 0 for ms in times):
            raise row.error("a measured time must be above 0")
        if any(times):
            if not ((model := row.text("model")) or row.text("config")):
                raise row.error("it names neither a model nor a config")
            shape = (model and named(model)) or find(row.text("config"), model)
            yield Measured(setup_of(row, shape, catalog), *times)


def _from_benchmark(path: Path, entry: MeasurementFile, catalog: Catalog, named: Named) -> Measured:
    data: Any
    if path.suffix.lower() == ".json":
        data = read_document(path)
    else:
        printed = dict(re.findall(r"^\s*([^:\n]+): +([\d.]+)\s*$", read_text(path), re.MULTILINE))
        data = {key: printed[label] for label, key in _PRINTED.items() if label in printed}
    try:
        figures = [float(data[key]) for key in _PRINTED.values()]
        if not all(0 < figure < math.inf for figure in figures):
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{path} is not a result of `vllm bench serve` with {', '.join(_PRINTED.values())}."
        ) from None
    completed, inputs, outputs, per_s, ttft_ms, tpot_ms = figures
    shape = named(entry.model) if entry.model else named(str(data.get("model_id"))) or named("")
    if shape is None or not (gpu := entry.gpu or data.get("gpu")):
        raise InputError(
            f"{path} doesn't say what it ran on. Write {{file: {path.name}, model: NAME, gpu: L40S, tp: 1}}."
        )
    # By Little's law, which also holds for a run at a fixed rate.
    batch = per_s * (ttft_ms + (outputs / completed - 1) * tpot_ms) / 1e3
    lengths = inputs / completed, outputs / completed
    return Measured(Setup(shape, catalog.find(str(gpu)), entry.tp, max(batch, 1), *lengths), ttft_ms, tpot_ms)
