"""Fit the fleet's cost model to published measurements, and write its constants.

DATA is a folder with `measurements.csv`, `helix_per_layer.csv` and the configurations in `models/`.
"""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import intarsia.fleet
from intarsia.files.tables import read_table
from intarsia.fleet.costs import steps
from intarsia.fleet.costs.calibration import chip_of, with_limits
from intarsia.fleet.costs.setups import Setup, read_setups, setup_of, shape_finder
from intarsia.hardware.catalog import load_catalog

# Where each constant starts. It is drawn back there gently, which matters only where the data says little.
START = {
    "compute_share": 0.65,
    "bandwidth_share": 0.8,
    "link_share": 0.6,
    "low_precision_share": 0.85,
    "expert_compute_share": 0.5,
    "expert_bandwidth_share": 1.0,
    "cache_bandwidth_share": 1.0,
    "attention_share": 0.7,
    "activation_passes": 10,
    "layer_ms": 0.04,
    "expert_layer_ms": 0.04,
    "rounding_layer_ms": 0.01,
    "latent_layer_ms": 0.02,
    "unpacking": 0.2,
    "dispatch_ms": 0.05,
    "sync_ms": 0.01,
    "step_ms": 0.5,
    "sequence_ms": 0.01,
    "launch_ms": 0.4,
    "first_token_ms": 15,
    "stall": 1.0,
    "queue": 0.2,
    "queue_power": 0.9,
    "crowding": 0.3,
    "waiting_steps": 1.0,
}
BY_ENGINE = [
    *(
        "compute_share",
        "expert_compute_share",
        "waiting_steps",
        "layer_ms",
        "expert_layer_ms",
        "sync_ms",
        "step_ms",
        "sequence_ms",
    ),
    *("launch_ms", "first_token_ms", "stall", "queue"),
]
BY_GPU = ["compute_share", "bandwidth_share", "link_share"]
PULL = {"common": 1.0, "engines": 1.0, "gpus": 2.0}
WEIGHTS = {"aic_silicon": 1.0, "argonne": 0.4}
# Times to the first token vary far more between runs.
METRIC_WEIGHTS = np.array([[0.6], [1.0], [1.0]])
METRICS = ("ttft_ms", "tpot_ms", "e2e_ms")


@dataclasses.dataclass(frozen=True)
class Measurement:
    """`setup` is None for a model with no configuration. A layer's time is a prompt's or a token's."""

    dataset: str
    setup: Setup | None
    measured: tuple[float | None, ...]

    @property
    def pair(self) -> tuple:
        """Models with the same shapes count as one."""
        return self.setup and (self.setup.shape.dense, self.setup.shape.experts, self.setup.gpu.name)


def read(folder: Path) -> list[Measurement]:
    catalog, find, found = load_catalog(), shape_finder([folder]), []
    for row in read_setups(folder / "measurements.csv").rows:
        setup = setup_of(row, find(row.text("config"), ""), catalog) if row.text("config") else None
        found.append(Measurement(row.text("dataset"), setup, tuple(map(row.number, METRICS))))
    columns = dict.fromkeys(["model", "gpu", "tp", "phase", "tokens_in_batch", "ms_per_layer"], ())
    for row in read_table(folder / "helix_per_layer.csv", columns, columns).rows[::3]:
        # The 30B model's decoding is mostly its cache, and the table doesn't give the context.
        if row.text("model") == "llama2_70b":
            shape, tokens = find("models/meta-llama--Llama-2-70b-hf.json", ""), row.count("tokens_in_batch")
            setup = Setup(
                shape, catalog.find(row.text("gpu")), row.count("tp"), tokens, 750, 250, engine="helix"
            )
            ms = row.number("ms_per_layer")
            found.append(
                Measurement(
                    "helix", setup, (ms, None, None) if row.text("phase") == "prefill" else (None, ms, None)
                )
            )
    return found


