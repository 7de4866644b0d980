"""`intarsia fleet estimate`: the cost model's answer for one set-up, or for each row of a table."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from intarsia.errors import InputError
from intarsia.files.tables import plain_name, write_table
from intarsia.fleet.costs.measurements import CostModel
from intarsia.fleet.costs.setups import Prediction, Setup, read_setups, setup_of, shape_finder
from intarsia.hardware.catalog import Catalog
from intarsia.units import plural

_GPUS_IN_A_NODE = 8
_ADDED = [*(f"predicted_{name}" for name in Prediction._fields), "prediction_note"]


def estimate_one(setup: Setup, cost_model: CostModel) -> dict[str, Any]:
    if doubt := _doubt(setup):
        raise InputError(f"This set-up can't be estimated: {doubt}.")
    fit = max(int(setup.sequences_that_fit), 0)
    figures: dict[str, Any] = {
        "figures": "estimated",
        "fits": fit >= 1,
        "weight_bytes": int(setup.shape.weight_bytes),
        "sequences_that_fit": fit,
        "rests_on": cost_model.evidence(setup.shape, setup.gpu, setup.tp, setup.engine),
    }
    if not fit:
        return figures
    times = cost_model.predict(setup)
    per_s = 1e3 * setup.batch * setup.ranks / times.e2e_ms
    throughput = {"requests_per_s": per_s, "output_tokens_per_s": per_s * setup.output_tokens}
    return figures | times._asdict() | throughput


def estimate_table(
    path: Path, output: Path, catalog: Catalog, cost_model: CostModel, warn: Callable[[str], None]
) -> dict[str, Any]:
    """A row whose model or GPU is unknown is kept, with empty predictions and the reason."""
    table, find, failures = read_setups(path), shape_finder([path.parent, Path()]), Counter[str]()
    kept = [at for at, name in enumerate(table.header) if plain_name(name) not in map(plain_name, _ADDED)]
    rows: list[list[object]] = [[*(table.header[at] for at in kept), *_ADDED]]
    for row in table.rows:
        added: list[object]
        try:
            catalog.find(row.text("gpu"))
            shape = find(row.text("config"), row.text("model"))
        except InputError as error:
            failures[str(error)] += 1
            added = ["", "", "", str(error)]
        else:
            setup = setup_of(row, shape, catalog)
            if not (note := _doubt(setup)) and setup.sequences_that_fit < setup.batch:
                note = "not all of these requests seem to fit in memory"
            added = [*(f"{ms:.6g}" for ms in cost_model.predict(setup)), note]
        rows.append([*(row.cells[at] if at < len(row.cells) else "" for at in kept), *added])
    if failures.total() == len(table.records):
        raise InputError(f"No row of {path} can be estimated. {next(iter(failures))}")
    for reason, count in failures.items():
        warn(f"There is no prediction for {plural(count, 'row')}. {reason}")
    write_table(output, rows)
    predicted = len(table.records) - failures.total()
    return {"figures": "estimated", "rows": len(table.records), "predicted": predicted, "output": str(output)}


def _doubt(setup: Setup) -> str:
    shape, tokens = setup.shape, setup.input_tokens + setup.output_tokens
    if setup.tp > _GPUS_IN_A_NODE:
        return f"tensor parallelism beyond one node's {_GPUS_IN_A_NODE} GPUs is not modelled"
    if not shape.splits_over(setup.tp):
        able = ", ".join(str(tp) for tp in range(1, _GPUS_IN_A_NODE + 1) if shape.splits_over(tp))
        return f"the model's heads divide among {able} GPUs, and not among {setup.tp}"
    if tokens > shape.max_tokens:
        return f"a request has {tokens:g} tokens, and the model takes {shape.max_tokens}"
    return ""