class Stack:
    """Measurements as arrays, so that the cost model runs on all of them at once."""

    def __init__(self, measurements: Sequence[Measurement]) -> None:
        setups = [own.setup for own in measurements]
        self.shard = steps.Shard(
            *np.array([dataclasses.astuple(setup.shard) for setup in setups], float).T.copy()
        )
        self.load = np.array([(s.batch, s.input_tokens, s.output_tokens) for s in setups], float).T.copy()
        self.is_static = np.array([setup.is_static for setup in setups])
        self.is_layer = np.array([own.dataset == "helix" for own in measurements])
        self.keys = {
            "engines": np.array([s.engine for s in setups]),
            "gpus": np.array([chip_of(s.gpu) for s in setups]),
        }
        self.measured = np.array([own.measured for own in measurements], float).T
        self.weights = np.array([WEIGHTS.get(own.dataset, 0.7) for own in measurements])

    def predict(self, constants: dict) -> np.ndarray:
        c, (batch, prompt, output) = with_limits(constants), self.load
        times = np.where(
            self.is_static, *(f(self.shard, c, *self.load) for f in (steps.static_batch, steps.closed_loop))
        )
        layers = [
            steps.layer_ms(self.shard, c, *work)
            for work in ((0, 0, batch, prompt), (batch, prompt + output / 2, 0, 0))
        ]
        ttft_ms, tpot_ms = np.where(self.is_layer, layers, times)
        return np.stack([ttft_ms, tpot_ms, ttft_ms + (output - 1) * tpot_ms])


def fit(measurements: Sequence[Measurement]) -> dict:
    """Robust least squares on the logarithms."""
    # Rows on more than a node's GPUs split the phases among them, which their columns don't show.
    stack = Stack([own for own in measurements if own.setup and own.setup.tp <= 8])
    unknowns = [("common", "", name) for name in START]
    for group, names in (("engines", BY_ENGINE), ("gpus", BY_GPU)):
        unknowns += [(group, key, name) for key in sorted(set(stack.keys[group].tolist())) for name in names]
    applies = np.array(
        [stack.keys[group] == key if key else np.ones_like(stack.is_static) for group, key, _ in unknowns]
    )
    which = np.array([list(START).index(name) for *_, name in unknowns])
    pull, known = np.array([PULL[group] for group, *_ in unknowns]) / 2, ~np.isnan(stack.measured)
    known[2] &= ~known[1]

    def logs_of(x: np.ndarray) -> np.ndarray:
        return np.stack([x[which == index] @ applies[which == index] for index in range(len(START))])

    def misfit(logs: np.ndarray) -> np.ndarray:
        constants = {
            name: start * np.exp(own) for (name, start), own in zip(START.items(), logs, strict=True)
        }
        errors = np.log(stack.predict(constants) / stack.measured)
        # A pseudo-Huber loss, as residuals whose squares add up to it.
        return np.sign(errors) * np.sqrt(0.2 * (np.hypot(errors, 0.1) - 0.1)) * stack.weights * METRIC_WEIGHTS

    def jacobian(x: np.ndarray) -> np.ndarray:
        logs = logs_of(x)
        slopes = [
            (misfit(logs + 1e-5 * unit[:, None]) - misfit(logs - 1e-5 * unit[:, None])) / 2e-5
            for unit in np.eye(len(START))
        ]
        return np.vstack(
            [
                np.array([(slopes[n] * own)[known] for n, own in zip(which, applies, strict=True)]).T,
                np.diag(pull),
            ]
        )

    x = least_squares(
        lambda x: np.concatenate([misfit(logs_of(x))[known], pull * x]),
        np.zeros(len(unknowns)),
        jacobian,
        ftol=1e-4,
    ).x
    values = {"common": {}, "engines": {}, "gpus": {}}
    for (group, key, name), factor in zip(unknowns, np.exp(x).tolist(), strict=True):
        own = values[group].setdefault(key, {}) if key else values[group]
        own[name] = float(f"{factor if key else factor * START[name]:.4g}")
    return values


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("-o", type=Path, default=Path(intarsia.fleet.__file__).with_name("constants.json"))
    options = parser.parse_args()
    measurements = [own for own in read(options.data) if own.setup]
    values = fit(measurements)
    by_layer_first = sorted(measurements, key=lambda own: own.dataset != "helix")
    values["evidence"] = {
        m.setup.gpu.name: "per-layer" if m.dataset == "helix" else "end-to-end" for m in by_layer_first
    }
    options.o.write_text(json.dumps(values, indent=1) + "\n")
    print(f"Fitted to {len(measurements)} rows, and wrote {options.o}")


if __name__ == "__main__":
    main()
